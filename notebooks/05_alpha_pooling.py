# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # α-pooling
#
# A classifier ends by squeezing a map of local features into one vector. Most networks average
# them. Those that tell similar classes apart, such as bird species, often average the features'
# outer products, which is called bilinear pooling. Simon et al. noticed that these are two settings
# of one dial, α, and that a network can turn the dial itself. We derive their pool and its
# gradient, compress it, and watch α being learned on photos of birds from the CUB data set.
# Equation and figure numbers are those of their *Generalized orderless pooling performs implicit
# salient matching*.
#
# In short: for features that are never negative, α=1 is the average and α=2 is bilinear pooling.
# The pool's output is large, and we compress it in a way that keeps the similarities between images
# far better than the paper's. When α is learned on birds, runs that begin at 2 and at 3 reach
# nearly the same value. Runs that begin at 1 do not, in our short training.
#
# With the stored results this notebook runs in seconds. Its one photo needs the data set. [How to
# read these notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
seeds = None  # None: the profile's number

# %% tags=["folded"]
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

from lab.data.tasks import BirdSetup, bird_setup
from lab.runs.code import Remembered
from lab.runs.frozen import FrozenBackbone
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row, train
from lab.show import style
from lab.show.claims import Claims, Setting
from lab.show.display import say, show_figure
from lab.show.stats import estimate
from orderless import AlphaNet, AlphaPool, CompactAlphaPool, SignedSqrtNorm, param_groups
from orderless.influence import describe_all

study = Study("05_alpha_pooling", profile, device, retrain, seeds=seeds)
SETUP, _ = bird_setup(study), torch.manual_seed(0)

# %% [markdown]
# ## What an average forgets
#
# Take two tiny images, each with $n = 2$ locations and $D = 2$ channels, say *red* and *round*. The
# first has one red, round thing. The second has a red thing and a round thing.

# %%
together = torch.tensor([[2.0, 2.0], [0.0, 0.0]])  # a row for each location
apart = torch.tensor([[2.0, 0.0], [0.0, 2.0]])
assert_close(together.mean(0), apart.mean(0))

# %% [markdown]
# Their averages are equal. The average *outer product* tells them apart, because its entry $(a, b)$
# grows only where channels $a$ and $b$ fire at the same place. This is bilinear pooling.

# %%
together.T @ together / 2, apart.T @ apart / 2

# %% [markdown]
# ## Eqs 1 and 2
#
# Put the two side by side. With local features $y_1, \dots, y_n$,
#
# $$\text{average}_b = \frac1n \sum_i y_{ia}^0 \, y_{ib}, \qquad
# \text{bilinear}_{ab} = \frac1n \sum_i y_{ia}^1 \, y_{ib}.$$
#
# They differ in one exponent, so call it $\alpha - 1$. A negative number has no fractional power,
# so raise the magnitude and put the sign $s$ back. A small $\varepsilon$ keeps the gradient finite
# at zero. With $\circ$ for the entrywise product, that gives the paper's two equations:
#
# $$u_i = s(y_i) \circ (|y_i| + \varepsilon)^{\alpha - 1}, \qquad
# \text{alpha-prod}(y_i, \alpha) = u_i \, y_i^\top \tag{2}$$
#
# $$A = \frac1n \sum_{i=1}^n u_i \, y_i^\top \tag{1}$$
#
# Row $a$ of $A$ is a weighted average of the features, in which channel $a$ decides how much each
# location counts. The larger $\alpha$ is, the more its strongest locations dominate.


# %%
def alpha_prod(y: Tensor, alpha: float | Tensor, eps: float) -> Tensor:
    u = torch.where(y < 0, -1, 1) * (y.abs() + eps) ** (alpha - 1)
    return torch.outer(u, y)  # Eq. 2


def alpha_pool(features: Tensor, alpha: float | Tensor, eps: float = 0) -> Tensor:
    return sum(alpha_prod(y, alpha, eps) for y in features) / len(features)  # Eq. 1


alpha_pool(together, alpha=1.5), alpha_pool(apart, alpha=1.5)

# %% [markdown]
# Here is that on a photo. We take a pretrained network's last map, and the channel $a$ that most
# prefers the middle of the photo. Each panel shows $u_{ia}$, the weight of every location $i$ in
# row $a$. At α=1 all locations count alike. The larger α is, the fewer count.

# %% tags=["photos", "folded"]
test_photos = SETUP.load()[1]
photo = test_photos[len(test_photos) * 4 // 5][0]
features = FrozenBackbone(SETUP.backbone)(photo[None])[0]
margin = len(features[0]) // 4
middle = features[:, margin:-margin, margin:-margin]
channel = features[(middle.mean((1, 2)) - features.mean((1, 2))).argmax()]
weights_figure, (original, *panels) = style.subplots(1, 5, size=(12.4, 3.3))
style.picture(original, photo, "The photo")
for axes, alpha in zip(panels, (1, 1.5, 2, 3), strict=True):
    weights = (channel + 1e-3) ** (alpha - 1)
    shown = style.picture(axes, weights / weights.max(), f"α={alpha}", cmap="magma", vmin=0, vmax=1)
weights_figure.colorbar(shown, ax=panels, label="weight, relative to the largest", shrink=0.8)
show_figure(study, weights_figure, "alpha_weights", SETUP.describe(), photo=True)

# %% [markdown]
# The library's layer takes a batch of maps, and flattens $A$. We check it on a map that is, like
# the output of a ReLU, partly zero.

# %%
signed = torch.randn(1, 6, 4, 5, dtype=torch.float64)  # (batch, D, height, width)
rectified = signed.relu()


def locations(feature_map: Tensor) -> Tensor:
    return feature_map[0].flatten(1).T  # (n, D)


def pooled(feature_map: Tensor, alpha: float, eps: float = 0) -> Tensor:
    return AlphaPool(alpha, learn=False, eps=eps, dtype=torch.float64)(feature_map).view(6, 6)


for each in (signed, rectified):
    assert_close(pooled(each, 1.7, eps=1e-3), alpha_pool(locations(each), 1.7, eps=1e-3))

# %% [markdown]
# ## Three identities
#
# **α = 1 is average pooling.** Every $u_i$ is all ones, so every row of $A$ is the mean. This needs
# $s(0) = +1$, as in the authors' code; with the usual sign of zero it would fail.

# %%
y = locations(rectified)
assert_close(pooled(rectified, 1), y.mean(0).expand(6, 6))
assert not torch.allclose(y.sign().T @ y / len(y), y.mean(0))

# %% [markdown]
# It also needs features that are never negative. A transformer's are signed, and then $u_i$ is the
# pattern of signs. The diagonal of $A$ becomes the mean *magnitude*, and no row is the mean.

# %%
assert_close(pooled(signed, 1).diagonal(), locations(signed).abs().mean(0))
assert not any(torch.allclose(row, locations(signed).mean(0)) for row in pooled(signed, 1))

# %% [markdown]
# **α = 2 is bilinear pooling**, for any signs, since $s(y) \circ |y| = y$.

# %%
assert_close(pooled(signed, 2), locations(signed).T @ locations(signed) / 20)

# %% [markdown]
# **Order does not matter.** Eq. 1 is a sum, so we may shuffle the locations, or deal them into maps
# of any shape. Hence the name *orderless*.

# %%
shuffled = signed.flatten(2)[..., torch.randperm(20)]
assert_close(pooled(shuffled, 1.7), pooled(signed, 1.7))
assert_close(pooled(shuffled.split([7, 13], 2), 1.7), pooled(signed, 1.7))

# %% [markdown]
# ## The gradient for α
#
# Write the power as an exponential, $u_i = s(y_i) \circ e^{(\alpha - 1) \ell_i}$ with
# $\ell_i = \ln(|y_i| + \varepsilon)$. Then $\partial u_i / \partial \alpha = u_i \circ \ell_i$, and
# the other factor does not depend on $\alpha$, so
#
# $$\frac{\partial A}{\partial \alpha} = \frac1n \sum_i (u_i \circ \ell_i) \, y_i^\top, \qquad
# \frac{\partial L}{\partial \alpha} = \sum_{a,b} \frac{\partial L}{\partial A_{ab}}
# \frac{\partial A_{ab}}{\partial \alpha}.$$
#
# The logarithm is why $\varepsilon$ exists: most ReLU features are exactly zero.

# %%
layer = AlphaPool(1.5, eps=1e-3, dtype=torch.float64)
by_entry = torch.randn(6, 6, dtype=torch.float64)  # stands for ∂L/∂A
(layer(rectified).view(6, 6) * by_entry).sum().backward()

u, logs = (y + 1e-3) ** 0.5, (y + 1e-3).log()
assert_close(layer.alpha.grad, (by_entry * ((u * logs).T @ y) / len(y)).sum())

# %% [markdown]
# ## The signed square root
#
# A few entries of $A$ dwarf the rest, so the classifier sees their signed square roots, scaled to
# unit length. The root's slope is infinite at zero. We smooth it relative to the mean magnitude, so
# that the features' units do not matter:
#
# $$r = \big(|A| + 0.01 \, \text{mean}|A|\big)^{-1/2}, \qquad
# S = \frac{r}{\lVert A \circ r \rVert}, \qquad z = A \circ S.$$
#
# We call $z$ the image's **descriptor**. It is just $A$ with each entry multiplied by a factor in
# $S$, which [the influence notebook](07_influence.ipynb) will need.

# %%
norm, entries = SignedSqrtNorm(), pooled(signed, 1.7).view(1, 36)
r = (entries.abs() + 0.01 * entries.abs().mean()) ** -0.5
assert_close(norm(entries), entries * r / (entries * r).norm())
assert_close(norm(1e6 * entries), norm(entries))

# %% [markdown]
# ## The compact form
#
# With $D = 512$, $A$ has 262,144 entries. *Tensor Sketch* (Pham and Pagh; brought to pooling by Gao
# et al.) folds them into $d$ buckets. Draw, once, two random buckets $h_1(a), h_2(a)$, the
# *hashes*, and two random signs $s_1(a), s_2(a)$ for each channel. With $[\,\cdot\,]$ for 1 if true
# and 0 if not,
#
# $$\text{sketch}(A)_t = \sum_{a,b} \, [\, h_1(a) + h_2(b) \equiv t \bmod d \,] \;
# s_1(a) \, s_2(b) \, A_{ab}.$$

# %%
compact = CompactAlphaPool(6, dim=11, alpha=1.5, learn=False, dtype=torch.float64)
(h1, h2), (s1, s2) = compact.hashes, compact.signs

sketch = torch.zeros(11, dtype=torch.float64)
for a, row in enumerate(pooled(rectified, 1.5, eps=1e-3)):
    for b, entry in enumerate(row):
        sketch[(h1[a] + h2[b]) % 11] += s1[a] * s2[b] * entry
assert_close(compact(rectified)[0], sketch)

# %% [markdown]
# **It need not form $A$.** For one location, $A_{ab} = u_a y_b$. Collect $p_m = \sum_a [h_1(a) = m]
# \, s_1(a) \, u_a$, and likewise $q$ from $y$. The sketch is then $\sum_m p_m \, q_{(t - m) \bmod
# d}$, a circular convolution, which an FFT turns into a product. This is the published algorithm.
# Forming $A$ with one matrix product is often cheaper than $2n$ FFTs, so the library takes
# whichever way costs less.

# %%
p = torch.zeros(len(y), 11, dtype=torch.float64).index_add(1, h1, s1 * u)
q = torch.zeros(len(y), 11, dtype=torch.float64).index_add(1, h2, s2 * y)
assert_close(torch.fft.ifft(torch.fft.fft(p) * torch.fft.fft(q)).real.mean(0), sketch)

# %% [markdown]
# **It keeps inner products, on average.** Multiply out two sketches:
#
# $$\langle \text{sketch}(A), \text{sketch}(B) \rangle = \sum_{a,b} \sum_{a',b'} \,
# [\text{same bucket}] \; s_1(a) s_1(a') \, s_2(b) s_2(b') \; A_{ab} B_{a'b'}.$$
#
# Where $(a, b) = (a', b')$ the signs square to one, and those terms are $\langle A, B \rangle$.
# Every other term has a lone random sign, so its mean is zero. Such a term occurs only if two
# entries share a bucket, which has chance $1/d$. So the error's variance falls as $1/d$, and its
# size as $1/\sqrt d$.

# %%
two = torch.rand(2, 6, 4, 5)
draws = [CompactAlphaPool(6, dim=11, learn=False, seed=seed)(two) for seed in range(2000)]
sketched = estimate([first @ second for first, second in draws])
truth = AlphaPool(learn=False)(two).prod(0).sum().item()
assert abs(sketched.mean - truth) < 1.5 * sketched.margin < 0.1 * truth
say(f"Over 2,000 draws the inner product is {sketched:.2f}; the true one is {truth:.2f}.")

# %% [markdown]
# ### On real features
#
# The paper sketches $A$ and takes the root of the buckets. But a bucket holds many entries, and the
# root of their sum is not the sum of their roots. The library's default takes the root first, for
# which it does have to form $A$. For both ways, we measure how far the inner products between
# photos stray from those without a sketch. For comparison we do the same with no root at all.


# %%
@Remembered
def bird_maps(setup: BirdSetup, split: int) -> tuple[Tensor, Tensor]:
    """Feature maps and labels of the training set (0) or the test set (1)."""
    birds, backbone = setup.load()[split], FrozenBackbone(setup.backbone)
    return describe_all(backbone, birds, device=study.device), birds.labels.to(study.device)


@dataclass(frozen=True)
class Sketching:
    seed: int  # of the hashes and of the choice of images
    setup: BirdSetup = SETUP
    images: int = study.pick(quick=4, standard=24, paper=100)
    dims: tuple[int, ...] = (64, 256, 1024, 4096, 8192, 32768)
    alpha: float = 1.5


def relative_error(approximate: Tensor, exact: Tensor) -> float:
    wanted = (exact @ exact.T).triu(1)  # each pair of different images
    return round(
        (((approximate @ approximate.T).triu(1) - wanted).norm() / wanted.norm()).item(), 5
    )


# %%
def measure_sketches(run: Sketching, job: Job) -> list[Row]:
    every, _ = bird_maps(run.setup, 0)
    maps = every[torch.randperm(len(every))[: run.images]]
    full, rows = AlphaPool(run.alpha, learn=False)(maps), []
    for dim in run.dims:
        pool = CompactAlphaPool(512, dim=dim, alpha=run.alpha, learn=False, seed=run.seed)
        plain = pool.to(job.device)(maps)
        errors = {
            "no root": relative_error(plain, full),
            "root first": relative_error(pool(maps, root=norm), norm(full)),
            "root after sketch": relative_error(norm(plain), norm(full)),
        }
        rows += [{"dim": dim, "method": name, "error": error} for name, error in errors.items()]
    return rows


hash_seeds = study.knob("seeds", quick=2, standard=20, paper=50)
sketch_runs = map(Sketching, range(hash_seeds))
sketches = sweep(study, "sketch", sketch_runs, lambda _: norm, measure_sketches)

# %% tags=["folded"]
sketch_figure, by_dim = style.subplots(size=(7, 4.2))
style.curves(by_dim, sketches, "dim", "error", marker=".")
dims = torch.tensor(Sketching.dims)
by_dim.plot(dims, dims**-0.5, ":", color=style.INK, label=r"$1/\sqrt{d}$")
by_dim.set(xscale="log", yscale="log", xlabel="buckets d (dim)")
by_dim.set(ylabel="relative error of inner products", title="The cost of sketching")
by_dim.set_xticks(dims, Sketching.dims, minor=False)
by_dim.legend()
sample = f"α={Sketching.alpha}. Means and 95% intervals over {hash_seeds} draws of the hashes"
show_figure(
    study,
    sketch_figure,
    "alpha_sketch_error",
    f"{SETUP.describe()} {sample} and of {Sketching.images} images.",
)

# %% [markdown]
# With the root first, the error falls as $1/\sqrt d$. With the root after the sketch, as in the
# paper, it stays high however many buckets there are: that is no longer an approximation of the
# full descriptor, though it may still classify well.
#
# ## Learning α
#
# We freeze the backbone, and train α together with the last layer, from several starts.
# `param_groups` gives α ten times the rate and no weight decay, as the authors do.


# %%
@dataclass(frozen=True)
class Learning:
    start: float
    seed: int
    setup: BirdSetup = SETUP
    classes: int = study.pick(quick=4, standard=20, paper=200)
    epochs: int = study.pick(quick=2, standard=8, paper=20)
    batch_size: int = 32
    lr: float = 2e-3  # a step of this size on every weight moves a logit by about 1
    weight_decay: float = 5e-6  # next to none


def network(run: Learning) -> AlphaNet:
    return AlphaNet(FrozenBackbone(run.setup.backbone), 512, run.classes, alpha=run.start)


def fit(run: Learning, job: Job) -> list[Row]:
    net = network(run).to(job.device)
    groups = param_groups(net, lr=run.lr, weight_decay=run.weight_decay)
    (maps, labels), (test_maps, test_labels) = (bird_maps(run.setup, split) for split in (0, 1))

    def losses(_: int) -> Iterator[Tensor]:
        for batch in torch.randperm(len(maps)).split(run.batch_size):
            yield F.cross_entropy(net.classify(net.describe(maps[batch])), labels[batch])

    def evaluate(epoch: int) -> Row:
        row = {"alpha": round(net.pool.alpha.item(), 4)}
        if epoch == run.epochs:
            logits = torch.cat([net.classify(net.describe(x)) for x in test_maps.split(8)])
            row["accuracy"] = round(100 * logits.argmax(1).eq(test_labels).float().mean().item(), 2)
        return row

    optimiser = torch.optim.AdamW(groups, fused=True)
    rows = train(job, net, optimiser, epochs=run.epochs, losses=losses, evaluate=evaluate)
    return [{"epoch": 0, "alpha": run.start}, *rows]


# %%
STARTS = (1.0, 2.0, 3.0)
seed_count = study.knob("seeds", quick=2, standard=3, paper=5)
runs = [Learning(start, seed) for seed in range(seed_count) for start in STARTS]
learning = sweep(study, "learning", runs, network, fit)

# %% tags=["folded"]
learning_figure, alphas = style.subplots(size=(7.5, 4.2))
for (start, seed), path in learning.groupby(["start", "seed"]):
    line = {"color": style.alpha_colour(start), "label": None if seed else f"from α={start:g}"}
    alphas.plot(path.epoch, path.alpha, marker=".", **line)
alphas.axhline(2.5, color=style.INK, linestyle="--", label="the paper's best fixed α for birds")
alphas.set(xlabel="epoch", ylabel="α", title="α over training")
learning_figure.legend(loc="outside upper center", ncols=4)
spread = f"A line for each of {seed_count} seeds, since a mean would hide that they can part ways."
show_figure(study, learning_figure, "alpha_learning", f"{SETUP.describe()} {spread}")

# %% [markdown]
# From 2 and from 3, α settles near 2.8, not far from the fixed α that the paper finds best for
# birds. From 1, two runs are still climbing when we stop, and one falls to nearly zero.

# %% [markdown]
# ## What held
#
# The paper's identities hold, though α=1 is the average only for features that are never negative.
# Compression is far more accurate with the root first. And α can be learned, but 1 is a poor place
# to start it. Each ± is a 95% interval over the seeds.

# %% tags=["folded"]
usual = {
    name: estimate(100 * own.error) for name, own in sketches.query("dim == 8192").groupby("method")
}
final = learning[learning.epoch == Learning.epochs]
say(
    f"With 8,192 buckets, inner products are off by {usual['root first']}% with the root first, "
    f"and by {usual['root after sketch']}% in the paper's order. "
    f"After {Learning.epochs} epochs:\n\n"
    + "\n".join(
        f"- From α={start:g}, the seeds end at {', '.join(f'{a:.2f}' for a in own.alpha)}, with a "
        f"test accuracy of {estimate(own.accuracy)}%."
        for start, own in final.groupby("start")
    )
)

# %% [markdown]
# α follows the *training* loss, which it may lower by making descriptors easier to fit, whether or
# not that helps on new images. So a learned α is not proof of a best α.
#
# [The next notebook](06_salient_matching.ipynb) shows what α does to a pair of images.
#
# ## To try
#
# - Pass `eps=1e-6` in `network`. At α=1.25, our $\varepsilon = 10^{-3}$ gives a feature of zero a
#   weight of 0.18. So at low α, $\varepsilon$ matters too.
# - Pass `learn=False`, and compare the accuracies with those above.

# %% [markdown]
# ## Appendix: the paper's claims, one by one
#
# We count two runs as ending at the same α if they are within 0.25. Three seeds that differ so much
# give a very wide interval.

# %% tags=["folded"]
claims = Claims(study)
claims.equation("Alpha Eqs 1, 2", "α-pooling", alpha_pool(y, 1.7), pooled(rectified, 1.7))
claims.equation(
    "Alpha Fig. 1", "α=1 is average pooling", y.mean(0).expand(6, 6), pooled(rectified, 1)
)
claims.equation("Alpha Fig. 1", "α=2 is bilinear pooling", y.T @ y / len(y), pooled(rectified, 2))
ends = final.pivot_table("alpha", "seed", "start")
claims.add(
    "Alpha, section 6",
    "α is learned, wherever it starts (frozen backbone)",
    "a seed's highest final α minus its lowest, over starts at 1, 2 and 3",
    estimate(ends.max(axis=1) - ends.min(axis=1)),
    "lower",
    Setting(f"{SETUP.briefly()}, {seed_count} seeds"),
    "alpha_learning.png",
    bound=0.25,
)
claims.show()
