"""The rows of a CSV file about photos, whichever program saved it."""

import csv
import io
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

DELIMITERS = ",;\t|"

Cells = tuple[str, ...]


class Row(NamedTuple):
    line: int  # where it starts
    cells: Cells


def read_rows(table: Path, names_file: Callable[[str], bool]) -> list[Row]:
    """The rows that are not empty, padded to one width, by the delimiter that names most files."""
    lines = _lines(table)
    delimiter = max(DELIMITERS, key=lambda each: len(_file_cells(lines, each, names_file)))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    continued = {}  # for each line inside a quoted cell, the line where its row starts
    start = 1
    try:
        for cells in reader:
            rows.append(Row(start, _trimmed(cells)))
            continued.update(dict.fromkeys(range(start + 1, reader.line_num + 1), start))
            start = reader.line_num + 1
    except csv.Error as error:  # the cell outgrew the reader's limit
        raise _stray_quote(table, start, reader.line_num) from error

    # A note may span lines. It has swallowed a row if a line names a file that no row names.
    seen: set[tuple[int, str]] = set()
    for row in rows:
        seen.update(enumerate(row.cells))
    for line, start in continued.items():
        if _file_cells([lines[line - 1]], delimiter, names_file) - seen:
            raise _stray_quote(table, start, line)

    rows = [row for row in rows if any(row.cells)]
    width = max((len(row.cells) for row in rows), default=0)
    return [Row(line, cells + ("",) * (width - len(cells))) for line, cells in rows]


def _lines(table: Path) -> list[str]:
    from charset_normalizer import from_bytes

    if not table.is_file():
        raise FileNotFoundError(f"labels={str(table)!r} is no file")
    encodings = ["utf_8", "utf_16", "cp1252"]
    text = from_bytes(table.read_bytes(), cp_isolation=encodings, threshold=1).best()
    if text is None or "\0" in str(text):
        raise ValueError(f"{table} is no text file; save it as CSV in UTF-8")
    return io.StringIO(unicodedata.normalize("NFC", str(text)), newline="").readlines()


def _file_cells(
    lines: list[str], delimiter: str, names_file: Callable[[str], bool]
) -> set[tuple[int, str]]:
    """The column and text of each cell that names a file. Lines are read singly, so none hides."""
    found: set[tuple[int, str]] = set()
    for line in lines:
        if delimiter in line and len(line) <= csv.field_size_limit():
            cells = _trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            found.update((column, cell) for column, cell in enumerate(cells) if names_file(cell))
    return found


def _trimmed(cells: list[str]) -> Cells:
    return tuple(" ".join(cell.split()) for cell in cells)


def _stray_quote(table: Path, start: int, swallowed: int) -> ValueError:
    return ValueError(
        f'a quote (") on line {start} of {table} is not closed in its row, so line {swallowed} '
        "would be read as part of that cell. Close the quote, or remove it."
    )
