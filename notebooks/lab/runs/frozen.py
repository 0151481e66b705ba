"""A pretrained backbone whose feature maps are kept on disk, for all notebooks to share."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms import Normalize

from lab.paths import cache_folder
from lab.runs.code import digest
from lab.runs.training import has_bfloat16, mixed_precision
from orderless.alpha import AlphaNet, TimmBackbone
from orderless.alpha.probe import Edges
from orderless.influence import describe_all

# Known in advance, so that stored results can be found without loading any weights.
CHANNELS = {
    "resnet18.a1_in1k": 512,
    "resnet50.a1_in1k": 2048,
    "vgg11.tv_in1k": 512,
    "vgg16.tv_in1k": 512,
    "vit_small_patch14_dinov2.lvd142m": 384,
    "convnext_tiny.fb_in22k": 768,
}
# The stage that ends the backbone, and how many of its last layers make its last block.
LAST_BLOCKS = {"resnet18.a1_in1k": (-1, 1), "vgg16.tv_in1k": (-2, 6)}
TRUNK = 99  # as a stage: everything before the last block


class FrozenBackbone(nn.Module):
    """`TimmBackbone` without gradients. Its weights load when first needed.

    Maps are filed under the pixels themselves and the backbone's code, so a change to either never
    meets a stale one; `keep` says whether to file them at all. `mixed` computes them in bfloat16
    where that is faster.
    """

    def __init__(
        self, name: str, stage: int | None = None, *, mixed: bool = False, keep: bool = True
    ) -> None:
        super().__init__()
        self.name, self.stage, self.mixed, self.keep = name, stage, mixed, keep

    def forward(self, images: Tensor) -> Tensor:
        lookup = _lookup(cache_folder() if self.keep else None)
        pixels = images.detach().cpu().float().contiguous().numpy()
        mixed = self.mixed and has_bfloat16(images.device)
        code = _backbone_code()
        maps = [lookup(self.name, self.stage, mixed, rgb, images.device, code) for rgb in pixels]
        return torch.from_numpy(np.stack(maps)).to(images)

    def cell_edges(self, size: Sequence[int], grid: Sequence[int]) -> Edges:
        return self._geometry().cell_edges(size, grid)

    @property
    def cell_offset(self) -> float:
        return self._geometry().cell_offset

    def _geometry(self) -> Any:
        """A trunk has no geometry of its own, but a VGG's last block keeps its grid."""
        return _model(self.name, None if self.stage == TRUNK else self.stage, torch.device("cpu"))

    def extra_repr(self) -> str:
        stage = "" if self.stage is None else f", stage={self.stage}"
        return self.name + stage + (", mixed precision" if self.mixed else "")


class LastBlock(nn.Module):
    """A backbone that learns in its last block alone. The maps that enter it are kept on disk."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.trunk, self.block = FrozenBackbone(name, TRUNK, mixed=True), _halves(name)[1]

    def forward(self, images: Tensor) -> Tensor:
        return self.block(self.trunk(images))

    def cell_edges(self, size: Sequence[int], grid: Sequence[int]) -> Edges:
        return self.trunk.cell_edges(size, grid)


def trainable(name: str, last_block: bool, device: torch.device) -> nn.Module:
    backbone: Any = LastBlock(name) if last_block else TimmBackbone(name)
    return backbone.to(device, memory_format=torch.channels_last)


def by_each_head(
    net: AlphaNet,
    photos: Any,
    heads: Sequence[Callable[[list[Tensor]], Tensor]],
    device: torch.device,
) -> tuple[Tensor, ...]:
    """(photos, size) for each of `heads`, which all pool the maps of one pass through `net`."""
    sizes: list[int] = []

    def side_by_side(images: Tensor) -> Tensor:
        with mixed_precision(device, cpu_too=True):  # for a last block; a frozen one has its own
            maps = net.features(images)
        pieces = [head(maps) for head in heads]
        sizes[:] = [piece.shape[1] for piece in pieces]
        return torch.cat(pieces, 1)

    return describe_all(side_by_side, photos, device=device, progress=True).split(sizes, 1)


@cache  # each new wrapper rereads this file, and wipes the folder if a pull has changed it since
def _lookup(folder: Path | None) -> Any:
    return joblib.Memory(folder, compress=1, verbose=0).cache(_feature_map, ignore=["device"])


@cache
def _backbone_code() -> str:
    return digest(TimmBackbone, _halves)


def _feature_map(
    name: str, stage: int | None, mixed: bool, rgb: np.ndarray, device: torch.device, code: str
) -> np.ndarray:
    """(channels, height, width). `code` is only there to be part of the cache's key."""
    image = torch.from_numpy(rgb)[None].to(device, memory_format=torch.channels_last)
    plain = torch.autocast(device.type, enabled=False)
    with torch.no_grad(), mixed_precision(device, cpu_too=True) if mixed else plain:
        return _model(name, stage, device)(image)[0].float().cpu().numpy()


@cache
def _model(name: str, stage: int | None, device: torch.device) -> Any:
    with torch.random.fork_rng(devices=[]):  # or a run would depend on what is already cached
        model: Any = _halves(name)[0] if stage == TRUNK else TimmBackbone(name, stage=stage)
    return model.eval().to(device, memory_format=torch.channels_last)


def _halves(name: str) -> tuple[nn.Sequential, nn.Sequential]:
    stage, count = LAST_BLOCKS[name]
    whole = TimmBackbone(name, stage=stage)
    layers = [Normalize(whole.mean.flatten(), whole.std.flatten()), *whole.model.children()]
    return nn.Sequential(*layers[:-count]), nn.Sequential(*layers[-count:])
