import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, Subset

from lab.data.copies import CHANGES, altered
from orderless import AlphaNet, Explainer
from orderless.influence import near_duplicates, unfamiliar, wrong_labels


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


@pytest.mark.parametrize("copies", [1, 6])
def test_copies_in_training_do_not_make_ordinary_photos_unfamiliar(copies):
    def explainer(data):
        torch.manual_seed(0)
        net = AlphaNet(nn.Conv2d(3, 8, 16, 16), 8, 3)
        return Explainer.fit(net, data, l2=1e-3, progress=False)

    train, test = photos(27), photos(60)
    repeated = [((1 - number / 200) * x, y) for number in range(copies + 1) for x, y in train]
    flagged = [unfamiliar(explainer(data), test).unfamiliar.sum() for data in (train, repeated)]
    assert flagged[1] <= flagged[0] + 3 < 15
    assert unfamiliar(explainer(repeated), [torch.ones(3, 64, 64)]).unfamiliar.all()


def test_a_wrong_label_is_not_vouched_for_by_its_own_copies():
    train = photos(30)
    train[0] = train[0][0], 1
    train += [(0.99**number * train[0][0], 1) for number in range(1, 9)]
    suspects = {each.item.number for each in wrong_labels(fitted(train))}
    assert suspects >= {0, *range(30, 38)}


class Named(list):
    def __init__(self, samples, classes):
        super().__init__(samples)
        self.classes = classes


def renumbered(samples, classes):
    """Those of `classes`, numbered in that order."""
    kept = [(x, "abc"[y]) for x, y in samples if "abc"[y] in classes]
    return Named([(x, classes.index(name)) for x, name in kept], classes)


@pytest.mark.parametrize("classes", [["b", "c"], ["c", "a", "b"]])
def test_another_sets_classes_are_matched_by_name(classes):
    explainer = fitted(Named(photos(30), ["a", "b", "c"]))
    test = renumbered(photos(9), classes)
    assert not wrong_labels(explainer, Subset(test, range(len(test))))
    labels = explainer.describe(test, labelled=True).labels
    assert ["abc"[label] for label in labels] == [classes[y] for _, y in test]


def test_an_unknown_class_is_named():
    explainer = fitted(Named(photos(30), ["a", "b", "c"]))
    with pytest.raises(ValueError, match=r"classes \['owl'\]"):
        wrong_labels(explainer, Named(photos(9), ["a", "b", "owl"]))


def test_parts_of_a_training_set_must_number_their_classes_alike():
    parts = [renumbered(photos(9), classes) for classes in (["a", "b", "c"], ["b", "c"])]
    with pytest.raises(ValueError, match="label 0 is 'b' in one part"):
        fitted(ConcatDataset(parts))
