"""Read images, labels and names from data sets as people hold them."""

import enum
import warnings
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

IMAGE_KEYS = ("pixel_values", "image", "img")
LABEL_KEYS = ("label", "labels", "target")
NAME_KEYS = ("file_name", "filename", "path", "image_path", "image_file_path")
Normalize = tuple[list[float], list[float]]  # the mean and the standard deviation, by channel
USUAL = [  # the narrowest range first
    ([0.0], [1.0]),
    ([0.5], [0.5]),
    ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ([0.0], [1 / 255]),
]


def check_indexable(data: Any, name: str) -> None:
    if hasattr(data, "dataset") and hasattr(data, "batch_sampler"):
        raise ValueError(f"{name} is a DataLoader; pass its dataset")
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if isinstance(data, IterableDataset) or not indexable or not len(data):
        raise ValueError(
            f"{name} must be a Dataset that can be indexed, and not be empty. "
            "Put a stream's samples in a list first."
        )


def unpacked(sample: Any) -> tuple[Any, Any]:
    """The image and label of a pair or a dict. A bare image has the label None."""
    if isinstance(sample, Mapping):
        images = [sample[key] for key in IMAGE_KEYS if key in sample]
        if not images:
            raise ValueError(f"a sample has the keys {[*sample]}, but none of {IMAGE_KEYS}")
        image = next((x for x in images if isinstance(x, Tensor | np.ndarray)), images[0])
        image = torch.as_tensor(image) if isinstance(image, np.ndarray | list) else image
        if isinstance(image, Tensor) and image.dim() == 4 and len(image) == 1:
            image = image[0]  # an image processor returns a batch of one
        return image, next((sample[key] for key in LABEL_KEYS if key in sample), None)
    if isinstance(sample, tuple | list) and sample:
        return sample[0], sample[1] if len(sample) > 1 else None
    return sample, None


def whole_number(label: Any) -> int | None:
    """A label, which may be a one-element tensor, or a float for a loss that wants one."""
    if isinstance(label, Tensor | np.ndarray | np.generic):
        label = label.item() if np.prod(label.shape) == 1 else None
    return int(label) if isinstance(label, int | float) and label % 1 == 0 else None


def listed_labels(data: Any) -> Sequence[Any] | None:
    """The labels that a data set lists without reading an image, if it does."""
    if isinstance(data, TensorDataset) and len(data.tensors) > 1:
        return data.tensors[1].tolist() if data.tensors[1].dim() == 1 else None
    if isinstance(data, Subset | ConcatDataset):
        return _gathered(data, listed_labels)
    if getattr(data, "target_transform", None) is not None:
        return None
    return _listed(data, "targets") or _listed(data, "labels")


def file_names(data: Any) -> Sequence[str] | None:
    if isinstance(data, Subset | ConcatDataset):
        return _gathered(data, file_names)
    if (files := _listed(data, "samples")) and hasattr(data, "class_to_idx"):  # an ImageFolder
        return ["/".join(PurePath(path).parts[-2:]) for path, _ in files]
    return _listed(data, "names")


def name_in(sample: Any) -> str | None:
    named = (
        [sample[key] for key in NAME_KEYS if key in sample] if isinstance(sample, Mapping) else []
    )
    return "/".join(PurePath(str(named[0])).parts[-2:]) if named else None


def _listed(data: Any, attribute: str) -> Any:
    values = getattr(data, attribute, None)
    values = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    return values if isinstance(values, list | tuple) and len(values) == len(data) else None


def _gathered(data: Subset | ConcatDataset, read: Any) -> list[Any] | None:
    if isinstance(data, Subset):
        return (every := read(data.dataset)) and [every[index] for index in data.indices]
    parts = [*map(read, data.datasets)]
    return [each for part in parts for each in part] if all(parts) else None


def _layers(data: Any) -> Iterator[Any]:
    """A data set, and those that it draws on."""
    yield data
    if isinstance(data, Subset | ConcatDataset):
        yield from _layers(data.dataset if isinstance(data, Subset) else data.datasets[0])


def listed_classes(data: Any) -> list[str] | None:
    """The names that a data set gives its labels 0, 1, …, if it does."""
    if getattr(data, "target_transform", None) is not None:
        return None
    found = [getattr(data, "classes", None), getattr(data, "class_names", None)]
    features = getattr(data, "features", None)  # Hugging Face's
    if isinstance(features, Mapping):
        found += [getattr(features.get(key), "names", None) for key in LABEL_KEYS]
    for names in found:
        if isinstance(names, list | tuple) and names:
            return [str(name) for name in names]
    if isinstance(data, Subset):
        return listed_classes(data.dataset)
    if isinstance(data, ConcatDataset):
        return _common_classes(data)
    return None


def _common_classes(data: ConcatDataset) -> list[str] | None:
    lists = [names for names in map(listed_classes, data.datasets) if names]
    longest = max(lists, key=len, default=[])
    for names in lists:
        for label, (name, other) in enumerate(zip(names, longest, strict=False)):
            if name != other and (name in longest or other in names):
                raise ValueError(
                    f"label {label} is {name!r} in one part of the ConcatDataset, and {other!r} in "
                    "another. Give each part a target_transform to the same numbers."
                )
    return longest or None


def class_numbers(data: Any, train_set: Any, class_names: list[str]) -> dict[int, int] | None:
    """The model's number for each label of another data set, or None if the labels stay."""
    theirs = listed_classes(data)
    if theirs is None:
        return None
    trained = listed_classes(train_set)
    known = [] if trained is None else [trained]
    only_numbered = class_names == [str(label) for label in range(len(class_names))]
    if not only_numbered or len(theirs) != len(class_names):
        known.append(class_names)
    for ours in known:
        if theirs == ours:
            return None
        if all(ours.count(name) == 1 for name in theirs):
            return {label: ours.index(name) for label, name in enumerate(theirs)}
    # Names that are spelt otherwise, as "Cat" for "n02123045", say nothing against the order.
    moved = [
        name
        for ours in known
        for label, name in enumerate(theirs)
        if name in ours and ours.index(name) != label
    ]
    if len(theirs) == len(class_names) and trained is None and not moved:
        return None
    unknown = [name for name in theirs if name not in (trained or class_names)]
    raise ValueError(
        f"the data set has the classes {unknown[:5]}, which are not among the explainer's "
        f"{(trained or class_names)[:10]}. Classes are matched by name: rename or remove them."
    )


def class_names_of(given: Any, data: Any, count: int) -> list[str]:
    """The given names; else the data set's, if it has as many; else the classes' numbers."""
    listed = listed_classes(data)
    if given is None:
        return listed if listed and len(listed) == count else [*map(str, range(count))]
    names = _in_order(given)
    if len(names) != count:
        raise ValueError(f"got {len(names)} class_names for {count} classes")
    if odd := [
        name for name in names if not isinstance(name, str | bytes | int | float | PurePath)
    ]:
        raise ValueError(f"a class name must be text, not {odd[0]!r}")
    return [name.decode() if isinstance(name, bytes) else str(name) for name in names]


def _in_order(names: Any) -> list[Any]:
    advice = "pass a list with a name for each class, in the order of the labels"
    if isinstance(names, enum.EnumType):
        names = {member.value: member.name for member in names}  # type: ignore[var-annotated]
    if hasattr(names, "items"):  # {0: "gull"}, {"0": "gull"}, {"gull": 0} or a pandas Series
        pairs = [*names.items()]
        readings = [pairs, [(value, key) for key, value in pairs]]
        # In an ImageFolder's {"1": 0, "0": 1}, the side that is not text holds the labels.
        for reading in sorted(readings, key=lambda own: any(isinstance(k, str) for k, _ in own)):
            by_label = {str(label): name for label, name in reading}
            if by_label.keys() == {*map(str, range(len(pairs)))}:
                return [by_label[str(label)] for label in range(len(pairs))]
        raise ValueError(f"class_names does not number its classes from 0 without gaps; {advice}")
    unordered = isinstance(names, Set) and not isinstance(names, type({}.keys()))
    if (
        unordered
        or (isinstance(names, str) and not names.isalnum())
        or not hasattr(names, "__iter__")
    ):
        raise ValueError(f"class_names cannot be a {type(names).__name__}; {advice}")
    return [each.item() if isinstance(each, Tensor | np.generic) else each for each in names]


def normalize_of(given: Any, data: Any, images: Sequence[Tensor]) -> Normalize:
    """What to undo for drawing: as given; else the data set's; else a usual one that fits."""
    channels = len(images[0])
    for each in _layers(data):
        given = given or _normalizing_step(getattr(each, "transform", None))
    if given is not None:
        try:
            pair = (given.mean, given.std) if hasattr(given, "inplace") else given
            mean, std = (torch.as_tensor(x).double().flatten().expand(channels) for x in pair)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                f"normalize={given!r} must be (mean, std), with 1 or {channels} numbers in each"
            ) from None
        return mean.tolist(), std.tolist()
    low, high = min(float(x.min()) for x in images), max(float(x.max()) for x in images)
    guess: Normalize = [-low / (high - low or 1)], [1 / (high - low or 1)]
    for usual in (each for each in USUAL if len(each[0]) in (1, channels)):
        levels = torch.cat([255 * restored(x, usual).flatten() for x in images])
        if -12 <= levels.min() <= levels.max() <= 267:
            # Whole numbers confirm it, since the photos had 8 bits.
            if usual == USUAL[0] or (levels - levels.round()).abs().max() < 0.02:
                return usual
            guess = guess if guess in USUAL else usual
    warnings.warn(
        f"the images are drawn as if normalised by {guess}, which is a guess. For true colours, "
        "pass normalize=(mean, std).",
        stacklevel=2,
    )
    return guess


def _normalizing_step(transform: Any) -> Any:
    if hasattr(transform, "mean") and hasattr(transform, "std"):
        return transform.mean, transform.std
    steps = (
        transform
        if isinstance(transform, torch.nn.Sequential)
        else getattr(transform, "transforms", ())
    )
    return next(filter(None, map(_normalizing_step, steps)), None)


def restored(image: Tensor, normalize: Normalize) -> Tensor:
    """On the CPU, in [0, 1]."""
    mean, std = (torch.tensor(each, device="cpu")[:, None, None] for each in normalize)
    return image.detach().cpu() * std + mean
