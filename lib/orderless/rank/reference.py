"""Rank pooling in plain torch: the definition that the kernels are tested against.

It runs on any device, and is differentiable to any order. Inputs are (B, C, *size).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from orderless.rank.window import Window


def pool(x: Tensor, weights: Tensor | None, ranks: int, window: Window) -> Tensor:
    """Eq. 4 with `weights` (C, ranks), or Eq. 3 with k = `ranks` if there are none."""
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    taps, empty = rank_taps(x.detach(), ranks, window, lowest)
    if weights is None:
        return take(x, taps[:, :, -1:], window, lowest).squeeze(2)
    values = take(x.to(weights.dtype), taps, window, lowest).masked_fill(empty, 0)
    weights = per_channel(weights, values)
    total = (weights * weighable(values, weights)).sum(2)
    return total.masked_fill(empty, lowest).to(x.dtype)


def rank_taps(x: Tensor, ranks: int, window: Window, lowest: float) -> tuple[Tensor, Tensor]:
    """The taps of each window's largest values (B, C, ranks, *out), and the empty windows."""
    column = (-1,) + (1,) * (x.dim() - 2)
    every_tap = torch.arange(window.taps, device=x.device).view(column)
    _, real = locate(every_tap, x.shape[2:], window)  # (taps, *out)
    count = real.sum(0)

    # Real taps go first, so that a stable sort ranks a real -inf above the padding.
    candidates = _descending(real.int(), 0).expand(*x.shape[:2], *real.shape)
    values = take(x, candidates, window, lowest)
    rank = torch.arange(ranks, device=x.device).view(column).minimum(count - 1).clamp(min=0)
    order = _descending(values, 2).gather(2, rank.expand(*x.shape[:2], *rank.shape))

    # As in max pooling, a window's last NaN beats everything, here at every rank.
    last_nan = torch.where(values.isnan(), candidates, -1).amax(2, keepdim=True)
    return torch.where(last_nan >= 0, last_nan, candidates.gather(2, order)), count == 0


def locate(taps: Tensor, size: Sequence[int], window: Window) -> tuple[Tensor, Tensor]:
    """For taps (..., *out): their indices in a flattened map, and which are not padding."""
    index, real = torch.zeros_like(taps), torch.ones_like(taps, dtype=torch.bool)
    later_taps = window.taps
    for axis, count in enumerate(window.output_size(size)):
        later_taps //= window.kernel_size[axis]
        start = torch.arange(count, device=taps.device) * window.stride[axis] - window.padding[axis]
        step = taps // later_taps % window.kernel_size[axis] * window.dilation[axis]
        coordinate = start.view((-1,) + (1,) * (len(size) - axis - 1)) + step
        index = index * size[axis] + coordinate
        real = real & (coordinate >= 0) & (coordinate < size[axis])
    return index.masked_fill(~real, 0), real


def take(x: Tensor, taps: Tensor, window: Window, padding: float) -> Tensor:
    """The values of `x` at taps (B, C, K, *out)."""
    index, real = locate(taps.long(), x.shape[2:], window)
    values = x.flatten(2).gather(2, index.flatten(2))
    return values.view(index.shape).masked_fill(~real, padding)


def spread(values: Tensor, taps: Tensor, size: Sequence[int], window: Window) -> Tensor:
    """The transpose of `take`: add values (B, C, K, *out) into a zero map (B, C, *size)."""
    index, real = locate(taps.long(), size, window)
    zeros = values.new_zeros(*values.shape[:2], math.prod(size))
    added = zeros.scatter_add(2, index.flatten(2), values.masked_fill(~real, 0).flatten(2))
    return added.view(*values.shape[:2], *size)


def per_channel(weights: Tensor, values: Tensor) -> Tensor:
    """Shape weights (C, K) to multiply values (B, C, K, *out)."""
    return weights.reshape(*weights.shape, *(1,) * (values.dim() - 3))


def weighable(values: Tensor, weights: Tensor) -> Tensor:
    """Drop the infinities that meet a weight of 0, whose product would be NaN."""
    return values.masked_fill((weights == 0) & values.isinf(), 0)


def _descending(values: Tensor, dim: int) -> Tensor:
    if torch.onnx.is_in_onnx_export():  # ONNX has no stable sort; its TopK keeps ties in order
        return values.topk(values.shape[dim], dim).indices
    return values.argsort(dim=dim, descending=True, stable=True)
