"""The few regions in which an image's evidence gathers."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from orderless.influence.geometry import Box, Cells

# These were chosen on planted marks, in other bird classes than those that we report.
BOX_CELLS = 2.5  # a location sees beyond its cell, so a box is at least this wide
SMALLEST_STEP = 1 / 12  # of the image's mean side: finer cells count as this large
LEVEL = 0.6  # of the highest value; one level for all favours a sharp peak over a broad one
REACH = 1.3  # in cells: a peak's neighbours are the eight around it, though cells be uneven
MOST_OVERLAP = 0.2  # of a box, with an earlier one


class Peak(NamedTuple):
    core: Tensor  # (n,), true for the peak and its neighbours above `LEVEL`
    near: Tensor  # (n,), true for it and all its positive neighbours
    box: Box


def peaks(values: Tensor, cells: Cells, floor: float = 0) -> Iterator[Peak]:
    """The peaks of (n,) above `floor`, highest first.

    No location belongs to two. A box covers at most a quarter of the image, and hides no other.
    """
    remaining = values.cpu().double().clamp(min=0)
    centres = cells.centres
    steps = cells.strides.clamp(min=SMALLEST_STEP * float(cells.sides.prod().sqrt()))
    boxes: list[Tensor] = []
    level = LEVEL * remaining.max()
    while remaining.max() > floor:
        top = int(remaining.argmax())
        near = ((centres - centres[top]).abs() <= REACH * steps[top]).all(1) & (remaining > 0)
        core = near & (remaining >= level.minimum(remaining[top]))
        sides = (BOX_CELLS * steps[top]).minimum(cells.sides / 2)
        middle = remaining[core] @ centres[core] / remaining[core].sum()
        corner = (middle - sides / 2).clamp(min=0).minimum(cells.sides - sides)
        box = torch.cat([corner, corner + sides])
        if all(_overlap(box, other) <= MOST_OVERLAP for other in boxes):
            boxes.append(box)
            remaining[near] = 0
            yield Peak(core, near, tuple(box.tolist()))
        remaining[top] = 0


def _overlap(one: Tensor, other: Tensor) -> float:
    """As a share of the smaller box."""
    shared = (one[2:].minimum(other[2:]) - one[:2].maximum(other[:2])).clamp(min=0).prod()
    return float(shared / min((box[2:] - box[:2]).prod() for box in (one, other)))
