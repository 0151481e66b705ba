"""Classes, and perhaps a split, from a table beside a folder of photos."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

from orderless.folder.layout import SPLITS, Entry, entries, is_photo

HEADINGS = {
    "class": {"class", "label", "category", "classname", "labelname", "target"},
    "split": {"split", "set", "subset", "partition"},
}
Rows = dict[int, list[str]]  # by line number


def labelled_entries(folder: Path, table: Path) -> tuple[list[Entry], dict[str, str]]:
    """The files that the table gives a class, and why each other file and row is left out."""
    files = [each for each in entries(folder, splits=False) if each.path.resolve() != table]
    known = _spellings(files)
    rows, file_column = _rows(table, known)
    first = next(
        n
        for n, row in rows.items()
        if _key(row[file_column]) in known or is_photo(row[file_column])
    )
    # A first row may name its file wrongly, but it still follows the headings.
    titles = [n for n in rows if n < first and HEADINGS["class"] & {*map(str.casefold, rows[n])}]
    first = titles[-1] + 1 if titles else first
    above, rows = (
        [r for n, r in rows.items() if n < first],
        {n: r for n, r in rows.items() if n >= first},
    )
    class_column, split_column = _columns(table, above, rows, file_column)

    said: dict[Entry, dict[tuple[str, str], int]] = defaultdict(dict)
    left_out = {}
    for line, row in rows.items():
        name, label = row[file_column], row[class_column]
        split = "train" if split_column is None else SPLITS.get(row[split_column].casefold())
        found = known.get(_key(name)) or known.get(_key(name).rpartition("/")[2], [])
        found = [each for each in found if each.name == name] or found
        if above and row == above[-1]:  # the headings again
            continue
        if len(found) != 1:
            many = f"{len(found)} files are" if found else "no file is"
            left_out[f"{table.name}, line {line}"] = f"{many} called {name!r}"
        elif not label or not split:
            what = (
                f"no split of train, val or test, but {row[split_column or 0]!r}"
                if label
                else "no class"
            )
            left_out[found[0].name] = f"line {line} of {table.name} gives it {what}"
        else:
            said[found[0]].setdefault((label, split), line)

    held_out = "test" if any(s == "test" for own in said.values() for _, s in own) else "val"
    kept = []
    for each in files:
        if len(own := said.get(each, {})) == 1:
            ((label, split),) = own
            left_out.pop(each.name, None)
            kept.append(each._replace(label=label, held_out=split == held_out))
        elif own:
            lines = " and ".join(map(str, own.values()))
            left_out[each.name] = f"lines {lines} of {table.name} disagree about it"
        else:
            left_out.setdefault(each.name, f"it has no row in {table.name}")
    _check_spelling(table, {str(each.label) for each in kept})
    return kept, left_out


def _key(name: str) -> str:
    """A spreadsheet drops the zeros of 007, and Windows ignores case."""
    plain = " ".join(name.split()).replace("\\", "/").removeprefix("./").casefold()
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", plain)


def _spellings(files: list[Entry]) -> dict[str, list[Entry]]:
    known = defaultdict(list)
    for each in files:
        path = PurePosixPath(each.name)
        for key in {
            _key(str(name)) for name in (path, path.name, path.stem, path.parent / path.stem)
        }:
            known[key].append(each)
    return dict(known)


def _rows(table: Path, known: dict[str, list[Entry]]) -> tuple[Rows, int]:
    """By the delimiter, and with the column, that name the most files."""
    from charset_normalizer import from_bytes

    if not table.is_file():
        raise FileNotFoundError(f"labels={str(table)!r} is no file")
    text = from_bytes(
        table.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    if text is None or "\0" in str(text):
        raise ValueError(f"{table} is no text file; save it as CSV in UTF-8")
    readings = []
    for delimiter in ",;\t|":
        lines = io.StringIO(unicodedata.normalize("NFC", str(text)), newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            numbered = [(reader.line_num, row) for row in reader]
        except csv.Error:
            continue
        rows = {line: [" ".join(cell.split()) for cell in row] for line, row in numbered}
        width = max(map(len, rows.values()), default=0)
        rows = {n: row + [""] * (width - len(row)) for n, row in rows.items() if any(row)}
        for column in range(width):
            names = {_key(row[column]) for row in rows.values()}
            named = [name for name in names if name in known or name.rpartition("/")[2] in known]
            readings.append(((width > 1) * len(named), sum(map(is_photo, named)), rows, column))
    best = max(readings, key=lambda reading: reading[:2], default=None)
    if not best or not best[0]:
        raise ValueError(
            f"{table} needs a column of file names and one of classes, "
            "but no column names a file of the folder"
        )
    return best[2], best[3]


def _columns(
    table: Path, above: list[list[str]], rows: Rows, file_column: int
) -> tuple[int, int | None]:
    """Of the class and of the split: by their headings, or else by what they hold."""
    columns = [[*column] for column in zip(*rows.values(), strict=True)]
    headings = [
        re.sub(r"[\W_]", "", h.casefold()) for h in (above[-1] if above else [""] * len(columns))
    ]
    others = [n for n, column in enumerate(columns) if n != file_column and any(column)]
    titled = {kind: [n for n in others if headings[n] in HEADINGS[kind]] for kind in HEADINGS}
    splits = titled["split"] or [
        n
        for n in others
        if n not in titled["class"] and {*map(str.casefold, columns[n])} <= {*SPLITS, ""}
    ]
    rest = [n for n in others if n not in splits]
    classes = titled["class"] or [n for n in rest if len({*columns[n]}) < len(rows)] or rest
    if len(classes) != 1 or len(splits) > 1:
        found = [above[-1][n] if above else f"column {n + 1}" for n in others]
        raise ValueError(
            f"it is unclear which of {found} in {table} holds the class. "
            'Head just one "class", and any split "split".'
        )
    return classes[0], splits[0] if splits else None


def _check_spelling(table: Path, labels: set[str]) -> None:
    spelt: dict[str, str] = {}
    for label in sorted(labels):
        if (other := spelt.setdefault(_key(label), label)) != label:
            raise ValueError(
                f"{table} has the classes {other!r} and {label!r}. Spell them alike, or apart."
            )
