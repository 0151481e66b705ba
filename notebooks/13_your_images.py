# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # What does a classifier see in these photos?
#
# Give the `orderless` package a folder with a subfolder for each class. It trains a classifier on a
# pretrained network, and tests it on photos that it holds out. Then it writes one page on what is
# wrong with the photos: duplicates, wrong labels, and *shortcuts* such as a watermark that gives a
# class away. A terminal is enough:
#
# ```sh
# python -m orderless report ~/photos ~/photos-explained
# ```
#
# This notebook does the same from Python, on an example that takes a few minutes. **To use your own
# photos,** start JupyterLab with `make lab`. That makes [a copy of this
# notebook](../yours/13_your_images.ipynb) where git ignores it, so your photos cannot end up in a
# commit. Set `folder` there. Nothing in that folder is changed. [The
# manual](../docs/your-images.md) explains the layouts, the formats and each parameter.

# %% tags=["parameters"]
folder = None  # <class>/… or train/<class>/… and test/<class>/…; None: the example
output = None  # where results go; None: a folder of its own in build/your_images/
labels = None  # a CSV of file and class, and perhaps split, in place of subfolders
unlabelled = None  # a folder of photos to label
ignore = None  # a shortcut for the classifier to ignore; the report gives the value to paste
backbone = None  # any timm model; None: convnext_tiny.fb_in22k
size = None  # photos keep their proportions, and get about size² pixels; None: 224
epochs = 0  # how long to fine-tune the backbone; 0 leaves it frozen
profile = "standard"  # "quick", "standard" or "paper"
device = None  # "cpu" or "cuda"; None: CUDA if present
retrain = False  # has no effect: this notebook stores no runs, and always trains

# %% tags=["folded"]
import os
import re
import zlib
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torchvision.datasets.utils import download_and_extract_archive

import orderless.folder
from orderless.influence.explorer import Explorer

# papermill only warns of a misspelt parameter. It puts those that it is given in a cell.
for cell in globals().get("In", []):
    if cell.startswith("# Parameters\n"):
        known = "folder output labels unlabelled ignore backbone size epochs profile device retrain"
        if odd := set(re.findall(r"^(\w+) =", cell, re.M)) - set(known.split()):
            raise ValueError(f"there is no parameter {odd.pop()}, only {known}")

HERE = Path.cwd()
HOME = HERE.parent if (HERE.parent / "lib/orderless").is_dir() else HERE
is_tracked = HERE == HOME / "notebooks" and "13_your_images." in os.getenv("JPY_SESSION_NAME", "")
if is_tracked and (folder or unlabelled):
    raise RuntimeError("git would see your photos here. Use yours/13_your_images.ipynb instead.")
BACKBONE, SIZE = {
    "quick": ("resnet18.a1_in1k", 96),
    "standard": ("convnext_tiny.fb_in22k", 224),
    "paper": ("vgg16.tv_in1k", 448),
}[profile]

# %% [markdown]
# ## An example with faults
#
# We take four classes of the data set *15 Scenes* (Lazebnik, Schmid and Ponce), and spoil them as
# real collections get spoilt. Most bedrooms come from an agency that signs its photos, one photo is
# saved twice, and one is filed wrongly. The `quick` profile has coloured noise in place of the
# photos.

# %% tags=["folded"]
CLASSES = ["Bedroom", "Kitchen", "LivingRoom", "Office"]
SCENES, COMMIT = "Scene-Recognition-with-Bag-of-Words", "1bbc11cd060f792b54b86baa8a5f7483133b9f2c"


def originals(name: str) -> list[Image.Image]:
    if profile == "quick":
        tint = torch.eye(4)[CLASSES.index(name), :3]
        noise = (255 * (0.6 * torch.rand(12, 8, 8, 3) + 0.4 * tint)).byte()
        return [Image.fromarray(each.numpy()).resize((256, 256)) for each in noise]
    scenes = HOME / Path(os.getenv("ORDERLESS_DATA") or "data").expanduser() / "Scene15"
    if not scenes.exists():
        url = f"https://github.com/lionelmessi6410/{SCENES}/archive/{COMMIT}.zip"
        scenes = HOME / "build" / f"{SCENES}-{COMMIT}/data"
        download_and_extract_archive(url, str(HOME / "build"))
    return [Image.open(path) for path in sorted(scenes.glob(f"train/{name}/*.jpg"))[:60]]


def spoilt_example(place: Path) -> Path:
    torch.manual_seed(0)
    for name in CLASSES:
        (place / name).mkdir(parents=True, exist_ok=True)
        for number, photo in enumerate(originals(name)):
            if name == "Bedroom" and number % 5:
                corner, font = (10, photo.height - 36), ImageFont.load_default(22)
                pen = ImageDraw.Draw(photo)
                pen.text(corner, "© Hotel Pics", "white", font, stroke_width=2, stroke_fill="black")
            photo.save(place / name / f"{number}.jpg")
    Image.open(place / "Kitchen/3.jpg").reduce(2).save(place / "Kitchen/3 small.jpg")
    (place / "Office/7.jpg").replace(place / "Kitchen/107.jpg")
    return place


if folder is None:
    source = spoilt_example(HOME / "build" / profile / "example")
    print(f"The example, with profile {profile}.")
else:
    source = Path(str(folder)).expanduser().resolve()
own_folder = HOME / "build/your_images" / f"{source.name}-{zlib.crc32(bytes(source)):08x}"
results = own_folder if output is None else Path(str(output))

# %% [markdown]
# ## The report
#
# `examine` does the work, and `save` writes `report.html`, the tables and the model. Here are the
# findings with which the page opens.

# %%
orderless.folder.check_output(results)  # so that a clash with a file of yours shows at once
found = orderless.folder.examine(
    source,
    results,
    labels=labels and str(labels),
    unlabelled=unlabelled and str(unlabelled),
    ignore=ignore,
    backbone=backbone or BACKBONE,
    size=SIZE if size is None else size,
    epochs=epochs,
    device=device,
)
found.save(report=True)
print(found)
print("The report is in", "build/your_images/" if output is None else results)

# %% [markdown]
# For each finding, the page has a picture, the files, and what to do. A *mark* is any recurring
# overlay or border. The bedrooms' is our signature. The offices' is a white band along one edge,
# which came with the data set. The doubtful labels are suspects to check by eye, since some rooms
# are hard to tell apart.
#
# The findings on marks and backgrounds come from a list of *cues*, the things that recur in a
# class's photos. [The shortcuts notebook](17_shortcuts.ipynb) shows how they are found. Here are
# the first four, with the suspected shortcuts in red. These counts are of the training photos
# alone, so they are lower than those above. Look before you act. The kitchens' "background" is
# flagged because it is so much rarer in other rooms, but it shows cabinets, which are a fair clue.

# %%
found.cues.plot(4)

# %% [markdown]
# ## Explore
#
# Pick a test photo and a class, then click the photo, to see the training regions that look most
# like that spot. This needs a running kernel; [the manual](../docs/your-images.md#the-explorer) has
# a picture of it.

# %%
Explorer(found.explainer, found.survey.test)

# %% [markdown]
# ## Use the model elsewhere
#
# The output folder holds all that the model needs, so any process can load it, even once your
# photos have moved. `explainer.train_set.read(path)` prepares a new photo. Here we load the model,
# and explain a test photo. Regions are given by their left, top, right and bottom edges, in pixels.

# %%
explainer = orderless.folder.load(results, found.explainer.descriptors.device)
photo, label = found.survey.test[0]
explanation = explainer.explain(photo)
torch.testing.assert_close(explanation.logits, found.explainer.explain(photo).logits)
print(explanation)

# %% [markdown]
# ## To try
#
# - Open the report, and copy the `--ignore` value under the watermark into `ignore`. The classifier
#   then learns to disregard the watermark, and the page says what that changed.
# - For a model that you have trained, call `explainer.report(test_set, "report.html")`.
