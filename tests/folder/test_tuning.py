import pytest
import torch
import torch.nn.functional as F
from torch import nn

from orderless import AlphaNet
from orderless.folder import load, survey
from orderless.folder.tuning import fine_tuned


@pytest.fixture
def photos(add, tmp_path):
    add("a", 6)
    add("b", 6)
    return survey(tmp_path / "photos", tmp_path / "out", 32, progress=False).train


@pytest.fixture
def net():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU())
    return AlphaNet(backbone, 8, 2).eval()


def loss(net, photos):
    logits = torch.cat([net(image[None]) for image, _ in photos])
    return F.cross_entropy(logits, photos.labels)


def test_a_copy_learns_but_keeps_its_batch_norms_statistics(net, photos):
    before = loss(net, photos)
    tuned = fine_tuned(net, photos, 20, progress=False)
    assert loss(tuned, photos) < before == loss(net, photos)
    assert tuned.pool.alpha != net.pool.alpha
    assert tuned.backbone[1].running_mean.equal(net.backbone[1].running_mean)


def test_it_neither_depends_on_the_callers_random_numbers_nor_uses_them(net, photos):
    first = fine_tuned(net, photos, 2, progress=False)
    state = torch.manual_seed(1).get_state()
    second = fine_tuned(net, photos, 2, progress=False)
    assert torch.get_rng_state().equal(state)
    assert all(map(torch.equal, first.parameters(), second.parameters()))


def test_divergence_says_what_to_do(net, photos):
    nn.init.constant_(net.classifier.weight, torch.inf)
    with pytest.raises(RuntimeError, match="diverged; set epochs to 0"):
        fine_tuned(net, photos, 1, progress=False)


def test_examine_saves_the_tuned_backbone(run, tmp_path):
    frozen = run().explainer.net.backbone
    found = run(epochs=1)
    found.save()
    saved = load(tmp_path / "out").net.backbone
    assert all(map(torch.equal, saved.parameters(), found.explainer.net.backbone.parameters()))
    assert not all(map(torch.equal, saved.parameters(), frozen.parameters()))


@pytest.mark.parametrize("epochs", [-1, 1.5, "2", True])
def test_epochs_must_be_a_whole_number(run, epochs):
    with pytest.raises(ValueError, match="must be a whole number"):
        run(epochs=epochs)
