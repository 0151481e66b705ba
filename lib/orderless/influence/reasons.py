"""Reasons: the few regions of an image that made its score, and the training regions like them.

The paper picks training images first, and then a pair of regions in each. Reasons start from the
test image's evidence, which is γ summed over the whole training set.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from orderless.influence.geometry import Box
from orderless.influence.model import Regions
from orderless.influence.peaks import LEVEL, Peak, peaks
from orderless.influence.training_set import Example

MOST_REASONS, MOST_MATCHES = 3, 3
SHORTLIST = 6  # training images searched for each reason; each costs a pass through the backbone
FAINTEST = 0.08  # of the image's strongest evidence on either side; a lower peak is no reason


@dataclass(frozen=True, eq=False)
class Precedent:
    """A region of a training image that looks like a reason.

    `amount` is γ between the two regions, in logits. Other images cancel much of it.
    """

    index: int  # in the training set
    label: int
    train_box: Box
    amount: float
    name: str
    image: Tensor = field(repr=False)


@dataclass(frozen=True, eq=False)
class Reason:
    """A region of the image, as (x0, y0, x1, y1) in pixels, and what it adds to the score."""

    box: Box
    amount: float  # in logits
    matches: list[Precedent]  # the most alike first
    weights: Tensor = field(repr=False)  # (n,): how far each location belongs to it


class Memory(NamedTuple):
    """What reasons need of a training set."""

    descriptors: Tensor  # (N, size)
    mean: Tensor  # of those
    beta: Tensor  # (N,), for the score in question
    eligible: Tensor  # (N,), true for the images on the side in question
    example: Callable[[int], Example]


@torch.no_grad()
def find_reasons(
    test: Regions, evidence: Tensor, inside: Tensor, sign: int, memory: Memory
) -> list[Reason]:
    """`inside` (n,) weighs the locations, and `sign` is -1 for the evidence against."""
    values, floor = (sign * evidence * inside).cpu(), FAINTEST * float(evidence.abs().max())
    found = islice(peaks(values, test.cells, floor), MOST_REASONS + 2)
    strongest = sorted(found, key=lambda peak: -float(values[peak.core].sum()))[:MOST_REASONS]
    reasons = []
    for peak, members in zip(strongest, _widened(strongest, values), strict=True):
        core, weights = peak.core.to(inside) * inside, members.to(inside) * inside
        sharp, region = test.terms.sums(torch.stack([core, weights]))
        matches = _precedents(sharp, region, memory)
        reasons.append(Reason(peak.box, float(weights @ evidence), matches, weights))
    return reasons


def _widened(ranked: list[Peak], values: Tensor) -> list[Tensor]:
    """Lower the level at which neighbours count, for all peaks alike, while their order holds."""
    for level in (0, LEVEL / 3, LEVEL * 2 / 3):
        members = [peak.core | (peak.near & (values >= level * values.max())) for peak in ranked]
        if all(values[a].sum() >= values[b].sum() for a, b in pairwise(members)):
            return members
    return [peak.core for peak in ranked]


def _precedents(core: Tensor, region: Tensor, memory: Memory) -> list[Precedent]:
    """Shortlist by descriptor, then rank by each image's best-matching location."""
    # Without what all images share, or any strong feature would look like the region.
    common = torch.nn.functional.normalize(memory.mean, dim=0)
    specific = core - common * (common @ core)
    query = specific if specific.norm() > 1e-3 * core.norm() else core
    likeness = (memory.descriptors @ query).masked_fill(~memory.eligible, -torch.inf)
    ranked = []
    for index in likeness.topk(min(SHORTLIST, int(memory.eligible.sum()))).indices.tolist():
        train, image, label, name = memory.example(index)
        alike = train.terms.projections(query)
        if peak := next(peaks(alike, train.cells), None):
            shared = train.terms.projections(region).cpu()[peak.core].sum()
            amount = float(memory.beta[index]) * float(shared)
            ranked.append(
                (float(alike.max()), Precedent(index, label, peak.box, amount, name, image))
            )
    return [precedent for _, precedent in sorted(ranked, key=lambda r: -r[0])[:MOST_MATCHES]]
