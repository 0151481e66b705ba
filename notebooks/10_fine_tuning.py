# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Does a learned α beat bilinear pooling after fine-tuning?
#
# [α-pooling](05_alpha_pooling.ipynb) has an exponent α, and at α=2 it is bilinear pooling. Its
# promise is that α need not be chosen: the network learns it along with its weights. In their Table
# 1, Simon et al. fine-tune a VGG16 that way, and beat bilinear pooling by just over a point on
# birds and on aircraft. We repeat their recipe, but on **20 classes of each set, and tuning only
# the last three convolutions**. Then we see how near a frozen network comes to their 86.0% on the
# Stanford 40 actions.
#
# In short: learning α gains nothing in runs as short as ours. From 2 it hardly moves, and so ends
# level with bilinear pooling. From 1.5 it climbs less than halfway to 2. From 1 it stays near 1,
# and loses five or six points. Fine-tuning itself clearly helps on aircraft, but little on our
# birds. On Stanford 40, a frozen VGG16 falls well short of the paper's figure, and a frozen
# ResNet-50 two to three points short.
#
# With the stored results this notebook redraws in seconds, and needs no data. [How to read these
# notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
executor = "in-process"  # or "local" or "slurm", through submitit
threads = 1  # per run
seeds = None  # on birds; None: the profile's number
epochs = None  # of the whole network; None: the profile's number

# %% tags=["folded"]
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import Tensor

from lab.data.in_memory import some_of_each
from lab.data.tasks import Task
from lab.runs.frozen import CHANNELS, FrozenBackbone, by_each_head, trainable
from lab.runs.outcomes import pack, unpack
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row, mixed_precision
from lab.runs.two_step import Recipe, TwoSteps
from lab.show import style
from lab.show.claims import Claims, Setting
from lab.show.display import say, show_figure, show_paper_runs, show_table
from lab.show.stats import Estimate, crossed, estimate
from orderless import AlphaNet, AlphaPool, param_groups
from orderless.alpha import MeanPool
from orderless.influence import describe_all, fit_dual

knobs = {"seeds": seeds, "epochs": epochs}
study = Study("10_fine_tuning", profile, device, retrain, executor, threads, **knobs)

# %% [markdown]
# ## What it means to learn α
#
# Write $y_a$ for channel $a$'s value at a location. α-pooling averages $y_a^{\alpha - 1} \, y_b$
# over the map, for each pair of channels $a$ and $b$. That is differentiable in α, so α is a
# parameter like any other. At α=2 the pool is exactly the mean outer product:

# %%
feature_map = torch.tensor([[[4.0, 1.0, 1.0], [0.5, 2.0, 1.0]]])  # (batch, channels, locations)
toy_pool = AlphaPool(alpha=2.0, eps=0)
assert torch.allclose(toy_pool(feature_map), (feature_map @ feature_map.mT / 3).flatten(1))

# %% [markdown]
# Suppose that the loss wants the first channel to stand out more. Its largest value is 4, so a
# higher power helps, and a step of gradient descent raises α.

# %%
toy_optimiser = torch.optim.SGD(param_groups(toy_pool, lr=1e-3, weight_decay=0))
F.cross_entropy(toy_pool(feature_map), torch.tensor([0])).backward()
toy_optimiser.step()
assert toy_pool.alpha > 2
toy_pool.alpha.detach()

# %% [markdown]
# So a network that starts at α=2 *is* a bilinear network at first. It can end up better only if α
# travels, and we will watch whether it does.

# %% [markdown]
# ## The network
#
# The paper runs VGG16 on each photo at two sizes, 560 and 224 pixels, and pools the locations of
# both together. A random *sketch* compresses the pooled matrix to 8,192 entries. A signed square
# root, L2 normalisation and a linear layer follow. We call all that the **head**, and compare
# three: α-pooling, bilinear pooling with α held at 2, and on Stanford 40 a plain mean with the same
# root and normalisation.

# %%
TASKS = study.pick(
    quick={"birds": Task("drawn", 64), "aircraft": Task("drawn-belly", 64)},
    standard={"birds": Task("cub-20", 560), "aircraft": Task("aircraft-20", 560)},
    paper={
        "birds": Task("cub", 560),
        **{name: Task(name, 560) for name in ("aircraft", "actions")},
    },
)
RESNET, VGG = "resnet18.a1_in1k", "vgg16.tv_in1k"
HEADS = ["normalised mean", "bilinear", "α-pooling"]


@dataclass(frozen=True)
class Run:
    name: str
    task: Task
    method: str = "α-pooling"
    start: float = 2.0  # of α, where it is learned
    seed: int = 0
    backbone: str = study.pick(quick=RESNET, standard=VGG, paper=VGG)
    scales: tuple[float, ...] = (1.0, 0.4)
    norm: str = "root-after-sketch"
    recipe: Recipe | None = None  # None: the backbone stays frozen


def network(run: Run, classes: int = 2) -> AlphaNet:
    """The run's head on a frozen backbone."""
    heads = {
        "mean": {"alpha": None},
        "normalised mean": {"pool": MeanPool()},
        "bilinear": {"alpha": 2.0, "dim": 8192, "learn": False},
        "α-pooling": {"alpha": run.start, "dim": 8192},
    }
    return AlphaNet(
        FrozenBackbone(run.backbone, mixed=True, keep=False),
        CHANNELS[run.backbone],
        classes,
        scales=run.scales,
        norm=run.norm,
        seed=run.seed,
        **heads[run.method],
    )


# %% [markdown]
# ## Two steps
#
# A random last layer would send noise into a good backbone, so it is trained first, alone, on
# random crops. Then the backbone learns too, by plain SGD at a fixed rate. α gets ten times that
# rate and no decay. We follow the authors' training script
# ([cvjena/alpha_pooling](https://github.com/cvjena/alpha_pooling)), which starts α at 2 although
# their text recommends 1.5. [The parts notebook](08_parts.ipynb) shares the recipe.
#
# We depart from that script in these details:
#
# - A photo is cropped to its central square, or squeezed into one if it shows an aircraft.
# - The first step takes 20 epochs, over a fixed number of crops of each photo.
# - A crop is a random square of at least half the area, enlarged, and mirrored or not.
# - The weights are torchvision's, not Caffe's, and run in bfloat16 where the processor has it.
#
# To run on a CPU, we also make three larger cuts. We take 20 classes of each set. We train for 10
# epochs on birds and 5 on aircraft, where the script takes 50. And **only the last block learns**,
# which is VGG16's last three convolutions. The maps that enter that block are then computed once,
# so we crop those maps and not the photos. Such a crop takes three quarters of each side, and is
# never mirrored.

# %%
EPOCHS = {"birds": 10, "aircraft": 5}


def recipe_for(name: str) -> Recipe:
    epochs = study.knob("epochs", quick=1, standard=EPOCHS.get(name, 1), paper=50)
    economy = Recipe(epochs, last_block=True, views=3)
    return study.pick(quick=replace(economy, views=1), standard=economy, paper=Recipe(epochs))


# %% tags=["folded"]
def marks(job: Job, net: AlphaNet, photos: Any) -> str:
    """A digit for each photo: 1 if the net gets it right, and 0 if not."""
    net.eval()

    def predict(images: Tensor) -> Tensor:
        with mixed_precision(job.device, cpu_too=True):
            maps = net.features(images.contiguous(memory_format=torch.channels_last))
        return net.classify(net.describe(maps)).argmax(1).cpu()

    predictions = describe_all(predict, photos, device=job.device, seen=job.count)
    return pack(predictions == photos.labels)


def tunable(run: Run, job: Job, classes: int) -> AlphaNet:
    """The run's network, with a backbone that can learn."""
    net = network(run, classes).to(job.device)
    net.backbone = trainable(run.backbone, run.recipe.last_block, job.device)
    return net


def reloaded(run: Run, job: Job, net: AlphaNet) -> AlphaNet:
    """Another seed's network, after it has loaded this one's checkpoint."""
    saved = save({key: tensor.contiguous() for key, tensor in net.state_dict().items()})
    blank = tunable(replace(run, seed=run.seed + 1), job, net.num_classes)
    blank.load_state_dict(load(saved))
    return blank


# %% [markdown]
# A run takes both steps. It notes which test photos are right after each, and α after every epoch.


# %%
def fit(run: Run, job: Job) -> list[Row]:
    """A row for the first step, as epoch 0, and one for each epoch of the second."""
    photos, test = run.task.load()
    net = tunable(run, job, len(photos.class_names))
    steps = TwoSteps(job, net, photos, run.recipe)
    steps.fit_last_layer()

    def current_alpha() -> Row:
        if not hasattr(net.pool, "alpha"):
            return {}
        return {"alpha": round(net.pool.alpha.item(), 4)}

    def evaluate(epoch: int) -> Row:
        if epoch < run.recipe.epochs:
            return current_alpha()
        row = {"marks": marks(job, net, test), "beyond_decay": steps.beyond_decay()}
        if run == Run("birds", run.task, recipe=run.recipe):  # one run checks its checkpoint
            row["reloaded_marks"] = marks(job, reloaded(run, job, net), test)
        return row | current_alpha()

    first_step = {"epoch": 0, "marks": marks(job, net, test), **current_alpha()}
    return [first_step, *steps.fit_everything(evaluate)]


TUNED = study.pick(quick=HEADS, standard=HEADS[1:], paper=HEADS)
count = study.knob("seeds", quick=1, standard=1, paper=3)
runs = [
    Run(name, task, method, seed=seed, recipe=recipe_for(name))
    for seed in range(count)
    for method in reversed(TUNED)
    for name, task in TASKS.items()
    if seed == 0 or name == "birds"
]
main = sweep(study, "main", runs, network, fit)

# %% [markdown]
# Before we compare heads, we rule out two silent failures. The backbone might get no gradient, and
# move by weight decay alone. And a saved network might lack some state, such as the random numbers
# of its sketch.

# %% tags=["folded"]
tuned = main[(main.epoch > 0) & main.marks.notna()]
saved = tuned.dropna(subset="reloaded_marks")
assert len(tuned) and (tuned.beyond_decay > study.pick(quick=0.01, standard=1, paper=1)).all()
assert len(saved) and saved.marks.equals(saved.reloaded_marks)
first_loss = main[main.epoch == 1].loss
say(
    f"The second step starts from a training loss of {first_loss.min():.2f} to "
    f"{first_loss.max():.2f}, and ends at {tuned.loss.min():.2f} to {tuned.loss.max():.2f}. In all "
    f"{len(tuned)} runs, gradients moved each tuned convolution at least "
    f"{tuned.beyond_decay.min():.0f} times as far as weight decay alone would. A network that was "
    "saved and loaded again got the same test photos right."
)

# %% [markdown]
# ## Learned α against bilinear pooling (Table 1)
#
# These are test accuracies in percent, with 95% intervals over the test photos. Differences are
# taken photo by photo, which makes them far more precise. Twenty classes are easier than the whole
# set, so compare our *differences* with the paper's, not our accuracies.

# %% tags=["folded"]
PAPER = {
    "birds": {"bilinear": 84.1, "α-pooling": 85.3},
    "aircraft": {"bilinear": 84.1, "α-pooling": 85.5},
    "actions": {"α-pooling": 86.0},
}


def scores(results: pd.DataFrame, name: str, method: str, epoch: int | None = None) -> np.ndarray:
    """(seed, photo): 100 where the decision is right, else 0; by default at the end."""
    rows = results[(results.name == name) & (results.method == method)]
    rows = rows[rows.epoch == (rows.epoch.max() if epoch is None else epoch)]
    return 100 * unpack(rows.sort_values("seed").marks)


def lead(results: pd.DataFrame, name: str, over: str) -> Estimate:
    return crossed(scores(results, name, "α-pooling") - scores(results, name, over))


def table_1(results: pd.DataFrame) -> pd.DataFrame:
    rows = {}
    for name in results.name.unique():
        for method in reversed(results.method.unique()):
            rows[name, method] = {
                "last layer only": f"{crossed(scores(results, name, method, epoch=0))}",
                "fine-tuned": f"{crossed(scores(results, name, method))}",
                "α-pooling minus this head": f"{lead(results, name, method):+}"
                * (method != HEADS[-1]),
                "paper, whole set": PAPER[name].get(method, ""),
            }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["data", "head"])


SETS = " ".join(f"{name.capitalize()}: {task.describe()}." for name, task in TASKS.items())
SIDES = " and ".join(f"{TASKS['birds'].size * scale:.0f}" for scale in Run.scales)
FOOTER = f"{SETS} {Run.backbone} at {SIDES} pixels."
LENGTHS = " and ".join(f"{recipe_for(name).epochs} on {name}" for name in TASKS)
say(f"{FOOTER} Epochs of the second step: {LENGTHS}. Seeds on birds: {count}.")
show_table(study, table_1(main), "alpha_table1")

# %% [markdown]
# The paper's lead of over a point lies outside both of our intervals. The second step does work: it
# adds several points on aircraft. But it adds them to both heads alike, and the next figure shows
# why.
#
# ## Does α find its task?
#
# The paper says that α adapts to the task, and ends near 2 on birds and aircraft. But its script
# also *starts* at 2. If the task decides, runs from other starts should close in on the same value.
# So we also start at 1 and at 1.5, with one seed each.

# %%
STARTS = study.pick(quick=[1.5], standard=[1.0, 1.5], paper=[1.0, 1.5, 2.5, 3.0])
other_starts = [
    Run(name, task, start=start, recipe=recipe_for(name))
    for name, task in TASKS.items()
    for start in STARTS
]
restarted = sweep(study, "starts", other_starts, network, fit)
paths = pd.concat([main[main.method == "α-pooling"], restarted])

# %% tags=["folded"]
alpha_figure, panels = style.subplots(1, len(TASKS), size=(11, 3.9), sharey=True)
for axes, name in zip(panels, TASKS, strict=True):
    for _, rows in paths[paths.name == name].groupby(["start", "seed"]):
        axes.plot(rows.epoch, rows.alpha, ".-", color=style.colour(name))
    axes.axhline(2, color=style.colour("bilinear"), linestyle=":", label="bilinear")
    axes.set(xlabel="epoch of the second step", title=name)
    axes.locator_params(axis="x", integer=True)
panels[0].set_ylabel("α")
panels[0].legend()
show_figure(
    study, alpha_figure, "alpha_fine_tuning_alpha", f"{FOOTER} The solid lines are the learned α."
)

# %% tags=["folded"]
by_start = {}
for (name, start), rows in paths[paths.seed == 0].groupby(["name", "start"]):
    right = scores(rows, name, "α-pooling")
    over_bilinear = crossed(right - scores(main[main.seed == 0], name, "bilinear"))
    by_start[name, start] = {
        "final α": round(rows.alpha.iloc[-1], 2),
        "accuracy (%)": f"{crossed(right)}",
        "minus bilinear pooling's": f"{over_bilinear:+}",
    }
starts = pd.DataFrame.from_dict(by_start, orient="index").rename_axis(["data", "first α"])
show_table(study, starts, "alpha_starts")

# %% [markdown]
# The starts do not meet. From 1.5, α is still climbing when we stop, so longer runs might close
# that gap. From 1 it does not get away, although the table shows that a higher α is far better.
# From 2 it moves so little that the head is still bilinear in all but name. So where α ends shows
# mostly where it started. To find a good α, [validate it](09_granularity.ipynb).
#
# ## All of Stanford 40
#
# On this set our accuracies can be compared with the paper's, since we use all 40 actions, the
# official split, and no bounding boxes. The paper gives two figures for its fine-tuned network:
# 86.0% in Table 1, and 83.5% in the text.
#
# ### With the backbone frozen
#
# We take the same backbone, sizes and head, but fit only the last layer. We solve for it exactly,
# without random crops and with the authors' weight decay, so there is no setting to choose. α is
# 1.5, which the paper finds best for this set. Fine-tuning should only add to the result.
#
# The same run tests how to combine the two sizes. The paper pools their locations together, so that
# [a feature can match across sizes](06_salient_matching.ipynb). But the small size then has only a
# seventh of the locations, and so of the weight. We also pool each size alone and concatenate the
# two, which weights them equally.

# %%
ACTIONS = study.pick(
    quick=Task("drawn", 64), standard=Task("actions", 560), paper=Task("actions", 560)
)
POOLINGS = ["α-pooling, one scale", "α-pooling, concatenated"]


def judged(
    known: Tensor, labels: Tensor, unseen: Tensor, answers: Tensor, l2: float | None = None
) -> Row:
    """The λ of a last layer fitted on the known descriptors, and its marks on the unseen ones."""
    dual = fit_dual(known, labels, l2=l2)
    predictions = dual.logits(unseen).argmax(1).cpu()
    return {"l2": dual.l2, "marks": pack(predictions == answers)}


def first_step_alone(run: Run, job: Job) -> list[Row]:
    """A row for each head, and for α-pooling's other ways with the scales, with its marks."""
    photos, test = run.task.load()
    nets = {method: network(replace(run, method=method)).to(job.device) for method in HEADS}
    net = nets["α-pooling"]
    # In two halves, so that fine-tuning finds the first half's maps on disk.
    net.backbone = trainable(run.backbone, last_block=True, device=job.device).eval()

    def one_scale(maps: list[Tensor]) -> Tensor:
        return net.describe(maps[0])

    def concatenated(maps: list[Tensor]) -> Tensor:
        return F.normalize(torch.cat([net.describe(feature_map) for feature_map in maps], 1))

    heads = [nets[method].describe for method in HEADS] + [one_scale, concatenated]
    known = by_each_head(net, photos, heads, job.device)
    unseen = by_each_head(net, test, heads, job.device)
    rows = []
    for head, method in enumerate(HEADS + POOLINGS):
        outcome = judged(known[head], photos.labels, unseen[head], test.labels, Recipe.first_decay)
        rows.append({"method": method, "epoch": 0, **outcome})
    return rows


bound = sweep(study, "first_step", [Run("actions", ACTIONS, start=1.5)], network, first_step_alone)

# %% tags=["folded"]
bound_table = {
    method: {
        "accuracy (%)": f"{crossed(scores(bound, 'actions', method))}",
        "α-pooling minus this head": f"{lead(bound, 'actions', method):+}" * (method != HEADS[-1]),
    }
    for method in [*HEADS, *POOLINGS]
}
say(f"{ACTIONS.describe()}. Frozen {Run.backbone} at {SIDES} pixels, pooled jointly unless stated.")
show_table(study, pd.DataFrame(bound_table).T.rename_axis("head"), "alpha_actions_first_step")

# %% [markdown]
# Leaving out the small size costs as much as replacing α-pooling by the mean. How the sizes are
# combined hardly matters: concatenating does at least as well as the paper's way. And bilinear
# pooling is slightly ahead of the α that the paper recommends.
#
# ### With a newer backbone
#
# The rest of the way to 86.0% could come from fine-tuning, or from better features. To try the
# second, we freeze a ResNet-50, at 224 pixels alone. We chose that backbone on training photos, and
# choose α on them too: for each α we fit on a quarter, and score on the rest. Each head is then
# fitted on the whole training set, with a cross-validated weight penalty. Here the square root
# comes before the sketch, and the mean has no root. [Another notebook](18_which_pooling.ipynb) goes
# on to newer backbones still.

# %%
WHOLE = study.pick(
    quick=Task("drawn", 64), standard=Task("actions", 224), paper=Task("actions", 448)
)
NEWER = study.pick(quick=RESNET, standard="resnet50.a1_in1k", paper="resnet50.a1_in1k")
FROZEN = Run("actions", WHOLE, start=1.5, backbone=NEWER, scales=(1.0,), norm="root")
GRID = [1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0]


def held_out_accuracy(descriptors: Tensor, labels: Tensor) -> float:
    """The percentage right on the other photos, after a fit on a quarter with the paper's decay."""
    smallest_class = int(labels.bincount().min())
    quarter = some_of_each(labels, max(1, smallest_class // 4))
    others = torch.ones_like(labels, dtype=torch.bool)
    others[quarter] = False
    # The paper's decay is for descriptors of length 1.
    l2 = Recipe.first_decay * descriptors.square().sum(1).mean().item()
    dual = fit_dual(descriptors[quarter], labels[quarter], l2=l2)
    predictions = dual.logits(descriptors[others]).argmax(1).cpu()
    return 100 * (predictions == labels[others]).double().mean().item()


def whole_set(run: Run, job: Job) -> list[Row]:
    """A row for each head, with its marks. `trial` holds the held-out accuracy at each α."""
    photos, test = run.task.load()
    nets = {alpha: network(replace(run, start=alpha)) for alpha in GRID}
    nets[None] = network(replace(run, method="mean"))

    def described(data_set: Any, alphas: list[float | None]) -> dict[float | None, Tensor]:
        heads = [nets[alpha].to(job.device).describe for alpha in alphas]
        descriptors = by_each_head(nets[None], data_set, heads, job.device)
        return dict(zip(alphas, descriptors, strict=True))

    known = described(photos, list(nets))
    trial = [held_out_accuracy(known[alpha], photos.labels) for alpha in GRID]
    alpha_of = {"mean": None, "bilinear": 2.0, "α-pooling": GRID[np.argmax(trial)]}
    distinct_alphas = list(dict.fromkeys(alpha_of.values()))
    unseen = described(test, distinct_alphas)
    outcomes = {}
    for alpha in distinct_alphas:
        outcomes[alpha] = judged(known[alpha], photos.labels, unseen[alpha], test.labels)
    return [
        {"method": method, "epoch": 0, "alpha": alpha, "trial": trial, **outcomes[alpha]}
        for method, alpha in alpha_of.items()
    ]


whole = sweep(study, "whole", [FROZEN], network, whole_set)
chosen = whole.iloc[-1]
held_out = ", ".join(f"{each:.1f}% at α={a:g}" for a, each in zip(GRID, chosen.trial, strict=True))
say(f"On held-out training photos, it scores {held_out}. So we take α={chosen.alpha:g}.")

# %% tags=["folded"]
ON_ACTIONS = {
    f"{Run.backbone} at {SIDES}": (bound, HEADS),
    f"{NEWER} at {WHOLE.size}": (whole, ["mean", *HEADS[1:]]),
}
whole_figure, panels = style.subplots(1, 2, size=(10, 4.1), sharey=True)
for axes, (title, (results, methods)) in zip(panels, ON_ACTIONS.items(), strict=True):
    for method in methods:
        point = crossed(scores(results, "actions", method))
        axes.errorbar(method, point.mean, point.margin, fmt="o", color=style.colour(method))
    for figure, dashes, place in [(86.0, "--", "Table 1"), (83.5, ":", "text")]:
        axes.axhline(
            figure, color=style.INK, linestyle=dashes, label=f"the paper's {place}, fine-tuned"
        )
    used = results.iloc[-1].get("alpha", results.start.iloc[-1])
    axes.set(title=f"Frozen {title} pixels; α={used:g}")
    axes.margins(x=0.3, y=0.1)
panels[0].set_ylabel("test accuracy (%)")
panels[1].legend(loc="lower right")
tested = f"95% intervals over all {len(chosen.marks):,} test photos."
show_figure(study, whole_figure, "alpha_actions_whole", f"{WHOLE.describe()}. {tested}")

# %% [markdown]
# The better backbone gains more than any head does. With it, the three heads lie within a point of
# one another. The choice of α matters as little: its held-out accuracies are just as close.

# %% tags=["folded"]
show_paper_runs(study, "main", table_1)

# %% [markdown]
# ## What held
#
# α does end near 2, as the paper reports, but only if it starts there. We see no gain from learning
# it, and learning does not mend a poor start. Our runs are much shorter than the paper's and tune
# less of the network, so they do not refute its result. They do suggest choosing α by validation,
# and choosing the backbone with more care than the head.

# %% [markdown]
# ## To try
#
# - Pass `-p epochs 50`, the authors' length, and see whether the starts meet.
# - Set `last_block=False` in `recipe_for`. On a GPU, the whole backbone can learn.

# %% [markdown]
# ## Appendix: the paper's claims, one by one
#
# The rows on Stanford 40 set our frozen networks beside the paper's fine-tuned one: the figures in
# its table and in its text, and the best before it. *Without the method* means with α fixed at 2.

# %% tags=["folded"]
claims, LEAD = Claims(study), "α-pooling's lead, in points"


def tuned_on(name: str) -> Setting:
    recipe, task = recipe_for(name), TASKS[name]
    learning = Run.backbone + ", last block" * recipe.last_block
    scale = f"{task.briefly()}, {learning}, {recipe.epochs} epochs"
    errors = 100 - scores(main, name, "bilinear").mean(), 100 - PAPER[name]["bilinear"]
    return Setting(scale, task.papers_own, errors if task.papers_own else None)


for name in ("birds", "aircraft"):
    where = "higher", tuned_on(name), "alpha_table1.csv"
    test = {"claimed": PAPER[name]["α-pooling"] - PAPER[name]["bilinear"]}
    says, found = f"A learned α beats bilinear pooling on {name}", lead(main, name, "bilinear")
    claims.add("Alpha Table 1", says, LEAD, found, *where, **test)
    if HEADS[0] in TUNED:
        says, found = f"Fine-tuned, it beats the average on {name}", lead(main, name, HEADS[0])
        claims.add("Alpha, abstract", says, LEAD, found, *where)
    found = crossed(scores(main, name, "α-pooling") - scores(main, name, "α-pooling", epoch=0))
    claims.add(
        "Alpha, section 5", f"The second step helps on {name}", "its gain, in points", found, *where
    )
claims.untested("Alpha Table 1", "85.3% on CUB and 85.5% on Aircraft", "We ran subsets of both")

# %% tags=["folded"]
for title, (results, methods) in ON_ACTIONS.items():
    frozen = Setting(f"{ACTIONS.briefly()}, frozen {title}")
    where, suffix = (
        ("higher", frozen, "alpha_actions_whole.png"),
        ", newer backbone" * (results is whole),
    )
    found = crossed(scores(results, "actions", "α-pooling"))
    for figure, place in [(86.0, "its table"), (83.5, "its text"), (81.7, "the earlier best")]:
        says = f"Stanford 40 reaches {figure}% ({place}){suffix}"
        claims.add("Alpha Table 1", says, "accuracy, in %", found, *where, bound=figure)
    for rival in methods[:2]:
        says = f"On Stanford 40 it beats the {rival} head{suffix}"
        claims.add("Alpha, abstract", says, LEAD, lead(results, "actions", rival), *where)

ends = paths.groupby(["name", "start", "seed"]).alpha.last().groupby(["name", "start"]).mean()
where = "lower", tuned_on("birds"), "alpha_fine_tuning_alpha.png"
says = "α is learned, wherever it starts (fine-tuning)"
left = Estimate(100 * abs(ends.loc["birds", 2.0] - ends.loc["birds", 1.5]) / 0.5, 0, 1, 0)
what = "how much of the gap between starts at 1.5 and 2 is left on birds, in %"
claims.add("Alpha, section 6", says, what, left, *where, bound=50)
says, what = "On birds and aircraft it ends near 2", "its distance from 2, averaged over both sets"
found = estimate((ends.loc[["birds", "aircraft"], 2.0] - 2).abs())
claims.add("Alpha, section 5", says, what, found, *where, bound=0.25, control=0)
claims.untested(
    "Alpha, section 1", "The learned α depends on the task", "Only fine-grained sets were tuned"
)
claims.show()
