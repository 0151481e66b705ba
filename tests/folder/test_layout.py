import pytest

from orderless.folder.layout import entries_by_folder


@pytest.fixture
def read(tmp_path):
    """The class of the files in each subfolder, with a star if they are held out."""

    def classes(subfolders):
        for subfolder in subfolders:
            (tmp_path / subfolder).mkdir(parents=True, exist_ok=True)
            suffix = ".txt" if subfolder.endswith(("labels", "notes")) else ".jpg"
            for number in range(3):
                (tmp_path / subfolder / f"{number}{suffix}").touch()
        labelled, left_out = entries_by_folder(tmp_path)
        found = {name.rpartition("/")[0]: None for name in left_out}
        for entry in labelled:
            found["/".join(entry.place)] = f"{entry.label}*" if entry.held_out else entry.label
        return found

    return classes


@pytest.mark.parametrize(
    "expected",
    [
        {
            "seg_train/seg_train/a": "a",
            "seg_train/seg_train/b": "b",
            "seg_test/seg_test/a": "a*",
            "seg_pred/seg_pred": None,
        },
        {"archive/pets/a": "a", "archive/pets/b/2024": "b", "notes": None},
        {"archive/train/a": "a", "archive/train/b": "b", "archive/test/b": "b*"},
        {"train/images/a": "a", "train/images/b": "b", "test/images/a": "a*"},
        {"images/a": "a", "images/b": "b", "masks/a": None, "labels": None},
        {"a/images": "a", "a/masks": None, "train/images": "train"},
        {"a": "a", "b": "b", "Images": None},
        {"images": None, "annotations": None},
        {"train/a": "a", "train/b": "b", "test": None},
        {"train/a": "a", "train/b": "b", "test/test": None, "test/notes": None},
        {"train/a": "a", "train/b": "b", "test/unknown": None, "val/a": "a*"},
        {"train/a/images": "a", "train/b/images": "b", "val/images": None, "test/images": None},
        {"train/a": "a", "train/b": "b", "test/a/2023": "a*", "test/a/2024": "a*"},
        {"photos": "photos", "drawings": "drawings"},
        {"masks": "masks", "faces": "faces"},
        {"bullet train": "bullet train", "test tube": "test tube"},
        {"bus/bus": "bus", "train/train": "train"},
    ],
    ids=" ".join,
)
def test_each_subfolder_gets_its_class_and_side(read, expected):
    assert read(expected) == expected


@pytest.mark.parametrize(
    ("subfolders", "message"),
    [
        (["seg_train", "seg_test", "seg_pred"], "seg_test and seg_train, but no classes"),
        (["train/train", "test1/test1"], "no classes in them"),
        (["train/images", "train/labels", "valid/images"], "no classes in them.*table"),
        (["images/train", "images/val", "labels"], "no classes in them"),
        (["images/a", "images/b", "samples"], "could be inside 'images', or beside it"),
    ],
)
def test_an_unclear_layout_is_refused(read, subfolders, message):
    with pytest.raises(ValueError, match=message):
        read(subfolders)
