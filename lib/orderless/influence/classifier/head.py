"""The steps from a model's feature maps to its descriptor, as a function of the locations.

Walking back from the descriptor, a feature map is the first tensor on each path whose entries have
a place. A class token has none, so the walk follows it through every block, and ends at the values
that the patches hand to it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orderless.influence.classifier import gates, operators
from orderless.influence.classifier.places import Grid, Place, Places, follow
from orderless.influence.classifier.tape import Site, Step, leaves, mapped, recorded, varies


@dataclass(frozen=True)
class Slot:
    """Stands for the result of an instruction. The first holds the locations' shares."""

    number: int


class Instruction(NamedTuple):
    function: Callable[..., Tensor]
    args: Sequence[Any]
    origin: str = ""  # the step that it repeats, if that might not be affine


class FeatureMap(NamedTuple):
    value: Tensor
    place: Place
    site: Site

    def by_location(self) -> Tensor:
        """(n, channels), row-major."""
        order = self.place.by_cell(self.value.shape)
        rows, columns = self.place.grid
        return self.value.flatten()[order].view(rows * columns, -1)


class UnexplainableError(ValueError):
    """Its text names the step at fault."""


class Head:
    """`head(shares)` gives the `outputs`, with each location's features scaled by its share.

    At shares of 1 those are the recorded values. With the gates held they are affine in the shares,
    so the derivative by a location's share is its term. It keeps no step of the tape.
    """

    def __init__(self, outputs: list[Step], places: Places) -> None:
        compiler = _Compiler(places)
        self.outputs = compiler.compile(outputs)
        self.program = compiler.program
        self.maps = compiler.maps  # by grid, each list in the order of the model
        self.locations = sum(rows * columns for rows, columns in self.maps)

    def __call__(self, shares: Tensor, *, check: bool = False) -> list[Tensor]:
        values = [shares]

        def filled(argument: Any) -> Any:
            return values[argument.number] if isinstance(argument, Slot) else argument

        for function, args, origin in self.program:
            given = mapped(filled, args)
            if check and origin:
                _check_affine(function, given, origin)
            values.append(function(*given))
        return mapped(filled, self.outputs)


def _check_affine(function: Callable[..., Tensor], args: Sequence[Any], origin: str) -> None:
    try:
        affine = gates.is_affine(function, args)
    except RuntimeError as error:
        raise UnexplainableError(f"{origin} cannot be differentiated twice ({error})") from error
    if not affine:
        raise UnexplainableError(f"{origin} is not linear, and has no gate that could be held")


class _Compiler:
    """Of a tensor with patches and a class token, it repeats only the token's part."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self.program: list[Instruction] = []
        self.maps: dict[Grid, list[FeatureMap]] = {}
        self._slots: dict[Step, Any] = {}
        self._cuts: dict[Step, Slot] = {}

    def compile(self, outputs: list[Step]) -> list[Any]:
        needed, waiting = set(), list(outputs)
        while waiting:
            step = waiting.pop()
            if step not in needed and not self._is_all_located(step):
                needed.add(step)
                held = gates.held_arguments(step)
                free = [arg for position, arg in enumerate(step.args) if position not in held]
                waiting += filter(varies, leaves(free))
        for step in sorted(needed, key=lambda each: each.number):
            self._slots[step] = self._move(step) if self._picks(step) else self._compute(step)
        return [self._whole(step) for step in outputs]

    def _emit(self, function: Callable[..., Tensor], *args: Any, origin: str = "") -> Slot:
        self.program.append(Instruction(function, mapped(_fit_for_autograd, args), origin))
        return Slot(len(self.program))

    def _is_all_located(self, step: Step) -> bool:
        place = self.places.of(step)
        return place is not None and place.extra_tokens is None

    def _picks(self, step: Step) -> bool:
        """Whether it is a move whose located entries, if it has any, stay in a whole map."""
        takes_a_part = self.places.traced(step) is not self.places.of(step)
        return operators.moves(step) and not takes_a_part and any(map(self.places.of, step.sources))

    def _unlocated(self, step: Step, entries: Tensor) -> Tensor:
        """The part of a tensor of this step's shape that has no location."""
        place = self.places.of(step)
        if place is None:
            return entries
        if place.extra_tokens is None:
            return entries.new_empty(0)
        return _tokens(entries, *place.extra_tokens)

    def _compute(self, step: Step) -> Slot:
        place, held = self.places.of(step), gates.held_arguments(step)
        args = []
        for position, argument in enumerate(step.args):
            if position in held:
                argument = mapped(recorded, argument)
            is_factor = position in operators.MATRIX_PRODUCTS.get(step.name, ())
            if place is None or (is_factor and position != place.carrier):
                args.append(mapped(self._whole, argument))
            else:
                args.append(self._beside_the_tokens(place, argument))
        origin = "" if step.name in gates.SELF_WEIGHTING else str(step)
        return self._emit(gates.with_gates_held(step), *args, origin=origin)

    def _beside_the_tokens(self, place: Place, argument: Any) -> Any:
        """What an argument adds to the extra tokens of a result that has this place."""
        assert place.extra_tokens is not None
        axis, tokens = place.extra_tokens
        value = recorded(argument)
        spans = isinstance(value, Tensor) and value.dim() >= -axis and value.shape[axis] > 1
        if not varies(argument):
            return _tokens(value, axis, tokens) if spans else value
        if argument in self._slots and self.places.of(argument):
            return self._slots[argument]
        whole = self._whole(argument)
        return self._emit(_tokens, whole, axis, tokens) if spans else whole

    def _whole(self, argument: Any) -> Any:
        """All of an argument. If it has located entries, it is a feature map."""
        if not varies(argument):
            return recorded(argument)
        place = self.places.of(argument)
        if place is None:
            return self._slots[argument]
        if argument not in self._cuts:
            self._cuts[argument] = self._cut(argument, place)
        return self._cuts[argument]

    def _cut(self, step: Step, place: Place) -> Slot:
        self.maps.setdefault(place.grid, []).append(FeatureMap(step.value, place, step.site))
        earlier = [*self.maps][: [*self.maps].index(place.grid)]
        cells = place.cells.clamp(min=0) + sum(rows * columns for rows, columns in earlier)
        scaled = self._emit(_scaled_by_cell, step.value.detach(), Slot(0), cells)
        if place.extra_tokens is None:
            return scaled
        axis, tokens = place.extra_tokens
        tokens = tokens.to(step.value.device)
        return self._emit(torch.index_copy, scaled, axis, tokens, self._slots[step])

    def _move(self, step: Step) -> Slot:
        """Pick the result's unlocated entries out of those of its sources, or of the constants."""
        sources = [source for source in dict.fromkeys(step.sources) if source in self._slots]
        constants = self._unlocated(step, step.value.detach())
        if step.number not in self.places.origins:
            self.places.origins[step.number] = self._origins(step, sources)
        parts = [self._slots[source] for source in sources]
        return self._emit(partial(_picked, self.places.origins[step.number]), constants, *parts)

    def _origins(self, step: Step, sources: list[Step]) -> Tensor:
        """For each unlocated entry, its index among those of `sources` from 1; or 0."""
        entries = {each: _counting(each.value) for each in step.sources}
        kept = {each: self._unlocated(each, entries[each]).flatten() for each in sources}
        starts = accumulate((len(indices) for indices in kept.values()), initial=1)
        labels = {each: torch.zeros_like(indices) for each, indices in entries.items()}
        for (source, indices), start in zip(kept.items(), starts, strict=False):
            labels[source].view(-1)[indices] = start + torch.arange(len(indices))
        return self._unlocated(step, follow(step, labels.__getitem__, torch.int64)).clone()


def _fit_for_autograd(argument: Any) -> Any:
    return (
        argument.clone() if isinstance(argument, Tensor) and argument.is_inference() else argument
    )


def _counting(like: Tensor) -> Tensor:
    return torch.arange(like.numel()).view(like.shape)


def _tokens(x: Tensor, axis: int, tokens: Tensor) -> Tensor:
    return x.index_select(axis, tokens.to(x.device))


def _scaled_by_cell(features: Tensor, shares: Tensor, cells: Tensor) -> Tensor:
    return features * shares[cells].to(features.dtype)


def _picked(origins: Tensor, constants: Tensor, *parts: Tensor) -> Tensor:
    entries = torch.cat([constants.new_zeros(1), *(part.flatten() for part in parts)])
    return entries[origins].where(origins.to(entries.device) > 0, constants)
