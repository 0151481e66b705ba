"""Click on a test image in JupyterLab, and see the training regions that it matched there."""

import html
import io
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import ipywidgets as widgets
from PIL import ImageDraw
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from orderless.influence.explainer import Explainer
from orderless.influence.explanation import Explanation, Match
from orderless.influence.geometry import Box
from orderless.influence.training_set import checked_image
from orderless.views.matches import COLOURS

CELLS = 12  # ipywidgets reports no mouse position, so clear buttons tile the image
LARGE, SMALL = 380, 190  # pixels on the screen


class Explorer(widgets.VBox):
    """For a data set of (image, label). `explanation` is the one on show.

    Images are listed by the data set's `names`, if it has them.
    """

    explanation: Explanation

    def __init__(self, explainer: Explainer, test_set: Any) -> None:
        if not len(test_set):
            raise ValueError("test_set is empty, so there is nothing to explore")
        self.explainer, self.test_set = explainer, test_set
        self.centre: tuple[float, float] | None = None

        self.photo = widgets.Dropdown(description="Image", options=_numbered(_names(test_set)))
        classes = [("the prediction", -1), *_numbered(explainer.class_names)]
        self.target = widgets.Dropdown(description="Class", options=classes)
        self.against = widgets.Checkbox(description="Evidence against", indent=False)
        self.side = widgets.IntSlider(25, min=5, max=100, description="Region (%)")
        self.side.continuous_update = False
        self.whole = widgets.Button(description="Whole image")
        self.status, self.matches = widgets.HTML(), widgets.Box(layout={"flex_flow": "row wrap"})
        self.view = widgets.Image(format="png", layout={"grid_area": "1 / 1 / -1 / -1"})
        self.view.layout.margin = "0"
        self.cells = [self._cell(row, column) for row, column in product(range(CELLS), repeat=2)]
        tracks = f"repeat({CELLS}, minmax(0, 1fr))"
        grid = {"grid_template_columns": tracks, "grid_template_rows": tracks, "flex": "none"}
        self.canvas = widgets.GridBox(
            [self.view, *self.cells], layout=grid | {"overflow": "hidden"}
        )

        self.photo.observe(partial(self.select, None), "value")
        self.whole.on_click(partial(self.select, None))
        for control in (self.target, self.against, self.side):
            control.observe(self.refresh, "value")
        rows = [self.photo, self.target, self.against], [self.side, self.whole]
        super().__init__(
            [*map(widgets.HBox, rows), self.status, widgets.HBox([self.canvas, self.matches])]
        )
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
            self.status.value, self.matches.children = html.escape(f"Failed: {error}"), []

    def _explain(self) -> None:
        image = checked_image(self.test_set[self.photo.value][0])
        _, height, width = image.shape
        region = None
        if self.centre:
            x, y = self.centre[0] * width, self.centre[1] * height
            half = self.side.value / 200 * min(height, width)
            region = (x - half, y - half, x + half, y + half)
        target = None if self.target.value < 0 else self.target.value
        self.explanation = e = self.explainer.explain(
            image, target=target, against=self.against.value, region=region
        )

        boxes = [match.test_box for match in e.matches] if region is None else [region]
        self.view.value, sides = _framed(e.image, LARGE, boxes, ["white"] if region else COLOURS)
        self.canvas.layout.width, self.canvas.layout.height = (f"{side}px" for side in sides)
        earlier = [part for card in self.matches.children for part in (*card.children, card)]
        self.matches.children = [*map(self._card, e.matches, COLOURS)]
        for widget in earlier:
            widget.close()
        self.status.value = _status(e)

    def _cell(self, row: int, column: int) -> widgets.Button:
        place = {"grid_area": f"{row + 1} / {column + 1}", "margin": "0", "padding": "0"}
        button = widgets.Button(
            tooltip=f"row {row + 1}, column {column + 1}",
            style={"button_color": "transparent"},
            layout=place | {"width": "100%", "height": "100%"},
        )
        button.on_click(partial(self.select, ((column + 0.5) / CELLS, (row + 0.5) / CELLS)))
        return button

    def _card(self, match: Match, colour: str) -> widgets.VBox:
        lines = [
            self.explainer.class_names[match.label],
            f"region {match.share:.1%}, image {match.image_share:.1%}",
            _names(self.explainer.train_set)[match.index],
        ]
        look = "line-height: 1.3; font-size: 11px; overflow-wrap: anywhere"
        caption = widgets.HTML(f"<div style='{look}'>{'<br>'.join(map(html.escape, lines))}</div>")
        png, (width, height) = _framed(match.image, SMALL, [match.train_box], [colour])
        picture = widgets.Image(value=png, format="png", width=width, height=height)
        return widgets.VBox([picture, caption], layout={"width": f"{SMALL + 10}px"})

    def __repr__(self) -> str:
        return "Run this cell in JupyterLab to use the explorer."


def _status(e: Explanation) -> str:
    probability = float(e.logits.softmax(0).max())
    part = f", and the region adds {float(e.influence.sum()):.2f} to it" if e.region else ""
    sentences = [
        f"Taken for {e.class_names[e.prediction]} ({probability:.0%}).",
        f"This class's score is {e.score:.2f}{part}.",
        "" if e.region else "Click the image to select a region.",
        "" if e.matches else "No training image is on that side.",
        e.note or "",
    ]
    return f"<b>{html.escape(e.title)}.</b> {html.escape(' '.join(filter(None, sentences)))}"


def _names(data: Any) -> Sequence[str]:
    return getattr(data, "names", None) or [f"image {index}" for index in range(len(data))]


def _numbered(names: Sequence[str]) -> list[tuple[str, int]]:
    return [(name, number) for number, name in enumerate(names)]


def _framed(
    image: Tensor, longest: int, boxes: Sequence[Box], colours: Sequence[str]
) -> tuple[bytes, tuple[int, int]]:
    """A PNG of the image with its boxes, and its width and height."""
    zoom = longest / max(image.shape[1:])
    sides = max(1, round(zoom * image.shape[2])), max(1, round(zoom * image.shape[1]))
    picture, png = to_pil_image(image.float().clamp(0, 1)).resize(sides), io.BytesIO()
    pen = ImageDraw.Draw(picture)
    for box, colour in reversed([*zip(boxes, colours, strict=False)]):
        for outline, width in (("black", 4), (colour, 3)):
            pen.rectangle([zoom * edge for edge in box], outline=outline, width=width)
    picture.save(png, "png")
    return png.getvalue(), sides
