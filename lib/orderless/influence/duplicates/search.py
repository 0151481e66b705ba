"""Confirm likely pairs, and join the copies of one picture into a group."""

from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from orderless.influence.duplicates.compare import (
    CUTOFF,
    Comparison,
    Pictures,
    Reader,
    joined,
    nothing,
)
from orderless.influence.duplicates.shortlist import BLOCK, Shortlist
from orderless.influence.model import isolated

CROWD = 3  # a scene that this many other pictures show, each with a difference, is a backdrop


class Copies(NamedTuple):
    pairs: Tensor  # (P, 2), the lower index first
    likeness: Tensor  # (P,)
    groups: Tensor  # (N,): for each picture, the first one that it is linked to by any pairs


@isolated()
def find_copies(read: Reader, count: int, cutoff: float = CUTOFF, progress: bool = False) -> Copies:
    """The pairs among `count` pictures that are one shot, however turned, cropped or resized."""
    pictures = Pictures(read, count)
    compared = _search(pictures, cutoff, progress)
    untouched = compared.untouched(cutoff)
    in_a_crowd = _in_a_crowd(compared.pairs, groups_of(compared.pairs[untouched], count))
    kept = untouched | (compared.retouched(cutoff) & ~in_a_crowd)
    pairs = compared.pairs[kept]
    return Copies(pairs, compared.likeness[kept], groups_of(pairs, count))


def groups_of(pairs: Tensor, count: int) -> Tensor:
    """(count,): the lowest index in each picture's connected component."""
    groups = torch.arange(count, device=pairs.device)
    while (groups[pairs[:, 0]] != groups[pairs[:, 1]]).any():
        linked = groups[pairs]
        groups.scatter_reduce_(0, linked.amax(1), linked.amin(1), "amin")
        while not groups.equal(groups[groups]):
            groups = groups[groups]
    return groups


def _search(pictures: Pictures, cutoff: float, progress: bool) -> Comparison:
    everyone = torch.arange(len(pictures))
    shortlist = Shortlist(pictures.thumbnails(everyone))
    compared = nothing()
    tried = torch.zeros(0, dtype=torch.long)

    def compare_new(pairs: Tensor) -> Comparison:
        nonlocal tried
        codes = (pairs[:, 0] * len(pictures) + pairs[:, 1]).unique()
        codes = codes[~torch.isin(codes, tried)]
        tried = torch.cat([tried, codes])
        new_pairs = torch.stack([codes // len(pictures), codes % len(pictures)], 1)
        return joined([compared, pictures.compare(new_pairs)])

    # The frames of a burst find only one another. So each group asks again, as one picture.
    groups = asking = everyone
    while len(asking):
        quiet = not progress or asking is not everyone
        for block in tqdm(asking.split(BLOCK), "Looking for copies", leave=False, disable=quiet):
            compared = compare_new(shortlist.pairs(block))
        merged = groups_of(compared.pairs[compared.untouched(cutoff)], len(pictures))
        absorbed = (groups == everyone) & (merged != everyone)
        shortlist.remove(everyone[absorbed])
        groups, asking = merged, merged[absorbed].unique()

    # A test photo should be listed with the training photo that it copies, not only with its burst.
    return compare_new(torch.stack([groups, everyone], 1)[groups != everyone])


def _in_a_crowd(pairs: Tensor, groups: Tensor) -> Tensor:
    """(P,): whether a pair's scene is a fixed camera's or a frame, which many pictures share."""
    links = groups[pairs].sort(1).values.unique(dim=0)
    links = links[links[:, 0] != links[:, 1]]
    neighbours = links.flatten().bincount(minlength=len(groups))
    return (neighbours[groups[pairs]] >= CROWD).any(1)
