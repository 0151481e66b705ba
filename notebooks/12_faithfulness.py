# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Are the explanations true?
#
# Simon et al. show pictures of influential training regions, but never test them. Here are four
# tests with an answer that we can check: remove training photos, hide test regions, flip labels,
# and plant a shortcut. Simple baselines and captum's methods take the same tests, on the same
# model.
#
# In short: in part. The ranking finds flipped labels well, and hiding the regions that γ names
# lowers the logit more than hiding Grad-CAM's. But contribution predicts removal worse than
# influence functions do, and about as well as nearest neighbours, so we add a Newton step as a
# second score. And the top match seldom shows a planted mark, although the evidence summed over all
# training photos mostly does.
#
# With the stored results this notebook redraws in seconds, but for one figure that needs the data
# set. Measuring everything again takes about half an hour on one core; each sweep prints its own
# time.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run

# %%
import copy
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from captum.attr import LayerGradCam
from captum.influence import TracInCPFast
from captum.influence._core.arnoldi_influence_function import ArnoldiInfluenceFunction
from matplotlib.axes import Axes
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from orderless import AlphaNet, Explainer
from orderless.influence import (
    Cells,
    DualClassifier,
    LeaveOneOut,
    describe_all,
    fit_dual,
    strongest_group,
)
from orderless.lab.data.tasks import Task
from orderless.lab.runs.code import Remembered
from orderless.lab.runs.frozen import CHANNELS, FrozenBackbone
from orderless.lab.runs.study import Study
from orderless.lab.runs.sweep import sweep
from orderless.lab.runs.training import Job, Row
from orderless.lab.show import style
from orderless.lab.show.display import say, show_figure, show_table
from orderless.lab.show.stats import Estimate, direction, estimate, proportion

study = Study("12_faithfulness", profile, device, retrain, executor, threads)

# %% [markdown]
# ## One model for all
#
# A frozen backbone, α=1.5 and a last layer with a cross-validated λ. Only that layer has seen the
# training photos, so every method can be given the whole truth about it. We write the descriptors
# in an orthonormal basis of their own span. That changes no logit and no gradient's inner product,
# and spares the other methods most of their work.

# %%
BIRDS = study.pick(
    quick=Task("drawn", 128), standard=Task("cub-20", 448), paper=Task("cub-20", 448)
)
RESNET = "resnet18.a1_in1k"


@dataclass(frozen=True)
class Run:
    test: str
    seed: int = 0
    task: Task = BIRDS
    backbone: str = study.pick(quick=RESNET, standard=RESNET, paper="vgg16.tv_in1k")
    queries: int = study.pick(quick=4, standard=60, paper=60)
    removed: tuple[int, ...] = study.pick(quick=(1, 2), standard=(1, 3, 10), paper=(1, 3, 10))
    halves: int = study.pick(quick=8, standard=100, paper=100)
    hidden: tuple[float, ...] = (0.05, 0.1, 0.2)
    directions: int = study.pick(quick=10, standard=400, paper=400)  # of the Hessian, in captum


def network(run: Run, classes: int = 2) -> AlphaNet:
    backbone = FrozenBackbone(run.backbone, mixed=True)
    return AlphaNet(backbone, CHANNELS[run.backbone], classes, learn=False, dim=8192)


def described(net: AlphaNet, photos: Any) -> Tensor:
    return describe_all(net.descriptors, photos, device=net.classifier.bias.device).cpu()


# %%
class Model(NamedTuple):
    basis: Tensor  # (8192, N): `descriptors @ basis` are coordinates
    z: Tensor  # the training photos', (N, N)
    labels: Tensor
    dual: DualClassifier

    @property
    def penalty(self) -> float:
        """λN, which weighs ‖W‖² against the summed loss. Refits keep it."""
        return self.dual.l2 * len(self.z)


def model_of(descriptors: Tensor, labels: Tensor, l2: float | None = None) -> Model:
    basis = torch.linalg.svd(descriptors.double(), full_matrices=False).Vh.T
    z = descriptors.double() @ basis
    return Model(basis, z, labels, fit_dual(z, labels, l2=l2))


@Remembered
def fitted(task: Task, backbone: str, device: torch.device) -> tuple[Model, Tensor, Tensor]:
    """The model, the test photos' coordinates, and the class that it decides for each."""
    photos, test = task.load()
    with torch.random.fork_rng(devices=[]):  # or a run would depend on what is already cached
        net = network(Run("", backbone=backbone)).to(device)
    model = model_of(described(net, photos), photos.labels)
    unseen = described(net, test).double() @ model.basis
    return model, unseen, model.dual.logits(unseen).argmax(1)


def spaced(count: int, total: int) -> list[int]:
    return np.unique(np.linspace(0, total - 1, count).astype(int)).tolist()


# %% [markdown]
# ## Two different questions
#
# Our influence, $\beta_{kc} \langle z_k, \tilde z \rangle$, is training photo $k$'s
# **contribution** to the logit as it stands. It does not say what **removing** the photo would do.
# After a refit the other photos take over its work: a photo with a twin may contribute much, and
# not be missed.
#
# Removal can be estimated too. Let $r_k$ be the photo's one-hot label minus its probabilities
# $p_k$, $J_k$ the Jacobian of its logits, and $H$ the Hessian of the whole objective. Without the
# photo, the gradient at the old optimum is $J_k^\top r_k$, and the Hessian loses $J_k^\top
# \Lambda_k J_k$, where $\Lambda_k = \text{diag}(p_k) - p_k p_k^\top$. One Newton step, with
# Woodbury's identity, lowers the test logits by
#
# $$\tilde J H^{-1} J_k^\top \, \big(I - \Lambda_k J_k H^{-1} J_k^\top\big)^{-1} r_k.$$
#
# Drop the bracket, and this is the influence function of Koh and Liang. In the dual form $H^{-1}$
# costs one $N \times N$ factorisation per class. `LeaveOneOut` does that, and
# `explain(image, order="removal")` ranks by it.
#
# ## The methods
#
# Each method scores every training photo for a query and a class. Each also says how suspect a
# training photo's label is, mostly by the photo's influence on itself.


# %%
class Method(NamedTuple):
    scores: Callable[[Tensor, Tensor], Tensor]  # queries (Q, N) and classes (Q,) -> (Q, N)
    suspicion: Callable[[], Tensor]  # (N,)


def contribution(model: Model, run: Run, specific: bool) -> Method:
    def scores(queries: Tensor, classes: Tensor) -> Tensor:
        z = model.z - specific * model.z.mean(0)
        return model.dual.beta.T[classes] * (queries @ z.T)

    return Method(scores, lambda: scores(model.z, model.labels).diagonal())


def newton(model: Model, run: Run, first_order: bool) -> Method:
    without = LeaveOneOut(model.z, model.labels, model.dual.beta, model.dual.l2)
    one_hot = torch.eye(model.dual.beta.shape[1])

    def scores(queries: Tensor, classes: Tensor) -> Tensor:
        pairs = zip(queries, one_hot[classes], strict=True)
        return torch.stack([without.falls(*pair, first_order=first_order) for pair in pairs])

    return Method(scores, lambda: scores(model.z, model.labels).diagonal())


# %% [markdown]
# Three baselines need no theory. Chance gets a fair start: it draws from the class in question. The
# nearest neighbours are that class's photos, by their similarity to the query above the mean; a
# label is suspect if the photo's ten neighbours have another. β alone ignores the query.


# %%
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
# captum measures influence on a test loss, so we hand it minus the logit. Its TracIn (Pruthi et
# al.) sums gradient products along a training run. Our layer is solved outright, so we give it five
# checkpoints of a gradient descent on the same objective, and then the optimum. Its influence
# function inverts the Hessian in the top directions that an Arnoldi iteration finds. We allow 400,
# eight times its default.


# %%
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


# %%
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


# %%
METHODS = {
    "specific influence": partial(contribution, specific=True),
    "influence": partial(contribution, specific=False),
    "Newton step": partial(newton, first_order=False),
    "influence function, exact": partial(newton, first_order=True),
    "influence function, captum": arnoldi,
    "TracIn, captum": tracin,
    "nearest neighbours": neighbours,
    "β alone": beta_alone,
    "random": chance,
}
FOOTER = f"{BIRDS.describe()}. Frozen {Run.backbone} at {BIRDS.size} pixels, α=1.5."

# %% [markdown]
# ## Test 1: remove photos, and refit
#
# For evenly spaced test photos, we remove each method's top training photos, fit the last layer
# again, and measure how far the decided class's logit falls.
#
# That tests the top of a ranking. The **linear datamodeling score** (Park et al.) tests all of it.
# We refit on random halves of the training set. If a method is right, the sum of its scores over a
# half predicts that half's logit. The score is the rank correlation between the two.


# %%
def refitted(model: Model, kept: Tensor, queries: Tensor) -> Tensor:
    """Logits (Q, classes) after fitting on the `kept` photos."""
    l2 = model.penalty / int(kept.sum())
    return fit_dual(model.z[kept], model.labels[kept], l2=l2).logits(queries)


def top_photos(name: str, model: Model, scores: Tensor, classes: Tensor, count: int) -> Tensor:
    """(Q, count). Like `explain`, our own rankings list only the photos that raise the logit."""
    if name in ("specific influence", "influence", "Newton step"):
        scores = scores.masked_fill(model.dual.beta.T[classes] <= 0, -torch.inf)
    return scores.topk(count).indices


def random_half(labels: Tensor) -> Tensor:
    """A mask. It is drawn again if a class is absent, which has no best bias."""
    while True:
        half = torch.randperm(len(labels)) < len(labels) // 2
        if labels[half].unique().equal(labels.unique()):
            return half


# %%
def remove_and_refit(run: Run, job: Job) -> list[Row]:
    model, unseen, decided = fitted(run.task, run.backbone, job.device)
    everyone, whole = torch.arange(len(model.z)), model.dual.logits(unseen)
    halves = torch.stack([random_half(model.labels) for _ in range(run.halves)])
    outcomes = torch.stack([refitted(model, half, unseen) for half in halves], 2)
    outcomes = outcomes[range(len(unseen)), decided]  # (query, half)

    @cache
    def falls_without(removed: frozenset[int]) -> Tensor:
        return whole - refitted(model, ~torch.isin(everyone, torch.tensor([*removed])), unseen)

    rows = []
    for name, prepare in METHODS.items():
        job.report(name)
        scores = prepare(model, run).scores(unseen, decided).double()
        pairs = zip(scores @ halves.T.double(), outcomes, strict=True)
        rows.append({"method": name, "lds": [round(spearmanr(*pair)[0], 3) for pair in pairs]})
        for count in run.removed:
            tops = top_photos(name, model, scores, decided, count).tolist()
            some = spaced(run.queries, len(unseen))
            falls = [falls_without(frozenset(tops[q]))[q, decided[q]] for q in some]
            rows[-1][f"top {count}"] = [round(float(fall), 4) for fall in falls]
    right = decided == run.task.load()[1].labels
    return [row | {"l2": model.dual.l2, "accuracy": right.double().mean().item()} for row in rows]


removal = sweep(study, "removal", [Run("removal")], network, remove_and_refit).set_index("method")
say(f"The model has λ={removal.l2.iloc[0]:g}, and {removal.accuracy.iloc[0]:.1%} test accuracy.")


# %%
def dots(axes: Axes, points: dict[str, Estimate], label: str, title: str) -> None:
    """A row for each method, with its 95% interval."""
    for name, point in reversed(points.items()):
        axes.errorbar(point.mean, name, xerr=point.margin, fmt="o", color=style.colour(name))
    axes.set(xlabel=label, title=title)


FEWEST, MOST = (f"top {count}" for count in (Run.removed[0], Run.removed[-1]))
removal_figure, panels = style.subplots(1, 3, size=(12, 4.1), sharey=True)
for axes, top in zip(panels, (FEWEST, MOST), strict=False):
    dots(axes, removal[top].map(estimate).to_dict(), "fall in the logit", f"Without the {top}")
dots(panels[2], removal.lds.map(estimate).to_dict(), "rank correlation", "Linear datamodeling")
counts = (
    f"95% intervals over {len(removal[MOST].iloc[0])} test photos; on the right over all "
    f"{len(removal.lds.iloc[0])}, with {Run.halves} halves. Further right is better."
)
show_figure(study, removal_figure, "faithfulness_removal", f"{FOOTER} {counts}")

# %% [markdown]
# ## Test 2: hide test regions
#
# Now the other end of a match. We rank the test photo's locations, paint the top ones grey, and run
# the photo through the whole network again.
#
# Exact γ and Eq. 4 each come in two forms: summed over all training photos, and over the five that
# the picture shows. Eq. 4's sum is $u_j^\top (\sum_k \beta_k A_k) \, y_j$, where $A_k$ is a
# training photo's pooled matrix. Grad-CAM (Selvaraju et al.) is captum's, on the backbone's last
# map.


# %%
class Head(nn.Module):
    """From the feature map to the logits, with a layer for Grad-CAM to watch."""

    def __init__(self, net: AlphaNet) -> None:
        super().__init__()
        self.net, self.map = net, nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return self.net.classify(self.net.describe(self.map(features)))


# %%
def location_rankings(explainer: Explainer) -> dict[str, Callable[[Tensor, int], Tensor]]:
    """Functions from an image and a class to a score for each location."""
    net, head = explainer.net, Head(explainer.net)

    def factors(image: Tensor) -> tuple[Tensor, Tensor]:
        return tuple(each[0] for each in net.pool.factors(features(image)))

    def features(image: Tensor) -> Tensor:
        return net.features(image[None].to(net.classifier.bias))[0]

    pooled = torch.stack([u.T @ y for u, y in (factors(x) for x, _ in explainer.train_set)])
    weighted = torch.einsum("kc,kab->cab", explainer.beta.float(), pooled)

    def eq_4(image: Tensor, target: int) -> Tensor:
        u, y = factors(image)
        return (u @ weighted[target] * y).sum(1)

    def pictured(image: Tensor, target: int, exact: bool) -> Tensor:
        matches = explainer.explain(image, target=target, exact=exact).matches
        return sum(match.totals.test for match in matches)

    def grad_cam(image: Tensor, target: int) -> Tensor:
        watched = features(image).requires_grad_()
        return LayerGradCam(head, head.map).attribute(watched, target).detach().flatten()

    return {
        "exact γ": lambda image, target: explainer.evidence(image, target=target),
        "exact γ, five photos": partial(pictured, exact=True),
        "Eq. 4": eq_4,
        "Eq. 4, five photos": partial(pictured, exact=False),
        "Grad-CAM": grad_cam,
        "feature norm": lambda image, _: features(image).norm(dim=1).flatten(),
        "random": lambda image, _: torch.rand(features(image)[0, 0].numel()),
    }


# %%
def explainer_of(run: Run, device: torch.device, photos: Any, l2: float) -> Explainer:
    names = run.task.load()[0].class_names
    net = network(run, len(names)).to(device)
    return Explainer.fit(net, photos, l2=l2, class_names=names, progress=False)


def greyed(image: Tensor, locations: Tensor, cells: Cells) -> Tensor:
    chosen = torch.zeros(len(cells.boxes)).index_fill(0, locations.cpu(), 1)
    return image.masked_fill(cells.spread(chosen) > 0, 0.5)


def hide_and_rerun(run: Run, job: Job) -> list[Row]:
    (photos, test), rows = run.task.load(), []
    l2 = fitted(run.task, run.backbone, job.device)[0].dual.l2
    explainer = explainer_of(run, job.device, photos, l2)
    rankings, uncached = location_rankings(explainer), copy.deepcopy(explainer.net)
    uncached.backbone.keep = False
    for index in spaced(run.queries, len(test)):
        job.report(f"photo {index}")
        e = explainer.explain(test[index][0], top=0)
        for name, ranking in rankings.items():
            order = ranking(e.image, e.target).argsort(descending=True)
            tops = [order[: max(1, round(part * len(order)))] for part in run.hidden]
            images = torch.stack([greyed(e.image, top, e.cells) for top in tops])
            after = uncached(images.to(job.device))[:, e.target].tolist()
            rows.append({"method": name, "falls": [round(e.score - each, 3) for each in after]})
    return rows


hiding = sweep(study, "hiding", [Run("hiding")], network, hide_and_rerun)
hidden_falls = {name: np.stack(own.falls) for name, own in hiding.groupby("method", sort=False)}

# %%
hiding_figure, panels = style.subplots(1, len(Run.hidden), size=(12, 3.7), sharey=True)
for column, (axes, part) in enumerate(zip(panels, Run.hidden, strict=True)):
    points = {name: estimate(falls[:, column]) for name, falls in hidden_falls.items()}
    dots(axes, points, "fall in the logit", f"The top {part:.0%} hidden")
counts = f"95% intervals over {len(hidden_falls['random'])} test photos. Further right is better."
show_figure(study, hiding_figure, "faithfulness_hiding", f"{FOOTER} {counts}")

# %% [markdown]
# ## Test 3: find flipped labels
#
# We give a random tenth of the training photos a random other label, cross-validate λ again, and
# ask each method for its suspects. The AUC is the chance that a flipped photo is more suspect than
# a sound one. Our descriptors have unit length, so a photo's influence on itself is just its β.


# %%
def flip_and_find(run: Run, job: Job) -> list[Row]:
    sound = fitted(run.task, run.backbone, job.device)[0]
    count, classes = sound.dual.beta.shape
    flipped = torch.randperm(count) < round(count / 10)
    labels = (sound.labels + flipped * torch.randint(1, classes, (count,))) % classes
    model = sound._replace(labels=labels, dual=fit_dual(sound.z, labels))
    found = {name: prepare(model, run).suspicion() for name, prepare in METHODS.items()}
    return [{"method": name, "auc": roc_auc_score(flipped, each)} for name, each in found.items()]


flip_runs = [Run("flips", seed) for seed in range(study.pick(quick=2, standard=5, paper=5))]
flips = sweep(study, "flips", flip_runs, network, flip_and_find)
auc = flips.pivot(index="seed", columns="method", values="auc")[[*METHODS]]

# %% [markdown]
# ## Test 4: find a planted shortcut
#
# We paste a small dotted mark, at a random place, on every training photo of one class, and fit
# again. Then we paste it on test photos of the other classes. Where that turns the decision into
# the marked class, we know why. A true explanation shows a marked training photo, with a box on the
# mark at both ends.
#
# The birds already tell the classes apart, so the model leans on a mark only a little. A chequered
# one turned 2 of 451 decisions, too few to judge. Of five patterns, the dots raised the marked
# class's logit most on held-out training photos; we did not look at their explanations. And we try
# the test photos that are closest to turning.


# %%
class Marked:
    """Photos, on some of which lies the mark. It is a seventh of their side."""

    def __init__(self, photos: Any, marked: Tensor) -> None:
        self.photos, self.marked, self.side = photos, marked, photos.size // 7
        places = torch.Generator().manual_seed(len(photos))
        self.corners = torch.randint(photos.size - self.side, (len(photos), 2), generator=places)

    def __len__(self) -> int:
        return len(self.photos)

    def mask(self, index: int) -> Tensor:
        (x, y), mask = self.corners[index], torch.zeros(self.photos.size, self.photos.size)
        mask[y : y + self.side, x : x + self.side] = float(self.marked[index])
        return mask.bool()

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.photos[index]
        off_centre = 4 * (torch.arange(self.side) + 0.5) / self.side % 1 - 0.5
        dots = torch.hypot(off_centre[:, None], off_centre) < 0.35
        mark = torch.stack([dots, dots, ~dots]).float()  # yellow on blue
        return image.masked_scatter(self.mask(index), mark), label

    def hit(self, index: int, box: tuple[float, ...]) -> bool:
        """Does a box, from 0 to 1, hold the centre of a mark?"""
        x, y = (self.corners[index] + self.side / 2) / self.photos.size
        return bool(self.marked[index] and box[0] <= x <= box[2] and box[1] <= y <= box[3])


def planted(run: Run) -> tuple[Marked, Marked, int]:
    """The training and test sets, and the marked class: the seed's, of evenly spaced ones."""
    photos, test = run.task.load()
    target = spaced(MARKED_CLASSES, len(photos.class_names))[run.seed]
    return Marked(photos, photos.labels == target), Marked(test, test.labels != target), target


MARKED_CLASSES = study.pick(quick=1, standard=4, paper=4)

# %% [markdown]
# The other methods rank whole photos and have no regions. So every method picks its top photo, and
# γ finds the match in it. Any photo of the class has the mark, so even chance picks a marked one:
# this is mainly a test of the regions. A box is larger than the mark, so we also apply a strict
# rule: the two cells of the strongest pair must themselves overlap the marks.


# %%
def plant_and_find(run: Run, job: Job) -> list[Row]:
    photos, test, target = planted(run)
    sound = fitted(run.task, run.backbone, job.device)[0]
    net = network(run).to(job.device)
    model = model_of(described(net, photos), sound.labels, sound.dual.l2)
    before = model.dual.logits(described(net, test.photos).double() @ model.basis)
    behind = before.amax(1) - before[:, target]
    closest = [q for q in behind.argsort().tolist() if test.marked[q] and behind[q] > 0]
    tried = closest[: 2 * run.queries]
    queries = described(net, [test[q] for q in tried]).double() @ model.basis
    turned = model.dual.logits(queries).argmax(1) == target
    classes = torch.full((len(tried),), target)
    scores = {name: each(model, run).scores(queries, classes) for name, each in METHODS.items()}
    tops = {name: top_photos(name, model, each, classes, 1) for name, each in scores.items()}

    @cache
    def regions(of: Marked, index: int) -> tuple[Any, Cells]:
        _, terms, edges = net.eval().split(of[index][0].to(job.device))
        return terms, Cells(edges, (run.task.size,) * 2)

    def judged(k: int, q: int, exact: bool) -> Row:
        ends = [(photos, k), (test, q)]
        (train, cells), (own, _) = (regions(*end) for end in ends)
        kernel = train.kernel(own) if exact else train.raw_kernel(own)
        group = strongest_group(kernel.cpu(), cells.unit_boxes, cells.unit_boxes)
        covered = [cells.coverage(of.mask(n)[None]) for of, n in ends]
        return {
            "marked photo": bool(photos.marked[k]),
            "boxes": photos.hit(k, group.train_box) and test.hit(q, group.test_box),
            "cells": bool(covered[0][0, group.pair[0]] * covered[1][0, group.pair[1]] > 0),
        }

    ways = [(name, name, True) for name in METHODS] + [("Eq. 4", "specific influence", False)]
    return [{"tried": len(tried), "method": None}] + [
        {"method": name, "photo": tried[n], **judged(int(tops[ranking][n]), tried[n], exact)}
        for n in turned.nonzero().flatten().tolist()
        for name, ranking, exact in ways
    ]


# %%
mark_runs = [Run("mark", seed) for seed in range(MARKED_CLASSES)]
marks = sweep(study, "marks", mark_runs, network, plant_and_find)
RULES = ["marked photo", "boxes", "cells"]
marks = marks.reindex(columns=marks.columns.union(["photo", *RULES]))
turned = marks[marks.method == "specific influence"]
say(f"The mark turns {len(turned)} of {marks.tried.sum():.0f} decisions into the marked class.")

# %% tags=["photos"]
if len(turned):
    example = turned.iloc[len(turned) // 2]
    marked_photos, marked_test, marked_class = planted(mark_runs[example.seed])
    caught = explainer_of(Run("mark"), study.device, marked_photos, removal.l2.iloc[0])
    e = caught.explain(marked_test[int(example.photo)][0], target=marked_class)
    mark_figure, panel = style.subfigures(1, 1, size=(6.6, 7.9))
    e.plot(figure=panel)
    which = "The middle one of the decisions that the mark turned."
    show_figure(study, mark_figure, "faithfulness_mark", f"{FOOTER} {which}", photo=True)

# %%
found = {
    name: {f"{rule} (%)": proportion(marks[marks.method == name][rule]) for rule in RULES}
    for name in [*METHODS, "Eq. 4"]
}
show_table(study, pd.DataFrame(found).T.rename_axis("top match"), "faithfulness_marks")

# %% [markdown]
# The row for Eq. 4 has the top photo by specific influence, and that formula's regions. The
# intervals are Wilson's, over the turned decisions.
#
# We added one more measurement after seeing that table. A single photo's strongest pair may be
# something that all birds share, such as a head, which other classes' photos cancel. If so, the
# mark should stand out once γ is summed over the whole training set, as `evidence` does.


# %%
def look_further(run: Run, job: Job) -> list[Row]:
    (photos, test, target), rows = planted(run), []
    explainer = explainer_of(run, job.device, photos, removal.l2.iloc[0])
    for q in turned[turned.seed == run.seed].photo.astype(int):
        e = explainer.explain(test[q][0], target=target)
        both_ends = [
            photos.hit(m.index, np.divide(m.train_box, run.task.size))
            and test.hit(q, np.divide(m.test_box, run.task.size))
            for m in e.matches
        ]
        covered = e.cells.coverage(test.mask(q)[None])[0]
        peak = int(explainer.evidence(e.image, target=target).argmax())
        rows.append({"any": any(both_ends), "peak": bool(covered[peak] > 0)})
    return rows


further_runs = [Run("further", run.seed) for run in mark_runs]
further = sweep(study, "further", further_runs, network, look_further)
say(
    f"One of the five matches has the mark at both ends in {proportion(further.get('any', []))} "
    "percent of the turned decisions. The test location with the most summed evidence overlaps "
    f"the mark in {proportion(further.get('peak', []))} percent."
)

# %% [markdown]
# ## What it costs
#
# We time each method's set-up, and then single queries from the descriptor to all scores. The
# backbone's pass is the same for all, and is left out. The location rankings start from a stored
# feature map.


# %%
def timed(action: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return action(), 1000 * (time.perf_counter() - start)


def time_queries(run: Run, job: Job) -> list[Row]:
    (model, unseen, decided), rows = fitted(run.task, run.backbone, job.device), []
    photos, test = run.task.load()
    some = spaced(run.queries // 4, len(unseen))
    for name, prepare in METHODS.items():
        method, setup = timed(partial(prepare, model, run))
        ms = [timed(partial(method.scores, unseen[[q]], decided[[q]]))[1] for q in some]
        rows.append({"ranks": "photos", "method": name, "setup": setup / 1000, "ms": np.median(ms)})
    rankings = location_rankings(explainer_of(run, job.device, photos, model.dual.l2))
    for name, ranking in rankings.items():
        ms = [timed(partial(ranking, test[q][0], int(decided[q])))[1] for q in some]
        rows.append({"ranks": "locations", "method": name, "ms": np.median(ms)})
    return rows


timings = sweep(study, "timing", [Run("timing")], network, time_queries)
cost = timings.set_index(["ranks", "method"])

# %% [markdown]
# ## All in two tables

# %%
by_photo = {
    **{
        f"fall, top {n}": removal[f"top {n}"].map(lambda each: f"{estimate(each):.2f}")
        for n in Run.removed
    },
    "datamodeling": removal.lds.map(lambda each: f"{estimate(each):.3f}"),
    "flips, AUC": auc.apply(lambda each: f"{estimate(each):.3f}"),
    "set-up (s)": cost.setup["photos"].round(1),
    "query (ms)": cost.ms["photos"].round(2),
}
show_table(study, pd.DataFrame(by_photo).rename_axis("training photos"), "faithfulness_photos")

# %%
by_location = {
    name: {f"fall, {part:.0%}": f"{estimate(falls[:, n]):.2f}" for n, part in enumerate(Run.hidden)}
    | {"query (ms)": round(cost.ms["locations", name], 1)}
    for name, falls in hidden_falls.items()
}
show_table(study, pd.DataFrame(by_location).T.rename_axis("locations"), "faithfulness_locations")

# %% [markdown]
# ## What held, and where we lose
#
# One method beats another if the 95% interval of their paired difference lies wholly above zero.


# %%
def standing(values: dict[str, Any], ours: str) -> str:
    sides = {"lower": "loses to", "higher": "beats"}
    groups: dict[str, list[str]] = {"loses to": [], "is level with": [], "beats": []}
    for name in [name for name in values if name != ours]:
        side = direction(estimate(np.subtract(values[ours], values[name])))
        groups[sides.get(side, "is level with")].append(f"*{name}*")
    return f"*{ours}* " + "; ".join(f"{k} {', '.join(v)}" for k, v in groups.items() if v) + "."


OURS = "specific influence"
tenth = {name: falls[:, 1] for name, falls in hidden_falls.items()}
say(
    f"- **Removing the {MOST}:** {standing(removal[MOST].to_dict(), OURS)}\n"
    f"- **And by the second score:** {standing(removal[MOST].to_dict(), 'Newton step')}\n"
    f"- **Datamodeling:** {standing(removal.lds.to_dict(), OURS)}\n"
    f"- **Hiding {Run.hidden[1]:.0%} of the photo:** {standing(tenth, 'exact γ')}\n"
    f"- **Flipped labels,** with an AUC of {estimate(auc.influence):.3f} where we aimed for 0.95: "
    f"{standing(auc.to_dict('list'), 'influence')}\n"
    f"- **The mark:** the top match has a box on it at both ends in {found[OURS]['boxes (%)']} "
    "percent of the turned decisions, where we aimed for 90. The summed evidence peaks on it in "
    f"{proportion(further.get('peak', []))} percent."
)

# %% [markdown]
# All of this is about the last layer. No method here can say which photos shaped the backbone.
#
# ## To try
#
# - Make the mark smaller or fainter in `Marked`, and set `retrain`. When does it stop being found?
# - Flip labels to the most similar class, as real mistakes do, and set `retrain`. That is a much
#   harder test.
