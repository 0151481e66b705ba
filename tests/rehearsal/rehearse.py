"""Run the notebooks' `paper` profile for a few steps: `make rehearse`, or add NB=08.

The networks, image sizes and code are that profile's. The data is a miniature, the VGGs are
untrained, and each run takes one step. All output goes to build/rehearsal/ and means nothing.
"""

import operator
import os
import shutil
import sys
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path

import miniature
import timm
import torch

from lab.runs import sweep, training
from orderless.lab.script import run_script

ROOT = Path(__file__).resolve().parents[2]
STAGE = ROOT / "build/rehearsal"
create_model, full_train, full_sweep = timm.create_model, training.train, sweep.sweep


def untrained_vgg(name, pretrained=False, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return create_model(name, pretrained=pretrained and "vgg" not in name, **options)


def one_step(job, *parts, epochs, losses, evaluate, evaluate_at=None, **options):
    """One step and the last epoch's evaluation, which then stands for every epoch."""
    once = {
        "losses": lambda epoch: islice(losses(epoch), 1),
        "evaluate": lambda _: evaluate(epochs),
    }
    (row,) = full_train(job, *parts, epochs=1, **once, **options)
    assert not row.get("diverged")
    wanted = [e for e in range(1, epochs + 1) if evaluate_at is None or e in evaluate_at]
    return [row | {"epoch": epoch} for epoch in wanted]


def without_repeats(study, name, runs, network, fit):
    """Runs that differ only in their seed or their first α share one result."""
    done = {}

    def fit_once(run, job):
        key = str(asdict(run) | {"seed": 0, "start": 0})
        if hasattr(run, "queries"):  # one step of an experiment that trains no network
            run = replace(run, queries=4)
        if key not in done:
            done[key] = fit(run, job)
        return done[key]

    return full_sweep(study, name, runs, network, fit_once)


def main(names):
    shutil.rmtree(STAGE, ignore_errors=True)
    for folder in ("lib/orderless", "notebooks"):  # which makes it a checkout of its own
        (STAGE / folder).mkdir(parents=True)
    shutil.copytree(ROOT / "data/results", STAGE / "data/results", ignore=lambda *_: ["paper"])
    shutil.copytree(ROOT / "figures", STAGE / "figures")  # the scorecard collects from there
    os.chdir(STAGE)
    os.environ |= {"ORDERLESS_DATA": "data", "MPLBACKEND": "agg"}
    for make in miniature.EVERY_SET:
        make(STAGE / "data")
    miniature.trust(STAGE / "data", operator.setitem)
    timm.create_model, training.train, sweep.sweep = untrained_vgg, one_step, without_repeats

    patterns = [f"{name}*.py" for name in names or ["[0-9]"]]
    sources = [path for each in patterns for path in sorted((ROOT / "notebooks").glob(each))]
    if not names:  # its paper profile is its standard one, which `make bench` runs
        sources.remove(ROOT / "notebooks/14_speed.py")
    if not sources:
        sys.exit(f"no notebook starts with {' or '.join(names)}")
    for source in sources:
        print(f"== {source.stem}", flush=True)
        if source.stem == "12_faithfulness":  # from here on 20 classes, which would slow the others
            miniature.cub(STAGE / "data", classes=20)
        run_script(source, {"profile": "paper"})
    print(f"== {len(sources)} notebooks ran to their end")


if __name__ == "__main__":
    main(sys.argv[1:])
