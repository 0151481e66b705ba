"""Which columns of a table hold the files, the classes and the split.

A heading decides, and without one the cells do. Where several columns remain, the table is refused.
"""

import re
from collections.abc import Callable
from itertools import combinations, pairwise
from pathlib import Path
from typing import NamedTuple

from orderless.folder.layout import SPLITS, is_photo
from orderless.folder.naming import FileIndex, comparable
from orderless.folder.table import Cells, Row

# Headings are compared in lower case, without spaces or punctuation, so "#" is an empty one.
FILE_HEADINGS = "(file|image|img|photo|picture|pic|path|fname)+(name|id|no|nr|number)?"
CLASS_HEADINGS = "class|label|category|classname|labelname|target"
FAMILIAR_HEADINGS = f"{FILE_HEADINGS}|{CLASS_HEADINGS}|id"
SPLIT_HEADINGS = "split|set|subset|partition"
ROW_NUMBER_HEADINGS = r"(unnamed|level|x|column)?\d*|index|idx|(row|line|sr?)?(no?|nr|num|number|)"
TRUE = {"1", "1,0", "true", "yes"}
FALSE = {"0", "0,0", "false", "no", ""}


class Record(NamedTuple):
    line: int
    file: str
    labels: list[str]  # a one-hot row may mark several
    split: str | None  # as it is spelt, or None in a table without that column


class Column:
    """The cells below one heading, and what they look like."""

    def __init__(self, number: int, heading: str | None, cells: Cells, index: FileIndex) -> None:
        self.heading = heading  # None in a table without headings
        self.title = heading or f"column {number}"
        self.cells = cells
        self.values = set(cells)
        self.files_named = sum(index.could_name(value) for value in self.values)
        self.has_paths = any(index.is_path_here(value) for value in self.values)
        self.has_flags = all(comparable(value) in TRUE | FALSE for value in self.values)
        self.has_repeats = len(self.values) < len(cells)

    def is_headed(self, pattern: str) -> bool:
        return self.heading is not None and _is_heading(self.heading, pattern)

    def is_mostly(self, test: Callable[[str], bool]) -> bool:
        """Whether over half of its cells pass. A last row may say "Total"."""
        return 2 * sum(map(test, self.cells)) > len(self.cells)

    def could_number_rows(self) -> bool:
        """By its heading, since a shuffled index has no order."""
        return self.is_headed(ROW_NUMBER_HEADINGS) and self.is_mostly(_is_number)


def records(table: Path, rows: list[Row], index: FileIndex) -> list[Record]:
    """What each row below the headings says."""
    headings = _heading_row(table, rows, index)
    if headings is not None:
        rows = [row for row in rows if row.line > headings.line and row.cells != headings.cells]
    columns = _columns(headings, rows, index)
    files = _file_column(table, columns, index)
    others = [column for column in columns if column is not files and any(column.cells)]
    splits = _split_column(table, others)
    labels = _labels(table, [column for column in others if column is not splits])
    found = []
    for position, row in enumerate(rows):
        split = splits.cells[position] if splits else None
        found.append(Record(row.line, files.cells[position], labels[position], split))
    return found


def _heading_row(table: Path, rows: list[Row], index: FileIndex) -> Row | None:
    """Which of the rows above the first file has the headings, if any."""
    columns = _columns(None, rows, index)
    if len(columns) < 2 or not any(column.files_named for column in columns):
        raise ValueError(
            f"{table} needs a column of file names and one of classes, "
            "but no column names a file of the folder"
        )
    names = max(columns, key=lambda column: column.files_named).cells
    # Those rows may also be titles, or name files that are gone and share values with later rows.
    values: set[tuple[int, str]] = set()
    for row, name in zip(rows, names, strict=True):
        if index.could_name(name):
            values.update(pair for pair in enumerate(row.cells) if pair[1])
    familiar = set()
    distinct = set()
    for row, name in zip(rows, names, strict=True):
        if index.could_name(name) or is_photo(name):
            break
        is_title = not any(row.cells[1:])
        if not is_title and any(_is_heading(cell, FAMILIAR_HEADINGS) for cell in row.cells):
            familiar.add(row)
        if values.isdisjoint(enumerate(row.cells)):
            distinct.add(row)
    return max(familiar & distinct or familiar or distinct, default=None)


def _columns(headings: Row | None, rows: list[Row], index: FileIndex) -> list[Column]:
    columns = []
    for position, cells in enumerate(zip(*(row.cells for row in rows), strict=True)):
        heading = headings.cells[position] if headings else None
        columns.append(Column(position + 1, heading, cells, index))
    if headings and _lacks_first_heading(columns):
        return _columns(headings._replace(cells=("", *headings.cells[:-1])), rows, index)
    return columns


def _lacks_first_heading(columns: list[Column]) -> bool:
    """R writes row numbers without a heading, so the others stand one column too far left."""
    first, *others = columns
    last = others[-1]
    if not first.heading or last.heading or not all(last.cells):
        return False
    has_rival = any(2 * column.files_named > first.files_named for column in others)
    return has_rival and first.is_mostly(_is_number) and not first.has_repeats


def _file_column(table: Path, columns: list[Column], index: FileIndex) -> Column:
    """The column that names the files. Of several that disagree, its heading must say so."""
    columns = [column for column in columns if not column.is_headed(CLASS_HEADINGS)]
    explicit = [
        column
        for column in columns
        if column.is_headed(FILE_HEADINGS) or column.has_paths or column.is_mostly(is_photo)
    ]
    candidates = [column for column in explicit if column.files_named]
    if not candidates:  # then there are bare ids, though classes 0 and 1 match 0.jpg and 1.jpg too
        ids = [column for column in columns if not column.could_number_rows()]
        if explicit:  # its files are gone, and the numbers beside it may only count its rows
            ids = [column for column in ids if not _counts_up(column)]
        most = max((column.files_named for column in ids), default=0)
        candidates = [column for column in ids if 2 * column.files_named > most]
    if not candidates:
        raise ValueError(
            f"no column of {table} clearly names files of the folder. Those that match some may "
            'only number the rows or the classes. Head the column of files "file".'
        )

    headed = [column for column in candidates if column.is_headed(FILE_HEADINGS)]
    keys = [column for column in candidates if column.is_headed("id") and not _counts_up(column)]
    for group in (candidates, headed, keys):
        if group and all(_agree(*pair, index) for pair in combinations(group, 2)):
            # Paths beat names, which recur in other folders.
            return max(group, key=lambda column: (column.has_paths, column.files_named))
    raise _unclear(table, candidates, "file", " They disagree.")


def _agree(first: Column, second: Column, index: FileIndex) -> bool:
    """Whether no row names one file in one column and another in the other."""
    for one, other in zip(first.cells, second.cells, strict=True):
        files = index.match(one).files
        other_files = index.match(other).files
        if files and other_files and set(files).isdisjoint(other_files):
            return False
    return True


def _split_column(table: Path, columns: list[Column]) -> Column | None:
    """The column that says train, val or test, if any."""
    candidates = [column for column in columns if column.is_headed(SPLIT_HEADINGS)]
    if not candidates:
        for column in columns:
            values = {value.casefold() for value in column.values if value}
            if values <= SPLITS.keys() and not column.is_headed(CLASS_HEADINGS):
                candidates.append(column)
    if len(candidates) > 1:
        raise _unclear(table, candidates, "split")
    return candidates[0] if candidates else None


def _labels(table: Path, columns: list[Column]) -> list[list[str]]:
    """The classes of each row: from the column so headed, one-hot columns or the only other."""
    candidates = [column for column in columns if column.is_headed(CLASS_HEADINGS)]
    if not candidates:
        columns = [column for column in columns if not _is_index(column)]
        filled = [column for column in columns if column.is_mostly(bool)]
        recurring = [column for column in filled if column.has_repeats]
        flags = [column for column in columns if column.heading and column.has_flags]
        if len(flags) > 1 and all(column in flags or _is_aside(column) for column in recurring):
            return _one_hot_labels(table, flags)
        candidates = recurring or filled or columns
    if not candidates:
        raise ValueError(f'{table} has no column of classes. Add one, headed "class".')
    if len(candidates) > 1:
        advice = ' Head any split "split". A one-hot table may hold only 0 and 1 beside the files.'
        raise _unclear(table, candidates, "class", advice)
    return [[cell] if cell else [] for cell in candidates[0].cells]


def _one_hot_labels(table: Path, flags: list[Column]) -> list[list[str]]:
    """The titles of the columns that each row marks."""
    labels: list[list[str]] = [[] for _ in flags[0].cells]
    for column in flags:
        for marked, cell in zip(labels, column.cells, strict=True):
            if comparable(cell) in TRUE:
                marked.append(column.title)
    single = sum(len(marked) == 1 for marked in labels)
    if 2 * single <= len(labels):
        raise ValueError(
            f"only {single} of {len(labels)} rows in {table} mark just one of {_titles(flags)}, "
            'but a photo needs one class. If one column holds it, head that "class".'
        )
    return labels


def _is_index(column: Column) -> bool:
    """Whether it holds row numbers, and not classes that are numbered under a like heading."""
    is_varied = 3 * len(column.values) > len(column.cells)
    return column.could_number_rows() and is_varied and not column.has_flags


def _is_aside(column: Column) -> bool:
    """Whether it has too few or too many values for classes, as a constant or notes do."""
    return not 1 < len(column.values - {""}) <= len(column.cells) / 2


def _counts_up(column: Column) -> bool:
    """Whether it has numbers that go 0, 1, 2 or 1, 2, 3, to the end."""
    numbers = [int(comparable(cell)) for cell in column.cells if _is_number(cell)]
    return bool(numbers) and numbers[0] <= 1 and all(b == a + 1 for a, b in pairwise(numbers))


def _is_number(cell: str) -> bool:
    return comparable(cell).isdecimal()


def _is_heading(cell: str, pattern: str) -> bool:
    return re.fullmatch(pattern, re.sub(r"[\W_]", "", cell.casefold())) is not None


def _titles(columns: list[Column]) -> list[str]:
    return [column.title for column in columns]


def _unclear(table: Path, columns: list[Column], role: str, advice: str = "") -> ValueError:
    return ValueError(
        f"it is unclear which of {_titles(columns)} in {table} holds the {role}. "
        f'Head just one "{role}".{advice}'
    )
