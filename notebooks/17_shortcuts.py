# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # What does my classifier rely on, and can I take it away?
#
# One explanation shows one decision. `explainer.cues()` looks across the whole training set for
# what each class relies on, and `explainer.without(cue)` makes the model blind to one. We derive
# both, test them on planted marks, and look at real sets. Then we test three checks of the data
# itself: near-duplicates, wrong labels and unfamiliar photos.
#
# In short: a planted mark is nearly always among the first cues. Taking it away removes most of the
# false decisions that it caused, but fewer than training on clean photos does, and for a class
# token it costs accuracy. [The targets](#The-targets) at the end say which goals are met.
#
# With the stored results the tables redraw in seconds, and the photo figures take a few minutes and
# need the data sets. Each sweep prints how long it took to measure.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run

# %%
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import pandas as pd
import timm
import torch
from cleanlab.filter import find_label_issues
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset
from torchvision.transforms import Normalize
from torchvision.transforms.functional import resize

from lab.data.cifair import load_judged
from lab.data.cifar import DESCRIPTIONS
from lab.data.copies import CHANGES, altered
from lab.data.planted import Planted, other_classes, share_of_class
from lab.data.tasks import Task, spaced
from lab.runs.code import Remembered
from lab.runs.frozen import CHANNELS, FrozenBackbone
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row
from lab.show import style
from lab.show.display import say, show_figure, show_table
from lab.show.stats import estimate, proportion
from lab.tools.benchmark import milliseconds
from orderless import AlphaNet, Explainer
from orderless.alpha import TimmBackbone
from orderless.influence import (
    Cue,
    describe_all,
    fit_dual,
    held_out_logits,
    near_duplicates,
    unfamiliar,
    wrong_labels,
)

study = Study("17_shortcuts", profile, device, retrain, executor, threads)

# %% [markdown]
# ## Three models
#
# Each is a frozen backbone with a fitted last layer: α-pooling and a plain mean on a ResNet-18, and
# the class token of a small vision transformer. All settings of cues and mending were chosen on
# CUB's classes 1 to 8, so we measure on classes 9 to 20.

# %%
BIRDS = study.pick(quick=Task("drawn", 96), standard=Task("cub-12", 224), paper=Task("cub-12", 448))
RESNET, VIT = "resnet18.a1_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@dataclass(frozen=True)
class Run:
    head: str = "α-pooling"
    backbone: str = RESNET
    task: Task = BIRDS
    planting: tuple[str, bool, float, int] | None = None  # mark, fixed, share, class
    seed: int = 0


def network(run: Run, classes: int) -> nn.Module:
    if run.head == "class token":
        model = timm.create_model(run.backbone, True, num_classes=classes, img_size=run.task.size)
        return nn.Sequential(
            Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]), model
        )
    head = {"α-pooling": {"dim": 8192, "learn": False}, "mean": {"alpha": None}}[run.head]
    return AlphaNet(FrozenBackbone(run.backbone), CHANNELS[run.backbone], classes, **head)


def explainer_of(run: Run, photos: Any, device: torch.device) -> Explainer:
    net = network(run, len(photos.class_names)).to(device)
    return Explainer.fit(net, photos, refit=True, progress=False)


def measured(name: str, runs: list[Run], measure: Callable[[Run, Job], list[Row]]) -> pd.DataFrame:
    return sweep(study, name, runs, lambda _: name, measure)


TOKEN_TASK = study.pick(
    quick=Task("drawn", 48), standard=Task("cub-12", 160, (30, 12)), paper=Task("cub-12", 224)
)
MODELS = [Run(), Run("mean"), Run("class token", VIT, TOKEN_TASK)]

# %% [markdown]
# We plant twelve shortcuts, one at a time and each on another class: a logo or a line of text, in
# one corner or anywhere, or a border, on half to all of the class's photos.

# %%
FORMS = [("logo", False), ("text", True), ("border", True), ("text", False), ("logo", True)]
TWELVE = [(*FORMS[label % 5], [0.8, 0.5, 1.0][label % 3], label) for label in range(12)]
PLANTINGS = study.pick(quick=TWELVE[:1], standard=TWELVE, paper=TWELVE)


def planted(run: Run) -> tuple[Planted, Planted]:
    """The training set, and the test set with the mark on every other class."""
    (photos, test), (kind, fixed, share, label) = run.task.load(), run.planting
    marks = share_of_class(photos, label, share, kind), other_classes(test, label, kind)
    return Planted(photos, marks[0], fixed), Planted(test, marks[1], fixed)


pd.DataFrame(PLANTINGS, columns=["mark", "fixed", "share of the class", "class"]).T

# %% [markdown]
# ## A cue recurs too exactly
#
# No two beaks are the same, but a watermark is. So take a location with positive
# [evidence](07_influence.ipynb) for its photo's class, and centre its feature. In each other photo,
# find the location with the highest cosine to it. Let $h$ be the mean of the best few of those
# cosines in its own class, and $e$ the same in other classes. Empty sky recurs exactly too, but
# everywhere, so the location's score is
#
# $$h - e / 2.$$
#
# A class's best location seeds a cue, whose members are the locations like it. Those are put aside,
# and the next seed is taken. Half of the photos are enough, which keeps `cues` cheaper than `fit`.

# %% tags=["photos"]
EXAMPLE = Run(planting=PLANTINGS[0])
marked_photos, marked_test = planted(EXAMPLE)
explainer = explainer_of(EXAMPLE, marked_photos, study.device)
cues = explainer.cues()
cues_figure, panel = style.subfigures(1, 1, size=(10.4, 6.2))
cues.plot(4, figure=panel)
FOOTER = f"Frozen {RESNET}, α=1.5."
show_figure(
    study,
    cues_figure,
    "shortcuts_planted",
    f"{BIRDS.describe()}, with the first planting. {FOOTER}",
    photo=True,
)

# %% [markdown]
# ## Taking it away
#
# We could leave the cue's locations out of the pool. But a location sees far beyond its cell, so
# the neighbours would still see the mark. Instead we ask what the cue *does*: we paste it on photos
# of other classes, and note how each descriptor moves. Let those moves have the principal
# directions $v_i$, with mean squares $\sigma_i^2$, and let $\tau^2$ be the photos' own variance
# along them. Each direction is shrunk,
#
# $$z \mapsto z - \sum_i \Big(1 - \frac{1}{\sqrt{1 + 100 \, \sigma_i^2 / \tau^2}}\Big)
# \langle z, v_i \rangle \, v_i = z - B^\top B z,$$
#
# and the last layer is fitted again. That map is linear, so every location still has its term, and
# the mended model is explained like any other.

# %% tags=["photos"]
mended = explainer.without(cues[0])
B = mended.net.directions
assert_close(mended.descriptors, explainer.descriptors - explainer.descriptors @ B.T @ B)

target = EXAMPLE.planting[3]
turned = (
    ((explainer.predict(marked_test) == target) & (explainer.predict(marked_test.photos) != target))
    .nonzero()
    .flatten()
)
image, label = marked_test[int(turned[len(turned) // 2]) if len(turned) else -1]
mending_figure, (before_panel, after_panel) = style.explanations(2)
explainer.explain(image).plot(figure=before_panel, label=label)
mended.explain(image).plot(figure=after_panel, label=label)
which = (
    "The middle one of the decisions that the mark turned: above as fitted, below without cue 0."
)
show_figure(
    study, mending_figure, "shortcuts_mended", f"{BIRDS.describe()}. {FOOTER} {which}", photo=True
)

# %% [markdown]
# ## Twelve plantings
#
# `cues` gets no hint. A cue *is* the mark if most of the crops that `plot` would show have the mark
# in them. We then remove the first such cue among the first three, as a person would after looking;
# if there is none, nothing is removed.
#
# A **false decision** is a test photo of another class that goes to the marked class with the mark,
# and not without it. A mark also hides some of the bird, so even a model that was trained on clean
# photos makes a few. That model is one yardstick. The other drops the marked photos.


# %%
def is_mark(cue: Cue, photos: Planted) -> bool:
    return np.mean([photos.shows(each.index, each.train_box) for each in cue.examples[:7]]) > 0.5


@Remembered
def unplanted(run: Run, device: torch.device) -> Explainer:
    with torch.random.fork_rng(devices=[]):  # or a run would depend on what is already cached
        return explainer_of(run, run.task.load()[0], device)


def find_and_mend(run: Run, job: Job) -> list[Row]:
    (photos, test), label = planted(run), run.planting[3]
    own = explainer_of(run, photos, job.device)
    found = own.cues()
    rank = next((number + 1 for number, cue in enumerate(found) if is_mark(cue, photos)), None)
    described = [own.describe(each).descriptors for each in (test.photos, test)]
    layers = {
        "as fitted": own.net.classifier,
        "trained on clean photos": unplanted(
            replace(run, planting=None), job.device
        ).net.classifier,
    }
    if run.planting[2] < 1:
        kept = torch.tensor([index not in photos.marks for index in range(len(photos))])
        layers["marked photos dropped"] = fit_dual(
            own.descriptors[kept], photos.labels[kept]
        ).logits
    decisions = {
        name: [layer(z).argmax(1).cpu() for z in described] for name, layer in layers.items()
    }
    blind = own.without(found[rank - 1]) if rank and rank <= 3 else own
    decisions["without the cue"] = [blind.predict(each) for each in (test.photos, test)]
    return [
        {
            "model": name,
            "rank": rank,
            "false": int(((clean != label) & (marked == label)).sum()),
            "accuracy": round(100 * (clean == test.labels).double().mean().item(), 2),
        }
        for name, (clean, marked) in decisions.items()
    ]


runs = [replace(model, planting=planting) for model in MODELS for planting in PLANTINGS]
mending = measured("plantings", runs, find_and_mend)
mending["planting"] = mending.planting.map(lambda each: each[3])

# %% [markdown]
# The share of false decisions that go is of their sum over plantings, with a bootstrap interval
# over those. Accuracy is on clean test photos, paired by planting.


# %%
def fewer(false: pd.DataFrame, model: str) -> tuple[float, float, float]:
    """In percent, with its 95% interval."""
    counts = false[[model, "as fitted"]].dropna().to_numpy()
    draws = np.random.default_rng(0).integers(len(counts), size=(2000, len(counts)))
    left, before = np.vstack([counts.sum(0), counts[draws].sum(1)]).T
    gone = 100 * (1 - left / before.clip(min=1))
    return gone[0], *np.quantile(gone[1:], [0.025, 0.975])


def outcome(rows: pd.DataFrame) -> dict[str, str]:
    false, accuracy = (
        rows.pivot(index="planting", columns="model", values=v) for v in ("false", "accuracy")
    )
    ranks = rows.groupby("planting")["rank"].first()
    table = {
        "the mark is among the first three cues": f"{(ranks <= 3).sum()} of {len(ranks)}",
        "it is the first": f"{(ranks == 1).sum()} of {len(ranks)}",
        "false decisions, as fitted": f"{false['as fitted'].sum():.0f}",
    }
    for model in ("without the cue", "trained on clean photos", "marked photos dropped"):
        change = estimate((accuracy[model] - accuracy["as fitted"]).dropna())
        table[f"{model}: fewer false decisions (%)"] = "{:.0f} ({:.0f} to {:.0f})".format(
            *fewer(false, model)
        )
        table[f"{model}: change in accuracy (points)"] = f"{change:+}"
    return table


by_head = dict(tuple(mending.groupby("head", sort=False)))
outcomes = pd.DataFrame({head: outcome(rows) for head, rows in by_head.items()})
show_table(study, outcomes, "shortcuts_plantings")

# %% [markdown]
# Dropping is counted only where some photos of the class have no mark, since otherwise the class
# would go with them. It also needs someone to find every marked photo.
#
# ## What do real sets rely on?
#
# Here are the first four cues of each set, with nothing planted. Some cue is always first, and a
# red wing recurs for a good reason. **The ranking suggests, and a person decides.**

# %% tags=["photos"]
REAL = study.pick(
    quick={"birds": BIRDS},
    standard={
        "birds": Task("cub-20", 448),
        "aircraft": Task("aircraft-20", 448, (25, 25)),
        "actions": Task("actions", 448, (12, 12)),
        "scenes": Task("scenes", 448, (30, 30)),
    },
    paper={
        name: Task(data, 448)
        for name, data in [
            ("birds", "cub"),
            ("aircraft", "aircraft"),
            ("actions", "actions"),
            ("scenes", "indoor"),
        ]
    },
)
real_figure, quarters = style.subfigures(2, 2, size=(19, 11.5))
for quarter, (name, task) in zip(quarters.flat, REAL.items(), strict=False):
    explainer_of(Run(), task.load()[0], study.device).cues().plot(4, figure=quarter)
    quarter.suptitle(name, weight="bold")
credits = " ".join(f"{task.describe()}." for task in REAL.values())
show_figure(study, real_figure, "shortcuts_real", f"{credits} {FOOTER}", photo=True)

# %% [markdown]
# With the `standard` profile, the aircraft's first cue is a true shortcut: one airline's tail,
# which says nothing of the 767-400's shape. The birds lean on plumage, and very slightly on the
# water under an albatross. Actions and scenes show nothing suspect. Empty sky can rank high with
# next to none of the evidence, so read the shares too.
#
# ## Near-duplicates
#
# A copy of a training photo in the test set flatters the score. `near_duplicates` looks up each
# photo's coarse pattern in an index that holds every photo in its eight orientations. It aligns
# each likely pair, and correlates their edges. Two photos from a fixed camera correlate well too,
# so they must also agree in every small patch. None of that needs a descriptor, so it works alike
# for every model. We copy every fourth training photo in one of five ways, and count the other
# photos that it flags, real duplicates among them.


# %%
def any_explainer(photos: Any, classes: int) -> Explainer:
    """The cheapest that holds these photos."""
    net = AlphaNet(nn.AdaptiveAvgPool2d(2), 3, classes, alpha=None)
    return Explainer.fit(net, photos, l2=1, progress=False)


def find_copies(run: Run, job: Job) -> list[Row]:
    photos = run.task.load()[0]
    originals = range(0, len(photos), 4)
    changes = list(islice(cycle(CHANGES), len(originals)))
    copies = [
        altered(photos[index][0], change, seed=index)
        for index, change in zip(originals, changes, strict=True)
    ]
    found = near_duplicates(any_explainer(photos, len(photos.class_names)), copies)
    pairs = {(each.first, each.second) for each in found}

    rows = []
    for number, change in enumerate(changes):
        planted_pair = ("train", originals[number]), ("test", number)
        rows.append({"what": change, "flagged": planted_pair in pairs})
        pairs.discard(planted_pair)
    others = {item for pair in pairs for item in pair}
    for index in range(len(photos)):
        rows.append({"what": "other photos", "flagged": ("train", index) in others})
    return rows


COPIED = [BIRDS, Task("aircraft-20", 224, (25, 25)), Task("scenes", 224, (30, 30))]
copy_runs = [
    Run("any", "none", task) for task in study.pick(quick=COPIED[:1], standard=COPIED, paper=COPIED)
]
copied = measured("duplicates", copy_runs, find_copies)
flagged = (
    copied.groupby([copied.task.str["data"], "what"], sort=False)
    .flagged.agg(lambda v: proportion(v, ".1f"))
    .unstack()
)
say("; ".join(f"*{name}* {how}" for name, how in CHANGES.items()) + ". Flagged, in percent:")
show_table(study, flagged.rename_axis(index=None, columns=None), "shortcuts_duplicates")

# %% [markdown]
# Those copies are of our own making. Barz and Denzler's ciFAIR lists real ones: test photos of
# CIFAR-10 that people judged to be the same shot as a training photo, or only very similar. None of
# our thresholds was chosen on that list. People saw only the pairs that a model proposed, so the
# list is not complete.


# %%
def find_real_copies(run: Run, job: Job) -> list[Row]:
    train, test, judged = load_judged(run.task.data)
    originals = defaultdict(list)  # of each test photo, the closest first
    for first, second, _ in near_duplicates(any_explainer(train, 10), test):
        if first.split != second.split:
            originals[second.number].append(first.number)

    same_shots = judged[judged.same_shot]
    listed = zip(same_shots.train, same_shots.test, strict=True)
    pairs_found = sum(original in originals.get(photo, ()) for original, photo in listed)
    rows = [
        {
            "kind": "same shot, with the listed original",
            "flagged": pairs_found,
            "of": len(same_shots),
        }
    ]
    kinds = {
        "same shot, with any original": list(same_shots.test),
        "very similar": list(judged.test[~judged.same_shot]),
        "unlisted": sorted(set(range(len(test))) - set(judged.test)),
    }
    for kind, photos in kinds.items():
        pairs = [(originals[photo][0], photo) for photo in photos if photo in originals]
        rows.append({"kind": kind, "flagged": len(pairs), "of": len(photos), "pairs": pairs})
    return rows


SMALL = Task(study.pick(quick="mnist-sample", standard="cifar-10", paper="cifar-10"), 32)
real_copies = measured("cifair", [Run("any", "none", SMALL)], find_real_copies).set_index("kind")
found_in_cifair = real_copies[["flagged", "of"]].rename_axis("test photos")
found_in_cifair["percent"] = (100 * found_in_cifair.flagged / found_in_cifair.of).round(1)
show_table(study, found_in_cifair, "shortcuts_cifair")

# %% [markdown]
# Are the unlisted ones false alarms? Here is a random sample of them, so that you can judge. With
# the `standard` profile nearly all show the same shot, cropped, mirrored or recoloured. That
# judgement is model-labelled.

# %% tags=["photos"]
small_photos = load_judged(SMALL.data)
unlisted = real_copies.pairs["unlisted"]
sample = np.random.default_rng(0).permutation(unlisted)[:48]
unlisted_figure, panels = style.subplots(3, 16, size=(12, 5.2))
for panel in panels.flat:
    panel.set_axis_off()
for panel, (original, copy) in zip(panels.flat, sample, strict=False):
    pair = [small_photos.train[original][0], small_photos.test[copy][0]]
    style.picture(panel, torch.cat(pair, 1))
unlisted_figure.suptitle(
    "Pairs that ciFAIR does not list: the training photo above, the test photo below"
)
footer = f"{len(sample)} of {len(unlisted)}, at random. {DESCRIPTIONS[SMALL.data]}."
show_figure(study, unlisted_figure, "shortcuts_unlisted", footer, photo=True)

# %% [markdown]
# The search should cost less than running a backbone over the same photos. For 100,000 of them we
# take CIFAR-10's training photos and their negatives. Describing costs the same for each photo, so
# we time a ResNet-18 on a hundredth of them, at its usual 224 pixels and at the photos' own 32.


# %%
def time_search(run: Run, job: Job) -> list[Row]:
    images, labels = load_judged(run.task.data).train.tensors
    net = AlphaNet.from_timm(RESNET, 10, dim=8192).eval().to(job.device)
    rows = []
    for count in (len(images) // 10, len(images)):
        photos = TensorDataset(
            torch.cat([images[:count], 1 - images[:count]]), labels[:count].repeat(2)
        )
        search = partial(near_duplicates, any_explainer(photos, 10))
        row = {"photos": len(photos), "search": milliseconds(search, job.device) / 1000}
        for side in (224, 32):
            some = [(resize(photos[k][0], side), 0) for k in range(0, len(photos), 100)]
            describe = partial(describe_all, net.descriptors, some, device=job.device)
            seconds_each = milliseconds(describe, job.device) / 1000 / len(some)
            row[f"describing at {side}"] = seconds_each * len(photos)
        rows.append(row)
    return rows


search_times = measured("search", [Run("any", RESNET, SMALL)], time_search).set_index("photos")
search_seconds = search_times.filter(regex="search|describing").round().astype(int)
show_table(study, search_seconds.rename_axis(columns="seconds"), "shortcuts_search")

# %% [markdown]
# ## Wrong labels
#
# `wrong_labels` lists a photo if another class is likelier than its label by a half, to a last
# layer that was fitted without it. We flip a tenth of the training and the test labels at random.
# cleanlab (Northcutt, Jiang and Chuang) gets the same flips and the same held-out probabilities.


# %%
class Flipped:
    def __init__(self, photos: Any) -> None:
        self.photos, self.class_names = photos, photos.class_names
        count, classes = len(photos), len(photos.class_names)
        steps = (torch.randperm(count) < round(count / 10)) * torch.randint(1, classes, (count,))
        self.labels = (photos.labels + steps) % classes

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.photos[index][0], int(self.labels[index])


def flip_and_find(run: Run, job: Job) -> list[Row]:
    truth = torch.cat([each.labels for each in run.task.load()])
    sets = [*map(Flipped, run.task.load())]
    own, given = explainer_of(run, sets[0], job.device), torch.cat([each.labels for each in sets])
    unseen = own.describe(sets[1], labelled=True)
    ours = {
        s.item.number + len(sets[0]) * (s.item.split == "test"): s.likelier
        for s in wrong_labels(own, unseen)
    }
    logits = [
        held_out_logits(own.descriptors, own.labels, own.l2),
        own.net.classifier(unseen.descriptors),
    ]
    p = torch.cat(logits).softmax(1).detach().cpu().numpy()
    theirs = {
        int(k): int(p[k].argmax())
        for k in np.flatnonzero(find_label_issues(given.numpy(), p, n_jobs=1))
    }
    return [
        {
            "method": method,
            "of the flips, found": 100 * len(right) / int((given != truth).sum()),
            "of the flagged, flipped": 100 * len(right) / max(1, len(listed)),
            "of those, the true class named": 100
            * sum(listed[k] == int(truth[k]) for k in right)
            / max(1, len(right)),
        }
        for method, listed in {"wrong_labels": ours, "cleanlab": theirs}.items()
        for right in [[k for k in listed if given[k] != truth[k]]]
    ]


flips = measured(
    "flips",
    [Run(seed=seed) for seed in range(study.pick(quick=2, standard=5, paper=5))],
    flip_and_find,
)
by_method = (
    flips.set_index("method")
    .filter(like="of ")
    .groupby("method", sort=False)
    .agg(lambda v: f"{estimate(v)}")
)
show_table(
    study, by_method.rename_axis(index=None, columns="%, over flips' seeds"), "shortcuts_labels"
)

# %% [markdown]
# ## Unfamiliar photos
#
# A classifier names a bird for anything. `unfamiliar` takes a descriptor's cosine with the closest
# training one, and flags it below what 99% of the training photos reach, their copies aside. An
# explanation of such a photo says so. The AUROC is the chance that another photo scores below a
# test bird.

# %%
STRANGERS = study.pick(
    quick=["drawn-belly"],
    standard=["actions", "aircraft-20", "scenes"],
    paper=["actions", "aircraft", "indoor"],
)


def tell_apart(run: Run, job: Job) -> list[Row]:
    own, sets = (
        unplanted(run, job.device),
        [Task(name, run.task.size).load()[1] for name in STRANGERS],
    )
    birds = unfamiliar(own, run.task.load()[1])
    others = unfamiliar(own, [each[k] for each in sets for k in spaced(60, len(each))])
    return [
        {"bird": each is birds, "likeness": round(likeness, 4), "flagged": flag}
        for each in (birds, others)
        for likeness, flag in zip(each.likeness.tolist(), each.unfamiliar.tolist(), strict=True)
    ]


def familiarity(rows: pd.DataFrame) -> dict[str, str]:
    draws = [
        rows.groupby("bird").sample(frac=1, replace=True, random_state=seed) for seed in range(200)
    ]
    auroc = [roc_auc_score(each.bird, each.likeness) for each in (rows, *draws)]
    return {
        "AUROC": "{:.3f} ({:.3f} to {:.3f})".format(
            auroc[0], *np.quantile(auroc[1:], [0.025, 0.975])
        ),
        "other photos flagged (%)": proportion(rows.flagged[~rows.bird]),
        "test birds flagged (%)": proportion(rows.flagged[rows.bird], ".1f"),
    }


strangers = measured("unfamiliar", MODELS, tell_apart)
told = pd.DataFrame(
    {head: familiarity(rows) for head, rows in strangers.groupby("head", sort=False)}
)
show_table(study, told, "shortcuts_unfamiliar")

# %% [markdown]
# ## Which backbone for a reader's photos?
#
# [The report](13_your_images.ipynb) needs a default. We compare cross-validated accuracy on
# training photos alone, for a fine task and a coarse one.


# %%
def cross_validate(run: Run, job: Job) -> list[Row]:
    own = explainer_of(run, run.task.load()[0], job.device)
    right = held_out_logits(own.descriptors, own.labels, own.l2).argmax(1).cpu() == own.labels
    return [{"right": right.tolist()}]


CONVNEXT, DINO = "convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m"
CANDIDATES = [
    ("α-pooling", RESNET),
    ("α-pooling", CONVNEXT),
    ("α-pooling", DINO),
    ("class token", DINO),
]
BOTH = [Task("cub-12", 224, (20, 1)), Task("actions-10", 224, (12, 1))]
every = [Run(*each, task) for each in CANDIDATES for task in BOTH]
trials = study.pick(quick=[Run()], standard=every, paper=every)
tried = measured("backbones", trials, cross_validate)
by_backbone = tried.assign(data=tried.task.str["data"], shown=tried.right.map(proportion))
show_table(
    study,
    by_backbone.pivot(index=["backbone", "head"], columns="data", values="shown"),
    "shortcuts_backbones",
)

# %% [markdown]
# α-pooled ConvNeXt is level with DINOv2's class token, and far ahead of the ResNet. All of its
# score has a location, which is [not so for a token](12_faithfulness.ipynb), so it is the default.
#
# ## What it costs
#
# We time `cues` beside `fit`, with the backbone really running.


# %%
def time_both(run: Run, job: Job) -> list[Row]:
    photos, made = run.task.load()[0], []
    net = network(run, len(photos.class_names))
    if isinstance(net, AlphaNet):
        net.backbone = TimmBackbone(run.backbone)
    fit = partial(Explainer.fit, net.to(job.device), photos, refit=True, progress=False)
    fitting = milliseconds(lambda: made.append(fit()), job.device)
    return [{"fit": fitting / 1000, "cues": milliseconds(made[0].cues, job.device) / 1000}]


seconds = measured("costs", MODELS, time_both).set_index("head")[["fit", "cues"]]

# %% [markdown]
# ## The targets
#
# They are for α-pooling. The other two heads stand beside it.


# %%
def judged(shown: str, met: bool) -> str:
    return f"{shown}: {study.judge(met)}"


def against_targets(head: str) -> dict[str, str]:
    rows, shown, ratio = by_head[head], outcomes[head], seconds.cues[head] / seconds.fit[head]
    false, accuracy = (
        rows.pivot(index="planting", columns="model", values=v) for v in ("false", "accuracy")
    )
    cost = (accuracy["as fitted"] - accuracy["without the cue"]).mean()
    return {
        "Among the first three cues in 90%": judged(
            shown.iloc[0], (rows.groupby("planting")["rank"].first() <= 3).mean() >= 0.9
        ),
        "80% fewer false decisions": judged(
            shown["without the cue: fewer false decisions (%)"],
            fewer(false, "without the cue")[0] >= 80,
        ),
        "Accuracy falls by at most 1 point": judged(
            shown["without the cue: change in accuracy (points)"], cost <= 1
        ),
        "cues takes at most as long as fit": judged(
            f"{seconds.cues[head]:.0f} s against {seconds.fit[head]:.0f}", ratio <= 1
        ),
        "Unfamiliar photos, AUROC 0.95": judged(
            told[head].AUROC, float(told[head].AUROC.split()[0]) >= 0.95
        ),
    }


show_table(
    study, pd.DataFrame({head: against_targets(head) for head in by_head}), "shortcuts_targets"
)
is_copy = copied.what != "other photos"
say(
    f"Near-duplicates: {proportion(copied.flagged[is_copy], '.1f')} percent of the copies are "
    f"found, against a target of 95. Of the other photos, "
    f"{proportion(copied.flagged[~is_copy], '.1f')} percent are flagged, against a limit of 1."
)

# %% [markdown]
# ## To try
#
# - In a new cell, call `mended.cues()`. Has the mark gone from the top?
# - Pass `cutoff=0.2` to `wrong_labels`, and set `retrain`. How many more flips does it find?
