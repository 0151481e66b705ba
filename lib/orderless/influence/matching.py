"""The paper's view: pick a training image, then its strongest pair of regions."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from orderless.alpha.terms import pair_kernel
from orderless.influence.geometry import Box, Cells, Grids
from orderless.influence.grouping import strongest_group
from orderless.influence.model import Regions
from orderless.influence.training_set import Example

__all__ = ["Heatmaps", "Match", "pair_kernel", "strongest_match"]


class Heatmaps(NamedTuple):
    train: Tensor
    test: Tensor


@dataclass(frozen=True, eq=False)
class Match:
    """A region of a training image, and the region of the test image that it matched.

    Shares are fractions of all the evidence on their side. Boxes are (x0, y0, x1, y1) in pixels.
    """

    index: int  # in the training set
    label: int
    share: float  # of the two regions
    image_share: float  # of the whole training image
    train_box: Box
    test_box: Box
    pair: tuple[int, int]  # the strongest entry of γ
    image: Tensor = field(repr=False)
    grids: Grids = field(repr=False)
    totals: Heatmaps = field(repr=False)  # γ summed for each location of either image
    cells: Cells | None = field(default=None, repr=False)


def strongest_match(
    index: int,
    example: Example,
    test: Regions,
    facts: list[float],
    exact: bool,
    inside: Tensor | None,
) -> Match:
    """`inside` weighs the test image's locations. `facts` are β, influence and share, on those."""
    (train, image, label, _), (beta, influence, image_share) = example, facts
    kernel = train.terms.kernel(test.terms) if exact else train.terms.raw_kernel(test.terms)
    kernel = (kernel if inside is None else kernel.mul_(inside)).cpu()  # in place: it can be large
    # Eq. 4 has other units than the score, so it gives only proportions.
    fractions = kernel.mul_(beta / influence if exact else 1 / (float(kernel.sum()) or 1))
    group = strongest_group(fractions, train.cells.unit_boxes, test.cells.unit_boxes)
    return Match(
        index=index,
        label=label,
        share=group.total * image_share,
        image_share=image_share,
        train_box=_in_pixels(group.train_box, train.cells),
        test_box=_in_pixels(group.test_box, test.cells),
        pair=group.pair,
        image=image,
        grids=train.cells.grids,
        totals=Heatmaps(influence * fractions.sum(1), influence * fractions.sum(0)),
        cells=train.cells,
    )


def _in_pixels(box: Box, cells: Cells) -> Box:
    height, width = cells.size
    return box[0] * width, box[1] * height, box[2] * width, box[3] * height
