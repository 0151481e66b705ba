"""Follow where in the image each entry of a tensor lies.

The pixels' coordinates travel with them: through every reshape, flip, crop and concatenation, into
the patches that a linear layer makes of them, and into a convolution's cells. So a grid is
measured, whatever the order of the tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from orderless.alpha.probe import Edges
from orderless.influence.classifier import operators
from orderless.influence.classifier.tape import Site, Step, mapped, recorded, varies

Grid = tuple[int, int]
SLACK = 1.5  # cells that a map may lack at either end, as after a stride, and still span the image


@dataclass(frozen=True, eq=False)
class Place:
    """`xy` broadcasts to a step's value. It is x + iy from 0 to 1, and 0 for no location."""

    xy: Tensor
    whole: Grid | None = None  # of the map that it was taken from, if it may be only a part
    window: Site | None = None  # the step that laid out these very cells
    carrier: int | None = None  # of a matrix product: the argument whose places it keeps
    _orders: dict[torch.Size, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def _lines(self) -> tuple[Tensor, Tensor]:
        """Each entry's row and column, from 0; and -1 if it has no location."""
        coordinates = self.xy.imag, self.xy.real
        rows, columns = (
            each.round(decimals=7).unique(return_inverse=True)[1] for each in coordinates
        )
        offset = int((self.xy == 0).any())
        return rows - offset, columns - offset

    @cached_property
    def grid(self) -> Grid:
        rows, columns = self._lines
        return int(rows.max()) + 1, int(columns.max()) + 1

    @cached_property
    def cells(self) -> Tensor:
        """Each entry's cell, row-major; and -1 if it has no location."""
        rows, columns = self._lines
        return (rows * self.grid[1] + columns).clamp(min=-1)

    def by_cell(self, shape: torch.Size) -> Tensor:
        """The flat indices of a value's located entries, cell by cell."""
        if shape not in self._orders:
            cells = self.cells.expand(shape).flatten()
            self._orders[shape] = cells.argsort(stable=True)[int((cells < 0).sum()) :].int()
        return self._orders[shape]

    @cached_property
    def is_a_map(self) -> bool:
        """Whether it has every cell of its map, and each as often."""
        if self.whole not in (None, self.grid):
            return False
        counts = self.cells[self.cells >= 0].bincount(minlength=self.grid[0] * self.grid[1])
        return bool(counts.min() == counts.max())

    def edges(self, size: Sequence[int]) -> Edges:
        """Of equal cells around its coordinates, in an image of that size."""
        located = self.xy[self.xy != 0]
        both = []
        for centres, cells, pixels in zip(
            (located.imag, located.real), self.grid, size, strict=True
        ):
            first, last = float(centres.min()), float(centres.max())
            half = (last - first) / (cells - 1) / 2 if cells > 1 else min(first, 1 - first)
            fractions = torch.linspace(first - half, last + half, cells + 1, dtype=torch.float64)
            both.append((fractions * pixels).round(decimals=6))
        return both[0], both[1]

    @cached_property
    def extra_tokens(self) -> tuple[int, Tensor] | None:
        """The axis along which some entries have no location, such as a class token, and which."""
        missing = _compact(self.xy == 0)
        if not missing.any():
            return None
        axis = max(range(missing.dim()), key=missing.size) - missing.dim()
        return axis, missing.movedim(axis, 0).reshape(missing.shape[axis], -1).any(1).nonzero()[
            :, 0
        ]


class Places:
    """For all tapes that have the same steps and shapes. Nothing after step `last` has a place."""

    def __init__(self, steps: list[Step], last: int) -> None:
        self._found: dict[int, Place | None] = {}
        self.origins: dict[int, Tensor] = {}  # for `head`: where a move's entries come from
        # A warp that the image itself steers puts the pixels elsewhere each time.
        warps = [step for step in steps if "grid_sampler" in step.name]
        warps = [step for step in warps if recorded(step.args[0]).shape == steps[0].value.shape]
        self.last = min([last, *(step.number - 1 for step in warps)])
        for step in steps:  # in order, which keeps the recursion shallow
            if step.name in operators.WINDOWS:
                self.traced(step)

    def of(self, step: Step) -> Place | None:
        """None if it has pooled a map, is a part of one, or is unknown: earlier steps decide."""
        place = self.traced(step)
        return place if place and place.is_a_map else None

    def traced(self, step: Step) -> Place | None:
        """None only if no entry is known to have a location."""
        if step.number not in self._found:
            known = step.continuous and step.number <= self.last and step.value.numel()
            place = self._derived(step) if known else None
            self._found[step.number] = place if place and place.xy.any() else None
        return self._found[step.number]

    def _derived(self, step: Step) -> Place | None:
        if step.number == 0:
            return Place(_laid_out(step.value.shape[2:], None))
        if operators.moves(step):
            return self._moved(step)
        if step.operator.part:  # a norm's statistics, say
            return None
        if step.name in operators.WINDOWS:
            return self._of_windows(step)
        if step.name in operators.MATRIX_PRODUCTS:
            return self._of_product(step)
        if operators.is_elementwise(step) or step.name in operators.NORMS | operators.SOFTMAXES:
            return self._inherited(step)
        return None

    def _moved(self, step: Step) -> Place | None:
        sources = list(filter(None, map(self.traced, step.sources)))
        if not sources:
            return None
        xy = _compact(follow(step, self._of_each_entry, torch.complex128))
        return Place(xy, sources[0].whole or sources[0].grid, sources[0].window)

    def _of_each_entry(self, step: Step) -> Tensor:
        place = self.traced(step)
        xy = place.xy if place else torch.zeros((), dtype=torch.complex128)
        return xy.expand(step.value.shape)

    def _of_windows(self, step: Step) -> Place | None:
        source = step.args[0]
        if step.value.dim() != 4 or len(step.value) != 1 or not varies(source):
            return None
        before = self.traced(source)
        if step.value.shape[2:] == (1, 1):
            # One cell is what strides leave of a small image. Any other window has pooled the map.
            if step.name != "convolution":
                return None
            if source.value.shape[2:] == (1, 1):
                return before
            if max(step.args[3]) == 1:
                return None
        return Place(_laid_out(step.value.shape[2:], before), window=step.site)

    def _of_product(self, step: Step) -> Place | None:
        """A row keeps its place, or a patch gets the centre of its pixels."""
        for position, axis in zip(operators.MATRIX_PRODUCTS[step.name], (-1, -2), strict=True):
            factor = step.args[position]
            before = self.traced(factor) if varies(factor) else None
            if before is None:
                continue
            if before.xy.shape[axis] == 1:
                return replace(before, carrier=position)
            patches = Place(_mean_of_located(before.xy, axis), carrier=position)
            if min(patches.grid) > 1:
                return patches
        return None

    def _inherited(self, step: Step) -> Place | None:
        """From the earliest source of its shape, which in a residual sum is the shortcut."""
        shape = step.value.shape
        for source in sorted(step.sources, key=lambda s: (s.value.shape != shape, s.number)):
            if place := self.traced(source):
                widened = place.xy[(None,) * (len(shape) - place.xy.dim())]
                return replace(place, xy=widened, carrier=None)
        return None


def follow(move: Step, labels: Callable[[Step], Tensor], dtype: torch.dtype) -> Tensor:
    """Apply a move to a label for each entry of its sources. Constants get the label 0."""

    def labelled(argument: Any) -> Any:
        if isinstance(argument, Step):
            return labels(argument)
        if isinstance(argument, Tensor) and argument.is_floating_point():
            return torch.zeros(argument.shape, dtype=dtype)
        return argument.cpu() if isinstance(argument, Tensor) else argument

    return move.operator(*mapped(labelled, move.args))


def _mean_of_located(xy: Tensor, axis: int) -> Tensor:
    return xy.sum(axis, keepdim=True) / (xy != 0).sum(axis, keepdim=True).clamp(min=1)


def _laid_out(grid: Sequence[int], source: Place | None) -> Tensor:
    """(1, 1, h, w): equal cells over what the source covers, flipped or transposed as it is."""
    down, across = ((torch.arange(side, dtype=torch.float64) + 0.5) / side for side in grid)
    rows, columns = 1j * down, across + 0j
    if source is not None:
        xy = _mean_of_located(source.xy, 1)[0, 0]
        xy = xy[xy.any(1)][:, xy.any(0)]  # without its padding
        if min(xy.shape) > 1 and xy.all():
            rows, columns = _along(xy[:, 0], down), _along(xy[0], across)
            if bool(rows.real.any()) == bool(columns.real.any()):  # they follow no two axes
                rows, columns = 1j * down, across + 0j
    return (rows[:, None] + columns)[None, None]


def _along(line: Tensor, fractions: Tensor) -> Tensor:
    """The coordinate that changes along a line of cells, at these fractions of its length."""
    change = line[-1] - line[0]
    unit, centres = (1, line.real) if change.real.abs() > change.imag.abs() else (1j, line.imag)
    half = (centres[-1] - centres[0]) / (len(line) - 1) / 2
    ends = torch.stack([centres[0] - half, centres[-1] + half])
    if ends.min() <= 2 * SLACK * half.abs() and ends.max() >= 1 - 2 * SLACK * half.abs():
        ends = (ends > ends.mean()).double()
    return unit * ends[0].lerp(ends[1], fractions) + 0j


def _compact(labels: Tensor) -> Tensor:
    """With length 1 along each axis on which they do not depend."""
    for axis in range(labels.dim()):
        first = labels.narrow(axis, 0, 1)
        if (labels == first).all():
            labels = first
    return labels.clone()
