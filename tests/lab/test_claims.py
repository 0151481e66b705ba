import pytest
import torch

from lab.runs.study import Study
from lab.show.claims import Claims, Setting, committed_claims, verdict
from lab.show.stats import Estimate, estimate

OWN = Setting("the paper's", papers_own=True)


def around(mean, margin=0.5):
    return Estimate(mean, margin, 10, 0)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("found", "test", "outcome"),
    [
        (3, {}, "reproduced"),
        (-3, {}, "not reproduced"),
        (0.2, {}, "inconclusive"),
        (3, {"bound": 5}, "not reproduced"),
        (3, {"claimed": 4}, "reproduced"),
        (1, {"claimed": 10}, "far smaller than claimed"),
        (0.2, {"claimed": 10}, "not reproduced"),
        (0.2, {"claimed": 1}, "inconclusive"),
        (3, {"control": 2}, "the baseline shows it too"),
        (3, {"control": 1}, "reproduced"),
        (98.7, {"bound": 98.1, "control": 98.6}, "the baseline shows it too"),
    ],
)
def test_the_rule_is_the_same_on_both_sides(sign, found, test, outcome):
    side, mirrored = {1: "higher", -1: "lower"}[sign], {k: sign * v for k, v in test.items()}
    assert verdict(around(sign * found), side, OWN, **mirrored) == (outcome, "")


def test_one_value_settles_nothing():
    assert verdict(estimate([3]), "higher", OWN)[0] == "inconclusive"


@pytest.mark.parametrize(
    "setting", [Setting("a subset"), OWN._replace(errors=(13, 6)), OWN._replace(errors=(1, 6))]
)
def test_a_stand_in_or_a_distant_baseline_tests_nothing(setting):
    assert verdict(around(3), "higher", setting) == ("not tested", "agrees")
    assert verdict(around(-3), "higher", setting) == ("not tested", "disagrees")


def judged(profile):
    claims = Claims(Study("02_toy", profile, "cpu", False))
    claims.add("Fig. 1", "It helps", "gain", around(3), "higher", OWN, claimed=4)
    claims.equation("Eq. 1", "It adds up", torch.ones(3), torch.ones(3))
    claims.show()
    return claims


def test_only_standard_verdicts_are_given_and_collected(checkout, capsys):
    judged("standard")
    assert "**It holds.**" in capsys.readouterr().out
    judged("quick")
    assert "It holds" not in capsys.readouterr().out
    experiment, identity = committed_claims()
    assert (experiment.verdict, experiment.kind) == ("reproduced", "experiment")
    assert (experiment.found, experiment.claimed, experiment.stand_in) == (around(3), 4, "")
    assert (identity.verdict, identity.kind) == ("reproduced", "identity")


@pytest.mark.parametrize("side", ["higher", "lower"])
@pytest.mark.parametrize(
    ("found", "setting", "finding"),
    [
        (8, OWN, "**It holds.**"),
        (8, Setting("a subset"), "In our set-up it holds."),
        (-8, OWN, "**It does not hold.**"),
        (0, OWN, "**We rule out even half of the claimed effect.**"),
    ],
)
def test_a_finding_says_the_verdict_in_words(checkout, side, found, setting, finding):
    claims, sign = Claims(Study("02_toy", "standard", "cpu", False)), 1 if side == "higher" else -1
    claims.add("Fig. 1", "It helps", "gain", around(sign * found), side, setting, claimed=sign * 9)
    assert claims.rows[0].finding == finding


def test_a_false_equation_stops_the_notebook(checkout):
    with pytest.raises(AssertionError, match=r"sides of Eq\. 2 differ"):
        judged("quick").equation("Eq. 2", "It adds up", torch.ones(3), 1.01 * torch.ones(3))
