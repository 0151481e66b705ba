"""Draw the paper's view: the test image, with its matches above it and to its right."""

import math
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.patches import ConnectionPatch, Rectangle

from orderless.influence.decision import Decision
from orderless.influence.geometry import Box
from orderless.influence.matching import Match, heatmaps_of
from orderless.views import wording
from orderless.views.canvas import AS_TYPED, COLOURS, Picture, outlined, show_photo

OVER_LINKS = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
ORDER_NAMES = {"specific": "specific influence", "influence": "influence", "removal": "removal"}
CELL_INCHES = 2.1
CAPTION_CHARACTERS = 28


def draw(decision: Decision, matches: list[Match], heatmaps: bool, figure: Any) -> Picture:
    side = max(3, math.ceil((len(matches) + 1) / 2))
    if figure is None:
        figure = Picture((side * CELL_INCHES, side * (CELL_INCHES + 0.35)), layout="constrained")
    grid = figure.add_gridspec(side, side)
    places = [grid[0, n] for n in range(side)] + [grid[n, -1] for n in range(1, side)]

    width = side * CAPTION_CHARACTERS
    title = wording.title(decision)
    if decision.question.versus is not None:
        title = title.replace(" rather than ", "\nrather than ", 1)
    figure.suptitle(wording.wrapped(title, width * 2 // 3), fontsize=12, weight="bold", **AS_TYPED)
    figure.supxlabel(wording.wrapped(_summary(decision), width), fontsize=8.5, **AS_TYPED)

    heat = [heatmaps_of(decision, match) for match in matches] if heatmaps else []
    test = figure.add_subplot(grid[1:, :-1])
    total = torch.stack([each.test for each in heat]).sum(0) if heat else None
    show_photo(test, decision.image, total)
    if decision.question.region is not None:
        _frame(test, decision.question.region, "white", 0, "top")
        test.patches[-1].set(linestyle="--", clip_on=True)

    for number, match in enumerate(matches):
        colour = COLOURS[number % len(COLOURS)]
        axes = figure.add_subplot(places[number])
        show_photo(axes, match.image, heat[number].train if heat else None)
        name = wording.wrapped(decision.class_names[match.label], CAPTION_CHARACTERS)
        shares = f"region {match.share:.1%}, image {match.image_share:.1%}"
        axes.set_title(f"{name}\n{shares}", fontsize=8.5, pad=3, bbox=OVER_LINKS, **AS_TYPED)
        # Matches often share their test region; nest the frames so that each stays visible.
        depth = sum(earlier.test_box == match.test_box for earlier in matches[:number])
        inset = 0.008 * max(decision.image.shape) * depth
        test_edge, train_edge = ("top", "bottom") if number < side else ("right", "left")
        start = _frame(test, match.test_box, colour, inset, test_edge)
        end = _frame(axes, match.train_box, colour, 0, train_edge)
        link = ConnectionPatch(start, end, test.transData, axes.transData, **outlined(colour, 1.5))
        axes.add_artist(link).set(clip_on=False, in_layout=False)
    return figure


def _summary(decision: Decision) -> str:
    question = decision.question
    predicted = decision.class_names[decision.prediction]
    lines = [f"The large image is predicted to be {predicted} ({decision.probability:.0%})"]

    gains = float(decision.influence.clamp(min=0).sum())
    losses = float(decision.influence.clamp(max=0).sum())
    sides = f"{gains:.1f} (for) − {abs(losses):.1f} (against)"
    if question.region is None:
        sign = "−" if decision.bias < 0 else "+"
        lines.append(f"score {decision.score:.1f} = {sides} {sign} {abs(decision.bias):.1f} (bias)")
    else:
        added = f"the dashed region adds {gains + losses:.2f}"
        lines.append(f"{added} = {sides} to a score of {decision.score:.1f}")
    if decision.leftover:
        lines.append(f"and {decision.leftover:+.2f} that no training image accounts for")

    side = wording.side(question)
    if losses if question.against else gains:
        order = ORDER_NAMES[question.order]
        lines.append(f"Clockwise by {order}. Percentages are shares of the total ({side}).")
    else:
        lines.append(f"No evidence {side} it.")
    if caution := wording.note(decision):
        lines.append(caution)
    return "\n".join(lines)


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
