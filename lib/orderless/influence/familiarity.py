"""How close to the training set an ordinary photo comes."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.influence.datasets.examples import Examples
from orderless.influence.duplicates.compare import Pictures

REFERENCES = 300  # training images that say how alike familiar photos are
BLOCK = 512


class UsualLikeness:
    """For evenly spaced training images, the cosine with the closest one that is not their copy."""

    def __init__(self, descriptors: Tensor, examples: Examples) -> None:
        self._descriptors = descriptors
        self._lengths = descriptors.norm(dim=1).clamp(min=1e-30)
        self._examples = examples
        self._references = torch.arange(0, len(descriptors), 1 + len(descriptors) // REFERENCES)

    def likeness(self, descriptors: Tensor) -> Tensor:
        """(B,): the cosine between each descriptor and the closest training one."""
        return torch.cat([self._cosines(block).amax(1) for block in descriptors.split(BLOCK)])

    def is_below(self, likeness: Tensor, share: float) -> Tensor:
        """(B,): whether each likeness is lower than that of all but `share` of the training set."""
        below = likeness < self._with_copies.quantile(share)
        if not below.any():  # leaving out copies only lowers the bar, and means reading images
            return below
        return likeness < self._without_copies.quantile(share)

    @cached_property
    def _with_copies(self) -> Tensor:
        return self._among_training().amax(1)

    @cached_property
    def _without_copies(self) -> Tensor:
        cosines, neighbours = self._among_training().sort(descending=True)
        pictures = Pictures(lambda index: self._examples[index][0], len(self._examples))
        ranks = torch.zeros_like(self._references)
        last_rank = len(self._examples) - 2
        rows = torch.arange(len(ranks))
        while len(rows):
            pairs = torch.stack([self._references[rows], neighbours[rows, ranks[rows]]], 1)
            rows = rows[pictures.are_copies(pairs) & (ranks[rows] < last_rank)]
            # Ever longer strides, to get past a burst of a thousand frames.
            ranks[rows] = (ranks[rows] * 5 // 4 + 1).clamp(max=last_rank)
        return cosines[range(len(ranks)), ranks]

    def _among_training(self) -> Tensor:
        """(references, N), with the lowest value where an image meets itself."""
        cosines = self._cosines(self._descriptors[self._references])
        return cosines.scatter(1, self._references[:, None], -1)

    def _cosines(self, descriptors: Tensor) -> Tensor:
        return (F.normalize(descriptors) @ self._descriptors.T / self._lengths).cpu()
