"""Fine-tuning in two steps, after Simon et al.: the last layer alone, then the whole network."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.alpha import AlphaNet
from orderless.influence import describe_all, fit_dual
from orderless.lab.data.augment import MirroredAndCropped
from orderless.lab.data.batches import batches
from orderless.lab.runs.training import Job, Row, mixed_precision, train
from orderless.optim import param_groups


@dataclass(frozen=True)
class Recipe:
    """The batch size, both decays and the first rate are the paper's. Our rate then falls to 0."""

    epochs: int
    first_decay: float = 5e-6  # relative to the descriptors' mean squared norm
    lr: float = 1e-3
    weight_decay: float = 5e-4
    batch_size: int = 8
    clip: float = 5.0  # the gradient's largest norm


@torch.no_grad()
def fit_last_layer(job: Job, net: AlphaNet, photos: Any, recipe: Recipe) -> None:
    """The problem is convex, so we solve it outright."""
    descriptors = describe_all(net.descriptors, photos, device=job.device, seen=job.count)
    unit = descriptors.square().sum(1).mean().item()
    dual = fit_dual(descriptors, photos.labels, l2=recipe.first_decay * unit)
    net.classifier.weight.copy_(dual.weight)
    net.classifier.bias.copy_(dual.bias)


def fit_everything(
    job: Job, net: AlphaNet, photos: Any, recipe: Recipe, evaluate: Callable[[int], Row]
) -> list[Row]:
    groups = param_groups(net, lr=recipe.lr, weight_decay=recipe.weight_decay)
    optimiser = torch.optim.SGD(groups, momentum=0.9, fused=True)

    steps = recipe.epochs * math.ceil(len(photos) / recipe.batch_size)
    falling = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / steps)

    def clip(*_: Any) -> None:
        torch.nn.utils.clip_grad_norm_(net.parameters(), recipe.clip)

    def losses(epoch: int) -> Iterator[Tensor]:
        net.backbone.eval()  # such small batches would spoil batch norm's statistics
        order = torch.randperm(len(photos)).split(recipe.batch_size)
        for images, labels in batches(MirroredAndCropped(photos), order, job.device):
            with mixed_precision(job.device, cpu_too=True):
                maps = net.features(images)
            yield F.cross_entropy(net.classify(net.describe(maps)), labels)

    optimiser.register_step_pre_hook(clip)
    schedule: dict[str, Any] = {"epochs": recipe.epochs, "scheduler": falling}
    return train(job, net, optimiser, losses=losses, evaluate=evaluate, **schedule)
