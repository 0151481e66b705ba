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
from orderless.influence.fit import Example
from orderless.influence.geometry import Box
from orderless.influence.peaks import LEVEL, Peak, peaks

MOST_REASONS = 3
CANDIDATES = 5  # the highest peaks, of which those with the most evidence become reasons
MOST_MATCHES = 3  # of each reason
SHORTLIST = 6  # training images searched for each reason; each costs a pass through the backbone
SHARPNESS = 4  # the power of a cosine, so that a box sits on the most alike locations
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


class _Sighting(NamedTuple):
    likeness: float
    number: int  # in the training set
    example: Example
    peak: Peak


def find_reasons(decision: Decision) -> list[Reason]:
    """The strongest first."""
    evidence = decision.evidence
    values = (decision.question.sign * evidence * decision.inside).cpu()
    # A region that is smaller than a cell holds only a part of any cell's evidence.
    floor = FAINTEST * float(evidence.abs().max() * decision.inside.max())
    found = islice(peaks(values, decision.cells, floor), CANDIDATES)
    strongest = sorted(found, key=lambda peak: -float(values[peak.core].sum()))[:MOST_REASONS]

    if not strongest:
        return []
    cores = torch.stack([peak.core for peak in strongest]).to(evidence) * decision.inside
    wholes = torch.stack(_widened(strongest, values)).to(evidence) * decision.inside
    core_terms, all_terms = decision.regions.terms.sums(torch.cat([cores, wholes])).chunk(2)
    looks = (cores * evidence.abs()) @ decision.regions.terms.features.to(evidence)

    reasons = []
    for number, peak in enumerate(strongest):
        shortlist = _shortlist(decision, core_terms[number])
        matches = _precedents(decision, shortlist, looks[number], all_terms[number])
        reasons.append(Reason(peak.box, float(wholes[number] @ evidence), matches, wholes[number]))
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


def _shortlist(decision: Decision, terms: Tensor) -> list[int]:
    """The training images whose descriptors hold most of a peak's terms."""
    fit = decision.fit
    query = _specific(terms, fit.mean_descriptor)
    eligible = _teachers(decision).to(query.device)
    similarity = (fit.descriptors @ query).masked_fill(~eligible, -torch.inf)
    return similarity.topk(min(SHORTLIST, int(eligible.sum()))).indices.tolist()


def _precedents(
    decision: Decision, shortlist: list[int], look: Tensor, terms: Tensor
) -> list[Precedent]:
    """The regions whose local features are most like `look`. `terms` give their amounts."""
    usual_here = decision.regions.terms.features.mean(0)
    sightings = []
    for index in shortlist:
        example = decision.fit.recent_example(index)
        features = example.regions.terms.features
        usual = usual_here + features.mean(0)
        cosines = F.cosine_similarity(_specific(features, usual), _specific(look, usual), -1, 1e-30)
        heights = cosines.clamp(min=0) ** SHARPNESS if cosines.max() > 0 else cosines + 2
        peak = next(peaks(heights, example.regions.cells), None)
        if peak is not None:
            sightings.append(_Sighting(float(cosines.max()), index, example, peak))

    precedents = []
    for _, index, example, peak in sorted(sightings, key=lambda s: -s.likeness)[:MOST_MATCHES]:
        shared = example.regions.terms.projections(terms).cpu()[peak.core].sum()
        amount = float(decision.beta[index]) * float(shared)
        precedents.append(
            Precedent(index, example.label, peak.box, amount, example.name, example.image)
        )
    return precedents


def _specific(vectors: Tensor, usual: Tensor) -> Tensor:
    """Without their part along `usual`, or any strong feature would look like any other."""
    axis = F.normalize(usual, dim=0, eps=1e-30)
    rest = vectors - (vectors @ axis)[..., None] * axis
    is_left = rest.norm(dim=-1, keepdim=True) > 1e-3 * vectors.norm(dim=-1, keepdim=True)
    return rest.where(is_left, vectors)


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
