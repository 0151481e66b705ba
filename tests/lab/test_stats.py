import pandas as pd
import pytest
from scipy import stats

from orderless.lab.stats import estimate, paired, verdict


def test_pairing_matches_scipy_whatever_the_row_order():
    runs = pd.DataFrame(
        {"method": [*"aaabbbb"], "seed": [0, 1, 2, 2, 0, 1, 3], "error": [1, 5, 9, 11, 2, 6.5, 40]}
    )
    difference = paired(runs, "error", "a", "b")
    expected = stats.ttest_rel([1, 5, 9], [2, 6.5, 11]).confidence_interval()
    assert (difference.low, difference.high) == pytest.approx(expected)
    with pytest.raises(ValueError, match="one row per method and seed"):
        paired(pd.concat([runs, runs]), "error", "a", "b")


def test_verdicts():
    assert verdict(estimate([-2, -2.1, -1.9]), "lower") == "reproduced"
    assert verdict(estimate([2, 2.1, 1.9]), "lower") == "not reproduced"
    assert verdict(estimate([-2, 2.1, -1.9]), "lower") == "inconclusive"
    assert verdict(estimate([-2]), "lower") == "inconclusive"
