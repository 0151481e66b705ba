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
# that finer tasks want a larger α, and that 1.5 is a good start anywhere. We repeat the sweep with
# their backbone and head, on all of Stanford 40 and on **stand-ins for the other sets**. We add
# aircraft, and put an interval on each best α.
#
# In short: in part. Scenes do want a small α, and α=1.5 is a good start on all four sets. But the
# other three curves have a flat top, so they have no one best α, and birds want no more than
# actions do. On those three, α-pooling clearly beats a mean with the same root and L2.
#
# With the stored results the curves redraw in seconds. The photo figures at the end need the data
# sets. Each sweep prints how long it took to measure, which is mostly VGG16's time.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run

# %%
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from lab.data.tasks import Task
from lab.runs.code import Remembered
from lab.runs.frozen import CHANNELS, FrozenBackbone, by_each_head
from lab.runs.outcomes import pack, unpack
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row
from lab.show import style
from lab.show.claims import Claims, Setting
from lab.show.display import say, show_figure, show_paper_runs, show_table
from lab.show.stats import Estimate, estimate, unpaired
from orderless import AlphaNet, Explainer
from orderless.alpha import MeanPool
from orderless.influence import fit_dual

study = Study("09_granularity", profile, device, retrain, executor, threads)

# %% [markdown]
# ## The experiment
#
# As in the paper, VGG16 is frozen and sees 448 pixels, α is set by hand, and only the last layer is
# fitted. The head is the authors': a sketch of 8,192 entries, the signed square root, then L2.
# Beside it stands a plain mean with the same root and L2. We use all of Stanford 40, and every
# photo of 20 birds and 20 aircraft. 15 Scenes stands in for MIT Indoor 67. The `paper` profile
# takes the paper's sets whole.
#
# Two things depart from the paper. We take each photo's central square, or squeeze an aircraft into
# one, and the backbone runs in bfloat16 where the processor has it.

# %%
TASKS = study.pick(
    quick={"scenes": Task("drawn-belly", 64), "birds": Task("drawn", 64)},
    standard={
        "scenes": Task("scenes", 448),
        "actions": Task("actions", 448),
        "birds": Task("cub-20", 448),
        "aircraft": Task("aircraft-20", 448),
    },
    paper={
        "scenes": Task("indoor", 448),
        "actions": Task("actions", 448),
        "birds": Task("cub", 448),
        "aircraft": Task("aircraft", 448),
    },
)
GRID = (0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0)
ALPHAS = study.pick(quick=GRID[2:-1], standard=GRID, paper=GRID)
VGG = "vgg16.tv_in1k"


@dataclass(frozen=True)
class Run:
    name: str
    task: Task
    alpha: float | None = 1.5  # None: the mean
    eps: float = 1e-3
    splits: int = 1
    seed: int = 0
    backbone: str = study.pick(quick="resnet18.a1_in1k", standard=VGG, paper=VGG)
    l2s: tuple[float, ...] = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)
    fixed_l2: float = 5e-6  # the authors'


def network(run: Run, classes: int = 2) -> AlphaNet:
    """The authors' head or the normalised mean, on a frozen backbone."""
    backbone = FrozenBackbone(run.backbone, mixed=True)
    channels = CHANNELS[run.backbone]
    if run.alpha is None:
        return AlphaNet(backbone, channels, classes, pool=MeanPool(), norm="root")
    return AlphaNet(
        backbone,
        channels,
        classes,
        alpha=run.alpha,
        learn=False,
        eps=run.eps,
        dim=8192,
        norm="root-after-sketch",
        seed=run.seed,
    )


# %% [markdown]
# The effects are a point or two, which a few hundred test photos cannot show. So on the two small
# sets we use a second split, which swaps the official one's sides as far as their sizes allow. Any
# further pair would deal every class's photos anew, in the same numbers.


# %%
def splits(labels: Tensor, official: int, count: int) -> Iterator[Tensor]:
    """Masks of the training photos. In the official split they are the first `official`."""
    generator = torch.Generator().manual_seed(0)
    quotas = labels[:official].bincount()
    order = torch.arange(len(labels))
    for number in range(count):
        if number % 2:
            order = order.flip(0)
        elif number:
            order = torch.randperm(len(labels), generator=generator)
        mask = torch.zeros(len(labels), dtype=torch.bool)
        for label, quota in enumerate(quotas):
            members = order[labels[order] == label]
            mask[members[:quota]] = True
        yield mask


torch.stack([*splits(torch.tensor([0, 0, 1, 1, 0, 0, 1, 1]), official=4, count=4)]).int()

# %% [markdown]
# Two settings could pass for an effect of α.
#
# - **λ.** At small α all descriptors are alike, so the same penalty bites harder. We choose λ for
#   each α and split, by cross-validation on that split's training photos. Beside it we show the
#   authors' fixed λ.
# - **ε.** The pool takes $(|y| + \varepsilon)^{\alpha - 1}$. Most features are exactly zero, and at
#   α=1.25 our ε of $10^{-3}$ turns each zero into 0.18. On the birds we also try $10^{-6}$.
#
# Each photo's feature map is kept on disk as soon as it is made, so a run that is killed resumes
# there.


# %%
@partial(Remembered, most=1)
def described(run: Run, device: torch.device) -> dict[float | None, Tensor]:
    """Every head's descriptors of the training and then the test photos, from one pass."""
    photos, test = run.task.load()
    nets = {alpha: network(replace(run, alpha=alpha)).to(device) for alpha in (None, *ALPHAS)}
    heads = [net.describe for net in nets.values()]
    of_training = by_each_head(nets[None], photos, heads, device)
    of_test = by_each_head(nets[None], test, heads, device)
    descriptors = {}
    for head, alpha in enumerate(nets):
        descriptors[alpha] = torch.cat([of_training[head], of_test[head]])
    return descriptors


def measure(run: Run, job: Job) -> list[Row]:
    """A row for each choice of λ: how many splits tested each photo, and how many got it right."""
    photos, test = run.task.load()
    z = described(replace(run, alpha=None), job.device)[run.alpha]
    labels = torch.cat([photos.labels, test.labels])
    masks = torch.stack([*splits(labels, len(photos), run.splits)])
    tested = ~masks  # (split, photo)

    def row(variant: str, **penalty: Any) -> Row:
        duals = [fit_dual(z[mask], labels[mask], **penalty) for mask in masks]
        right = torch.stack([dual.logits(z).argmax(1).cpu() == labels for dual in duals])
        return {
            "variant": variant,
            "l2": [dual.l2 for dual in duals],
            "right": pack((right & tested).sum(0)),
            "tested": pack(tested.sum(0)),
        }

    return [row("chosen λ", among=run.l2s), row("fixed λ", l2=run.fixed_l2)]


SPLITS = study.pick(quick={}, standard={"birds": 2, "aircraft": 2}, paper={})
runs = {name: Run(name, task, splits=SPLITS.get(name, 1)) for name, task in TASKS.items()}
every = [replace(run, alpha=alpha) for run in runs.values() for alpha in (None, *ALPHAS)]
main = sweep(study, "main", every, network, measure)
OTHER_EPS = 1e-6
faint = [replace(runs["birds"], alpha=alpha, eps=OTHER_EPS) for alpha in ALPHAS]
other_eps = sweep(study, "epsilon", faint, network, measure)

# %% [markdown]
# ## A paired bootstrap
#
# We resample the test *photos*, each with its outcomes in all splits, and use the same resample at
# every α. Each resample gives a whole curve, and so a best α. The intervals cover the choice of
# test photos, but not that of the training photos or of the sketch's hashes.


# %%
def outcomes(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """(row, photo), twice: how often each photo that was tested came out right, and was tested."""
    right, tested = unpack(rows.right), unpack(rows.tested)
    return right[:, tested[0] > 0], tested[:, tested[0] > 0]


def outcome(results: pd.DataFrame, name: str, alpha: float | None) -> pd.Series:
    rows = results[(results.name == name) & (results.variant == "chosen λ")]
    return rows[rows.alpha.isna() if alpha is None else rows.alpha == alpha].iloc[0]


def gain(name: str, alpha: float, over: float | None, results: pd.DataFrame = main) -> Estimate:
    """In points of accuracy, paired by photo. `over=None` is the mean."""
    (first, second), tested = outcomes(
        pd.DataFrame(outcome(results, name, a) for a in (alpha, over))
    )
    return estimate(100 * (first - second) / tested.mean())


def resampled(results: pd.DataFrame, name: str, variant: str = "chosen λ") -> pd.DataFrame:
    """Accuracy in percent, (2,001, α): first as measured, then for each resample."""
    rows = results[(results.name == name) & (results.variant == variant) & results.alpha.notna()]
    right, tested = outcomes(rows.sort_values("alpha"))
    photos, chance = right.shape[1], np.random.default_rng(0)
    weights = np.vstack([np.ones(photos), chance.multinomial(photos, [1 / photos] * photos, 2000)])
    percentages = 100 * (weights @ right.T) / (weights @ tested.T)
    return pd.DataFrame(percentages, columns=sorted(rows.alpha))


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
FOOTER = f"{SETS} {MODEL} 95% bootstrap intervals over photos."


def draw(axes: Axes, curves: pd.DataFrame, name: str, **line: str) -> None:
    value, low, high = np.array([interval(curves[alpha]) for alpha in curves]).T
    axes.plot(curves.columns, value, color=style.colour(name), **line)
    axes.fill_between(curves.columns, low, high, color=style.colour(name), alpha=0.13, linewidth=0)


fig6, (relative, absolute, bests) = style.subplots(1, 3, size=(12.4, 4.6), width_ratios=[3, 3, 2])
for name, curves in accuracy.items():
    draw(relative, curves.div(curves[curves.loc[0].idxmax()], axis=0), name, marker=".", label=name)
    draw(absolute, curves, name, marker=".")
    right, tested = outcomes(pd.DataFrame([outcome(main, name, None)]))
    absolute.axhline(100 * right.sum() / tested.sum(), color=style.colour(name), linestyle=":")
    best, low, high = interval(best_alpha(curves))
    bests.plot([name, name], [low, high], color=style.colour(name))
    bests.plot(name, best, "o", color=style.colour(name))
marked = pd.Series({name: PAPER_BEST.get(name) for name in TASKS}, dtype=float)
bests.plot(np.arange(len(marked)) + 0.2, marked, color=style.INK, label="paper", **style.PAPER_MARK)
relative.set(xlabel="α", ylabel="accuracy over that at the best α", title="Normalised")
absolute.set(xlabel="α", ylabel="test accuracy (%)", title="Absolute; dotted: the normalised mean")
bests.set(ylabel="α", ylim=(0.4, 4.5), xlim=(-0.5, len(TASKS) - 0.5), title="The best α")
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
            "1.5 minus the normalised mean": f"{gain(name, 1.5, None, results):+}",
            "1.5 minus 1": shown(curves[1.5] - curves[1.0], "+.1f"),
            "2 minus 1.5": shown(curves[2.0] - curves[1.5], "+.1f"),
            "1.5 minus the best": shown(curves[1.5] - curves.max(axis=1), "+.1f"),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("data")


show_table(study, summary(main), "alpha_fig6_table")
tops = {name: curves.loc[0].idxmax() for name, curves in accuracy.items()}
level = {
    name: [f"{alpha:g}" for alpha in ALPHAS if not gain(name, top, alpha).low > 0]
    for name, top in tops.items()
}
say(
    f"{sum(ALPHAS[0] < top < ALPHAS[-1] for top in tops.values())} of the {len(tops)} best α lie "
    "inside the grid. The α that are not clearly below the best are "
    + "; ".join(f"{', '.join(alphas)} for {name}" for name, alphas in level.items())
    + "."
)

# %% [markdown]
# The last column flatters the best α, which is picked on the very photos that score it.
#
# ## What λ and ε do to the curve

# %%
VARIANTS = {"chosen λ": "-", "fixed λ": "--"}
variants_figure, panels = style.subplots(1, len(TASKS), size=(12.4, 4.2))
for axes, name in zip(panels, TASKS, strict=True):
    for variant, dashes in VARIANTS.items():
        draw(axes, resampled(main, name, variant), name, linestyle=dashes, label=variant)
    if name == "birds":
        draw(axes, resampled(other_eps, name), name, linestyle=":", label="other ε")
        axes.legend(loc="lower right")
    axes.set(xlabel="α", title=name)
panels[0].set_ylabel("test accuracy (%)")
settings_key = f"The fixed λ is {Run.fixed_l2:g}; the other ε is {OTHER_EPS:g}, not {Run.eps:g}."
show_figure(study, variants_figure, "alpha_fig6_settings", f"{FOOTER} {settings_key}")

# %%
chosen_l2 = main[main.variant == "chosen λ"].explode("l2").l2.astype(float)
gains = {v: [resampled(main, name, v).loc[0] for name in TASKS] for v in VARIANTS}
rise = {v: np.mean([curve[2.0] - curve[1.0] for curve in curves]) for v, curves in gains.items()}
at_an_end = chosen_l2.isin([Run.l2s[0], Run.l2s[-1]])
say(
    f"Averaged over the data sets, α=2 leads α=1 by {rise['chosen λ']:+.1f} points with λ chosen, "
    f"and by {rise['fixed λ']:+.1f} with λ fixed. Of the λ on offer, {Run.l2s[-1]:g} to "
    f"{Run.l2s[0]:g}, those chosen run from {chosen_l2.min():g} to {chosen_l2.max():g}. "
    f"{at_an_end.sum()} of {len(chosen_l2)} lie at an end."
)

# %%
show_paper_runs(study, "main", summary)

# %% [markdown]
# ## Figs 2 and 7, beyond birds
#
# [The influence notebook](07_influence.ipynb) draws these two figures for birds. Here is the first
# for the other data sets, and the second for a scene, as in the paper. So as not to pick the
# prettiest, we take the middle one of the photos that were always right at α=2, and of those that
# were always wrong.


# %%
@Remembered
def explainer_for(name: str, alpha: float) -> Explainer:
    photos = TASKS[name].load().train
    net = network(replace(runs[name], alpha=alpha), len(photos.class_names)).to(study.device)
    l2 = outcome(main, name, alpha).l2[0]
    return Explainer.fit(net, photos, l2=l2, class_names=photos.class_names, progress=False)


def middle_photo(name: str, right: bool, alphas: list[float]) -> tuple[Tensor, int] | None:
    """Of the official test photos that every split got right, or wrong, at all these α."""
    photos, test = TASKS[name].load()
    rows = pd.DataFrame([outcome(main, name, alpha) for alpha in alphas])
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
fig7, halves = style.subfigures(1, 2, size=(12.6, 7.8))
for panel, alpha in zip(halves, (1.0, 3.0), strict=True):
    if example := middle_photo("scenes", True, [1.0, 3.0]):
        e = explainer_for("scenes", alpha).explain(example[0])
        e.plot_matches(figure=panel)
        panel.suptitle(f"α={alpha:g}: {e.title}", **TITLE)
scene_footer = f"{TASKS['scenes'].describe()}. {MODEL}"
show_figure(study, fig7, "alpha_fig7_other_sets", scene_footer, photo=True)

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
# We test the paper's best α of each data set against its best α of another, photo by photo; 1.25 is
# our grid's nearest to its 1.3. We call 1.5 a good start if it loses less than two points.

# %%
claims = Claims(study)


def where(*names: str) -> tuple[Setting, str]:
    scale = f"{' and '.join(TASKS[name].briefly() for name in names)}, frozen {Run.backbone}"
    return Setting(scale, all(TASKS[name].papers_own for name in names)), "alpha_fig6.png"


for name, best, rival in [("scenes", 1.25, 2.5), ("actions", 1.5, 2.5), ("birds", 2.5, 1.5)]:
    if name in TASKS:
        says, what = (
            f"{name.capitalize()} do best near α={PAPER_BEST[name]}",
            f"accuracy at {best} minus that at {rival}",
        )
        found = gain(name, best, rival)
        claims.add("Alpha Fig. 6", says, what, found, "higher", *where(name))
for finer, coarser in [("birds", "scenes"), ("actions", "scenes"), ("birds", "actions")]:
    if {finer, coarser} <= TASKS.keys():
        says, what = (
            f"{finer.capitalize()} want a larger α than {coarser}",
            "difference of their gains from 1.25 to 2.5",
        )
        found = unpaired(gain(finer, 2.5, 1.25), gain(coarser, 2.5, 1.25))
        claims.add("Alpha Fig. 6", says, what, found, "higher", *where(finer, coarser))
for name, curves in accuracy.items():
    best = curves.loc[0].idxmax()
    says, what = f"1.5 is a good start for {name}", f"points lost beside α={best:g}"
    claims.add(
        "Alpha, section 6", says, what, gain(name, best, 1.5), "lower", *where(name), bound=2
    )
for name in TASKS:
    says, what = (
        f"α-pooling beats the average on {name}",
        "α=1.5 minus the normalised mean, in points",
    )
    found = gain(name, 1.5, None)
    claims.add("Alpha, abstract", says, what, found, "higher", *where(name))
claims.untested("Alpha Fig. 6", "VGG-M shows the same trend", "timm has no VGG-M")
claims.show()

# %% [markdown]
# ## To try
#
# - Set `backbone` to `"vit_small_patch14_dinov2.lvd142m"` in `Run`. Its features are signed and
#   never zero, so ε should stop mattering.
# - Raise `SPLITS` for the birds, and see how much of their best α is the luck of one split.
