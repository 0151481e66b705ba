"""Draw cues: a row of training crops for each."""

from typing import Any

from matplotlib.figure import Figure

from orderless.influence.cues import Cues
from orderless.views import wording
from orderless.views.canvas import AS_TYPED, Picture, show_photo

CROPS, ROW_INCHES = 7, 1.25


def draw(cues: Cues, count: int, figure: Any) -> Figure:
    rows = max(1, len(shown := cues[:count]))
    if figure is None:
        figure = Picture((10.4, ROW_INCHES * rows + 0.4), layout="constrained")
    title = "The ranking only suggests a shortcut: look, and decide." if shown else repr(cues)
    figure.suptitle(title, fontsize=10)
    grid = figure.add_gridspec(rows, CROPS + 2)
    for number, cue in enumerate(shown):
        name = wording.wrapped(f"{number}. {cues.class_names[cue.label]}", 26)
        facts = f"{cue.share:.0%} of its evidence\nin {cue.coverage:.0%} of its photos"
        caption = figure.add_subplot(grid[number, :2])
        caption.text(0, 0.55, name, va="bottom", weight="bold", size=9, in_layout=False, **AS_TYPED)
        caption.text(0, 0.5, facts, va="top", size=9, in_layout=False)
        caption.set_axis_off()
        for column, example in enumerate(cue.examples[:CROPS], 2):
            show_photo(figure.add_subplot(grid[number, column]), example.crop / 255)
    return figure
