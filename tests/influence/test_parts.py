import pytest
import torch
from torch.testing import assert_close

from orderless import Explainer
from orderless.influence import Parts, part_matrix

HEADS = [
    {},
    {"alpha": None},
    {"dim": 19},
    {"dim": 19, "norm": "root-after-sketch"},
    {"dim": 19, "norm": "batch"},
]


def soft_masks(image, count):
    return torch.randn(count, *image.shape[1:]).mul(3).softmax(0)


@pytest.mark.parametrize("head", HEADS, ids=str)
def test_any_masks_sum_the_pairs_that_they_cover(make_net, train_set, head, device):
    explainer = Explainer.fit(make_net(**head).double().to(device), train_set, l2=1e-3)
    images = torch.rand(3, 20, 28), train_set[4][0]
    cells = [torch.rand(3, 5, 7) < 0.5, torch.rand(2, 5, 6) < 0.5]  # they overlap and leave gaps
    cells[0][2] = False
    masks = [each.repeat_interleave(4, 1).repeat_interleave(4, 2) for each in cells]
    test, train = (Parts(explainer.net, *each) for each in zip(images, masks, strict=True))
    rows, columns = (each.flatten(1).double().to(device) for each in cells)
    assert_close(test.area, rows.mean(1))
    for exact in (True, False):
        gamma = explainer.gamma(images[0], 4, target=1, exact=exact)
        matrix = part_matrix(test, train, exact=exact)
        assert_close(explainer.beta[4, 1] * matrix, rows @ gamma.T @ columns.T)


@pytest.mark.parametrize("head", HEADS, ids=str)
def test_covering_masks_add_up_over_scales_and_signs(make_net, train_set, head):
    net = make_net(signed=True, scales=(1.0, 0.6), **head).double()
    explainer, image = Explainer.fit(net, train_set, l2=1e-3), torch.rand(3, 21, 30)
    explainer.net.backbone.cell_offset = -0.4
    test = Parts(explainer.net, image, soft_masks(image, 3))
    train = Parts(explainer.net, train_set[2][0], soft_masks(train_set[2][0], 4))
    influence = explainer.explain(image, target=0).influence[2]
    total = explainer.beta[2, 0] * part_matrix(test, train).sum()
    assert_close(total, influence, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (torch.ones(16, 16), r"\(parts, 16, 16\), not \(16, 16\)"),
        (torch.ones(2, 8, 8), r"not \(2, 8, 8\)"),
        ([torch.ones(16, 16)], "torch.stack"),
        (torch.full((1, 16, 16), 255), "divide 8-bit masks"),
        (torch.full((1, 16, 16), torch.nan), r"lie in \[0, 1\]"),
    ],
)
def test_bad_masks(make_net, masks, message):
    with pytest.raises(ValueError, match=message):
        Parts(make_net().eval(), torch.rand(3, 16, 16), masks)


def test_unfit_nets(make_net):
    image, masks = torch.rand(3, 16, 16), torch.ones(1, 16, 16)
    with pytest.raises(ValueError, match="training mode"):
        Parts(make_net(), image, masks)
    with pytest.raises(ValueError, match=r"pass explainer\.net"):
        Parts(make_net(norm="batch").eval(), image, masks)
    with pytest.raises(ValueError, match="different nets"):
        part_matrix(*(Parts(make_net().eval(), image, masks) for _ in range(2)))
