"""Hold a head's gates fixed, so that it is affine in the feature map.

A gate is whatever scales or routes the features: a ReLU's mask, a max pool's choice, a norm's
denominator, attention's weights. Autograd holds the first two by itself. The rules here do the
rest, after LibraGrad (Mehri, Soleymani Baghshah and Pilehvar, arXiv 2411.16760). Each keeps its
operator's value, and changes only the gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.influence.classifier import operators
from orderless.influence.classifier.tape import Operator, Step, mapped, recorded, varies

GATES = {"_softmax", "_safe_softmax", "sigmoid", "hardsigmoid", "tanh", "erf", "exp", "sign"}
GATES |= {"rsqrt", "reciprocal"}
PRODUCTS = {"mul": (0, 1), "addcmul": (1, 2), "mv": (0, 1), **operators.MATRIX_PRODUCTS}
PIECEWISE_LINEAR = {"add", "sub", "rsub", "neg", "mul", "div", "addcmul", "relu", "abs", "where"}
PIECEWISE_LINEAR |= {"masked_fill", "clone", "copy", "_to_copy"}
# These are weighted sums of their inputs, and their own gradients are the weights.
SELF_WEIGHTING = {
    "linalg_vector_norm",
    "std",
    "var",
    "logsumexp",
    "_cdist_forward",
    "_euclidean_dist",
}


def held_arguments(step: Step) -> set[int]:
    """The positions of the arguments that count as constants."""
    if step.name == "div" or "grid_sampler" in step.name:
        return {1}
    if step.name in PRODUCTS:
        factors = PRODUCTS[step.name]
        gates = {position for position in factors if _is_gate(step.args[position])}
        if len(gates) == 1 and all(varies(step.args[position]) for position in factors):
            return gates
    return set()


def with_gates_held(step: Step) -> Callable[..., Tensor]:
    """The step's operator. Its `held_arguments` must be given as constants."""
    if step.name in RULES and not step.operator.part:
        return RULES[step.name]
    if step.name == "var":
        return partial(_variance, step.operator)
    if step.name == "convolution" and _is_fully_connected(step):
        return _fully_connected
    if step.name in PRODUCTS and not held_arguments(step):
        factors = PRODUCTS[step.name]
        if all(varies(step.args[position]) for position in factors):
            return partial(_half_each, step.operator, factors)
    smooth = operators.is_elementwise(step) and step.name not in PIECEWISE_LINEAR
    if smooth and varies(step.args[0]) and len(step.sources) == 1:
        return partial(_secant, step.operator)
    return step.operator


def is_affine(function: Callable[..., Tensor], args: Sequence[Any]) -> bool:
    """Whether its second derivative is zero, by the arguments that require a gradient."""
    inputs: list[Tensor] = []

    def afresh(argument: Any) -> Any:
        if not isinstance(argument, Tensor) or not argument.requires_grad:
            return argument
        inputs.append(argument.detach().requires_grad_())
        return inputs[-1]

    results = [function(*mapped(afresh, args))]
    for _ in range(2):
        results = [each for each in results if each is not None and each.requires_grad]
        if not results:
            return True
        mixes = [
            torch.arange(1, each.numel() + 1).sin().view(each.shape).to(each) for each in results
        ]
        results = [
            *torch.autograd.grad(results, inputs, mixes, create_graph=True, allow_unused=True)
        ]
    return not any(each is not None and each.abs().nan_to_num().any() for each in results)


def _is_gate(argument: Any) -> bool:
    if not varies(argument):
        return False
    name, args = argument.name, argument.args
    if name in GATES or (name == "div" and not varies(args[0])):
        return True
    if name == "pow" and isinstance(args[1], int | float) and args[1] < 0:
        return True
    passes_on = operators.moves(argument) or operators.is_elementwise(argument)
    sources = [args[0]] if name == "div" else argument.sources
    return argument.number > 0 and passes_on and all(map(_is_gate, sources))


def _half_each(operator: Operator, factors: tuple[int, int], *args: Any) -> Tensor:
    """Where neither factor is a gate, each gets half of the product."""

    def holding(position: int) -> Tensor:
        return operator(*args[:position], args[position].detach(), *args[position + 1 :])

    return (holding(factors[0]) + holding(factors[1])) / 2


def _secant(operator: Operator, x: Tensor, *others: Any) -> Tensor:
    """An activation f, with the slope (f(x) - f(0)) / x held; or f'(x), if f has a pole at 0."""
    with torch.enable_grad():
        fixed = x.detach().requires_grad_()
        value = operator(fixed, *others)
        (tangent,) = torch.autograd.grad(value, fixed, torch.ones_like(value))
    value = value.detach()
    slope = (value - operator(torch.zeros_like(fixed), *others)) / x.detach()
    slope = slope.where(slope.isfinite(), tangent.nan_to_num(0, 0, 0))
    return value + slope * (x - x.detach())


def _is_fully_connected(convolution: Step) -> bool:
    x, weight = map(recorded, convolution.args[:2])
    padding = convolution.args[4]
    return x.shape[1:] == weight.shape[1:] and not any(padding)


def _fully_connected(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
    """As a convolution, its gradients would be far slower."""
    return F.linear(x.flatten(1), weight.flatten(1), bias).view(len(x), -1, *[1] * (x.dim() - 2))


def _standardised(rows: Tensor, eps: float) -> Tensor:
    spread = rows.detach().var(-1, correction=0, keepdim=True)
    return (rows - rows.mean(-1, keepdim=True)) * (spread + eps).rsqrt()


def _scaled(x: Tensor, gain: Tensor | None, shift: Tensor | None = None) -> Tensor:
    x = x if gain is None else x * gain
    return x if shift is None else x + shift


def _layer_norm(x: Tensor, shape: list[int], gain: Any, shift: Any, eps: float) -> Tensor:
    return _scaled(_standardised(x.flatten(-len(shape)), eps).view(x.shape), gain, shift)


def _group_norm(x: Tensor, gain: Any, shift: Any, *sizes: Any) -> Tensor:
    batch, channels, _, groups, eps = sizes
    normed = _standardised(x.reshape(batch, groups, -1), eps).reshape(batch, channels, -1)
    return _scaled(normed.mT, gain, shift).mT.reshape(x.shape)


def _rms_norm(x: Tensor, shape: list[int], gain: Any, eps: float | None) -> Tensor:
    squares = x.detach().square().mean([*range(-len(shape), 0)], keepdim=True)
    return _scaled(x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt(), gain)


def _glu(x: Tensor, axis: int = -1) -> Tensor:
    features, gate = x.chunk(2, axis)
    return features * gate.detach().sigmoid()


def _variance(operator: Operator, x: Tensor, *others: Any) -> Tensor:
    """A square, of which one factor is held."""
    variance = operator(x, *others)
    return (variance + variance.detach()) / 2


def _distances(a: Tensor, b: Tensor, p: float = 2, _: Any = None) -> Tensor:
    """`cdist`'s own gradient cannot be differentiated again."""
    return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], p, -1)


RULES: dict[str, Callable[..., Tensor]] = {
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_fused_rms_norm": _rms_norm,
    "glu": _glu,
    "_cdist_forward": _distances,
    "_euclidean_dist": _distances,
}
