"""Files that appear whole or not at all."""

import glob
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil
from boltons.fileutils import atomic_save


@contextmanager
def replacing(
    path: Path, like: os.stat_result | None = None, *, tidy: bool = True
) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` if the block succeeds.

    It gets the owner and permissions that `path` has now, or those in `like`. A link stays one.
    `tidy` deletes what killed writes of it have left, which means listing its folder.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    like = like or status_of(path)
    mode = like.st_mode & 0o777 if like else None
    if tidy:
        for litter in path.parent.glob(f".{glob.escape(path.name)}.[0-9]*-*.partial"):
            process = litter.suffixes[-2][1:].partition("-")[0]
            if process.isdecimal() and not psutil.pid_exists(int(process)):
                litter.unlink(missing_ok=True)
    # A name for each writer, since all of torchrun's processes may save one file.
    hidden = f".{path.name}.{os.getpid()}-{threading.get_native_id()}.partial"
    with atomic_save(path, part_file=hidden, overwrite_part=True, file_perms=mode) as file:
        if like:
            with suppress(PermissionError, AttributeError):  # Windows has no owners
                os.fchown(file.fileno(), -1, like.st_gid)  # any member of the group may do this
                os.fchown(file.fileno(), like.st_uid, -1)  # but only root this
        yield file


def status_of(path: Path) -> os.stat_result | None:
    """Its owner and permissions, for `replacing` it after it was deleted."""
    return path.stat() if path.exists() else None
