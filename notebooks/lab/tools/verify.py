"""Compute a stored run of each notebook again, and compare: `make verify`.

It changes no stored result and no figure.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lab.paths import root
from lab.runs import sweep
from lab.runs.results import Record
from lab.runs.study import FIGURES_ASIDE, Study
from lab.runs.training import Job, Row
from lab.tools.redraw import redraw

# Another processor rounds differently. Training magnifies that, much as another seed would.
MEASURING, TRAINING = 0.02, 0.1
IGNORED = ("ms", "seconds", "l2")  # times, and a choice from a coarse grid


class Check(NamedTuple):
    sweep: str
    tolerance: float  # of each column's mean, relative to its mean magnitude
    only: str = ""  # the run's `name`, where a sweep's quickest run shares the work of a long one
    photos: bool = False  # whether the run needs names from the cells that are tagged "photos"


CHECKS = {
    "01_rank_pooling": Check("consistency", TRAINING),
    "02_mnist": Check("little", TRAINING),
    "03_cifar": Check("main", TRAINING),
    "04_one_shot": Check("main", TRAINING),
    "05_alpha_pooling": Check("learning", TRAINING),
    "06_salient_matching": Check("scales", MEASURING, photos=True),
    "07_influence": Check("decisions", MEASURING, photos=True),
    "08_parts": Check("drawn", MEASURING),
    "09_granularity": Check("main", MEASURING, "birds"),
    "10_fine_tuning": Check("main", TRAINING, "birds"),
    "11_from_scratch": Check("unclipped", TRAINING),
    "12_faithfulness": Check("hiding", MEASURING),
    "17_shortcuts": Check("real_labels", MEASURING),
    "18_which_pooling": Check("main", MEASURING, "birds"),
}
LEFT_OUT = "00, 13, 15 and 16 store no runs, and 14 stores only times"


class _DoneError(Exception):
    """The rest of the notebook is not needed."""


def columns(rows: list[Row]) -> dict[str, list[float]]:
    """All the numbers under each name. A string of digits has one for each photo."""
    found: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if isinstance(value, str):
                value = [int(digit) for digit in value] if value.isdigit() else None
            if value is not None and name not in IGNORED:
                found[name] += np.asarray(value, dtype=float).flatten().tolist()
    return found


def largest_gap(stored: list[Row], fresh: list[Row]) -> tuple[float, str]:
    """Between the means of a column, relative to its mean magnitude; and that column."""
    before, after = columns(stored), columns(fresh)
    if odd := sorted(before.keys() ^ after.keys()):
        return np.inf, odd[0]
    gaps = {}
    for name, values in before.items():
        difference = abs(np.mean(after[name]) - np.mean(values))
        gaps[name] = float(difference / max(np.abs(values).mean(), 1e-12))
    worst = max(gaps, key=gaps.__getitem__)
    return gaps[worst], worst


def verified(notebook: str, check: Check) -> bool:
    outcomes = []

    def recompute(
        study: Study, name: str, runs: list[tuple[Any, Record]], fit: Callable[..., list[Row]]
    ) -> None:
        if name != check.sweep:
            return
        eligible = [pair for pair in runs if not check.only or pair[0].name == check.only]
        run, record = min(eligible, key=lambda pair: pair[1]["seconds"])
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            job = Job(run.seed, study.device, Path(folder, "checkpoint.pt"), lambda _: None)
            rows = sweep.computed(study, fit, run, job)
        gap, column = largest_gap(record["rows"], rows)
        outcomes.append(gap <= check.tolerance)
        found = "identical"
        if columns(rows) != columns(record["rows"]):
            found = f"{column} differs most, by {gap:.1%}; {check.tolerance:.0%} is allowed"
        minutes = (time.perf_counter() - start) / 60
        print(f"{notebook}, {name} {record['key']}: {found} ({minutes:.1f} min)", file=sys.stderr)
        raise _DoneError

    sweep.watchers[:] = [recompute]
    with suppress(_DoneError):
        redraw(root() / "notebooks" / f"{notebook}.py", check.photos)
    return outcomes == [True]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as 02; default: all")
    names = parser.parse_args().names
    if odd := [name for name in names if not any(each.startswith(name) for each in CHECKS)]:
        parser.error(f"nothing to verify in {odd[0]}; choose among {', '.join(CHECKS)}")
    os.environ |= {sweep.STORED_ONLY: "1", FIGURES_ASIDE: "1", "MPLBACKEND": "agg"}
    chosen = [notebook for notebook in CHECKS if notebook.startswith(tuple(names or [""]))]
    differing = [notebook for notebook in chosen if not verified(notebook, CHECKS[notebook])]
    print(f"{len(chosen) - len(differing)} of {len(chosen)} agree. Left out: {LEFT_OUT}.")
    if differing:
        sys.exit(f"These differ: {', '.join(differing)}")


if __name__ == "__main__":
    main()
