import hashlib
import shutil
from pathlib import Path

import pytest

from lab.data import cifar
from lab.data.download import DataError


@pytest.fixture
def folder(checkout, monkeypatch):
    """Batches of one image each: a label, then a red, a green and a blue plane."""
    folder = checkout / "data/cifar-10-batches-bin"
    folder.mkdir(parents=True)
    for label, name in enumerate(cifar.MD5):
        record = bytes([label] + [10] * 1024 + [20] * 1024 + [*range(32)] * 32)
        (folder / name).write_bytes(record)
        monkeypatch.setitem(cifar.MD5, name, hashlib.md5(record).hexdigest())
    return folder


def load():
    return cifar.load_small_photos.__wrapped__("cifar-10")


def test_the_binary_layout(folder):
    train, test = load()
    assert (train.labels.tolist(), test.labels.tolist()) == ([0, 1, 2, 3, 4], [5])
    assert train.pixels[4, :, 3, 7].tolist() == [10, 20, 7]


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_a_bad_batch_is_named(folder, damage):
    damage(folder / "data_batch_3.bin")
    with pytest.raises(DataError, match=r"data_batch_3\.bin .*quick"):
        load()


@pytest.mark.parametrize("behaviour", ["missing", "html", "cut off"])
def test_downloads(folder, server, monkeypatch, behaviour):
    archive = Path(shutil.make_archive("made", "gztar", folder.parent, folder.name)).read_bytes()
    shutil.rmtree(folder)
    server.files, server.behaviour = {"cifar.tar.gz": archive}, behaviour
    monkeypatch.setattr(cifar, "URL", f"{server.url}cifar.tar.gz")
    monkeypatch.setattr(cifar, "CHECKSUM", f"md5:{hashlib.md5(archive).hexdigest()}")
    with pytest.raises(DataError, match=r"(?s)cifar\.tar\.gz is missing.*by hand.*quick"):
        load()
    assert not list(folder.parent.iterdir())
    server.behaviour = "good"
    assert len(load()[0].labels) == 5
