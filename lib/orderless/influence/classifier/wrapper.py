"""A trained classifier behind the interface of `influence.model.Model`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orderless.alpha.probe import Edges, probe_of, tiles
from orderless.alpha.terms import Terms
from orderless.influence.classifier.trace import Call, Trace, logits_of
from orderless.influence.classifier.unwind import ADVICE, MEANS, Sum, Unwinding, refusal


class _Head(NamedTuple):
    last: Call  # the last layer
    parts: Sum  # of its input
    found: Unwinding


class Classifier(nn.Module):
    """`model` in evaluation mode, as a descriptor and a linear layer. `image` is one that it takes.

    The descriptor is the last layer's input, less any norm's shift, which joins the bias.
    """

    shift: Tensor

    def __init__(self, model: nn.Module, image: Tensor, layer: str | None) -> None:
        super().__init__()
        self.model, self.layer = model, layer
        if layer is not None and layer not in (names := [*dict(model.named_modules())][1:]):
            raise ValueError(f"layer={layer!r} is no module of the model, such as {names[-8:]}")
        last, parts, _ = self._head(image[None])
        weight, bias = _weight_and_bias(last)
        self.register_buffer("shift", parts.shift.clone())
        self.classifier = nn.Linear(weight.shape[1], len(weight), device="meta")
        self.classifier.weight = nn.Parameter(weight.clone(), requires_grad=False)
        self.classifier.bias = nn.Parameter(bias + weight @ parts.shift, requires_grad=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.descriptors(images))

    def descriptors(self, images: Tensor) -> Tensor:
        with _LastLayers(self.classifier.weight.shape) as layers:
            logits = logits_of(self.model(images)).reshape(len(images), -1)
        for pooled, weight, bias in reversed(layers.calls):
            if _gives(logits, pooled, weight, bias):
                return pooled - self.shift
        raise ValueError(
            "for some images the model's output is not that of its last linear layer, so another "
            "model would be explained. Return that layer's logits, for every image."
        )

    def split(self, image: Tensor) -> tuple[Tensor, Terms, list[Edges]]:
        last, parts, found = self._head(image[None])
        descriptor = _pooled(last.name, last.args[0])[0] - self.shift
        terms = Terms(parts.located, parts.unlocated if parts.unlocated.any() else None)
        terms.check(descriptor, "the model's head")
        assert found.grid is not None
        if found.map is None:
            return descriptor, terms, [tiles(image.shape[1:], found.grid)]
        return (
            descriptor,
            terms,
            [probe_of(self).edges(self._map, image, image.shape[1:], found.grid)],
        )

    def _map(self, images: Tensor) -> Any:
        return self._head(images).found.map

    def _head(self, images: Tensor) -> _Head:
        trace = Trace(self.model, images)
        last = final = trace.result.before_reshaping()
        if final.name in MEANS and final.input:  # a layer at each location, and then the mean
            last = final.input.before_reshaping()
        pointwise = last.name == "conv2d" and last.args[1].shape[1:] == (
            last.args[0].shape[1],
            1,
            1,
        )
        if not (last.name == "linear" or pointwise) or not last.input:
            probabilities = "softmax" in last.name or "sigmoid" in last.name
            raise refusal(last, "follows the last layer" + ": return the logits" * probabilities)

        vector, logits = _pooled(last.name, last.args[0])[0], trace.result.output.flatten()
        if not _gives(logits[None], vector[None], *_weight_and_bias(last)):
            raise refusal(last, "does not give the model's logits")
        found = Unwinding(trace, trace.outputs.get(self.layer or ""))
        if last is final:
            parts: Sum | None = found.split(last.input, len(vector))
        else:
            parts = found.mean_of(last.args[0], vector)
        if parts is None or found.grid is None:
            raise ValueError(f"no location of the image was found to reach {last.layer}. {ADVICE}")
        return _Head(last, parts, found)


class _LastLayers(TorchFunctionMode):
    """Notes each layer with the last one's shape. Another head may run after the returned one."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape
        self.calls: list[tuple[Tensor, Tensor, Tensor]] = []  # the pooled input, weight and bias

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is F.linear or func is torch.conv2d:
            call = Call(func.__name__, args, kwargs or {}, output, output, {}, "")
            weight, bias = _weight_and_bias(call)
            features = call.argument(0, "input")
            if weight.shape == self.shape:
                self.calls.append((_pooled(call.name, features), weight, bias))
        return output


def _gives(logits: Tensor, pooled: Tensor, weight: Tensor, bias: Tensor) -> bool:
    """Whether a layer's output is `logits` (B, classes), but for rounding."""
    if logits.shape != (len(pooled), len(weight)) or pooled.shape[1] != weight.shape[1]:
        return False
    rounding = 1e-3 * F.linear(pooled.abs(), weight.abs(), bias.abs())
    return not ((F.linear(pooled, weight, bias) - logits).abs() > rounding).any()


def _pooled(function: str, features: Tensor) -> Tensor:
    """(B, channels): the mean of a last layer's input over its locations, if it has any."""
    rows = features.movedim(1, -1) if function == "conv2d" else features
    return rows.reshape(len(rows), -1, rows.shape[-1]).mean(1)


def _weight_and_bias(last: Call) -> tuple[Tensor, Tensor]:
    weight, bias = last.argument(1, "weight").detach().flatten(1), last.argument(2, "bias")
    return weight, weight.new_zeros(len(weight)) if bias is None else bias.detach()
