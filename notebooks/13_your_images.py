# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # What does a classifier see in these photos?

# %% [markdown] tags=["not-in-report"]
# Given a folder with a subfolder for each class, this notebook trains an α-pooling classifier,
# tests it, explains its mistakes, and looks for shortcuts, duplicates and wrong labels. For your
# own photos, run this in the checkout. It leaves `report.html` in the output folder:
#
# ```sh
# make report FOLDER=~/photos OUTPUT=~/photos-explained
# ```
#
# To work here instead, **first save a copy** outside the checkout, or git would see your photos and
# their path in this file. Your photos are only read. With no folder it runs on an example of 1,500
# photos, in about a quarter of an hour on one core. [The manual](../docs/your-images.md) lists the
# layouts and formats that it reads.

# %% tags=["parameters"]
folder = None  # <class>/… or train/<class>/… and test/<class>/…; None: the example
output = None  # where results go; None: a folder of its own in build/your_images/
labels = None  # a CSV of file and class, and perhaps split, in place of subfolders
unlabelled = None  # a folder of photos to label
ignore = None  # cue numbers from an earlier report of the same photos, such as "0,2"
backbone = None  # any timm model; None: convnext_tiny.fb_in22k
size = None  # photos keep their proportions, and get about size² pixels; None: 224
epochs = 0  # of fine-tuning the backbone, on mirrored crops; 0 leaves it frozen
profile = "standard"  # "quick", "standard" or "paper"
device = None  # "cpu" or "cuda"; None: CUDA if present
retrain = False  # has no effect: this notebook stores no runs or features, and always trains

# %% tags=["not-in-report"]
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import seaborn as sns
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix

import orderless.folder
from lab.data.tasks import example_folder
from lab.paths import open_in_jupyter, root
from lab.runs.study import Study
from lab.show import cards, style
from lab.show.display import say, show_figure, show_html, show_table
from lab.show.stats import estimate, proportion
from orderless.influence.explorer import Explorer

study = Study("13_your_images", profile, device, retrain, size=size)
if (folder is not None or unlabelled) and open_in_jupyter(study.name):
    raise RuntimeError(
        "This notebook is tracked by git, and would be saved with your photos in it. Use `make "
        "report`, or File > Save Notebook As, and run the copy. Then set this one back as it was."
    )
DEFAULT = study.pick(
    quick="resnet18.a1_in1k", standard="convnext_tiny.fb_in22k", paper="vgg16.tv_in1k"
)
BACKBONE, SIZE = backbone or DEFAULT, study.knob("size", quick=96, standard=224, paper=448)
_ = torch.manual_seed(0)

source, credit = example_folder(profile) if folder is None else (Path(str(folder)), "Your photos")
place = source.expanduser().resolve()
default_output = root() / "build/your_images" / f"{place.name}-{zlib.crc32(bytes(place)):08x}"
OUTPUT = default_output if output is None else Path(str(output)).expanduser().resolve()
choices = (folder, output, labels, unlabelled, ignore, backbone, size)
drafts = None
if epochs or any(each is not None for each in choices):
    orderless.folder.check_output(OUTPUT)  # the report and the figures replace no file of yours
    # The figures wait here, to be saved in one step with the model and the tables.
    drafts = tempfile.TemporaryDirectory()
    study.figures = Path(drafts.name)
    print("Results go to", OUTPUT)

# %% [markdown] tags=["not-in-report"]
# One call does the work, and a program can make it too. It reads each photo once, chooses α on the
# training photos, fits the last layer, tests it, and runs the checks of
# [the shortcuts notebook](17_shortcuts.ipynb). With `epochs` set, it also trains the whole network,
# as in [the fine-tuning notebook](10_fine_tuning.ipynb), but with momentum, a falling rate and a
# clipped gradient, which suit a few epochs.

# %% tags=["not-in-report"]
found = orderless.folder.examine(
    source,
    OUTPUT,
    labels=str(labels) if labels else None,
    unlabelled=str(unlabelled) if unlabelled else None,
    ignore=ignore,
    backbone=BACKBONE,
    size=SIZE,
    epochs=epochs,
    device=study.device,
)

# %% [markdown]
# ## What to act on

# %%
explainer, (photos, test, left_out, own_split) = found.explainer, found.survey
tables = {name: pd.DataFrame(rows) for name, rows in found.tables.items()}
CLASSES = np.array(photos.class_names, dtype=object)
decided, truth = found.probabilities[found.counted].argmax(1), test.labels[found.counted]
copies = int((~found.counted).sum())
untested = len(CLASSES) - len(truth.unique())
strange = {
    name: int(tables[name].unfamiliar.sum())
    for name in ("predictions", "labelled")
    if name in tables
}
ignored = f" This model is already blind to cue {', '.join(map(str, found.ignored))}." * bool(
    found.ignored
)
actions = {
    "Check the [suspect labels](#Suspect-labels)": len(found.suspects),
    "Remove the [near-duplicates](#Duplicates), in pairs": len(found.duplicates),
    "Distrust the decisions on [unfamiliar photos](#Unfamiliar-photos)": sum(strange.values()),
    "Add different photos to the classes that have none in this score": untested,
    "See why files or rows were [left out](#Left-out)": len(left_out),
}
steps = [f"1. **{action}:** {count:,}." for action, count in actions.items() if count]
look = (
    "1. **Look at the first [cues](#Cues).** If one is a watermark, a border or a backdrop, run "
    f"again with its number as `IGNORE`.{ignored}"
)
say(
    f"The classifier gets **{proportion(decided == truth, '.1f')} percent** of {len(truth):,} "
    f"held-out photos right. Test photos that are not counted, being copies: {copies:,}.\n\n"
    + "\n".join([look] * bool(found.cues) + steps)
)

# %% [markdown]
# ## Accuracy

# %%
counts = confusion_matrix(truth, decided, labels=range(len(CLASSES)))
tuning = f"fine-tuned for {epochs} epochs from" if epochs else "frozen, with"
MODEL = f"{credit}. {BACKBONE} at about {SIZE} pixels, {tuning} α={found.alpha:g}."
say(
    f"There are {len(CLASSES)} classes, with {len(photos):,} training and {len(test):,} test "
    f"photos, by {'their own' if own_split else 'our'} split. Brackets hold a 95% interval. "
    f"With every class counted equally the accuracy is {found.summary['balanced']:.1%}. Always "
    f"naming the commonest class would give {counts.sum(1).max() / len(truth):.1%}. "
    "Every decision is in `predictions.csv`."
)

# %% [markdown]
# These classes have the most mistakes. The picture numbers them as the table does.

# %%
wrong = counts - np.diag(counts.diagonal())
weakest = np.sort(np.argsort(-wrong.sum(1), kind="stable")[:20])
by_class = pd.DataFrame(
    {
        "class": CLASSES,
        "test photos": counts.sum(1),
        "mistakes": wrong.sum(1),
        "most often taken for": np.where(wrong.any(1), CLASSES[wrong.argmax(1)], ""),
    }
).iloc[weakest]
show_table(study, by_class.sort_values("mistakes", ascending=False, kind="stable"))

columns = np.union1d(weakest, wrong[weakest].argmax(1)[wrong[weakest].any(1)])
part = counts[np.ix_(weakest, columns)]
confusion_figure, axes = style.subplots(
    size=(max(6, 2.5 + 0.25 * len(columns)), 2.5 + 0.2 * len(weakest))
)
shading = {"cmap": "Blues", "vmin": 0, "vmax": 100, "cbar_kws": {"label": "% of the class"}}
rates = pd.DataFrame(100 * part / counts.sum(1)[weakest, None].clip(min=1), weakest, columns)
sns.heatmap(
    rates,
    annot=np.where(part, part.astype(str), ""),
    fmt="",
    xticklabels=1,
    yticklabels=1,
    ax=axes,
    **shading,
)
axes.tick_params(axis="y", rotation=0)
axes.set(xlabel="predicted class", ylabel="labelled class", title="Test photos")
show_figure(study, confusion_figure, "your_images_confusion", MODEL)

# %% [markdown]
# ## Mistakes, and their reasons
#
# These test photos gave their own label the least probability. The numbered regions spoke most for
# the predicted class *rather than* the label: red for it, and blue against. Beside each region are
# the training regions that look most like it.

# %%
own_probability = found.probabilities[range(len(test)), test.labels]
mistaken = found.counted & (found.probabilities.argmax(1) != test.labels)
worst = [index for index in own_probability.argsort().tolist() if mistaken[index]][:5]
reasoned = {index: explainer.explain(test[index][0], versus=test[index][1]) for index in worst}
for index, e in reasoned.items():
    show_html(cards.explanation(e.account, test.names[index], test[index][1]), repr(e))
if not worst:
    say("The model made no mistake.")

# %% [markdown]
# ## Cues
#
# A cue is something that a class relies on, and that recurs almost exactly in its photos. Some cue
# is always first, and most are honest: a stove does mean a kitchen. **The ranking suggests, and you
# decide.** `cues.csv` lists them all.

# %%
for number in sorted({*range(min(6, len(found.cues))), *found.ignored}):
    remark = " (ignored by this model)" * (number in found.ignored)
    show_html(
        cards.cue_row(found.cues[number], number, found.cues.class_names, remark), f"cue {number}"
    )
if not found.cues:
    say("No cue was found.")

# %% [markdown]
# ## Duplicates
#
# Resized, mirrored, rotated or cropped copies. A copy in the test set would flatter the score, so
# it is not counted. `duplicates.csv` lists every pair.

# %%
for first, second, likeness in found.duplicates[:8]:
    pair = [(*found.photo(item), item.split) for item in (first, second)]
    shown = [
        cards.card(pixels, f"{label}, in {split}", name, side=170)
        for pixels, name, label, split in pair
    ]
    show_html(cards.row(shown, f"Likeness {likeness:.2f}"), " and ".join(each[1] for each in pair))
if not found.duplicates:
    say("No near-duplicate was found. Exact copies are among the files left out.")

# %% [markdown]
# ## Suspect labels
#
# To a classifier that has not seen them, another class is much likelier for these photos. Look
# before you relabel: a rare view is suspect too. `suspects.csv` lists them all, the worst first.

# %%
suspects = [(*found.photo(each.item), CLASSES[each.likelier]) for each in found.suspects[:10]]
shown = [
    cards.card(pixels, f"labelled: {label}\nlikelier: {likelier}", name, side=170)
    for pixels, name, label, likelier in suspects
]
show_html(cards.row(shown) if shown else "No label is suspect.", f"{len(found.suspects)} suspects")

# %% [markdown]
# ## Unfamiliar photos
#
# These are unlike any training photo, so their class is a guess, however sure it sounds. About one
# ordinary photo in a hundred is flagged too.

# %%
strangers = [
    cards.card(own[index][0], f"predicted: {row['taken for']}", row.file, side=170)
    for name, own in [("labelled", found.unlabelled), ("predictions", test)]
    if strange.get(name)
    for index, row in tables[name][tables[name].unfamiliar].head(5).iterrows()
]
show_html(
    cards.row(strangers) if strangers else "No photo is unfamiliar.",
    f"{len(strangers)} unfamiliar photos",
)
if "labelled" in tables:
    say("## New photos\n\n`labelled.csv` has a class for each. These are the least sure:")
    show_table(study, tables["labelled"].nsmallest(15, "probability").set_index("file"))

# %% [markdown]
# ## Left out

# %%
if left_out:
    show_table(study, tables["left_out"].set_index("file").head(40))
say(f"All {len(left_out):,} are in `left_out.csv`." if left_out else "Every file was used.")

# %% [markdown]
# ## The model
#
# α=1 averages the backbone's features, and a larger α favours the strongest ones. It was chosen by
# five-fold cross-validation on training photos alone, for the least loss. Often the curve is flat,
# and the choice hardly matters.

# %%
alpha_figure, (by_loss, by_accuracy) = style.subplots(1, 2, size=(9, 3.5))
trials, answers = found.trials.values(), found.trial_labels
each_loss = [F.cross_entropy(logits, answers, reduction="none") for logits in trials]
each_right = [100.0 * (logits.argmax(1) == answers) for logits in trials]
for axes, values, label in [
    (by_loss, each_loss, "loss (nats)"),
    (by_accuracy, each_right, "accuracy (%)"),
]:
    style.band(axes, [*found.trials], [*map(estimate, values)], style.BLUE, marker="o")
    axes.axvline(found.alpha, color=style.INK, linestyle=":", label=f"chosen: α={found.alpha:g}")
    axes.set(xlabel="α", ylabel=f"cross-validated {label}", xticks=[*found.trials])
by_loss.legend()
spread = f"95% intervals over {len(answers):,} training photos."
show_figure(study, alpha_figure, "your_images_alpha", f"{MODEL} {spread}")

# %% [markdown] tags=["not-in-report"]
# The mistakes and the suspects are also saved as pictures. Their font lacks some scripts, such as
# Chinese, which the cells above show. Then everything is written to the output folder.

# %% tags=["not-in-report"]
warnings.filterwarnings("ignore", "Glyph .* missing from font")
if worst:
    mistakes_figure, panels = style.explanations(min(3, len(worst)))
    for panel, (index, e) in zip(panels, reasoned.items(), strict=False):
        e.plot(figure=panel, label=test[index][1])
    show_figure(study, mistakes_figure, "your_images_mistakes", MODEL, photo=True, shown=False)
suspects_figure, frames = style.subplots(2, 5, size=(12, 6.2))
for axes, (pixels, _, label, likelier) in zip(frames.flat, suspects, strict=False):
    style.picture(axes, pixels)
    axes.set_title(
        f"labelled: {label}\nlikelier: {likelier}", fontsize=9, parse_math=False, wrap=True
    )
for axes in frames.flat:
    axes.set_axis_off()
show_figure(study, suspects_figure, "your_images_suspects", MODEL, photo=True, shown=False)

found.save(figures=drafts.name if drafts else None)

# %% [markdown] tags=["not-in-report"]
# ## Explore
#
# Pick a test photo and a class, then click the photo. The explorer shows the reasons in the region
# under your click. It needs a running kernel; [the manual](../docs/your-images.md#the-explorer) has
# a picture of it.

# %% tags=["not-in-report"]
Explorer(explainer, test)

# %% [markdown] tags=["not-in-report"]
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

# %% tags=["not-in-report"]
reloaded = orderless.folder.load(OUTPUT, study.device)
again = reloaded.explain(test[0][0]).logits.double().softmax(0).cpu()
torch.testing.assert_close(again, found.probabilities[0], rtol=0, atol=1e-3)

# %% [markdown] tags=["not-in-report"]
# ## To try
#
# - If the classes differ in small details, set `size` to 448.
# - Set `ignore` to a cue's number, and see what the accuracy owed to it.
