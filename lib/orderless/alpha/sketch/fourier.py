"""Tensor Sketch as published, with FFTs at each location. It never forms A."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fft import irfft, rfft

WORKSPACE = {"cpu": 2**21, "cuda": 2**25}  # sketch entries to hold at once; at least one image's


def convolved(u: Tensor, y: Tensor, hashes: Tensor, dim: int) -> Tensor:
    """Convolve the factors' count sketches: (B, n, D) twice and (2, D) -> (B, dim)."""
    if len(_groups(y, dim)) == 1:
        return _reference(u, y, hashes, dim)
    return _InGroups.apply(u, y, hashes, dim)


def _reference(u: Tensor, y: Tensor, hashes: Tensor, dim: int) -> Tensor:
    return irfft((_spectrum(u, hashes[0], dim) * _spectrum(y, hashes[1], dim)).sum(1), dim)


class _InGroups(torch.autograd.Function):
    """`_reference` for a few images at a time. Backward makes their spectra again."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, y: Tensor, hashes: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(u, y, hashes)
        return torch.cat([_reference(u[each], y[each], hashes, dim) for each in _groups(y, dim)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (u, y, hashes), dim = ctx.saved_tensors, grad.shape[1]
        if torch.is_grad_enabled():  # a higher derivative is coming
            plain = partial(_reference, hashes=hashes, dim=dim)
            return *torch.func.vjp(plain, u, y)[1](grad), None, None
        by_u, by_y = y.new_empty(2, *y.shape)
        # Each factor's gradient is `grad` correlated with the other's sketch. That is a
        # convolution with that sketch reversed, which negated hashes give for nothing.
        spectra, mirrored = rfft(grad)[:, None], -hashes % dim
        for group in _groups(y, dim):
            for side, (other, out) in enumerate([(y, by_u), (u, by_y)]):
                product = _spectrum(other[group], mirrored[1 - side], dim).mul_(spectra[group])
                own = hashes[side].expand_as(out[group])
                torch.gather(irfft(product, dim), 2, own, out=out[group])
        return by_u, by_y, None, None


def _spectrum(factor: Tensor, hashes: Tensor, dim: int) -> Tensor:
    empty = factor.new_zeros(*factor.shape[:2], dim)
    return rfft(empty.scatter_add_(2, hashes.expand_as(factor), factor))


def _groups(y: Tensor, dim: int) -> list[slice]:
    size = max(1, WORKSPACE.get(y.device.type, WORKSPACE["cpu"]) // (y.shape[1] * dim))
    return [slice(start, start + size) for start in range(0, len(y), size)]
