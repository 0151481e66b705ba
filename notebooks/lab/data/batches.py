"""Batches on a device, from images in memory or photos on disk."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lab.data.in_memory import Images
from orderless.influence.describing import LOADERS


def batches(
    data: Any, indices: Sequence[Tensor], device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Channels-last images and their labels, for each tensor of indices."""
    if isinstance(data, Images):
        yield from map(data.to(device).batch, indices)
        return
    # Only a GPU outruns the decoding of photos.
    workers = min(LOADERS, os.cpu_count() or 1) if device.type == "cuda" else 0
    lists = [each.tolist() for each in indices]
    for images, labels in DataLoader(data, batch_sampler=lists, num_workers=workers):
        yield images.to(device, memory_format=torch.channels_last), labels.to(device)
