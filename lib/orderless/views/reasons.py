"""Draw reasons: the photo with its evidence, and a row of training crops for each region."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

from orderless.influence.decision import Decision
from orderless.influence.geometry import Box
from orderless.influence.reasons import Account, Reason
from orderless.views import wording
from orderless.views.canvas import AS_TYPED, COLOURS, Picture, cropped, outlined, show_photo

# In inches. A subfigure should have the same proportions.
WIDTH, HEIGHT = 10.4, 6.3
TOP = 1.0  # of the photo and of the first row
PHOTO, CROP = 4.3, 1.1  # their sides
COLUMN, ROW = 1.42, 1.62  # from one crop to the next
FIRST_CROP, FIRST_MATCH = 4.65, 6.25  # their left edges


def draw(account: Account, figure: Any, label: int | None) -> Picture:
    decision = account.decision
    page = _Page(Picture((WIDTH, HEIGHT)) if figure is None else figure)
    page.text(WIDTH / 2, 0.08, [wording.title(decision)], 13, WIDTH - 0.3, weight="bold")
    page.text(WIDTH / 2, 0.38, [wording.verdict(account, label)], 10.5, WIDTH - 0.3)

    photo = page.axes(0.1, TOP, PHOTO, PHOTO)
    draw_photo(photo, account)
    photo.set_anchor("N")
    page.heading(0.1 + PHOTO / 2, wording.KEY, PHOTO)

    if account.reasons:
        page.heading(FIRST_CROP + CROP / 2, "This region", COLUMN)
    if any(reason.matches for reason in account.reasons):
        page.heading(FIRST_MATCH + COLUMN + CROP / 2, "looks like these, from the training set", 4)
    if not account.reasons:
        page.text(7.4, 2.6, wording.wrapped(wording.no_reason(decision), 50).splitlines(), 11, 5.5)
    for row, reason in enumerate(account.reasons):
        _draw_reason(page, decision, reason, row)

    lines = wording.wrapped(" ".join(wording.sums(account)), 145).splitlines()
    page.text(WIDTH / 2, HEIGHT - 0.44, lines, min(9, 22 / len(lines)), WIDTH - 0.2)
    return page.figure


def draw_photo(axes: Axes, account: Account) -> None:
    """With its evidence map, its numbered reasons and any chosen region."""
    decision = account.decision
    most_cells = max(max(grid) for grid in decision.cells.grids)
    show_photo(axes, decision.image, decision.cells.spread(decision.evidence), 2 * most_cells)
    if decision.question.region is not None:
        _frame(axes, decision.question.region, "white", "--")
    for row, reason in enumerate(account.reasons):
        _frame(axes, reason.box, COLOURS[row], "-")
        _badge(axes, row + 1, reason.box[:2], COLOURS[row])


def _draw_reason(page: "_Page", decision: Decision, reason: Reason, row: int) -> None:
    colour = COLOURS[row]
    top = TOP + row * ROW
    below = top + CROP + 0.05
    crop = page.crop(FIRST_CROP, top, cropped(decision.image, reason.box), colour)
    _badge(crop, row + 1, (0, 0), colour)
    amount = wording.effect(reason.amount)
    page.text(FIRST_CROP + CROP / 2, below, [amount], 9.5, COLUMN, weight="bold")
    if reason.matches:
        page.text((FIRST_CROP + CROP + FIRST_MATCH) / 2, top + 0.4, ["≈"], 18, 1)
    for column, match in enumerate(reason.matches):
        left = FIRST_MATCH + column * COLUMN
        page.crop(left, top, cropped(match.image, match.train_box), colour)
        page.text(left + CROP / 2, below, [decision.class_names[match.label]], 8, COLUMN - 0.06)
        name = wording.broken(match.name, max(24, len(match.name) // 2))
        page.text(left + CROP / 2, below + 0.14, name, 6.5, COLUMN - 0.06, color="0.3")


def _frame(axes: Axes, box: Box, colour: str, dashes: str) -> None:
    look = {"fill": False, "linestyle": dashes, **outlined(colour, 1.8)}
    axes.add_patch(Rectangle(box[:2], box[2] - box[0], box[3] - box[1], **look))


def _badge(axes: Axes, number: int, corner: Any, colour: str) -> None:
    frame = {"facecolor": colour, "edgecolor": "0.1", "linewidth": 0.6, "pad": 2}
    inset: dict[str, Any] = {"xytext": (2.5, -2.5), "textcoords": "offset points", "va": "top"}
    axes.annotate(str(number), corner, weight="bold", size=9, color="black", bbox=frame, **inset)


class _Page:
    """Places things by inches from the top left of a figure of `WIDTH` by `HEIGHT`."""

    def __init__(self, figure: Any) -> None:
        self.figure = figure
        inches = figure.bbox.size / figure.dpi
        self.zoom = min(inches[0] / WIDTH, inches[1] / HEIGHT)

    def axes(self, left: float, top: float, width: float, height: float) -> Axes:
        bottom = 1 - (top + height) / HEIGHT
        return self.figure.add_axes((left / WIDTH, bottom, width / WIDTH, height / HEIGHT))

    def crop(self, left: float, top: float, pixels: Tensor, colour: str) -> Axes:
        axes = self.axes(left, top, CROP, CROP)
        show_photo(axes, pixels)
        frame = Rectangle((0, 0), 1, 1, fill=False, color=colour, linewidth=2, clip_on=False)
        axes.add_patch(frame).set_transform(axes.transAxes)
        return axes

    def heading(self, middle: float, words: str, room: float) -> None:
        self.text(middle, TOP - 0.2, [words], 8.5, room, color="0.3")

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
