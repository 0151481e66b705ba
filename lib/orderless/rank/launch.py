"""What every back end shares: checking shapes, laying out memory and allocating the results.

`backend` names the module that fills the results, "cpu" or "cuda". It is imported on first use,
since numba and Triton are slow to load. With None nothing is computed, which is what tracing needs.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from orderless.rank.window import Window


def is_channels_last(x: Tensor) -> bool:
    return x.dim() > 3 and x.shape[1] > 1 and x.stride(1) == 1 and not x.is_contiguous()


def forward(
    backend: str | None, x: Tensor, weights: Tensor | None, ranks: int, *geometry: Any
) -> tuple[Tensor, Tensor]:
    window, channels_last = Window(*geometry), is_channels_last(x)
    shape = (*x.shape[:2], *window.output_size(x.shape[2:]))
    out = x.new_empty_strided(shape, _strides(shape, channels_last))
    kept = 1 if weights is None else ranks
    taps = x.new_empty_strided(
        (*shape[:2], kept, *shape[2:]),
        _tap_strides(shape, channels_last or (backend or x.device.type) == "cpu"),
        dtype=torch.uint8 if window.taps <= 256 else torch.int32,
    )
    if backend and out.numel():
        x = _laid_out(x, _strides(x.shape, channels_last))
        by_rank = None if weights is None else weights.T.contiguous()
        _module(backend).forward(x, by_rank, out, taps, ranks, window, channels_last)
    return out, taps


def backward(
    backend: str | None,
    grad: Tensor,
    taps: Tensor,
    x: Tensor | None,
    weights: Tensor | None,
    size: Sequence[int],
    channels_last: bool,
    *geometry: Any,
) -> tuple[Tensor, Tensor]:
    """The gradients of the input and, if `x` is given, of the weights."""
    shape = (*grad.shape[:2], *size)
    grad_x = grad.new_empty_strided(shape, _strides(shape, channels_last))
    if x is None or weights is None:
        grad_weights = grad.new_empty(shape[1], 0)
    else:
        grad_weights = weights.new_zeros(weights.shape)
    if backend and grad.numel():
        sums = _module(backend).backward(
            _laid_out(grad, _strides(grad.shape, channels_last)),
            _laid_out(taps, _tap_strides(grad.shape, channels_last or backend == "cpu")),
            None if x is None else _laid_out(x, grad_x.stride()),
            None if weights is None else weights.T.contiguous(),
            grad_x,
            Window(*geometry),
            channels_last,
        )
        if sums is not None:  # (parts, K, C), added up in a fixed order
            grad_weights.copy_(sums.sum(0).T)
    return grad_x, grad_weights


def _module(backend: str) -> Any:
    return import_module(f"orderless.rank.{backend}")


def _strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    space = range(len(shape) - 1, 1, -1)
    strides, step = [0] * len(shape), 1
    for axis in (1, *space, 0) if channels_last else (*space, 1, 0):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def _tap_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    """One dense map per rank. CPU vectors run across channels, so there it is channels-last."""
    batch, channel, *space = _strides(shape, channels_last)
    return batch, channel, batch * shape[0], *space


def _laid_out(x: Tensor, strides: Sequence[int]) -> Tensor:
    actual = zip(x.shape, x.stride(), strides, strict=True)
    if all(length == 1 or stride == wanted for length, stride, wanted in actual):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)
