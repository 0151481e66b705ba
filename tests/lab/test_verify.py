import subprocess
import sys
from pathlib import Path

import pytest

from lab.tools import verify

ROWS = [{"marks": "1101", "loss": 2.0, "ms": 5, "head": "mean", "curve": [[1, -1], [2, -2]]}]


@pytest.mark.parametrize(
    ("change", "gap"),
    [
        ({"ms": 50}, 0),
        ({"loss": 2.2}, 0.1),
        ({"marks": "1111"}, 1 / 3),
        ({"curve": [[1, 2], [2, -2]]}, 0.5),
        ({"new": 1}, float("inf")),
    ],
)
def test_every_number_but_the_times_is_compared(change, gap):
    assert verify.largest_gap(ROWS, [ROWS[0] | change])[0] == pytest.approx(gap)


def test_every_notebook_with_stored_runs_is_checked_or_named():
    stored = {path.name for path in (Path(__file__).parents[2] / "data/results").glob("[0-9]*")}
    assert stored - verify.CHECKS.keys() == {"14_speed"}


TOY = """
from dataclasses import make_dataclass
from lab.runs.study import Study
from lab.runs.sweep import sweep

study = Study("01_rank_pooling", "standard", "cpu", False)
runs = [make_dataclass("Run", ["seed"])(0)]
sweep(study, "consistency", runs, str, lambda run, job: [{{"error": {error}}}])
"""


@pytest.mark.slow
def test_a_result_that_the_code_no_longer_gives_fails(checkout):
    source = checkout / "notebooks/01_rank_pooling.py"
    source.write_text(TOY.format(error=3))
    subprocess.run([sys.executable, source], check=True)
    (stored,) = checkout.glob("data/results/*/*.jsonl")
    before = stored.read_bytes()
    for error, status in [(3, 0), (4, 1)]:
        source.write_text(TOY.format(error=error))
        assert subprocess.run([sys.executable, "-m", "lab.tools.verify", "01"]).returncode == status
    assert stored.read_bytes() == before
