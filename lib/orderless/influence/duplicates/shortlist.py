"""Pairs of pictures that may be copies, and roughly how one lies on the other.

A signature is the coarse pattern of a grey thumbnail. A copy, turned back, has nearly the signature
of one of a few views of its original.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.influence.duplicates.align import warped

THUMBNAIL = 32
CELLS = 8  # along each side of a signature
NEIGHBOURS = 5  # the pairs that each picture puts forward
ROUGHLY_ALIKE = 0.75  # the cosine of two signatures from which a pair is worth aligning
BLOCK = 4096  # pictures at a time
VIEWS = [  # width, height, x, y and degrees; a copy between them is near enough to one
    (1, 1, 0, 0, 0),
    (1, 1, 0, 0, 10),
    (1, 1, 0, 0, -10),
    (0.85, 0.85, 0, 0, 0),
    (0.72, 0.72, 0, 0, 0),
    (0.72, 1, 0, 0, 0),
    (1, 0.72, 0, 0, 0),
    *((0.85, 0.85, x, y, 0) for x in (-0.13, 0.13) for y in (-0.13, 0.13)),
    *((0.8, 0.8, x, y, 0) for x, y in [(0.12, 0), (-0.12, 0), (0, 0.12), (0, -0.12)]),
]


class Shortlist:
    """An index of grey `thumbnails` (N, 1, 32, 32), each in its eight orientations."""

    def __init__(self, thumbnails: Tensor) -> None:
        from usearch.index import Index

        self.thumbnails = thumbnails
        self.keys = torch.arange(len(thumbnails) * len(_turns())).view(len(thumbnails), -1)
        self.index = Index(
            ndim=CELLS**2, dtype="i8", connectivity=12, expansion_add=32, expansion_search=32
        )
        for block in torch.arange(len(thumbnails)).split(BLOCK):
            signatures = _signatures(thumbnails[block], _turns()).flatten(0, 1)
            # Several threads would build another index each time, and a split must be repeatable.
            self.index.add(self.keys[block].flatten().numpy(), signatures.numpy(), threads=1)

    def pairs(self, pictures: Tensor) -> Tensor:
        """(P, 2): each of `pictures` with the few others most like it, the lower index first."""
        signatures = _signatures(self.thumbnails[pictures], _views()).flatten(0, 1)
        found = self.index.search(signatures.numpy(), NEIGHBOURS, threads=torch.get_num_threads())
        keys = torch.from_numpy(found.keys.astype("int64")).view(len(pictures), -1)
        others = keys // len(_turns())
        cosines = 1 - torch.from_numpy(found.distances).view_as(others).nan_to_num(2)
        cosines[others == pictures[:, None]] = -1
        pairs = []
        for _ in range(NEIGHBOURS):
            cosine, best = cosines.max(1)
            other = others[range(len(pictures)), best]
            pairs.append(torch.stack([pictures, other], 1)[cosine >= ROUGHLY_ALIKE])
            cosines[others == other[:, None]] = -1
        return torch.cat(pairs).sort(1).values

    def remove(self, pictures: Tensor) -> None:
        if len(pictures):
            self.index.remove(self.keys[pictures].flatten().numpy())


def rough_warps(copies: Tensor, originals: Tensor) -> tuple[Tensor, Tensor]:
    """The best cosine (B,) of each pair of thumbnails, and its warp (B, 2, 3) to the original."""
    cosines = _signatures(copies, _turns()) @ _signatures(originals, _views()).mT
    cosine, best = cosines.flatten(1).max(1)
    turn = _turns()[best // len(VIEWS)]
    view = _views()[best % len(VIEWS)]
    return cosine, (view @ turn.mT)[:, :2]


def _signatures(thumbnails: Tensor, warps: Tensor) -> Tensor:
    """(N, warps, CELLS²), of unit length."""
    patterns = thumbnails.flatten(1).float() @ _projection(warps)
    return F.normalize(patterns.view(len(thumbnails), len(warps), CELLS**2), dim=2)


@cache
def _projection(warps: Tensor) -> Tensor:
    """(pixels, warps × CELLS²). Every step of a signature is linear, so one matrix holds them."""
    pixels = torch.eye(THUMBNAIL**2).float().view(1, -1, THUMBNAIL, THUMBNAIL)
    centres = (torch.arange(CELLS) + 0.5) * 2 / CELLS - 1
    disc = (1.1 - centres**2 - centres[:, None] ** 2).clamp(min=0).sqrt()
    columns = []
    for warp in warps:
        seen, _ = warped(pixels, warp[None, :2])
        cells = F.interpolate(seen, CELLS, mode="bilinear", antialias=True)[0]
        # Without the mean around each cell, all skies above all grounds would be alike.
        detail = cells - F.avg_pool2d(cells, 5, stride=1, padding=2, count_include_pad=False)
        columns.append((detail * disc).flatten(1))
    return torch.cat(columns, 1).float()


@cache
def _views() -> Tensor:
    """(views, 3, 3)."""
    return torch.stack([_warp(*view) for view in VIEWS])


@cache
def _turns() -> Tensor:
    """(8, 3, 3): the four quarter turns, and their mirror images."""
    turns = torch.stack([_warp(1, 1, 0, 0, degrees) for degrees in range(0, 360, 90)])
    return torch.cat([turns, turns * torch.tensor([-1, 1, 1])])


def _warp(width: float, height: float, x: float, y: float, degrees: float) -> Tensor:
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    rows = [[width * cos, -height * sin, x], [width * sin, height * cos, y], [0, 0, 1]]
    return torch.tensor(rows).float()
