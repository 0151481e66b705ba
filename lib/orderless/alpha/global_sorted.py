"""Horváth's learned weights over ranks, for a whole feature map."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from orderless.alpha.locations import Maps, Masks, fx_node, local_features, widened
from orderless.alpha.sketch.compact import positive_integer

REMAINDER = 1e-3  # what "max" and "mean" leave to the other weights, so that those can learn


class GlobalSortedPool(nn.Module):
    """A learned convex mix of each channel's sorted values: (B, channels, *space) -> (B, channels).

    A channel has a weight for each of its `ranks` largest values, and a last one that all ranks
    share equally, so maps of any size fit. They start "uniform", or nearly as the "max" or the
    "mean". Maps and masks are as for `AlphaPool`.

    >>> maps = torch.rand(2, 8, 5, 7)
    >>> torch.allclose(GlobalSortedPool(8, init="max")(maps), maps.amax((2, 3)), atol=1e-3)
    True
    """

    def __init__(
        self,
        channels: int,
        *,
        ranks: int = 8,
        init: str = "uniform",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.channels = positive_integer("channels", channels)
        self.ranks = positive_integer("ranks", ranks)
        faint = [math.log(REMAINDER / self.ranks)] * self.ranks
        starts = {"uniform": [0.0] * (self.ranks + 1), "max": [0.0, *faint], "mean": [*faint, 0.0]}
        if init not in starts:
            raise ValueError(f"init={init!r} is not one of {', '.join(map(repr, starts))}")
        self.init, start = init, torch.tensor(starts[init], device=device, dtype=dtype)
        self.logits = nn.Parameter(start.repeat(self.channels, 1))

    @property
    def weights(self) -> Tensor:
        """The softmax of `logits`, (channels, ranks + 1), in at least float32."""
        return widened(self.logits).softmax(1)

    def forward(self, x: Maps, mask: Masks = None) -> Tensor:
        if (node := fx_node(self, x, mask)) is not None:
            return node
        y, shares = local_features(x, mask)
        top, weights = y.gather(1, self._places(y, shares)), self.weights.T.to(y.dtype)
        ranked = (weights[:-1] * top).sum(1) * (shares > 0).any(1)
        return ranked + weights[-1] * (shares * y).sum(1)

    def terms(self, x: Maps) -> Tensor:
        """What each location of one image adds to the result."""
        y, shares = local_features(x)
        places, weights = self._places(y, shares)[0], self.weights.T.to(y.dtype)
        return (shares[0] * weights[-1]).scatter_add(0, places, weights[:-1]) * y[0]

    def _places(self, y: Tensor, shares: Tensor) -> Tensor:
        """(B, ranks, channels): where each rank lies. Ranks that a map lacks repeat its last."""
        if y.shape[2] != self.channels:
            raise ValueError(f"this pool is for {self.channels} channels, but got {y.shape[2]}")
        valid = shares > 0
        order = y.detach().where(valid, -math.inf).topk(min(self.ranks, y.shape[1]), 1).indices
        last = (valid.sum(1, keepdim=True) - 1).clamp(min=0)
        ranks = torch.arange(self.ranks, device=y.device)[:, None].minimum(last)
        return order.gather(1, ranks.expand(-1, -1, self.channels))

    def extra_repr(self) -> str:
        return f"{self.channels}, ranks={self.ranks}, init={self.init!r}"
