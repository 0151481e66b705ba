"""numba kernels. A vector holds one pixel of 16 channels, so all lanes follow the same taps.

Each job is copied into a tile, pooled there, and copied back. A job owns everything that it
writes, so results do not depend on how jobs are shared among threads. Inner loops move whole
vectors even in a narrower tile, which saves a branch: the spare lanes are dropped, or get 0 added.

`ranks` is a tuple whose length is the number of ranks. That makes the number part of the type,
and numba compiles, and caches, one unrolled kernel for each.
"""

from math import inf
from typing import Any

from numba import njit

from orderless.rank.cpu_tiles import helper, inline, place_job, prefetch_next, read_tile, write_tile
from orderless.rank.simd import LANES, any_nan, load, pointer, registers, splat, store, where

kernel = njit(nogil=True, cache=True, error_model="numpy")
LONGEST_RUN = 256  # windows whose weight gradients may be summed in float32


@kernel
def forward(
    x: Any, weights: Any, out: Any, taps: Any, ranks: Any, plan: Any, memory: Any, jobs: Any
) -> None:
    axes, batch, channels, _, pitch = plan
    pixels, windows = _volumes(axes)
    x_tile, out_tile, listed = pointer(memory[0][0]), pointer(memory[0][1]), pointer(memory[1])
    zero, first_tap = splat(0, x_tile), splat(0, pointer(taps))
    weight, top, tap = registers(zero, ranks), registers(zero, ranks), registers(first_tap, ranks)
    last, rank_stride, ahead = len(ranks) - 1, batch * windows * channels, -(-pixels // windows)

    for job in range(jobs[0], jobs[1]):
        place = sample, channel, lanes = place_job(job, channels)
        upcoming = place_job(job + 1, channels)
        read_tile(pointer(x), x_tile, pixels, place, plan)
        if weights is not None:
            for rank in range(len(ranks)):
                weight[rank] = load(pointer(weights), rank * channels + channel, lanes)
        window = 0
        while window < windows:
            run, corner, count = _start_run(window, axes, pitch, listed)
            for _ in range(run):
                prefetch_next(pointer(x), window * ahead, ahead, pixels, upcoming, plan)
                _rank_window(x_tile, corner, listed, count, ranks, top, tap, pointer(taps))
                at = (sample * windows + window) * channels + channel
                if weights is None:
                    result = top[last]
                    store(pointer(taps), at, lanes, tap[last])
                else:
                    _silence_infinities(top, weight, ranks, zero)
                    result = zero
                    for rank in range(len(ranks)):
                        result = result + weight[rank] * top[rank]
                        store(pointer(taps), rank * rank_stride + at, lanes, tap[rank])
                store(out_tile, window * pitch, pitch, result if count else splat(-inf, x_tile))
                window, corner = window + 1, corner + axes[2][3] * pitch
        write_tile(pointer(out), out_tile, windows, place, plan)


@inline
def _rank_window(
    tile: Any,
    corner: int,
    listed: Any,
    count: int,
    ranks: Any,
    top: Any,
    tap: Any,
    taps: Any,
) -> None:
    """Fill `top` and `tap` with a window's largest values, by insertion."""
    for rank in range(len(ranks)):
        top[rank], tap[rank] = splat(-inf, tile), splat(0, taps)
    probe = splat(0, tile)
    # Going backwards with >= sends ties to the first tap, and lets a real -inf in.
    for entry in range(count - 1, -1, -1):
        value = load(tile, corner + listed[2 * entry], LANES)
        origin = splat(listed[2 * entry + 1], taps)
        probe = probe + value
        for rank in range(len(ranks)):
            wins = value >= top[rank]
            top[rank], value = where(wins, value, top[rank]), where(wins, top[rank], value)
            tap[rank], origin = where(wins, origin, tap[rank]), where(wins, tap[rank], origin)
    for rank in range(1, len(ranks)):
        if rank >= count:
            top[rank], tap[rank] = top[rank - 1], tap[rank - 1]
    if any_nan(probe):  # rare, so it gets a pass of its own. The last NaN takes every rank.
        for entry in range(count):
            value = load(tile, corner + listed[2 * entry], LANES)
            for rank in range(len(ranks)):
                top[rank] = where(value == value, top[rank], value)
                tap[rank] = where(value == value, tap[rank], listed[2 * entry + 1])


@kernel
def backward(
    grad: Any,
    taps: Any,
    x: Any,
    weights: Any,
    grad_x: Any,
    sums: Any,
    ranks: Any,
    plan: Any,
    memory: Any,
    jobs: Any,
) -> None:
    """Fill `grad_x` and, if `x` is given, each sample's weight gradients `sums` (B, K, C)."""
    (axes, batch, channels, _, pitch), tiles, listed = plan, memory[0], pointer(memory[1])
    pixels, windows = _volumes(axes)
    grad_x_tile, grad_tile, x_tile = pointer(tiles[0]), pointer(tiles[1]), pointer(tiles[2])
    zero, wide_zero = splat(0, grad_tile), splat(0, pointer(sums))
    weight, share, top = registers(zero, ranks), registers(zero, ranks), registers(zero, ranks)
    tap, total = registers(splat(0, pointer(taps)), ranks), registers(wide_zero, ranks)
    partial = registers(zero, ranks)  # a run's part of `total`, which is float64 and slower
    rank_stride, ahead = batch * windows * channels, -(-pixels // windows)

    for job in range(jobs[0], jobs[1]):
        place = sample, channel, lanes = place_job(job, channels)
        upcoming = place_job(job + 1, channels)
        read_tile(pointer(grad), grad_tile, windows, place, plan)
        if x is not None:
            read_tile(pointer(x), x_tile, pixels, place, plan)
        for pixel in range(pixels):
            store(grad_x_tile, pixel * pitch, pitch, zero)
        for rank in range(len(ranks)):
            weight[rank], total[rank] = splat(1, grad_tile), wide_zero
            if weights is not None:
                weight[rank] = load(pointer(weights), rank * channels + channel, lanes)
        window = 0
        while window < windows:
            run, corner, count = _start_run(window, axes, pitch, listed)
            for rank in range(len(ranks)):
                partial[rank] = zero
            for _ in range(run):
                prefetch_next(pointer(grad_x), window * ahead, ahead, pixels, place, plan)
                if x is not None:
                    prefetch_next(pointer(x), window * ahead, ahead, pixels, upcoming, plan)
                prefetch_next(pointer(grad), window, 1, windows, upcoming, plan)
                incoming = load(grad_tile, window * pitch, pitch)
                at = (sample * windows + window) * channels + channel
                for rank in range(len(ranks)):
                    tap[rank] = load(pointer(taps), rank * rank_stride + at, lanes)
                    share[rank], top[rank] = incoming * weight[rank], zero
                for entry in range(count):
                    offset, number = corner + listed[2 * entry], listed[2 * entry + 1]
                    value = zero if x is None else load(x_tile, offset, LANES)
                    added = load(grad_x_tile, offset, LANES)
                    for rank in range(len(ranks)):
                        chosen = tap[rank] == number
                        added = where(chosen, added + share[rank], added)
                        top[rank] = where(chosen, value, top[rank])
                    store(grad_x_tile, offset, LANES, added)
                if x is not None:
                    _silence_infinities(top, weight, ranks, zero)
                    for rank in range(len(ranks)):
                        partial[rank] = partial[rank] + incoming * top[rank]
                window, corner = window + 1, corner + axes[2][3] * pitch
            for rank in range(len(ranks)):
                total[rank] = total[rank] + partial[rank]
        write_tile(pointer(grad_x), grad_x_tile, pixels, place, plan)
        if x is not None:
            for rank in range(len(ranks)):
                at = (sample * len(ranks) + rank) * channels + channel
                store(pointer(sums), at, lanes, total[rank])


@inline
def _silence_infinities(top: Any, weight: Any, ranks: Any, zero: Any) -> None:
    """Zero the infinite values whose weight is zero. Only the two ends need testing for any."""
    if any_nan((top[0] + top[len(ranks) - 1]) * 0):
        for rank in range(len(ranks)):
            infinite = (top[rank] == inf) | (top[rank] == -inf)
            top[rank] = where((weight[rank] == 0) & infinite, zero, top[rank])


@inline
def _volumes(axes: Any) -> tuple[int, int]:
    return axes[0][0] * axes[1][0] * axes[2][0], axes[0][1] * axes[1][1] * axes[2][1]


@helper
def _start_run(window: int, axes: Any, pitch: int, listed: Any) -> tuple[int, int, int]:
    """Begin a *run*: windows in a row, from this one on, that have the same real taps.

    Lists each real tap's offset from the window's corner, and its number. Returns the length of
    the run, the first corner's offset in the tile, and the number of real taps.
    """
    depth, height, width = axes
    d0 = window // width[1] // height[1] * depth[3] - depth[4]
    h0 = window // width[1] % height[1] * height[3] - height[4]
    w0 = window % width[1] * width[3] - width[4]
    count = number = 0
    for d in range(0, depth[2] * depth[5], depth[5]):
        for h in range(0, height[2] * height[5], height[5]):
            for w in range(0, width[2] * width[5], width[5]):
                if 0 <= d0 + d < depth[0] and 0 <= h0 + h < height[0] and 0 <= w0 + w < width[0]:
                    listed[2 * count] = ((d * height[0] + h) * width[0] + w) * pitch
                    listed[2 * count + 1] = number
                    count += 1
                number += 1
    room = width[0] - 1 - (w0 + (width[2] - 1) * width[5])
    run = room // width[3] + 1 if w0 >= 0 and room >= 0 else 1
    corner = ((d0 * height[0] + h0) * width[0] + w0) * pitch
    return min(run, width[1] - window % width[1], LONGEST_RUN), corner, count
