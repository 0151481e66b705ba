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
# Horváth reports that a small network learns digits faster if each pool passes on its second, third
# or fourth largest value, and faster still with a learned mix of the four. We repeat his Fig. 2,
# Table 1 and the MNIST rows of Table 2, then ask what the paper leaves open.
#
# In short: only at the very start. In the network whose max-pooling error matches the paper's,
# every rank pooling leads after the first hundred steps, and then falls behind. Sorted pooling does
# keep its lead in the network that the text describes, but that one's baseline has twice the
# paper's error. It also helps with ten images per class.
#
# With the stored results this notebook redraws in seconds, and needs no data. Each sweep prints how
# long it took to train.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run
seeds = None  # None: the profile's number, which differs between experiments

# %%
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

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
from orderless import KthMaxPool2d, SortedPool2d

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
# A `Run` holds everything that a result depends on. Results are stored under it.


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
# The text describes three 3×3 convolutions with 8, 32 and 64 filters, each followed by a 3×3 pool
# of stride 2, then one linear layer. It adds that batch norm, dropout and SELU were present, but
# not where. We pad the convolutions and not the pools, so that every window has nine real values,
# and drop half of the 256 features before the last layer. None of this is tuned.


# %%
def pool(method: str, channels: int, stride: int) -> nn.Module:
    if method.startswith("k="):
        return KthMaxPool2d(3, stride, k=int(method[2:]))
    return {
        "max": nn.MaxPool2d(3, stride),
        "average": nn.AvgPool2d(3, stride),
        "sorted": SortedPool2d(channels, 3, stride, ranks=4),
        "sorted, exponential": SortedPool2d(channels, 3, stride, ranks=4, init="exponential"),
    }[method]


def text_network(method: str) -> nn.Sequential:
    """The network that the paper's text describes, with this pooling."""
    layers = []
    for before, after in [(1, 8), (8, 32), (32, 64)]:  # 28 -> 13 -> 6 -> 2 pixels
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
        pooling = pool(method, after, stride=2)
        if method == "max" or method.startswith("k="):
            # SELU keeps order, so this is the same function, for a quarter of the SELUs.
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
# A seed fixes the initial weights, the order of the images and the dropout masks. No pool draws a
# random number, so all methods share all three, and we can compare them **seed by seed**. Training
# error is measured like test error, on up to 1,000 images that the run has just trained on.


# %%
def fit(run: Run, job: Job) -> list[Row]:
    """A row for each epoch in `run.evaluate_at`, with the training and test error in percent."""
    net = network(run).to(job.device, memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(net.parameters(), run.lr, fused=True)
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
        return {"train_error": error_percent(net, recent), "test_error": error_percent(net, test)}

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
# ## Which network is the paper's?
#
# The paper's values are below; k=1 is max pooling. It gives that network's error after ten epochs
# as 6.1% in Table 1 and as 8.1% in Table 2.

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

METHODS = ["max", "k=2", "k=3", "k=4", "sorted"]
main_seeds = study.knob("seeds", quick=2, standard=50, paper=50)
public = experiment("public", [Run(variant="public")], METHODS, main_seeds)
text = experiment("main", [Run(evaluate_at=(1, 2, 3, 5, 7, 10))], METHODS, main_seeds)


# %%
def max_error(runs: pd.DataFrame, epoch: int = 10) -> Estimate:
    return estimate(runs[(runs.method == "max") & (runs.epoch == epoch)].test_error)


NETWORKS = {"the public code's net": public, "the text's net": text}
baselines = {
    name: {epoch: f"{max_error(runs, epoch)}" for epoch in PAPER_TABLE_1.index}
    for name, runs in NETWORKS.items()
}
by_epoch = pd.DataFrame(baselines).assign(**{"the paper's Table 1": PAPER_TABLE_1["max"]})
show_table(study, by_epoch.rename_axis(index="epoch", columns="max pooling's test error (%)"))

# %% [markdown]
# A comparison tests the paper only where the baseline is the paper's. The public code's network
# comes close to it from the third epoch on, so the paper's claims are judged on that one.
#
# ## Fig. 2: the k-th max, for k from 1 to 4


# %%
def footer(seeds: int, recipe: str) -> str:
    return f"{DESCRIPTIONS[Run.data]}. {recipe} Means and 95% intervals over {seeds} seeds."


def gap(runs: pd.DataFrame, baseline: str = "max") -> pd.DataFrame:
    """Add each run's test error minus that of the baseline with the same seed and setting."""
    same = ["seed", "epoch", "per_class"]
    base = runs[runs.method == baseline][[*same, "test_error"]]
    both = runs[runs.method != baseline].merge(base, on=same, suffixes=("", "_baseline"))
    return both.assign(gap=both.test_error - both.test_error_baseline)


STEPS = f"{Run.steps_per_epoch} Adam steps of {Run.batch_size} images"
SHORT_EPOCHS = f"The public code's network. An epoch is {STEPS}."
GAP_LABEL = "test error minus max pooling's (points)"

# %%
fig2, (errors, gaps) = style.subplots(1, 2, size=(10, 4.2))
kth = public[public.method != "sorted"]
style.curves(errors, kth, "epoch", "test_error", marker=".")
style.curves(errors, kth, "epoch", "train_error", linestyle="--", linewidth=1, label=None)
for method, values in PAPER_TABLE_1.items():
    errors.plot(values, color=style.colour(method), **style.PAPER_MARK)
errors.plot([], [], "--", color=style.GREY, label="training error")
errors.plot([], [], color=style.GREY, label="the paper's test error", **style.PAPER_MARK)
errors.set(xlabel="epoch", ylabel="error (%)", ylim=(0, None), title="Error over training")
errors.legend()
style.curves(gaps, gap(public), "epoch", "gap", marker=".")
gaps.axhline(0, color=style.INK)
gaps.set(xlabel="epoch", ylabel=GAP_LABEL, title="Paired by seed: below zero beats max pooling")
gaps.legend(ncols=2, loc="lower right")
show_figure(study, fig2, "sorted_fig2", footer(main_seeds, SHORT_EPOCHS))

# %% [markdown]
# ## Tables 1 and 2
#
# Test error in percent, with 95% intervals over seeds. The difference from max pooling is paired.
# The test digits are the same in every run, so the intervals cover training noise alone.


# %%
def error_table(runs: pd.DataFrame, paper: pd.DataFrame | None = None) -> pd.DataFrame:
    rows = {}
    for method in runs.method.unique() if paper is None else paper.columns:
        for epoch in (1, 3, 10):
            at = runs[runs.epoch == epoch]
            difference = paired(at, "test_error", method, "max")
            rows[method, epoch] = {
                "ours": f"{estimate(at[at.method == method].test_error):.2f}",
                "ours minus max": "" if method == "max" else f"{difference:+.2f}",
            }
            if paper is not None:
                claimed = paper.loc[epoch, method] - paper.loc[epoch, "max"]
                rows[method, epoch]["paper"] = paper.loc[epoch, method]
                rows[method, epoch]["paper minus max"] = f"{claimed:+.1f}" if claimed else ""
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["method", "epoch"])


show_table(study, error_table(public, PAPER_TABLE_1), "sorted_table1")

# %%
show_table(study, error_table(public, PAPER_TABLE_2), "sorted_table2_mnist")


# %%
def against_max(runs: pd.DataFrame, method: str, epoch: int) -> str:
    difference = paired(runs[runs.epoch == epoch], "test_error", method, "max")
    return f"{direction(difference)} than max pooling's ({difference:+.2f} points)"


say(
    f"After three epochs the error with k=2 is {against_max(public, 'k=2', 3)}, with k=4 it is "
    f"{against_max(public, 'k=4', 3)}, and with sorted pooling {against_max(public, 'sorted', 3)}. "
    f"After ten, sorted pooling's is {against_max(public, 'sorted', 10)}."
)

# %% [markdown]
# ## Deeper ranks, another start, and the plain average
#
# The paper says that accuracy falls below 40% for any k above 4. It also offers two starts for the
# sorted weights, uniform and exponential, without comparing them. And sorted pooling begins as the
# mean of the top four values, so it should be measured against the mean of all nine.

# %%
rank_seeds = study.knob("seeds", quick=2, standard=5, paper=50)
DEEP = [f"k={k}" for k in range(5, 10)]
at_the_end = Run(variant="public", evaluate_at=(10,))
others = experiment("others", [at_the_end], [*DEEP, "sorted, exponential", "average"], rank_seeds)
every = pd.concat([public[public.seed < rank_seeds], others]).query("epoch == 10")
final = {method: estimate(rows.test_error) for method, rows in every.groupby("method")}

# %%
ranks_figure, (by_rank, mixes) = style.subplots(1, 2, size=(10, 3.8), width_ratios=[3, 2])
for axes, methods in [
    (by_rank, [*METHODS[:4], *DEEP]),
    (mixes, ["max", "sorted", "sorted, exponential", "average"]),
]:
    for method in methods:
        name, point = method.replace(", ", ",\n"), final[method]
        axes.errorbar(name, point.mean, point.margin, fmt="o", color=style.colour(method))
    axes.set(xlabel="pooling", ylabel="test error after 10 epochs (%)")
    axes.margins(x=0.12)
by_rank.plot(PAPER_TABLE_1.loc[10], color=style.INK, label="the paper", **style.PAPER_MARK)
by_rank.fill_between([3.6, 8.4], 60, 100, color="0.9", label="the paper, for k > 4")
by_rank.set(ylim=(0, 100), title="One rank")
by_rank.legend(loc="upper left")
mixes.set_title("Mixes of ranks")
show_figure(study, ranks_figure, "sorted_mnist_ranks", footer(rank_seeds, SHORT_EPOCHS))

# %%
starts = paired(every, "test_error", "sorted, exponential", "sorted")
mean_of_four = paired(every, "test_error", "sorted", "average")
say(
    f"The error is {final['k=4']}% at k=4, {final['k=5']}% at k=5 and {final['k=9']}% at k=9, the "
    f"minimum. From the exponential start, sorted pooling's error is {direction(starts)} than from "
    f"the uniform one ({starts:+.2f} points). From the uniform one it is {direction(mean_of_four)} "
    f"than average pooling's ({mean_of_four:+.2f} points)."
)

# %% [markdown]
# ## The text's network

# %%
by_table = [error_table(text, PAPER_TABLE_1), error_table(text, PAPER_TABLE_2).drop("max")]
show_table(study, pd.concat(by_table), "sorted_text_network")
say(
    f"Here sorted pooling's final error is {against_max(text, 'sorted', 10)}. But max pooling's "
    f"own error is {max_error(text)}%, which leaves more to gain than the paper had."
)

# %% [markdown]
# In either network the rank weights can barely learn. Adam moves a parameter by about its rate per
# step, which is 0.1 over this whole run. So "sorted" here is close to the plain mean of the top
# four.

# %% [markdown]
# ## Little data
#
# The paper's argument is about overfitting, so the benefit should be largest with few images. Our
# reading of its recipe sees 4,000 images once each, and cannot overfit. Here we train on 10, 100 or
# 1,000 images per class, drawn anew for each seed, with Adam's usual rate and larger batches. This
# experiment and the next use the text's network.

# %%
side_seeds = study.knob("seeds", quick=2, standard=10, paper=50)
sizes = study.pick(quick=[10, 100], standard=[10, 100, 1000], paper=[10, 100, 1000])
scarce = Run(batch_size=16, lr=1e-3, evaluate_at=(10,))
little = experiment("little", [replace(scarce, per_class=n) for n in sizes], METHODS, side_seeds)

# %%
little_figure, (little_errors, little_gaps) = style.subplots(1, 2, size=(10, 4))
style.curves(little_errors, little, "per_class", "test_error", marker=".")
style.curves(little_errors, little, "per_class", "train_error", linestyle="--", label=None)
little_errors.plot([], [], "--", color=style.GREY, label="training error")
little_errors.set(ylabel="error (%)", title="Test and training error")
little_errors.legend()
style.curves(little_gaps, gap(little), "per_class", "gap", marker=".")
little_gaps.axhline(0, color=style.INK)
little_gaps.set(ylabel=GAP_LABEL, title="Paired by seed: below zero beats max pooling")
for axes in (little_errors, little_gaps):
    axes.set(xscale="log", xlabel="training images per class")
    axes.set_xticks(sizes, sizes)
little_recipe = f"{10 * scarce.steps_per_epoch:,} Adam steps of {scarce.batch_size} images."
show_figure(study, little_figure, "sorted_mnist_little_data", footer(side_seeds, little_recipe))

# %%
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
behind = [f"{paired(long[long.epoch == 10], 'test_error', k, 'max'):+.2f}" for k in KTH]
stated = [f"{PAPER_TABLE_1.loc[10, k] - PAPER_TABLE_1.loc[10, 'max']:+.1f}" for k in KTH]
say(
    f"For k=2, 3 and 4 the final error differs from max pooling's by {', '.join(behind)} points. "
    f"The paper's Table 1 has {', '.join(stated)}, on a baseline with far more errors."
)

# %% [markdown]
# The `paper` profile gives every experiment the paper's 50 seeds.

# %%
show_paper_runs(study, "true_epochs", error_table)

# %% [markdown]
# ## What held
#
# The paper's own difference stands in brackets, taken within one of its tables.

# %%
claims, GAP = Claims(study), "error minus max pooling's, in points"


def setting(name: str, runs: pd.DataFrame, paper: pd.DataFrame = PAPER_TABLE_1) -> Setting:
    errors = max_error(runs).mean, paper.loc[10, "max"]
    return Setting(f"MNIST, {name}, {runs.seed.nunique()} seeds", papers_own=True, errors=errors)


def difference(runs: pd.DataFrame, method: str, epoch: int, metric: str = "test_error") -> Estimate:
    return paired(runs[runs.epoch == epoch], metric, method, "max")


def judge(name: str, runs: pd.DataFrame, figure: str, method: str, epoch: int) -> None:
    item, paper = (
        ("Table 2, Fig. 4", PAPER_TABLE_2) if method == "sorted" else ("Table 1", PAPER_TABLE_1)
    )
    theirs = paper.loc[epoch, method] - paper.loc[epoch, "max"]
    outcome = "beats max after epoch" if theirs < 0 else "is only slightly behind max after epoch"
    says = f"MNIST: {method} {outcome} {epoch} ({theirs:+.1f})" + f", in {name}" * (
        runs is not public
    )
    test = {"claimed": theirs} if theirs < 0 else {"bound": 2}
    key = runs is public and (method, epoch) in [("k=4", 1), ("sorted", 10)]
    found, where = difference(runs, method, epoch), setting(name, runs, paper)
    claims.add(f"Sorted {item}", says, GAP, found, "lower", where, figure, key=key, **test)


# %%
LEADING, SECOND = NETWORKS
for method in METHODS[1:]:
    for epoch in (1, 3, 10):
        judge(
            LEADING,
            public,
            "sorted_fig4.png" if method == "sorted" else "sorted_fig2.png",
            method,
            epoch,
        )

says, found = "k does not change the training error", difference(public, "k=4", 3, "train_error")
what, found = "k=4's distance from max after epoch 3", found._replace(mean=abs(found.mean))
where = setting(LEADING, public), "sorted_fig2.png"
claims.add("Sorted Fig. 2", says, what, found, "lower", *where, bound=2)

weakest = max(DEEP, key=lambda method: final[method].mean)
says, what = "Beyond k=4, accuracy is under 40%", f"the worst, {weakest}, in %"
found = estimate(100 - every[every.method == weakest].test_error)
where = setting(LEADING, every), "sorted_mnist_ranks.png"
claims.add("Sorted Fig. 2", says, what, found, "lower", *where, bound=40)

for method in METHODS[1:]:
    for epoch in (1, 3, 10):
        judge(SECOND, text, "sorted_text_network.csv", method, epoch)
    judge("the text's net with true epochs", long, "sorted_mnist_true_epochs.csv", method, 10)
few = Setting(f"MNIST, {sizes[0]} images a class, {side_seeds} seeds")
for method in ("k=2", "sorted"):
    says, found = f"With little data, {method} beats max", difference(fewest, method, 10)
    claims.add("Sorted, conclusion", says, GAP, found, "lower", few, "sorted_mnist_little_data.png")
claims.show()

# %% [markdown]
# ## To try
#
# - In `text_network`, put the k-th max in the first pool only. The last pool sees a 6×6 map, where
#   few features are wide enough to fill four cells of a window.
# - Give the rank logits a higher rate, so that they can learn within 1,000 steps, and set
#   `retrain`.
