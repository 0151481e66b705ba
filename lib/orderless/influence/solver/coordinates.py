"""Descriptors as the solver sees them: centred, with a column of ones for the bias.

A change of orthonormal basis keeps all inner products, and so the fit. We choose one by cost.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 2**22  # entries converted to float64 at a time
ALL_AXES = 2048  # up to this rank, finding every principal axis repays its cubic cost
TOP_AXES = 128
Preconditioner = Callable[[Tensor], Tensor]


class Rotated:
    """A float64 matrix x whose columns are about orthogonal, and the last of them ones."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.squares = x.square()
        self.columns = x.shape[1]
        self.single = x.float()  # for `rough` products
        self.squared_norms = self.squares[:, :-1].sum(1)

    def __getitem__(self, rows: Tensor) -> "Rotated":
        return Rotated(self.x[rows])

    def times(self, w: Tensor, rough: bool = False) -> Tensor:
        return (self.single @ w.float()).double() if rough else self.x @ w

    def transposed_times(self, r: Tensor, rough: bool = False) -> Tensor:
        # Transposed, which is the faster way round.
        return (r.T.float() @ self.single if rough else r.T @ self.x).T.double()

    def preconditioner(self, weights: Tensor, penalty: Tensor) -> Preconditioner:
        """About the inverse of xᵀ diag(weights) x + diag(penalty), for two column vectors."""
        diagonal = (self.squares.T @ weights + penalty).clamp(min=1e-30)
        return lambda v: v / diagonal


@dataclass
class InPlace:
    """`Rotated`'s products from descriptors that are too many to rotate, or to copy in float64."""

    z: Tensor
    single: Tensor  # in float32, for `rough` products; usually z itself
    mean: Tensor
    axes: Tensor  # (M, TOP_AXES), about the first principal ones
    squares: Tensor  # of each descriptor's coordinates along them
    squared_norms: Tensor

    @classmethod
    def of(cls, z: Tensor, mean: Tensor) -> Self:
        norms = torch.cat([(rows - mean).square().sum(1) for rows in _rows(z)])
        x = cls(z, z.float(), mean, mean, mean, norms)  # its products need no axes
        w = torch.randn(x.columns, TOP_AXES, generator=torch.Generator().manual_seed(0)).to(mean)
        for _ in range(2):  # subspace iteration
            spread = x.transposed_times(x.times(w, rough=True), rough=True)
            w = F.pad(torch.linalg.qr(spread[:-1]).Q, (0, 0, 0, 1))
        along = x.times(w, rough=True)
        turn = torch.linalg.eigh(along.T @ along).eigenvectors
        return replace(x, axes=w[:-1] @ turn, squares=(along @ turn).square())

    @property
    def columns(self) -> int:
        return self.z.shape[1] + 1

    def __getitem__(self, rows: Tensor) -> "InPlace":
        z = self.z[rows]
        single = z if self.single is self.z else self.single[rows]
        return InPlace(
            z, single, self.mean, self.axes, self.squares[rows], self.squared_norms[rows]
        )

    def times(self, w: Tensor, rough: bool = False) -> Tensor:
        if rough:
            plain = self.single @ w[:-1].to(self.single)
        else:
            plain = torch.cat([rows.double() @ w[:-1] for rows in _rows(self.z)])
        return plain + (w[-1:] - self.mean @ w[:-1])

    def transposed_times(self, r: Tensor, rough: bool = False) -> Tensor:
        total = r.sum(0, keepdim=True)
        result = -total.T * self.mean  # transposed, which is the faster way round
        if rough:
            result += r.T.to(self.single) @ self.single
        else:
            for rows, r_rows in zip(_rows(self.z), _rows(r, like=self.z), strict=True):
                result.addmm_(r_rows.T, rows.double())
        return torch.cat([result.T, total])

    def preconditioner(self, weights: Tensor, penalty: Tensor) -> Preconditioner:
        along = self.squares.T @ weights + penalty[0]
        elsewhere, bias = along.min(), weights.sum().clamp(min=1e-30)

        def inverse(v: Tensor) -> Tensor:
            top = self.axes.T @ v[:-1] * (1 / along - 1 / elsewhere)
            return torch.cat([torch.addmm(v[:-1] / elsewhere, self.axes, top), v[-1:] / bias])

        return inverse


Coordinates = Rotated | InPlace


def coordinates(z: Tensor, mean: Tensor) -> Coordinates:
    if not _is_rotated(*z.shape):
        return InPlace.of(z, mean)
    wide = z.shape[0] <= z.shape[1]
    gram = mean.new_zeros(min(z.shape), min(z.shape))
    for block in centred_columns(z, mean) if wide else ((rows - mean).T for rows in _rows(z)):
        gram.addmm_(block, block.T)
    variances, axes = torch.linalg.eigh(gram)
    real = variances > 1e-15 * variances[-1]
    variances, axes = variances[real], axes[:, real]
    x = axes * variances.sqrt() if wide else torch.cat([(rows - mean) @ axes for rows in _rows(z)])
    return Rotated(F.pad(x, (0, 1), value=1))


def working_bytes(count: int, size: int) -> int:
    """About what the solver needs beside descriptors (count, size), with one fold's copy."""
    return 8 * 5 * count * min(count, size) if _is_rotated(count, size) else 4 * count * size


def _is_rotated(count: int, size: int) -> bool:
    """Few very long descriptors are rotated too, since that shortens every product."""
    return min(count, size) <= ALL_AXES or size >= 4 * count


def columns_of(matrix: Tensor, rows: int | None = None) -> tuple[Tensor, ...]:
    return matrix.split(max(256, BLOCK // (rows or len(matrix))), -1)


def centred_columns(z: Tensor, mean: Tensor) -> Iterator[Tensor]:
    return map(torch.sub, columns_of(z), columns_of(mean, len(z)))


def _rows(matrix: Tensor, like: Tensor | None = None) -> tuple[Tensor, ...]:
    return matrix.split(max(256, BLOCK // (matrix if like is None else like).shape[1]))
