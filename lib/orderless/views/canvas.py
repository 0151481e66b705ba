"""What all pictures share."""

import io
from typing import Any

import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from torch import Tensor

from orderless.influence.geometry import Box

COLOURS = ("#E69F00", "#56B4E9", "#009E73", "#F0E442", "#CC79A7", "#D55E00")  # Okabe and Ito
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


class Picture(Figure):
    """A figure that Jupyter can show without pyplot, which would keep every one alive."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def show_photo(axes: Axes, image: Tensor, heat: Tensor | None = None, detail: int = 28) -> None:
    """`heat` (H, W) is laid over it, red above zero and blue below, in `detail` steps a side."""
    _, height, width = image.shape
    extent = (0, width, height, 0)
    pixels = image.float().clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0)
    axes.imshow(pixels.numpy(), extent=extent)
    if heat is not None and heat.any():
        coarse = F.adaptive_avg_pool2d(heat.float().cpu()[None], detail)
        smooth = F.interpolate(coarse[None], (128, 128), mode="bilinear")[0, 0]
        strength = (smooth / smooth.abs().max()).numpy()
        overlay: dict[str, Any] = {"cmap": "bwr", "vmin": -0.01, "vmax": 0.01}
        axes.imshow(strength, alpha=0.55 * abs(strength), extent=extent, **overlay)
    axes.grid(False)
    axes.set(xticks=[], yticks=[], frame_on=False)


def cropped(image: Tensor, box: Box) -> Tensor:
    x0, y0, x1, y1 = map(round, box)
    return image[:, y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)]


def outlined(colour: str, width: float) -> dict[str, Any]:
    outline = withStroke(linewidth=width + 1.2, foreground="0.1")
    return {"color": colour, "linewidth": width, "path_effects": [outline]}
