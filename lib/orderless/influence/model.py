"""What a model must offer to be explained: where its locations lie, their terms, its last layer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from orderless.alpha.locations import full_precision
from orderless.alpha.probe import Edges
from orderless.alpha.terms import Terms
from orderless.influence.describing import blaming
from orderless.influence.geometry import Cells


class Model(Protocol):
    """Its logits are `classifier(descriptors(images))`."""

    @property
    def classifier(self) -> nn.Linear: ...

    def descriptors(self, images: Tensor) -> Tensor:
        """(B, size) for images (B, 3, H, W)."""

    def split(self, image: Tensor) -> tuple[Tensor, Terms, Sequence[Edges]]:
        """One image's descriptor, its checked terms, and each map's cells."""


class Regions(NamedTuple):
    """One image, as a model sees it."""

    descriptor: Tensor
    terms: Terms
    cells: Cells


def regions_of(model: Model, image: Tensor) -> Regions:
    with blaming("an image", image):
        descriptor, terms, edges = model.split(image.to(model.classifier.weight))
    return Regions(descriptor, terms, Cells(edges, image.shape[1:]))


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Free of a caller's autocast, and of a default device: bookkeeping belongs on the CPU."""
    usual = torch.get_default_device().type == "cpu"
    with full_precision(device), nullcontext() if usual else torch.device("cpu"):
        yield


@contextmanager
def evaluating(net: nn.Module) -> Iterator[None]:
    """In evaluation mode, whichever mode a caller has put the net in and gets back afterwards."""
    training = [module for module in net.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
