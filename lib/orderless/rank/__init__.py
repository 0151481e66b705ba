"""k-th max and sorted pooling (Horváth, "Sorted Pooling in Convolutional Networks")."""

from orderless.rank import functional
from orderless.rank.modules import (
    KthMaxPool1d,
    KthMaxPool2d,
    KthMaxPool3d,
    SortedPool1d,
    SortedPool2d,
    SortedPool3d,
)
from orderless.rank.replace import replace_max_pools

__all__ = [
    "KthMaxPool1d",
    "KthMaxPool2d",
    "KthMaxPool3d",
    "SortedPool1d",
    "SortedPool2d",
    "SortedPool3d",
    "functional",
    "replace_max_pools",
]
