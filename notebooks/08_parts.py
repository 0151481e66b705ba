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
# [α-pooling](05_alpha_pooling.ipynb) averages products of a feature map's channels, and a larger
# exponent α favours the strongest features. With it, a classifier's score is [a sum of
# matches](07_influence.ipynb), each between a place in the test photo and a place in a training
# photo. Sort the places into head, belly and background, and the matches add up to a 3×3 matrix of
# parts against parts. Simon et al. read three things from it: a deeper backbone, a larger α and
# fine-tuning each move weight from the background to the bird's head. We check their measure on
# synthetic birds, where we know the answer. Then we repeat their Figs 3, 8 and 9 with VGG16, on
# **20 of the 200 species** of the CUB data set.
#
# In short: by the paper's measure, a larger α and a deeper backbone do move much weight to the
# head, while our fine-tuning does not. But that measure shows what two photos have in common, not
# what decided: it picks the head even when only the belly tells the classes apart. If we split the
# class's logit itself, the head has about 60% at every α, and it is the background's share that
# falls.
#
# With the stored results this notebook takes about a minute, and its first figure needs the data
# set. [How to read these notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run

# %% tags=["folded"]
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
import torch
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
from lab.show.display import save_table, say, show_figure, show_paper_runs, show_table
from lab.show.stats import estimate
from orderless import AlphaNet, Explainer
from orderless.influence import Parts, fit_dual, part_matrix

study = Study("08_parts", profile, device, retrain, executor, threads)
_ = torch.manual_seed(0)

# %% [markdown]
# ## From pairs to parts
#
# A training image's *influence* is what it adds to the score. [The influence
# notebook](07_influence.ipynb) splits it into a term $\gamma_{ij}$ for each of its locations $i$
# and each test location $j$. Let $m_{qi}$ be how much of location $i$ lies in the training image's
# part $q$, and $\tilde m_{pj}$ the same for the test image. The contribution of a pair of parts is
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
# We need not form the pairs. An image's pooled vector, its descriptor, is a sum of one term
# $\phi_i$ for each location. Each training image has a weight $\beta$ in the last layer. And
# $\gamma_{ij}$ is $\beta$ times the inner product $\langle \phi_i, \tilde\phi_j \rangle$ of two
# such terms, so the sums move inside:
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
# - All else is the **background**, which therefore includes the back, wings, legs and tail.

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

# %% tags=["photos", "folded"]
shown_birds = BIRDS.load().test
TINTS = torch.tensor([style.PURPLE, style.SKY])  # colours that few birds have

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
# Which training photos should we add up? We compare the paper's choice with two others.
#
# - **The paper's measure** takes the ten training photos with the most influence on the predicted
#   class. It adds up their similarities to the test photo. As we read the paper, it leaves out β
#   and the descriptors' normalisation.
# - **Ten photos, exactly** takes the same ten, but adds up their γ.
# - **The whole score** adds up the γ of *all* training photos, also those that speak against the
#   class. This matrix sums to the logit, less its bias. Some entries are negative, so others can
#   exceed 100%.
#
# We divide each matrix by its total, and average over the test photos. For reference we also note
# each entry's share of the **area**, which is what it would get if all locations counted alike.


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
    """The paper's classifier, on a frozen backbone."""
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


# %% tags=["folded"]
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


def compare(models: dict[str, pd.DataFrame], name: str, about: str, paper: dict[str, list]) -> None:
    """Two entries of each model's matrix. `paper` has a part's published share in each model."""
    figure, panels = style.subplots(1, 2, size=(10, 4.4), sharey=True)
    for axes, measure in zip(panels, ["Eq. 5", "score"], strict=True):
        for part, colour in [("head", style.RED), ("background", style.BLUE)]:
            points = [estimate(share(photos, measure, part)) for photos in models.values()]
            style.band(axes, [*models], points, colour, marker="o", label=f"{part} with {part}")
            if measure == "Eq. 5" and part in paper:
                axes.plot([*models], paper[part], color=colour, **style.PAPER_MARK)
        axes.set(title=MEASURES[measure])
        axes.margins(x=0.2)
    panels[0].set(ylabel="share of the matrix (%)", ylim=(0, None))
    if paper:
        panels[0].plot([], [], color=style.GREY, label="in the paper", **style.PAPER_MARK)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    count = len(next(iter(models.values())))
    show_figure(study, figure, name, f"{about} Means and 95% intervals over {count} test photos.")


# %% [markdown]
# ## A check with a known answer
#
# We draw cartoon birds whose class is the colour of the bars on one part. All else is random. If
# the matrix means anything, moving the bars from the head to the belly must move the weight with
# them.

# %%
DRAWN_SIZE = study.pick(quick=256, standard=448, paper=448)
CUES = {"head": "drawn", "belly": "drawn-belly"}
cued = measured(
    "drawn", {f"Bars on the {part}": Run(Task(data, DRAWN_SIZE)) for part, data in CUES.items()}
)

# %% tags=["folded"]
drawn_figure, panels = style.subplots(1, 2, size=(9, 4.3), sharey=True)
for axes, kind in zip(panels, ["Eq. 5", "score"], strict=True):
    mean = pd.DataFrame(matrices(cued["Bars on the belly"], kind).mean(0), PARTS, PARTS)
    sns.heatmap(mean, annot=True, fmt=".0f", cmap="RdBu_r", vmin=-80, vmax=80, cbar=False, ax=axes)
    axes.set(title=f"{MEASURES[kind]} (%)", xlabel="part of the training photos")
panels[0].set_ylabel("part of the test photo")
drawn_figure.suptitle("Only the belly tells these birds apart. Which measure notices?")
drawn_footer = f"Synthetic drawn birds. Frozen {Run.backbone} at {DRAWN_SIZE} pixels, α=2."
show_figure(study, drawn_figure, "alpha_parts_drawn", drawn_footer)

# %%
for (cue, photos), other in zip(zip(CUES, cued.values(), strict=True), reversed(CUES), strict=True):
    assert estimate(share(photos, "score", cue) - share(photos, "score", other)).low > 0
on_belly = {
    kind: [f"{share(cued['Bars on the belly'], kind, part).mean():.1f}%" for part in PARTS[:2]]
    for kind in MEASURES
}
say(
    "The paper's measure gives {} to the head, and only {} to the belly. The whole score gives "
    "{} to the head, and {} to the belly.".format(*on_belly["Eq. 5"], *on_belly["score"])
)

# %% [markdown]
# The whole score follows the bars, and the paper's measure does not. It counts only photos that
# support the class, so it finds what those have *in common* with the test photo. Every drawn bird
# has the same black eye and beak, which match well and tell no class from another. In the whole
# score, the other classes' photos match them just as well but with a negative β, which cancels that
# share. So in the figures below, read the left panel as similarity, and the right as what decided.

# %% [markdown]
# ## Two backbones (the paper's Fig. 3)
#
# The paper compares VGG16 with the shallower VGG-M. The diamonds are the two numbers in its text on
# this figure: 25% for head with head in VGG16, and 31% for background with background in VGG-M.
# Other passages give 42% for each, so take them as rough. We have no pretrained VGG-M, so our
# shallow backbone is VGG16 without its last three convolutions.

# %%
SETTING = f"{BIRDS.describe()}, at {BIRDS.size} pixels, sketched to 8,192 entries."
SHALLOW = study.pick(
    quick=Run(seed=1), standard=Run(trunk_only=True), paper=Run(backbone="vgg11.tv_in1k")
)
shallow = SHALLOW.backbone + ", cut short" * SHALLOW.trunk_only
backbones = measured("birds", {"shallow": SHALLOW, "deep": Run()})
about = f"{SETTING} α=2. Shallow: {shallow}. Deep: {Run.backbone}."
compare(backbones, "alpha_fig3", about, {"head": [np.nan, 25], "background": [31, np.nan]})

# %% [markdown]
# ## A larger α (its Fig. 8)
#
# In the paper, head with head grows from 9% at α=1 to 42% at α=2.

# %%
alphas = measured("birds", {f"α={alpha:g}": Run(alpha=alpha) for alpha in (1.0, 1.5, 2.0)})
compare(alphas, "alpha_fig8", f"{SETTING} Frozen {Run.backbone}.", {"head": [9, np.nan, 42]})

# %% [markdown]
# ## Fine-tuning (its Fig. 9)
#
# We fine-tune VGG16's last three convolutions with α fixed at 2, by the recipe of [the fine-tuning
# notebook](10_fine_tuning.ipynb), and then fit the last layer again. The paper fine-tunes the whole
# network.

# %%
RECIPE = study.pick(
    quick=Recipe(1, views=1), standard=Recipe(10, last_block=True, views=3), paper=Recipe(50)
)
tuning = measured("birds", {"frozen": Run(), "fine-tuned": Run(recipe=RECIPE)})
trained = (
    f"one run of {RECIPE.epochs} epochs, {'last block' if RECIPE.last_block else 'whole network'}"
)
compare(tuning, "alpha_fig9", f"{SETTING} {Run.backbone} at α=2; {trained}.", {})

# %% tags=["folded"]
tuned = tuning["fine-tuned"].iloc[0]
assert tuned.beyond_decay > study.pick(quick=0.01, standard=1, paper=1)
say(
    f"The training loss went from {tuned.losses[0]:.3f} in the first epoch to "
    f"{tuned.losses[1]:.3f} in the last. The backbone did learn: gradients moved each of those "
    f"convolutions at least {tuned.beyond_decay:.0f} times as far as weight decay alone would."
)

# %% [markdown]
# ## All in one table
#
# Here are the plotted entries by all three measures, in percent, with 95% intervals over the test
# photos. [A CSV file](../figures/alpha_parts_matrices.csv) has the whole matrices.


# %% tags=["folded"]
def summary(models: dict[str, pd.DataFrame]) -> pd.DataFrame:
    rows = {
        name: {("accuracy", ""): f"{estimate(100 * photos.right)}"}
        | {
            (f"{part} with {part}", title): f"{estimate(share(photos, kind, part))}"
            for part in ("head", "background")
            for kind, title in (MEASURES | {"area": "Area"}).items()
        }
        for name, photos in models.items()
    }
    return pd.DataFrame(rows)


every = {
    **alphas,
    "α=2, fine-tuned": tuning["fine-tuned"],
    f"α=2, {shallow}": backbones["shallow"],
}
show_table(study, summary(every), "alpha_parts_table")
whole_matrices = {
    (name, title): pd.DataFrame(matrices(photos, kind).mean(0), PARTS, PARTS).round(1)
    for name, photos in every.items()
    for kind, title in MEASURES.items()
}
levels = ["model", "measure", "test part"]
save_table(study, pd.concat(whole_matrices, names=levels), "alpha_parts_matrices")


# %% tags=["folded"]
def paper_summary(runs: pd.DataFrame) -> pd.DataFrame:
    stored = runs.groupby(["backbone", "alpha", runs.recipe.notna()])
    return summary({"{}, α={:g}, tuned: {}".format(*key): rows for key, rows in stored})


show_paper_runs(study, "birds", paper_summary)

# %% [markdown]
# ## What held
#
# By its own measure, the paper is right about α and about depth: both move the matches from the
# background to the head. But the synthetic birds show that this measure does not say what decided.
# In the whole score, neither α nor depth clearly raises the head's share; both lower the
# background's. Fine-tuning only the last block changed little, which does not refute what the paper
# found for the whole network.

# %% [markdown]
# ## To try
#
# - Take the breast out of `PART_OF`, and set `retrain`.
# - Replace the ten photos by all of the predicted class's, and set `retrain`. Does the picture
#   change?

# %% [markdown]
# ## Appendix: the paper's claims, one by one
#
# All rows but the last use the paper's measure. Each change is paired by test photo, and the
# intervals do not cover another fine-tuning run.

# %% tags=["folded"]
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
