"""The view of Simon et al.: pick a training image, then its strongest pair of regions."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from orderless.alpha.probe import tiles
from orderless.influence.decision import Decision
from orderless.influence.geometry import Box, Cells, Grids

RADIUS = 0.15  # the paper's, in coordinates that run from 0 to 1 along each side


class Group(NamedTuple):
    total: float  # of γ over the group's pairs
    pair: tuple[int, int]  # the strongest: a training location and a test location
    train_box: Box  # around the group's locations, from 0 to 1
    test_box: Box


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
    totals: Heatmaps = field(repr=False)  # γ summed for each location of either image
    cells: Cells = field(repr=False)


def find_matches(decision: Decision) -> list[Match]:
    """One for each of the `top` training images on the side in question."""
    question = decision.question
    if question.order == "removal":
        ranking = decision.falls().cpu()
    elif question.order == "influence":
        ranking = decision.influence.cpu()
    else:
        ranking = decision.specific.cpu()
    ranked = (question.sign * ranking).argsort(descending=True, stable=True)
    support = (question.sign * decision.beta * decision.similarity).clamp(min=0).cpu()
    chosen = ranked[support[ranked] > 0][: question.top].tolist()
    return [_match(decision, index, float(support[index] / support.sum())) for index in chosen]


def heatmaps_of(decision: Decision, match: Match) -> Heatmaps:
    """Where a match's image has its influence: (H, W) for the training and the test image."""
    return Heatmaps(
        match.cells.spread(match.totals.train), decision.cells.spread(match.totals.test)
    )


def _match(decision: Decision, index: int, image_share: float) -> Match:
    example = decision.fit.example(index)
    train = example.regions
    beta = float(decision.beta[index])
    influence = beta * float(decision.similarity[index])
    pairs = train.terms.kernel if decision.question.exact else train.terms.raw_kernel
    kernel = pairs(decision.regions.terms).mul_(decision.inside).cpu()  # in place: it can be large
    # Eq. 4 has other units than the score, so it gives only proportions.
    scale = beta / influence if decision.question.exact else 1 / (float(kernel.sum()) or 1)
    fractions = kernel.mul_(scale)
    group = strongest_group(fractions, train.cells.unit_boxes, decision.cells.unit_boxes)
    return Match(
        index=index,
        label=example.label,
        share=group.total * image_share,
        image_share=image_share,
        train_box=_in_pixels(group.train_box, train.cells),
        test_box=_in_pixels(group.test_box, decision.cells),
        pair=group.pair,
        image=example.image,
        totals=Heatmaps(influence * fractions.sum(1), influence * fractions.sum(0)),
        cells=train.cells,
    )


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


def _in_pixels(box: Box, cells: Cells) -> Box:
    height, width = cells.size
    return box[0] * width, box[1] * height, box[2] * width, box[3] * height
