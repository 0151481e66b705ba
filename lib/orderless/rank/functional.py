"""k-th max and sorted pooling as functions. Positional arguments are `max_pool`'s."""

import torch
import torch.fx
from torch import Tensor

from orderless.rank import reference
from orderless.rank.kernels import operator
from orderless.rank.window import PoolingError, Size, make_window

torch.fx.wrap("rank_pool")


def rank_pool(
    x: Tensor,
    weights: Tensor | None,
    k: int | None,
    dims: int,
    geometry: tuple[Size, Size | None, Size, Size, bool],
) -> Tensor:
    """Check the arguments, then pool with a kernel if one fits and the reference otherwise."""
    window = make_window(dims, *geometry)
    if x.dim() not in (dims + 1, dims + 2) or any(n == 0 for n in x.shape[-dims - 1 :]):
        raise PoolingError(
            f"{dims}-D pooling takes (batch, channels, *size) or (channels, *size) with {dims} "
            f"spatial axes, of which only the batch may be empty; got shape {tuple(x.shape)}"
        )
    if x.is_complex() or x.dtype == torch.bool:
        raise PoolingError(f"cannot rank values of dtype {x.dtype}")
    batch = x if x.dim() == dims + 2 else x.unsqueeze(0)
    if weights is None:
        ranks = window.check_rank("k", k)
    else:
        _check_weights(batch, weights)
        ranks = window.check_rank("ranks", int(weights.shape[1]))  # a tracer gives a tensor
        weights = weights.to(torch.promote_types(x.dtype, torch.float32))
    pool = operator.pool if operator.has_kernel(x, ranks) else reference.pool
    pooled = pool(batch, weights, ranks, window)
    return pooled if x.dim() == dims + 2 else pooled.squeeze(0)


def _check_weights(x: Tensor, weights: Tensor) -> None:
    if not x.is_floating_point():
        raise PoolingError(f"sorted pooling needs floating-point input, got {x.dtype}")
    if weights.dim() != 2 or weights.shape[0] != x.shape[1]:
        raise PoolingError(
            f"the input has {x.shape[1]} channels, but the weights' shape (channels, ranks) "
            f"is {tuple(weights.shape)}"
        )
    if weights.device != x.device:
        raise PoolingError(f"the input is on {x.device}, but the weights are on {weights.device}")


def kth_max_pool1d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    *,
    k: int,
    ceil_mode: bool = False,
) -> Tensor:
    """`kth_max_pool2d` for (B, C, L) or (C, L)."""
    return rank_pool(x, None, k, 1, (kernel_size, stride, padding, dilation, ceil_mode))


def kth_max_pool2d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    *,
    k: int,
    ceil_mode: bool = False,
) -> Tensor:
    """The k-th largest value of each window of (B, C, H, W) or (C, H, W); k=1 is max pooling.

    >>> kth_max_pool2d(torch.tensor([[[1.0, 4.0], [3.0, 2.0]]]), 2, k=2)
    tensor([[[3.]]])
    """
    return rank_pool(x, None, k, 2, (kernel_size, stride, padding, dilation, ceil_mode))


def kth_max_pool3d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    *,
    k: int,
    ceil_mode: bool = False,
) -> Tensor:
    """`kth_max_pool2d` for (B, C, D, H, W) or (C, D, H, W)."""
    return rank_pool(x, None, k, 3, (kernel_size, stride, padding, dilation, ceil_mode))


def sorted_pool1d(
    x: Tensor,
    weights: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    """`sorted_pool2d` for (B, C, L) or (C, L)."""
    return rank_pool(x, weights, None, 1, (kernel_size, stride, padding, dilation, ceil_mode))


def sorted_pool2d(
    x: Tensor,
    weights: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    """A weighted sum of the K largest values of each window of (B, C, H, W) or (C, H, W).

    `weights` is (C, K), largest value first, and is used as given: nothing normalises it.

    >>> sorted_pool2d(torch.tensor([[[1.0, 4.0], [3.0, 2.0]]]), torch.tensor([[0.75, 0.25]]), 2)
    tensor([[[3.7500]]])
    """
    return rank_pool(x, weights, None, 2, (kernel_size, stride, padding, dilation, ceil_mode))


def sorted_pool3d(
    x: Tensor,
    weights: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    """`sorted_pool2d` for (B, C, D, H, W) or (C, D, H, W)."""
    return rank_pool(x, weights, None, 3, (kernel_size, stride, padding, dilation, ceil_mode))
