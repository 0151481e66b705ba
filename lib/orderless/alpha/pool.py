"""α-pooling: Eqs 1 and 2 of Simon et al."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from orderless.alpha.locations import Maps, Masks, full_precision, fx_node, local_features
from orderless.alpha.terms import OuterTerms, Terms


class MeanPool(nn.Module):
    """Global average pooling, over the same maps and masks as `AlphaPool`."""

    def forward(self, x: Maps, mask: Masks = None) -> Tensor:
        if (node := fx_node(self, x, mask)) is not None:
            return node
        y, weights = local_features(x, mask)
        return (y * weights).sum(1)

    def terms(self, x: Maps) -> Tensor:
        y, weights = local_features(x)
        return (y * weights)[0]


def signed_power(y: Tensor, alpha: Tensor | float, eps: float = 1e-3) -> Tensor:
    """u = s(y) (|y| + eps)^(α - 1). s(0) is +1, or α=1 would not be average pooling."""
    sign, base = y.detach().sign().add_(0.5).sign_(), y.abs().add_(eps)
    if eps < torch.finfo(y.dtype).tiny:  # the logarithm of 0 would spoil 0⁰ = 1
        return sign * base ** (alpha - 1)
    # Both derivatives reuse what this form computes, where those of a power start afresh.
    return sign * (base.log() * (alpha - 1)).exp_()


class AlphaBase(nn.Module):
    """What the full and compact forms share: α, and the two factors of each outer product."""

    alpha: Tensor

    def __init__(self, alpha: float, learn: bool, eps: float, device: Any, dtype: Any) -> None:
        super().__init__()
        if not hasattr(alpha, "__float__") or not math.isfinite(alpha):
            raise ValueError(f"alpha={alpha!r} must be a finite number")
        if not 0 <= eps < math.inf:
            raise ValueError(f"eps={eps!r} must be finite and at least 0")
        self.eps, self.initial_alpha = eps, float(alpha)
        value = torch.tensor(float(alpha), device=device, dtype=dtype)
        if learn:
            self.alpha = nn.Parameter(value)
        else:
            self.register_buffer("alpha", value)

    def factors(self, maps: Maps, mask: Masks = None) -> tuple[Tensor, Tensor]:
        """u and y / n, each (B, n, D), so that A = uᵀ (y / n)."""
        y, weights = local_features(maps, mask)
        return signed_power(y, self.alpha.to(y.dtype), self.eps), y * weights

    def terms(self, x: Maps) -> Terms:
        """What each location of one image adds to the result."""
        u, y = self.factors(x)
        return OuterTerms(u[0], y[0])

    def extra_repr(self) -> str:
        learn = isinstance(self.alpha, nn.Parameter)
        return f"alpha={self.initial_alpha:g}, learn={learn}, eps={self.eps:g}"


class AlphaPool(AlphaBase):
    """The mean of uᵢ yᵢᵀ over all locations: (B, D, *space) -> (B, D*D), at least float32.

    A list of maps is pooled together. `mask` is (B, *space), or a list of such, and true where a
    location counts. `eps` is in feature units; 0 makes the identities exact, but not the
    gradients finite.

    >>> maps = torch.rand(2, 8, 5, 7)
    >>> pooled = AlphaPool(alpha=1.0)(maps).view(2, 8, 8)
    >>> torch.allclose(pooled[:, 0], maps.mean((2, 3)))
    True
    """

    def __init__(
        self,
        alpha: float = 1.5,
        *,
        learn: bool = True,
        eps: float = 1e-3,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(alpha, learn, eps, device, dtype)

    def forward(self, x: Maps, mask: Masks = None) -> Tensor:
        if (node := fx_node(self, x, mask)) is not None:
            return node
        u, y = self.factors(x, mask)
        with full_precision(y.device):
            return (u.transpose(1, 2) @ y).flatten(1)
