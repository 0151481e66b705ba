import itertools

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from orderless.folder import examine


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


@pytest.fixture
def run(add, tmp_path, monkeypatch):
    create = timm.create_model

    def untrained(name, pretrained=False, **options):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return create(name, **options)

    monkeypatch.setattr(timm, "create_model", untrained)
    for name in ("train/=cat", "train/犬"):
        add(name, 6)
    add("test/=cat", 2), add("test/犬", 2)
    options = {"backbone": "test_resnet", "size": 64, "progress": False}
    return lambda **more: examine(tmp_path / "photos", tmp_path / "out", **options | more)
