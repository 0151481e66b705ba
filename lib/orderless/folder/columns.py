"""Which columns of a table hold the files, the classes and the split."""

import re
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from orderless.folder.layout import SPLITS, is_photo
from orderless.folder.naming import FileIndex, comparable
from orderless.folder.table import Row

# Headings are compared in lower case, without spaces or punctuation, so "#" is an empty one.
FILE_HEADINGS = "(file|image|img|photo|picture|pic|path|fname)+(name|id|no|nr|number)?"
CLASS_HEADINGS = "class|label|category|classname|labelname|target"
FAMILIAR_HEADINGS = f"{FILE_HEADINGS}|{CLASS_HEADINGS}|id"
SPLIT_HEADINGS = "split|set|subset|partition"
ROW_NUMBER_HEADINGS = r"(unnamed|level|x|column)?\d*|index|idx|(row|line|sr?)?(no?|nr|num|number|)"
TRUE = {"1", "1,0", "true", "yes"}
FALSE = {"0", "0,0", "false", "no", ""}


class Column(NamedTuple):
    number: int  # from 1
    heading: str | None  # None in a table without headings
    cells: list[str]

    @property
    def title(self) -> str:
        return self.heading or f"column {self.number}"

    def is_headed(self, pattern: str) -> bool:
        return self.heading is not None and _is_heading(self.heading, pattern)


class Record(NamedTuple):
    line: int
    file: str
    labels: list[str]  # a one-hot row may mark several
    split: str | None  # as it is spelt, or None in a table without that column


def records(table: Path, rows: list[Row], index: FileIndex) -> list[Record]:
    """What each row below the headings says."""
    headings, body = _headings_and_body(table, rows, index)
    columns = _columns(headings, body, index)
    files = _file_column(table, columns, index)
    others = [column for column in columns if column is not files and any(column.cells)]
    splits = _split_column(table, others)
    labels = _labels(table, [column for column in others if column is not splits])
    found = []
    for position, row in enumerate(body):
        split = splits.cells[position] if splits else None
        found.append(Record(row.line, files.cells[position], labels[position], split))
    return found


def _headings_and_body(
    table: Path, rows: list[Row], index: FileIndex
) -> tuple[list[str] | None, list[Row]]:
    """The headings, if any, and the rows below them, without repeats of the headings."""
    columns = _columns(None, rows, index)
    if len(columns) < 2 or not any(_files_named(column, index) for column in columns):
        raise _no_files(table)
    files = max(columns, key=lambda column: _files_named(column, index))
    position = _heading_position(rows, files, index)
    if position is None:
        return None, rows
    headings = rows[position].cells
    return headings, [row for row in rows[position + 1 :] if row.cells != headings]


def _heading_position(rows: list[Row], files: Column, index: FileIndex) -> int | None:
    """Which of the rows above the first file has the headings, if any."""
    # Those rows may also be titles, or name files that are gone and share values with later rows.
    values: set[tuple[int, str]] = set()
    for row, name in zip(rows, files.cells, strict=True):
        if index.could_name(name):
            values.update(pair for pair in enumerate(row.cells) if pair[1])
    familiar = set()
    distinct = set()
    for position, (row, name) in enumerate(zip(rows, files.cells, strict=True)):
        if index.could_name(name) or is_photo(name):
            break
        is_title = not any(row.cells[1:])
        if not is_title and any(_is_heading(cell, FAMILIAR_HEADINGS) for cell in row.cells):
            familiar.add(position)
        if values.isdisjoint(enumerate(row.cells)):
            distinct.add(position)
    return max(familiar & distinct or familiar or distinct, default=None)


def _columns(headings: list[str] | None, body: list[Row], index: FileIndex) -> list[Column]:
    columns = []
    for position, cells in enumerate(zip(*(row.cells for row in body), strict=True)):
        heading = headings[position] if headings else None
        columns.append(Column(position + 1, heading, list(cells)))
    if headings and _lacks_first_heading(columns, index):
        return _columns(["", *headings[:-1]], body, index)
    return columns


def _lacks_first_heading(columns: list[Column], index: FileIndex) -> bool:
    """R writes row names without a heading, so the others stand one column too far left."""
    first, *others = columns
    last = columns[-1]
    if not first.heading or last.heading or not all(last.cells):
        return False
    if not _holds_numbers(first) or _repeats(first):
        return False
    return any(2 * _files_named(column, index) > _files_named(first, index) for column in others)


def _file_column(table: Path, columns: list[Column], index: FileIndex) -> Column:
    """The column that names the files. Of several that disagree, its heading must say so."""
    naming = []
    for column in columns:
        if _files_named(column, index) and not column.is_headed(CLASS_HEADINGS):
            naming.append(column)
    candidates = [column for column in naming if not _numbers_rows(column, columns)]
    if not naming:
        raise _no_files(table)
    if not candidates:
        raise ValueError(
            f"only {naming[0].title!r} of {table} matches files of the folder, but it seems to "
            'number the rows. If it does name the files, head it "file".'
        )

    # Classes 0 and 1 match 0.jpg and 1.jpg by chance.
    most = max(_files_named(column, index) for column in candidates)
    rivals = []
    for column in candidates:
        names_many = 2 * _files_named(column, index) > most
        if names_many or column.is_headed(FILE_HEADINGS) or _holds_paths(column, index):
            rivals.append(column)
    headed = [column for column in rivals if column.is_headed(FILE_HEADINGS)]
    spelt_out = [column for column in rivals if not _holds_numbers(column)]
    ids = [column for column in rivals if column.is_headed("id") and not _counts_up(column)]
    for group in (rivals, headed, spelt_out, ids):
        if group and all(_agree(*pair, index) for pair in combinations(group, 2)):
            paths = [column for column in group if _holds_paths(column, index)]
            return max(paths or group, key=lambda column: _files_named(column, index))
    raise ValueError(
        f"it is unclear which of {_titles(rivals)} in {table} names the files, and they disagree. "
        'Head just one "file".'
    )


def _numbers_rows(column: Column, columns: list[Column]) -> bool:
    """By its heading, as a shuffled index has no order, or by counting up beside the files."""
    if not _holds_numbers(column) or column.is_headed(FILE_HEADINGS):
        return False
    if column.is_headed(ROW_NUMBER_HEADINGS):
        return True
    if not _counts_up(column):
        return False
    return any(other.is_headed(FILE_HEADINGS) or is_photo(other.cells[0]) for other in columns)


def _agree(first: Column, second: Column, index: FileIndex) -> bool:
    """Whether no row names one file in one column and another in the other."""
    for one, other in zip(first.cells, second.cells, strict=True):
        files = index.match(one).files
        other_files = index.match(other).files
        if files and other_files and set(files).isdisjoint(other_files):
            return False
    return True


def _holds_paths(column: Column, index: FileIndex) -> bool:
    """Whether it has paths into the folder. They beat names, which recur in other folders."""
    for cell in column.cells:
        files, base = index.match(cell)
        if files and index.is_here(base) and re.search(r"[/\\]", cell):
            return True
    return False


def _split_column(table: Path, columns: list[Column]) -> Column | None:
    """By its heading, or else by what it holds."""
    found = [column for column in columns if column.is_headed(SPLIT_HEADINGS)]
    if not found:
        for column in columns:
            values = {cell.casefold() for cell in column.cells if cell}
            if values <= SPLITS.keys() and not column.is_headed(CLASS_HEADINGS):
                found.append(column)
    if len(found) > 1:
        raise ValueError(
            f"it is unclear which of {_titles(found)} in {table} holds the split. "
            'Head just one "split".'
        )
    return found[0] if found else None


def _labels(table: Path, columns: list[Column]) -> list[list[str]]:
    """The classes of each row: from the column so headed, one-hot columns or the only other."""
    candidates = [column for column in columns if column.is_headed(CLASS_HEADINGS)]
    if not candidates:
        columns = [column for column in columns if not _is_index(column)]
        flags = [column for column in columns if column.heading and _holds_flags(column)]
        rest = [column for column in columns if column not in flags]
        if len(flags) > 1 and not any(_could_hold_classes(column) for column in rest):
            return _one_hot_labels(table, flags)
        filled = [column for column in columns if _is_mostly_filled(column)] or columns
        candidates = [column for column in filled if _repeats(column)] or filled
    if not candidates:
        raise ValueError(f'{table} has no column of classes. Add one, headed "class".')
    if len(candidates) > 1:
        raise ValueError(
            f"it is unclear which of {_titles(candidates)} in {table} holds the class. Head just "
            'one "class", and any split "split". A one-hot table may hold only 0 and 1 '
            "beside the files."
        )
    return [[cell] if cell else [] for cell in candidates[0].cells]


def _one_hot_labels(table: Path, flags: list[Column]) -> list[list[str]]:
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


def _could_hold_classes(column: Column) -> bool:
    """Whether it is mostly filled, with several values that recur, unlike notes or ids."""
    filled = [cell for cell in column.cells if cell]
    return _is_mostly_filled(column) and 1 < len(set(filled)) <= len(filled) / 2


def _is_mostly_filled(column: Column) -> bool:
    return 2 * column.cells.count("") < len(column.cells)


def _is_index(column: Column) -> bool:
    """Whether it holds row numbers, and not classes that are numbered under a like heading."""
    is_varied = 3 * len(set(column.cells)) > len(column.cells)
    is_headed = column.is_headed(ROW_NUMBER_HEADINGS)
    return is_headed and is_varied and _holds_numbers(column) and not _holds_flags(column)


def _files_named(column: Column, index: FileIndex) -> int:
    return sum(index.could_name(cell) for cell in set(column.cells))


def _holds_flags(column: Column) -> bool:
    return {comparable(cell) for cell in set(column.cells)} <= TRUE | FALSE


def _holds_numbers(column: Column) -> bool:
    """Whether most of its values are whole numbers. A last row may say "Total"."""
    values = set(column.cells) - {""}
    return 2 * sum(comparable(value).isdecimal() for value in values) > len(values)


def _counts_up(column: Column) -> bool:
    """Whether its numbers go 0, 1, 2 or 1, 2, 3, to the end."""
    numbers = [int(cell) for cell in map(comparable, column.cells) if cell.isdecimal()]
    return numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))


def _repeats(column: Column) -> bool:
    return len(set(column.cells)) < len(column.cells)


def _is_heading(cell: str, pattern: str) -> bool:
    return re.fullmatch(pattern, re.sub(r"[\W_]", "", cell.casefold())) is not None


def _titles(columns: list[Column]) -> list[str]:
    return [column.title for column in columns]


def _no_files(table: Path) -> ValueError:
    return ValueError(
        f"{table} needs a column of file names and one of classes, "
        "but no column names a file of the folder"
    )
