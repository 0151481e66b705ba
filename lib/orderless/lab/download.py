"""Fetch a data file on demand."""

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
