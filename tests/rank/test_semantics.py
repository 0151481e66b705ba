"""What the operators mean, against plain loops and torch's own pools."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import orderless
from orderless import KthMaxPool2d, SortedPool2d, functional
from orderless.rank import reference
from orderless.rank.window import make_window

INF, NAN = math.inf, math.nan


@given(st.lists(st.sampled_from([0.0, 0.0, 1.0, 2.0, -INF, INF]), min_size=12, max_size=12))
def test_the_reference_is_a_stable_sort_of_the_real_values(values):
    x = torch.tensor(values).view(1, 1, 3, 4).requires_grad_()
    for k in (1, 3, 5, 9):
        out = reference.pool(x, None, k, make_window(2, 3, 1, 1, 1, False))
        grad, expected_grad = torch.arange(1.0, 13).view(3, 4), torch.zeros(12)
        for i, j in itertools.product(range(3), range(4)):
            real = [n for n in range(12) if abs(n // 4 - i) <= 1 and abs(n % 4 - j) <= 1]
            chosen = sorted(real, key=lambda n: -values[n])[:k][-1]
            assert out[0, 0, i, j] == values[chosen]
            expected_grad[chosen] += grad[i, j]
        assert torch.equal(torch.autograd.grad(out[0, 0], x, grad)[0].flatten(), expected_grad)


@settings(max_examples=300)
@given(st.integers(1, 3), st.booleans(), st.booleans(), st.data())
def test_rank_one_is_max_pooling_in_values_gradients_and_refusals(dims, ceil_mode, batched, data):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    size, geometry = (
        per_axis(1, 8),
        (per_axis(1, 4), per_axis(1, 3), per_axis(0, 1), per_axis(1, 2)),
    )
    torch.manual_seed(0)
    x = torch.randint(0, 3, (2,) * batched + (3, *size)).double()
    x[torch.rand(x.shape) < 0.05] = NAN
    x.requires_grad_()
    kth, mixed = (getattr(functional, f"{name}_pool{dims}d") for name in ("kth_max", "sorted"))
    try:
        expected = getattr(F, f"max_pool{dims}d")(x, *geometry, ceil_mode=ceil_mode)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            kth(x, *geometry, k=1, ceil_mode=ceil_mode)
        return
    grad = torch.rand_like(expected)
    for out in (
        kth(x, *geometry, k=1, ceil_mode=ceil_mode),
        mixed(x, torch.ones(3, 1), *geometry, ceil_mode=ceil_mode),
    ):
        torch.testing.assert_close(out, expected, equal_nan=True, rtol=0, atol=0)
        if not expected.isinf().any():  # max_pool's gradient strays when a window is empty
            gradients = (
                torch.autograd.grad(y, x, grad, retain_graph=True) for y in (out, expected)
            )
            torch.testing.assert_close(*gradients)


def test_uniform_weights_average_and_one_hot_weights_select(device):
    x = torch.randn(2, 3, 7, 7, dtype=torch.float64, device=device)
    average = SortedPool2d(3, 3, 2, ranks=9, device=device, dtype=torch.float64)
    torch.testing.assert_close(average(x), F.avg_pool2d(x, 3, 2))
    fourth = torch.eye(4, device=device)[[3, 3, 3]]
    assert torch.equal(functional.sorted_pool2d(x, fourth, 3, 2), KthMaxPool2d(3, 2, k=4)(x))


def test_padding_is_absent(device):
    constant = torch.full((1, 2, 5, 5), -3.0, device=device)
    assert torch.equal(SortedPool2d(2, 3, 1, 1, device=device)(constant), constant)
    assert torch.equal(KthMaxPool2d(3, 1, 1, k=9)(constant), constant)


def test_a_zero_weight_silences_infinities_but_not_nan(device):
    x = torch.tensor([[INF, 2, 1, -INF], [NAN, 2, 1, 0]], device=device)
    weights = torch.tensor([[0, 0.5, 0.5, 0], [0, 0, 0, 0]], device=device)
    expected = torch.tensor([[1.5], [NAN]], device=device)
    torch.testing.assert_close(functional.sorted_pool1d(x, weights, 4), expected, equal_nan=True)


def test_empty_batches(device):
    pool = SortedPool2d(3, 2, device=device)
    x = torch.empty(0, 3, 4, 4, device=device, requires_grad=True)
    assert pool(x).shape == (0, 3, 2, 2)
    pool(x).sum().backward()
    assert x.grad.shape == x.shape
    assert pool.logits.grad.eq(0).all()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(2, 3),
        lambda x: x[1:, :, ::2, 1:],
        lambda x: x[1:],
        lambda x: x[:1].expand(3, -1, -1, -1),
        lambda x: x.contiguous(memory_format=torch.channels_last)[:, :, 1:],
    ],
)
def test_any_strides(device, view):
    x, pool = view(torch.randn(3, 5, 9, 9, device=device)), SortedPool2d(5, 3, 2, device=device)
    assert torch.equal(pool(x), pool(x.contiguous()))


def test_channels_last_is_kept(device):
    x = torch.randn(2, 5, 9, 9, device=device).contiguous(memory_format=torch.channels_last)
    out = SortedPool2d(5, 3, 2, device=device)(x.requires_grad_())
    (grad,) = torch.autograd.grad(out.sum(), x)
    assert out.stride(1) == grad.stride(1) == 1


def test_meta_and_integer_inputs_use_the_reference():
    pool = SortedPool2d(3, 3, 2, device="meta")
    assert pool(torch.empty(2, 3, 9, 9, device="meta")).shape == (2, 3, 4, 4)
    x = torch.randint(0, 256, (1, 2, 6, 6), dtype=torch.uint8)
    median = KthMaxPool2d(np.int64(3), 1, 1, k=4)
    assert torch.equal(median(x), median(x.float()).byte())


def test_starting_weights():
    def start(init):
        return SortedPool2d(2, 3, init=init).weights[1].tolist()

    assert start("uniform") == [0.25] * 4
    assert start("exponential") == pytest.approx([8 / 15, 4 / 15, 2 / 15, 1 / 15])
    assert start("max") == pytest.approx([1, 0, 0, 0], abs=1.1e-3)
    assert orderless.SortedPool1d(2, 2).ranks == 2
    assert SortedPool2d(1, 1, init="max").weights.tolist() == [[1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KthMaxPool2d(3, k=10), r"k=10 .*\(3, 3\).* 9"),
        (lambda: KthMaxPool2d(3, k=0), "k=0"),
        (lambda: KthMaxPool2d(3, k=1.5), r"k=1\.5"),
        (lambda: SortedPool2d(4, 2, ranks=5), "ranks=5"),
        (lambda: SortedPool2d(0, 2), "channels=0"),
        (lambda: SortedPool2d(4, 2, init="xavier"), "'xavier'.*'uniform'"),
        (lambda: SortedPool2d(4, 2)(torch.rand(1, 3, 4, 4)), r"3 channels.*\(4, 4\)"),
        (lambda: SortedPool2d(1, 2)(torch.ones(1, 4, 4).long()), "int64"),
        (lambda: SortedPool2d(1, 2, device="meta")(torch.ones(1, 4, 4)), "cpu.*meta"),
        (lambda: KthMaxPool2d(3, padding=2, k=1), "padding=2.*kernel_size=3"),
        (lambda: KthMaxPool2d(3, 0, k=1), "stride=0"),
        (lambda: KthMaxPool2d((2, 2, 2), k=1), r"kernel_size=\(2, 2, 2\)"),
        (lambda: KthMaxPool2d(3, k=1)(torch.rand(1, 2, 5)), r"\(2, 5\).*\(3, 3\)"),
        (lambda: KthMaxPool2d(2, k=1)(torch.rand(4, 4)), r"\(4, 4\)"),
        (lambda: KthMaxPool2d(2, k=1)(torch.rand(1, 0, 4, 4)), r"\(1, 0, 4, 4\)"),
    ],
)
def test_errors_name_the_values(call, message):
    with pytest.raises(ValueError, match=message):
        call()
