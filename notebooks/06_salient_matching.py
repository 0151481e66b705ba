# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Pooling is matching
#
# An orderless pool throws away where everything was. How can it tell one warbler from another? The
# answer of Simon et al. is that comparing two pooled images compares every place in one with every
# place in the other, and that strong features on the object win. We derive that, draw it, and count
# how much of the comparison really falls on the bird. Equation and figure numbers are those of
# their *Generalized orderless pooling performs implicit salient matching*.
#
# In short: the similarity of two bird photos comes far more from the two birds than their size
# would suggest. [α-pooling](05_alpha_pooling.ipynb) has an exponent α that favours strong features,
# and the larger it is, the more the birds dominate. Matches between different scales exist, but in
# most of our examples they are not the strongest.
#
# It takes under a minute with the stored results, and its photo figures need the data set. [How to
# read these notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
pairs = None  # how many pairs of photos to measure in each class; None: the profile's number

# %% tags=["folded"]
import math
from dataclasses import dataclass
from itertools import permutations, product

import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Rectangle
from torch import Tensor
from torch.testing import assert_close

from lab.data.tasks import Birds, BirdSetup, bird_setup
from lab.runs.frozen import FrozenBackbone
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row
from lab.show import style
from lab.show.claims import Claims, Setting
from lab.show.display import say, show_figure
from lab.show.stats import estimate
from orderless import AlphaNet, AlphaPool
from orderless.influence import cell_boxes, pair_kernel

study = Study("06_salient_matching", profile, device, retrain, pairs=pairs)
_ = torch.manual_seed(0)

# %% [markdown]
# ## Eq. 5: every place with every place
#
# Start with plain averages. If one image has the features 1 and 3, and another has 2 and 4, then
# the product of their means is $2 \cdot 3 = 6$. So is the mean of all four products,
# $(2 + 4 + 6 + 12) / 4$. A product of sums is a sum over pairs.
#
# The same goes for [α-pooling](05_alpha_pooling.ipynb). An image has $n$ locations, each with a
# feature $y_i$ of $D$ channels. Let $u_i$ be that feature with every entry raised to the power
# $\alpha - 1$. The pool is the matrix $A = \frac1n \sum_i u_i y_i^\top$. With a tilde for the
# second image, the similarity of two pools, or their **kernel**, is
#
# $$\begin{aligned}
# \langle A, \tilde A \rangle
# &= \sum_{a,b} \Big(\frac1n \sum_i u_{ia} \, y_{ib}\Big)
#    \Big(\frac1{\tilde n} \sum_j \tilde u_{ja} \, \tilde y_{jb}\Big) \\
# &= \frac1{n \tilde n} \sum_{i,j} \Big(\sum_a u_{ia} \, \tilde u_{ja}\Big)
#    \Big(\sum_b y_{ib} \, \tilde y_{jb}\Big) \\
# &= \frac1{n \tilde n} \sum_{i,j} \langle u_i, \tilde u_j \rangle \,
#    \langle y_i, \tilde y_j \rangle.
# \end{aligned} \tag{5}$$


# %%
def locations(feature_map: Tensor) -> Tensor:
    """A feature map (1, D, height, width) -> its local features (n, D)."""
    return feature_map[0].flatten(1).T


def kernel(y: Tensor, other: Tensor, alpha: float) -> Tensor:
    """Eq. 5's term for each pair (i, j), for features that are never negative."""
    u = y ** (alpha - 1)
    other_u = other ** (alpha - 1)
    return (u @ other_u.T) * (y @ other.T)


one_map, other_map = (
    torch.randn(1, 8, 3, 4).double().relu(),
    torch.randn(1, 8, 5, 2).double().relu(),
)
y, other = locations(one_map), locations(other_map)
for alpha in (1, 1.5, 2, 3):
    pool = AlphaPool(alpha, learn=False, eps=0)
    assert_close(pool(one_map)[0] @ pool(other_map)[0], kernel(y, other, alpha).mean())
assert_close(pair_kernel(y**2, y, other**2, other), kernel(y, other, 3))

# %% [markdown]
# At α=1 every $u_i$ is all ones, so a pair counts by its inner product, times the constant $D$. At
# α=2, which is called bilinear pooling, it counts by the *square* of that. So average and bilinear
# pooling make the same matches, and differ only in how much the best ones outweigh the rest.

# %%
assert_close(kernel(y, other, 1), 8 * y @ other.T)
assert_close(kernel(y, other, 2), (y @ other.T) ** 2)

# %% [markdown]
# ## Eq. 6: close, and strong
#
# When is an inner product large? Expand the squared distance,
# $\lVert y_i - \tilde y_j \rVert^2 = \lVert y_i \rVert^2 + \lVert \tilde y_j \rVert^2 - 2 \langle
# y_i, \tilde y_j \rangle$, and solve for the last term:
#
# $$\langle y_i, \tilde y_j \rangle = \tfrac12 \big(\lVert y_i \rVert^2 +
# \lVert \tilde y_j \rVert^2 - \lVert y_i - \tilde y_j \rVert^2\big) \tag{6}$$
#
# The paper writes this loosely, with a sum over $i, j$ on one side only; it holds for each pair. A
# good match is *close*, but also *strong* at both ends, which means that both features have a large
# norm. Two patches of empty sky are close, but weak, so they count for less.

# %%
strengths = y.norm(dim=1)[:, None] ** 2 + other.norm(dim=1) ** 2
assert_close(y @ other.T, (strengths - torch.cdist(y, other) ** 2) / 2)

# %% [markdown]
# ## Fig. 4: the matches in real photos
#
# As in the paper, VGG16's last convolution turns 448 pixels into 28×28 locations. We take the first
# two test photos of three evenly spaced classes of the CUB birds. The first row joins the closest
# features, and finds mostly empty background. The second shows where features are strong. The last
# two join the pairs with the largest terms in Eq. 5.

# %% tags=["folded"]
SETUP = bird_setup(study, "vgg16.tv_in1k")
STAGE, SIZE = None, SETUP.size  # None: the last


def features(birds: Birds, index: int, stage: int | None) -> tuple[Tensor, Tensor]:
    """Local features (n, D), and their centres (n, 2) in pixels."""
    layers = FrozenBackbone(SETUP.backbone, stage, mixed=True)
    image, _ = birds[index]
    feature_map = layers(image[None].to(study.device))
    cells = cell_boxes([feature_map.shape[2:]], layers.cell_offset)
    centres = SIZE * (cells[:, :2] + cells[:, 2:]) / 2
    return locations(feature_map).cpu(), centres


def of_class(birds: Birds, label: int) -> list[int]:
    """The indices of that class's photos."""
    return (birds.labels == label).nonzero().flatten().tolist()


def draw_links(axes: Axes, weights: Tensor, starts: Tensor, ends: Tensor) -> None:
    """A line for each positive weight in (0, 1]; the larger, the thicker and whiter."""
    i, j = weights.nonzero()[weights[weights > 0].argsort()].T
    segments, shades = torch.stack([starts[i], ends[j]], 1).numpy(), weights[i, j].numpy()
    look = {"cmap": "hot", "clim": (-0.8, 1), "alpha": 0.75, "linewidths": 0.2 + 1.8 * shades}
    axes.add_collection(LineCollection(segments, array=shades, **look))


# %% tags=["photos", "folded"]
birds = SETUP.load().test


def draw_column(column: list[Axes], first: int, second: int) -> None:
    (y, starts), (other, ends) = (features(birds, index, STAGE) for index in (first, second))
    ends = ends + torch.tensor([SIZE, 0])
    photos, side = torch.cat([birds[first][0], birds[second][0]], 2), math.isqrt(len(y))
    for axes in column:
        style.picture(axes, 0.8 * photos)

    distances = torch.cdist(y, other)
    nearest = distances.flatten().topk(100, largest=False).values
    closeness = (nearest[-1] - distances) / (nearest[-1] - nearest[0])
    draw_links(column[0], closeness.clamp(min=0), starts, ends)

    norms = torch.cat([each.norm(dim=1).view(side, side) for each in (y, other)], 1)
    shift = starts[0, 0].item() - SIZE / side / 2  # to where the locations are centred
    extent = (shift, 2 * SIZE + shift, SIZE + shift, shift)
    column[1].autoscale(False)
    column[1].imshow(norms, cmap="inferno", vmin=0, alpha=0.8, extent=extent)

    for axes, alpha in zip(column[2:], (1, 2), strict=True):
        relative = kernel(y, other, alpha) / kernel(y, other, alpha).max()
        draw_links(axes, (2 * relative - 1).clamp(min=0), starts, ends)
        axes.set_xlabel(f"{(relative > 0.5).sum():,} pairs above half the maximum")


fig4, grid = style.subplots(4, 3, size=(12, 9.4))
for column, label in zip(grid.T, torch.linspace(0, birds.labels.max(), 3).int(), strict=True):
    draw_column(column, *of_class(birds, label)[:2])
    column[0].set_title(birds.class_names[label])
ROWS = ["the 100 lowest\nL2 distances", "feature norm", "inner product\n(α=1)", "its square\n(α=2)"]
for axes, name in zip(grid[:, 0], ROWS, strict=True):
    axes.set_ylabel(name)
key = (
    "Thicker, whiter lines are stronger matches. Norms run from black (0) to yellow (the largest)."
)
show_figure(study, fig4, "alpha_fig4", f"{SETUP.describe()} {key}", photo=True)

# %% [markdown]
# ## How much falls on the bird?
#
# Pictures can be lucky, so we count. CUB gives a bounding box around each bird. For two photos of
# one class, we take the share of their kernel that comes from pairs with both locations inside the
# boxes. If all locations counted alike, that share would be just the fraction of pairs that lie
# there.


# %%
@dataclass(frozen=True)
class Survey:
    stage: int | None = STAGE
    setup: BirdSetup = SETUP
    pairs: int = study.knob("pairs", quick=1, standard=3, paper=5)
    alphas: tuple[float, ...] = (1, 1.5, 2, 2.5, 3)
    seed: int = 0  # nothing here is random


def backbone(run: Survey) -> FrozenBackbone:
    return FrozenBackbone(run.setup.backbone, run.stage, mixed=True)


def inside(centres: Tensor, box: Tensor) -> Tensor:
    """(n,): whether each centre lies in the box."""
    return ((box[:2] <= centres) & (centres <= box[2:])).all(1)


def salience_of(run: Survey, first: int, second: int) -> Row:
    """In percent: the pairs that join the two birds, and their share of Eq. 5 at each α."""
    y, starts = features(birds, first, run.stage)
    other, ends = features(birds, second, run.stage)
    on_birds = inside(starts, birds.box(first))[:, None] & inside(ends, birds.box(second))
    shares = []
    for alpha in run.alphas:
        terms = kernel(y, other, alpha)
        share = terms[on_birds].sum() / terms.sum()
        shares.append(round(100 * share.item(), 2))
    area = on_birds.float().mean()
    return {"area": round(100 * area.item(), 2), "shares": shares}


def measure_salience(run: Survey, _: Job) -> list[Row]:
    """A row for each of the first few pairs of photos in each class."""
    rows = []
    for label in birds.labels.unique().tolist():
        indices = of_class(birds, label)[: 2 * run.pairs]
        for first, second in zip(indices[::2], indices[1::2], strict=False):
            rows.append(salience_of(run, first, second))
    return rows


salience = sweep(study, "salience", [Survey()], backbone, measure_salience)
shares, area = torch.tensor(list(salience.shares)), torch.tensor(list(salience.area))

# %% tags=["folded"]
salience_figure, by_alpha = style.subplots(size=(7, 4))
points = [estimate(column) for column in shares.T]
style.band(
    by_alpha, Survey.alphas, points, style.BLUE, marker=".", label="their share of the kernel"
)
by_alpha.axhline(area.mean(), color=style.INK, linestyle=":", label="their share of all pairs")
by_alpha.set(xlabel="α", ylabel="share (%)", ylim=(0, 100), xticks=Survey.alphas)
by_alpha.set_title("Matches with both ends in a bird's box")
by_alpha.legend()
sample = f"Means and 95% intervals over {len(salience)} pairs of test images."
show_figure(study, salience_figure, "alpha_salience", f"{SETUP.describe()} {sample}")

# %% [markdown]
# ## Several scales
#
# Run the backbone on an image at several sizes, and let $A_s$ be the pool of the $n_s$ locations at
# scale $s$. If we concatenate these, the inner product is $\sum_s \langle A_s, \tilde A_s \rangle$:
# each scale meets only itself. If we pool all locations *jointly*, then
# $A = \sum_s \frac{n_s}{n} A_s$, and
#
# $$\langle A, \tilde A \rangle = \sum_{s,t} \frac{n_s}{n} \frac{\tilde n_t}{\tilde n}
# \langle A_s, \tilde A_t \rangle = \frac1{n \tilde n} \sum_{s,t} \; \sum_{i \in s, \, j \in t}
# \langle u_i, \tilde u_j \rangle \langle y_i, \tilde y_j \rangle.$$
#
# Every scale meets every other, and the result is as small as one scale's.

# %%
SCALES = (1.0, 0.5)
net = AlphaNet(backbone(Survey(None)), 512, 2, alpha=2, learn=False, eps=0, scales=SCALES)


def pyramid(index: int) -> list[Tensor]:
    """A photo's feature map at each scale."""
    image, _ = birds[index]
    maps = net.features(image[None].to(study.device))
    return [feature_map.cpu().double() for feature_map in maps]


def blocks(first: int, second: int) -> dict[tuple[int, int], Tensor]:
    """Eq. 5's terms at α=2, for each pair of scales."""
    first_maps = pyramid(first)
    second_maps = pyramid(second)
    terms = {}
    for s, t in product(range(len(SCALES)), repeat=2):
        terms[s, t] = kernel(locations(first_maps[s]), locations(second_maps[t]), 2)
    return terms


# %% tags=["photos"]
terms = blocks(0, 1)
joint = net.pool(pyramid(0))[0] @ net.pool(pyramid(1))[0]
assert_close(joint, torch.cat([block.flatten() for block in terms.values()]).mean())

concatenated = [torch.cat([net.pool(each)[0] for each in pyramid(index)]) for index in (0, 1)]
assert_close(concatenated[0] @ concatenated[1], terms[0, 0].mean() + terms[1, 1].mean())

# %% [markdown]
# ### Fig. 10
#
# That could help when one bird is twice as wide and tall in its photo as the other. In each class
# we find the two test photos whose boxes come nearest to that ratio. Then we ask whether their best
# match gets stronger when the photo of the large bird is halved. The figure shows the class in
# which it gains most, so it is the best case.


# %%
@dataclass(frozen=True)
class ScaleSurvey:
    setup: BirdSetup = SETUP
    seed: int = 0


def large_and_small(label: int) -> tuple[int, int]:
    """The two photos of a class whose boxes' sides come nearest to a ratio of 2."""
    sides = {}
    for index in of_class(birds, label):
        left, top, right, bottom = birds.box(index)
        sides[index] = ((right - left) * (bottom - top)).sqrt()
    return min(permutations(sides, 2), key=lambda pair: abs(sides[pair[0]] / sides[pair[1]] - 2))


def measure_scales(_: ScaleSurvey, job: Job) -> list[Row]:
    """A row for each class: two photos, and the best match's log₂ gain if the larger is halved."""
    rows = []
    for label in birds.labels.unique().tolist():
        large, small = large_and_small(label)
        best = {scales: block.max().item() for scales, block in blocks(large, small).items()}
        gain = math.log2(best[1, 0] / max(best[0, 0], best[1, 1]))
        rows.append({"large": large, "small": small, "gain": round(gain, 3)})
    return rows


across = sweep(study, "scales", [ScaleSurvey()], lambda _: net, measure_scales)
clearest = across.loc[across.gain.idxmax()]

# %% tags=["photos", "folded"]
CORNERS = torch.tensor([[[0, 0], [0.5, 1.06]], [[1.5, 0], [1.5, 1.06]]]) * SIZE  # photo, scale


def draw_scales(axes: Axes, photos: list[int], allowed: list[tuple[int, int]]) -> None:
    for (photo, index), (s, scale) in product(enumerate(photos), enumerate(SCALES)):
        (x, y), side = CORNERS[photo, s].tolist(), scale * SIZE
        style.picture(axes, birds[index][0], extent=(x, x + side, y + side, y))
    every, cells = (
        blocks(*photos),
        [cell_boxes([each.shape[2:]], net.cell_offset) for each in pyramid(photos[0])],
    )
    strongest = max(block.max() for block in every.values())
    for s, t in allowed:
        colour, centres = style.SKY if s == t else style.ORANGE, []
        pair = divmod(int(every[s, t].argmax()), every[s, t].shape[1])
        for photo, (scale, cell) in enumerate(zip((s, t), pair, strict=True)):
            start, end = CORNERS[photo, scale] + SCALES[scale] * SIZE * cells[scale][cell].view(
                2, 2
            )
            axes.add_patch(Rectangle(start, *(end - start), fill=False, color=colour, linewidth=2))
            centres.append((start + end) / 2)
        strength = (every[s, t].max() / strongest).item()
        axes.plot(*torch.stack(centres).T, color=colour, linewidth=1 + 4 * strength)
        label = {"ha": "center", "va": "center", "bbox": {"color": "white", "pad": 1}}
        at = 1.25 * SIZE + 0.18 * SIZE * (t - s)
        height = torch.lerp(*centres, (at - centres[0][0]) / (centres[1][0] - centres[0][0]))[1]
        axes.text(at, height, f"{strength:.2f}", **label)
    axes.set(xlim=(0, 2.5 * SIZE), ylim=(1.56 * SIZE, 0), frame_on=False)


fig10, (apart, jointly) = style.subplots(1, 2, size=(12, 4.4))
draw_scales(apart, [clearest.large, clearest.small], [(0, 0), (1, 1)])
draw_scales(jointly, [clearest.large, clearest.small], list(terms))
apart.set_title("Each scale pooled apart, then concatenated")
jointly.set_title("All scales pooled jointly: matches across scales too (orange)")
scale_key = "α=2. Each line is the best match between two scales, with its relative strength."
scale_key += f" Of {len(across)} classes, this one gains most from the halved copies."
show_figure(study, fig10, "alpha_fig10", f"{SETUP.describe()} {scale_key}", photo=True)

# %% [markdown]
# ## What held
#
# Comparing two pooled images does compare all their places, and the birds' boxes get far more than
# their share of it. The case for matching across scales is weaker:

# %% tags=["folded"]
say(
    "Shrinking the large bird's photo alone improves the best match in "
    f"only {(across.gain > 0).sum()} of {len(across)} classes."
)

# %% [markdown]
# A classifier compares a new image with all its training images in just this way.
# [The next notebook](07_influence.ipynb) uses that to explain its decisions.
#
# ## To try
#
# - Set `STAGE = -3` to match one stage earlier, where a VGG has 56×56 locations.
# - Give `draw_column` two photos of *different* classes. Do the strongest matches still join head
#   to head?

# %% [markdown]
# ## Appendix: the paper's claims, one by one

# %% tags=["folded"]
claims, bilinear = Claims(study), AlphaPool(2, learn=False, eps=0)
says = "The kernel is a sum over pairs of locations"
claims.equation(
    "Alpha Eq. 5", says, kernel(y, other, 3).mean(), pool(one_map)[0] @ pool(other_map)[0]
)
says = "A pair counts for much if its features are both close and strong"
claims.equation("Alpha Eq. 6", says, (strengths - torch.cdist(y, other) ** 2) / 2, y @ other.T)
jointly = bilinear([one_map, other_map])[0]
both_scales = torch.cat([y, other])
says = "Joint pooling matches across scales"
claims.equation(
    "Alpha Fig. 10", says, kernel(both_scales, both_scales, 2).mean(), jointly @ jointly
)

where = Setting(SETUP.briefly(), SETUP.papers_own), "alpha_salience.png"
at_1, at_2 = (shares[:, Survey.alphas.index(alpha)] for alpha in (1, 2))
for says, what, more in [
    ("Matching favours salient regions", "at α=1, minus their share of the pairs", at_1 - area),
    ("Bilinear pooling does so more", "at α=2, minus that at α=1", at_2 - at_1),
]:
    what = f"the boxes' share of the kernel {what}, in points"
    claims.add("Alpha Fig. 4", says, what, estimate(more), "higher", *where)
claims.show()
