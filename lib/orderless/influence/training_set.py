"""Read a training set, and notice when it is not the one that was fitted."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orderless.influence.model import Regions
from orderless.influence.samples import check_indexable, listed_labels, unpacked, whole_number

REPEATED_READS = 32
ROUNDING = 1e-3  # resizing can leave a pixel this far outside [0, 1]
THUMBNAIL, THUMBNAIL_TOLERANCE = 8, 2e-3  # JPEG decoders differ by less than this


class Example(NamedTuple):
    """A training image, read and described again."""

    regions: Regions
    image: Tensor  # on the CPU, as a person should see it
    label: int
    name: str


def checked_image(image: Any, name: str = "the image", *, rgb: bool = True) -> Tensor:
    """`rgb` asks for what an `AlphaNet` takes. Another model may take any channels and values."""
    shape = (
        "RGB tensor (3, height, width) with values in [0, 1]"
        if rgb
        else "tensor (channels, height, width)"
    )
    wanted = f"{name} must be a float {shape}"
    if not isinstance(image, Tensor):
        raise ValueError(
            f"{wanted}, not a {type(image).__name__}; torchvision's to_tensor makes one"
        )
    if not image.is_floating_point():
        raise ValueError(f"{wanted}, but it is {image.dtype}; convert it and divide by 255")
    if image.dim() != 3 or (rgb and len(image) != 3) or not image.numel():
        raise ValueError(f"{wanted}, but its shape is {tuple(image.shape)}")
    low, high = map(float, image.detach().aminmax())
    if not math.isfinite(low + high):
        raise ValueError(f"{name} has pixels that are nan or infinite; look at how it was made")
    if rgb and not -ROUNDING <= low <= high <= 1 + ROUNDING:
        raise ValueError(
            f"{wanted}, but they run from {low:.3g} to {high:.3g}. Clamp after a bicubic resize, "
            "and leave out Normalize: from_timm's backbones do it themselves, and one of your own "
            "should start with it."
        )
    return image.detach()


class Checked:
    """A data set as (image, label), checked as it is read. Unless `labelled`, labels are 0.

    `numbers` replaces each of the data set's labels, if it numbers its classes in another way.
    """

    def __init__(
        self, data: Any, rgb: bool, labelled: bool = True, numbers: dict[int, int] | None = None
    ) -> None:
        check_indexable(data, "train_set" if labelled else "the data set")
        self.data, self.rgb, self.labelled = data, rgb, labelled
        self.numbers = numbers or {}

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, given = unpacked(self.data[index])
        if (label := whole_number(given) if self.labelled else 0) is None:
            raise ValueError(
                f"training example {index} is not an (image, integer label) pair: its label is "
                f"{given!r:.60}"
            )
        name = f"{'training ' * self.labelled}image {index}"
        return checked_image(image, name, rgb=self.rgb), self.numbers.get(label, label)

    def some(self) -> dict[int, tuple[Tensor, int]]:
        """Evenly spaced examples, each of which must read the same twice."""
        found = {}
        for index in sorted({n * len(self) // REPEATED_READS for n in range(REPEATED_READS)}):
            image, label = self[index]
            found[index] = image.clone(), label
            if not torch.equal(found[index][0], self[index][0]):
                raise ValueError(
                    f"training image {index} differs each time it is read. An explanation must "
                    "find its images again, so pass the training set without random augmentation."
                )
        return found

    def labels(self, some: dict[int, tuple[Tensor, int]]) -> Tensor:
        """From the data set's own list, if that agrees with `some`; else by reading everything."""
        listed = [*map(whole_number, listed_labels(self.data) or ())]
        if not listed or None in listed or any(listed[k] != y for k, (_, y) in some.items()):
            listed = [self[index][1] for index in range(len(self))]
        return torch.tensor(listed, device="cpu")


def fingerprint(image: Tensor, label: int) -> Tensor:
    """Label, size and a thumbnail. Unlike a hash, it survives another machine's rounding."""
    thumbnail = F.adaptive_avg_pool2d(image.float(), THUMBNAIL).flatten().cpu()
    return torch.cat([torch.tensor([label, *image.shape[1:]], device="cpu"), thumbnail])


def same_example(train_set: Checked, index: int, fitted: Tensor) -> tuple[Tensor, int]:
    image, label = train_set[index]
    found, scale = fingerprint(image, label), max(1, float(fitted[3:].abs().max()))
    found[3:] /= scale
    expected = torch.cat([fitted[:3], fitted[3:] / scale])
    if found.shape != fitted.shape or (found - expected).abs().max() > THUMBNAIL_TOLERANCE:
        part = "pixels" if label == fitted[0] else "label"
        raise ValueError(
            f"this is a different training set from the fitted one: example {index} differs in its "
            f"{part}. Pass the same images in the same order, with no random augmentation."
        )
    return image, label
