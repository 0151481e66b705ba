import pytest
import torch
from torch import nn

from lab.data.drawn_birds import DrawnBirds
from lab.runs import frozen
from lab.runs.training import Job, train
from lab.runs.two_step import Recipe, TwoSteps
from orderless import AlphaNet
from orderless.alpha import TimmBackbone

RESNET, CPU = "resnet18.a1_in1k", torch.device("cpu")


@pytest.fixture
def job(checkout):
    return Job(0, CPU, checkout / "run.pt", lambda _: None)


@pytest.mark.parametrize("reached", [False, True])
def test_decay_alone_does_not_pass_for_training(job, reached):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU())
    start = backbone[0].weight.detach().clone()
    net = AlphaNet(backbone, 8, 4)
    steps = TwoSteps(job, net, DrawnBirds(train=True, per_class=4, size=32), Recipe(3))
    if not reached:
        backbone[0].weight.register_hook(torch.zeros_like)
    steps.fit_everything(lambda _: {})
    assert not torch.equal(backbone[0].weight, start)
    assert steps.beyond_decay() > 1 if reached else steps.beyond_decay() == 0


def test_the_trunk_and_the_last_block_make_the_backbone(checkout):
    images, split = torch.rand(1, 3, 64, 64), frozen.LastBlock(RESNET).eval()
    split.trunk.mixed = False
    torch.testing.assert_close(
        split(images), TimmBackbone(RESNET).eval()(images), atol=1e-4, rtol=0
    )


def test_extraction_resumes_where_it_was_killed(checkout, monkeypatch):
    images, seen = torch.rand(3, 3, 8, 8), []

    def backbone(image):
        seen.append(image)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return 2 * image

    monkeypatch.setattr(frozen, "_model", lambda *_: backbone)
    with pytest.raises(KeyboardInterrupt):
        frozen.FrozenBackbone(RESNET)(images)
    frozen._lookup.cache_clear()
    assert torch.equal(frozen.FrozenBackbone(RESNET)(images), 2 * images) and len(seen) == 4


def test_a_row_that_says_last_ends_the_run(job):
    net = nn.Linear(1, 1)
    parts = {"losses": lambda _: [net.bias.sum()], "evaluate": lambda epoch: {"last": epoch == 2}}
    rows = train(job, net, torch.optim.SGD(net.parameters()), epochs=5, **parts)
    assert [row["epoch"] for row in rows] == [1, 2]
