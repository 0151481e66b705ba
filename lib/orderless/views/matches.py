"""Draw the paper's view: the test image, with its matches above it and to its right."""

import math
from itertools import cycle
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch, Rectangle

from orderless.influence.explanation import Explanation
from orderless.influence.geometry import Box
from orderless.views.canvas import AS_TYPED, COLOURS, Picture, outlined, show_photo
from orderless.views.wording import wrapped

OVER_LINKS = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
ORDER_NAMES = {"specific": "specific influence", "influence": "influence", "removal": "removal"}
CELL_INCHES, CAPTION_CHARACTERS = 2.1, 28


def draw(e: Explanation, heatmaps: bool, figure: Any) -> Figure:
    side = max(3, math.ceil((len(e.matches) + 1) / 2))
    if figure is None:
        figure = Picture((side * CELL_INCHES, side * (CELL_INCHES + 0.35)), layout="constrained")
    grid = figure.add_gridspec(side, side)
    places = [grid[0, n] for n in range(side)] + [grid[n, -1] for n in range(1, side)]
    width = side * CAPTION_CHARACTERS
    title = e.title if e.versus is None else e.title.replace(" rather than ", "\nrather than ", 1)
    figure.suptitle(wrapped(title, width * 2 // 3), fontsize=12, weight="bold", **AS_TYPED)

    heat = [e.heatmap(match) for match in e.matches] if heatmaps else []
    test = figure.add_subplot(grid[1:, :-1])
    show_photo(test, e.image, torch.stack([each.test for each in heat]).sum(0) if heat else None)
    if e.region is not None:
        _frame(test, e.region, "white", 0, "top")
        test.patches[-1].set(linestyle="--", clip_on=True)
    figure.supxlabel(wrapped(_summary(e), width), fontsize=8.5, **AS_TYPED)
    for number, (match, place, colour) in enumerate(zip(e.matches, places, cycle(COLOURS))):
        axes = figure.add_subplot(place)
        show_photo(axes, match.image, heat[number].train if heat else None)
        name = wrapped(e.class_names[match.label], CAPTION_CHARACTERS)
        shares = f"region {match.share:.1%}, image {match.image_share:.1%}"
        axes.set_title(f"{name}\n{shares}", fontsize=8.5, pad=3, bbox=OVER_LINKS, **AS_TYPED)
        # Matches often share their test region; nest the frames so that each stays visible.
        inset = (
            0.008
            * max(e.image.shape)
            * sum(m.test_box == match.test_box for m in e.matches[:number])
        )
        above = number < side
        start = _frame(test, match.test_box, colour, inset, "top" if above else "right")
        end = _frame(axes, match.train_box, colour, 0, "bottom" if above else "left")
        link = ConnectionPatch(start, end, test.transData, axes.transData, **outlined(colour, 1.5))
        axes.add_artist(link).set(clip_on=False, in_layout=False)
    return figure


def _summary(e: Explanation) -> str:
    gains, losses = float(e.influence.clamp(min=0).sum()), float(e.influence.clamp(max=0).sum())
    side = "against" if e.against else "for"
    key = f"Clockwise by {ORDER_NAMES[e.order]}. Shares are of all the evidence {side}."
    sides = f"{gains:.1f} for − {abs(losses):.1f} against"
    lines = [
        f"The large image is predicted to be {e.class_names[e.prediction]} ({e.probability:.0%})",
        f"score {e.score:.1f} = {sides} {'−' if e.bias < 0 else '+'} {abs(e.bias):.1f} bias"
        if e.region is None
        else f"the dashed region adds {gains + losses:.2f} = {sides} to a score of {e.score:.1f}",
        *([f"and {e.leftover:+.2f} that no training image accounts for"] if e.leftover else []),
        key if (losses if e.against else gains) else f"No evidence {side} it.",
    ]
    return "\n".join([*lines, e.note] if e.note else lines)


def _frame(axes: Axes, box: Box, colour: str, inset: float, edge: str) -> tuple[float, float]:
    """Draw a box, and return the middle of one edge."""
    inset = min(inset, (box[2] - box[0]) / 3, (box[3] - box[1]) / 3)
    x0, y0, x1, y1 = box[0] + inset, box[1] + inset, box[2] - inset, box[3] - inset
    frame = Rectangle(
        (x0, y0), x1 - x0, y1 - y0, fill=False, clip_on=False, **outlined(colour, 1.8)
    )
    axes.add_patch(frame).set_in_layout(False)
    x, y = (x0 + x1) / 2, (y0 + y1) / 2
    return {"top": (x, y0), "bottom": (x, y1), "left": (x0, y), "right": (x1, y)}[edge]
