import hashlib
import shutil

import miniature
import pytest
import torch

from lab.data import omniglot
from lab.data.download import DataError
from lab.paths import data_folder


@pytest.fixture
def folder(checkout, monkeypatch):
    miniature.characters(checkout / "data")
    miniature.trust(checkout / "data", monkeypatch.setitem)
    return checkout / "data/omniglot-py"


def load():
    return omniglot.load_characters.__wrapped__("omniglot")


def leaks(train, test):
    seen = {image.numpy().tobytes() for image in train.flatten(0, 1)}
    turned = torch.cat([test.flatten(0, 1).rot90(turns, (2, 3)) for turns in range(4)])
    return sum(image.numpy().tobytes() in seen for image in turned)


def test_no_test_character_is_trained_on_in_any_rotation(folder):
    train, test = load()
    assert (train.shape, test.shape) == ((32, 20, 1, 28, 28), (20, 20, 1, 28, 28))
    assert torch.equal(train[5], train[4].rot90(1, (2, 3)))
    assert train.float().mean() < 100  # inverted
    assert leaks(train, test) == 0
    assert leaks(torch.cat([train, test[1:2]]), test) == 4 * 20


@pytest.mark.skipif(not (data_folder() / "omniglot-py").is_dir(), reason="needs Omniglot")
def test_nor_in_the_real_data():
    train, test = load()
    assert (len(train), len(test), leaks(train, test)) == (4 * 1200, 4 * 423, 0)


def test_a_list_that_would_leak_one_rotation_is_refused(folder, monkeypatch):
    with (folder / "splits/vinyals/trainval.txt").open("a") as file:
        file.write("Test/character03/rot180\n")
    with pytest.raises(DataError, match=r"trainval\.txt is not the published list"):
        load()
    miniature.trust(folder.parent, monkeypatch.setitem)
    with pytest.raises(DataError, match="Test/character03 is listed both"):
        load()


def test_a_list_saved_on_windows(folder):
    clean, path = omniglot.characters("test"), folder / "splits/vinyals/test.txt"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert omniglot.characters("test") == clean


@pytest.mark.parametrize("behaviour", ["missing", "html", "cut off"])
def test_downloads(folder, server, monkeypatch, behaviour):
    expected = load()
    server.files = {path.name: path.read_bytes() for path in folder.rglob("*.*")}
    for name in omniglot.MD5:
        monkeypatch.setitem(omniglot.MD5, name, hashlib.md5(server.files[name]).hexdigest())
    monkeypatch.setattr(omniglot, "URL", server.url)
    monkeypatch.setattr(omniglot, "SPLIT_URL", server.url)
    for path in folder.glob("*.zip"):
        path.unlink()
    server.behaviour = behaviour
    with pytest.raises(DataError, match=r"(?s)images_background\.zip is missing.*by hand.*quick"):
        load()
    assert [path.name for path in folder.iterdir()] == ["splits"]

    server.behaviour = "good"
    shutil.rmtree(folder)
    assert all(map(torch.equal, load(), expected))
