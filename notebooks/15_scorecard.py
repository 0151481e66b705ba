# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Which claims hold?
#
# This project tests two papers. Horváth proposes [sorted pooling](01_rank_pooling.ipynb): a learned
# weighted mean of the K largest values in a window, in place of the maximum. Simon et al. propose
# [α-pooling](05_alpha_pooling.ipynb) for a network's last feature map: it is the average at α=1,
# and bilinear pooling, the mean outer product, at α=2.
#
# In short: the maths of both papers is right. Sorted pooling helps with ten training digits a
# class, but Horváth's gains on MNIST and in one-shot learning do not appear once our baselines
# match his. α-pooling does beat the average on the backbone of Simon et al., but we find no gain
# from *learning* α.
#
# This notebook trains nothing. It collects the findings of the others, and each row links to its
# experiment. [How to read these notebooks](../docs/notebooks.md) explains the set-up cells.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"; decides only where the table is saved
device = None  # has no effect here
retrain = False  # has no effect here

# %% tags=["folded"]
import math

import pandas as pd

from lab.paths import root
from lab.runs.study import Study
from lab.runs.sweep import committed_runs
from lab.show.claims import (
    IDENTITY,
    NEAR,
    SUBSTANTIAL,
    UNTESTED,
    as_table,
    committed_claims,
    markdown_table,
)
from lab.show.display import save_table, say, show_table
from lab.show.stats import Estimate, paired

study = Study("15_scorecard", profile, device, retrain)
card = {claim.says: claim for claim in committed_claims()}
save_table(study, as_table(committed_claims()), "scorecard")


def ours(says: str) -> str:
    return f"{card[says].found:+.2f}"


def row(title: str, says: str, differs: str, also: str = "", paper: str = "") -> list[str]:
    """`paper` is its figure in words, where it gives none for our quantity."""
    claim = card[says]
    theirs = paper or ("No number" if math.isnan(claim.claimed) else f"{claim.claimed:+.1f}")
    found = f"{claim.found:.1f}%" if claim.quantity.endswith("in %") else ours(says)
    link = f"[{title}]({claim.notebook}.ipynb)"
    return [link, theirs, found, differs, f"{claim.finding} {also}".strip()]


def show_claims(rows: list[list[str]], name: str) -> None:
    headings = ["Claim", "The paper", "We measured", "What differs", "Finding"]
    save_table(study, pd.DataFrame(rows, columns=headings).set_index("Claim"), name)
    say(markdown_table([headings, ["---"] * 5, *rows]))


# %% [markdown]
# ## Sorted pooling
#
# Unless a row says otherwise, a number is the change in test error from max pooling, in percentage
# points, so **a negative one is a gain**. Ours have 95% intervals. A bold finding is a test with
# the paper's own data and network; the others cannot refute the paper. [The rule](#The-rule) for
# the findings follows the tables.

# %% tags=["folded"]
MNIST = "We chose the learning rate, to match the paper's baseline"
OMNIGLOT = "We chose the optimiser and the length of training"
ONE_SEED = "One seed, so the interval is too narrow"
CIFAR = card["CIFAR: sorted beats max after epoch 10"].setting
SORTED_10, PUBLIC = "MNIST: sorted beats max after epoch 10", ", in the public code's network"
FAST_10 = "MNIST: sorted, fast beats max after epoch 10"
sorted_rows = [
    row(
        "Sorted pooling helps one-shot learning",
        "5-way 1-shot: sorted beats the 2×2 max",
        OMNIGLOT,
        "Its baseline pools 2×2 cells, and sorted pooling 3×3. "
        "With 3×3 for both we measure "
        f"{ours('5-way 1-shot: sorted beats max of the same window')}.",
    ),
    row(
        "It helps among 20 classes, against a 3×3 max pool",
        "20-way 1-shot: sorted beats max of the same window",
        "The paper tests five classes only",
    ),
    row("In one-shot learning, mixing nine values beats mixing two", "K=9 beats K=2", ONE_SEED),
    row(
        "In one-shot learning, the second largest value beats the largest",
        "5-way 1-shot: k=2 beats max",
        ONE_SEED,
        f"The fourth largest gives {ours('5-way 1-shot: k=4 beats max')}.",
    ),
    row(
        "Sorted pooling ends ahead on MNIST",
        SORTED_10,
        MNIST,
        "But the paper has two baselines. From the better one its gain is 0.3, too small for us to "
        f"see. A higher rate for the pool's weights gives {ours(FAST_10)}. The network of the "
        f"public code gives {ours(SORTED_10 + PUBLIC)}.",
    ),
    row(
        "The fourth largest value learns MNIST faster", "MNIST: k=4 beats max after epoch 1", MNIST
    ),
    row(
        "The fourth largest value ends only slightly behind",
        "MNIST: k=4 is only slightly behind max after epoch 10",
        MNIST,
        paper="+0.9",
    ),
    row(
        "Pooling the fifth to ninth largest value ruins accuracy (the lowest accuracy)",
        "Beyond k=4, accuracy is under 40%",
        MNIST,
        paper="Under 40%",
    ),
    row(
        "Sorted pooling helps with ten digits a class",
        "With little data, sorted beats max",
        "The paper argues this, but shows no such run",
    ),
    row("Sorted pooling ends ahead on CIFAR-10", "CIFAR: sorted beats max after epoch 10", CIFAR),
    row(
        "Larger values get more weight (the first weight minus the fourth, in points)",
        "The weights fall with rank",
        CIFAR,
        paper="Clearly apart; we take 10 points",
    ),
]
show_claims(sorted_rows, "scorecard_sorted")

# %% [markdown]
# ## α-pooling
#
# Unless a row says otherwise, a number here is a change in accuracy, in percentage points, so **a
# positive one is a gain**.

# %% tags=["folded"]
BIRDS, FROZEN = "20 of the 200 bird classes", "Our backbone is frozen"
AIRCRAFT = "A learned α beats bilinear pooling on aircraft"
GAP_LEFT = card["α is learned, wherever it starts (fine-tuning)"].found.mean
alpha_rows = [
    row(
        "With VGG16, α=1.5 beats the average on the Stanford 40 actions",
        "α-pooling beats the average on actions",
        "Photos are cut to squares",
        "But in a run with two image sizes it trails bilinear pooling: "
        f"{ours('On Stanford 40 it beats the bilinear head')}.",
    ),
    row(
        "A learned α beats bilinear pooling on birds",
        "A learned α beats bilinear pooling on birds",
        f"{BIRDS}, and only the last block learns",
        f"On aircraft it is {ours(AIRCRAFT)}.",
    ),
    row(
        "Fine-tuned, α-pooling reaches 86% on Stanford 40",
        "Stanford 40 reaches 86.0% (its table)",
        FROZEN,
        "Fine-tuning might close the gap.",
        paper="86.0%, but 83.5% in its text",
    ),
    row(
        "Birds want a larger α than scenes (how much more they gain from α=1.25 to 2.5)",
        "Birds want a larger α than scenes",
        f"{BIRDS}, and another set of scenes",
        paper="Best at 2.5 and at 1.3",
    ),
    row(
        "Actions do better at α=1.5 than at 2.5",
        "Actions do best near α=1.5",
        "Photos are cut to squares",
        paper="Best at 1.5",
    ),
    row(
        "α ends at the same value from any start (the spread of the final α)",
        "α is learned, wherever it starts (frozen backbone)",
        f"{BIRDS}, and a frozen ResNet-18",
        f"After fine-tuning VGG16, {GAP_LEFT:.0f}% of the gap between starts at 1.5 and 2 is left.",
        paper="Near 0",
    ),
    row(
        "From scratch, α-pooling beats fully connected layers",
        "From scratch, α-pooling beats the fully connected head",
        "CIFAR-10 instead of ImageNet, a small network and one seed",
    ),
    row(
        "Two photos' similarity comes from the birds (points above their share of the area)",
        "Matching favours salient regions",
        BIRDS,
    ),
    row(
        "Going from α=1 to 2 raises the share of the birds' heads in that similarity",
        "α=2 in place of 1: more head",
        BIRDS,
        "That does not show that heads decide the class: the paper's measure fails our control. "
        "The heads' share of the class's logit changes by "
        f"{ours('α=2 in place of 1: more head, in the score')}.",
    ),
]
show_claims(alpha_rows, "scorecard_alpha")

# %% [markdown]
# ## The rule
#
# A difference in the right direction is not enough. It may be noise, or a tenth of what was
# claimed, or something that the baseline does as well. So every claim goes through the same test.

# %% tags=["folded"]
enough = f"{SUBSTANTIAL:.0%}"
say(
    f"""An **equation** holds if its sides agree to a thousandth. An **empirical claim** says that
some quantity, usually a gain, is above zero or some other bound. We look at our 95% interval:

| Finding | Our interval | In the CSV file |
| --- | --- | --- |
| It holds | Is above the bound, and neither of the next two applies | reproduced |
| An effect, but far smaller | Is above the bound, but below {enough} of the claimed gain | \
far smaller than claimed |
| It holds, but also without the method | Is above the bound, but a control gets \
{enough} of our gain | the baseline shows it too |
| It does not hold | Is below the bound | not reproduced |
| We rule out half of the claim | Includes the bound, and stays below {enough} of the claimed \
gain | not reproduced |
| We cannot tell | Anything else | inconclusive |

A finding tests the paper, and is bold, only if we used its whole data set and its network. If the
paper states its baseline's error, ours must also be within a factor of {NEAR:g} of it. The CSV file
calls any other run a *stand-in*, and its claim *not tested*."""
)

# %% [markdown]
# We do not correct for the number of claims, so one or two close calls may be luck. Where a paper
# says only "slightly", "near" or "little", the bound is our reading of that word, set after we had
# seen results. Where it gives no training recipe, ours is in the linked notebook. Intervals cover
# seeds and test images as that notebook says; with one seed, they cover the images alone.

# %% tags=["folded"]
identities = [claim for claim in committed_claims() if claim.kind == IDENTITY]
say(
    f"Of the papers' {len(identities)} identities that we check, "
    f"{sum(claim.verdict == 'reproduced' for claim in identities)} hold. One has a condition: "
    "Simon et al. can split a score into pairs of regions only if the last layer sits directly on "
    "the pool. The empirical claims fare as follows, and [the table of all "
    "claims](../figures/scorecard.csv) has each one's numbers. "
    f"Collected with {study.describe()}, from the standard results."
)
empirical = [claim for claim in committed_claims() if claim.kind != IDENTITY]
tally = pd.DataFrame(
    {
        "paper": "Horváth" if claim.item.startswith("Sorted") else "Simon et al.",
        "set-up": "(paper's set-up)" if claim.verdict != UNTESTED else "(ours)",
        "finding": claim.in_words.capitalize(),
    }
    for claim in empirical
)
show_table(study, pd.crosstab(tally.finding, tally.paper + " " + tally["set-up"], colnames=[""]))

# %% [markdown]
# We test few claims of Simon et al. in their own set-up, because of their four data sets we ran
# only Stanford 40 whole.
#
# ## What to use
#
# This advice rests on our runs, which are small. Differences are in points.
#
# ### Inside a network
#
# Here the choice is whether to replace max pooling.


# %% tags=["folded"]
def change(notebook: str, sweep: str, method: str, only: str = "epoch == 10") -> Estimate:
    return paired(committed_runs(notebook, sweep).query(only), "test_error", method, "max")


say(
    "- **Keep max pooling for long training on plenty of data.** Sorted pooling changed the error "
    f"by {change('02_mnist', 'true_epochs', 'sorted'):+.2f} after ten full MNIST passes, and "
    f"by {change('03_cifar', 'main', 'sorted'):+.2f} on CIFAR-10.\n"
    "- **Try sorted pooling with very little data,** and validate it. It changed the "
    f"error by {ours('With little data, sorted beats max')} with ten digits a class, but by "
    f"{ours('20-way 1-shot: sorted beats max of the same window')} at 20-way one-shot learning. "
    f"In the short MNIST runs of the first table, the change was {ours(SORTED_10)}.\n"
    "- **Do not pool the k-th largest value alone.** After ten full MNIST passes, even the second "
    f"largest changed the error by {change('02_mnist', 'true_epochs', 'k=2'):+.2f}."
)

# %% [markdown]
# ### At its end
#
# There the right pool depends on the backbone. [The comparison](18_which_pooling.ipynb) describes
# eight pools, also called heads, and gives each one's gain in accuracy over the mean, averaged over
# birds, aircraft, scenes and actions. We picked the best pools on training photos, and measured the
# gains on test photos. For ResNet-50 that pick did not pay, and for ConvNeXt it missed a gain of
# about a point. A *short* head gives no more numbers than the mean does.

# %% tags=["folded"]
advice = pd.read_csv(root() / "figures/which_pooling_advice.csv", index_col=0)
show_table(study, advice.fillna(""))

# %% tags=["folded"]
leads = [
    f"{ours(f'A learned α beats bilinear pooling on {name}')} on {name}"
    for name in ("birds", "aircraft")
]
say(
    "If you use α-pooling, **start at α=1.5, choose by validation, and do not count on learning "
    "it.** In fine-tuning, α stayed near 1 if it started there. From a start at 2, its lead over "
    f"bilinear pooling was {' and '.join(leads)}."
)

# %% [markdown]
# ### To explain a decision
#
# To see what decided, look at the regions that `explainer.explain(image)` finds in the test photo,
# its *reasons*. They find a planted watermark far more often than the method of Simon et al. does.
# To ask what removing a training image would do, pass it `order="removal"`. [The faithfulness
# notebook](12_faithfulness.ipynb) tests both, and [the speed notebook](14_speed.ipynb) says what
# everything costs.
