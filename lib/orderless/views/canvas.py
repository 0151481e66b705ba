"""What all pictures share."""

import io
from typing import Any

import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from torch import Tensor

from orderless.influence.geometry import Box

# Okabe and Ito's. Those nearest to the contours' red and blue come last.
COLOURS = ("#E69F00", "#009E73", "#CC79A7", "#F0E442", "#56B4E9", "#D55E00")
RAISES, LOWERS = "#E8000B", "#023EFF"
CONTOURS = (-0.7, -0.35, -0.12, 0.12, 0.35, 0.7)  # as shares of the largest magnitude
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


class Picture(Figure):
    """A figure that Jupyter can show without pyplot, which would keep every one alive."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def show_photo(axes: Axes, image: Tensor, heat: Tensor | None = None, detail: int = 28) -> None:
    """`heat` (H, W) is drawn as contours, so that the photo keeps its colours.

    They are red above zero and blue below, and follow it in `detail` steps a side.
    """
    _, height, width = image.shape
    extent = (0, width, height, 0)
    pixels = image.float().clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0)
    axes.imshow(pixels.numpy(), extent=extent)
    if heat is not None and heat.any():
        coarse = F.adaptive_avg_pool2d(heat.float().cpu()[None], detail)
        smooth = F.interpolate(coarse[None], (128, 128), mode="bilinear")[0, 0]
        strength = (smooth / smooth.abs().max()).numpy()
        lines = axes.contour(
            strength,
            levels=CONTOURS,
            colors=[RAISES if level > 0 else LOWERS for level in CONTOURS],
            linewidths=[0.5 + 1.5 * abs(level) for level in CONTOURS],
            linestyles=["-" if level > 0 else "--" for level in CONTOURS],
            extent=(0, width, 0, height),
            zorder=1,  # under any boxes
            origin="lower",  # row 0 is at y = 0, which the photo's axes have at the top
        )
        lines.set_path_effects([withStroke(linewidth=2.8, foreground="white", alpha=0.5)])
        axes.set(xlim=(0, width), ylim=(height, 0))
    axes.grid(False)
    axes.set(xticks=[], yticks=[], frame_on=False)


def cropped(image: Tensor, box: Box) -> Tensor:
    x0, y0, x1, y1 = map(round, box)
    return image[:, y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)]


def outlined(colour: str, width: float) -> dict[str, Any]:
    outline = withStroke(linewidth=width + 1.2, foreground="0.1")
    return {"color": colour, "linewidth": width, "path_effects": [outline]}
