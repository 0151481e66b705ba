"""What leaving out one training example would do, by one Newton step from the optimum."""

from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless import memory
from orderless.influence.solver.coordinates import centred_columns

KEPT_CLASSES = 3
FREE_BIAS = 1e4  # the bias's prior variance over a descriptor's: as good as no penalty


class LeaveOneOut:
    """For the classifier that `fit_dual` gave as `beta` and `l2`, on descriptors (N, M).

    The Hessian is inverted in the dual, a class at a time (Rasmussen and Williams, *Gaussian
    Processes for Machine Learning*, section 3.5): classes × N³ work, and classes × N² memory.

    >>> from orderless.influence import fit_dual
    >>> z, labels = torch.randn(30, 5), torch.arange(30) % 3
    >>> dual = fit_dual(z, labels, l2=1e-2)
    >>> LeaveOneOut(z, labels, dual.beta, dual.l2).falls(torch.randn(5), torch.eye(3)[0]).shape
    torch.Size([30])
    """

    def __init__(self, descriptors: Tensor, labels: Tensor, beta: Tensor, l2: float) -> None:
        count, classes = beta.shape
        what = f"Estimating removal for {count:,} examples of {classes} classes"
        size = 8 * (3 * classes * count**2 + 4 * count * classes**2 + descriptors.numel())
        memory.require(size, beta.device, what, 'Use order="specific", or fewer images.')
        self.mean = descriptors.double().mean(0)
        self.penalty = l2 * count
        self.centred = descriptors - self.mean
        self.kernel = self.centred @ self.centred.T / self.penalty
        self.bias_variance = FREE_BIAS * max(1, float(self.kernel.diagonal().mean()))
        self.kernel += self.bias_variance

        self.residuals = beta * self.penalty
        p = (F.one_hot(labels.to(beta.device, torch.long), classes) - self.residuals).clamp(min=0)
        self.inverses = torch.stack([self._class_inverse(column.sqrt()) for column in p.T])
        self.coupling = torch.linalg.cholesky(self.inverses.sum(0))

        # Each example's own block of J H⁻¹ Jᵀ: how freely its logits follow its own gradient.
        pulled = self.inverses @ self.kernel
        alone = self.kernel.diagonal() - torch.stack([(one * self.kernel).sum(0) for one in pulled])
        for of_class in pulled:
            of_class.copy_(torch.linalg.solve_triangular(self.coupling, of_class, upper=False))
        leverage = alone.T.diag_embed() + torch.einsum("cnk,dnk->kcd", pulled, pulled)
        curvature = p.diag_embed() - p[:, :, None] * p[:, None]
        identity = torch.eye(classes).to(p)
        self.steps = torch.linalg.solve(identity - curvature @ leverage, self.residuals)
        self.own_falls = (leverage @ self.steps[:, :, None])[:, :, 0]  # (N, classes)

    def falls(self, descriptor: Tensor, contrast: Tensor, *, first_order: bool = False) -> Tensor:
        """(N,): how far `contrast @ logits` falls for a descriptor (M,), without each example.

        `first_order` leaves the example in the Hessian, which gives the influence function.
        """
        similarity = self.centred @ (descriptor - self.mean) / self.penalty + self.bias_variance
        contrast = contrast.to(similarity)
        pulled = contrast[:, None] * (self.inverses @ similarity)
        shared = torch.cholesky_solve(pulled.sum(0)[:, None], self.coupling)[:, 0]
        response = contrast[:, None] * similarity - (pulled - self.inverses @ shared) @ self.kernel
        return (response.T * (self.residuals if first_order else self.steps)).sum(1)

    def _class_inverse(self, root: Tensor) -> Tensor:
        """(K + diag(p)⁻¹)⁻¹ from the root of p, without dividing by it."""
        scales = root.outer(root)
        inner = self.kernel * scales + torch.eye(len(root)).to(root)
        return torch.cholesky_inverse(torch.linalg.cholesky(inner)) * scales


class LeaveOneOutByClass:
    """`LeaveOneOut` for large sets: the step is taken in each class's own block of the Hessian.

    A class costs N³ work when it is first asked about, and N² memory while it is kept.
    """

    def __init__(self, descriptors: Tensor, beta: Tensor, l2: float) -> None:
        count = len(beta)
        what = f"Estimating removal for {count:,} examples"
        size = (4 + 3 * 8 + 4 * KEPT_CLASSES) * count**2
        memory.require(size, beta.device, what, 'Use order="specific", or fewer images.')
        self.descriptors = descriptors
        self.mean = descriptors.mean(0)
        self.penalty = l2 * count
        self.residuals = beta * self.penalty
        self.kernel = descriptors.new_zeros(count, count)
        for block in centred_columns(descriptors, self.mean):
            self.kernel.addmm_(block, block.T, alpha=1 / self.penalty)
        self.bias_variance = FREE_BIAS * max(1, float(self.kernel.diagonal().mean()))
        response = partial(_response, self.kernel, self.residuals, self.bias_variance)
        self._response = lru_cache(KEPT_CLASSES)(response)

    def falls(self, descriptor: Tensor, contrast: Tensor) -> Tensor:
        """(N,): how far `contrast @ logits` falls for a descriptor (M,), without each example."""
        centred = descriptor - self.mean
        similarity = (self.descriptors @ centred - self.mean @ centred) / self.penalty
        falls = torch.zeros_like(self.residuals[:, 0])
        for label in contrast.nonzero().flatten().tolist():
            matrix, through_bias = self._response(label)
            falls += float(contrast[label]) * (matrix @ similarity + through_bias)
        return falls


def _response(
    kernel: Tensor, all_residuals: Tensor, bias_variance: float, label: int
) -> tuple[Tensor, Tensor]:
    """With D = diag(p (1 - p)) and B = I + √D K √D, falls are r (B⁻¹ √D k) / (√D B⁻¹ᵢᵢ)."""
    residuals = all_residuals[:, label]
    root = (residuals.abs() * (1 - residuals.abs())).clamp(min=1e-14).sqrt()
    matrix = kernel.to(torch.float64, copy=True).add_(bias_variance)
    matrix.mul_(root).mul_(root[:, None]).diagonal().add_(1)
    matrix = torch.linalg.cholesky(matrix)
    matrix = torch.cholesky_inverse(matrix)
    matrix.mul_((residuals / root / matrix.diagonal())[:, None]).mul_(root)
    return matrix.to(kernel.dtype), bias_variance * matrix.sum(1)
