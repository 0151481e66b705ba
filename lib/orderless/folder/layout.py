"""Which class, and which side of the split, each file of a folder belongs to."""

import mimetypes
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

SPLITS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
SPLIT_ENDINGS = "(set|data|dataset|images|imgs|photos|pics|split)$"
# "photos" is missing on purpose: it is a class beside "drawings".
IMAGE_FOLDERS = {"images", "imgs", "img", "jpegimages"}
ANNOTATION_FOLDERS = {"annotations", "labels", "masks", "segmentations"}
CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
LAYOUT = "Put the photos in a subfolder for each class, or in train/<class> and test/<class>."

Place = tuple[str, ...]  # the names of the subfolders that lead to a file


class Entry(NamedTuple):
    path: Path
    name: str  # within the folder
    label: str = ""  # until a subfolder or a table gives it a class
    held_out: bool = False

    @property
    def place(self) -> Place:
        return tuple(self.name.split("/")[:-1])


class _Folder:
    """A tree of the folders that hold photos, with the number of them in and below each."""

    def __init__(self, place: Place, photos: list[Place]) -> None:
        self.place = place
        self.count = len(photos)
        by_name = defaultdict(list)
        for photo in photos:
            if photo != place:
                by_name[photo[len(place)]].append(photo)
        self.subfolders = {name: _Folder((*place, name), by_name[name]) for name in sorted(by_name)}

    def is_mostly_in(self, names: Iterable[str]) -> bool:
        return 2 * sum(self.subfolders[name].count for name in names) > self.count

    def unwrapped(self, keep: Collection[str] = ()) -> "_Folder":
        """The first folder from here down that is more than a wrapper around one other."""
        if len(self.subfolders) == 1:
            [(name, child)] = self.subfolders.items()
            if name.casefold() not in keep and child.is_mostly_in(child.subfolders):
                return child.unwrapped(keep)
        return self

    def class_names(self) -> list[str]:
        """The subfolders that can be classes."""
        classes = [name for name in self.subfolders if name.casefold() not in IMAGE_FOLDERS]
        for name, child in self.subfolders.items():
            if classes and name not in classes and len(child.subfolders) > 1:
                raise ValueError(
                    f"this layout is ambiguous: the classes could be inside {name!r}, or beside it "
                    f"({', '.join(classes[:5])}). Name it as the folder, or else move or rename it."
                )
        if tuple(classes) == self.place[-1:]:  # train/train, as archives unpack
            return []
        return classes


def entries(folder: Path) -> list[Entry]:
    """Every file but hidden ones, by name."""
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"{folder} {problem}. Name the folder that holds your photos.")
    files = [Entry(path, _text(path.relative_to(folder).as_posix())) for path in _files(folder)]
    return sorted(files, key=lambda file: file.name)


def entries_by_folder(folder: Path) -> tuple[list[Entry], dict[str, str]]:
    """The files that their subfolders give a class, and why each other file is left out."""
    files = entries(folder)
    annotations = _annotation_places({file.place for file in files})
    usable = [file for file in files if file.place not in annotations]
    # Notes and tables lie anywhere, so the photos decide, unless no suffix tells them apart.
    photos = [file for file in usable if is_photo(file.name)] or usable
    parents = _class_parents(_Folder((), [photo.place for photo in photos]))

    labelled = []
    left_out = {file.name: "not in a class's folder" for file in files}
    for file in usable:
        for depth, name in enumerate(file.place):
            parent = file.place[:depth]
            if parent in parents and name.casefold() not in IMAGE_FOLDERS:
                labelled.append(file._replace(label=name, held_out=parents[parent]))
                del left_out[file.name]
    return labelled, left_out


def folder_splits(files: Collection[Entry]) -> dict[Entry, str]:
    """The split, "train", "val" or "test", of each file in a folder that is named for one."""
    places = {file.place for file in files}
    wrappers = 0  # a folder that holds everything splits nothing, even if it is called "test"
    for level in zip(*places, strict=False):
        if len(set(level)) > 1:
            break
        wrappers += 1
    splits = _paired_splits({name for place in places for name in place[wrappers:]})
    found: dict[Entry, str] = {}
    for file in files:
        for name in file.place[wrappers:]:
            if name in splits:
                found.setdefault(file, splits[name])
    return found


def held_out_split(splits: Collection[str]) -> str:
    """The split that is scored. A validation set beside a test set joins the training set."""
    return "test" if "test" in splits else "val"


def is_photo(name: str) -> bool:
    return "image/" in str(mimetypes.guess_type(name)[0]) or name.casefold().endswith(".webp")


def _class_parents(top: _Folder) -> dict[Place, bool]:
    """Each folder whose subfolders are classes, and whether it is held out."""
    root = top.unwrapped(keep={"train", "training", "trainval"})
    splits = _splits(root)
    if not splits:
        return {root.place: False} if root.class_names() else {}

    parents = {}
    known: set[str] = set()
    # Training comes first, since its classes tell a class from a wrapper in the other splits.
    for name in sorted(splits, key=lambda name: splits[name] != "train"):
        parent = root.subfolders[name].unwrapped(keep=known)
        classes = {label.casefold() for label in parent.class_names()}
        if splits[name] == "train":
            known |= classes
        if len(classes) > 1 or classes & known:  # a lone test/unknown is no class
            parents[parent.place] = splits[name]
    held_out = held_out_split(parents.values())
    return {place: split == held_out for place, split in parents.items()}


def _splits(root: _Folder) -> dict[str, str]:
    """The split of each subfolder that is one. A train is also a vehicle, if it has no classes."""
    splits = {}
    for name in root.subfolders:
        if parsed := _split_name(name):
            splits[name] = parsed.split
    if len(set(splits.values())) < 2:  # seg_train needs a seg_test, or it may be a toy train
        splits = {name: split for name, split in splits.items() if name.casefold() in SPLITS}

    training = [root.subfolders[name].unwrapped() for name in splits if splits[name] == "train"]
    if not any(folder.is_mostly_in(folder.class_names()) for folder in training):
        if paired := _paired_splits(root.subfolders):
            raise ValueError(
                f"the folder has {' and '.join(paired)}, but no classes in them. "
                f"{LAYOUT} Or give a table of labels."
            )
        return {}

    others = [name for name in root.subfolders if name not in splits]
    is_nested = any(root.subfolders[name].subfolders for name in others)
    if len(splits) == 1 and (len(others) > 1 or is_nested):
        raise ValueError(
            f"this layout is ambiguous: {next(iter(splits))!r} could be a class beside "
            f"{', '.join(others[:5])}, or the training set. Rename it if it is a class, or else "
            "name it as the folder."
        )
    return splits


class _SplitName(NamedTuple):
    split: str
    rest: str  # "seg" of seg_train and of seg_test


def _split_name(name: str) -> _SplitName | None:
    """The split that a word of a folder's name stands for, and the other words."""
    split = None
    rest = ""
    for word in re.findall("[a-z]+", name.casefold()):
        stem = re.sub(SPLIT_ENDINGS, "", word)
        if stem in SPLITS:
            split = SPLITS[stem]
        else:
            rest += stem
    return _SplitName(split, rest) if split else None


def _paired_splits(names: Collection[str]) -> dict[str, str]:
    """The splits of names such as seg_train and seg_test, but not bullet train and test tube."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if parsed := _split_name(name):
            families[parsed.rest][name] = parsed.split
    splits = {}
    for family in families.values():
        if set(family.values()) > {"train"}:
            splits.update(family)
    return splits


def _annotation_places(places: set[Place]) -> set[Place]:
    """The places in a folder such as masks beside one such as images. Elsewhere it is a class."""
    beside_images = set()
    for place in places:
        for depth, name in enumerate(place):
            if name.casefold() in IMAGE_FOLDERS:
                beside_images.add(place[:depth])
    annotations = set()
    for place in places:
        for depth, name in enumerate(place):
            if name.casefold() in ANNOTATION_FOLDERS and place[:depth] in beside_images:
                annotations.add(place)
    return annotations


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    visited = (*above, folder.resolve())
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name.casefold() in CLUTTER:
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:  # a link may loop
            yield from _files(path, visited)


def _text(name: str) -> str:
    """macOS and Linux spell an accented letter differently, and a name need not be UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
