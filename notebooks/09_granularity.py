# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Does the best α measure how fine-grained a task is?
#
# In Fig. 6 of Simon et al., scenes do best at α=1.3, actions at 1.5 and birds at 2.5. They conclude
# that finer tasks want a larger α, and that 1.5 is a good start anywhere. We repeat the sweep on
# **subsets, with a ResNet-18 in place of VGG16**, add aircraft, and put an interval on each best α.
#
# In short: in part. Scenes do want a small α and birds a large one, as in the paper. But actions,
# which should lie between them, want the largest that we tried, and so do aircraft. α=1.5 is a safe
# start for scenes and birds, and a poor one for aircraft. With λ held fixed, a larger α looks
# nearly twice as useful as it is.
#
# With the stored results the curves redraw in seconds. The photo figures at the end need the data
# sets, and take a few minutes. Measuring everything again takes about half an hour on one core.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run

# %%
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from orderless import AlphaNet, Explainer
from orderless.influence import fit_dual
from orderless.lab.data.tasks import Task
from orderless.lab.runs.code import Remembered
from orderless.lab.runs.frozen import CHANNELS, FrozenBackbone, by_each_head
from orderless.lab.runs.outcomes import pack, unpack
from orderless.lab.runs.study import Study
from orderless.lab.runs.sweep import sweep
from orderless.lab.runs.training import Job, Row
from orderless.lab.show import style
from orderless.lab.show.display import say, show_figure, show_paper_runs, show_table

study = Study("09_granularity", profile, device, retrain, executor, threads)

# %% [markdown]
# ## The experiment
#
# The backbone is frozen, α is set by hand, and only the last layer is fitted. 15 Scenes stands in
# for MIT Indoor 67, except in the `paper` profile.

# %%
TASKS = study.pick(
    quick={"scenes": Task("drawn-belly", 64), "birds": Task("drawn", 64)},
    standard={
        "scenes": Task("scenes", 448, per_class=(30, 30)),
        "actions": Task("actions", 448, per_class=(12, 12)),
        "birds": Task("cub-20", 448),
        "aircraft": Task("aircraft-20", 448, per_class=(25, 25)),
    },
    paper={
        "scenes": Task("indoor", 448),
        "actions": Task("actions", 448),
        "birds": Task("cub", 448),
        "aircraft": Task("aircraft", 448),
    },
)
ALPHAS = tuple(1 + step / 4 for step in range(9))
RESNET = "resnet18.a1_in1k"


@dataclass(frozen=True)
class Run:
    name: str
    task: Task
    seed: int = 0
    backbone: str = study.pick(quick=RESNET, standard=RESNET, paper="vgg16.tv_in1k")
    norm: str = study.pick(quick="root", standard="root", paper="root-after-sketch")
    alphas: tuple[float, ...] = study.pick(quick=ALPHAS[::2], standard=ALPHAS, paper=ALPHAS)
    splits: int = study.pick(quick=1, standard=4, paper=8)
    fixed_l2: float = 1e-3
    other_eps: float = 1e-6


def network(run: Run, alpha: float = 1.5, eps: float = 1e-3, classes: int = 2) -> AlphaNet:
    backbone, channels = FrozenBackbone(run.backbone, mixed=True), CHANNELS[run.backbone]
    head = {"alpha": alpha, "learn": False, "eps": eps, "dim": 8192, "norm": run.norm}
    return AlphaNet(backbone, channels, classes, seed=run.seed, **head)


# %% [markdown]
# The effects are a point or two, and so is the luck of one split. So we repeat the split. The first
# is the official one, and the second swaps its sides as far as their sizes allow. Each further pair
# deals every class's photos anew, in the same numbers.


# %%
def splits(labels: Tensor, official: int, count: int) -> Iterator[Tensor]:
    """Masks of the training photos. In the official split they are the first `official`."""
    chance, order = torch.Generator().manual_seed(0), torch.arange(len(labels))
    for number in range(count):
        if number:
            order = order.flip(0) if number % 2 else torch.randperm(len(labels), generator=chance)
        quotas = enumerate(labels[:official].bincount())
        chosen = torch.cat([order[labels[order] == label][:quota] for label, quota in quotas])
        yield torch.isin(torch.arange(len(labels)), chosen)


torch.stack([*splits(torch.tensor([0, 0, 1, 1, 0, 0, 1, 1]), official=4, count=4)]).int()

# %% [markdown]
# Two settings could pass for an effect of α.
#
# - **λ.** At small α all descriptors are alike, so the same penalty bites harder. We choose λ for
#   each α and split, by cross-validation on that split's training photos. Beside it we show a fixed
#   λ.
# - **ε.** The pool takes $(|y| + \varepsilon)^{\alpha - 1}$. Most features are exactly zero, and at
#   α=1.25 our ε of $10^{-3}$ turns each zero into 0.18. Beside it we show $10^{-6}$, at the same λ.


# %%
def measure(run: Run, job: Job) -> list[Row]:
    """For each α and variant, how many splits got each photo right."""
    both = run.task.load()
    settings = [(alpha, eps) for alpha in run.alphas for eps in (1e-3, run.other_eps)]
    nets = [network(run, *setting).to(job.device) for setting in settings]
    heads = [net.describe for net in nets]
    described = [by_each_head(job, nets[0], each, heads) for each in both]
    descriptors = dict(zip(settings, zip(*described, strict=True), strict=True))
    labels = torch.cat([each.labels for each in both])
    masks, rows = [*splits(labels, len(both[0]), run.splits)], []

    def row(alpha: float, variant: str, eps: float, l2s: list[float | None]) -> Row:
        job.report(f"α={alpha}, {variant}")
        z = torch.cat(descriptors[alpha, eps])
        duals = [fit_dual(z[m], labels[m], l2=l2) for m, l2 in zip(masks, l2s, strict=True)]
        right = torch.stack([dual.logits(z).argmax(1).cpu() == labels for dual in duals])
        held_out = ~torch.stack(masks)
        counts = {"right": pack((right & held_out).sum(0)), "tested": pack(held_out.sum(0))}
        return {"alpha": alpha, "variant": variant, "l2": [dual.l2 for dual in duals], **counts}

    for alpha in run.alphas:
        rows.append(chosen := row(alpha, "chosen λ", 1e-3, [None] * run.splits))
        rows.append(row(alpha, "fixed λ", 1e-3, [run.fixed_l2] * run.splits))
        rows.append(row(alpha, "other ε", run.other_eps, chosen["l2"]))
    return rows


runs = {name: Run(name, task) for name, task in TASKS.items()}
main = sweep(study, "main", runs.values(), network, measure)

# %% [markdown]
# ## A paired bootstrap
#
# The splits share their photos, so they are not independent. We resample the *photos* instead, each
# with its outcomes in all splits, and use the same resample at every α. Each resample gives a whole
# curve, and so a best α. The intervals cover the choice of test photos; the choice of training
# photos is averaged over, but not in them.


# %%
def resampled(results: pd.DataFrame, name: str, variant: str = "chosen λ") -> pd.DataFrame:
    """Accuracy in percent, (2,001, α): first as measured, then for each resample."""
    own = results[(results.name == name) & (results.variant == variant)]
    right, tested = unpack(own.right), unpack(own.tested)
    photos, chance = right.shape[1], np.random.default_rng(0)
    weights = np.vstack([np.ones(photos), chance.multinomial(photos, [1 / photos] * photos, 2000)])
    return pd.DataFrame(100 * (weights @ right.T) / (weights @ tested.T), columns=list(own.alpha))


def interval(draws: pd.Series) -> tuple[float, float, float]:
    """The measured value, and the ends of its 95% interval."""
    low, high = np.quantile(draws[1:], [0.025, 0.975], method="inverted_cdf")
    return draws[0], low, high


def shown(draws: pd.Series, spec: str = ".1f") -> str:
    value, low, high = interval(draws)
    return f"{value:{spec}} ({low:{spec}} to {high:{spec}})"


def best_alpha(curves: pd.DataFrame) -> pd.Series:
    """Where several tie, their mean."""
    tied = curves.ge(curves.max(axis=1) - 1e-9, axis=0)
    return tied @ curves.columns / tied.sum(axis=1)


accuracy = {name: resampled(main, name) for name in TASKS}

# %% [markdown]
# ## Fig. 6
#
# The paper divides each curve by its maximum, as on the left. That cancels the luck that all α
# share, so those bands are much narrower than the ones in the middle.

# %%
PAPER_BEST = {"scenes": 1.3, "actions": 1.5, "birds": 2.5}
SETS = " ".join(f"{name.capitalize()}: {task.describe()}." for name, task in TASKS.items())
MODEL = f"Frozen {Run.backbone} at {TASKS['birds'].size} pixels, sketched to 8,192 entries."
FOOTER = f"{SETS} {MODEL} {Run.splits} splits; 95% bootstrap intervals over photos."


def draw(axes: Axes, curves: pd.DataFrame, name: str, **line: str) -> None:
    value, low, high = np.array([interval(curves[alpha]) for alpha in curves]).T
    axes.plot(curves.columns, value, color=style.colour(name), **line)
    axes.fill_between(curves.columns, low, high, color=style.colour(name), alpha=0.13, linewidth=0)


fig6, (relative, absolute, bests) = style.subplots(1, 3, size=(12.4, 4.6), width_ratios=[3, 3, 2])
for name, curves in accuracy.items():
    draw(relative, curves.div(curves[curves.loc[0].idxmax()], axis=0), name, marker=".", label=name)
    draw(absolute, curves, name, marker=".")
    best, low, high = interval(best_alpha(curves))
    bests.plot([name, name], [low, high], color=style.colour(name))
    bests.plot(name, best, "o", color=style.colour(name))
marked = pd.Series({name: PAPER_BEST.get(name) for name in TASKS}, dtype=float)
bests.plot(np.arange(len(marked)) + 0.2, marked, color=style.INK, label="paper", **style.PAPER_MARK)
relative.set(xlabel="α", ylabel="accuracy over that at the best α", title="Normalised")
absolute.set(xlabel="α", ylabel="test accuracy (%)", title="Absolute")
bests.set(ylabel="α", ylim=(0.9, 3.3), xlim=(-0.5, len(TASKS) - 0.5), title="The best α")
relative.legend()
bests.legend(loc="upper left")
show_figure(study, fig6, "alpha_fig6", FOOTER)


# %%
def summary(results: pd.DataFrame) -> pd.DataFrame:
    rows = {}
    for name in results.name.unique():
        curves = resampled(results, name)
        rows[name] = {
            "best α": shown(best_alpha(curves), ".3g"),
            "paper's best α": PAPER_BEST.get(name, ""),
            "accuracy at 1.5 (%)": shown(curves[1.5]),
            "1.5 minus 1": shown(curves[1.5] - curves[1.0], "+.1f"),
            "2 minus 1.5": shown(curves[2.0] - curves[1.5], "+.1f"),
            "1.5 minus the best": shown(curves[1.5] - curves.max(axis=1), "+.1f"),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("data")


show_table(study, summary(main), "alpha_fig6_table")

# %% [markdown]
# The last column flatters the best α, which is picked on the very photos that score it. A best α of
# 1 or 3 is the end of our range, and the true one may lie beyond it.
#
# ## What λ and ε do to the curve

# %%
VARIANTS = {"chosen λ": "-", "fixed λ": "--", "other ε": ":"}
variants_figure, panels = style.subplots(1, len(TASKS), size=(12.4, 4.2))
for axes, name in zip(panels, TASKS, strict=True):
    for variant, dashes in VARIANTS.items():
        draw(axes, resampled(main, name, variant), name, linestyle=dashes, label=variant)
    axes.set(xlabel="α", title=name)
panels[0].set_ylabel("test accuracy (%)")
panels[0].legend(loc="lower right")
settings_key = f"The fixed λ is {Run.fixed_l2:g}; the other ε is {Run.other_eps:g}, not 0.001."
show_figure(study, variants_figure, "alpha_fig6_settings", f"{FOOTER} {settings_key}")

# %%
chosen_l2 = main[main.variant == "chosen λ"].explode("l2").l2.astype(float)
gains = {v: [resampled(main, name, v).loc[0] for name in TASKS] for v in VARIANTS}
gain = {v: np.mean([curve[2.0] - curve[1.0] for curve in own]) for v, own in gains.items()}
say(
    f"Averaged over the data sets, α=2 leads α=1 by {gain['chosen λ']:+.1f} points with λ chosen, "
    f"by {gain['fixed λ']:+.1f} with λ fixed, and by {gain['other ε']:+.1f} with the other ε. The "
    f"chosen λ runs from {chosen_l2.min():g} to {chosen_l2.max():g}, and is the smallest on offer "
    f"in {(chosen_l2 == 1e-7).mean():.0%} of the fits."
)

# %%
show_paper_runs(study, "main", summary)

# %% [markdown]
# ## Figs 2 and 7, beyond birds
#
# [The influence notebook](07_influence.ipynb) draws these two figures for birds. Here they are for
# the other data sets, on the official split's subset. So as not to pick the prettiest, we take the
# middle one of the photos that were always right at α=2, and of those that were always wrong.


# %%
@Remembered
def explainer_for(name: str, alpha: float) -> Explainer:
    photos = TASKS[name].load()[0]
    net = network(runs[name], alpha, classes=len(photos.class_names)).to(study.device)
    l2 = outcome(name, alpha).l2[0]
    return Explainer.fit(net, photos, l2=l2, class_names=photos.class_names, progress=False)


def outcome(name: str, alpha: float) -> pd.Series:
    return main.query("name == @name and alpha == @alpha and variant == 'chosen λ'").iloc[0]


def middle_photo(name: str, right: bool, alphas: list[float]) -> tuple[Tensor, int] | None:
    """Of the official test photos that every split got right, or wrong, at all these α."""
    photos, test = TASKS[name].load()
    rows = pd.DataFrame([outcome(name, alpha) for alpha in alphas])
    agreed = (unpack(rows.right) == right * unpack(rows.tested)).all(0)[len(photos) :]
    return test[int(np.flatnonzero(agreed)[agreed.sum() // 2])] if agreed.any() else None


OTHERS = [name for name in reversed(TASKS) if name != "birds"]
PHOTO_SETS = " ".join(f"{name.capitalize()}: {TASKS[name].describe()}." for name in OTHERS)
TITLE = {"weight": "bold", "fontsize": 12, "parse_math": False}

# %% tags=["photos"]
fig2, grid = style.subfigures(len(OTHERS), 2, size=(12.6, 7.5 * len(OTHERS)))
for pair, name in zip(grid.reshape(-1, 2), OTHERS, strict=True):
    explainer = explainer_for(name, 2.0)
    for panel, right in zip(pair, (True, False), strict=True):
        if example := middle_photo(name, right, [2.0]):
            e = explainer.explain(example[0])
            e.plot_matches(figure=panel)
            truth = "right" if right else f"wrong: it is {explainer.class_names[example[1]]}"
            panel.suptitle(f"{e.title}\n({truth})", **TITLE)
show_figure(study, fig2, "alpha_fig2_other_sets", f"{PHOTO_SETS} {MODEL} α=2.", photo=True)

# %% tags=["photos"]
fig7, rows_of_two = style.subfigures(len(OTHERS), 2, size=(12.6, 7.5 * len(OTHERS)))
for pair, name in zip(rows_of_two.reshape(-1, 2), OTHERS, strict=True):
    for panel, alpha in zip(pair, (1.0, 3.0), strict=True):
        if example := middle_photo(name, True, [1.0, 3.0]):
            e = explainer_for(name, alpha).explain(example[0])
            e.plot_matches(figure=panel)
            panel.suptitle(f"α={alpha:g}: {e.title}", **TITLE)
show_figure(study, fig7, "alpha_fig7_other_sets", f"{PHOTO_SETS} {MODEL}", photo=True)

# %% [markdown]
# And here are the same decisions as in Fig. 2, by their [reasons](07_influence.ipynb): the right
# one on the left, and the wrong one on the right.

# %% tags=["photos"]
reasons_figure, frames = style.explanations(len(OTHERS), 2)
for row, name in enumerate(OTHERS):
    explainer = explainer_for(name, 2.0)
    for panel, right in zip(frames[2 * row :], (True, False), strict=False):
        if example := middle_photo(name, right, [2.0]):
            explainer.explain(example[0]).plot(figure=panel, label=example[1])
show_figure(study, reasons_figure, "reasons_other_sets", f"{PHOTO_SETS} {MODEL} α=2.", photo=True)

# %% [markdown]
# ## What held
#
# The paper's order is *reproduced* for a pair of data sets if it holds in 97.5% of the resamples,
# *not reproduced* if it is reversed as often, and *inconclusive* otherwise. We call 1.5 a good
# default for a data set if its interval lies within two points of the best α's accuracy, and a poor
# one if it lies wholly further off.


# %%
def order_verdict(coarser: str, finer: str) -> str:
    step = best_alpha(accuracy[finer]) - best_alpha(accuracy[coarser])
    _, low, high = interval(step)
    word = "reproduced" if low > 0 else "not reproduced" if high < 0 else "inconclusive"
    return f"{coarser} below {finer}: {word} (so in {(step[1:] > 0).mean():.0%} of resamples)"


def default_verdict(name: str) -> str:
    loss = accuracy[name].max(axis=1) - accuracy[name][1.5]
    _, low, high = interval(loss)
    word = "good" if high <= 2 else "poor" if low > 2 else "unclear"
    return f"{word} for {name}, where it loses {shown(loss)} points"


ordered = [name for name in PAPER_BEST if name in TASKS]
pairs = dict.fromkeys([*pairwise(ordered), (ordered[0], ordered[-1])])
best_of = [f"{name} {shown(best_alpha(curves), '.3g')}" for name, curves in accuracy.items()]
say(
    f"- **The best α:** {'; '.join(best_of)}.\n"
    f"- **The paper's order:** {'; '.join(order_verdict(*pair) for pair in pairs)}.\n"
    f"- **1.5 as a default** is {'; '.join(map(default_verdict, TASKS))}."
)

# %% [markdown]
# ## To try
#
# - Set `backbone` to `"vit_small_patch14_dinov2.lvd142m"` in `Run`. Its features are signed and
#   never zero, so ε should stop mattering.
# - Remove `per_class` from `TASKS`, and watch the intervals narrow.
