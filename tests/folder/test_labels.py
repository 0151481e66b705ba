import pytest

from orderless.folder import survey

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
