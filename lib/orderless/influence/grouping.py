"""From pairs of locations to regions of images."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

RADIUS = 0.15  # the paper's, in coordinates that run from 0 to 1 along each side
Box = tuple[float, float, float, float]
Grids = Sequence[tuple[int, int]]


class Group(NamedTuple):
    total: float  # of γ over the group's pairs
    pair: tuple[int, int]  # the strongest: a training location and a test location
    train_box: Box  # around the group's locations, from 0 to 1
    test_box: Box


def cell_boxes(grids: Grids, offset: float = 0.0) -> Tensor:
    """(n, 4): each location's (x0, y0, x1, y1) from 0 to 1, by map (h, w) and then row-major.

    `offset` shifts every box by that many cells along both sides; see `AlphaNet.cell_offset`.
    """
    boxes = []
    for height, width in grids:
        corners = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1).double()
        boxes.append(
            (torch.cat([corners, corners + 1], 1) + offset) / torch.tensor([width, height] * 2)
        )
    return torch.cat(boxes)


def share_inside(cells: Tensor, region: Box, shape: Sequence[int]) -> Tensor:
    """(n,): how much of each cell's visible part lies in a box, in pixels of an image (3, H, W)."""
    sides, box = torch.tensor([shape[2], shape[1]]), torch.as_tensor(region).double()
    if box.shape == (4,):
        low, high = (cells.clamp(0, 1).view(-1, 2, 2) * sides).unbind(1)
        overlap = (high.minimum(box[2:]) - low.maximum(box[:2])).clamp(min=0).prod(1)
        if overlap.sum() > 0:
            return overlap / (high - low).prod(1)
    raise ValueError(
        f"region={region!r} must be a box (x0, y0, x1, y1) that covers some location of the "
        f"image, which is {shape[2]} pixels wide and {shape[1]} high"
    )


def strongest_group(
    gamma: Tensor, train_cells: Tensor, test_cells: Tensor, radius: float = RADIUS
) -> Group:
    """The largest entry of γ (n, ñ), with the pairs whose two ends both lie within `radius` of it.

    >>> cells = cell_boxes([(1, 10)])
    >>> strongest_group(torch.diag(torch.arange(10.0)), cells, cells)[:3]
    (17.0, (9, 9), (0.8, 0.0, 1.0, 1.0))
    """
    if gamma.shape != (len(train_cells), len(test_cells)):
        counts = f"{len(train_cells)} and {len(test_cells)}"
        raise ValueError(f"gamma is {tuple(gamma.shape)}, but the images have {counts} locations")
    i, j = divmod(int(gamma.argmax()), gamma.shape[1])
    rows, columns = _near(train_cells, i, radius), _near(test_cells, j, radius)
    total = float(gamma[rows][:, columns].sum())
    return Group(total, (i, j), _around(train_cells[rows]), _around(test_cells[columns]))


def spread(values: Tensor, grids: Grids, size: Sequence[int], offset: float) -> Tensor:
    """A value per location as an image (H, W) with the same sum: each fills its cell evenly."""
    layers = []
    for own, grid in zip(values.split([h * w for h, w in grids]), grids, strict=True):
        rows, columns = _overlaps(grid, size, offset, values)
        layers.append(rows @ own.view(grid) @ columns.T)
    return torch.stack(layers).sum(0)


def coverage(masks: Tensor, grids: Grids, offset: float) -> Tensor:
    """(P, n): the mean of each mask (P, H, W) over each location's cell."""
    sides = (_overlaps(grid, masks.shape[1:], offset, masks) for grid in grids)
    return torch.cat([(rows.T @ masks @ columns).flatten(1) for rows, columns in sides], 1)


def _overlaps(
    grid: Sequence[int], size: Sequence[int], offset: float, like: Tensor
) -> Iterator[Tensor]:
    """For each side, (pixels, cells): the fraction of a cell that lies in a pixel."""
    for cells, pixels in zip(grid, size, strict=True):
        edges = torch.linspace(0, cells, pixels + 1, dtype=torch.float64)
        covered = (edges[:, None] - offset - torch.arange(cells)).clamp(0, 1).diff(dim=0)
        yield (covered / covered.sum(0)).to(like)


def _near(cells: Tensor, index: int, radius: float) -> Tensor:
    centres = (cells[:, :2] + cells[:, 2:]) / 2
    return (centres - centres[index]).norm(dim=1) <= radius + 1e-9


def _around(cells: Tensor) -> Box:
    x0, y0, x1, y1 = torch.cat([cells[:, :2].amin(0), cells[:, 2:].amax(0)]).clamp(0, 1).tolist()
    return x0, y0, x1, y1
