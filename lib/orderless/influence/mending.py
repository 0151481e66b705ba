"""Make a model blind to a cue, without training its backbone again.

A location sees far beyond its cell, so leaving the cue's cells out leaves most of it in. Instead we
paste the cue on other photos, and shrink the directions in which it moves their descriptors.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from orderless.alpha.backbone import resized
from orderless.alpha.probe import Edges
from orderless.alpha.terms import Terms
from orderless.influence.cues import Cue
from orderless.influence.describing import describe_all
from orderless.influence.explanation import decided
from orderless.influence.solver.dual import fit_dual
from orderless.influence.training_set import Checked

# These were chosen on planted marks, in other bird classes than those that we report.
PASTES = 192  # for each cue
MARGIN = 0.5  # cells pasted around it
STRICTNESS = 100  # the weight of a change by the cue, beside the photos' own spread


class Blinded(nn.Module):
    """`net` with each descriptor z replaced by z - Bᵀ B z, and a last layer of its own."""

    directions: Tensor  # B (rank, size): orthogonal rows, of length at most 1

    def __init__(self, net: Any, directions: Tensor, outputs: int) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("directions", directions)
        self.classifier = nn.Linear(directions.shape[1], outputs, device="meta")
        self.classifier.weight = nn.Parameter(directions.new_zeros(outputs, directions.shape[1]))
        self.classifier.bias = nn.Parameter(directions.new_zeros(outputs))
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.descriptors(images))

    def descriptors(self, images: Tensor) -> Tensor:
        return blinded(self.net.descriptors(images), self.directions)

    def split(self, image: Tensor) -> tuple[Tensor, Terms, Sequence[Edges]]:
        descriptor, terms, edges = self.net.split(image)
        return blinded(descriptor, self.directions), _BlindedTerms(terms, self.directions), edges

    @property
    def cell_offset(self) -> float:
        return self.net.cell_offset


def blinded(z: Tensor, directions: Tensor) -> Tensor:
    return z - z @ directions.T @ directions


class _BlindedTerms(Terms):
    def __init__(self, terms: Terms, directions: Tensor) -> None:
        self.terms, self.directions = terms, directions
        self.unlocated = None if terms.unlocated is None else blinded(terms.unlocated, directions)

    def __len__(self) -> int:
        return len(self.terms)

    @property
    def features(self) -> Tensor:
        return self.terms.features

    def sums(self, weights: Tensor) -> Tensor:
        return blinded(self.terms.sums(weights), self.directions)

    def projections(self, vector: Tensor) -> Tensor:
        return self.terms.projections(blinded(vector, self.directions))

    def kernel(self, other: Self) -> Tensor:
        own, theirs = (
            torch.stack([*map(x.terms.projections, self.directions)]) for x in (self, other)
        )
        removed = own.T @ (2 * theirs - self.directions @ self.directions.T @ theirs)
        return self.terms.kernel(other.terms) - removed

    def raw_kernel(self, other: Self) -> Tensor:
        return self.terms.raw_kernel(other.terms)


def unblinded(net: Any) -> Any:
    return unblinded(net.net) if isinstance(net, Blinded) else net


def mended_fields(explainer: Any, cues: Sequence[Cue], train_set: Checked) -> dict[str, Any]:
    """Those of an explainer that change. The backbone is shared with it."""
    net, like, labels = explainer.net, explainer.descriptors, explainer.labels
    if any(
        each.index >= len(labels) or labels[each.index] != cue.label
        for cue in cues
        for each in cue.examples
    ):
        raise ValueError("that cue was found in another training set")
    changes = [changes_by(cue, explainer, train_set) for cue in cues]
    directions = directions_of(torch.cat(changes) * len(cues) ** 0.5, like)
    descriptors, mended = (
        blinded(like, directions),
        Blinded(net, directions, len(explainer.class_names)),
    )
    dual = fit_dual(descriptors, labels)
    mended.classifier.weight.copy_(dual.weight.to(like.dtype))
    mended.classifier.bias.copy_(dual.bias.to(like.dtype))
    alike = mended.classifier(descriptors).argmax(1) == decided(net.classifier(like))
    return {
        "net": mended,
        "descriptors": descriptors,
        "beta": dual.beta,
        "refit_beta": None,
        "l2": dual.l2,
        "converged": dual.converged,
        "agreement": int(alike.sum()) / len(alike),
        # The earlier layer reads other descriptors, so there is none to compare decisions with.
        "original_weight": mended.classifier.weight.clone(),
        "original_bias": mended.classifier.bias.clone(),
        "original_trained": False,
    }


def changes_by(cue: Cue, explainer: Any, train_set: Checked) -> Tensor:
    """(pastes, size): how the cue moves the descriptors of other classes' photos."""
    chance, like = torch.Generator().manual_seed(0), explainer.descriptors
    others = (explainer.labels != cue.label).nonzero().flatten()
    hosts = others[
        torch.randperm(max(PASTES, len(others)), generator=chance, device="cpu")[:PASTES]
        % len(others)
    ]
    shifts = 2 * torch.rand(PASTES, 2, generator=chance, device="cpu") - 1
    sources = [(train_set[each.index][0], each.extent) for each in cue.examples]

    class Pasted:
        def __len__(self) -> int:
            return PASTES

        def __getitem__(self, number: int) -> tuple[Tensor, int]:
            source, boxes = sources[number % len(sources)]
            # Some stay in place, as a frame would. The rest land anywhere between the cells.
            shift = shifts[number] * (number // len(sources) % 4 > 0)
            return _pasted(source, boxes, shift, train_set[int(hosts[number])][0]), 0

    def describe(images: Tensor) -> Tensor:
        return explainer.net.descriptors(images.to(like))

    return describe_all(describe, Pasted(), device=like.device, workers=0) - like[hosts]


def _pasted(source: Tensor, boxes: Tensor, shift: Tensor, host: Tensor) -> Tensor:
    cell = (boxes[:, 2:] - boxes[:, :2]).median(0).values
    mask = torch.zeros_like(source[0], dtype=torch.bool)
    for x0, y0, x1, y1 in (boxes + torch.cat([-cell, cell]) * MARGIN).clamp(min=0).long().tolist():
        mask[y0:y1, x0:x1] = True
    moved, size = (shift * cell).flip(0).long().tolist(), [*host.shape[1:]]
    both = resized(torch.cat([source, mask[None].to(source)])[None], size)[0].roll(moved, (1, 2))
    return both[:-1].to(host).where(both[-1] > 0.5, host)


def directions_of(changes: Tensor, descriptors: Tensor) -> Tensor:
    """Shrink each direction of the changes by how far it outweighs the photos' own spread there."""
    _, sizes, axes = torch.linalg.svd(
        changes.cpu().double() / len(changes) ** 0.5, full_matrices=False
    )
    axes = axes.to(descriptors)
    spread = (descriptors @ axes.T).var(0).cpu().double().mean()
    kept = (1 + STRICTNESS * sizes**2 / spread).rsqrt()
    return axes * (1 - kept).sqrt().to(axes)[:, None]
