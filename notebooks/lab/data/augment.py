"""Random changes to training images, drawn from torch's generator."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2


def mirrored_and_shifted(images: Tensor) -> Tensor:
    """The images, each mirrored or not, and all shifted alike by up to two pixels each way."""
    count, _, height, width = images.shape
    is_mirrored = torch.rand(count, 1, 1, 1) < 0.5
    mirrored = torch.where(is_mirrored.to(images.device), images.flip(3), images)
    padded = F.pad(mirrored, (2, 2, 2, 2), mode="reflect")
    top, left = torch.randint(5, (2,)).tolist()
    shifted = padded[..., top : top + height, left : left + width]
    return shifted.contiguous(memory_format=torch.channels_last)


def cropped_alike(maps: list[Tensor], fraction: float = 0.75) -> list[Tensor]:
    """One photo's square feature maps, one for each scale, cut to the same random square."""
    place = torch.rand(2)
    crops = []
    for feature_map in maps:
        whole_side = feature_map.shape[-1]
        side = round(fraction * whole_side)
        top, left = (place * (whole_side - side + 1)).long().tolist()
        crops.append(feature_map[..., top : top + side, left : left + side])
    return crops


class MirroredAndCropped(Dataset):
    """Square photos, mirrored or not, and cut to a random square of at least half their area."""

    def __init__(self, photos: Any) -> None:
        self.photos = photos
        crop = v2.RandomResizedCrop(photos.size, scale=(0.5, 1), ratio=(1, 1))
        self.augment = v2.Compose([crop, v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.photos[index]
        return self.augment(image), label
