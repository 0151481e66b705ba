"""Means with 95% confidence intervals."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats


class Estimate(NamedTuple):
    mean: float
    margin: float  # half the interval's width; NaN for a single value
    size: int
    missing: int  # runs that diverged, and so have no value

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin

    def __format__(self, spec: str) -> str:
        spec = f"{spec}.1f" if spec in ("", "+") else spec
        margin = "" if math.isnan(self.margin) else f" ± {self.margin:{spec.lstrip('+')}}"
        lost = f" ({self.missing} of {self.size + self.missing} diverged)" if self.missing else ""
        return f"{self.mean:{spec}}{margin}{lost}" if self.size else lost.strip(" ()")


def estimate(values: Any) -> Estimate:
    """The mean of independent values, with Student's t interval."""
    every = np.asarray(values, dtype=float)
    finite = every[np.isfinite(every)]
    count = len(finite)
    margin = stats.t.ppf(0.975, count - 1) * stats.sem(finite) if count > 1 else math.nan
    mean = finite.mean() if count else math.nan
    return Estimate(float(mean), float(margin), count, len(every) - count)


def crossed(values: Any) -> Estimate:
    """The mean of a table (seeds, test cases), with an interval that covers the draw of both.

    It adds the two variances, and so counts their interaction twice: it errs on the wide side.
    With one seed it covers the test cases alone.
    """
    table = np.asarray(values, dtype=float)
    by_seed = estimate(table.mean(1))
    if not by_seed.size:
        return by_seed
    by_case = estimate(table[np.isfinite(table).all(1)].mean(0))
    return by_seed._replace(margin=math.hypot(np.nan_to_num(by_seed.margin), by_case.margin))


def proportion(hits: Any, spec: str = ".0f") -> str:
    """The percentage of true values, with Wilson's interval, which holds near 0 and 100 too."""
    values = np.asarray(hits, dtype=bool)
    if not len(values):
        return "no cases"
    low, high = stats.binomtest(int(values.sum()), len(values)).proportion_ci(method="wilson")
    return f"{100 * values.mean():{spec}} ({100 * low:{spec}} to {100 * high:{spec}})"


def paired(runs: pd.DataFrame, metric: str, method: str, baseline: str) -> Estimate:
    """`method` minus `baseline`, over the seeds that both have. `runs` has a row for each."""
    first, second = (
        runs[runs["method"] == name].set_index("seed")[metric] for name in (method, baseline)
    )
    if not (first.index.is_unique and second.index.is_unique):
        raise ValueError("pairing needs one row per method and seed: select one epoch and setting")
    seeds = first.index.intersection(second.index)
    return estimate(first[seeds] - second[seeds])


def direction(difference: Estimate) -> str:
    """What an interval says about a difference, as words that fit before "than"."""
    if difference.high < 0:
        return "lower"
    return "higher" if difference.low > 0 else "not clearly lower or higher"


def unpaired(first: Estimate, second: Estimate) -> Estimate:
    """The difference of two independent estimates."""
    margin = math.hypot(first.margin, second.margin)
    return first._replace(mean=first.mean - second.mean, margin=margin)
