import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

from orderless import AlphaNet, Explainer, GlobalSortedPool, param_groups


def with_weights(weights, channels=6):
    pool = GlobalSortedPool(channels, ranks=weights.shape[-1] - 1, dtype=torch.float64)
    pool.logits.data[:] = weights.log()
    return pool


def by_hand(pool, values):
    """`values` is (channels, locations)."""
    ranked = values.sort(1, descending=True).values
    top = ranked[:, [min(rank, values.shape[1] - 1) for rank in range(pool.ranks)]]
    return (pool.weights * torch.cat([top, values.mean(1, keepdim=True)], 1)).sum(1)


@pytest.mark.parametrize("space", [(3,), (5, 7), (28, 28), (2, 3, 4)])
def test_the_mean_the_maximum_and_the_top_k_mean_are_special_cases(space, device):
    x = torch.randn(2, 6, *space, dtype=torch.float64, device=device)
    rows = x.flatten(2)
    for weights, expected in [
        ([0, 0, 0, 0, 1], rows.mean(2)),
        ([1, 0, 0, 0, 0], rows.amax(2)),
        ([1, 1, 1, 0, 0], rows.topk(3).values.mean(2)),
    ]:
        assert_close(with_weights(torch.tensor(weights)).to(device)(x), expected)
    assert_close(GlobalSortedPool(6, init="mean").to(device)(x), rows.mean(2), atol=5e-3, rtol=0)


def test_maps_pool_together_and_masked_locations_are_absent(device):
    pool = with_weights(torch.rand(6, 5)).to(device)
    maps = [torch.randn(3, 6, side, 3, dtype=torch.float64, device=device) - 3 for side in (4, 2)]
    masks = [torch.rand(3, side, 3, device=device) < 0.6 for side in (4, 2)]
    for mask in masks:
        mask[1:] = False
        mask[1, 0, 0] = True  # fewer locations than ranks, and then none
    spoilt = [each.where(mask[:, None], torch.nan) for each, mask in zip(maps, masks, strict=True)]
    pooled = pool(spoilt, masks)
    for k in range(2):
        kept = torch.cat([each[k][:, mask[k]] for each, mask in zip(maps, masks, strict=True)], 1)
        assert_close(pooled[k], by_hand(pool, kept))
    assert not pooled[2].any()


@pytest.mark.parametrize("locations", [2, 9])
def test_gradients_and_terms(locations):
    pool, x = with_weights(torch.rand(6, 5)), torch.randn(1, 6, locations, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda x, logits: functional_call(pool, {"logits": logits}, x),
        (x.requires_grad_(), pool.logits),
    )
    (slopes,) = torch.autograd.grad(pool(x).sum(), x)
    assert_close(pool.terms(x), (slopes * x)[0].T)  # the pool is linear while the order holds


@pytest.mark.slow
def test_half_precision_compiling_and_an_empty_batch():
    pool, x = GlobalSortedPool(6), torch.randn(2, 6, 4, 4)
    assert_close(torch.compile(pool, fullgraph=True, backend="aot_eager")(x), pool(x))
    assert_close(pool.half()(x.half()), pool(x), atol=1e-2, rtol=0)
    assert pool(x[:0]).shape == (0, 6)


def test_it_is_explained_saved_and_spared_decay(tmp_path):
    def net():
        return AlphaNet(nn.Conv2d(3, 6, 4, 4), 6, 2, pool=GlobalSortedPool(6), scales=(1, 0.5))

    trained, photos = net(), [(torch.rand(3, 16, 24), k % 2) for k in range(6)]
    nn.init.normal_(trained.pool.logits)
    assert param_groups(trained, lr=1, weight_decay=1)[1]["params"] == [trained.pool.logits]
    Explainer.fit(trained, photos, l2=1e-2, progress=False).save(tmp_path / "saved")
    explainer = Explainer.load(tmp_path / "saved", net(), photos, progress=False)
    assert_close(explainer.net.pool.weights, trained.pool.weights)
    e = explainer.explain(torch.rand(3, 32, 32))
    assert e.evidence.sum() + e.bias == pytest.approx(e.score, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"ranks": 0}, "ranks=0"), ({"init": "top"}, "init='top'"), ({}, "6 channels, but got 5")],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        GlobalSortedPool(6, **options)(torch.rand(1, 5, 3, 3))
