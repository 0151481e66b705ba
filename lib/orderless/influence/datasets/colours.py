"""Undo a data set's normalisation, to draw its images in their true colours."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

Normalize = tuple[list[float], list[float]]  # the mean and the standard deviation, by channel
UNCHANGED: Normalize = ([0.0], [1.0])
OVERSHOOT = 12  # in levels of 255, as a bicubic resize leaves
DULLEST = 48  # the least range of levels in which a photo can be made out
USUAL = [  # the narrowest range first
    UNCHANGED,
    ([0.5], [0.5]),
    ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ([0.0], [1 / 255]),
]


def normalize_of(given: Any, data: Any, images: Sequence[Tensor], transform: Any) -> Normalize:
    """What to undo: as given; else the data set's; else a usual one that fits `images`."""
    if given is not None:
        return _parsed(given, len(images[0]))
    if (listed := _of_transform(transform) or _of_data_set(data)) is not None:
        mean, std = _parsed(listed, len(images[0]))
        in_bytes = [each / 255 for each in mean], [each / 255 for each in std]
        for normalize in ((mean, std), in_bytes):
            if _is_in_range(_levels(images, normalize)):
                return normalize
    return _guessed(images)


def _parsed(given: Any, channels: int) -> Normalize:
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


def _levels(images: Sequence[Tensor], normalize: Normalize) -> Tensor:
    return torch.cat([255 * restored(image, normalize).flatten() for image in images])


def _is_in_range(levels: Tensor) -> bool:
    return bool(levels.min() >= -OVERSHOOT and levels.max() <= 255 + OVERSHOOT)


def _guessed(images: Sequence[Tensor]) -> Normalize:
    plausible = []
    for usual in USUAL:
        if len(usual[0]) not in (1, len(images[0])):
            continue
        levels = _levels(images, usual)
        if _is_in_range(levels) and levels.max() - levels.min() >= DULLEST:
            # Whole numbers confirm it, since the photos had 8 bits.
            if usual == UNCHANGED or (levels - levels.round()).abs().max() < 0.02:
                return usual
            plausible.append(usual)
    if _is_in_range(levels := _levels(images, UNCHANGED)) and levels.max() >= DULLEST:
        return UNCHANGED

    guess = plausible[0] if plausible else _stretched(images)
    warnings.warn(
        "the images' normalisation is unknown, so their colours are a guess. For the true ones, "
        "pass normalize=(mean, std).",
        stacklevel=2,
    )
    return guess


def _stretched(images: Sequence[Tensor]) -> Normalize:
    """Each channel from black to white, but for a few outlying pixels."""
    pixels = torch.cat([image.flatten(1) for image in images], 1).cpu().double()
    some = pixels[:, :: 1 + pixels.shape[1] // 100_000]
    low, high = some.quantile(torch.tensor([0.001, 0.999], dtype=torch.float64), dim=1)
    span = torch.where(high > low, high - low, pixels.amax(1) - low).clamp(min=1e-30)
    return (-low / span).tolist(), (1 / span).tolist()
