import itertools

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def add(tmp_path):
    """Write `count` different photos into a subfolder of tmp_path/photos."""
    seeds = itertools.count()

    def write(subfolder, count, suffix=".png"):
        folder = tmp_path / "photos" / subfolder
        folder.mkdir(parents=True, exist_ok=True)
        paths = []
        for seed in itertools.islice(seeds, count):
            pixels = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), "uint8")
            paths.append(folder / f"photo {seed}{suffix}")
            Image.fromarray(pixels).resize((60 + seed, 40)).save(paths[-1])
        return paths

    return write
