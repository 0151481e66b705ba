import math
import os
from dataclasses import dataclass

import pytest
import torch
from pandas.testing import assert_frame_equal
from torch import nn

from lab.runs import results
from lab.runs.study import Study
from lab.runs.sweep import paper_runs, sweep
from lab.runs.training import train
from lab.show.stats import estimate

pytestmark = pytest.mark.usefixtures("checkout")


def toy_sweep(profile="standard", *, width=4, lr=0.1, on_epoch=lambda _: None, **options):
    """Defined locally, as in a notebook, so that submitit must send the code itself."""

    @dataclass(frozen=True)
    class Run:
        seed: int
        lr: float

    def network(_):
        return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout())

    def fit(run, job):
        net = network(run)
        optimiser = torch.optim.SGD(net.parameters(), run.lr, momentum=0.9)

        def losses(epoch):
            on_epoch(epoch)
            return (net(torch.randn(8, 3)).square().mean() for _ in range(3))

        def evaluate(_):
            return {"output": net(torch.ones(1, 3)).sum().item()}

        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.9)
        steps = {"losses": losses, "evaluate": evaluate, "scheduler": scheduler}
        return train(job, net, optimiser, epochs=4, **steps)

    study = Study("toy", profile, "cpu", **{"retrain": False, **options})
    return sweep(study, "main", [Run(seed, lr) for seed in range(2)], network, fit)


@pytest.mark.parametrize(
    ("change", "summary"),
    [
        ({}, "2 runs loaded, 0 trained"),
        ({"retrain": "false"}, "2 runs loaded, 0 trained"),
        ({"retrain": True}, "0 runs loaded, 2 trained"),
        ({"width": 5}, "0 runs loaded, 2 trained"),
        ({"lr": 0.2}, "0 runs loaded, 2 trained"),
    ],
)
def test_what_retrains(capsys, change, summary):
    toy_sweep()
    capsys.readouterr()
    toy_sweep(**change)
    assert summary in capsys.readouterr().out


def test_quick_always_trains_and_writes_only_to_build(checkout, capsys):
    assert_frame_equal(toy_sweep("quick"), toy_sweep("quick"))
    assert capsys.readouterr().out.count("0 runs loaded, 2 trained") == 2
    assert not (checkout / "data").exists()


def test_changed_knobs_read_committed_results_but_never_write_there(checkout, capsys):
    toy_sweep()
    committed = (checkout / "data/results/toy/main.jsonl").read_bytes()
    toy_sweep(seeds=2)
    toy_sweep(seeds=2, lr=0.3)
    assert "2 runs loaded" in capsys.readouterr().out
    assert (checkout / "data/results/toy/main.jsonl").read_bytes() == committed
    assert Study("toy", "standard", "cpu", False, seeds=2).figures.is_relative_to(
        checkout / "build"
    )


def test_paper_results_are_visible_from_other_profiles():
    study = Study("toy", "standard", "cpu", False)
    assert paper_runs(study, "main").empty
    assert_frame_equal(toy_sweep("paper"), paper_runs(study, "main"))


def test_a_killed_run_resumes_with_the_same_result(checkout):
    def killed(epoch):
        if epoch == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        toy_sweep(on_epoch=killed)
    epochs = []
    resumed = toy_sweep(on_epoch=epochs.append)
    assert epochs == [3, 4, 1, 2, 3, 4]
    assert_frame_equal(resumed, toy_sweep(retrain=True), check_exact=True)
    assert not list(checkout.rglob("*.pt"))


def test_retrain_ignores_an_old_checkpoint():
    def killed(epoch):
        if epoch == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        toy_sweep(on_epoch=killed)
    epochs = []
    toy_sweep(on_epoch=epochs.append, retrain=True)
    assert epochs == [1, 2, 3, 4] * 2


def test_a_diverged_run_is_stored_and_shown(checkout, capsys):
    frame = toy_sweep(lr=1e30)
    assert "2 diverged" in capsys.readouterr().out
    assert len(frame) == 8 and frame.diverged.all()
    assert all(
        each["diverged"] for each in results.read_folder(checkout / "data/results/toy").values()
    )
    assert f"{estimate([1.0, 3.0, math.nan])}" == "2.0 ± 12.7 (1 of 3 diverged)"


@pytest.mark.slow
def test_local_processes_agree_with_this_one():
    here, there = toy_sweep(), toy_sweep(retrain=True, executor="local")
    assert_frame_equal(here, there, check_exact=True)


@pytest.mark.parametrize("gpus", [None, "3,GPU-1f"])
@pytest.mark.slow
def test_a_local_process_sees_this_ones_gpus(gpus, monkeypatch):
    @dataclass(frozen=True)
    class Run:
        seed: int = 0

    def fit(run, job):
        return [{"gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if gpus:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    study = Study("toy", "standard", "cpu", False, "local")
    assert sweep(study, "main", [Run()], str, fit).gpus[0] == gpus


@pytest.mark.parametrize(
    "wrong",
    [
        {"profile": "fast"},
        {"device": "gpu"},
        {"device": "cuda:99"},
        {"retrain": "maybe"},
        {"executor": "cloud"},
        {"seeds": 0},
        {"seeds": "three"},
    ],
)
def test_an_impossible_parameter_is_named(wrong):
    ((name, value),) = wrong.items()
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        Study("toy", **{"profile": "quick", "device": None, "retrain": False, **wrong})
