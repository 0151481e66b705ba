"""Reasons: the few regions of an image that made its score, and the training regions like them.

The paper picks training images first, and then a pair of regions in each. Reasons start from the
test image's evidence, which is γ summed over the whole training set.
"""

from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.influence.decision import Decision
from orderless.influence.geometry import Box
from orderless.influence.peaks import LEVEL, Peak, peaks

MOST_REASONS = 3
MOST_MATCHES = 3  # of each reason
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


class Account(NamedTuple):
    """A decision with its reasons, as the pictures and the words show it."""

    decision: Decision
    reasons: list[Reason]
    unfamiliar: bool

    @property
    def rest(self) -> float:
        return rest_of(self.decision, self.reasons)


def find_reasons(decision: Decision) -> list[Reason]:
    """The strongest first."""
    evidence = decision.evidence
    values = (decision.question.sign * evidence * decision.inside).cpu()
    floor = FAINTEST * float(evidence.abs().max())
    found = islice(peaks(values, decision.cells, floor), MOST_REASONS + 2)
    strongest = sorted(found, key=lambda peak: -float(values[peak.core].sum()))[:MOST_REASONS]

    reasons = []
    for peak, members in zip(strongest, _widened(strongest, values), strict=True):
        weights = torch.stack([peak.core, members]).to(evidence) * decision.inside
        core, region = decision.regions.terms.sums(weights)
        matches = _precedents(decision, core, region)
        reasons.append(Reason(peak.box, float(weights[1] @ evidence), matches, weights[1]))
    return reasons


def rest_of(decision: Decision, reasons: list[Reason]) -> float:
    """What all but the reasons and the bias add to the score."""
    outside = torch.ones_like(decision.evidence)
    for reason in reasons:
        outside = outside - reason.weights
    return float(outside.cpu().double() @ decision.evidence.cpu().double()) + decision.unlocated


def _widened(ranked: list[Peak], values: Tensor) -> list[Tensor]:
    """Lower the level at which neighbours count, for all peaks alike, while their order holds."""
    for level in (0, LEVEL / 3, LEVEL * 2 / 3):
        members = [peak.core | (peak.near & (values >= level * values.max())) for peak in ranked]
        if all(values[a].sum() >= values[b].sum() for a, b in pairwise(members)):
            return members
    return [peak.core for peak in ranked]


def _precedents(decision: Decision, core: Tensor, region: Tensor) -> list[Precedent]:
    """Shortlist training images by descriptor, then rank them by their most similar location."""
    fit = decision.fit
    # Without what all images share, or any strong feature would look like the region.
    common = F.normalize(fit.mean_descriptor, dim=0)
    specific = core - common * (common @ core)
    query = specific if specific.norm() > 1e-3 * core.norm() else core

    eligible = _teachers(decision).to(query.device)
    similarity = (fit.descriptors @ query).masked_fill(~eligible, -torch.inf)
    shortlist = similarity.topk(min(SHORTLIST, int(eligible.sum()))).indices
    closeness = {}
    for index in shortlist.tolist():
        train, image, label, name = fit.recent_example(index)
        by_location = train.terms.projections(query)
        peak = next(peaks(by_location, train.cells), None)
        if peak is not None:
            shared = train.terms.projections(region).cpu()[peak.core].sum()
            amount = float(decision.beta[index]) * float(shared)
            precedent = Precedent(index, label, peak.box, amount, name, image)
            closeness[precedent] = float(by_location.max())
    return sorted(closeness, key=lambda precedent: -closeness[precedent])[:MOST_MATCHES]


def _teachers(decision: Decision) -> Tensor:
    """(N,): whether each training image speaks for the side in question, and is of its class."""
    question = decision.question
    labels = decision.fit.labels.to(decision.beta.device)
    if not question.against:
        of_class = labels == decision.target
    elif question.versus is None:
        of_class = labels != decision.target
    else:
        of_class = labels == question.versus
    return of_class & (question.sign * decision.beta > 0)
