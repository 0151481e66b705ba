"""Which files of a folder the cells of a table name."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from orderless.folder.layout import Entry, is_photo

Parts = tuple[str, ...]


class Match(NamedTuple):
    files: list[Entry]
    base: Parts  # what a path has before the folder: ("c:", "pictures") in C:\Pictures\a.jpg


class FileIndex:
    """Finds a file by its path or the end of it, with or without the suffix, in any case."""

    def __init__(self, folder: Path, files: list[Entry]) -> None:
        self.folder = _parts(folder.as_posix())
        self.by_path: dict[Parts, list[Entry]] = defaultdict(list)
        self.by_ending: dict[Parts, list[Entry]] = defaultdict(list)
        self.matches: dict[str, Match] = {}
        for file in files:
            without_suffix = file.name.removesuffix(PurePosixPath(file.name).suffix)
            for parts in {_parts(file.name), _parts(without_suffix)}:
                self.by_path[parts].append(file)
                for start in range(len(parts)):
                    self.by_ending[parts[start:]].append(file)

    def match(self, cell: str) -> Match:
        """The files that a cell could name, if the folder is where its path says."""
        if cell not in self.matches:
            files, base = self._search(_parts(cell))
            self.matches[cell] = Match(_closest(cell, files), base)
        return self.matches[cell]

    def could_name(self, cell: str) -> bool:
        return bool(self.match(cell).files)

    def is_path_here(self, cell: str) -> bool:
        """Whether the cell is no bare name, but a path to a file of this folder."""
        files, base = self.match(cell)
        return bool(files) and len(_parts(cell)) > 1 and self._is_here(base)

    def _is_here(self, base: Parts) -> bool:
        """Whether the folder's own path ends with `base`, as it does with an empty one."""
        names = tuple(name for name in base if name != "..")
        return not names or self.folder[-len(names) :] == names

    def resolve(self, cells: list[str], table: Path) -> dict[str, list[Entry]]:
        """The files that each cell of a column names. A path into another folder names none."""
        examples: dict[Parts, str] = {}
        for cell in cells:
            if self.could_name(cell):
                examples.setdefault(self.match(cell).base, cell)
        bases = self._bases(list(examples))
        if examples and not bases:
            first, second = list(examples.values())[:2]
            raise ValueError(
                f"{table} has paths into different folders, such as {first!r} and {second!r}, "
                "and it is unclear which is this one. Give the paths from inside the folder."
            )
        named = {}
        for cell in cells:
            files, base = self.match(cell)
            named[cell] = files if base in bases else []
        return named

    def _search(self, parts: Parts) -> Match:
        if parts in self.by_ending:
            return Match(self.by_ending[parts], ())
        for start in range(1, len(parts)):
            if parts[start:] in self.by_path:
                return Match(self.by_path[parts[start:]], parts[:start])
        return Match([], ())

    def _bases(self, bases: list[Parts]) -> set[Parts]:
        """Those that stand for the folder. A lone one does, since folders are moved and renamed."""
        if len(bases) == 1:
            return set(bases)
        accepted = {base for base in bases if self._is_here(base)}
        namesakes = defaultdict(list)
        for base in bases:
            if base[-1:] == self.folder[-1:]:
                namesakes[_anchor(base)].append(base)
        for group in namesakes.values():
            if len(group) == 1:  # of 2023/photos and 2024/photos, either could be meant
                accepted.update(group)
        return accepted


def comparable(name: str) -> str:
    """The name without what gets lost: a spreadsheet drops the zeros of 007, and Windows case."""
    plain = " ".join(name.split()).casefold()
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", plain)


def _parts(path: str) -> Parts:
    return tuple(comparable(part) for part in PurePosixPath(path.replace("\\", "/")).parts)


def _anchor(base: Parts) -> str:
    """The root or drive of an absolute path, and "" for a relative one."""
    return base[0] if base[0].endswith(("/", ":")) else ""


def _closest(cell: str, files: list[Entry]) -> list[Entry]:
    """Of several files, the one with just this path, or else the photos, or those spelt alike."""
    if len(files) < 2:
        return files
    path = PurePosixPath(cell.replace("\\", "/"))
    exact = [file for file in files if file.name == str(path)]
    if exact:
        return exact
    photos = [file for file in files if is_photo(file.name)] or files
    if len({file.place for file in photos}) > 1:
        return photos
    alike = [file for file in photos if path.name in (file.path.name, file.path.stem)]
    return alike or photos
