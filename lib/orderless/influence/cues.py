"""What a classifier relies on across its whole training set.

A cue is a cluster of locations that speak for one class. A watermark looks the same in many of its
photos and in no others, and a beak does not. So the cues that recur most exactly come first.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from orderless.influence.fit import Example, Fit
from orderless.influence.geometry import Box, Cells
from orderless.influence.peaks import peaks
from orderless.influence.readout import readout

# These were chosen on planted marks, in other bird classes than those that we report.
STRONGEST = 2 / 3  # of a photo's locations, by evidence, are candidates
MOST_LOCATIONS, MOST_PHOTOS, MOST_OTHERS = 96, 40, 64  # of a photo; of a class; of other classes
ELSEWHERE = 0.5  # the weight of recurring in other classes too, as the sky does
SAME_CUE = 0.45  # a cosine above which a location starts no cue of its own
EXTENT = 0.1  # how far below the seed's score a location may be, and still go with the cue
CUES_PER_CLASS, MOST_EXAMPLES = 3, 12


@dataclass(frozen=True, eq=False)
class Sighting:
    """A cue in one training image."""

    index: int
    train_box: Box
    name: str
    crop: Tensor = field(repr=False)
    extent: Tensor = field(repr=False)  # (cells, 4): boxes of all that recurs with it


@dataclass(frozen=True, eq=False)
class Cue:
    """`share` is of its class's positive evidence, and `coverage` of its photos that were read."""

    label: int
    share: float
    coverage: float
    score: float  # by which cues are ranked
    examples: list[Sighting]  # the most typical first


class _Photo(NamedTuple):
    """A training image's candidate locations."""

    number: int
    name: str
    pixels: Tensor  # uint8
    cells: Cells
    places: Tensor  # among its locations
    features: Tensor
    evidence: Tensor
    total: float  # of all its positive evidence


def find_cues(fit: Fit, progress: bool) -> list[Cue]:
    """The likeliest shortcut first. About half of the photos are read."""
    labels, weight = fit.labels, fit.net.classifier.weight
    weights = readout(len(weight), weight) @ weight
    chance = torch.Generator().manual_seed(0)
    order = torch.randperm(len(labels), generator=chance, device="cpu")
    chosen = [order[labels[order] == label].tolist() for label in range(len(weights))]
    chosen = [own[: min(MOST_PHOTOS, max(3, len(own) // 2))] for own in chosen]
    read = {index: label for label, own in enumerate(chosen) for index in own}

    def photo(index: int) -> _Photo:
        return _candidates(index, fit.example(index), weights[read[index]])

    # Only these stay in memory. They stand for the other classes, and give the features' centre.
    kept = {k: photo(k) for k in [k for k in order.tolist() if k in read][:MOST_OTHERS]}
    centre = torch.cat([each.features for each in kept.values()]).mean(0)
    cues: list[Cue] = []
    for label, own in enumerate(tqdm(chosen, "Finding cues", leave=False, disable=not progress)):
        photos = [kept.get(index) or photo(index) for index in own]
        rivals = [each for each in kept.values() if read[each.number] != label]
        if len(photos) > 1:
            cues += _of_class(label, photos, rivals, centre)
    return sorted(cues, key=lambda cue: -cue.score)


def _candidates(index: int, seen: Example, weight: Tensor) -> _Photo:
    evidence = seen.regions.terms.projections(weight).cpu()
    top = evidence.topk(min(MOST_LOCATIONS, math.ceil(STRONGEST * len(evidence))))
    features = seen.regions.terms.features.cpu()[top.indices].float()
    pixels, total = (
        (255 * seen.image.clamp(0, 1)).round().byte(),
        float(evidence.clamp(min=0).sum()),
    )
    return _Photo(
        index, seen.name, pixels, seen.regions.cells, top.indices, features, top.values, total
    )


def _of_class(
    label: int, photos: list[_Photo], rivals: list[_Photo], centre: Tensor
) -> Iterator[Cue]:
    def unit(photo: _Photo) -> Tensor:
        return F.normalize(photo.features - centre, dim=1)

    def closest(some: list[_Photo]) -> Tensor:
        """(locations, photos): the cosine with the most alike location in each."""
        return torch.stack([(every @ unit(photo).T).amax(1) for photo in some], 1)

    sizes = [len(photo.places) for photo in photos]
    every, evidence = torch.cat([*map(unit, photos)]), torch.cat([p.evidence for p in photos])
    count = min(len(photos) - 1, max(2, len(photos) // 3))
    here = closest(photos).topk(count + 1).values[:, 1:].mean(1)  # the first is its own photo
    elsewhere = closest(rivals).topk(min(count, len(rivals))).values.mean(1) if rivals else 0 * here
    scores = here - ELSEWHERE * elsewhere
    free = evidence > 0
    for _ in range(CUES_PER_CLASS):
        if not free.any():
            return
        seed = int(scores.masked_fill(~free, -torch.inf).argmax())
        alike = every @ every[seed]
        members = alike >= min(float(here[seed]), float(here[seed] + elsewhere[seed]) / 2) - 1e-6
        extent = members | (scores >= scores[seed] - EXTENT) & (scores <= scores[seed] + EXTENT)
        free &= alike < SAME_CUE
        each = zip(
            photos, alike.split(sizes), members.split(sizes), extent.split(sizes), strict=True
        )
        seen = sorted((row for row in each if row[2].any()), key=lambda row: -float(row[1].max()))
        share = float(evidence[members].clamp(min=0).sum()) / sum(photo.total for photo in photos)
        examples = [_sighting(photo, own, around) for photo, own, _, around in seen[:MOST_EXAMPLES]]
        yield Cue(label, share, len(seen) / len(photos), float(scores[seed]), examples)


def _sighting(photo: _Photo, alike: Tensor, extent: Tensor) -> Sighting:
    values = torch.zeros(len(photo.cells.boxes), device="cpu")
    values[photo.places] = (alike + 1).float() ** 8  # sharpened, so that the box sits on the best
    x0, y0, x1, y1 = box = next(peaks(values, photo.cells)).box
    crop = photo.pixels[:, int(y0) : math.ceil(y1), int(x0) : math.ceil(x1)].clone()
    return Sighting(photo.number, box, photo.name, crop, photo.cells.boxes[photo.places[extent]])
