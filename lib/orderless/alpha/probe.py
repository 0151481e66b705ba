"""Measure where in an image a backbone's locations lie.

Location j is centred at stride × j + offset. Cells do not tile the image: a ResNet gives 7 of them
for 194 pixels, still 32 apart. A location's gradient shows where it looks, whatever the layers are.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orderless.alpha.locations import full_precision

Edges = tuple[Tensor, Tensor]  # of a map's rows and of its columns, in pixels
Extractor = Callable[[Tensor], Tensor]  # (1, 3, H, W) -> (1, channels, h, w)
LENGTH, BREADTH = 768, 96  # a strip long enough that its middle cells hardly see its ends


class Probe:
    """Remembers one backbone's strides and offsets."""

    def __init__(self) -> None:
        self._measured: dict[tuple[int, int], tuple[int, float] | None] = {}

    def edges(
        self, extract: Extractor, like: Tensor, size: Sequence[int], grid: Sequence[int]
    ) -> Edges:
        """Where the cells of a map `grid` meet, in an image of `size`. Each pixel has one cell.

        `like` has an image's channels, device and dtype. If the backbone stretches every image to
        one size, or has no gradient, its cells are taken to tile the image.
        """
        both = list(tiles(size, grid))
        for axis, (pixels, cells) in enumerate(zip(size, grid, strict=True)):
            if spacing := self.spacing(extract, like, axis, pixels):
                stride, first = spacing
                edges = first + stride * (torch.arange(cells + 1, dtype=torch.float64) - 0.5)
                if edges[1] > -stride / 2 and edges[-2] < pixels + stride / 2:
                    edges[1:-1].clamp_(0.25, pixels - 0.25)  # every cell keeps a visible part
                    edges[0], edges[-1] = min(0, edges[0].item()), max(pixels, edges[-1].item())
                    both[axis] = edges
        return both[0], both[1]

    def spacing(
        self, extract: Extractor, like: Tensor, axis: int, pixels: int
    ) -> tuple[int, float] | None:
        """Along one axis of that length: the stride, and the centre of the first cell."""

        def at(extra: int, stride: int | None = None) -> tuple[int, float] | None:
            if (axis, extra) not in self._measured:
                self._measured[axis, extra] = _measure(extract, like, axis, LENGTH + extra, stride)
            return self._measured[axis, extra]

        if (usual := at(0)) is None or not (extra := (pixels - LENGTH) % (stride := usual[0])):
            return usual
        # TensorFlow-style padding depends on the size, and changes most with one pixel more.
        longer = at(1, stride)
        return usual if longer and abs(longer[1] - usual[1]) <= stride / 4 else at(extra, stride)


_probes: WeakKeyDictionary[nn.Module, Probe] = WeakKeyDictionary()


def probe_of(backbone: nn.Module) -> Probe:
    return _probes.setdefault(backbone, Probe())


def cell_edges(backbone: Any, like: Tensor, size: Sequence[int], grid: Sequence[int]) -> Edges:
    """As the backbone states them, by `cell_edges` or `cell_offset`; otherwise as measured."""
    if hasattr(backbone, "cell_edges"):
        return backbone.cell_edges(size, grid)
    if hasattr(backbone, "cell_offset"):
        return tiles(size, grid, backbone.cell_offset)
    return probe_of(backbone).edges(backbone, like, size, grid)


def tiles(size: Sequence[int], grid: Sequence[int], offset: float = 0.0) -> Edges:
    """Equal cells that fill the image, shifted by `offset` cells."""
    rows, columns = (
        (torch.arange(cells + 1, dtype=torch.float64) + offset) * pixels / cells
        for pixels, cells in zip(size, grid, strict=True)
    )
    return rows, columns


class _SymmetricKernels(TorchFunctionMode):
    """Trained filters lean to one side, which would move a cell by up to its own width."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) > 1:
            weight = (args[1] + args[1].flip(-1)) / 2
            args = args[0], (weight + weight.flip(-2)) / 2, *args[2:]
        return func(*args, **(kwargs or {}))


@torch.inference_mode(False)
@torch.enable_grad()
def _measure(
    extract: Extractor, like: Tensor, axis: int, length: int, stride: int | None
) -> tuple[int, float] | None:
    chance, sides = torch.Generator().manual_seed(0), [BREADTH, BREADTH]
    sides[axis] = length
    # Nearly flat, so that all places behave alike. The noise breaks max pooling's ties.
    noise = torch.rand(1, len(like), *sides, generator=chance, device="cpu")
    strip = (0.7 + 0.01 * noise).to(like).requires_grad_()
    try:
        with _SymmetricKernels(), full_precision(like.device):
            lines = extract(strip)[0].movedim(1 + axis, 0)
            if stride is None:
                half = extract(strip.detach().narrow(2 + axis, 0, length // 2))
                stride = round(length // 2 / (len(lines) - half.shape[2 + axis]))
        middle = len(lines) // 2
        mix = torch.randn(len(lines[0]), 1, generator=chance, device="cpu").to(lines)
        (gradient,) = torch.autograd.grad((lines[middle] * mix).sum(), strip)
    except (RuntimeError, AssertionError, ValueError, TypeError, LookupError, ZeroDivisionError):
        return None  # it takes or makes one size only, or has no gradient
    reach = gradient.cpu().double().square().sum((0, 1, 3 - axis))
    centre = float(reach @ (torch.arange(length).to(reach) + 0.5) / reach.sum())
    return (stride, round(2 * (centre - stride * middle)) / 2) if centre > 0 else None
