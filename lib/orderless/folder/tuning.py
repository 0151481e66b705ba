"""Fine-tune a whole network on a reader's photos, for a few epochs.

The rate, decay and batch size are those of Simon et al. Momentum, a rate that falls to zero and a
clipped gradient are ours, since they train for 50 epochs.
"""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from torchvision.transforms import v2
from tqdm import tqdm

from orderless.alpha import AlphaNet
from orderless.folder.reading import PhotoSet
from orderless.optim import param_groups

RATE = 1e-3
WEIGHT_DECAY = 5e-4
MOMENTUM = 0.9
BATCH_SIZE = 8
LARGEST_GRADIENT = 5.0  # by its norm


def fine_tuned(net: AlphaNet, photos: PhotoSet, epochs: int, progress: bool = True) -> AlphaNet:
    """A trained copy of `net`, in evaluation mode. Its last layer should be fitted already.

    On a CPU, the same arguments give the same weights.
    """
    net = copy.deepcopy(net).eval()  # such small batches would spoil a batch norm's statistics
    device = net.classifier.weight.device
    steps = epochs * math.ceil(len(photos) / BATCH_SIZE)
    groups = param_groups(net, lr=RATE, weight_decay=WEIGHT_DECAY)
    optimiser = torch.optim.SGD(groups, momentum=MOMENTUM, fused=True)
    scheduler = LambdaLR(optimiser, lambda step: 1 - step / steps)

    with torch.random.fork_rng(devices=[]):
        batches = _batches(photos, epochs)
        for images, labels in tqdm(
            batches, "Fine-tuning", steps, leave=False, disable=not progress
        ):
            with _mixed_precision(device):
                maps = net.features(images.to(device, memory_format=torch.channels_last))
            loss = F.cross_entropy(net.classify(net.describe(maps)), labels.to(device))
            if not loss.isfinite():
                raise RuntimeError("fine-tuning diverged; set epochs to 0, or try another backbone")
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), LARGEST_GRADIENT)
            optimiser.step()
            optimiser.zero_grad()
            scheduler.step()
    return net


def _batches(photos: PhotoSet, epochs: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Images and labels. Each image is a square of at least half a photo, mirrored or not."""
    crop = v2.RandomResizedCrop(photos.size, scale=(0.5, 1), ratio=(1, 1))
    augment = v2.Compose([crop, v2.RandomHorizontalFlip()])
    for epoch in range(1, epochs + 1):
        (seed,) = np.random.SeedSequence([0, epoch]).generate_state(1)
        torch.default_generator.manual_seed(int(seed))
        order = torch.randperm(len(photos)).tolist()
        for samples in DataLoader(photos, BATCH_SIZE, sampler=order, collate_fn=list):
            images = [augment(image) for image, _ in samples]
            labels = [label for _, label in samples]
            yield torch.stack(images), torch.tensor(labels)


def _mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 autocast where the hardware has it, and float32 elsewhere."""
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.autocast("cuda", torch.bfloat16)
    native = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast("cpu", torch.bfloat16, enabled=native)
