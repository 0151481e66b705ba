"""Check a caller's net, and make the copy of it that an explainer works on."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from orderless import memory
from orderless.alpha import AlphaNet
from orderless.alpha.locations import widened
from orderless.influence.solver.coordinates import working_bytes


def check_net(net: Any) -> None:
    if not isinstance(net, AlphaNet):
        raise TypeError(
            f"expected an AlphaNet, not a {type(net).__name__}. For an ordinary classifier, wrap "
            "its input normalisation and its layers before the global pool: "
            "AlphaNet(nn.Sequential(normalize, layers), channels, classes, alpha=None)"
        )


def check_memory(net: AlphaNet, count: int) -> None:
    size, weight = net.classifier.in_features, net.classifier.weight
    descriptors = count * size * max(4, weight.itemsize)
    solver = working_bytes(count, size) + 8 * 4 * weight.numel()  # and float64 copies of W
    advice = "Build the net with a smaller dim, such as dim=8192, or fit on fewer images."
    what = f"Fitting {count:,} descriptors of {size:,} entries"
    memory.require(descriptors + solver, weight.device, what, advice)


def working_copy(net: AlphaNet) -> AlphaNet:
    """At least float32, since influences cancel too much for half precision."""
    return copy.deepcopy(net).eval().to(widened(net.classifier.bias).dtype)


def fold_shift(net: AlphaNet) -> tuple[Tensor, Tensor]:
    """Make a batch-norm head a pure scaling, and return the last layer that decides as before."""
    weight, bias = net.classifier.weight.clone(), net.classifier.bias.clone()
    if isinstance(net.norm, nn.BatchNorm1d) and net.norm.running_mean is not None:
        bias += weight @ net.norm(torch.zeros_like(weight[:1]))[0]
        net.norm.running_mean.zero_()
        net.norm.bias.zero_()
    return weight, bias


def head_of(net: AlphaNet) -> dict[str, Any]:
    """The settings that change a net's function without showing in its `state_dict`."""
    return {
        "scales": list(net.scales),
        "root_before_sketch": net.root_first,
        "eps": [getattr(part, "eps", None) for part in (net.pool, net.norm)],
    }
