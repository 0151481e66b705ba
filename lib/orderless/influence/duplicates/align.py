"""Lay one picture over another, and say how well they agree.

A warp is a (2, 3) affine map from the first picture's coordinates to the second's. Both run from
-1 to 1, as in `affine_grid`.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_OVERLAP = 0.4  # of each picture's area
MARGIN = 2.5  # pixels left out at each end, where blurring mixes in a rotated copy's filled corners
MOST_SHEAR = 0.3  # as of a wide photo that is rotated by 10° and then squeezed to a square
DETAILED = 0.4  # the share of a photo that its edges usually cover, at least
LUMA = (0.299, 0.587, 0.114)
CELLS = 20  # along each side; a patch is three cells wide
FAINT = 0.5  # edges with this share of a picture's mean edge energy count as noise


def aligned(first: Tensor, second: Tensor, warps: Tensor, steps: int) -> Tensor:
    """(B, 2, 3): `warps`, refined for grey pictures (B, 1, S, S) by Lucas and Kanade's method."""
    side = first.shape[-1]
    first = _blurred(first)
    second = _blurred(second)
    points = _points(side)
    down, across = torch.gradient(first[:, 0], spacing=2 / side, dim=(1, 2))
    slopes = torch.stack([across, down], 1).flatten(2)
    motions = (slopes[:, :, None] * points.T).flatten(1, 2)
    # The second picture is fitted by a small warp of the first, a contrast and a brightness.
    pixels = first.flatten(2)
    basis = torch.cat([motions, pixels, torch.ones_like(pixels)], 1)
    # The rim counts little: a frame lies there, or the filled corners of a rotated copy.
    central = (1 - points[:, :2].square().sum(1)).clamp(min=0.02)
    damping = 1e-3 * torch.eye(8, dtype=basis.dtype)
    for _ in range(steps):
        moved, inside = warped(second, warps)
        weighted = basis * (inside.flatten(2) * central)
        normal = weighted @ basis.mT + damping
        solution = torch.linalg.solve_ex(normal, weighted @ moved.flatten(2).mT).result[..., 0]
        contrast = solution[:, 6:7].clamp(min=0.1)
        step = (solution[:, :6] / contrast).nan_to_num().clamp(-0.15, 0.15)
        warps = warps - warps[:, :, :2] @ step.view(-1, 2, 3)
    return warps


def correlation(first: Tensor, second: Tensor, warps: Tensor) -> Tensor:
    """(B,): of the edges of grey pictures where they overlap. 0 for a warp that no edit gives."""
    moved, inside = warped(second, warps)
    # A caption or a border at the rim may have stronger edges than the whole photo.
    central = (1 - _points(first.shape[-1])[:, :2].square()).prod(1).view(first.shape[2:])
    first_edges = F.normalize(_edges(first, inside * central).flatten(1))
    second_edges = F.normalize(_edges(moved, inside * central).flatten(1))

    stretch = warps[:, :, :2]
    area = inside.mean((1, 2, 3)) / (1 - 2 * MARGIN / first.shape[-1]) ** 2
    overlap = torch.minimum(area, area * stretch.det().abs())
    shear = F.cosine_similarity(stretch[:, 0], stretch[:, 1]).abs()
    plausible = (overlap >= LEAST_OVERLAP) & (shear <= MOST_SHEAR)
    return (first_edges * second_edges).sum(1).clamp(0, 1) * plausible


def differences(first: Tensor, second: Tensor, warps: Tensor) -> Tensor:
    """(B, rows, columns): 0 in each patch where two pictures agree, and about 1 where they do not.

    Their brightness, contrast and saturation may differ throughout, but not their hues.
    """
    moved, inside = warped(second, warps)
    inside = -F.max_pool2d(-inside, 3, stride=1, padding=1)
    inside = F.pad(inside[..., 3:-3, 3:-3], (3, 3, 3, 3))  # the first picture has a rim too
    first_grey, first_colour = _grey_and_colour_edges(first, inside)
    second_grey, second_colour = _grey_and_colour_edges(moved, inside)
    saturation = torch.minimum(_strength(first_colour), _strength(second_colour))
    first_colour *= saturation / _strength(first_colour)
    second_colour *= saturation / _strength(second_colour)

    first_edges = torch.cat([first_grey, first_colour], 1)
    second_edges = torch.cat([second_grey, second_colour], 1)
    unexplained = _by_patch((first_edges - second_edges).square())
    present = _by_patch(first_edges.square() + second_edges.square())
    # One blob on a plain ground matches another by chance, so there a small difference counts more.
    detailed = present.mean((1, 2), True) ** 2 / present.square().mean((1, 2), True)
    return unexplained / (present + FAINT) / (detailed / DETAILED).clamp(max=1) ** 2


def warped(pictures: Tensor, warps: Tensor) -> tuple[Tensor, Tensor]:
    """The pictures in the first one's coordinates, and 1 where they have a pixel there."""
    side = pictures.shape[-1]
    grid = (_points(side) @ warps.mT).view(-1, side, side, 2)
    moved = F.grid_sample(pictures, grid, padding_mode="border", align_corners=False)
    inside = torch.maximum(grid[..., 0].abs(), grid[..., 1].abs()) < 1 - 2 * MARGIN / side
    return moved, inside[:, None].float()


def greyscale(pictures: Tensor) -> Tensor:
    """(B, 1, S, S), weighing red, green and blue as a grey copy of a photo does."""
    if pictures.shape[1] == len(LUMA):
        return (pictures * pictures.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True)
    return pictures.mean(1, keepdim=True)


def _grey_and_colour_edges(pictures: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
    grey = greyscale(pictures)
    grey_edges = _edges(grey, inside)
    colour_edges = _edges(_blurred(pictures - grey), inside)  # JPEG keeps colour more coarsely
    contrast = _strength(grey_edges)
    return grey_edges / contrast, colour_edges / contrast / pictures.shape[1] ** 0.5


def _strength(edges: Tensor) -> Tensor:
    energy = edges.square().sum(1, keepdim=True).mean((2, 3), keepdim=True)
    return energy.sqrt().clamp(min=1e-6)


def _by_patch(energy: Tensor) -> Tensor:
    return F.avg_pool2d(F.adaptive_avg_pool2d(energy.sum(1), CELLS), 3, stride=1)


def _edges(pictures: Tensor, inside: Tensor) -> Tensor:
    return torch.cat(torch.gradient(_blurred(pictures), dim=(2, 3)), 1) * inside


def _blurred(pictures: Tensor) -> Tensor:
    blur = _blur(pictures.shape[-1])
    return blur @ pictures @ blur.T


@cache
def _blur(side: int) -> Tensor:
    distance = torch.arange(side)[:, None] - torch.arange(side)
    return F.normalize((2.0 - distance.abs()).clamp(min=0), p=1).float()


@cache
def _points(side: int) -> Tensor:
    """(side², 3): each pixel's x, y and 1."""
    centres = (torch.arange(side) + 0.5) * 2 / side - 1
    y, x = torch.cartesian_prod(centres, centres).T
    return torch.stack([x, y, torch.ones_like(x)], 1).float()
