"""Faults in a data set: near-duplicates, wrong labels, and photos unlike any that were learned."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.influence.duplicates.compare import CUTOFF, Pictures, Reader
from orderless.influence.duplicates.search import Copies, find_copies
from orderless.influence.model import working_on
from orderless.influence.solver.dual import fit_dual, folds, solver_device

if TYPE_CHECKING:
    from orderless.influence.explainer import Explainer

REFERENCE = 300  # training images that say how alike familiar photos are


class Item(NamedTuple):
    split: str  # "train" or "test"
    number: int  # its index there


class Duplicate(NamedTuple):
    first: Item  # in training, if either is
    second: Item
    likeness: float


class Suspect(NamedTuple):
    item: Item
    label: int
    likelier: int
    margin: float  # the likelier class's probability, less the label's


class Familiarity(NamedTuple):
    likeness: Tensor  # (N,): the cosine between each descriptor and the closest training one
    unfamiliar: Tensor  # (N,), boolean


def near_duplicates(
    explainer: "Explainer", test_set: Any = None, *, cutoff: float = CUTOFF
) -> list[Duplicate]:
    """Pairs of photos that are one shot, within and across splits; the closest first.

    `likeness` is the correlation of two photos' edges once they are aligned, at most 1.
    """
    _check_share("cutoff", cutoff)
    train = explainer.checked(explainer.train_set)
    test: Any = [] if test_set is None else explainer.checked(test_set, labelled=False)
    return listed(copies_in(train, test, cutoff), len(train))


def copies_in(train: Any, test: Any, cutoff: float = CUTOFF, progress: bool = False) -> Copies:
    """Among two sets of (image, label), numbered through the training set and then the test set."""

    def read(index: int) -> Tensor:
        return train[index][0] if index < len(train) else test[index - len(train)][0]

    return find_copies(read, len(train) + len(test), cutoff, progress)


def listed(copies: Copies, training_photos: int) -> list[Duplicate]:
    """The pairs that `copies_in` found, the closest first."""

    def item(index: int) -> Item:
        if index < training_photos:
            return Item("train", index)
        return Item("test", index - training_photos)

    pairs = zip(copies.pairs.tolist(), copies.likeness.tolist(), strict=True)
    found = [Duplicate(item(first), item(second), likeness) for (first, second), likeness in pairs]
    return sorted(found, key=lambda duplicate: -duplicate.likeness)


def wrong_labels(
    explainer: "Explainer", test_set: Any = None, *, cutoff: float = 0.5
) -> list[Suspect]:
    """Photos for which another class is likelier than their label by `cutoff`; the worst first.

    A training photo is judged by a last layer that was fitted without it and its copies.
    """
    _check_share("cutoff", cutoff)
    groups = copies_in(explainer.checked(explainer.train_set), []).groups
    held_out = held_out_logits(explainer.descriptors, explainer.labels, explainer.l2, groups)
    judged = {"train": (held_out, explainer.labels)}
    if test_set is not None:
        z, labels = explainer.describe(test_set, labelled=True)
        logits = explainer.net.classifier(z).detach()
        if labels.min() < 0 or labels.max() >= len(explainer.class_names):
            raise ValueError(
                f"the test labels run from {labels.min()} to {labels.max()}, "
                f"but there are {len(explainer.class_names)} classes"
            )
        judged["test"] = F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits, labels
    found = []
    for split, (logits, labels) in judged.items():
        p = logits.cpu().softmax(1)
        rival, likelier = p.scatter(1, labels[:, None], -1).max(1)
        margins = rival - p.gather(1, labels[:, None])[:, 0]
        found += [
            Suspect(Item(split, k), int(labels[k]), int(likelier[k]), float(margins[k]))
            for k in (margins >= cutoff).nonzero().flatten().tolist()
        ]
    return sorted(found, key=lambda suspect: -suspect.margin)


def held_out_logits(
    descriptors: Tensor, labels: Tensor, l2: float, groups: Tensor | None = None
) -> Tensor:
    """(N, classes), each from the fold that left it out. A class's only example gets zeros.

    Examples of one class with the same number in `groups` (N,) count as one, and share a fold.
    """
    descriptors = descriptors.to(solver_device(descriptors.device))
    logits = descriptors.new_zeros(len(labels), int(labels.max()) + 1, dtype=torch.float64)
    if groups is None:
        groups = torch.arange(len(labels), device=labels.device)
    units, unit_of = torch.stack([groups.to(labels), labels], 1).unique(dim=0, return_inverse=True)
    for held_units in folds(units[:, 1]):
        held = held_units[unit_of]
        logits[held] = fit_dual(descriptors[~held], labels[~held], l2=l2).logits(descriptors[held])
    return logits


def unfamiliar(explainer: "Explainer", data_set: Any, *, cutoff: float = 0.01) -> Familiarity:
    """Photos that are less like any training photo than all but `cutoff` of those are."""
    _check_share("cutoff", cutoff)
    return familiarity(explainer.describe(data_set)[0], explainer, cutoff)


def familiarity(z: Tensor, explainer: "Explainer", cutoff: float = 0.01) -> Familiarity:
    likeness = torch.cat([_cosines(rows, explainer.descriptors).amax(1) for rows in z.split(512)])
    likeness = likeness.cpu()
    return Familiarity(likeness, explainer.usual_likeness.is_below(likeness, cutoff))


class UsualLikeness:
    """For evenly spaced training images, the cosine with the closest one that is not their copy."""

    def __init__(self, descriptors: Tensor, read: Reader) -> None:
        self._descriptors = descriptors
        self._read = read
        step = 1 + len(descriptors) // REFERENCE
        self._references = torch.arange(0, len(descriptors), step, device="cpu")

    def is_below(self, likeness: Tensor, share: float) -> Tensor:
        """Whether each likeness is lower than all but `share` of these."""
        below = likeness < self._with_copies.quantile(share)
        if not below.any():  # leaving out copies only lowers the bar, and means reading images
            return below
        return likeness < self._without_copies.quantile(share)

    @cached_property
    def _with_copies(self) -> Tensor:
        return self._cosines().amax(1)

    @cached_property
    def _without_copies(self) -> Tensor:
        with working_on(torch.device("cpu")):
            cosines, neighbours = self._cosines().sort(descending=True)
            pictures = Pictures(self._read, len(self._descriptors))
            ranks = torch.zeros_like(self._references)
            rows = torch.arange(len(ranks))
            last = len(self._descriptors) - 2
            while len(rows):
                pairs = torch.stack([self._references[rows], neighbours[rows, ranks[rows]]], 1)
                rows = rows[pictures.are_copies(pairs) & (ranks[rows] < last)]
                # Ever longer strides, to get past a burst of a thousand frames.
                ranks[rows] = (ranks[rows] * 5 // 4 + 1).clamp(max=last)
            return cosines[range(len(ranks)), ranks]

    def _cosines(self) -> Tensor:
        """(references, N), with the lowest value where an image meets itself."""
        cosines = _cosines(self._descriptors[self._references], self._descriptors).cpu()
        return cosines.scatter(1, self._references[:, None], -1)


def _cosines(z: Tensor, known: Tensor) -> Tensor:
    return F.normalize(z) @ known.T / known.norm(dim=1).clamp(min=1e-30)


def _check_share(name: str, value: Any) -> None:
    if not (isinstance(value, int | float) and 0 <= value <= 1):
        raise ValueError(f"{name}={value!r} must be a number from 0 to 1")
