"""A backbone, α-pooling and a linear layer."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orderless import memory
from orderless.alpha.backbone import TimmBackbone, resized
from orderless.alpha.locations import Maps, Masks, full_precision, valid_in
from orderless.alpha.norm import SignedSqrtNorm
from orderless.alpha.pool import AlphaPool, MeanPool
from orderless.alpha.probe import Edges, cell_edges
from orderless.alpha.sketch.compact import CompactAlphaPool, positive_integer
from orderless.alpha.terms import Terms

NORMS = ("root", "root-after-sketch", "batch", "none")
TRAINING_COPIES = 4  # weights, their gradients, and Adam's two moments


class AlphaNet(nn.Module):
    """RGB images (B, 3, H, W) in [0, 1] -> logits (B, num_classes).

    Args:
        backbone: maps images to features (B, channels, h, w).
        alpha: where α starts. None gives the baseline, a plain mean and a linear layer, to which
            `learn`, `dim`, `norm`, `eps` and `seed` do not apply.
        dim: the size of the sketch. None keeps all channels² entries.
        scales: resize factors. The locations of all scales are pooled together.
        norm: "root" takes the signed square root before any sketch, "root-after-sketch" is the
            paper's order, "batch" is batch norm in place of the root, and "none" is nothing.
        eps, seed: as in `CompactAlphaPool`.
        pool: a module in place of α-pooling, called as `pool(maps, masks)`. `norm` follows it, and
            `alpha`, `learn`, `eps` and `seed` do not apply. To be explained it needs `terms(maps)`.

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
        pool: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.channels = positive_integer("channels", channels)
        self.num_classes = positive_integer("num_classes", num_classes)
        if norm not in NORMS:
            raise ValueError(f"norm={norm!r} is not one of {', '.join(NORMS)}")
        if not (hasattr(scales, "__len__") and len(scales) and all(map(_is_factor, scales))):
            raise ValueError(f"scales={scales!r} must list positive factors, such as (1.0, 0.5)")
        self.scales = tuple(map(float, scales))
        if pool is not None and dim is not None:
            raise ValueError(f"dim={dim!r} sketches α-pooling, which pool replaces; leave one out")

        self.backbone = backbone
        self.pool: Any
        self.norm: nn.Module = nn.Identity()
        if pool is not None:
            self.pool, size = pool, _size_of(pool, self.channels)
        elif alpha is None:
            self.pool, size, norm = MeanPool(), self.channels, "none"
        elif dim is None:
            self.pool, size = AlphaPool(alpha, learn=learn, eps=eps), self.channels**2
            _check_full_head(self.channels, self.num_classes)
        else:
            options: dict[str, Any] = {"alpha": alpha, "learn": learn, "eps": eps, "seed": seed}
            self.pool, size = CompactAlphaPool(channels, dim=dim, **options), dim
        self.root_first = isinstance(self.pool, CompactAlphaPool) and norm == "root"
        if norm != "none":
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
            scaled = images if scale == 1 else resized(images, _scaled(images.shape[2:], scale))
            maps.append(self.backbone(scaled))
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

    def descriptors(self, images: Tensor) -> Tensor:
        return self.describe(self.features(images))

    def split(self, image: Tensor) -> tuple[Tensor, Terms, list[Edges]]:
        """The descriptor of one image (3, H, W), its term for each location, and their cells."""
        maps, edges = self.features(image[None]), []
        with full_precision(image.device):
            descriptor, terms = self.describe(maps)[0], self._terms(maps)
            terms.check(descriptor, type(self.pool).__name__)
        for scale, each in zip(self.scales, maps, strict=True):
            size = _scaled(image.shape[1:], scale)
            rows, columns = cell_edges(self.backbone, image, size, each.shape[2:])
            edges.append((rows * image.shape[1] / size[0], columns * image.shape[2] / size[1]))
        return descriptor, terms, edges

    def _terms(self, maps: list[Tensor]) -> Terms:
        name, count = type(self.pool).__name__, sum(each[0, 0].numel() for each in maps)
        if not hasattr(self.pool, "terms"):
            raise TypeError(
                f"{name} cannot be explained without a method terms(maps), which returns what each "
                "location of one image adds to the pool's result, as (locations, size)"
            )
        given = self.pool.terms(maps, root=self.norm) if self.root_first else self.pool.terms(maps)
        wanted = count, self.classifier.in_features
        terms = Terms(given) if isinstance(given, Tensor) else given
        if (found := getattr(terms, "located", torch.empty(wanted, device="meta")).shape) != wanted:
            raise ValueError(f"{name}.terms must be (locations, size), {wanted}, not {(*found,)}")
        if self.root_first:
            return terms
        if isinstance(self.norm, SignedSqrtNorm):
            return terms.scaled(self.norm.scale(self.pool(maps, None)[0]))
        ones = self.classifier.weight.new_ones(1, wanted[1])
        return terms.scaled(self.norm(ones)[0])  # an explainer moves a batch norm's shift away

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


def _scaled(size: Sequence[int], scale: float) -> list[int]:
    return [max(1, int(side * scale + 0.5)) for side in size]


@torch.no_grad()
def _size_of(pool: nn.Module, channels: int) -> int:
    trial = copy.deepcopy(pool).eval().to("cpu", torch.float32)
    ramp = torch.linspace(0, 1, 16 * channels, device="cpu", dtype=torch.float32)
    pooled = trial([ramp.view(1, channels, 4, 4)], None)
    if pooled.dim() != 2:
        raise ValueError(f"a pool must return (batch, size), but returned {tuple(pooled.shape)}")
    return pooled.shape[1]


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
