"""Hold out a quarter of each class, with all copies of a picture on one side."""

import warnings
from collections import Counter, defaultdict
from pathlib import Path

from torchvision.transforms.functional import to_tensor

from orderless.folder.copies import open_copy
from orderless.influence.duplicates.search import find_copies

TEST_SHARE = 0.25
FEWEST_TO_TRAIN = 2  # photos of each class


def held_out_quarter(classes: dict[Path, str], progress: bool) -> set[Path]:
    """The test photos, among small copies with their classes."""
    # The copies' names are as good as random, and their order hardly moves when a photo is added.
    paths = sorted(classes)
    copies = find_copies(lambda k: to_tensor(open_copy(paths[k])), len(paths), progress=progress)
    groups = defaultdict(list)
    for path, first in zip(paths, copies.groups.tolist(), strict=True):
        groups[paths[first]].append(path)

    pictures = Counter(classes[first] for first in groups)
    wanted = {name: max(1, round(TEST_SHARE * count)) for name, count in pictures.items()}
    in_training = Counter(classes.values())
    held_out = set()
    for first, group in groups.items():
        leaving = Counter(classes[path] for path in group)
        spared = all(in_training[name] - leaving[name] >= FEWEST_TO_TRAIN for name in leaving)
        if wanted[classes[first]] and spared:
            wanted[classes[first]] -= 1
            in_training -= leaving
            held_out.update(group)

    untested = sorted(set(classes.values()) - {classes[path] for path in held_out})
    problem = (
        f"no photo of {', '.join(map(repr, untested))} can be held out for a test: they are copies "
        "of one another, or of too few pictures. Add different photos."
    )
    if not held_out:
        raise ValueError(problem)
    if untested:  # such as a camera trap's empty frames, which the other classes still need
        warnings.warn(problem, stacklevel=3)
    return held_out
