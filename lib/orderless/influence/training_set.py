"""Read a training set, and notice when it is not the one that was fitted."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.influence.model import Regions

REPEATED_READS = 32
ROUNDING = 1e-3  # resizing can leave a pixel this far outside [0, 1]
THUMBNAIL, THUMBNAIL_TOLERANCE = 8, 2e-3  # JPEG decoders differ by less than this


class Example(NamedTuple):
    """A training image, read and described again."""

    regions: Regions
    image: Tensor  # on the CPU, as a person should see it
    label: int
    name: str


def names_of(data: Any) -> Sequence[str]:
    names = getattr(data, "names", None)
    return [f"image {index}" for index in range(len(data))] if names is None else names


def checked_image(image: Any, name: str = "the image") -> Tensor:
    wanted = f"{name} must be a float RGB tensor (3, height, width) with values in [0, 1]"
    if not isinstance(image, Tensor):
        raise ValueError(
            f"{wanted}, not a {type(image).__name__}; torchvision's to_tensor makes one"
        )
    if not image.is_floating_point():
        raise ValueError(f"{wanted}, but it is {image.dtype}; convert it and divide by 255")
    if image.dim() != 3 or len(image) != 3 or not image.numel():
        raise ValueError(f"{wanted}, but its shape is {tuple(image.shape)}")
    low, high = map(float, image.detach().aminmax())
    if not -ROUNDING <= low <= high <= 1 + ROUNDING:
        raise ValueError(
            f"{wanted}, but they run from {low:.3g} to {high:.3g}. Clamp after a bicubic resize, "
            "and leave out Normalize: from_timm's backbones do it themselves, and one of your own "
            "should start with it."
        )
    return image.detach()


def example(train_set: Any, index: int) -> tuple[Tensor, int]:
    item = train_set[index]
    try:
        image, label = item
        label = operator.index(label)
    except (TypeError, ValueError):
        raise ValueError(
            f"training example {index} is not an (image, integer label) pair"
        ) from None
    return checked_image(image, f"training image {index}"), label


class Checked:
    """A training set whose examples are checked as they are read."""

    def __init__(self, train_set: Any) -> None:
        self.train_set = train_set

    def __len__(self) -> int:
        return len(self.train_set)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return example(self.train_set, index)


def check_repeatable(train_set: Any) -> None:
    for read in range(REPEATED_READS):
        index = read * len(train_set) // REPEATED_READS
        if not torch.equal(example(train_set, index)[0].clone(), example(train_set, index)[0]):
            raise ValueError(
                f"training image {index} differs each time it is read. An explanation must find "
                "its images again, so pass the training set without random augmentation."
            )


def fingerprint(image: Tensor, label: int) -> Tensor:
    """Label, size and a thumbnail. Unlike a hash, it survives another machine's rounding."""
    thumbnail = F.adaptive_avg_pool2d(image.float(), THUMBNAIL).flatten().cpu()
    return torch.cat([torch.tensor([label, *image.shape[1:]]), thumbnail])


def same_example(train_set: Any, index: int, fitted: Tensor) -> tuple[Tensor, int]:
    image, label = example(train_set, index)
    if (fingerprint(image, label) - fitted).abs().max() > THUMBNAIL_TOLERANCE:
        part = "pixels" if label == fitted[0] else "label"
        raise ValueError(
            f"this is a different training set from the fitted one: example {index} differs in its "
            f"{part}. Pass the same images in the same order, with no random augmentation."
        )
    return image, label
