# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A tour in five minutes
#
# Pooling shrinks a feature map, and so decides what a network forgets. This tour shows two
# published ways to pool, and a way to explain a classifier that grew out of the second:
#
# 1. **Rank pooling** looks past a window's largest value.
# 2. **α-pooling** slides between a plain average and an average of which features occur together.
# 3. **Influence matching** traces a decision to regions of the training images.
#
# The first is from Horváth's *Sorted Pooling in Convolutional Networks for One-shot Learning*, and
# the other two from *Generalized orderless pooling performs implicit salient matching* by Simon et
# al.
#
# If you run this notebook, it uses small synthetic images and takes under a minute. The outputs
# that you see now come from real photos: set `profile = "standard"` for those, and allow a few
# minutes. [How to read these notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "quick"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False  # the tour stores no results, so it always trains

# %% tags=["folded"]
import timm
import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from lab.data.huskies import huskies_and_wolves
from lab.data.tasks import bird_setup
from lab.runs.study import Study
from lab.show import style
from lab.show.display import say, show_figure
from orderless import AlphaNet, AlphaPool, Explainer, KthMaxPool2d, SortedPool2d, replace_max_pools

study = Study("00_tour", profile, device, retrain)
_ = torch.manual_seed(0)

# %% [markdown]
# ## 1. Look past the maximum
#
# One of these windows holds a patch of responses, and the other a lone spike. Max pooling cannot
# tell them apart.

# %%
patch = [[8.0, 7, 0], [6, 5, 0], [0, 0, 0]]
spike = [[8.0, 0, 0], [0, 0, 0], [0, 0, 0]]
windows = torch.tensor([[patch], [spike]])  # (batch, channels, height, width)
nn.MaxPool2d(3)(windows).flatten()

# %% [markdown]
# Rank pooling comes in two kinds. The **k-th max** takes the k-th largest value, so it is high only
# if at least k cells are.

# %%
KthMaxPool2d(3, k=2)(windows).flatten()

# %% [markdown]
# **Sorted pooling** learns, for each channel, a weighted mean of the largest few values. By default
# the weights start equal.

# %%
SortedPool2d(channels=1, kernel_size=3, ranks=4)(windows).flatten().detach()

# %% [markdown]
# One call puts it into an existing model. There the pool starts as almost a max pool, so a model
# that is already trained would keep what it knows.

# %%
resnet = replace_max_pools(torchvision.models.resnet18(), torch.rand(1, 3, 64, 64))
resnet.maxpool

# %% [markdown]
# Does it help? In our experiments, only with very little data. See [the
# derivation](01_rank_pooling.ipynb) and [the MNIST experiments](02_mnist.ipynb).
#
# ## 2. Keep what occurs together
#
# A network's last pool averages over the whole image. Here are two tiny feature maps. Each has two
# locations, and a channel for *red* and one for *round*. Only the first has something that is both.

# %%
together, apart = [[2.0, 0], [2, 0]], [[2.0, 0], [0, 2]]
maps = torch.tensor([together, apart])  # (batch, channels, locations)
maps.mean(2)

# %% [markdown]
# The average cannot tell them apart. **α-pooling** averages a product for each *pair* of channels
# $a$ and $b$: with $y_a$ and $y_b$ for their values at a location, that is $y_a^{\alpha - 1} \,
# y_b$. At α=1 the first factor is 1, so we get the plain averages back. At α=2 it is the plain
# product, which is called bilinear pooling. α can be set by hand, as here, or
# [learned](05_alpha_pooling.ipynb).

# %%
AlphaPool(alpha=2.0, eps=0)(maps).detach()  # red·red, red·round, round·red, round·round

# %% [markdown]
# ## 3. Ask why
#
# A class's *score* is its logit. Two facts let us take it apart.
#
# - Each gradient step adds multiples of the training images' pooled vectors to the last layer's
#   weights. So a score is a weighted sum of dot products with those vectors. We call each term that
#   training image's **influence**.
# - A pooled vector is a sum over locations. So each dot product is [a sum over pairs of
#   locations](06_salient_matching.ipynb), one in either image.
#
# To see that at work, we put α-pooling on a pretrained network, and fit its last layer to photos of
# birds.

# %%
setup = bird_setup(study)
train_set, test_set = setup.load()
net = AlphaNet.from_timm(setup.backbone, len(train_set.class_names), alpha=2.0).to(study.device)
explainer = Explainer.fit(net, train_set, class_names=train_set.class_names)

# %% [markdown]
# Now we explain the last test image. The numbered boxes are its **reasons**: the regions that added
# most to the score. Beside each stand the regions of training photos that look most like it.

# %%
image, label = test_set[len(test_set) - 1]
e = explainer.explain(image)
figure, (panel,) = style.explanations(1)
e.plot(figure=panel, label=label)
show_figure(study, figure, "alpha_tour", f"{setup.describe()} α=2.", photo=True)

# %% [markdown]
# This is no approximation. The influences of all training images, with the last layer's bias, add
# up to the score.

# %%
total = e.influence.sum() + e.bias
assert abs(total - e.logits[e.target]) < 1e-5 * e.influence.abs().sum()
say(f"The influences and the bias add up to {total:.3f}. The logit is {e.logits[e.target]:.3f}.")

# %% [markdown]
# Simon et al. give a formula for what each pair of regions adds. Its terms add up to the score
# under one condition: the last layer must sit directly on the pool. This network, like those of
# their experiments, takes a square root and normalises in between. We use an extended formula that
# is exact in that case too. [The influence notebook](07_influence.ipynb) derives both.
#
# ## 4. Ask your own model
#
# None of this needs α-pooling. Here is an ordinary ResNet, whose last layer we train in plain
# PyTorch to tell huskies from wolves. In its training photos, every wolf stands on snow.

# %%
folders, transform = huskies_and_wolves(profile), timm.data.create_transform(224)
photos = ImageFolder(folders.train, transform)

torch.manual_seed(0)
model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(photos.classes))
model.eval().requires_grad_(False)

optimiser = torch.optim.Adam(model.fc.requires_grad_().parameters(), 0.01)
for _ in range(study.pick(quick=1, standard=5, paper=5)):
    for images, labels in DataLoader(photos, batch_size=16, shuffle=True):
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
        optimiser.zero_grad()

# %% [markdown]
# `Explainer.fit` takes the model as it is. We show it huskies on snow, take the one that it finds
# most wolf-like, and ask what speaks for wolf rather than husky.

# %%
own_explainer = Explainer.fit(model, photos, progress=False)
huskies = [path for path, kind in ImageFolder(folders.swapped).samples if kind == 0]
answers = [own_explainer.explain(path, target=1, versus=0) for path in huskies]
why_wolf = max(answers, key=lambda answer: answer.score)

own_figure, (own_panel,) = style.explanations(1)
why_wolf.plot(figure=own_panel, label=0)
about = f"{folders.credit}. A ResNet-18 with a trained last layer. The most wolf-like husky."
show_figure(study, own_figure, "tour_own_model", about, photo=True)

# %% [markdown]
# The model gets this one wrong. The dog's head and back speak for husky, but the snow all around it
# speaks for wolf. The caption's last sentence splits the score by training photo. Some is left
# over, because weights that Adam trained from a random start are only roughly a sum of training
# vectors. [The notebook on your own model](16_your_model.ipynb) shows how this works for other
# networks.
#
# ## To try
#
# - See what *lowers* a score, with `explainer.explain(image, against=True)`. In a notebook, an
#   explanation draws itself.
# - Ask why the predicted class beat class 0, with `explainer.explain(image, versus=0)`.
