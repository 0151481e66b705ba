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
# Nobody swaps max pooling for a layer that slows training. So we time the library's three parts:
#
# - [rank pooling](01_rank_pooling.ipynb), which takes a window's k-th largest value (the *k-th
#   max*) or a learned mix of its largest few (*sorted* pooling);
# - [α-pooling](05_alpha_pooling.ipynb), which averages outer products over a whole feature map;
# - [the explainer](16_your_model.ipynb), which traces a decision to regions of the training photos.
#
# In short, on a CPU with AVX-512 vector instructions: on large inputs, rank pooling is faster than
# PyTorch's max pooling. On small inputs it is about level in PyTorch's default memory layout, but
# several times slower in channels-last. A training step of ResNet-18 hardly changes, but that of a
# tiny MNIST network takes about half as long again. α-pooling takes at most twice as long as its
# bare matrix products. Fitting the explainer and auditing a training set take 6 to 17 times as long
# for ten times the photos.
#
# With the stored results this notebook redraws in seconds. `make bench` measures your own machine,
# which should be idle. Its last part needs CIFAR-10. [How to read these
# notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False  # True measures this machine
threads = None  # None: as many as torch uses
machine = None  # whose stored results to show; None: those behind the figures

# %% tags=["folded"]
import copy
import itertools
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset
from torchvision.transforms.functional import to_pil_image

import orderless
from lab.data.cifar import load_small_photos
from lab.runs.results import device_name
from lab.runs.study import Study
from lab.runs.sweep import committed_runs, sweep
from lab.runs.training import Job, Row
from lab.show import style
from lab.show.display import say, show_figure, show_table
from lab.tools import benchmark
from lab.tools.benchmark import Call, both_ways, kept_megabytes, milliseconds, peak_megabytes
from orderless import AlphaNet, AlphaPool, CompactAlphaPool, Explainer, SignedSqrtNorm, rank
from orderless.folder import examine
from orderless.influence import near_duplicates, wrong_labels

cores = torch.get_num_threads() if threads is None else threads
study = Study("14_speed", profile, device, retrain, threads=cores)

# %% [markdown]
# ## How we measure
#
# We warm each operator up, and then let it and its baselines take turns in random order. We time
# forward plus backward, and report the median. `make bench` also stops the memory allocator from
# returning freed blocks to the system, which would add noise.
#
# The results below are from an AMD EPYC of the Zen 5 generation, which has AVX-512. Set `retrain`
# to measure your own machine instead, or `machine` to show another stored one.


# %% tags=["folded"]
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
ROUNDS, SECONDS = study.pick(quick=(3, 0.01), standard=(40, 1.0), paper=(40, 2.0))


# %% tags=["folded"]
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
# ## Rank pooling, beside max pooling
#
# Pooling does little arithmetic, so memory sets its speed. Let the input take $X$ bytes; at stride
# 2 the output takes $X/4$. `max_pool2d` reads the input, and writes the output with an 8-byte
# position for each entry. Backward reads those, fills the gradient with zeros, and then adds into
# it. In float32 that moves about $5.5X$.
#
# Our CPU kernel stores no positions. Forward sorts each window by a fixed sequence of min and max
# operations. Backward reads the input and ranks it again, and writes each gradient once: $3.5X$ in
# all. So we can win, as long as the extra ranking takes less time than the saved memory traffic.
#
# The first input is as large as a ResNet's first feature maps, and we use the four largest values
# of each window. A second baseline is what one would write without a kernel: unfold the windows,
# and call `topk`.


# %%
def windows(x: Tensor, size: int, stride: int) -> Tensor:
    """(B, C, H, W, window)."""
    return x.unfold(2, size, stride).unfold(3, size, stride).flatten(4)


def input_of(shape: tuple[int, ...], layout: str, dtype: str, device: torch.device) -> Tensor:
    order = torch.channels_last if layout == "channels-last" else torch.contiguous_format
    return torch.randn(shape, device=device).to(getattr(torch, dtype), memory_format=order)


LARGE = sized((2, 16, 16, 16), (16, 64, 112, 112))
LAYOUTS, DTYPES = ["contiguous", "channels-last"], sized(["float32"], ["float32", "bfloat16"])
OURS = ["sorted", "k-th max"]


def large_input(device: torch.device, size: int, layout: str, dtype: str) -> list[Row]:
    x = input_of(LARGE, layout, dtype, device)
    ours = rank.SortedPool2d(LARGE[1], size, 2, device=device)

    def by_topk(x: Tensor) -> Tensor:
        return (windows(x, size, 2).topk(4).values * ours.weights[:, None, None].to(x)).sum(-1)

    rounding = 8 * torch.finfo(x.dtype).eps * float(x.abs().max())
    assert_close(ours(x), by_topk(x), rtol=0, atol=rounding)
    pools = {
        "max_pool2d": (partial(F.max_pool2d, kernel_size=size, stride=2), []),
        "sorted": (ours, [ours.logits]),
        "k-th max": (rank.KthMaxPool2d(size, 2, k=4), []),
        "unfold and topk": (by_topk, [ours.logits]),
    }
    cases = {name: both_ways(pool, x, *learned) for name, (pool, learned) in pools.items()}
    kept = {name: kept_megabytes(partial(pool, x)) for name, (pool, _) in pools.items()}
    return [row | {"kept": kept[row["method"]]} for row in raced(cases, device)]


large_cases = itertools.product(sized([3], [2, 3]), LAYOUTS, DTYPES)
large = measured(large_input, large_cases, "window layout dtype")


# %% tags=["folded"]
def by_method(rows: pd.DataFrame, index: str, value: str = "ms") -> pd.DataFrame:
    return rows.pivot_table(value, index.split(), "method", sort=False)


def over(table: pd.DataFrame, baseline: str) -> pd.DataFrame:
    return table.drop(columns=baseline).div(table[baseline], axis=0).round(2)


def side_by_side(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([each.add_suffix(f": {title}") for title, each in tables.items()], axis=1)


large_ms, kept = (by_method(large, "layout window dtype", value) for value in ("ms", "kept"))
over_max = over(large_ms, "max_pool2d").sort_index()
bars = over_max[OURS].set_axis([f"{a}, {b}×{b}, {c}" for a, b, c in over_max.index])
large_figure, axes = style.subplots(size=(9, 4.4))
bars.plot.barh(ax=axes, color=[style.colour(name) for name in OURS], width=0.75)
axes.axvline(1, color=style.INK)
axes.invert_yaxis()
axes.legend(title=None)
axes.set(xlabel="time / max_pool2d's: left of the line, we are faster")
about = f"Forward plus backward on random {'×'.join(map(str, LARGE))} input, at stride 2."
show_figure(study, large_figure, "speed_rank_pooling", f"{MACHINE}. {about}")

# %% tags=["folded"]
columns = {
    "ms": large_ms[["max_pool2d"]].round(1),
    "time": over_max,
    "memory kept": over(kept, "max_pool2d")[OURS],
}
say("Times, and memory kept for backward, as multiples of `max_pool2d`'s:")
show_table(study, side_by_side(columns).sort_index(), "speed_rank_pooling")

# %% [markdown]
# On contiguous input `max_pool2d` works on one number at a time, while our kernel works on 16
# channels at once. On channels-last input `max_pool2d` also works on many channels at once, which
# leaves us less to gain.
#
# ### Larger windows, and more ranks
#
# Our work grows with the window's size times the number of ranks, and max pooling's with the size
# alone. The next input is a hard case for us. It is small enough for the processor's cache, so
# arithmetic decides, and its 40 channels are no multiple of 16.

# %%
SMALL = sized((1, 5, 9, 11), (8, 40, 32, 32))


def many_ranks(device: torch.device, size: int, stride: int, ranks: int, layout: str) -> list[Row]:
    x = input_of(SMALL, layout, "float32", device)
    ours = rank.SortedPool2d(SMALL[1], size, stride, ranks=ranks, device=device)
    cases = {
        "max_pool2d": both_ways(partial(F.max_pool2d, kernel_size=size, stride=stride), x),
        "sorted": both_ways(ours, x, ours.logits),
        "k-th max": both_ways(rank.KthMaxPool2d(size, stride, k=ranks), x),
        "unfold and topk": both_ways(lambda x: windows(x, size, stride).topk(ranks).values, x),
    }
    return raced(cases, device, SECONDS / 4)


WINDOWS = sized([(3, 2, 4)], [(2, 2, 4), (3, 2, 4), (3, 2, 9), (3, 1, 4), (5, 1, 4), (5, 1, 25)])
rank_cases = [(*window, layout) for layout in LAYOUTS for window in WINDOWS]
ranked = measured(many_ranks, rank_cases, "window stride ranks layout")
say("Times, as multiples of `max_pool2d`'s:")
show_table(
    study, over(by_method(ranked, "layout window stride ranks"), "max_pool2d"), "speed_ranks"
)

# %% [markdown]
# ## A training step
#
# What matters in the end is a whole step: forward, backward and Adam's update. The MNIST net is
# [that of the paper](02_mnist.ipynb), at its batch of 4. Its maps are so small that the step is
# nearly all overhead.


# %% tags=["folded"]
def mnist_net() -> nn.Sequential:
    def block(before: int, after: int) -> list[nn.Module]:
        convolution = nn.Conv2d(before, after, 3, padding=1)
        return [convolution, nn.BatchNorm2d(after), nn.SELU(), nn.MaxPool2d(3, 2)]

    body = [*block(1, 8), *block(8, 32), *block(32, 64)]
    return nn.Sequential(*body, nn.Flatten(), nn.Dropout(), nn.Linear(256, 10))


NETS = {
    "MNIST net": (mnist_net, (4, 1, 28, 28)),
    "ResNet-18": (torchvision.models.resnet18, (128 if ON_GPU else 8, 3, 224, 224)),
}


# %% tags=["folded"]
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
    rows = raced(steps_of(name, layout, device), device, 5 * SECONDS)
    return [row | {"batch": NETS[name][1][0]} for row in rows]


steps = measured(
    training_step, itertools.product(sized(["MNIST net"], NETS), LAYOUTS), "net layout"
)
step_ms = by_method(steps, "net batch layout")
columns = {"ms": step_ms[["max"]].round(1), "time / max's": over(step_ms, "max")}
show_table(study, side_by_side(columns), "speed_training_step")

# %% [markdown]
# In a real network the convolutions hide the pool. In the tiny one we pay for call overhead: our
# kernel is launched from Python six times a step, and `max_pool2d` from C++.
#
# ## α-pooling, beside its matrix products
#
# A map of $n$ locations and $D$ channels pools to a $D \times D$ matrix. Forming it is one matrix
# product, and backward takes two more, so those three are our baseline. The *full* pool adds a
# power, a square root and a normalisation.
#
# The *compact* pool compresses the matrix to 8,192 numbers by Tensor Sketch. The published
# algorithm, *FFT per location*, never forms the matrix. Our compact pool uses the same FFTs at
# $D=2048$, which is how it beats the three products there. At $D=512$ it forms the matrix, which is
# cheaper. *Root first*, the library's default, is the compact pool with a square root before the
# compression. It has to form the matrix, and forms it again in backward to save memory.


# %% tags=["folded"]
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
columns = {
    "ms": by_method(alphas, "channels").T.add_prefix("D=").round(1),
    "peak MB": by_method(alphas, "channels", "peak").T.add_prefix("D=").round().astype(int),
}
show_table(study, side_by_side(columns), "speed_alpha_pooling")

# %% [markdown]
# ## How the operators grow
#
# Ten times the batch, or ten times the pixels, should cost at most ten times as much. The table
# gives each cost as a multiple of that on the smaller input. A few are somewhat above ten, probably
# because the larger input no longer fits in the processor's cache.


# %% tags=["folded"]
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
columns = {
    "time": over(by_method(grown, "operator"), "usual"),
    "peak memory": over(by_method(grown, "operator", "peak"), "usual"),
}
show_table(study, side_by_side(columns).round(1), "speed_growth")

# %% [markdown]
# ## The explainer, on sets of real size
#
# We take 5,000 and all 50,000 of CIFAR-10's training photos, at their own 32 pixels. The model is
# the first three stages of a ResNet-18, with global average pooling. That model is so cheap that
# the times are mostly the explainer's own. A usual model at 224 pixels adds its passes to them.
# `fit` prepares the explainer, `explain` gives one photo's explanation, and `removal` estimates
# what deleting each training photo would do. The next three [search the training
# set](17_shortcuts.ipynb) for shortcuts, duplicates and wrong labels, and `report` writes their
# findings into a page. Each size gets a new process, whose whole memory we watch, and each step is
# timed once.

# %% tags=["folded"]
PHOTOS, RESNET = sized("mnist-sample", "cifar-10"), "resnet18.a1_in1k"


def seconds_of(calls: dict[str, Call], device: torch.device) -> Row:
    return {name: round(milliseconds(call, device) / 1000, 2) for name, call in calls.items()}


def explaining(device: torch.device, count: int) -> list[Row]:
    def work() -> Row:
        train, test = load_small_photos(PHOTOS)
        spaced = torch.linspace(0, len(train.labels) - 1, count).long()
        photos, image = TensorDataset(*train.batch(spaced)), test.batch(torch.arange(1))[0]
        net, made = AlphaNet.from_timm(RESNET, 10, alpha=None, stage=-2).to(device), []
        with tempfile.TemporaryDirectory() as folder:
            steps = {
                "fit": lambda: made.append(Explainer.fit(net, photos, progress=False)),
                "explain, with reasons": lambda: made[0].explain(image).reasons,
                "removal": lambda: made[0].removal(image),
                "cues": lambda: made[0].cues(),
                "near_duplicates": lambda: near_duplicates(made[0]),
                "wrong_labels, given the copies": lambda: wrong_labels(made[0], groups=spaced),
                "report": lambda: made[0].report(f"{folder}/report.html", progress=False),
            }
            seconds = seconds_of(steps, device)
            return seconds | {"page (MB)": Path(folder, "report.html").stat().st_size / 1e6}

    row, resident = benchmark.in_new_process(work)
    return [{"measures": row | {"memory (GiB)": resident}}]


def table_of(rows: pd.DataFrame, index: str) -> pd.DataFrame:
    headings = [f"{value:,} {index}" for value in rows[index]]
    return pd.DataFrame([*rows.measures], headings).T.round(2)


explained = measured(explaining, zip(sized([100], [5000, 50000])), "photos")
say("In seconds, unless a row says otherwise:")
by_step = table_of(explained, "photos")
by_step = by_step.rename({"wrong_labels, given the copies": "wrong_labels, after near_duplicates"})
show_table(study, by_step, "speed_explainer")

# %% [markdown]
# `removal` is faster on the larger set because it changes method. It inverts the Hessian of the
# last layer's loss while that is cheap, and beyond that only one class's block. The next table
# times it on 50,000 random vectors of 512 features, in seconds. A second call reuses the inverse.


# %% tags=["folded"]
def removing(device: torch.device, count: int, size: int, classes: int) -> list[Row]:
    labels = torch.arange(count) % classes
    features = torch.randn(count, size) + 0.15 * torch.randn(classes, size)[labels]
    data = TensorDataset(features[:, :, None, None], labels)
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(size, classes)).to(device)
    fit, made = partial(Explainer.fit, refit=True, l2=1e-2, normalize=(0, 1), progress=False), []
    measures = seconds_of({"fit": lambda: made.append(fit(net, data))}, device)
    with benchmark.added_gigabytes() as added:
        first = partial(made[0].removal, data[0][0], target=0, versus=1)
        measures |= seconds_of({"removal": first, "removal again": first}, device)
    return [{"measures": measures | {"memory that it adds (GB)": added()}}]


def removal_alone(device: torch.device, *case: int) -> list[Row]:
    return benchmark.in_new_process(partial(removing, device, *case))[0]


removal_cases = sized([(100, 8, 2)], [(50000, 512, 10), (50000, 512, 200)])
removed = measured(removal_alone, removal_cases, "photos features classes")
# Under `make bench` it reuses the blocks that `fit` freed, so its added memory says nothing.
show_table(study, table_of(removed, "classes").drop("memory that it adds (GB)"), "speed_removal")

# %% [markdown]
# Last, we time [the report on a folder](13_your_images.ipynb), from reading the files to writing
# the page. It α-pools a whole ResNet-18 into 8,192 features.


# %% tags=["folded"]
def reporting(device: torch.device, count: int) -> list[Row]:
    train, _ = load_small_photos(PHOTOS)
    with tempfile.TemporaryDirectory() as folder:
        photos, output = Path(folder, "photos"), Path(folder, "output")
        for index in torch.linspace(0, len(train.labels) - 1, count).long().tolist():
            (place := photos / f"class {train.labels[index]}").mkdir(parents=True, exist_ok=True)
            to_pil_image(train.pixels[index]).save(place / f"{index}.png")

        def work() -> None:
            options = {"backbone": RESNET, "size": 32, "device": device, "progress": False}
            examine(photos, output, **options).save(report=True)

        measures, resident = benchmark.in_new_process(lambda: seconds_of({"seconds": work}, device))
        page = (output / "report.html").stat().st_size / 1e6
    return [{"measures": measures | {"memory (GiB)": resident, "page (MB)": page}}]


reported = measured(reporting, zip(sized([60], [5000, 20000])), "photos")
show_table(study, table_of(reported, "photos"), "speed_report")

# %% tags=["folded"]
checked = committed_runs(study.name, "gpu_check")
if len(checked):
    say("`make gpu-check` measured these. A ratio is to the first operator of its case.")
    show_table(study, checked.set_index(["machine", "case", "method"])[["ms", "ratio"]])
elif "cuda" not in {*large.on, *committed_runs(study.name, "large_input").get("on", [])}:
    say("**No GPU has been measured.** On one, `make gpu-check` times the operators.")

# %% [markdown]
# ## To try
#
# - Run `make bench` on your own processor. With AVX2 the kernels rank 8 channels at a time, and
#   with AVX-512 they rank 16.
# - Add your own network to `NETS`, and set `retrain`.
