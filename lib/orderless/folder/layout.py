"""Which class, and which side of the split, each file of a folder belongs to."""

import mimetypes
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SPLITS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
SPLIT_ENDINGS = "(set|data|dataset|images|imgs|photos|pics|split)$"
CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
LAYOUT = "Put the photos in a subfolder for each class, or in train/<class> and test/<class>."


class Entry(NamedTuple):
    path: Path
    name: str  # within the folder
    label: str | None  # None outside any class's folder
    held_out: bool


def entries(folder: Path, splits: bool = True) -> list[Entry]:
    """Every file but hidden ones. A validation folder is held out if no test one has classes."""
    if not folder.is_dir():
        found = "is a file" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"{folder} {found}. Name the folder that holds your photos.")
    files = {path: [*map(_text, path.relative_to(folder).parts)] for path in _files(folder)}
    kinds = _splits(list(files.values())) if splits else {}
    tested = any(kinds.get(parts[0]) == "test" and len(parts) > 2 for parts in files.values())
    held_out = "test" if tested else "val"

    def entry(path: Path, parts: list[str]) -> Entry:
        inner = parts if not kinds else parts[1:] if parts[0] in kinds else []
        label = inner[0] if len(inner) > 1 else None
        return Entry(path, "/".join(parts), label, kinds.get(parts[0]) == held_out)

    return sorted((entry(*each) for each in files.items()), key=lambda each: each.name)


def _splits(files: list[list[str]]) -> dict[str, str]:
    """A train is also a vehicle. The word names a split if most of its files lie in subfolders."""
    tops = {parts[0] for parts in files if len(parts) > 1}
    words = {top: re.findall("[a-z]+", top.casefold()) for top in tops}
    named = [(top, re.sub(SPLIT_ENDINGS, "", word)) for top in tops for word in words[top]]
    splits = {top: SPLITS[word] for top, word in named if word in SPLITS}
    if len(set(splits.values())) < 2:  # seg_train needs a seg_test, or it may be a toy train
        splits = {top: kind for top, kind in splits.items() if top.casefold() in SPLITS}
    nested = [len(parts) > 2 for parts in files if splits.get(parts[0]) == "train"]
    if 2 * sum(nested) <= len(nested):
        return {}
    beside = [parts for parts in files if parts[0] in tops - splits.keys() and is_photo(parts[-1])]
    others = sorted({parts[0] for parts in beside})
    if len(splits) == 1 and (len(others) > 1 or any(len(parts) > 2 for parts in beside)):
        (train,) = splits
        raise ValueError(
            f"this layout is ambiguous: {train!r} could be a class beside {', '.join(others[:5])}, "
            "or the training set. Rename it if it is a class, or else name it as the folder."
        )
    return splits


def is_photo(name: str) -> bool:
    return "image/" in str(mimetypes.guess_type(name)[0]) or name.casefold().endswith(".webp")


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name.casefold() in CLUTTER:
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in (inside := (*above, folder.resolve())):  # a link may loop
            yield from _files(path, inside)


def _text(name: str) -> str:
    """macOS and Linux spell an accented letter differently, and a name need not be UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
