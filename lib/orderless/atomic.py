"""Files that appear whole or not at all."""

import os
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SCRATCH = ".orderless.partial"


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write, which takes the place of `path` if the block succeeds.

    It gets the owner and permissions that `path`, or `like`, has when the block starts. A link
    stays one.
    """
    path = path.resolve()
    earlier = like or path
    with scratch_folder(path.parent) as folder:
        partial = folder / "file"
        template = folder / "permissions"  # the block may delete the earlier file
        if earlier.exists():
            copy_permissions(earlier, template)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if template.exists():
            copy_permissions(template, partial)
        partial.replace(path)


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target`, which is made if it is missing, the owner and permissions of `source`."""
    target.touch()
    status = source.stat()
    with suppress(PermissionError, AttributeError):  # Windows has no chown
        os.chown(target, -1, status.st_gid)  # any member of the group may do this
        os.chown(target, status.st_uid, -1)  # but only root this
    shutil.copystat(source, target)
    os.utime(target)


@contextmanager
def scratch_folder(place: Path) -> Iterator[Path]:
    """A hidden folder in `place`. Those that killed processes of this machine left there go."""
    import psutil

    shared, host = place / SCRATCH, socket.gethostname()
    own = shared / f"{host}@{os.getpid()}@{uuid.uuid4().hex}"
    place.mkdir(parents=True, exist_ok=True)
    for attempt in reversed(range(10)):  # another writer may just be removing the shared folder
        try:
            own.mkdir(parents=True)
            break
        except (FileNotFoundError, FileExistsError):
            if not attempt:
                raise
    try:
        for other in shared.glob(f"{host}@*@*"):
            if not psutil.pid_exists(int(other.name.split("@")[-2])):
                shutil.rmtree(other, ignore_errors=True)
        yield own
    finally:
        shutil.rmtree(own, ignore_errors=True)
        with suppress(OSError):
            shared.rmdir()
