import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

from orderless import AlphaNet, Explainer
from orderless.influence.geometry import Cells


def cells_of(net, size):
    with torch.no_grad():
        return Cells(net.eval().split(torch.rand(3, *size))[2], size)


# Each first centre is worked out from the family's kernels, strides and padding.
@pytest.mark.parametrize(
    ("name", "size", "stride", "first"),
    [
        ("resnet18", (194, 259), 32, (0.5, 0.5)),
        ("resnet18d", (194, 259), 32, (14.5, 14.5)),
        ("vgg11", (101, 125), 16, (8, 8)),
        ("convnext_atto", (157, 191), 32, (16, 16)),
        ("inception_v3", (194, 259), 32, (37.5, 37.5)),
        ("tf_efficientnet_b0", (192, 225), 32, (31.5, 0.5)),
        ("tf_efficientnet_b0", (194, 259), 32, (1.5, 2.5)),
        ("swin_tiny_patch4_window7_224", (194, 259), 32, (16, 16)),
    ],
)
@pytest.mark.slow
def test_cells_are_centred_where_the_layers_put_them(name, size, stride, first):
    cells = cells_of(AlphaNet.from_timm(name, 2, pretrained=False, alpha=None), size)
    for edges, centre, pixels in zip(cells.edges[0], first, size, strict=True):
        wanted = centre + stride * (torch.arange(1, len(edges) - 1).double() - 0.5)
        assert_close(edges[1:-1], wanted, rtol=0, atol=stride / 8)
        assert edges[0] <= 0 and edges[-1] >= pixels


def test_a_transformers_cells_are_its_stretched_patches():
    net = AlphaNet.from_timm("vit_tiny_patch16_224", 2, pretrained=False, alpha=None)
    assert cells_of(net, (68, 102)).boxes[-1].tolist() == [85, 51, 102, 68]


def test_a_backbone_that_resizes_tiles_the_image():
    net = AlphaNet(nn.Sequential(nn.Upsample((8, 8)), nn.Conv2d(3, 4, 4, 4)), 4, 2)
    assert cells_of(net, (30, 50)).boxes[-1].tolist() == [25, 15, 50, 30]


@pytest.mark.parametrize("size", [(194, 259), (224, 224)])
def test_a_patch_lies_in_its_strongest_cell(size):
    """A backbone of the user's own, whose locations measure brightness around them."""
    blur = [nn.AvgPool2d(3, 2, 1) for _ in range(5)]
    net = AlphaNet(nn.Sequential(*blur), 3, 2, alpha=None)
    train_set = [(torch.full((3, 64, 64), shade), k) for k, shade in enumerate([0.0, 1.0])]
    explainer = Explainer.fit(net, train_set, l2=1e-3)
    for y, x in [(size[0] - 9, size[1] - 9), (100, 170), (5, 125)]:
        image = torch.zeros(3, *size)
        image[:, y - 4 : y + 4, x - 4 : x + 4] = 1
        e = explainer.explain(image, target=1)
        x0, y0, x1, y1 = e.cells.boxes[explainer.evidence(image, target=1).argmax()]
        assert x0 <= x <= x1 and y0 <= y <= y1
        assert e.heatmap(0).test[y, x] == e.heatmap(0).test.max()


def test_measuring_leaves_a_training_net_alone():
    net = AlphaNet.from_timm("resnet10t", 2, pretrained=False, alpha=None)
    assert -0.5 < net.cell_offset < 0
    assert net.backbone.model.bn1.num_batches_tracked == 0 and net.backbone.model.bn1.training


def test_it_measures_under_inference_mode():
    layers = nn.Sequential(*[*torchvision.models.resnet18().children()][:5])
    net = AlphaNet(layers, 64, 2, alpha=None)
    with torch.inference_mode():
        assert cells_of(net, (33, 33)).edges[0][0][1].item() == pytest.approx(2.5, abs=0.6)
