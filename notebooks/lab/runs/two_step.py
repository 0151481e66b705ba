"""Fine-tuning in two steps, after Simon et al.: the last layer alone, then the backbone too."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from lab.data.augment import MirroredAndCropped, cropped_alike
from lab.data.batches import batches
from lab.runs.frozen import LastBlock
from lab.runs.training import Job, Row, has_bfloat16, mixed_precision, train
from orderless.alpha import AlphaNet
from orderless.alpha.backbone import resized
from orderless.optim import param_groups

BRIEF_CLIP = 5.0  # the gradient's largest norm


@dataclass(frozen=True)
class Recipe:
    """The rates, decays, momentum and batch size are those of the authors' training script."""

    epochs: int
    last_block: bool = False  # True trains no other part of the backbone
    views: int = 10  # random crops of each photo, for the first step
    first_epochs: int = 20
    first_lr: float = 1.0
    first_momentum: float = 0.9
    first_decay: float = 5e-6
    lr: float = 1e-3
    weight_decay: float = 5e-4
    batch_size: int = 8
    brief: bool = False  # ours, for few epochs: momentum, a rate that falls to 0, and clipping


class TwoSteps:
    """Trains a net whose backbone is a `LastBlock`, or a `TimmBackbone` to be trained whole."""

    def __init__(self, job: Job, net: AlphaNet, photos: Any, recipe: Recipe) -> None:
        self.job, self.net, self.photos, self.recipe = job, net, photos, recipe
        self.steps = recipe.epochs * math.ceil(len(photos) / recipe.batch_size)
        self.original = copy.deepcopy(net.backbone)
        self.held = [self._trunk_maps(k) for k in range(len(photos)) if recipe.last_block]

    def fit_last_layer(self) -> None:
        recipe, layer, labels = self.recipe, self.net.classifier, self.photos.labels
        in_order = torch.arange(len(labels)).split(recipe.batch_size)
        with torch.no_grad():
            views = torch.stack(
                [torch.cat([z for z, _ in self._described(in_order)]) for _ in range(recipe.views)]
            )
        settings = {"momentum": recipe.first_momentum, "weight_decay": recipe.first_decay}
        optimiser = torch.optim.SGD(layer.parameters(), recipe.first_lr, **settings)  # type: ignore[arg-type]
        for epoch in range(recipe.first_epochs):
            for batch in torch.randperm(len(labels)).split(recipe.batch_size):
                logits = layer(views[epoch % recipe.views, batch])
                F.cross_entropy(logits, labels[batch].to(logits.device)).backward()
                optimiser.step()
                optimiser.zero_grad()

    def fit_everything(self, evaluate: Callable[[int], Row]) -> list[Row]:
        def losses(epoch: int) -> Iterator[Tensor]:
            order = torch.randperm(len(self.photos)).split(self.recipe.batch_size)
            for descriptors, labels in self._described(order):
                yield F.cross_entropy(self.net.classify(descriptors), labels)

        optimiser, scheduler = self._optimiser(self.net)
        schedule: dict[str, Any] = {"epochs": self.recipe.epochs, "scheduler": scheduler}
        return train(self.job, self.net, optimiser, losses=losses, evaluate=evaluate, **schedule)

    @torch.no_grad()
    def beyond_decay(self) -> float:
        """How far the gradients took the least-moved convolution, in units of what decay did.

        The control takes the same steps with gradients of zero, so a backbone that no gradient
        reached gets 0.
        """
        control = copy.deepcopy(self.original)
        optimiser, scheduler = self._optimiser(control)
        for parameter in control.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for _ in range(self.steps):
            optimiser.step()
            scheduler.step()
        every = (each.parameters() for each in (self.net.backbone, control, self.original))
        return min(
            ((tuned - decayed).norm() / (decayed - start).norm()).item()
            for tuned, decayed, start in zip(*every, strict=True)
            if start.dim() == 4
        )

    def _optimiser(self, module: nn.Module) -> tuple[torch.optim.SGD, LambdaLR]:
        brief = self.recipe.brief

        def clip(*_: Any) -> None:
            nn.utils.clip_grad_norm_(module.parameters(), BRIEF_CLIP)

        groups = param_groups(module, lr=self.recipe.lr, weight_decay=self.recipe.weight_decay)
        optimiser = torch.optim.SGD(groups, momentum=0.9 if brief else 0, fused=True)
        if brief:
            optimiser.register_step_pre_hook(clip)
        return optimiser, LambdaLR(optimiser, lambda step: 1 - brief * step / self.steps)

    def _described(self, order: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The descriptors of a random crop of each photo, batch by batch, and their labels."""
        net, device = self.net, self.job.device
        net.backbone.eval()  # such small batches would spoil a batch norm's statistics
        if not self.recipe.last_block:
            for images, labels in batches(MirroredAndCropped(self.photos), order, device):
                with mixed_precision(device, cpu_too=True):
                    maps = net.features(images)
                yield net.describe(maps), labels
            return
        assert isinstance(net.backbone, LastBlock)
        for batch in order:
            scales = zip(*(cropped_alike(self.held[k]) for k in batch.tolist()), strict=True)
            crops = [torch.cat(own).to(device, memory_format=torch.channels_last) for own in scales]
            with mixed_precision(device, cpu_too=True):
                maps = [net.backbone.block(each) for each in crops]
            yield net.describe(maps), self.photos.labels[batch].to(device)

    def _trunk_maps(self, index: int) -> list[Tensor]:
        self.job.count(index, None)
        assert isinstance(self.net.backbone, LastBlock)
        image = self.photos[index][0][None].to(self.job.device)
        sides = [int(image.shape[-1] * scale + 0.5) for scale in self.net.scales]
        maps = [self.net.backbone.trunk(resized(image, [side, side])).cpu() for side in sides]
        return [each.bfloat16() for each in maps] if has_bfloat16(self.job.device) else maps
