# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Are the explanations true?
#
# An explanation can look convincing and still be wrong. In *Generalized orderless pooling performs
# implicit salient matching*, Simon et al. show pictures of the training regions behind a decision,
# but never test them. Here we test their explanations and ours, in four experiments whose right
# answer we know: we plant a watermark, hide regions, remove training photos, and flip labels.
# Simple baselines and methods from the captum library take the same tests.
#
# In short: when a watermark flips a prediction, our top explanation finds it about nine times in
# ten, and that of Simon et al. two times in ten. Ours fails for watermarks that a model hardly
# uses. With the pooling of Simon et al., it locates the evidence better than Grad-CAM. With global
# average pooling, Grad-CAM's heat map is more precise than our box. Neither explanation predicts
# well what deleting a training photo would do. We have a different estimate for that, which is
# slightly better than captum's.
#
# With the stored results this notebook redraws in seconds, but for one figure that needs the data
# set. [How to read these notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run
model = None  # a timm model to fine-tune and test, in place of ours

# %% tags=["folded"]
import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import pandas as pd
import timm
import torch
import torch.nn.functional as F
import torchvision
from captum.attr import LayerGradCam
from captum.influence import TracInCPFast
from captum.influence._core.arnoldi_influence_function import ArnoldiInfluenceFunction
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision.transforms import Normalize

from lab.data.planted import KINDS, Planted, other_classes, share_of_class
from lab.data.tasks import Task, spaced
from lab.runs.code import Remembered
from lab.runs.frozen import CHANNELS, FrozenBackbone
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row, mixed_precision
from lab.show import style
from lab.show.display import say, show_figure, show_table
from lab.show.stats import estimate, proportion
from lab.tools.benchmark import added_gigabytes, in_new_process, milliseconds
from orderless import AlphaNet, Explainer, Explanation
from orderless.influence import (
    DualClassifier,
    LeaveOneOutByClass,
    describe_all,
    fit_dual,
)

study = Study("12_faithfulness", profile, device, retrain, executor, threads, model)

# %% [markdown]
# ## What we are testing
#
# The model is a frozen backbone, a pool, and a last linear layer. Only that layer has seen the
# training photos, so we can refit it in a moment and learn the truth about any of them. The pool
# turns a photo into a vector $z$, its **descriptor**. The layer is fitted with a weight penalty λ,
# chosen by cross-validation. At the optimum, its weights are a weighted sum of the training
# descriptors. So for a test photo with the descriptor $\tilde z$, the score of class $c$ is
#
# $$\text{logit}_c = \sum_k \beta_{kc} \, \langle z_k, \tilde z \rangle + b_c.$$
#
# The coefficient $\beta_{kc}$ is large if training photo $k$ is hard to fit, and its whole term is
# that photo's **influence**. Each term splits further over pairs of regions. [The influence
# notebook](07_influence.ipynb) derives this, and two ways to read it:
#
# - **The matches of Simon et al.** start from the most influential training photos, and box the
#   strongest pair of regions in each.
# - **Our reasons** start from the test photo. A reason is a box around a region that adds much to
#   the score, shown beside the training regions that look most like it.
#
# We try three pools: the *mean*, which is global average pooling; *full*
# [α-pooling](05_alpha_pooling.ipynb), which averages products of channels; and its compressed,
# *compact* form, which is the one used unless we say otherwise. We tuned the size of our boxes, and
# the like, on eight species of the CUB birds, so here we measure on twelve others.

# %%
BIRDS = study.pick(
    quick=Task("drawn", 128), standard=Task("cub-12", 224), paper=Task("cub-12", 448)
)
RESNET = "resnet18.a1_in1k"
HEADS = {"mean": {"alpha": None}, "full": {}, "compact": {"dim": 8192}}


@dataclass(frozen=True)
class Run:
    test: str
    head: str = "compact"
    seed: int = 0
    task: Task = BIRDS
    backbone: str = study.pick(quick=RESNET, standard=RESNET, paper="vgg16.tv_in1k")
    queries: int = study.pick(quick=3, standard=60, paper=60)
    removed: tuple[int, ...] = study.pick(quick=(1, 2), standard=(1, 10), paper=(1, 10))
    halves: int = study.pick(quick=8, standard=100, paper=100)
    directions: int = study.pick(quick=10, standard=400, paper=400)  # of the Hessian, in captum


def network(run: Run, classes: int = 2) -> AlphaNet:
    backbone = FrozenBackbone(run.backbone, mixed=True)
    return AlphaNet(backbone, CHANNELS[run.backbone], classes, learn=False, **HEADS[run.head])


def explainer_of(run: Run, photos: Any, device: torch.device) -> Explainer:
    net = network(run, len(photos.class_names)).to(device)
    return Explainer.fit(net, photos, class_names=photos.class_names, progress=False)


FOOTER = f"{BIRDS.describe()}. Frozen {Run.backbone} at {BIRDS.size} pixels."

# %% [markdown]
# ## Test 1: find a planted watermark
#
# We paste a mark, at a random place, on 80% of one class's training photos, and fit. Then we paste
# it on the test photos of the other classes. Where that flips the prediction to the marked class,
# we know why. A true explanation has a box on the mark in the test photo, and another on the mark
# in a training photo.
#
# There are three marks, a logo, a line of text and a dotted tile, and each is planted on two
# classes in turn. A box counts as on the mark if it contains at least half of the mark, and covers
# at most a quarter of the photo.

# %%
PLANTINGS = study.pick(quick=1, standard=6, paper=6)


def planted(run: Run) -> tuple[Planted, Planted, int]:
    """The training and test sets, and the marked class. The seed picks it, and the mark."""
    (photos, test), kind = run.task.load(), KINDS[run.seed % len(KINDS)]
    target = spaced(PLANTINGS, len(photos.class_names))[run.seed]
    marked = Planted(photos, share_of_class(photos, target, 0.8, kind))
    return marked, Planted(test, other_classes(test, target, kind)), target


# %% [markdown]
# For every flipped prediction we check the top reason, with the first training region beside it. We
# check the top match of Simon et al. in the same way. The table gives the percentage that are on
# the mark, with 95% Wilson intervals.


# %%
def plant_and_find(run: Run, job: Job) -> list[Row]:
    photos, test, target = planted(run)
    explainer = explainer_of(run, photos, job.device)
    before, after = (
        describe_all(explainer.net, each, device=job.device).argmax(1)
        for each in (test.photos, test)
    )
    rows: list[Row] = [{"tried": len(test.marks)}]
    for index in ((before != target) & (after == target)).nonzero().flatten().tolist():
        job.report(f"photo {index}")
        e = explainer.explain(test[index][0], target=target, top=1)
        held = [test.holds(index, reason.box) for reason in e.reasons]
        taught = [photos.holds(m.index, m.train_box) for r in e.reasons[:1] for m in r.matches[:1]]
        paired = [
            test.holds(index, m.test_box) and photos.holds(m.index, m.train_box) for m in e.matches
        ]
        rows.append(
            {
                "photo": index,
                "mark": test.marks[index],
                "first reason, both ends": any(held[:1]) and any(taught),
                "first reason, this photo": any(held[:1]),
                "any reason, this photo": any(held),
                "the paper's view, both ends": any(paired),
            }
        )
    return rows


mark_runs = [Run("mark", head, seed) for seed in range(PLANTINGS) for head in HEADS]
marks = sweep(study, "marks", mark_runs, network, plant_and_find)

# %% tags=["folded"]
BOTH_ENDS = "first reason, both ends"
IN_BOTH = "top reason, in both photos"
RULES = {
    BOTH_ENDS: IN_BOTH,
    "the paper's view, both ends": "top match of Simon et al., in both photos",
    "first reason, this photo": "top reason, in the test photo",
    "any reason, this photo": "any reason, in the test photo",
}
turned = marks.reindex(columns=marks.columns.union(["photo", "mark", *RULES])).dropna(
    subset="photo"
)
by_head = {head: turned[turned["head"] == head] for head in HEADS}
found = {
    head: {"flipped predictions": f"{len(own)} of {marks[marks['head'] == head].tried.sum():.0f}"}
    | {f"{title} (%)": proportion(own[rule]) for rule, title in RULES.items()}
    | {f"{IN_BOTH}: {kind} (%)": proportion(own[own.mark == kind][BOTH_ENDS]) for kind in KINDS}
    for head, own in by_head.items()
}
show_table(study, pd.DataFrame(found).rename_axis(columns="pool"), "faithfulness_marks")

# %% [markdown]
# The pool hardly matters, but the way of reading the sum does. Simon et al. favour the training
# photos with a large β, which are those that are hard to fit, and a marked photo is easy. Reasons
# start from what raised the test photo's score, which is the mark.
#
# Reasons do worst on the line of text. That weak mark flips only predictions that were close
# already, and there the bird may well add more to the score than the mark does. Here is one flipped
# prediction, the middle one in our list.

# %% tags=["photos", "folded"]
if len(by_head["compact"]):
    example = by_head["compact"].iloc[len(by_head["compact"]) // 2]
    marked_photos, marked_test, _ = planted(Run("mark", seed=example.seed))
    caught = explainer_of(Run("mark"), marked_photos, study.device)
    image, label = marked_test[int(example.photo)]
    mark_figure, (panel,) = style.explanations(1)
    caught.explain(image).plot(figure=panel, label=label)
    which = "Compact α-pooling. The middle one of the predictions that a mark flipped."
    show_figure(study, mark_figure, "faithfulness_mark", f"{FOOTER} {which}", photo=True)

# %% [markdown]
# ### In ordinary classifiers
#
# So far only a last layer has learned the marks. Now a network learns them in plain PyTorch, by a
# usual recipe that is not tuned, and is [explained as it is](16_your_model.ipynb). All three marks
# are planted at once, on a class each. The heads differ:
#
# - a ResNet-18 ends in a mean and a linear layer, or in a mean and a hidden layer with a ReLU;
# - MobileNetV3 has a hidden layer with a smooth activation;
# - VGG16 flattens its map into two hidden layers, and only those learn;
# - DINOv2 (Oquab et al.) is a transformer, whose class token reads the patches in every block.

# %% tags=["folded"]
PHOTOS = study.pick(quick=Task("drawn", 56), standard=BIRDS, paper=BIRDS)


@dataclass(frozen=True)
class Ordinary:
    name: str
    model: str
    task: Task = PHOTOS
    hidden: int | None = None  # the width of a hidden layer that we add
    lr: float = 1e-3
    epochs: int = study.pick(quick=2, standard=4, paper=15)
    marked: tuple[int, ...] = study.pick(quick=(1,), standard=(1, 5, 9), paper=(1, 5, 9))
    most_decisions: int = study.pick(quick=2, standard=50, paper=1000)  # for each mark
    seed: int = 0


def pretrained(run: Ordinary, classes: int) -> nn.Module:
    if run.name == "VGG16":  # torchvision's, since timm's hidden layers are slow convolutions
        vgg = torchvision.models.vgg16()
        weights = timm.create_model(run.model, pretrained=True).parameters()
        vgg.load_state_dict(
            {
                name: weight.view_as(own)
                for (name, own), weight in zip(vgg.named_parameters(), weights, strict=True)
            }
        )
        vgg.features.requires_grad_(False)
        vgg.classifier[-1] = nn.Linear(4096, classes)
        return vgg
    size = {"img_size": run.task.size} if run.model.startswith("vit") else {}
    net = timm.create_model(run.model, pretrained=True, num_classes=run.hidden or classes, **size)
    if run.hidden:
        return nn.Sequential(net, nn.ReLU(), nn.Dropout(0.2), nn.Linear(run.hidden, classes))
    return net


class Normalized(Dataset):
    def __init__(self, photos: Any) -> None:
        self.photos, self.targets = photos, photos.labels
        self.transform = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.photos[index]
        return self.transform(image), label


def fine_tuned(run: Ordinary, train_set: Normalized, job: Job) -> nn.Module:
    net = pretrained(run, len(train_set.photos.class_names))
    net.to(job.device, memory_format=torch.channels_last)
    loader = DataLoader(train_set, batch_size=16, shuffle=True)
    optimiser = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], fused=True)
    rate = torch.optim.lr_scheduler.OneCycleLR(optimiser, run.lr, run.epochs * len(loader))
    for epoch in range(run.epochs):
        job.report(f"epoch {epoch + 1}")
        for images, labels in loader:
            with mixed_precision(job.device, cpu_too=True):
                loss = F.cross_entropy(net(images.to(job.device)), labels.to(job.device))
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            rate.step()
    return net.eval()


# %% [markdown]
# We explain up to 50 flipped predictions for each mark. The table's last two rows say how complete
# an explanation is. Some of a score comes from biases inside the network, or from a class token's
# starting value, and belongs to no region. And a layer that Adam trained is only nearly a sum of
# training descriptors; R² is the share of the test logits' variance that this sum explains.


# %% tags=["folded"]
def with_all_marks(run: Ordinary) -> Planted:
    photos, marks = run.task.load().train, {}
    for label, kind in zip(run.marked, KINDS, strict=False):
        marks |= share_of_class(photos, label, 0.8, kind)
    return Planted(photos, marks)


def train_and_find(run: Ordinary, job: Job) -> list[Row]:
    photos, test = with_all_marks(run), run.task.load().test
    net = fine_tuned(run, Normalized(photos), job)
    explainer = Explainer.fit(net, Normalized(photos), progress=False)

    z = explainer.describe(Normalized(test)).descriptors
    before = explainer.net.classifier(z).argmax(1).cpu()
    logits = (z @ explainer.net.classifier.weight.T).cpu().double()
    by_photos = (z.cpu().double() @ explainer.descriptors.cpu().double().T) @ explainer.beta.cpu()
    r2 = 1 - (logits - by_photos).square().mean(0).sum() / logits.var(0).sum()
    rows: list[Row] = [
        {"accuracy": (before == test.labels).double().mean().item(), "r2": r2.item()}
    ]

    for target, kind in zip(run.marked, KINDS, strict=False):
        marked = Normalized(Planted(test, other_classes(test, target, kind)))
        turned = ((before != target) & (explainer.predict(marked) == target)).nonzero().flatten()
        rows.append({"tried": len(marked.photos.marks), "turned": len(turned)})
        for index in turned[spaced(min(run.most_decisions, len(turned)), len(turned))].tolist():
            job.report(f"{kind}, photo {index}")
            e = explainer.explain(marked[index][0], target=target)
            held = any(marked.photos.holds(index, reason.box) for reason in e.reasons[:1])
            first = [match for reason in e.reasons[:1] for match in reason.matches[:1]]
            taught = any(photos.holds(match.index, match.train_box) for match in first)
            unlocated = round(e.unlocated / (e.score - e.bias), 3)
            rows.append({"mark": kind, "held": held, "both": held and taught, "z0": unlocated})
    return rows


# %%
WITH_MLP = Ordinary("ResNet-18, MLP head", RESNET, hidden=256)
DINO = Ordinary("DINOv2", "vit_small_patch14_dinov2.lvd142m", lr=5e-5)
FIVE = [
    Ordinary("ResNet-18", RESNET),
    WITH_MLP,
    Ordinary("MobileNetV3", "mobilenetv3_large_100.ra_in1k"),
    Ordinary("VGG16", "vgg16.tv_in1k", replace(BIRDS, per_class=(30, 12)), lr=1e-4),
    replace(DINO, task=replace(BIRDS, size=168)),
]
ordinary_runs = study.pick(quick=[WITH_MLP, DINO], standard=FIVE, paper=FIVE)
if model:
    ordinary_runs = [Ordinary(model, model, lr=1e-4)]
ordinary = sweep(study, "ordinary", ordinary_runs, lambda run: run.model, train_and_find)


# %% tags=["folded"]
def found_in(rows: pd.DataFrame) -> dict[str, str]:
    decisions = rows.reindex(columns=["mark", "held", "both", "z0"]).dropna()
    by_mark = {kind: decisions[decisions.mark == kind] for kind in KINDS}
    return {
        "clean accuracy (%)": f"{100 * rows.accuracy.mean():.1f}",
        "flipped predictions": f"{rows.turned.sum():.0f} of {rows.tried.sum():.0f}",
        "explained": f"{len(decisions)}",
        f"{IN_BOTH} (%)": proportion(decisions.both),
        "top reason, in the test photo (%)": proportion(decisions.held),
        **{
            f"{IN_BOTH}: {kind}": f"{own.both.sum():.0f} of {len(own)}"
            for kind, own in by_mark.items()
        },
        "share of the score in no region (%)": f"{estimate(100 * decisions.z0):.0f}",
        "R² of the test logits": f"{rows.r2.mean():.3f}",
    }


by_model = {name: found_in(rows) for name, rows in ordinary.groupby("name", sort=False)}
show_table(study, pd.DataFrame(by_model), "faithfulness_ordinary")

# %% [markdown]
# Where a network leans on a mark, the reasons find it, whatever the head. They mostly fail in the
# few cases where a mark flips only a handful of predictions, such as the logo in VGG16 and the dots
# in DINOv2. In DINOv2, the part that belongs to no region is large and lowers the score, so the
# regions add up to more than the whole.
#
# ## Test 2: hide the top reason
#
# If a region made the score, the score should drop without it. We paint the top reason's box grey,
# and run the photo through the whole network again.
#
# The baseline is the heat map of Grad-CAM (Selvaraju et al.), from captum. We hide an equal area in
# two ways: the map's hottest pixels, wherever they lie, or its hottest box. A box at a random place
# shows what any grey patch does.


# %% tags=["folded"]
class Head(nn.Module):
    """From the feature map to the logits, with a layer for Grad-CAM to watch."""

    def __init__(self, net: AlphaNet) -> None:
        super().__init__()
        self.net, self.map = net, nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return self.net.classify(self.net.describe(self.map(features)))


# %% tags=["folded"]
def masks_to_hide(net: AlphaNet, e: Explanation) -> dict[str, Tensor]:
    """Booleans (H, W), all with the same area."""
    head, size = Head(net), e.image.shape[1:]
    watched = net.features(e.image[None].to(net.classifier.bias))[0].requires_grad_()
    cam = LayerGradCam(head, head.map).attribute(watched, e.target).detach().cpu()
    heat = F.interpolate(cam, size, mode="bilinear")[0]
    x0, y0, x1, y1 = map(round, e.reasons[0].box)
    height, width = y1 - y0, x1 - x0

    def box_at(top: int, left: int) -> Tensor:
        mask = torch.zeros(size, dtype=torch.bool)
        mask[top : top + height, left : left + width] = True
        return mask

    boxes = F.avg_pool2d(F.avg_pool2d(heat, (height, 1), 1), (1, width), 1)[0]
    return {
        "first reason": box_at(y0, x0),
        "Grad-CAM, pixels": heat.flatten().argsort(descending=True).argsort().view(size)
        < height * width,
        "Grad-CAM, box": box_at(*divmod(int(boxes.argmax()), boxes.shape[1])),
        "random box": box_at(*(int(torch.randint(side, ())) for side in boxes.shape)),
    }


def hide_and_rerun(run: Run, job: Job) -> list[Row]:
    (photos, test), rows = run.task.load(), []
    explainer = explainer_of(run, photos, job.device)
    uncached = copy.deepcopy(explainer.net)
    uncached.backbone.keep = False
    for index in spaced(2 * run.queries, len(test)):
        job.report(f"photo {index}")
        if (e := explainer.explain(test[index][0])).reasons:
            masks = masks_to_hide(explainer.net, e)
            images = torch.stack([e.image.masked_fill(mask, 0.5) for mask in masks.values()])
            after = uncached(images.to(job.device))[:, e.target].tolist()
            rows.append({name: round(e.score - x, 3) for name, x in zip(masks, after, strict=True)})
    return rows


hiding = sweep(study, "hiding", [Run("hiding", head) for head in HEADS], network, hide_and_rerun)

# %% tags=["folded"]
HIDDEN = ["first reason", "Grad-CAM, pixels", "Grad-CAM, box", "random box"]
drops = {head: own[HIDDEN] for head, own in hiding.groupby("head", sort=False)}
hiding_figure, panels = style.subplots(1, len(drops), size=(12, 3.2), sharex=True, sharey=True)
for axes, (head, own) in zip(panels, drops.items(), strict=True):
    style.dots(
        axes,
        {name.replace("first", "top"): estimate(own[name]) for name in HIDDEN},
        "drop in score (logits)",
        f"{head.capitalize()} pool",
    )
tested = f"95% intervals over {len(drops['mean'])} test photos. Further right is better."
show_figure(study, hiding_figure, "faithfulness_hiding", f"{FOOTER} {tested}")

# %% [markdown]
# These intervals are wide because photos differ. Comparing photo by photo is more precise. This is
# how much further the score drops for the top reason than for each baseline:

# %% tags=["folded"]
leads = {
    head: {name: estimate(own["first reason"] - own[name]) for name in HIDDEN[1:]}
    for head, own in drops.items()
}
shown_leads = {head: {k: f"{lead:+.2f}" for k, lead in own.items()} for head, own in leads.items()}
show_table(study, pd.DataFrame(shown_leads).rename_axis(columns="pool"), "faithfulness_locations")

# %% [markdown]
# With global average pooling, Grad-CAM's heat map is the same as the map from which we take
# reasons. Its free pixels can follow the bird's outline and our box cannot, so it wins. What
# reasons add there is the link to the training photos. With α-pooling they also find a better
# place, because Grad-CAM assumes that the score is linear in the feature map, which products of
# channels are not.
#
# ## Test 3: remove training photos, and refit
#
# A training photo's influence is its **contribution** to the logit as it stands. It does not say
# what **removing** the photo would do. After a refit the other photos take over its work: a photo
# with a twin may contribute much, and not be missed.
#
# Removal can be estimated too. Let $r_k$ be the photo's one-hot label minus its probabilities
# $p_k$, $J_k$ the Jacobian of its logits, and $H$ the Hessian of the whole objective. Without the
# photo, the gradient at the old optimum is $J_k^\top r_k$, and the Hessian loses $J_k^\top
# \Lambda_k J_k$, where $\Lambda_k = \text{diag}(p_k) - p_k p_k^\top$. One Newton step, with
# Woodbury's identity, lowers the test logits by
#
# $$\tilde J H^{-1} J_k^\top \, \big(I - \Lambda_k J_k H^{-1} J_k^\top\big)^{-1} r_k.$$
#
# Without the inverse in parentheses, this is the classical *influence function* of Koh and Liang.
# Despite the name, that is not the influence above. `explainer.removal` takes the whole step, and
# `explain(image, order="removal")` ranks by it. On large sets it saves work by keeping only the
# class's own block of the Hessian; that is *Newton step, by class* below.
#
# We also rank by plain influence, and by *specific influence*, our default, which first subtracts
# the mean training descriptor from $z_k$.


# %% tags=["folded"]
class Model(NamedTuple):
    """In a basis of the descriptors' span, which changes no logit and saves most of the work."""

    z: Tensor  # the training photos' coordinates, (N, N)
    labels: Tensor
    dual: DualClassifier

    @property
    def penalty(self) -> float:
        """λN, which weighs ‖W‖² against the summed loss. Refits keep it."""
        return self.dual.l2 * len(self.z)


@Remembered
def fitted(run: Run, device: torch.device) -> tuple[Explainer, Model, Tensor]:
    """The explainer, its last layer in coordinates, and the test photos' coordinates."""
    photos, test = run.task.load()
    with torch.random.fork_rng(devices=[]):  # or a run would depend on what is already cached
        explainer = explainer_of(run, photos, device)
    known = explainer.descriptors.cpu().double()
    basis = torch.linalg.svd(known, full_matrices=False).Vh.T
    unseen = describe_all(explainer.net.descriptors, test, device=device).cpu().double() @ basis
    dual = fit_dual(known @ basis, photos.labels, l2=explainer.l2)
    return explainer, Model(known @ basis, photos.labels, dual), unseen


# %% [markdown]
# Three simple baselines rank the training photos too. *Random* draws from the predicted class.
# *Nearest neighbours* ranks that class's photos by their similarity to the test photo. *β alone*
# ignores the test photo.


# %% tags=["folded"]
class Method(NamedTuple):
    scores: Callable[[Tensor, Tensor], Tensor]  # queries (Q, N) and classes (Q,) -> (Q, N)
    suspicion: Callable[[], Tensor]  # (N,)


def chance(model: Model, run: Run) -> Method:
    def scores(queries: Tensor, classes: Tensor) -> Tensor:
        return torch.rand(len(classes), len(model.z)) * (model.labels == classes[:, None])

    return Method(scores, lambda: torch.rand(len(model.z)))


def neighbours(model: Model, run: Run) -> Method:
    def scores(queries: Tensor, classes: Tensor) -> Tensor:
        return queries @ (model.z - model.z.mean(0)).T * (model.labels == classes[:, None])

    def suspicion() -> Tensor:
        nearest = (model.z @ model.z.T).fill_diagonal_(-1).topk(min(10, len(model.z) - 1)).indices
        return (model.labels[nearest] != model.labels[:, None]).double().mean(1)

    return Method(scores, suspicion)


def beta_alone(model: Model, run: Run) -> Method:
    beta = model.dual.beta.T
    return Method(lambda _, classes: beta[classes], lambda: beta[model.labels].diagonal())


# %% [markdown]
# Two more come from captum, and work on the same last layer. *TracIn* (Pruthi et al.) sums gradient
# products along a training run; we give it five checkpoints of a gradient descent, and then the
# optimum. The *influence function* inverts the Hessian in its top directions; we allow 400, eight
# times captum's default. Both estimate the change in a test loss. We define that loss as minus the
# logit, so that they answer our question.


# %% tags=["folded"]
for notice in ("To copy construct from a tensor", "Input Tensor 0 did not already require"):
    warnings.filterwarnings("ignore", notice, module="captum")  # about its own internals


class MinusLogit(nn.Module):
    reduction = "sum"

    def forward(self, logits: Tensor, classes: Tensor) -> Tensor:
        return F.nll_loss(logits, classes, reduction="sum")


def load_checkpoint(layer: nn.Module, state: dict[str, Tensor]) -> float:
    layer.load_state_dict(state)
    return 1.0  # captum's weight for the checkpoint


def for_captum(model: Model) -> tuple[nn.Module, dict[str, Tensor], dict[str, Any]]:
    """A layer, its optimal state, and the arguments that both methods take."""
    layer = nn.Sequential(nn.Linear(*model.dual.weight.T.shape)).double()
    shared = {
        "train_dataset": TensorDataset(model.z, model.labels),
        "checkpoints_load_func": load_checkpoint,
        "loss_fn": nn.CrossEntropyLoss(reduction="sum"),
        "test_loss_fn": MinusLogit(),
        "batch_size": len(model.z),
    }
    return layer, {"0.weight": model.dual.weight, "0.bias": model.dual.bias}, shared


# %% tags=["folded"]
def tracin(model: Model, run: Run) -> Method:
    (layer, optimum, shared), checkpoints = for_captum(model), []
    groups = [{"params": layer[0].weight, "weight_decay": model.dual.l2}, {"params": layer[0].bias}]
    descent = torch.optim.SGD(groups, lr=10, momentum=0.9)
    for step in range(1, 1001):
        descent.zero_grad()
        F.cross_entropy(layer(model.z), model.labels).backward()
        descent.step()
        if step % 200 == 0:
            checkpoints.append(copy.deepcopy(layer.state_dict()))
    traced = TracInCPFast(layer, layer[0], checkpoints=[*checkpoints, optimum], **shared)
    return Method(lambda *query: traced.influence(query), traced.self_influence)


def arnoldi(model: Model, run: Run) -> Method:
    layer, optimum, shared = for_captum(model)
    size = {"projection_dim": run.directions, "arnoldi_dim": run.directions + 2}
    floors = {"hessian_reg": model.penalty, "arnoldi_tol": 1e-12, "hessian_inverse_tol": 1e-12}
    found = ArnoldiInfluenceFunction(
        layer, checkpoint=optimum, sample_wise_grads_per_batch=True, **shared, **size, **floors
    )
    embed = found.compute_intermediate_quantities
    known = embed((model.z, model.labels))  # once, where `influence` would on every call
    return Method(lambda *query: embed(query, test=True) @ known.T, lambda: known.square().sum(1))


# %% tags=["folded"]
RIVALS = {
    "influence function, captum": arnoldi,
    "TracIn, captum": tracin,
    "nearest neighbours": neighbours,
    "β alone": beta_alone,
    "random": chance,
}
ORDERS = {"Newton step": "removal", "specific influence": "specific", "influence": "influence"}

# %% [markdown]
# For evenly spaced test photos, we remove each method's top training photos, fit the last layer
# again, and measure how far the predicted class's score drops. The further it drops, the better the
# method chose.
#
# That tests the top of a ranking. The **linear datamodeling score** (Park et al.) tests all of it.
# We refit on random halves of the training set. A method gives each training photo a value, and the
# sum of those values over a half should predict the logit after that refit. We report the rank
# correlation between the two. Even *random* gets some, since it knows which photos are of the
# predicted class.


# %%
def refitted(model: Model, kept: Tensor, queries: Tensor) -> Tensor:
    """Logits (Q, classes) after fitting on the `kept` photos."""
    l2 = model.penalty / int(kept.sum())
    return fit_dual(model.z[kept], model.labels[kept], l2=l2).logits(queries)


def random_half(labels: Tensor) -> Tensor:
    """A mask. It is drawn again if a class is absent, which has no best bias."""
    while True:
        half = torch.randperm(len(labels)) < len(labels) // 2
        if labels[half].unique().equal(labels.unique()):
            return half


# %% tags=["folded"]
def rankings(
    run: Run, job: Job, some: list[int], classes: Tensor
) -> dict[str, tuple[Tensor, list]]:
    """Each method's scores (Q, N), and its top photos for each query."""
    explainer, model, unseen = fitted(run, job.device)
    queries = [(run.task.load()[1][q][0], int(c)) for q, c in zip(some, classes, strict=True)]
    found, most = {}, max(run.removed)
    for name, order in ORDERS.items():
        job.report(name)
        each = [explainer.explain(x, target=c, order=order, top=most) for x, c in queries]
        if order == "removal":
            scores = [explainer.removal(x, target=c) for x, c in queries]
        else:
            scores = [getattr(e, order) for e in each]
        found[name] = torch.stack(scores).cpu(), [[m.index for m in e.matches] for e in each]
    by_class = LeaveOneOutByClass(model.z, model.dual.beta, model.dual.l2)
    pairs = zip(unseen[some], F.one_hot(classes, model.dual.beta.shape[1]), strict=True)
    others = {"Newton step, by class": torch.stack([by_class.falls(*pair) for pair in pairs])}
    others |= {
        name: make(model, run).scores(unseen[some], classes) for name, make in RIVALS.items()
    }
    return found | {name: (s, s.topk(most).indices.tolist()) for name, s in others.items()}


# %%
def remove_and_refit(run: Run, job: Job) -> list[Row]:
    _, model, unseen = fitted(run, job.device)
    some = spaced(run.queries, len(unseen))
    whole, everyone = model.dual.logits(unseen[some]), torch.arange(len(model.z))
    predicted = torch.arange(len(some)), whole.argmax(1)
    halves = torch.stack([random_half(model.labels) for _ in range(run.halves)])
    outcomes = torch.stack([refitted(model, half, unseen[some])[predicted] for half in halves], 1)

    @cache
    def drops_without(removed: frozenset[int]) -> Tensor:
        kept = ~torch.isin(everyone, torch.tensor([*removed]))
        return (whole - refitted(model, kept, unseen[some]))[predicted]

    rows = []
    for name, (scores, tops) in rankings(run, job, some, predicted[1]).items():
        job.report(f"refits for {name}")
        pairs = zip(scores.double() @ halves.T.double(), outcomes, strict=True)
        rows.append({"method": name, "lds": [round(spearmanr(*pair)[0], 3) for pair in pairs]})
        for count in run.removed:
            each = [drops_without(frozenset(top[:count]))[q] for q, top in enumerate(tops)]
            rows[-1][f"top {count}"] = [round(float(drop), 4) for drop in each]
    return rows


removal = sweep(study, "removal", [Run("removal")], network, remove_and_refit).set_index("method")

# %% tags=["folded"]
FEWEST, MOST = (f"top {count}" for count in Run.removed)
removal_figure, (by_drop, by_halves) = style.subplots(1, 2, size=(10.5, 4.2), sharey=True)
best_first = removal.loc[removal[MOST].map(sum).sort_values(ascending=False).index]
for axes, column, label, title in [
    (by_drop, MOST, "drop in score (logits)", f"Without the {MOST} training photos"),
    (by_halves, "lds", "rank correlation", "Linear datamodeling score"),
]:
    style.dots(axes, best_first[column].map(estimate).to_dict(), label, title)
counts = f"95% intervals over {len(removal.lds.iloc[0])} test photos; {Run.halves} halves."
counts += " Our methods are coloured, and the baselines grey."
show_figure(
    study, removal_figure, "faithfulness_removal", f"{FOOTER} {counts} Further right is better."
)

# %% [markdown]
# The two panels agree. The methods that use the Hessian predict a refit best, and keeping just the
# class's own block loses little. Plain influence, by which Simon et al. rank, does no better than β
# alone. Specific influence is about as good as the nearest neighbours. So use the default ranking
# to see what a score is made of, and `order="removal"` to see what deleting a photo would do.
#
# ### At scale
#
# The whole Hessian of 6,000 photos in 200 classes fits in no ordinary memory. So `removal` inverts
# one class's block when a class is first asked for, and keeps it. We time that on such a set, in a
# process of its own with two threads. Its cost does not depend on what the photos show, so they are
# tinted noise, and a one-layer backbone keeps the set-up short. A real backbone adds its own pass
# to each query.


# %% tags=["folded"]
@dataclass(frozen=True)
class Scale:
    images: int = study.pick(quick=60, standard=6000, paper=6000)
    class_count: int = study.pick(quick=4, standard=200, paper=200)
    dim: int = study.pick(quick=64, standard=8192, paper=8192)
    threads: int = 2
    seed: int = 0


def time_removal(run: Scale, job: Job) -> list[Row]:
    device = job.device

    def work() -> list[Row]:
        torch.manual_seed(run.seed)
        tints, rows = torch.rand(run.class_count, 3, 4, 4).repeat(1, 1, 4, 4), []
        labels = torch.arange(run.images) % run.class_count
        images = 0.5 * tints[labels] + 0.5 * torch.rand(run.images, 3, 16, 16)
        backbone = nn.Sequential(nn.Conv2d(3, 128, 4, stride=4), nn.ReLU())
        net = AlphaNet(backbone, 128, run.class_count, dim=run.dim).to(device)
        explainer = Explainer.fit(net, TensorDataset(images, labels), l2=1e-4, progress=False)
        with added_gigabytes() as added:
            for target, index in product(range(min(5, run.class_count)), range(6)):
                query = partial(explainer.removal, images[index], target=target)
                seconds = milliseconds(query, device) / 1000
                rows.append({"first": index == 0, "seconds": round(seconds, 4)})
        return [row | {"gigabytes": round(added(), 2)} for row in rows]

    return in_new_process(work, run.threads)[0]


scale = sweep(study, "scale", [Scale()], lambda _: "one convolution", time_removal)
firsts, nexts = scale.seconds[scale["first"]], scale.seconds[~scale["first"]]
say(
    f"The first call takes {firsts.iloc[0]:.1f} s, and a call for a new class "
    f"{estimate(firsts[1:])} s. Later calls take {estimate(nexts):.3f} s. The process grows "
    f"by at most {scale.gigabytes.max():.1f} GB."
)

# %% [markdown]
# ## Test 4: find flipped labels
#
# We give a random tenth of the training photos a random other label, cross-validate λ again, and
# ask each method how suspect each label is. For the nearest neighbours, that is the share of ten
# neighbours with another label. For the others, it is the photo's influence on itself. The AUC is
# the chance that a flipped photo is more suspect than a sound one. For our influence that is just
# the photo's β for its own label, since descriptors have unit length; so the row *β alone* stands
# for ours. The table also has the numbers of Test 3.


# %%
def flip_and_find(run: Run, job: Job) -> list[Row]:
    sound = fitted(Run("removal", task=run.task, backbone=run.backbone), job.device)[1]
    count, classes = sound.dual.beta.shape
    flipped = torch.randperm(count) < round(count / 10)
    labels = (sound.labels + flipped * torch.randint(1, classes, (count,))) % classes
    model = sound._replace(labels=labels, dual=fit_dual(sound.z, labels))
    found = {name: make(model, run).suspicion() for name, make in RIVALS.items()}
    return [{"method": name, "auc": roc_auc_score(flipped, each)} for name, each in found.items()]


flip_runs = [Run("flips", seed=seed) for seed in range(study.pick(quick=2, standard=5, paper=5))]
flips = sweep(study, "flips", flip_runs, network, flip_and_find)
auc = flips.pivot(index="seed", columns="method", values="auc")[[*RIVALS]]

# %% tags=["folded"]
by_photo = {
    **{
        f"drop without the {top}": removal[top].map(lambda each: f"{estimate(each):.2f}")
        for top in (FEWEST, MOST)
    },
    "datamodeling score": removal.lds.map(lambda each: f"{estimate(each):.3f}"),
    "flipped labels, AUC": auc.apply(lambda each: f"{estimate(each):.3f}"),
}
photo_table = pd.DataFrame(by_photo).reindex(removal.index).fillna("")
show_table(study, photo_table.rename_axis("ranking"), "faithfulness_photos")

# %% [markdown]
# Random flips are easy: every method but chance finds nearly all of them. β alone, which comes free
# with the fit, is hardly behind the influence function.
#
# ## What to trust
#
# Where a model relies on something conspicuous, the top reason finds it, in the test photo and in
# the training set. We could check that only for marks that we planted. To learn what a change to
# the training set would do, use `removal`, not influence.
#
# Every explanation here covers only the layers after the last feature map. None can say which
# photos shaped the backbone.
#
# ## To try
#
# - Mark 30% of the class in `planted`, and set `retrain`. Do the matches still find a marked photo?
# - Flip labels to the most similar class, as real mistakes do, and set `retrain`. That is a much
#   harder test.
