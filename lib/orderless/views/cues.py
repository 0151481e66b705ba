"""Draw cues: a row of training crops for each."""

from collections.abc import Sequence
from typing import Any

from orderless.influence.shortcuts.cue import Cue
from orderless.views import cue_wording, wording
from orderless.views.canvas import AS_TYPED, RAISES, Picture, show_photo

CROPS = 7
ROW_INCHES = 1.25


def draw(cues: Sequence[Cue], count: int, class_names: Sequence[str], figure: Any) -> Picture:
    rows = max(1, len(cues[:count]))
    if figure is None:
        figure = Picture((10.4, ROW_INCHES * rows + 0.4), layout="constrained")
    figure.suptitle(cue_wording.headline(cues), fontsize=10)
    grid = figure.add_gridspec(rows, CROPS + 2)
    for number, cue in enumerate(cues[:count]):
        name = wording.wrapped(f"{number}. {class_names[cue.label]}", 26)
        facts = wording.wrapped("\n".join(cue_wording.facts(cue)), 34)
        caption = figure.add_subplot(grid[number, :2])
        heading = {"weight": "bold", "color": RAISES if cue.is_suspect else "black", **AS_TYPED}
        caption.text(0, 0.72, name, va="bottom", size=9, in_layout=False, **heading)
        caption.text(0, 0.68, facts, va="top", size=9, in_layout=False)
        caption.set_axis_off()
        for column, example in enumerate(cue.examples[:CROPS], 2):
            axes = figure.add_subplot(grid[number, column])
            show_photo(axes, example.crop / 255)
            axes.set_frame_on(True)  # or a white border would vanish into the page
            axes.spines[:].set(color="0.3", linewidth=0.8)
    return figure
