"""Find a job's pixels, or copy them between its tensor and a tile. Only this file knows layouts.

A *job* is `width` channels of one sample, and a *tile* holds it as (pixels, pitch) numbers, few
enough to stay in cache. A channels-last tensor of whole vectors has that form already, and
serves *in place* as its own tile.
"""

from typing import Any, NamedTuple

from numba import njit

from orderless.rank.kernels.cpu.simd import (
    LANES,
    load,
    prefetch,
    registers,
    shifted,
    splat,
    store,
    transpose,
)


def cached(function: Any, **options: Any) -> Any:
    try:
        return njit(cache=True, error_model="numpy", **options)(function)
    except RuntimeError:  # neither the install nor the home can be written
        return njit(error_model="numpy", **options)(function)


helper = cached
inline = njit(forceinline=True, error_model="numpy")
SQUARE = (0,) * LANES
MOST_FETCHED = 5  # vectors for each window
LEAD = 2**15  # elements between the kernel's place in a tensor and what it prefetches


class Plan(NamedTuple):
    batch: int
    channels: int
    channels_last: int
    in_place: int
    width: int
    pitch: int


@inline
def place_job(job: int, plan: Plan) -> tuple[int, int, int]:
    """A job's sample, first channel and number of channels."""
    sample, part = divmod(job, (plan.channels + plan.width - 1) // plan.width)
    return sample, part * plan.width, min(plan.width, plan.channels - part * plan.width)


@inline
def tile_of(tensor: Any, spare: Any, pixels: int, place: Any, plan: Plan) -> Any:
    if plan.in_place:
        return shifted(tensor, place[0] * pixels * plan.channels + place[1], spare)
    return spare


@inline
def stream_of(job: int, pixels: int, plan: Plan) -> tuple[int, int]:
    """The start and step of what to prefetch: this job's vectors, or in place those further on."""
    sample, channel, _ = place_job(job, plan)
    start = sample * plan.channels * pixels
    if plan.in_place:
        return start + LEAD, LANES
    return (
        (start + channel, plan.channels)
        if plan.channels_last
        else (start + channel * pixels, LANES)
    )


@inline
def fetch(tensor: Any, stream: tuple[int, int], done: int, count: int) -> None:
    """Bring vectors from memory while the kernel computes. It uses up `count` for each window."""
    for vector in range(MOST_FETCHED):  # a constant count costs less than a loop
        prefetch(tensor, stream[0] + (done * count + vector) * stream[1])


@helper
def read_tile(tensor: Any, tile: Any, pixels: int, place: Any, plan: Plan) -> None:
    (sample, channel, lanes), channels, pitch = place, plan.channels, plan.pitch
    if plan.in_place:
        return
    if plan.channels_last:
        first = sample * pixels * channels + channel
        for pixel in range(pixels):
            store(tile, pixel * pitch, pitch, load(tensor, first + pixel * channels, lanes))
        return
    first, square = (sample * channels + channel) * pixels, registers(splat(0, tile), SQUARE)
    for pixel in range(0, pixels, LANES):
        for row in range(LANES):
            wanted = pixels - pixel if row < lanes else 0
            square[row] = load(tensor, first + row * pixels + pixel, wanted)
        transpose(square)
        for row in range(min(LANES, pixels - pixel)):
            store(tile, (pixel + row) * pitch, pitch, square[row])


@helper
def write_tile(tensor: Any, tile: Any, pixels: int, place: Any, plan: Plan) -> None:
    (sample, channel, lanes), channels, pitch = place, plan.channels, plan.pitch
    if plan.in_place:
        return
    if plan.channels_last:
        first = sample * pixels * channels + channel
        for pixel in range(pixels):
            for block in range(0, lanes, LANES):
                vector = load(tile, pixel * pitch + block, pitch)
                store(tensor, first + pixel * channels + block, lanes - block, vector)
        return
    first, square = (sample * channels + channel) * pixels, registers(splat(0, tile), SQUARE)
    for pixel in range(0, pixels, LANES):
        for row in range(LANES):
            square[row] = load(tile, (pixel + row) * pitch, pitch if pixel + row < pixels else 0)
        transpose(square)
        for row in range(lanes):
            store(tensor, first + row * pixels + pixel, pixels - pixel, square[row])
