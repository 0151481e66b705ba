"""The data set that a `DataLoader` presents: the items that it draws, as it collates them."""

import copy
from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset

from orderless.influence.datasets.transforms import seeded

# These draw from the whole set, if not all of it in every epoch or process.
IMPARTIAL = (torch_data.SequentialSampler, torch_data.RandomSampler, torch_data.DistributedSampler)
USUAL_COLLATION = (torch_data.default_collate, torch_data.default_convert)
MOST_DRAWS = 100  # of each item in an epoch; a sampler may be endless


def drawn_from(loader: DataLoader) -> Any:
    """Each item once, in the order of the data set unless the sampler has a fixed one."""
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        return dataset
    batches = loader.batch_sampler
    is_plain = batches is None or type(batches) is BatchSampler
    sampler: Any = getattr(batches, "sampler", loader.sampler) if is_plain else batches
    if type(sampler) in IMPARTIAL:
        count = len(getattr(sampler, "data_source", dataset))
        return dataset if count == len(dataset) else Subset(dataset, range(count))
    if type(sampler) is torch_data.WeightedRandomSampler:
        return Subset(dataset, sampler.weights.nonzero().flatten().tolist())

    # A copy, since drawing moves a sampler's own generator on.
    sampler = copy.deepcopy(sampler, {id(dataset): dataset})
    most = MOST_DRAWS * len(dataset)
    with seeded(0):
        first, second = [_epoch(sampler, is_plain, most) for _ in range(2)]
    if set(first) != set(second):
        raise ValueError(
            f"the loader's {type(sampler).__name__} draws other items in every epoch, so it does "
            "not say which are the training set. Pass the loader's dataset, or a Subset of it."
        )
    return Subset(dataset, list(dict.fromkeys(first)) if first == second else sorted({*first}))


def collation_of(loader: DataLoader) -> "Collation | None":
    """None if it only stacks the items."""
    return None if loader.collate_fn in USUAL_COLLATION else Collation(loader)


class Collation:
    """A loader's `collate_fn`, applied to one item."""

    def __init__(self, loader: DataLoader) -> None:
        self.collate = loader.collate_fn
        self.batched = loader.batch_sampler is not None

    def __call__(self, item: Any) -> Any:
        if not self.batched:
            return self.collate(item)
        batch = self.collate([item])
        if isinstance(batch, Mapping):
            return {key: _only(values) for key, values in batch.items()}
        if isinstance(batch, tuple | list):
            return tuple(map(_only, batch))
        return _only(batch)


def _epoch(sampler: Any, is_plain: bool, most: int) -> list[int]:
    indices = sampler if is_plain else chain.from_iterable(sampler)
    return [int(index) for index in islice(indices, most)]


def _only(values: Any) -> Any:
    is_batch = isinstance(values, tuple | list) or (isinstance(values, Tensor) and values.dim())
    return values[0] if is_batch and len(values) == 1 else values
