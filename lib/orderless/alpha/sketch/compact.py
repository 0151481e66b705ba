"""α-pooling compressed by Tensor Sketch (Pham and Pagh; Gao et al.)."""

import math
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from orderless.alpha.locations import Maps, Masks, full_precision, fx_node, is_traced
from orderless.alpha.norm import SignedSqrtNorm, unit_scale
from orderless.alpha.pool import AlphaBase
from orderless.alpha.sketch.fourier import convolved
from orderless.alpha.sketch.scatter import scattered
from orderless.alpha.terms import SketchedTerms, Terms

# Rough costs, in a matrix product's multiply-adds: scattering an entry, and one FFT butterfly.
SCATTER_COST, BUTTERFLY_COST = 100, 25


def positive_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name}={value!r} must be a positive integer")
    return int(value)


class CompactAlphaPool(AlphaBase):
    """`AlphaPool` sketched to `dim` entries: (B, channels, *space) -> (B, dim).

    Entry A[a, b], times signs[0, a] * signs[1, b], is added to bucket
    (hashes[0, a] + hashes[1, b]) mod dim. Inner products are kept in expectation. `seed` fixes the
    hashes and signs, which are part of the `state_dict`.

    >>> CompactAlphaPool(8, dim=100)(torch.rand(2, 8, 5, 7)).shape
    torch.Size([2, 100])
    """

    hashes: Tensor
    signs: Tensor

    def __init__(
        self,
        channels: int,
        *,
        dim: int = 8192,
        alpha: float = 1.5,
        learn: bool = True,
        eps: float = 1e-3,
        seed: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(alpha, learn, eps, device, dtype)
        self.channels = positive_integer("channels", channels)
        self.dim = positive_integer("dim", dim)
        private = torch.Generator().manual_seed(seed)
        draw = partial(torch.randint, size=(2, channels), generator=private, device="cpu")
        self.register_buffer("hashes", draw(self.dim).to(self.alpha.device))
        self.register_buffer("signs", (2 * draw(2) - 1).to(self.alpha.device))

    def forward(self, x: Maps, mask: Masks = None, *, root: SignedSqrtNorm | None = None) -> Tensor:
        """With `root`, take its signed square root of A, then sketch, then normalise."""
        if root is None and (node := fx_node(self, x, mask)) is not None:
            return node
        u, y = self.factors(x, mask)
        if y.shape[2] != self.channels:
            raise ValueError(f"this pool is for {self.channels} channels, but got {y.shape[2]}")
        with full_precision(y.device):
            if root is not None:
                sketch = self._scattered(u, y, root.eps)
                return sketch * unit_scale(sketch)
            # Compilers have no kernels for complex numbers, and FFTs none for an empty batch.
            if not is_traced() and len(y) and self._fft_is_cheaper(y.shape[1]):
                return convolved(u * self.signs[0], y * self.signs[1], self.hashes, self.dim)
            return self._scattered(u, y, None)

    def _scattered(self, u: Tensor, y: Tensor, eps: float | None) -> Tensor:
        """Entries with 0, 1 and 2 minus signs add up apart, which spares passes over u and y."""
        rows, columns = self.hashes + 2 * self.dim * (self.signs < 0)
        sums = scattered(u, y, (rows[:, None] + columns).flatten(), 6 * self.dim, eps)
        none, one, two = sums.view(-1, 3, 2, self.dim).sum(2).unbind(1)
        return none - one + two

    def terms(self, x: Maps, *, root: SignedSqrtNorm | None = None) -> Terms:
        (u,), (y,) = self.factors(x)
        gains = self.signs[0].outer(self.signs[1]).to(y.dtype)
        if root is None:
            return SketchedTerms(u, y, gains, self.buckets(), self.dim)
        gains *= root.scale((u.T @ y).flatten()).view_as(gains)
        terms = SketchedTerms(u, y, gains, self.buckets(), self.dim)
        return terms.scaled(unit_scale(terms.sums(y.new_ones(1, len(y)))[0]))

    def buckets(self) -> Tensor:
        """(D, D): where each entry of A goes."""
        return (self.hashes[0, :, None] + self.hashes[1]).remainder_(self.dim)

    def _fft_is_cheaper(self, n: int) -> bool:
        butterflies = n * self.dim * math.log2(self.dim + 1)
        return BUTTERFLY_COST * butterflies < (n + SCATTER_COST) * self.channels**2

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.dim)

    def set_extra_state(self, state: Tensor) -> None:
        # No other tensor has `dim` in its shape, so a mismatch would load without complaint.
        if state != self.dim:
            raise ValueError(f"the saved hashes are for dim={int(state)}, not dim={self.dim}")

    def extra_repr(self) -> str:
        return f"{self.channels}, dim={self.dim}, {super().extra_repr()}"
