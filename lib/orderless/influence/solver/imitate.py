"""Write a given last layer as nearly as possible as a sum over its training descriptors.

A layer trained by SGD is no such sum. We refit it at the λ that comes closest, which gives β its
meaning, and then correct β towards the layer by ridge regression.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from orderless.influence.readout import class_logits, readout
from orderless.influence.solver.coordinates import centred_columns, columns_of
from orderless.influence.solver.dual import DualClassifier, fit_dual, solver_device

CLOSE_ENOUGH = 0.998  # R², left out one at a time; a closer fit would only add noise to β


class Imitation(NamedTuple):
    beta: Tensor  # (N, outputs), float64; each column sums to zero
    refit: DualClassifier  # where β started


@torch.no_grad()
def imitate(
    z: Tensor, labels: Tensor, weight: Tensor, bias: Tensor, l2: float | None, progress: bool
) -> Imitation:
    """For descriptors (N, M) and a layer (outputs, M)."""
    z, weight, bias = (each.to(solver_device(z.device)) for each in (z, weight, bias))
    unbiased = (z @ weight.T).double()
    refit = fit_dual(z, labels, l2=l2, progress=progress, like=class_logits(unbiased + bias))
    to_outputs = readout(len(weight), unbiased)
    beta = refit.beta @ to_outputs
    missing = unbiased - (refit.logits(z) - refit.bias) @ to_outputs

    axes, effects = _changes(z)
    left, strengths, right = torch.linalg.svd(effects, full_matrices=False)
    along, allowed = left.T @ missing, (1 - CLOSE_ENOUGH) * unbiased.var(0).sum()
    best, least = torch.zeros_like(strengths), missing.square().mean(0).sum()
    for power in range(2, 22) if len(strengths) else ():  # from a strong ridge to a weak one
        if least <= allowed:
            break
        gain = strengths / (strengths**2 + strengths[0] ** 2 * 10.0**-power)
        residuals = missing - left @ ((gain * strengths)[:, None] * along)
        leverage = left.square() @ (gain * strengths)
        if (error := (residuals / (1 - leverage)[:, None]).square().mean(0).sum()) < least:
            best, least = gain, error
    return Imitation(beta + axes @ (right.T @ (best[:, None] * along)), refit)


def _changes(z: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal changes to β that sum to zero, (N, rank), and what each adds to the logits."""
    mean = torch.cat([block.double().mean(0) for block in columns_of(z)])
    if wide := z.shape[0] <= z.shape[1]:
        gram = mean.new_zeros(len(z), len(z))
        for block in centred_columns(z, mean):
            gram.addmm_(block, block.T)
    else:
        centred = z - mean
        gram = centred.T @ centred
    variances, axes = torch.linalg.eigh(gram)
    real = variances > 1e-10 * variances[-1]
    variances, axes = variances[real], axes[:, real]
    axes = axes if wide else centred @ axes / variances.sqrt()
    pieces = zip(centred_columns(z, mean), columns_of(mean, len(z)), strict=True)
    common = torch.stack([block @ piece for block, piece in pieces]).sum(0)
    return axes, axes * variances + common @ axes
