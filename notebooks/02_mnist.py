# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Does rank pooling help on MNIST?
#
# Max pooling passes on the largest value of each window. [Rank pooling](01_rank_pooling.ipynb)
# passes on the k-th largest, which is the **k-th max**, or a learned weighted mean of the four
# largest, which is **sorted pooling**. In *Sorted Pooling in Convolutional Networks for One-shot
# Learning*, Horváth reports that a small network learns digits faster with the k-th max, and faster
# still with sorted pooling. We repeat his MNIST experiments; figure and table numbers are his.
#
# In short: we do not find his gains, once our max-pooling network is as accurate as his. The k-th
# max learns no faster, and at k=4 clearly slower. Most variants of sorted pooling lead after the
# first epoch, though by less than he reports, and none ends clearly ahead. Sorted pooling does help
# when there are only ten training images of each digit.
#
# With the stored results this notebook redraws in seconds, and needs no data. [How to read these
# notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run
seeds = None  # None: the profile's number, which differs between experiments

# %% tags=["folded"]
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lab.data.mnist import DESCRIPTIONS, load_digits
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row, error_percent, mixed_precision, train
from lab.show import style
from lab.show.claims import Claims, Setting
from lab.show.display import say, show_figure, show_paper_runs, show_table
from lab.show.stats import Estimate, direction, estimate, paired
from orderless import KthMaxPool2d, SortedPool2d, param_groups

study = Study("02_mnist", profile, device, retrain, executor, threads, seeds=seeds)

# %% [markdown]
# ## What is an epoch?
#
# The paper names no optimiser, batch size or epoch length. Its max-pooling network still gets 30%
# of the test digits wrong after one "epoch", which is far too many for a whole pass over MNIST.
# Public code that appears to be the author's
# ([horan85/sortedpooling](https://github.com/horan85/sortedpooling)) takes 1,000 Adam steps at rate
# $10^{-4}$ with batches of 4, and evaluates every 100. So we read an **epoch as 100 steps of 4
# images**. [The last experiment](#Ten-true-epochs) uses whole passes.
#
# These settings go into a `Run`, which describes one training run.


# %%
@dataclass(frozen=True)
class Run:
    method: str = "max"
    seed: int = 0
    data: str = study.pick(quick="mnist-sample", standard="mnist", paper="mnist")
    per_class: int | None = None  # None: all training images
    variant: str = "text"
    batch_size: int = 4
    lr: float = 1e-4
    steps_per_epoch: int | None = study.pick(quick=3, standard=100, paper=100)  # None: a true pass
    evaluate_at: tuple[int, ...] = (1, 3, 10)


# %% [markdown]
# ## Two networks
#
# The paper's text describes three 3×3 convolutions with 8, 32 and 64 filters, each followed by a
# 3×3 pool of stride 2, then one linear layer. It adds that batch norm, dropout and SELU were
# present, but not where. We pad the convolutions and not the pools, so that every window has nine
# real values, and drop half of the 256 features before the last layer. None of this is tuned.
#
# Sorted pooling has a weight for each of the four ranks. The paper offers two ways to start them:
# *uniform*, where all are equal, and *exponential*, where they fall with the rank.


# %%
def pool(method: str, channels: int, stride: int) -> nn.Module:
    if method.startswith("k="):
        return KthMaxPool2d(3, stride, k=int(method[2:]))
    return {
        "max": nn.MaxPool2d(3, stride),
        "average": nn.AvgPool2d(3, stride),
        "sorted": SortedPool2d(channels, 3, stride, ranks=4),
        "sorted, exponential": SortedPool2d(channels, 3, stride, ranks=4, init="exponential"),
    }[method.removesuffix(", fast")]


def text_network(method: str) -> nn.Sequential:
    """The network that the paper's text describes, with this pooling."""
    layers = []
    for before, after in [(1, 8), (8, 32), (32, 64)]:  # 28 -> 13 -> 6 -> 2 pixels
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
        pooling = pool(method, after, stride=2)
        if method == "max" or method.startswith("k="):
            # SELU keeps order, so pooling first gives the same result with less work.
            layers += [pooling, nn.SELU()]
        else:
            layers += [nn.SELU(), pooling]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.5), nn.Linear(64 * 2 * 2, 10))


# %% [markdown]
# The public code's network is not the text's. It pools at stride 1, uses ReLU, and has no padding,
# batch norm or dropout. It starts as TensorFlow does, with Glorot's weights and zero biases.


# %%
def public_network(method: str) -> nn.Sequential:
    """The network of the public code, with this pooling."""
    layers = []
    for before, after in [(1, 8), (8, 32), (32, 64)]:  # 28 -> 24 -> 20 -> 16 pixels
        layers += [nn.Conv2d(before, after, 3), nn.ReLU(), pool(method, after, stride=1)]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 16 * 16, 10))
    for layer in net:
        if isinstance(layer, nn.Conv2d | nn.Linear):  # TensorFlow's start, not PyTorch's
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return net


def network(run: Run) -> nn.Sequential:
    builders = {"text": text_network, "public": public_network}
    return builders[run.variant](run.method)


network(Run("sorted", variant="public"))

# %% [markdown]
# ## The recipe
#
# A seed fixes the initial weights, the order of the images and the dropout masks. These are the
# same for every pool, so we can compare them **seed by seed**. Training error is measured like test
# error, on up to 1,000 images that the run has just trained on.
#
# Adam moves a parameter by at most about its rate in a step. In 1,000 steps at the network's rate,
# the rank weights can therefore hardly leave their start. So we add variants, marked *fast*, that
# give them a higher learning rate.

# %%
FAST_RATE = 0.03


def adam(run: Run, net: nn.Module) -> torch.optim.Adam:
    groups = param_groups(net, lr=run.lr, weight_decay=0)
    if run.method.endswith(", fast"):
        _, rank_logits = groups
        rank_logits["lr"] = FAST_RATE
    return torch.optim.Adam(groups, fused=True)


def rank_logits_of(net: nn.Module) -> list[Tensor]:
    return [layer.logits for layer in net.modules() if isinstance(layer, SortedPool2d)]


def rank_weights(net: nn.Module) -> Tensor:
    """(channels of all sorted pools, ranks)."""
    return torch.cat(rank_logits_of(net)).detach().softmax(1)


# %%
def fit(run: Run, job: Job) -> list[Row]:
    """A row for each epoch in `run.evaluate_at`, with the training and test error in percent."""
    net = network(run).to(job.device, memory_format=torch.channels_last)
    optimiser = adam(run, net)
    start = rank_weights(net) if rank_logits_of(net) else None
    digits = load_digits(run.data).train.to(job.device)
    test = load_digits(run.data).test.to(job.device)
    if run.per_class:
        digits = digits.per_class(run.per_class, run.seed)

    count = len(digits.labels)
    epochs = max(run.evaluate_at)
    images_per_epoch = run.steps_per_epoch * run.batch_size if run.steps_per_epoch else count
    passes = epochs * images_per_epoch // count + 1
    order = torch.cat([torch.randperm(count) for _ in range(passes)])

    def losses(epoch: int) -> Iterator[Tensor]:
        end = epoch * images_per_epoch
        for batch in order[end - images_per_epoch : end].split(run.batch_size):
            images, labels = digits.batch(batch)
            with mixed_precision(job.device):
                loss = nn.functional.cross_entropy(net(images), labels)
            yield loss

    def evaluate(epoch: int) -> Row:
        seen = order[: epoch * images_per_epoch]
        recent = digits.select(seen[-1000:].unique())
        row = {"train_error": error_percent(net, recent), "test_error": error_percent(net, test)}
        if start is not None:  # the share of a channel's weight that has gone to other ranks
            row["moved"] = round((rank_weights(net) - start).abs().sum(1).mean().item() / 2, 4)
        return row

    return train(
        job,
        net,
        optimiser,
        epochs=epochs,
        losses=losses,
        evaluate=evaluate,
        evaluate_at=run.evaluate_at,
    )


def experiment(name: str, recipes: list[Run], methods: Iterable[str], seeds: int) -> pd.DataFrame:
    variations = [{"seed": seed, "method": method} for seed in range(seeds) for method in methods]
    runs = [replace(recipe, **variation) for variation in variations for recipe in recipes]
    return sweep(study, name, runs, network, fit)


# %% [markdown]
# ## A baseline like the paper's
#
# A gain over a weak baseline would say little, so our max-pooling network should make about as many
# errors as the paper's. Here are the paper's test errors in percent, after 1, 3 and 10 epochs. Its
# two tables disagree about max pooling after ten: 6.1% and 8.1%.

# %%
PAPER_TABLE_1 = pd.DataFrame(
    {
        "max": [30.2, 12.4, 6.1],
        "k=2": [26.3, 10.5, 6.3],
        "k=3": [24.6, 9.5, 6.3],
        "k=4": [22.8, 9.3, 7.0],
    },
    index=[1, 3, 10],
)
PAPER_TABLE_2 = pd.DataFrame({"max": [30.2, 12.4, 8.1], "sorted": [22.5, 8.1, 5.8]}, [1, 3, 10])

# %% [markdown]
# The learning rate decides how fast the error falls, and the paper does not give it. We try several
# on 10,000 held-out training digits, with max pooling alone. For each network we keep the rate
# whose three errors come closest to Table 1's. The last column is the typical factor between our
# errors and the paper's, so 1 would be a perfect match.

# %% tags=["folded"]
NETWORKS = {"text": "the text's network", "public": "the public code's network"}
GRID = [5e-3, 3e-3, 2e-3, 1e-3, 5e-4, 3e-4, 2e-4, 1e-4, 5e-5]
RATES = study.pick(quick=GRID[:2], standard=GRID, paper=GRID)
VALIDATION = study.pick(quick=Run.data, standard="mnist-validation", paper="mnist-validation")
candidates = [Run(data=VALIDATION, variant=each, lr=lr) for each in NETWORKS for lr in RATES]
trials = experiment("rates", candidates, ["max"], study.pick(quick=1, standard=4, paper=4))

held_out = trials.pivot_table("test_error", ["variant", "lr"], "epoch")
distance = np.exp(np.log(held_out / PAPER_TABLE_1["max"]).abs().mean(axis=1))
RATE = {variant: float(distance[variant].idxmin()) for variant in NETWORKS}
by_rate = held_out.add_prefix("error after epoch ").round(1).assign(ratio=distance.round(2))
show_table(study, by_rate.rename_axis(columns=None), "sorted_mnist_rates")
for variant, name in NETWORKS.items():
    at_an_end = ", which is an end of the grid" if RATE[variant] in (GRID[0], GRID[-1]) else ""
    say(f"For {name} the rate is {RATE[variant]:g}{at_an_end}.")

# %% [markdown]
# Now the main experiment. We fixed beforehand which variant would decide the verdict: the network
# that the paper describes, with the uniform start and one learning rate for all weights. The other
# variants show how far that verdict carries. First come the baselines, on the test digits and with
# more seeds. A ± is a 95% interval.

# %%
METHODS = ["max", "k=2", "k=3", "k=4", "sorted"]
SORTED = ["sorted", "sorted, exponential", "sorted, fast", "sorted, exponential, fast"]
main_seeds = study.knob("seeds", quick=2, standard=20, paper=50)
described = Run(lr=RATE["text"], evaluate_at=tuple(range(1, 11)))
published = Run(variant="public", lr=RATE["public"], evaluate_at=(1, 2, 3, 5, 7, 10))
text = experiment("main", [described], METHODS + SORTED[1:], main_seeds)
public = experiment("public", [published], METHODS + SORTED[1:], main_seeds)
RESULTS = {"text": text, "public": public}


# %% tags=["folded"]
def max_error(runs: pd.DataFrame, epoch: int = 10) -> Estimate:
    return estimate(runs[(runs.method == "max") & (runs.epoch == epoch)].test_error)


baselines = {
    NETWORKS[variant]: {epoch: f"{max_error(runs, epoch)}" for epoch in PAPER_TABLE_1.index}
    for variant, runs in RESULTS.items()
}
by_epoch = pd.DataFrame(baselines).assign(**{"the paper's Table 1": PAPER_TABLE_1["max"]})
show_table(study, by_epoch.rename_axis(index="epoch", columns="max pooling's test error (%)"))

# %% [markdown]
# ## The k-th max, for k from 1 to 4 (Fig. 2)
#
# In the paper, a larger k makes fewer errors in the early epochs; its values are the diamonds on
# the left. In our runs k=2 starts level with max pooling, and k=4 far behind.


# %% tags=["folded"]
def footer(seeds: int, recipe: str) -> str:
    return f"{DESCRIPTIONS[Run.data]}. {recipe} Means and 95% intervals over {seeds} seeds."


def gap(runs: pd.DataFrame, baseline: str = "max") -> pd.DataFrame:
    """Add each run's test error minus that of the baseline with the same seed and setting."""
    same = ["seed", "epoch", "per_class"]
    base = runs[runs.method == baseline][[*same, "test_error"]]
    both = runs[runs.method != baseline].merge(base, on=same, suffixes=("", "_baseline"))
    return both.assign(gap=both.test_error - both.test_error_baseline)


STEPS = f"{Run.steps_per_epoch} Adam steps of {Run.batch_size} images"
SHORT_EPOCHS = f"The text's network. An epoch is {STEPS}."
GAP_LABEL = "test error minus max pooling's (points)"

# %% tags=["folded"]
fig2, (errors, gaps) = style.subplots(1, 2, size=(10, 4.2))
kth = text[~text.method.isin(SORTED)]
style.curves(errors, kth, "epoch", "test_error", marker=".")
for method, values in PAPER_TABLE_1.items():
    errors.plot(values, color=style.colour(method), **style.PAPER_MARK)
errors.plot([], [], color=style.GREY, label="the paper's test error", **style.PAPER_MARK)
errors.set(xlabel="epoch", ylabel="test error (%)", ylim=(0, None), title="Error over training")
errors.legend()
style.curves(gaps, gap(kth), "epoch", "gap", marker=".")
gaps.axhline(0, color=style.INK)
gaps.set(xlabel="epoch", ylabel=GAP_LABEL, title="Paired by seed: below zero beats max pooling")
show_figure(study, fig2, "sorted_fig2", footer(main_seeds, SHORT_EPOCHS))

# %% [markdown]
# ## Tables 1 and 2
#
# Test error in percent, with 95% intervals over seeds. The difference from max pooling is paired.
# The test digits are the same in every run, so the intervals cover training noise alone.


# %% tags=["folded"]
def difference(runs: pd.DataFrame, method: str, epoch: int, metric: str = "test_error") -> Estimate:
    return paired(runs[runs.epoch == epoch], metric, method, "max")


def error_table(runs: pd.DataFrame, paper: pd.DataFrame | None = None) -> pd.DataFrame:
    rows = {}
    for method in runs.method.unique() if paper is None else paper.columns:
        for epoch in (1, 3, 10):
            at = runs[runs.epoch == epoch]
            found = difference(runs, method, epoch)
            rows[method, epoch] = {
                "ours": f"{estimate(at[at.method == method].test_error):.2f}",
                "ours minus max": "" if method == "max" else f"{found:+.2f}",
            }
            if paper is not None:
                claimed = paper.loc[epoch, method] - paper.loc[epoch, "max"]
                rows[method, epoch]["paper"] = paper.loc[epoch, method]
                rows[method, epoch]["paper minus max"] = f"{claimed:+.1f}" if claimed else ""
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["method", "epoch"])


show_table(study, error_table(text, PAPER_TABLE_1), "sorted_table1")

# %% tags=["folded"]
show_table(study, error_table(text, PAPER_TABLE_2), "sorted_table2_mnist")


# %% tags=["folded"]
def against_max(runs: pd.DataFrame, method: str, epoch: int) -> str:
    found = difference(runs, method, epoch)
    return f"{direction(found)} than max pooling's ({found:+.2f} points)"


say(
    f"After ten epochs, sorted pooling's error is {against_max(text, 'sorted', 10)}. The paper's "
    "gain of 2.3 points is measured from Table 2's baseline. From Table 1's, which is the one that "
    "we matched, it would be 0.3: too small for our runs to see."
)

# %% [markdown]
# ## Do other variants of sorted pooling do better?
#
# We try both starts, each with the usual and the fast rate, in both networks. Each run is compared
# with max pooling on the same seed.

# %% tags=["folded"]
variants_figure, panels = style.subplots(1, 2, size=(10, 3.4), sharex=True, sharey=True)
claimed_gap = PAPER_TABLE_2.loc[10, "sorted"] - PAPER_TABLE_2.loc[10, "max"]
for axes, (variant, runs) in zip(panels, RESULTS.items(), strict=True):
    points = {each: difference(runs, each, 10) for each in SORTED}
    style.dots(axes, points, GAP_LABEL, f"{NETWORKS[variant].capitalize()}, after ten epochs")
    axes.axvline(claimed_gap, color=style.INK, linestyle="--", label="the paper's gain")
    axes.axvline(0, color=style.INK, label="max pooling")
variants_figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
about = footer(main_seeds, f"An epoch is {STEPS}.")
show_figure(study, variants_figure, "sorted_mnist_variants", about)

# %% [markdown]
# The table gives every method's error minus max pooling's, after the first and the last epoch. It
# also says how far sorted pooling's four weights have moved from their start.

# %% tags=["folded"]
by_method = {}
for variant, runs in RESULTS.items():
    last = runs[runs.epoch == 10]
    for method in METHODS[1:] + SORTED[1:]:
        moved = last[last.method == method].moved.mean()
        by_method[NETWORKS[variant], method] = {
            "after epoch 1": f"{difference(runs, method, 1):+.2f}",
            "after epoch 10": f"{difference(runs, method, 10):+.2f}",
            "weight moved": f"{moved:.0%}" if method in SORTED else "",
        }
differences = pd.DataFrame.from_dict(by_method, orient="index").rename_axis(["network", "method"])
show_table(study, differences, "sorted_mnist_variants")

# %% [markdown]
# ## What about k above 4?
#
# The paper says that accuracy falls below 40% for any k above 4, so we try every k up to 9, on
# fewer seeds. We also train with average pooling: sorted pooling starts as the mean of the top four
# values, and the mean of all nine is its natural rival.

# %%
DEEP = [f"k={k}" for k in range(5, 10)]
rank_seeds = study.knob("seeds", quick=2, standard=5, paper=50)
once = replace(described, evaluate_at=(10,))
others = experiment("others", [once], [*DEEP, "average"], rank_seeds)
every = pd.concat([text[text.seed < rank_seeds], others]).query("epoch == 10")
final = {method: estimate(rows.test_error) for method, rows in every.groupby("method")}

# %% tags=["folded"]
ranks_figure, by_rank = style.subplots(size=(7.5, 4))
for method in [*METHODS[:4], *DEEP]:
    point = final[method]
    by_rank.errorbar(method, point.mean, point.margin, fmt="o", color=style.colour(method))
by_rank.plot([], [], "o", color=style.GREY, label="ours")
by_rank.plot(np.arange(4) + 0.2, PAPER_TABLE_1.loc[10], "k", label="the paper", **style.PAPER_MARK)
by_rank.fill_between([3.6, 8.4], 60, 100, color="0.9", label="the paper, for k > 4")
by_rank.set(xlabel="pooling", ylabel="test error after 10 epochs (%)", ylim=(0, 100))
by_rank.legend(loc="upper left")
show_figure(study, ranks_figure, "sorted_mnist_ranks", footer(rank_seeds, SHORT_EPOCHS))

# %% tags=["folded"]
mean_of_four = paired(every, "test_error", "sorted", "average")
say(
    f"The error is {final['k=4']}% at k=4, {final['k=5']}% at k=5 and {final['k=9']}% at k=9, "
    f"a window's smallest value. Sorted pooling's error is {direction(mean_of_four)} "
    f"than average pooling's ({mean_of_four:+.2f} points)."
)

# %% [markdown]
# ## Little data
#
# The paper argues that rank pooling overfits less, since a lone spike does not get through. If so,
# the benefit should be largest with few images. Our reading of its recipe sees 4,000 images once
# each, and cannot overfit. Here we train on 10, 100 or 1,000 images per class, drawn anew for each
# seed, with Adam's usual rate and larger batches. This experiment and the next use the text's
# network.

# %%
side_seeds = study.knob("seeds", quick=2, standard=10, paper=50)
sizes = study.pick(quick=[10, 100], standard=[10, 100, 1000], paper=[10, 100, 1000])
scarce = Run(batch_size=16, lr=1e-3, evaluate_at=(10,))
little = experiment("little", [replace(scarce, per_class=n) for n in sizes], METHODS, side_seeds)

# %% tags=["folded"]
little_figure, little_gaps = style.subplots(size=(7.5, 4.2))
style.curves(little_gaps, gap(little), "per_class", "gap", marker=".")
little_gaps.axhline(0, color=style.INK)
little_gaps.set(ylabel=GAP_LABEL, title="Paired by seed: below zero beats max pooling")
little_gaps.set(xscale="log", xlabel="training images per class")
little_gaps.set_xticks(sizes, sizes)
little_gaps.legend()
little_steps = f"{10 * scarce.steps_per_epoch:,} Adam steps of {scarce.batch_size} images"
little_recipe = f"Each run takes {little_steps}, on a subset of the training digits."
show_figure(study, little_figure, "sorted_mnist_little_data", footer(side_seeds, little_recipe))

# %% tags=["folded"]
fewest = little[little.per_class == sizes[0]]
say(
    f"With {sizes[0]} images per class, max pooling's error is "
    f"{estimate(fewest[fewest.method == 'max'].test_error)}%. With k=2 it is "
    f"{against_max(fewest, 'k=2', 10)}, with k=4 {against_max(fewest, 'k=4', 10)}, and with sorted "
    f"pooling {against_max(fewest, 'sorted', 10)}."
)

# %% [markdown]
# ## Ten true epochs
#
# This is how most people would train the network: ten whole passes, in batches of 64.

# %%
long_seeds = study.knob("seeds", quick=2, standard=3, paper=50)
conventional = Run(
    batch_size=64,
    lr=1e-3,
    steps_per_epoch=None,
    per_class=study.pick(quick=10, standard=None, paper=None),
    evaluate_at=tuple(range(1, 11)),
)
long = experiment("true_epochs", [conventional], METHODS, long_seeds)
show_table(study, error_table(long), "sorted_mnist_true_epochs")
KTH = METHODS[1:4]
behind = [f"{difference(long, k, 10):+.2f}" for k in KTH]
stated = [f"{PAPER_TABLE_1.loc[10, k] - PAPER_TABLE_1.loc[10, 'max']:+.1f}" for k in KTH]
say(
    f"For k=2, 3 and 4 the final error differs from max pooling's by {', '.join(behind)} points. "
    f"The paper's Table 1 has {', '.join(stated)}, on a baseline with far more errors."
)

# %% tags=["folded"]
show_paper_runs(study, "true_epochs", error_table)

# %% [markdown]
# ## What held
#
# With a baseline as accurate as the paper's, we do not find its gains. The k-th max is level with
# max pooling or behind it, and sorted pooling ends within a point of it. The exponential start and
# the fast rate each give it a lead after the first epoch, but it does not last. A k above 4 does
# not break the network either. The paper's argument about overfitting gets some support: with ten
# images of each digit, sorted pooling makes fewer errors than max pooling. The k-th max makes more.

# %% [markdown]
# ## To try
#
# - In `text_network`, put the k-th max in the first pool only. The last pool sees a 6×6 map, on
#   which a real feature may cover a single cell, and so not get through.
# - Take the dropout out of `text_network`. The paper does not say where it stood, or how strong it
#   was.

# %% [markdown]
# ## Appendix: the paper's claims, one by one
#
# Where the paper says "only slightly" or "does not change", we allow two points. Its Fig. 4 is
# drawn in [the CIFAR-10 notebook](03_cifar.ipynb).

# %% tags=["folded"]
claims, GAP = Claims(study), "error minus max pooling's, in points"


def setting(name: str, runs: pd.DataFrame, paper: pd.DataFrame = PAPER_TABLE_1) -> Setting:
    errors = max_error(runs).mean, paper.loc[10, "max"]
    scale = f"MNIST, {name}, {runs.seed.nunique()} seeds"
    return Setting(scale, papers_own=runs is not public, errors=errors)


def judge(name: str, runs: pd.DataFrame, figure: str, method: str, epoch: int) -> None:
    if method in SORTED:
        item, paper, column = "Sorted Table 2, Fig. 4", PAPER_TABLE_2, "sorted"
    else:
        item, paper, column = "Sorted Table 1", PAPER_TABLE_1, method
    theirs = paper.loc[epoch, column] - paper.loc[epoch, "max"]
    if theirs < 0:
        outcome, test = "beats max", {"claimed": theirs}
    else:
        outcome, test = "is only slightly behind max", {"bound": 2}
    says = f"MNIST: {method} {outcome} after epoch {epoch}"
    if runs is not text:
        says += f", in {name}"
    found, where = difference(runs, method, epoch), setting(name, runs, paper)
    claims.add(item, says, GAP, found, "lower", where, figure, **test)


# %% tags=["folded"]
for method in METHODS[1:]:
    figure = "sorted_fig4.png" if method == "sorted" else "sorted_fig2.png"
    for epoch in (1, 3, 10):
        judge(NETWORKS["text"], text, figure, method, epoch)
for method in SORTED[1:]:
    judge(NETWORKS["text"], text, "sorted_mnist_variants.png", method, 10)
for method in METHODS[1:]:
    judge(NETWORKS["public"], public, "sorted_mnist_variants.csv", method, 10)
    judge("ten true epochs", long, "sorted_mnist_true_epochs.csv", method, 10)

says, found = "k does not change the training error", difference(text, "k=4", 3, "train_error")
what, found = "k=4's gap to max after epoch 3, in points", found._replace(mean=abs(found.mean))
where = setting(NETWORKS["text"], text)
claims.add("Sorted Fig. 2", says, what, found, "lower", where, "sorted_fig2.png", bound=2)

weakest = max(DEEP, key=lambda method: final[method].mean)
says, what = "Beyond k=4, accuracy is under 40%", f"the worst, {weakest}, in %"
found = estimate(100 - every[every.method == weakest].test_error)
where = setting(NETWORKS["text"], every)
claims.add("Sorted Fig. 2", says, what, found, "lower", where, "sorted_mnist_ranks.png", bound=40)

few = Setting(f"MNIST, {sizes[0]} images a class, {side_seeds} seeds")
for method in ("k=2", "sorted"):
    says, found = f"With little data, {method} beats max", difference(fewest, method, 10)
    claims.add("Sorted, conclusion", says, GAP, found, "lower", few, "sorted_mnist_little_data.png")
claims.show()
