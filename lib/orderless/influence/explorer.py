"""Click on a test image in JupyterLab, and see its reasons there. It needs ipywidgets.

Users import it from here, but it stands above `Explainer`: nothing in `influence` imports it.
"""

import html
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import ipywidgets as widgets

from orderless.explainer import Explainer
from orderless.explanation import Explanation
from orderless.views import cards, wording

__all__ = ["Explorer"]

CELLS = 12  # ipywidgets reports no mouse position, so clear buttons tile the image
GRID = {
    "grid_template_columns": f"repeat({CELLS}, minmax(0, 1fr))",
    "grid_template_rows": f"repeat({CELLS}, minmax(0, 1fr))",
    "flex": "none",
    "overflow": "hidden",
    "margin": "0 12px 8px 0",
}
HINT = "Run this cell in JupyterLab to use the explorer."
# A reopened notebook has lost the widget. These rules then show the hint in place of an error.
HINT_RULES = """<style>
.jp-OutputArea:has(.orderless-explorer) .orderless-hint,
.jp-OutputArea:has(.orderless-hint):not(:has(.orderless-explorer)) .jupyter-widgets
{ display: none }
</style>"""


class Explorer(widgets.VBox):
    """For any data set that an explainer can read. `explanation` is the one on show.

    Images are listed by their file names, if the data set has them.
    """

    explanation: Explanation

    def __init__(self, explainer: Explainer, test_set: Any) -> None:
        if not len(test_set):
            raise ValueError("test_set is empty, so there is nothing to explore")
        self.explainer = explainer
        self.examples = explainer.examples_of(test_set, labelled=False)
        self.centre: tuple[float, float] | None = None

        files = self.examples.files or [f"image {index}" for index in range(len(self.examples))]
        classes = [("the prediction", -1), *_numbered(explainer.class_names)]
        wide = {"width": "auto", "min_width": "280px", "max_width": "100%"}
        self.photo = widgets.Dropdown(description="Image", options=_numbered(files), layout=wide)
        self.target = widgets.Dropdown(description="Class", options=classes, layout=wide)
        self.against = widgets.Checkbox(description="Evidence against", indent=False)
        self.against.layout.width = "auto"
        self.side = widgets.IntSlider(25, min=5, max=100, description="Region (%)")
        self.side.continuous_update = False
        self.whole = widgets.Button(description="Whole image")
        controls = [self.photo, self.target, self.against, self.side, self.whole]

        self.status = widgets.HTML()
        self.matches = widgets.VBox(layout={"flex": "1 1 480px"})
        self.view = widgets.Image(format="png", layout={"grid_area": "1 / 1 / -1 / -1"})
        self.view.layout.margin = "0"
        self.cells = [self._cell(row, column) for row, column in product(range(CELLS), repeat=2)]
        self.canvas = widgets.GridBox([self.view, *self.cells], layout=GRID)

        self.photo.observe(partial(self.select, None), "value")
        self.whole.on_click(partial(self.select, None))
        self.side.observe(self._resize, "value")
        self.target.observe(self.refresh, "value")
        self.against.observe(self.refresh, "value")
        wrapping = partial(widgets.Box, layout={"flex_flow": "row wrap"})
        super().__init__([wrapping(controls), self.status, wrapping([self.canvas, self.matches])])
        self.add_class("orderless-explorer")
        self.refresh()

    def select(self, centre: tuple[float, float] | None, _: Any = None) -> None:
        """Centre the region on (x, y), from 0 to 1. None explains the whole image."""
        self.centre = centre
        self.refresh()

    def refresh(self, _: Any = None) -> None:
        self.status.value = "Explaining…"
        try:
            self._explain()
        except Exception as error:  # Jupyter would hide a callback's error in its log
            self.status.value = html.escape(f"Failed: {error}")
            self.matches.children = []

    def _resize(self, _: Any) -> None:
        """With no region yet, start one on the first reason."""
        e = getattr(self, "explanation", None)
        if self.centre is None and e and e.reasons:
            x0, y0, x1, y1 = e.reasons[0].box
            self.centre = (x0 + x1) / 2 / e.image.shape[2], (y0 + y1) / 2 / e.image.shape[1]
        self.select(self.centre or (0.5, 0.5))

    def _explain(self) -> None:
        image, _ = self.examples[self.photo.value]
        _, height, width = image.shape
        region = None
        if self.centre:
            x, y = self.centre[0] * width, self.centre[1] * height
            half = self.side.value / 200 * min(height, width)
            region = (x - half, y - half, x + half, y + half)
        target = None if self.target.value < 0 else self.target.value
        self.explanation = self.explainer.explain(
            image, target=target, against=self.against.value, region=region
        )

        account = self.explanation.account
        self.view.value, sides = cards.marked_photo(account)
        self.canvas.layout.width, self.canvas.layout.height = (f"{side}px" for side in sides)
        earlier = self.matches.children
        self.matches.children = [
            widgets.HTML(cards.reason_row(account, n)) for n in range(len(account.reasons))
        ]
        for widget in earlier:
            widget.close()
        hint = wording.KEY if region else f"{wording.KEY} Click the image to select a region."
        self.status.value = cards.status(account, self._true_class(), hint)

    def _true_class(self) -> int | None:
        """Of the image on show, if it has one of the explainer's classes."""
        try:
            _, label = self.explainer.examples_of(self.examples.data, labelled=True)[
                self.photo.value
            ]
        except ValueError:
            return None
        return label if label in range(len(self.explainer.class_names)) else None

    def _cell(self, row: int, column: int) -> widgets.Button:
        place = {"grid_area": f"{row + 1} / {column + 1}", "margin": "0", "padding": "0"}
        button = widgets.Button(
            tooltip=f"row {row + 1}, column {column + 1}",
            style={"button_color": "transparent"},
            layout=place | {"width": "100%", "height": "100%"},
        )
        button.on_click(partial(self.select, ((column + 0.5) / CELLS, (row + 0.5) / CELLS)))
        return button

    def _ipython_display_(self) -> None:
        from IPython.display import display

        hint = f'{HINT_RULES}<p class="orderless-hint">{HINT}</p>'
        display({"text/html": hint, "text/plain": HINT}, raw=True)
        display(self._repr_mimebundle_() | {"text/plain": ""}, raw=True)

    def __repr__(self) -> str:
        return HINT


def _numbered(names: Sequence[str]) -> list[tuple[str, int]]:
    return [(name, number) for number, name in enumerate(names)]
