"""Fetch a data file on demand."""

import shutil
import tempfile
from pathlib import Path


class DataError(RuntimeError):
    """A data set is missing or damaged. The message says what to do."""


def download(url: str, checksum: str | None, path: Path) -> Path:
    """Return `path` once it holds the file with this checksum ("md5:...").

    A good file is only read. A new one takes its name only after it has passed the check.
    """
    import pooch

    problem = "does not match its checksum" if path.exists() else "is missing"
    try:
        pooch.retrieve(url, checksum, fname=path.name, path=path.parent, progressbar=True)
    except (OSError, ValueError) as error:
        raise DataError(
            f"{path.name} {problem}, and downloading it failed: {error}\n"
            f"Fetch {url} by hand and save it as {path}, or set ORDERLESS_DATA to a folder that "
            'has it, or use profile="quick", which needs no data set.'
        ) from error
    return path


def downloaded_folder(url: str, checksum: str | None, folder: Path) -> Path:
    """Return `folder`, unpacked if need be from a tar archive that holds a folder of that name.

    The archive is kept beside it. The folder appears whole or not at all.
    """
    if folder.is_dir():
        return folder
    from filelock import FileLock

    archive = download(url, checksum, folder.with_name(url.rpartition("/")[2]))
    try:
        with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if not folder.is_dir():
                shutil.unpack_archive(archive, scratch, filter="data")
                Path(scratch, folder.name).rename(folder)
    except OSError as error:
        raise DataError(
            f"unpacking {archive} failed: {error}\nUnpack it by hand as {folder}, or set "
            "ORDERLESS_DATA to a folder that can be written."
        ) from error
    return folder
