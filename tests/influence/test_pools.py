"""Pools that the library does not know."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from orderless import AlphaNet, AlphaPool, Explainer
from orderless.alpha import MeanPool, Terms, local_features
from orderless.influence import describe_all


class Shifted(MeanPool):
    def forward(self, x, mask=None):
        return super().forward(x, mask) + 1

    def terms(self, x):
        return Terms(super().terms(x), unlocated=torch.ones(8))


class CentredInForward(AlphaPool):
    def forward(self, x, mask=None):
        return super().forward([each - each.mean((2, 3), keepdim=True) for each in x], mask)


class CentredInFactors(AlphaPool):
    def factors(self, x, mask=None):
        return super().factors([each - each.mean((2, 3), keepdim=True) for each in x], mask)


class Largest(nn.Module):
    def forward(self, x, mask=None):
        return local_features(x, mask)[0].amax(1)


class Transposed(MeanPool):
    def terms(self, x):
        return super().terms(x).T


@pytest.mark.parametrize("norm", ["root", "batch", "none"])
@pytest.mark.parametrize("pool", [MeanPool, CentredInFactors])
def test_a_pools_own_terms_add_up(make_net, train_set, pool, norm):
    explainer = Explainer.fit(make_net(pool=pool(), norm=norm).double(), train_set, l2=1e-3)
    image = torch.rand(3, 20, 28)
    sums = torch.stack([explainer.gamma(image, k).sum() for k in range(12)])
    assert_close(sums, explainer.explain(image).influence)


def test_what_has_no_location_is_in_no_region(make_net, train_set):
    explainer = Explainer.fit(make_net(pool=Shifted(), norm="none").double(), train_set, l2=1e-3)
    e = explainer.explain(image := torch.rand(3, 20, 28))
    unlocated = explainer.net.classifier.weight[e.target].sum().item()
    assert explainer.evidence(image).sum() + unlocated + e.bias == pytest.approx(e.score)
    gamma = explainer.gamma(image, e.matches[0].index)
    assert_close(e.matches[0].totals.test, gamma.sum(0))


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        (CentredInForward, "terms of CentredInForward do not add up"),
        (Largest, r"Largest cannot be explained without a method terms\(maps\)"),
        (Transposed, r"\(24, 8\), not \(8, 24\)"),
    ],
)
def test_wrong_terms_are_refused(make_net, train_set, pool, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Explainer.fit(make_net(pool=pool()), train_set)


def test_a_pool_has_no_sketch():
    with pytest.raises(ValueError, match="dim=8 sketches"):
        AlphaNet(nn.Identity(), 3, 2, pool=MeanPool(), dim=8)


@pytest.mark.parametrize("workers", [0, 2])
def test_images_of_one_size_share_a_batch_and_keep_their_order(workers):
    data, batches = [(torch.full((3, 8 + k % 3, 8), float(k)), 0) for k in range(12)], []

    def first_pixel(images):
        batches.append(len(images))
        return images[:, 0, 0, 0]

    state = torch.get_rng_state()
    assert describe_all(first_pixel, data, workers=workers).tolist() == [*range(12)]
    assert batches == [4, 4, 4] and torch.get_rng_state().equal(state)
