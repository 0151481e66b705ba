"""Describe a whole photo set with a frozen backbone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from orderless.alpha import AlphaNet
from orderless.lab.batches import in_order
from orderless.lab.training import Job


@torch.no_grad()
def describe_all(
    job: Job, net: AlphaNet, photos: Any, heads: Sequence[Callable[[list[Tensor]], Tensor]]
) -> list[Tensor]:
    """(photos, size) for each of `heads`, which all pool the maps of one pass through `net`."""
    found: list[list[Tensor]] = []
    for images, _ in in_order(photos, 4, job.device):
        maps = net.features(images)
        found.append([head(maps) for head in heads])
        job.report(f"photo {4 * len(found)} of {len(photos)}")
    return [torch.cat(pieces) for pieces in zip(*found, strict=True)]
