import pytest

from orderless.files import replacing

NO_PROCESS = 2**22 + 1


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_interrupted_write_changes_nothing(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "file") as file:
        file.write(b"ne")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"file": b"old"}


def test_a_killed_writers_file_goes_and_a_living_ones_stays(tmp_path):
    (tmp_path / f".a [1].csv.{NO_PROCESS}-7.partial").write_bytes(b"killed")
    (tmp_path / ".a [1].csv.1-7.partial").write_bytes(b"writing")
    with replacing(tmp_path / "a [1].csv") as file:
        file.write(b"new")
    assert contents(tmp_path) == {"a [1].csv": b"new", ".a [1].csv.1-7.partial": b"writing"}


def test_a_link_stays_one_and_permissions_stay(tmp_path):
    (tmp_path / "file").touch(0o640)
    (tmp_path / "link").symlink_to("file")
    with replacing(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_bytes() == b"new"
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640
