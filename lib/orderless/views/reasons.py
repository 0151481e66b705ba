"""Draw reasons: the photo with its evidence, and a row of training crops for each region."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from orderless.influence.explanation import Explanation
from orderless.influence.geometry import Box
from orderless.views import wording
from orderless.views.canvas import AS_TYPED, COLOURS, Picture, cropped, outlined, show_photo

SIZE = WIDTH, HEIGHT = 10.4, 6.3  # in inches; a subfigure should have the same proportions
CROP, COLUMN, ROW = 1.1, 1.42, 1.62
TOP, PHOTO, FIRST_CROP, FIRST_MATCH = 1.0, 4.3, 4.65, 6.25
KEY = "Red raises the score, and blue lowers it."


def draw(e: Explanation, figure: Any, label: int | None) -> Figure:
    page = _Page(figure if figure is not None else Picture(SIZE))
    page.text(WIDTH / 2, 0.08, [e.title], 13, WIDTH - 0.3, weight="bold")
    page.text(WIDTH / 2, 0.38, [wording.decision(e, label)], 10.5, WIDTH - 0.3)
    photo = page.axes(0.1, TOP, PHOTO, PHOTO)
    draw_photo(photo, e)
    photo.set_anchor("N")
    page.text(0.1 + PHOTO / 2, TOP - 0.2, [KEY], 8.5, PHOTO, color="0.3")
    if e.reasons:
        page.text(FIRST_CROP + CROP / 2, TOP - 0.2, ["This region"], 8.5, COLUMN, color="0.3")
        middle = FIRST_MATCH + COLUMN + CROP / 2
        page.text(
            middle, TOP - 0.2, ["looks like these, from the training set"], 8.5, 4, color="0.3"
        )
    else:
        page.text(7.4, 2.6, wording.wrapped(wording.no_reason(e), 50).splitlines(), 11, 5.5)

    for row, (reason, colour) in enumerate(zip(e.reasons, COLOURS, strict=False)):
        top, below = TOP + row * ROW, TOP + row * ROW + CROP + 0.05
        crop = page.crop(FIRST_CROP, top, cropped(e.image, reason.box), colour)
        _badge(crop, row + 1, (0, 0), colour)
        amount = [wording.share(e, reason.amount)]
        page.text(FIRST_CROP + CROP / 2, below, amount, 9.5, COLUMN, weight="bold")
        page.text(
            (FIRST_CROP + CROP + FIRST_MATCH) / 2, top + 0.4, ["≈" * bool(reason.matches)], 18, 1
        )
        for column, match in enumerate(reason.matches):
            left = FIRST_MATCH + column * COLUMN
            page.crop(left, top, cropped(match.image, match.train_box), colour)
            page.text(left + CROP / 2, below, [e.class_names[match.label]], 8, COLUMN - 0.06)
            name = wording.broken(match.name, max(24, len(match.name) // 2))
            page.text(left + CROP / 2, below + 0.14, name, 6.5, COLUMN - 0.06, color="0.3")
    account = wording.wrapped(" ".join(wording.account(e)), 145).splitlines()
    page.text(WIDTH / 2, HEIGHT - 0.44, account, min(9, 22 / len(account)), WIDTH - 0.2)
    return page.figure


def draw_photo(axes: Axes, e: Explanation) -> None:
    """With its evidence map, its numbered reasons and any chosen region."""
    heat = None if e.cells is None else e.cells.spread(e.evidence)
    show_photo(axes, e.image, heat, 2 * max(map(max, e.grids)))
    if e.region is not None:
        _frame(axes, e.region, "white", "--")
    for number, (reason, colour) in enumerate(zip(e.reasons, COLOURS, strict=False), 1):
        _frame(axes, reason.box, colour, "-")
        _badge(axes, number, reason.box[:2], colour)


def _frame(axes: Axes, box: Box, colour: str, dashes: str) -> None:
    look = {"fill": False, "linestyle": dashes, **outlined(colour, 1.8)}
    axes.add_patch(Rectangle(box[:2], box[2] - box[0], box[3] - box[1], **look))


def _badge(axes: Axes, number: int, corner: Any, colour: str) -> None:
    frame = {"facecolor": colour, "edgecolor": "0.1", "linewidth": 0.6, "pad": 2}
    inset: dict[str, Any] = {"xytext": (2.5, -2.5), "textcoords": "offset points", "va": "top"}
    axes.annotate(str(number), corner, weight="bold", size=9, color="black", bbox=frame, **inset)


class _Page:
    """Places things by inches from the top left of a figure of `SIZE`."""

    def __init__(self, figure: Any) -> None:
        self.figure, inches = figure, figure.bbox.size / figure.dpi
        self.zoom = min(inches[0] / WIDTH, inches[1] / HEIGHT)

    def axes(self, left: float, top: float, width: float, height: float) -> Axes:
        bottom = 1 - (top + height) / HEIGHT
        return self.figure.add_axes((left / WIDTH, bottom, width / WIDTH, height / HEIGHT))

    def crop(self, left: float, top: float, pixels: Tensor, colour: str) -> Axes:
        show_photo(axes := self.axes(left, top, CROP, CROP), pixels)
        frame = Rectangle((0, 0), 1, 1, fill=False, color=colour, linewidth=2, clip_on=False)
        axes.add_patch(frame).set_transform(axes.transAxes)
        return axes

    def text(
        self, middle: float, top: float, lines: list[str], size: float, room: float, **look: Any
    ) -> None:
        """Smaller, if need be, to fit in `room` inches."""
        place = middle / WIDTH, 1 - top / HEIGHT
        look |= {"ha": "center", "va": "top", "size": size * self.zoom, **AS_TYPED}
        text = self.figure.text(*place, "\n".join(lines), **look)
        text.set_in_layout(False)
        if (wide := text.get_window_extent().width / self.figure.dpi / self.zoom) > room:
            text.set_size(size * self.zoom * room / wide)
