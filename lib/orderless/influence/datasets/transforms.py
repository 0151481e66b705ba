"""From a photo to what the model takes: a data set's transform, and its randomness."""

import copy
import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from orderless.influence.datasets import samples

Transform = Callable[[Any], Any]
ATTRIBUTES = ("transform", "transforms")  # under which data sets keep theirs
DEEP_MODES = ("I", "F")  # and I;16, which Pillow would clip to white


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and torch, and give them their own states back afterwards."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def with_transform(data: Any, change: Callable[[Transform], Transform]) -> Any:
    """A shallow copy whose transform is `change(transform)`; or `data` itself, if it has none."""
    names = [name for name in ATTRIBUTES if callable(getattr(data, name, None))]
    if names:
        changed = copy.copy(data)
        setattr(changed, names[0], change(getattr(data, names[0])))
    elif isinstance(data, Subset):
        changed = copy.copy(data)
        changed.dataset = with_transform(data.dataset, change)
    elif isinstance(data, ConcatDataset):
        changed = copy.copy(data)
        changed.datasets = [with_transform(part, change) for part in data.datasets]
    else:
        return data
    return changed


def is_photo(image: Any) -> bool:
    return isinstance(image, str | os.PathLike | Image.Image)


class Preparation(NamedTuple):
    """How a data set makes its images. `example` is something that its transform was given."""

    transform: Transform
    example: Any = None

    def __call__(self, photo: Any) -> Any:
        """For a path or a PIL image. It is turned upright, as a viewer shows it."""
        if not isinstance(photo, Image.Image):
            with Image.open(Path(photo).expanduser()) as opened:
                return self(opened)
        upright = ImageOps.exif_transpose(photo)
        mode = self._mode()
        if upright.mode.startswith(DEEP_MODES) and not mode.startswith(DEEP_MODES):
            raise ValueError(
                f"the photo has more than 8 bits (mode {upright.mode}), and the training photos do "
                "not. Scale it to 8 bits first."
            )
        converted = upright.convert(mode)
        if isinstance(self.example, Tensor):
            return self.transform(
                torch.from_numpy(np.atleast_3d(np.array(converted))).movedim(2, 0)
            )
        return self.transform(converted)

    def _mode(self) -> str:
        if isinstance(self.example, Image.Image):
            return self.example.mode
        return "L" if isinstance(self.example, Tensor) and len(self.example) == 1 else "RGB"


class Call(NamedTuple):
    transform: Transform
    args: tuple[Any, ...]
    gave_the_image: bool  # and nothing changed it afterwards


def transforms_of_first(data: Any) -> list[Call]:
    """The calls of a data set's own transform while its first item is read."""
    calls = []

    def watched(transform: Transform) -> Transform:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = transform(*args, **kwargs)
            calls.append(
                (transform, args, result.clone() if isinstance(result, Tensor) else result)
            )
            return result

        return call

    with seeded(0):
        image, _ = samples.unpacked(with_transform(data, watched)[0])
    return [Call(transform, args, _same(result, image)) for transform, args, result in calls]


def watched_preparation(data: Any) -> Preparation | None:
    """The data set's own transform, if it is seen to make the first item's image from a photo."""
    for transform, args, gave_the_image in transforms_of_first(data):
        if len(args) == 1 and gave_the_image:
            bytes_of_photo = isinstance(args[0], Tensor) and args[0].dtype == torch.uint8
            if bytes_of_photo or isinstance(args[0], Image.Image):
                return Preparation(transform, args[0])
    return None


def _same(result: Any, image: Any) -> bool:
    if isinstance(result, Tensor) and isinstance(image, Tensor):
        return result.dtype == image.dtype and torch.equal(result, image)
    return isinstance(result, Image.Image) and result == image
