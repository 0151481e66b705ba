"""A backbone, α-pooling and a linear layer."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orderless import memory
from orderless.alpha.backbone import TimmBackbone, resized
from orderless.alpha.compact import CompactAlphaPool, positive_integer
from orderless.alpha.locations import Maps, Masks, local_features, valid_in
from orderless.alpha.norm import SignedSqrtNorm
from orderless.alpha.pool import AlphaPool

NORMS = ("root", "root-after-sketch", "batch")
TRAINING_COPIES = 4  # weights, their gradients, and Adam's two moments


class MeanPool(nn.Module):
    """Global average pooling, over the same maps and masks as `AlphaPool`."""

    def forward(self, x: Maps, mask: Masks = None) -> Tensor:
        y, weights = local_features(x, mask)
        return (y * weights).sum(1)


class AlphaNet(nn.Module):
    """RGB images (B, 3, H, W) in [0, 1] -> logits (B, num_classes).

    Args:
        backbone: maps images to features (B, channels, h, w). If it has a `cell_offset`,
            explanations shift their boxes by that many cells.
        alpha: where α starts. None gives the baseline, a plain mean and a linear layer, to which
            `learn`, `dim`, `norm`, `eps` and `seed` do not apply.
        dim: the size of the sketch. None keeps all channels² entries.
        scales: resize factors. The locations of all scales are pooled together.
        norm: "root" takes the signed square root before any sketch, "root-after-sketch" is the
            paper's order, and "batch" is batch norm in place of the root.
        eps, seed: as in `CompactAlphaPool`.

    >>> net = AlphaNet(nn.Conv2d(3, 16, 8, stride=8), 16, num_classes=5, scales=(1.0, 0.5))
    >>> net(torch.rand(2, 3, 64, 48)).shape
    torch.Size([2, 5])
    """

    def __init__(
        self,
        backbone: nn.Module,
        channels: int,
        num_classes: int,
        *,
        alpha: float | None = 1.5,
        learn: bool = True,
        dim: int | None = None,
        scales: Sequence[float] = (1.0,),
        norm: str = "root",
        dropout: float = 0.0,
        eps: float = 1e-3,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.channels = positive_integer("channels", channels)
        self.num_classes = positive_integer("num_classes", num_classes)
        if norm not in NORMS:
            raise ValueError(f"norm={norm!r} is not one of {', '.join(NORMS)}")
        if not (hasattr(scales, "__len__") and len(scales) and all(map(_is_factor, scales))):
            raise ValueError(f"scales={scales!r} must list positive factors, such as (1.0, 0.5)")
        self.scales = tuple(map(float, scales))
        self.root_first = alpha is not None and dim is not None and norm == "root"

        self.backbone = backbone
        self.pool: MeanPool | AlphaPool | CompactAlphaPool
        self.norm: nn.Module = nn.Identity()
        if alpha is None:
            self.pool, size = MeanPool(), self.channels
        elif dim is None:
            self.pool, size = AlphaPool(alpha, learn=learn, eps=eps), self.channels**2
            _check_full_head(self.channels, self.num_classes)
        else:
            options: dict[str, Any] = {"alpha": alpha, "learn": learn, "eps": eps, "seed": seed}
            self.pool, size = CompactAlphaPool(channels, dim=dim, **options), dim
        if alpha is not None:
            self.norm = nn.BatchNorm1d(size) if norm == "batch" else SignedSqrtNorm()
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(size, num_classes)
        nn.init.zeros_(self.classifier.bias)

    @classmethod
    def from_timm(
        cls,
        name: str,
        num_classes: int,
        *,
        pretrained: bool = True,
        stage: int | None = None,
        **options: Any,
    ) -> Self:
        """Build on a timm CNN or vision transformer. `options` are the constructor's."""
        backbone = TimmBackbone(name, pretrained=pretrained, stage=stage)
        return cls(backbone, backbone.channels, num_classes, **options)

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` (B, H, W) is true on real pixels; locations centred on others are left out."""
        maps, masks = self.features(images), None
        if mask is not None:
            pixels = valid_in(images, mask)[:, None].float()
            masks = [F.interpolate(pixels, each.shape[2:], mode="nearest-exact") for each in maps]
        return self.classify(self.describe(maps, masks))

    def features(self, images: Tensor) -> list[Tensor]:
        """One map (B, channels, h, w) for each scale."""
        if images.dim() != 4 or not images.is_floating_point():
            raise ValueError(
                "expected float images (batch, 3, height, width) in [0, 1], "
                f"but got {images.dtype} {tuple(images.shape)}"
            )
        maps = []
        for scale in self.scales:
            size = [max(1, int(side * scale + 0.5)) for side in images.shape[2:]]
            maps.append(self.backbone(images if scale == 1 else resized(images, size)))
            found = tuple(maps[-1].shape) if isinstance(maps[-1], Tensor) else ()
            if len(found) != 4 or found[1] != self.channels:
                raise ValueError(
                    f"the backbone must return (batch, {self.channels}, height, width), "
                    f"but returned {found or type(maps[-1]).__name__}"
                )
        return maps

    def describe(self, maps: Maps, masks: Masks = None) -> Tensor:
        """Pool and normalise: the descriptor z that the last layer sees."""
        if self.root_first:
            return self.pool(maps, masks, root=self.norm)
        pooled = self.pool(maps, masks)
        if isinstance(self.norm, nn.BatchNorm1d):
            pooled = pooled.to(self.norm.weight.dtype)
        return self.norm(pooled)

    def classify(self, descriptors: Tensor) -> Tensor:
        return self.classifier(self.dropout(descriptors).to(self.classifier.weight.dtype))

    @property
    def cell_offset(self) -> float:
        return getattr(self.backbone, "cell_offset", 0.0)

    def last_layer_is_trained(self) -> bool:
        """Has it left the range that it starts in? Its bias starts at exactly zero."""
        bound = 1.001 / math.sqrt(self.classifier.in_features)
        weight = self.classifier.weight.detach()
        return bool(
            self.classifier.bias.any() or torch.linalg.vector_norm(weight, math.inf) > bound
        )

    def extra_repr(self) -> str:
        return f"scales={self.scales}" + (", root before the sketch" if self.root_first else "")


def _is_factor(scale: Any) -> bool:
    return hasattr(scale, "__float__") and 0 < scale < math.inf


def _check_full_head(channels: int, classes: int) -> None:
    weights = channels**2 * classes
    size = weights * torch.get_default_dtype().itemsize
    memory.require(
        TRAINING_COPIES * size,
        torch.get_default_device(),
        f"A full {channels}×{channels} head for {classes} classes has {weights:,} weights "
        f"({size / 1e9:,.1f} GB). Training it",
        "Set dim, such as dim=8192, for the compact form.",
    )
