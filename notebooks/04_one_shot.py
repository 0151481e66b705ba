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
# In one-shot learning, a network sees one example each of five characters that it has never met,
# and must say which of them a sixth drawing shows. Vinyals et al. reach 98.1% on the Omniglot
# characters, with 2×2 max pooling. In *Sorted Pooling in Convolutional Networks for One-shot
# Learning*, Horváth reports 98.9% with 3×3 [sorted pooling](01_rank_pooling.ipynb), a learned
# weighted mean of each window's K largest values. That changes two things at once, the window and
# the pooling, so we measure each alone. "The paper" and the figure numbers below are Horváth's.
#
# In short: we find no gain from sorted pooling. Our 2×2 baseline comes within half a point of
# 98.1%. Widening its window to 3×3 helps a little, and clearly so in a harder test with 20
# characters to choose from. Replacing the 3×3 max by sorted pooling then adds nothing that we can
# measure, and certainly not the paper's 0.8 points.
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
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.testing import assert_close

from lab.data.omniglot import DESCRIPTIONS, load_characters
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
# The votes $a_i$ are a softmax of the similarities $c_i$. A class's probability is the sum of its
# examples' votes, and the loss is minus the logarithm of the true class $y$'s:
#
# $$a_i = \frac{e^{c_i}}{\sum_j e^{c_j}}, \qquad P(y) = \sum_{i \in y} a_i, \qquad
# L = -\ln P(y) = \ln \sum_j e^{c_j} - \ln \sum_{i \in y} e^{c_i}.$$
#
# Define a logit for each class $n$, $\ell_n = \ln \sum_{i \in n} e^{c_i}$. Then $L = \ln \sum_n
# e^{\ell_n} - \ell_y$, which is plain cross-entropy on those logits.


# %%
def matching_logits(queries: Tensor, support: Tensor) -> Tensor:
    """Queries (..., q, D) and a support set (..., ways, shots, D) -> (..., q, ways).

    Only the support is normalised here. Queries of length 1 make the similarities cosines.
    """
    unit_support = F.normalize(support, dim=-1)
    similarities = torch.einsum("...qd,...wsd->...qws", queries, unit_support)
    return similarities.logsumexp(-1)


votes = cosines.exp() / cosines.exp().sum()
toy_loss = F.cross_entropy(matching_logits(F.normalize(query), support), torch.tensor([0]))
assert_close(toy_loss, -votes[0].sum().log())

# %% [markdown]
# Differentiating the two terms gives $\partial L / \partial c_i = a_i - [i \in y] \, a_i / P(y)$.
# Each wrong example is pushed away in proportion to its vote, and the right ones are pulled closer
# by as much in total.

# %%
free = cosines.clone().requires_grad_()
F.cross_entropy(free.logsumexp(1), torch.tensor(0)).backward()
in_class = torch.tensor([[1], [0], [0]])
assert_close(free.grad, votes - in_class * votes / votes[0].sum())

# %% [markdown]
# ## Why the query keeps its length
#
# Vinyals et al. say that $c_i$ is the cosine. Taken literally, that trains badly. The embedding
# comes out of a ReLU and a pool, so it has no negative entry, and a cosine lies between 0 and 1. At
# the very best the right examples have 1 and all others 0. With a query of length $s$, so that
# $c_i$ is $s$ times the cosine,
#
# $$L \ge \ln \big(1 + (N - 1) \, e^{-s}\big).$$

# %%
perfect = torch.eye(5).double()  # five classes at right angles
floors = {}
for length in (1, 10):
    best_logits = matching_logits(length * perfect, perfect[:, None])
    floors[length] = F.cross_entropy(best_logits, torch.arange(5)).item()
    assert math.isclose(floors[length], math.log(1 + 4 * math.exp(-length)))
say(
    f"With five ways, guessing has a loss of {math.log(5):.2f}. A perfect network still has "
    f"{floors[1]:.2f} at s=1, but {floors[10]:.0e} at s=10."
)

# %% [markdown]
# At $s = 1$ the loss stays high even for queries that are already right, so the hard cases get
# hardly more gradient than the easy ones. Public implementations of the matching network normalise
# the support alone, and so do we. The network can then give a longer embedding to a query that it
# is sure of. With one shot the decision is still that of the nearest cosine. [A
# control](#Other-pools,-and-the-literal-cosine) shows what the literal reading costs.
#
# ## The network
#
# It is that of Vinyals et al.: four blocks of 64 filters with batch norm and ReLU, on inverted
# 28×28 drawings. We pad the first two 3×3 pools and not the last two. Then the maps shrink 28, 14,
# 7, 3, 1 exactly as under 2×2 pools, and the window is the only difference.


# %%
EPOCHS = (1, 2, 3, 4, 6, 8, 10, 12)


@dataclass(frozen=True)
class Run:
    method: str = "max"
    seed: int = 0
    data: str = study.pick(quick="mnist-sample", standard="omniglot", paper="omniglot")
    width: int = study.pick(quick=8, standard=64, paper=64)
    unit_queries: bool = False  # True: the literal cosine
    ways: int = 5  # in training
    drawings: int = 4  # of each class, in training
    episodes_per_step: int = study.pick(quick=2, standard=6, paper=6)
    steps_per_epoch: int = study.pick(quick=1, standard=200, paper=2000)
    evaluate_at: tuple[int, ...] = study.pick(quick=(1, 2), standard=EPOCHS, paper=EPOCHS)
    lr: float = 1e-3
    test_episodes: int = study.pick(quick=20, standard=1000, paper=1000)


def pool(method: str, channels: int, padding: int) -> nn.Module:
    if method.startswith("sorted K="):
        return SortedPool2d(channels, 3, 2, padding, ranks=int(method.removeprefix("sorted K=")))
    if method.startswith("k="):
        return KthMaxPool2d(3, 2, padding, k=int(method.removeprefix("k=")))
    return {
        "max": nn.MaxPool2d(3, 2, padding),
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
    return nn.Sequential(*layers, nn.Flatten())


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


def as_queries(run: Run, embedded: Tensor) -> Tensor:
    return F.normalize(embedded, dim=-1) if run.unit_queries else embedded


def mistakes(run: Run, embedded: Tensor, ways: int, shots: int) -> list[int]:
    """The number of wrong queries in each test episode, from embeddings (classes, drawings, D)."""
    generator = torch.Generator().manual_seed(0)
    indices = [draw(embedded, ways, shots + QUERIES, generator) for _ in range(run.test_episodes)]
    episodes = embedded.flatten(0, 1)[torch.stack(indices)]  # (episode, way, drawing, D)
    support = episodes[:, :, :shots]
    queries = episodes[:, :, shots:].flatten(1, 2)
    predictions = matching_logits(as_queries(run, queries), support).argmax(2).cpu()
    labels = torch.arange(ways).repeat_interleave(QUERIES)
    return (predictions != labels).sum(1).tolist()


# %% [markdown]
# ## The recipe
#
# As in the original, training episodes are 5-way 1-shot. Embedding is the costly part, so we get
# the most from each image: an episode has four drawings of each class, and each of the four takes a
# turn as the support set for the other three. Neither paper names an optimiser or the number of
# steps. We take Adam at its usual rate, which falls to zero over the last third of the run.
#
# We chose the number of steps with the 2×2 max alone, on the split's validation characters.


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


def episode_loss(run: Run, embedded: Tensor) -> Tensor:
    """The mean loss of embeddings (ways, drawings, D), over every support and query drawing."""
    ways, drawings, _ = embedded.shape
    by_drawing = embedded.transpose(0, 1)
    logits = matching_logits(as_queries(run, by_drawing[:, None]), by_drawing[None, :, :, None])
    pair_logits = logits[~torch.eye(drawings, dtype=torch.bool)]  # (pair of drawings, query, way)
    labels = torch.arange(ways, device=embedded.device).repeat(len(pair_logits))
    return F.cross_entropy(pair_logits.flatten(0, 1), labels)


def fit(run: Run, job: Job) -> list[Row]:
    """A row for each epoch in `run.evaluate_at`, with each test episode's number of mistakes."""
    net = network(run).to(job.device, memory_format=torch.channels_last)
    known = load_characters(run.data).train.to(job.device)
    unseen = load_characters(run.data).test.to(job.device)
    optimiser = torch.optim.Adam(net.parameters(), run.lr)
    epochs = max(run.evaluate_at)
    steps = epochs * run.steps_per_epoch

    def falling_at_the_end(step: int) -> float:
        return min(1, 3 * (1 - step / steps))

    def losses(epoch: int) -> Iterator[Tensor]:
        for _ in range(run.steps_per_epoch):
            indices = draw(known, run.episodes_per_step * run.ways, run.drawings, None)
            episodes = embed(net, known.flatten(0, 1)[indices], job.device).split(run.ways)
            yield torch.stack([episode_loss(run, episode) for episode in episodes]).mean()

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
        scheduler=LambdaLR(optimiser, falling_at_the_end),
    )


# %% [markdown]
# To separate the two changes we train three networks, which differ only in their pools: the 2×2 max
# of Vinyals et al., a 3×3 max, and 3×3 sorted pooling. The paper does not say which K gave its
# 98.9%. We judge by K=4, which it uses everywhere else.

# %%
count = study.knob("seeds", quick=2, standard=5, paper=10)
PUBLISHED, SORTED = "2×2 max", "sorted K=4"
METHODS = [PUBLISHED, "max", SORTED]
runs = [Run(method, seed) for seed in range(count) for method in METHODS]
main = sweep(study, "main", runs, network, fit)

# %% [markdown]
# ## Intervals
#
# A mean error is uncertain for two reasons: another seed would train another network, and other
# episodes would be easier or harder. Each ± below is a 95% interval that covers both. For a
# difference between methods we subtract seed by seed and episode by episode, which cancels the luck
# that they share.


# %% tags=["folded"]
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


ONE_SHOT, TWENTY_WAYS = "5-way 1-shot", "20-way 1-shot"
baseline = crossed(100 - errors(main, PUBLISHED, ONE_SHOT))
assert baseline.mean >= 98.1 - 0.5 or profile != "standard"
say(f"With 2×2 max pools the network reaches {baseline:.2f}%, beside the published 98.1%.")

# %% [markdown]
# ## Error over training (the paper's Fig. 5)
#
# The three curves end close together, and all above Horváth's figure. The next table has the gaps.

# %% tags=["folded"]
FOOTER = f"{DESCRIPTIONS[Run.data]}. The same {Run.test_episodes:,} test episodes throughout."
trained_on = [epoch * Run.steps_per_epoch * Run.episodes_per_step for epoch in Run.evaluate_at]

fig5, curves = style.subplots(size=(7.5, 4.4))
for method in METHODS:
    points = [crossed(errors(main, method, ONE_SHOT, epoch)) for epoch in Run.evaluate_at]
    label = "3×3 max" if method == "max" else method
    style.band(curves, trained_on, points, style.colour(method), marker=".", label=label)
for accuracy, method, label in [(98.1, PUBLISHED, "Vinyals et al."), (98.9, SORTED, "Horváth")]:
    mark = {"color": style.colour(method), "label": label, **style.PAPER_MARK}
    curves.plot(1.04 * trained_on[-1], 100 - accuracy, **mark)
curves.set(xlabel="training episodes", ylabel="test error (%)", ylim=(0, None), title=ONE_SHOT)
curves.legend()
spread = f"95% intervals over episodes and {count} seeds. Diamonds are the published final errors."
show_figure(study, fig5, "sorted_fig5", f"{FOOTER} {spread}")

# %% [markdown]
# ## The window, or the pooling?
#
# Each row is a change in test error, in points, so a negative one is a gain. The last row changes
# both things at once, as the paper does; it reports −0.8 at five ways.

# %% tags=["folded"]
CHANGES = {
    "the window: 3×3 max minus 2×2 max": ("max", PUBLISHED),
    "the pooling: sorted minus 3×3 max": (SORTED, "max"),
    "both: sorted minus 2×2 max": (SORTED, PUBLISHED),
}
changes = {
    task: {name: f"{gap(main, new, task, over=old):+.2f}" for name, (new, old) in CHANGES.items()}
    for task in (ONE_SHOT, TWENTY_WAYS)
}
show_table(study, pd.DataFrame(changes).rename_axis("change"), "sorted_omniglot_changes")

# %% [markdown]
# ## Other pools, and the literal cosine
#
# The paper also says that mixing more values helps, and that the [k-th max](01_rank_pooling.ipynb)
# beats max pooling too. So we try sorted pooling of the K=2 and K=9 largest values, and the second
# and the fourth largest alone, written k=2 and k=4. These all have 3×3 windows, as does the row
# "max". They have one seed, so **their intervals cover the episodes alone**, and they give only
# hints. A last run takes the cosine literally.

# %%
CONTROLS = ["sorted K=2", "sorted K=9", "k=2", "k=4", "average"]
control_seeds = study.knob("seeds", quick=1, standard=1, paper=10)
others = [Run(method, seed) for seed in range(control_seeds) for method in CONTROLS]
every = pd.concat([main, sweep(study, "controls", others, network, fit)])
literal = sweep(study, "cosine", [Run(PUBLISHED, unit_queries=True)], network, fit)
say(
    f"With the literal cosine, the 2×2 network's training loss ends at {literal.loss.iloc[-1]:.2f} "
    f"and its accuracy at {crossed(100 - errors(literal, PUBLISHED, ONE_SHOT))}%."
)


# %% tags=["folded"]
def accuracies(results: pd.DataFrame) -> pd.DataFrame:
    rows = {
        method: {
            "seeds": runs.seed.nunique(),
            **{task: f"{crossed(100 - errors(results, method, task)):.2f}" for task in TASKS},
        }
        for method, runs in results.groupby("method", sort=False)
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("accuracy (%)")


published = pd.DataFrame({ONE_SHOT: [98.1, 98.9]}, ["Vinyals et al., 2×2 max", "Horváth, sorted"])
table = pd.concat([accuracies(every).astype(str), published]).fillna("")
show_table(study, table.rename_axis("accuracy (%)"), "sorted_omniglot_accuracy")

# %% tags=["folded"]
controls_figure, panels = style.subplots(1, 2, size=(10, 4), sharex=True, sharey=True)
for axes, task in zip(panels, [ONE_SHOT, TWENTY_WAYS], strict=True):
    gaps = {method: gap(every, method, task) for method in [PUBLISHED, SORTED, *CONTROLS]}
    style.dots(axes, gaps, "test error minus 3×3 max pooling's (points)", task)
    axes.axvline(0, color=style.INK)
key = f"95% intervals. The first two rows have {count} seeds, and the others {control_seeds}."
show_figure(study, controls_figure, "sorted_omniglot_controls", f"{FOOTER} {key}")

# %% tags=["folded"]
show_paper_runs(study, "main controls", accuracies)

# %% [markdown]
# ## What held
#
# In the single runs, mixing two values is level with the max or slightly better. Mixing nine, or
# taking a lower value alone, is worse. Horváth's network does beat the 2×2 max among 20 classes,
# but the whole gain comes from the larger window. Against a max pool of the same size, any gain
# from mixing four values is at most about a tenth of a point. None of our networks reaches 98.9%.

# %% [markdown]
# ## To try
#
# - Set `data` to `"omniglot-validation"` in `Run`, which never reads the test characters, and train
#   with 20 `ways`.
# - In a new cell above [The network](#The-network), define `matching_logits` again, with minus the
#   squared distance as the similarity. Then set `retrain`.

# %% [markdown]
# ## Appendix: the paper's claims, one by one
#
# The baseline error in each row is that of the 2×2 max at five ways. *Without the method* means
# with the 3×3 max. The last row compares with [MNIST](02_mnist.ipynb). Two methods are compared on
# the seeds that both have.

# %% tags=["folded"]
claims, GAP = Claims(study), "difference in error, in points"


def judge(item: str, says: str, found: Estimate, figure: str, **test: float) -> None:
    setting = Setting(f"Omniglot, seeds: {found.size}", found.size > 1, (100 - baseline.mean, 1.9))
    claims.add(item, says, GAP, found, "lower", setting, figure, **test)


FIG_5, CONCLUSION, DOTS = "Sorted Fig. 5", "Sorted, conclusion", "sorted_omniglot_controls.png"
for task in (ONE_SHOT, TWENTY_WAYS):
    item, test = (FIG_5, {"claimed": -0.8}) if task == ONE_SHOT else (CONCLUSION, {})
    found = gap(main, SORTED, task, over=PUBLISHED)
    judge(item, f"{task}: sorted beats the 2×2 max", found, DOTS, **test)
    judge(item, f"{task}: sorted beats max of the same window", gap(main, SORTED, task), DOTS)
judge(FIG_5, "K=9 beats K=2", gap(every, "sorted K=9", ONE_SHOT, over="sorted K=2"), DOTS)
for method in ("k=2", "k=4"):
    judge(CONCLUSION, f"{ONE_SHOT}: {method} beats max", gap(every, method, ONE_SHOT), DOTS)
found = gap(every, SORTED, ONE_SHOT, over="average")
judge("Sorted, section 1.1", f"{ONE_SHOT}: sorted beats the average", found, DOTS)

# %% tags=["folded"]
setting = Setting(f"Omniglot, seeds: {count}", True, (100 - baseline.mean, 1.9))
reached, what = crossed(100 - errors(main, SORTED, ONE_SHOT)), "accuracy at K=4, in %"
where = "higher", setting, "sorted_fig5.png"
same_window = crossed(100 - errors(main, "max", ONE_SHOT)).mean
says = "It passes the published 98.1%"
claims.add(FIG_5, says, what, reached, *where, bound=98.1, claimed=98.9, control=same_window)
digits = committed_runs("02_mnist", "main").query("epoch == 10")
found = unpaired(gap(main, SORTED, ONE_SHOT), paired(digits, "test_error", "sorted", "max"))
says, what = (
    "It gains most in one-shot learning",
    "sorted minus max on Omniglot, less that on MNIST, in points",
)
claims.add("Sorted, section 5.1", says, what, found, "lower", *where[1:])
claims.show()
