"""numba kernels. A vector holds one pixel of 8 or 16 channels, so all lanes follow the same taps.

Each job is pooled in a tile. A job owns everything that it writes, so results do not depend on how
jobs are shared among threads. Inner loops move whole vectors even in a narrower tile, which saves a
branch: the spare lanes are dropped, or get 0 added.

`ranks` is a tuple whose length is the number of ranks. That makes the number part of the type,
and numba compiles, and caches, one unrolled kernel for each. `numbers` is one flat tuple, which
numba takes far faster than nested ones: `Window.axes`, and then a `Plan`.
"""

from functools import partial
from math import inf
from typing import Any

import numpy as np

from orderless.rank.kernels.cpu.simd import (
    LANES,
    any_nan,
    load,
    pointer,
    prefetch,
    registers,
    shifted,
    splat,
    store,
    where,
)
from orderless.rank.kernels.cpu.tiles import (
    Plan,
    cached,
    drain,
    fetch,
    helper,
    inline,
    place_job,
    read_tile,
    stream_of,
    tile_of,
    write_tile,
)

kernel = partial(cached, nogil=True)
FETCHED = 5  # vectors of input to prefetch for each window
TAPS_LEAD = 4096  # entries between the kernel's place in `taps` and what it prefetches
LONGEST_RUN = 256  # windows whose weight gradients may be summed in float32


@kernel
def forward(
    x: Any,
    weights: Any,
    out: Any,
    taps: Any,
    ranks: Any,
    numbers: Any,
    memory: Any,
    floats: Any,
    listed: Any,
    first: int,
    stop: int,
) -> None:
    plan, axes, pixels, windows = _unpacked(numbers)
    x_spare = _aligned(memory)
    out_spare = shifted(x_spare, pixels * plan.pitch, x_spare)
    zero, first_tap = splat(0, x_spare), splat(0, pointer(taps))
    weight, top, tap = registers(zero, ranks), registers(zero, ranks), registers(first_tap, ranks)
    channels, pitch, last = plan.channels, plan.pitch, len(ranks) - 1
    rank_stride = plan.batch * windows * channels

    for job in range(first, stop):
        place = sample, channel, width = place_job(job, plan)
        x_tile = tile_of(pointer(x), x_spare, pixels, place, plan)
        out_tile = tile_of(pointer(out), out_spare, windows, place, plan)
        own_windows = stream_of(job, windows, windows, plan)
        upcoming = stream_of(job + 1 - plan.in_place, pixels, windows, plan)
        read_tile(pointer(x), x_tile, pixels, place, plan)
        start = done = 0
        while start < windows:
            run, run_corner, count = _start_run(start, axes, pointer(listed))
            for block in range(0, width, LANES):
                lanes, corner = width - block, run_corner
                whole = lanes if plan.in_place else LANES
                if weights is not None:
                    for rank in range(len(ranks)):
                        weight[rank] = load(
                            pointer(weights), rank * channels + channel + block, lanes
                        )
                for window in range(start, start + run):
                    fetch(pointer(x), upcoming, done, FETCHED)
                    fetch(pointer(out), own_windows, done, 1)
                    _rank_window(
                        shifted(x_tile, corner * pitch + block, x_tile),
                        pitch,
                        whole,
                        pointer(listed),
                        count,
                        ranks,
                        top,
                        tap,
                        pointer(taps),
                    )
                    at = (sample * windows + window) * channels + channel + block
                    if weights is None:
                        result = top[last]
                        store(pointer(taps), at, lanes, tap[last])
                    else:
                        _silence_infinities(top, weight, ranks, zero)
                        result = zero
                        for rank in range(len(ranks)):
                            result = result + weight[rank] * top[rank]
                            prefetch(pointer(taps), rank * rank_stride + at + TAPS_LEAD)
                            store(pointer(taps), rank * rank_stride + at, lanes, tap[rank])
                    result = result if count else splat(-inf, x_tile)
                    store(out_tile, window * pitch + block, min(pitch, whole), result)
                    done, corner = done + 1, corner + axes[2][3]
            start += run
        write_tile(pointer(out), out_tile, windows, place, plan)


@inline
def _rank_window(
    tile: Any,
    pitch: int,
    lanes: int,
    listed: Any,
    count: int,
    ranks: Any,
    top: Any,
    tap: Any,
    taps: Any,
) -> None:
    """Fill `top` and `tap` with a window's largest values, by insertion.

    It goes backwards, and a newcomer wins a tie, so ties go to the first tap.
    """
    value, origin, probe = splat(-inf, tile), splat(0, taps), splat(0, tile)
    for filled in range(len(ranks)):
        if filled < count:  # else the smallest real value repeats
            entry = count - 1 - filled
            value = load(tile, listed[2 * entry] * pitch, lanes)
            probe = probe + value
            value, origin = _insert(
                value, splat(listed[2 * entry + 1], taps), top, tap, ranks, filled
            )
        top[filled], tap[filled] = value, origin
    for entry in range(count - 1 - len(ranks), -1, -1):
        value = load(tile, listed[2 * entry] * pitch, lanes)
        probe = probe + value
        _insert(value, splat(listed[2 * entry + 1], taps), top, tap, ranks, len(ranks))
    if any_nan(probe):  # rare, so it gets a pass of its own. The last NaN takes every rank.
        for entry in range(count):
            value = load(tile, listed[2 * entry] * pitch, lanes)
            for rank in range(len(ranks)):
                top[rank] = where(value == value, top[rank], value)
                tap[rank] = where(value == value, tap[rank], listed[2 * entry + 1])


@inline
def _insert(value: Any, origin: Any, top: Any, tap: Any, ranks: Any, filled: int) -> Any:
    """Put a value among the first `filled` ranks, and return the one that falls out."""
    for rank in range(len(ranks)):  # a constant count, or the loop would not unroll
        if rank < filled:
            stays = top[rank] > value
            top[rank], value = where(stays, top[rank], value), where(stays, value, top[rank])
            tap[rank], origin = where(stays, tap[rank], origin), where(stays, origin, tap[rank])
    return value, origin


@kernel
def backward(
    grad: Any,
    taps: Any,
    x: Any,
    weights: Any,
    grad_x: Any,
    sums: Any,
    ranks: Any,
    numbers: Any,
    memory: Any,
    floats: Any,
    listed: Any,
    first: int,
    stop: int,
) -> None:
    """Fill `grad_x` and, given `x`, add each sample's weight gradients to `sums` (B, K, C)."""
    plan, axes, pixels, windows = _unpacked(numbers)
    channels, pitch, grad_spare = plan.channels, plan.pitch, _aligned(memory)
    ring, ring_pitch, ring_mask = _aligned(floats), plan.ring_pitch, plan.ring_mask
    x_tile = x_spare = shifted(grad_spare, windows * pitch, grad_spare)
    zero, entries = splat(0, grad_spare), pointer(listed)
    weight, share, top = registers(zero, ranks), registers(zero, ranks), registers(zero, ranks)
    tap = registers(splat(0, pointer(taps)), ranks)
    partial = registers(zero, ranks)  # a run's part of `sums`, which is float64 and slower
    rank_stride = plan.batch * windows * channels

    for job in range(first, stop):
        place = sample, channel, width = place_job(job, plan)
        grad_x_tile = tile_of(pointer(grad_x), pointer(grad_x), pixels, place, plan)
        grad_tile = tile_of(pointer(grad), grad_spare, windows, place, plan)
        own_pixels = stream_of(job, pixels, windows, plan)
        next_pixels = stream_of(job + 1 - plan.in_place, pixels, windows, plan)
        next_windows = stream_of(job + 1 - plan.in_place, windows, windows, plan)
        read_tile(pointer(grad), grad_tile, windows, place, plan)
        if x is not None:
            x_tile = tile_of(pointer(x), x_spare, pixels, place, plan)
            read_tile(pointer(x), x_tile, pixels, place, plan)
        start = done = drained = 0
        while start < windows:
            run, run_corner, count = _start_run(start, axes, pointer(listed))
            finished = min(
                start // plan.slab_windows * plan.slab_stride - plan.slab_padding, pixels
            )
            if plan.in_place and finished > drained:
                drain(grad_x_tile, ring, drained, finished, width, plan)
                drained = finished
            for block in range(0, width, LANES):
                lanes, corner = width - block, run_corner
                whole = lanes if plan.in_place else LANES
                for rank in range(len(ranks)):
                    weight[rank], partial[rank] = splat(1, grad_tile), zero
                    if weights is not None:
                        weight[rank] = load(
                            pointer(weights), rank * channels + channel + block, lanes
                        )
                for window in range(start, start + run):
                    fetch(pointer(grad_x), own_pixels, done, FETCHED)
                    if x is not None:
                        fetch(pointer(x), next_pixels, done, FETCHED)
                    fetch(pointer(grad), next_windows, done, 1)
                    incoming = load(grad_tile, window * pitch + block, min(pitch, whole))
                    at = (sample * windows + window) * channels + channel + block
                    for rank in range(len(ranks)):
                        prefetch(pointer(taps), rank * rank_stride + at + TAPS_LEAD)
                        tap[rank] = load(pointer(taps), rank * rank_stride + at, lanes)
                        share[rank], top[rank] = incoming * weight[rank], zero
                    for entry in range(count):
                        pixel, number = corner + entries[2 * entry], entries[2 * entry + 1]
                        value = zero if x is None else load(x_tile, pixel * pitch + block, whole)
                        offset = (pixel & ring_mask) * ring_pitch + block
                        added = load(ring, offset, LANES)
                        for rank in range(len(ranks)):
                            chosen = tap[rank] == number
                            added = where(chosen, added + share[rank], added)
                            top[rank] = where(chosen, value, top[rank])
                        store(ring, offset, LANES, added)
                    if x is not None:
                        _silence_infinities(top, weight, ranks, zero)
                        for rank in range(len(ranks)):
                            partial[rank] = partial[rank] + incoming * top[rank]
                    done, corner = done + 1, corner + axes[2][3]
                if x is not None:
                    for rank in range(len(ranks)):
                        at = (sample * len(ranks) + rank) * channels + channel + block
                        store(
                            pointer(sums), at, lanes, load(pointer(sums), at, lanes) + partial[rank]
                        )
            start += run
        if plan.in_place:
            drain(grad_x_tile, ring, drained, pixels, width, plan)
        write_tile(pointer(grad_x), ring, pixels, place, plan)


@inline
def _unpacked(numbers: Any) -> Any:
    """The plan, the axes, and the numbers of pixels and windows."""
    depth, height, width = numbers[:6], numbers[6:12], numbers[12:18]
    pixels, windows = depth[0] * height[0] * width[0], depth[1] * height[1] * width[1]
    return Plan(*numbers[18:]), (depth, height, width), pixels, windows


@inline
def _aligned(memory: Any) -> Any:
    """So that no vector straddles two cache lines."""
    return shifted(
        pointer(memory), -np.int64(memory.ctypes.data) % 64 // memory.itemsize, pointer(memory)
    )


@inline
def _silence_infinities(top: Any, weight: Any, ranks: Any, zero: Any) -> None:
    """Zero the infinite values whose weight is zero. Only the two ends need testing for any."""
    if any_nan((top[0] + top[len(ranks) - 1]) * 0):
        for rank in range(len(ranks)):
            infinite = (top[rank] == inf) | (top[rank] == -inf)
            top[rank] = where((weight[rank] == 0) & infinite, zero, top[rank])


@helper
def _start_run(window: int, axes: Any, listed: Any) -> tuple[int, int, int]:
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
                    listed[2 * count] = (d * height[0] + h) * width[0] + w
                    listed[2 * count + 1] = number
                    count += 1
                number += 1
    room = width[0] - 1 - (w0 + (width[2] - 1) * width[5])
    run = room // width[3] + 1 if w0 >= 0 and room >= 0 else 1
    corner = (d0 * height[0] + h0) * width[0] + w0
    return min(run, width[1] - window % width[1], LONGEST_RUN), corner, count
