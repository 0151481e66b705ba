"""The instruments, on work whose size is known. Nothing here depends on speed."""

import pytest
import torch

from lab.runs.sweep import committed_runs
from lab.tools import benchmark, gpu_check

MILLION = 1_000_000


def test_the_peak_counts_what_is_alive_at_once(device):
    def work():
        for _ in range(3):
            torch.ones(MILLION, device=device).neg()

    assert benchmark.peak_megabytes(work, torch.device(device)) == pytest.approx(8, rel=0.06)


def test_a_tensor_that_is_saved_twice_is_kept_once():
    x = torch.ones(MILLION, requires_grad=True)
    assert benchmark.kept_megabytes(lambda: (x * x).exp()) == 8


def test_a_slow_case_gets_fewer_turns(monkeypatch):
    monkeypatch.setattr(benchmark, "milliseconds", lambda call, _: call())
    cases = {"fast": lambda: 1.0, "slow": lambda: 200.0, "slowest": lambda: 5000.0}
    found = benchmark.interleaved(cases, torch.device("cpu"), rounds=30, seconds=1)
    assert [(each["ms"], each["n"]) for each in found.values()] == [(1, 30), (200, 5), (5000, 3)]


def test_the_gpu_check_fails_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a CUDA GPU"):
        gpu_check.main()


def test_the_gpu_checks_benchmark_is_stored_once_for_the_speed_notebook(checkout, monkeypatch):
    monkeypatch.setattr(gpu_check, "WINDOW_CASES", [(3, "channels-last", "float32")])
    run = gpu_check.Run("a toy", stem=(1, 16, 8, 8), last_map=(1, 8, 3, 3), seconds=0.001)
    measured = [gpu_check.benchmark(run, "cpu") for _ in range(2)][-1]
    stored = committed_runs("14_speed", "gpu_check").set_index("method")
    assert list(stored.ms) == list(measured.ms) and len(stored) == 6
    assert stored.ratio["sorted"] == round(stored.ms["sorted"] / stored.ms["max_pool2d"], 3)
