"""Walk back from the last layer's input to the locations that it is made of.

With its normalisers and attention weights held fixed, every step on the way is linear. So each can
be applied to the locations' terms one by one (compare Gandelsman, Efros and Steinhardt, 2024).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.influence.classifier.trace import RESHAPING, Call, Trace

MEANS = {"mean", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "avg_pool1d", "avg_pool2d"}
NORMS = {"layer_norm", "rms_norm", "group_norm", "normalize"}
MOST_EXTRA_TOKENS = 16  # class and register tokens, which come before the patches
ADVICE = (
    "A model is explained if it ends in a global mean or a class token, perhaps a norm, and one "
    "linear layer. If this one does, name the module that gives its feature map with layer=. "
    "If not, put such a head on its backbone: AlphaNet(backbone, channels, classes)."
)


class Sum(NamedTuple):
    """A vector (D,), in three parts."""

    located: Tensor  # (n, D), or (1, D) of zeros
    unlocated: Tensor
    shift: Tensor  # the same for every image

    def through(self, linear: Callable[[Tensor], Tensor], shift: Tensor | None = None) -> "Sum":
        moved = linear(self.shift) + (0 if shift is None else shift)
        return Sum(linear(self.located), linear(self.unlocated), moved)


def refusal(call: Call, what: str = "is no step that can be split by location") -> ValueError:
    return ValueError(
        f"this head cannot be explained: {call.name} in {call.layer} {what}. {ADVICE}"
    )


class Unwinding:
    """`split` finds the locations' `grid` (h, w), and a `map` of that shape if there is one."""

    def __init__(self, trace: Trace, named: Tensor | None) -> None:
        self.trace, self.named = trace, named
        self.grid: tuple[int, int] | None = None
        self.map: Tensor | None = None  # (1, channels, h, w)

    def split(self, call: Call, width: int) -> Sum:
        """The call's output if that is one vector of `width`, and otherwise its first token."""
        pooled, source = call.output.numel() == width, call.input
        if pooled and self.named is not None and (mean := self.mean_of(self.named, call.output)):
            return mean
        if call.name in MEANS and pooled:
            if mean := self.mean_of(map_under(call), call.output):
                return mean
            raise refusal(call, "is not a mean over all locations")
        if call.name in RESHAPING and source:
            return self.split(source, width)
        if call.name == "linear" and source:
            weight = call.argument(1, "weight")
            inner = self.split(source, weight.shape[1])
            return inner.through(lambda x: x @ weight.T, call.argument(2, "bias"))
        if call.name in NORMS and source:
            return _normalised(call, self.split(source, width))
        if call.name == "batch_norm" and source and pooled:
            return _batch_normalised(call, self.split(source, width))
        if call.name in ("add", "iadd", "radd") and not call.kwargs:
            first, second = (self._operand(call, each, width) for each in call.args)
            return Sum(*map(torch.add, first, second))
        if call.name in ("mul", "imul", "rmul", "div", "truediv") and len(call.args) == 2:
            varying, fixed = sorted(call.args, key=lambda each: id(each) not in call.sources)
            dividing = "div" in call.name
            if id(fixed) not in call.sources and (varying is call.args[0] or not dividing):
                factor = _row(fixed, width, call.output) ** (-1 if dividing else 1)
                return self._operand(call, varying, width).through(lambda x: x * factor)
        if call.name in ("cat", "concat") and pooled:
            pieces = [self._operand(call, each, each.numel()) for each in call.args[0]]
            rows = max(len(piece.located) for piece in pieces)
            even = [piece._replace(located=piece.located.expand(rows, -1)) for piece in pieces]
            return Sum(*(torch.cat(part, -1) for part in zip(*even, strict=True)))
        if not pooled and (attended := self._attention(call)):
            return attended
        if pooled or len(call.first_row) != width:
            raise refusal(call)
        return _only(unlocated=call.first_row)  # the token's start, or one of its MLPs

    def mean_of(self, features: Tensor, mean: Tensor) -> Sum | None:
        """If `mean` is that of these features, as channels first or last."""
        for axis in (1, -1) if features.dim() == 4 else (-1, 1):
            if features.shape[axis] == mean.numel() and features.dim() in (3, 4):
                moved = features.movedim(axis, 1)
                y = moved[0].flatten(1).T
                if (y.mean(0) - mean.flatten()).norm() <= 1e-4 * y.abs().mean(0).norm():
                    if moved.dim() == 3:
                        return self._tokens(y / len(y))
                    self.map, self.grid = moved, (moved.shape[2], moved.shape[3])
                    return _only(located=y / len(y))
        return None

    def _operand(self, call: Call, value: Tensor | float, width: int) -> Sum:
        if id(value) in call.sources:
            return self.split(call.sources[id(value)], width)
        return _only(shift=_row(value, width, call.output))

    def _attention(self, call: Call) -> Sum | None:
        """What each token hands to the first, in the three ways that attention is written."""
        if call.name == "matmul" and all(each.dim() == 4 for each in call.args):
            weights, values = call.args[0][0, :, 0], call.args[1][0]
            return self._tokens(_handed(weights, values))
        if call.name == "scaled_dot_product_attention":
            q, k, v = (call.argument(*each)[0] for each in enumerate(["query", "key", "value"]))
            mask, scale = call.argument(3, "attn_mask"), call.kwargs.get("scale")
            return self._tokens(_handed(_first_weights(q, k, scale, mask), v))
        if call.name == "multi_head_attention_forward" and call.args[5] is not None:
            heads, projections, biases = call.args[4], call.args[5].chunk(3), call.args[6]
            q, k, v = (
                F.linear(x[:, 0], projections[n], None if biases is None else biases.chunk(3)[n])
                .unflatten(1, (heads, -1))
                .transpose(0, 1)
                for n, x in enumerate(call.args[:3])
            )
            handed = self._tokens(_handed(_first_weights(q, k, None, None), v))
            return handed.through(lambda x: x @ call.args[11].T, call.args[12])
        return None

    def _tokens(self, terms: Tensor) -> Sum:
        """The grid is a convolution's, such as the patch embedding's, or that halved."""
        grids = [
            (math.ceil(height / 2**halvings), math.ceil(width / 2**halvings), halvings, call.output)
            for halvings in range(5)
            for call in reversed(self.trace.convolutions)
            for height, width in [call.output.shape[2:]]
        ] or [(math.isqrt(len(terms)), math.isqrt(len(terms)), 1, terms)]
        fitting = [
            each for each in grids if 0 <= len(terms) - each[0] * each[1] <= MOST_EXTRA_TOKENS
        ]
        if not fitting or self.grid not in (None, fitting[0][:2]):
            raise ValueError(
                f"the model's {len(terms)} tokens form no one grid of patches. {ADVICE}"
            )
        height, width, halvings, convolved = fitting[0]
        self.grid, self.map = (height, width), None if halvings else convolved
        extra = len(terms) - height * width
        return Sum(terms[extra:], terms[:extra].sum(0), torch.zeros_like(terms[0]))


def map_under(mean: Call) -> Tensor:
    """The features under a mean, even if it flattens them first or takes a side at a time."""
    features, call = mean.argument(0, "input"), mean.input
    while call and call.input and (features.dim() < 4 or call.name in MEANS):
        earlier = call.input.output
        whole = call.name in RESHAPING and earlier.numel() == features.numel()
        if not (whole or (call.name == "mean" and earlier.dim() == 4)):
            break
        features, call = earlier, call.input
    return features


def _only(**part: Tensor) -> Sum:
    (value,) = part.values()
    zero = value.new_zeros(value.shape[-1])
    return Sum(zero[None], zero, zero)._replace(**part)


def _row(constant: Tensor | float, width: int, like: Tensor) -> Tensor:
    return torch.as_tensor(constant).to(like).flatten()[:width].expand(width)


def _first_weights(q: Tensor, k: Tensor, scale: float | None, mask: Tensor | None) -> Tensor:
    """(heads, tokens), for q and k (heads, tokens, d)."""
    scores = (k @ q[:, 0, :, None])[..., 0] * (scale or q.shape[2] ** -0.5)
    if mask is not None:
        row = mask[..., 0, :].reshape(-1, scores.shape[1])
        scores = scores.where(row, -torch.inf) if row.dtype == torch.bool else scores + row
    return scores.softmax(1)


def _handed(weights: Tensor, values: Tensor) -> Tensor:
    return (weights[..., None] * values).transpose(0, 1).flatten(1)


def _normalised(call: Call, x: Sum) -> Sum:
    """The divisor depends on the image, so an earlier shift is no longer the same for all."""
    x = Sum(x.located, x.unlocated + x.shift, torch.zeros_like(x.shift))
    total = x.located.sum(0) + x.unlocated
    if call.name == "normalize":
        length = total.norm(call.argument(1, "p", 2)).clamp(min=call.argument(3, "eps", 1e-12))
        return x.through(lambda each: each / length)
    rms, groups = call.name == "rms_norm", call.args[1] if call.name == "group_norm" else 1
    gain, shift = call.argument(2, "weight"), None if rms else call.argument(3, "bias")
    eps = call.argument(3 if rms else 4, "eps", None if rms else 1e-5)

    def centred(each: Tensor) -> Tensor:
        grouped = each.unflatten(-1, (groups, -1))
        return grouped if rms else grouped - grouped.mean(-1, keepdim=True)

    floor = torch.finfo(total.dtype).eps if eps is None else eps
    spread = (centred(total).square().mean(-1, keepdim=True) + floor).sqrt()
    scale = 1 if gain is None else gain.flatten()
    flat_shift = None if shift is None else shift.flatten()
    return x.through(lambda each: (centred(each) / spread).flatten(-2) * scale, flat_shift)


def _batch_normalised(call: Call, x: Sum) -> Sum:
    mean, variance, gain = call.args[1], call.args[2], call.argument(3, "weight")
    if mean is None:
        raise refusal(call, "keeps no statistics")
    scale = (1 if gain is None else gain) / (variance + call.argument(7, "eps", 1e-5)).sqrt()
    shift = call.argument(4, "bias")
    return x.through(lambda each: each * scale, (0 if shift is None else shift) - mean * scale)
