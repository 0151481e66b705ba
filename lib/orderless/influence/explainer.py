"""Explain a model's decisions by its training images."""

import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from orderless.alpha import AlphaNet
from orderless.influence import audit, storage
from orderless.influence.copying import plain_copy, plain_weights
from orderless.influence.cues import Cue, Cues, find_cues
from orderless.influence.describing import Described, describe_all
from orderless.influence.explanation import Explanation, decided
from orderless.influence.fitting import explainable, fitted_fields, head_of
from orderless.influence.geometry import Box
from orderless.influence.matching import Match, strongest_match
from orderless.influence.mending import Blinded, mended_fields, unblinded
from orderless.influence.model import Regions, evaluating, regions_of, working_on
from orderless.influence.reasons import Memory, Reason, find_reasons
from orderless.influence.removal import LeaveOneOut, LeaveOneOutByClass
from orderless.influence.samples import Normalize, class_numbers, file_names, name_in, restored
from orderless.influence.solver.dual import check_l2, solver_device
from orderless.influence.training_set import Checked, Example, checked_image, same_example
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

    net: Any  # an `AlphaNet` or a `Classifier`: a copy in evaluation mode
    train_set: Any
    descriptors: Tensor  # (N, M)
    beta: Tensor  # (N, logits), float64; on the CPU if the net's device lacks that type
    fingerprints: Tensor
    original_weight: Tensor
    original_bias: Tensor
    class_names: list[str]
    l2: float
    converged: bool
    agreement: float  # the fraction of training images that both last layers decide alike
    original_trained: bool
    refit_beta: Tensor | None = None  # if the last layer was kept: the closest refit's β
    normalize: Normalize | None = None  # what is undone for drawing

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        net: nn.Module,
        train_set: Any,
        *,
        l2: float | None = None,
        class_names: Any = None,
        progress: bool = True,
        workers: int | None = None,
        refit: bool | None = None,
        normalize: Any = None,
        layer: str | None = None,
    ) -> Self:
        """Fit to a trained classifier or an `AlphaNet`, on its device. It is left as it is.

        Args:
            train_set: gives (image, label) or dicts, with images as the model takes them.
            l2: None chooses λ.
            progress: show bars, and print a summary at the end.
            workers: as in `describe_all`.
            refit: replace the last layer by an exact sum over training images. By default an
                `AlphaNet`'s is replaced, and any other model's is kept.
            normalize: the (mean, std) to undo for drawing, if the data set does not say.
            layer: the module that gives the feature map, where that is not found.
        """
        check_l2(l2)
        options: dict[str, Any] = {
            "l2": l2,
            "class_names": class_names,
            "progress": progress,
            "workers": workers,
        }
        options |= {"refit": refit, "normalize": normalize, "layer": layer}
        with working_on(_device_of(net)):
            explainer = cls(train_set=train_set, **fitted_fields(net, train_set, **options))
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
        with working_on(self.descriptors.device), evaluating(self.net):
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
            leftover = 0 if self.refit_beta is None else float(weight @ part) - influence.sum()
            original = F.linear(test.descriptor, self.original_weight, self.original_bias)
        sign = -1 if against else 1

        @torch.no_grad()
        def matches() -> list[Match]:
            with working_on(self.descriptors.device), evaluating(self.net):
                ranking = specific if order == "specific" else influence
                if order == "removal":
                    ranking = self._falls(test.descriptor, contrast)
                ranked = (sign * ranking).argsort(descending=True, stable=True)
                support = (sign * influence).clamp(min=0)
                facts = torch.stack([beta, influence, support / support.sum()], 1).tolist()
                return [
                    strongest_match(k, self._example(k), test, facts[k], exact, inside)
                    for k in ranked[support[ranked] > 0][:top].tolist()
                ]

        @torch.no_grad()
        def reasons() -> list[Reason]:
            other = 1 - chosen if len(self.class_names) == 2 else rival
            teacher, labels = other if against else chosen, self.labels.to(beta.device)
            eligible = (sign * beta > 0) & (
                labels != chosen if teacher is None else labels == teacher
            )
            recent = partial(self._recent.get, compute=self._example)
            memory = Memory(self.descriptors, self._mean, beta, eligible.to(part.device), recent)
            weights = torch.ones_like(evidence) if inside is None else inside
            with working_on(self.descriptors.device), evaluating(self.net):
                return find_reasons(test, evidence, weights, sign, memory)

        return Explanation(
            image=self._as_seen(image),
            grids=test.cells.grids,
            cell_offset=self.net.cell_offset,
            class_names=self.class_names,
            logits=logits,
            target=chosen,
            versus=rival,
            against=against,
            order=order,
            bias=float(self.net.classifier.bias.to(contrast.device).double() @ contrast),
            influence=influence.to(logits),
            specific=specific.to(logits),
            matches=matches,
            original=int(decided(original)) if self.original_trained else None,
            region=region,
            cells=test.cells,
            reasons=reasons,
            evidence=evidence,
            unlocated=float(unlocated),
            leftover=float(leftover),
            unfamiliar=lambda: bool(audit.familiarity(test.descriptor[None], self).unfamiliar),
        )

    @torch.no_grad()
    def predict(self, data_set: Any, *, workers: int | None = None) -> Tensor:
        """(N,): the class decided for each image of a data set or a batch. Labels are optional."""
        like = self.net.classifier.weight
        options: dict[str, Any] = {"device": like.device, "workers": workers}
        with working_on(like.device), evaluating(self.net):
            images = self.checked(data_set, labelled=False)
            return decided(describe_all(lambda x: self.net(x.to(like)), images, **options)).cpu()

    def describe(self, data_set: Any, *, labelled: bool = False) -> Described:
        """A data set's descriptors. `wrong_labels` and `unfamiliar` take them in its place."""
        if isinstance(data_set, Described):
            return data_set
        like, labels = self.descriptors, []
        with working_on(like.device), evaluating(self.net):
            descriptors = describe_all(
                lambda images: self.net.descriptors(images.to(like)),
                self.checked(data_set, labelled=labelled),
                device=like.device,
                seen=lambda _, sample: labels.append(sample[1]),
            )
        return Described(descriptors, torch.tensor(labels, device="cpu"))

    def checked(self, data_set: Any, *, labelled: bool = True) -> Checked:
        """A data set as (image, label), checked and labelled as this explainer's images are."""
        numbers = None
        if labelled and data_set is not self.train_set:
            numbers = class_numbers(data_set, self.train_set, self.class_names)
        return Checked(data_set, self.normalize is None, labelled, numbers)

    @torch.no_grad()
    def removal(
        self, image: Tensor, *, target: Class | None = None, versus: Class | None = None
    ) -> Tensor:
        """(N,): an estimate of how far the score would fall, refitted without each image."""
        with working_on(self.descriptors.device), evaluating(self.net):
            test, logits = self._test_regions(image)
            contrast = self._contrast(logits, target, versus)[2]
            return self._falls(test.descriptor, contrast).to(logits)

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

        It sums to `influence[index]`. With `exact=False` it is the paper's Eq. 4, which does so
        only if the last layer sits directly on the full pool.
        """
        if not -len(self.beta) <= index < len(self.beta):
            raise IndexError(f"index={index}, but there are {len(self.beta)} training images")
        index = operator.index(index) % len(self.beta)
        with working_on(self.descriptors.device), evaluating(self.net):
            test, logits = self._test_regions(image)
            beta = self.beta[index] @ self._contrast(logits, target, versus)[2]
            train = self._example(index).regions.terms
            return float(beta) * (train.kernel if exact else train.raw_kernel)(test.terms)

    @torch.no_grad()
    def cues(self, *, progress: bool = False) -> Cues:
        """What each class relies on across the training set, the likeliest shortcut first."""
        weight = self.net.classifier.weight
        by_class = torch.cat([-weight, weight]) if len(weight) == 1 else weight
        with working_on(weight.device), evaluating(self.net):
            return Cues(find_cues(self.labels, by_class, self._example, progress), self.class_names)

    @torch.no_grad()
    def without(self, *cues: Cue) -> Self:
        """A new explainer that is blind to these cues, with its last layer refitted."""
        if not cues or not all(isinstance(cue, Cue) for cue in cues):
            raise ValueError("pass one or more cues from cues(), as in without(cues[0], cues[2])")
        with working_on(self.descriptors.device), evaluating(self.net):
            return replace(self, **mended_fields(self, cues, self.checked(self.train_set)))

    @property
    def labels(self) -> Tensor:
        """(N,), of the training images."""
        return self.fingerprints[:, 0].long()

    def save(self, path: str | os.PathLike) -> None:
        """Write the weights, descriptors and β, atomically. The images are not included."""
        tensors = {f"net.{name}": each.clone() for name, each in self.net.state_dict().items()}
        tensors |= {name: getattr(self, name) for name in SAVED_TENSORS}
        settings = {name: getattr(self, name) for name in SAVED_SETTINGS}
        settings["head"] = head_of(unblinded(self.net))
        if self.refit_beta is not None:
            tensors["refit_beta"] = self.refit_beta
        if self.normalize is not None:
            settings["normalize"] = self.normalize
        # The oldest version that can hold it, so that older releases open what they can explain.
        plain = self.refit_beta is None and self.normalize is None
        version = 1 if plain and not isinstance(self.net, Blinded) else 2
        storage.write(Path(path).expanduser(), tensors, settings, version)

    @classmethod
    @torch.no_grad()
    def load(
        cls, path: str | os.PathLike, net: nn.Module, train_set: Any, *, progress: bool = True
    ) -> Self:
        """`net` supplies the architecture and device, and is left as it is.

        Every training image is read once, to check that it is the one that was fitted.
        """
        tensors, settings = storage.read(Path(path).expanduser())
        normalize = settings.get("normalize")
        checked = Checked(train_set, rgb=normalize is None)
        if len(train_set) != len(tensors["beta"]):
            raise ValueError(
                f"this is a different training set from the fitted one: it has {len(train_set)} "
                f"images, not {len(tensors['beta'])}"
            )
        copied = plain_copy(net).to(tensors["descriptors"].dtype)
        if isinstance(copied, AlphaNet) == ("layer" in settings["head"]):
            raise ValueError(
                f"{path} was saved from another architecture than {type(copied).__name__}"
            )
        with working_on(device := _device_of(net)):
            own: Any = explainable(copied, checked, settings["head"].get("layer"))
        if settings["head"] != head_of(own):
            raise ValueError(f"{path} needs a net with {settings['head']}, not {head_of(own)}")
        weights = {key[4:]: each for key, each in tensors.items() if key.startswith("net.")}
        layers = (f"{'net.' * depth}directions" for depth in count())
        for name in reversed([*takewhile(weights.__contains__, layers)]):
            own = Blinded(own, weights[name].to(device), len(settings["class_names"]))
        try:
            own.load_state_dict(plain_weights(weights, own))
        except RuntimeError as error:
            raise ValueError(f"{path} was saved from another architecture. {error}") from None
        names = tensors.keys() & {*SAVED_TENSORS, "refit_beta"}
        stored: dict[str, Any] = {
            name: tensors[name].to(solver_device(device) if "beta" in name else device)
            for name in names
        }
        stored |= {key: settings[key] for key in SAVED_SETTINGS}
        stored |= {
            "fingerprints": tensors["fingerprints"],
            "normalize": normalize and tuple(normalize),
        }
        explainer = cls(own, train_set, **stored)
        for index in tqdm(
            range(len(train_set)), "Checking training images", leave=False, disable=not progress
        ):
            same_example(checked, index, explainer.fingerprints[index])
        with working_on(device):
            explainer._example(0)
        return explainer

    def __repr__(self) -> str:
        summary = f"Explainer of {len(self.beta):,} training images, l2={self.l2:g}."
        if self.refit_beta is not None:
            return f"{summary} It explains the model's own last layer."
        if not self.original_trained:
            return f"{summary} Its last layer is fitted to them."
        return f"{summary} Its last layer agrees with the original on {self.agreement:.1%} of them."

    @cached_property
    def _leave_one_out(self) -> LeaveOneOut | LeaveOneOutByClass:
        beta = self.beta if self.refit_beta is None else self.refit_beta
        descriptors = self.descriptors.to(beta.device)
        try:
            return LeaveOneOut(descriptors, self.labels, beta, self.l2)
        except TooLargeError:
            return LeaveOneOutByClass(descriptors, beta, self.l2)

    @cached_property
    def usual_likeness(self) -> audit.UsualLikeness:
        images = self.checked(self.train_set)
        return audit.UsualLikeness(self.descriptors, lambda index: images[index][0])

    @cached_property
    def _mean(self) -> Tensor:
        return self.descriptors.mean(0)

    @cached_property
    def _names(self) -> Sequence[str] | None:
        return file_names(self.train_set)

    @cached_property
    def _recent(self) -> Recent[Example]:
        return Recent(RECENT)

    def _test_regions(self, image: Tensor) -> tuple[Regions, Tensor]:
        regions = regions_of(self.net, checked_image(image, rgb=self.normalize is None))
        return regions, self.net.classifier(regions.descriptor)

    def _example(self, index: int) -> Example:
        image, label = same_example(self.checked(self.train_set), index, self.fingerprints[index])
        regions, fitted = regions_of(self.net, image), self.descriptors[index]
        if not (regions.descriptor - fitted).norm() <= DRIFT * fitted.norm():
            raise ValueError(
                f"training image {index} no longer gives its fitted descriptor: the image, the "
                "net's architecture or its weights have changed"
            )
        name = str(self._names[index]) if self._names else name_in(self.train_set[index])
        return Example(regions, self._as_seen(image), label, name or f"image {index}")

    def _as_seen(self, image: Tensor) -> Tensor:
        if self.normalize is None:
            return image.detach().to("cpu", copy=True)
        colours = restored(image, self.normalize)
        return colours if len(colours) == 3 else colours.mean(0).expand(3, -1, -1)

    def _falls(self, descriptor: Tensor, contrast: Tensor) -> Tensor:
        by_class = torch.cat([-contrast, contrast]) if len(contrast) == 1 else contrast
        return self._leave_one_out.falls(descriptor.to(contrast.device), by_class)

    def _contrast(
        self, logits: Tensor, target: Class | None, versus: Class | None
    ) -> tuple[int, int | None, Tensor]:
        """The two classes, and the vector that picks their score out of the logits."""
        chosen = int(decided(logits)) if target is None else self._number("target", target)
        rival = None if versus is None else self._number("versus", versus)
        if rival == chosen:
            raise ValueError(f"versus={versus!r} is the target class itself; name another")
        contrast = torch.zeros_like(self.beta[0])
        if len(contrast) == 1:  # a single logit is class 1's lead, and minus class 0's
            return chosen, rival, contrast + 2 * chosen - 1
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


def _device_of(model: Any) -> torch.device:
    parameters = model.parameters() if isinstance(model, nn.Module) else iter(())
    return next(parameters, torch.zeros(0)).device


def _inner_products(rows: Tensor, vector: Tensor) -> Tensor:
    """rows @ vector, in float64. One float32 sum over D² terms would be off in its fifth digit."""
    pieces = zip(rows.split(2048, 1), vector.split(2048), strict=True)
    sums = torch.stack([block @ piece for block, piece in pieces])
    return sums.to(solver_device(sums.device)).double().sum(0)
