import copy
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

from orderless import AlphaPool, CompactAlphaPool, SignedSqrtNorm
from orderless.alpha.sketch import fourier, scatter

DOUBLE = {"dtype": torch.float64}


def factors(x, alpha, eps=1e-3):
    y = x.double().flatten(2).mT
    return torch.where(y < 0, -1, 1) * (y.abs() + eps) ** (alpha - 1), y


def equation(x, alpha):
    u, y = factors(x, alpha)
    return (u[..., None] * y[..., None, :]).mean(1).flatten(1)


def tensor_sketch(pool, x):
    """The published algorithm: a count sketch of each factor, and an FFT per location."""
    counts = nn.functional.one_hot(pool.hashes, pool.dim) * pool.signs[..., None].double()
    u, y = factors(x, pool.alpha.item())
    spectra = torch.fft.fft(u @ counts[0]) * torch.fft.fft(y @ counts[1])
    return torch.fft.ifft(spectra).real.mean(1)


class Head(nn.Module):
    def __init__(self, kind, channels, alpha=1.5):
        super().__init__()
        self.kind, self.norm = kind, SignedSqrtNorm()
        full = kind == "full"
        self.pool = AlphaPool(alpha) if full else CompactAlphaPool(channels, dim=13, alpha=alpha)

    def forward(self, x, mask=None):
        if self.kind == "root first":
            return self.pool(x, mask, root=self.norm)
        return self.norm(self.pool(x, mask))


heads = pytest.mark.parametrize("kind", ["full", "sketch first", "root first"])


@given(
    st.floats(0.5, 4),
    st.lists(st.integers(1, 4), min_size=3, max_size=5),
    st.booleans(),
    st.integers(0, 999),
)
def test_the_pool_is_eq_1(alpha, shape, relu, seed):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed), **DOUBLE)
    x = x.relu() if relu else x
    assert_close(AlphaPool(alpha, **DOUBLE)(x), equation(x, alpha))


def test_alpha_1_is_the_mean_even_with_zeros():
    x = torch.randn(2, 5, 3, 4).relu()
    assert_close(AlphaPool(1.0)(x).view(2, 5, 5), x.mean((2, 3))[:, None].expand(2, 5, 5))


@heads
def test_maps_pool_together_and_masked_locations_are_absent(kind, device):
    head = Head(kind, 4).to(device)
    wide, small = torch.randn(2, 4, 3, 5, device=device), torch.randn(2, 4, 2, device=device)
    mask = torch.ones(2, 3, 5, dtype=torch.bool, device=device)
    mask[:, :, 3:] = False
    expected = head(torch.cat([wide[..., :3].flatten(2), small], 2))
    wide[..., 3:] = torch.nan
    pooled = head([wide.requires_grad_(), small], [mask, None])
    assert_close(pooled, expected, atol=1e-4, rtol=1e-4)
    pooled.sum().backward()
    assert wide.grad[..., 3:].eq(0).all() and head.pool.alpha.grad.isfinite()
    assert head(wide, torch.zeros_like(mask)).eq(0).all()


@heads
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("alpha", [0.5, 1.0, 2.0, 4.0])
def test_values_and_gradients_stay_finite(kind, dtype, alpha, device):
    x = 300 * torch.randn(5, 6, 4, 4, device=device)
    x[0], x[1], x[2, :3], x[3] = 0, x[1].relu(), 0, 1e-3 * x[3].relu()
    x = x.to(dtype).requires_grad_()
    head = Head(kind, 6, alpha).to(device)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        z = head(x)
    assert z.dtype == torch.float32
    assert_close(z, copy.deepcopy(head).double()(x.double()).float(), atol=1e-3, rtol=1e-3)
    (z * torch.randn_like(z)).sum().backward()
    assert x.grad.isfinite().all() and x.grad[1:].any()
    assert head.pool.alpha.grad.isfinite() and head.pool.alpha.grad != 0


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_the_norm_is_its_formula_at_any_scale(scale):
    a = torch.randn(3, 50, **DOUBLE).relu() - torch.eye(3, 50)
    rooted = a / (a.abs() + 0.01 * a.abs().mean(1, keepdim=True)).sqrt()
    x, norm = (scale * a).float(), SignedSqrtNorm()
    assert_close(norm(x), nn.functional.normalize(rooted).float())
    assert_close(x * norm.scale(x), norm(x))


@pytest.mark.parametrize("by_fft", [False, True])
@pytest.mark.parametrize("dim", [1, 7, 8096, 8192])
def test_the_compact_form_is_tensor_sketch(dim, by_fft, monkeypatch, device):
    monkeypatch.setattr(CompactAlphaPool, "_fft_is_cheaper", lambda *_: by_fft)
    pool, x = CompactAlphaPool(20, dim=dim, **DOUBLE), torch.randn(3, 20, 2, 3, **DOUBLE)
    expected = tensor_sketch(pool, x)
    assert_close(pool.to(device)(x.to(device)).cpu(), expected)


def test_the_sketch_is_unbiased():
    x = torch.rand(2, 6, 3, 3, **DOUBLE)
    with torch.no_grad():
        sketches = [CompactAlphaPool(6, dim=7, seed=seed)(x) for seed in range(3000)]
    products = torch.stack(sketches).prod(1).sum(1)
    truth, error = equation(x, 1.5).prod(0).sum(), products.std() / 3000**0.5
    assert abs(products.mean() - truth) < 3 * error < 0.06 * truth


def test_hashes_are_private_and_saved():
    before = torch.get_rng_state()
    one, other = CompactAlphaPool(8, dim=32, seed=1), CompactAlphaPool(8, dim=32, seed=2)
    assert torch.equal(torch.get_rng_state(), before)
    x = torch.rand(1, 8, 3, 3)
    assert not torch.equal(one(x), other(x))
    other.load_state_dict(one.state_dict())
    assert torch.equal(one(x), other(x))
    assert torch.equal(one(x), pickle.loads(pickle.dumps(one))(x))
    with pytest.raises(ValueError, match="dim=32, not dim=64"):
        CompactAlphaPool(8, dim=64).load_state_dict(one.state_dict())


@pytest.mark.parametrize(
    ("kind", "route"),
    [
        ("full", "whole"),
        ("sketch first", "whole"),
        ("sketch first", "fft"),
        ("sketch first", "fft in groups"),
        ("sketch first", "in groups"),
        ("root first", "whole"),
        ("root first", "in groups"),
    ],
)
def test_gradcheck(kind, route, monkeypatch):
    if "groups" in route:
        monkeypatch.setitem(scatter.WORKSPACE, "cpu", 1)
        monkeypatch.setitem(fourier.WORKSPACE, "cpu", 1)
    monkeypatch.setattr(CompactAlphaPool, "_fft_is_cheaper", lambda *_: "fft" in route)
    head = Head(kind, 3).double()
    inputs = torch.randn(2, 3, 2, 2, **DOUBLE), torch.tensor(1.7, **DOUBLE)
    inputs = [each.requires_grad_() for each in inputs]

    def pooled(x, alpha):
        return functional_call(head, {"pool.alpha": alpha}, x)

    assert torch.autograd.gradcheck(pooled, inputs, atol=1e-4)
    if "fft" not in route:  # an FFT leaves rounding noise in empty buckets, at the root's kink
        assert torch.autograd.gradgradcheck(pooled, inputs, atol=1e-4)


@pytest.mark.parametrize("kind", ["sketch first", "root first"])
def test_groups_equal_the_whole_batch(kind, monkeypatch, device):
    head, x = Head(kind, 8).to(device), 300 * torch.randn(5, 8, 30, device=device)
    x[0], x[1], x[2, :3] = 0, x[1].relu(), 0
    grad, results = torch.randn(5, 13, device=device), []
    for entries in (5 * 64, 2 * 64):
        monkeypatch.setitem(scatter.WORKSPACE, device, entries)
        with torch.autocast(device, torch.bfloat16):
            z = head(x.requires_grad_())
        results.append([z, *torch.autograd.grad(z, [x, head.pool.alpha], grad)])
    for whole, grouped in zip(*results, strict=True):
        assert_close(grouped, whole, atol=1e-3 * whole.abs().max().item(), rtol=0)


@pytest.mark.parametrize("dim", [1, 7, 16])
def test_grouped_ffts_equal_the_scatter_to_the_second_derivative(dim, monkeypatch, device):
    monkeypatch.setitem(fourier.WORKSPACE, device, 2 * 4 * dim)
    pool = CompactAlphaPool(6, dim=dim, device=device, **DOUBLE)
    x = torch.randn(5, 6, 4, device=device, **DOUBLE).requires_grad_()
    grad, results = torch.randn(5, dim, device=device, **DOUBLE), []
    for by_fft in (False, True):
        monkeypatch.setattr(pool, "_fft_is_cheaper", lambda _, by_fft=by_fft: by_fft)
        with torch.autocast(device, torch.bfloat16):
            z = pool(x)
            first = torch.autograd.grad(z, [x, pool.alpha], grad, retain_graph=True)
        (traced,) = torch.autograd.grad(z, x, grad, create_graph=True)
        results.append([z, *first, *torch.autograd.grad(traced.square().sum(), x)])
    assert_close(*results)


@heads
def test_deterministic_mode_and_an_empty_batch(kind, device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    head, x = Head(kind, 16).to(device), torch.randn(3, 16, 5, 5, device=device).requires_grad_()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(head(x).sum(), x)[0] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)
    assert head(x[:0]).shape == (0, head(x).shape[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@pytest.mark.parametrize("root", ["None", "SignedSqrtNorm()"])
@pytest.mark.slow
def test_a_wide_batch_trains_in_under_500_mb(root):
    code = f"""
import psutil, re, torch
from orderless import CompactAlphaPool, SignedSqrtNorm
pool, x = CompactAlphaPool(2048), torch.randn(8, 2048, 14, 14).relu().requires_grad_()
before = psutil.Process().memory_info().rss
for _ in range(2):
    pool(x, root={root}).square().sum().backward()
print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) - before)
"""
    growth = int(subprocess.check_output([sys.executable, "-c", code]))
    assert 8 * 2048 * 196 * 4 < growth < 500e6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AlphaPool(float("nan")), "alpha=nan"),
        (lambda: AlphaPool(eps=-1), "eps=-1"),
        (lambda: CompactAlphaPool(4, dim=0), "dim=0"),
        (lambda: AlphaPool()(torch.rand(2, 3)), r"\(2, 3\)"),
        (lambda: AlphaPool()([]), "at least one location"),
        (lambda: AlphaPool()([torch.rand(2, 3, 4), torch.rand(2, 5, 4)]), "same batch and chan"),
        (lambda: AlphaPool()(torch.rand(2, 3, 4), torch.ones(2, 5)), r"\(2, 4\), not \(2, 5\)"),
        (lambda: AlphaPool()([torch.rand(2, 3, 4)] * 2, torch.ones(2, 4)), "1 masks for 2 maps"),
        (lambda: CompactAlphaPool(4)(torch.rand(2, 3, 4)), "4 channels, but got 3"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
