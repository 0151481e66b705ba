"""k-th max, sorted and α-pooling for PyTorch, with explanations by influence matching."""

from orderless import functional
from orderless.alpha import AlphaNet, AlphaPool, CompactAlphaPool, GlobalSortedPool, SignedSqrtNorm
from orderless.explainer import Explainer
from orderless.explanation import Explanation
from orderless.optim import param_groups
from orderless.rank import (
    KthMaxPool1d,
    KthMaxPool2d,
    KthMaxPool3d,
    SortedPool1d,
    SortedPool2d,
    SortedPool3d,
    replace_max_pools,
)

__all__ = [
    "AlphaNet",
    "AlphaPool",
    "CompactAlphaPool",
    "Explainer",
    "Explanation",
    "GlobalSortedPool",
    "KthMaxPool1d",
    "KthMaxPool2d",
    "KthMaxPool3d",
    "SignedSqrtNorm",
    "SortedPool1d",
    "SortedPool2d",
    "SortedPool3d",
    "functional",
    "param_groups",
    "replace_max_pools",
]
