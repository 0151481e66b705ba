# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Which pooling should I use today?
#
# Most classifiers end by taking the mean of their last feature map. This project studies two
# alternatives, both older than today's backbones. [α-pooling](05_alpha_pooling.ipynb) (Simon et
# al.) averages products of channels, with an exponent that favours strong features. [Sorted
# pooling](01_rank_pooling.ipynb) (Horváth), applied to a whole map, learns a mix of each channel's
# largest values and its mean. Here we set them beside the pools that people use now, on four frozen
# backbones and four data sets, with the same tuning for all.
#
# In short: it depends on the backbone. α-pooling gains about three points on its paper's VGG16, one
# on ConvNeXt and nothing on ResNet-50. On the DINOv2 transformer the mean is a poor choice, and
# α-pooling gains only two points. Its class token gains about eight there, as do two newer pools.
# Sorted pooling beats the mean on DINOv2 alone. [The last table](#What-to-use) has the pool that we
# would pick for each.
#
# With the stored results the tables redraw in seconds. The one photo figure needs a data set, and
# takes some minutes. [How to read these notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run

# %% tags=["folded"]
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lab.data.tasks import Task
from lab.runs.frozen import CHANNELS, FrozenBackbone
from lab.runs.outcomes import pack, unpack
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row, mixed_precision
from lab.show import style
from lab.show.display import say, show_figure, show_paper_runs, show_table
from lab.show.stats import Estimate, direction, estimate
from lab.tools.benchmark import interleaved
from orderless import AlphaNet, CompactAlphaPool, Explainer, GlobalSortedPool
from orderless.alpha import Maps, Masks, MeanPool, SignedSqrtNorm, TimmBackbone, local_features
from orderless.influence import describe_all, fit_dual, folds

study = Study("18_which_pooling", profile, device, retrain, executor, threads)

# %% [markdown]
# ## Four more pools, and how to add your own
#
# A pool is a module that turns feature maps into one vector. If you want
# [explanations](07_influence.ipynb) of its decisions, it also needs a method `terms`, which says
# what each location adds to that vector. `local_features` does the bookkeeping. It gives the
# features $y$ as rows, and each row's share in a mean, which is zero for padding.
#
# Three of our pools are sums over locations, so each need only say what it sums.
#
# - The **maximum** takes each channel from one location.
# - **GeM**, the generalised mean (Radenović, Tolias and Chum) is $z = (\frac1n \sum_i
#   y_i^p)^{1/p}$, with their $p = 3$. Location $i$ adds $y_i^p z^{1-p} / n$. It discards negative
#   features.
# - **Attention** is a weighted mean. For each eighth of the channels it learns where to look, and
#   starts as the plain mean.


# %%
class SumOfTerms(nn.Module):
    def forward(self, x: Maps, mask: Masks = None) -> Tensor:
        return self.split(*local_features(x, mask)).sum(1)

    def terms(self, x: Maps) -> Tensor:
        return self.split(*local_features(x))[0]


class Maximum(SumOfTerms):
    def split(self, y: Tensor, shares: Tensor) -> Tensor:
        top, place = y.where(shares > 0, -torch.inf).max(1, keepdim=True)
        return torch.zeros_like(y).scatter(1, place, top)


class GeM(SumOfTerms):
    def split(self, y: Tensor, shares: Tensor, p: float = 3) -> Tensor:
        powers = shares * y.clamp(min=1e-6) ** p
        return powers * powers.sum(1, keepdim=True) ** (1 / p - 1)


class Attention(SumOfTerms):
    def __init__(self, channels: int, heads: int = 8) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.zeros(channels, heads))

    def split(self, y: Tensor, shares: Tensor) -> Tensor:
        channels, heads = self.queries.shape
        scores = F.layer_norm(y, [channels]) @ self.queries / channels**0.5 + shares.log()
        return (scores.softmax(1)[..., None] * y.unflatten(2, (heads, -1))).flatten(2)


# %% [markdown]
# The fourth is the **square root of the covariance** (Li, Xie, Wang and Zuo; Lin and Maji). Let the
# rows of $Y$ be the centred features over $\sqrt n$, so that $C = Y^\top Y$. Then $C^{1/2} = V^\top
# V$ for $V = (YY^\top)^{-1/4}\,Y$. That is a sum of outer products, as α-pooling is, so it can
# reuse that class's code. It also needs no matrix larger than $n \times n$.


# %%
class CovarianceRoot(CompactAlphaPool):
    def factors(self, maps: Maps, mask: Masks = None) -> tuple[Tensor, Tensor]:
        y, shares = local_features(maps, mask)
        rows = (y - (shares * y).sum(1, keepdim=True)) * shares.sqrt()
        values, axes = torch.linalg.eigh(rows @ rows.mT)
        powers = (values**-0.25).where(values > 1e-6 * values[:, -1:], 0)  # a pseudo-inverse
        v = axes * powers[:, None] @ axes.mT @ rows
        return v, v


POOLS = {
    "mean": lambda channels: MeanPool(),
    "max": lambda channels: Maximum(),
    "GeM": lambda channels: GeM(),
    "sorted": GlobalSortedPool,
    "attention": Attention,
    "α-pooling": partial(CompactAlphaPool, alpha=1.5, learn=False),
    "covariance root": partial(CovarianceRoot, learn=False),
}

# %% [markdown]
# ## The experiment
#
# Each backbone is frozen and sees 224 pixels. After every pool we take the signed square root,
# scale to unit length, and fit a linear layer; we call all that a **head**. α-pooling and the
# covariance give a large matrix, which a random sketch compresses to 8,192 entries. No pool's own
# setting is tuned: α is the 1.5 that its paper recommends, and the sorted pool mixes the eight
# largest values.
#
# We use all of the Stanford 40 actions, 20 classes each of birds and aircraft, and 15 Scenes.

# %%
TOKEN = "class token"
DINO = "vit_small_patch14_dinov2.lvd142m"
FOUR = {
    "VGG16": "vgg16.tv_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "ConvNeXt": "convnext_tiny.fb_in22k",
    "DINOv2": DINO,
}
BACKBONES = study.pick(
    quick={"ResNet-18": "resnet18.a1_in1k", "DINOv2": DINO}, standard=FOUR, paper=FOUR
)
TASKS = study.pick(
    quick={"birds": Task("drawn", 64), "actions": Task("drawn-belly", 64)},
    standard={
        "birds": Task("cub-20", 224),
        "aircraft": Task("aircraft-20", 224),
        "scenes": Task("scenes", 224, per_class=(100, 70)),
        "actions": Task("actions", 224),
    },
    paper={
        "birds": Task("cub", 448),
        "aircraft": Task("aircraft", 448),
        "scenes": Task("indoor", 448),
        "actions": Task("actions", 448),
    },
)


@dataclass(frozen=True)
class Run:
    name: str
    task: Task
    backbone: str
    seed: int = 0
    l2s: tuple[float, ...] = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)
    scored_folds: int = 2  # of five; a pool learns from the others
    steps: int = study.pick(quick=3, standard=300, paper=3000)
    batch: int = 32
    pool_rate: float = 2e-2
    probe_rate: float = 1e-3


def network(run: Run, classes: int = 2) -> nn.ModuleDict:
    backbone, channels = FrozenBackbone(run.backbone, mixed=True), CHANNELS[run.backbone]
    net = partial(AlphaNet, backbone, channels, classes, norm="root")
    return nn.ModuleDict({name: net(pool=pool(channels)) for name, pool in POOLS.items()})


# %% [markdown]
# A backbone runs once, and all heads pool the same maps. A transformer's class token comes from
# that pass too.


# %% tags=["folded"]
def features(run: Run, photos: object, job: Job) -> tuple[Tensor, Tensor | None]:
    """Each photo's map, in bfloat16 to fit in memory, and its class token if there is one."""
    backbone = TimmBackbone(run.backbone).eval().to(job.device, memory_format=torch.channels_last)
    tokens = []
    if getattr(backbone.model, "cls_token", None) is not None:
        backbone.model.norm.register_forward_hook(lambda *io: tokens.append(io[2][:, 0].clone()))

    def describe(images: Tensor) -> Tensor:
        return backbone(images.to(memory_format=torch.channels_last)).bfloat16()

    with mixed_precision(job.device, cpu_too=True):
        maps = describe_all(describe, photos, device=job.device, seen=job.count)
    return maps, torch.cat(tokens) if tokens else None


# %% [markdown]
# The sorted and the attention pool have weights of their own, and one short recipe teaches both.
# They learn from three fifths of the training photos. The pools never see the other two fifths,
# which we call held out.


# %%
def learn_pool(net: AlphaNet, maps: Tensor, labels: Tensor, run: Run) -> None:
    """Train a pool's own weights, under a linear probe that is then thrown away."""
    size, chance = net.classifier.in_features, torch.Generator().manual_seed(run.seed)
    probe = nn.Sequential(nn.BatchNorm1d(size, affine=False), nn.Linear(size, net.num_classes))
    own = {"params": net.pool.parameters(), "lr": run.pool_rate}
    optimiser = torch.optim.Adam(
        [own, {"params": probe.to(maps.device).parameters()}], run.probe_rate
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, run.steps)
    for batch in torch.randint(len(maps), (run.steps, run.batch), generator=chance):
        optimiser.zero_grad()
        F.cross_entropy(probe(net.describe(maps[batch])), labels[batch]).backward()
        optimiser.step()
        schedule.step()


def with_pools_learned(run: Run, maps: Tensor, labels: Tensor) -> nn.ModuleDict:
    nets = network(run, int(labels.max()) + 1).to(maps.device)
    unscored = ~torch.stack(folds(labels)[: run.scored_folds]).any(0)
    for net in nets.values():
        if list(net.pool.parameters()):
            learn_pool(net, maps[unscored], labels[unscored], run)
    return nets.requires_grad_(False)


# %% [markdown]
# From there on all heads are treated alike. The last layer is fitted on all training photos, with a
# cross-validated weight penalty λ, and tested once. We also record a cross-validated accuracy on
# the held-out training photos, so that we can pick a head without looking at test photos.


# %%
def measure(run: Run, job: Job) -> list[Row]:
    """For each head, which test photos it got right, and which held-out training photos."""
    (maps, tokens), (test_maps, test_tokens) = (
        features(run, each, job) for each in run.task.load()
    )
    labels, test_labels = (each.labels.to(job.device) for each in run.task.load())

    def row(head: str, z: Tensor, test_z: Tensor) -> Row:
        job.report(head)
        dual, validated = fit_dual(z, labels, among=run.l2s), []
        for held in folds(labels)[: run.scored_folds]:
            without = fit_dual(z[~held], labels[~held], l2=dual.l2)
            validated += (without.logits(z[held]).argmax(1) == labels[held]).tolist()
        right = (dual.logits(test_z).argmax(1) == test_labels).tolist()
        return {"head": head, "l2": dual.l2, "right": pack(right), "validated": pack(validated)}

    rows = [
        row(head, *(torch.cat([*map(net.describe, each.split(8))]) for each in (maps, test_maps)))
        for head, net in with_pools_learned(run, maps, labels).items()
    ]
    if tokens is not None:
        rows.append(row(TOKEN, *map(SignedSqrtNorm(), (tokens, test_tokens))))
    return rows


runs = [Run(name, task, each) for name, task in TASKS.items() for each in BACKBONES.values()]
main = sweep(study, "main", runs, network, measure)

# %% [markdown]
# ## What each head gains over the mean
#
# The figure gives each pool's gain in test accuracy over the mean pool, averaged over the four data
# sets. Gains are paired differences on the same photos. Their 95% intervals cover the choice of
# test photos, not that of the training photos or of the seed.

# %% tags=["folded"]
NAMES = {model: name for name, model in BACKBONES.items()}


def marks(results: pd.DataFrame, which: str = "right") -> pd.Series:
    """By backbone, head and data set: 100 for each photo that came out right, else 0."""
    named = results.assign(backbone=results.backbone.map(NAMES))
    return named.set_index(["backbone", "head", "name"])[which].map(lambda m: 100 * unpack([m])[0])


def gains(right: pd.Series) -> pd.Series:
    """Over the mean head, on each data set and on their average."""
    found = {}
    for (backbone, head), own in right.groupby(level=[0, 1], sort=False):
        each = {key[2]: estimate(x - right[backbone, "mean", key[2]]) for key, x in own.items()}
        means, margins = np.array([gain[:2] for gain in each.values()]).T
        each["average"] = Estimate(means.mean(), np.linalg.norm(margins) / len(each), 1, 0)
        found |= {(backbone, head, name): gain for name, gain in each.items()}
    return pd.Series(found)


right = marks(main)
gain = gains(right)
SOURCES = " ".join(f"{name.capitalize()}: {task.describe()}." for name, task in TASKS.items())
FOOTER = f"{SOURCES} Frozen backbones at {TASKS['birds'].size} pixels."

gain_figure, panels = style.subplots(1, len(BACKBONES), size=(12.4, 4.2), sharex=True, sharey=True)
for axes, backbone in reversed([*zip(panels, BACKBONES, strict=True)]):  # DINOv2 has every row
    points = gain[backbone].xs("average", level=1).drop("mean").to_dict()
    base = np.mean([right[backbone, "mean", name].mean() for name in TASKS])
    style.dots(axes, points, "gain (points)", f"{backbone}\nthe mean pool gets {base:.1f}%")
    axes.axvline(0, color=style.INK)
show_figure(study, gain_figure, "which_pooling_gains", FOOTER)

# %% [markdown]
# On **VGG16** the two pools that form a matrix lead. On **ResNet-50** no pool clearly beats the
# mean. Unlike VGG16, it was pretrained with a mean pool, which may be why. **ConvNeXt** was also
# pretrained with a mean, and its better pools gain only about a point. **DINOv2** is the exception.
# It was trained to put its summary into the class token, not into the mean of its patches.
# Attention and the covariance root recover nearly all of the token's lead from the patches alone.
#
# The table splits that by data set. Each backbone's first row is the mean pool's accuracy in
# percent, and the others are gains over it.


# %% tags=["folded"]
def summary(results: pd.DataFrame) -> pd.DataFrame:
    """The mean's accuracy in percent, and every other head's gain over it."""
    own = marks(results)
    cells = {
        key: f"{estimate(own[key]) if key in own else ''}" if key[1] == "mean" else f"{each:+}"
        for key, each in gains(own).items()
    }
    table = pd.Series(cells).unstack(sort=False)
    return table.rename_axis(["backbone", "head"])


show_table(study, summary(main), "which_pooling_table")
at_an_end = main.l2.isin([Run.l2s[0], Run.l2s[-1]]).groupby(main["head"]).sum()
say(
    f"In {at_an_end.sum()} of {len(main)} fits, cross-validation chose the largest or the smallest "
    f"λ on offer, which may underrate a pool. That happened most to the {at_an_end.idxmax()}."
)

# %% tags=["folded"]
show_paper_runs(study, "main", summary)

# %% [markdown]
# The largest gains are on aircraft and birds. On **scenes** no pool clearly beats the mean on any
# backbone, and the maximum always loses: a scene is the whole picture. With this many intervals a
# few will miss by chance, so trust the rows and columns more than any one cell.
#
# ## Size and time
#
# A head's size is the length of the pooled vector, its descriptor: the last layer has that many
# weights for each class, and an explainer keeps that many numbers for each training photo. Its time
# is that of pooling, normalising and classifying one photo's map, in a batch of eight. The
# backbone's own time stands beside it, in bfloat16 where the processor has that.


# %% tags=["folded"]
def time_heads(run: Run, job: Job) -> list[Row]:
    photos = run.task.load()[0]
    images = torch.stack([photos[index][0] for index in range(8)])
    images = images.to(job.device, memory_format=torch.channels_last)
    backbone = TimmBackbone(run.backbone).eval().to(job.device, memory_format=torch.channels_last)
    nets = network(run, len(photos.class_names)).to(job.device)
    with torch.no_grad():
        cases = {"backbone": partial(mixed_precision(job.device, cpu_too=True)(backbone), images)}
        maps = cases["backbone"]().float().contiguous()
        cases |= {
            head: lambda net=net: net.classify(net.describe(maps)) for head, net in nets.items()
        }
        times = interleaved(
            cases, job.device, rounds=study.pick(quick=1, standard=20, paper=20), seconds=1
        )
    return [{"head": head, "ms": own["ms"] / len(images)} for head, own in times.items()]


timings = [Run("timing", TASKS["birds"], each) for each in BACKBONES.values()]
timed = sweep(study, "times", timings, network, time_heads)
ms = timed.set_index(["backbone", "head"]).ms
costs = {}
for backbone, model in BACKBONES.items():
    for head, net in network(Run("birds", TASKS["birds"], model)).items():
        costs[backbone, head] = {
            "descriptor": net.classifier.in_features,
            "the pool's own weights": sum(each.numel() for each in net.pool.parameters()),
            "ms": round(ms[model, head], 2),
            "share of the backbone's time": f"{ms[model, head] / ms[model, 'backbone']:.1%}",
        }
cost = pd.DataFrame.from_dict(costs, orient="index").rename_axis(["backbone", "head"])
say(f"On {timed.device.iloc[0]}, with one thread. A class token costs nothing extra.")
show_table(study, cost, "which_pooling_costs")

# %% [markdown]
# Most heads take under a tenth of their backbone's time. The exceptions are α-pooling and the
# covariance root on ResNet-50, whose many channels make a large matrix. They gain no accuracy
# there.
#
# ## One photo, six pools
#
# The pool also decides which parts of a photo count. Here is one bird under six pools on VGG16. Red
# lines ring what raises its class's score, and blue dashes what lowers it. The numbered boxes are
# up to three regions that add most, its [reasons](07_influence.ipynb). Of the test photos that all
# pools get right, this is the middle one in file order.

# %% tags=["photos", "folded"]
first, (photos, test) = runs[0], runs[0].task.load()
own = right[NAMES[first.backbone]].xs(first.name, level="name")
agreed = (votes := np.stack(own).sum(0)) == votes.max()
image, _ = test[int(np.flatnonzero(agreed)[agreed.sum() // 2])]
torch.manual_seed(first.seed)
maps = describe_all(FrozenBackbone(first.backbone, mixed=True), photos, device=study.device)
nets = with_pools_learned(first, maps, photos.labels.to(study.device))
l2s = main[(main.name == first.name) & (main.backbone == first.backbone)].set_index("head").l2

reasons_figure, panels = style.subplots(2, 3, size=(11, 8.4))
SHOWN = ["mean", "max", "sorted", "attention", "α-pooling", "covariance root"]
for axes, head in zip(panels.flat, SHOWN, strict=True):
    e = Explainer.fit(nets[head], photos, l2=l2s[head], progress=False).explain(image)
    top_share = sum(reason.amount for reason in e.reasons[:1]) / (e.score - e.bias)
    style.evidence(axes, e, f"{head}: region 1 adds {top_share:.0%}")
about = f"{first.task.describe()}. Frozen {first.backbone} at {first.task.size} pixels."
about += " Percentages are of the logit, less its bias."
show_figure(study, reasons_figure, "which_pooling_reasons", about, photo=True)

# %% [markdown]
# Every pool's first region is where the yellow breast meets the black wing. The pools differ most
# in how much of the score that one region makes.
#
# ## Beside the α paper's 86.0%
#
# The paper fine-tunes VGG16 at two scales to get 86.0% on Stanford 40. The table has each
# backbone's best head, as judged on the held-out training photos. We pick the best of those four in
# the same way.

# %% tags=["folded"]
validated = marks(main, "validated").map(np.mean)
on_actions = validated.xs("actions", level="name")
picks = {
    backbone: (backbone, own.idxmax()[1])
    for backbone, own in on_actions.groupby(level=0, sort=False)
}
picked = on_actions.idxmax()
beside = {
    pick: {
        "held-out training photos (%)": round(on_actions[pick], 1),
        "test photos (%)": f"{estimate(right[(*pick, 'actions')])}",
    }
    for pick in picks.values()
}
show_table(study, pd.DataFrame(beside).T.rename_axis(["backbone", "head"]), "which_pooling_actions")
reached = estimate(right[(*picked, "actions")])
say(
    f"Cross-validation picks {picked[0]} with the {picked[1]} head. Frozen, at one scale, it gets "
    f"**{reached}%** of {reached.size:,} test photos right, which is "
    f"{direction(reached._replace(mean=reached.mean - 86))} than the paper's 86.0%."
)

# %% [markdown]
# The newer backbones were pretrained on far more photos than VGG16 was, and we have not checked
# that these sets' test photos were not among them.
#
# ## What to use
#
# For each backbone, we name the head that does best on the held-out training photos, averaged over
# the data sets. If its lead over the mean pool could be chance, we keep the mean. Beside it is the
# best *short* head, whose descriptor is no longer than the mean's. No test photo enters that
# choice. The table then gives the gains over the mean on the test photos.

# %% tags=["folded"]
LONG = ["α-pooling", "covariance root"]
held_out = gains(marks(main, "validated")).xs("average", level=2)


def advised(backbone: str, among: pd.Series) -> str:
    clear = {head: lead.mean for head, lead in among.items() if lead.mean > lead.margin}
    head = max(clear, key=clear.get, default=None)
    return f"{head}: {gain[backbone, head, 'average']:+}" if head else "keep the mean"


advice = {}
for backbone in BACKBONES:
    advice[backbone] = {
        "our pick": advised(backbone, held_out[backbone]),
        "our pick among short heads": advised(backbone, held_out[backbone].drop(LONG)),
        "α-pooling": f"{gain[backbone, 'α-pooling', 'average']:+}",
        "global sorted pooling": f"{gain[backbone, 'sorted', 'average']:+}",
    }
show_table(study, pd.DataFrame(advice).T.rename_axis("frozen backbone"), "which_pooling_advice")

# %% [markdown]
# Such a pick can miss. On ResNet-50 it is GeM, which does no better than the mean on the test
# photos. On ConvNeXt it is the mean, which three pools beat there by about a point. We report these
# picks all the same, since changing them now would be choosing on test data.
#
# This is advice for a frozen backbone. One that is fine-tuned adapts to its pool, and we have not
# compared these pools there. [The manual](../docs/timm.md) shows how to put a pool into a timm
# model, and how to save and reload it.
#
# ## To try
#
# - Add `"top five": partial(GlobalSortedPool, ranks=5)` to `POOLS`, or a pool of your own. All
#   runs then train again, so begin with the `quick` profile.
# - Raise the birds' size in `TASKS` to 448. Four times the locations give the pools more to choose
#   from.
