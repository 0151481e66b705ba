"""The pooling operators as functions, in the manner of `torch.nn.functional`."""

from orderless.rank.functional import (
    kth_max_pool1d,
    kth_max_pool2d,
    kth_max_pool3d,
    sorted_pool1d,
    sorted_pool2d,
    sorted_pool3d,
)

__all__ = [
    "kth_max_pool1d",
    "kth_max_pool2d",
    "kth_max_pool3d",
    "sorted_pool1d",
    "sorted_pool2d",
    "sorted_pool3d",
]
