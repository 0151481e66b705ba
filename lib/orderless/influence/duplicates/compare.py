"""Whether two pictures show one scene, and how much they differ once they are aligned."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.influence.duplicates.align import aligned, correlation, differences, greyscale
from orderless.influence.duplicates.shortlist import THUMBNAIL, rough_warps

# These were settled on altered CUB and Stanford 40 photos, and on pairs within one CIFAR-10 split.
CUTOFF = 0.87  # the correlation of two pictures' edges from which they may be copies
SAME_SCENE = 0.85  # the correlation of their thumbnails' edges from which they are compared at all
UNTOUCHED = 0.12  # the most that any patch differs after resizing or recompressing
RETOUCHED = 0.25  # the most that a patch in the middle differs after other edits
RIM = 3  # patches at each edge, where captions and borders are added

SIDE = 2 * THUMBNAIL  # at which pictures are finally compared
PAIRS = 256  # aligned at a time
Reader = Callable[[int], Tensor]  # a picture (channels, H, W), by its index


class Comparison(NamedTuple):
    """Of the pairs that show the same scene."""

    pairs: Tensor  # (P, 2)
    likeness: Tensor  # (P,): the correlation of their edges
    anywhere: Tensor  # (P,): the difference in the patch where it is largest
    middle: Tensor  # (P,): the same, leaving out the rim

    def untouched(self, cutoff: float) -> Tensor:
        return (self.likeness >= cutoff) & (self.anywhere <= UNTOUCHED)

    def retouched(self, cutoff: float) -> Tensor:
        return (self.likeness >= cutoff) & (self.middle <= RETOUCHED)


class Pictures:
    """Squeezed to small squares, and read only when they are needed."""

    def __init__(self, read: Reader, count: int) -> None:
        self._read = read
        self._square = lru_cache(4 * PAIRS)(self._read_square)
        self._thumbnails = torch.empty(count, 1, THUMBNAIL, THUMBNAIL, dtype=torch.float16)
        self._is_read = torch.zeros(count, dtype=torch.bool)

    def __len__(self) -> int:
        return len(self._is_read)

    def squares(self, indices: Tensor) -> Tensor:
        """(B, channels, SIDE, SIDE)."""
        return torch.cat([self._square(index) for index in indices.tolist()])

    def thumbnails(self, indices: Tensor) -> Tensor:
        """(B, 1, THUMBNAIL, THUMBNAIL), grey, in half precision."""
        unread = indices[~self._is_read[indices]].unique()
        for start in range(0, len(unread), PAIRS):
            block = unread[start : start + PAIRS]
            self._thumbnails[block] = F.avg_pool2d(_grey(self.squares(block)), 2).half()
        self._is_read[unread] = True
        return self._thumbnails[indices]

    def compare(self, pairs: Tensor) -> Comparison:
        """Align each pair from coarse to fine. Most are unrelated, and drop out early."""
        return joined([self._compare(block) for block in pairs.split(PAIRS)])

    def are_copies(self, pairs: Tensor) -> Tensor:
        """(P,): whether each pair is one shot, as far as the two pictures alone can tell."""
        compared = self.compare(pairs)
        found = compared.pairs[compared.retouched(CUTOFF)]
        return (pairs.sort(1).values[:, None] == found).all(2).any(1)

    def _compare(self, pairs: Tensor) -> Comparison:
        if not len(pairs):
            return nothing()
        first, second = self.thumbnails(pairs[:, 0]), self.thumbnails(pairs[:, 1])
        forward_cosine, forward = rough_warps(first, second)
        backward_cosine, backward = rough_warps(second, first)
        # The one that shows less of the scene goes first.
        swapped = backward_cosine > forward_cosine
        pairs = torch.where(swapped[:, None], pairs.flip(1), pairs)
        warps = torch.where(swapped[:, None, None], backward, forward)

        for shrink, steps in [(2, 5), (1, 3)]:
            first = F.avg_pool2d(self.thumbnails(pairs[:, 0]).float(), shrink)
            second = F.avg_pool2d(self.thumbnails(pairs[:, 1]).float(), shrink)
            warps = aligned(first, second, warps, steps)
            alike = correlation(first, second, warps) >= SAME_SCENE
            pairs, warps = pairs[alike], warps[alike]
            if not len(pairs):
                return nothing()

        first, second = self.squares(pairs[:, 0]), self.squares(pairs[:, 1])
        first_grey, second_grey = _grey(first), _grey(second)
        warps = aligned(first_grey, second_grey, warps, steps=2)
        by_patch = differences(first, second, warps)
        return Comparison(
            pairs=pairs.sort(1).values,
            likeness=correlation(first_grey, second_grey, warps),
            anywhere=by_patch.amax((1, 2)),
            middle=by_patch[:, RIM:-RIM, RIM:-RIM].amax((1, 2)),
        )

    def _read_square(self, index: int) -> Tensor:
        picture = self._read(index).cpu().float()
        return F.interpolate(picture[None], (SIDE, SIDE), mode="bilinear", antialias=True)


def _grey(pictures: Tensor) -> Tensor:
    grey = greyscale(pictures)
    return F.layer_norm(grey, grey.shape[1:], eps=1e-8)


def joined(comparisons: list[Comparison]) -> Comparison:
    return Comparison(*map(torch.cat, zip(*comparisons, strict=True)))


def nothing() -> Comparison:
    empty = torch.zeros(0, dtype=torch.float32)
    return Comparison(torch.zeros(0, 2, dtype=torch.long), empty, empty, empty)
