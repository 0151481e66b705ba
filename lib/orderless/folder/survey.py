"""Read a folder of photos into a training set and a test set that share no picture."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from orderless.atomic import replacing
from orderless.bars import bar
from orderless.folder.labels import labelled_entries
from orderless.folder.layout import LAYOUT, SPLITS, Entry, entries, is_photo
from orderless.folder.reading import SHORTEST_SIDE, PhotoSet, UnreadableError, small_copy

COPIES = "small_copies"
TEST_SHARE, FEWEST_TO_TRAIN = 0.25, 2


class Survey(NamedTuple):
    train: PhotoSet
    test: PhotoSet
    left_out: dict[str, str]  # the reason for each file
    own_split: bool  # whether the folder came with a test set

    def prune(self, *others: PhotoSet) -> None:
        """Delete the small copies of earlier surveys, which a model saved from them would need."""
        used = {copy for each in (self.train, self.test, *others) for copy in each.copies}
        for path in set(self.train.copies[0].parent.glob("[0-9a-f]" * 32 + ".png")) - used:
            path.unlink()


def survey(
    folder: str | os.PathLike,
    output: str | os.PathLike,
    size: int,
    *,
    progress: bool = True,
    labels: str | os.PathLike | None = None,
) -> Survey:
    """Decode every photo once, and write small copies under `output`. `folder` is only read.

    Without a test folder, a quarter of each class is held out. `labels` is a CSV of file and
    class, and perhaps split, in place of subfolders.
    """
    source, copies = _places(folder, output, size)
    if labels is None:
        every = entries(source)
        left_out = {each.name: "not in a class's folder" for each in every if each.label is None}
        labelled = [each for each in every if each.label is not None]
    else:
        labelled, left_out = labelled_entries(source, Path(labels).expanduser().resolve())
    alike: dict[Path, list[Entry]] = {}
    for entry, copy in _read(labelled, copies, size, left_out, progress):
        alike.setdefault(copy, []).append(entry)
    kept = dict(_distinct(alike, left_out))

    own_split = any(each.held_out for each in labelled)
    # A class of unreadable photos must not vanish, but a folder of notes is no class.
    photos = [each for each in labelled if is_photo(each.name)]
    class_names = sorted({str(each.label) for each in chain(photos, *alike.values())})
    _check_classes(source, class_names, [*kept.values()], own_split, left_out)
    held_out = {c for c, each in kept.items() if each.held_out} if own_split else _quarter(kept)

    def side(test: bool) -> PhotoSet:
        own = {copy: each for copy, each in kept.items() if (copy in held_out) == test}
        numbers = [class_names.index(str(each.label)) for each in own.values()]
        return PhotoSet([*own], [each.name for each in own.values()], numbers, class_names, size)

    return Survey(side(False), side(True), dict(sorted(left_out.items())), own_split)


def unlabelled_photos(
    folder: str | os.PathLike, output: str | os.PathLike, size: int, progress: bool
) -> tuple[PhotoSet, dict[str, str]]:
    """Every readable photo under a folder, with the label 0, and why each other file is not."""
    (source, copies), unread = _places(folder, output, size), dict[str, str]()
    read = dict(_read(entries(source, splits=False), copies, size, unread, progress))
    if not read:
        raise ValueError(f"{source} has no readable photo to label")
    photos = PhotoSet([*read.values()], [each.name for each in read], [0] * len(read), [], size)
    return photos, {f"{source.name}/{name}": why for name, why in unread.items()}


def _places(folder: str | os.PathLike, output: str | os.PathLike, size: int) -> tuple[Path, Path]:
    if type(size) is not int or size < SHORTEST_SIDE:
        raise ValueError(
            f"size={size!r} must be a whole number of pixels, at least {SHORTEST_SIDE}"
        )
    source, copies = (
        Path(folder).expanduser().resolve(),
        Path(output).expanduser().resolve() / COPIES,
    )
    if copies.is_relative_to(source) or source.is_relative_to(copies):
        raise ValueError(f"output={str(output)!r} would write among the photos; choose another")
    return source, copies


def _read(
    files: list[Entry], copies: Path, size: int, left_out: dict[str, str], progress: bool
) -> Iterator[tuple[Entry, Path]]:
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        results = threads.map(partial(_copied, folder=copies, size=size), files)
        for entry, result in zip(bar(files, "Reading photos", progress), results, strict=True):
            if isinstance(result, Path):
                yield entry, result
            else:
                left_out[entry.name] = result


def _copied(entry: Entry, folder: Path, size: int) -> Path | str:
    """The copy, or why there is none. It is named by its pixels, so it cannot be stale."""
    try:
        photo = small_copy(entry.path, size)
    except UnreadableError as error:
        return f"unreadable: {error.reason}"
    digest = hashlib.sha256(f"{photo.size}".encode() + photo.tobytes()).hexdigest()
    with replacing(path := folder / f"{digest[:32]}.png") as temporary:
        photo.save(temporary, "png", compress_level=1)
    return path


def _distinct(
    alike: dict[Path, list[Entry]], left_out: dict[str, str]
) -> Iterator[tuple[Path, Entry]]:
    """One file for each picture, for training if any is. None, if its classes disagree there."""
    for copy, files in alike.items():
        first, *others = sorted(files, key=lambda each: each.held_out)
        for other in others:
            kind = "also in training" if other.held_out != first.held_out else "repeated"
            left_out[other.name] = f"{kind}: the same picture as {first.name}"
        rivals = [o.name for o in others if o.held_out == first.held_out and o.label != first.label]
        if rivals:
            left_out[first.name] = f"in two classes: the same picture as {rivals[0]}"
        else:
            yield copy, first


def _check_classes(
    folder: Path, names: list[str], kept: list[Entry], own_split: bool, left_out: dict[str, str]
) -> None:
    reasons = "".join(f"\n  {name}: {why}" for name, why in [*left_out.items()][:10])
    lost = f"\n{len(left_out)} files were left out, such as:{reasons}" if left_out else ""
    if len(names) < 2:
        found = f"only one class, {names[0]!r}" if names else "no class with a readable photo"
        raise ValueError(f"{folder} has {found}, but two are needed. {LAYOUT}{lost}")
    if all(name.casefold() in SPLITS for name in names):
        raise ValueError(f"{folder} has {' and '.join(names)}, but no classes in them. {LAYOUT}")
    counts = Counter(each.label for each in kept if not each.held_out)
    fewest = FEWEST_TO_TRAIN + (not own_split)
    if small := [f"{name!r} has {counts[name]}" for name in names if counts[name] < fewest]:
        purpose = "to train on" if own_split else "to split into training and test"
        spelling = " Spell a class alike in the training and test folders." * own_split
        raise ValueError(
            f"a class needs {fewest} different photos {purpose}, but {', '.join(small)}. Add "
            f"photos, or move that class out of {folder}.{spelling}{lost}"
        )
    if own_split and not any(each.held_out for each in kept):
        raise ValueError(
            f"no test photo is left in {folder}. Add some, or move the test folder out, and a "
            f"quarter of the training photos will be held out.{lost}"
        )


def _quarter(kept: dict[Path, Entry]) -> set[Path]:
    """By the copies' names, which are as good as random, and hardly move when a photo is added."""
    by_class: dict[str | None, list[Path]] = {}
    for copy in sorted(kept):
        by_class.setdefault(kept[copy].label, []).append(copy)
    return {c for own in by_class.values() for c in own[: max(1, round(TEST_SHARE * len(own)))]}
