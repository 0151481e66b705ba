"""Any timm image model as a function from RGB in [0, 1] to one feature map."""

import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
    `cell_offset` says how far, in cells, a location's view is centred from the middle of its cell.
    """

    mean: Tensor
    std: Tensor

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

        with torch.no_grad(), _strided_layers(self.model) as strided:
            probe = self.eval()._output(torch.zeros(1, 3, *self.native))
        if probe.dim() < 3 or (probe.dim() == 3 and probe.shape[1] < 4):
            raise ValueError(f"{name} ends in no map of locations; pick one with stage, such as -1")
        self.cell_offset = _cell_offset(strided)
        self.channels = probe.shape[-1 if probe.dim() == 3 or self.channels_last else 1]
        self.fixed |= probe.dim() == 3 and not self.patch
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        step = self.patch or 1
        grid = [max(1, (side + step // 2) // step) for side in images.shape[2:]]
        size = self.native if self.fixed else [count * step for count in grid]
        features = self._output((resized(images, size) - self.mean) / self.std)
        if features.dim() == 3:  # patch tokens, after any class and register tokens
            height, width = grid if self.patch else [math.isqrt(features.shape[1])] * 2
            return features[:, -height * width :].mT.unflatten(2, (height, width))
        return features.permute(0, 3, 1, 2) if self.channels_last else features

    def _output(self, x: Tensor) -> Tensor:
        output = self.model(x) if self.staged else self.model.forward_features(x)
        return output if isinstance(output, Tensor) else output[-1]


@contextmanager
def _strided_layers(model: nn.Module) -> Iterator[dict[int, Any]]:
    """Collect the first layer that shrinks the map to each new, smaller width."""
    found: dict[int, Any] = {}

    def note(layer: nn.Module, _: Any, output: Tensor) -> None:
        if _last(layer.stride) > 1 and output.shape[-1] < min(found, default=math.inf):
            found[output.shape[-1]] = layer

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d):
                hooks.enter_context(layer.register_forward_hook(note))
        yield found


def _cell_offset(strided: dict[int, Any]) -> float:
    """A padded 3×3 layer of stride 2 centres on the first of its two pixels, not between them.

    In a ResNet this adds up to nearly half a cell, up and to the left.
    """
    offset = 0.0
    for layer in strided.values():
        size, stride, padding = map(_last, (layer.kernel_size, layer.stride, layer.padding))
        # Without padding of its own, a layer is centred or is padded by its caller.
        offset = (offset + ((size - stride) / 2 - padding if padding or size == 1 else 0)) / stride
    return max(-0.5, min(0.5, offset))


def _last(value: Any) -> int:
    return value[-1] if isinstance(value, tuple | list) else value
