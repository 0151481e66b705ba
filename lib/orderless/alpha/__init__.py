"""α-pooling (Simon et al.): from average pooling at α=1 to bilinear pooling at α=2, and beyond."""

from orderless.alpha.compact import CompactAlphaPool
from orderless.alpha.net import AlphaNet
from orderless.alpha.norm import SignedSqrtNorm
from orderless.alpha.pool import AlphaPool

__all__ = ["AlphaNet", "AlphaPool", "CompactAlphaPool", "SignedSqrtNorm"]
