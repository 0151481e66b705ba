"""Launch the numba kernels on `torch.get_num_threads()` threads."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orderless.rank import cpu_kernels
from orderless.rank.simd import LANES
from orderless.rank.threads import run_on_threads
from orderless.rank.window import Window

CHUNK_ELEMENTS = 2**18  # less work than this is not worth waking a thread for
PADDED_TILE_PIXELS = 2**20  # larger tiles hold only the channels that exist
STORED_AS = {torch.float16: torch.uint16, torch.bfloat16: torch.int16}


def forward(
    x: Tensor,
    weights: Tensor | None,
    out: Tensor,
    taps: Tensor,
    ranks: int,
    window: Window,
    channels_last: bool,
) -> None:
    arguments = *map(_flat, (x, weights, out, taps)), (0,) * ranks
    _run(cpu_kernels.forward, arguments, (x, out), window, channels_last)


def backward(
    grad: Tensor,
    taps: Tensor,
    x: Tensor | None,
    weights: Tensor | None,
    grad_x: Tensor,
    window: Window,
    channels_last: bool,
) -> Tensor | None:
    batch, channels, ranks = taps.shape[:3]
    sums = np.empty(0 if x is None else batch * ranks * channels)
    arguments = *map(_flat, (grad, taps, x, weights, grad_x)), sums, (0,) * ranks
    _run(cpu_kernels.backward, arguments, (grad_x, grad, x), window, channels_last)
    return None if x is None else torch.from_numpy(sums.reshape(batch, ranks, channels))


def _flat(tensor: Tensor | None) -> np.ndarray | None:
    """A dense tensor's memory, in whatever order it lies."""
    if tensor is None:
        return None
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    return (flat.view(STORED_AS[flat.dtype]) if flat.dtype in STORED_AS else flat).numpy()


def _run(
    kernel: Callable[..., None],
    arguments: Sequence[Any],
    tiled: tuple[Tensor, *tuple[Tensor | None, ...]],
    window: Window,
    channels_last: bool,
) -> None:
    """Run all jobs. Each thread has a tile for each of `tiled`, whose first is input-shaped."""
    batch, channels, *size = tiled[0].shape
    pitch = LANES if math.prod(size) <= PADDED_TILE_PIXELS else min(LANES, channels)
    plan = window.axes(size), batch, channels, channels_last, pitch
    dtype = np.float64 if tiled[0].dtype == torch.float64 else np.float32
    lengths = [0 if tensor is None else math.prod(tensor.shape[2:]) * pitch for tensor in tiled]
    jobs = batch * math.ceil(channels / LANES)
    step = math.ceil(CHUNK_ELEMENTS / lengths[0])
    starts = range(0, jobs, step)
    unclaimed = iter(starts)

    def work() -> None:
        memory = None  # allocated only by threads that get a job
        for start in unclaimed:
            memory = memory or (_tiles(lengths, dtype), np.empty(2 * window.taps, np.int64))
            kernel(*arguments, plan, memory, (start, min(start + step, jobs)))

    run_on_threads(work, torch.get_num_threads() if len(starts) > 1 else 1)


def _tiles(lengths: list[int], dtype: type[np.floating[Any]]) -> tuple[np.ndarray, ...]:
    """Scratch memory in which no vector straddles two cache lines."""
    memory = np.empty(sum(lengths) + 2 * LANES, dtype)  # to align, and for a last whole vector
    skip = -memory.ctypes.data % 64 // memory.itemsize
    return tuple(memory[start:stop] for start, stop in pairwise(accumulate(lengths, initial=skip)))
