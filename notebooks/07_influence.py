# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Which training images caused this decision?
#
# A linear classifier's score is a sum over its training images, and with
# [α-pooling](05_alpha_pooling.ipynb), which averages products of a feature map's channels, each of
# those terms is a sum over pairs of regions. So a decision can be traced to "this beak looks like
# that beak". We derive the split of Simon et al., and extend it to the normalised classifier that
# they use. Equation and figure numbers are those of their *Generalized orderless pooling performs
# implicit salient matching*.
#
# In short: the paper's split is exact if the last layer sits directly on the pool. Its own
# classifier takes a square root and normalises in between, and we extend the split to that case.
# Even so, its pictures say little: they tend to show the same spot of the test photo, and the same
# few training images for every photo of a class. So we end with another view of the same sum. It
# starts from the test photo's **reasons**, the few regions that add most to its score, and finds
# the training regions that look like them.
#
# With the stored results and cached feature maps it takes about five minutes, and its photo figures
# need the data set. [How to read these notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"
device = None  # None: CUDA if present
retrain = False
seeds = None  # of the sketch's hashes; None: the profile's number

# %% tags=["folded"]
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

from lab.data.tasks import Birds, BirdSetup, bird_setup
from lab.runs.code import Remembered
from lab.runs.frozen import FrozenBackbone
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row
from lab.show import style
from lab.show.claims import Claims, Setting
from lab.show.display import say, show_figure, show_table
from lab.show.progress import progress
from lab.show.stats import estimate
from orderless import AlphaNet, AlphaPool, Explainer, SignedSqrtNorm
from orderless.influence import describe_all, fit_dual, pair_kernel, strongest_group

study = Study("07_influence", profile, device, retrain, seeds=seeds)
_ = torch.manual_seed(0)

# %% [markdown]
# ## Eq. 3: a score is a sum over training images
#
# Fit the last layer to descriptors $z_1, \dots, z_N$ by regularised logistic regression, with
# $p_{kc}$ the probability that it gives image $k$ of being in class $c$:
#
# $$L = -\frac1N \sum_k \ln p_{k, \text{label}_k} + \frac\lambda2 \lVert W \rVert^2, \qquad
# p_k = \text{softmax}(W z_k + b).$$
#
# A descriptor is the vector that the pool makes of an image, and $\lambda$ is the strength of the
# penalty. Here is a toy with 12 "images" of 6 locations each, pooled at α=2, and fitted by torch's
# L-BFGS.

# %%
maps, labels = torch.randn(13, 5, 6, dtype=torch.float64).relu(), torch.arange(12) % 3
pooled = AlphaPool(2, learn=False, eps=0)(maps)  # (13, D*D); the last one is the test image
z, test_z = SignedSqrtNorm()(pooled[:12]), SignedSqrtNorm()(pooled[12])
layer, L2 = torch.nn.Linear(25, 3, dtype=torch.float64), 0.01


def objective() -> Tensor:
    layer.zero_grad()
    loss = F.cross_entropy(layer(z), labels) + L2 / 2 * layer.weight.square().sum()
    loss.backward()
    return loss.detach()


tight = {"tolerance_grad": 1e-12, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
_ = torch.optim.LBFGS(layer.parameters(), max_iter=500, **tight).step(objective)
_ = layer.requires_grad_(False)

# %% [markdown]
# At the optimum the gradient is zero. Write that down, with $[\,\cdot\,]$ for 1 if true and 0 if
# not, and solve for the weights:
#
# $$\frac{\partial L}{\partial W_c} = -\frac1N \sum_k \big([\text{label}_k = c] - p_{kc}\big) z_k +
# \lambda W_c = 0 \quad\Longrightarrow\quad W_c = \sum_k \beta_{kc} \, z_k, \qquad
# \beta_{kc} = \frac{[\text{label}_k = c] - p_{kc}}{\lambda N}.$$
#
# So $\beta_{kc}$ is positive for the images of class $c$ and negative for all others, and largest
# for those that the classifier finds hard. The bias has no penalty, so its condition is
# $\sum_k \beta_{kc} = 0$.

# %%
beta = (F.one_hot(labels) - layer(z).softmax(1)) / (L2 * 12)
close = {"atol": 1e-5, "rtol": 0}
assert_close(layer.weight, beta.T @ z, **close)
assert_close(beta.sum(0), torch.zeros(3, dtype=torch.float64), **close)
assert_close(fit_dual(z, labels, l2=L2).beta, beta, **close)

# %% [markdown]
# A tilde marks the test image. Its logit is therefore a sum with a term for each training image,
# its **influence**. This is the left side of the paper's Eq. 3:
#
# $$\text{logit}_c - b_c = \langle W_c, \tilde z \rangle
# = \sum_k \beta_{kc} \, \langle z_k, \tilde z \rangle \tag{3}$$

# %%
influence = beta[:, 0] * (z @ test_z)  # for class 0
assert_close(influence.sum() + layer.bias[0], layer(test_z)[0], **close)

# %% [markdown]
# ## Eq. 4: and over pairs of regions
#
# [α-pooling](05_alpha_pooling.ipynb) averages $u_i y_i^\top$ over an image's $n$ locations into a
# matrix $A$, where $y_i$ is the feature at location $i$ and $u_i$ its power $\alpha - 1$. So
# $\langle A_k, \tilde A \rangle$ is [a sum over pairs](06_salient_matching.ipynb) of locations. If
# the descriptor were the pooled matrix itself, location $i$ of training image $k$ and location $j$
# of the test image would contribute
#
# $$\gamma_{kij} = \frac{\beta_{kc}}{n \tilde n} \, \langle u_{ki}, \tilde u_j \rangle \,
# \langle y_{ki}, \tilde y_j \rangle \tag{4}$$

# %%
y, test_y = maps[:12].mT, maps[12].T  # (image, location, channel); at α=2, u is y
eq4 = beta[:, 0, None, None] * (y @ test_y.T) ** 2 / (6 * 6)
assert_close(eq4.sum((1, 2)), beta[:, 0] * (pooled[:12] @ pooled[12]))

# %% [markdown]
# That is the premise which the paper states, and under it Eq. 4 is exact. But the classifier of its
# experiments, like ours, sees $A$ after a signed square root and an L2 normalisation. There the
# terms add up to something else.

# %%
assert not torch.isclose(eq4.sum(), influence.sum(), rtol=0.05)
say(f"Eq. 4 adds up to {eq4.sum():.3f}. The logit, less its bias, is {influence.sum():.3f}.")

# %% [markdown]
# ## The exact form
#
# The root and the normalisation only multiply each entry of $A$ by a factor. With a matrix $S$ of
# those factors, and $\circ$ for the entrywise product, $z = A \circ S$. Hold the factors fixed, let
# $M = S_k \circ \tilde S$, and split over pairs again:
#
# $$\begin{aligned}
# \langle z_k, \tilde z \rangle &= \sum_{a,b} M_{ab} \, A_{k,ab} \, \tilde A_{ab}
# = \frac1{n \tilde n} \sum_{i,j} \sum_{a,b} (u_{kia} \, \tilde u_{ja}) \, M_{ab} \,
#   (y_{kib} \, \tilde y_{jb}), \\
# \gamma_{kij} &= \frac{\beta_{kc}}{n \tilde n} \, (u_{ki} \circ \tilde u_j)^\top M \,
#   (y_{ki} \circ \tilde y_j).
# \end{aligned}$$
#
# With all of $M$ equal to 1, this is Eq. 4.

# %%
scales = SignedSqrtNorm().scale(pooled).view(13, 5, 5)
both = y[:, :, None] * test_y  # (k, i, j, channel)
kernels = torch.einsum("kija,kab,kijb->kij", both, scales[:12] * scales[12], both)
gamma = beta[:, 0, None, None] * kernels / (6 * 6)

assert_close(gamma.sum((1, 2)), influence)
assert_close(pair_kernel(y[0], y[0], test_y, test_y, scales[0] * scales[12]), kernels[0])

# %% [markdown]
# Holding $S$ fixed is one exact split, not the only one. And γ says how the score is *made up*,
# which is not what would happen if we removed that image and trained again.
#
# ## On real birds
#
# The backbone is the paper's VGG16, frozen. `Explainer.fit` describes each training photo, picks λ
# by cross-validation on those photos, down to 1e-7, and fits the last layer. We explain five test
# photos of each class. Here are the training images that the library lists for the first; the next
# section says how it ranks them.

# %%
SETUP = bird_setup(study, "vgg16.tv_in1k")


@dataclass(frozen=True)
class Run:
    alpha: float = 2.0
    dim: int | None = None
    norm: str = "root"
    seed: int = 0
    setup: BirdSetup = SETUP
    tested: int | None = study.pick(quick=None, standard=5, paper=None)  # photos of each class


def network(run: Run, classes: int = 20) -> AlphaNet:
    backbone = FrozenBackbone(run.setup.backbone, mixed=True)
    return AlphaNet(
        backbone, 512, classes, alpha=run.alpha, dim=run.dim, norm=run.norm, seed=run.seed
    )


@partial(Remembered, most=1)  # each one holds all its descriptors
def fitted(run: Run) -> Explainer:
    net = network(run, len(train_set.class_names)).to(study.device).requires_grad_(False)
    return Explainer.fit(net, train_set, class_names=train_set.class_names, progress=False)


# %% tags=["photos"]
train_set, test_set = SETUP.load()
test_set = test_set.per_class(Run.tested) if Run.tested else test_set
explainer, first_photo = fitted(Run()), test_set[0][0]
first = explainer.explain(first_photo)
pd.DataFrame(
    {
        "training image": m.index,
        "class": train_set.class_names[m.label],
        "influence": first.influence[m.index].item(),
    }
    for m in first.matches
)

# %% [markdown]
# Do the shares really add up? We compute every γ of every training photo, and compare their sum
# with the network's own output.

# %% tags=["photos"]
indices = progress(range(len(train_set)), description="every pair")
gammas = (explainer.gamma(first_photo, k).double() for k in indices)
total, magnitude, count = sum(torch.tensor([g.sum(), g.abs().sum(), g.numel()]) for g in gammas)
logit = explainer.net(first_photo[None].to(study.device))[0, first.target].item()
missed = abs(total + first.bias - logit) / magnitude
assert missed < 1e-5
say(
    f"The {count:,.0f} terms and the bias add up to {total + first.bias:.4f}, and the "
    f"logit is {logit:.4f}. The difference is {missed:.0e} of the terms' summed magnitudes."
)

# %% [markdown]
# ## The paper's view
#
# **Which images?** All descriptors share a large common part, so $\langle z_k, \tilde z \rangle$
# varies little, and a ranking by influence often just finds the image with the class's largest β.
# Since $\sum_k \beta_{kc} = 0$, we may subtract the mean training descriptor $\bar z$ without
# changing the total. The **specific** influence $\beta_{kc} \langle z_k - \bar z, \tilde z \rangle$
# is what `matches` are ranked by, among the images that support the class.

# %% tags=["photos"]
assert_close(first.specific.sum(), first.influence.sum(), atol=1e-5 * magnitude.item(), rtol=0)

# %% [markdown]
# **Which regions?** The paper picks the five top training images, and shows one **match** in each.
# That is the pair of locations with the largest γ, together with the pairs that are near it in both
# images; near means within 15% of the image's width. A match's **share** is its γ, divided by the
# total influence of the images that support the class. Images of other classes have negative
# influence and cancel most of that total, so a share is not a share of the score.
#
# Now we explain every test photo at several α, once with our exact γ and once with the paper's Eq.
# 4. Each ± is a 95% interval.


# %% tags=["folded"]
def matrices(net: AlphaNet, birds: Birds) -> Tensor:
    """The unnormalised A of each image, which is what Eq. 4 compares."""
    return describe_all(lambda images: net.pool(net.features(images)), birds, device=study.device)


def explain_all(run: Run, job: Job) -> list[Row]:
    """A row for each test photo: the decision, and its top match by the exact γ and by Eq. 4."""
    explainer = fitted(run)
    net = explainer.net
    raw_kernel = (matrices(net, test_set) @ matrices(net, train_set).T).double()
    rows = []
    for (image, label), similarities in zip(test_set, raw_kernel, strict=True):
        job.report(f"photo {len(rows)}")
        explanation = explainer.explain(image, top=1)
        target = explanation.target
        match = explanation.matches[0]
        beta = explainer.beta[:, target]
        unbiased_logits = explanation.logits - net.classifier.bias

        eq4_logits = similarities @ explainer.beta
        eq4_support = (beta * similarities).clamp(min=0)
        eq4_top = int(eq4_support.argmax())
        eq4_terms = explainer.gamma(image, eq4_top, exact=False).cpu()
        cells = explanation.cells.unit_boxes
        eq4_match = strongest_group(eq4_terms, cells, cells)
        rows.append(
            {
                "right": target == label,
                "target": target,
                "confidence": round(explanation.logits.softmax(0).max().item(), 4),
                "score": round(explanation.score - explanation.bias, 3),
                "eq4_score": float(f"{eq4_logits[target]:.4g}"),
                "eq4_same_class": bool(eq4_logits.argmax() == unbiased_logits.argmax()),
                "tops": [match.index, int(explanation.influence.argmax()), eq4_top],
                "largest_beta": int(beta.argmax()),
                "pair": match.pair,
                "share": round(100 * match.share, 3),
                "eq4_share": round(100 * eq4_match.total / eq4_support.sum().item(), 3),
                "l2": explainer.l2,
            }
        )
    return rows


# %%
ALPHAS = study.pick(quick=[2, 1, 3], standard=[2, 1, 3], paper=[2, 1, 1.5, 2.5, 3])
decisions = sweep(study, "decisions", [Run(float(alpha)) for alpha in ALPHAS], network, explain_all)
by_alpha = {alpha: rows.reset_index() for alpha, rows in decisions.groupby("alpha")}
bilinear = by_alpha[2]
summary = {
    alpha: {"λ": f"{rows.l2[0]:g}", "test accuracy (%)": f"{estimate(100 * rows.right)}"}
    for alpha, rows in by_alpha.items()
}
show_table(study, pd.DataFrame(summary).T.rename_axis("α"), "alpha_influence_accuracy")

# %% [markdown]
# ### Fig. 1
#
# Here is the whole method, as the paper draws it. On the left, a photo becomes a map of features,
# and then a pooled matrix. On the right, the test photo is large, and lines join it to its matches
# in five training photos. Above each stand the shares of its match and of the whole photo. These
# pictures rank the photos by their exact influence, and divide that among regions by Eq. 4. We
# picked the correct decision whose top match has the largest share of the exact γ.

# %%
PAPERS_WAY = {"order": "influence", "exact": False}

# %% tags=["photos", "folded"]
clearest = test_set[bilinear[bilinear.right].share.idxmax()][0]
(feature_map,) = explainer.net.features(clearest[None].to(study.device))
active = feature_map[0].mean((1, 2)).topk(24).indices

fig1, (pooling, matching) = style.subfigures(1, 2, size=(12.4, 7.2))
(photo, norms), (average, outer) = pooling.subplots(2, 2)
style.picture(photo, clearest, "1. A photo")
style.picture(norms, feature_map[0].norm(dim=0).cpu(), "2. Its local features' norms", cmap="magma")
for axes, alpha, name in [(average, 1, "α=1 is the average"), (outer, 2, "α=2 is bilinear")]:
    matrix = SignedSqrtNorm()(AlphaPool(alpha, learn=False)(feature_map[:, active]))
    style.picture(axes, matrix.view(24, 24).cpu(), f"3. Pooled: {name}", cmap="magma")
    axes.set(xlabel="the 24 most active channels")
pooling.suptitle("α-pooling", weight="bold", fontsize=12)
explainer.explain(clearest, **PAPERS_WAY).plot_matches(figure=matching)
show_figure(study, fig1, "alpha_fig1", f"{SETUP.describe()} Explained at α=2.", photo=True)

# %% [markdown]
# ### Fig. 2
#
# So as not to pick the prettiest, we sort the correct decisions by confidence and draw the middle
# one. Beside it is the middle one of the wrong decisions. There, cutting the photo to a square has
# taken the bird's head off.

# %% tags=["folded"]
ranked = bilinear.confidence.sort_values(kind="stable").index
middle = {
    outcome: indices[len(indices) // 2]
    for outcome, right in [("right", True), ("wrong", False)]
    if len(indices := ranked[bilinear.right[ranked] == right])
}

# %% tags=["photos", "folded"]
fig2, panels = style.subfigures(1, 2, size=(12.6, 7.8))
for panel, (outcome, index) in zip(panels, middle.items(), strict=False):
    image, label = test_set[index]
    truth = outcome if outcome == "right" else f"wrong: it is {test_set.class_names[label]}"
    e = explainer.explain(image, **PAPERS_WAY)
    e.plot_matches(figure=panel)
    panel.suptitle(f"{e.title}\n({truth})", weight="bold", fontsize=12)
show_figure(study, fig2, "alpha_fig2", f"{SETUP.describe()} α=2.", photo=True)

# %% [markdown]
# The same sum answers two more questions: what speaks *against* a class, and why this class *rather
# than* the runner-up. Here they are for the least confident decision, with contours of γ. On the
# right, the score is the winner's lead over the runner-up, which is nearly zero.

# %% tags=["photos"]
doubtful = test_set[bilinear.confidence.idxmin()][0]
runner_up = int(explainer.explain(doubtful, top=0).logits.topk(2).indices[1])
contrast_figure, (left, right_panel) = style.subfigures(1, 2, size=(12.6, 7.6))
explainer.explain(doubtful, against=True).plot_matches(heatmaps=True, figure=left)
explainer.explain(doubtful, versus=runner_up).plot_matches(heatmaps=True, figure=right_panel)
heat_key = (
    "α=2. Red contours raise the score and dashed blue ones lower it, each photo on its own scale. "
    "The large photo adds up the five shown."
)
show_figure(study, contrast_figure, "alpha_contrast", f"{SETUP.describe()} {heat_key}", photo=True)

# %% [markdown]
# ## Does the extension matter?
#
# Without the factors in $M$, Eq. 4 has other units than the score. That would be harmless if the
# two were proportional, but they are not.

# %% tags=["folded"]
checks, scatter = style.subplots(size=(7, 4.2))
scatter.scatter(bilinear.score, bilinear.eq4_score, s=12, color=style.ORANGE)
scatter.set(xlabel="the predicted class's logit, less its bias", ylabel="the sum of Eq. 4's terms")
tested = f"{len(bilinear)} test photos."
show_figure(study, checks, "alpha_influence_checks", f"{SETUP.describe()} α=2. {tested}")

# %% [markdown]
# A ranking of training images explains *this* photo only if it changes with the photo. So we count
# how many different images each ranking puts first, and how often its first is simply the one with
# the class's largest β.

# %% tags=["folded"]
RANKINGS = ["specific influence (our default)", "influence", "influence by Eq. 4 (the paper's)"]
tops = pd.DataFrame(list(bilinear.tops), columns=RANKINGS)
is_largest_beta = 100 * tops.eq(bilinear.largest_beta, axis=0)
variety = {
    f"different first images, for {len(tops)} photos": tops.nunique(),
    "the first has the largest β (%)": is_largest_beta.apply(lambda each: f"{estimate(each):.0f}"),
}
show_table(study, pd.DataFrame(variety).rename_axis("ranking"), "alpha_influence_rankings")

# %% [markdown]
# Exact influence just finds the largest β about half of the time. The paper's ranking does so less
# often, but repeats itself as much. Specific influence varies most with the photo.

# %% [markdown]
# ## Do the compact forms find the same match?
#
# The full matrix $A$ is large, so it is often [compressed by a random
# sketch](05_alpha_pooling.ipynb), which adds unrelated entries together. The square root can come
# before or after that. The γ of these compact forms still add up, but may point elsewhere, and some
# get the wrong sign; the last column counts those. For each test photo we take the full form's top
# training image, and ask each compact form for its strongest pair there. We also ask whether it
# would have ranked that image first.


# %% tags=["folded"]
def compare_with_full(run: Run, job: Job) -> list[Row]:
    """One row: how often a compact form is right and agrees with the full one, in percent."""
    explainer = fitted(run)
    outcomes = []
    for (image, label), full in zip(test_set, bilinear.itertuples(), strict=True):
        job.report(f"photo {len(outcomes)}")
        full_top = full.tops[0]
        explanation = explainer.explain(image, target=full.target, top=0)
        support = explanation.specific.where(explanation.influence > 0, -torch.inf)
        terms = explainer.gamma(image, full_top, target=full.target)
        strongest_pair = list(divmod(int(terms.argmax()), terms.shape[1]))
        outcomes.append(
            {
                "test accuracy": explanation.prediction == label,
                "same top image": int(support.argmax()) == full_top,
                "same strongest pair": strongest_pair == full.pair,
                "negative γ": (terms < 0).float().mean().item(),
            }
        )
    percentages = 100 * pd.DataFrame(outcomes).mean()
    return [percentages.round(2).to_dict()]


ORDERS = {
    "root": "root first (our default)",
    "root-after-sketch": "root after sketch (the paper's)",
}
hash_seeds = study.knob("seeds", quick=1, standard=3, paper=5)
sketched = [Run(dim=8192, norm=norm, seed=seed) for seed in range(hash_seeds) for norm in ORDERS]
compact = sweep(study, "compact", sketched, network, compare_with_full)

# %% tags=["folded"]
COLUMNS = ["test accuracy", "same top image", "same strongest pair", "negative γ"]
agreement = compact.groupby(compact.norm.map(ORDERS))[COLUMNS].agg(lambda v: f"{estimate(v)}")
say(f"In percent, with 8,192 buckets at α=2, with 95% intervals over {hash_seeds} draws of hashes:")
show_table(study, agreement.rename_axis("order"), "alpha_compact_matches")

# %% [markdown]
# ## Fig. 7: α concentrates the evidence
#
# The paper shows one bird whose top match grows from 11.2% at α=1 to 23.2% at α=3. We draw the
# photo with the median growth, among those that both models get right, and then measure all of
# them.

# %% tags=["photos", "folded"]
growth = (by_alpha[3].eq4_share - by_alpha[1].eq4_share)[by_alpha[1].right & by_alpha[3].right]
median_photo = test_set[growth.sort_values(kind="stable").index[len(growth) // 2]][0]
fig7, halves = style.subfigures(1, 2, size=(12.6, 7.6))
for panel, alpha in zip(halves, (1.0, 3.0), strict=True):
    explained = fitted(Run(alpha)).explain(median_photo, **PAPERS_WAY)
    explained.plot_matches(figure=panel)
    panel.suptitle(f"α={alpha:g}: {explained.title}", weight="bold", fontsize=12)
show_figure(study, fig7, "alpha_fig7", SETUP.describe(), photo=True)

# %% tags=["folded"]
shares_figure, axes = style.subplots(size=(7.5, 4.2))
for column, method in [("eq4_share", "Eq. 4"), ("share", "exact γ")]:
    points = [estimate(rows[column]) for rows in by_alpha.values()]
    style.band(axes, list(by_alpha), points, style.colour(method), marker=".", label=f"by {method}")
axes.plot([1, 3], [11.2, 23.2], color=style.INK, label="the paper's one bird", **style.PAPER_MARK)
axes.set(xlabel="α", xticks=list(by_alpha), ylabel="the top match's share (%)", ylim=(0, None))
axes.legend()
spread = f"Means and 95% intervals over {tested}"
show_figure(study, shares_figure, "alpha_fig7_shares", f"{SETUP.describe()} {spread}")

# %% [markdown]
# ## Reasons: start from the test photo
#
# Even with exact terms, such pictures say little. The paper picks training images first. But a
# photo's β is large when it is hard to fit, which has nothing to do with this decision. And each
# photo's strongest pair tends to be what all birds share, which the other classes' photos then
# cancel.
#
# So let the cancelling happen first. Write $\tilde\phi_j$ for location $j$'s term in the test
# descriptor, and sum γ over everything but $j$:
#
# $$E_j = \sum_k \sum_i \gamma_{kij}
# = \Big\langle \sum_k \beta_{kc} \, z_k, \; \tilde\phi_j \Big\rangle
# = \langle W_c, \tilde\phi_j \rangle.$$
#
# This **evidence** needs no training image at all, and it still adds up to the score. On the toy:

# %%
test_terms = (test_y[:, :, None] * test_y[:, None] * scales[12] / 6).flatten(1)  # (j, D*D)
assert_close(test_terms @ layer.weight[0], gamma.sum((0, 1)), **close)

# %% [markdown]
# A **reason** is a peak of the evidence, with its neighbours. We take the highest, put its
# neighbourhood aside, and go on while a peak is worth showing. Its **amount** is its evidence, in
# logits, so it can be weighed against the score. We check that on the correct decision from Fig. 2.

# %% tags=["photos"]
shown = explainer.explain(test_set[middle["right"]][0])
_, terms, _ = explainer.net.split(shown.image.to(study.device))
evidence = terms.projections(explainer.net.classifier.weight[shown.target])

assert any(reason.weights[evidence.argmax()] for reason in shown.reasons)
for reason in shown.reasons:
    assert_close(reason.amount, float(reason.weights @ evidence), rtol=1e-4, atol=0)
assert_close(
    sum(r.amount for r in shown.reasons) + shown.rest + shown.bias, shown.score, rtol=1e-3, atol=0
)
right_figure, (whole_panel,) = style.explanations(1)
shown.plot(figure=whole_panel, label=shown.target)
show_figure(
    study,
    right_figure,
    "reasons",
    f"{SETUP.describe()} α=2. The right decision of median confidence.",
    photo=True,
)

# %% [markdown]
# Only now do we ask which training photos taught that region. Add up $\tilde\phi_j$ over the
# region, and project out the mean descriptor $\bar z$, which every photo shares. Call the result
# $r$. Among the class's photos, those with a large $\langle z_k, r \rangle$ probably hold the
# region. We run the best six through the backbone again, and rank them by their best location,
# $\max_i \langle \phi_{ki}, r \rangle$. The picture shows that location in the top three.
#
# Here is the wrong decision from Fig. 2, explained three ways. First: what speaks for the predicted
# class? Second: what favours it over the true class, and so misled the model? Third: what speaks
# against that, and so for the true class?

# %% tags=["photos"]
hard_photo, true_class = test_set[middle.get("wrong", middle["right"])]
rival = true_class if "wrong" in middle else (true_class + 1) % len(test_set.class_names)
reasons_figure, thirds = style.explanations(3)
questions = [{}, {"versus": rival}, {"versus": rival, "against": True}]
for panel, question in zip(thirds, questions, strict=True):
    explainer.explain(hard_photo, **question).plot(figure=panel, label=true_class)
show_figure(study, reasons_figure, "reasons_birds", f"{SETUP.describe()} α=2.", photo=True)

# %% [markdown]
# [The faithfulness notebook](12_faithfulness.ipynb) tests reasons where the answer is known.
#
# ## What held
#
# A score is an exact sum over training images and pairs of regions, and a larger α does concentrate
# it on fewer pairs. To see what decided, reasons are the more useful view of that sum. Three
# details matter if you use the paper's view:

# %% tags=["folded"]
same_pair = {norm: estimate(rows["same strongest pair"]) for norm, rows in compact.groupby("norm")}
specific_tops, influence_tops, eq4_tops = (tops[name] for name in RANKINGS)
say(
    f"- **After a root and L2, Eq. 4 no longer adds up to the score.** Its sum for the predicted "
    f"class has a correlation of {bilinear.score.corr(bilinear.eq4_score):.2f} with the real one. "
    f"It favours another class for {1 - bilinear.eq4_same_class.mean():.0%} of the photos (biases "
    f"aside), and names another top training image for "
    f"{(eq4_tops != influence_tops).mean():.0%}.\n"
    f"- **Rankings.** For {len(tops)} photos, influence puts {influence_tops.nunique()} different "
    f"training images first, Eq. 4 {eq4_tops.nunique()}, and specific influence "
    f"{specific_tops.nunique()}.\n"
    f"- **Compact forms** find the full form's strongest pair for {same_pair['root']}% of the "
    f"photos with the root first, and {same_pair['root-after-sketch']}% in the paper's order."
)

# %% [markdown]
# ## To try
#
# - Pass `order="influence"` to `explain` for several photos of one class, and watch the same
#   training images come back in `plot_matches()`.
# - In a new cell, call `Explainer.fit(explainer.net, train_set, l2=1e-3)`. A larger λ evens out β,
#   so the ranking leans on likeness alone.

# %% [markdown]
# ## Appendix: the paper's claims, one by one
#
# We check Eq. 4 under its own condition, with the toy's last layer fitted directly on the pool. The
# error that remains is the solver's.

# %% tags=["folded"]
claims, direct = Claims(study), fit_dual(pooled[:12], labels, l2=L2)
optimal = (F.one_hot(labels) - direct.logits(pooled[:12]).softmax(1)).T @ pooled[:12] / (L2 * 12)
by_images = (pooled[:12] @ pooled[12]) @ direct.beta
claims.equation(
    "Alpha Eq. 3", "A score is a sum over training images", by_images, optimal @ pooled[12]
)
by_pairs = ((y @ test_y.T) ** 2).mean((1, 2)) @ direct.beta
says = "And over pairs of regions, if the last layer sits directly on the pool"
claims.equation("Alpha Eq. 4", says, by_pairs, optimal @ pooled[12])

setting = Setting(SETUP.briefly(), SETUP.papers_own)
says, what = "A few regions weigh much", "the top match's share at α=2, in %"
found = estimate(bilinear.eq4_share)
claims.add("Alpha Fig. 2", says, what, found, "higher", setting, "alpha_fig2.jpg", bound=10)
says, where = "A larger α concentrates the evidence", (setting, "alpha_fig7_shares.png")
for column, by, test in [
    ("eq4_share", "Eq. 4", {"claimed": 23.2 - 11.2}),
    ("share", "the exact γ", {}),
]:
    what = "the top match's share, α=3 minus α=1, in points"
    found = estimate(by_alpha[3][column] - by_alpha[1][column])
    claims.add("Alpha Fig. 7", f"{says}, by {by}", what, found, "higher", *where, **test)
claims.show()
