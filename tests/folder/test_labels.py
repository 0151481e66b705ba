import pytest

from orderless.folder import survey
from orderless.folder.labels import labelled_entries

CLASSES = ["café", "big cat"] * 3
ROWS = [f"photo {k}.png,{label}" for k, label in enumerate(CLASSES)]
CLEAN = "\n".join(["file,class", *ROWS])


@pytest.fixture
def look(add, tmp_path):
    add(".", 6)

    def read(text, encoding="utf-8"):
        (tmp_path / "photos/labels.csv").write_bytes(text.encode(encoding))
        return survey(
            tmp_path / "photos", tmp_path / "out", 32, labels=tmp_path / "photos/labels.csv"
        )

    return read


def classes(found):
    both = [
        (n, s.class_names[y]) for s in found[:2] for n, y in zip(s.names, s.labels, strict=True)
    ]
    return [label for _, label in sorted(both)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        ("\n".join(ROWS), "utf-8"),
        ("sep=;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n"), "cp1252"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (
            "My photos,\n,\n"
            + CLEAN.replace("\n", ",,\n\n").replace(",b", ', "b').replace("cat", 'cat "'),
            "utf-8",
        ),
        (CLEAN.replace(".png", "").replace("photo", "PHOTO"), "utf-8"),
        (CLEAN.replace("photo", "C:\\Pictures\\photo"), "utf-8"),
        (
            ",animal,image\n" + "\n".join(f"{k},{c},photo {k}.png" for k, c in enumerate(CLASSES)),
            "utf-8",
        ),
    ],
)
def test_tables_as_spreadsheets_save_them(look, text, encoding):
    found = look(text, encoding)
    assert classes(found) == CLASSES and not found.left_out and not found.own_split


def test_a_split_column(look):
    found = look("\n".join(f"{row},{'Test' if k > 3 else 'train'}" for k, row in enumerate(ROWS)))
    assert found.own_split and found.test.names == ["photo 4.png", "photo 5.png"]


def test_what_does_not_pair_up_is_listed(look, add):
    add(".", 3)
    found = look(
        f"{CLEAN}\ngone.png,café\nphoto 6.png,\nphoto 7.png,café\nphoto 7.png,big cat\n{ROWS[0]}"
    )
    assert classes(found) == CLASSES
    assert found.left_out == {
        "labels.csv, line 8": "no file is called 'gone.png'",
        "photo 6.png": "line 9 of labels.csv gives it no class",
        "photo 7.png": "lines 10 and 11 of labels.csv disagree about it",
        "photo 8.png": "it has no row in labels.csv",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column names a file"),
        (CLEAN.replace("photo", "picture"), "no column names a file"),
        ("file,animal,place\n" + ",zoo\n".join(ROWS), r"unclear which of \['animal', 'place'\]"),
        (CLEAN.replace("café", "Café", 1), "'Café' and 'café'"),
    ],
)
def test_an_unclear_table_is_refused(look, text, message):
    with pytest.raises(ValueError, match=message):
        look(text)


@pytest.fixture
def label(tmp_path):
    """Each labelled file's class, with a star if it is held out, and what is left out."""

    def read(names, lines):
        for name in names:
            (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "photos" / name).touch()
        (tmp_path / "t.csv").write_text("\n".join(lines))
        labelled, left_out = labelled_entries(tmp_path / "photos", tmp_path / "t.csv")
        return {each.name: each.label + "*" * each.held_out for each in labelled}, left_out

    return read


IDS = [4, 2, 7, 0, 5, 1, 6, 3]
PETS = {f"{number}.jpg": "cat" if number < 4 else "dog" for number in IDS}


def pet_rows(form):
    rows = []
    for row, number in enumerate(IDS):
        pet = PETS[f"{number}.jpg"]
        rows.append(form.format(row=row, line=row + 1, mixed=row * 3 % 8, id=number, pet=pet))
    return rows


@pytest.mark.parametrize(
    ("headings", "form"),
    [
        (",id,label", "{row},{id},{pet}"),
        (",specimen,animal", "{mixed},{id},{pet}"),
        (",Unnamed: 0,specimen,animal", "{row},{mixed},{id}.0,{pet}"),
        ('"","id","label"', '"{line}",{id},"{pet}"'),
        ('"id","label"', '"{line}",{id},"{pet}"'),
        ("#,specimen,animal", "{line},00{id},{pet}"),
        ("No.,animal,specimen", "{line},{pet},{id}"),
        ("index,specimen,animal", "{mixed},{id},{pet}"),
        ("id,image_id,label", "{mixed},{id},{pet}"),
        ("age,id,label", "{mixed},{id},{pet}"),
        ("name,source,label", "{id},web/p{id}.jpg,{pet}"),
        ("age,name,label", "{mixed},{id}.jpg,{pet}"),
        ("", "{row},{id}.jpg,{pet}"),
        ("", "{id},{pet}"),
        (",animal", "{id}.jpg,{pet}"),
    ],
)
def test_row_numbers_are_not_the_files(label, headings, form):
    assert label(PETS, [headings, *pet_rows(form)]) == (PETS, {})


def test_a_few_remarks_are_not_the_classes(label):
    first, *rows = pet_rows("{id}.jpg,{pet}")
    assert label(PETS, ["file,animal,remarks", f"{first},blurred", *rows]) == (PETS, {})


def test_ids_may_count_up(label):
    rows = [f"{number},{PETS[f'{number}.jpg']}" for number in range(8)]
    assert label(PETS, ["id,label", *rows]) == (PETS, {})


@pytest.mark.parametrize(
    ("headings", "form", "message"),
    [
        ("", "{row},{id},{pet}", "'column 1', 'column 2'.*disagree"),
        ("id,specimen,label", "{row},{id},{pet}", "'id', 'specimen'.*disagree"),
        ("before,after,label", "{mixed}.jpg,{id}.jpg,{pet}", "disagree"),
        (",animal", "{row},{pet}", "number the rows"),
        (",id", "{row},{id}", "no column of classes"),
        ("id,file,label", "{row},gone{id}.jpg,{pet}", "number the rows"),
    ],
)
def test_unclear_columns_are_refused(label, headings, form, message):
    with pytest.raises(ValueError, match=message):
        label(PETS, [headings, *pet_rows(form)])


@pytest.mark.parametrize("subfolder", ["", "may/"])
@pytest.mark.parametrize("base", ["./", "photos/", "../photos/", "/home/ada/pets/", "D:\\pets\\"])
def test_paths_may_start_above_the_folder(label, base, subfolder):
    expected = {subfolder + name: pet for name, pet in PETS.items()}
    assert label(expected, pet_rows(base + subfolder + "{id}.jpg,{pet}")) == (expected, {})


@pytest.mark.parametrize(
    ("names", "good", "stranger"),
    [
        (["may/a.jpg", "may/b.jpg"], "may/a.jpg", "june/b.jpg"),
        (["may/a.jpg", "b.jpg"], "/pets/photos/may/a.jpg", "/pets/photos/june/b.jpg"),
        (["a.jpg", "b.jpg"], "a.jpg", "june/b.jpg"),
        (["a.jpg", "b.jpg"], "photos/a.jpg", "backup/photos/b.jpg"),
        (["a.jpg", "b.jpg"], "a.jpg", "b.png"),
    ],
)
def test_a_row_labels_only_the_file_that_it_names(label, names, good, stranger):
    found, left_out = label(names, ["file,class", f"{good},cat", f"{stranger},dog"])
    assert found == {names[0]: "cat"}
    assert left_out.keys() == {names[1], "t.csv, line 3"}


def test_a_path_counts_for_more_than_the_name_beside_it(label):
    rows = ["file,where,class", "a.jpg,may/a.jpg,cat", "b.jpg,june/b.jpg,dog"]
    assert label(["may/a.jpg", "may/b.jpg"], rows)[0] == {"may/a.jpg": "cat"}


def test_paths_into_two_other_folders_are_refused(label):
    with pytest.raises(ValueError, match=r"different folders.*may/a.jpg.*june/a.jpg"):
        label(["a.jpg"], ["may/a.jpg,cat", "june/a.jpg,cat"])


def test_a_name_without_a_suffix_means_the_photo(label):
    found, _ = label(["7.jpg", "007.jpg", "a.jpg", "a.xml"], ["7,cat", "007,dog", "a,cat"])
    assert found == {"7.jpg": "cat", "007.jpg": "dog", "a.jpg": "cat"}


@pytest.mark.parametrize("form", ["{id}.jpg,{pet},", "{row};{id};{pet};", '"{id}","{pet}",'])
@pytest.mark.parametrize("notes", [{0: '"dim'}, {6: '"dim'}, {2: '"dim', 3: 'a 5" print'}])
def test_a_stray_quote_is_refused_with_its_line(label, form, notes):
    rows = pet_rows(form)
    for row, note in notes.items():
        rows[row] += note
    with pytest.raises(ValueError, match=f"quote .* on line {min(notes) + 1} of"):
        label(PETS, rows)


def test_a_stray_quote_in_a_long_table_is_refused_with_its_line(label):
    with pytest.raises(ValueError, match=r"quote .* on line 2 of"):
        label(PETS, ["file,class", '0.jpg,"cat', *["gone.jpg,dog"] * 20_000])


def test_a_note_may_span_lines(label):
    rows = pet_rows("{id}.jpg,{pet},")
    rows[1] += '"dim, like\n3.jpg, but ""worse""\n\nsee above"'
    assert label(PETS, ["file,class,note", *rows]) == (PETS, {})


@pytest.mark.parametrize(("no", "yes"), [("0", "1"), ("0.0", "1.0"), ("False", "True"), ("", "1")])
def test_a_one_hot_table(label, no, yes):
    marks = {"cat": f"{yes},{no}", "dog": f"{no},{yes}"}
    rows = [f"{row},{name[0]},{marks[pet]}" for row, (name, pet) in enumerate(PETS.items())]
    lines = [",id,cat,dog", *rows, f"8,8,{no},{no}", f"9,9,{yes},{yes}"]
    found, left_out = label([*PETS, "8.jpg", "9.jpg"], lines)
    assert found == PETS
    assert left_out == {
        "8.jpg": "line 10 of t.csv gives it no class",
        "9.jpg": "line 11 of t.csv gives it several classes: cat, dog",
    }


@pytest.mark.parametrize(
    ("headings", "form", "message"),
    [
        ("file,furry,tame", "{id}.jpg,1,1", "only 0 of 8 rows"),
        ("file,animal,male,female", "{id}.jpg,{pet},1,0", "unclear which"),
    ],
)
def test_flags_that_are_no_classes_are_refused(label, headings, form, message):
    with pytest.raises(ValueError, match=message):
        label(PETS, [headings, *pet_rows(form)])


@pytest.mark.parametrize(
    "expected",
    [
        {"train/a.jpg": "cat", "val/b.jpg": "cat", "test/c.jpg": "cat*"},
        {"all/images/seg_train/a.jpg": "cat", "all/images/seg_val/b.jpg": "cat*"},
        {"valid/a.jpg": "cat", "invalid/b.jpg": "cat"},
    ],
)
def test_folders_give_the_split_of_a_table(label, expected):
    rows = [f"{name.split('/')[-1]},cat" for name in expected]
    assert label([*expected, "test/no row.jpg"], ["file,class", *rows])[0] == expected


def test_a_split_column_beside_split_folders(label):
    names = ["train/1.jpg", "train/2.jpg", "test/1.jpg"]
    rows = ["file,class,split", "1.jpg,cat,train", "1.jpg,dog,test"]
    found, _ = label(names, [*rows, "2.jpg,dog,val"])
    assert found == {"train/1.jpg": "cat", "train/2.jpg": "dog", "test/1.jpg": "dog*"}
    with pytest.raises(ValueError, match=r"line 4 puts train/2.jpg in 'test'"):
        label(names, [*rows, "2.jpg,dog,test"])
