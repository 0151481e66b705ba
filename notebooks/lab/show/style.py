"""One look for every figure, in which a method keeps its colour."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lab.show.stats import Estimate, estimate
from orderless import Explanation
from orderless.views.reasons import draw_photo

BLUE, ORANGE, GREEN, RED, PURPLE, BROWN, PINK, GREY, YELLOW, SKY = sns.color_palette("colorblind")
INK = (0.15, 0.15, 0.15)
COLOURS = {
    "max": INK,
    "k=2": ORANGE,
    "k=3": GREEN,
    "k=4": PURPLE,
    "max_pool2d": ORANGE,
    "k-th max": RED,
    "sorted": BLUE,
    "sorted, exponential": SKY,
    "sorted, fast": PURPLE,
    "sorted, exponential, fast": PINK,
    "sorted, frozen": BROWN,
    "sorted K=2": SKY,
    "sorted K=4": BLUE,
    "sorted K=9": PINK,
    "average": GREY,
    "2×2 max": RED,
    "fully connected": INK,
    "mean": PURPLE,
    "normalised mean": PURPLE,
    "bilinear": ORANGE,
    "α-pooling": BLUE,
    "GeM": BROWN,
    "attention": GREEN,
    "covariance root": ORANGE,
    "class token": RED,
    "birds": GREEN,
    "aircraft": BLUE,
    "actions": RED,
    "scenes": INK,
    "specific influence": BLUE,
    "influence": SKY,
    "Newton step": GREEN,
    "exact γ": BLUE,
    "Eq. 4": ORANGE,
    "top reason": BLUE,
    "Newton step, by class": GREEN,
    "full": GREEN,
    "compact": SKY,
    "root first": BLUE,
    "root after sketch": ORANGE,
}
PAPER_MARK: dict[str, Any] = {"marker": "D", "markerfacecolor": "white", "linestyle": "none"}


def colour(method: str) -> Any:
    return COLOURS.get(method, GREY)


def alpha_colour(alpha: float) -> Any:
    return sns.color_palette("viridis", as_cmap=True)((alpha - 1) / 2.4)


def subplots(rows: int = 1, columns: int = 1, *, size: tuple[float, float], **options: Any) -> Any:
    """`plt.subplots` in the shared style; `size` is the whole figure's, in inches."""
    figure = _figure(size)
    return figure, figure.subplots(rows, columns, **options)


def subfigures(rows: int, columns: int, *, size: tuple[float, float]) -> Any:
    """A figure and its panels, each of which can hold an explanation."""
    figure = _figure(size)
    return figure, figure.subfigures(rows, columns, wspace=0.04, hspace=0.02)


def explanations(rows: int, columns: int = 1) -> Any:
    """A figure, and a flat list of panels in the proportions that reasons are drawn in."""
    figure, panels = subfigures(rows, columns, size=(9.4 * columns, 5.7 * rows + 0.45))
    return figure, list(np.ravel(panels))


def _figure(size: tuple[float, float]) -> Figure:
    sns.set_theme(context="notebook", style="whitegrid", palette="colorblind", font_scale=0.9)
    return plt.figure(figsize=size, layout="constrained")


def band(axes: Axes, x: Any, estimates: list[Estimate], color: Any, **line: Any) -> None:
    """A line through the means, inside their 95% intervals."""
    means, margins = np.array([each[:2] for each in estimates]).T
    axes.plot(x, means, color=color, **line)
    axes.fill_between(x, means - margins, means + margins, color=color, alpha=0.18, linewidth=0)


def curves(axes: Axes, runs: pd.DataFrame, x: str, y: str, **line: Any) -> None:
    """A band for each method, over its seeds."""
    for method, own in runs.groupby("method", sort=False):
        points = {at: estimate(values) for at, values in own.groupby(x)[y]}
        lost = max(point.missing for point in points.values())
        label = f"{method} ({lost} diverged)" if lost else str(method)
        band(
            axes, list(points), [*points.values()], colour(str(method)), **{"label": label, **line}
        )


def dots(axes: Axes, points: dict[str, Estimate], label: str, title: str) -> None:
    """A row for each method, with its 95% interval."""
    for name, point in reversed(points.items()):
        axes.errorbar(point.mean, name, xerr=point.margin, fmt="o", color=colour(name))
    axes.set(xlabel=label, title=title)
    axes.margins(y=0.12)


def evidence(axes: Axes, explanation: Explanation, title: str) -> None:
    """An explanation's photo with its contours and numbered reasons, but without the matches."""
    draw_photo(axes, explanation.account)
    axes.set_title(title)


def picture(axes: Axes, image: Any, title: str = "", **options: Any) -> Any:
    """An image (H, W) or (3, H, W) with no ticks or grid."""
    pixels = np.asarray(image)
    axes.grid(False)
    axes.set(xticks=[], yticks=[], title=title)
    return axes.imshow(pixels.transpose(1, 2, 0) if pixels.ndim == 3 else pixels, **options)
