"""One explained decision."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from orderless.alpha.probe import tiles
from orderless.influence.geometry import Box, Cells, Grids
from orderless.influence.matching import Heatmaps, Match

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """`influence` and `specific` are (N,), and each sums to `score - bias`.

    With a `region`, they sum to that region's part of it.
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
    matches: list[Match]
    original: int | None  # what the net's own last layer decides; None if it was never trained
    region: Box | None = None
    cells: Cells | None = None

    @property
    def prediction(self) -> int:
        return int(self.logits.argmax())

    @property
    def score(self) -> float:
        """The target's logit, less that of `versus`."""
        rival = 0 if self.versus is None else self.logits[self.versus]
        return float(self.logits[self.target] - rival)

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

    def plot(self, *, heatmaps: bool = False, figure: Any = None) -> "Figure":
        """Draw the test image amid its matches, on a new figure or on a given (sub)figure."""
        from orderless.views.matches import draw

        return draw(self, heatmaps, figure)

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        lines = [f"{self.title}: score {self.score:.2f}, of which {self.bias:.2f} is the bias"]
        lines += [
            f"  training image {match.index} ({self.class_names[match.label]}): "
            f"region {match.share:.1%}, whole image {match.image_share:.1%}"
            for match in self.matches
        ]
        return "\n".join([*lines, self.note] if self.note else lines)
