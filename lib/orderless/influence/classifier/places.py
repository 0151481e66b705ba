"""Follow where in the image each entry of a tensor lies.

A convolution or a pooling window lays out a grid, and so do the pixels. From there the coordinates
travel with the entries: through every reshape, roll and concatenation, and into the patches that a
linear layer makes of them. So a grid is measured, whatever the order of the tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from orderless.influence.classifier import operators
from orderless.influence.classifier.tape import Step, mapped, varies


@dataclass(frozen=True, eq=False)
class Place:
    """`xy` broadcasts to a step's value. It is x + iy from 0 to 1, and 0 for no location."""

    xy: Tensor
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
    def grid(self) -> tuple[int, int]:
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
    def fills_its_grid(self) -> bool:
        counts = self.cells[self.cells >= 0].bincount(minlength=self.grid[0] * self.grid[1])
        return bool(counts.min() == counts.max())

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

    def __init__(self, last: int) -> None:
        self.last = last
        self._found: dict[int, Place | None] = {}
        self.origins: dict[int, Tensor] = {}  # for `head`: where a move's entries come from

    def of(self, step: Step) -> Place | None:
        """None if it has pooled the locations, or if we cannot tell. Then earlier steps decide."""
        if step.number not in self._found:
            known = step.continuous and step.number <= self.last and step.value.numel()
            place = self._derived(step) if known else None
            self._found[step.number] = place if place and place.xy.any() else None
        return self._found[step.number]

    def _derived(self, step: Step) -> Place | None:
        if step.number == 0:
            return _laid_out(step.value)
        if operators.moves(step):
            return Place(_compact(follow(step, self._of_each_entry, torch.complex128)))
        if step.operator.part:  # a norm's statistics, say
            return None
        if step.name in operators.WINDOWS:
            return self._of_windows(step)
        if step.name in operators.MATRIX_PRODUCTS:
            return self._of_product(step)
        if operators.is_elementwise(step) or step.name in operators.NORMS | operators.SOFTMAXES:
            return self._inherited(step)
        return None

    def _of_each_entry(self, step: Step) -> Tensor:
        place = self.of(step)
        xy = place.xy if place else torch.zeros((), dtype=torch.complex128)
        return xy.expand(step.value.shape).contiguous()

    def _of_windows(self, step: Step) -> Place | None:
        if step.value.dim() != 4 or len(step.value) != 1 or not varies(step.args[0]):
            return None
        if step.value.shape[2:] != (1, 1):
            return _laid_out(step.value)
        # One cell is what strides leave of a small image. Any other window has pooled the map.
        source = step.args[0]
        if step.name != "convolution":
            return None
        if source.value.shape[2:] == (1, 1):
            return self.of(source)
        return _laid_out(step.value) if max(step.args[3]) > 1 else None

    def _of_product(self, step: Step) -> Place | None:
        """A row keeps its place, or a patch gets the centre of its pixels."""
        for position, axis in zip(operators.MATRIX_PRODUCTS[step.name], (-1, -2), strict=True):
            factor = step.args[position]
            before = self.of(factor) if varies(factor) else None
            if before is None:
                continue
            count = (before.xy != 0).sum(axis, keepdim=True).clamp(min=1)
            after = Place(before.xy.sum(axis, keepdim=True) / count, position)
            if before.xy.shape[axis] == 1 or min(after.grid) > 1:
                return after
        return None

    def _inherited(self, step: Step) -> Place | None:
        """From the earliest source of its shape, which in a residual sum is the shortcut."""
        shape = step.value.shape
        for source in sorted(step.sources, key=lambda s: (s.value.shape != shape, s.number)):
            if place := self.of(source):
                return Place(place.xy[(None,) * (len(shape) - place.xy.dim())])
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


def _laid_out(maps: Tensor) -> Place:
    ys, xs = ((torch.arange(side, dtype=torch.float64) + 0.5) / side for side in maps.shape[2:])
    return Place((xs + 1j * ys[:, None])[None, None])


def _compact(labels: Tensor) -> Tensor:
    """With length 1 along each axis on which they do not depend."""
    for axis in range(labels.dim()):
        first = labels.narrow(axis, 0, 1)
        if (labels == first).all():
            labels = first
    return labels.clone()
