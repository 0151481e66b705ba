import pytest
import torch
import torch.nn.functional as F
from torch import nn

from orderless import AlphaNet, Explainer
from orderless.influence import near_duplicates, unfamiliar, wrong_labels
from orderless.lab.data.copies import CHANGES, altered


def photos(count):
    blotches = F.interpolate(torch.rand(count, 3, 9, 9), (64, 80), mode="bilinear")
    return [
        (0.6 * x + 0.4 * torch.eye(3)[k % 3, :, None, None], k % 3) for k, x in enumerate(blotches)
    ]


def fitted(data):
    return Explainer.fit(AlphaNet(nn.AvgPool2d(8), 3, 3, alpha=None), data, l2=1e-4, progress=False)


@pytest.mark.parametrize("change", CHANGES)
def test_copies_are_found_within_and_across_splits(change):
    train, test = photos(30), photos(9)
    train[20], test[4], test[8] = (
        (altered(x, change, 0), y) for x, y in (train[2], train[7], test[5])
    )
    found = {(*each.first, *each.second) for each in near_duplicates(fitted(train), test)}
    assert found == {("train", 2, "train", 20), ("train", 7, "test", 4), ("test", 5, "test", 8)}


def test_wrong_labels_come_with_the_likelier_class():
    train, test = photos(60), photos(9)
    train[3], test[1] = (train[3][0], 2), (test[1][0], 0)
    found = {(*s.item, s.label, s.likelier) for s in wrong_labels(fitted(train), test)}
    assert found == {("train", 3, 2, 0), ("test", 1, 0, 1)}
    with pytest.raises(ValueError, match="3 classes"):
        wrong_labels(fitted(train), [(test[0][0], 3)])


def test_an_unfamiliar_photo_is_flagged_and_its_explanation_says_so():
    explainer, yellow = (
        fitted(train := photos(30)),
        torch.tensor([1.0, 1, 0])[:, None, None].expand(3, 64, 64),
    )
    assert unfamiliar(explainer, [train[0][0], yellow]).unfamiliar.tolist() == [False, True]
    assert "unlike any training photo" in repr(explainer.explain(yellow))
    assert "unlike" not in repr(explainer.explain(train[0][0]))


@pytest.mark.parametrize("check", [near_duplicates, unfamiliar, wrong_labels])
def test_a_cutoff_is_a_share(check):
    with pytest.raises(ValueError, match="cutoff=95"):
        check(fitted(data := photos(9)), data, cutoff=95)
