# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Can α-pooling replace the fully connected layers?
#
# Older networks such as VGG end in two large fully connected layers.
# [α-pooling](05_alpha_pooling.ipynb) offers a far smaller *head*. For each pair of channels $a$ and
# $b$, it averages $y_a^{\alpha - 1} y_b$ over the last map, and it learns α. Simon et al. train a
# VGG-M on ImageNet from scratch with either head. In their Fig. 5, α-pooling learns faster, ends
# 1.1 points higher, and takes little more time. We repeat that with a small network on **CIFAR-10
# instead of ImageNet**, and also train bilinear pooling, which is α fixed at 2. For that, the paper
# quotes Lin and Maji's result.
#
# In short: it can replace them, with a fifth of the network's parameters, but it is no more
# accurate here. All three networks end level if we clip the gradient. Without clipping, both
# pooling networks train badly in our recipe. We ran one seed, so we cannot tell which learns
# faster.
#
# With the stored results this notebook redraws in seconds, and needs no data. [How to read these
# notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run
seeds = None  # None: the profile's number

# %% tags=["folded"]
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lab.data import cifar
from lab.data.augment import MirroredAndCropped, mirrored_and_shifted
from lab.data.batches import batches
from lab.data.tasks import Task
from lab.runs import distributed
from lab.runs.outcomes import pack, unpack
from lab.runs.study import Study
from lab.runs.sweep import committed_runs, sweep
from lab.runs.training import Job, Row, mixed_precision, train
from lab.show import style
from lab.show.claims import Claims, Setting
from lab.show.display import say, show_figure, show_paper_runs, show_table
from lab.show.stats import Estimate, crossed, estimate
from orderless import AlphaNet, param_groups

study = Study("11_from_scratch", profile, device, retrain, executor, threads, seeds=seeds)

# %% [markdown]
# ## The network
#
# VGG-M has five convolutions, with max pools after the first two, and here batch norm after each.
# For 32-pixel images we keep that plan, with fewer filters and smaller strides, so that the head
# sees 6×6 locations where the original has 13×13.


# %%
@dataclass(frozen=True)
class Run:
    method: str = "α-pooling"
    seed: int = 0
    data: str = study.pick(quick="mnist-sample", standard="cifar-10", paper="imagenet")
    classes: int = study.pick(quick=10, standard=10, paper=1000)
    side: int = study.pick(quick=32, standard=32, paper=224)
    hidden: int = study.pick(quick=64, standard=512, paper=4096)
    dim: int = study.pick(quick=128, standard=1024, paper=8096)
    epochs: int = study.pick(quick=2, standard=20, paper=60)
    batch_size: int = study.pick(quick=50, standard=128, paper=256)  # over all processes
    lr: float = 0.025
    last_lr: float = study.pick(quick=2.5e-3, standard=2.5e-3, paper=2.5e-4)
    weight_decay: float = 5e-4
    clip: float | None = study.pick(quick=1.0, standard=1.0, paper=None)  # the gradient's norm


def convolutions(run: Run) -> nn.Sequential:
    def block(*shape: int) -> list[nn.Module]:
        return [nn.Conv2d(*shape, bias=False), nn.BatchNorm2d(shape[1]), nn.ReLU(inplace=True)]

    if run.side == 32:  # 32 -> 16 -> 8 -> 8 -> 6 pixels
        first = [*block(3, 24, 5, 2, 2), nn.MaxPool2d(3, 2, 1)]
        second, channels = [*block(24, 48, 3, 1, 1), nn.MaxPool2d(3, 1)], (48, 64)
    else:  # 224 -> 109 -> 54 -> 26 -> 13 pixels
        first = [*block(3, 96, 7, 2), nn.MaxPool2d(3, 2)]
        second, channels = (
            [*block(96, 256, 5, 2, 1), nn.MaxPool2d(3, 2, ceil_mode=True)],
            (256, 512),
        )
    before, width = channels
    rest = [layer for each in (before, width, width) for layer in block(each, width, 3, 1, 1)]
    return nn.Sequential(*first, *second, *rest)


# %% [markdown]
# Three heads go on top. VGG-M's own pools once more, and has two fully connected layers with batch
# norm and dropout. The α-pooling head starts at α=1.5, compresses its pooled matrix by a random
# sketch, and has batch norm and dropout too. The bilinear head is the same, with α fixed at 2.


# %%
def network(run: Run) -> nn.Module:
    body = convolutions(run)
    channels = body[-2].num_features
    if run.method != "fully connected":
        alpha = {"bilinear": {"alpha": 2.0, "learn": False}, "α-pooling": {"alpha": 1.5}}[
            run.method
        ]
        head = {"dim": run.dim, "norm": "batch", "dropout": 0.5, "seed": run.seed}
        return AlphaNet(body, channels, run.classes, **alpha, **head)
    layers = [nn.MaxPool2d(3, 2, ceil_mode=True), nn.Flatten()]
    for features in (channels * (3 if run.side == 32 else 6) ** 2, run.hidden):
        layers += [nn.Linear(features, run.hidden, bias=False), nn.BatchNorm1d(run.hidden)]
        layers += [nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(body, *layers, nn.Linear(run.hidden, run.classes))


METHODS = ["fully connected", "bilinear", "α-pooling"]
sizes = {method: sum(p.numel() for p in network(Run(method)).parameters()) for method in METHODS}
say("Parameters: " + ", ".join(f"{method} {size:,}" for method, size in sizes.items()) + ".")

# %% [markdown]
# ## The recipe
#
# The paper gives a rate of 0.025 that decays exponentially, and a batch of 256. The rest is ours,
# and the same for all heads:
#
# - momentum 0.9, a weight decay of 5e-4, the final rate and the number of epochs;
# - mirrored and shifted images, and on ImageNet random crops;
# - on CIFAR-10, batches of 128, and a gradient whose norm is clipped at 1.
#
# Without that clipping the rate is too much for both pooled heads of our small network: their loss
# in the first epoch is above that of guessing, and α runs away, as [the unclipped
# runs](#Without-clipping) show. Clipping is the one choice that we tuned, and we looked only at the
# training loss for it.


# %%
def load(run: Run) -> tuple[Any, Any, int]:
    """The training set, the held-out set, and the training set's size."""
    if run.data == "imagenet":
        photos, held_out = Task(run.data, run.side).load()
        return MirroredAndCropped(photos), held_out, len(photos)
    photos, held_out = cifar.load_small_photos(run.data)
    return photos, held_out, len(photos.labels)


def sgd(run: Run, net: nn.Module) -> torch.optim.SGD:
    groups = param_groups(net, lr=run.lr, weight_decay=run.weight_decay)
    optimiser = torch.optim.SGD(groups, momentum=0.9, fused=True)

    def clip(*_: Any) -> None:
        nn.utils.clip_grad_norm_(net.parameters(), run.clip)

    if run.clip:
        optimiser.register_step_pre_hook(clip)
    return optimiser


def loss_of(net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    with mixed_precision(images.device, cpu_too=True):
        return F.cross_entropy(net(images), labels)


# %% [markdown]
# ImageNet needs several GPUs. Under `torchrun`, every process draws the same batches and takes its
# `share` of each, and `replicated` wraps the network in `DistributedDataParallel`. In one process
# both do nothing. On one machine with eight GPUs:
#
# ```sh
# torchrun --nproc-per-node 8 -m orderless.lab.script notebooks/11_from_scratch.py profile=paper
# ```
#
# If the processes disagreed on the sketch's random numbers, its hashes, or on α, they would average
# the gradients of different networks. So each evaluation records both, from every process.


# %%
def pool_state(net: nn.Module) -> Row:
    if not isinstance(net, AlphaNet):
        return {}
    fingerprint = hash(tuple((net.pool.signs * (net.pool.hashes + 1)).flatten().tolist()))
    alphas, hashes = map(distributed.gathered, (net.pool.alpha.item(), f"{fingerprint:x}"))
    return {"alpha": alphas[0], "alphas": alphas, "hashes": hashes}


def marks(net: nn.Module, held_out: Any, device: torch.device) -> Tensor:
    """Whether each held-out image is classified rightly."""
    everything = torch.arange(len(held_out.labels))
    own, right = distributed.share(everything), torch.zeros_like(everything, dtype=torch.bool)
    with mixed_precision(device, cpu_too=True):
        found = [net(x).argmax(1) == y for x, y in batches(held_out, own.split(250), device)]
    for indices, values in distributed.gathered((own, torch.cat(found).cpu())):
        right[indices] = values
    return right


EARLY = max(1, Run.epochs // 4)  # where we ask which head learns faster


def fit(run: Run, job: Job) -> list[Row]:
    net = network(run).to(job.device, memory_format=torch.channels_last)
    together, optimiser = distributed.replicated(net), sgd(run, net)
    photos, held_out, count = load(run)
    per_epoch = max(1, count // run.batch_size)
    decay = torch.optim.lr_scheduler.StepLR(
        optimiser, per_epoch, (run.last_lr / run.lr) ** (1 / (run.epochs - 1))
    )

    def losses(epoch: int) -> Iterator[Tensor]:
        order = torch.randperm(count).split(run.batch_size)[:per_epoch]
        torch.manual_seed(torch.initial_seed() + 1 + distributed.rank())  # its own dropout
        for images, labels in batches(photos, [*map(distributed.share, order)], job.device):
            yield loss_of(together, mirrored_and_shifted(images), labels)

    def evaluate(epoch: int) -> Row:
        right = marks(net, held_out, job.device)
        each = {"marks": pack(right)} if epoch in (EARLY, run.epochs) else {}
        return {"accuracy": round(100 * right.double().mean().item(), 3), **pool_state(net), **each}

    schedule = {"epochs": run.epochs, "scheduler": decay}
    return train(job, net, optimiser, losses=losses, evaluate=evaluate, **schedule)


# %%
count = study.knob("seeds", quick=1, standard=1, paper=1)
runs = [Run(method, seed) for seed in range(count) for method in METHODS]
main = sweep(study, "main", runs, network, fit)
pooled = main[(main.method != "fully connected") & ~main.diverged]
assert all(len({*row.alphas}) == len({*row.hashes}) == 1 for row in pooled.itertuples())

# %% [markdown]
# ## The time of a step
#
# We time the three networks in turn, round after round, on one batch of noise: forward, backward
# and the optimiser's update. Loading images is left out, since it is the same for all.


# %% tags=["folded"]
def time_steps(run: Run, job: Job) -> list[Row]:
    shape = (min(load(run)[2], run.batch_size) // distributed.size(), 3, run.side, run.side)
    images = torch.rand(shape).to(job.device, memory_format=torch.channels_last)
    labels = torch.randint(run.classes, shape[:1], device=job.device)
    nets = {m: network(Run(m)).to(job.device, memory_format=torch.channels_last) for m in METHODS}
    optimisers, rows = {method: sgd(run, net) for method, net in nets.items()}, []
    for _ in range(WARM_UP + ROUNDS):
        for method, net in nets.items():
            start = time.perf_counter()
            loss_of(net, images, labels).backward()
            optimisers[method].step()
            next(net.parameters()).sum().item()  # waits for a GPU
            rows.append({"method": method, "ms": round(1000 * (time.perf_counter() - start), 2)})
            optimisers[method].zero_grad()
    return rows[WARM_UP * len(METHODS) :]


WARM_UP, ROUNDS = study.pick(quick=(1, 2), standard=(5, 50), paper=(2, 10))
timings = sweep(
    study, "timing", [Run("all")], lambda _: [network(Run(m)) for m in METHODS], time_steps
)
step_ms = timings.groupby("method").ms.median()

# %% [markdown]
# ## Fig. 5
#
# Each ± is a 95% interval over the held-out images. Differences are paired, image by image.

# %% tags=["folded"]
PAPER = {"fully connected": 63.1, "bilinear": 63.4, "α-pooling": 64.2}


def scores(results: pd.DataFrame, method: str) -> np.ndarray:
    """(seed, image): 100 where the last decision is right, else 0."""
    last = results[(results.method == method) & (results.epoch == results.epoch.max())]
    return 100 * unpack(last.sort_values("seed").marks)


def lead(results: pd.DataFrame, method: str, over: str = "fully connected") -> Estimate:
    return crossed(scores(results, method) - scores(results, over))


def summary(results: pd.DataFrame) -> pd.DataFrame:
    rows = {
        method: {
            "accuracy (%)": f"{crossed(scores(results, method))}",
            "minus fully connected": f"{lead(results, method):+}" if method != METHODS[0] else "",
            "paper, ImageNet (%)": PAPER[method],
        }
        for method in METHODS
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("head")


baseline = crossed(scores(main, "fully connected"))
assert baseline.mean >= 75 or profile != "standard"
cost = {"step (ms)": step_ms.round(1), "parameters": pd.Series(sizes)}
show_table(study, summary(main).assign(**cost), "alpha_fig5_table")

# %% tags=["folded"]
fig5, (curves, ends) = style.subplots(1, 2, size=(10, 4.3), width_ratios=[3, 2])
style.curves(curves, main[main.epoch <= 20], "epoch", "accuracy", marker=".")
curves.set(xlabel="epoch", ylabel="held-out accuracy (%)", title="Accuracy over training")
curves.legend()
for method in METHODS[1:]:
    point, colour = lead(main, method), style.colour(method)
    ends.errorbar(method, point.mean, point.margin, fmt="o", color=colour)
    ends.plot(method, PAPER[method] - PAPER["fully connected"], color=colour, **style.PAPER_MARK)
ends.axhline(0, color=style.INK)
ends.margins(x=0.5, y=0.25)
ends.set(xlabel="head", ylabel="minus fully connected (points)", title="Final lead")
curves.locator_params(axis="x", integer=True, steps=[1, 2, 5, 10])
stand_in = "A scaled-down VGG-M in place of the paper's on ImageNet" if Run.side == 32 else "VGG-M"
data = {**cifar.DESCRIPTIONS, "imagenet": "ImageNet (ILSVRC 2012)"}[Run.data]
spread = (
    f"Seeds: {count}. On the right, dots are ours, with 95% intervals, and diamonds the paper's."
)
show_figure(study, fig5, "alpha_fig5", f"{data}, {Run.side} pixels. {stand_in}. {spread}")
learned = pooled[pooled.method == "α-pooling"].alpha.iloc[-1]
say(f"α starts at {network(Run()).pool.initial_alpha:g}, and ends at {learned:.2f}.")

# %% [markdown]
# ## Without clipping
#
# We now drop the clipping, and change nothing else. Guessing among ten classes has a loss of 2.3,
# and both pooling heads start above that. The paper states no momentum, and ours of 0.9 makes the
# steps larger, so its own recipe may well be stable.

# %%
unclipped = sweep(study, "unclipped", [Run(method, clip=None) for method in METHODS], network, fit)
first, last = (unclipped[unclipped.epoch == e].set_index("method") for e in (1, Run.epochs))
course = {
    "loss in epoch 1": first.loss,
    "α after it": first.alpha,
    "final α": last.alpha,
    "final accuracy (%)": last.accuracy,
}
show_table(study, pd.DataFrame(course).round(2).astype(object).fillna(""), "alpha_fig5_unclipped")

# %% tags=["folded"]
show_paper_runs(study, "main", summary)

# %% [markdown]
# ## What held
#
# α-pooling matches the fully connected layers with far fewer weights, and a step takes hardly
# longer. We do not see the paper's gain in accuracy, and here α needs a clipped gradient to stay in
# a sensible range. With one seed, **our intervals cover the choice of test images alone**, not the
# luck of training. That luck is largest early on, where the curves keep crossing.

# %% [markdown]
# ## To try
#
# - Lower `dropout` in `network`. A head with so few weights may not need it.
# - Pass `-p seeds 3`, and see how much of each difference is luck.

# %% [markdown]
# ## Appendix: the paper's claims, one by one
#
# We judge the speed of learning a quarter of the way through training. The last row counts every
# run that learns α, here and in notebooks [05](05_alpha_pooling.ipynb) and
# [10](10_fine_tuning.ipynb). We call a run stable if its α ends between 0.5 and 4.

# %% tags=["folded"]
claims, LEAD = Claims(study), "α-pooling's lead, in points"
scale = f"{Run.data}, {'a small ' * (Run.side == 32)}VGG-M, seeds: {count}"
clipped = Setting(scale + ", clipped gradient" * bool(Run.clip), papers_own=Run.data == "imagenet")
FIG_5 = "higher", clipped, "alpha_fig5.png"
for rival in METHODS[:2]:
    says, found = f"From scratch, α-pooling beats the {rival} head", lead(main, "α-pooling", rival)
    test = {"claimed": PAPER["α-pooling"] - PAPER[rival]}
    claims.add("Alpha Fig. 5", says, LEAD, found, *FIG_5, **test)
early = [scores(main[main.epoch <= EARLY], method).mean(1) for method in METHODS]
found, what = estimate(early[-1] - early[0]), f"its lead after epoch {EARLY}"
claims.add("Alpha Fig. 5", "It learns faster than the fully connected head", what, found, *FIG_5)
says, where = (
    "It beats the fully connected head, tested without our clipping",
    clipped._replace(scale=scale),
)
found, test = lead(unclipped, "α-pooling"), {"claimed": PAPER["α-pooling"] - PAPER[METHODS[0]]}
claims.add("Alpha Fig. 5", says, LEAD, found, "higher", where, "alpha_fig5_unclipped.csv", **test)
ms = timings.groupby("method").ms.apply(np.array)
found, what = (
    estimate(ms["α-pooling"] / ms[METHODS[0]]),
    "a step's time, divided by the fully connected network's",
)
claims.add("Alpha Fig. 5", "It costs little more", what, found, "lower", *FIG_5[1:], bound=1.25)

elsewhere = [("05_alpha_pooling", "learning"), ("10_fine_tuning", "main")]
learners = [main, unclipped, *(committed_runs(*each) for each in elsewhere)]
final = pd.concat(  # a run's last row is the one before its epoch starts again
    each[each.epoch.diff(-1).fillna(1) > 0].query(
        "method == 'α-pooling'" if "method" in each else "epoch > 0"
    )
    for each in learners
    if len(each)
).alpha
strayed = Estimate(float((~final.between(0.5, 4)).sum()), margin=0, size=len(final), missing=0)
says, what = "Learning α is stable", f"runs, of {len(final)}, whose α ends out of range"
where = Setting("Every run that learns α"), "alpha_learning.png"
claims.add("Alpha, section 3", says, what, strayed, "lower", *where, bound=0.5)
claims.show()
