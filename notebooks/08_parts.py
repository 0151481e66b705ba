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
# then repeat their Figs 3, 8 and 9 with **ResNets in place of VGGs**.
#
# In short: a larger α moves much of the weight from the background to the head, as in the paper.
# Our deeper backbone does the opposite. Two epochs of fine-tuning change little, and the two
# measures disagree on its direction.
#
# With the stored results this notebook takes about a minute, and its first figure needs the data
# set. Measuring everything again takes about 25 minutes on one core; each sweep prints its own
# time.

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
from matplotlib.patches import Patch
from torch import Tensor, nn
from torch.testing import assert_close

from orderless import AlphaNet, Explainer
from orderless.alpha import TimmBackbone
from orderless.influence import Parts, fit_dual, part_matrix
from orderless.lab.data.cub import Cub
from orderless.lab.data.tasks import Task
from orderless.lab.runs.frozen import CHANNELS, FrozenBackbone
from orderless.lab.runs.study import Study
from orderless.lab.runs.sweep import sweep
from orderless.lab.runs.training import Job, Row, mixed_precision
from orderless.lab.runs.two_step import Recipe, fit_everything, fit_last_layer
from orderless.lab.show import style
from orderless.lab.show.display import show_figure, show_paper_runs, show_table
from orderless.lab.show.stats import Estimate, estimate, verdict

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
# CUB marks fifteen points on each bird, and a box around it. The paper does not say how it made
# regions of them. Our rule has no setting to tune but one distance:
#
# - A pixel outside the box is **background**. So is one that is further from every visible point
#   than a quarter of the box's mean side, which trims the box's corners.
# - Every other pixel goes to its nearest visible point. Beak, crown, forehead, eyes, nape and
#   throat make the **head**; belly and breast the **belly**; back, wings, legs and tail the
#   **rest**.

# %%
PARTS = ["head", "belly", "rest", "background"]
HEAD = ["beak", "crown", "forehead", "left eye", "right eye", "nape", "throat"]
PART_OF = dict.fromkeys(HEAD, "head") | dict.fromkeys(["belly", "breast"], "belly")


def masks_of(birds: Any, index: int) -> Tensor:
    """Booleans (part, height, width) that cover the photo once. Drawn birds know their own."""
    if not isinstance(birds, Cub):
        return torch.stack([birds.masks(index)[part] for part in PARTS])
    points, (corner, opposite) = birds.parts(index), birds.box(index).view(2, 2)
    pixels = torch.cartesian_prod(*[torch.arange(birds.size) + 0.5] * 2).flip(1)  # as (x, y)
    distance, nearest = torch.cdist(pixels, torch.stack([*points.values()])).min(1)
    owners = torch.tensor([PARTS.index(PART_OF.get(name, "rest")) for name in points])[nearest]
    inside = ((corner <= pixels) & (pixels <= opposite)).all(1)
    owners[~inside | (distance > (opposite - corner).mean() / 4)] = PARTS.index("background")
    return (owners == torch.arange(len(PARTS))[:, None]).view(-1, birds.size, birds.size)


# %%
BIRDS = study.pick(
    quick=Task("drawn", 96), standard=Task("cub-20", 448, (30, 10)), paper=Task("cub", 448)
)

# %% tags=["photos"]
shown_birds = BIRDS.load()[1]
TINTS = torch.tensor([style.RED, style.YELLOW, style.SKY])

masks_figure, frames = style.subplots(2, 5, size=(11, 5.1))
for axes, place in zip(frames.flat, np.linspace(0, len(shown_birds) - 1, 10), strict=True):
    photo, masks = shown_birds[int(place)][0], masks_of(shown_birds, int(place))
    assert masks.sum(0).eq(1).all()
    tint = torch.einsum("phw,pc->chw", masks[:3].float(), TINTS.float())
    style.picture(axes, photo.where(masks[3], 0.55 * photo + 0.45 * tint))
key = [Patch(color=tint, label=part) for part, tint in zip(PARTS, TINTS.tolist(), strict=False)]
masks_figure.legend(handles=key, loc="outside upper center", ncols=3, frameon=False)
masks_footer = f"{BIRDS.describe()}, at {BIRDS.size} pixels. Ten evenly spaced test photos."
show_figure(study, masks_figure, "alpha_part_masks", masks_footer, photo=True)

# %% [markdown]
# The masks are rough, and a location sees far more than its own cell. So "background" means
# locations *centred* off the bird, which may still be looking at it.
#
# ## Two measures
#
# For each test photo we take the ten training photos with the most influence on the predicted
# class, add up their matrices, and divide by the total. Then we average over the test photos. The
# paper words its measure in three ways; we read it as Eq. 5's kernel, without β or the
# normalisation. The exact measure sums γ. Both use the same ten photos. Beside them we put the
# share of the **area**, which is what a matrix would show if all locations counted alike.


# %%
def contributions(net: AlphaNet, photos: Any, test: Any, job: Job) -> list[Row]:
    """A row for each test photo, whose matrices are in percent."""

    def divided(birds: Any, index: int) -> Parts:
        with mixed_precision(job.device, cpu_too=True):
            return Parts(net, birds[index][0], masks_of(birds, index))

    @lru_cache(maxsize=600)
    def known(index: int) -> Parts:
        job.report(f"training photo {index}")
        return divided(photos, index)

    z = torch.stack([known(index).descriptor for index in range(len(photos))])
    dual, rows = fit_dual(z, photos.labels), []
    for index, label in enumerate(test.labels.tolist()):
        own = divided(test, index)
        predicted = int(dual.logits(own.descriptor[None]).argmax())
        beta = dual.beta[:, predicted]
        top = (beta * (z @ own.descriptor)).topk(min(10, int((beta > 0).sum()))).indices.tolist()
        totals = {
            "Eq. 5": sum(part_matrix(own, known(k), exact=False) for k in top),
            "exact": sum(beta[k] * part_matrix(own, known(k)) for k in top),
            "area": sum(own.area.outer(known(k).area) for k in top),
        }
        shares = {
            key: (100 * each.double() / each.sum()).round(decimals=2)
            for key, each in totals.items()
        }
        rows.append({"right": predicted == label, **{key: s.tolist() for key, s in shares.items()}})
    return rows


# %%
RESNET = "resnet18.a1_in1k"
SHALLOW, DEEP = study.pick(
    quick=(RESNET, RESNET),
    standard=(RESNET, "resnet50.a1_in1k"),
    paper=("vgg11.tv_in1k", "vgg16.tv_in1k"),
)


@dataclass(frozen=True)
class Run:
    task: Task = BIRDS
    backbone: str = study.pick(quick=SHALLOW, standard=SHALLOW, paper=DEEP)
    alpha: float = 2.0
    epochs: int = 0  # of fine-tuning
    norm: str = study.pick(quick="root", standard="root", paper="root-after-sketch")
    seed: int = 0


def network(run: Run, classes: int = 2) -> AlphaNet:
    backbone = FrozenBackbone(run.backbone, mixed=True, keep=run.backbone == Run.backbone)
    head = {"alpha": run.alpha, "learn": False, "dim": 8192, "norm": run.norm, "seed": run.seed}
    return AlphaNet(backbone, CHANNELS[run.backbone], classes, **head)


def measure(run: Run, job: Job) -> list[Row]:
    photos, test = run.task.load()
    net = network(run, len(photos.class_names)).to(job.device)
    if run.epochs:  # in the two steps of the fine-tuning notebook
        fit_last_layer(job, net, photos, Recipe(run.epochs))
        net.backbone = TimmBackbone(run.backbone).to(job.device, memory_format=torch.channels_last)
        if fit_everything(job, net, photos, Recipe(run.epochs), lambda _: {})[-1].get("diverged"):
            return [{"diverged": True}]
    return contributions(net.eval(), photos, test, job)


def measured(name: str, runs: dict[str, Run]) -> dict[str, pd.DataFrame]:
    return {title: sweep(study, name, [run], network, measure) for title, run in runs.items()}


# %% [markdown]
# Each matrix has the test photo's parts as rows and the training photos' as columns. Beside a row's
# name stands its sum, which is that part's whole share.

# %%
MEASURES = {"Eq. 5": "The paper's measure", "exact": "The exact measure", "area": "Area"}


def matrices(photos: pd.DataFrame, measure: str) -> np.ndarray:
    """(test photo, test part, training part)."""
    return np.array(list(photos[measure]))


def draw(columns: dict[str, pd.DataFrame], name: str, footer: str) -> None:
    """A row for each measure and a column for each model; then the area, for the last model."""
    figure, grid = style.subplots(2, len(columns) + 1, size=(3.5 * len(columns) + 3.5, 6.4))
    models = list(columns.items())
    for row, measure in zip(grid, ["Eq. 5", "exact"], strict=True):
        cells = [(title, photos, measure) for title, photos in models]
        for axes, (title, photos, key) in zip(
            row, [*cells, ("", models[-1][1], "area")], strict=True
        ):
            mean = matrices(photos, key).mean(0)
            names = [
                f"{part}\n{total:.0f}%" for part, total in zip(PARTS, mean.sum(1), strict=True)
            ]
            labels = {"xticklabels": [*PARTS[:3], "backgr."], "yticklabels": names}
            shading = {"cmap": "Greys" if key == "area" else "Blues", "vmin": 0, "vmax": 60}
            sns.heatmap(mean, annot=True, fmt=".1f", cbar=False, ax=axes, **labels, **shading)
            axes.set(title=f"{title}\n{MEASURES[key]} (%)", xlabel="training part")
            axes.tick_params(rotation=0)
        row[0].set_ylabel("test part")
    grid[1, -1].remove()
    show_figure(study, figure, name, f"{footer} Means over {len(models[0][1])} test photos.")


def share(photos: pd.DataFrame, measure: str, part: str) -> np.ndarray:
    """For each test photo, the share of that part matched with itself."""
    return matrices(photos, measure)[:, PARTS.index(part), PARTS.index(part)]


# %% [markdown]
# ## A check with a known answer
#
# A drawn bird's class is the colour of the bars on one part. All else is random. If the matrix
# means anything, moving the bars from the head to the belly must move the weight with them.

# %%
DRAWN_SIZE = study.pick(quick=192, standard=320, paper=320)
cued = measured(
    "drawn",
    {
        f"Bars on the {part}": Run(Task(data, DRAWN_SIZE), RESNET, norm="root")
        for part, data in [("head", "drawn"), ("belly", "drawn-belly")]
    },
)
draw(
    cued,
    "alpha_parts_drawn",
    f"Synthetic drawn birds. Frozen {RESNET} at {DRAWN_SIZE} pixels, α=2.",
)

# %%
on_head, on_belly = cued.values()
for kind in ("Eq. 5", "exact"):
    assert estimate(share(on_head, kind, "head") - share(on_belly, kind, "head")).low > 0
    assert estimate(share(on_belly, kind, "belly") - share(on_head, kind, "belly")).low > 0

# %% [markdown]
# ## Fig. 3: two backbones
#
# The paper finds 25% for head against head in VGG16 (42% elsewhere in its text), and 31% for
# background against background in the shallower VGG-M (42% in the caption).

# %%
SETTING = f"{BIRDS.describe()}, at {BIRDS.size} pixels, sketched to 8,192 entries."
backbones = measured(
    "birds", {f"shallow: {SHALLOW}": Run(backbone=SHALLOW), f"deep: {DEEP}": Run(backbone=DEEP)}
)
stand_ins = "They stand in for the paper's VGG-M, with 31% background, and VGG16, with 25% head."
draw(backbones, "alpha_fig3", f"{SETTING} Frozen backbones at α=2. {stand_ins}")

# %% [markdown]
# ## Fig. 8: a larger α

# %%
alphas = measured("birds", {f"α={alpha:g}": Run(alpha=alpha) for alpha in (1.0, 1.5, 2.0)})
theirs = "In the paper, with VGG16, head against head grows from 9% to 42%."
draw(alphas, "alpha_fig8", f"{SETTING} Frozen {Run.backbone}. {theirs}")

# %% [markdown]
# ## Fig. 9: fine-tuning
#
# We fine-tune the whole network with α fixed at 2, by the two steps of
# [the fine-tuning notebook](10_fine_tuning.ipynb), and then fit the last layer again.

# %%
EPOCHS = study.pick(quick=1, standard=2, paper=50)
tuning = measured("birds", {"frozen": Run(), "fine-tuned": Run(epochs=EPOCHS)})
tuned_footer = (
    f"{Run.backbone} at α=2, in place of VGG16; one run of {EPOCHS} whole-network epochs."
)
draw(tuning, "alpha_fig9", f"{SETTING} {tuned_footer}")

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
            for kind in MEASURES
        }
        for title, photos in models.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index")


every = {
    **alphas,
    "α=2, fine-tuned": tuning["fine-tuned"],
    f"α=2, {DEEP}": [*backbones.values()][1],
}
show_table(study, summary(every).rename_axis(Run.backbone), "alpha_parts_table")


# %%
def paper_summary(runs: pd.DataFrame) -> pd.DataFrame:
    stored = runs.groupby(["backbone", "alpha", "epochs"])
    return summary({"{}, α={:g}, {} epochs".format(*key): own for key, own in stored})


show_paper_runs(study, "birds", paper_summary)

# %% [markdown]
# ## What held
#
# Each change is in points, paired by test photo. A claim is *reproduced* if our 95% interval lies
# wholly on the paper's side of zero, *not reproduced* if it lies wholly on the other, and
# *inconclusive* otherwise. The intervals do not cover another fine-tuning run.


# %%
def change(models: dict[str, pd.DataFrame], kind: str, part: str) -> Estimate:
    first, *_, last = models.values()
    return estimate(share(last, kind, part) - share(first, kind, part))


def judged(difference: Estimate, claimed: str) -> str:
    return f"{verdict(difference, claimed)}: {difference:+}"


claims = {
    (cause, effect): {
        MEASURES[kind]: judged(change(models, kind, part), sign) for kind in ("Eq. 5", "exact")
    }
    for cause, models in [
        ("A deeper backbone", backbones),
        ("α from 1 to 2", alphas),
        ("Fine-tuning", tuning),
    ]
    for effect, part, sign in [
        ("more head", "head", "higher"),
        ("less background", "background", "lower"),
    ]
}
show_table(study, pd.DataFrame.from_dict(claims, orient="index"), "alpha_parts_claims")

# %% [markdown]
# ## To try
#
# - Count the breast with the rest in `PART_OF`, and set `retrain`.
# - Replace the ten photos by all of the predicted class's, and set `retrain`. Does the picture
#   change?
