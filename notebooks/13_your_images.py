# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # What does a classifier see in your photos?
#
# Give this notebook a folder with a subfolder for each class. It trains an α-pooling classifier,
# tests it, explains its worst mistakes, lists the labels that look wrong, and saves a model that
# can explain new photos. Set `folder` below and choose Run All, or:
#
# ```sh
# papermill 13_your_images.ipynb done.ipynb -p folder ~/photos -p output ~/photos-explained
# ```
#
# Your photos are only read. With no folder it runs on an example, 15 Scenes, whose 4,485 photos
# take about 13 minutes on one core. [The manual](../docs/your-images.md) lists the layouts and
# formats that it reads.

# %% tags=["parameters"]
folder = None  # <class>/… or train/<class>/… and test/<class>/…; None: the example
output = None  # where results go; None: a folder of its own in build/your_images/
backbone = None  # any timm model; None: resnet18.a1_in1k
size = None  # photos keep their proportions, and get about size² pixels; None: 224
epochs = 0  # of fine-tuning the backbone, on mirrored crops; 0 leaves it frozen
profile = "standard"  # "quick", "standard" or "paper"
device = None  # "cpu" or "cuda"; None: CUDA if present
retrain = False  # has no effect: this notebook stores no runs or features, and always trains

# %%
import copy
import json
import math
import tempfile
import textwrap
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import seaborn as sns
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix
from torch import Tensor

import orderless.folder
from orderless import AlphaNet, Explainer
from orderless.influence import describe_all, fit_dual, folds
from orderless.influence.explorer import Explorer
from orderless.lab import memory
from orderless.lab.data.tasks import example_folder
from orderless.lab.paths import root
from orderless.lab.runs.study import Study
from orderless.lab.runs.training import Job
from orderless.lab.runs.two_step import Recipe, fit_everything
from orderless.lab.show import style
from orderless.lab.show.display import save_text_table, say, show_figure, show_table
from orderless.lab.show.progress import progress
from orderless.lab.show.stats import estimate, proportion

study = Study("13_your_images", profile, device, retrain, size=size)
if type(epochs) is not int or epochs < 0:
    raise ValueError(f"epochs={epochs!r} must be a whole number, or 0 for no fine-tuning")
RESNET = "resnet18.a1_in1k"
BACKBONE = backbone or study.pick(quick=RESNET, standard=RESNET, paper="vgg16.tv_in1k")
SIZE = study.knob("size", quick=96, standard=224, paper=448)
HEAD = {"dim": 8192, "learn": bool(epochs)}
_ = torch.manual_seed(0)
net = AlphaNet.from_timm(BACKBONE, num_classes=2, **HEAD).eval().to(study.device)

# %% [markdown]
# ## The photos
#
# `survey` decodes each photo once, turns it upright, and writes a small copy to the output folder.
# All else works on the copies. If there is no test folder, it holds out a quarter of each class.
# A picture that is in both training and test would flatter the score, so it leaves the test set.

# %%
source, credit = example_folder(profile) if folder is None else (Path(str(folder)), "Your photos")
place = source.expanduser().resolve()
default_output = root() / "build/your_images" / f"{place.name}-{zlib.crc32(bytes(place)):08x}"
OUTPUT = default_output if output is None else Path(str(output)).expanduser().resolve()
if epochs or any(each is not None for each in (folder, output, backbone, size)):
    study.figures = OUTPUT
    print("Results go to", OUTPUT)

found = orderless.folder.survey(source, OUTPUT, SIZE)
photos, test, left_out, own_split = found
CLASSES = np.array(photos.class_names, dtype=object)
say(
    f"{len(CLASSES)} classes, with {len(photos):,} training and {len(test):,} test photos, by "
    f"{'the folder’s own' if own_split else 'our'} split. Files left out: {len(left_out)}."
)

# %%
reasons = pd.DataFrame(left_out.items(), columns=["file", "why it is left out"])
save_text_table(reasons, OUTPUT / "left_out.csv")
if left_out:
    show_table(study, reasons.set_index("file").head(40))
if len(left_out) > 40:
    say("All of them are listed in `left_out.csv`.")

# %% [markdown]
# ## The best α
#
# α=1 averages the backbone's features, and a larger α favours the strongest ones. We choose it by
# five-fold cross-validation **on the training photos alone**, so the test stays a test. One pass
# through the backbone serves every α.

# %%
ALPHAS = [1.0, 1.5, 2.0, 2.5, 3.0]


def described(images: Tensor) -> Tensor:
    """(image, α, descriptor)."""
    maps, pooled = net.features(images), []
    for alpha in ALPHAS:
        net.pool.alpha.fill_(alpha)
        pooled.append(net.describe(maps))
    return torch.stack(pooled, 1).cpu()


def held_out_logits(z: Tensor, labels: Tensor) -> Tensor:
    """Each photo's logits, from a last layer that has not seen it."""
    l2, logits = fit_dual(z, labels).l2, torch.zeros(len(z), len(CLASSES), dtype=torch.float64)
    for held in folds(labels):
        logits[held] = fit_dual(z[~held], labels[~held], l2=l2).logits(z[held])
    return logits


shape = len(ALPHAS), len(photos), HEAD["dim"]
needed = 4 * math.prod(shape) + 32 * len(photos) * min(shape[1:])  # and the solver's share
memory.require(needed, torch.device("cpu"), "Trying every α", "Use fewer photos of each class.")
descriptors = describe_all(described, photos, device=study.device, progress=True).unbind(1)
trials = [held_out_logits(z, photos.labels) for z in progress(descriptors, description="trying α")]
losses = [F.cross_entropy(logits, photos.labels).item() for logits in trials]
ALPHA = ALPHAS[np.argmin(losses)]

# %% [markdown]
# We pick the least loss, which is steadier than accuracy on a small set. Often the curve is flat,
# and the choice hardly matters.

# %%
FOOTER = f"{credit}. {BACKBONE} at about {SIZE} pixels"
alpha_figure, (by_loss, by_accuracy) = style.subplots(1, 2, size=(9, 3.5))
each_loss = [F.cross_entropy(logits, photos.labels, reduction="none") for logits in trials]
each_right = [100.0 * (logits.argmax(1) == photos.labels) for logits in trials]
for axes, values, label in [
    (by_loss, each_loss, "loss (nats)"),
    (by_accuracy, each_right, "accuracy (%)"),
]:
    style.band(axes, ALPHAS, [*map(estimate, values)], style.BLUE, marker="o")
    axes.axvline(ALPHA, color=style.INK, linestyle=":", label=f"chosen: α={ALPHA:g}")
    axes.set(xlabel="α", ylabel=f"cross-validated {label}", xticks=ALPHAS)
by_loss.legend()
spread = f"95% intervals over {len(photos):,} training photos."
show_figure(study, alpha_figure, "your_images_alpha", f"{FOOTER}, frozen. {spread}")

# %% [markdown]
# ## The model
#
# `Explainer.fit` fits the last layer. With `epochs` set, we then train the whole network as in
# [the fine-tuning notebook](10_fine_tuning.ipynb), and fit that layer again.

# %%
chosen = AlphaNet(net.backbone, net.channels, len(CLASSES), alpha=ALPHA, **HEAD).to(study.device)
frozen = Explainer.fit(chosen, photos, class_names=CLASSES)


def fine_tuned(start: AlphaNet) -> Explainer:
    with tempfile.TemporaryDirectory() as scratch, progress(description="fine-tuning") as bar:
        job = Job(0, study.device, Path(scratch) / "epoch.pt", bar.set_postfix_str)
        if fit_everything(job, start, photos, Recipe(epochs), lambda _: {})[-1].get("diverged"):
            raise RuntimeError("fine-tuning diverged; set epochs to 0, or try another backbone")
    return Explainer.fit(start, photos, class_names=CLASSES)


explainer = fine_tuned(copy.deepcopy(frozen.net)) if epochs else frozen
orderless.folder.save(explainer, OUTPUT, BACKBONE, **HEAD)
found.prune()
MODEL = (
    f"{FOOTER}, {f'fine-tuned for {epochs} epochs from' if epochs else 'frozen, with'} α={ALPHA:g}."
)

# %% [markdown]
# ## How good is it?

# %%
test_logits = describe_all(explainer.net, test, device=study.device, progress="Testing")
probabilities = test_logits.double().softmax(1).cpu()
confidence, decided = probabilities.max(1)
right = decided == test.labels

counts = confusion_matrix(test.labels, decided, labels=range(len(CLASSES)))
present = counts.sum(1) > 0
balanced = (counts.diagonal()[present] / counts.sum(1)[present]).mean()
say(
    f"**Held-out accuracy: {proportion(right, '.1f')} percent**, with its 95% interval over "
    f"{len(test):,} photos. With every class counted equally it is {balanced:.1%}. "
    f"Always naming the commonest class would give {counts.sum(1).max() / len(test):.1%}."
)

# %%
predictions = pd.DataFrame(
    {
        "file": test.names,
        "label": CLASSES[test.labels.numpy()],
        "taken for": CLASSES[decided.numpy()],
        "probability": confidence.numpy().round(3),
    }
)
save_text_table(predictions, OUTPUT / "predictions.csv")
summary = {"accuracy": right.double().mean().item(), "balanced": balanced, "alpha": ALPHA}
_ = (OUTPUT / "summary.json").write_text(json.dumps({"version": 1, **summary}))

# %%
inches = min(4 + 0.27 * len(CLASSES), 30)
confusion_figure, axes = style.subplots(size=(inches + 1.3, inches + 0.4))
rates = 100 * counts / counts.sum(1, keepdims=True).clip(min=1)
numbers = np.where(counts, counts.astype(str), "") if len(CLASSES) <= 40 else False
shading = {"cmap": "Blues", "vmin": 0, "vmax": 100, "cbar_kws": {"label": "% of the row"}}
sns.heatmap(rates, annot=numbers, fmt="", ax=axes, **shading)
ticks = np.arange(len(CLASSES)) + 0.5
short = [name if len(name) <= 24 else f"{name[:11]}…{name[-12:]}" for name in CLASSES]
axes.set_xticks(ticks, short, rotation=90, parse_math=False)
axes.set_yticks(ticks, short, rotation=0, parse_math=False)
axes.set(xlabel="taken for", ylabel="label", title="Test photos")
show_figure(study, confusion_figure, "your_images_confusion", MODEL)

# %% [markdown]
# ## The worst mistakes
#
# These are the test photos whose own label got the least probability. For each we ask why it was
# taken for the other class *rather than* its own. The small crops are from the training set.

# %%
own_probability = probabilities[range(len(test)), test.labels]
worst = [index for index in own_probability.argsort().tolist() if not right[index]][:3]
if worst:
    mistakes_figure, panels = style.explanations(len(worst))
    for panel, index in zip(panels, worst, strict=True):
        image, label = test[index]
        explainer.explain(image, versus=label).plot(figure=panel, label=label)
    show_figure(study, mistakes_figure, "your_images_mistakes", MODEL, photo=True)
    show_table(study, predictions.iloc[worst].set_index("file"))
else:
    (study.figures / "your_images_mistakes.png").unlink(missing_ok=True)
    say("The model made no mistake.")

# %% [markdown]
# ## Labels that look wrong
#
# A photo that the others do not support needs a large weight β of its own to be fitted.
# [The faithfulness notebook](12_faithfulness.ipynb) tests that as a way to find wrong labels. We
# take β from the frozen backbone, since fine-tuning learns wrong labels by heart. Beside each photo
# stands what the cross-validation took it for.
#
# Look before you relabel: some photo is always first, and a rare view or a small class also ranks
# high.

# %%
own_beta = frozen.beta.cpu()[range(len(photos)), photos.labels]
suspects = pd.DataFrame(
    {
        "file": photos.names,
        "label": CLASSES[photos.labels.numpy()],
        "taken for": CLASSES[trials[ALPHAS.index(ALPHA)].argmax(1).numpy()],
        "β over the mean": (own_beta / own_beta.mean()).numpy().round(2),
    }
).sort_values("β over the mean", ascending=False, kind="stable")
save_text_table(suspects, OUTPUT / "suspects.csv")

suspects_figure, frames = style.subplots(2, 5, size=(12, 6.2))
for axes, (index, suspect) in zip(frames.flat, suspects.iterrows(), strict=False):
    style.picture(axes, photos[index][0])
    lines = [f"label: {suspect.label}", f"taken for: {suspect['taken for']}"]
    title = "\n".join(textwrap.fill(line, 28) for line in lines)
    axes.set_title(title, fontsize=9, parse_math=False)
for axes in frames.flat:
    axes.set_axis_off()
show_figure(study, suspects_figure, "your_images_suspects", f"{FOOTER}, frozen.", photo=True)
show_table(study, suspects.head(10).set_index("file"))

# %% [markdown]
# ## Explore
#
# Pick a test photo and a class, then click the photo. The explorer shows the reasons in the region
# under your click. It needs a running kernel;
# [the manual](../docs/your-images.md#the-explorer) has a picture of it.

# %%
Explorer(explainer, test)

# %% [markdown]
# ## Use the model elsewhere
#
# The output folder holds all that the explainer needs, so you may move it, and change or move your
# photos. In any Python process:
#
# ```python
# import orderless.folder
#
# explainer = orderless.folder.load("~/photos-explained")
# e = explainer.explain(explainer.train_set.read("new photo.jpg"))
# print(explainer.class_names[e.prediction])
# e.plot().savefig("why.png")
# ```
#
# We check that the saved model decides as this one does.

# %%
reloaded = orderless.folder.load(OUTPUT, study.device)
again = reloaded.explain(test[0][0]).logits.double().softmax(0).cpu()
torch.testing.assert_close(again, probabilities[0], rtol=0, atol=1e-3)

# %% [markdown]
# ## To try
#
# - If the classes differ in small details, set `size` to 448.
# - Move the wrongly labelled photos to their right folders, and run this again.
