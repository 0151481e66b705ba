"""A user's data set or loader as items that read the same each time."""

from functools import cached_property, partial
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from orderless.influence.datasets import loaders, samples
from orderless.influence.datasets.transforms import (
    Preparation,
    Transform,
    first_draw,
    is_photo,
    same,
    seeded,
    transform_calls,
    watched_preparation,
    with_last_transform,
)

DRAWS = 64  # that must agree, of a transform that takes random numbers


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
            self.dataset = with_last_transform(self.dataset, transform)
        self.trained: Items | None = None  # the training set, if this is another

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        with seeded(index % len(self)):
            item = self.dataset[index]
            if self.transform is not None or (self.trained is not None and self.collation is None):
                item = samples.with_image(item, self._transformed)
            return samples.unpacked(item if self.collation is None else self.collation(item))

    def prepared(self, photo: Any) -> Any:
        """A path or a PIL image, made into what the model takes as the training photos were."""
        preparation = self._preparation
        opened = preparation.opened(photo)

        def prepare() -> Any:
            return self._collated(preparation.transform(opened))

        def draw(seed: int) -> Any:
            with seeded(seed):
                return prepare()

        image, is_random = first_draw(prepare)
        if is_random and not all(same(draw(seed), image) for seed in range(1, DRAWS)):
            raise ValueError(
                f"the transform or collate_fn is random, as for training. {self._advice}"
            )
        return image

    def check_transform(self) -> None:
        """If no item goes through `transform`, they must be ready, and it must prepare photos."""
        if self.transform is None or not _is_prepared(self._first_image()):
            return
        if transform_calls(self.dataset):
            return
        _, is_random = first_draw(partial(self.dataset.__getitem__, 0))
        if is_random:
            raise ValueError(
                "the training set is augmented at random, and has no `transform` attribute to "
                "replace. Build it with the evaluation transform."
            )
        try:
            is_ready = _is_prepared(self.prepared(Image.new("RGB", (256, 256))))
        except (TypeError, RuntimeError):
            is_ready = False
        if not is_ready:
            raise ValueError(
                "the training images are float tensors, which are taken as they are, and transform "
                "makes no tensor of a photo either. Apply it to them yourself."
            )

    @property
    def _advice(self) -> str:
        by_hand = "the photo as for a test, with any Normalize, and pass the tensor."
        takes_no_photo = transform_calls(self.dataset) and not watched_preparation(self.dataset)
        if self.transform is not None or takes_no_photo:
            return f"Prepare {by_hand}"
        return f"Pass transform=, your evaluation transform, to fit or load. Or prepare {by_hand}"

    def _first_image(self) -> Any:
        with seeded(0):
            return samples.unpacked(self.dataset[0])[0]

    @cached_property
    def _preparation(self) -> Preparation:
        if watched := watched_preparation(self.dataset):
            return watched
        image = self._first_image()
        if self.transform is not None and not transform_calls(self.dataset):
            return Preparation(self.transform, _example_like(image))
        if self.collation is not None and isinstance(image, Image.Image):
            return Preparation(_unchanged, image)
        raise ValueError(f"the training set does not show how it prepares a photo. {self._advice}")

    def _transformed(self, image: Any) -> Any:
        if self.trained is not None:
            return self.trained.prepared(image) if is_photo(image) else image
        if self.transform is None or _is_prepared(image):
            return image
        is_a_path = is_photo(image) and not isinstance(image, Image.Image)
        return self.transform(Preparation(self.transform).opened(image) if is_a_path else image)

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
        return Image.new("L" if len(image) == 1 else "RGB", (1, 1))
    return image
