import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lab.runs.outcomes import pack, unpack
from lab.show.stats import crossed, estimate, paired, unpaired


def test_pairing_matches_scipy_whatever_the_row_order():
    runs = pd.DataFrame(
        {"method": [*"aaabbbb"], "seed": [0, 1, 2, 2, 0, 1, 3], "error": [1, 5, 9, 11, 2, 6.5, 40]}
    )
    difference = paired(runs, "error", "a", "b")
    expected = stats.ttest_rel([1, 5, 9], [2, 6.5, 11]).confidence_interval()
    assert (difference.low, difference.high) == pytest.approx(expected)
    with pytest.raises(ValueError, match="one row per method and seed"):
        paired(pd.concat([runs, runs]), "error", "a", "b")


def test_an_unpaired_difference_is_near_welchs():
    first, second = np.random.default_rng(0).normal(size=(2, 200)) * [[1], [3]]
    difference = unpaired(estimate(first), estimate(second))
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert (difference.low, difference.high) == pytest.approx(expected, abs=1e-3)


def test_a_crossed_interval_covers_seeds_and_cases():
    chance = np.random.default_rng(0)
    tables = (
        chance.normal(size=(4, 1)) + chance.normal(size=50) * 4 + chance.normal(size=(4, 50))
        for _ in range(300)
    )
    covered = [each.low < 0 < each.high for each in map(crossed, tables)]
    assert 0.94 < np.mean(covered) < 1


def test_a_diverged_run_shows_in_the_mean_of_marks():
    table = unpack([pack([True, False, True, True]), float("nan")])
    assert f"{crossed(100 * table):.0f}" == "75 ± 80 (1 of 2 diverged)"
