"""Refit a net's last layer in dual form, and explain its decisions."""

import operator
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.alpha import AlphaNet
from orderless.alpha.locations import full_precision
from orderless.influence import storage
from orderless.influence.describing import describe_all
from orderless.influence.explanation import Explanation
from orderless.influence.geometry import Box
from orderless.influence.head import (
    check_memory,
    check_net,
    fold_shift,
    head_of,
    working_copy,
)
from orderless.influence.matching import Match, strongest_match
from orderless.influence.model import Regions, regions_of
from orderless.influence.reasons import Memory, Reason, find_reasons
from orderless.influence.removal import LeaveOneOut, LeaveOneOutByClass
from orderless.influence.solver.dual import check_l2, count_classes, fit_dual
from orderless.influence.training_set import (
    Checked,
    Example,
    check_repeatable,
    checked_image,
    example,
    fingerprint,
    names_of,
    same_example,
)
from orderless.memory import Recent, TooLargeError

ORDERS = ("specific", "influence", "removal")
SAVED_TENSORS = ("descriptors", "beta", "fingerprints", "original_weight", "original_bias")
SAVED_SETTINGS = ("class_names", "l2", "converged", "agreement", "original_trained")
DRIFT = 0.02  # how far another device may move a descriptor, relative to its length
RECENT = 48  # training images whose maps are kept for the next explanation's reasons
Class = int | str


@dataclass(eq=False, repr=False)
class Explainer:
    """Traces a decision to regions of training images. Build one with `fit` or `load`.

    >>> net = AlphaNet(torch.nn.Conv2d(3, 8, 4, stride=4), channels=8, num_classes=2)
    >>> train_set = [(torch.rand(3, 32, 32), k % 2) for k in range(10)]
    >>> explainer = Explainer.fit(net, train_set, progress=False)
    >>> e = explainer.explain(torch.rand(3, 48, 40))
    >>> bool(abs(e.influence.sum() + e.bias - e.logits[e.target]) < 1e-5 * e.influence.abs().sum())
    True
    """

    net: AlphaNet  # a copy in evaluation mode, with the refitted last layer
    train_set: Any
    descriptors: Tensor  # (N, M)
    beta: Tensor  # (N, classes), float64
    fingerprints: Tensor
    original_weight: Tensor
    original_bias: Tensor
    class_names: list[str]
    l2: float
    converged: bool
    agreement: float  # the fraction of training images that both last layers decide alike
    original_trained: bool

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        net: AlphaNet,
        train_set: Any,
        *,
        l2: float | None = None,
        class_names: Iterable[str] | None = None,
        progress: bool = True,
        workers: int | None = None,
    ) -> Self:
        """Fit on a data set of (image, label), on the net's device. `net` is left as it is.

        `l2=None` cross-validates λ. `progress` shows bars, and prints a summary at the end.
        `workers` is as in `describe_all`.
        """
        check_net(net)
        check_l2(l2)
        names = [*map(str, range(net.num_classes) if class_names is None else class_names)]
        if len(names) != net.num_classes:
            raise ValueError(f"got {len(names)} class_names for {net.num_classes} classes")
        if not hasattr(train_set, "__getitem__") or not len(train_set):
            raise ValueError("train_set must be a Dataset that can be indexed, and not be empty")
        check_memory(net, len(train_set))
        check_repeatable(train_set)

        own = working_copy(net)
        head = own.classifier
        original = fold_shift(own)
        prints = []
        with full_precision(head.weight.device):
            regions_of(own, example(train_set, 0)[0])  # refuses a pool whose terms are wrong
            descriptors = describe_all(
                lambda images: own.descriptors(images.to(head.weight)),
                Checked(train_set),
                device=head.weight.device,
                workers=workers,
                progress=progress and "Describing training images",
                seen=lambda _, sample: prints.append(fingerprint(*sample)),
            )
        if len(broken := (~descriptors.sum(1).isfinite()).nonzero()):
            raise ValueError(f"the net gives NaN or infinity for training image {int(broken[0])}")
        fingerprints = torch.stack(prints)
        labels = fingerprints[:, 0].long()
        count_classes(labels, net.num_classes)

        dual = fit_dual(descriptors, labels, l2=l2, progress=progress)
        head.weight.copy_(dual.weight)
        head.bias.copy_(dual.bias)
        with full_precision(descriptors.device):
            alike = head(descriptors).argmax(1) == F.linear(descriptors, *original).argmax(1)
        stored = descriptors, dual.beta, fingerprints, *original
        facts = dual.l2, dual.converged, float(alike.double().mean()), net.last_layer_is_trained()
        explainer = cls(own, train_set, *stored, names, *facts)
        if progress:
            print(explainer)
        return explainer

    @torch.no_grad()
    def explain(
        self,
        image: Tensor,
        *,
        target: Class | None = None,
        versus: Class | None = None,
        against: bool = False,
        top: int = 5,
        order: str = "specific",
        exact: bool = True,
        region: Box | None = None,
    ) -> Explanation:
        """Explain a class's score for an image (3, H, W). Classes go by number or by name.

        Args:
            target: None for the predicted class.
            versus: explain the target's lead over this class.
            against: show what lowers the score, not what raises it.
            top: the number of `matches`. Like `order` and `exact`, it leaves the reasons alone.
            order: "specific" ranks matches by what sets this image apart from the mean training
                image, "influence" by their whole term, which is the paper's rule, and "removal" by
                what leaving them out would do.
            exact: False divides an image's influence among its regions in Eq. 4's proportions.
            region: explain only what this box of the image adds, as (x0, y0, x1, y1) in pixels.
        """
        if order not in ORDERS:
            raise ValueError(f"order={order!r} is not one of {', '.join(ORDERS)}")
        if not hasattr(top, "__index__") or top < 0:
            raise ValueError(f"top={top!r} must be a whole number, at least 0")
        if region is not None and order == "removal":
            raise ValueError('order="removal" is for whole images; leave out region')
        with full_precision(self.beta.device):
            test, logits = self._test_regions(image)
            chosen, rival, contrast = self._contrast(logits, target, versus)
            inside, part = None, test.descriptor
            if region is not None:
                inside = test.cells.inside(region).to(part)
                part = test.terms.sums(inside[None])[0]
            beta, similarity = self.beta @ contrast, _inner_products(self.descriptors, part)
            influence = beta * similarity
            specific = beta * (similarity - similarity.mean())
            weight = contrast.to(part) @ self.net.classifier.weight
            evidence = test.terms.projections(weight)
            unlocated = 0 if test.terms.unlocated is None else test.terms.unlocated @ weight
            original = F.linear(test.descriptor, self.original_weight, self.original_bias)
        sign = -1 if against else 1

        @torch.no_grad()
        def matches() -> list[Match]:
            with full_precision(self.beta.device):
                ranking = specific if order == "specific" else influence
                if order == "removal":
                    ranking = self._leave_one_out.falls(test.descriptor, contrast)
                ranked = (sign * ranking).argsort(descending=True, stable=True)
                support = (sign * influence).clamp(min=0)
                facts = torch.stack([beta, influence, support / support.sum()], 1).tolist()
                return [
                    strongest_match(k, self._example(k), test, facts[k], exact, inside)
                    for k in ranked[support[ranked] > 0][:top].tolist()
                ]

        @torch.no_grad()
        def reasons() -> list[Reason]:
            teacher, labels = rival if against else chosen, self.fingerprints[:, 0].to(beta.device)
            eligible = (sign * beta > 0) & (
                labels != chosen if teacher is None else labels == teacher
            )
            recent = partial(self._recent.get, compute=self._example)
            memory = Memory(self.descriptors, self._mean, beta, eligible, recent)
            weights = torch.ones_like(evidence) if inside is None else inside
            with full_precision(self.beta.device):
                return find_reasons(test, evidence, weights, sign, memory)

        return Explanation(
            image=image.detach().to("cpu", copy=True),
            grids=test.cells.grids,
            cell_offset=self.net.cell_offset,
            class_names=self.class_names,
            logits=logits,
            target=chosen,
            versus=rival,
            against=against,
            order=order,
            bias=float(self.net.classifier.bias.double() @ contrast),
            influence=influence.to(logits.dtype),
            specific=specific.to(logits.dtype),
            matches=matches,
            original=int(original.argmax()) if self.original_trained else None,
            region=region,
            cells=test.cells,
            reasons=reasons,
            evidence=evidence,
            unlocated=float(unlocated),
        )

    @torch.no_grad()
    def removal(
        self, image: Tensor, *, target: Class | None = None, versus: Class | None = None
    ) -> Tensor:
        """(N,): an estimate of how far the score would fall, refitted without each image."""
        with full_precision(self.beta.device):
            test, logits = self._test_regions(image)
            contrast = self._contrast(logits, target, versus)[2]
            return self._leave_one_out.falls(test.descriptor, contrast).to(logits.dtype)

    @torch.no_grad()
    def evidence(
        self, image: Tensor, *, target: Class | None = None, versus: Class | None = None
    ) -> Tensor:
        """For each of the image's locations, γ summed over the whole training set."""
        return self.explain(image, target=target, versus=versus).evidence

    @torch.no_grad()
    def gamma(
        self,
        image: Tensor,
        index: int,
        *,
        target: Class | None = None,
        versus: Class | None = None,
        exact: bool = True,
    ) -> Tensor:
        """γ for one training image: (its locations, the test image's), by scale then row-major.

        It sums to `influence[index]`. With `exact=False` it is the paper's Eq. 4, which does not.
        """
        if not -len(self.beta) <= index < len(self.beta):
            raise IndexError(f"index={index}, but there are {len(self.beta)} training images")
        index = operator.index(index) % len(self.beta)
        with full_precision(self.beta.device):
            test, logits = self._test_regions(image)
            beta = self.beta[index] @ self._contrast(logits, target, versus)[2]
            train = self._example(index).regions.terms
            return float(beta) * (train.kernel if exact else train.raw_kernel)(test.terms)

    def save(self, path: str | os.PathLike) -> None:
        """Write the weights, descriptors and β, atomically. The images are not included."""
        tensors = {f"net.{name}": each.clone() for name, each in self.net.state_dict().items()}
        tensors |= {name: getattr(self, name) for name in SAVED_TENSORS}
        settings = {name: getattr(self, name) for name in SAVED_SETTINGS}
        storage.write(Path(path).expanduser(), tensors, settings | {"head": head_of(self.net)})

    @classmethod
    @torch.no_grad()
    def load(
        cls, path: str | os.PathLike, net: AlphaNet, train_set: Any, *, progress: bool = True
    ) -> Self:
        """`net` supplies the architecture and device, and is left as it is.

        Every training image is read once, to check that it is the one that was fitted.
        """
        check_net(net)
        tensors, settings = storage.read(Path(path).expanduser())
        if settings["head"] != head_of(net):
            raise ValueError(f"{path} needs a net with {settings['head']}, not {head_of(net)}")
        if len(train_set) != len(tensors["beta"]):
            raise ValueError(
                f"this is a different training set from the fitted one: it has {len(train_set)} "
                f"images, not {len(tensors['beta'])}"
            )
        own = working_copy(net).to(tensors["descriptors"].dtype)
        weights = {key[4:]: each for key, each in tensors.items() if key.startswith("net.")}
        try:
            own.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"{path} was saved from another architecture. {error}") from None
        device = own.classifier.bias.device
        stored: dict[str, Any] = {name: tensors[name].to(device) for name in SAVED_TENSORS}
        stored["fingerprints"] = tensors["fingerprints"]
        explainer = cls(own, train_set, **stored, **{key: settings[key] for key in SAVED_SETTINGS})
        for index in _bar(len(train_set), "Checking training images", progress):
            same_example(train_set, index, explainer.fingerprints[index])
        with full_precision(explainer.beta.device):
            explainer._example(0)
        return explainer

    def __repr__(self) -> str:
        original = "the original" if self.original_trained else "the untrained original"
        return (
            f"Explainer of {len(self.beta):,} training images, l2={self.l2:g}. Its last layer "
            f"agrees with {original} on {self.agreement:.1%} of them."
        )

    @cached_property
    def _leave_one_out(self) -> LeaveOneOut | LeaveOneOutByClass:
        try:
            return LeaveOneOut(self.descriptors, self.fingerprints[:, 0], self.beta, self.l2)
        except TooLargeError:
            return LeaveOneOutByClass(self.descriptors, self.beta, self.l2)

    @cached_property
    def _mean(self) -> Tensor:
        return self.descriptors.mean(0)

    @cached_property
    def _names(self) -> Sequence[str]:
        return names_of(self.train_set)

    @cached_property
    def _recent(self) -> Recent[Example]:
        return Recent(RECENT)

    def _test_regions(self, image: Tensor) -> tuple[Regions, Tensor]:
        regions = regions_of(self.net, checked_image(image))
        return regions, self.net.classify(regions.descriptor[None])[0]

    def _example(self, index: int) -> Example:
        image, label = same_example(self.train_set, index, self.fingerprints[index])
        regions, fitted = regions_of(self.net, image), self.descriptors[index]
        if not (regions.descriptor - fitted).norm() <= DRIFT * fitted.norm():
            raise ValueError(
                f"training image {index} no longer gives its fitted descriptor: the image, the "
                "net's architecture or its weights have changed, or the net is in training mode"
            )
        return Example(regions, image.cpu(), label, str(self._names[index]))

    def _contrast(
        self, logits: Tensor, target: Class | None, versus: Class | None
    ) -> tuple[int, int | None, Tensor]:
        """The two classes, and the vector that picks their score out of the logits."""
        chosen = int(logits.argmax()) if target is None else self._number("target", target)
        rival = None if versus is None else self._number("versus", versus)
        if rival == chosen:
            raise ValueError(f"versus={versus!r} is the target class itself; name another")
        contrast = torch.zeros_like(self.beta[0])
        contrast[chosen] = 1
        if rival is not None:
            contrast[rival] = -1
        return chosen, rival, contrast

    def _number(self, argument: str, value: Any) -> int:
        if isinstance(value, str) and self.class_names.count(value) == 1:
            return self.class_names.index(value)
        if hasattr(value, "__index__") and 0 <= value < len(self.class_names):
            return operator.index(value)
        raise ValueError(
            f"{argument}={value!r} is neither a class number from 0 to "
            f"{len(self.class_names) - 1} nor the name of exactly one class"
        )


def _bar(count: int, description: str, shown: bool) -> Iterable[int]:
    from tqdm import trange

    return trange(count, desc=description, leave=False, disable=not shown)


def _inner_products(rows: Tensor, vector: Tensor) -> Tensor:
    """rows @ vector, in float64. One float32 sum over D² terms would be off in its fifth digit."""
    pieces = zip(rows.split(2048, 1), vector.split(2048), strict=True)
    return torch.stack([block @ piece for block, piece in pieces]).double().sum(0)
