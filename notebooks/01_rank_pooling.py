# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Rank pooling
#
# Max pooling keeps the largest value of a window and forgets the rest. What if we keep the second
# largest, or a learned mix of the top few? This notebook builds both ideas from Horváth's *Sorted
# Pooling in Convolutional Networks for One-shot Learning*, derives their gradients, and measures
# the premise behind them: that a real feature makes several neighbouring cells respond, a *patch*,
# while noise makes only one.
#
# In short: each of these pools is a weighted sum of a window's sorted values, and its gradient
# hands those weights back to the cells that the values came from. The premise holds up poorly. In a
# small MNIST network, responses do come in patches in the first two layers, but they did so before
# training. In the third layer, which the paper shows, they are hardly more clustered than if we
# shuffle them.
#
# It runs in under a minute with the stored results, and needs no data. Training its small networks
# again takes a few minutes more. [How to read these notebooks](../docs/notebooks.md) explains the
# set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
seeds = None  # None: the profile's number

# %% tags=["folded"]
import math
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib.patches import Rectangle
from torch import Tensor, nn
from torch.testing import assert_close

from lab.data.mnist import DESCRIPTIONS, load_digits
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row, error_percent, train
from lab.show import style
from lab.show.claims import Claims, Setting
from lab.show.display import say, show_figure, show_table
from lab.show.stats import estimate
from orderless import KthMaxPool2d, SortedPool2d
from orderless.functional import kth_max_pool1d, kth_max_pool2d, sorted_pool1d, sorted_pool2d

study = Study("01_rank_pooling", profile, device, retrain, seeds=seeds)
_ = torch.manual_seed(0)

# %% [markdown]
# ## One window, by eye
#
# Here is a 3×3 window. It has a patch of middling responses at the top left, and one spike.

# %%
window = torch.tensor([[5.0, 4.0, 0.0], [3.0, 1.0, 0.0], [0.0, 9.0, -4.0]])
one_image = window.view(1, 1, 3, 3)  # (batch, channels, height, width)
window.flatten().sort(descending=True).values

# %% [markdown]
# Write $x_1, \dots, x_N$ for a window's values, and $x_{(1)} \ge \dots \ge x_{(N)}$ for the same
# values in descending order. The two familiar pools are the paper's Eqs 1 and 2:
#
# $$P_\text{avg} = \frac1N \sum_{i=1}^N x_i \tag{1}$$
#
# $$P_\text{max} = x_{(1)} \tag{2}$$
#
# The average is dragged down by the empty cells, and the maximum sees only the spike.

# %%
assert F.avg_pool2d(one_image, 3) == window.sum() / 9 == 2
assert F.max_pool2d(one_image, 3) == window.max() == 9

# %% [markdown]
# ## The k-th max
#
# Eq. 2 takes the first of the sorted values. Nothing stops us from taking another:
#
# $$P_k = x_{(k)} \tag{3}$$
#
# The result is high only if at least $k$ cells of the window are high. So for $k \ge 2$, a lone
# spike does not get through.


# %%
def kth_max(values: Tensor, k: int) -> Tensor:
    return values.flatten().sort(descending=True).values[k - 1]


for k in range(1, 10):
    assert KthMaxPool2d(3, k=k)(one_image) == kth_max(window, k)
kth_max(window, 2)

# %% [markdown]
# ## Sorted pooling
#
# Which $k$? Sorted pooling lets each channel learn a mix of its top $K$ values (`ranks` in code):
#
# $$P_w = \sum_{k=1}^K w_k \, x_{(k)} \tag{4}$$
#
# To stay a pool, the result should lie between the values that it mixes. That needs $w_k \ge 0$ and
# $\sum_k w_k = 1$. Exponentials are positive, and dividing by their total makes them sum to one, so
# we learn free *logits* $\theta$ and set
#
# $$w_k = \frac{e^{\theta_k}}{\sum_{l=1}^K e^{\theta_l}} \tag{5}$$
#
# Logits that fall by $\ln 2$ per rank give the weights $\frac{8}{15}, \frac{4}{15}, \frac{2}{15},
# \frac{1}{15}$, and our window pools to $(8 \cdot 9 + 4 \cdot 5 + 2 \cdot 4 + 3) / 15 = 103 / 15$.


# %%
def sorted_pool(values: Tensor, logits: Tensor) -> Tensor:
    weights = logits.exp() / logits.exp().sum()  # Eq. 5
    return sum(w * kth_max(values, k) for k, w in enumerate(weights, start=1))  # Eq. 4


pool = SortedPool2d(channels=1, kernel_size=3, ranks=4, init="exponential")
assert_close(sorted_pool(window, pool.logits[0]), torch.tensor(103 / 15))
assert_close(pool(one_image).squeeze(), torch.tensor(103 / 15))
pool.weights.detach()

# %% [markdown]
# A layer does this for every window of every channel. Weights belong to a channel, and are shared
# over its positions.

# %%
maps = torch.randn(2, 3, 7, 7, dtype=torch.float64)
layer = SortedPool2d(3, kernel_size=3, stride=2, dtype=torch.float64)
nn.init.normal_(layer.logits)

looped = torch.empty(2, 3, 3, 3, dtype=torch.float64)
for b, c, i, j in torch.ones_like(looped).nonzero():
    looped[b, c, i, j] = sorted_pool(maps[b, c, 2 * i :, 2 * j :][:3, :3], layer.logits[c])
assert_close(layer(maps), looped)

# %% [markdown]
# ## Gradients
#
# Let $\pi(k)$ be the cell that holds rank $k$, so $x_{(k)} = x_{\pi(k)}$. Unless two values tie, a
# small nudge leaves $\pi$ as it is, and Eq. 4 is then linear in $x$ and in $w$. With $[\,\cdot\,]$
# for 1 if true and 0 if not:
#
# $$\frac{\partial P_w}{\partial x_i} = \sum_{k=1}^K w_k \, [\pi(k) = i], \qquad
# \frac{\partial P_w}{\partial w_k} = x_{(k)}.$$
#
# The k-th max is the case of a single weight of 1. For the logits, the quotient rule on Eq. 5 gives
# $\partial w_l / \partial \theta_k = w_l \, ([l = k] - w_k)$, so
#
# $$\frac{\partial P_w}{\partial \theta_k} = \sum_l x_{(l)} \, w_l \, ([l = k] - w_k)
# = w_k \, x_{(k)} - w_k \sum_l w_l \, x_{(l)} = w_k \, (x_{(k)} - P_w).$$
#
# When the loss wants a larger output, weight moves to the ranks above the present mix. And a rank
# whose weight is nearly zero gets nearly no gradient.

# %%
cells = one_image.clone().requires_grad_()
pooled = pool(cells).squeeze()
by_cell, by_logit = torch.autograd.grad(pooled, [cells, pool.logits])

top, pi = window.flatten().topk(4)
w = pool.weights.detach()[0]
assert_close(by_cell.flatten(), torch.zeros(9).index_put((pi,), w))
assert_close(by_logit[0], w * (top - pooled))

free = w[None].clone().requires_grad_()
assert_close(torch.autograd.grad(sorted_pool2d(one_image, free, 3), free)[0][0], top)
by_cell.squeeze()

# %% [markdown]
# Where windows overlap, a cell adds up what each sends it. Below, every output of a 3×3 stride-2
# pool sends back a gradient of 1. The total is the same for all four pools, but some spread it over
# more cells.

# %% tags=["folded"]
bumps = F.avg_pool2d(torch.randn(1, 1, 15, 15), 3, stride=1).requires_grad_()
flows = {
    name: torch.autograd.grad(each(bumps).sum(), bumps)[0].squeeze()
    for name, each in {
        "max": nn.MaxPool2d(3, 2),
        "k-th max, k=3": KthMaxPool2d(3, 2, k=3),
        "sorted, K=4": SortedPool2d(1, 3, 2),
        "average": nn.AvgPool2d(3, 2),
    }.items()
}
assert_close([flow.sum().item() for flow in flows.values()], [36.0] * 4, rtol=1e-5, atol=0)

flow_figure, (source, *panels) = style.subplots(1, 5, size=(11, 2.9))
style.picture(source, bumps.detach().squeeze(), "input", cmap="gray")
highest = max(flow.max() for flow in flows.values())
for axes, (name, flow) in zip(panels, flows.items(), strict=True):
    title = f"{name}\nreaches {(flow > 0).float().mean():.0%} of cells"
    shown = style.picture(axes, flow.where(flow > 0, math.nan), title, cmap="crest")
    shown.set_clim(0, highest)
flow_figure.colorbar(shown, ax=panels, label="gradient", shrink=0.8)
show_figure(
    study,
    flow_figure,
    "sorted_gradient_flow",
    "The input is smoothed noise. In the other panels, white cells get no gradient.",
)

# %% [markdown]
# ## The family
#
# Max pooling is the k-th max with $k = 1$, and sorted pooling with $K = 1$, in values and in
# gradients. We check on ReLU output, which is full of ties, and with padding.

# %%
tied = torch.randn(2, 3, 9, 9, dtype=torch.float64).sub(0.8).relu().requires_grad_()


def with_gradient(output: Tensor) -> tuple[Tensor, ...]:
    ramp = torch.arange(output.numel()).view_as(output)  # tells the windows apart
    return output, *torch.autograd.grad((output * ramp).sum(), tied)


max_pooling = with_gradient(F.max_pool2d(tied, 3, 2, 1))
assert_close(with_gradient(KthMaxPool2d(3, 2, 1, k=1)(tied)), max_pooling)
assert_close(with_gradient(SortedPool2d(3, 3, 2, 1, ranks=1)(tied)), max_pooling)

# %% [markdown]
# One-hot weights pick out the k-th max. The last rank is the minimum and the middle one the median.
# And since a sum ignores order, $N$ equal weights turn Eq. 4 into Eq. 1.

# %%
fourth = torch.tensor([0.0, 0, 0, 1]).expand(3, 4)
assert_close(sorted_pool2d(tied, fourth, 3), kth_max_pool2d(tied, 3, k=4))

windows = tied.unfold(2, 3, 3).unfold(3, 3, 3).flatten(-2)  # (batch, channels, 3, 3, N)
assert_close(kth_max_pool2d(tied, 3, k=9), windows.amin(-1))
assert_close(kth_max_pool2d(tied, 3, k=5), windows.median(-1).values)
assert_close(SortedPool2d(3, 3, ranks=9, dtype=torch.float64)(tied), F.avg_pool2d(tied, 3))

# %% [markdown]
# The k-th max depends on order alone, so it commutes with any increasing function. A mix of ranks
# does not. [The MNIST notebook](02_mnist.ipynb) uses this to pool before its activation.

# %%
assert_close(kth_max_pool2d(F.selu(maps), 3, k=4), F.selu(kth_max_pool2d(maps, 3, k=4)))
assert not torch.allclose(layer(F.selu(maps)), F.selu(layer(maps)))

# %% [markdown]
# ## What the paper leaves open
#
# **Ties** go to the earlier cell, in row-major order. Among equal values, rank 2 is the second.

# %%
equal = torch.ones(1, 4, requires_grad=True)
assert torch.autograd.grad(kth_max_pool1d(equal, 4, k=2), equal)[0].tolist() == [[0, 1, 0, 0]]

# %% [markdown]
# **Padded cells** are ignored; they do not count as zeros. If fewer than $K$ cells of a window lie
# inside the image, the smallest value is repeated to make up $K$, and its cell gets the gradient of
# each repeat. So a constant image stays constant up to its corners. With dilation a window can lie
# wholly in the padding, and then it gives $-\infty$.

# %%
constant = torch.full((1, 4, 4), -2.0)
assert_close(SortedPool2d(1, 3, stride=1, padding=1, ranks=9)(constant), constant)

pair = torch.tensor([[7.0, 3.0]], requires_grad=True)
short = sorted_pool1d(pair, torch.tensor([[0.5, 0.25, 0.25]]), 3, padding=1)
assert short == 5 and torch.autograd.grad(short, pair)[0].tolist() == [[0.5, 0.5]]
assert kth_max_pool1d(pair, 2, padding=1, dilation=3, k=1) == -math.inf

# %% [markdown]
# **A NaN** anywhere in a window gives NaN, so that a broken run cannot hide. **Infinities** are
# ordinary values, and a weight of exactly 0 silences even them.

# %%
assert kth_max_pool1d(torch.tensor([[1.0, math.nan, 2.0]]), 3, k=3).isnan()
extremes = torch.tensor([[math.inf, 5.0, -math.inf]])
assert kth_max_pool1d(extremes, 3, k=1) == math.inf
assert sorted_pool1d(extremes, torch.tensor([[0.0, 1.0, 0.0]]), 3) == 5

# %% [markdown]
# ## Do features fire in patches?
#
# The paper's case rests on its Fig. 1: a filter that finds something real responds at several
# neighbouring cells, and one that fits an accident responds at one. Let us put a number on that.
# The **consistency** of rank $k$ is the k-th max, summed over all windows, channels and images,
# divided by the same sum of the maximum. It is 1 for flat patches and 0 for lone spikes.


# %%
def consistency(activations: Tensor) -> list[float]:
    totals = [kth_max_pool2d(activations.relu(), 3, 2, k=k).sum() for k in range(1, 10)]
    return [round((total / totals[0]).item(), 4) for total in totals]


assert consistency(torch.ones(1, 3, 3))[1] == 1
assert consistency(F.pad(torch.ones(1, 1, 1), (1, 1, 1, 1)))[1] == 0

# %% [markdown]
# A map in which most cells respond scores well by chance, so we need a yardstick: the same maps
# with their cells shuffled. We also measure each network before training, to see whether
# consistency is learned. The network is the paper's, with ordinary max pooling, and we train it for
# one pass over MNIST.


# %%
@dataclass(frozen=True)
class Run:
    seed: int
    data: str = study.pick(quick="mnist-sample", standard="mnist", paper="mnist")
    epochs: int = study.pick(quick=1, standard=1, paper=10)
    batch_size: int = 64
    lr: float = 1e-3
    measured_on: int = study.pick(quick=200, standard=2000, paper=10_000)  # test digits


def network(_: Run) -> nn.Sequential:
    blocks = [
        nn.Sequential(
            nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.SELU(), nn.MaxPool2d(3, 2)
        )
        for a, b in [(1, 8), (8, 32), (32, 64)]
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(0.5), nn.Linear(256, 10))


def before_each_pool(net: nn.Sequential, images: Tensor) -> list[Tensor]:
    return [net[depth][:-1](net[:depth](images)) for depth in range(3)]


def shuffled(activations: Tensor) -> Tensor:
    flat = activations.flatten(2)
    return flat.gather(2, torch.rand_like(flat).argsort(2)).view_as(activations)


# %%
def fit(run: Run, job: Job) -> list[Row]:
    net = network(run).to(job.device, memory_format=torch.channels_last)
    digits, test = (split.to(job.device) for split in load_digits(run.data))
    images, labels = test.batch(torch.randperm(len(test.labels))[: run.measured_on])
    with torch.no_grad():  # in training mode, so that batch norm centres these maps too
        untrained = [consistency(each) for each in before_each_pool(net, images)]
    for block in net[:3]:
        block[1].reset_running_stats()

    def losses(_: int) -> Iterator[Tensor]:
        for batch in torch.randperm(len(digits.labels)).split(run.batch_size):
            x, y = digits.batch(batch)
            yield F.cross_entropy(net(x), y)

    def evaluate(_: int) -> Row:
        layers, seven = before_each_pool(net, images), int((labels == 7).nonzero()[0])
        third = layers[2][seven].relu()
        return {
            "test_error": error_percent(net, test),
            "trained": [consistency(each) for each in layers],
            "shuffled": [consistency(shuffled(each)) for each in layers],
            "untrained": untrained,
            "digit": images[seven, 0].mul(255).round().int().tolist(),
            "maps": third[third.sum((1, 2)).topk(4).indices].double().round(decimals=2).tolist(),
        }

    schedule = {"epochs": run.epochs, "evaluate_at": [run.epochs]}
    optimiser = torch.optim.Adam(net.parameters(), run.lr)
    return train(job, net, optimiser, losses=losses, evaluate=evaluate, **schedule)


seed_count = study.knob("seeds", quick=2, standard=5, paper=10)
runs = sweep(study, "consistency", map(Run, range(seed_count)), network, fit)

# %% [markdown]
# ### An illustration, after the paper's Fig. 1
#
# We take a test digit, and draw a corner and a dot beside it. For its diagonal edge, the corner and
# the dot, we make a filter by hand. Then we sort the nine responses around each filter's strongest
# one.

# %% tags=["folded"]
digit = torch.tensor(runs.digit[0]) / 255
marked = digit.clone()
marked[24, 24] = marked[2, 2:4] = marked[3, 2] = 1
DETECTORS = {  # a filter, and the part of the image (top, left, side) to search with it
    "diagonal edge": ([[-2, -1, 0], [-1, 0, 1], [0, 1, 2]], (12, 6, 12)),
    "corner": ([[-1, -1, -1], [-1, 2, 2], [-1, 2, -1]], (1, 1, 4)),
    "dot": ([[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]], (22, 22, 4)),
}


def strongest_window(feature: str) -> tuple[int, int, Tensor]:
    weights, (top, left, side) = DETECTORS[feature]
    response = F.conv2d(marked[None], torch.tensor([[weights]]).float(), padding=1)[0].relu()
    down, across = divmod(int(response[top:, left:][:side, :side].argmax()), side)
    row, column = top + down - 1, left + across - 1
    ranked = response[row:, column:][:3, :3].flatten().sort(descending=True).values
    return row, column, ranked / ranked[0]


# %% tags=["folded"]
fig1, (by_place, ranks) = style.subplots(1, 2, size=(9, 3.8), width_ratios=[1, 2])
style.picture(by_place, marked, "Three features", cmap="gray")
for feature, colour in zip(DETECTORS, [style.SKY, style.GREEN, style.ORANGE], strict=True):
    row, column, ranked = strongest_window(feature)
    box = Rectangle((column - 1, row - 1), 4, 4, fill=False, edgecolor=colour, linewidth=2)
    by_place.add_patch(box)
    ranks.plot(range(1, 10), ranked, marker="o", color=colour, label=feature)
ranks.set(xlabel="rank k", ylabel="k-th max / max", title="Each filter's best window")
ranks.legend()
note = "We drew the corner and the dot."
show_figure(study, fig1, "sorted_fig1", f"{DESCRIPTIONS[Run.data]}. {note}")

# %% [markdown]
# The edge keeps much of its response for several ranks, while the tiny corner and the dot lose
# nearly all of theirs at once. But we built this example. Now the measurement, on filters that a
# network learned.

# %% tags=["folded"]
scores = {kind: torch.tensor(list(runs[kind])) for kind in ("trained", "untrained", "shuffled")}
measured, by_layer = style.subplots(1, 3, size=(10, 3.5), sharey=True)
for depth, axes in enumerate(by_layer):
    for kind, colour in zip(scores, [style.BLUE, style.ORANGE, style.GREY], strict=True):
        by_rank = [estimate(scores[kind][:, depth, k]) for k in range(9)]  # (seed, layer, rank)
        style.band(axes, range(1, 10), by_rank, colour, marker=".", label=kind)
    axes.set(xlabel="rank k", xticks=range(1, 10), title=f"Layer {depth + 1}")
by_layer[0].set_ylabel("consistency")
by_layer[0].legend()
sample = f"Means and 95% intervals over {seed_count} seeds, {Run.measured_on:,} test digits each."
show_figure(study, measured, "sorted_consistency", f"{DESCRIPTIONS[Run.data]}. {sample}")


# %% [markdown]
# ## What held
#
# The paper's premise is about the third layer, where its figure shows solid patches. Here is the
# consistency of rank 2 in each layer, with 95% intervals over the seeds.


# %% tags=["folded"]
second = {kind: values[:, :, 1] for kind, values in scores.items()}  # (seed, layer)
second["trained minus shuffled"] = second["trained"] - second["shuffled"]
second["trained minus untrained"] = second["trained"] - second["untrained"]
by_kind = {
    kind: {depth + 1: f"{estimate(values[:, depth]):.3f}" for depth in range(3)}
    for kind, values in second.items()
}
say(f"The networks reach {estimate(runs.test_error)}% test error.")
show_table(study, pd.DataFrame(by_kind).rename_axis("layer"))

# %% [markdown]
# In the first two layers, responses do cluster. But they do so just as much before training,
# because neighbouring cells see nearly the same pixels. In the third layer, training lowers the
# consistency to about that of a shuffled map. So we find no sign that the network learns to fire in
# patches. Rank pooling may help all the same, which is the question of [the next
# notebook](02_mnist.ipynb).
#
# ## To try
#
# - In `evaluate`, pass `torch.rand_like(images)` through the trained network, and set `retrain`.
#   How much of the consistency is the digits', and how much comes from overlapping receptive
#   fields?
# - Train with `KthMaxPool2d(3, 2, k=4)`. Does the network then learn to fire in larger patches?

# %% [markdown]
# ## Appendix: the paper's claims, one by one
#
# Solid patches would have a consistency of 100%. So the claimed effect is the whole way from a
# shuffled map's 61% to 100%. *Without the method* here means before training.

# %% tags=["folded"]
claims = Claims(study)
ranked = maps.unfold(2, 3, 2).unfold(3, 3, 2).flatten(-2).sort(descending=True).values
equal_mix, top_alone = (sorted_pool2d(maps, maps.new_full((3, k), 1 / k), 3, 2) for k in (9, 1))
softmax = layer.logits.exp() / layer.logits.exp().sum(1, keepdim=True)
claims.equation("Sorted Eq. 1", "Equal weights average a window", ranked.mean(-1), equal_mix)
claims.equation("Sorted Eq. 2", "K=1 is max pooling", ranked[..., 0], top_alone)
claims.equation("Sorted Eq. 3", "The k-th max", ranked[..., 2], KthMaxPool2d(3, 2, k=3)(maps))
claims.equation("Sorted Eq. 4", "A weighted sum of the top K", looped, layer(maps))
claims.equation("Sorted Eq. 5", "The weights are a softmax", softmax, layer.weights)

third = {kind: 100 * values[:, 2, 1] for kind, values in scores.items()}
claims.add(
    "Sorted Fig. 1",
    "Third-layer features fire in patches",
    "rank 2's consistency minus a shuffled map's, in percentage points",
    estimate(third["trained"] - third["shuffled"]),
    "higher",
    Setting(f"MNIST, the paper's network, {seed_count} seeds", papers_own=True),
    "sorted_consistency.png",
    claimed=float(100 - third["shuffled"].mean()),
    control=float((third["untrained"] - third["shuffled"]).mean()),
)
claims.show()
