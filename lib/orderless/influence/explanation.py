"""One explained decision."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from orderless.alpha.probe import tiles
from orderless.influence.geometry import Box, Cells, Grids
from orderless.influence.matching import Heatmaps, Match

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def decided(logits: Tensor) -> Tensor:
    """The class, for logits (..., classes) or a single logit (..., 1)."""
    return (logits[..., 0] > 0).long() if logits.shape[-1] == 1 else logits.argmax(-1)


class _Lazy:
    """A field that may be given as a function, to be called when it is first read."""

    def __init__(self, default: type) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self.name] = value

    def __get__(self, owner: Any, _: Any = None) -> Any:
        if owner is None:  # dataclasses asks for the default
            return self.default
        if callable(value := vars(owner)[self.name]):
            value = vars(owner)[self.name] = value()
        return value


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The amounts of the `reasons`, `rest` and `bias` sum to `score`.

    `influence` and `specific` are (N,), and with `leftover` each sums to `score - bias`, or to a
    `region`'s part of it. `matches` are the paper's view. Like reasons, they are found when read.
    """

    image: Tensor
    grids: Grids
    cell_offset: float
    class_names: list[str]
    logits: Tensor
    target: int
    versus: int | None
    against: bool
    order: str
    bias: float
    influence: Tensor
    specific: Tensor
    matches: Any = _Lazy(list)  # list[Match]
    original: int | None = None  # what the net's own last layer decides, if it was trained
    region: Box | None = None
    cells: Cells | None = None
    reasons: Any = _Lazy(list)  # list[Reason], strongest first
    evidence: Tensor = field(default_factory=lambda: torch.zeros(0))  # of each location
    unlocated: float = 0.0  # the part of the score that belongs to no location
    leftover: float = 0.0  # the part that no training image accounts for
    unfamiliar: Any = _Lazy(bool)  # whether the image is unlike every training image

    @property
    def prediction(self) -> int:
        return int(decided(self.logits))

    @property
    def score(self) -> float:
        """The target's logit, less that of `versus`."""
        if len(self.logits) == 1:
            return float(self.logits[0]) * (2 * self.target - 1)
        rival = 0 if self.versus is None else self.logits[self.versus]
        return float(self.logits[self.target] - rival)

    @property
    def probability(self) -> float:
        """Of the prediction."""
        single = len(self.logits) == 1
        return float(self.logits.abs().sigmoid() if single else self.logits.softmax(0).max())

    @property
    def rest(self) -> float:
        """What the other locations add to the score, with `unlocated`."""
        outside = 1 - sum((each.weights for each in self.reasons), torch.zeros_like(self.evidence))
        return float(outside.cpu().double() @ self.evidence.cpu().double()) + self.unlocated

    @property
    def title(self) -> str:
        side, names = "against" if self.against else "for", self.class_names
        rival = "" if self.versus is None else f" rather than {names[self.versus]}"
        place = "" if self.region is None else " in the region"
        return f"Evidence{place} {side} {names[self.target]}{rival}"

    @property
    def note(self) -> str | None:
        """A caution, if this is not the decision that the original net would have made."""
        if self.original is None or self.original == self.prediction:
            return None
        theirs, ours = self.class_names[self.original], self.class_names[self.prediction]
        return f"The original last layer decides {theirs}; the refitted one decides {ours}."

    def heatmap(self, match: Match | int) -> Heatmaps:
        """Where a match's image has its influence: (H, W) for the training and the test image.

        Each sums to `influence[match.index]`. A number picks one of `matches`.
        """
        chosen = self.matches[match] if isinstance(match, int) else match
        train, test = self._cells_of(chosen), self._cells_of(self)
        return Heatmaps(train.spread(chosen.totals.train), test.spread(chosen.totals.test))

    def _cells_of(self, owner: "Match | Explanation") -> Cells:
        size = owner.image.shape[1:]
        return owner.cells or Cells([tiles(size, g, self.cell_offset) for g in owner.grids], size)

    def plot(
        self, *, heatmaps: bool = False, figure: Any = None, label: int | None = None
    ) -> "Figure":
        """Draw the reasons, on a new figure or a given (sub)figure. `label` is the true class.

        `heatmaps` belong to the paper's view, so they give `plot_matches`.
        """
        from orderless.views.reasons import draw

        if heatmaps:
            return self.plot_matches(heatmaps=True, figure=figure)
        return draw(self, figure, label)

    def plot_matches(self, *, heatmaps: bool = False, figure: Any = None) -> "Figure":
        """Draw the paper's view: the test image amid its `matches`."""
        from orderless.views.matches import draw

        return draw(self, heatmaps, figure)

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            name: getattr(self, name) for name in ("matches", "reasons", "unfamiliar")
        }

    def __repr__(self) -> str:
        from orderless.views import wording

        return wording.printed(self)
