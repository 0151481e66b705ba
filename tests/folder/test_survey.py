import os
import shutil
import unicodedata

import pytest
import torch
from PIL import Image

from orderless.folder import survey


@pytest.fixture
def look(tmp_path):
    return lambda: survey(tmp_path / "photos", tmp_path / "out", 32, progress=False)


def snapshot(folder):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


def test_unbalanced_classes_are_split_and_left_untouched(add, look, tmp_path):
    add("big cat", 12, ".JPG")
    add("Ærø $x_1$/2024", 3, ".webp")
    for name in (".DS_Store", "big cat/._photo 0.JPG", "big cat/Thumbs.db"):
        (tmp_path / "photos" / name).write_text("clutter")
    add(".ipynb_checkpoints", 3)
    add("__MACOSX/big cat", 1)
    before = snapshot(tmp_path / "photos")
    train, test, left_out, own_split = look()
    assert train.class_names == ["big cat", "Ærø $x_1$"] and not left_out and not own_split
    assert (train.labels.bincount().tolist(), test.labels.bincount().tolist()) == ([9, 2], [3, 1])
    assert not set(train.names) & set(test.names)
    assert torch.equal(train[0][0], train.read(tmp_path / "photos" / train.names[0]))
    assert snapshot(tmp_path / "photos") == before
    assert look().test.names == test.names


def test_the_folders_own_split_is_kept_without_its_leaks(add, look, tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    known, _ = add("Train/café", 2), add("Train/bar", 2)
    add("val/bar", 1)
    add(f"test/{decomposed}", 1)
    (tmp_path / "photos/test/bar").mkdir()
    Image.open(known[0]).save(tmp_path / "photos/test/bar/copy.bmp")
    train, test, left_out, own_split = look()
    assert own_split and train.class_names == ["bar", "café"]
    assert (len(train), test.labels.tolist()) == (5, [1])
    assert left_out == {
        "test/bar/copy.bmp": "also in training: the same picture as Train/café/photo 0.png"
    }


def test_every_file_is_used_or_listed(add, look, tmp_path):
    cats, _, _ = add("cat", 5), add("dog", 3), add(".", 1)
    shutil.copy(cats[0], cats[0].with_name("twin.png"))
    shutil.copy(cats[1], tmp_path / "photos/dog/cat.png")
    (tmp_path / "photos/dog/broken.jpg").write_text("<html>")
    (tmp_path / "photos/dog/gone.jpg").symlink_to("nowhere")
    (tmp_path / "photos/dog/loop").symlink_to(tmp_path / "photos")
    (tmp_path / "photos/dog" / os.fsdecode(b"caf\xe9.txt")).touch()
    train, test, left_out, _ = look()
    assert len(train) + len(test) == 7
    assert {name: why.split(":")[0] for name, why in left_out.items()} == {
        "cat/photo 1.png": "in two classes",
        "cat/twin.png": "repeated",
        "dog/broken.jpg": "unreadable",
        "dog/caf\\xe9.txt": "unreadable",
        "dog/cat.png": "repeated",
        "dog/gone.jpg": "unreadable",
        "photo 8.png": "not in a class's folder",
    }


@pytest.mark.parametrize(
    ("subfolders", "classes", "own_split"),
    [
        (["bus", "train"], ["bus", "train"], False),
        (["train/bus", "train/train"], ["bus", "train"], False),
        (["training/a", "training/b", "valid/a"], ["a", "b"], True),
        (["seg_train/a", "seg_train/b", "seg_test/a"], ["a", "b"], True),
        (["train/a", "train/b", "val/a", "test"], ["a", "b"], True),
        (["trainset/a", "trainset/b", "testset/a"], ["a", "b"], True),
        (["TrainImages/a", "TrainImages/b", "TestImages/a"], ["a", "b"], True),
        (["trainval/a", "trainval/b", "test/a"], ["a", "b"], True),
        (["toy train/2024", "car"], ["car", "toy train"], False),
    ],
)
def test_layouts(add, look, subfolders, classes, own_split):
    for subfolder in subfolders:
        add(subfolder, 3)
    found = look()
    assert (found.train.class_names, found.own_split) == (classes, own_split)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({}, "does not exist"),
        ({".": 0}, "no class with a readable photo"),
        ({".": 4}, "subfolder for each class"),
        ({"cat": 4, "dog": 0}, "only one class, 'cat'"),
        ({"cat": 4, "dog": 2}, "needs 3 different photos to split.*'dog' has 2. Add"),
        ({"car/2023": 3, "train/2023": 3, "train/2024": 3}, "ambiguous: 'train' could be a class"),
        ({"train": 4, "test": 4}, "no classes in them"),
        ({"train/cat": 2, "train/dog": 2, "test/Dog": 2}, "'Dog' has 0.*Spell"),
    ],
)
def test_a_folder_that_cannot_work_says_why(add, look, counts, message):
    for subfolder, count in counts.items():
        add(subfolder, count)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        look()


def test_home_and_relative_paths_and_an_output_among_the_photos(add, tmp_path, monkeypatch):
    add("a", 3), add("b", 3)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "photos")
    assert survey("~/photos/", "../out", 32).train.names == survey(".", "~", 32).train.names
    with pytest.raises(ValueError, match="among the photos"):
        survey(".", "results", 32)
    assert sorted(path.name for path in (tmp_path / "photos").iterdir()) == ["a", "b"]


def test_a_class_of_unreadable_photos_is_not_dropped(add, look, tmp_path):
    for name, count in {"a": 3, "b": 3, "notes": 0, "phone": 0}.items():
        add(name, count)
    (tmp_path / "photos/notes/read me.txt").touch()
    assert look().train.class_names == ["a", "b"]
    (tmp_path / "photos/phone/IMG_1.HEIC").touch()
    with pytest.raises(ValueError, match=r"(?s)'phone' has 0.*IMG_1.HEIC.*JPEG or PNG"):
        look()


def test_a_changed_photo_is_read_again(add, look, tmp_path):
    path, *_ = add("train/a", 2) + add("train/b", 2) + add("test/a", 1)
    before, times = look().train[0][0], path.stat()
    Image.new("RGB", (60, 40), "white").save(path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    found = look()
    found.prune()
    assert found.train[0][0].eq(1).all() and not before.eq(1).all()
    assert len([*tmp_path.glob("out/small_copies/*")]) == 5


def test_what_killed_writes_left_is_pruned(add, look, tmp_path):
    add("a", 3), add("b", 3)
    copies = look().train.copies[0].parent
    (copies / ".notes.partial").touch()
    before = set(copies.iterdir())
    (copies / f".{'5' * 32}.png.4194305-1.partial").touch()  # of a photo that is gone
    look().prune()
    assert set(copies.iterdir()) == before
