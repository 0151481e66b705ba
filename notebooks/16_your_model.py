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
# Give `Explainer.fit` a trained model and photos of its classes, ideally those that it was trained
# on. It changes neither. It then shows which regions of a photo made a decision, and which regions
# of the training photos look like them to the model. We try that on an ImageNet network with a
# small folder of huskies and wolves, see how it works, and then catch a classifier that calls a
# husky a wolf. It all takes about two minutes on one core. [How to read these
# notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick" has synthetic images in place of the photos
device = None  # None: CUDA if present
retrain = False  # has no effect here
model = "resnet18.a1_in1k"  # any of timm's ImageNet classifiers

# %%
import timm
from torchvision.datasets import ImageFolder

from lab.data.huskies import huskies_and_wolves
from orderless import Explainer

folders = huskies_and_wolves(profile)
imagenet = timm.create_model(model, pretrained=True)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(imagenet))
names = [each.split(",")[0] for each in timm.data.ImageNetInfo().label_descriptions()]

HUSKY, WOLF = 250, 269  # their numbers among ImageNet's 1,000 classes
some_photos = ImageFolder(folders.train, transform, lambda label: WOLF if label else HUSKY)
explainer = Explainer.fit(imagenet, some_photos, class_names=names, progress=False)

first_wolf = min(sorted(folders.test.iterdir())[-1].iterdir())
explainer.explain(first_wolf, target=WOLF)

# %% [markdown]
# The **score** is the class's logit. On the left, red contours ring the places that raise it. Each
# numbered box is a **reason**, a region that adds much to the score. Its row shows the training
# regions whose features are most like the reason's. You can ask about any of ImageNet's classes,
# but only the two of which we gave photos get such regions.
#
# `explain` took a path, and sent it through the data set's transform. Nothing is approximated: the
# logits are the model's own. The score is the sum of the reasons, the rest of the photo, and the
# last layer's bias.

# %%
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchvision import transforms

from lab.runs.study import Study
from lab.show import style
from lab.show.display import say, show_figure

chosen = None if model == "resnet18.a1_in1k" else model
study = Study("16_your_model", profile, device, retrain, model=chosen)

e = explainer.explain(first_wolf, target=WOLF)
pixels = transform(Image.open(first_wolf).convert("RGB"))
assert_close(e.logits, imagenet.eval()(pixels[None])[0], rtol=0, atol=1e-3)
assert abs(sum(reason.amount for reason in e.reasons) + e.rest + e.bias - e.score) < 1e-3
print(e)

# %% [markdown]
# The last line splits the same score another way. A trained last layer is close to a weighted sum
# of its training photos' features, so [each photo adds a part](07_influence.ipynb) of any score.
# This network learned from ImageNet and not from our few photos, so some is left over.

# %% [markdown]
# ## How it works
#
# A network ends in a **feature map**, with a vector $y_i$ at each of $n$ locations, and a **head**
# that turns the map into scores. If the head is a mean and a linear layer $w$, the score is
# $\sum_i w^\top y_i / n + b$, and each location's part is plain to see.
#
# A hidden layer spoils that, since a ReLU of a sum is no sum of ReLUs. Here is such a head, on a
# map of four locations with three channels.

# %%
torch.manual_seed(3)
y = torch.rand(4, 3)
hidden, last = nn.Linear(3, 6).requires_grad_(False), nn.Linear(6, 2).requires_grad_(False)
before = hidden(y.mean(0))
score = last(before.relu())[0]
before

# %% [markdown]
# But for this one image, the ReLU only lets some units through. Call that mask the **gate** $g$,
# and hold it fixed. With the hidden layer's weights $V$ and bias $c$, and $\circ$ for the entrywise
# product, the score is a sum again:
#
# $$s = w^\top \Big(g \circ \big(V \, \tfrac1n \textstyle\sum_i y_i + c\big)\Big) + b
# = \sum_i \underbrace{w^\top (g \circ V y_i) / n}_{\text{evidence at } i}
# + \underbrace{w^\top (g \circ c)}_{\text{no location}} + b.$$

# %%
gate = before > 0
evidence = (gate * (y @ hidden.weight.T) / len(y)) @ last.weight[0]
unlocated = (gate * hidden.bias) @ last.weight[0]
assert_close(evidence.sum() + unlocated + last.bias[0], score)
evidence

# %% [markdown]
# Each location's term, its **evidence**, is $y_i$ times the score's gradient with respect to $y_i$,
# as in HiResCAM (Draelos and Carin). So autograd can do this algebra for us, and it holds a ReLU's
# gate fixed without being asked.
#
# Other layers need help. A smooth activation $f$ can be written as $x$ times the gate $f(x) / x$,
# and we must tell autograd to treat that gate as a constant. LibraGrad (arXiv 2411.16760) does the
# same for a norm's denominator and for attention's weights. If a gate is not held, the parts no
# longer add up:


# %%
def miss(activation: nn.Module) -> float:
    """How far gradient times activation, for the map and the hidden bias, is from the score."""
    features, shift = y.clone().requires_grad_(), hidden.bias.clone().requires_grad_()
    smooth_score = last(activation(features.mean(0) @ hidden.weight.T + shift))[0]
    smooth_score.backward()
    parts = (features * features.grad).sum() + shift @ shift.grad + last.bias[0]
    return (parts - smooth_score).abs().item()


class HeldGELU(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * (F.gelu(x) / x).detach()


assert miss(HeldGELU()) < 1e-6 < miss(nn.GELU())
say(f"With a plain GELU the parts miss the score by {miss(nn.GELU()):.3f}. Held, they add up.")

# %% [markdown]
# The library does this to whatever lies between a model's feature map and its last layer. On our
# toy, whose "image" is the map itself, it finds the same evidence.

# %%
toy = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), hidden, nn.ReLU(), last)
toy_set = [(torch.rand(3, 2, 2), number % 2) for number in range(8)]
toy_explainer = Explainer.fit(toy, toy_set, progress=False)
assert_close(toy_explainer.evidence(y.T.reshape(3, 2, 2), target=0), evidence)

# %% [markdown]
# ## Huskies and wolves
#
# In this training set the wolves were photographed in snow and the huskies on grass, as in the
# well-known example of Ribeiro, Singh and Guestrin. We train a new head for these two classes, with
# a hidden layer, in plain PyTorch and with the usual augmentation.

# %%
*_, normalize = transform.transforms
crop = transforms.RandomResizedCrop(pixels.shape[1:], scale=(0.3, 1))
augment = transforms.Compose(
    [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalize]
)
loader = DataLoader(ImageFolder(folders.train, augment), batch_size=16, shuffle=True)

torch.manual_seed(0)
backbone = timm.create_model(model, pretrained=True, num_classes=0).requires_grad_(False).eval()
width, classes = backbone(pixels[None]).shape[1], len(loader.dataset.classes)
head = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, classes))
classifier = nn.Sequential(backbone, head).to(study.device)
optimiser = torch.optim.Adam(head.parameters(), 3e-3)
for _ in range(study.pick(quick=1, standard=8, paper=8)):
    for images, labels in loader:
        F.cross_entropy(classifier(images.to(study.device)), labels.to(study.device)).backward()
        optimiser.step()
        optimiser.zero_grad()

# %% [markdown]
# `fit` takes the loader as it is. We pass `transform` to replace the random augmentation, so that
# each training photo is seen as it would be in a test.

# %%
own = Explainer.fit(classifier, loader, transform=transform, progress=False)
usual, swapped = ImageFolder(folders.test, transform), ImageFolder(folders.swapped, transform)
usual_right = own.predict(usual) == torch.tensor(usual.targets)
swapped_right = own.predict(swapped) == torch.tensor(swapped.targets)
say(
    f"It gets {usual_right.sum()} of {len(usual)} test photos right. With huskies on snow and "
    f"wolves off it, it gets {swapped_right.sum()} of {len(swapped)}."
)

# %% [markdown]
# So it has learned the animals well. But take the husky on snow that scores highest as a wolf, and
# ask why wolf *rather than* husky.

# %%
huskies = [path for path, label in swapped.samples if label == 0]
mistake = max((own.explain(path, target=1, versus=0) for path in huskies), key=lambda e: e.score)
figure, (panel,) = style.explanations(1)
mistake.plot(figure=panel, label=0)
about = (
    f"{folders.credit}. A frozen {model} with an MLP head. The husky that scores most as a wolf."
)
show_figure(study, figure, "your_model_reasons", about, photo=True)

# %% [markdown]
# The first two reasons lie mostly beside the animal, on snowy ground and a snowy railing, and most
# of their matches have snow in them. The third is its legs in the snow. So the setting speaks for
# wolf here, more than the animal does.
#
# An explanation covers only the layers after the last feature map. It says that the model finds a
# training region similar to the reason, not that this region shaped the earlier layers. [The
# faithfulness notebook](12_faithfulness.ipynb) tests the reasons on five kinds of network, and [the
# next one](17_shortcuts.ipynb) looks for shortcuts across a whole training set.
#
# ## To try
#
# - Ask what spoke for the husky, with `own.explain(huskies[0], target=0, versus=1)`.
# - Set `model` to `"vit_tiny_patch16_224"`, whose head is a class token.
# - Pass your own model and loader. [The manual](../docs/your-model.md) says what `fit` reads.
