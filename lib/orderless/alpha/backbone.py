"""Any timm image model as a function from RGB in [0, 1] to one feature map."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orderless.alpha.probe import Edges, probe_of, tiles

# Constructor options with which timm's transformers take any image size.
ANY_SIZE = {"dynamic_img_size": True, "strict_img_size": False}


def resized(images: Tensor, size: list[int]) -> Tensor:
    if list(images.shape[2:]) == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)


class TimmBackbone(nn.Module):
    """(B, 3, H, W) -> (B, channels, h, w): the features that the model's own head would pool.

    A VGG is cut before its last max pool. `stage` picks an earlier map, by timm's `out_indices`.
    Images are stretched to whole patches, or to the model's one size if it accepts no other.
    """

    mean: Tensor
    std: Tensor
    _stated_offset: float | None = None

    def __init__(self, name: str, *, pretrained: bool = True, stage: int | None = None) -> None:
        import timm

        super().__init__()
        with torch.device("meta"):
            plan: Any = timm.create_model(name, num_classes=0)
        config = plan.pretrained_cfg
        accepted = {
            option
            for kind in type(plan).__mro__
            for option in inspect.signature(kind.__init__).parameters  # type: ignore[misc]
        }
        options: dict[str, Any] = {key: ANY_SIZE[key] for key in ANY_SIZE.keys() & accepted}
        self.native = list(config["input_size"][1:])
        self.patch = None
        if "dynamic_img_size" in options and hasattr(plan.patch_embed, "feat_ratio"):
            self.patch = plan.patch_embed.feat_ratio()
        else:
            options.pop("dynamic_img_size", None)
        self.fixed = config.get("fixed_input_size", False) and not options
        if stage is None:  # a VGG's features end in a pool, and a PiT's are only its class token
            stage = {timm.models.VGG: -2, timm.models.PoolingVisionTransformer: -1}.get(type(plan))
        self.staged = stage is not None
        if self.staged:
            options |= {"features_only": True, "out_indices": (stage,)}
        else:
            options["num_classes"] = 0
        self.model: Any = timm.create_model(name, pretrained=pretrained, **options)
        self.channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(config[statistic]).view(-1, 1, 1))

        with torch.no_grad():
            probe = self.eval()._output(torch.zeros(1, 3, *self.native))
        if probe.dim() < 3 or (probe.dim() == 3 and probe.shape[1] < 4):
            raise ValueError(f"{name} ends in no map of locations; pick one with stage, such as -1")
        self.channels = probe.shape[-1 if probe.dim() == 3 or self.channels_last else 1]
        self.fixed |= probe.dim() == 3 and not self.patch
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        size = self._stretched(images.shape[2:])
        features = self._output((resized(images, size) - self.mean) / self.std)
        if features.dim() == 3:  # patch tokens, after any class and register tokens
            square = math.isqrt(features.shape[1])
            height, width = (side // self.patch if self.patch else square for side in size)
            return features[:, -height * width :].transpose(1, 2).unflatten(2, (height, width))
        return features.permute(0, 3, 1, 2) if self.channels_last else features

    def cell_edges(self, size: Sequence[int], grid: Sequence[int]) -> Edges:
        if self._stated_offset is not None:
            return tiles(size, grid, self._stated_offset)
        seen = self._stretched(size)
        if self.fixed or (self.patch and seen == [self.patch * cells for cells in grid]):
            return tiles(size, grid)
        rows, columns = probe_of(self).edges(self, self.mean, seen, grid)
        return rows * size[0] / seen[0], columns * size[1] / seen[1]

    @property
    def cell_offset(self) -> float:
        """How far, in cells, a location is centred from its tile's middle at the native size."""
        if self._stated_offset is not None or self.patch:
            return self._stated_offset or 0.0
        modes = {module: module.training for module in self.modules()}
        try:  # in training mode the probe would reach the batch norms' statistics
            spacing = probe_of(self).spacing(self.eval(), self.mean, 1, self.native[1])
        finally:
            for module, mode in modes.items():
                module.training = mode
        return spacing[1] / spacing[0] - 0.5 if spacing else 0.0

    @cell_offset.setter
    def cell_offset(self, offset: float) -> None:
        self._stated_offset = offset

    def _stretched(self, size: Sequence[int]) -> list[int]:
        step = self.patch or 1
        return self.native if self.fixed else [step * max(1, (s + step // 2) // step) for s in size]

    def _output(self, x: Tensor) -> Tensor:
        output = self.model(x) if self.staged else self.model.forward_features(x)
        return output if isinstance(output, Tensor) else output[-1]
