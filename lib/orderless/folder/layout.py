"""Which class, and which side of the split, each file of a folder belongs to."""

import mimetypes
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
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
    label: str | None  # None outside any class's folder
    held_out: bool

    @property
    def place(self) -> Place:
        return tuple(self.name.split("/")[:-1])


def entries(folder: Path, splits: bool = True) -> list[Entry]:
    """Every file but hidden ones, by name. With `splits=False`, none has a class or is held out.

    A validation folder is held out if no test folder has classes.
    """
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"{folder} {problem}. Name the folder that holds your photos.")
    files = []
    for path in _files(folder):
        name = _text(path.relative_to(folder).as_posix())
        files.append(Entry(path, name, label=None, held_out=False))
    files.sort(key=lambda file: file.name)
    if not splits:
        return files

    annotations = _annotation_places({file.place for file in files})
    usable = [file for file in files if file.place not in annotations]
    # Notes and tables lie anywhere, so the photos decide, unless no suffix tells them apart.
    photos = [file for file in usable if is_photo(file.name)] or usable
    classes = _class_folders([photo.place for photo in photos])
    labelled = {file: _labelled(file, classes) for file in usable}
    return [labelled.get(file, file) for file in files]


def folder_splits(files: Collection[Entry]) -> dict[Entry, str]:
    """The split, "train", "val" or "test", of each file in a folder that is named for one."""
    places = {file.place for file in files}
    wrappers = 0  # a folder that holds everything splits nothing, even if it is called "test"
    for level in zip(*places, strict=False):
        if len(set(level)) > 1:
            break
        wrappers += 1
    names: set[str] = set()
    for place in places:
        names.update(place[wrappers:])
    splits = _paired_splits(names)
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


def _labelled(file: Entry, classes: dict[Place, bool]) -> Entry:
    """The file with the class and the side that its place gives it, if any."""
    place = file.place
    for parent, held_out in classes.items():
        if len(place) > len(parent) and place[: len(parent)] == parent:
            label = place[len(parent)]
            if label.casefold() not in IMAGE_FOLDERS:
                return file._replace(label=label, held_out=held_out)
    return file


def _class_folders(photos: list[Place]) -> dict[Place, bool]:
    """Each folder whose subfolders are classes, and whether it is held out."""
    root = _unwrapped(photos, (), keep={"train", "training", "trainval"})
    splits = _splits(photos, root)
    if not splits:
        if not _class_names(photos, root):
            return {}
        return {root: False}

    parents = {}
    known: set[str] = set()
    # Training comes first, since its classes tell a class from a wrapper in the other splits.
    for name in sorted(splits, key=lambda name: (splits[name] != "train", name)):
        parent = _unwrapped(photos, (*root, name), keep=known)
        names = {label.casefold() for label in _class_names(photos, parent)}
        if splits[name] == "train":
            known |= names
        if len(names) > 1 or names & known:  # a lone test/unknown is no class
            parents[parent] = splits[name]
    held_out = held_out_split(parents.values())
    return {parent: split == held_out for parent, split in parents.items()}


def _unwrapped(photos: list[Place], parent: Place, keep: Collection[str] = ()) -> Place:
    """The first folder from `parent` down that is more than a wrapper around one other."""
    names = _subfolders(photos, parent)
    if len(names) != 1 or names[0].casefold() in keep:
        return parent
    child = (*parent, names[0])
    if not _is_mostly_in(photos, child, _subfolders(photos, child)):
        return parent
    return _unwrapped(photos, child, keep)


def _class_names(photos: list[Place], parent: Place) -> list[str]:
    """The subfolders that can be classes."""
    names = _subfolders(photos, parent)
    classes = [name for name in names if name.casefold() not in IMAGE_FOLDERS]
    for name in set(names) - set(classes):
        if classes and len(_subfolders(photos, (*parent, name))) > 1:
            raise ValueError(
                f"this layout is ambiguous: the classes could be inside {name!r}, or beside it "
                f"({', '.join(classes[:5])}). Name it as the folder, or else move or rename it."
            )
    if len(classes) == 1 and parent[-1:] == (classes[0],):  # train/train, as archives unpack
        return []
    return classes


def _splits(photos: list[Place], root: Place) -> dict[str, str]:
    """The split of each subfolder that is one. A train is also a vehicle, if it has no classes."""
    names = _subfolders(photos, root)
    splits = {}
    for name in names:
        if parsed := _split_name(name):
            splits[name] = parsed.split
    if len(set(splits.values())) < 2:  # seg_train needs a seg_test, or it may be a toy train
        splits = {name: split for name, split in splits.items() if name.casefold() in SPLITS}

    training = [name for name in splits if splits[name] == "train"]
    if not any(_has_classes(photos, (*root, name)) for name in training):
        if paired := _paired_splits(names):
            raise ValueError(
                f"the folder has {' and '.join(sorted(paired))}, but no classes in them. "
                f"{LAYOUT} Or give a table of labels."
            )
        return {}

    others = [name for name in names if name not in splits]
    nested = any(_subfolders(photos, (*root, name)) for name in others)
    if len(splits) == 1 and (len(others) > 1 or nested):
        raise ValueError(
            f"this layout is ambiguous: {training[0]!r} could be a class beside "
            f"{', '.join(others[:5])}, or the training set. Rename it if it is a class, or else "
            "name it as the folder."
        )
    return splits


def _has_classes(photos: list[Place], folder: Place) -> bool:
    parent = _unwrapped(photos, folder)
    return _is_mostly_in(photos, parent, _class_names(photos, parent))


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


def _below(photos: list[Place], parent: Place) -> list[Place]:
    """The place within `parent` of each photo that is in it."""
    return [place[len(parent) :] for place in photos if place[: len(parent)] == parent]


def _subfolders(photos: list[Place], parent: Place) -> list[str]:
    """The names of those that hold photos."""
    return sorted({place[0] for place in _below(photos, parent) if place})


def _is_mostly_in(photos: list[Place], parent: Place, subfolders: list[str]) -> bool:
    places = _below(photos, parent)
    names = set(subfolders)
    inside = [place for place in places if place and place[0] in names]
    return 2 * len(inside) > len(places)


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
