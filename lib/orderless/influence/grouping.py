"""From pairs of locations to regions of images."""

from typing import NamedTuple

import torch
from torch import Tensor

from orderless.alpha.probe import tiles
from orderless.influence.geometry import Box, Cells, Grids

RADIUS = 0.15  # the paper's, in coordinates that run from 0 to 1 along each side


class Group(NamedTuple):
    total: float  # of γ over the group's pairs
    pair: tuple[int, int]  # the strongest: a training location and a test location
    train_box: Box  # around the group's locations, from 0 to 1
    test_box: Box


def cell_boxes(grids: Grids, offset: float = 0.0) -> Tensor:
    """(n, 4): each location's (x0, y0, x1, y1) from 0 to 1, by map (h, w) and then row-major.

    These cells tile the image, shifted by `offset` cells. An explanation's `cells` are measured.
    """
    return Cells([tiles((1, 1), grid, offset) for grid in grids], (1, 1)).boxes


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


def _near(cells: Tensor, index: int, radius: float) -> Tensor:
    centres = (cells[:, :2] + cells[:, 2:]) / 2
    return (centres - centres[index]).norm(dim=1) <= radius + 1e-9


def _around(cells: Tensor) -> Box:
    x0, y0, x1, y1 = torch.cat([cells[:, :2].amin(0), cells[:, 2:].amax(0)]).clamp(0, 1).tolist()
    return x0, y0, x1, y1
