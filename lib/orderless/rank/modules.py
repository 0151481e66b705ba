"""k-th max and sorted pooling as modules. Positional arguments are `nn.MaxPool2d`'s."""

import math
from typing import ClassVar

import torch
import torch.fx
from torch import Tensor, nn

from orderless.rank.functional import rank_pool
from orderless.rank.window import PoolingError, Size, Window, make_window

torch.fx.wrap("rank_pool")

DEFAULT_RANKS = 4
# What init="max" leaves to the lower ranks together. With none they could never learn.
NEARLY_MAX_REMAINDER = 1e-3


class RankPool(nn.Module):
    """Holds the geometry under `nn.MaxPool2d`'s attribute names."""

    dims: ClassVar[int]

    def __init__(
        self, kernel_size: Size, stride: Size | None, padding: Size, dilation: Size, ceil_mode: bool
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.dilation = dilation
        self.ceil_mode = ceil_mode

    def _geometry(self) -> tuple[Size, Size, Size, Size, bool]:
        return self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode

    def _window(self) -> Window:
        return make_window(self.dims, *self._geometry())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in Window._fields)


class KthMaxPool(RankPool):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        k: int,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)
        self.k = self._window().check_rank("k", k)

    def forward(self, x: Tensor) -> Tensor:
        return rank_pool(x, None, self.k, self.dims, self._geometry())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, k={self.k}"


class SortedPool(RankPool):
    def __init__(
        self,
        channels: int,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        ranks: int | None = None,
        init: str = "uniform",
        ceil_mode: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)
        if channels < 1:
            raise PoolingError(f"channels={channels} must be at least 1")
        window = self._window()
        self.channels = channels
        self.ranks = window.check_rank(
            "ranks", min(DEFAULT_RANKS, window.taps) if ranks is None else ranks
        )
        self.init = init
        self.logits = nn.Parameter(torch.empty(channels, self.ranks, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        lower = self.ranks - 1
        starts = {
            "uniform": [0.0] * self.ranks,
            "exponential": [-rank * math.log(2) for rank in range(self.ranks)],
            "max": [0.0] + [math.log(NEARLY_MAX_REMAINDER / lower) for _ in range(lower)],
        }
        if self.init not in starts:
            raise PoolingError(f"init={self.init!r} is not one of {', '.join(map(repr, starts))}")
        with torch.no_grad():
            self.logits.copy_(self.logits.new_tensor(starts[self.init]))

    @property
    def weights(self) -> Tensor:
        """The softmax of `logits` (Eq. 5), (channels, ranks), in at least float32."""
        return self.logits.softmax(1, dtype=torch.promote_types(self.logits.dtype, torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        return rank_pool(x, self.weights, None, self.dims, self._geometry())

    def extra_repr(self) -> str:
        return f"{self.channels}, {super().extra_repr()}, ranks={self.ranks}, init={self.init!r}"


class KthMaxPool1d(KthMaxPool):
    """`KthMaxPool2d` for (B, C, L) or (C, L)."""

    dims = 1


class KthMaxPool2d(KthMaxPool):
    """The k-th largest value of each window of (B, C, H, W) or (C, H, W); k=1 is max pooling.

    >>> KthMaxPool2d(3, stride=2, k=2)(torch.rand(8, 16, 13, 13)).shape
    torch.Size([8, 16, 6, 6])
    """

    dims = 2


class KthMaxPool3d(KthMaxPool):
    """`KthMaxPool2d` for (B, C, D, H, W) or (C, D, H, W)."""

    dims = 3


class SortedPool1d(SortedPool):
    """`SortedPool2d` for (B, C, L) or (C, L)."""

    dims = 1


class SortedPool2d(SortedPool):
    """A learned convex mix of the largest values of each window of (B, C, H, W) or (C, H, W).

    Each channel has its own weights for the `ranks` largest values (default: 4, or the whole
    window if that is smaller). They start "uniform", "exponential" (each half the one before) or
    "max" (nearly max pooling, for a trained network).

    >>> pool = SortedPool2d(16, 3, stride=2)
    >>> pool(torch.rand(8, 16, 13, 13)).shape, pool.weights[0].tolist()
    (torch.Size([8, 16, 6, 6]), [0.25, 0.25, 0.25, 0.25])
    """

    dims = 2


class SortedPool3d(SortedPool):
    """`SortedPool2d` for (B, C, D, H, W) or (C, D, H, W)."""

    dims = 3
