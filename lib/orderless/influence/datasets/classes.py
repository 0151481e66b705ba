"""The names of the classes, and which label each has."""

import enum
from collections.abc import Mapping, Set
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from orderless.influence.datasets.samples import LABEL_KEYS

ADVICE = "pass a list with a name for each class, in the order of the labels"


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


def class_numbers(
    theirs: list[str], trained: list[str] | None, class_names: list[str]
) -> dict[int, int]:
    """The model's number for each label of another data set; empty if the labels stay.

    `theirs` and `trained` are the classes that it and the training set list.
    """
    known = [] if trained is None else [trained]
    if class_names != numbered(len(theirs)):  # else they are only the labels themselves
        known.append(class_names)
    for ours in known:
        if theirs == ours:
            return {}
        if all(ours.count(name) == 1 for name in theirs):
            return {label: ours.index(name) for label, name in enumerate(theirs)}

    # Names that are spelt otherwise, as "Cat" for "n02123045", say nothing against the order.
    if trained is None and len(theirs) == len(class_names):
        pairs = zip(theirs, class_names, strict=True)
        if not known or all(name == other or name not in class_names for name, other in pairs):
            return {}
    ours = trained or class_names
    unknown = [name for name in theirs if name not in ours]
    raise ValueError(
        f"the data set has the classes {unknown[:5]}, which are not among the explainer's "
        f"{ours[:10]}. Classes are matched by name: rename or remove them."
    )


def class_names_of(given: Any, listed: list[str] | None, count: int) -> list[str]:
    """The given names; else the data set's, if it lists as many; else the classes' numbers."""
    if given is None:
        return listed if listed and len(listed) == count else numbered(count)
    names = _in_order(given)
    if len(names) != count:
        raise ValueError(f"got {len(names)} class_names for {count} classes")
    return [_as_text(name) for name in names]


def numbered(count: int) -> list[str]:
    return [str(label) for label in range(count)]


def _in_order(names: Any) -> list[Any]:
    if isinstance(names, enum.EnumType):
        return _by_label([(member.value, member.name) for member in names])  # type: ignore[var-annotated]
    if hasattr(names, "items"):
        return _by_label(list(names.items()))
    unordered = isinstance(names, Set) and not isinstance(names, type({}.keys()))
    sentence = isinstance(names, str) and not names.isalnum()
    if unordered or sentence or not hasattr(names, "__iter__"):
        raise ValueError(f"class_names cannot be a {type(names).__name__}; {ADVICE}")
    return list(names)


def _by_label(pairs: list[tuple[Any, Any]]) -> list[Any]:
    """The names in {0: "gull"}, {"0": "gull"}, {"gull": 0} or a pandas Series."""
    readings = [pairs, [(value, key) for key, value in pairs]]
    # In an ImageFolder's {"1": 0, "0": 1}, the side that is not text holds the labels.
    readings.sort(key=lambda reading: any(isinstance(label, str) for label, _ in reading))
    labels = numbered(len(pairs))
    for reading in readings:
        names = {str(label): name for label, name in reading}
        if names.keys() == set(labels):
            return [names[label] for label in labels]
    raise ValueError(f"class_names does not number its classes from 0 without gaps; {ADVICE}")


def _as_text(name: Any) -> str:
    if isinstance(name, Tensor | np.generic):
        name = name.item()
    if isinstance(name, bytes):
        return name.decode()
    if not isinstance(name, str | int | float | PurePath):
        raise ValueError(f"a class name must be text, not {name!r}")
    return str(name)
