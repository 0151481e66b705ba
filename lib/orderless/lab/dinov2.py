"""DINOv2 (Oquab et al.) as a backbone, from its makers' weights for `transformers`."""

from typing import Any

from torch import Tensor, nn
from torchvision.transforms import Normalize


class Dinov2(nn.Module):
    """RGB in [0, 1] -> the patch tokens after the final norm, (B, channels, H // 14, W // 14)."""

    cell_offset = 0.0

    def __init__(self, name: str) -> None:
        from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
        from transformers import Dinov2Model

        super().__init__()
        self.normalize = Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        self.model: Any = Dinov2Model.from_pretrained(name)

    def forward(self, images: Tensor) -> Tensor:
        grid = [side // self.model.config.patch_size for side in images.shape[2:]]
        tokens = self.model(self.normalize(images)).last_hidden_state
        return tokens[:, 1:].mT.unflatten(2, grid)
