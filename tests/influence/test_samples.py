"""The data sets that people already have."""

import enum

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import IterableDataset, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from orderless import Explainer

COLOURS = {"gull": (250, 20, 20), "tern": (20, 20, 250)}
ODD = transforms.Normalize([0.3, 0.6, 0.1], [0.4, 0.1, 0.2])


@pytest.fixture
def model():
    layers = nn.AvgPool2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)
    layers[-1].weight.data = torch.tensor([[1.0, 0, -1], [-1, 0, 1]])
    return nn.Sequential(*layers)


@pytest.fixture
def folder(tmp_path):
    for name, (red, _, blue) in COLOURS.items():
        (tmp_path / name).mkdir()
        for k in range(4):
            Image.new("RGB", (16, 12), (red, 20 + k, blue)).save(tmp_path / name / f"{k}.png")
    return ImageFolder(tmp_path, transforms.Compose([transforms.ToTensor(), ODD]))


def check_seen(e, file):
    (match,) = (each for each in e.reasons[0].matches if each.name == file)
    for image in (e.image, match.image):
        assert_close(255 * image[:, 0, 0], torch.tensor([20.0, 20, 250]), rtol=0, atol=3.1)


def test_a_subset_of_an_image_folder_gives_names_and_true_colours(model, folder):
    explainer = Explainer.fit(model, Subset(Subset(folder, [7, 6, 1, 0, 2]), [0, 1, 2, 3]))
    assert explainer.class_names == ["gull", "tern"]
    check_seen(explainer.explain(folder[4][0]), "tern/3.png")


def test_dict_samples(model, folder):
    class Hub(list):
        features = {"label": type("ClassLabel", (), {"names": ["gull", "tern"]})}  # noqa: RUF012

    usual = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    data = Hub(
        {
            "image": photo,
            "pixel_values": usual(transforms.ToTensor()(photo))[None],
            "label": y,
            "path": path,
        }
        for path, y in folder.samples[2:6]
        for photo in [folder.loader(path)]
    )
    explainer = Explainer.fit(model, data)
    assert explainer.class_names == ["gull", "tern"]
    assert explainer.predict(data).tolist() == [0, 0, 1, 1]
    check_seen(explainer.explain(data[2]["pixel_values"][0]), "tern/1.png")


def test_unknown_colours_are_warned_of(model, folder):
    with pytest.warns(UserWarning, match=r"normalize=\(mean, std\)"):
        Explainer.fit(model, list(folder))
    assert_close(
        Explainer.fit(model, list(folder), normalize=ODD).examples.normalize[1], [0.4, 0.1, 0.2]
    )


@pytest.mark.parametrize(
    "names",
    [
        ("gull", "tern"),
        np.array([b"gull", b"tern"]),
        {1: "tern", 0: "gull"},
        {"1": "tern", "0": "gull"},
        {"tern": 1, "gull": 0},
        {"gull": 5, "tern": 9}.keys(),
        pd.Series(["tern", "gull"], index=[1, 0]),
        enum.Enum("Bird", {"tern": 1, "gull": 0}),
    ],
)
def test_class_names_in_any_form(model, folder, names):
    assert Explainer.fit(model, folder, class_names=names).class_names == ["gull", "tern"]


def test_numbered_folders_are_names_not_labels(model, folder):
    assert Explainer.fit(model, folder, class_names={"1": 0, "0": 1}).class_names == ["1", "0"]


@pytest.mark.parametrize(
    "names",
    [{"gull", "tern"}, "gull,tern", "gull", {1: "gull", 2: "tern"}, [("gull", 0), ("tern", 1)], 2],
)
def test_ambiguous_class_names_are_refused(model, folder, names):
    with pytest.raises(ValueError, match=r"class.name"):
        Explainer.fit(model, folder, class_names=names)


@pytest.mark.parametrize("last", [2, -1, 0.5, "tern", torch.tensor([0, 1])])
def test_a_bad_label_is_refused_before_the_backbone_runs_over_the_set(model, last):
    calls = []
    model[0].register_forward_hook(lambda _, images, __: calls.append(len(images[0])))
    data = [(torch.rand(3, 8, 8), k % 2) for k in range(200)]
    with pytest.raises(ValueError, match="label"):
        Explainer.fit(model, [*data, (data[0][0], last)])
    assert len(calls) < 10


def test_a_stream_is_refused(model):
    with pytest.raises(ValueError, match="can be indexed"):
        Explainer.fit(model, type("Stream", (IterableDataset,), {"__iter__": None})())
