"""Optimiser settings for the pooling parameters."""

from typing import Any

from torch import nn

from orderless.rank.modules import SortedPool


def param_groups(model: nn.Module, *, lr: float, weight_decay: float) -> list[dict[str, Any]]:
    """Split a model's parameters so that weight decay spares the rank logits.

    Decay would pull the logits to zero, which is a preference for uniform weights.

    >>> import torch, orderless
    >>> net = nn.Sequential(nn.Conv2d(3, 8, 3), orderless.SortedPool2d(8, 2))
    >>> optimiser = torch.optim.SGD(param_groups(net, lr=0.1, weight_decay=5e-4))
    >>> [group["weight_decay"] for group in optimiser.param_groups]
    [0.0005, 0.0]
    """
    logits = [module.logits for module in model.modules() if isinstance(module, SortedPool)]
    special = {id(parameter) for parameter in logits}
    ordinary = [parameter for parameter in model.parameters() if id(parameter) not in special]
    groups = [
        {"params": ordinary, "lr": lr, "weight_decay": weight_decay},
        {"params": logits, "lr": lr, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]
