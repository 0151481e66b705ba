"""Triton kernels. Each lane owns one element of the result, so nothing needs atomics.

Both layouts are seen as (outer, depth, height, width, inner): contiguous is (B*C, ..., 1), and
channels-last is (B, ..., C). Sizes are run-time values, so a new batch or image size compiles
nothing. WINDOW is (kernel, stride, padding, dilation), each for three axes. WIDE asks for 64-bit
offsets, which are slower.
"""

import triton
import triton.language as tl

SIZES = ["total", "depth", "height", "width", "out_depth", "out_height", "out_width", "channels"]
kernel = triton.jit(do_not_specialize=SIZES)


@triton.jit
def _widen(value: tl.tensor) -> tl.tensor:
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value


@triton.jit
def _split(
    index: tl.tensor, depth: tl.tensor, height: tl.tensor, width: tl.tensor, inner: tl.tensor
) -> tl.tuple:
    pixel = index // inner
    row = pixel // width
    plane = row // height
    return plane // depth, plane % depth, row % height, pixel % width, index % inner


@triton.jit
def _locate(
    place: tl.tuple, tap: tl.tensor, size: tl.tuple, inner: tl.tensor, WINDOW: tl.constexpr
) -> tl.tuple:
    """The offset in the input of a window's tap, and whether it is real."""
    outer, d, h, w, lane = place
    d = d * WINDOW[3] - WINDOW[6] + tap // (WINDOW[1] * WINDOW[2]) * WINDOW[9]
    h = h * WINDOW[4] - WINDOW[7] + tap // WINDOW[2] % WINDOW[1] * WINDOW[10]
    w = w * WINDOW[5] - WINDOW[8] + tap % WINDOW[2] * WINDOW[11]
    real = (d >= 0) & (d < size[0]) & (h >= 0) & (h < size[1]) & (w >= 0) & (w < size[2])
    return (((outer * size[0] + d) * size[1] + h) * size[2] + w) * inner + lane, real


@triton.jit
def _weighable(value: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.where((weight == 0) & (tl.abs(value) == float("inf")), 0, value)


@triton.jit
def _insert(
    top: tl.tuple,
    taps: tl.tuple,
    value: tl.tensor,
    tap: tl.tensor,
    real: tl.tensor,
    RANKS: tl.constexpr,
) -> tl.tuple:
    new_top, new_taps = (), ()
    for rank in tl.static_range(RANKS):
        wins = real & (value >= top[rank])
        new_top += (tl.where(wins, value, top[rank]),)
        new_taps += (tl.where(wins, tap, taps[rank]),)
        value, tap = tl.where(wins, top[rank], value), tl.where(wins, taps[rank], tap)
    return new_top, new_taps


@kernel
def forward(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    taps: tl.tensor,
    total: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_depth: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    channels: tl.tensor,
    WINDOW: tl.constexpr,
    RANKS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`total` counts the outputs."""
    TAPS: tl.constexpr = WINDOW[0] * WINDOW[1] * WINDOW[2]
    index = tl.program_id(0).to(tl.int64 if WIDE else tl.int32) * BLOCK + tl.arange(0, BLOCK)
    active = index < total
    inner = channels if CHANNELS_LAST else 1
    place = _split(index, out_depth, out_height, out_width, inner)

    zero, count = _widen(tl.zeros([BLOCK], x.dtype.element_ty)), tl.zeros([BLOCK], tl.int32)
    nan, nan_tap = zero, count
    top, top_taps = (), ()
    for _ in tl.static_range(RANKS):
        top += (zero - float("inf"),)
        top_taps += (count,)
    # Going backwards with >= sends ties to the first tap, and lets a real -inf in.
    for step in tl.range(TAPS, loop_unroll_factor=TAPS if TAPS <= 9 else 1):
        tap = TAPS - 1 - step
        offset, real = _locate(place, tap, (depth, height, width), inner, WINDOW)
        value = _widen(tl.load(x + offset, active & real, other=0))
        nan, nan_tap = tl.where(nan == nan, value, nan), tl.where(nan == nan, tap, nan_tap)
        top, top_taps = _insert(top, top_taps, value, tap, real, RANKS)
        count += real.to(tl.int32)

    ranked, ranked_tap, result, at = top[0], top_taps[0], zero, index
    for rank in tl.static_range(RANKS):
        ranked = tl.where(nan != nan, nan, tl.where(rank < count, top[rank], ranked))
        ranked_tap = tl.where(rank < count, top_taps[rank], ranked_tap)
        ranked_tap = tl.where(nan != nan, nan_tap, ranked_tap)
        if weights is not None:
            channel = place[4] if CHANNELS_LAST else place[0] % channels
            weight = tl.load(weights + rank * channels + channel)
            result += weight * _weighable(ranked, weight)
            tl.store(taps + at, ranked_tap, active)
            at += total
    if weights is None:
        result = ranked
        tl.store(taps + index, ranked_tap, active)
    tl.store(out + index, tl.where(count > 0, result, float("-inf")), active)


@triton.jit
def _covering(
    pixel: tl.tensor, step: tl.tensor, count: tl.tensor, WINDOW: tl.constexpr, AXIS: tl.constexpr
) -> tl.tuple:
    """Along one axis: the step-th last window that may cover a pixel, its tap there, and if so."""
    shifted = pixel + WINDOW[6 + AXIS]
    window = shifted // WINDOW[3 + AXIS] - step
    distance = shifted - window * WINDOW[3 + AXIS]
    tap = distance // WINDOW[9 + AXIS]
    on_a_tap = (distance % WINDOW[9 + AXIS] == 0) & (tap < WINDOW[AXIS])
    return window, tap, on_a_tap & (window >= 0) & (window < count)


@kernel
def input_gradient(
    grad: tl.tensor,
    taps: tl.tensor,
    weights: tl.tensor,
    grad_x: tl.tensor,
    total: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_depth: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    channels: tl.tensor,
    WINDOW: tl.constexpr,
    RANKS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each of the `total` inputs gathers from the windows that chose it."""
    DEPTHS: tl.constexpr = (WINDOW[0] - 1) * WINDOW[9] // WINDOW[3] + 1
    ROWS: tl.constexpr = (WINDOW[1] - 1) * WINDOW[10] // WINDOW[4] + 1
    COLUMNS: tl.constexpr = (WINDOW[2] - 1) * WINDOW[11] // WINDOW[5] + 1
    COVERS: tl.constexpr = DEPTHS * ROWS * COLUMNS
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    active = index < total
    inner = channels if CHANNELS_LAST else 1
    outer, d, h, w, lane = _split(index, depth, height, width, inner)
    channel = lane if CHANNELS_LAST else outer % channels
    outputs = total.to(INDEX) // depth // height // width * out_depth * out_height * out_width

    result = _widen(tl.zeros([BLOCK], grad.dtype.element_ty))
    # Unrolled, many loads take Triton minutes to compile.
    FEW: tl.constexpr = COVERS * RANKS <= 16
    for step in tl.range(COVERS, loop_unroll_factor=COVERS if FEW else 1):
        od, tap_d, covers_d = _covering(d, step // (ROWS * COLUMNS), out_depth, WINDOW, 0)
        oh, tap_h, covers_h = _covering(h, step // COLUMNS % ROWS, out_height, WINDOW, 1)
        ow, tap_w, covers_w = _covering(w, step % COLUMNS, out_width, WINDOW, 2)
        covers = active & covers_d & covers_h & covers_w
        at = (((outer * out_depth + od) * out_height + oh) * out_width + ow) * inner + lane
        tap = (tap_d * WINDOW[1] + tap_h) * WINDOW[2] + tap_w
        incoming = _widen(tl.load(grad + at, covers, other=0))
        for rank in tl.range(RANKS, loop_unroll_factor=RANKS if RANKS <= 4 else 1):
            chosen = covers & (tl.load(taps + at + rank * outputs, covers, other=0) == tap)
            share = incoming
            if weights is not None:
                share = incoming * tl.load(weights + rank * channels + channel)
            result += tl.where(chosen, share, 0)
    tl.store(grad_x + index, result, active)


@kernel
def weight_gradient(
    grad: tl.tensor,
    taps: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    total: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_depth: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    channels: tl.tensor,
    WINDOW: tl.constexpr,
    RANKS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum ROWS windows of COLUMNS channels into `sums` (parts, K, C); `total` counts outputs."""
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    blocks = tl.cdiv(channels, COLUMNS)
    part = (tl.program_id(0) // blocks).to(INDEX)
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    row, channel = part * ROWS + tl.arange(0, ROWS)[:, None], column[None, :]
    active = (row < total // channels) & (channel < channels)
    windows = out_depth.to(INDEX) * out_height * out_width
    if CHANNELS_LAST:
        index = row * channels + channel
    else:
        index = (row // windows * channels + channel) * windows + row % windows
    inner = channels if CHANNELS_LAST else 1
    place = _split(index, out_depth, out_height, out_width, inner)

    incoming = _widen(tl.load(grad + index, active, other=0))
    for rank in range(RANKS):
        tap = tl.load(taps + index + rank * total.to(INDEX), active, other=0).to(tl.int32)
        offset, real = _locate(place, tap, (depth, height, width), inner, WINDOW)
        value = _widen(tl.load(x + offset, active & real, other=0))
        weight = tl.load(weights + rank * channels + channel, channel < channels, other=0)
        summed = tl.sum(incoming * _weighable(value, weight), 0)
        tl.store(sums + (part * RANKS + rank) * channels + column, summed, column < channels)
