"""A user's data set or loader as items that read the same each time."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from orderless.influence.datasets import loaders, samples
from orderless.influence.datasets.transforms import (
    Preparation,
    Transform,
    is_photo,
    seeded,
    transforms_of_first,
    watched_preparation,
    with_transform,
)

DRAWS = 16  # that must agree, or a transform is random; a flip hides in half of them
ADVICE = (
    "Pass transform=, your evaluation transform with any Normalize, to Explainer.fit or load. Or "
    "apply it yourself, and pass the tensor."
)


class Items:
    """`items[index]` is (image, label), unchecked. Any augmentation makes one repeatable draw.

    `transform` replaces the data set's own. Where that has none, it prepares what is no float
    tensor yet. The caller's objects stay as they are.
    """

    def __init__(self, data: Any, transform: Transform | None, name: str) -> None:
        if transform is not None and not callable(transform):
            raise ValueError(f"transform must be a function of a photo, not {transform!r:.60}")
        is_loader = isinstance(data, DataLoader)
        self.collation = loaders.collation_of(data) if is_loader else None
        self.dataset = loaders.drawn_from(data) if is_loader else data
        samples.check_indexable(self.dataset, name)
        self.transform = transform
        if transform is not None:
            self.dataset = with_transform(self.dataset, lambda _: transform)
        self.for_photos = transform  # prepares the items that are no tensors yet

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        with seeded(index % len(self)):
            item = self.dataset[index]
            if self.for_photos is not None:
                item = samples.with_image(item, self._transformed)
            return samples.unpacked(item if self.collation is None else self.collation(item))

    def prepared(self, photo: Any) -> Any:
        """A path or a PIL image, made into what the model takes as the training photos were."""
        with seeded(0):
            return self._collated(self._preparation(photo))

    def check_transform(self) -> None:
        """A transform that no item goes through must at least prepare photos."""
        if self.transform is None or not _is_prepared(self._first_image()):
            return
        if transforms_of_first(self.dataset):
            return
        try:
            self.prepared(Image.new("RGB", (256, 256)))
        except (TypeError, RuntimeError) as error:
            raise ValueError(
                "the training images are float tensors, which are taken as they are, and transform "
                f"makes no tensor of a photo either ({error}). Apply it to them yourself."
            ) from error

    def _first_image(self) -> Any:
        with seeded(0):
            return samples.unpacked(self.dataset[0])[0]

    @cached_property
    def _preparation(self) -> Preparation:
        preparation = watched_preparation(self.dataset)
        if preparation is None:
            image = self._first_image()
            if self.transform is not None:
                preparation = Preparation(self.transform, _example_like(image))
            elif self.collation is not None and isinstance(image, Image.Image):
                preparation = Preparation(_unchanged, image)
            else:
                raise ValueError(
                    f"the training set does not show how it prepares a photo. {ADVICE}"
                )

        noise = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
        size = getattr(preparation.example, "size", None)
        photo = Image.fromarray(noise).resize(size if isinstance(size, tuple) else (256, 256))
        draws = []
        for seed in range(DRAWS):
            with seeded(seed):
                draws.append(torch.as_tensor(self._collated(preparation(photo))))
        if not all(torch.equal(draw, draws[0]) for draw in draws):
            raise ValueError(f"the transform or collate_fn is random, as for training. {ADVICE}")
        return preparation

    def _transformed(self, image: Any) -> Any:
        assert self.for_photos is not None
        if _is_prepared(image):
            return image
        if is_photo(image) and not isinstance(image, Image.Image):
            return Preparation(self.for_photos)(image)
        return self.for_photos(image)

    def _collated(self, image: Any) -> Any:
        if self.collation is None:
            return image
        item = samples.with_image(self.dataset[0], lambda _: image)
        return samples.unpacked(self.collation(item))[0]


def _is_prepared(image: Any) -> bool:
    return isinstance(image, Tensor) and image.is_floating_point()


def _unchanged(photo: Any) -> Any:
    return photo


def _example_like(image: Any) -> Any:
    """What a transform takes, to judge by an item of a data set that has none of its own."""
    if _is_prepared(image):
        return Image.new("L" if len(image) == 1 else "RGB", (256, 256))
    return image
