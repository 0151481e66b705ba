"""Tensor Sketch as one matrix product and a scatter, with or without a root in between."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orderless.alpha.locations import full_precision, is_traced
from orderless.alpha.norm import TINY, signed_root

WORKSPACE = {"cpu": 2**20, "cuda": 2**24}  # entries of A to hold at once; at least one image's


def scattered(u: Tensor, y: Tensor, buckets: Tensor, dim: int, eps: float | None) -> Tensor:
    """Add each entry of A = uᵀy to its bucket: (B, n, D) twice and (D*D,) -> (B, dim).

    With `eps`, A goes through `signed_root` first.
    """
    # A compiler plans memory itself, and should not branch on the batch size.
    if is_traced() or len(y) * len(buckets) <= _workspace(y):
        return _reference(u, y, buckets, dim, eps)
    return _InGroups.apply(u, y, buckets, dim, eps)


def _reference(u: Tensor, y: Tensor, buckets: Tensor, dim: int, eps: float | None) -> Tensor:
    entries = (u.transpose(1, 2) @ y).flatten(1)
    if eps is not None:
        entries = signed_root(entries, eps)
    return y.new_zeros(y.shape[0], dim).scatter_add(1, buckets.expand_as(entries), entries)


class _InGroups(torch.autograd.Function):
    """`_reference` in a few reused buffers. Autograd would keep ten copies of every image's A."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, y: Tensor, buckets: Tensor, dim: int, eps: Any) -> Tensor:
        ctx.save_for_backward(u, y, buckets)
        ctx.eps, sketch = eps, y.new_zeros(len(y), dim)
        for group, r in _groups(y, buffers=1):
            a = (u[group].mT @ y[group]).flatten(1)
            if eps is not None:
                a *= _inverse_root(a, eps, out=r)
            sketch[group].scatter_add_(1, buckets.expand_as(a), a)
        return sketch

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        u, y, buckets = ctx.saved_tensors
        with full_precision(y.device):
            if torch.is_grad_enabled():  # a higher derivative is coming
                plain = partial(_reference, buckets=buckets, dim=grad.shape[1], eps=ctx.eps)
                return *torch.func.vjp(plain, u, y)[1](grad), None, None, None
            by_u, by_y = torch.empty_like(y), torch.empty_like(y)
            for group, g, r in _groups(y, buffers=2):
                torch.gather(grad[group], 1, buckets.expand_as(g), out=g)
                if ctx.eps is not None:
                    # With h = g r and t = A r², this is h (1 - |t| / 2), plus the floor's share:
                    # -eps sgn(A) mean(h t) / 2.
                    a = (u[group].mT @ y[group]).flatten(1)
                    _inverse_root(a, ctx.eps, out=r)
                    h, t = g.mul_(r), a.mul_(r).mul_(r)
                    floor = torch.mul(h, t, out=r).mean(1, keepdim=True)
                    h.addcmul_(t.sign_(), r.add_(floor, alpha=ctx.eps + TINY), value=-0.5)
                by_a = g.view(-1, y.shape[2], y.shape[2])
                by_u[group], by_y[group] = _times(y[group], by_a.mT), _times(u[group], by_a)
        return by_u, by_y, None, None, None


def _workspace(y: Tensor) -> int:
    return WORKSPACE.get(y.device.type, WORKSPACE["cpu"])


def _groups(y: Tensor, buffers: int) -> Iterator[tuple[Any, ...]]:
    batch, _, channels = y.shape
    size = max(1, _workspace(y) // channels**2)
    space = y.new_empty(buffers, size, channels**2)
    for start in range(0, batch, size):
        yield slice(start, start + size), *space[:, : batch - start]


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`, laid out as `rows` is, which spares every later step a transposition."""
    return rows @ matrix if rows.stride(2) == 1 else (matrix.mT @ rows.mT).mT


def _inverse_root(a: Tensor, eps: float, out: Tensor) -> Tensor:
    mean = torch.abs(a, out=out).mean(1, keepdim=True)
    return out.add_(mean.masked_fill_(mean == 0, 1), alpha=eps + TINY).rsqrt_()
