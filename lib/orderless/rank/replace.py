"""Swap the max pools of an existing model for rank pools."""

from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from orderless.rank import modules
from orderless.rank.window import PoolingError

Model = TypeVar("Model", bound=nn.Module)
Usage = tuple[int, torch.device, torch.dtype]  # a pool's input: channels, device, dtype

MAX_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
KTH_MAX_POOLS = (modules.KthMaxPool1d, modules.KthMaxPool2d, modules.KthMaxPool3d)
SORTED_POOLS = (modules.SortedPool1d, modules.SortedPool2d, modules.SortedPool3d)


def replace_max_pools(
    model: Model,
    example: Tensor | tuple[Any, ...],
    *,
    ranks: int | None = None,
    init: str = "max",
    k: int | None = None,
) -> Model:
    """Replace each `nn.MaxPool` module by sorted pooling, or by k-th max pooling if `k` is given.

    `example` is an input, or a tuple of arguments, that the model runs once to reveal its channel
    counts. The model changes in place, and not at all if any pool cannot be replaced. Build the
    optimiser afterwards, so that it sees the new parameters.

    >>> net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2))
    >>> replace_max_pools(net, torch.rand(1, 3, 16, 16))[1].logits.shape
    torch.Size([8, 4])
    """
    if k is not None and ranks is not None:
        raise PoolingError(f"give k={k} for k-th max pooling or ranks={ranks} for sorted, not both")
    if isinstance(model, MAX_POOLS):
        raise PoolingError("a lone max pool cannot change in place: wrap it in nn.Sequential")
    named = model.named_modules(remove_duplicate=False)
    pools = {name: module for name, module in named if isinstance(module, MAX_POOLS)}
    if not pools:
        raise PoolingError(
            f"found no nn.MaxPool1d, 2d or 3d module in {type(model).__name__}; "
            "calls to torch.nn.functional.max_pool inside forward() cannot be replaced"
        )
    usages = _observe(model, example, set(pools.values()))
    replacements: dict[nn.Module, nn.Module] = {}
    for name, pool in pools.items():
        try:
            replacements[pool] = _replacement(pool, usages[pool], ranks, init, k)
        except PoolingError as error:
            raise PoolingError(f"cannot replace the pool {name!r}: {error}") from None
    for name, pool in pools.items():
        model.set_submodule(name, replacements[pool].train(pool.training))
    return model


def _observe(model: nn.Module, example: Any, pools: set[Any]) -> dict[nn.Module, set[Usage]]:
    """Run the example in eval mode, which leaves batch-norm statistics alone."""
    usages: dict[nn.Module, set[Usage]] = defaultdict(set)

    def record(pool: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            usages[pool].add((output.shape[-_kind(pool) - 2], output.device, output.dtype))

    modes = {module: module.training for module in model.modules()}
    hooks = [pool.register_forward_hook(record) for pool in pools]
    try:
        with torch.no_grad():
            model.eval()(*(example if isinstance(example, tuple) else (example,)))
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    return usages


def _replacement(
    pool: Any, usages: set[Usage], ranks: int | None, init: str, k: int | None
) -> nn.Module:
    kind = _kind(pool)
    if type(pool).forward is not MAX_POOLS[kind].forward:
        raise PoolingError(f"{type(pool).__name__} has a forward() of its own")
    if pool.return_indices:
        raise PoolingError("it has return_indices=True, and rank pools return no indices")
    geometry = pool.kernel_size, pool.stride, pool.padding, pool.dilation
    if k is not None:
        return KTH_MAX_POOLS[kind](*geometry, k=k, ceil_mode=pool.ceil_mode)
    if not usages:
        raise PoolingError("the example never reached it in eval mode, so its channels are unknown")
    counts = sorted({channels for channels, _, _ in usages})
    if len(counts) > 1:
        raise PoolingError(
            f"it is used with {' and '.join(map(str, counts))} channels, and sorted pooling has "
            "weights per channel; give each use its own module, or pass k"
        )
    channels, device, dtype = next(iter(usages))
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        dtype = torch.promote_types(dtype, torch.float32)  # autocast narrows only activations
    options = {"ranks": ranks, "init": init, "ceil_mode": pool.ceil_mode}
    return SORTED_POOLS[kind](channels, *geometry, **options, device=device, dtype=dtype)


def _kind(pool: nn.Module) -> int:
    return next(kind for kind, cls in enumerate(MAX_POOLS) if isinstance(pool, cls))
