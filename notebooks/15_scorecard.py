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
# Both papers look for something between the mean and the maximum, and both have their maths right.
# Their experiments fare differently. Horváth's rank pooling speeds up the first steps of training
# and helps when data is scarce, but its lasting gains do not appear where our baseline matches his.
# The α-pooling of Simon et al. does beat the average on their backbone, and does move the matches
# to the object. What we could not find is a gain from *learning* α.
#
# Each notebook judges the claims that it tests, all by one function. This one collects their
# verdicts. It trains nothing, and shows the committed `standard` results whatever its own profile.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"; decides only where the table is saved
device = None  # has no effect here
retrain = False  # has no effect here

# %%
import numpy as np
import pandas as pd

from lab.paths import root
from lab.runs.study import Study
from lab.runs.sweep import committed_runs
from lab.show.claims import NEAR, SUBSTANTIAL, as_markdown, committed_claims, outcomes
from lab.show.display import save_table, say, show_table
from lab.show.stats import Estimate, paired

study = Study("15_scorecard", profile, device, retrain)
card = committed_claims()
save_table(study, card.drop(columns="key"), "scorecard")

# %% [markdown]
# ## The claims that matter
#
# These are the ones on which each paper's title and abstract rest. A bold verdict is a test on the
# paper's own terms. The others are for smaller experiments that stand in for the paper's.

# %%
say(as_markdown(card[card.key]))

# %% [markdown]
# ## The rule
#
# A difference in the right direction is not enough. It may be noise, or a tenth of what was
# claimed, or something that the baseline does as well. So every claim goes through the same test.

# %%
enough = f"{SUBSTANTIAL:.0%}"
say(
    f"""An **equation** is *reproduced* if its sides agree to a thousandth. An **empirical claim**
says that some quantity lies above or below a bound, usually a paired difference and zero.

| Verdict | Our 95% interval |
| --- | --- |
| Reproduced | Lies wholly on the paper's side of the bound, and neither of the next two holds |
| Far smaller than claimed | Lies on that side, but wholly below {enough} of the paper's effect |
| The baseline shows it too | Lies on that side, but the baseline has {enough} of our effect |
| Not reproduced | Lies on the other side, or spans the bound short of {enough} of their effect |
| Inconclusive | Anything else |

Those words are for the paper's own data set, whole, and its own network. Where the paper states its
baseline's error, ours must also lie within a factor of {NEAR:g} of it. Any other run is a
**stand-in**: the claim is *not tested*, and we add what the stand-in showed."""
)

# %% [markdown]
# We do not correct for the number of claims, so one or two close calls may be luck. Where a paper
# says only "slightly", "near" or "little", the bound is our reading of that word, set after we had
# seen results. Where it gives no training recipe, ours is in the linked notebook. Intervals cover
# seeds and test images as that notebook says; with one seed, they cover the images alone.

# %%
papers = np.where(
    card.index.get_level_values("item").str.startswith("Sorted"), "Horváth", "Simon et al."
)
counts = pd.crosstab(outcomes(card).to_numpy(), papers, rownames=["verdict"], colnames=["claims"])
show_table(study, counts)

# %% [markdown]
# Most claims of the α paper count as not tested, because of its four data sets we ran only Stanford
# 40 whole. That says what our runs can show, and nothing against the paper.
#
# ## What to use
#
# This advice rests on our runs, which are small. Differences are in points.
#
# ### Inside a network
#
# Here the choice is whether to replace max pooling.


# %%
def measured(says: str) -> str:
    """The figure behind the one claim whose words match this pattern."""
    (text,) = card["we measured"][card.index.get_level_values(1).str.fullmatch(says)]
    return text.partition(": ")[2].partition(" (")[0]


def change(notebook: str, sweep: str, method: str, only: str = "epoch == 10") -> Estimate:
    return paired(committed_runs(notebook, sweep).query(only), "test_error", method, "max")


say(
    "- **Keep max pooling for long training on plenty of data.** Sorted pooling changed the error "
    f"by {change('02_mnist', 'true_epochs', 'sorted'):+.2f} after ten whole MNIST epochs, and by "
    f"{change('03_cifar', 'main', 'sorted'):+.2f} on CIFAR-10.\n"
    "- **Try sorted pooling with little data,** and validate it. It changed the error by "
    f"{change('02_mnist', 'little', 'sorted', 'per_class == 10'):+} with ten digits a class, and "
    f"by {measured('20-way: sorted.*')} at 20-way one-shot learning. After 1,000 steps on MNIST it "
    f"changed it by {change('02_mnist', 'main', 'sorted'):+} in one net, but by "
    f"{change('02_mnist', 'public', 'sorted'):+} in another.\n"
    "- **Do not use the k-th max for accuracy.** Even k=2 ended "
    f"{change('02_mnist', 'public', 'k=2'):+} in error."
)

# %% [markdown]
# ### At its end
#
# There the right pool depends on the backbone. [The comparison](18_which_pooling.ipynb) gives each
# head's gain over a normalised mean, averaged over birds, aircraft, scenes and actions. Training
# photos picked the best heads, and test photos gave the gains. On ResNet-50, keep the mean.

# %%
advice = pd.read_csv(root() / "figures/which_pooling_advice.csv", index_col=0)
show_table(study, advice.fillna(""))

# %%
leads = [
    f"{measured(f'A learned α beats bilinear pooling on {name}')} on {name}"
    for name in ("birds", "aircraft")
]
say(
    "If you use α-pooling, **start at α=1.5, choose by validation, and do not count on learning "
    "it.** In fine-tuning α hardly left its start, and its lead over bilinear pooling was "
    f"{' and '.join(leads)}."
)

# %% [markdown]
# ### To explain a decision
#
# To see what decided, read an explanation's reasons, not the paper's matches. To ask what removing
# a training image would do, pass `order="removal"`.
# [The faithfulness notebook](12_faithfulness.ipynb) tests both, and
# [the speed notebook](14_speed.ipynb) says what everything costs.
#
# ## Every claim

# %%
say(f"{as_markdown(card)}\n\nCollected with {study.describe()}, from the standard results.")
