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
    found: list[Tensor] = []
    done = 0
    for images, _ in in_order(photos, 4, job.device):
        maps = net.features(images)
        pieces = [head(maps) for head in heads]
        # Allocated once: small pieces, kept between large temporaries, would fragment the heap.
        found = found or [piece.new_empty(len(photos), *piece.shape[1:]) for piece in pieces]
        for whole, piece in zip(found, pieces, strict=True):
            whole[done : done + len(piece)] = piece
        done += len(images)
        job.report(f"photo {done} of {len(photos)}")
    return found
