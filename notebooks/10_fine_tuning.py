# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Does a learned α beat bilinear pooling after fine-tuning?
#
# Table 1 of Simon et al. fine-tunes a VGG16 at two scales with a learned α, and beats bilinear
# pooling by just over a point on birds and on aircraft. We repeat it on **subsets, with a ResNet-18
# at a lower resolution**, and add the head that most people would try first: a plain mean. Then we
# run one data set whole, Stanford 40, against the paper's 86.0%.
#
# In short: not that we can measure. After fine-tuning, α-pooling and bilinear pooling end level on
# all three subsets, and only on aircraft is α-pooling clearly ahead of a plain mean. The learned α
# depends more on its start than on the task. On all of Stanford 40, a frozen ResNet-50 with
# α-pooling scores 83.9%: 0.6 ± 0.5 points above bilinear pooling, 0.7 ± 0.7 above a plain mean, and
# 2.1 short of the paper.
#
# With the stored results this notebook redraws in seconds, and needs no data. Training everything
# again takes about two and a half hours on one core; each sweep prints its own time.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run
seeds = None  # on birds; None: the profile's number
epochs = None  # of the whole network; None: the profile's number

# %%
import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import Tensor

from orderless import AlphaNet
from orderless.alpha import TimmBackbone
from orderless.influence import describe_all, fit_dual
from orderless.lab.data.in_memory import some_of_each
from orderless.lab.data.tasks import Task
from orderless.lab.runs.frozen import CHANNELS, FrozenBackbone, by_each_head
from orderless.lab.runs.outcomes import pack, unpack
from orderless.lab.runs.study import Study
from orderless.lab.runs.sweep import sweep
from orderless.lab.runs.training import Job, Row, mixed_precision
from orderless.lab.runs.two_step import Recipe, fit_everything, fit_last_layer
from orderless.lab.show import style
from orderless.lab.show.display import say, show_figure, show_paper_runs, show_table
from orderless.lab.show.stats import Estimate, crossed, direction, verdict

knobs = {"seeds": seeds, "epochs": epochs}
study = Study("10_fine_tuning", profile, device, retrain, executor, threads, **knobs)

# %% [markdown]
# ## The network
#
# The paper pools two scales together, with shorter sides of 560 and 224 pixels. We keep their
# ratio. The three heads share the backbone, the scales and the recipe. The two second-order ones
# are sketched to 8,192 entries, and end in a signed square root and an L2 normalisation.

# %%
TASKS = study.pick(
    quick={"birds": Task("drawn", 64), "actions": Task("drawn-belly", 64)},
    standard={
        "birds": Task("cub-20", 224),
        "aircraft": Task("aircraft-20", 224, per_class=(25, 25)),
        "actions": Task("actions-10", 224, per_class=(30, 50)),
    },
    paper={
        "birds": Task("cub", 560),
        **{name: Task(name, 560) for name in ("aircraft", "actions")},
    },
)
RESNET = "resnet18.a1_in1k"
HEADS = ["mean", "bilinear", "α-pooling"]
RECIPE = Recipe(epochs=study.knob("epochs", quick=1, standard=5, paper=50))


@dataclass(frozen=True)
class Run:
    name: str
    task: Task
    method: str = "α-pooling"
    start: float = 1.5  # of α, where it is learned
    seed: int = 0
    backbone: str = study.pick(quick=RESNET, standard=RESNET, paper="vgg16.tv_in1k")
    scales: tuple[float, ...] = (1.0, 0.4)
    norm: str = study.pick(quick="root", standard="root", paper="root-after-sketch")
    recipe: Recipe = RECIPE


def network(run: Run, classes: int = 2, keep: bool = True) -> AlphaNet:
    """With its backbone frozen, as in the first step."""
    alpha = {"mean": None, "bilinear": 2.0, "α-pooling": run.start}[run.method]
    head = {"alpha": alpha, "learn": run.method == "α-pooling", "dim": 8192, "norm": run.norm}
    backbone, channels = FrozenBackbone(run.backbone, mixed=True, keep=keep), CHANNELS[run.backbone]
    return AlphaNet(backbone, channels, classes, scales=run.scales, seed=run.seed, **head)


network(Run("birds", TASKS["birds"]))

# %% [markdown]
# ## Two steps
#
# A random last layer would send noise into a good backbone, so it is trained first, alone. That is
# a convex problem, and `fit_last_layer` solves it outright. Then `fit_everything` trains all of the
# network by SGD with momentum 0.9, on mirrored random crops. α gets ten times the rate and no
# decay, and batch norm keeps its pretrained statistics. [The parts notebook](08_parts.ipynb) shares
# these two functions.
#
# The falling rate and the clipped gradient are ours. We settled them in one short trial on a part
# of the aircraft's training photos.

# %%
RECIPE

# %% [markdown]
# Two things can go wrong in silence: a backbone that never moves, and a checkpoint that lacks some
# state, such as the sketch's hashes. So every run measures how far each of its convolutions has
# moved. And the first seed of α-pooling is saved, loaded into a net with other hashes and an
# untrained backbone, and tested again.


# %%
def marks(job: Job, net: AlphaNet, photos: Any) -> str:
    def decide(images: Tensor) -> Tensor:
        with mixed_precision(job.device, cpu_too=True):
            maps = net.eval().features(images.contiguous(memory_format=torch.channels_last))
        return net.classify(net.describe(maps)).argmax(1).cpu()

    return pack(describe_all(decide, photos, device=job.device) == photos.labels)


def least_moved(backbone: TimmBackbone, original: TimmBackbone) -> float:
    """The smallest relative change among the convolutions."""
    pairs = zip(backbone.parameters(), original.parameters(), strict=True)
    return min(((now - was).norm() / was.norm()).item() for now, was in pairs if was.dim() == 4)


def reloaded(run: Run, job: Job, net: AlphaNet) -> AlphaNet:
    saved = save({key: each.contiguous() for key, each in net.state_dict().items()})
    blank = network(replace(run, seed=run.seed + 1), net.num_classes)
    blank.backbone = TimmBackbone(run.backbone, pretrained=False)
    blank.load_state_dict(load(saved))
    return blank.to(job.device, memory_format=torch.channels_last)


# %%
def fit(run: Run, job: Job) -> list[Row]:
    photos, test = run.task.load()
    net = network(run, len(photos.class_names)).to(job.device)
    fit_last_layer(job, net, photos, run.recipe)

    def alpha() -> Row:
        return {} if run.method == "mean" else {"alpha": round(net.pool.alpha.item(), 4)}

    first_step = {"epoch": 0, "marks": marks(job, net, test), **alpha()}
    original = TimmBackbone(run.backbone).to(job.device, memory_format=torch.channels_last)
    net.backbone = copy.deepcopy(original)

    def evaluate(epoch: int) -> Row:
        if epoch < run.recipe.epochs:
            return alpha()
        row = {"marks": marks(job, net, test), "moved": least_moved(net.backbone, original)}
        if run == Run(run.name, run.task):
            row["reloaded_marks"] = marks(job, reloaded(run, job, net), test)
        return row | alpha()

    return [first_step, *fit_everything(job, net, photos, run.recipe, evaluate)]


count = study.knob("seeds", quick=1, standard=3, paper=3)
runs = [
    Run(name, task, method, seed=seed)
    for seed in range(count)
    for name, task in TASKS.items()
    for method in HEADS
    if seed == 0 or name == "birds"
]
main = sweep(study, "main", runs, network, fit)

# %%
tuned = main[(main.epoch == RECIPE.epochs) & ~main.diverged]
saved = tuned.dropna(subset="reloaded_marks")
assert (tuned.moved > 1e-6).all() and len(saved) and saved.marks.equals(saved.reloaded_marks)
say(
    f"In all {len(tuned)} runs, every convolution moved by at least {tuned.moved.min():.0e} of its "
    f"norm. All {len(saved)} checkpoints reloaded to the same right and wrong test photos."
)

# %% [markdown]
# ## Table 1
#
# Accuracy in percent, with 95% intervals over the test photos, and on birds over the seeds too.
# Differences are paired, photo by photo. Our numbers are for subsets, so compare our *differences*
# with the paper's, not our accuracies.

# %%
PAPER = {
    "birds": {"bilinear": 84.1, "α-pooling": 85.3},
    "aircraft": {"bilinear": 84.1, "α-pooling": 85.5},
    "actions": {"α-pooling": 86.0},
}


def scores(results: pd.DataFrame, name: str, method: str, epoch: int | None = None) -> np.ndarray:
    """(seed, photo): 100 where the decision is right, else 0; by default at the end."""
    at = results.epoch.max() if epoch is None else epoch
    own = results[(results.name == name) & (results.method == method) & (results.epoch == at)]
    return 100 * unpack(own.sort_values("seed").marks)


def lead(results: pd.DataFrame, name: str, over: str) -> Estimate:
    return crossed(scores(results, name, "α-pooling") - scores(results, name, over))


def table_1(results: pd.DataFrame) -> pd.DataFrame:
    rows = {}
    for name in results.name.unique():
        for method in HEADS:
            rows[name, method] = {
                "last layer only": f"{crossed(scores(results, name, method, epoch=0))}",
                "fine-tuned": f"{crossed(scores(results, name, method))}",
                "α-pooling minus it": f"{lead(results, name, method):+}" * (method != HEADS[-1]),
                "paper, whole set": PAPER[name].get(method, ""),
            }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["data", "head"])


SETS = " ".join(f"{name.capitalize()}: {task.describe()}." for name, task in TASKS.items())
SIDES = " and ".join(f"{TASKS['birds'].size * scale:.0f}" for scale in Run.scales)
FOOTER = f"{SETS} {Run.backbone} at {SIDES} pixels."
say(f"{FOOTER} {RECIPE.epochs} whole-network epochs; {count} seeds on birds, one elsewhere.")
show_table(study, table_1(main), "alpha_table1")

# %% [markdown]
# ## Does α find its task?
#
# The paper says that α adapts to the task, and ends near 2 on birds and aircraft. If the task
# decides, runs from different starts should close in on one value for each data set, and the
# fine-grained sets should end higher than the actions.

# %%
STARTS = study.pick(quick=[2.5], standard=[2.5], paper=[1.0, 2.0, 2.5, 3.0])
other_starts = [Run(name, task, start=start) for start in STARTS for name, task in TASKS.items()]
paths = pd.concat(
    [main[main.method == "α-pooling"], sweep(study, "starts", other_starts, network, fit)]
)

alpha_figure, panels = style.subplots(1, len(TASKS), size=(11, 3.9), sharey=True)
for axes, name in zip(panels, TASKS, strict=True):
    for _, own in paths[paths.name == name].groupby(["start", "seed"]):
        axes.plot(own.epoch, own.alpha, ".-", color=style.colour(name))
    axes.axhline(2, color=style.colour("bilinear"), linestyle=":", label="bilinear")
    axes.set(xlabel="whole-network epoch", title=name)
    axes.locator_params(axis="x", integer=True)
panels[0].set_ylabel("α")
panels[0].legend()
show_figure(study, alpha_figure, "alpha_fine_tuning_alpha", f"{FOOTER} A line for each run.")

# %%
ends = paths[paths.epoch == RECIPE.epochs].groupby(["name", "start"]).alpha.mean().unstack()
between_starts, between_tasks = np.ptp(ends, axis=1).mean(), np.ptp(ends, axis=0).mean()
decider = "task" if between_tasks > between_starts else "start"
show_table(study, ends.round(2).rename_axis(index="final α", columns="from"))

# %% [markdown]
# ## One scale, two apart, or two together?
#
# [Fig. 10](06_salient_matching.ipynb) argues for pooling all scales together, since only then can a
# feature match across scales. But together, the smaller scale has only a seventh of the locations,
# and so of the weight. Concatenating the scales' descriptors weights them equally. We try both with
# the backbone frozen and α=1.5, each with its own cross-validated λ.

# %%
POOLINGS = ["one scale", "concatenated", "joint"]


def compare_scales(run: Run, job: Job) -> list[Row]:
    photos, test = run.task.load()
    net = network(run).to(job.device)

    def concatenated(maps: list[Tensor]) -> Tensor:
        return F.normalize(torch.cat([net.describe(each) for each in maps], 1))

    heads = [lambda maps: net.describe(maps[0]), concatenated, net.describe]
    described = (by_each_head(job, net, each, heads) for each in (photos, test))
    return [
        {"method": method, "epoch": 0, **judged(known, photos.labels, unseen, test.labels)}
        for method, known, unseen in zip(POOLINGS, *described, strict=True)
    ]


def judged(
    known: Tensor, labels: Tensor, unseen: Tensor, answers: Tensor, l2: float | None = None
) -> Row:
    """Fit a last layer on the known descriptors, and mark its decisions on the unseen ones."""
    dual = fit_dual(known, labels, l2=l2)
    return {"l2": dual.l2, "marks": pack(dual.logits(unseen).argmax(1).cpu() == answers)}


frozen_runs = [Run(name, task, recipe=Recipe(epochs=0)) for name, task in TASKS.items()]
by_scale = sweep(study, "scales", frozen_runs, network, compare_scales)

# %%
joint_leads = {
    (name, method): crossed(scores(by_scale, name, "joint") - scores(by_scale, name, method))
    for name in TASKS
    for method in POOLINGS[:2]
}
scale_table = {
    name: {method: f"{crossed(scores(by_scale, name, method))}" for method in POOLINGS}
    | {f"joint minus {method}": f"{joint_leads[name, method]:+}" for method in POOLINGS[:2]}
    for name in TASKS
}
show_table(study, pd.DataFrame(scale_table).T.rename_axis("accuracy (%)"), "alpha_scales")

# %% [markdown]
# ## All of Stanford 40
#
# Now a number that can stand beside the paper's: all 40 actions, the official split, whole photos
# and no boxes. The backbone stays frozen, at one scale. Everything is chosen on training photos.
# The paper's Table 1 gives 86.0% and its text 83.5%; we take the higher mark.
#
# First the backbone. We take a few training photos of each class, fit on one half and score on the
# other, both ways round, with a plain mean and with α=1.5. The candidates are those that a CPU can
# run over the whole set in about half an hour; a larger one would probably score higher.

# %%
WHOLE = study.pick(
    quick=Task("drawn", 64), standard=Task("actions", 224), paper=Task("actions", 448)
)
CANDIDATES = [RESNET, "resnet50.a1_in1k", "vit_small_patch14_dinov2.lvd142m"]
candidates = study.pick(quick=[RESNET], standard=CANDIDATES, paper=[*CANDIDATES, Run.backbone])
FROZEN = Run("actions", WHOLE, scales=(1.0,), recipe=Recipe(epochs=0))


def held_out_accuracy(descriptors: Tensor, labels: Tensor, fitted: Tensor) -> float:
    """Fit on the `fitted` indices, with the paper's decay, and score on the others."""
    others = torch.ones_like(labels, dtype=torch.bool).index_fill(0, fitted, False)
    l2 = RECIPE.first_decay * descriptors.square().sum(1).mean().item()
    row = judged(descriptors[fitted], labels[fitted], descriptors[others], labels[others], l2)
    return 100 * unpack([row["marks"]]).mean()


def try_backbone(run: Run, job: Job) -> list[Row]:
    photos = run.task.load()[0]
    few = some_of_each(photos.labels, 8)
    nets = [network(replace(run, method=m), keep=False).to(job.device) for m in TRIED]
    subset = torch.utils.data.Subset(photos, few.tolist())
    described = by_each_head(job, nets[0], subset, [net.describe for net in nets])
    halves = [torch.arange(first, len(few), 2) for first in (0, 1)]
    return [
        {"method": method, "accuracy": held_out_accuracy(each, photos.labels[few], half)}
        for method, each in zip(TRIED, described, strict=True)
        for half in halves
    ]


TRIED = ["mean", "α-pooling"]
trials = [replace(FROZEN, name="a few actions", backbone=name) for name in candidates]
tried = sweep(study, "backbones", trials, network, try_backbone)
best_backbone = tried.groupby("backbone").accuracy.mean().idxmax()
by_backbone = tried.pivot_table("accuracy", "backbone", "method").round(1)
show_table(
    study, by_backbone.rename_axis(columns="held-out accuracy (%)"), "alpha_actions_backbones"
)

# %% [markdown]
# Then α. For each value we fit on a quarter of the training photos and score on the rest. Last,
# each head is fitted on all the training photos, with its own cross-validated λ, and tested once.

# %%
GRID = [1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0]


def whole_set(run: Run, job: Job) -> list[Row]:
    photos, test = run.task.load()
    nets = {alpha: network(replace(run, start=alpha), keep=False) for alpha in GRID}
    nets[None] = network(replace(run, method="mean"), keep=False)

    def described(some: Any, alphas: list[float | None]) -> dict[float | None, Tensor]:
        heads = [nets[alpha].to(job.device).describe for alpha in alphas]
        return dict(zip(alphas, by_each_head(job, nets[None], some, heads), strict=True))

    known = described(photos, [*nets])
    quarter = some_of_each(photos.labels, max(1, int(photos.labels.bincount().min()) // 4))
    trial = [held_out_accuracy(known[alpha], photos.labels, quarter) for alpha in GRID]
    heads = {"mean": None, "bilinear": 2.0, "α-pooling": GRID[np.argmax(trial)]}
    unseen = described(test, [*dict.fromkeys(heads.values())])
    rows = {a: judged(known[a], photos.labels, unseen[a], test.labels) for a in unseen}
    return [
        {"method": m, "epoch": 0, "alpha": a, "trial": trial, **rows[a]} for m, a in heads.items()
    ]


whole = sweep(study, "whole", [replace(FROZEN, backbone=best_backbone)], network, whole_set)
chosen = whole.iloc[-1]
held_out = ", ".join(f"{each:.1f}% at {a:g}" for a, each in zip(GRID, chosen.trial, strict=True))
say(f"On training photos, {best_backbone} scores {held_out}. So α is {chosen.alpha:g}.")

# %%
on_whole = {method: crossed(scores(whole, "actions", method)) for method in HEADS}
whole_leads = {over: lead(whole, "actions", over) for over in HEADS[:2]}

whole_figure, (levels, leads) = style.subplots(1, 2, size=(10, 3.9))
for method, point in on_whole.items():
    levels.errorbar(method, point.mean, point.margin, fmt="o", color=style.colour(method))
levels.plot(
    "α-pooling", 86.0, color=style.INK, label="the paper: VGG16, fine-tuned", **style.PAPER_MARK
)
levels.set(xlabel="head", ylabel="test accuracy (%)", title="One backbone, three heads")
levels.legend(loc="upper left")
for over, point in whole_leads.items():
    leads.errorbar(f"minus {over}", point.mean, point.margin, fmt="o", color=style.colour(over))
leads.axhline(0, color=style.INK)
leads.set(ylabel="difference (points)", title=f"α-pooling at {chosen.alpha:g}, paired by photo")
for axes in (levels, leads):
    axes.margins(x=0.3, y=0.15)
tested = f"95% intervals over all {len(chosen.marks):,} test photos."
whole_footer = f"{WHOLE.describe()}. Frozen {best_backbone} at {WHOLE.size} pixels. {tested}"
show_figure(study, whole_figure, "alpha_actions_whole", whole_footer)

# %%
show_paper_runs(study, "main", table_1)

# %% [markdown]
# ## What held
#
# A claim is *reproduced* if our 95% interval lies wholly on the paper's side of zero, *not
# reproduced* if it lies wholly on the other, and *inconclusive* otherwise.


# %%
def verdicts(differences: dict[str, Estimate]) -> str:
    return "; ".join(f"{name} {verdict(d, 'higher')} ({d:+})" for name, d in differences.items())


second_step = {n: scores(main, n, "α-pooling") - scores(main, n, "α-pooling", 0) for n in TASKS}
ours, plain = on_whole["α-pooling"], on_whole["mean"]
say(
    f"- **All of Stanford 40:** α-pooling's accuracy is {direction(whole_leads['bilinear'])} than "
    f"bilinear pooling's ({whole_leads['bilinear']:+.2f} points), and "
    f"{direction(whole_leads['mean'])} than a plain mean's ({whole_leads['mean']:+.2f}).\n"
    f"- **Beside the paper's 86.0%** its {ours}% is {ours.mean - 86:+.1f} points. The backbone "
    f"with a plain mean accounts for {plain.mean - 86:+.1f} of them, and the pooling for "
    f"{ours.mean - plain.mean:+.1f}.\n"
    f"- **A learned α beats bilinear pooling:** "
    f"{verdicts({name: lead(main, name, 'bilinear') for name in TASKS})}.\n"
    f"- **And a plain mean:** {verdicts({name: lead(main, name, 'mean') for name in TASKS})}.\n"
    f"- **The second step helps α-pooling:** "
    f"{verdicts({name: crossed(each) for name, each in second_step.items()})}.\n"
    f"- **Does α track the task?** Its final value depends more on the {decider}. Starts that lay "
    f"{np.ptp(ends.columns):g} apart end {between_starts:.2f} apart, while from one start the "
    f"tasks end {between_tasks:.2f} apart.\n"
    f"- **Joint pooling minus concatenation,** of whose accuracy the paper says nothing: "
    + "; ".join(f"{name} {joint_leads[name, 'concatenated']:+}" for name in TASKS)
    + "."
)

# %% [markdown]
# ## To try
#
# - Pass `-p epochs 30`, and see whether the starts meet.
# - Remove `per_class` from `TASKS` to use every photo of these classes.
