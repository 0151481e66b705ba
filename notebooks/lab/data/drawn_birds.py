"""Synthetic birds whose class is a pattern on one known part: a ground truth for explanations."""

import random
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

PARTS = ("background", "head", "belly", "rest")
PATTERNS = {"red": "#d92020", "blue": "#2050e0", "yellow": "#f5d800", "white": "#ffffff"}
CANVAS = 256


class DrawnBirds(Dataset):
    """The `cue` part, head or belly, is barred in the class's colour. All else is random."""

    def __init__(self, *, train: bool, per_class: int, size: int, cue: str = "head") -> None:
        if cue not in ("head", "belly"):
            raise ValueError(f"cue={cue!r} must be head or belly")
        self.train, self.size, self.cue = train, size, cue
        self.class_names = [f"{colour} {cue}" for colour in PATTERNS]
        self.labels = torch.arange(len(PATTERNS)).repeat_interleave(per_class)
        self.names = [f"drawing {index}" for index in range(len(self.labels))]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label = int(self.labels[index])
        return to_tensor(self._draw(index)[0].resize((self.size, self.size))), label

    def masks(self, index: int) -> dict[str, Tensor]:
        """Booleans (size, size) for each of `PARTS`. Together they cover the image once."""
        parts = self._draw(index)[1].resize((self.size, self.size), Image.Resampling.NEAREST)
        return {name: torch.tensor(np.array(parts) == code) for code, name in enumerate(PARTS)}

    def box(self, index: int) -> Tensor:
        """The bird's (x0, y0, x1, y1) in pixels."""
        return torch.tensor(self._draw(index)[1].getbbox()) * self.size / CANVAS

    def _draw(self, index: int) -> tuple[Image.Image, Image.Image]:
        chance = random.Random(2 * (int(index) % len(self)) + self.train)
        blotches = np.random.default_rng(chance.getrandbits(32)).integers(-35, 35, (6, 6, 3))
        picture = Image.fromarray(np.add(blotches, (120, 150, 120)).astype("uint8")).resize(
            (CANVAS,) * 2
        )
        parts = Image.new("L", picture.size)
        x, y = chance.uniform(110, 146), chance.uniform(120, 160)
        unit, facing = chance.uniform(0.85, 1.1), chance.choice([-1, 1])

        def paint(part: str, colour: Any, *points: tuple[float, float]) -> None:
            """An ellipse between two corners, or a polygon."""
            placed = [(x + facing * unit * dx, y + unit * dy) for dx, dy in points]
            for layer, fill in [(picture, colour), (parts, PARTS.index(part))]:
                if len(placed) == 2:
                    corners = [*np.min(placed, 0), *np.max(placed, 0)]
                    ImageDraw.Draw(layer).ellipse(corners, fill)
                else:
                    ImageDraw.Draw(layer).polygon(placed, fill)

        def plumage() -> tuple[int, int, int]:
            shade = chance.randint(50, 130)
            return shade + chance.randint(0, 30), shade, shade - chance.randint(0, 30)

        paint("rest", plumage(), (-45, -15), (-98, -35), (-92, 5), (-45, 15))
        paint("rest", plumage(), (-60, -35), (55, 45))
        paint("belly", plumage(), (-30, 2), (48, 54))
        paint("rest", plumage(), (-55, -28), (15, 6))
        paint("rest", (40, 35, 30), (70, -58), (98, -46), (70, -38))
        paint("head", plumage(), (10, -82), (78, -16))

        bars = (np.arange(CANVAS) // 9 % 3 > 0) & (np.array(parts) == PARTS.index(self.cue))
        picture.paste([*PATTERNS.values()][self.labels[index]], Image.fromarray(bars))
        paint("head", "black", (52, -60), (62, -50))
        return picture, parts
