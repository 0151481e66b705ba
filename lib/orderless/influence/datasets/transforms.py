"""From a photo to what the model takes: a data set's transform, and its randomness."""

import copy
import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from orderless.influence.datasets import samples

Transform = Callable[[Any], Any]
ATTRIBUTES = ("transform", "transforms")  # under which data sets keep theirs
WATCHED = 8  # items, to see what a transform is given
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


def first_draw(function: Callable[[], Any]) -> tuple[Any, bool]:
    """Its result under seed 0, and whether it took numbers from the generators of `seeded`."""

    def next_numbers() -> tuple[float, ...]:
        return random.random(), np.random.rand(), torch.rand((), device="cpu").item()

    with seeded(0):
        untouched = next_numbers()
    with seeded(0):
        result = function()
        return result, next_numbers() != untouched


def with_transforms(data: Any, change: Callable[[Transform], Transform]) -> Any:
    """A shallow copy in which each transform, at any depth, is `change(transform)`."""
    changes = {}
    for name, value in getattr(data, "__dict__", {}).items():
        # torchvision pairs an image's transform with its target's in an object of their own.
        if isinstance(value, Dataset) or hasattr(value, "target_transform"):
            changes[name] = with_transforms(value, change)
        elif isinstance(value, list) and value and isinstance(value[0], Dataset):
            changes[name] = [with_transforms(part, change) for part in value]
        elif callable(value) and (name in ATTRIBUTES or _is_composed(value)):
            changes[name] = value if "target" in name else change(value)
    if not changes:
        return data
    changed = copy.copy(data)
    vars(changed).update(changes)
    return changed


def with_last_transform(data: Any, transform: Transform) -> Any:
    """Where one data set wraps another, the inner one's transform stays."""
    earlier = [call.transform for call in transform_calls(data)[:-1]]
    return with_transforms(data, lambda own: own if own in earlier else transform)


def _is_composed(value: Any) -> bool:
    return callable(value) and isinstance(getattr(value, "transforms", None), list | tuple)


def is_photo(image: Any) -> bool:
    return isinstance(image, str | os.PathLike | Image.Image)


class Preparation(NamedTuple):
    """How a data set makes its images. `example` is something that its transform was given."""

    transform: Transform
    example: Any = None

    def opened(self, photo: Any) -> Any:
        """A path or a PIL image as `transform` takes it, and upright, as a viewer shows it."""
        if not isinstance(photo, Image.Image):
            with Image.open(Path(photo).expanduser()) as file:
                return self.opened(file)
        upright = ImageOps.exif_transpose(photo)
        mode = self.mode
        if upright.mode.startswith(DEEP_MODES) and not mode.startswith(DEEP_MODES):
            raise ValueError(
                f"the photo has more than 8 bits (mode {upright.mode}), and the training photos do "
                "not. Scale it to 8 bits first."
            )
        converted = upright.convert(mode)
        if isinstance(self.example, Tensor):
            return torch.from_numpy(np.atleast_3d(np.array(converted))).movedim(2, 0)
        return converted

    @property
    def mode(self) -> str:
        if isinstance(self.example, Image.Image):
            return self.example.mode
        return "L" if isinstance(self.example, Tensor) and len(self.example) == 1 else "RGB"


class Call(NamedTuple):
    transform: Transform
    args: tuple[Any, ...]
    gave_the_image: bool  # and nothing changed it afterwards


def transform_calls(data: Any, index: int = 0) -> list[Call]:
    """The calls of a data set's own transform while an item is read."""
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
        image, _ = samples.unpacked(with_transforms(data, watched)[index])
    return [Call(transform, args, same(result, image)) for transform, args, result in calls]


def watched_preparation(data: Any) -> Preparation | None:
    """The data set's own transform, if it is seen to make some items' images from photos."""
    found = []
    for index in range(0, len(data), 1 + len(data) // WATCHED):
        calls = transform_calls(data, index)
        if calls and calls[-1].gave_the_image and all(len(call.args) == 1 for call in calls):
            (given,) = calls[0].args
            if _holds_a_photo(given):
                found.append(
                    Preparation(partial(_in_turn, [call.transform for call in calls]), given)
                )
    # A set of colour photos may begin with a grey one.
    return max(found, key=lambda each: each.mode == "RGB", default=None)


def _in_turn(transforms: list[Transform], image: Any) -> Any:
    for transform in transforms:
        image = transform(image)
    return image


def _holds_a_photo(value: Any) -> bool:
    if isinstance(value, Tensor):  # as `read_image` gives
        return value.dtype == torch.uint8 and value.dim() == 3 and len(value) in (1, 3)
    return isinstance(value, Image.Image)


def same(result: Any, image: Any) -> bool:
    if isinstance(result, Tensor) and isinstance(image, Tensor):
        return result.dtype == image.dtype and torch.equal(result, image)
    return isinstance(result, Image.Image) and result == image
