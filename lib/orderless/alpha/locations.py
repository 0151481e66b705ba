"""Feature maps as one orderless set of local features."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn

Maps = Tensor | Sequence[Tensor]
Masks = Tensor | Sequence[Tensor | None] | None


def local_features(maps: Maps, mask: Masks = None) -> tuple[Tensor, Tensor]:
    """Features (B, n, D), by map and then row-major, and their weights (B, n, 1) in the mean.

    Both are at least float32. A masked location has weight 0, and harmless features of 1.
    """
    every = [maps] if isinstance(maps, Tensor) else list(maps)
    shapes = [tuple(each.shape) for each in every]
    if not every or any(len(s) < 3 or 0 in s[1:] or s[:2] != shapes[0][:2] for s in shapes):
        raise ValueError(
            "expected maps of shape (batch, channels, *space), with the same batch and channels "
            f"and at least one location each, but got {shapes}"
        )
    rows = [each.flatten(2).transpose(1, 2) for each in every]
    y = widened(torch.cat(rows, 1) if len(rows) > 1 else rows[0])
    if mask is None:
        return y, torch.ones_like(y[..., :1]) / y.shape[1]
    masks = [mask] if isinstance(mask, Tensor) else list(mask)
    if len(masks) != len(every):
        raise ValueError(f"got {len(masks)} masks for {len(every)} maps; pass one for each")
    valid = torch.cat([valid_in(*pair).flatten(1) for pair in zip(every, masks, strict=True)], 1)
    weights = valid.to(y.dtype) / valid.sum(1, keepdim=True).clamp(min=1)
    return y.where(valid[..., None], 1), weights[..., None]


def valid_in(x: Tensor, mask: Tensor | None) -> Tensor:
    """A mask for x (B, C, *space), checked, as booleans (B, *space)."""
    shape = (x.shape[0], *x.shape[2:])
    if mask is None:
        return x.new_ones(shape, dtype=torch.bool)
    given = mask.squeeze(1) if mask.dim() == x.dim() else mask
    if given.shape != shape:
        raise ValueError(
            f"the mask for an input {tuple(x.shape)} must be {shape}, not {tuple(mask.shape)}"
        )
    return given.to(x.device, torch.bool)


def widened(x: Tensor) -> Tensor:
    """At least float32: an activation of 300 overflows float16 when squared."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def full_precision(device: torch.device) -> AbstractContextManager:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def fx_node(module: nn.Module, maps: Any, mask: Any) -> Any:
    """Under torch.fx, one node for the whole module, which reads shapes; otherwise None."""
    first = maps[0] if isinstance(maps, list | tuple) and maps else maps
    if not isinstance(first, fx.Proxy):
        return None
    tracer: Any = first.tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (maps, mask), {})
