# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Which claims hold?
#
# This notebook judges every equation, figure, table and empirical claim of the two papers. It
# trains nothing: it reads the committed `standard` results of the other notebooks, whatever its own
# profile, and runs in seconds. Skip to [the scorecard](#The-scorecard) or
# [the advice](#What-to-use).
#
# In short: the equations hold, except the α paper's Eq. 4, whose terms do not make up its own
# classifier's score. On MNIST, sorted pooling beats max pooling in one network and loses in the
# other, and the k-th max is behind by the third epoch in both. The other experiments are stand-ins.
# They agree that a larger α favours salient regions, and mostly cannot tell a learned α from
# bilinear pooling.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"; decides only where the table is saved
device = None  # has no effect here
retrain = False  # has no effect here

# %%
import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from orderless import AlphaPool, KthMaxPool2d, SortedPool2d
from orderless.functional import sorted_pool2d
from orderless.influence import fit_dual, pair_kernel
from orderless.lab.runs.outcomes import unpack
from orderless.lab.runs.study import Study
from orderless.lab.runs.sweep import committed_runs
from orderless.lab.show.display import save_table, say, show_table
from orderless.lab.show.stats import Estimate, crossed, estimate, paired, verdict

study = Study("15_scorecard", profile, device, retrain)
_ = torch.manual_seed(0)

# %% [markdown]
# ## The rule
#
# - An **empirical claim** says that some quantity lies above or below a bound, usually a paired
#   difference and zero. It is *reproduced* if our 95% interval lies wholly on the paper's side,
#   *not reproduced* if wholly on the other, and *inconclusive* otherwise.
# - An **equation** is *reproduced* if its two sides agree to a thousandth on our inputs.
# - Those words are for the paper's own data set, whole, and its own network. With a subset or
#   another network the verdict is ***not tested at the paper's scale***, whatever we found. We then
#   add whether our stand-in agrees. For MNIST two networks count as the paper's: see below.
#
# We do not correct for the number of claims, so one or two close calls may be luck. Where a paper
# gives no training recipe, ours is in the linked notebook. Intervals cover seeds and test images as
# that notebook says; with one seed, they cover the images alone.

# %%
UNTESTED = "not tested at the paper's scale"
STAND_IN = {"reproduced": "agrees", "not reproduced": "disagrees", "inconclusive": "inconclusive"}
card: dict[tuple[str, str], dict[str, str]] = {}


class Source(NamedTuple):
    notebook: str
    scale: str
    as_in_paper: bool = False

    def runs(self, sweep: str) -> pd.DataFrame:
        return committed_runs(self.notebook, sweep)


def record(item: str, says: str, found: str, outcome: str, source: Source, figure: str) -> None:
    card[item, says] = {
        "we measured": found,
        "scale": source.scale,
        "verdict": outcome if source.as_in_paper else UNTESTED,
        "our stand-in": "" if source.as_in_paper else STAND_IN.get(outcome, ""),
        "notebook": source.notebook,
        "figure": figure,
    }


# %%
def claim(
    item: str, says: str, what: str, found: Estimate, side: str, *where: Any, bound: float = 0
) -> None:
    """`found` should be "higher" or "lower" than `bound`. `where` is a source and a figure."""
    outcome = verdict(found._replace(mean=found.mean - bound), side)
    test = f"{'above' if side == 'higher' else 'below'} {bound:g}"
    record(item, says, f"{what}: {found:.2f} (claim: {test})", outcome, *where)


def equation(item: str, says: str, left: Tensor, right: Tensor, *where: Any) -> None:
    gap = float((left - right).detach().norm() / right.detach().norm())
    outcome = "reproduced" if gap < 1e-3 else "not reproduced"
    record(item, says, f"relative gap: {gap:.0e}", outcome, *where)


def apart(first: Estimate, second: Estimate) -> Estimate:
    """The difference of two independent estimates."""
    margin = math.hypot(first.margin, second.margin)
    return first._replace(mean=first.mean - second.mean, margin=margin)


# %% [markdown]
# ## Horváth: the equations
#
# Each is written out on the left, and computed by the library on the right.

# %%
RANKS = Source("01_rank_pooling", "random input", True), ""
x, pool = torch.randn(2, 4, 9, 9).double(), SortedPool2d(4, 3, 2, init="exponential").double()
ranked = x.unfold(2, 3, 2).unfold(3, 3, 2).flatten(-2).sort(descending=True).values
softmax = pool.logits.exp() / pool.logits.exp().sum(1, keepdim=True)
uniform, alone = (sorted_pool2d(x, x.new_full((4, k), 1 / k), 3, 2) for k in (9, 1))
mixed = (ranked[..., :4] * softmax[:, None, None]).sum(-1)

equation("Sorted Eq. 1", "Equal weights average a window", F.avg_pool2d(x, 3, 2), uniform, *RANKS)
equation("Sorted Eq. 2", "K=1 is max pooling", F.max_pool2d(x, 3, 2), alone, *RANKS)
equation("Sorted Eq. 3", "The k-th max", ranked[..., 2], KthMaxPool2d(3, 2, k=3)(x), *RANKS)
equation("Sorted Eq. 4", "A weighted sum of the top K", mixed, pool(x), *RANKS)
equation("Sorted Eq. 5", "The weights are a softmax", softmax, pool.weights, *RANKS)

# %% [markdown]
# ## Horváth: MNIST
#
# An "epoch" is 100 steps, as in the public code that appears to be the author's. That code's
# network differs from the text's, so we judge both. The paper's two tables disagree on max
# pooling's last error, 6.1% or 8.1%; each bracket below is a difference within one table.

# %%
PATCHES = Source("01_rank_pooling", "MNIST, the text's net, 5 seeds", True)
MNIST = Source("02_mnist", "MNIST, the text's net, 50 seeds", True)
PUBLIC = Source("02_mnist", "MNIST, the public code's net, 10 seeds", True)
digits, public, maps = MNIST.runs("main"), PUBLIC.runs("public"), PATCHES.runs("consistency")
GAP = "error minus max pooling's, in points"


def gap(runs: pd.DataFrame, method: str, epoch: int, metric: str = "test_error") -> Estimate:
    return paired(runs[runs.epoch == epoch], metric, method, "max")


patchy = estimate(100 * (np.stack(maps.trained) - np.stack(maps.shuffled))[:, 2, 1])
says, what = "Third-layer features fire in patches", "consistency minus a shuffled map's, × 100"
claim("Sorted Fig. 1", says, what, patchy, "higher", PATCHES, "sorted_consistency.png")

# %%
TABLE_1 = {"k=2": (-3.9, -1.9), "k=3": (-5.6, -2.9), "k=4": (-7.4, -3.1)}
for method, gains in TABLE_1.items():
    for epoch, theirs in zip((1, 3), gains, strict=True):
        says, found = (
            f"{method} beats max after epoch {epoch} ({theirs})",
            gap(digits, method, epoch),
        )
        claim("Sorted Table 1", says, GAP, found, "lower", MNIST, "sorted_table1.csv")
        says, found = (
            f"{method} beats max after epoch {epoch}, other net",
            gap(public, method, epoch),
        )
        claim("Sorted Table 1", says, GAP, found, "lower", PUBLIC, "sorted_public.csv")
for method, theirs in {"k=2": 0.2, "k=3": 0.2, "k=4": 0.9}.items():
    says, found = f"{method} ends only slightly worse than max (+{theirs})", gap(digits, method, 10)
    claim("Sorted Table 1", says, GAP, found, "lower", MNIST, "sorted_table1.csv", bound=2)
found = estimate(digits.query("method == 'max' and epoch == 10").test_error)
says = "Max pooling ends at 6.1% or 8.1% error"
claim("Sorted Table 1", says, "error, in %", found, "lower", MNIST, "sorted_table1.csv", bound=8.15)

# %%
says, found = "k does not change the training error", gap(digits, "k=4", 3, "train_error")
what, found = "k=4's distance from max after epoch 3", found._replace(mean=abs(found.mean))
claim("Sorted Fig. 2", says, what, found, "lower", MNIST, "sorted_fig2.png", bound=2)

beyond = MNIST.runs("others").query("epoch == 10 and method.str.match('k=[5-9]')")
weakest = beyond.groupby("method").test_error.mean().idxmax()
found = estimate(100 - beyond[beyond.method == weakest].test_error)
ten_seeds = MNIST._replace(scale="MNIST, the text's net, 10 seeds"), "sorted_mnist_ranks.png"
says, what = "Beyond k=4, accuracy is under 40%", f"the worst, {weakest}, in %"
claim("Sorted Fig. 2", says, what, found, "lower", *ten_seeds, bound=40)

for epoch, theirs in {1: -7.7, 3: -4.3, 10: -2.3}.items():
    says, found = (
        f"MNIST: sorted beats max after epoch {epoch} ({theirs})",
        gap(digits, "sorted", epoch),
    )
    claim("Sorted Table 2, Fig. 4", says, GAP, found, "lower", MNIST, "sorted_fig4.png")
    says, found = f"Sorted beats max after epoch {epoch}, other net", gap(public, "sorted", epoch)
    claim("Sorted Table 2, Fig. 4", says, GAP, found, "lower", PUBLIC, "sorted_public.csv")

# %% [markdown]
# ## Horváth: CIFAR-10 and little data

# %%
CIFAR = Source("03_cifar", "CIFAR-10, a narrow VGG at 32 pixels, 3 seeds")
photos = CIFAR.runs("main")
for epoch, theirs in {1: -18.1, 3: -7.6, 10: -3.7}.items():
    says, found = (
        f"CIFAR: sorted beats max after epoch {epoch} ({theirs})",
        gap(photos, "sorted", epoch),
    )
    claim("Sorted Table 2, Fig. 4", says, GAP, found, "lower", CIFAR, "sorted_fig4.png")

weights = 100 * np.stack(photos.query("method == 'sorted' and epoch == 10").weights).mean(1)
FIG_3 = CIFAR, "sorted_fig3.png"
says, found = "The weights fall with rank", estimate(weights[:, 0] - weights[:, -1])
claim("Sorted Fig. 3", says, "first minus last, in points", found, "higher", *FIG_3)
says, found = "They do not collapse to max pooling", estimate(weights[:, 0])
claim("Sorted Fig. 3", says, "the first weight, in %", found, "lower", *FIG_3, bound=90)

FEW = Source("02_mnist", "MNIST, 10 images a class, 10 seeds"), "sorted_mnist_little_data.png"
few = MNIST.runs("little").query("per_class == 10")
for method in ("k=2", "sorted"):
    says = f"With little data, {method} beats max"
    claim("Sorted, conclusion", says, GAP, gap(few, method, 10), "lower", *FEW)

# %%
OMNIGLOT = Source(
    "04_one_shot", "Omniglot, a matching net with scaled cosines, short training, 3 seeds"
)
FIG_5 = OMNIGLOT, "sorted_fig5.png"
episodes = pd.concat(map(OMNIGLOT.runs, ["main", "controls"])).query("epoch == 10")


def errors(method: str, ways: int = 5) -> np.ndarray:
    """(seed, episode), in percent. An episode has 5 queries of each class."""
    wrong = episodes[episodes.method == method].sort_values("seed")[f"{ways}-way 1-shot"]
    return 100 * np.stack(wrong) / (5 * ways)


one_shot = crossed(errors("sorted K=4") - errors("max"))
claim(
    "Sorted Fig. 5",
    "5-way 1-shot: sorted beats max of the same window",
    GAP,
    one_shot,
    "lower",
    *FIG_5,
)
found, what = crossed(errors("sorted K=9") - errors("sorted K=2")), "error at K=9 minus K=2"
claim("Sorted Fig. 5", "A larger K helps", what, found, "lower", *FIG_5)
found = crossed(100 - errors("sorted K=4"))
what = f"accuracy at K=4, in % (max pooling has {100 - errors('max').mean():.2f})"
claim("Sorted Fig. 5", "It passes the published 98.1%", what, found, "higher", *FIG_5, bound=98.1)
claim("Sorted Fig. 5", "It reaches 98.9%", what, found, "higher", *FIG_5, bound=98.85)
found, what = apart(one_shot, gap(digits, "sorted", 10)), "Omniglot's gap minus MNIST's, in points"
claim("Sorted, section 5.1", "It gains most in one-shot learning", what, found, "lower", *FIG_5)

# %%
one_seed = OMNIGLOT._replace(scale="The same net, one seed"), "sorted_omniglot_controls.png"
for item, says, method, rival in [
    ("Sorted Fig. 5", "Sorted beats the published 2×2 max (-0.8)", "sorted K=4", "2×2 max"),
    ("Sorted, section 1.1", "One-shot: sorted beats the average", "sorted K=4", "average"),
    ("Sorted, conclusion", "One-shot: k=2 beats max", "k=2", "max"),
    ("Sorted, conclusion", "One-shot: k=4 beats max", "k=4", "max"),
]:
    found = crossed(errors(method)[:1] - errors(rival)[:1])
    claim(item, says, "difference in error, in points", found, "lower", *one_seed)

# %% [markdown]
# ## Simon et al.: the equations

# %%
POOLING = Source("05_alpha_pooling", "random input, ε=0", True)
MATCHING = POOLING._replace(notebook="06_salient_matching")
DUAL = POOLING._replace(notebook="07_influence"), ""
features = torch.rand(12, 5, 7).double()  # image, channel, location
y, other = features[0].T, features[1].T


def pooled(maps: Any, alpha: float = 1.5) -> Tensor:
    return AlphaPool(alpha, eps=0, learn=False).double()(maps)


written = sum(torch.outer(each**0.5, each) for each in y).flatten() / 7
equation("Alpha Eqs 1, 2", "α-pooling", written, pooled(features)[0], POOLING, "")
for says, alpha, special in [("average", 1, y.mean(0).repeat(5)), ("bilinear", 2, y.T @ y / 7)]:
    sides = special.flatten(), pooled(features, alpha)[0]
    equation("Alpha Fig. 1", f"α={alpha} is {says} pooling", *sides, POOLING, "alpha_fig1.png")

# %%
z, labels = pooled(features), torch.arange(12) % 3
dual = fit_dual(z, labels, l2=1e-2)
optimal = (F.one_hot(labels) - dual.logits(z).softmax(1)).T @ z / (1e-2 * len(z))
sides = z @ z.T @ dual.beta, z @ optimal.T
equation("Alpha Eq. 3", "A score is a sum over training images", *sides, *DUAL)

matches = pair_kernel(y**0.5, y, other**0.5, other) / 7**2
says = "The kernel is a sum over pairs of locations"
equation("Alpha Eq. 5", says, matches.sum(), z[0] @ z[1], MATCHING, "")
lengths = y.square().sum(1)[:, None] + other.square().sum(1)
sides = (lengths - torch.cdist(y, other) ** 2) / 2, y @ other.T
says = "Close, strong features match (read without the stray sum)"
equation("Alpha Eq. 6", says, *sides, MATCHING, "")

scales = [[each[None, :, :5], each[None, :, 5:]] for each in features[:2]]
sides = matches.sum(), pooled(scales[0])[0] @ pooled(scales[1])[0]
equation(
    "Alpha Fig. 10", "Joint pooling matches across scales", *sides, MATCHING, "alpha_fig10.png"
)

# %% [markdown]
# Eq. 4 is Eq. 5 times β, so it holds for a classifier without the signed square root and the L2
# normalisation. The paper's classifier has both. One counterexample settles an equation, at any
# scale.

# %%
BIRDS = "20 of CUB's 200 classes, frozen ResNet-18"
DECISIONS = Source("07_influence", BIRDS)
by_alpha = {a: own.reset_index() for a, own in DECISIONS.runs("decisions").groupby("alpha")}
score, summed = (torch.tensor(by_alpha[2][key].to_numpy()) for key in ("score", "eq4_score"))
rescaled = summed * (summed @ score) / (summed @ summed)
says = "These terms make up the score, at best up to a factor"
checks = DECISIONS._replace(as_in_paper=True), "alpha_influence_checks.png"
equation("Alpha Eq. 4", says, rescaled, score, *checks)

# %% [markdown]
# ## Simon et al.: what a decision rests on
#
# All of these use the paper's own measures, Eqs 4 and 5. The notebooks give the exact ones too.

# %%
says, what = "A few regions weigh much", "the top match's share at α=2, in %"
found = estimate(by_alpha[2].eq4_share)
claim("Alpha Fig. 2", says, what, found, "higher", DECISIONS, "alpha_fig2.png", bound=10)
says = "A larger α concentrates the evidence (+12.0 on one photo)"
what = "the top match's share, α=3 minus α=1, in points"
found = estimate(by_alpha[3].eq4_share - by_alpha[1].eq4_share)
claim("Alpha Fig. 7", says, what, found, "higher", DECISIONS, "alpha_fig7_shares.png")

SALIENCE = Source("06_salient_matching", BIRDS), "alpha_salience.png"
salience = SALIENCE[0].runs("salience")
for stage, pairs in salience.groupby(np.where(salience.stage.isna(), "last", "third")):
    on_birds = pd.DataFrame([*pairs.shares], columns=pairs.alphas.iloc[0], index=pairs.index)
    for says, what, more in [
        ("Matching favours salient regions", "α=1 minus their area", on_birds[1] - pairs.area),
        ("Bilinear pooling does so more", "α=2 minus α=1", on_birds[2] - on_birds[1]),
    ]:
        measure = f"the birds' share, {what}, in points"
        claim(
            "Alpha Fig. 4", f"{says}, {stage} stage", measure, estimate(more), "higher", *SALIENCE
        )

# %%
PARTS = Source("08_parts", "20 of CUB's 200 classes, ResNet-18 and -50")
parts = PARTS.runs("birds")


def shares(backbone: str = "resnet18", alpha: float = 2, tuned: bool = False) -> np.ndarray:
    """(photo, part): each part matched with itself, from the head to the background."""
    own = parts.backbone.str.startswith(backbone) & (parts.alpha == alpha)
    return np.stack(parts[own & ((parts.epochs > 0) == tuned)]["Eq. 5"]).diagonal(0, 1, 2)


for number, cause, change in [
    (3, "A deeper backbone (25% head in VGG16)", shares("resnet50") - shares()),
    (8, "α=2 in place of 1 (head: 9% to 42%)", shares() - shares(alpha=1)),
    (9, "Fine-tuning", shares(tuned=True) - shares()),
]:
    for effect, column, side in [("more head", 0, "higher"), ("less background", -1, "lower")]:
        found, what = estimate(change[:, column]), "change in its share, in points"
        where = PARTS, f"alpha_fig{number}.png"
        claim(f"Alpha Fig. {number}", f"{cause}: {effect}", what, found, side, *where)

# %% [markdown]
# ## Simon et al.: accuracy
#
# For Fig. 6 we test the paper's best α of each data set against its best α of another, photo by
# photo; 1.25 is our grid's nearest to its 1.3. [The notebook](09_granularity.ipynb) also gives an
# interval for each best α. The paper's Table 1 has 86.0% for Stanford 40, and its text 83.5%.

# %%
SWEEP = Source("09_granularity", "Subsets, 15 Scenes for MIT 67, frozen ResNet-18")
FIG_6 = SWEEP, "alpha_fig6.png"
curves = SWEEP.runs("main").query("variant == 'chosen λ'").set_index(["name", "alpha"])


def gain(name: str, alpha: float, over: float) -> Estimate:
    own = curves.loc[[(name, alpha), (name, over)]]
    (first, second), tested = unpack(own.right), unpack(own.tested)[0]
    return estimate(100 * (first - second) / tested.mean())


for name, best, rival in [("scenes", 1.25, 2.5), ("actions", 1.5, 2.5), ("birds", 2.5, 1.5)]:
    says = f"{name.capitalize()} do best near α={1.3 if name == 'scenes' else best}"
    what = f"accuracy at {best} minus that at {rival}"
    claim("Alpha Fig. 6", says, what, gain(name, best, rival), "higher", *FIG_6)
for finer, coarser in [("birds", "scenes"), ("actions", "scenes"), ("birds", "actions")]:
    found = apart(gain(finer, 2.5, 1.25), gain(coarser, 2.5, 1.25))
    says = f"{finer.capitalize()} want a larger α than {coarser}"
    claim("Alpha Fig. 6", says, "difference of gains from 1.25 to 2.5", found, "higher", *FIG_6)
for name in ("scenes", "actions", "birds", "aircraft"):
    best = max(curves.loc[name].index, key=lambda alpha: gain(name, alpha, 1.5).mean)
    says, what = f"1.5 is a good start for {name}", f"points lost beside α={best:g}"
    claim("Alpha, section 6", says, what, gain(name, best, 1.5), "lower", *FIG_6, bound=2)
record("Alpha Fig. 6", "VGG-M shows the same trend", "nothing", "", Source(SWEEP.notebook, ""), "")

# %%
TUNED = Source("10_fine_tuning", "20 classes, ResNet-18 at 224 pixels, 5 epochs")
WHOLE = Source("10_fine_tuning", "All of Stanford 40; frozen ResNet-50, one scale, α from a grid")
tuned, whole = TUNED.runs("main"), WHOLE.runs("whole")


def scores(runs: pd.DataFrame, method: str) -> np.ndarray:
    """(seed, photo) at the last epoch: 100 where the decision is right."""
    last = runs[(runs.method == method) & (runs.epoch == runs.epoch.max())]
    return 100 * unpack(last.sort_values("seed").marks)


def lead(runs: pd.DataFrame, over: str) -> Estimate:
    return crossed(scores(runs, "α-pooling") - scores(runs, over))


LEAD, TABLE = "accuracy minus theirs, in points", (TUNED, "alpha_table1.csv")
for name, margin in {"birds": 1.2, "aircraft": 1.4}.items():
    own, says = tuned[tuned.name == name], f"A learned α beats bilinear on {name} (+{margin})"
    claim("Alpha Table 1", says, LEAD, lead(own, "bilinear"), "higher", *TABLE)
    says = f"And the average on {name}"
    claim("Alpha, abstract", says, LEAD, lead(own, "mean"), "higher", *TABLE)
ACTIONS = WHOLE, "alpha_actions_whole.png"
for rival in ("bilinear", "mean"):
    says = f"It beats {rival} pooling on Stanford 40"
    claim("Alpha, abstract", says, LEAD, lead(whole, rival), "higher", *ACTIONS)
found = crossed(scores(whole, "α-pooling"))
for says, bound in [("86.0% on Stanford 40", 86.0), ("Above the earlier best there", 81.7)]:
    claim("Alpha Table 1", says, "accuracy, in %", found, "higher", *ACTIONS, bound=bound)
says = "85.3% on CUB and 85.5% on Aircraft, above all earlier work"
record("Alpha Table 1", says, "nothing", "", Source(TUNED.notebook, ""), "")

# %%
learned = pd.concat([tuned, TUNED.runs("starts")]).query("method == 'α-pooling' and epoch == 5")
ends, PATHS = learned.pivot_table("alpha", "name", "start"), (TUNED, "alpha_fine_tuning_alpha.png")
says, what = "α is learned, wherever it starts (fine-tuning)", "the gap left between starts 1 apart"
claim("Alpha, section 6", says, what, estimate(ends[2.5] - ends[1.5]), "lower", *PATHS, bound=0.25)
found = estimate((learned.query("name != 'actions' and start == 1.5").alpha - 2).abs())
says, what = "On birds and aircraft it ends near 2", "its distance from 2, starting at 1.5"
claim("Alpha, section 5", says, what, found, "lower", *PATHS, bound=0.25)
found = estimate(ends.drop("actions").mean() - ends.loc["actions"])
says, what = "The learned α depends on the task", "birds and aircraft minus actions, over 2 starts"
claim("Alpha, section 1", says, what, found, "higher", *PATHS)

LEARNING = Source("05_alpha_pooling", f"{BIRDS}, 3 seeds")
frozen = LEARNING.runs("learning").query("epoch == 8")
met = frozen.pivot_table("alpha", "seed", "start")
says, what = (
    "α is learned, wherever it starts (frozen backbone)",
    "the range left between starts of 1, 2 and 3",
)
found, where = estimate(np.ptp(met, axis=1)), (LEARNING, "alpha_learning.png")
claim("Alpha, section 6", says, what, found, "lower", *where, bound=0.25)

# %%
SCRATCH = Source("11_from_scratch", "CIFAR-10, a small VGG-M, clipped gradient, one seed")
scratch, unclipped, FIG = (
    SCRATCH.runs("main"),
    SCRATCH.runs("unclipped"),
    (SCRATCH, "alpha_fig5.png"),
)
for says, found in [
    ("From scratch, it beats fully connected layers (+1.1)", lead(scratch, "fully connected")),
    ("And bilinear pooling (+0.8)", lead(scratch, "bilinear")),
]:
    claim("Alpha Fig. 5", says, LEAD, found, "higher", *FIG)
early = scratch[scratch.epoch <= 10].pivot_table("accuracy", "epoch", "method")
found, what = (
    estimate(early["α-pooling"] - early["fully connected"]),
    "its lead over epochs 1 to 10",
)
claim("Alpha Fig. 5", "It learns faster than those layers", what, found, "higher", *FIG)
where = SCRATCH._replace(scale="The same, unclipped"), "alpha_fig5_unclipped.csv"
found = lead(unclipped, "fully connected")
claim("Alpha Fig. 5", "It beats them with the paper's recipe", LEAD, found, "higher", *where)
ms = SCRATCH.runs("timing").groupby("method").ms.apply(np.array)
found, what = estimate(ms["α-pooling"] / ms["fully connected"]), "a step's time over theirs"
claim("Alpha Fig. 5", "It costs little more", what, found, "lower", *FIG, bound=1.25)

# %% [markdown]
# "Stable" is a claim about every run, so it has no interval. We ask that α stay between 0.5 and 4.

# %%
EVERY = LEARNING._replace(scale="Every run that learns α, in notebooks 05, 10 and 11")
from_scratch = [
    each.query("method == 'α-pooling' and epoch == 20") for each in (scratch, unclipped)
]
final = pd.concat([frozen, learned, *from_scratch]).alpha
strayed = final[~final.between(0.5, 4)]
found = (
    f"{len(strayed)} of {len(final)} runs end outside: {', '.join(map('{:.2f}'.format, strayed))}"
)
outcome = "not reproduced" if len(strayed) else "reproduced"
record("Alpha, section 3", "Learning α is stable", found, outcome, EVERY, "alpha_learning.png")

# %% [markdown]
# ## The scorecard
#
# The paper's own figure stands in brackets. Where it says only "slightly", "near" or "little", the
# bound is our reading of that word, set after we had seen the results.

# %%
table = pd.DataFrame.from_dict(card, orient="index").rename_axis(["item", "the paper says"])
save_table(study, table, "scorecard")
outcomes = (table.verdict + table["our stand-in"].map(lambda s: s and f"; stand-in {s}")).rename(
    "verdict"
)
paper = (
    table.index.get_level_values("item").str[:6].map({"Sorted": "Horváth"}).fillna("Simon et al.")
)
show_table(
    study, pd.crosstab(outcomes.to_numpy(), paper, rownames=["verdict"], colnames=["claims"])
)

# %%
lines = ["| Item | The paper says | We measured | Scale | Verdict | See |", "| --- " * 6 + "|"]
for ((item, says), row), outcome in zip(table.iterrows(), outcomes, strict=True):
    links = f"[{row.notebook[:2]}]({row.notebook}.ipynb)"
    links += f", [figure](../figures/{row.figure})" if row.figure else ""
    shown = outcome if row.verdict == UNTESTED else f"**{outcome}**"
    lines.append(f"| {item} | {says} | {row['we measured']} | {row.scale} | {shown} | {links} |")
say("\n".join(lines) + f"\n\nRun with {study.describe()}.")

# %% [markdown]
# ## What to use
#
# This advice rests on our runs, which are small. Differences are in points.

# %%
twenty = {k: crossed(errors(f"sorted K={k}", 20) - errors("max", 20)) for k in (2, 4, 9)}
long_run = gap(MNIST.runs("true_epochs"), "sorted", 10)
by_k = ", ".join(f"{change:+.2f} at K={k}" for k, change in twenty.items())
say(
    "- **Keep max pooling for long training on plenty of data.** Sorted pooling changed the error "
    f"by {long_run:+.2f} after ten whole MNIST epochs, and by {gap(photos, 'sorted', 10):+.2f} on "
    "CIFAR-10.\n"
    "- **Try sorted pooling with little data or few steps,** and validate it. It changed the error "
    f"by {gap(few, 'sorted', 10):+} with ten digits a class. After 1,000 steps it changed it by "
    f"{gap(digits, 'sorted', 10):+} in one net, but by {gap(public, 'sorted', 10):+} in another.\n"
    f"- **Take K=4.** At 20-way one-shot, the error changed by {by_k}.\n"
    "- **Do not use the k-th max for accuracy.** Even k=2 ended "
    f"{gap(digits, 'k=2', 10):+} in error."
)

# %%
larger = [f"{gain(name, 2.5, 1.5):+} on {name}" for name in curves.index.unique("name")]
over_mean = [f"{lead(own, 'mean'):+} on {name}" for name, own in tuned.groupby("name")]
say(
    "- **On a frozen backbone, take α of about 2.5 for objects, and 1 to 1.5 for scenes.** Going "
    f"from 1.5 to 2.5 changed the accuracy by {', '.join(larger)}. Choose λ anew for each α.\n"
    "- **Always try a plain mean too.** On all of Stanford 40, α-pooling minus the mean was "
    f"{lead(whole, 'mean'):+}. After fine-tuning it was {', '.join(over_mean)}.\n"
    "- **Do not count on training to find α.** Starts that lay 1 apart ended "
    f"{(ends[2.5] - ends[1.5]).mean():.2f} apart after five epochs of fine-tuning. From "
    f"scratch, clip the gradient: without that, α ran to {unclipped.alpha.max():.0f}."
)

# %% [markdown]
# To see what decided, read an explanation's reasons, not the paper's matches. To ask what removing
# a training image would do, pass `order="removal"`.
# [The faithfulness notebook](12_faithfulness.ipynb) tests both, and
# [the speed notebook](14_speed.ipynb) says what everything costs.
