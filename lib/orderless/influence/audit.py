"""Faults in a data set: near-duplicates, wrong labels, and photos unlike any that were learned."""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.influence.solver.dual import fit_dual, folds, solver_device
from orderless.influence.training_set import THUMBNAIL, fingerprint

if TYPE_CHECKING:
    from orderless.influence.explainer import Explainer

CANDIDATES, ROUGHLY_ALIKE = 3, 0.75  # of each photo's closest thumbnails, those this alike
SIDE, MOST_CROPPED = 40, 0.06  # photos are compared at that size, cut by up to that at each edge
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
    explainer: "Explainer", test_set: Any = None, *, cutoff: float = 0.92
) -> list[Duplicate]:
    """Resized, recompressed or slightly cropped copies, within and across splits; closest first.

    `likeness` is the correlation of two photos' edges once they are aligned, at most 1.
    """
    _check_share("cutoff", cutoff)
    sets, prints = {"train": explainer.checked(explainer.train_set)}, [explainer.fingerprints]
    if test_set is not None:
        sets["test"] = test = explainer.checked(test_set, labelled=False)
        prints.append(torch.stack([fingerprint(*test[k]) for k in range(len(test))]))
    items = [Item(split, k) for split, own in sets.items() for k in range(len(own))]

    @lru_cache(maxsize=4096)
    def grey(number: int) -> Tensor:
        image = sets[items[number].split][items[number].number][0].cpu().float().mean(0)
        return F.interpolate(image[None, None], (2 * SIDE,) * 2, mode="bilinear", antialias=True)[
            0, 0
        ]

    pairs = sorted({*_candidates(torch.cat(prints))})
    found = [Duplicate(items[a], items[b], _likeness(grey(a), grey(b))) for a, b in pairs]
    return sorted((d for d in found if d.likeness >= cutoff), key=lambda d: -d.likeness)


def _candidates(fingerprints: Tensor) -> Iterator[tuple[int, int]]:
    thumbnails = fingerprints[:, 3:].view(len(fingerprints), -1, THUMBNAIL)
    # Without each row's mean, or all skies above all grounds would be alike.
    unit = F.normalize((thumbnails - thumbnails.mean(2, keepdim=True)).flatten(1))
    for start in range(0, len(unit), 512):
        alike = unit[start : start + 512] @ unit.T
        alike.diagonal(start).fill_(-1)
        top = alike.topk(min(CANDIDATES, len(unit)))
        for row, column in (top.values >= ROUGHLY_ALIKE).nonzero().tolist():
            a, b = start + row, int(top.indices[row, column])
            yield min(a, b), max(a, b)


def _likeness(one: Tensor, other: Tensor) -> float:
    def edges(images: Tensor) -> Tensor:
        return F.normalize(
            torch.cat([images.diff(dim=d).flatten(-2) for d in (-1, -2)], -1), dim=-1
        )

    views = _views()
    middle = len(views) // 2
    wanted, rows, columns = edges(views[middle] @ one @ views[middle].T), middle, middle
    for _ in range(2):  # align the two sides in turn
        rows = int((edges(views @ other @ views[columns].T) @ wanted).argmax())
        best, columns = (edges(views[rows] @ other @ views.mT) @ wanted).max(0)  # type: ignore[assignment]
    return float(best)


@cache
def _views() -> Tensor:
    """(views, SIDE, 2 SIDE): ways to sample one side, with each end moved in or out a little."""
    moves = torch.linspace(0, 2 * MOST_CROPPED, 9, device="cpu")
    starts, ends = torch.cartesian_prod(moves, 1 - moves).T[..., None]
    at = starts + (ends - starts) * (torch.arange(SIDE, device="cpu") + 0.5) / SIDE
    distance = 2 * SIDE * at[..., None] - (torch.arange(2 * SIDE, device="cpu") + 0.5)
    return F.normalize((-((distance / 1.5) ** 2)).exp(), p=1, dim=2)


def wrong_labels(
    explainer: "Explainer", test_set: Any = None, *, cutoff: float = 0.5
) -> list[Suspect]:
    """Photos for which another class is likelier than their label by `cutoff`; the worst first.

    A training photo is judged by a last layer that was fitted without it.
    """
    _check_share("cutoff", cutoff)
    judged = {
        "train": (
            held_out_logits(explainer.descriptors, explainer.labels, explainer.l2),
            explainer.labels,
        )
    }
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


def held_out_logits(descriptors: Tensor, labels: Tensor, l2: float) -> Tensor:
    """(N, classes), each from the fold that left it out. A class's only example gets zeros."""
    descriptors = descriptors.to(solver_device(descriptors.device))
    logits = descriptors.new_zeros(len(labels), int(labels.max()) + 1, dtype=torch.float64)
    for held in folds(labels):
        logits[held] = fit_dual(descriptors[~held], labels[~held], l2=l2).logits(descriptors[held])
    return logits


def unfamiliar(explainer: "Explainer", data_set: Any, *, cutoff: float = 0.01) -> Familiarity:
    """Photos that are less like any training photo than all but `cutoff` of those are."""
    _check_share("cutoff", cutoff)
    return familiarity(explainer.describe(data_set)[0], explainer, cutoff)


def familiarity(z: Tensor, explainer: "Explainer", cutoff: float = 0.01) -> Familiarity:
    likeness = torch.cat([_cosines(rows, explainer.descriptors).amax(1) for rows in z.split(512)])
    return Familiarity(likeness.cpu(), (likeness < explainer.usual_likeness.quantile(cutoff)).cpu())


def usual_likeness(descriptors: Tensor) -> Tensor:
    """For evenly spaced training images, the cosine with the closest other one."""
    some = descriptors[:: 1 + len(descriptors) // REFERENCE]
    return _cosines(some, descriptors).topk(2).values[:, 1]


def _cosines(z: Tensor, known: Tensor) -> Tensor:
    return F.normalize(z) @ known.T / known.norm(dim=1).clamp(min=1e-30)


def _check_share(name: str, value: Any) -> None:
    if not (isinstance(value, int | float) and 0 <= value <= 1):
        raise ValueError(f"{name}={value!r} must be a number from 0 to 1")
