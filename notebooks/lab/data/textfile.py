"""The text files in which data sets list their images."""

from pathlib import Path

from lab.data.download import DataError


def read_lines(path: Path, advice: str) -> dict[int, str]:
    """The lines that are not blank, stripped and with forward slashes, by number."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise DataError(f"{path} cannot be read as UTF-8 text: {error}. {advice}") from error
    cleaned = (line.strip().replace("\\", "/") for line in lines)
    if found := {number: line for number, line in enumerate(cleaned, 1) if line}:
        return found
    raise DataError(f"{path} is empty. {advice}")
