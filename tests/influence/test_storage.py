from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from orderless import AlphaNet, Explainer
from orderless.influence import storage


@pytest.fixture
def saved(make_net, train_set, tmp_path):
    Explainer.fit(make_net(), train_set, l2=1e-3).save(tmp_path / "saved.safetensors")
    return tmp_path / "saved.safetensors"


@pytest.mark.parametrize("head", [{}, {"alpha": None}, {"dim": 19, "norm": "batch"}], ids=str)
def test_a_round_trip_explains_alike(make_net, train_set, tmp_path, head, device):
    net = make_net(**head).to(device, memory_format=torch.channels_last)
    explainer = Explainer.fit(net, train_set, class_names=["é", "$", '"'])
    explainer.save(path := str(tmp_path / "new folder/é.safetensors"))
    fresh = make_net(**head, seed=5)
    loaded = Explainer.load(path, fresh, train_set)
    assert not fresh.last_layer_is_trained()
    before, after = (each.explain(train_set[0][0]) for each in (explainer, loaded))
    assert (repr(loaded), repr(after)) == (repr(explainer), repr(before))
    assert_close(after.influence, before.influence.cpu(), atol=1e-3, rtol=1e-3)


def test_a_version_1_file_still_opens():
    ramp = torch.linspace(0, 1, 3 * 8 * 8).view(3, 8, 8)
    train_set = [(ramp.roll(40 * k), k % 2) for k in range(4)]
    net = AlphaNet(nn.Conv2d(3, 4, 4, stride=4), 4, 2, dim=7)
    path = Path(__file__).with_name("explainer_v1.safetensors")
    explainer = Explainer.load(path, net, train_set)
    assert (explainer.class_names, explainer.l2) == (["even", "odd"], 1e-4)
    assert [explainer.explain(image).target for image, _ in train_set] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-10],
        lambda content: b"<html>Not found</html>",
        lambda content: content[:-50] + bytes([content[-50] ^ 1]) + content[-49:],
        lambda content: content.replace(b"0.001,", b"0.002,"),
    ],
)
def test_damage_is_noticed(saved, make_net, train_set, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=r"saved\.safetensors is damaged"):
        Explainer.load(saved, make_net(), train_set)


def test_other_files_are_told_apart(saved, make_net, train_set, monkeypatch):
    monkeypatch.setattr(storage, "VERSION", 0)
    with pytest.raises(ValueError, match=r"version 2, .* Upgrade"):
        Explainer.load(saved, make_net(), train_set)
    safetensors.torch.save_file(make_net().state_dict(), saved)
    with pytest.raises(ValueError, match="not a saved explainer"):
        Explainer.load(saved, make_net(), train_set)


@pytest.mark.parametrize(
    "change",
    [
        lambda examples: examples[:-1],
        lambda examples: examples[::-1],
        lambda examples: [*examples[:-1], (examples[-1][0], 0)],
        lambda examples: [*examples[:-1], (examples[-1][0].flip(2), 2)],
    ],
)
def test_another_training_set_is_refused(saved, make_net, train_set, change):
    with pytest.raises(ValueError, match="different training set"):
        Explainer.load(saved, make_net(), change(train_set))


@pytest.mark.parametrize(
    "other", [{"scales": (1.0, 0.5)}, {"dim": 64}, {"classes": 4}, {"signed": True}]
)
def test_another_architecture_is_refused(saved, make_net, train_set, other):
    with pytest.raises(ValueError, match=r"needs a net with|architecture"):
        Explainer.load(saved, make_net(**other), train_set)


def test_a_failed_save_keeps_the_old_file(saved, make_net, train_set, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    explainer, before = Explainer.load(saved, make_net(), train_set), saved.read_bytes()
    monkeypatch.setattr(safetensors.torch, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        explainer.save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
