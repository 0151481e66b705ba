"""Read a folder of photos into a training set and a test set that share no picture."""

import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from orderless.folder.copies import COPIES, prune_copies, write_copy
from orderless.folder.labels import labelled_entries
from orderless.folder.layout import LAYOUT, Entry, entries, is_photo
from orderless.folder.ownership import check_folder
from orderless.folder.reading import (
    SHORTEST_SIDE,
    PhotoSet,
    Reading,
    UnreadableError,
    brightest,
    small_copy,
    warn_if_clipped,
    white_for,
)
from orderless.folder.splitting import FEWEST_TO_TRAIN, held_out_quarter


class Survey(NamedTuple):
    train: PhotoSet
    test: PhotoSet
    left_out: dict[str, str]  # the reason for each file
    own_split: bool  # whether the folder came with a test set

    def prune(self, *others: PhotoSet) -> None:
        """Delete the small copies of earlier surveys, which a model saved from them would need."""
        used: set[Path] = set()
        for photos in (self.train, self.test, *others):
            used.update(photos.copies)
        prune_copies(self.train.copies[0].parent, used)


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
    peaks = _peaks(labelled, progress)
    reading = Reading(white_for(max(peaks.values())) if peaks else None)
    alike: dict[Path, list[Entry]] = {}
    for entry, copy in _read(labelled, copies, size, reading, left_out, progress):
        alike.setdefault(copy, []).append(entry)
    for copy, files in alike.items():
        if len(files) > 1:
            alike[copy] = _without_faint(files, peaks, left_out)
    kept = dict(_distinct(alike, left_out))

    own_split = any(each.held_out for each in labelled)
    # A class of unreadable photos must not vanish, but a folder of notes is no class.
    photos = [each for each in labelled if is_photo(each.name)]
    class_names = sorted({str(each.label) for each in chain(photos, *alike.values())})
    _check_classes(source, class_names, [*kept.values()], own_split, left_out)
    if own_split:
        held_out = {copy for copy, entry in kept.items() if entry.held_out}
    else:
        held_out = held_out_quarter({copy: str(kept[copy].label) for copy in kept}, progress)

    def side(test: bool) -> PhotoSet:
        paths = [copy for copy in kept if (copy in held_out) == test]
        names = [kept[copy].name for copy in paths]
        numbers = [class_names.index(str(kept[copy].label)) for copy in paths]
        return PhotoSet(paths, names, numbers, class_names, size, reading)

    return Survey(side(False), side(True), dict(sorted(left_out.items())), own_split)


def unlabelled_files(
    folder: str | os.PathLike, output: str | os.PathLike, size: int
) -> tuple[Path, list[Entry]]:
    """A folder of photos to label, and its files. None is read yet."""
    source, _ = _places(folder, output, size)
    files = entries(source, splits=False)
    if not files:
        raise ValueError(f"{source} has no readable photo to label")
    return source, files


def unlabelled_photos(
    source: Path, files: list[Entry], like: PhotoSet, progress: bool
) -> tuple[PhotoSet, dict[str, str]]:
    """The readable files, read as `like` was and with the label 0, and why the others are not."""
    unread: dict[str, str] = {}
    folder = like.copies[0].parent
    copies = dict(_read(files, folder, like.size, like.reading, unread, progress))
    if not copies:
        raise ValueError(f"{source} has no readable photo to label")
    for entry in copies:
        warn_if_clipped(entry.path, like.reading)
    names = [entry.name for entry in copies]
    photos = PhotoSet(list(copies.values()), names, [0] * len(names), [], like.size, like.reading)
    return photos, {f"{source.name}/{name}": why for name, why in unread.items()}


def _places(folder: str | os.PathLike, output: str | os.PathLike, size: int) -> tuple[Path, Path]:
    """The folder of photos, and that of their copies."""
    if type(size) is not int or size < SHORTEST_SIDE:
        raise ValueError(
            f"size={size!r} must be a whole number of pixels, at least {SHORTEST_SIDE}"
        )
    source = Path(folder).expanduser().resolve()
    copies = Path(output).expanduser().resolve() / COPIES
    if copies.is_relative_to(source) or source.is_relative_to(copies):
        raise ValueError(f"output={str(output)!r} would write among the photos; choose another")
    check_folder(copies)
    return source, copies


def _peaks(files: list[Entry], progress: bool) -> dict[Entry, int]:
    """The highest value in each 16-bit file."""
    peaks = {}
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        values = threads.map(brightest, [entry.path for entry in files])
        for entry, value in zip(
            tqdm(files, "Measuring photos", leave=False, disable=not progress), values, strict=True
        ):
            if value is not None:
                peaks[entry] = value
    return peaks


def _read(
    files: list[Entry],
    copies: Path,
    size: int,
    reading: Reading,
    left_out: dict[str, str],
    progress: bool,
) -> Iterator[tuple[Entry, Path]]:
    """Each readable file with its copy. The others are added to `left_out`."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        results = threads.map(partial(_copied, folder=copies, size=size, reading=reading), files)
        for entry, result in zip(
            tqdm(files, "Reading photos", leave=False, disable=not progress), results, strict=True
        ):
            if isinstance(result, Path):
                yield entry, result
            else:
                left_out[entry.name] = result


def _copied(entry: Entry, folder: Path, size: int, reading: Reading) -> Path | str:
    """The copy, or why there is none."""
    try:
        photo = small_copy(entry.path, size, reading)
    except UnreadableError as error:
        return f"unreadable: {error.reason}"
    return write_copy(photo, folder)


def _without_faint(
    files: list[Entry], peaks: dict[Entry, int], left_out: dict[str, str]
) -> list[Entry]:
    """Of files with the same 8-bit copy, those that are one picture at their own depth too."""
    from orderless.folder.decoding import fine_digest

    first, *others = sorted(files, key=lambda each: each.held_out)
    reason = f"too faint: it differs from {first.name} by too little to show on the folder's scale"
    if peaks:
        widest = max(peaks, key=peaks.__getitem__)
        reason += f", where {widest.name} reaches {peaks[widest]}"
    digest = fine_digest(first.path)
    same = [first]
    for other in others:
        if fine_digest(other.path) == digest:
            same.append(other)
        else:
            left_out[other.name] = reason
    return same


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
