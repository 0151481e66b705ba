"""The geometry of a pooling window, with `max_pool`'s rules."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

from torch import SymInt

Size = int | Sequence[int]


class PoolingError(ValueError, RuntimeError):
    """Arguments that cannot be pooled. Also a RuntimeError, which is what `max_pool` raises."""


class Window(NamedTuple):
    """One entry per spatial axis in each field. A window's *taps* count from 0, row-major."""

    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    ceil_mode: bool

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)

    def output_size(self, size: Sequence[int]) -> list[int]:
        """The spatial size of the output for an input of spatial size `size`."""
        counts = []
        for length, kernel, stride, padding, dilation in zip(size, *self[:4], strict=True):
            slack = length + 2 * padding - dilation * (kernel - 1) - 1
            count = (slack + (stride - 1 if self.ceil_mode else 0)) // stride + 1
            if self.ceil_mode and (count - 1) * stride >= length + padding:
                count -= 1  # the last window may not start in the padding
            if count < 1:
                raise PoolingError(
                    f"an input of size {tuple(size)} is too small for "
                    f"kernel_size={tuple(self.kernel_size)} with padding={tuple(self.padding)} "
                    f"and dilation={tuple(self.dilation)}"
                )
            counts.append(count)
        return counts

    def axes(self, size: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        """(input length, output length, kernel, stride, padding, dilation) for three axes.

        Kernels are written for volumes, so missing axes are filled with trivial ones.
        """
        real = tuple(zip(size, self.output_size(size), *self[:4], strict=True))
        return ((1, 1, 1, 1, 0, 1),) * (3 - len(real)) + real

    def check_rank(self, name: str, rank: Any) -> int:
        if not _is_integer(rank) or not 1 <= rank <= self.taps:
            raise PoolingError(
                f"{name}={rank!r} is not a rank of a window of size {tuple(self.kernel_size)}: "
                f"use an integer from 1 (the largest value) to {self.taps} (the smallest)"
            )
        return int(rank)


def make_window(
    dims: int,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    ceil_mode: bool,
) -> Window:
    """Expand and check `max_pool`'s arguments."""
    kernel = _per_axis("kernel_size", kernel_size, dims, least=1)
    no_stride = stride is None or (isinstance(stride, tuple | list) and len(stride) == 0)
    window = Window(
        kernel,
        kernel if no_stride else _per_axis("stride", stride, dims, least=1),
        _per_axis("padding", padding, dims, least=0),
        _per_axis("dilation", dilation, dims, least=1),
        bool(ceil_mode),
    )
    if any(pad > length // 2 for pad, length in zip(window.padding, kernel, strict=True)):
        raise PoolingError(f"padding={padding} must be at most half of kernel_size={kernel_size}")
    return window


def _per_axis(name: str, value: Any, dims: int, *, least: int) -> tuple[int, ...]:
    if type(value) is int and value >= least:  # the usual case, on every call
        return (value,) * dims
    entries = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(entries) not in (1, dims) or not all(_is_integer(n) and n >= least for n in entries):
        raise PoolingError(
            f"{name}={value!r} must be an integer of at least {least}, or a tuple of {dims} of them"
        )
    return tuple(int(n) for n in entries) * (dims // len(entries))


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | Integral | SymInt) and not isinstance(value, bool)
