import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

from orderless import AlphaNet, Explainer
from orderless.influence import cell_boxes, strongest_group

HEADS = [
    {},
    {"alpha": 0.5},
    {"alpha": 1.0},
    {"alpha": 4.0},
    {"alpha": None},
    {"dim": 19},
    {"dim": 19, "norm": "root-after-sketch"},
    {"dim": 19, "norm": "batch", "dropout": 0.5},
    {"norm": "batch"},
]


@pytest.fixture
def explainer(make_net, train_set):
    return Explainer.fit(make_net(), train_set, l2=1e-4, class_names="abc")


@pytest.fixture
def image():
    return torch.rand(3, 28, 20)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("scales", [(1.0,), (1.0, 0.6)])
@pytest.mark.parametrize("head", HEADS, ids=str)
def test_every_pair_adds_up_to_the_logit(make_net, train_set, image, head, scales, signed, device):
    net = make_net(signed, scales=scales, **head).to(device)
    explainer = Explainer.fit(net, train_set, l2=1e-5)
    logits = explainer.net(image[None].to(device))[0].detach()
    for target, versus in [(1, None), (2, 0)]:
        e = explainer.explain(image, target=target, versus=versus)
        gammas = [explainer.gamma(image, k, target=target, versus=versus) for k in range(12)]
        score = logits[target] - (0 if versus is None else logits[versus])
        tolerance = 1e-5 * sum(each.abs().sum() for each in gammas).item()
        sums = torch.stack([each.sum() for each in gammas])
        assert_close(sums, e.influence, atol=tolerance, rtol=0)
        for parts in (sums, e.influence, e.specific):
            assert abs(parts.sum() + e.bias - score) < tolerance


@pytest.mark.parametrize(
    "head", [{}, {"dim": 19}, {"dim": 19, "norm": "root-after-sketch"}], ids=str
)
def test_each_pair_is_the_inner_product_of_its_two_terms(make_net, train_set, image, head):
    explainer = Explainer.fit(make_net(alpha=2.5, **head).double(), train_set, l2=1e-3)
    net = explainer.net

    def terms(picture):
        y = net.backbone(picture[None].double())[0].flatten(1).T.detach()
        outer = ((y + 1e-3) ** 1.5)[:, :, None] * y[:, None] / len(y)

        def rooted(each):
            a = each.sum(0)
            return each / (a.abs() + 0.01 * a.abs().mean()).sqrt()

        def sketched(each):
            signed = (each * net.pool.signs[0].outer(net.pool.signs[1])).flatten(1)
            return signed @ nn.functional.one_hot(net.pool.buckets().flatten(), 19).double()

        if not head:
            phi = rooted(outer).flatten(1)
        else:
            phi = rooted(sketched(outer)) if "norm" in head else sketched(rooted(outer))
        return outer.flatten(1), phi / phi.sum(0).norm()

    (raw, phi), (test_raw, test_phi) = terms(train_set[4][0]), terms(image)
    beta = explainer.beta[4, 1]
    assert_close(explainer.gamma(image, 4, target=1), beta * phi @ test_phi.T)
    assert_close(explainer.gamma(image, 4, target=1, exact=False), beta * raw @ test_raw.T)


@pytest.mark.parametrize("against", [False, True])
@pytest.mark.parametrize("order", ["specific", "influence"])
def test_matches_follow_the_ranking_and_the_stated_shares(explainer, image, order, against):
    e, sign = explainer.explain(image, order=order, against=against, top=100), 1 - 2 * against
    evidence = (sign * e.influence).clamp(min=0)
    indices = [match.index for match in e.matches]
    assert sorted(indices) == evidence.nonzero().flatten().tolist()
    assert (sign * getattr(e, order)[indices]).diff().le(0).all()
    assert sum(match.image_share for match in e.matches) == pytest.approx(1)
    for match in e.matches:
        assert (match.label == e.target) != against
        gamma = sign * explainer.gamma(image, match.index)
        group = strongest_group(gamma, match.cells.unit_boxes, e.cells.unit_boxes)
        assert match.share == pytest.approx(group.total / evidence.sum().item(), rel=1e-4)
        train_map, test_map = e.heatmap(match)
        assert (train_map.shape, test_map.shape) == (match.image.shape[1:], image.shape[1:])
        for heat in (train_map, test_map):
            assert heat.sum().item() == pytest.approx(e.influence[match.index].item(), rel=1e-4)


def test_a_group_needs_both_ends_near():
    gamma, cells = torch.zeros(10, 10), cell_boxes([(1, 10)])
    gamma[5, 2], gamma[4, 3], gamma[5, 4], gamma[7, 2] = 8, 4, 2, 1
    assert strongest_group(gamma, cells, cells) == (12, (5, 2), (0.4, 0, 0.7, 1), (0.1, 0, 0.4, 1))


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("scales", [(1.0,), (0.5, 1.0)])
def test_boxes_land_on_the_cue(scales, exact):
    def marked(channel, x, y):
        picture = torch.zeros(3, 40, 80)
        picture[channel, y : y + 4, x : x + 4] = 1
        return picture

    train_set = [(marked(0, 60, 8), 0), (marked(1, 12, 24), 1)]
    explainer = Explainer.fit(AlphaNet(nn.AvgPool2d(4), 3, 2, scales=scales), train_set)
    e = explainer.explain(marked(1, 48, 4), exact=exact)
    (match,) = e.matches
    for (x0, y0, x1, y1), (x, y) in [(match.train_box, (14, 26)), (match.test_box, (50, 6))]:
        assert x0 < x < x1 < x0 + 36 and y0 < y < y1 < y0 + 20
    assert match.share > 0.9
    assert e.heatmap(0).test[4:8, 48:52].sum() > 0.7 * e.influence[1]


def test_boxes_and_heat_follow_the_backbones_offset(explainer, image):
    plain = explainer.explain(image)
    explainer.net.backbone.cell_offset = -0.5
    shifted = explainer.explain(image)
    assert shifted.matches[0].test_box == pytest.approx(
        [max(0, v - 2) for v in plain.matches[0].test_box]
    )
    assert_close(shifted.heatmap(0).test[2:-2, 2:-2], plain.heatmap(0).test[4:, 4:])
    assert_close(shifted.heatmap(0).test.sum(), plain.heatmap(0).test.sum())


def test_fit_leaves_the_net_alone_and_reports(make_net, train_set, capsys):
    net = make_net(norm="batch")
    before = copy.deepcopy(net.state_dict())
    explainer = Explainer.fit(net, train_set)
    assert net.training and not explainer.net.training
    assert_close(net.state_dict(), before, atol=0, rtol=0)
    theirs, ours = (
        [n(x[None]).argmax() for x, _ in train_set] for n in (net.eval(), explainer.net)
    )
    assert explainer.agreement == torch.tensor(theirs).eq(torch.tensor(ours)).double().mean()
    printed = capsys.readouterr()
    assert "12 training images" in printed.out and "%" not in printed.out
    assert "agrees with the original on 100.0%" in repr(Explainer.fit(explainer.net, train_set))
    assert "Describing training images" in printed.err


def test_only_a_trained_original_is_quoted(explainer, train_set):
    assert not any(explainer.explain(x).note for x, _ in train_set)
    image, contrary = train_set[0][0], copy.deepcopy(explainer.net)
    assert Explainer.fit(contrary, train_set).explain(image).note is None
    for parameter in contrary.classifier.parameters():
        parameter.data = parameter.data.roll(1, 0)
    e = Explainer.fit(contrary, train_set, class_names="abc").explain(image)
    assert "The original last layer decides b; the refitted one decides a." in repr(e)


def test_autocast_around_the_calls_changes_nothing(make_net, train_set, image):
    net = make_net()
    expected = Explainer.fit(net, train_set).explain(image).influence
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(Explainer.fit(net, train_set).explain(image).influence, expected)


@pytest.mark.parametrize("top", [0, 1, 8])
def test_the_picture_prints_names_as_typed(make_net, train_set, image, top):
    names = [r"$5 a_b \bad$", "<b>_x", "$"]
    explainer = Explainer.fit(make_net(), train_set, class_names=names)
    e = explainer.explain(image, target=names[0], against=True, top=top)
    figure = e.plot(heatmaps=True)
    assert figure.get_suptitle() == f"Evidence against {names[0]}"
    titles = [axes.get_title().splitlines()[0] for axes in figure.axes[1:]]
    assert titles == [names[match.label] for match in e.matches] and len(titles) == top
    assert e._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": Image.new("RGB", (8, 8))}, "Pass transform="),
        ({"image": np.zeros((8, 8, 3))}, "not a ndarray. Prepare it as .* with any Normalize"),
        ({"image": torch.zeros(3, 8, 8, dtype=torch.uint8)}, "divide by 255"),
        ({"image": torch.zeros(1, 8, 8)}, r"shape is \(1, 8, 8\)"),
        ({"image": torch.full((3, 8, 8), 255.0)}, "255 to 255"),
        ({"image": torch.full((3, 8, 8), torch.nan)}, "nan"),
        ({"target": 3}, "target=3"),
        ({"target": "z"}, "target='z'"),
        ({"target": "b", "versus": 1}, "itself"),
        ({"order": "best"}, "order='best'"),
        ({"top": -1}, "top=-1"),
    ],
)
def test_bad_questions_are_named(explainer, image, arguments, message):
    with pytest.raises(ValueError, match=message):
        explainer.explain(**{"image": image, **arguments})


class Flipping(list):
    chance = np.random.default_rng(0)  # its own, which no seed reaches

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image.flip(2) if self.chance.random() < 0.5 else image, label


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (Flipping, "random augmentation"),
        (lambda _: [], "not be empty"),
        (lambda examples: examples[::3], "at least two classes"),
        (lambda examples: [(x, y + 1) for x, y in examples], "found 1 to 3"),
        (lambda examples: [(x, "cat") for x, _ in examples], "integer label"),
        (lambda examples: [(x - 0.5, y) for x, y in examples], "image 0 .* Normalize"),
    ],
)
def test_bad_training_sets_are_named(make_net, train_set, change, message):
    with pytest.raises(ValueError, match=message):
        Explainer.fit(make_net(), change(train_set))


def test_a_fit_too_large_is_refused_before_any_image_is_read(make_net):
    with pytest.raises(MemoryError, match=r"10,000,000,000 descriptors .* GB"):
        Explainer.fit(make_net(), range(10**10))


def test_later_changes_are_noticed(explainer, train_set, image):
    train_set[2] = (train_set[2][0].flip(1), 2)
    with pytest.raises(ValueError, match="example 2 differs in its pixels"):
        explainer.gamma(image, 2)
    explainer.net.backbone[0].weight.data.neg_()
    with pytest.raises(ValueError, match="no longer gives its fitted descriptor"):
        explainer.gamma(image, 3)


@pytest.mark.parametrize("head", HEADS, ids=str)
def test_regions_and_locations_divide_the_influence(make_net, train_set, image, head):
    explainer = Explainer.fit(make_net(scales=(1.0, 0.6), **head), train_set, l2=1e-3)
    classes = {"target": 1, "versus": 2}
    whole = explainer.explain(image, **classes)
    tolerance = {"rtol": 0, "atol": 1e-4 * whole.influence.abs().sum().item()}
    left = explainer.explain(image, region=(0, 0, 9, 28), **classes)
    right = explainer.explain(image, region=(9, -5, 99, 99), **classes)
    assert_close(left.influence + right.influence, whole.influence, **tolerance)
    columns = sum(explainer.gamma(image, k, **classes).sum(0) for k in range(12))
    assert_close(explainer.evidence(image, **classes), columns, **tolerance)


def test_a_region_is_matched_by_its_own_locations(explainer, image):
    e = explainer.explain(image, region=(12, 4, 16, 8))  # the cell in row 1 and column 3, of 5
    for match in e.matches:
        own = explainer.gamma(image, match.index)[:, 8]
        assert match.pair == (own.argmax(), 8)
        assert_close(e.influence[match.index], own.sum(), rtol=1e-3, atol=0)
    assert e.matches and "dashed region adds" in e.plot_matches().get_supxlabel()


@pytest.mark.parametrize("region", [(0, 0, 5), (8, 8, 4, 4), (30, 0, 40, 10)])
def test_an_empty_region_is_refused(explainer, image, region):
    with pytest.raises(ValueError, match="20 pixels wide and 28 high"):
        explainer.explain(image, region=region)


def test_a_default_device_changes_nothing(make_net, train_set, image):
    net = make_net()
    expected = Explainer.fit(net, train_set).explain(image)
    with torch.device("meta"):
        e = Explainer.fit(net, train_set).explain(image)
        assert repr(e) == repr(expected) and e.heatmap(0).test.equal(expected.heatmap(0).test)


def test_an_image_too_small_for_the_backbone_is_named(make_net, train_set):
    with pytest.raises(ValueError, match=r"image 12, of shape \(3, 2, 2\), which may be too small"):
        Explainer.fit(make_net(), [*train_set, (torch.rand(3, 2, 2), 0)])
