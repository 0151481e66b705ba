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
# A classifier learns whatever tells its classes apart: a beak, but also a photographer's watermark,
# or the snow under a wolf. We call any such thing a **cue**, and one that the model should not use
# a **shortcut**. `explainer.cues()` lists each class's cues, and `explainer.without(cue)` teaches
# the model to ignore one. We show how both work, test them on watermarks that we plant, and try
# them on real shortcuts. Then we test three checks of the data itself: for duplicates, wrong labels
# and unfamiliar photos.
#
# In short: every watermark that we plant heads the list of cues. Removing it ends nearly all the
# errors that it caused in a fine-tuned ResNet, but under half in a transformer. Some harmless
# things are listed as watermarks, and a colour cast is not found. Removing backgrounds helps one
# model on huskies and wolves, and hurts on photos of human actions. In CIFAR-10 we find nine in ten
# known duplicates. We find seven in ten wrong labels, but half of the labels that we flag are
# right.
#
# With the stored results the tables redraw in seconds, and the photo figures take a few minutes and
# need the data sets. [How to read these notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run

# %% tags=["folded"]
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import pandas as pd
import timm
import torch
import torch.nn.functional as F
from cleanlab.filter import find_label_issues
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score
from torch import nn
from torch.testing import assert_close
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset
from torchvision.transforms import Normalize, Resize
from torchvision.transforms.functional import resize

from lab.data.cifair import load_judged
from lab.data.cifar import DESCRIPTIONS
from lab.data.cifar_n import load_relabelled
from lab.data.copies import CHANGES, altered
from lab.data.tasks import Task, spaced
from lab.data.watermarks import Watermark, Watermarked, some_of_class
from lab.runs.code import Remembered
from lab.runs.frozen import CHANNELS, FrozenBackbone
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row, mixed_precision
from lab.show import style
from lab.show.display import say, show_figure, show_table
from lab.show.stats import estimate, proportion
from lab.tools.benchmark import milliseconds
from orderless import AlphaNet, Explainer
from orderless.influence import (
    blanked,
    describe_all,
    held_out_logits,
    near_duplicates,
    pasted,
    unfamiliar,
    wrong_labels,
)

study = Study("17_shortcuts", profile, device, retrain, executor, threads)

# %% [markdown]
# ## A classifier with a shortcut
#
# Our first model is a frozen ResNet-18 with [α-pooling](05_alpha_pooling.ipynb), a richer relative
# of global average pooling, and a fitted last layer. It learns twelve kinds of birds, and four
# fifths of one kind's photos carry a half-transparent line of text. All settings of the method were
# chosen on other classes than those in this notebook.

# %% tags=["folded"]
BIRDS = study.pick(quick=Task("drawn", 96), standard=Task("cub-12", 224), paper=Task("cub-12", 448))
RESNET, VIT = "resnet18.a1_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
CONVNEXT = "convnext_tiny.fb_in22k"


@dataclass(frozen=True)
class Run:
    head: str = "α-pooling"
    backbone: str = RESNET
    task: Task = BIRDS
    planting: tuple[Watermark, float, int] | None = None  # on this share of this class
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


# %% tags=["photos"]
EXAMPLE_TASK = study.pick(quick=Task("drawn", 192), standard=BIRDS, paper=BIRDS)
birds, MARKED = EXAMPLE_TASK.load().train, 2
TEXT = Watermark("faint text", fixed=False, style=2)
marked_birds = Watermarked(birds, TEXT, some_of_class(birds.labels, MARKED, 0.8))
explainer = explainer_of(Run(), marked_birds, study.device)
cues = explainer.cues()

cues_figure, panel = style.subfigures(1, 1, size=(10.4, 5.8))
cues.plot(4, figure=panel)
FOOTER = f"Frozen {RESNET}, α=1.5."
show_figure(study, cues_figure, "shortcuts_planted", f"{BIRDS.describe()}. {FOOTER}", photo=True)

# %% [markdown]
# Each row is a cue, shown by crops from the training photos. The *score* is the class's logit, and
# its *evidence* is all that raises it. `cues` had no hint, and yet the text comes first. Ranking by
# how much the model relies on a cue would not achieve that, since a bird's head would win. Instead
# it sorts cues into three kinds, in this order: **marks**, such as watermarks and borders;
# **surroundings**; and the rest, which is usually the subject. A cue's heading is red if it looks
# like a shortcut: a mark, or surroundings that both carry much evidence and are much rarer in other
# classes.
#
# ## A mark repeats in pixels
#
# No two beaks have the same edges, but two copies of a watermark do, however faint they are. So we
# reduce a photo to the *directions* of its edges, $g(p)$, each of length about 1. A pattern with
# the gradients $t(p)$, laid at $c$ and stretched by $s$, fits by
#
# $$\frac{\sum_p \langle t(p), g(c + s p) \rangle}{\sum_p \lVert t(p) \rVert},$$
#
# the mean cosine between its edges and the photo's (Steger's shape-based matching). The pattern is
# not known at first. We match corners between the photos of a class, and lay the photos over one
# another at the best matches. Their backgrounds cancel, and what is left is the pattern. Here is
# that mean over the photos that have the mark, its **carriers**. Brighter means a stronger edge.

# %% tags=["photos", "folded"]
mark = cues[0]
fields = []
for index, patch in mark.patches.items():
    x0, y0, x1, y1 = patch.boxes[0].round().int().clamp(min=0).tolist()
    grey = marked_birds[index][0].mean(0)[y0:y1, x0:x1]
    gradients = torch.stack(torch.gradient(grey))
    fields.append(resize(gradients / (gradients.norm(dim=0) + 0.01), [48, 192]))
layers_figure, panels = style.subplots(1, 3, size=(10.4, 1.9))
shown = {
    "the edges in one photo": fields[len(fields) // 2],
    "in another": fields[-1],
    f"their mean over all {len(fields)}": torch.stack(fields).mean(0),
}
for panel, (title, field) in zip(panels, shown.items(), strict=True):
    style.picture(panel, field.norm(dim=0).clamp(max=1).expand(3, -1, -1), title)
show_figure(study, layers_figure, "shortcuts_edges", f"{BIRDS.describe()}.", photo=True)

# %% [markdown]
# A pattern counts as a **mark** if it fits at least five photos of the class far better than other
# classes' photos. An aircraft's nose recurs too, but so does what lies around it, while a watermark
# lies on anything. So we also ask that what lies around it varies, and that it is not a repeating
# texture, such as a row of windows. It is then sought in every training photo, which gives its
# `carriers`. A border stretches with its photo, so it has a rule of its own: a band of one colour
# that ends in a straight edge. Neither needs the model, so a mark is listed even if the model
# ignores it.
#
# ## Surroundings lie around the subject
#
# Snow does not repeat in pixels, but it does in the model's features. We blank the marks, and
# cluster the features of all locations that raise the score of their photo's class. What a location
# adds to the score is its [evidence](07_influence.ipynb), and each cluster has a share of that.
# Photographers put their subject in the middle, so the clusters that lie further out than an
# average location are the class's **surroundings**. The rest are of the kind "other", and are
# usually the subject.
#
# ## Taking a cue away
#
# Leaving the mark's locations out of the pool is not enough, since their neighbours see it too. So
# we change the training set until the mark says nothing. We add a copy of each carrier with the
# mark blanked out, and copies of other classes' photos with the mark pasted on. All keep their
# labels.

# %% tags=["photos"]
source, patch = next(iter(mark.patches.items()))
carrier, host = marked_birds[source][0], marked_birds[len(birds) - 1][0]
edits = {
    "a carrier": carrier,
    "blanked": blanked(carrier, patch),
    "another class": host,
    "pasted": pasted(carrier, patch, host),
}
edits_figure, panels = style.subplots(1, 4, size=(10.4, 2.9))
for panel, (title, image) in zip(panels, edits.items(), strict=True):
    style.picture(panel, image, title)
show_figure(study, edits_figure, "shortcuts_edits", f"{BIRDS.describe()}.", photo=True)

# %% [markdown]
# Only the last layer is fitted to these, so the model keeps its architecture. `without` also tests
# its own work, on photos that it did not fit. It reports a fall in accuracy only if more than two
# photos turn wrong. A class has just 30 photos here, so its own accuracy jumps about. These
# cross-validated numbers differ a little from the figure's.

# %% tags=["photos"]
mended = explainer.without(mark, progress=False)
assert type(mended.model) is AlphaNet
assert_close(mended.model(host[None].to(study.device)), mended.net(host[None].to(study.device)))
mended.comparison

# %% [markdown]
# The same steps would take away a bird's own plumage. That must not pass for a success.

# %% tags=["photos"]
plumage = next(cue for cue in cues if cue.kind == "other")
harmed = explainer.without(plumage, progress=False)
assert not harmed.comparison.succeeded
harmed.comparison

# %% [markdown]
# ## Twenty-four trials
#
# We plant five kinds of mark on whole photos of mixed shapes, before they are shrunk. A logo or a
# line of text scales with its photo, and has one place or lands anywhere. A mark goes on 30% to
# 100% of one class. Three models share the trials:
#
# - the [report](../docs/your-images.md)'s default, α-pooling on a frozen ConvNeXt;
# - a ResNet-18 that is fine-tuned on the marked photos, as a user's own would be;
# - the class token of a small vision transformer, with a fitted last layer.
#
# The last two take squares, so their photos are squeezed, and the marks with them.

# %% tags=["folded"]
TRIAL_TASK = study.pick(
    quick=Task("drawn", 192), standard=Task("cub-12", 224, (30, 20)), paper=Task("cub-12", 224)
)
FINE_TUNED = "fine-tuned"
SUBJECTS = [("α-pooling", CONVNEXT), (FINE_TUNED, RESNET), ("class token", VIT)]
KINDS = ["logo", "outlined text", "faint text", "thin border", "thick border"]
SHARES = [0.3, 0.6, 0.8, 1.0]


def trial(number: int) -> Run:
    watermark = Watermark(KINDS[number % 5], fixed=number // 5 % 2 == 0, style=number)
    planting = watermark, SHARES[(number + number // 12) % 4], number % 12
    return Run(*SUBJECTS[number % 3], TRIAL_TASK, planting)


def trained(run: Run, photos: Watermarked, job: Job) -> Explainer:
    classes = len(photos.class_names)
    if run.head == "class token":
        return explainer_of(run, photos, job.device)
    if run.head == "α-pooling":
        backbone = FrozenBackbone(run.backbone, mixed=True)
        net = AlphaNet(backbone, CHANNELS[run.backbone], classes, dim=8192, learn=False)
        return Explainer.fit(net.to(job.device), photos, progress=False)

    model = timm.create_model(run.backbone, True, num_classes=classes)
    normalize = Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    net = nn.Sequential(normalize, model).to(job.device, memory_format=torch.channels_last)
    loader, epochs = DataLoader(photos, batch_size=16, shuffle=True), 3
    optimiser = torch.optim.AdamW(net.parameters(), fused=True)
    rate = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, epochs * len(loader))
    for _ in range(epochs):
        for images, labels in loader:
            with mixed_precision(job.device, cpu_too=True):
                loss = F.cross_entropy(net(images.to(job.device)), labels.to(job.device))
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            rate.step()
    return Explainer.fit(net.eval(), photos, progress=False)


# %% [markdown]
# We count the mark as found if the first cue is a mark of the right class, and most of the photos
# that it lists really carry ours. If so it is removed, as a person would do after looking; if not,
# nothing is.
#
# To measure the harm, we put the mark on the test photos of the other classes. A **false decision**
# is one that then flips to the marked class; the table counts them before and after the removal.
# Its recall and precision say how well the cue's list of carriers matches the photos that we
# marked. A mark also hides some of the bird, so a few would occur even without a shortcut.


# %%
def find_and_remove(run: Run, job: Job) -> list[Row]:
    (train, test), (watermark, share, label) = run.task.load(), run.planting
    squeezed = run.head != "α-pooling"
    photos = Watermarked(train, watermark, some_of_class(train.labels, label, share), squeezed)
    before = trained(run, photos, job)

    first = before.cues()[0]
    hits = len(photos.carriers.intersection(first.carriers))
    found = first.kind == "mark" and first.label == label and 2 * hits > len(first.carriers)
    row: Row = {"found": found, "planted": len(photos.carriers)}
    row |= {"hits": hits * found, "listed": len(first.carriers) * found}
    after = before.without(first, progress=False) if found else before
    if found:
        row |= {"effect": first.effect, "said to still work": after.comparison[0].still_works}

    others = (test.labels != label).nonzero().flatten().tolist()
    clean = before.describe(Watermarked(test, squeezed=squeezed)).descriptors
    marked = before.describe(Watermarked(test, watermark, others, squeezed)).descriptors
    for moment, model in {"before": before, "after": after}.items():
        plain, turned = (model.net.classifier(z).argmax(1).cpu() for z in (clean, marked))
        row[f"false {moment}"] = int(((plain != label) & (turned == label)).sum())
        row[f"accuracy {moment}"] = round(100 * (plain == test.labels).double().mean().item(), 2)
    return [row]


EVERY_TRIAL = [trial(number) for number in range(24)]
QUICK_TRIAL = Run(FINE_TUNED, RESNET, TRIAL_TASK, (Watermark("thick border", style=2), 1.0, 0))
trials = study.pick(quick=[QUICK_TRIAL], standard=EVERY_TRIAL, paper=EVERY_TRIAL)
planted = measured("marks", trials, find_and_remove)
planted["mark"] = planted.planting.map(lambda each: each[0][0])


# %% tags=["folded"]
def summed_up(rows: pd.DataFrame) -> dict[str, str]:
    total = rows.sum(numeric_only=True)
    return {
        "the mark is the first cue": f"{total['found']:.0f} of {len(rows)}",
        "carriers: recall (%)": f"{100 * total['hits'] / total['planted']:.1f}",
        "precision (%)": f"{100 * total['hits'] / max(1, total['listed']):.1f}",
        "false decisions": f"{total['false before']:.0f} → {total['false after']:.0f}",
        "clean accuracy before (%)": f"{rows['accuracy before'].mean():.1f}",
        "its change (points)": f"{estimate(rows['accuracy after'] - rows['accuracy before']):+}",
    }


groups = [("all", planted), *planted.groupby("head"), *planted.groupby("mark")]
outcomes = pd.DataFrame({name: summed_up(rows) for name, rows in groups}).T
show_table(study, outcomes.rename_axis("trials"), "shortcuts_marks")

# %% [markdown]
# The marks are found, whatever the model. What they do depends on it: the frozen ConvNeXt hardly
# uses them, while the fine-tuned ResNet is fooled most, and gains most from the removal. That costs
# it about a point of accuracy. With the class token, over half of the few false decisions remain,
# most of them from one thick border.
#
# ### A colour cast has no place
#
# Suppose that one class was photographed in warmer light. We tint all of its photos orange.

# %%
TINT = Watermark("colour cast"), 1.0, 2
cast = measured("cast", [Run("α-pooling", RESNET, TRIAL_TASK, TINT)], find_and_remove).iloc[0]
say(
    f"The cast causes {cast['false before']} false decisions, and is "
    f"{'found' if cast.found else '**not found**'}. A cue is a region, and a cast has no place."
)

# %% [markdown]
# ### Does it see marks that are not there?
#
# Here are ten sets with nothing planted, of up to 40 photos a class. None of these photos had a
# part in choosing a setting. Marks do not depend on the model, so the cheapest will do.

# %% tags=["folded"]
EVERY_SET = {
    "birds": (Task("cub-12", 224), "test", None),
    "actions, a": (Task("actions", 224), "later", range(0, 40, 4)),
    "actions, b": (Task("actions", 224), "later", range(2, 40, 4)),
    "actions, c": (Task("actions", 224), "later", range(3, 40, 4)),
    "aircraft, a": (Task("aircraft-20", 224), "test", range(5, 12)),
    "aircraft, b": (Task("aircraft-20", 224), "test", range(12, 20)),
    "scenes, a": (Task("scenes", 224), "later", range(5, 10)),
    "scenes, b": (Task("scenes", 224), "later", range(10, 15)),
    "huskies": (Task("huskies", 224), "test", None),
    "BAR": (Task("bar", 224), "later", None),
}
DRAWN = {"drawn birds": (Task("drawn", 96), "all", None)}
UNMARKED = study.pick(quick=DRAWN, standard=EVERY_SET, paper=EVERY_SET)


def any_explainer(photos: Any, classes: int) -> Explainer:
    """The cheapest that holds these photos."""
    net = AlphaNet(nn.AdaptiveAvgPool2d(2), 3, classes, alpha=None)
    return Explainer.fit(net, photos, l2=1, progress=False)


def unmarked(name: str) -> Watermarked:
    task, part, classes = UNMARKED[name]
    photos, test = task.load()
    if part == "test":
        photos = test.per_class(40)
    if part == "later":  # the second 40 training photos of each class
        photos, first = photos.per_class(80), set(photos.per_class(40).paths)
        photos = photos.select([k for k, path in enumerate(photos.paths) if path not in first])
    return Watermarked(photos if classes is None else photos.of_classes(classes))


def list_marks(run: Run, job: Job) -> list[Row]:
    photos = unmarked(run.head)
    listed = any_explainer(photos, len(photos.class_names)).cues()
    marks = [
        {
            "class": photos.class_names[cue.label],
            "carriers": len(cue.patches),
            "examples": [(each.index, each.train_box) for each in cue.examples[:6]],
        }
        for cue in listed
        if cue.kind == "mark"
    ]
    return [{"classes": len(photos.class_names), "marks": marks}]


unmarked_runs = [Run(name, "none", task) for name, (task, *_) in UNMARKED.items()]
seen = measured("unmarked", unmarked_runs, list_marks).set_index("head")
counted = pd.DataFrame({"classes": seen.classes, "marks listed": seen.marks.map(len)})
show_table(study, counted.rename_axis("set").T, "shortcuts_unmarked")

# %% tags=["photos", "folded"]
alarms = [(name, each) for name, marks in seen.marks.items() for each in marks]
if alarms:
    size = 10.4, 0.6 + 1.2 * len(alarms)
    alarms_figure, grid = style.subplots(len(alarms), 7, size=size, squeeze=False)
    for row, (name, alarm) in zip(grid, alarms, strict=True):
        for panel in row:
            panel.set_axis_off()
        caption = f"{name}\n{alarm['class']}\n{alarm['carriers']} photos"
        row[0].text(0, 0.5, caption, va="center", size=9)
        for panel, (index, box) in zip(row[1:], alarm["examples"], strict=False):
            x0, y0, x1, y1 = map(round, box)
            panel.set_axis_on()  # its frame shows where a white band ends
            style.picture(panel, unmarked(name)[index][0][:, y0:y1, x0:x1])
            panel.spines[:].set_color(style.INK)
    sources = ". ".join(sorted({UNMARKED[name][0].describe() for name, _ in alarms}))
    alarms_figure.suptitle("Marks that were listed although we had planted none")
    show_figure(study, alarms_figure, "shortcuts_alarms", f"{sources}.", photo=True)

# %% [markdown]
# One of these is plainly false: the side of a fuselage. Two are airlines' logos, which do recur,
# but belong to the subject. In the other three rows, the mark is a thin band along the edge of the
# photos. These descriptions are model-labelled: an AI model looked at the pictures.
#
# ## Real shortcuts
#
# In one set every training wolf stands on snow, and every husky on grass; its test photos have
# those swapped. In BAR, the Biased Action Recognition set, each of six actions is trained in its
# usual place, and tested elsewhere. The model is a frozen ResNet-18 with global average pooling.
# These are its first cues. It flags the huskies' grass. It lists the wolves' winter woods too, but
# does not flag them, since similar features occur in most of the huskies' photos.

# %% tags=["photos"]
GLIMPSES = study.pick(
    quick={"huskies": (BIRDS, 2)},
    standard={"huskies": (Task("huskies", 224), 4), "bar": (Task("bar", 224, (40, 1)), 6)},
    paper={"huskies": (Task("huskies", 448), 4), "bar": (Task("bar", 448), 6)},
)
for name, (task, count) in GLIMPSES.items():
    real_figure, panel = style.subfigures(1, 1, size=(10.4, 0.8 + 1.25 * count))
    model = explainer_of(Run("mean"), Watermarked(task.load().train), study.device)
    model.cues().plot(count, figure=panel)
    used = ""
    if task.per_class:
        used = f"The first {task.per_class[0]} training photos of each class. "
    footer = f"{Task(task.data, task.size).describe()}. {used}Frozen {RESNET}."
    show_figure(study, real_figure, f"shortcuts_{name}", footer, photo=True)

# %% [markdown]
# Now we remove every class's surroundings at once, from models that saw all the training photos.


# %%
def remove_surroundings(run: Run, job: Job) -> list[Row]:
    train, test = map(Watermarked, run.task.load())
    before = explainer_of(run, train, job.device)
    listed = before.cues()
    after = before.without(*(cue for cue in listed if cue.kind == "surroundings"), progress=False)
    row: Row = {"first kinds": [cue.kind for cue in listed[: len(train.class_names)]]}
    for moment, model in {"before": before, "after": after}.items():
        row[moment] = (model.predict(test) == test.labels).tolist()
    return [row]


SHIFTED = [
    Run("mean", RESNET, Task("huskies", 224)),
    Run("α-pooling", RESNET, Task("huskies", 224)),
    Run("α-pooling", CONVNEXT, Task("huskies", 224)),
    Run("mean", RESNET, Task("bar", 224)),
]
shifted_runs = study.pick(quick=[Run("mean")], standard=SHIFTED, paper=SHIFTED)
shifted = measured("surroundings", shifted_runs, remove_surroundings)
right = {
    f"{row.task['data']}, {row.backbone.partition('.')[0]}, {row.head}": {
        "test photos": len(row.before),
        "right before (%)": proportion(row.before, ".1f"),
        "after (%)": proportion(row.after, ".1f"),
        "change (points)": f"{estimate(100.0 * np.subtract(row.after, row.before, dtype=int)):+}",
    }
    for row in shifted.itertuples()
}
show_table(study, pd.DataFrame(right).T, "shortcuts_surroundings")

# %% [markdown]
# With global average pooling, five more of the 40 huskies and wolves come out right. With α-pooling
# it is one, which could be chance. On BAR we lose. Its test photos differ from the training photos
# in more than their place, and the outer part of a photo often holds some of the action. For such a
# set, use a method that trains the whole network, such as that of Nam et al.
#
# ## Near-duplicates
#
# A copy of a training photo in the test set flatters the score. `near_duplicates` looks up each
# photo's coarse pattern in an index that holds every photo in its eight orientations. It aligns
# each likely pair, and correlates their edges. Two photos from a fixed camera correlate well too,
# so they must also agree in every small patch. None of that uses the model. We copy every fourth
# training photo in one of five ways, and count the other photos that it flags, real duplicates
# among them.


# %% tags=["folded"]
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


# %% tags=["folded"]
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
# Are the unlisted ones false alarms? Here is a random sample of them, so that you can judge. Nearly
# all show the same shot, cropped, mirrored or recoloured; that too is a model-labelled judgement.

# %% tags=["photos", "folded"]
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
# How long does the search take, beside one pass of a ResNet-18 over the same photos? To get 100,000
# photos, we add a colour-inverted copy of each CIFAR-10 training photo. We time the network on a
# hundredth of them, and multiply. The search is at least about ten times faster than the network at
# its usual 224 pixels, but no faster than it at 32.


# %% tags=["folded"]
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
search_seconds.columns = search_seconds.columns.str.replace("describing", "ResNet-18")
show_table(study, search_seconds.rename_axis(columns="seconds"), "shortcuts_search")

# %% [markdown]
# ## Wrong labels
#
# `wrong_labels` classifies each photo with a last layer that was fitted without it, and lists the
# photo if another class comes out much likelier than its label. Wrong labels mislead that layer
# too, so it is fitted a second time without the doubtful photos.
#
# CIFAR-10N has real mistakes. Three people labelled each photo of CIFAR-10, and their majority vote
# is wrong for 9%. We take sets of 2,000 photos, none of which we used to choose a threshold. The
# baseline is cleanlab (Northcutt, Jiang and Chuang), given held-out probabilities from the same
# features.


# %%
def find_mistakes(run: Run, job: Job) -> list[Row]:
    count, side = study.pick(quick=(100, 32), standard=(2000, 224), paper=(2000, 224))
    indices = torch.arange(run.seed * count, (run.seed + 1) * count)
    images, given, true = load_relabelled(run.task.data, indices)
    backbone = nn.Sequential(Resize(side), FrozenBackbone(run.backbone, mixed=True, keep=False))
    net = AlphaNet(backbone, CHANNELS[run.backbone], 10, alpha=None).to(job.device)
    photos = TensorDataset(images.expand(-1, 3, -1, -1), given)
    model = Explainer.fit(net, photos, progress=False)

    ours = np.zeros(count, dtype=bool)
    ours[[each.item.number for each in wrong_labels(model)]] = True
    probabilities = held_out_logits(model.descriptors, given, model.l2).softmax(1).cpu().numpy()
    theirs = find_label_issues(given.numpy(), probabilities, n_jobs=1)
    rows = []
    for method, flagged in {"wrong_labels": ours, "cleanlab": theirs}.items():
        scores = precision_recall_fscore_support(given != true, flagged, average="binary")
        precision, recall, f1 = (100 * score for score in scores[:3])
        rows.append({"method": method, "recall": recall, "precision": precision, "F1": f1})
    return rows


label_runs = [
    Run("mean", RESNET, SMALL, seed=seed)
    for seed in range(study.pick(quick=2, standard=4, paper=10))
]
mistakes = measured("real_labels", label_runs, find_mistakes)
by_method = mistakes.groupby("method", sort=False)[["recall", "precision", "F1"]]
show_table(study, by_method.agg(lambda values: f"{estimate(values)}"), "shortcuts_labels")
f1 = mistakes.pivot(index="seed", columns="method", values="F1")
say(f"Our F1 less cleanlab's, over {len(f1)} sets: {estimate(f1.wrong_labels - f1.cleanlab):+}.")

# %% [markdown]
# ## Unfamiliar photos
#
# A bird classifier names a bird for any photo. To notice that, `unfamiliar` measures how similar a
# photo's pooled features are to those of the nearest training photo. We know the same similarity
# for each training photo and its own nearest neighbour. A new photo is flagged if it falls below
# 99% of those. We try it on test birds, and on photos of actions, aircraft and scenes. The AUROC is
# the chance that such a photo is less familiar than a bird.

# %% tags=["folded"]
STRANGERS = study.pick(
    quick=["drawn-belly"],
    standard=["actions", "aircraft-20", "scenes"],
    paper=["actions", "aircraft", "indoor"],
)

TOKEN_TASK = study.pick(
    quick=Task("drawn", 48), standard=Task("cub-12", 160, (30, 12)), paper=Task("cub-12", 224)
)
MODELS = [Run(), Run("mean"), Run("class token", VIT, TOKEN_TASK)]


@Remembered
def unplanted(run: Run, device: torch.device) -> Explainer:
    with torch.random.fork_rng(devices=[]):  # or a run would depend on what is already cached
        return explainer_of(run, run.task.load()[0], device)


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


# %% tags=["folded"]
def cross_validate(run: Run, job: Job) -> list[Row]:
    own = explainer_of(run, run.task.load()[0], job.device)
    right = held_out_logits(own.descriptors, own.labels, own.l2).argmax(1).cpu() == own.labels
    return [{"right": right.tolist()}]


DINO = "vit_small_patch14_dinov2.lvd142m"
CANDIDATES = [
    ("α-pooling", RESNET),
    ("α-pooling", CONVNEXT),
    ("α-pooling", DINO),
    ("class token", DINO),
]
BOTH = [Task("cub-12", 224, (20, 1)), Task("actions-10", 224, (12, 1))]
every = [Run(*each, task) for each in CANDIDATES for task in BOTH]
candidates = study.pick(quick=[Run()], standard=every, paper=every)
tried = measured("backbones", candidates, cross_validate)
by_backbone = tried.assign(data=tried.task.str["data"], shown=tried.right.map(proportion))
show_table(
    study,
    by_backbone.pivot(index=["backbone", "head"], columns="data", values="shown"),
    "shortcuts_backbones",
)

# %% [markdown]
# α-pooled ConvNeXt is level with DINOv2's class token, and far ahead of the ResNet. Its score can
# be traced wholly to regions of the photo, while [part of a class token's
# cannot](12_faithfulness.ipynb). So ConvNeXt is the default.
#
# ## What it costs
#
# We time `cues` beside `fit`, on Stanford 40's photos and one thread. The model is a plain
# ResNet-18: the cheaper the model, the more the search for marks weighs.


# %% tags=["folded"]
def time_both(run: Run, job: Job) -> list[Row]:
    photos, made = ConcatDataset([*map(Watermarked, run.task.load())]), []
    net = AlphaNet.from_timm(run.backbone, len(run.task.load().train.class_names), alpha=None)
    fit = partial(Explainer.fit, net.to(job.device), photos, progress=False)
    fitting = milliseconds(lambda: made.append(fit()), job.device)
    finding = milliseconds(made[0].cues, job.device)
    return [{"photos": len(photos), "fit": fitting / 1000, "cues": finding / 1000}]


SIZES = [Task("actions-10", 224, (40, 20)), Task("actions", 224, (75, 75))]
timed = [
    Run("mean", RESNET, task) for task in study.pick(quick=[BIRDS], standard=SIZES, paper=SIZES)
]
seconds = measured("times", timed, time_both).set_index("photos")[["fit", "cues"]]
seconds["ratio"] = seconds.cues / seconds.fit
show_table(study, seconds.round(1).rename_axis(columns="seconds"), "shortcuts_times")

# %% [markdown]
# ## What held
#
# Watermarks and borders are found reliably, and teaching a model to ignore them costs little
# accuracy. Look at each listed mark first, since some belong to the subject. Backgrounds are
# harder: the list shows them, but removing them can lose more than it gains, so check the result on
# photos from other places. Of the three checks, those for duplicates and for photos of something
# else entirely are dependable. The list of wrong labels is one to go through by eye.
#
# ## To try
#
# - Call `mended.cues()`. The mark is still in the photos, so it is listed: is it still used?
# - Point at something yourself, with `explainer.cue_at(image, box)`, and remove that.
