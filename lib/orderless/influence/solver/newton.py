"""L2-regularised multinomial logistic regression, by Newton's method with conjugate gradients."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.influence.solver.coordinates import Coordinates, Preconditioner

MAX_STEPS, MAX_CG_STEPS, MAX_STALLS = 100, 1000, 3
LOOSEST, TIGHTEST = 0.1, 1e-3  # the part of the gradient that a step may leave
NEAR = 1e-5  # a gradient this short, for descriptors of unit length, is too fine for float32


def residuals(logits: Tensor, labels: Tensor) -> Tensor:
    """One-hot labels minus probabilities, without the cancellation in 1 - p when p is near 1."""
    wrong = logits.softmax(1).scatter_(1, labels[:, None], 0)
    return (-wrong).scatter_(1, labels[:, None], wrong.sum(1, keepdim=True))


def minimise(
    x: Coordinates, labels: Tensor, l2: float, start: Tensor, tolerance: float, last_step: float = 0
) -> Tensor:
    """Minimise mean cross-entropy + l2/2 ‖W‖² over (W; bias), of shape (x's columns, classes).

    It stops once rebuilding W from the residuals would move no logit by `tolerance`, or rounding
    allows no more progress. Near the optimum, gradients are in float64; all else may be rougher.
    Where only the logits matter, a step that moves none by `last_step` ends it much sooner.
    """
    penalty = start.new_full((x.columns, 1), l2)
    penalty[-1] = 0
    longest = float(x.squared_norms.max()) ** 0.5

    def objective(logits: Tensor, w: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels) + (penalty * w.square()).sum() / 2

    w, first, best, stalls, settled = start, 0.0, torch.inf, 0, False
    goal = tolerance * l2 / max(longest, longest**2, l2)
    logits, far = x.times(w, rough=True), True
    for _ in range(MAX_STEPS):
        gradient = penalty * w - x.transposed_times(residuals(logits, labels), far) / len(labels)
        gradient -= gradient.mean(1, keepdim=True)  # the loss ignores a shift of all logits
        size = float(gradient.norm())
        if far and (size <= max(goal, NEAR * longest) or settled or size > best):
            logits, far, best, settled = x.times(w), False, torch.inf, False
            continue
        stalls = stalls + 1 if settled and size > best / 2 else 0
        if size <= goal or stalls == MAX_STALLS:
            break
        first, best = first or size, min(best, size)
        accuracy = LOOSEST if last_step else min(LOOSEST, max((size / first) ** 0.5, TIGHTEST))
        step = _newton_step(x, logits.softmax(1), penalty, gradient, accuracy)
        step -= step.mean(1, keepdim=True)
        value, slope, change = objective(logits, w), (gradient * step).sum(), x.times(step, far)
        # Near the optimum the objective is flat to rounding, and only the gradient shows progress.
        rate, settled = 1.0, bool(-slope < 1e-11 * max(float(value), 1e-2))
        while not settled and rate > 1e-9:
            if objective(logits + rate * change, w + rate * step) <= value + 1e-4 * rate * slope:
                break
            rate /= 2
        w, logits = w + rate * step, logits + rate * change
        if change.abs().max() < last_step:
            break
    return w


def _newton_step(
    x: Coordinates, p: Tensor, penalty: Tensor, gradient: Tensor, accuracy: float
) -> Tensor:
    def hessian(v: Tensor) -> Tensor:
        change = x.times(v, rough=True)
        curved = p * (change - (p * change).sum(1, keepdim=True)) / len(p)
        return x.transposed_times(curved, rough=True) + penalty * v

    # One preconditioner for all classes, which keeps the steps summing to zero over them.
    inverse = x.preconditioner((p * (1 - p)).mean(1, keepdim=True) / len(p), penalty)
    return _conjugate_gradients(hessian, -gradient, inverse, accuracy)


def _conjugate_gradients(
    matrix: Callable[[Tensor], Tensor], target: Tensor, inverse: Preconditioner, accuracy: float
) -> Tensor:
    solution, rest, direction = torch.zeros_like(target), target, inverse(target)
    error, goal = (rest * direction).sum(), accuracy * target.norm()
    for _ in range(MAX_CG_STEPS):
        image = matrix(direction)
        curvature = (direction * image).sum()
        if curvature <= 0:
            break
        solution = solution + error / curvature * direction
        rest = rest - error / curvature * image
        if rest.norm() <= goal:
            break
        scaled = inverse(rest)
        error, earlier = (rest * scaled).sum(), error
        direction = scaled + error / earlier * direction
    return solution
