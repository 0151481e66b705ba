"""Files that appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from boltons.fileutils import atomic_save


@contextmanager
def replacing(path: Path, like: os.stat_result | None = None) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` if the block succeeds.

    It gets the owner and permissions that `path` has now, or those in `like`. A link stays one.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    like = like or status_of(path)
    mode = like.st_mode & 0o777 if like else None
    # The next write takes the same hidden name, and so clears what a killed one left.
    hidden = f".{path.name}.partial"
    with atomic_save(path, part_file=hidden, overwrite_part=True, file_perms=mode) as file:
        if like:
            with suppress(PermissionError, AttributeError):  # Windows has no owners
                os.fchown(file.fileno(), -1, like.st_gid)  # any member of the group may do this
                os.fchown(file.fileno(), like.st_uid, -1)  # but only root this
        yield file


def status_of(path: Path) -> os.stat_result | None:
    """Its owner and permissions, for `replacing` it after it was deleted."""
    return path.stat() if path.exists() else None
