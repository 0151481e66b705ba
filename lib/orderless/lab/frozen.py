"""A pretrained backbone whose feature maps are kept on disk, for all notebooks to share."""

from functools import cache
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor, nn

from orderless.alpha.backbone import TimmBackbone
from orderless.lab.dinov2 import Dinov2
from orderless.lab.paths import cache_folder
from orderless.lab.training import mixed_precision

# Known in advance, so that stored results can be found without loading any weights.
CHANNELS = {
    "resnet18.a1_in1k": 512,
    "resnet50.a1_in1k": 2048,
    "vgg11.tv_in1k": 512,
    "vgg16.tv_in1k": 512,
    "facebook/dinov2-small": 384,
}


class FrozenBackbone(nn.Module):
    """`TimmBackbone` without gradients. Its weights load when first needed.

    Maps are filed under the pixels themselves, so a changed image never meets a stale one; `keep`
    says whether to file them at all. `mixed` computes them in bfloat16 where that is faster.
    """

    def __init__(
        self, name: str, stage: int | None = None, *, mixed: bool = False, keep: bool = True
    ) -> None:
        super().__init__()
        self.name, self.stage, self.mixed, self.keep = name, stage, mixed, keep

    def forward(self, images: Tensor) -> Tensor:
        memory = joblib.Memory(cache_folder() if self.keep else None, compress=1, verbose=0)
        lookup = memory.cache(_feature_map, ignore=["device"])
        pixels = images.detach().cpu().float().contiguous().numpy()
        maps = [lookup(self.name, self.stage, self.mixed, each, images.device) for each in pixels]
        return torch.from_numpy(np.stack(maps)).to(images)

    @property
    def cell_offset(self) -> float:
        return _model(self.name, self.stage, torch.device("cpu")).cell_offset

    def extra_repr(self) -> str:
        stage = "" if self.stage is None else f", stage={self.stage}"
        return self.name + stage + (", mixed precision" if self.mixed else "")


def _feature_map(
    name: str, stage: int | None, mixed: bool, rgb: np.ndarray, device: torch.device
) -> np.ndarray:
    image = torch.from_numpy(rgb)[None].to(device, memory_format=torch.channels_last)
    plain = torch.autocast(device.type, enabled=False)
    with torch.no_grad(), mixed_precision(device, cpu_too=True) if mixed else plain:
        return _model(name, stage, device)(image)[0].float().cpu().numpy()


@cache
def _model(name: str, stage: int | None, device: torch.device) -> Any:
    with torch.random.fork_rng(devices=[]):  # or a run would depend on what is already cached
        model: Any = Dinov2(name) if "dinov2-" in name else TimmBackbone(name, stage=stage)
    return model.eval().to(device, memory_format=torch.channels_last)
