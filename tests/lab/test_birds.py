import hashlib
import shutil

import pytest
import torch
from PIL import Image
from torch import nn

from lab.data import cub
from lab.data.cub import Cub
from lab.data.download import DataError
from lab.data.drawn_birds import DrawnBirds
from lab.runs import frozen

LISTS = {
    "classes.txt": "1 001.Sooty_Tern\n2 002.Ani\n3 003.Absent\n",
    "images.txt": "1 a/1.png\n2 a/2 b.png\n3 a/3.png\n4 a/4.png\n",
    "image_class_labels.txt": "1 1\n2 2\n3 2\n4 3\n",
    "train_test_split.txt": "1 1\n2 1\n3 0\n4 1\n",
    "bounding_boxes.txt": "1 12.0 2.0 99.0 6.0\n2 0 0 1 1\n3 0 0 1 1\n4 0 0 1 1\n",
    "parts/parts.txt": "1 beak\n2 left eye\n",
    "parts/part_locs.txt": "1 1 0.0 0.0 0\n1 2 14.5 5.5 1\n2 1 0 0 0\n",
}


@pytest.fixture
def folder(checkout):
    root = checkout / "data/CUB_200_2011"
    (root / "images/a").mkdir(parents=True)
    (root / "parts").mkdir()
    for name, text in LISTS.items():
        (root / name).write_text(text)
    grey = Image.new("L", (40, 20))
    grey.putpixel((14, 5), 255)
    for name in ("1", "2 b", "3"):
        grey.save(root / f"images/a/{name}.png")
    return root


@pytest.mark.parametrize(
    "resave", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n").replace("1 ", "1\t")]
)
def test_images_boxes_and_parts_share_their_pixels(folder, resave):
    for name, text in LISTS.items():
        (folder / name).write_bytes(resave(text).encode())
    birds = Cub(train=True, classes=[2, 1], size=60)
    assert (birds.class_names, birds.labels.tolist()) == (["Ani", "Sooty Tern"], [1, 0])
    assert len(Cub(train=False, classes=[2, 1], size=60)) == 1
    assert birds.box(0).tolist() == [6, 6, 60, 24]
    ((name, (x, y)),) = birds.parts(0).items()
    image, _ = birds[0]
    assert name == "left eye" and image.shape == (3, 60, 60)
    assert image[0, int(y), int(x)] == image.max() > 0


def test_what_is_missing_or_damaged_is_named(folder):
    with pytest.raises(DataError, match=r"1 of 3 .*4\.png"):
        Cub(train=True, classes=[1, 2, 3], size=8)
    with pytest.raises(DataError, match=r"classes\.txt has no line for number 9"):
        Cub(train=True, classes=[9], size=8)
    (folder / "images/a/1.png").write_text("<html>")
    with pytest.raises(DataError, match=r"1\.png cannot be read"):
        Cub(train=True, classes=[1], size=8)[0]
    (folder / "train_test_split.txt").write_text("1 1\n2 yes\n")
    with pytest.raises(DataError, match=r"line 2 of .*train_test_split\.txt"):
        Cub(train=True, classes=[1], size=8)


def test_the_archive_unpacks_whole_or_not_at_all(folder, monkeypatch):
    archive = folder.with_suffix(".tgz")
    shutil.move(shutil.make_archive("made", "gztar", folder.parent, folder.name), archive)
    shutil.rmtree(folder)
    monkeypatch.setattr(cub, "CHECKSUM", f"md5:{hashlib.md5(archive.read_bytes()).hexdigest()}")

    def disk_full(_, scratch, **options):
        shutil.os.makedirs(f"{scratch}/CUB_200_2011")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DataError, match="No space"):
        # Not by the name "backports", which setuptools unloads once torch.compile imports it.
        patch.setattr("lab.data.download.tarfile.TarFile.extractall", disk_full)
        Cub(train=True, classes=[1], size=8)
    assert not [path for path in folder.parent.iterdir() if path.is_dir()]
    assert len(Cub(train=True, classes=[1, 2], size=8)) == 2


@pytest.mark.parametrize("cue", ["head", "belly"])
def test_a_drawn_birds_class_shows_on_the_cue_alone(cue):
    birds = DrawnBirds(train=True, per_class=2, size=256, cue=cue)
    red, masks = birds[0][0], birds.masks(0)
    assert sum(mask.int() for mask in masks.values()).eq(1).all()
    birds.labels[0] = 1
    changed = (birds[0][0] != red).any(0)
    assert changed[masks[cue]].float().mean() > 0.5 and not changed[~masks[cue]].any()
    assert not torch.equal(DrawnBirds(train=False, per_class=2, size=256, cue=cue)[0][0], red)


def test_feature_maps_are_computed_once_for_each_image(checkout, monkeypatch):
    calls = []
    monkeypatch.setattr(frozen, "_model", lambda *key: calls.append(key) or nn.AvgPool2d(2))
    images = torch.rand(2, 3, 4, 4)
    for _ in range(2):
        torch.testing.assert_close(frozen.FrozenBackbone("one")(images), nn.AvgPool2d(2)(images))
    assert len(calls) == 2
    images[0, 0, 0, 0] /= 2
    frozen.FrozenBackbone("one")(images)
    frozen.FrozenBackbone("other")(images)
    assert len(calls) == 5
    monkeypatch.setattr(frozen, "_backbone_code", lambda: "edited")
    frozen.FrozenBackbone("one")(images)
    assert len(calls) == 7
