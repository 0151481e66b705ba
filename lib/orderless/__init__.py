"""k-th max, sorted and α-pooling for PyTorch."""

from orderless import functional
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
    "KthMaxPool1d",
    "KthMaxPool2d",
    "KthMaxPool3d",
    "SortedPool1d",
    "SortedPool2d",
    "SortedPool3d",
    "functional",
    "param_groups",
    "replace_max_pools",
]
