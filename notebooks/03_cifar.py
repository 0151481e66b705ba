# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Does sorted pooling help a VGG-16 on CIFAR-10?
#
# [Sorted pooling](01_rank_pooling.ipynb) replaces a window's maximum by a weighted mean of its four
# largest values, and learns the four weights. In *Sorted Pooling in Convolutional Networks for
# One-shot Learning*, Horváth puts it into a VGG-16, and reports fewer errors throughout training.
# He also finds that the largest value gets the most weight, but never all of it. We repeat that
# experiment on a narrower network; figure and table numbers are his. Then we ask whether *learning*
# the weights matters.
#
# In short: in our smaller network, sorted pooling does not help. It ends within a point of max
# pooling, where the paper reports a gain of 3.7 points. Its weights hardly move. In single runs,
# fixed weights and plain average pooling do as well.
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
width = None  # filters in the first block; VGG-16 has 64. None: the profile's number

# %% tags=["folded"]
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from lab.data import mnist
from lab.data.augment import mirrored_and_shifted
from lab.data.cifar import DESCRIPTIONS, load_small_photos
from lab.runs.study import Study
from lab.runs.sweep import committed_runs, sweep
from lab.runs.training import Job, Row, error_percent, mixed_precision, train
from lab.show import style
from lab.show.claims import Claims, Setting
from lab.show.display import say, show_figure, show_paper_runs, show_table
from lab.show.stats import Estimate, estimate, paired
from orderless import SortedPool2d, param_groups

study = Study("03_cifar", profile, device, retrain, executor, threads, seeds=seeds, width=width)

# %% [markdown]
# ## The network
#
# VGG-16 has thirteen 3×3 convolutions in five blocks, a pool after each block, and three linear
# layers. The paper widens the pools to 3×3 at stride 2, and enlarges the images to a size that it
# does not state. Our `paper` profile assumes 224 pixels. `standard` keeps the 32 pixels and a
# quarter of the filters, and so is **not the paper's experiment**, but a smaller one of its kind.
#
# The pools are padded, so that each halves the map exactly. Every pool ignores the padded cells. We
# add batch norm, without which a VGG barely trains in ten epochs.


# %%
@dataclass(frozen=True)
class Run:
    method: str = "max"
    seed: int = 0
    data: str = study.pick(quick="mnist-sample", standard="cifar-10", paper="cifar-10")
    side: int = study.pick(quick=32, standard=32, paper=224)
    width: int = study.knob("width", quick=4, standard=16, paper=64)
    hidden: int = study.pick(quick=32, standard=128, paper=4096)
    epochs: int = 10
    batch_size: int = study.pick(quick=25, standard=128, paper=128)
    peak_lr: float = 0.1
    weight_decay: float = 5e-4


def pool(method: str, channels: int) -> nn.Module:
    return {
        "max": nn.MaxPool2d(3, 2, 1),
        "average": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        "sorted": SortedPool2d(channels, 3, 2, 1, ranks=4),
        "sorted, frozen": SortedPool2d(channels, 3, 2, 1, ranks=4).requires_grad_(False),
    }[method]


def network(run: Run) -> nn.Sequential:
    """A VGG-16 with batch norm, at the run's width and with its pooling."""
    layers = [nn.Upsample(scale_factor=run.side / 32, mode="bilinear")]
    channels = 3
    for multiple, convolutions in [(1, 2), (2, 2), (4, 3), (8, 3), (8, 3)]:
        filters = multiple * run.width
        for _ in range(convolutions):
            layers.append(nn.Conv2d(channels, filters, 3, padding=1, bias=False))
            layers += [nn.BatchNorm2d(filters), nn.ReLU(inplace=True)]
            channels = filters
        layers.append(pool(run.method, channels))
    layers.append(nn.Flatten())
    last_side = run.side // 32  # after five pools
    for features in (channels * last_side**2, run.hidden):
        layers.append(nn.Linear(features, run.hidden, bias=False))
        layers += [nn.BatchNorm1d(run.hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(run.hidden, 10))


network(Run("sorted"))[:8]  # the first block

# %% [markdown]
# ## The recipe
#
# The paper gives none, so we take a usual one and do not tune it: SGD with Nesterov momentum, a
# rate that rises for two epochs and then falls to zero, mirrored and shifted images, and ten whole
# passes.
#
# A pool's weights are the softmax of its parameters, the rank logits. Weight decay would pull those
# towards zero, and so keep the weights equal. We want to see where they go by themselves, so
# `param_groups` exempts the rank logits from decay.


# %%
def sgd(run: Run, net: nn.Module) -> torch.optim.SGD:
    groups = param_groups(net, lr=run.peak_lr, weight_decay=run.weight_decay)
    return torch.optim.SGD(groups, momentum=0.9, nesterov=True, fused=True)


_, rank_logits = sgd(Run(), network(Run("sorted"))).param_groups
assert len(rank_logits["params"]) == 5 and rank_logits["weight_decay"] == 0

# %% [markdown]
# A seed fixes the initial weights, the order of the images and their augmentation. All methods
# share them, so we can compare seed by seed. After each epoch we note each pool's mean weights.


# %%
def mean_weights(net: nn.Sequential) -> list[list[float]]:
    """(pool, rank): the weights of each sorted pool, averaged over its channels."""
    means = []
    for layer in net:
        if isinstance(layer, SortedPool2d):
            weights = layer.weights.mean(0).tolist()
            means.append([round(weight, 4) for weight in weights])
    return means


def fit(run: Run, job: Job) -> list[Row]:
    """A row for the start and for each epoch, with the test error and the pools' weights."""
    net = network(run).to(job.device, memory_format=torch.channels_last)
    photos = load_small_photos(run.data).train.to(job.device)
    test = load_small_photos(run.data).test.to(job.device)
    optimiser = sgd(run, net)
    steps_per_epoch = max(1, len(photos.labels) // run.batch_size)
    steps = run.epochs * steps_per_epoch

    def triangle(step: int) -> float:
        rising = 5 * (step + 1) / steps
        falling = 1.25 * (1 - step / steps)
        return min(rising, falling)

    def losses(epoch: int) -> Iterator[Tensor]:
        batches = torch.randperm(len(photos.labels)).split(run.batch_size)
        for batch in batches[:steps_per_epoch]:
            images, labels = photos.batch(batch)
            with mixed_precision(job.device, cpu_too=True):
                loss = F.cross_entropy(net(mirrored_and_shifted(images)), labels)
            yield loss

    def evaluate(epoch: int) -> Row:
        with mixed_precision(job.device, cpu_too=True):
            return {"test_error": error_percent(net, test), "weights": mean_weights(net)}

    start = {"epoch": 0, "weights": mean_weights(net)}
    rows = train(
        job,
        net,
        optimiser,
        epochs=run.epochs,
        losses=losses,
        evaluate=evaluate,
        scheduler=LambdaLR(optimiser, triangle),
    )
    return [start, *rows]


# %%
count = study.knob("seeds", quick=2, standard=3, paper=10)
runs = [Run(method, seed) for seed in range(count) for method in ("max", "sorted")]
main = sweep(study, "main", runs, network, fit)
trained = main[main.epoch > 0]
NETWORK = (
    f"{DESCRIPTIONS[Run.data]}. VGG-16 with batch norm at {Run.width}/64 of its width, "
    f"{Run.side} pixels."
)
FOOTER = f"{NETWORK} Means and 95% intervals over {count} seeds."

# %% [markdown]
# ## Fig. 3: what the pools learn
#
# Rank 1 is a window's largest value, and every rank's weight starts at a quarter. The paper
# averages over all channels of the network, and so do we on the left. That hides which pool does
# the learning, so the right shows each. Mind the scale: max pooling would give rank 1 a weight of
# 1.

# %% tags=["folded"]
learned = main[(main.method == "sorted") & ~main.diverged].groupby("epoch").weights
per_pool = {epoch: np.array(list(each)) for epoch, each in learned}  # (seed, pool, rank)
pool_sizes = [len(each.logits) for each in network(Run("sorted")) if isinstance(each, SortedPool2d)]
overall = {epoch: np.average(w, axis=1, weights=pool_sizes) for epoch, w in per_pool.items()}

fig3, (over_time, by_pool) = style.subplots(1, 2, size=(10, 4), sharey=True)
for rank, name in enumerate(["max", "k=2", "k=3", "k=4"]):
    line = {"color": style.colour(name), "label": f"rank {rank + 1}", "marker": "."}
    style.band(over_time, list(overall), [estimate(w[:, rank]) for w in overall.values()], **line)
    style.band(by_pool, range(1, 6), [*map(estimate, per_pool[Run.epochs][..., rank].T)], **line)
over_time.set(xlabel="epoch", ylabel="mean weight", title="All channels, over training")
by_pool.set(xlabel="pool, from the input", xticks=range(1, 6))
by_pool.set_title("Each pool, at the end")
over_time.legend()
show_figure(study, fig3, "sorted_fig3", FOOTER)

# %% tags=["folded"]
final_weights = overall[Run.epochs]
say(f"The mean weights end at {', '.join(f'{w:.3f}' for w in final_weights.mean(0))}.")

# %% [markdown]
# ## Fig. 4 and Table 2: error over training
#
# The paper's Fig. 4 shows test error on two data sets, with sorted pooling ahead on both; the
# diamonds are its values. Our CIFAR-10 runs are on the right. The left shows the runs of [the MNIST
# notebook](02_mnist.ipynb), where an epoch is only 400 images. On both, our two curves stay
# together. The table gives CIFAR-10's test errors in percent, with 95% intervals.

# %% tags=["folded"]
PAPER = pd.DataFrame({"max": [67.3, 28.4, 18.5], "sorted": [49.2, 20.8, 14.8]}, [1, 3, 10])
PAPER_MNIST = pd.DataFrame({"max": [30.2, 12.4, 8.1], "sorted": [22.5, 8.1, 5.8]}, [1, 3, 10])
digits = committed_runs("02_mnist", "main").query("method in ['max', 'sorted']")

fig4, panels = style.subplots(1, 2, size=(10, 4.3))
for axes, (title, ours, theirs) in zip(
    panels, [("MNIST", digits, PAPER_MNIST), ("CIFAR-10", trained, PAPER)], strict=True
):
    style.curves(axes, ours.sort_values("method"), "epoch", "test_error", marker=".")
    for method, values in theirs.items():
        axes.plot(values, color=style.colour(method), **style.PAPER_MARK)
    axes.plot([], [], color=style.GREY, label="the paper", **style.PAPER_MARK)
    axes.set(xlabel="epoch", ylabel="test error (%)", ylim=(0, None), title=title)
    axes.legend()
left = f"{mnist.DESCRIPTIONS['mnist']}; the paper's network; epochs of 400 images"
left += f"; {digits.seed.nunique()} seeds"
show_figure(study, fig4, "sorted_fig4", f"Left: {left}. Right: {FOOTER}")


# %% tags=["folded"]
def gain(results: pd.DataFrame, epoch: int, method: str = "sorted", over: str = "max") -> Estimate:
    return paired(results[results.epoch == epoch], "test_error", method, over)


def table_2(results: pd.DataFrame) -> pd.DataFrame:
    errors = results.groupby(["epoch", "method"]).test_error
    ours = errors.agg(lambda values: f"{estimate(values)}").unstack().loc[PAPER.index]
    ours["sorted minus max"] = [f"{gain(results, epoch):+}" for epoch in PAPER.index]
    theirs = PAPER.assign(**{"sorted minus max": PAPER["sorted"] - PAPER["max"]}).round(1)
    return ours.join(theirs.add_prefix("paper: ")).rename_axis(index="epoch", columns=None)


show_table(study, table_2(trained), "sorted_table2_cifar")

# %% [markdown]
# The early rows are noisy, because the learning rate is near its peak there. Only the last row is
# precise. A comparison is fair only if the baseline is well trained, so we check that max pooling
# reaches an accuracy of at least 80%.

# %%
ends = trained[trained.epoch == Run.epochs]
baseline = estimate(100 - ends[ends.method == "max"].test_error)
assert baseline.mean >= 80 or profile != "standard" or width
say(f"Max pooling reaches an accuracy of {baseline}%.")

# %% [markdown]
# ## Does learning the weights matter?
#
# Two controls. *Frozen* sorted pooling keeps its first weights, so it is the plain mean of the top
# four values. Average pooling is the mean of all nine. Each has one run, on the first seed, so
# judge its place against the spread of the other methods' seeds.

# %%
control_seeds = range(study.pick(quick=1, standard=1, paper=count))
control_runs = [Run(m, seed) for seed in control_seeds for m in ("sorted, frozen", "average")]
controls = sweep(study, "controls", control_runs, network, fit)
every = pd.concat([trained, controls[controls.epoch > 0]])
last = every[every.epoch == Run.epochs]

# %% tags=["folded"]
controls_figure, finals = style.subplots(size=(7.5, 3.8))
for method, rows in last.groupby("method", sort=False):
    for seed, error in zip(rows.seed, rows.test_error, strict=True):
        colour = style.colour(method)
        finals.plot([method], [error], "o", color=colour, mfc=colour if seed == 0 else "white")
finals.margins(0.15)
finals.set(xlabel="pooling", ylabel="final test error (%)", title="Each run; seed 0 is filled")
show_figure(study, controls_figure, "sorted_cifar_controls", NETWORK)
frozen, average = (gain(every, Run.epochs, m, "sorted") for m in ("sorted, frozen", "average"))
say(
    f"Beside sorted pooling on the same seed, the final error is {frozen:+.2f} points with frozen "
    f"weights, and {average:+.2f} with average pooling. "
    f"Sorted pooling's own seeds span "
    f"{np.ptp(ends[ends.method == 'sorted'].test_error):.2f} points."
)

# %% tags=["folded"]
show_paper_runs(study, "main", table_2)

# %% [markdown]
# ## What held
#
# At a quarter of VGG-16's width, the choice of pool makes no difference that we can measure. The
# largest value does gain weight, as the paper says, but only from 25% to about 26%. We have not
# trained the paper's full network on enlarged images, so this does not refute its result.

# %% [markdown]
# ## To try
#
# - Give the rank logits a hundred times the rate in `sgd`, and set `retrain`. Do the weights then
#   head for the max?
# - On a GPU, pass `-p width 64 -p seeds 10` to papermill for the full-width network.

# %% [markdown]
# ## Appendix: the paper's claims, one by one
#
# The paper's Fig. 3 gives no numbers, but presents the weights as clearly apart. We read that as
# ten percentage points between the first and the last. In the last row, *without the method* means
# before training: weights that hardly move cannot collapse. Baseline errors are those after ten
# epochs.

# %% tags=["folded"]
claims = Claims(study)
setting = Setting(
    f"CIFAR-10, a VGG at {Run.width}/64 of its width and {Run.side} pixels, {count} seeds",
    papers_own=(Run.width, Run.side) == (64, 224),
    errors=(100 - baseline.mean, PAPER.loc[10, "max"]),
)
for epoch, theirs in (PAPER["sorted"] - PAPER["max"]).items():
    says, what = (
        f"CIFAR: sorted beats max after epoch {epoch}",
        "error minus max pooling's, in points",
    )
    found, test = gain(trained, epoch), {"claimed": theirs}
    claims.add(
        "Sorted Table 2, Fig. 4", says, what, found, "lower", setting, "sorted_fig4.png", **test
    )

FIG_3, top = (setting, "sorted_fig3.png"), 100 * final_weights[:, 0]
says, found = "The weights fall with rank", estimate(top - 100 * final_weights[:, -1])
claims.add(
    "Sorted Fig. 3",
    says,
    "rank 1's weight minus rank 4's, in points",
    found,
    "higher",
    *FIG_3,
    claimed=10,
)
says, test = "They do not collapse to max pooling", {"bound": 90, "control": 100 * overall[0][0, 0]}
claims.add("Sorted Fig. 3", says, "rank 1's weight, in %", estimate(top), "lower", *FIG_3, **test)
claims.show()
