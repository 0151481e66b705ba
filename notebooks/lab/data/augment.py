"""Random changes to training images, drawn from torch's generator."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2


def mirrored_and_shifted(images: Tensor) -> Tensor:
    """Mirror each image or not, and shift the whole batch by up to two pixels each way."""
    mirror = (torch.rand(len(images), 1, 1, 1) < 0.5).to(images.device)
    padded = F.pad(torch.where(mirror, images.flip(3), images), (2, 2, 2, 2), mode="reflect")
    top, left = torch.randint(5, (2,)).tolist()
    shifted = padded[..., top : top + images.shape[2], left : left + images.shape[3]]
    return shifted.contiguous(memory_format=torch.channels_last)


def cropped_alike(maps: list[Tensor], fraction: float = 0.75) -> list[Tensor]:
    """Cut one photo's square feature maps, one for each scale, to the same random square."""
    place, crops = torch.rand(2), []
    for each in maps:
        side = round(fraction * each.shape[-1])
        top, left = (place * (each.shape[-1] - side + 1)).long().tolist()
        crops.append(each[..., top : top + side, left : left + side])
    return crops


class MirroredAndCropped(Dataset):
    """Square photos, mirrored or not, and cut to a random square of at least half their area."""

    def __init__(self, photos: Any) -> None:
        self.photos = photos
        crop = v2.RandomResizedCrop(photos.size, scale=(0.5, 1), ratio=(1, 1))
        self.change = v2.Compose([crop, v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.photos[index]
        return self.change(image), label
