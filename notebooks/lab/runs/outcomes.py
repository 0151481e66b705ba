"""Which test images a run got right, short enough to store. Paired comparisons need it."""

from collections.abc import Iterable
from typing import Any

import numpy as np


def pack(right: Any) -> str:
    """A digit for each image: booleans, or counts up to 9."""
    values = np.asarray(right).astype(int)
    if values.min() < 0 or values.max() > 9:
        raise ValueError(f"marks run from 0 to 9, not from {values.min()} to {values.max()}")
    return "".join(map(str, values))


def unpack(runs: Iterable[Any]) -> np.ndarray:
    """(runs, images). A run that diverged has no marks, and gets a row of NaN."""
    rows = [np.array([*each], float) if isinstance(each, str) else [np.nan] for each in runs]
    return np.array(np.broadcast_arrays(*rows))
