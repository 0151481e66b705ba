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
CANDIDATES = 5  # the highest peaks, of which those with the most evidence become reasons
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
    # A region that is smaller than a cell holds only a part of any cell's evidence.
    floor = FAINTEST * float(evidence.abs().max() * decision.inside.max())
    found = islice(peaks(values, decision.cells, floor), CANDIDATES)
    strongest = sorted(found, key=lambda peak: -float(values[peak.core].sum()))[:MOST_REASONS]

    reasons = []
    for peak, members in zip(strongest, _widened(strongest, values), strict=True):
        core_weights = peak.core.to(evidence) * decision.inside
        weights = members.to(evidence) * decision.inside
        core_terms, all_terms = decision.regions.terms.sums(torch.stack([core_weights, weights]))
        matches = _precedents(decision, core_terms, all_terms)
        reasons.append(Reason(peak.box, float(weights @ evidence), matches, weights))
    return reasons


def rest_of(decision: Decision, reasons: list[Reason]) -> float:
    """What all but the reasons and the bias add to the score."""
    outside = torch.ones_like(decision.evidence)
    for reason in reasons:
        outside = outside - reason.weights
    return float(outside.cpu().double() @ decision.evidence.cpu().double()) + decision.unlocated


def _widened(ranked: list[Peak], values: Tensor) -> list[Tensor]:
    """Each peak's locations (n,), with as many faint neighbours as keeps the peaks in order."""
    for level in (0, LEVEL / 3, LEVEL * 2 / 3):
        members = [peak.core | (peak.near & (values >= level * values.max())) for peak in ranked]
        if all(values[a].sum() >= values[b].sum() for a, b in pairwise(members)):
            return members
    return [peak.core for peak in ranked]


def _precedents(decision: Decision, core_terms: Tensor, all_terms: Tensor) -> list[Precedent]:
    """Shortlist training images by descriptor, then rank them by their most similar location.

    A reason's terms are summed over its peak, to search by, and over all of it, for the amounts.
    """
    fit = decision.fit
    # Without what all images share, or any strong feature would look like the region.
    common = F.normalize(fit.mean_descriptor, dim=0)
    specific = core_terms - common * (common @ core_terms)
    query = specific if specific.norm() > 1e-3 * core_terms.norm() else core_terms

    eligible = _teachers(decision).to(query.device)
    similarity = (fit.descriptors @ query).masked_fill(~eligible, -torch.inf)
    shortlist = similarity.topk(min(SHORTLIST, int(eligible.sum()))).indices
    closeness = {}
    for index in shortlist.tolist():
        train, image, label, name = fit.recent_example(index)
        by_location = train.terms.projections(query)
        peak = next(peaks(by_location, train.cells), None)
        if peak is not None:
            shared = train.terms.projections(all_terms).cpu()[peak.core].sum()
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
