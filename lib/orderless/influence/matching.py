"""Split the inner product of two descriptors over pairs of locations."""

from functools import cached_property

import torch
from torch import Tensor, nn

from orderless.alpha import AlphaNet, CompactAlphaPool, SignedSqrtNorm
from orderless.alpha.locations import local_features
from orderless.alpha.net import MeanPool
from orderless.alpha.norm import unit_scale


def inner_products(rows: Tensor, vector: Tensor) -> Tensor:
    """rows @ vector, in float64. One float32 sum over D² terms would be off in its fifth digit."""
    pieces = zip(rows.split(2048, 1), vector.split(2048), strict=True)
    return torch.stack([block @ piece for block, piece in pieces]).double().sum(0)


def pair_kernel(
    u: Tensor, y: Tensor, other_u: Tensor, other_y: Tensor, weights: Tensor | None = None
) -> Tensor:
    """(n, ñ), whose entry i, j is (uᵢ ∘ ũⱼ)ᵀ M (yᵢ ∘ ỹⱼ), for factors (n, D) and (ñ, D).

    `weights` is M (D, D). None means all ones, which is the kernel of the paper's Eqs 4 and 5.

    >>> y, other, m = torch.rand(6, 4), torch.rand(9, 4), torch.rand(4, 4)
    >>> total = ((y.T @ y) * m * (other.T @ other)).sum()
    >>> torch.allclose(pair_kernel(y, y, other, other, m).sum(), total)
    True
    """
    if weights is None:
        return (u @ other_u.T) * (y @ other_y.T)
    kernel = y.new_zeros(len(y), len(other_y))
    u, other_u, columns = u.contiguous(), other_u.contiguous(), weights.T.contiguous()
    # Column b of M concerns only the locations at which channel b fires: few, after a ReLU.
    for column, (i, own), (j, other) in zip(columns, _sparse(y.T), _sparse(other_y.T), strict=True):
        if len(i) and len(j):
            block = (u.index_select(0, i) * column) @ other_u.index_select(0, j).T
            kernel[i[:, None], j] += block * own.outer(other)
    return kernel


def _sparse(matrix: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The positions and values of each row's non-zero entries."""
    rows, columns = matrix.nonzero(as_tuple=True)
    counts = matrix.count_nonzero(1).tolist()
    return list(zip(columns.split(counts), matrix[rows, columns].split(counts), strict=True))


class Regions:
    """One image's descriptor as a sum of a term for each location, its normalisers held fixed."""

    def __init__(self, net: AlphaNet, maps: list[Tensor]) -> None:
        self.net, self.maps = net, maps
        self.grids = [(each.shape[2], each.shape[3]) for each in maps]
        self.descriptor = net.describe(maps)[0]
        if isinstance(net.pool, MeanPool):
            y, weights = local_features(maps)
            self.u, self.y = weights[0], y[0]
        else:
            self.u, self.y = (factor[0] for factor in net.pool.factors(maps))

    def kernel(self, other: "Regions", exact: bool = True) -> Tensor:
        """(own locations, other's). If `exact`, it sums to the descriptors' inner product."""
        factors = self.u, self.y, other.u, other.y
        if not exact or isinstance(self.net.pool, MeanPool):
            return pair_kernel(*factors)
        if isinstance(self.net.pool, CompactAlphaPool):
            return self._sketches @ other._sketches.T
        return pair_kernel(*factors, self._entry_scales() * other._entry_scales())

    def sums(self, weights: Tensor) -> Tensor:
        """(P, size): the locations' terms, summed under each row of `weights` (P, n)."""
        pool = self.net.pool
        if isinstance(pool, MeanPool):
            return weights @ (self.u * self.y)
        u, y = self.u, self.y
        compact = isinstance(pool, CompactAlphaPool)
        if isinstance(pool, CompactAlphaPool):
            u, y, buckets = u * pool.signs[0], y * pool.signs[1], pool.buckets().flatten()
        scales = self._entry_scales().flatten() if self.net.root_first or not compact else 1

        def term(row: Tensor) -> Tensor:
            inside = row > 0
            entries = ((u[inside] * row[inside, None]).T @ y[inside]).flatten().mul_(scales)
            if not compact:
                return entries
            return torch.zeros_like(self.descriptor).scatter_add_(0, buckets, entries)

        terms = torch.stack([term(row) for row in weights])
        if not compact:
            return terms
        whole = torch.allclose(weights.sum(0), weights.new_ones(()), rtol=0, atol=1e-6)
        return terms * self._sketch_scale(terms.sum(0) if whole else term(torch.ones_like(y[:, 0])))

    def projections(self, vector: Tensor) -> Tensor:
        """(n,): the inner product of each location's term with a vector (size,)."""
        pool = self.net.pool
        if isinstance(pool, MeanPool):
            return (self.u * self.y) @ vector
        if isinstance(pool, CompactAlphaPool):
            return self._sketches @ vector
        scales = self._entry_scales()
        return ((self.u @ (scales * vector.view_as(scales))) * self.y).sum(1)

    def _entry_scales(self) -> Tensor:
        matrix = self.u.T @ self.y
        return _scale(self.net.norm, matrix.flatten()).view_as(matrix)

    def _sketch_scale(self, total: Tensor) -> Tensor:
        return unit_scale(total) if self.net.root_first else _scale(self.net.norm, total)

    @cached_property
    def _sketches(self) -> Tensor:
        """(n, dim): each location's term of a compact descriptor."""
        pool = self.net.pool
        assert isinstance(pool, CompactAlphaPool)
        signs = pool.signs[1].outer(pool.signs[0]).to(self.y.dtype)  # transposed: b, then a
        scales = signs * self._entry_scales().T if self.net.root_first else signs
        buckets = pool.buckets().T.contiguous()
        terms = self.y.new_zeros(len(self.y), pool.dim)
        for term, u, (b, y) in zip(terms, self.u, _sparse(self.y), strict=True):
            entries = scales.index_select(0, b) * y.outer(u)
            term.scatter_add_(0, buckets.index_select(0, b).flatten(), entries.flatten())
        return terms * self._sketch_scale(terms.sum(0))


def _scale(norm: nn.Module, pooled: Tensor) -> Tensor:
    if isinstance(norm, SignedSqrtNorm):
        return norm.scale(pooled)
    return norm(torch.ones_like(pooled)[None])[0]  # a batch norm without shifts
