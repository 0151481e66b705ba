"""CUB-200-2011 (Wah, Branson, Welinder, Perona and Belongie), in its official layout."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lab.data.download import DataError, downloaded_folder
from lab.data.on_disk import Photos
from lab.data.textfile import read_lines
from lab.paths import data_folder

URL = "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz"
CHECKSUM = "md5:97eceeb196236b17998738112f37df78"


class Cub(Photos):
    """One split of the given classes, numbered from 1 as in classes.txt; None for all."""

    def __init__(self, *, train: bool, classes: Iterable[int] | None, size: int) -> None:
        self.folder = downloaded_folder(URL, CHECKSUM, data_folder() / "CUB_200_2011")
        chosen = None if classes is None else dict.fromkeys(classes)
        names = self._column("classes.txt", chosen, str)
        label_of = {number: label for label, number in enumerate(chosen or sorted(names))}
        files = self._column("images.txt", None, str)
        class_of = self._column("image_class_labels.txt", files, int)
        for_training = self._column(
            "train_test_split.txt", files, {"0": False, "1": True}.__getitem__
        )
        self.ids = [
            i for i in sorted(files) if class_of[i] in label_of and for_training[i] == train
        ]
        super().__init__(
            [self.folder / "images" / files[i] for i in self.ids],
            [label_of[class_of[i]] for i in self.ids],
            [names[number].split(".", 1)[-1].replace("_", " ") for number in label_of],
            size,
        )

    def select(self, indices: Sequence[int]) -> Self:
        chosen = super().select(indices)
        chosen.ids = [self.ids[k] for k in indices]
        return chosen

    def box(self, index: int) -> Tensor:
        """The bird's (x0, y0, x1, y1) in the item's pixels, cut to the item."""
        corner, sides = self._boxes[self.ids[index]].view(2, 2)
        corners = self.in_square(index, torch.stack([corner, corner + sides]))
        return corners.clamp(0, self.size).flatten()

    def parts(self, index: int) -> dict[str, Tensor]:
        """(x, y) in the item's pixels for each visible part. The square may have cut it off."""
        listed = self._parts[self.ids[index]]
        points = self.in_square(index, torch.tensor([row[1:3] for row in listed]))
        visible = [(int(row[0]), at) for row, at in zip(listed, points, strict=True) if row[3]]
        return {self._part_names[part]: point for part, point in visible}

    @cached_property
    def _boxes(self) -> dict[int, Tensor]:
        return self._column("bounding_boxes.txt", self.ids, lambda t: torch.tensor(_four(t)))

    @cached_property
    def _part_names(self) -> dict[int, str]:
        return self._column("parts/parts.txt", None, str)

    @cached_property
    def _parts(self) -> dict[int, list[list[float]]]:
        return _read_list(self.folder / "parts/part_locs.txt", self.ids, _four)

    def _column(
        self, name: str, needed: Iterable[int] | None, parse: Callable[[str], Any]
    ) -> dict[int, Any]:
        rows = _read_list(self.folder / name, needed, parse)
        if twice := [key for key, values in rows.items() if len(values) > 1]:
            raise DataError(f"{self.folder / name} lists number {twice[0]} more than once")
        return {key: values[0] for key, values in rows.items()}


def _four(text: str) -> list[float]:
    a, b, c, d = map(float, text.split())
    return [a, b, c, d]


def _read_list(
    path: Path, needed: Iterable[int] | None, parse: Callable[[str], Any]
) -> dict[int, list[Any]]:
    """Lines of a number and a value, by number."""
    advice = (
        f"Restore it, or move {path.parents[path.parent.name == 'parts']} away to download anew."
    )
    rows: dict[int, list[Any]] = {}
    for number, line in read_lines(path, advice).items():
        try:
            key, value = line.split(maxsplit=1)
            rows.setdefault(int(key), []).append(parse(value))
        except (ValueError, KeyError):
            raise DataError(f"line {number} of {path} is damaged: {line!r}. {advice}") from None
    if absent := [key for key in needed or () if key not in rows]:
        raise DataError(f"{path} has no line for number {absent[0]}")
    return rows
