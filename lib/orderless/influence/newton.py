"""L2-regularised multinomial logistic regression, by Newton's method with conjugate gradients."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_STEPS, MAX_CG_STEPS, MAX_STALLS = 100, 1000, 3


def residuals(logits: Tensor, labels: Tensor) -> Tensor:
    """One-hot labels minus probabilities, without the cancellation in 1 - p when p is near 1."""
    wrong = logits.softmax(1).scatter_(1, labels[:, None], 0)
    return (-wrong).scatter_(1, labels[:, None], wrong.sum(1, keepdim=True))


def minimise(x: Tensor, labels: Tensor, l2: float, start: Tensor, tolerance: float) -> Tensor:
    """Minimise mean cross-entropy + l2/2 ‖W‖² over (W; bias), of shape (x's columns, classes).

    The last column of x is ones, and its row of the result is the bias. It stops once rebuilding W
    from the residuals would move no logit by `tolerance`, or rounding allows no more progress.
    """
    penalty = x.new_full((x.shape[1], 1), l2)
    penalty[-1] = 0
    squares, longest = x.square(), float(x[:, :-1].norm(dim=1).max())

    def objective(logits: Tensor, w: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels) + (penalty * w.square()).sum() / 2

    w, first, best, stalls, settled = start, 0.0, torch.inf, 0, False
    for _ in range(MAX_STEPS):
        logits = x @ w
        gradient = penalty * w - x.T @ residuals(logits, labels) / len(x)
        gradient -= gradient.mean(1, keepdim=True)  # the loss ignores a shift of all logits
        size = float(gradient.norm())
        stalls = stalls + 1 if settled and size > best / 2 else 0
        if size * max(longest, longest**2, l2) <= tolerance * l2 or stalls == MAX_STALLS:
            break
        first, best = first or size, min(best, size)
        step = _newton_step(x, squares, logits.softmax(1), penalty, gradient, (size / first) ** 0.5)
        step -= step.mean(1, keepdim=True)
        value, slope, change = objective(logits, w), (gradient * step).sum(), x @ step
        # Near the optimum the objective is flat to rounding, and only the gradient shows progress.
        rate, settled = 1.0, bool(-slope < 1e-11 * max(float(value), 1e-2))
        while not settled and rate > 1e-9:
            if objective(logits + rate * change, w + rate * step) <= value + 1e-4 * rate * slope:
                break
            rate /= 2
        w = w + rate * step
    return w


def _newton_step(
    x: Tensor, squares: Tensor, p: Tensor, penalty: Tensor, gradient: Tensor, accuracy: float
) -> Tensor:
    def hessian(v: Tensor) -> Tensor:
        change = x @ v
        return x.T @ (p * (change - (p * change).sum(1, keepdim=True))) / len(x) + penalty * v

    # One diagonal for all classes, which keeps the steps summing to zero over them.
    diagonal = squares.T @ (p * (1 - p)).mean(1, keepdim=True) / len(x) + penalty
    accuracy = min(0.1, max(accuracy, 1e-3))
    return _conjugate_gradients(hessian, -gradient, diagonal.clamp(min=1e-30), accuracy)


def _conjugate_gradients(
    matrix: Callable[[Tensor], Tensor], target: Tensor, diagonal: Tensor, accuracy: float
) -> Tensor:
    solution, rest, direction = torch.zeros_like(target), target, target / diagonal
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
        error, earlier = (rest.square() / diagonal).sum(), error
        direction = rest / diagonal + error / earlier * direction
    return solution
