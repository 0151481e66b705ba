"""Undo a data set's normalisation, to draw its images in their true colours."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

Normalize = tuple[list[float], list[float]]  # the mean and the standard deviation, by channel
UNCHANGED: Normalize = ([0.0], [1.0])
USUAL = [  # the narrowest range first
    UNCHANGED,
    ([0.5], [0.5]),
    ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ([0.0], [1 / 255]),
]


def normalize_of(given: Any, data: Any, images: Sequence[Tensor]) -> Normalize:
    """What to undo: as given; else the data set's; else a usual one that fits `images`."""
    if given is None:
        given = _of_data_set(data)
    if given is None:
        return _guessed(images)
    channels = len(images[0])
    try:
        pair = (given.mean, given.std) if hasattr(given, "inplace") else given
        mean, std = (torch.as_tensor(each).double().flatten().expand(channels) for each in pair)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"normalize={given!r} must be (mean, std), with 1 or {channels} numbers in each"
        ) from None
    return mean.tolist(), std.tolist()


def restored(image: Tensor, normalize: Normalize) -> Tensor:
    """On the CPU, in [0, 1]."""
    mean, std = (torch.tensor(each, device="cpu")[:, None, None] for each in normalize)
    return image.detach().cpu() * std + mean


def _of_data_set(data: Any) -> Any:
    found = _of_transform(getattr(data, "transform", None))
    if found is None and isinstance(data, Subset):
        return _of_data_set(data.dataset)
    if found is None and isinstance(data, ConcatDataset):
        return _of_data_set(data.datasets[0])
    return found


def _of_transform(transform: Any) -> Any:
    if hasattr(transform, "mean") and hasattr(transform, "std"):
        return transform.mean, transform.std
    steps = getattr(transform, "transforms", ())
    if isinstance(transform, torch.nn.Sequential):
        steps = transform
    return next(filter(None, map(_of_transform, steps)), None)


def _guessed(images: Sequence[Tensor]) -> Normalize:
    in_range = []
    for usual in USUAL:
        if len(usual[0]) not in (1, len(images[0])):
            continue
        levels = torch.cat([255 * restored(image, usual).flatten() for image in images])
        if -12 <= levels.min() <= levels.max() <= 267:
            # Whole numbers confirm it, since the photos had 8 bits.
            if usual == UNCHANGED or (levels - levels.round()).abs().max() < 0.02:
                return usual
            in_range.append(usual)

    low = min(float(image.min()) for image in images)
    span = max(float(image.max()) for image in images) - low or 1
    guess = in_range[0] if in_range else ([-low / span], [1 / span])
    warnings.warn(
        f"the images are drawn as if normalised by {guess}, which is a guess. For true colours, "
        "pass normalize=(mean, std).",
        stacklevel=2,
    )
    return guess
