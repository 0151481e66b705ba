"""Classes, and perhaps a split, from a table beside a folder of photos."""

from collections import defaultdict
from pathlib import Path

from orderless.folder.columns import Record, records
from orderless.folder.layout import SPLITS, Entry, entries, folder_splits, held_out_split
from orderless.folder.naming import FileIndex, comparable
from orderless.folder.table import read_rows


def labelled_entries(folder: Path, table: Path) -> tuple[list[Entry], dict[str, str]]:
    """The files that the table gives a class, and why each other file and row is left out."""
    files = [file for file in entries(folder) if file.path.resolve() != table]
    by_file, left_out = _records_by_file(folder, table, files)
    chosen = {}
    for file in files:
        usable = [record for record in by_file[file] if not _fault(record)]
        lines: dict[tuple[str, str | None], int] = {}
        for record in usable:
            lines.setdefault((record.labels[0], _split(record)), record.line)
        if len(lines) == 1:
            chosen[file] = usable[0]
        elif lines:
            numbers = " and ".join(map(str, lines.values()))
            left_out[file.name] = f"lines {numbers} of {table.name} disagree about it"
        elif by_file[file]:
            record = by_file[file][0]
            left_out[file.name] = f"line {record.line} of {table.name} gives it {_fault(record)}"
        else:
            left_out[file.name] = f"it has no row in {table.name}"

    _check_spelling(table, {record.labels[0] for record in chosen.values()})
    held_out = _held_out(table, chosen)
    labelled = []
    for file, record in chosen.items():
        labelled.append(file._replace(label=record.labels[0], held_out=file in held_out))
    return labelled, left_out


def _records_by_file(
    folder: Path, table: Path, files: list[Entry]
) -> tuple[dict[Entry, list[Record]], dict[str, str]]:
    """The rows that name each file, and why each other row is left out."""
    index = FileIndex(folder, files)
    rows = records(table, read_rows(table, index.could_name), index)
    named = index.resolve([record.file for record in rows], table)
    splits = folder_splits(files)
    by_file = defaultdict(list)
    left_out = {}
    for record in rows:
        found = named[record.file]
        if len(found) > 1 and _split(record):  # train/1.jpg and test/1.jpg
            found = [file for file in found if splits.get(file) == _split(record)] or found
        if len(found) == 1:
            by_file[found[0]].append(record)
        else:
            subject = f"{len(found)} files are" if found else "no file is"
            left_out[f"{table.name}, line {record.line}"] = f"{subject} called {record.file!r}"
    return by_file, left_out


def _split(record: Record) -> str | None:
    return SPLITS.get((record.split or "").casefold())


def _fault(record: Record) -> str | None:
    """What a row gives its file in place of one class and a split, if anything."""
    if not record.labels:
        return "no class"
    if len(record.labels) > 1:
        return f"several classes: {', '.join(record.labels)}"
    if record.split is not None and not _split(record):
        return f"no split of train, val or test, but {record.split!r}"
    return None


def _held_out(table: Path, chosen: dict[Entry, Record]) -> set[Entry]:
    """The files to score, by the table's split or the folders'. If both give one, they agree."""
    by_folder = folder_splits(chosen)
    by_table = {}
    for file, record in chosen.items():
        if split := _split(record):
            by_table[file] = split
    splits = by_table or by_folder
    scored = held_out_split(set(splits.values()))
    scored_folder = held_out_split(set(by_folder.values()))
    for file, split in by_folder.items():
        if (splits[file] == scored) != (split == scored_folder):
            raise ValueError(
                f"the split in {table} differs from the folders': line {chosen[file].line} puts "
                f"{file.name} in {chosen[file].split!r}. Delete that column to use the folders' "
                "split, or rename the folders to use the table's."
            )
    return {file for file, split in splits.items() if split == scored}


def _check_spelling(table: Path, labels: set[str]) -> None:
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        other = spellings.setdefault(comparable(label), label)
        if other != label:
            raise ValueError(
                f"{table} has the classes {other!r} and {label!r}. Spell them alike, or apart."
            )
