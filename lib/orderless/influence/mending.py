"""Make a model blind to a cue, without training its backbone again.

A location sees far beyond its cell, so leaving the cue's cells out leaves most of it in. Instead we
paste the cue on other photos, and shrink the directions in which it moves their descriptors.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from orderless.alpha.backbone import resized
from orderless.alpha.probe import Edges
from orderless.alpha.terms import Terms
from orderless.influence.cues import Cue
from orderless.influence.describing import describe_all
from orderless.influence.fit import Fit, SomeFit
from orderless.influence.model import Model
from orderless.influence.readout import decided
from orderless.influence.solver.dual import count_classes, fit_dual

# These were chosen on planted marks, in other bird classes than those that we report.
PASTES = 192  # for each cue
MARGIN = 0.5  # cells pasted around it
STRICTNESS = 100  # the weight of a change by the cue, beside the photos' own spread


class Blinded(nn.Module):
    """`net` with each descriptor z replaced by z - Bᵀ B z, and a last layer of its own."""

    directions: Tensor  # B (rank, size): orthogonal rows, of length at most 1

    def __init__(self, net: Model, directions: Tensor, outputs: int) -> None:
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


def unblinded(net: Model) -> Model:
    return unblinded(net.net) if isinstance(net, Blinded) else net


def mended(fit: SomeFit, cues: Sequence[Cue]) -> SomeFit:
    """Blind to the cues, with its last layer refitted. The backbone is shared with `fit`."""
    count_classes(fit.labels, len(fit.class_names))  # the refit needs images of every class
    for cue in cues:
        for example in cue.examples:
            if example.index >= len(fit.labels) or fit.labels[example.index] != cue.label:
                raise ValueError("that cue was found in another training set")
    changes = torch.cat([changes_by(cue, fit) for cue in cues])
    directions = directions_of(changes * len(cues) ** 0.5, fit.descriptors)
    descriptors = blinded(fit.descriptors, directions)
    net = Blinded(fit.net, directions, len(fit.class_names))
    dual = fit_dual(descriptors, fit.labels)
    net.classifier.weight.copy_(dual.weight.to(descriptors.dtype))
    net.classifier.bias.copy_(dual.bias.to(descriptors.dtype))
    alike = decided(net.classifier(descriptors)) == decided(fit.net.classifier(fit.descriptors))
    return replace(
        fit,
        net=net,
        descriptors=descriptors,
        beta=dual.beta,
        refit_beta=None,
        l2=dual.l2,
        converged=dual.converged,
        agreement=int(alike.sum()) / len(alike),
        # The earlier layer reads other descriptors, so there is none to compare decisions with.
        original_weight=net.classifier.weight.clone(),
        original_bias=net.classifier.bias.clone(),
        original_trained=False,
    )


def changes_by(cue: Cue, fit: Fit) -> Tensor:
    """(pastes, size): how the cue moves the descriptors of other classes' photos."""
    chance, like = torch.Generator().manual_seed(0), fit.descriptors
    others = (fit.labels != cue.label).nonzero().flatten()
    hosts = others[
        torch.randperm(max(PASTES, len(others)), generator=chance, device="cpu")[:PASTES]
        % len(others)
    ]
    shifts = 2 * torch.rand(PASTES, 2, generator=chance, device="cpu") - 1
    sources = [(fit.examples[each.index][0], each.extent) for each in cue.examples]

    class Pasted:
        def __len__(self) -> int:
            return PASTES

        def __getitem__(self, number: int) -> tuple[Tensor, int]:
            source, boxes = sources[number % len(sources)]
            # Some stay in place, as a frame would. The rest land anywhere between the cells.
            shift = shifts[number] * (number // len(sources) % 4 > 0)
            return _pasted(source, boxes, shift, fit.examples[int(hosts[number])][0]), 0

    return describe_all(fit.descriptors_of, Pasted(), device=like.device, workers=0) - like[hosts]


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
