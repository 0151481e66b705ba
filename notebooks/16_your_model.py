# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Why did my own classifier decide that?
#
# You have a trained model and its training set. `Explainer.fit(model, train_set)` takes both as
# they are, and changes neither. We train an ordinary ResNet in plain PyTorch, explain it, check the
# explanation, and set it beside Grad-CAM and captum on the same decisions.
#
# In short: the logits are the model's own, its training photos account for nearly all of them, and
# the top ones matter more than others of their class. In a ResNet that was trained on planted
# marks, reasons join mark to mark. In a vision transformer they find the mark in the test photo,
# but less often in the training set, and about half of its score has no location.
#
# The figures need the data set and the trained model, which takes about eight minutes on one core
# and is then kept in `data/cache/`. Each sweep prints how long it took to measure.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run

# %%
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import timm
import torch
import torch.nn.functional as F
from captum.attr import LayerGradCam
from captum.influence import TracInCPFast
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchvision.transforms import Normalize

from lab.data.identity import data_digest
from lab.data.planted import KINDS, Planted, other_classes, share_of_class
from lab.data.tasks import Task, spaced
from lab.runs.code import Remembered, digest
from lab.runs.frozen import kept_weights
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row
from lab.show import style
from lab.show.display import say, show_figure, show_table
from lab.show.stats import estimate, proportion
from lab.tools.benchmark import milliseconds
from orderless import Explainer
from orderless.influence import describe_all, fit_dual

study = Study("16_your_model", profile, device, retrain, executor, threads)

# %% [markdown]
# ## An ordinary classifier
#
# Nothing in this section knows about `orderless`. The data set is like an `ImageFolder`: it has a
# `transform`, and the names of its classes and files.


# %%
class Normalized(torch.utils.data.Dataset):
    def __init__(self, photos: Any) -> None:
        self.photos, self.classes, self.names = photos, photos.class_names, photos.names
        self.targets = photos.labels
        self.transform = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.photos[index]
        return self.transform(image), label


# %% [markdown]
# The model is a pretrained ResNet-18, fine-tuned whole for a few epochs. The recipe is a usual one,
# and is not tuned.

# %%
BIRDS = study.pick(quick=Task("drawn", 64), standard=Task("cub-20", 224), paper=Task("cub", 224))


@dataclass(frozen=True)
class Run:
    task: Task = BIRDS
    model: str = "resnet18.a1_in1k"
    lr: float = 1e-3
    epochs: int = study.pick(quick=2, standard=4, paper=15)
    marked: tuple[int, ...] = ()  # the classes that carry each kind of mark
    queries: int = study.pick(quick=2, standard=40, paper=40)
    seed: int = 0


def network(run: Run, classes: int, pretrained: bool = True) -> nn.Module:
    size = {"img_size": run.task.size} if run.model.startswith("vit") else {}
    return timm.create_model(run.model, pretrained, num_classes=classes, **size)


def train(run: Run, train_set: Normalized, device: torch.device) -> nn.Module:
    torch.manual_seed(run.seed)
    model = network(run, len(train_set.classes)).to(device, memory_format=torch.channels_last)
    loader = DataLoader(train_set, batch_size=16, shuffle=True)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    rate = torch.optim.lr_scheduler.OneCycleLR(optimiser, run.lr, run.epochs * len(loader))
    for _ in range(run.epochs):
        for images, labels in loader:
            F.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimiser.step()
            optimiser.zero_grad()
            rate.step()
    return model


# %% [markdown]
# A later test plants marks on some classes' photos. Until then `marked` is empty.


# %%
def training_photos(run: Run) -> Planted:
    photos = run.task.load()[0]
    marks = [
        share_of_class(photos, label, 0.8, kind)
        for label, kind in zip(run.marked, KINDS, strict=False)
    ]
    return Planted(photos, {index: kind for each in marks for index, kind in each.items()})


@Remembered
def trained(run: Run, device: torch.device) -> tuple[nn.Module, Normalized]:
    train_set = Normalized(training_photos(run))
    known_by = run, digest(train, training_photos), data_digest(asdict(run))
    model = network(run, len(train_set.classes), pretrained=False)
    model.load_state_dict(kept_weights(partial(train, run, train_set, device), *known_by))
    return model.to(device).eval(), train_set


# %% [markdown]
# ## One call
#
# The explainer finds the model's last layer and its feature map by following an image through it.
# It takes the names and the true colours from the data set.


# %%
@Remembered
def explainer_of(run: Run, device: torch.device) -> Explainer:
    model, train_set = trained(run, device)
    return Explainer.fit(model, train_set, progress=False)


# %% tags=["photos"]
(model, train_set), test_set = trained(Run(), study.device), Normalized(BIRDS.load()[1])
explainer = explainer_of(Run(), study.device)
right = explainer.predict(test_set) == test_set.targets
say(f"{explainer} The model gets {proportion(right, '.1f')} percent of the test photos right.")

# %% [markdown]
# So as not to pick the prettiest, we take the middle one of the right decisions, and of the wrong
# ones. What is explained is the model's own decision: the logits are its own, and the parts add up.

# %% tags=["photos"]
sides = [side.nonzero().flatten() for side in (right, ~right)]
chosen = [test_set[int(side[len(side) // 2])] for side in sides if len(side)]
explanations = [explainer.explain(image) for image, _ in chosen]
for (image, _), e in zip(chosen, explanations, strict=True):
    assert_close(e.logits, model(image[None].to(study.device))[0].detach(), rtol=0, atol=1e-3)
    assert abs(sum(reason.amount for reason in e.reasons) + e.rest + e.bias - e.score) < 1e-3

FOOTER = (
    f"{BIRDS.describe()}. {Run.model} at {BIRDS.size} pixels, fine-tuned for {Run.epochs} epochs."
)
own_figure, panels = style.explanations(len(chosen))
for panel, e, (_, label) in zip(panels, explanations, chosen, strict=True):
    e.plot(figure=panel, label=label)
show_figure(study, own_figure, "your_model_reasons", FOOTER, photo=True)

# %% [markdown]
# ## Do the training images account for it?
#
# The evidence map comes from the model's own last layer $W$, so it is exact. But a layer trained by
# Adam is no exact sum $\sum_k \beta_k z_k$ over training descriptors, as
# [a refitted one is](07_influence.ipynb). So β approximates it, in two steps:
#
# 1. Refit the layer at the λ whose logits come closest to the model's. That gives β its meaning.
# 2. Correct β towards $W$ by ridge regression, as gently as accounts for the training logits.
#
# What is left over is reported with each explanation, as `leftover`. We measure the share of the
# test logits' variance that each step accounts for, each class about its own mean.


# %%
def account(run: Run, job: Job) -> list[Row]:
    own, unseen = explainer_of(run, job.device), Normalized(run.task.load()[1])
    z = describe_all(own.net.descriptors, unseen, device=job.device).double()
    logits, similarities = z @ own.net.classifier.weight.double().T, z @ own.descriptors.double().T
    left = {
        "the closest refit": logits - similarities @ own.refit_beta,
        "corrected": logits - similarities @ own.beta,
    }
    e = own.explain(unseen[0][0])
    assert abs(e.leftover - left["corrected"][0, e.target]) < 1e-2
    draws = torch.randint(len(z), (1000, len(z)))  # of test photos, for a bootstrap interval

    def r2(rest: Tensor, rows: Any) -> float:
        return float(1 - rest[rows].square().mean(0).sum() / logits[rows].var(0).sum())

    alike = float(np.corrcoef(own.beta.cpu().flatten(), own.refit_beta.cpu().flatten())[0, 1])
    return [
        {"beta": name, "r2": r2(rest, ...), "alike": alike, "l2": own.l2}
        | {"interval": np.quantile([r2(rest, rows) for rows in draws], [0.025, 0.975]).tolist()}
        for name, rest in left.items()
    ]


def measured(name: str, runs: list[Run], measure: Callable[[Run, Job], list[Row]]) -> pd.DataFrame:
    return sweep(study, name, runs, lambda run: f"{name} of {run.model}", measure)


accounted = measured("account", [Run()], account).set_index("beta")
shown_r2 = {
    name: "{:.3f} ({:.3f} to {:.3f})".format(row.r2, *row.interval)
    for name, row in accounted.iterrows()
}
show_table(
    study, pd.DataFrame({"R² of the test logits": shown_r2}).rename_axis("β"), "your_model_account"
)

# %% [markdown]
# A good fit is cheap if β may be anything. So we repeat the removal test of
# [the faithfulness notebook](12_faithfulness.ipynb): take away the top ten training photos, fit the
# last layer again on the model's features, and see how far the score drops. The control takes ten
# random photos of the same class.

# %%
REMOVED = study.pick(quick=2, standard=10, paper=10)


def remove_and_refit(run: Run, job: Job) -> list[Row]:
    own, unseen, rows = explainer_of(run, job.device), Normalized(run.task.load()[1]), []
    known, labels = own.descriptors, own.train_set.targets

    def without(removed: list[int], z: Tensor) -> Tensor:
        kept = ~torch.isin(torch.arange(len(labels)), torch.tensor(removed))
        return fit_dual(
            known[kept], labels[kept], l2=own.l2 * len(labels) / int(kept.sum())
        ).logits(z)[0]

    for index in spaced(run.queries, len(unseen)):
        job.report(f"photo {index}")
        image = unseen[index][0]
        z = describe_all(own.net.descriptors, [unseen[index]], device=job.device)
        each = {
            order: own.explain(image, order=order, top=REMOVED) for order in ("removal", "specific")
        }
        tops = {f"order={order}": [m.index for m in e.matches] for order, e in each.items()}
        target = each["removal"].target
        tops["random"] = (
            (torch.rand(len(labels)) * (labels == target)).topk(REMOVED).indices.tolist()
        )
        before = without([], z)
        rows.append(
            {
                name: round(float((before - without(top, z))[target]), 4)
                for name, top in tops.items()
            }
        )
    return rows


removal = measured("removal", [Run()], remove_and_refit)
drops = {
    name: {
        "drop in score": f"{estimate(removal[name]):.2f}",
        "beyond the control's": f"{estimate(removal[name] - removal.random):+.2f}"
        * (name != "random"),
    }
    for name in ("order=removal", "order=specific", "random")
}
show_table(
    study, pd.DataFrame(drops).T.rename_axis(f"without the top {REMOVED}"), "your_model_removal"
)

# %% [markdown]
# ## Does it find a shortcut that the whole network learned?
#
# We plant a logo, a line of text and a dotted tile, each on 80% of one class's photos, and train on
# those. Then we paste each mark on the other classes' test photos, and explain every decision that
# it turns. The rule is [that of the faithfulness notebook](12_faithfulness.ipynb), and so are the
# classes, on which no setting was chosen.
#
# The second model is a vision transformer with a class token, DINOv2 (Oquab et al.). With its
# attention held fixed, the token is a sum of what each patch handed to it in each block, and of a
# part that has no location: its start, its MLPs, and what it took from itself.


# %%
def plant_and_find(run: Run, job: Job) -> list[Row]:
    own, test, rows = explainer_of(run, job.device), run.task.load()[1], []
    photos, before = own.train_set.photos, own.predict(Normalized(test))
    for target, kind in zip(run.marked, KINDS, strict=False):
        marked = Normalized(Planted(test, other_classes(test, target, kind)))
        rows.append(
            {
                "tried": len(marked.photos.marks),
                "accuracy": (before == test.labels).double().mean().item(),
            }
        )
        for index in (
            ((before != target) & (own.predict(marked) == target)).nonzero().flatten().tolist()
        ):
            job.report(f"{kind}, photo {index}")
            e = own.explain(marked[index][0], target=target)
            held = any(marked.photos.holds(index, reason.box) for reason in e.reasons[:1])
            first = [match for reason in e.reasons[:1] for match in reason.matches[:1]]
            taught = any(photos.holds(match.index, match.train_box) for match in first)
            rows.append(
                {
                    "mark": kind,
                    "this photo": held,
                    "both ends": held and taught,
                    "unlocated": round(e.unlocated / (e.score - e.bias), 3),
                }
            )
    return rows


TWELVE = study.pick(quick=BIRDS, standard=Task("cub-12", 224), paper=Task("cub-12", 224))
RESNET = Run(TWELVE, marked=study.pick(quick=(1,), standard=(1, 5, 9), paper=(1, 5, 9)))
TOKEN_SIZE = study.pick(quick=42, standard=168, paper=224)
DINO = replace(
    RESNET, task=replace(TWELVE, size=TOKEN_SIZE), model="vit_small_patch14_dinov2.lvd142m", lr=5e-5
)
marks = measured("marks", [RESNET, DINO], plant_and_find)


# %%
def found_by(rows: pd.DataFrame) -> dict[str, str]:
    columns = ["mark", "this photo", "both ends", "unlocated"]
    turned = rows.reindex(columns=columns).dropna()
    return {
        "clean accuracy (%)": f"{100 * rows.accuracy.mean():.1f}",
        "turned decisions": f"{len(turned)} of {rows.tried.sum():.0f}",
        "the mark at both ends (%)": proportion(turned["both ends"]),
        "in this photo (%)": proportion(turned["this photo"]),
        **{f"both ends: {k} (%)": proportion(turned[turned.mark == k]["both ends"]) for k in KINDS},
        "of the score, with no location (%)": f"{estimate(100 * turned.unlocated):.0f}",
    }


found = {name: found_by(rows) for name, rows in marks.groupby("model", sort=False)}
show_table(study, pd.DataFrame(found), "your_model_marks")

# %% [markdown]
# ## Beside Grad-CAM and captum
#
# Grad-CAM (Selvaraju et al.) says where the model looked. For a head that ends in a mean, it is our
# evidence map, up to a factor. captum's TracIn (Pruthi et al.) says which training photos pushed
# the same way, here from the final weights' last layer. Neither joins the two.


# %%
def grad_cam(model: nn.Module, image: Tensor, target: int) -> Tensor:
    watched = image[None].to(model.fc.weight).requires_grad_()
    return LayerGradCam(model, model.layer4).attribute(watched, target).detach()[0, 0].cpu()


def proponents(model: nn.Module, train_set: Normalized, images: Tensor, targets: Tensor) -> Tensor:
    """(images, 3). captum runs the model over the whole training set for each call."""
    device, loss = model.fc.weight.device, nn.CrossEntropyLoss(reduction="sum")
    moved = lambda batch: [each.to(device) for each in torch.utils.data.default_collate(batch)]  # noqa: E731
    loader = DataLoader(train_set, batch_size=8, collate_fn=moved)
    traced = TracInCPFast(model, model.fc, loader, ["final"], lambda *_: 1.0, loss)
    return traced.influence((images.to(device), targets.to(device)), k=3).indices.cpu()


# %% tags=["photos"]
targets = torch.tensor([e.target for e in explanations])
theirs = proponents(model, train_set, torch.stack([image for image, _ in chosen]), targets)
rivals_figure, grid = style.subplots(
    len(chosen), 4, size=(10.4, 2.9 * len(chosen) + 0.4), squeeze=False
)
for row, (image, _), e, indices in zip(grid, chosen, explanations, theirs.tolist(), strict=True):
    cam = grad_cam(model, image, e.target)
    assert F.cosine_similarity(cam.flatten(), e.evidence.cpu(), 0) > 0.999
    heat = F.interpolate(cam[None, None], image.shape[1:], mode="bilinear")[0, 0].clamp(min=0)
    style.picture(row[0], e.image.clamp(0, 1))
    style.picture(
        row[0], heat, f"Grad-CAM for\n{e.class_names[e.target]}", cmap="inferno", alpha=0.55
    )
    for axes, index in zip(row[1:], indices, strict=True):
        photo, photo_label = train_set.photos[index]
        style.picture(axes, photo, f"TracIn's proponent:\n{train_set.classes[photo_label]}")
show_figure(
    study, rivals_figure, "your_model_rivals", f"{FOOTER} The same two decisions.", photo=True
)

# %% [markdown]
# What does each cost? We time the set-up once, and then single decisions, with nothing of ours
# cached between them.


# %%
def time_each(run: Run, job: Job) -> list[Row]:
    (net, known), unseen = trained(run, job.device), Normalized(run.task.load()[1])
    made: list[Explainer] = []
    setup = milliseconds(lambda: made.append(Explainer.fit(net, known, progress=False)), job.device)
    calls: dict[str, tuple[int, Callable[[Tensor, int], Any]]] = {
        "one pass of the model": (8, lambda x, _: describe_all(net, [(x, 0)], device=job.device)),
        "Grad-CAM": (8, partial(grad_cam, net)),
        "reasons": (8, lambda x, c: replace(made[0]).explain(x, target=c).reasons),
        "TracIn, captum": (1, lambda x, c: proponents(net, known, x[None], torch.tensor([c]))),
    }
    return [
        {
            "method": name,
            "setup": setup * (name == "reasons"),
            "ms": milliseconds(partial(call, *unseen[k]), job.device),
        }
        for name, (count, call) in calls.items()
        for k in spaced(min(count, run.queries), len(unseen))
    ]


costs = measured("costs", [Run()], time_each).groupby("method", sort=False)
TELLS = {
    "one pass of the model": "the decision",
    "Grad-CAM": "where in this photo",
    "reasons": "where, how much, and which regions of which training photos",
    "TracIn, captum": "which training photos, whole",
}
seconds = (
    costs[["setup", "ms"]]
    .median()
    .div(1000)
    .round(2)
    .set_axis(["set-up (s)", "a decision (s)"], axis=1)
)
show_table(study, seconds.assign(tells=pd.Series(TELLS)), "your_model_costs")

# %% [markdown]
# ## What held

# %%
beyond = estimate(removal["order=specific"] - removal.random)
say(
    f"- **The training images** account for R² = {shown_r2['corrected']} of the test logits, "
    f"against a target of 0.98. β correlates {accounted.alike.iloc[0]:.2f} with the refit's.\n"
    f"- **Removing the default top {REMOVED}** lowers the score by {beyond:+.2f} more than "
    "removing random photos of the class.\n"
    + "".join(
        f"- **{name}:** the first reason and its first match hold the mark in "
        f"{own['the mark at both ends (%)']} percent of the turned decisions.\n"
        for name, own in found.items()
    )
)

# %% [markdown]
# The target for the ResNet's marks is 90%. All of this is about the last layer: a match says that a
# training region looks alike to the trained model, not that it shaped the backbone.
#
# ## To try
#
# - In a new cell, set `image, label = chosen[-1]`, the wrong decision. Then ask why its true class
#   lost, with `explainer.explain(image, versus=label)`.
# - Pass your own model and `ImageFolder` to `Explainer.fit`.
#   [The manual](../docs/your-model.md) lists the heads and data sets that it reads.
