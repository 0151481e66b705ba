"""α-pooling (Simon et al.): from average pooling at α=1 to bilinear pooling at α=2, and beyond."""

import sys

from orderless.alpha.backbone import TimmBackbone
from orderless.alpha.global_sorted import GlobalSortedPool
from orderless.alpha.locations import Maps, Masks, local_features
from orderless.alpha.net import AlphaNet
from orderless.alpha.norm import SignedSqrtNorm
from orderless.alpha.pool import AlphaPool, MeanPool
from orderless.alpha.sketch import compact
from orderless.alpha.sketch.compact import CompactAlphaPool
from orderless.alpha.terms import Terms

sys.modules[f"{__name__}.compact"] = compact  # pickled models name this path

__all__ = [
    "AlphaNet",
    "AlphaPool",
    "CompactAlphaPool",
    "GlobalSortedPool",
    "Maps",
    "Masks",
    "MeanPool",
    "SignedSqrtNorm",
    "Terms",
    "TimmBackbone",
    "local_features",
]
