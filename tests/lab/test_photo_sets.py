import shutil

import miniature
import pytest
import torch
from PIL import Image

from lab.data import actions_aircraft_indoor, scenes_imagenet
from lab.data.download import DataError
from lab.data.tasks import Task

SETS = {
    "actions": (miniature.actions, ["climbing", "fixing a car"]),
    "aircraft": (miniature.aircraft, ["BAE 146-300", "F/A-18"]),
    "indoor": (miniature.indoor, ["art studio", "bar"]),
    "scenes": (miniature.scenes, ["n01", "n02"]),
    "imagenet": (miniature.imagenet, ["n01", "n02"]),
    "cub": (miniature.cub, ["Red Bird", "Blue Bird"]),
}
LISTED = ["actions", "aircraft", "indoor"]


@pytest.fixture
def data(checkout):
    return checkout / "data"


def load(name, per_class=None):
    return Task.load.__wrapped__(Task(name, 24, per_class))


@pytest.mark.parametrize("name", SETS)
def test_the_official_layout(data, name):
    make, class_names = SETS[name]
    make(data)
    train, test = load(name)
    assert train.class_names == test.class_names == class_names
    assert (train.labels.tolist(), test.labels.tolist()) == ([0, 0, 0, 1, 1, 1], [0, 0, 1, 1])
    assert not set(train.paths) & set(test.paths)
    assert test[3][0].shape == (3, 24, 24)
    assert [len(each) for each in load(name, per_class=(2, 9))] == [4, 4]

    train.paths[1].write_bytes(train.paths[1].read_bytes()[:700])
    with pytest.raises(DataError, match=f"{train.paths[1].name} cannot be read"):
        train[1]


@pytest.mark.parametrize("name", LISTED)
def test_lists_as_people_save_them(data, name):
    SETS[name][0](data)
    clean = load(name)
    for path in data.rglob("*.txt"):
        lines = reversed(path.read_text().replace("/", "\\").splitlines())
        path.write_bytes(("\ufeff" + " \r\n\r\n".join(lines)).encode())
    for before, after in zip(clean, load(name), strict=True):
        assert (before.paths, before.class_names) == (after.paths, after.class_names)


@pytest.mark.parametrize("name", LISTED)
def test_what_is_missing_or_damaged_is_named(data, name):
    SETS[name][0](data)
    lost = load(name)[1].paths[2]
    lost.unlink()
    with pytest.raises(DataError, match=f"1 of 4 listed images are missing, such as .*{lost.name}"):
        load(name)
    (test_list,) = data.rglob("*[tT]est*.txt")
    (train_list,) = data.rglob("*[tT]rain*.txt")
    test_list.write_text(train_list.read_text())
    with pytest.raises(DataError, match="repeats the image"):
        load(name)
    test_list.write_text("\n<html>\n")
    with pytest.raises(DataError, match=f"line 2 of .*{test_list.name} is damaged"):
        load(name)


def test_the_aircraft_banner_is_cut(data):
    miniature.aircraft(data)
    train, _ = load("aircraft")
    photo = Image.new("RGB", (90, 60), "white")
    photo.paste("black", (0, 0, 90, 40))
    photo.save(train.paths[0], "png")
    assert torch.equal(train[0][0], torch.zeros(3, 24, 24))


def test_a_test_scene_that_copies_a_training_scene_is_dropped(data):
    miniature.scenes(data)
    shutil.copy(data / "Scene15/train/n01/0.JPEG", data / "Scene15/test/n02/copy.jpg")
    (data / "Scene15/test/n02/._10.JPEG").write_text("a resource fork")
    assert [len(each) for each in load("scenes")] == [6, 4]


def test_class_folders_say_what_is_wrong(data):
    with pytest.raises(DataError, match="ImageNet has no public download"):
        load("imagenet")
    miniature.imagenet(data)
    shutil.rmtree(data / "ImageNet/val/n02")
    with pytest.raises(DataError, match="'n02' has images in only one"):
        load("imagenet")
    with pytest.raises(DataError, match="a folder of images for each class"):
        scenes_imagenet.class_folders(data / "ImageNet/train/n01", data / "ImageNet/val", 8)


@pytest.mark.parametrize("behaviour", ["missing", "html", "cut off", "incomplete"])
def test_an_archive_without_a_checksum(data, tmp_path, server, monkeypatch, behaviour):
    miniature.actions(tmp_path / "made")
    archive = shutil.make_archive(tmp_path / "made", "zip", tmp_path / "made/Stanford40")
    server.files = {"Stanford40.zip": (tmp_path / archive).read_bytes()}
    monkeypatch.setattr(actions_aircraft_indoor, "ACTIONS_URL", f"{server.url}Stanford40.zip")
    monkeypatch.setattr(actions_aircraft_indoor, "ACTIONS_PHOTOS", 10 + (behaviour == "incomplete"))
    server.behaviour = behaviour
    with pytest.raises(DataError, match=r"(?s)Stanford40\.zip.*by hand.*quick"):
        load("actions")
    assert not [path for path in data.rglob("*") if path.suffix != ".lock"]

    server.behaviour = "good"
    monkeypatch.setattr(actions_aircraft_indoor, "ACTIONS_PHOTOS", 10)
    assert len(load("actions")[0]) == 6
