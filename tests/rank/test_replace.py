import copy

import pytest
import timm
import torch
import torchvision
from torch import nn

from orderless import KthMaxPool2d, SortedPool1d, SortedPool2d, SortedPool3d, replace_max_pools

MODELS = {
    "vgg": (lambda: torchvision.models.vgg11_bn().features, 5),
    "resnet": (torchvision.models.resnet18, 1),
    "googlenet": (lambda: torchvision.models.googlenet(init_weights=False), 13),
}


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize("name", MODELS)
def test_torchvision_models_keep_their_state_and_modes(name, device):
    build, pools = MODELS[name]
    model, x = build().to(device), torch.rand(2, 3, 64, 64, device=device)
    next(module for module in model.modules() if isinstance(module, nn.BatchNorm2d)).eval()
    original = copy.deepcopy(model)

    assert replace_max_pools(model, x) is model
    assert (count(model, SortedPool2d), count(model, nn.MaxPool2d)) == (pools, 0)
    assert [m.training for m in model.modules()] == [m.training for m in original.modules()]
    state = model.state_dict()
    assert all(torch.equal(state[key], value) for key, value in original.state_dict().items())
    before, after = original.eval()(x), model.eval()(x)
    assert (after - before).norm() < 0.01 * before.norm()


def test_a_trained_models_logits_barely_move():
    model, x = (
        timm.create_model("resnet18.a1_in1k", pretrained=True).eval(),
        torch.randn(4, 3, 96, 96),
    )
    before = model(x)
    after = replace_max_pools(model, x)(x)
    assert 0 < (after - before).abs().max() < 0.05 * before.std()


def test_dtype_dimensions_and_unbatched_examples():
    for pool, kind, shape in [
        (nn.MaxPool1d(2), SortedPool1d, (5, 8)),
        (nn.MaxPool3d(2, ceil_mode=True), SortedPool3d, (1, 5, 3, 3, 3)),
    ]:
        x = torch.rand(shape, dtype=torch.float64)
        (new,) = replace_max_pools(nn.Sequential(pool), x)
        assert (type(new), new.channels, new.logits.dtype) == (kind, 5, torch.float64)
        assert new(x).shape == pool(x).shape


def test_a_shared_pool_stays_shared():
    pool = nn.MaxPool2d(2)
    model = replace_max_pools(nn.Sequential(pool, nn.ReLU(), pool), torch.rand(1, 3, 8, 8))
    assert model[0] is model[2]
    assert isinstance(model[0], SortedPool2d)


def test_two_channel_counts_are_refused_for_sorted_pooling_only():
    pool, x = nn.MaxPool2d(2), torch.rand(1, 3, 8, 8)
    model = nn.Sequential(pool, nn.Conv2d(3, 7, 1), pool)
    with pytest.raises(ValueError, match=r"'0'.*3 and 7 channels"):
        replace_max_pools(model, x)
    assert isinstance(replace_max_pools(model, x, k=2)[2], KthMaxPool2d)


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.MaxPool2d(2)

    def forward(self, x):
        return x


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (nn.MaxPool2d(2), {"ranks": 5}, "'1'.*ranks=5"),
        (nn.MaxPool2d(2), {"ranks": 2, "k": 2}, "not both"),
        (nn.MaxPool2d(2, return_indices=True), {}, "return_indices"),
        (timm.layers.create_pool2d("max", 3, 2, padding="same"), {}, "MaxPool2dSame"),
        (Unused(), {}, "'1.pool'.*never reached"),
    ],
)
def test_a_refusal_changes_nothing(last, options, message):
    model = nn.Sequential(nn.MaxPool2d(3), last)
    with pytest.raises(ValueError, match=message):
        replace_max_pools(model, torch.rand(1, 3, 12, 12), **options)
    assert count(model, nn.MaxPool2d) == 2
    assert all(module.training and not module._forward_hooks for module in model.modules())


def test_nothing_to_replace():
    with pytest.raises(ValueError, match=r"found no .* in ReLU"):
        replace_max_pools(nn.ReLU(), torch.rand(1))
    with pytest.raises(ValueError, match="Sequential"):
        replace_max_pools(nn.MaxPool1d(2), torch.rand(1, 4))
