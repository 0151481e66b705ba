import pytest
import torch
from torch import nn
from torch.testing import assert_close

from orderless import AlphaNet, param_groups

HEADS = [
    {},
    {"alpha": None},
    {"dim": 32, "scales": (1.0, 0.5)},
    {"dim": 32, "norm": "root-after-sketch"},
    {"dim": 32, "norm": "batch", "dropout": 0.5},
]
heads = pytest.mark.parametrize("options", HEADS, ids=str)


def small(**options):
    return AlphaNet(nn.Sequential(nn.Conv2d(3, 6, 4, stride=4), nn.ReLU()), 6, 3, **options)


@heads
@pytest.mark.slow
def test_it_learns(options, device):
    net = small(**options).to(device)
    labels = torch.arange(12, device=device) % 3
    images = (
        torch.rand(12, 3, 16, 16, device=device) + torch.eye(3).to(device)[labels, :, None, None]
    ) / 2
    optimiser = torch.optim.Adam(param_groups(net, lr=0.01, weight_decay=1e-4))
    assert not net.last_layer_is_trained()
    for _ in range(60):
        optimiser.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            nn.functional.cross_entropy(net(images), labels).backward()
        optimiser.step()
    assert torch.equal(net.eval()(images).argmax(1), labels)
    assert net.last_layer_is_trained()
    assert options == {"alpha": None} or net.pool.alpha != 1.5


def test_alpha_learns_faster_without_decay_unless_it_is_fixed():
    net = small()
    assert param_groups(net, lr=0.1, weight_decay=1.0)[1] == {
        "params": [net.pool.alpha],
        "lr": 1.0,
        "weight_decay": 0,
    }
    assert len(param_groups(small(learn=False), lr=0.1, weight_decay=1.0)) == 1


@heads
def test_a_state_dict_is_the_whole_model(options):
    one, other, x = (
        small(**options).eval(),
        small(**options, seed=9).eval(),
        torch.rand(2, 3, 9, 20),
    )
    other.load_state_dict(one.state_dict())
    assert torch.equal(one(x), other(x))


def test_a_mask_hides_padding():
    net, x = small(), torch.rand(2, 3, 16, 24)
    mask = (torch.arange(24) < 12).expand(2, 16, 24)
    assert_close(net(x, mask), net(x[..., :12]))


@heads
@pytest.mark.slow
def test_export_with_any_batch(options):
    net, x = small(**options).eval(), torch.rand(5, 3, 16, 24)
    batch = {"images": {0: torch.export.Dim("batch", max=1024)}}
    program = torch.export.export(net, (x[:2],), dynamic_shapes=batch)
    assert_close(program.module()(x), net(x))


@pytest.mark.parametrize(
    ("options", "backend"), [(HEADS[2], "inductor"), *((head, "aot_eager") for head in HEADS)]
)
@pytest.mark.slow
def test_compile_in_one_graph(options, backend, device):
    torch.compiler.reset()
    net, x = small(**options).eval().to(device), torch.rand(2, 3, 16, 24, device=device)
    compiled = torch.compile(net, fullgraph=True, backend=backend)
    ours, theirs = (
        torch.autograd.grad(f(x).square().sum(), [*net.parameters()]) for f in (compiled, net)
    )
    assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("resnet18", {}, (512, 2, 4)),
        ("resnet18", {"stage": -2}, (256, 4, 7)),
        ("vgg11", {}, (512, 4, 6)),
        ("vit_tiny_patch16_224", {}, (192, 4, 6)),
        ("deit_tiny_distilled_patch16_224", {}, (192, 4, 6)),
        ("swin_tiny_patch4_window7_224", {}, (768, 2, 4)),
        ("swin_tiny_patch4_window7_224", {"stage": -2}, (384, 4, 7)),
        ("pit_ti_224", {}, (256, 7, 7)),
        ("levit_128s", {}, (384, 4, 4)),
    ],
)
@pytest.mark.slow
def test_timm_backbones_take_any_size(name, options, shape):
    net = AlphaNet.from_timm(name, 3, pretrained=False, dim=16, **options)
    assert all(module.training for module in net.modules())
    x = torch.rand(2, 3, 64, 101)
    assert net.features(x)[0].shape[1:] == shape
    assert net(x).shape == (2, 3)


def test_a_transformers_map_is_its_normalised_patch_tokens():
    backbone = AlphaNet.from_timm("vit_tiny_patch16_224", 3, pretrained=False).backbone
    x = torch.rand(1, 3, 32, 48)
    expected = backbone.model.forward_intermediates(2 * x - 1, 1, norm=True)[1][0]
    assert_close(backbone(x), expected)


@pytest.mark.parametrize("name", ["resnet18", "vgg11", "efficientnet_b0"])
@pytest.mark.slow
def test_the_cell_offset_is_the_centre_of_the_receptive_field(name):
    stage = {"resnet18": 2, "vgg11": 3, "efficientnet_b0": 2}[name]  # each has stride 8
    net = AlphaNet.from_timm(name, 2, pretrained=False, dim=8, stage=stage).eval()
    x = torch.rand(2, 3, 128, 128, requires_grad=True)
    net.backbone(x)[..., 8, 8].sum().backward()
    reach = x.grad.abs().sum((0, 1, 2))
    # Squeeze-and-excitation lets a location see everything, faintly.
    centre = (reach.square() * (torch.arange(128) + 0.5)).sum() / reach.square().sum()
    assert centre.item() / 8 - 8.5 == pytest.approx(net.cell_offset, abs=0.15)


def test_a_huge_full_head_is_refused_at_once():
    with pytest.raises(MemoryError, match=r"1,677\.7 GB.*dim=8192"):
        AlphaNet(nn.Identity(), 2048, 100_000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: small(norm="l2"), "norm='l2'"),
        (lambda: small(scales=0.5), "scales=0.5"),
        (lambda: small(scales=(1, 0)), "positive factors"),
        (lambda: small()(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)), "uint8"),
        (lambda: AlphaNet(nn.Identity(), 8, 2)(torch.rand(1, 3, 4, 4)), r"\(1, 3, 4, 4\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
