"""Draw cues: a row of training crops for each."""

from collections.abc import Sequence
from typing import Any

from orderless.influence.cues import Cue
from orderless.views import wording
from orderless.views.canvas import AS_TYPED, Picture, show_photo

CROPS = 7
ROW_INCHES = 1.25
TITLE = "The ranking only suggests a shortcut: look, and decide."


def draw(cues: Sequence[Cue], class_names: Sequence[str], figure: Any) -> Picture:
    rows = max(1, len(cues))
    if figure is None:
        figure = Picture((10.4, ROW_INCHES * rows + 0.4), layout="constrained")
    figure.suptitle(TITLE if cues else wording.NO_CUE, fontsize=10)
    grid = figure.add_gridspec(rows, CROPS + 2)
    for number, cue in enumerate(cues):
        name = wording.wrapped(f"{number}. {class_names[cue.label]}", 26)
        facts = "\n".join(wording.cue_facts(cue))
        caption = figure.add_subplot(grid[number, :2])
        caption.text(0, 0.55, name, va="bottom", weight="bold", size=9, in_layout=False, **AS_TYPED)
        caption.text(0, 0.5, facts, va="top", size=9, in_layout=False)
        caption.set_axis_off()
        for column, example in enumerate(cue.examples[:CROPS], 2):
            show_photo(figure.add_subplot(grid[number, column]), example.crop / 255)
    return figure
