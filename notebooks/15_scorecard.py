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
# Each notebook judges the claims that it tests, all by one function. This one collects their
# verdicts. It trains nothing, and shows the committed `standard` results whatever its own profile.

# %% tags=["parameters"]
profile = "standard"  # "quick", "standard" or "paper"; decides only where the table is saved
device = None  # has no effect here
retrain = False  # has no effect here

# %%
import numpy as np
import pandas as pd

from orderless.lab.runs.study import Study
from orderless.lab.runs.sweep import committed_runs
from orderless.lab.show.claims import NEAR, SUBSTANTIAL, as_markdown, committed_claims, outcomes
from orderless.lab.show.display import save_table, say, show_table
from orderless.lab.show.stats import Estimate, paired

study = Study("15_scorecard", profile, device, retrain)
card = committed_claims()
save_table(study, card.drop(columns="key"), "scorecard")

# %% [markdown]
# ## The claims that matter

# %%
say(as_markdown(card[card.key]))

# %% [markdown]
# ## The rule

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
# ## What to use
#
# This advice rests on our runs, which are small. Differences are in points.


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

# %%
SETS = ["scenes", "actions", "birds", "aircraft"]
over_mean = [f"{measured(f'α-pooling beats the average on {name}')} on {name}" for name in SETS]
over_bilinear = [
    f"{measured(f'A learned α beats bilinear pooling on {name}')} on {name}" for name in SETS[2:]
]
say(
    "- **On a frozen VGG16, use α-pooling with α=1.5.** Over a mean with the same root and L2 it "
    f"gained {', '.join(over_mean)}. On a frozen ResNet-50 it gained only "
    f"{measured('On Stanford 40 it beats the mean head, newer backbone')} on actions, so validate "
    "it on a newer backbone.\n"
    "- **Choose α by validation, and do not count on learning it.** In fine-tuning it hardly left "
    f"its start, and its lead over bilinear pooling was {' and '.join(over_bilinear)}."
)

# %% [markdown]
# To see what decided, read an explanation's reasons, not the paper's matches. To ask what removing
# a training image would do, pass `order="removal"`.
# [The faithfulness notebook](12_faithfulness.ipynb) tests both, and
# [the speed notebook](14_speed.ipynb) says what everything costs.
#
# ## Every claim

# %%
say(f"{as_markdown(card)}\n\nCollected with {study.describe()}, from the standard results.")
