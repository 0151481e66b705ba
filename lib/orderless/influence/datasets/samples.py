"""Where a data set keeps its images, labels and file names."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

IMAGE_KEYS = ("pixel_values", "image", "img")
LABEL_KEYS = ("label", "labels", "target")
NAME_KEYS = ("file_name", "filename", "path", "image_path", "image_file_path")


def check_indexable(data: Any, name: str) -> None:
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if isinstance(data, Mapping) and 0 not in data:
        raise ValueError(f"{name} is a dict with the keys {list(data)[:5]}; pass one of its values")
    if isinstance(data, IterableDataset) or not indexable or not len(data):
        raise ValueError(
            f"{name} must be a Dataset that can be indexed, or a DataLoader of one, and not be "
            "empty. Put a stream's samples in a list first."
        )


def unpacked(sample: Any) -> tuple[Any, Any]:
    """The image and label of a pair or a dict. A bare image has the label None."""
    if isinstance(sample, Mapping):
        labels = _values(sample, LABEL_KEYS)
        return _image_in(sample), labels[0] if labels else None
    if isinstance(sample, tuple | list) and sample:
        return sample[0], sample[1] if len(sample) > 1 else None
    return sample, None


def with_image(sample: Any, change: Callable[[Any], Any]) -> Any:
    """The same kind of sample, with `change(image)` in place of its image."""
    if isinstance(sample, Mapping):
        key = _image_key(sample)
        return {**sample, key: change(sample[key])}
    if isinstance(sample, tuple | list) and sample:
        return change(sample[0]), *sample[1:]
    return change(sample)


def is_vector(label: Any) -> bool:
    is_array = isinstance(label, Tensor | np.ndarray | list | tuple)
    return is_array and math.prod(np.shape(label)) > 1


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


def listed_files(data: Any) -> Sequence[str] | None:
    """The file names that a data set lists, if it does."""
    if isinstance(data, Subset | ConcatDataset):
        return _gathered(data, listed_files)
    samples = _listed(data, "samples")
    if samples and hasattr(data, "class_to_idx"):  # an ImageFolder
        return [_shortened(path) for path, _ in samples]
    return _listed(data, "names")


def file_in(sample: Any) -> str | None:
    """The file name in a dict, if it has one."""
    paths = _values(sample, NAME_KEYS) if isinstance(sample, Mapping) else []
    return _shortened(paths[0]) if paths else None


def _image_key(sample: Mapping) -> str:
    keys = [key for key in IMAGE_KEYS if key in sample]
    if not keys:
        raise ValueError(f"a sample has the keys {[*sample]}, but none of {IMAGE_KEYS}")
    arrays = [key for key in keys if isinstance(sample[key], Tensor | np.ndarray)]
    return (arrays or keys)[0]


def _image_in(sample: Mapping) -> Any:
    image = sample[_image_key(sample)]
    if isinstance(image, np.ndarray | list):
        image = torch.as_tensor(image)
    if isinstance(image, Tensor) and image.dim() == 4 and len(image) == 1:
        return image[0]  # an image processor returns a batch of one
    return image


def _values(sample: Mapping, keys: Sequence[str]) -> list[Any]:
    return [sample[key] for key in keys if key in sample]


def _shortened(path: Any) -> str:
    """A file's name with its folder's, which is often its class."""
    return "/".join(PurePath(str(path)).parts[-2:])


def _listed(data: Any, attribute: str) -> Any:
    """An attribute that has a value for each sample, as a list; else None."""
    values = getattr(data, attribute, None)
    if isinstance(values, Tensor | np.ndarray):
        values = values.tolist()
    if isinstance(values, list | tuple) and len(values) == len(data):
        return values
    return None


def _gathered(data: Subset | ConcatDataset, read: Callable[[Any], Any]) -> list[Any] | None:
    """What `read` lists for the data sets that `data` draws on, in its own order."""
    if isinstance(data, Subset):
        every = read(data.dataset)
        return [every[index] for index in data.indices] if every else None
    parts = [read(part) for part in data.datasets]
    return [value for part in parts for value in part] if all(parts) else None
