"""Fine-tuning in two steps, after Simon et al.: the last layer alone, then the backbone too."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lab.data.augment import MirroredAndCropped, cropped_alike
from lab.data.batches import batches
from lab.runs.frozen import LastBlock
from lab.runs.training import Job, Row, has_bfloat16, mixed_precision, train
from orderless.alpha import AlphaNet
from orderless.alpha.backbone import resized
from orderless.optim import param_groups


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
    brief: bool = field(default=False, init=False)  # no setting, but part of stored runs' keys


class TwoSteps:
    """Trains a net whose backbone is a `LastBlock`, or a `TimmBackbone` to be trained whole."""

    def __init__(self, job: Job, net: AlphaNet, photos: Any, recipe: Recipe) -> None:
        self.job = job
        self.net = net
        self.photos = photos
        self.recipe = recipe
        self.untuned_backbone = copy.deepcopy(net.backbone)
        self.trunk_maps = []
        if recipe.last_block:
            self.trunk_maps = [self._through_trunk(index) for index in range(len(photos))]

    def fit_last_layer(self) -> None:
        """The first step: train the last layer alone, on a few fixed crops of each photo."""
        recipe = self.recipe
        layer = self.net.classifier
        labels = self.photos.labels
        views = torch.stack([self._view() for _ in range(recipe.views)])
        optimiser = torch.optim.SGD(
            layer.parameters(),
            recipe.first_lr,
            momentum=recipe.first_momentum,
            weight_decay=recipe.first_decay,
        )
        for epoch in range(recipe.first_epochs):
            for batch in torch.randperm(len(labels)).split(recipe.batch_size):
                logits = layer(views[epoch % recipe.views, batch])
                F.cross_entropy(logits, labels[batch].to(logits.device)).backward()
                optimiser.step()
                optimiser.zero_grad()

    def fit_everything(self, evaluate: Callable[[int], Row]) -> list[Row]:
        """The second step. Returns a row for each epoch: its loss, and what `evaluate` gives."""

        def losses(epoch: int) -> Iterator[Tensor]:
            order = torch.randperm(len(self.photos)).split(self.recipe.batch_size)
            for descriptors, labels in self._described(order):
                yield F.cross_entropy(self.net.classify(descriptors), labels)

        return train(
            self.job,
            self.net,
            self._optimiser(self.net),
            epochs=self.recipe.epochs,
            losses=losses,
            evaluate=evaluate,
        )

    @torch.no_grad()
    def beyond_decay(self) -> float:
        """How far the gradients took the least-moved convolution, in units of what decay did.

        The control takes the same steps with gradients of zero, so a backbone that no gradient
        reached gets 0.
        """
        control = copy.deepcopy(self.untuned_backbone)
        optimiser = self._optimiser(control)
        for parameter in control.parameters():
            parameter.grad = torch.zeros_like(parameter)
        steps_per_epoch = math.ceil(len(self.photos) / self.recipe.batch_size)
        for _ in range(self.recipe.epochs * steps_per_epoch):
            optimiser.step()

        ratios = []
        for tuned, decayed, start in zip(
            self.net.backbone.parameters(),
            control.parameters(),
            self.untuned_backbone.parameters(),
            strict=True,
        ):
            if start.dim() == 4:  # a convolution's weights
                ratio = (tuned - decayed).norm() / (decayed - start).norm()
                ratios.append(ratio.item())
        return min(ratios)

    def _optimiser(self, module: nn.Module) -> torch.optim.SGD:
        groups = param_groups(module, lr=self.recipe.lr, weight_decay=self.recipe.weight_decay)
        return torch.optim.SGD(groups, fused=True)

    @torch.no_grad()
    def _view(self) -> Tensor:
        """(photos, size): the descriptors of one random crop of each photo."""
        in_order = torch.arange(len(self.photos)).split(self.recipe.batch_size)
        return torch.cat([descriptors for descriptors, _ in self._described(in_order)])

    def _described(self, order: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The descriptors of a random crop of each photo, batch by batch, and their labels."""
        device = self.job.device
        self.net.backbone.eval()  # such small batches would spoil a batch norm's statistics
        if self.recipe.last_block:
            for batch in order:
                maps = self._through_last_block(batch)
                yield self.net.describe(maps), self.photos.labels[batch].to(device)
        else:
            for images, labels in batches(MirroredAndCropped(self.photos), order, device):
                with mixed_precision(device, cpu_too=True):
                    maps = self.net.features(images)
                yield self.net.describe(maps), labels

    def _through_trunk(self, index: int) -> list[Tensor]:
        """One photo's maps as they enter the last block, one for each scale, on the CPU."""
        assert isinstance(self.net.backbone, LastBlock)
        self.job.count(index, None)
        image, _ = self.photos[index]
        images = image[None].to(self.job.device)
        maps = []
        for scale in self.net.scales:
            side = int(images.shape[-1] * scale + 0.5)
            feature_map = self.net.backbone.trunk(resized(images, [side, side])).cpu()
            if has_bfloat16(self.job.device):
                feature_map = feature_map.bfloat16()
            maps.append(feature_map)
        return maps

    def _through_last_block(self, batch: Tensor) -> list[Tensor]:
        """The last block's maps of a random crop of each photo in a batch, one for each scale."""
        assert isinstance(self.net.backbone, LastBlock)
        device = self.job.device
        crops_by_photo = [cropped_alike(self.trunk_maps[index]) for index in batch.tolist()]
        maps = []
        with mixed_precision(device, cpu_too=True):
            for crops in zip(*crops_by_photo, strict=True):
                stacked = torch.cat(crops).to(device, memory_format=torch.channels_last)
                maps.append(self.net.backbone.block(stacked))
        return maps
