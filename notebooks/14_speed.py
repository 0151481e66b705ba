# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # What does the richer pooling cost?
#
# Nobody swaps max pooling for a layer that slows training. So we time every operator beside the
# thing that it replaces, and beside the limit that its bytes or its arithmetic set. We fixed
# targets in advance; the last table says which we meet.
#
# In short, on a processor with AVX2: on large contiguous input both rank poolings are over twice as
# fast as max pooling. On channels-last input they lose. A step of VGG-16 or ResNet-18 does not
# notice; the tiny MNIST net does. The compact α-pool is mostly matrix products, and the explainer
# mostly backbone passes, which neither can avoid.
#
# With the stored results this notebook redraws in seconds. `make bench` measures your own machine,
# which should be idle. It needs no data set, and each sweep prints how long it took.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False  # True measures this machine
threads = None  # None: as many as torch uses
machine = None  # whose stored results to show; None: those behind the figures

# %%
import copy
import itertools
import json
import math
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
import timm
import torch
import torch.nn.functional as F
import torchvision
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator
from sklearn.datasets import load_sample_images
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.testing import assert_close

import orderless
from lab.runs.results import device_name
from lab.runs.study import Study
from lab.runs.sweep import committed_runs, sweep
from lab.runs.training import Job, Row
from lab.show import style
from lab.show.display import say, show_figure, show_table
from lab.tools import benchmark
from lab.tools.benchmark import (
    Call,
    both_ways,
    kept_megabytes,
    milliseconds,
    peak_megabytes,
)
from orderless import AlphaNet, AlphaPool, CompactAlphaPool, Explainer, SignedSqrtNorm, rank
from orderless.influence import fit_dual

cores = torch.get_num_threads() if threads is None else threads
study = Study("14_speed", profile, device, retrain, threads=cores)

# %% [markdown]
# ## How we measure
#
# Rivals are warmed up, and then take turns in random order within one run. We report medians and
# quartiles. Peak memory is what torch's allocator holds, without the few megabytes of tiles that
# our CPU kernels use. `make bench` tells glibc to keep freed blocks, since page faults otherwise
# land on one operator or another at random. Runs without that setting are marked.
#
# Results are stored for each machine. You see those behind the committed figures, or your own if
# you set `retrain`, or any that you name as `machine`.


# %%
def here() -> str:
    """Not a constant, which would make the digest of every run's code depend on the machine."""
    if study.device.type == "cuda":
        return device_name(study.device)
    allocator = "" if "MALLOC_TRIM_THRESHOLD_" in os.environ else ", default allocator"
    return f"{device_name(study.device)}, {study.threads} threads{allocator}"


ON_GPU = study.device.type == "cuda"
PICTURED = "AMD EPYC, 2 threads"
stored = sorted({*committed_runs(study.name, "large_input", profile).get("machine", [])})
if machine and machine not in stored:
    raise ValueError(f"machine={machine!r} is not one of {stored}")
MACHINE = here() if study.retrain or profile == "quick" or not stored else machine or PICTURED
if MACHINE != PICTURED:
    study.figures = study.scratch / "figures"
ROUNDS, SECONDS = study.pick(quick=(3, 0.01), standard=(40, 2.0), paper=(40, 2.0))


# %%
@dataclass(frozen=True)
class Run:
    work: str
    case: tuple[Any, ...]
    machine: str = MACHINE
    seed: int = 0


def measured(work: Callable[..., list[Row]], cases: Any, names: str) -> pd.DataFrame:
    """The rows of `work(device, *case)` for each case, whose parts get the columns `names`."""

    def fit(run: Run, job: Job) -> list[Row]:
        if run.machine != here():
            raise ValueError(f"{run} is not stored. Set retrain to measure all of it on {here()}.")
        case = dict(zip(names.split(), run.case, strict=True))
        return [{"on": job.device.type, **case, **row} for row in work(job.device, *run.case)]

    return sweep(study, work.__name__, [Run(work.__name__, c) for c in cases], lambda _: "", fit)


def raced(cases: dict[str, Call], device: torch.device, seconds: float = SECONDS) -> list[Row]:
    times = benchmark.interleaved(cases, device, ROUNDS, seconds)
    peaks = {name: round(peak_megabytes(call, device), 2) for name, call in cases.items()}
    return [{"method": name, **times[name], "peak": peaks[name]} for name in cases]


def sized(quick: Any, real: Any) -> Any:
    return study.pick(quick=quick, standard=real, paper=real)


say(f"These results are from **{MACHINE}**.")

# %% [markdown]
# ## Rank pooling: count the bytes first
#
# Pooling does little arithmetic, so memory should set its speed. Let the input take $X$ bytes and
# the output $Y$, in $n$ entries. Forward reads $X$, and writes $Y$ and a byte for each rank's
# position. Backward reads those, reads $X$ again for the weights' gradient, and writes $X$:
#
# $$\text{sorted: } 3X + 2Y + 2Kn, \qquad \text{k-th max: } 2X + 2Y + 2n, \qquad
# \text{max: } 2X + 2Y + 16n.$$
#
# `max_pool2d` pays for 8-byte positions. At stride 2 in float32, that comes to $3.5X$, against $4X$
# for sorted pooling with $K=4$. So we can win only by running closer to the speed of memory than it
# does. The **copy limit** of an operator is the time of a plain copy that moves as many bytes.


# %%
def traffic(method: str, x: Tensor, y: Tensor) -> int:
    passes, per_entry = {"sorted": (3, 8), "k-th max": (2, 2), "max_pool2d": (2, 16)}[method]
    return passes * x.nbytes + 2 * y.nbytes + per_entry * y.numel()


def copy_of(size: int, device: torch.device) -> Call:
    """A copy that moves `size` bytes, reading half and writing half."""
    source, target = torch.ones(2, size // 8, device=device)
    return partial(target.copy_, source)


def windows(x: Tensor, size: int, stride: int) -> Tensor:
    """What one writes without a kernel: (B, C, *output, window)."""
    for axis in range(2, x.dim()):
        x = x.unfold(axis, size, stride)
    return x.flatten(x.dim() // 2 + 1)


def input_of(kind: str, shape: tuple[int, ...], layout: str, dtype: str, device: Any) -> Tensor:
    noise = torch.randn(shape, device=device)
    smooth = noise.cumsum(-1).cumsum(-2) / math.sqrt(math.prod(shape[-2:]))
    x = {"random": noise, "smooth": smooth, "tie-heavy": noise.round().relu()}[kind]
    if layout == "channels-last":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.to(getattr(torch, dtype))


# %% [markdown]
# The first race is on the output of an ImageNet stem, with $K=4$ and $k=4$. The rivals are
# `max_pool2d`, and the same two operators in plain PyTorch, as they are and through
# `torch.compile`.

# %%
LARGE = sized((2, 16, 16, 16), (16, 64, 112, 112))
LAYOUTS, DTYPES = ["contiguous", "channels-last"], sized(["float32"], ["float32", "bfloat16"])
COMPILER = sized("eager", "inductor")


def large_input(device: torch.device, size: int, layout: str, dtype: str) -> list[Row]:
    x = input_of("random", LARGE, layout, dtype, device)
    ours = rank.SortedPool2d(LARGE[1], size, 2, device=device)

    def topk(x: Tensor) -> Tensor:
        return (windows(x, size, 2).topk(4).values * ours.weights[:, None, None].to(x)).sum(-1)

    def kthvalue(x: Tensor) -> Tensor:
        return windows(x, size, 2).kthvalue(size**2 - 3).values

    torch.compiler.reset()
    pools = {
        "max_pool2d": partial(F.max_pool2d, kernel_size=size, stride=2),
        "sorted": ours,
        "k-th max": rank.KthMaxPool2d(size, 2, k=4),
        "topk": topk,
        "topk, compiled": torch.compile(topk, backend=COMPILER),
        "kthvalue": kthvalue,
        "kthvalue, compiled": torch.compile(kthvalue, backend=COMPILER),
    }
    y = ours(x).detach()
    assert_close(y, topk(x), rtol=0, atol=8 * torch.finfo(x.dtype).eps * float(x.abs().max()))
    assert_close(pools["k-th max"](x), kthvalue(x))
    weighs = {name: name.startswith(("sorted", "topk")) for name in pools}
    cases = {name: both_ways(pools[name], x, *[ours.logits] * weighs[name]) for name in pools}
    cases |= {f"limit, {name}": copy_of(traffic(name, x, y), device) for name in [*pools][:3]}
    cases["forward"] = torch.no_grad()(partial(ours.forward, x))
    cases["limit, forward"] = copy_of(x.nbytes + y.nbytes + 4 * y.numel(), device)
    kept = {name: kept_megabytes(partial(pools[name], x)) for name in [*pools][:3]}
    return [row | {"kept": kept.get(row["method"])} for row in raced(cases, device)]


large_cases = itertools.product(sized([3], [2, 3]), LAYOUTS, DTYPES)
large = measured(large_input, large_cases, "window layout dtype")


# %%
def by_method(rows: pd.DataFrame, index: str, value: str = "ms") -> pd.DataFrame:
    return rows.pivot_table(value, index.split(), "method", sort=False)


def with_spread(rows: pd.DataFrame) -> pd.Series:
    return rows.apply(lambda row: f"{row.ms:.4g} ({row.low:.4g} to {row.high:.4g})", axis=1)


def ratios(axes: Axes, rows: pd.DataFrame, unit: float, label: str, title: str) -> None:
    """Medians and their quartiles over `unit`, as points on a log axis."""
    for row in rows.itertuples():
        spread = [[(row.ms - row.low) / unit], [(row.high - row.ms) / unit]]
        axes.errorbar(row.ms / unit, row.method, xerr=spread, fmt="o", c=style.colour(row.method))
    axes.axvline(1, color=style.INK, linewidth=0.8)
    axes.set(title=title, xlabel=label, xscale="log", ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")


def limits(axes: Axes, values: dict[str, float], name: str) -> None:
    axes.plot([*values.values()], [*values], "|k", markersize=14, markeredgewidth=2, label=name)


CASE = "window layout dtype"
large_ms, pools = by_method(large, CASE), large[~large.method.str.contains("limit|forward")]
large_figure, grid = style.subplots(2, 4, size=(13, 5.8), sharex=True, sharey=True)
for axes, (case, own) in zip(grid.flat, pools.groupby(CASE.split(), sort=False), strict=False):
    times, title = large_ms.loc[case], "{0}×{0}, {1}, {2}".format(*case)
    ratios(axes, own, times.max_pool2d, "time / max_pool2d's", title)
    copies = {name: times[f"limit, {name}"] / times.max_pool2d for name in own.method[:3]}
    limits(axes, copies, "copy limit")
    axes.label_outer()
grid[0, 0].legend(loc="lower left")
SHAPE = "×".join(map(str, LARGE))
about = f"Forward plus backward on random {SHAPE} input, at stride 2; medians and quartiles."
show_figure(study, large_figure, "speed_rank_pooling", f"{MACHINE}. {about}")

# %% [markdown]
# The layout decides the race. On contiguous input `max_pool2d` works on one number at a time, far
# from its copy limit, while we transpose several channels into a vector and rank them all at once.
# On channels-last input it is vectorised too, and has one value to track where we have four. The
# plain forms are out of the running either way, because they write every window out to rank it.

# %%
OURS = ["sorted", "k-th max"]
over_max = large_ms[OURS].div(large_ms.max_pool2d, axis=0)
plain = {"sorted": large_ms.filter(like="topk"), "k-th max": large_ms.filter(like="kthvalue")}
speed_up = pd.DataFrame({name: plain[name].min(axis=1) / large_ms[name] for name in OURS})
kept, peak = (by_method(large, CASE, value) for value in ("kept", "peak"))
over_limit = {name: large_ms[name] / large_ms[f"limit, {name}"] for name in ["max_pool2d", *OURS]}
columns = {
    "time / max_pool2d": over_max,
    "time / limit": pd.DataFrame(over_limit),
    "forward's share": (large_ms.forward / large_ms["sorted"]).to_frame("sorted"),
    "speed / best plain form": speed_up.round(),
    "kept (MB)": kept[["max_pool2d", *OURS]].round(),
    "peak (MB)": peak[["max_pool2d", *OURS, "topk"]].round(),
}
show_table(study, pd.concat(columns, axis=1).round(2), "speed_rank_pooling")

# %% [markdown]
# ### The widths of mobile networks
#
# A vector holds 8 channels, or 16 with AVX-512. Mobile networks have widths such as 24, 40 and 72,
# which leave half of the last wide vector empty. This is the same race, channels-last.


# %%
def odd_width(device: torch.device, channels: int, size: int, dtype: str) -> list[Row]:
    x = input_of("random", (LARGE[0], channels, *LARGE[2:]), "channels-last", dtype, device)
    ours = rank.SortedPool2d(channels, size, 2, device=device)
    largest = partial(F.max_pool2d, kernel_size=size, stride=2)
    cases = {"max_pool2d": both_ways(largest, x), "sorted": both_ways(ours, x, ours.logits)}
    return raced(cases, device)


odd_cases = itertools.product(sized([24], [24, 40, 72]), sized([3], [2, 3]), DTYPES)
odd_ms = by_method(measured(odd_width, odd_cases, "channels window dtype"), "channels window dtype")
odd_over_max = odd_ms["sorted"] / odd_ms.max_pool2d
say("Sorted pooling's time over `max_pool2d`'s:")
show_table(study, odd_over_max.unstack(["window", "dtype"]).round(2), "speed_widths")

# %% [markdown]
# ## The whole grid
#
# One good case proves little. Here are four windows, three values of $K$, three shapes, both
# layouts and both types, on three kinds of input, and a 1-D and a 3-D case. The batches are small,
# which is harder for us. The rival is a bare unfold + `topk`, spared even the weighting.

# %%
SHAPES = sized(
    {"odd": (1, 5, 9, 11)},
    {"stem": (1, 64, 112, 112), "CIFAR": (8, 64, 32, 32), "odd": (3, 37, 45, 51)},
)
OTHERS = sized({}, {"1-D": (16, 64, 1000), "3-D": (2, 32, 16, 28, 28)})
WINDOWS = sized([(3, 2)], [(2, 2), (3, 2), (3, 1), (5, 1)])


def grid_case(device: torch.device, name: str, size: int, stride: int, ranks: int) -> list[Row]:
    shape, rows = (SHAPES | OTHERS)[name], []
    dims = len(shape) - 2
    ours = getattr(rank, f"SortedPool{dims}d")(shape[1], size, stride, ranks=ranks, device=device)
    kth = getattr(rank, f"KthMaxPool{dims}d")(size, stride, k=ranks)
    largest = partial(getattr(F, f"max_pool{dims}d"), kernel_size=size, stride=stride)
    for layout, dtype, kind in itertools.product(
        LAYOUTS, DTYPES, ["smooth", "random", "tie-heavy"]
    ):
        x = input_of(kind, shape, layout, dtype, device)
        cases = {
            "sorted": both_ways(ours, x, ours.logits),
            "k-th max": both_ways(kth, x),
            "max_pool": both_ways(largest, x),
            "topk": both_ways(lambda x: windows(x, size, stride).topk(ranks).values[..., -1], x),
        }
        times = benchmark.interleaved(cases, device, ROUNDS // 4 + 1, SECONDS / 50)
        rows += [
            {"layout": layout, "dtype": dtype, "input": kind} | {m: times[m]["ms"] for m in cases}
        ]
    return rows


Ks = {size: sized([4], sorted({2, 4, size**2})) for size, _ in WINDOWS}
grid_cases = [(name, *window, k) for name in SHAPES for window in WINDOWS for k in Ks[window[0]]]
others = sized([], [("1-D", 3, 2, 2), ("3-D", 3, 2, 4)])
everything = measured(grid_case, grid_cases + others, "input_shape window stride ranks")

# %%
points = everything.melt(everything.columns.drop(OURS), OURS, "method", "ms")
points["case"] = points.apply("{0.window}, stride {0.stride}, K={0.ranks}".format, axis=1)
points["case"] = points.case.where(points.input_shape.isin(SHAPES), points.input_shape)
grid_figure, panels = style.subplots(1, 3, size=(13, 5), sharey=True)
views = [(each, "max_pool", points[points.layout == each]) for each in LAYOUTS]
for axes, (title, rival, own) in zip(panels, [*views, ("both", "topk", points)], strict=True):
    look = {"hue": own.method, "palette": {name: style.colour(name) for name in OURS}, "size": 3}
    sns.stripplot(x=own.ms / own[rival], y=own.case, dodge=True, jitter=False, ax=axes, **look)
    axes.axvline(1, color=style.INK)
    axes.set(xscale="log", xlabel=f"time / {rival}'s", ylabel="window", title=f"Layout: {title}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
about = f"A dot for each of {len(everything)} cases. Right of the line, we lose."
show_figure(study, grid_figure, "speed_grid", f"{MACHINE}. Forward plus backward. {about}")

# %%
losses = (points.ms > points.max_pool).groupby([points.layout, points.method]).mean()
worst = points.loc[(points.ms / points.max_pool).idxmax()]
say(
    "Max pooling is faster than "
    + "; ".join(
        f"{name} in {part:.0%} of {layout} cases" for (layout, name), part in losses.items()
    )
    + f". The worst is {worst.method} with window {worst.case}, {worst.layout} {worst['dtype']}, "
    f"at {worst.ms / worst.max_pool:.1f} times its time. Our work grows with the window times $K$."
)

# %% [markdown]
# ## A training step
#
# What matters in the end is a whole step: forward, backward and Adam's update. The MNIST net is
# [that of the paper](02_mnist.ipynb), at its batch of 4. Its maps are so small that the step is
# nearly all overhead.


# %%
def mnist_net() -> nn.Sequential:
    def block(before: int, after: int) -> list[nn.Module]:
        convolution = nn.Conv2d(before, after, 3, padding=1)
        return [convolution, nn.BatchNorm2d(after), nn.SELU(), nn.MaxPool2d(3, 2)]

    body = [*block(1, 8), *block(8, 32), *block(32, 64)]
    return nn.Sequential(*body, nn.Flatten(), nn.Dropout(), nn.Linear(256, 10))


NETS = {
    "MNIST net": (mnist_net, (4, 1, 28, 28)),
    "VGG-16": (torchvision.models.vgg16, (64 if ON_GPU else 4, 3, 224, 224)),
    "ResNet-18": (torchvision.models.resnet18, (128 if ON_GPU else 8, 3, 224, 224)),
}


# %%
def steps_of(name: str, layout: str, device: torch.device) -> dict[str, Call]:
    build, shape = NETS[name]
    order = torch.channels_last if layout == "channels-last" else torch.contiguous_format
    net, x = (each.to(device, memory_format=order) for each in (build(), torch.rand(shape)))
    labels = torch.randint(10, shape[:1], device=device)

    def step(net: nn.Module, optimiser: torch.optim.Optimizer) -> None:
        F.cross_entropy(net(x), labels).backward()
        optimiser.step()
        optimiser.zero_grad()

    nets = {
        "max": net,
        "sorted": orderless.replace_max_pools(copy.deepcopy(net), x[:1], init="uniform"),
        "k-th max": orderless.replace_max_pools(copy.deepcopy(net), x[:1], k=4),
    }
    # A rate of 0 costs the same, and keeps the nets from drifting into denormal gradients.
    adam = partial(torch.optim.Adam, lr=0, fused=True)
    return {key: partial(step, each, adam(each.parameters())) for key, each in nets.items()}


def training_step(device: torch.device, name: str, layout: str) -> list[Row]:
    rows = raced(steps_of(name, layout, device), device, 8 * SECONDS)
    return [row | {"batch": NETS[name][1][0]} for row in rows]


steps = measured(
    training_step, itertools.product(sized(["MNIST net"], NETS), LAYOUTS), "net layout"
)
step_ms = by_method(steps, "net batch layout")
step_over_max = step_ms[OURS].div(step_ms["max"], axis=0)
spreads = (
    steps.assign(ms=with_spread(steps)).set_index([*step_ms.index.names, "method"]).ms.unstack()
)
columns = {"ms (quartiles)": spreads.reindex_like(step_ms), "time / max": step_over_max.round(2)}
show_table(study, pd.concat(columns, axis=1), "speed_training_step")

# %% [markdown]
# In a real network the convolutions hide the pool. In the tiny one, what shows is not our kernel
# but the way to it: `max_pool2d` is called from C++, and ours from Python, six times a step.
#
# ## α-pooling: count the arithmetic
#
# Forward is one matrix product of $2nD^2$ operations for each image, and backward is two more.
# Those three, bare, are the **product limit**. All that we add is the power, the root and the
# normalisation.
#
# The usual Tensor Sketch takes two FFTs for each location. Ours picks by cost. At $D=512$ it forms
# $A$ and scatters it, with the same three products as its limit. At $D=2048$ it takes the FFTs, a
# few images at a time. "Root first" is `AlphaNet`'s default. It must form $A$ to take the root, and
# backward forms it again to save memory: four products.


# %%
def by_fft(pool: CompactAlphaPool, x: Tensor) -> Tensor:
    def spectrum(factor: Tensor, hashes: Tensor, signs: Tensor) -> Tensor:
        empty = factor.new_zeros(*factor.shape[:2], pool.dim)
        return torch.fft.rfft(empty.scatter_add_(2, hashes.expand_as(factor), factor * signs))

    first, second = map(spectrum, pool.factors(x), pool.hashes, pool.signs)
    return torch.fft.irfft((first * second).sum(1), pool.dim)  # one inverse for all locations


def features_of(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Nine tenths are zero, as after a ResNet's last ReLU."""
    return (torch.randn(shape, device=device) - 1.28).relu()


def alpha_pooling(device: torch.device, batch: int, channels: int, side: int) -> list[Row]:
    x = features_of((batch, channels, side, side), device)
    full = nn.Sequential(AlphaPool(device=device), SignedSqrtNorm())
    compact = CompactAlphaPool(channels, device=device)
    y, grad = x.flatten(2).mT.clone(), torch.randn(batch, channels, channels, device=device)
    assert (compact(x) - by_fft(compact, x)).norm() < 1e-4 * compact(x).norm()
    cases = {
        "three products": lambda: (y.mT @ y, y @ grad.mT, y @ grad),
        "full": both_ways(full, x, full[0].alpha),
        "compact": both_ways(compact, x, compact.alpha),
        "root first": both_ways(partial(compact, root=full[1]), x, compact.alpha),
        "FFT per location": both_ways(partial(by_fft, compact), x, compact.alpha),
    }
    return raced(cases, device, 2 * SECONDS)


ALPHA_CASES = sized([(2, 32, 6), (2, 64, 3)], [(8, 512, 28), (8, 2048, 14)])
alphas = measured(alpha_pooling, ALPHA_CASES, "batch channels side")
alpha_ms, alpha_peak = (by_method(alphas, "channels", value) for value in ("ms", "peak"))

# %%
alpha_figure, grid = style.subplots(2, 2, size=(11, 5.4), sharey=True)
for (top, bottom), (_, channels, side) in zip(grid.T, ALPHA_CASES, strict=True):
    own, times = alphas[alphas.channels == channels], alpha_ms.loc[channels]
    times = times / (unit := times["FFT per location"])
    ratios(top, own, unit, "time / the FFT form's", f"D={channels}, n={side**2}")
    bare = {"full": times["three products"], "root first": times["three products"] * 4 / 3}
    bare |= {"compact": times["three products"]} if channels == ALPHA_CASES[0][1] else {}
    limits(top, bare, "product limit")
    peaks = own.assign(ms=own.peak, low=own.peak, high=own.peak)
    ratios(bottom, peaks, alpha_peak["FFT per location"][channels], "memory / the FFT form's", "")
grid[0, 0].legend(loc="upper right")
about = f"Forward plus backward at batch {ALPHA_CASES[0][0]}; sketches have 8,192 entries."
show_figure(study, alpha_figure, "speed_alpha_pooling", f"{MACHINE}. {about}")

# %% [markdown]
# ## Fitting and explaining
#
# An explainer's limit is the backbone. `fit` must pass every training photo through it once. The
# rest costs more as more features fire, so we use real pictures: crops of scikit-learn's two sample
# photos, each jittered around one of twenty places, which are the classes.


# %%
def crops(count: int, side: int) -> list[tuple[Tensor, int]]:
    photos = [torch.tensor(each).permute(2, 0, 1) / 255 for each in load_sample_images().images]
    places = [
        each[:, y : y + 280, x : x + 280]
        for y in (0, 140)
        for x in range(0, 361, 90)
        for each in photos
    ]
    crop = torchvision.transforms.RandomResizedCrop(side, scale=(0.3, 1))
    return [(crop(places[k % 20]).clamp(0, 1), k % 20) for k in range(count)]


def resnet18(head: str, device: torch.device) -> nn.Module:
    if head == "the model's own":
        return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=20).to(device)
    options = {"mean": {"alpha": None}, "full": {}, "sketched": {"dim": sized(256, 8192)}}[head]
    return AlphaNet.from_timm("resnet18.a1_in1k", 20, **options).to(device)


# %% [markdown]
# We time `fit` as a user calls it, with λ left to be chosen, beside a bare loop over the same
# photos in batches of 4 or 32, whichever is faster. Each is timed once.


# %%
def fitting(device: torch.device, head: str, count: int) -> list[Row]:
    net, train_set = resnet18(head, device).eval(), crops(count, sized(64, 224))

    @torch.no_grad()
    def bare(photos: list[tuple[Tensor, int]], batch: int) -> None:
        for images, _ in torch.utils.data.DataLoader(photos, batch):
            net(images.to(device))

    trials = {batch: partial(bare, train_set[:64], batch) for batch in (4, 32)}
    tried = benchmark.interleaved(trials, device, 3, SECONDS)
    fit, made = partial(Explainer.fit, net, train_set, progress=False, normalize=(0, 1)), []
    cases = {
        "forward pass": partial(bare, train_set, min(tried, key=lambda batch: tried[batch]["ms"])),
        "fit": lambda: made.append(fit()),
    }
    if head == "mean":
        cases["of which choosing λ and solving"] = lambda: fit_dual(
            made[0].descriptors, made[0].labels
        )
    return [{"method": name, "ms": milliseconds(call, device)} for name, call in cases.items()]


fit_cases = [(head, sized(40, 2000)) for head in ("mean", "the model's own")]
fit_ms = by_method(measured(fitting, fit_cases, "head photos"), "head photos")
fit_over_pass = fit_ms.fit / fit_ms["forward pass"]
show_table(study, (fit_ms / 1000).add_suffix(" (s)").assign(ratio=fit_over_pass).round(2))

# %% [markdown]
# An explanation with its reasons takes one pass for the photo, and up to six for each of three
# reasons, to search the shortlisted training photos. A new explainer has none of those cached. We
# time a photo of each class, and count the slowest.


# %%
def reasons(device: torch.device, head: str, count: int) -> list[Row]:
    photos, rows = crops(count + 20, sized(64, 224)), []
    fitted = Explainer.fit(resnet18(head, device), photos[20:], l2=1e-4, progress=False)
    for image, label in photos[: sized(1, 20)]:
        cases = {
            "one pass": torch.no_grad()(partial(fitted.net.features, image[None].to(device))),
            "explain": lambda image=image: replace(fitted).explain(image).reasons,
        }
        times = benchmark.interleaved(cases, device, 3, SECONDS)
        rows += [{"photo": label, "method": name, **own} for name, own in times.items()]
    return rows


reason_cases = [(head, sized(40, 600)) for head in ("mean", "sketched")]
reason_ms = by_method(measured(reasons, reason_cases, "head photos"), "head photo")
passes = (reason_ms.explain / reason_ms["one pass"]).groupby("head", sort=False)
say("The time of an explanation, in backbone passes:")
show_table(study, passes.agg(["min", "median", "max"]).round(1))

# %% [markdown]
# The paper's view, by five matches, takes six passes: one for the photo and five for the matches.
# We time it on larger photos, where its pairs of locations cost the most, with 20 training photos.
# [Growth](#Growth) shows what a larger training set adds.

# %%
SIDE = sized(64, 448)


def explanation(device: torch.device, descriptor: str) -> list[Row]:
    dim = None if descriptor == "full" else sized(256, 8192)
    photos = [torch.tensor(each).permute(2, 0, 1) / 255 for each in load_sample_images().images]
    crop = torchvision.transforms.RandomResizedCrop(SIDE, scale=(0.3, 1))
    (image, _), *train_set = [(crop(photos[k % 2]).clamp(0, 1), k % 2) for k in range(21)]
    net = AlphaNet.from_timm("resnet18.a1_in1k", 2, dim=dim).to(device)
    explainer = Explainer.fit(net, train_set, l2=1e-4, progress=False)
    assert len(explainer.explain(image).matches) == 5

    @torch.no_grad()
    def passes() -> None:
        for _ in range(6):
            explainer.net.features(image[None].to(device))

    return raced(
        {"six passes": passes, "explain": lambda: explainer.explain(image).matches},
        device,
        3 * SECONDS,
    )


explained = measured(explanation, sized([("sketched",)], [("full",), ("sketched",)]), "descriptor")
explain_ms = by_method(explained, "descriptor")
shown = explained.assign(ms=with_spread(explained)).set_index(["descriptor", "method"])
show_table(study, shown[["ms", "peak"]].rename(columns={"peak": "peak (MB)"}))

# %% [markdown]
# ## The last layer
#
# We fit synthetic descriptors that are built like real ones: unit length, a large common part, and
# class means hidden in noise with a falling spectrum. scikit-learn's default solver gets the same
# objective in float64. It cannot be told to stop at a loss, so we tighten its tolerance tenfold
# until it comes within a millionth of ours or runs for 2,000 steps, and count only that last fit.
# Each fit is timed once. scikit-learn stays on the CPU, whatever the device.


# %%
def descriptors_of(count: int, size: int, classes: int) -> tuple[Tensor, Tensor]:
    labels, spectrum = (
        torch.arange(count) % classes,
        F.normalize(torch.arange(1, size + 1) ** -0.5, dim=0),
    )
    own = (0.35 * torch.randn(classes, size)[labels] + torch.randn(count, size)) * spectrum
    return F.normalize(own + F.normalize(torch.rand(size), dim=0)), labels


def last_layer(device: torch.device, count: int, size: int, classes: int, l2: float) -> list[Row]:
    (z, labels), fits = descriptors_of(count, size, classes), []

    def loss(weight: Tensor, bias: Tensor) -> float:
        fit = F.cross_entropy(F.linear(z.double(), weight.cpu(), bias.cpu()), labels)
        return float(fit + l2 / 2 * weight.cpu().square().sum())

    ms = milliseconds(lambda: fits.append(fit_dual(z.to(device), labels, l2=l2)), device)
    assert fits[0].converged
    rows = [{"method": "fit_dual", "ms": ms, "loss": loss(fits[0].weight, fits[0].bias)}]
    for power in range(5, 12):
        theirs = LogisticRegression(C=1 / (l2 * count), tol=10.0**-power, max_iter=2000)
        with (
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
            threadpool_limits(study.threads),
        ):
            ms = milliseconds(partial(theirs.fit, z.double().numpy(), labels.numpy()), device)
        reached = loss(*map(torch.from_numpy, (theirs.coef_, theirs.intercept_)))
        rows.append({"method": f"scikit-learn, tol=1e-{power}", "ms": ms, "loss": reached})
        if reached <= (1 + 1e-6) * rows[0]["loss"] or theirs.n_iter_[0] == theirs.max_iter:
            break
    return rows


FIT = sized((100, 128, 5, 1e-6), (6000, 8192, 200, 1e-6))
fits = measured(last_layer, [FIT], "examples entries classes l2").set_index("method")
excess = (fits.loss / fits.loss.iloc[0] - 1).map("{:.0e}".format)
say("{:,} descriptors of {:,} entries, {} classes, λ={:g}:".format(*FIT))
show_table(study, pd.DataFrame({"seconds": (fits.ms / 1000).round(1), "loss above ours": excess}))

# %% [markdown]
# Both spend nearly all their time multiplying by the descriptors. Newton's method needs fewer such
# products, and can take all but the last few in float32.
#
# ## Starting up
#
# In a new process, with the kernels already compiled and cached on disk. A new batch and image size
# must not compile again, which would take seconds.

# %%
STARTUP = """
import json, sys, time
marks = [time.perf_counter()]
import torch
torch.zeros(1, device=sys.argv[1]); marks.append(time.perf_counter())
import orderless
marks.append(time.perf_counter())
pool = orderless.SortedPool2d(16, 3, 2, device=sys.argv[1])
for shape in [(4, 16, 32, 32), (7, 16, 45, 51)]:
    pool(torch.rand(shape, device=sys.argv[1], requires_grad=True)).sum().backward()
    pool.logits.grad.sum().item(); marks.append(time.perf_counter())
print(json.dumps(marks))
"""


def startup(device: torch.device, repeats: int) -> list[Row]:
    command = [sys.executable, "-c", STARTUP, str(device)]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(1 + repeats)][1:]
    names = ["import torch", "import orderless", "first call", "a new size"]
    times = zip(names, 1000 * np.diff(runs).T, strict=True)
    return [{"method": name, **benchmark.quartiles(own)} for name, own in times]


starts = measured(startup, [(sized(1, 5),)], "repeats").set_index("method")
show_table(study, with_spread(starts).to_frame("ms (quartiles)"))

# %% [markdown]
# ## Growth
#
# Ten times the batch, or ten times the pixels, should cost at most ten times as much. Expect
# somewhat more where the small case fits in the processor's cache and the large one does not.


# %%
def growth(device: torch.device, name: str, shape: tuple[int, ...]) -> list[Row]:
    (batch, channels, height, width), cases = shape, {}
    layer = {
        "sorted": rank.SortedPool2d(channels, 3, 2),
        "k-th max": rank.KthMaxPool2d(3, 2, k=4),
        "full": nn.Sequential(AlphaPool(), SignedSqrtNorm()),
        "compact": CompactAlphaPool(channels),
    }[name].to(device)
    for key, (b, w) in {"usual": (1, 1), "10× batch": (10, 1), "10× pixels": (1, 10)}.items():
        x = features_of((b * batch, channels, height, w * width), device)
        cases[key] = both_ways(layer, x, *layer.parameters())
    return raced(cases, device)


MAPS, LAST_MAPS = sized([(1, 16, 9, 9)] * 2, [(32, 64, 56, 56), (8, 512, 28, 28)])
usual = [("sorted", MAPS), ("k-th max", MAPS), ("full", LAST_MAPS), ("compact", LAST_MAPS)]
grown = measured(growth, usual, "operator input_shape")
factors = {
    title: (own := by_method(grown, "operator", value)).div(own.usual, axis=0).drop(columns="usual")
    for title, value in [("time / usual", "ms"), ("peak memory / usual", "peak")]
}
show_table(study, pd.concat(factors, axis=1).round(1), "speed_growth")

# %% [markdown]
# An `Explainer` must hold a descriptor for each training image, and little else. We give it a
# one-layer backbone, so that its own cost shows, and tinted noise in ten classes. λ is fixed; to
# cross-validate it takes five more descents. Each size gets a new process, whose whole resident
# memory we watch.


# %%
class TintedNoise:
    def __init__(self, count: int) -> None:
        self.count, self.tints = count, 0.9 + 0.1 * torch.rand(10, 3, 1, 1)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        noise = torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(index))
        return noise * self.tints[index % 10], index % 10


def explainer_growth(device: torch.device, count: int, dim: int) -> list[Row]:
    def work() -> Row:
        torch.manual_seed(0)
        backbone = nn.Sequential(nn.Conv2d(3, 128, 4, stride=4), nn.ReLU())
        net, images, made = AlphaNet(backbone, 128, 10, dim=dim).to(device), TintedNoise(count), []
        fit = partial(Explainer.fit, net, images, l2=1e-5, progress=False)
        seconds = milliseconds(lambda: made.append(fit()), device) / 1000
        assert made[0].converged
        explain = {"explain": lambda: made[0].explain(images[count][0]).matches}
        ms = benchmark.interleaved(explain, device, 10, 1)["explain"]["ms"]
        on_gpu = {"GPU (GiB)": torch.cuda.max_memory_allocated(device) / 2**30} if ON_GPU else {}
        return {"fit (s)": seconds, "explain (ms)": ms, **on_gpu}

    row, resident = benchmark.in_new_process(work)
    return [row | {"descriptors (GiB)": 4 * count * dim / 2**30, "process (GiB)": resident}]


SIZES = sized([(60, 64)], [(count, 8192) for count in (600, 6000, 60000)])
explainers = measured(explainer_growth, SIZES, "images dim").set_index("images")
show_table(study, explainers.filter(like="(").round(2), "speed_explainer_growth")

# %% [markdown]
# ## Where the time goes
#
# torch's profiler, on the cases that are hardest for us. It adds some overhead of its own. The
# α-pools have $D=512$. "Pooling" is max or rank pooling, and any softmax, since one makes the
# sorted weights.


# %%
def profiled(work: str, device: torch.device) -> Call:
    if work == "last layer":
        z, labels = descriptors_of(*FIT[:3])
        return partial(fit_dual, z.to(device), labels, l2=FIT[3])
    if work.startswith("MNIST"):
        return steps_of("MNIST net", "channels-last", device)[work.split(", ")[1]]
    full = nn.Sequential(AlphaPool(), SignedSqrtNorm())
    layer = (full if work.startswith("full") else CompactAlphaPool(LAST_MAPS[1])).to(device)
    return both_ways(layer, features_of(LAST_MAPS, device), *layer.parameters())


def profile_of(device: torch.device, work: str) -> list[Row]:
    call = profiled(work, device)
    calls = ROUNDS if milliseconds(call, device) < 1000 * SECONDS else 1
    spent = pd.Series(benchmark.operator_milliseconds(call, device, calls))
    kinds = {
        "pooling": "(?i)pool|(?<!log_)(?<!log)softmax",
        "matrix products": "mm_?$|conv|linear",
        "Adam": "(?i)adam",
    }
    kind = np.select([spent.index.str.contains(each) for each in kinds.values()], [*kinds], "rest")
    return [{"method": name, "ms": round(ms, 3)} for name, ms in spent.groupby(kind).sum().items()]


works = ["MNIST step, max", "MNIST step, sorted", "full α-pooling", "compact form", "last layer"]
spent = by_method(measured(profile_of, zip(works), "call"), "call").fillna(0)
show_table(study, spent.round(2).rename_axis(index="ms per call", columns=None), "speed_profile")

# %% [markdown]
# ## The targets
#
# A target is met only if its worst case meets it. The rank pooling rows are for the large input,
# unless they say otherwise.

# %%
gpu, (narrow, wide) = large.on.iloc[0] == "cuda", alpha_ms.index
targets = {}


def target(name: str, values: Any, most: float = math.inf, least: float = -math.inf) -> None:
    low, high = np.min(np.asarray(values)), np.max(np.asarray(values))
    targets[name] = {
        "target": f"at most {most:g}" if most < math.inf else f"at least {least:g}",
        "measured": " to ".join(dict.fromkeys(f"{each:.3g}" for each in (low, high))),
        "result": study.judge(least <= low and high <= most),
    }


for name, layout in itertools.product(OURS, LAYOUTS):
    target(f"{name}, {layout}: time / max_pool2d", over_max[name].xs(layout, level=1), 1)
target("sorted, 24 to 72 channels, channels-last: time / max_pool2d", odd_over_max, 1.2)
target("both: kept for backward / max_pool2d", kept[OURS].div(kept.max_pool2d, axis=0), 1)
target("both: speed / best plain form", speed_up, least=10 if gpu else 15)
target("both, whole grid: time / unfold + topk", points.ms / points.topk, 1)
if gpu:
    target(
        "forward: share of a copy's bandwidth",
        large_ms["limit, forward"] / large_ms.forward,
        least=0.75,
    )
for name, own in step_over_max.groupby("net", sort=False):
    target(f"{name}: step / max pooling's", own, 1.15 if name == "MNIST net" else 1.05)

# %%
over_fft, peak_over_fft = (
    each.compact / each["FFT per location"] for each in (alpha_ms, alpha_peak)
)
target(
    f"α-pooling and root, D={narrow}: time / three products",
    (alpha_ms.full / alpha_ms["three products"])[narrow],
    1.5,
)
for channels, time_share, memory_share in [(narrow, 0.1, 0.2), (wide, 1, 0.5)]:
    target(f"compact, D={channels}: time / FFT form", over_fft[channels], time_share)
    target(f"compact, D={channels}: memory / FFT form", peak_over_fft[channels], memory_share)
target("fit: time / forward pass", fit_over_pass, 1.2)
target("explain with reasons: time / one pass", passes.max(), 25)
target("explain with matches: time / six passes", explain_ms.explain / explain_ms["six passes"], 2)
target("last layer: time / scikit-learn", fits.ms.iloc[0] / fits.ms.iloc[-1], 0.25)
target(
    f"Explainer of {explainers.index[-1]:,} images: GiB",
    explainers.filter(like="GiB").iloc[-1].max(),
    8,
)
target("import orderless, after torch: seconds", starts.ms["import orderless"] / 1000, 0.3)
target("first pooling call: seconds", starts.ms["first call"] / 1000, 1.5)
show_table(study, pd.DataFrame(targets).T.rename_axis(MACHINE), "speed_targets")
met = sum(each["result"] == study.judge(True) for each in targets.values())
say(f"That is {met} of {len(targets)}." if profile != "quick" else "`quick` judges nothing.")

# %%
checked = committed_runs(study.name, "gpu_check")
if len(checked):
    say("`make gpu-check` measured these. A ratio is to the first operator of its case.")
    show_table(study, checked.set_index(["machine", "case", "method"])[["ms", "ratio"]])
elif "cuda" not in {*large.on, *committed_runs(study.name, "large_input").get("on", [])}:
    say(
        "**No GPU has been measured.** There the same targets hold, but for 10 in place of 15, and "
        "forward should reach 75% of a copy's bandwidth. On a GPU, `make gpu-check` times the "
        "operators, and `make bench` fills in every target."
    )

# %% [markdown]
# The misses have four causes.
#
# - **Ranking.** On channels-last input we are further from our copy limit than `max_pool2d` is from
#   its own. To rank a value takes $K$ comparisons and $4K$ selections, eight channels at a time on
#   this processor. With all 25 ranks of a 5×5 window, even `topk` wins. On contiguous input we also
#   transpose, and there our lead over the plain forms falls furthest short.
# - **Python.** In the MNIST step, the profile puts most of the difference in our six small calls.
# - **Choosing λ.** That and the solver are most of what `fit` adds to its forward pass.
# - **Matrix products.** They are most of the compact form and of the last layer's fit. The three
#   products alone take more than the tenth of the FFT form's time that its target allows.

# %% [markdown]
# ## To try
#
# - Run `make bench` on a processor with AVX-512, where the kernels rank twice as many channels at
#   a time.
# - Add your own network to `NETS`, and set `retrain`.
