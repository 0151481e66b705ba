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

    It gets the owner and permissions of the file that it replaces, or of `like`. A link stays one.
    """
    path = path.resolve()
    with scratch_folder(path.parent) as folder:
        yield (partial := folder / "file")
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if (earlier := like or path).exists():
            with suppress(PermissionError, AttributeError):  # for root alone, and not on Windows
                os.chown(partial, earlier.stat().st_uid, earlier.stat().st_gid)
            shutil.copystat(earlier, partial)
            os.utime(partial)
        partial.replace(path)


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
