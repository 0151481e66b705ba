"""The signed square root and L2 normalisation, written as entrywise scales."""

import math

import torch
from torch import Tensor, nn

from orderless.alpha.locations import widened

TINY = 1e-12  # relative to the mean magnitude, so it has no units


def unit_scale(x: Tensor) -> Tensor:
    """1 / ‖x‖ for each row. A row of zeros gets 0, and so a zero gradient."""
    squares = x.square().sum(-1, keepdim=True)
    empty = squares == 0
    return ~empty / squares.masked_fill(empty, 1).sqrt()


def signed_root(x: Tensor, eps: float) -> Tensor:
    """x / sqrt(|x| + eps mean|x|), for each row."""
    return x / _smoothed_root(x, eps)  # the derivative of rsqrt would overflow on faint rows


def _smoothed_root(x: Tensor, eps: float) -> Tensor:
    magnitude = x.abs()
    mean = magnitude.mean(-1, keepdim=True)
    return torch.sqrt_(magnitude + (eps + TINY) * mean.masked_fill(mean == 0, 1))


class SignedSqrtNorm(nn.Module):
    """Signed square root, then L2 normalisation: (B, M) -> (B, M), at least float32.

    The root is smoothed below `eps` times a row's mean magnitude, so the result does not depend on
    the row's scale. A row of zeros stays zero.

    >>> SignedSqrtNorm(eps=0)(torch.tensor([[9.0, -16.0]]))
    tensor([[ 0.6000, -0.8000]])
    """

    def __init__(self, eps: float = 1e-2) -> None:
        super().__init__()
        if not 0 <= eps < math.inf:
            raise ValueError(f"eps={eps!r} must be finite and at least 0")
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        rooted = signed_root(widened(x), self.eps)
        return rooted * unit_scale(rooted)

    def scale(self, x: Tensor) -> Tensor:
        """S, such that the output is x ∘ S."""
        r = _smoothed_root(widened(x), self.eps).reciprocal()
        return r * unit_scale(x * r)

    def extra_repr(self) -> str:
        return f"eps={self.eps:g}"
