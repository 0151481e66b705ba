"""One image's score, divided among the training images and among its own locations."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.influence.fit import Fit
from orderless.influence.geometry import Box, Cells
from orderless.influence.model import Regions, regions_of
from orderless.influence.readout import class_logits, contrast, decided, readout
from orderless.influence.solver.dual import solver_device

ORDERS = ("specific", "influence", "removal")


@dataclass(frozen=True)
class Question:
    """The arguments of `Explainer.explain`, with classes by number."""

    target: int | None = None  # None for the predicted class
    versus: int | None = None
    against: bool = False
    region: Box | None = None
    top: int = 5
    order: str = "specific"
    exact: bool = True

    def __post_init__(self) -> None:
        if self.order not in ORDERS:
            raise ValueError(f"order={self.order!r} is not one of {', '.join(ORDERS)}")
        if not hasattr(self.top, "__index__") or self.top < 0:
            raise ValueError(f"top={self.top!r} must be a whole number, at least 0")
        if self.region is not None and self.order == "removal":
            raise ValueError('order="removal" is for whole images; leave out region')

    @property
    def sign(self) -> int:
        """1 if it asks what raises the score, and -1 if it asks what lowers it."""
        return -1 if self.against else 1


@dataclass(frozen=True, eq=False, repr=False)
class Decision:
    """What one pass through the backbone gives. The score is `bias` plus either of two sums.

    Over training images it is Σₖ βₖ ⟨zₖ, z⟩ + `leftover`, and over locations Σᵢ `evidence`ᵢ +
    `unlocated`. With a region, z is that region's part of the descriptor.
    """

    fit: Fit
    question: Question
    class_names: list[str]
    image: Tensor  # on the CPU, as a person should see it
    regions: Regions
    inside: Tensor  # (n,): how much of each location lies in the region; 1 if there is none
    logits: Tensor
    original: int  # what the net's own last layer decides; the prediction, if that was untrained
    target: int
    contrast: Tensor  # (outputs,): the score is `contrast @ logits`
    bias: float
    beta: Tensor  # (N,): βₖ, for this score
    similarity: Tensor  # (N,): ⟨zₖ, z⟩
    untaught: int | None  # the class whose images would be shown, if it has none
    leftover: float  # the part of the score that no training image accounts for
    evidence: Tensor  # (n,): what each location adds
    unlocated: float  # the part that belongs to no location

    @classmethod
    def of(cls, fit: Fit, given: Any, question: Question) -> Self:
        image = fit.examples.prepared(given)
        regions = regions_of(fit.net, image)
        layer = fit.net.classifier
        logits = layer(regions.descriptor)
        original = logits
        if fit.original_trained:
            original = F.linear(regions.descriptor, fit.original_weight, fit.original_bias)

        target = int(decided(logits)) if question.target is None else question.target
        if question.versus == target:
            name = fit.class_names[target]
            raise ValueError(f"versus={name!r} is the target class itself; name another")
        weights = contrast(target, question.versus, len(logits), like=fit.beta)
        direction = weights.to(logits) @ layer.weight  # the score's gradient by the descriptor

        evidence = regions.terms.projections(direction)
        unlocated = 0.0
        if regions.terms.unlocated is not None:
            unlocated = float(regions.terms.unlocated @ direction)

        inside = torch.ones_like(evidence)
        part = regions.descriptor
        if question.region is not None:
            inside = regions.cells.inside(question.region).to(evidence)
            part = regions.terms.sums(inside[None])[0]

        beta = fit.beta @ weights
        similarity = _inner_products(fit.descriptors, part)
        leftover = 0.0
        if fit.keeps_last_layer:
            leftover = float(direction @ part) - float((beta * similarity).sum())

        shown = question.versus if question.against and question.versus is not None else target
        return cls(
            fit=fit,
            question=question,
            class_names=fit.class_names,
            image=fit.examples.as_seen(image),
            regions=regions,
            inside=inside,
            logits=logits,
            original=int(decided(original)),
            target=target,
            contrast=weights,
            bias=float(layer.bias.to(weights.device).double() @ weights),
            beta=beta,
            similarity=similarity,
            untaught=None if shown in fit.taught else shown,
            leftover=leftover,
            evidence=evidence,
            unlocated=unlocated,
        )

    @property
    def cells(self) -> Cells:
        return self.regions.cells

    @property
    def prediction(self) -> int:
        return int(decided(self.logits))

    @property
    def probability(self) -> float:
        """Of the prediction."""
        return float(class_logits(self.logits).softmax(0).max())

    @property
    def score(self) -> float:
        """The target's logit, less that of `versus`."""
        return float(self.contrast.to(self.logits) @ self.logits)

    @property
    def influence(self) -> Tensor:
        """(N,): each training image's term of the score."""
        return (self.beta * self.similarity).to(self.logits)

    @property
    def specific(self) -> Tensor:
        """(N,): `influence` without what the mean training image would give. It sums alike."""
        return (self.beta * (self.similarity - self.similarity.mean())).to(self.logits)

    def falls(self) -> Tensor:
        """(N,): how far the score would fall, refitted without each training image."""
        by_class = readout(len(self.contrast), self.contrast) @ self.contrast
        descriptor = self.regions.descriptor.to(by_class.device)
        return self.fit.leave_one_out.falls(descriptor, by_class[self.fit.taught])


def _inner_products(rows: Tensor, vector: Tensor) -> Tensor:
    """rows @ vector, in float64. One float32 sum over D² terms would be off in its fifth digit."""
    pieces = zip(rows.split(2048, 1), vector.split(2048), strict=True)
    sums = torch.stack([block @ piece for block, piece in pieces])
    return sums.to(solver_device(sums.device)).double().sum(0)
