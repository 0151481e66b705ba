"""Small labelled image sets, held whole on one device."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Images(NamedTuple):
    pixels: Tensor  # (N, C, H, W), uint8
    labels: Tensor  # (N,), int64

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self.pixels.to(device), self.labels.to(device))

    def select(self, indices: Tensor | slice) -> Self:
        return type(self)(self.pixels[indices], self.labels[indices])

    def batch(self, indices: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Channels-last images in [0, 1], and their labels."""
        pixels = self.pixels[indices].to(torch.float32, memory_format=torch.channels_last)
        return pixels / 255, self.labels[indices]

    def per_class(self, count: int, seed: int) -> Self:
        """`count` random images of each class."""
        fewest = int(self.labels.bincount().min())
        if count > fewest:
            raise ValueError(f"asked for {count} images per class, but one class has {fewest}")
        return self.select(some_of_each(self.labels, count, seed))


def some_of_each(labels: Tensor, count: int, seed: int = 0) -> Tensor:
    """The indices of at most `count` random examples of each class, class by class."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    shuffled = labels.cpu()[order]
    return torch.cat([order[shuffled == c][:count] for c in shuffled.unique()])
