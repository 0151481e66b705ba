"""What is explained is the model that the caller means."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from orderless import AlphaNet, Explainer

LABELS = torch.arange(24) % 3


@pytest.fixture
def images():
    return 0.3 * torch.rand(24, 3, 32, 32) + 0.7 * torch.eye(3)[LABELS, :, None, None]


class Colours(nn.Module):
    """Decides for the brightest channel. `finish` gets the logits and the pooled features."""

    def __init__(self, finish=lambda self, logits, pooled: logits):
        super().__init__()
        self.body = nn.Conv2d(3, 3, 8, 8, bias=False)
        self.head, self.other = nn.Linear(3, 3, bias=False), nn.Linear(3, 3)
        self.body.weight.data = torch.eye(3)[:, :, None, None].repeat(1, 1, 8, 8) / 64
        self.head.weight.data = torch.eye(3)
        self.finish = finish

    def forward(self, x):
        pooled = self.body(x).mean((2, 3))
        return self.finish(self, self.head(pooled), pooled)


def fit(model, images, labels=LABELS):
    return Explainer.fit(model, list(zip(images, labels, strict=True)), progress=False)


@pytest.mark.parametrize(
    "later",
    [
        lambda self, pooled: self.other(pooled.flip(1)),
        lambda self, pooled: self.head(-pooled),
    ],
    ids=["another head", "the same head again"],
)
def test_what_runs_after_the_returned_head_does_not_count(images, later):
    model = Colours(lambda self, logits, pooled: {"logits": logits, "more": later(self, pooled)})
    explainer = fit(model, images)
    assert explainer.predict(images).equal(LABELS)
    assert_close(explainer.net(images), model(images)["logits"])


def test_a_model_that_answers_otherwise_for_some_images_is_refused(images):
    images[5] *= 4
    model = Colours(lambda self, logits, pooled: -logits if pooled.max() > 2 else logits)
    with pytest.raises(ValueError, match="not that of its last linear layer"):
        Explainer.fit(model, list(zip(images, LABELS, strict=True)), normalize=(0, 1))


def test_another_class_order_gets_a_warning(images):
    with pytest.warns(UserWarning, match=r"24 of its 24 .* labelled '0' mostly go to '2'"):
        fit(Colours(), images, (LABELS + 1) % 3)
    with warnings.catch_warnings(action="error"):
        fit(Colours(), images)


def test_training_mode_changes_no_answer_and_no_statistics(images):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.Dropout(), nn.ReLU())
    explainer = fit(AlphaNet(backbone, 8, 3), images)
    state = copy.deepcopy(explainer.net.state_dict())

    def answers():
        explanation = explainer.explain(images[0])
        return [
            explanation.logits,
            [match.train_box for match in explanation.matches],
            [reason.amount for reason in explanation.reasons],
            explainer.describe(images).descriptors,
            explainer.gamma(images[0], 1),
            explainer.without(explainer.cues()[0]).descriptors,
        ]

    before = answers()
    explainer.net.train()
    assert_close(answers(), before)
    assert_close(explainer.net.state_dict(), state)
    assert explainer.net.backbone[1].training


def test_what_is_left_over_is_said_of_the_part_that_it_belongs_to(images):
    explainer = fit(Colours(), images)
    assert "\nBias aside, the training photos add" in repr(explainer.explain(images[0]))
    in_region = explainer.explain(images[0], region=(0, 0, 16, 16))
    assert "\nIn the chosen region, the training photos" in repr(in_region)


def test_a_small_region_in_the_first_reason_has_a_reason(images):
    explainer = fit(Colours(), images)
    e = explainer.explain(images[0])
    x, y = e.cells.centres[e.evidence.argmax()].tolist()
    assert explainer.explain(images[0], region=(x - 0.5, y - 0.5, x + 0.5, y + 0.5)).reasons
