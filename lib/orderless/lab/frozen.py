"""A pretrained backbone whose feature maps are kept on disk, for all notebooks to share."""

from functools import cache

import joblib
import numpy as np
import torch
from torch import Tensor, nn

from orderless.alpha.backbone import TimmBackbone
from orderless.lab.paths import cache_folder


class FrozenBackbone(nn.Module):
    """`TimmBackbone` without gradients. Its weights load when first needed.

    Maps are filed under the pixels themselves, so a changed image never meets a stale one.
    """

    def __init__(self, name: str, stage: int | None = None) -> None:
        super().__init__()
        self.name, self.stage = name, stage

    def forward(self, images: Tensor) -> Tensor:
        memory = joblib.Memory(cache_folder(), compress=1, verbose=0)
        lookup = memory.cache(_feature_map, ignore=["device"])
        pixels = images.detach().cpu().float().contiguous().numpy()
        maps = [lookup(self.name, self.stage, each, images.device) for each in pixels]
        return torch.from_numpy(np.stack(maps)).to(images)

    @property
    def cell_offset(self) -> float:
        return _model(self.name, self.stage, torch.device("cpu")).cell_offset

    def extra_repr(self) -> str:
        return self.name + ("" if self.stage is None else f", stage={self.stage}")


def _feature_map(name: str, stage: int | None, rgb: np.ndarray, device: torch.device) -> np.ndarray:
    image = torch.from_numpy(rgb)[None].to(device, memory_format=torch.channels_last)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return _model(name, stage, device)(image)[0].cpu().numpy()


@cache
def _model(name: str, stage: int | None, device: torch.device) -> TimmBackbone:
    with torch.random.fork_rng(devices=[]):  # or a run would depend on what is already cached
        model = TimmBackbone(name, stage=stage).eval()
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
