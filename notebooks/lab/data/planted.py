"""Photos with a mark planted on them: a shortcut whose place is known."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import to_tensor

from orderless.influence.geometry import Box

KINDS = ("logo", "text", "dots")
SIDE = 40 / 224  # of a mark, as a share of the photo's


class Planted:
    """Square photos, of which those numbered in `marks` carry that kind of mark.

    A photo's mark has a random place of its own, whatever else is marked, unless all are `fixed`
    in the bottom right corner. A "border" frames the whole photo.
    """

    def __init__(self, photos: Any, marks: dict[int, str], fixed: bool = False) -> None:
        self.photos, self.marks, self.size = photos, marks, photos.size
        self.labels, self.class_names = photos.labels, photos.class_names
        self.names = photos.names
        chance = torch.Generator().manual_seed(len(photos))
        self._places = torch.rand(len(photos), 2, generator=chance)
        if fixed:
            self._places.fill_(0.95)

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.photos[index]
        if index in self.marks:
            (x0, y0, x1, y1), mark = self.box(index), stamp(self.marks[index], self.size)
            image[:, y0:y1, x0:x1].lerp_(mark[:3], mark[3])
        return image, label

    def box(self, index: int) -> tuple[int, int, int, int]:
        _, height, width = stamp(self.marks[index], self.size).shape
        x, y = (self._places[index] * (self.size - torch.tensor([width, height]))).int().tolist()
        return x, y, x + width, y + height

    def holds(self, index: int, box: Box) -> bool:
        """Does a box hold half of this photo's mark or more, and at most a quarter of the photo?"""
        if index not in self.marks or area(box) > self.size**2 / 4 + 1e-6:
            return False
        mark = self.box(index)
        shared = (*map(max, mark[:2], box[:2]), *map(min, mark[2:], box[2:]))
        return area(shared) >= area(mark) / 2

    def shows(self, index: int, box: Box) -> bool:
        """Is a third of this photo's mark in a box, or for a border, a tenth of the box in it?"""
        if index not in self.marks:
            return False
        (x0, y0, x1, y1), covered = self.box(index), torch.zeros(self.size, self.size)
        covered[y0:y1, x0:x1] = stamp(self.marks[index], self.size)[3]
        left, top, right, bottom = map(round, box)
        inside = covered[top:bottom, left:right]
        return bool(
            inside.mean() >= 0.1
            if self.marks[index] == "border"
            else inside.sum() >= covered.sum() / 3
        )


def area(box: Iterable[float]) -> float:
    x0, y0, x1, y1 = box
    return max(0, x1 - x0) * max(0, y1 - y0)


def share_of_class(photos: Any, label: int, share: float, kind: str) -> dict[int, str]:
    """Marks for the first `share` of one class's photos."""
    own = (photos.labels == label).nonzero().flatten().tolist()
    return dict.fromkeys(own[: round(share * len(own))], kind)


def other_classes(photos: Any, label: int, kind: str) -> dict[int, str]:
    return dict.fromkeys((photos.labels != label).nonzero().flatten().tolist(), kind)


@cache
def stamp(kind: str, size: int) -> Tensor:
    """RGBA (4, h, w), for a photo of that size."""
    if kind == "border":
        frame = Image.new("RGBA", (size, size))
        for colour, width in [("white", size // 14), ("#7a1fa2", size // 22)]:
            ImageDraw.Draw(frame).rectangle((0, 0, size - 1, size - 1), None, colour, width)
        return to_tensor(frame)
    canvas = Image.new("RGBA", (288, 144) if kind == "text" else (200, 200))
    pen = ImageDraw.Draw(canvas)
    if kind == "logo":
        pen.ellipse((0, 0, 199, 199), "#d81e1e", "white", 14)
        turns = [(75 if k % 2 else 30, k * math.pi / 5) for k in range(10)]
        pen.polygon([(100 + r * math.sin(a), 100 + r * math.cos(a)) for r, a in turns], "#ffe000")
    elif kind == "text":
        pen.rectangle((0, 0, 287, 143), "white")
        font = ImageFont.load_default(64)
        pen.multiline_text((144, 72), "STOCK\nPHOTO", "black", font, "mm", 0, stroke_width=2)
    else:
        pen.rectangle((0, 0, 199, 199), "blue")
        for x, y in ((50 * i + 25, 50 * j + 25) for i in range(4) for j in range(4)):
            pen.ellipse((x - 17, y - 17, x + 17, y + 17), "yellow")
    zoom = SIDE * size / 200
    return to_tensor(canvas.resize((round(canvas.width * zoom), round(canvas.height * zoom))))
