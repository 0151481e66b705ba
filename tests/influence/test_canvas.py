"""How evidence is drawn on a photo."""

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from orderless.views.canvas import show_photo


def test_contours_ring_the_evidence_and_leave_its_colour():
    yellow = torch.tensor([1.0, 1.0, 0.0]).view(3, 1, 1).expand(3, 200, 400)
    heat = torch.zeros(200, 400)
    heat[20:80, 40:160] = 1
    heat[120:180, 240:360] = -1
    figure = Figure((4, 2), dpi=100)
    show_photo(figure.add_axes((0, 0, 1, 1)), yellow, heat)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    red, green, blue = np.asarray(canvas.buffer_rgba()).transpose(2, 0, 1)[:3]

    raises, lowers = (red > 200) & (green < 60), (blue > 200) & (red < 60)
    assert np.allclose(np.argwhere(raises).mean(0), (50, 100), atol=8)
    assert np.allclose(np.argwhere(lowers).mean(0), (150, 300), atol=8)
    assert (red[50, 100], green[50, 100], blue[50, 100]) == (255, 255, 0)
