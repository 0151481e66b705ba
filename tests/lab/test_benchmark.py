"""The instruments, on work whose size is known. Nothing here depends on speed."""

import pytest
import torch

from orderless.lab.tools import benchmark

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
