# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Which parts of a bird decide?
#
# Every match joins a place in the test photo to a place in a training photo. Sort the places into
# head, belly and so on, and the matches add up to a small matrix of parts against parts. Simon et
# al. read three things from it: a deeper backbone, a larger α and fine-tuning each move the weight
# from the background to the head. We check the tool on drawn birds, where we know the answer, and
# then repeat their Figs 3, 8 and 9 with VGG16, on **20 of CUB's 200 classes**.
#
# In short: by the paper's measure, a larger α and a deeper backbone both move much of the weight
# from the background to the head, as it says. Fine-tuning the last block moves a little the other
# way. But that measure shows what two photos have in common, not what decided: it picks the head
# even when the class is drawn on the belly. In the whole score, head against head leads at every α.
#
# With the stored results this notebook takes about a minute, and its first figure needs the data
# set. Each sweep prints how long it took to measure.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run

# %%
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
import torch
from matplotlib.colors import CenteredNorm, PowerNorm
from matplotlib.patches import Patch
from torch import Tensor, nn
from torch.testing import assert_close

from lab.data.cub import Cub
from lab.data.tasks import Task
from lab.runs.frozen import CHANNELS, TRUNK, FrozenBackbone, trainable
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row, mixed_precision
from lab.runs.two_step import Recipe, TwoSteps
from lab.show import style
from lab.show.claims import Claims, Setting
from lab.show.display import say, show_figure, show_paper_runs, show_table
from lab.show.stats import estimate
from orderless import AlphaNet, Explainer
from orderless.influence import Parts, fit_dual, part_matrix

study = Study("08_parts", profile, device, retrain, executor, threads)
_ = torch.manual_seed(0)

# %% [markdown]
# ## From pairs to parts
#
# [The influence notebook](07_influence.ipynb) splits a training image's influence into a term
# $\gamma_{ij}$ for each of its locations $i$ and each test location $j$. Let $m_{qi}$ be how much
# of location $i$ lies in the training image's part $q$, and $\tilde m_{pj}$ the same for the test
# image. The contribution of a pair of parts is
#
# $$C_{pq} = \sum_{i,j} \tilde m_{pj} \, m_{qi} \, \gamma_{ij}.$$
#
# Here is a toy with 4×4 locations, whose two parts are the left column and all the rest.

# %%
toy_set = [(torch.rand(3, 16, 16), k % 2) for k in range(6)]
toy_net = AlphaNet(nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU()), 8, num_classes=2)
toy, toy_image = Explainer.fit(toy_net, toy_set, l2=1e-3, progress=False), torch.rand(3, 16, 16)

left = (torch.arange(16) < 4).expand(16, 16)
toy_masks = torch.stack([left, ~left])  # (part, height, width)
m = toy_masks[:, ::4, ::4].flatten(1).float()  # (part, location)
by_pairs = m @ toy.gamma(toy_image, index=0, target=0).T @ m.T
by_pairs

# %% [markdown]
# We need not form the pairs. $\gamma_{ij}$ is $\beta$ times an inner product $\langle \phi_i,
# \tilde\phi_j \rangle$ of two locations' terms in their descriptors, so the sums move inside:
#
# $$C_{pq} = \beta \, \Big\langle \sum_i m_{qi} \phi_i, \;
# \sum_j \tilde m_{pj} \tilde\phi_j \Big\rangle.$$
#
# `Parts` pools each part of an image on its own, for any masks, and `part_matrix` takes the inner
# products. If the masks cover the images, the matrix sums to the training image's influence.

# %%
test_parts, train_parts = (Parts(toy.net, each, toy_masks) for each in (toy_image, toy_set[0][0]))
by_parts = toy.beta[0, 0].item() * part_matrix(test_parts, train_parts)
assert_close(by_parts, by_pairs, rtol=1e-4, atol=0)
assert_close(by_parts.sum(), toy.explain(toy_image, target=0).influence[0], rtol=1e-4, atol=0)

# %% [markdown]
# ## The masks
#
# CUB marks fifteen points on each bird, and a box around it. The paper has three parts, and does
# not say how it made regions of them. Our rule has one distance, which we did not tune:
#
# - Each pixel in the box goes to its nearest visible point, unless that is further off than a
#   quarter of the box's mean side.
# - Beak, crown, forehead, eyes, nape and throat make the **head**; belly and breast the **belly**.
# - All else is the **background**, which so includes the back, wings, legs and tail.

# %%
PARTS = ["head", "belly", "background"]
HEAD = ["beak", "crown", "forehead", "left eye", "right eye", "nape", "throat"]
PART_OF = dict.fromkeys(HEAD, "head") | dict.fromkeys(["belly", "breast"], "belly")


def masks_of(birds: Any, index: int) -> Tensor:
    """Booleans (part, height, width) that cover the photo once. Drawn birds know their own."""
    if not isinstance(birds, Cub):
        drawn = birds.masks(index)
        return torch.stack([drawn["head"], drawn["belly"], drawn["rest"] | drawn["background"]])
    points = birds.parts(index)
    corner, opposite = birds.box(index).view(2, 2)
    centres = torch.arange(birds.size) + 0.5
    pixels = torch.cartesian_prod(centres, centres).flip(1)  # as (x, y)
    distance, nearest = torch.cdist(pixels, torch.stack([*points.values()])).min(1)
    point_parts = torch.tensor([PARTS.index(PART_OF.get(name, "background")) for name in points])
    pixel_parts = point_parts[nearest]

    in_box = ((corner <= pixels) & (pixels <= opposite)).all(1)
    too_far = distance > (opposite - corner).mean() / 4
    pixel_parts[~in_box | too_far] = PARTS.index("background")
    masks = pixel_parts == torch.arange(len(PARTS))[:, None]
    return masks.view(-1, birds.size, birds.size)


# %%
BIRDS = study.pick(
    quick=Task("drawn", 96), standard=Task("cub-20", 448, (30, 10)), paper=Task("cub", 448)
)

# %% tags=["photos"]
shown_birds = BIRDS.load().test
TINTS = torch.tensor([style.RED, style.YELLOW])

masks_figure, frames = style.subplots(2, 5, size=(11, 5.1))
for axes, place in zip(frames.flat, np.linspace(0, len(shown_birds) - 1, 10), strict=True):
    photo, masks = shown_birds[int(place)][0], masks_of(shown_birds, int(place))
    assert masks.sum(0).eq(1).all()
    tint = torch.einsum("phw,pc->chw", masks[:2].float(), TINTS.float())
    style.picture(axes, photo.where(masks[2], 0.55 * photo + 0.45 * tint))
key = [Patch(color=tint, label=part) for part, tint in zip(PARTS, TINTS.tolist(), strict=False)]
masks_figure.legend(handles=key, loc="outside upper center", ncols=2, frameon=False)
masks_footer = f"{BIRDS.describe()}, at {BIRDS.size} pixels. Ten evenly spaced test photos."
show_figure(study, masks_figure, "alpha_part_masks", masks_footer, photo=True)

# %% [markdown]
# The masks are rough, and a location sees far more than its own cell. So "background" means
# locations *centred* off the head and belly, which may still be looking at them.
#
# ## Three measures
#
# - **The paper's.** For each test photo, take the ten training photos with the most influence on
#   the predicted class, and add up their matrices. The paper words this in three ways; we read it
#   as Eq. 5's kernel, without β or the normalisation.
# - **The same ten photos, exactly.** Add up their γ instead.
# - **The whole score.** Add up the γ of *all* training photos, those that speak against the class
#   included. This matrix sums to the logit, less its bias.
#
# We divide each matrix by its total, and average over the test photos. The share of the **area** is
# what a matrix would show if all locations counted alike.


# %%
def contributions(net: AlphaNet, photos: Any, test: Any, job: Job) -> list[Row]:
    """A row for each test photo, with a matrix in percent for each measure."""

    def parts_of(birds: Any, index: int) -> Parts:
        image, _ = birds[index]
        with mixed_precision(job.device, cpu_too=True):
            return Parts(net, image, masks_of(birds, index))

    @lru_cache(maxsize=600)
    def known(index: int) -> Parts:
        job.report(f"training photo {index}")
        return parts_of(photos, index)

    every_photo = range(len(photos))
    z = torch.stack([known(k).descriptor for k in every_photo])
    dual = fit_dual(z, photos.labels)
    rows = []
    for index, label in enumerate(test.labels.tolist()):
        parts = parts_of(test, index)
        predicted = int(dual.logits(parts.descriptor[None]).argmax())
        beta = dual.beta[:, predicted]
        influence = beta * (z @ parts.descriptor)
        supporters = int((beta > 0).sum())
        top = influence.topk(min(10, supporters)).indices.tolist()
        totals = {
            "Eq. 5": sum(part_matrix(parts, known(k), exact=False) for k in top),
            "exact": sum(beta[k] * part_matrix(parts, known(k)) for k in top),
            "score": sum(beta[k] * part_matrix(parts, known(k)) for k in every_photo),
            "area": sum(parts.area.outer(known(k).area) for k in top),
        }
        row = {"right": predicted == label}
        for name, total in totals.items():
            shares = 100 * total.double() / total.sum()
            row[name] = shares.round(decimals=2).tolist()
        rows.append(row)
    return rows


# %%
RESNET, VGG = "resnet18.a1_in1k", "vgg16.tv_in1k"


@dataclass(frozen=True)
class Run:
    task: Task = BIRDS
    backbone: str = study.pick(quick=RESNET, standard=VGG, paper=VGG)
    trunk_only: bool = False  # True leaves out the backbone's last block
    alpha: float = 2.0
    recipe: Recipe | None = None  # of fine-tuning
    seed: int = 0


def network(run: Run, classes: int = 2) -> AlphaNet:
    """The paper's head, on a frozen backbone."""
    stage = TRUNK if run.trunk_only else None
    return AlphaNet(
        FrozenBackbone(run.backbone, stage, mixed=True),
        CHANNELS[run.backbone],
        classes,
        alpha=run.alpha,
        learn=False,
        dim=8192,
        norm="root-after-sketch",
        seed=run.seed,
    )


def measure(run: Run, job: Job) -> list[Row]:
    """The rows of `contributions`. After fine-tuning, each also says how that went."""
    photos, test = run.task.load()
    net = network(run, len(photos.class_names)).to(job.device)
    tuning = {}
    if run.recipe:
        net.backbone = trainable(run.backbone, run.recipe.last_block, job.device)
        steps = TwoSteps(job, net, photos, run.recipe)
        steps.fit_last_layer()
        epochs = steps.fit_everything(lambda _: {})
        if epochs[-1].get("diverged"):
            return [{"diverged": True}]
        tuning["losses"] = [epochs[0]["loss"], epochs[-1]["loss"]]
        tuning["beyond_decay"] = round(steps.beyond_decay(), 2)
    return [row | tuning for row in contributions(net.eval(), photos, test, job)]


def measured(name: str, runs: dict[str, Run]) -> dict[str, pd.DataFrame]:
    return {title: sweep(study, name, [run], network, measure) for title, run in runs.items()}


# %% [markdown]
# Each matrix has the test photo's parts as rows and the training photos' as columns. Beside a row's
# name stands its sum, which is that part's whole share.

# %%
MEASURES = {
    "Eq. 5": "The paper's measure",
    "exact": "Ten photos, exactly",
    "score": "The whole score",
}


def matrices(photos: pd.DataFrame, measure: str) -> np.ndarray:
    """(test photo, test part, training part)."""
    return np.array(list(photos[measure]))


def share(photos: pd.DataFrame, measure: str, part: str) -> np.ndarray:
    """For each test photo, the share of that part matched with itself."""
    return matrices(photos, measure)[:, PARTS.index(part), PARTS.index(part)]


def draw(columns: dict[str, pd.DataFrame], name: str, footer: str) -> None:
    """A row for each measure and a column for each model; then the last minus the first."""
    figure, grid = style.subplots(3, len(columns) + 1, size=(3.6 * len(columns) + 3.6, 8.8))
    for (*row, last), measure in zip(grid, MEASURES, strict=True):
        means = {title: matrices(photos, measure).mean(0) for title, photos in columns.items()}
        shading = PowerNorm(0.6, vmin=0, vmax=np.max([*means.values()]), clip=True)
        for axes, (title, mean) in zip(row, means.items(), strict=True):
            draw_matrix(axes, mean, f"{title}\n{MEASURES[measure]} (%)", "", "Blues", shading)
        before, *_, after = means.values()
        change = after - before
        both_ways = CenteredNorm(halfrange=max(5, abs(change).max()))
        draw_matrix(last, change, "Last minus first\n(points)", "+", "RdBu_r", both_ways)
        row[0].set_ylabel("test part")
    photos = [*columns.values()][-1]
    areas = [f"{share(photos, 'area', part).mean():.1f}%" for part in PARTS]
    sample = f"Means over {len(photos)} test photos. By area, the diagonal is {', '.join(areas)}."
    show_figure(study, figure, name, f"{footer} {sample}")


def draw_matrix(axes: Any, matrix: np.ndarray, title: str, sign: str, cmap: str, norm: Any) -> None:
    names = [f"{part}\n{total:{sign}.0f}" for part, total in zip(PARTS, matrix.sum(1), strict=True)]
    look = {"xticklabels": PARTS, "yticklabels": names, "cmap": cmap, "norm": norm}
    sns.heatmap(matrix, annot=True, fmt=f"{sign}.1f", cbar=False, ax=axes, **look)
    axes.set(title=title, xlabel="training part")
    axes.tick_params(rotation=0)


# %% [markdown]
# ## A check with a known answer
#
# A drawn bird's class is the colour of the bars on one part. All else is random. If the matrix
# means anything, moving the bars from the head to the belly must move the weight with them.

# %%
DRAWN_SIZE = study.pick(quick=256, standard=448, paper=448)
CUES = {"head": "drawn", "belly": "drawn-belly"}
cued = measured(
    "drawn", {f"Bars on the {part}": Run(Task(data, DRAWN_SIZE)) for part, data in CUES.items()}
)
drawn_footer = f"Synthetic drawn birds. Frozen {Run.backbone} at {DRAWN_SIZE} pixels, α=2."
draw(cued, "alpha_parts_drawn", drawn_footer)

# %%
for (cue, photos), other in zip(zip(CUES, cued.values(), strict=True), reversed(CUES), strict=True):
    assert estimate(share(photos, "score", cue) - share(photos, "score", other)).low > 0
on_belly = {
    kind: [f"{share(cued['Bars on the belly'], kind, part).mean():.1f}%" for part in PARTS[:2]]
    for kind in MEASURES
}
say(
    "With the bars on the belly, the head and the belly get {} and {} by the paper's measure, and "
    "{} and {} of the whole score.".format(*on_belly["Eq. 5"], *on_belly["score"])
)

# %% [markdown]
# The whole score follows the bars, and we assert that. The other two measures need not. They count
# only photos that support the class, so they find what those have *in common* with the test photo.
# Every drawn bird has the same black eye and beak, which match well and tell no class from another.
# The photos of the other classes match them just as well, with a negative β, and take that share
# away again. So read the paper's matrices as likeness, and the last row as what decided.

# %% [markdown]
# ## Fig. 3: two backbones
#
# The paper finds 25% for head against head in VGG16 (42% elsewhere in its text), and 31% for
# background against background in the shallower VGG-M (42% in the caption). timm has no VGG-M. In
# its place stands VGG16 without its last three convolutions, or in the `paper` profile VGG11.

# %%
SETTING = f"{BIRDS.describe()}, at {BIRDS.size} pixels, sketched to 8,192 entries."
SHALLOW = study.pick(
    quick=Run(seed=1), standard=Run(trunk_only=True), paper=Run(backbone="vgg11.tv_in1k")
)
shallow = SHALLOW.backbone + ", cut short" * SHALLOW.trunk_only
backbones = measured("birds", {f"shallow: {shallow}": SHALLOW, f"deep: {Run.backbone}": Run()})
theirs = "In the paper, VGG-M has 31% background, and VGG16 25% head."
draw(backbones, "alpha_fig3", f"{SETTING} Frozen backbones at α=2. {theirs}")

# %% [markdown]
# ## Fig. 8: a larger α

# %%
alphas = measured("birds", {f"α={alpha:g}": Run(alpha=alpha) for alpha in (1.0, 1.5, 2.0)})
theirs = "In the paper, with VGG16, head against head grows from 9% to 42%."
draw(alphas, "alpha_fig8", f"{SETTING} Frozen {Run.backbone}. {theirs}")

# %% [markdown]
# ## Fig. 9: fine-tuning
#
# We fine-tune with α fixed at 2, by the two steps of
# [the fine-tuning notebook](10_fine_tuning.ipynb) and with its economies: in `standard`, only the
# last block learns. Then we fit the last layer again. That notebook also explains the control with
# weight decay alone.

# %%
RECIPE = study.pick(
    quick=Recipe(1, views=1), standard=Recipe(10, last_block=True, views=3), paper=Recipe(50)
)
tuning = measured("birds", {"frozen": Run(), "fine-tuned": Run(recipe=RECIPE)})
trained = (
    f"one run of {RECIPE.epochs} epochs, {'last block' if RECIPE.last_block else 'whole network'}"
)
draw(tuning, "alpha_fig9", f"{SETTING} {Run.backbone} at α=2; {trained}.")

# %%
tuned = tuning["fine-tuned"].iloc[0]
assert tuned.beyond_decay > study.pick(quick=0.01, standard=1, paper=1)
say(
    f"The training loss went from {tuned.losses[0]:.3f} in the first epoch to "
    f"{tuned.losses[1]:.3f} in the last. Every convolution that learns ended at least "
    f"{tuned.beyond_decay:.0f} times as far from the control as the control from its start."
)

# %% [markdown]
# ## All in one table
#
# Shares in percent, with 95% intervals over the test photos.


# %%
def summary(models: dict[str, pd.DataFrame]) -> pd.DataFrame:
    rows = {
        title: {("accuracy", ""): f"{estimate(100 * photos.right)}"}
        | {
            (f"{part} with {part}", kind): f"{estimate(share(photos, kind, part))}"
            for part in ("head", "background")
            for kind in [*MEASURES, "area"]
        }
        for title, photos in models.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index")


every = {
    **alphas,
    "α=2, fine-tuned": tuning["fine-tuned"],
    f"α=2, {shallow}": backbones[f"shallow: {shallow}"],
}
show_table(study, summary(every).rename_axis(Run.backbone), "alpha_parts_table")


# %%
def paper_summary(runs: pd.DataFrame) -> pd.DataFrame:
    stored = runs.groupby(["backbone", "alpha", runs.recipe.notna()])
    return summary({"{}, α={:g}, tuned: {}".format(*key): rows for key, rows in stored})


show_paper_runs(study, "birds", paper_summary)

# %% [markdown]
# ## What held
#
# We judge by the paper's own measure, and in the last row by the whole score. Each change is
# paired by test photo. The intervals do not cover another fine-tuning run.

# %%
claims = Claims(study)
scale = f"{BIRDS.briefly()}, {Run.backbone}"
for number, cause, models, setting, gain in [
    (3, "A deeper backbone", backbones, Setting(f"{scale} against {shallow}"), None),
    (8, "α=2 in place of 1", alphas, Setting(scale, BIRDS.papers_own), 42 - 9),
    (9, "Fine-tuning", tuning, Setting(f"{scale}, {trained}", BIRDS.papers_own), None),
]:
    first, *_, last = models.values()
    item, where = f"Alpha Fig. {number}", (setting, f"alpha_fig{number}.png")
    head, rest = (estimate(share(last, "Eq. 5", p) - share(first, "Eq. 5", p)) for p in PARTS[::2])
    what, test = "change in its share, in points", {"claimed": gain}
    claims.add(item, f"{cause}: more head", what, head, "higher", *where, **test)
    claims.add(item, f"{cause}: less background", what, rest, "lower", *where)
at_1, *_, at_2 = alphas.values()
found = estimate(share(at_2, "score", "head") - share(at_1, "score", "head"))
where = Setting(scale, BIRDS.papers_own), "alpha_fig8.png"
claims.add(
    "Alpha Fig. 8", "α=2 in place of 1: more head, in the score", what, found, "higher", *where
)
claims.show()

# %% [markdown]
# ## To try
#
# - Take the breast out of `PART_OF`, and set `retrain`.
# - Replace the ten photos by all of the predicted class's, and set `retrain`. Does the picture
#   change?
