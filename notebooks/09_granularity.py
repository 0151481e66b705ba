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
# [α-pooling](05_alpha_pooling.ipynb) turns a feature map into one vector. Its exponent α says how
# far the strongest locations dominate: at α=1 all count alike, as in an average, and α=2 is
# bilinear pooling. Simon et al. find that scenes are classified best at α=1.3, human actions at
# 1.5, and bird species at 2.5. They conclude that finer tasks want a larger α, and that 1.5 is a
# good start anywhere. We repeat that experiment, their Fig. 6, add aircraft, and put an interval on
# each best α.
#
# In short: the best α says little about how fine a task is. α=1.5 is a good start on all four data
# sets, and scenes alone do about as well at α=1. For actions, birds and aircraft, accuracy is
# nearly flat from 1.5 to 2.5, so the best α does not tell those tasks apart. On these three,
# α-pooling clearly beats the average.
#
# With the stored results the curves redraw in seconds. The photo figures at the end need the data
# sets. [How to read these notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run

# %% tags=["folded"]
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
from orderless import AlphaNet, AlphaPool, Explainer
from orderless.alpha import MeanPool
from orderless.influence import fit_dual

study = Study("09_granularity", profile, device, retrain, executor, threads)

# %% [markdown]
# ## Why the task might matter
#
# A kitchen is a kitchen all over the photo, but two warblers may differ only in a stripe above the
# eye. Take a feature map with one channel and 49 locations. One of them, the stripe, has the value
# 4, and the others have 1. With one channel, α-pooling is the mean of $y_i^\alpha$, so the stripe's
# share of the result is
#
# $$\frac{4^\alpha}{4^\alpha + 48}.$$

# %%
stripe, rest = torch.full((1, 1, 1), 4.0), torch.ones(1, 1, 48)  # (batch, channels, locations)


def stripes_share(alpha: float) -> float:
    pool = AlphaPool(alpha, learn=False, eps=0)
    return (pool(stripe) / 49 / pool([stripe, rest])).item()


assert abs(stripes_share(2) - 16 / 64) < 1e-6
{f"α={alpha}": f"{stripes_share(alpha):.0%}" for alpha in (1, 1.5, 2, 3, 4)}

# %% [markdown]
# At α=1 the stripe is drowned, and at α=4 it drowns everything else. So a task that turns on small
# details should want a large α, and one that turns on the whole picture a small one. Does it?

# %% [markdown]
# ## The experiment
#
# As in the paper, a frozen VGG16 sees 448 pixels, α is set by hand, and only the last layer is
# fitted. With 512 channels the pool has an entry for each pair of them. After it come the authors'
# three steps: a random *sketch* that compresses it to 8,192 entries, a signed square root, and L2
# normalisation. Our baseline is the plain average, with the same root and normalisation.
#
# Of the paper's three data sets we use one whole, the Stanford 40 actions. For birds we take 20 of
# CUB's 200 species, and for scenes we take 15 Scenes instead of MIT Indoor 67. Our fourth set is 20
# variants of FGVC-Aircraft. Unlike the paper, we cut each photo to its central square, or squeeze
# it into one if it shows an aircraft. The backbone runs in bfloat16 where the processor has it.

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
# Near the peak the differences are a point or less, which a few hundred test photos cannot show. So
# on birds and aircraft we fit twice: once on the official split, and once with training and test
# photos swapped, keeping the training set's size. Below, each row is a split of eight photos, with
# 1 for a training photo.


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


torch.stack([*splits(torch.tensor([0, 0, 1, 1, 0, 0, 1, 1]), official=4, count=2)]).int()

# %% [markdown]
# Two other settings could pass for an effect of α, so we vary them too.
#
# - **λ, the last layer's weight penalty.** At small α all photos pool to similar vectors, so the
#   same penalty holds the layer back more. We choose λ anew for each α, by cross-validation on the
#   training photos. We also try the authors' fixed λ.
# - **ε, which keeps the pool's gradient finite.** The pool weights a feature $y$ by $(|y| +
#   \varepsilon)^{\alpha - 1}$. Most features are exactly zero, and at α=1.25 our ε of $10^{-3}$
#   gives each zero a weight of 0.18. On the birds we also try $10^{-6}$.
#
# The backbone is the slow part, so it runs once, and every α pools the same maps.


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
# ## The curves
#
# Each data set gives a curve of accuracy against α. To see how much of its shape is luck, we draw
# the test photos again with replacement, 2,000 times, and use each draw at every α. That gives
# 2,000 curves, each with its own best α. The intervals cover the choice of test photos, but not
# that of the training photos or of the sketch.
#
# The figure shows how many points each α loses beside the best one. If the paper is right, the
# curves should peak further right as the task gets finer.


# %% tags=["folded"]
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

# %% tags=["folded"]
PAPER_BEST = {"scenes": 1.3, "actions": 1.5, "birds": 2.5}
SETS = " ".join(f"{name.capitalize()}: {task.describe()}." for name, task in TASKS.items())
MODEL = f"Frozen {Run.backbone} at {TASKS['birds'].size} pixels, sketched to 8,192 entries."
FOOTER = f"{SETS} {MODEL} 95% bootstrap intervals over photos."


def draw(axes: Axes, curves: pd.DataFrame, name: str, **line: str) -> None:
    value, low, high = np.array([interval(curves[alpha]) for alpha in curves]).T
    axes.plot(curves.columns, value, color=style.colour(name), **line)
    axes.fill_between(curves.columns, low, high, color=style.colour(name), alpha=0.13, linewidth=0)


def below_the_best(curves: pd.DataFrame, reference: pd.DataFrame) -> pd.DataFrame:
    """Each resample's accuracies, less its accuracy at the α where `reference` peaks."""
    return curves.sub(reference[reference.loc[0].idxmax()], axis=0)


LOSS = "accuracy minus that at the best α (points)"
fig6, axes = style.subplots(size=(9, 5.2))
for name, curves in accuracy.items():
    draw(axes, below_the_best(curves, curves), name, marker=".", label=name)
    if name in PAPER_BEST:
        axes.plot(PAPER_BEST[name], 1.5, color=style.colour(name), **style.PAPER_MARK)
axes.plot([], [], color=style.GREY, label="the paper's best α", **style.PAPER_MARK)
axes.set(xlabel="α", ylabel=LOSS)
axes.legend(loc="lower right", ncols=2)
show_figure(study, fig6, "alpha_fig6", FOOTER)

# %% [markdown]
# Scenes hardly care about α until it passes 1.5, and then lose. The other three gain several points
# between α=1 and 1.5, and then stay nearly level up to 2.5. The table has the numbers, with 95%
# intervals. α=1 even trails the plain average on those three, although it pools the same values:
# only it goes through the sketch. The last row is biased against α=1.5, since the best α is picked
# on the very photos that score it.


# %% tags=["folded"]
def summary(results: pd.DataFrame) -> pd.DataFrame:
    rows = {}
    for name in results.name.unique():
        curves = resampled(results, name)
        rows[name] = {
            "best α": shown(best_alpha(curves), ".3g"),
            "paper's best α": PAPER_BEST.get(name, ""),
            "accuracy at α=1.5 (%)": shown(curves[1.5]),
            "α=1.5 minus the plain average (points)": f"{gain(name, 1.5, None, results):+}",
            "α=1.5 minus α=1": shown(curves[1.5] - curves[1.0], "+.1f"),
            "α=2 minus α=1.5": shown(curves[2.0] - curves[1.5], "+.1f"),
            "α=1.5 minus the best α": shown(curves[1.5] - curves.max(axis=1), "+.1f"),
        }
    return pd.DataFrame(rows)


show_table(study, summary(main), "alpha_fig6_table")
tops = {name: curves.loc[0].idxmax() for name, curves in accuracy.items()}
level = {
    name: [f"{alpha:g}" for alpha in ALPHAS if not gain(name, top, alpha).low > 0]
    for name, top in tops.items()
}
say(
    "These α are not clearly worse than the best: "
    + "; ".join(f"{', '.join(alphas)} for {name}" for name, alphas in level.items())
    + "."
)

# %% [markdown]
# ## Do λ or ε shape the curves?
#
# If the rise from α=1 were an artefact of these settings, it would vanish when we change them. It
# does not, though with the smaller ε it comes sooner. In each panel, zero is the peak of the solid
# curve.

# %% tags=["folded"]
VARIANTS = {"chosen λ": "-", "fixed λ": "--"}
variants_figure, panels = style.subplots(1, len(TASKS), size=(12.4, 4.4), sharey=True)
for axes, (name, usual) in zip(panels, accuracy.items(), strict=True):
    for variant, dashes in VARIANTS.items():
        losses = below_the_best(resampled(main, name, variant), usual)
        draw(axes, losses, name, linestyle=dashes, label=variant)
    if name == "birds":
        losses = below_the_best(resampled(other_eps, name), usual)
        draw(axes, losses, name, linestyle=":", label="smaller ε")
        axes.legend(loc="lower right")
    axes.set(xlabel="α", title=name)
panels[0].set_ylabel(LOSS)
settings_key = f"The fixed λ is {Run.fixed_l2:g}; the smaller ε is {OTHER_EPS:g}, not {Run.eps:g}."
show_figure(study, variants_figure, "alpha_fig6_settings", f"{FOOTER} {settings_key}")

# %% tags=["folded"]
chosen_l2 = main[main.variant == "chosen λ"].explode("l2").l2.astype(float)
gains = {v: [resampled(main, name, v).loc[0] for name in TASKS] for v in VARIANTS}
rise = {v: np.mean([curve[2.0] - curve[1.0] for curve in curves]) for v, curves in gains.items()}
at_an_end = chosen_l2.isin([Run.l2s[0], Run.l2s[-1]])
say(
    f"Averaged over the data sets, α=2 leads α=1 by {rise['chosen λ']:+.1f} points with λ chosen, "
    f"and by {rise['fixed λ']:+.1f} with λ fixed. The cross-validation chose the largest or "
    f"the smallest λ on offer in {at_an_end.sum()} of {len(chosen_l2)} fits."
)

# %% tags=["folded"]
show_paper_runs(study, "main", summary)

# %% [markdown]
# ## What a larger α looks at
#
# A score can be [split into matches](07_influence.ipynb) between regions of the test photo and of
# the training photos. The next figure shows the best match in each of five influential training
# photos, for one aircraft at α=1 and at α=3, like the paper's Fig. 7. Here α hardly changes which
# regions match. The percentages are each match's and each photo's share of all that speaks for the
# class. So as not to pick the prettiest, we take the middle one, in file order, of the test photos
# that both models get right.


# %% tags=["folded"]
@Remembered
def explainer_for(name: str, alpha: float) -> Explainer:
    photos = TASKS[name].load().train
    net = network(replace(runs[name], alpha=alpha), len(photos.class_names)).to(study.device)
    l2 = outcome(main, name, alpha).l2[0]
    return Explainer.fit(net, photos, l2=l2, class_names=photos.class_names, progress=False)


def middle_photo(name: str, alphas: list[float]) -> tuple[Tensor, int]:
    """Of the official test photos that these α got right most often."""
    photos, test = TASKS[name].load()
    rows = pd.DataFrame([outcome(main, name, alpha) for alpha in alphas])
    mistakes = (unpack(rows.tested) - unpack(rows.right)).sum(0)[len(photos) :]
    candidates = np.flatnonzero(mistakes == mistakes.min())
    return test[int(candidates[len(candidates) // 2])]


OTHERS = [name for name in ("actions", "aircraft") if name in TASKS] or [*TASKS]
PHOTO_SETS = " ".join(f"{name.capitalize()}: {TASKS[name].describe()}." for name in OTHERS)
TITLE = {"weight": "bold", "fontsize": 12, "parse_math": False}

# %% tags=["photos", "folded"]
fig7, halves = style.subfigures(1, 2, size=(12.6, 7.8))
photo, _ = middle_photo(OTHERS[-1], [1.0, 3.0])
for panel, alpha in zip(halves, (1.0, 3.0), strict=True):
    e = explainer_for(OTHERS[-1], alpha).explain(photo)
    e.plot_matches(figure=panel)
    panel.suptitle(f"α={alpha:g}: {e.title}", **TITLE)
about = f"{TASKS[OTHERS[-1]].describe()}. {MODEL}"
show_figure(study, fig7, "alpha_fig7_other_sets", about, photo=True)

# %% [markdown]
# Here are an action and an aircraft at α=2, chosen in the same way, like the paper's Fig. 2.

# %% tags=["photos", "folded"]
fig2, halves = style.subfigures(1, 2, size=(12.6, 7.8))
examples = [explainer_for(name, 2.0).explain(middle_photo(name, [2.0])[0]) for name in OTHERS]
for panel, example in zip(halves, examples, strict=True):
    example.plot_matches(figure=panel)
show_figure(study, fig2, "alpha_fig2_other_sets", f"{PHOTO_SETS} {MODEL} α=2.", photo=True)

# %% [markdown]
# That view picks training photos first, so it can show one spot five times, as on the Falcon.
# Picking regions of the test photo first gives its [reasons](07_influence.ipynb): the regions that
# added most to the score. Here are the same two decisions. The Falcon is known by its cockpit and
# tail. The phone call is an unsure guess, and rests as much on the wall as on the hand.

# %% tags=["photos", "folded"]
reasons_figure, frames = style.explanations(len(OTHERS))
for panel, example in zip(frames, examples, strict=True):
    example.plot(figure=panel)
show_figure(study, reasons_figure, "reasons_other_sets", f"{PHOTO_SETS} {MODEL} α=2.", photo=True)

# %% [markdown]
# ## What held
#
# The paper's practical advice holds: α=1.5 is close to the best on every set. Its reading of α as a
# measure of granularity holds only at the coarse end. Scenes do well with a smaller α than the
# rest, but we cannot order actions, birds and aircraft.

# %% [markdown]
# ## To try
#
# - Set `backbone` to `"vit_small_patch14_dinov2.lvd142m"` in `Run`. Its features are signed and
#   never zero, so ε should stop mattering.
# - Raise `SPLITS` for the birds, and see how much of their best α is the luck of one split.

# %% [markdown]
# ## Appendix: the paper's claims, one by one
#
# We test the paper's best α for scenes and for actions against 2.5, and that for birds against 1.5;
# 1.25 is our nearest to its 1.3. We call 1.5 a good start if it loses less than two points.

# %% tags=["folded"]
claims = Claims(study)


def where(*names: str) -> tuple[Setting, str]:
    scale = f"{' and '.join(TASKS[name].briefly() for name in names)}, frozen {Run.backbone}"
    return Setting(scale, all(TASKS[name].papers_own for name in names)), "alpha_fig6.png"


for name, best, rival in [("scenes", 1.25, 2.5), ("actions", 1.5, 2.5), ("birds", 2.5, 1.5)]:
    if name in TASKS:
        says, what = (
            f"{name.capitalize()} do best near α={PAPER_BEST[name]}",
            f"accuracy at α={best} minus that at {rival}, in points",
        )
        found = gain(name, best, rival)
        claims.add("Alpha Fig. 6", says, what, found, "higher", *where(name))
for finer, coarser in [("birds", "scenes"), ("actions", "scenes"), ("birds", "actions")]:
    if {finer, coarser} <= TASKS.keys():
        says, what = (
            f"{finer.capitalize()} want a larger α than {coarser}",
            "how many more points they gain from α=1.25 to 2.5",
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
