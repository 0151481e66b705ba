"""Copy a job between its tensor and a tile. Only this file knows the two memory layouts.

A *job* is 16 channels of one sample, and a *tile* holds it as (pixels, pitch) floats, small enough
to stay in cache. `plan` is (axes, batch, channels, channels_last, pitch).
"""

from typing import Any

from numba import njit

from orderless.rank.simd import LANES, load, prefetch, registers, splat, store, transpose

helper = njit(cache=True, error_model="numpy")
inline = njit(forceinline=True, error_model="numpy")
SQUARE = (0,) * LANES


@inline
def place_job(job: int, channels: int) -> tuple[int, int, int]:
    """A job's sample, first channel and number of channels."""
    sample, block = divmod(job, (channels + LANES - 1) // LANES)
    return sample, block * LANES, min(LANES, channels - block * LANES)


@inline
def prefetch_next(tensor: Any, first: int, count: int, pixels: int, place: Any, plan: Any) -> None:
    """Fetch `count` pixels of the job at `place` from memory, while the current job computes."""
    (sample, channel, _), (_, _, channels, channels_last, _) = place, plan
    start = sample * channels * pixels + (channel if channels_last else channel * pixels)
    step = channels if channels_last else LANES
    for pixel in range(first, first + count):
        prefetch(tensor, start + pixel * step)


@helper
def read_tile(tensor: Any, tile: Any, pixels: int, place: Any, plan: Any) -> None:
    (sample, channel, lanes), (_, _, channels, channels_last, pitch) = place, plan
    if channels_last:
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
def write_tile(tensor: Any, tile: Any, pixels: int, place: Any, plan: Any) -> None:
    (sample, channel, lanes), (_, _, channels, channels_last, pitch) = place, plan
    if channels_last:
        first = sample * pixels * channels + channel
        for pixel in range(pixels):
            store(tensor, first + pixel * channels, lanes, load(tile, pixel * pitch, pitch))
        return
    first, square = (sample * channels + channel) * pixels, registers(splat(0, tile), SQUARE)
    for pixel in range(0, pixels, LANES):
        for row in range(LANES):
            square[row] = load(tile, (pixel + row) * pitch, pitch if pixel + row < pixels else 0)
        transpose(square)
        for row in range(lanes):
            store(tensor, first + row * pixels + pixel, pixels - pixel, square[row])
