"""Optimiser settings for the pooling parameters."""

from typing import Any

from torch import nn

from orderless.alpha.global_sorted import GlobalSortedPool
from orderless.alpha.pool import AlphaBase
from orderless.rank.modules import SortedPool

ALPHA_SPEEDUP = 10  # as Simon et al. train it


def param_groups(model: nn.Module, *, lr: float, weight_decay: float) -> list[dict[str, Any]]:
    """Split a model's parameters so that weight decay spares α and the rank logits.

    Decay would pull the logits towards uniform weights, and α towards zero. α also gets ten times
    the rate. The groups come in this order: others, logits, α; empty ones are left out.

    >>> import torch, orderless
    >>> net = nn.Sequential(nn.Conv2d(3, 8, 3), orderless.SortedPool2d(8, 2))
    >>> optimiser = torch.optim.SGD(param_groups(net, lr=0.1, weight_decay=5e-4))
    >>> [group["weight_decay"] for group in optimiser.param_groups]
    [0.0005, 0.0]
    """
    mixes = [each for each in model.modules() if isinstance(each, SortedPool | GlobalSortedPool)]
    logits = [mix.logits for mix in mixes]
    pools = [module for module in model.modules() if isinstance(module, AlphaBase)]
    alphas = [pool.alpha for pool in pools if isinstance(pool.alpha, nn.Parameter)]
    special = {id(parameter) for parameter in [*logits, *alphas]}
    ordinary = [parameter for parameter in model.parameters() if id(parameter) not in special]
    groups = [
        {"params": ordinary, "lr": lr, "weight_decay": weight_decay},
        {"params": logits, "lr": lr, "weight_decay": 0.0},
        {"params": alphas, "lr": ALPHA_SPEEDUP * lr, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]
