import pickle
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from orderless import AlphaNet, Explainer
from orderless.alpha.probe import tiles
from orderless.influence.geometry import Cells
from orderless.influence.peaks import peaks

HEADS = [{"alpha": None}, {}, {"dim": 64}, {"scales": (1.0, 0.5)}]
NAMES = ["$5 a_b \\bad$", "<b>green", "blue"]


def spotted(*spots):
    """A black image with a square at each (channel, x, y, brightness)."""
    image = torch.zeros(3, 96, 128)
    for channel, x, y, brightness in spots:
        image[channel, y - 4 : y + 4, x - 4 : x + 4] = brightness
    return image


class Spots(list):
    names = tuple(f"folder/spot_{k}$.png" for k in range(9))
    places = tuple((12 + 8 * k, 84 - 8 * k) for k in range(9))


def fitted(**head):
    train_set = Spots((spotted((k % 3, *at, 1)), k % 3) for k, at in enumerate(Spots.places))
    net = AlphaNet(nn.AvgPool2d(8), 3, 3, **head)
    return Explainer.fit(net, train_set, l2=1e-6, class_names=NAMES, progress=False)


def holds(box, x, y):
    return box[0] < x < box[2] and box[1] < y < box[3]


IMAGE = spotted((0, 100, 20, 1), (0, 28, 60, 0.7), (1, 68, 76, 0.6))


@pytest.mark.parametrize("head", HEADS, ids=str)
def test_reasons_are_the_spots_and_their_matches_the_classs_own(head):
    e = fitted(**head).explain(IMAGE, target=0)
    first, second = e.reasons
    assert holds(first.box, 100, 20) and holds(second.box, 28, 60)
    assert first.amount > second.amount > 0
    assert sorted(match.index for match in first.matches) == [0, 3, 6]
    for match in first.matches:
        assert holds(match.train_box, *Spots.places[match.index])
        assert (match.label, match.name) == (0, Spots.names[match.index]) and match.amount > 0


@pytest.mark.parametrize("head", [{"alpha": None}, {}, {"dim": 19}, {"norm": "batch"}], ids=str)
@pytest.mark.parametrize(
    "question", [{}, {"against": True}, {"versus": 2}, {"region": (3, 5, 18, 21)}], ids=str
)
def test_reasons_rest_and_bias_make_the_score(make_net, train_set, head, question, device):
    net = make_net(signed=True, scales=(1.0, 0.6), **head).double().to(device)
    patches = nn.functional.interpolate(torch.rand(1, 3, 5, 7), (40, 52))[0]
    explainer = Explainer.fit(net, train_set, l2=1e-3)
    both = [explainer.explain(patches, target=target, **question) for target in (0, 1)]
    e = max(both, key=lambda each: len(each.reasons))
    amounts = [reason.amount for reason in e.reasons]
    assert amounts and sum(amounts) + e.rest + e.bias == pytest.approx(e.score)
    sizes = [-amount if e.question.against else amount for amount in amounts]
    assert sizes == sorted(sizes, reverse=True) and min(sizes) > 0


def test_a_matchs_amount_is_gamma_between_the_regions():
    explainer = fitted()
    reason = explainer.explain(IMAGE, target=0).reasons[0]
    match = reason.matches[0]
    gamma = explainer.gamma(IMAGE, match.index, target=0) @ reason.weights
    assert match.amount == pytest.approx(gamma.max().item(), rel=1e-4)


def test_against_and_versus_show_the_other_classs_spot():
    explainer = fitted(alpha=None)
    (against,) = explainer.explain(IMAGE, target=0, against=True, versus=1).reasons
    assert holds(against.box, 68, 76) and against.amount < 0
    assert {match.label for match in against.matches} == {1}


def test_a_region_keeps_its_own_reason_and_the_background_has_none():
    explainer = fitted(alpha=None)
    (reason,) = explainer.explain(IMAGE, target=0, region=(10, 40, 50, 80)).reasons
    assert holds(reason.box, 28, 60)
    empty = explainer.explain(IMAGE, target=0, region=(0, 0, 30, 30))
    assert not empty.reasons and "This region adds nothing" in repr(empty)
    assert empty._repr_png_().startswith(b"\x89PNG")


def test_nothing_is_searched_until_it_is_read_or_twice():
    explainer, passes = fitted(), []
    explainer.explain(IMAGE)
    explainer.net.backbone.register_forward_hook(lambda *_: passes.append(1))
    e = explainer.explain(IMAGE, target=0)
    assert len(passes) == 1
    assert len(e.reasons) == 2 and len(passes) == 4
    assert len(e.matches) == 3 and len(passes) == 7
    assert e.matches is e.matches and len(passes) == 7
    assert repr(pickle.loads(pickle.dumps(explainer.explain(IMAGE, target=0)))) == repr(e)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 99))
def test_boxes_stay_inside_small_and_apart(rows, columns, seed):
    cells = Cells([tiles((90, 140), (rows, columns))], (90, 140))
    values = torch.randn(rows * columns, generator=torch.Generator().manual_seed(seed))
    found = list(peaks(values, cells))
    assert bool(found) == bool(values.max() > 0)
    for x0, y0, x1, y1 in (peak.box for peak in found):
        assert 0 <= x0 < x1 <= 140 + 1e-9 and 0 <= y0 < y1 <= 90 + 1e-9
        assert (x1 - x0) * (y1 - y0) <= 90 * 140 / 4 + 1e-6
    for a, b in combinations(found, 2):
        assert not (a.near & b.near).any()
        assert not holds(a.box, (b.box[0] + b.box[2]) / 2, (b.box[1] + b.box[3]) / 2)


def test_the_picture_has_a_row_for_each_reason_and_names_as_typed():
    e = fitted().explain(IMAGE, target=0)
    figure = e.plot(label=2)
    texts = [text.get_text() for text in figure.texts]
    assert len(figure.axes) == 1 + 2 * 4 and texts.count(NAMES[0]) == 6
    assert Spots.names[3] in texts and any("The true class is blue" in text for text in texts)
    assert any(text.startswith(f"adds {e.reasons[0].amount:.1f}") for text in texts)
    for text in figure.texts:
        assert figure.bbox.containsx(text.get_window_extent().x0)
