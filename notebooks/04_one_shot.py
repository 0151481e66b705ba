# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Does sorted pooling help one-shot learning?
#
# This is the claim in Horváth's title. A matching network sees one example each of five characters
# that it has never met, and must name a sixth drawing. Sorted pooling is said to lift its accuracy
# on Omniglot from the published 98.1% to 98.9%. But that changed two things at once: the window,
# from 2×2 to 3×3, and the pooling. We derive the loss, repeat Fig. 5, and part the two changes.
#
# In short: a little. At 5-way 1-shot we cannot tell sorted from max pooling of the same window, and
# the interval rules out a gain of the paper's size. At 20-way, where there are more errors to mend,
# sorted pooling is clearly ahead, by under half a point. The larger window alone seems to give more
# than that. In the original matching network both changes help much more, but there our baseline
# stops far short of the published one.
#
# With the stored results this notebook redraws in seconds, and needs no data. Each sweep prints how
# long it took to train.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run
seeds = None  # None: the profile's number

# %%
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.testing import assert_close

from lab.data.omniglot import DESCRIPTIONS, SPLITS, load_characters
from lab.runs.study import Study
from lab.runs.sweep import committed_runs, sweep
from lab.runs.training import Job, Row, mixed_precision, train
from lab.show import style
from lab.show.claims import Claims, Setting
from lab.show.display import say, show_figure, show_paper_runs, show_table
from lab.show.stats import Estimate, crossed, paired, unpaired
from orderless import KthMaxPool2d, SortedPool2d

study = Study("04_one_shot", profile, device, retrain, executor, threads, seeds=seeds)

# %% [markdown]
# ## The episode loss
#
# An **episode** has $N$ classes, its **ways**, and a **support set** of a few labelled examples of
# each, its **shots**. A **query** must be given one of the $N$ labels. A matching network (Vinyals
# et al.) has no weights for any class. It embeds every image with one network $f$, and lets the
# support examples vote by how alike they are to the query.
#
# Here are three ways with two shots each, embedded in a plane, and a query close to class 0.

# %%
support = torch.tensor([[[1, 0], [3, 1]], [[0, 2], [1, 2]], [[-1, 0], [-1, -1]]]).float()
query = torch.tensor([[4.0, 1.0]])
cosines = F.cosine_similarity(support, query, dim=-1)
cosines  # (way, shot)

# %% [markdown]
# The votes are a softmax of the cosines $c_i$, times a **scale** $s$. A class's probability is the
# sum of its examples' votes, and the loss is minus the logarithm of the true class $y$'s:
#
# $$a_i = \frac{e^{s c_i}}{\sum_j e^{s c_j}}, \qquad P(y) = \sum_{i \in y} a_i, \qquad
# L = -\ln P(y) = \ln \sum_j e^{s c_j} - \ln \sum_{i \in y} e^{s c_i}.$$
#
# Name the last term $\ell_y$. The first sum runs over every class's examples, so it is
# $\sum_n e^{\ell_n}$, and $L = -\ln \text{softmax}(\ell)_y$: plain cross-entropy, on logits $\ell$.


# %%
def matching_logits(queries: Tensor, support: Tensor, scale: float) -> Tensor:
    """Queries (..., q, D) and a support set (..., ways, shots, D) -> (..., q, ways)."""
    unit_queries = F.normalize(queries, dim=-1)
    unit_support = F.normalize(support, dim=-1)
    cosines = torch.einsum("...qd,...wsd->...qws", unit_queries, unit_support)
    return (scale * cosines).logsumexp(-1)


votes = (10 * cosines).exp() / (10 * cosines).exp().sum()
toy_loss = F.cross_entropy(matching_logits(query, support, scale=10), torch.tensor([0]))
assert_close(toy_loss, -votes[0].sum().log())

# %% [markdown]
# Differentiating the two terms gives $\partial L / \partial c_i = s \, (a_i - [i \in y] \, a_i /
# P(y))$. Each wrong example is pushed away in proportion to its vote, and the right ones are pulled
# closer by as much in total.

# %%
free = cosines.clone().requires_grad_()
F.cross_entropy((10 * free).logsumexp(1), torch.tensor(0)).backward()
in_class = torch.tensor([[1], [0], [0]])
assert_close(free.grad, 10 * (votes - in_class * votes / votes[0].sum()))

# %% [markdown]
# Why a scale? The original has none, which is $s = 1$. A cosine lies in $[-1, 1]$, so at the very
# best the right examples have 1 and all others −1:
#
# $$L \ge \ln \big(1 + (N - 1) \, e^{-2s}\big).$$
#
# With $s = 1$ the loss can never get near zero. Queries that are already right never stop
# pulling, so the hard cases get little more attention than the easy ones.

# %%
perfect = torch.tensor([1.0] + [-1.0] * 4).view(5, 1, 1).double()
floors = {s: -matching_logits(perfect[0], perfect, s).log_softmax(1)[0, 0].item() for s in (1, 10)}
assert math.isclose(floors[1], math.log(1 + 4 * math.exp(-2)), rel_tol=1e-5)
say(f"With five ways, the loss is at least {floors[1]:.2f} at s=1, and {floors[10]:.0e} at s=10.")

# %% [markdown]
# ## The network
#
# The usual one: four blocks of 64 filters with batch norm and ReLU, on inverted 28×28 drawings. We
# pad the first two 3×3 pools and not the last two. Then the maps shrink 28, 14, 7, 3, 1 exactly as
# under 2×2 pools, and the window is the only difference.
#
# We add one thing, a last batch norm that centres the embedding. After a ReLU and a pool every
# entry is positive, so without it all cosines crowd towards 1.


# %%
EPOCHS = (1, 2, 4, 6, 8, 10)


@dataclass(frozen=True)
class Run:
    method: str = "max"
    seed: int = 0
    data: str = study.pick(quick="mnist-sample", standard="omniglot", paper="omniglot")
    width: int = study.pick(quick=8, standard=64, paper=64)
    scale: float = 10.0
    ways: int = study.pick(quick=8, standard=32, paper=32)  # in training
    drawings: int = 4  # of each class, in training
    episodes_per_epoch: int = study.pick(quick=1, standard=150, paper=3750)
    evaluate_at: tuple[int, ...] = study.pick(quick=(1, 2), standard=EPOCHS, paper=EPOCHS)
    peak_lr: float = 1e-2
    test_episodes: int = study.pick(quick=20, standard=1000, paper=1000)


def pool(method: str, channels: int, padding: int) -> nn.Module:
    if method.startswith("sorted K="):
        return SortedPool2d(channels, 3, 2, padding, ranks=int(method.removeprefix("sorted K=")))
    if method.startswith("k="):
        return KthMaxPool2d(3, 2, padding, k=int(method.removeprefix("k=")))
    return {
        "max": nn.MaxPool2d(3, 2, padding),
        "unscaled cosine": nn.MaxPool2d(3, 2, padding),
        "2×2 max": nn.MaxPool2d(2),
        "average": nn.AvgPool2d(3, 2, padding, count_include_pad=False),
    }[method]


def network(run: Run) -> nn.Sequential:
    """The embedding, from drawings (B, 1, 28, 28) to (B, width)."""
    layers = []
    for channels, padding in [(1, 1), (run.width, 1), (run.width, 0), (run.width, 0)]:
        layers.append(nn.Conv2d(channels, run.width, 3, padding=1, bias=False))
        layers += [nn.BatchNorm2d(run.width), nn.ReLU(inplace=True)]
        layers.append(pool(run.method, run.width, padding))
    return nn.Sequential(*layers, nn.Flatten(), nn.BatchNorm1d(run.width, affine=False))


for name in ("2×2 max", "max", "sorted K=9"):
    assert network(Run(name))(torch.rand(2, 1, 28, 28)).shape == (2, Run.width)

# %% [markdown]
# ## The protocol
#
# Omniglot has 20 drawings of each character. As usual, each of a character's four rotations counts
# as a class of its own, and the split is by character. One leak would spoil everything, so we look
# for any test drawing, in any rotation, among the training drawings.


# %%
def count_leaks(run: Run, job: Job) -> list[Row]:
    """One row: the sizes of both sets, and how many turned test drawings are in training too."""
    known = load_characters(run.data).train.flatten(0, 1)
    unseen = load_characters(run.data).test.flatten(0, 1)
    known_pixels = {image.numpy().tobytes() for image in known}
    turned = torch.cat([unseen.rot90(turns, (2, 3)) for turns in range(4)])
    leaks = sum(image.numpy().tobytes() in known_pixels for image in turned)
    return [{"training": len(known), "test": len(unseen), "leaks": leaks}]


census = sweep(study, "leaks", [Run("none")], lambda run: "no network", count_leaks).iloc[0]
assert census.leaks == 0
say(f"None of the {census.test:,} test images is among the {census.training:,} training images.")

# %% [markdown]
# An episode is a draw of classes, and of different drawings of each. Test episodes come from a
# generator of their own, so **every method and seed meets the same ones**. Each has five queries
# per class.


# %%
def draw(classes: Tensor, ways: int, drawings: int, generator: torch.Generator | None) -> Tensor:
    """(ways, drawings): indices into `classes.flatten(0, 1)`."""
    count, per_class = classes.shape[:2]
    chosen_classes = torch.randperm(count, generator=generator)[:ways, None]
    chosen_drawings = torch.rand(ways, per_class, generator=generator).topk(drawings).indices
    return per_class * chosen_classes + chosen_drawings


QUERIES = 5
TASKS = {f"{ways}-way {shots}-shot": (ways, shots) for ways in (5, 20) for shots in (1, 5)}


def mistakes(run: Run, embedded: Tensor, ways: int, shots: int) -> list[int]:
    """The number of wrong queries in each test episode, from embeddings (classes, drawings, D)."""
    generator = torch.Generator().manual_seed(0)
    indices = [draw(embedded, ways, shots + QUERIES, generator) for _ in range(run.test_episodes)]
    episodes = embedded.flatten(0, 1)[torch.stack(indices)]  # (episode, way, drawing, D)
    support = episodes[:, :, :shots]
    queries = episodes[:, :, shots:].flatten(1, 2)
    predictions = matching_logits(queries, support, run.scale).argmax(2).cpu()
    labels = torch.arange(ways).repeat_interleave(QUERIES)
    return (predictions != labels).sum(1).tolist()


# %% [markdown]
# ## The recipe
#
# Embedding is the costly part, so we get the most from each image. A training episode has 32 ways
# and four drawings of each, and each of the four takes a turn as the one-shot support set for the
# other three. Adam's rate rises for a tenth of the run, then falls to zero.
#
# The centring, the scale and the rate were chosen with max pooling alone, on the split's validation
# characters. The choice to centre is not blind: an uncentred baseline's test accuracy was known.


# %%
def embed(net: nn.Module, drawings: Tensor, device: torch.device) -> Tensor:
    """Drawings (classes, drawings, 1, 28, 28) -> embeddings (classes, drawings, D)."""
    pixels = drawings.flatten(0, 1).to(device) / 255
    with mixed_precision(device, cpu_too=True):
        embedded = net(pixels)
    return embedded.float().unflatten(0, drawings.shape[:2])


def embed_all(net: nn.Module, classes: Tensor, device: torch.device) -> Tensor:
    """The same for a whole set, a few classes at a time."""
    return torch.cat([embed(net, batch, device) for batch in classes.split(4)])


def episode_loss(embedded: Tensor, scale: float) -> Tensor:
    """The mean loss of embeddings (ways, drawings, D), over every support and query drawing."""
    ways, drawings, _ = embedded.shape
    by_drawing = embedded.transpose(0, 1)
    logits = matching_logits(by_drawing[:, None], by_drawing[None, :, :, None], scale)
    pair_logits = logits[~torch.eye(drawings, dtype=torch.bool)]  # (pair of drawings, query, way)
    labels = torch.arange(ways, device=embedded.device).repeat(len(pair_logits))
    return F.cross_entropy(pair_logits.flatten(0, 1), labels)


def fit(run: Run, job: Job) -> list[Row]:
    """A row for each epoch in `run.evaluate_at`, with each test episode's number of mistakes."""
    net = network(run).to(job.device, memory_format=torch.channels_last)
    known = load_characters(run.data).train.to(job.device)
    unseen = load_characters(run.data).test.to(job.device)
    optimiser = torch.optim.Adam(net.parameters(), run.peak_lr)
    epochs = max(run.evaluate_at)
    steps = epochs * run.episodes_per_epoch

    def triangle(step: int) -> float:
        rising = 10 * (step + 1) / steps
        falling = (1 - step / steps) / 0.9
        return min(rising, falling, 1)

    def losses(epoch: int) -> Iterator[Tensor]:
        for _ in range(run.episodes_per_epoch):
            episode = known.flatten(0, 1)[draw(known, run.ways, run.drawings, None)]
            yield episode_loss(embed(net, episode, job.device), run.scale)

    def evaluate(epoch: int) -> Row:
        embedded = embed_all(net, unseen, job.device)
        tasks = TASKS if epoch == epochs else ["5-way 1-shot"]
        return {task: mistakes(run, embedded, *TASKS[task]) for task in tasks}

    return train(
        job,
        net,
        optimiser,
        epochs=epochs,
        losses=losses,
        evaluate=evaluate,
        evaluate_at=run.evaluate_at,
        scheduler=LambdaLR(optimiser, triangle),
    )


# %%
count = study.knob("seeds", quick=2, standard=3, paper=10)
METHODS = ["max", "sorted K=2", "sorted K=4", "sorted K=9"]
runs = [Run(method, seed) for seed in range(count) for method in METHODS]
main = sweep(study, "main", runs, network, fit)

# %% [markdown]
# ## Intervals
#
# A mean error is uncertain for two reasons: another seed would train another network, and other
# episodes would be easier or harder. We keep each episode's error, in a table of seeds by episodes,
# and `crossed` adds the variances of its row means and its column means. For a difference between
# methods we subtract their tables first, which cancels the luck that they share.


# %%
def errors(results: pd.DataFrame, method: str, task: str, epoch: int | None = None) -> np.ndarray:
    """(seed, episode), in percent; by default at the end. A diverged run's row is NaN."""
    rows = results[(results.method == method) & (results.epoch == (epoch or results.epoch.max()))]
    wrong = [np.broadcast_to(each, Run.test_episodes) for each in rows.sort_values("seed")[task]]
    return 100 * np.array(wrong) / (QUERIES * TASKS[task][0])


def gap(
    results: pd.DataFrame, method: str, task: str, epoch: int | None = None, over: str = "max"
) -> Estimate:
    """`method`'s error minus that of `over`, on the seeds that both have."""
    first, second = (errors(results, each, task, epoch) for each in (method, over))
    return crossed(first[: len(second)] - second[: len(first)])


ONE_SHOT = "5-way 1-shot"
baseline = crossed(100 - errors(main, "max", ONE_SHOT))
assert baseline.mean >= 97.5 or profile != "standard"
say(f"The max-pooling baseline reaches {baseline:.2f}%, beside the published 98.1%.")

# %% [markdown]
# ## Fig. 5: error over training

# %%
FOOTER = f"{DESCRIPTIONS[Run.data]}. The same {Run.test_episodes:,} test episodes throughout."
trained_on = [epoch * Run.episodes_per_epoch for epoch in Run.evaluate_at]

fig5, (curves, gaps) = style.subplots(1, 2, size=(10, 4.2))
for method in METHODS:
    line = {"color": style.colour(method), "marker": ".", "label": method}
    points = [crossed(errors(main, method, ONE_SHOT, epoch)) for epoch in Run.evaluate_at]
    style.band(curves, trained_on, points, **line)
    if method != "max":
        differences = [gap(main, method, ONE_SHOT, epoch) for epoch in Run.evaluate_at]
        style.band(gaps, trained_on, differences, **line)
for accuracy, method, label in [(98.1, "max", "published, 2×2 max"), (98.9, "sorted", "the paper")]:
    mark = {"color": style.colour(method), "label": label, **style.PAPER_MARK}
    curves.plot(trained_on[-1], 100 - accuracy, **mark)
curves.set(ylabel="test error (%)", ylim=(0, None), title=f"{ONE_SHOT}, 3×3 pools")
curves.legend()
gaps.axhline(0, color=style.INK)
claimed = {"color": style.BLUE, "label": "the paper, but against 2×2 max", **style.PAPER_MARK}
gaps.legend(handles=gaps.plot(trained_on[-1], 98.1 - 98.9, **claimed))
gaps.set(ylabel="test error minus max pooling's (points)", title="Paired: below zero beats max")
for axes in (curves, gaps):
    axes.set_xlabel("training episodes")
show_figure(study, fig5, "sorted_fig5", f"{FOOTER} 95% intervals over them and {count} seeds.")

# %% [markdown]
# ## The window, or the pooling?
#
# The published 98.1% had 2×2 max pools, so that is the first control. Then come the average and the
# k-th max on 3×3 windows, and max pooling with the original, unscaled cosine. The controls have one
# seed, so **their intervals cover the episodes alone**, and are too narrow.

# %%
CONTROLS = {"2×2 max": 10.0, "average": 10.0, "k=2": 10.0, "k=4": 10.0, "unscaled cosine": 1.0}
control_seeds = range(study.pick(quick=1, standard=1, paper=count))
others = [Run(m, seed, scale=scale) for seed in control_seeds for m, scale in CONTROLS.items()]
every = pd.concat([main, sweep(study, "controls", others, network, fit)])


# %%
def accuracies(results: pd.DataFrame) -> pd.DataFrame:
    rows = {
        method: {
            "seeds": runs.seed.nunique(),
            **{task: f"{crossed(100 - errors(results, method, task)):.2f}" for task in TASKS},
        }
        for method, runs in results.groupby("method", sort=False)
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("accuracy (%)")


published = pd.DataFrame({ONE_SHOT: [98.1, 98.9]}, ["published, 2×2 max", "the paper, sorted"])
table = pd.concat([accuracies(every).astype(str), published]).fillna("")
show_table(study, table.rename_axis("accuracy (%)"), "sorted_omniglot_accuracy")

# %%
controls_figure, panels = style.subplots(1, 2, size=(10, 4), sharey=True)
for axes, task in zip(panels, [ONE_SHOT, "20-way 1-shot"], strict=True):
    for method in reversed([*METHODS[1:], *CONTROLS]):
        point, colour = gap(every, method, task), style.colour(method)
        face = colour if point.size > 1 else "white"
        axes.errorbar(point.mean, method, xerr=point.margin, fmt="o", color=colour, mfc=face)
    axes.axvline(0, color=style.INK)
    axes.set(xlabel="test error minus 3×3 max pooling's (points)", title=task)
key = f"Filled: 95% intervals over episodes and {count} seeds. Hollow: one seed."
show_figure(study, controls_figure, "sorted_omniglot_controls", f"{FOOTER} {key}")

# %% [markdown]
# ## In Vinyals' own set-up
#
# Horváth says that he changed nothing but the window. So here is the matching network as Vinyals et
# al. describe it: no centring, an unscaled cosine, and training on the task that is tested, 5-way
# 1-shot. They name no optimiser or length. We take Adam at its usual rate, with six episodes a
# step. We train on the split's 1,028 training characters, and watch its validation characters. When
# their error has not reached a new low for three epochs, the rate falls to a tenth. The second
# time, the run ends.


# %%
@dataclass(frozen=True)
class Original:
    method: str
    seed: int
    data: str = Run.data
    width: int = Run.width
    scale: float = 1.0
    ways: int = 5
    drawings: int = 4
    lr: float = 1e-3
    episodes_per_step: int = study.pick(quick=2, standard=6, paper=6)
    episodes_per_epoch: int = study.pick(quick=2, standard=900, paper=9000)
    test_episodes: int = Run.test_episodes
    most_epochs: int = study.pick(quick=2, standard=100, paper=100)
    patience: int = 3


def original_network(run: Original) -> nn.Sequential:
    """Our network, without the batch norm that centres its embedding."""
    return network(run)[:-1]


def fit_original(run: Original, job: Job) -> list[Row]:
    """A row for each epoch, with the validation error. The last one has the test mistakes too."""
    net = original_network(run).to(job.device, memory_format=torch.channels_last)
    validation_data = f"{run.data}-validation" if run.data in SPLITS else run.data
    known = load_characters(validation_data).train.to(job.device)
    held_out = load_characters(validation_data).test
    optimiser = torch.optim.Adam(net.parameters(), run.lr)
    plateau = ReduceLROnPlateau(optimiser, patience=run.patience - 1, threshold=0)

    def losses(epoch: int) -> Iterator[Tensor]:
        for _ in range(run.episodes_per_epoch // run.episodes_per_step):
            indices = draw(known, run.episodes_per_step * run.ways, run.drawings, None)
            episodes = embed(net, known.flatten(0, 1)[indices], job.device).split(run.ways)
            yield torch.stack([episode_loss(episode, run.scale) for episode in episodes]).mean()

    def one_shot_mistakes(classes: Tensor) -> list[int]:
        return mistakes(run, embed_all(net, classes, job.device), ways=5, shots=1)

    def evaluate(epoch: int) -> Row:
        error = 100 * float(np.mean(one_shot_mistakes(held_out))) / (5 * QUERIES)
        plateau.step(error)
        lowered_twice = plateau.get_last_lr()[0] < run.lr / 50
        is_last = lowered_twice or epoch == run.most_epochs
        row = {"validation_error": round(error, 3), "last": is_last}
        if is_last:
            row[ONE_SHOT] = one_shot_mistakes(load_characters(run.data).test)
        return row

    return train(
        job,
        net,
        optimiser,
        epochs=run.most_epochs,
        losses=losses,
        evaluate=evaluate,
        also_saved=[plateau],
    )


ORIGINALS = ["max", "sorted K=4", "2×2 max"]
original_seeds = study.knob("seeds", quick=1, standard=1, paper=10)
originals = [Original(method, seed) for seed in range(original_seeds) for method in ORIGINALS]
vinyals = sweep(study, "vinyals", originals, original_network, fit_original)

# %%
finished = vinyals[vinyals["last"].eq(True)].assign(epoch=1)  # so that runs of any length compare
original_figure, (watched, tested) = style.subplots(1, 2, size=(10, 4), width_ratios=[3, 2])
progress = vinyals.assign(episodes=vinyals.epoch * Original.episodes_per_epoch)
style.curves(watched, progress, "episodes", "validation_error", marker=".")
watched.set(xlabel="training episodes", ylabel="validation error (%)", ylim=(0, None))
watched.set_title("Until it stops improving")
watched.legend()
final = {method: crossed(errors(finished, method, ONE_SHOT)) for method in ORIGINALS}
style.dots(tested, final, "test error (%)", f"{ONE_SHOT}, at the end")
tested.axvline(100 - 98.1, color=style.INK, linestyle=":", label="published, 2×2 max")
tested.set_xlim(0)
tested.legend()
seen = f"{DESCRIPTIONS.get(f'{Run.data}-validation', Run.data)}. Seeds: {original_seeds}."
show_figure(
    study, original_figure, "sorted_omniglot_vinyals", f"{seen} 95% intervals over episodes."
)
say(
    f"With 2×2 max pools this set-up ends at {100 - final['2×2 max'].mean:.1f}% on the test "
    f"characters, beside the published 98.1%. With 3×3 windows, max pooling reaches "
    f"{100 - final['max'].mean:.1f}% and sorted pooling {100 - final['sorted K=4'].mean:.1f}%."
)

# %% [markdown]
# The `paper` profile trains 25 times as long, with ten seeds of everything.

# %%
show_paper_runs(study, "main controls", accuracies)

# %% [markdown]
# ## What held
#
# Our own recipe has the paper's accuracy, but not its network. Vinyals' set-up has the network, and
# counts as a test only if its baseline comes near the published one.

# %%
claims, GAP = Claims(study), "difference in error, in points"
ours = Setting(
    f"Omniglot, centred and scaled cosines, {count} seeds", errors=(100 - baseline.mean, 1.9)
)
original = Setting(
    f"Omniglot, Vinyals' set-up, seeds: {original_seeds}", True, (final["2×2 max"].mean, 1.9)
)
FIG_5, SORTED = "Sorted Fig. 5", "sorted K=4"
IN_OURS = "lower", ours, "sorted_fig5.png"
IN_ORIGINAL = "lower", original, "sorted_omniglot_vinyals.png"
ONE_SEED = "lower", ours._replace(scale="The same, one seed"), "sorted_omniglot_controls.png"

says, found = "5-way: sorted beats the 2×2 max", gap(finished, SORTED, ONE_SHOT, over="2×2 max")
claims.add(FIG_5, f"{says}, in Vinyals' set-up", GAP, found, *IN_ORIGINAL, claimed=-0.8)
claims.add(FIG_5, says, GAP, gap(every, SORTED, ONE_SHOT, over="2×2 max"), *ONE_SEED, claimed=-0.8)
says, one_shot = "5-way: sorted beats max of the same window", gap(main, SORTED, ONE_SHOT)
claims.add(FIG_5, f"{says}, in Vinyals' set-up", GAP, gap(finished, SORTED, ONE_SHOT), *IN_ORIGINAL)
claims.add(FIG_5, says, GAP, one_shot, *IN_OURS, key=True)
says, found = "20-way: sorted beats max of the same window", gap(main, SORTED, "20-way 1-shot")
claims.add("Sorted, conclusion", says, GAP, found, *IN_OURS[:2], ONE_SEED[2], key=True)
found = gap(main, "sorted K=9", ONE_SHOT, over="sorted K=2")
claims.add(FIG_5, "A larger K helps", "error at K=9 minus K=2", found, *IN_OURS)

# %%
reached, what = crossed(100 - errors(main, SORTED, ONE_SHOT)), "accuracy at K=4, in %"
says, test = "It passes the published 98.1%", {"bound": 98.1, "control": baseline.mean}
claims.add(FIG_5, says, what, reached, "higher", *IN_OURS[1:], **test)
claims.add(FIG_5, "It reaches 98.9%", what, reached, "higher", *IN_OURS[1:], bound=98.85)
digits = committed_runs("02_mnist", "public").query("epoch == 10")
found = unpaired(one_shot, paired(digits, "test_error", "sorted", "max"))
says, what = "It gains most in one-shot learning", "Omniglot's gap minus MNIST's, in points"
claims.add("Sorted, section 5.1", says, what, found, *IN_OURS)
for item, method, rival in [
    ("Sorted, section 1.1", SORTED, "average"),
    ("Sorted, conclusion", "k=2", "max"),
    ("Sorted, conclusion", "k=4", "max"),
]:
    found = gap(every, method, ONE_SHOT, over=rival)
    claims.add(item, f"5-way: {method} beats {rival}", GAP, found, *ONE_SEED)
claims.show()

# %% [markdown]
# ## To try
#
# - Set `data` to `"omniglot-validation"` in `Run`, which never reads the test characters, and look
#   for a better `scale`.
# - In a new cell above [The network](#The-network), define `matching_logits` again, with minus the
#   squared distance in place of the cosine. Then set `retrain`.
