"""`make gpu-check`: the GPU tests, then a brief benchmark. It needs no Jupyter, data or network."""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from itertools import product

import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn

from lab.paths import root
from lab.runs.results import device_name
from lab.runs.study import Study
from lab.runs.sweep import sweep
from lab.runs.training import Job, Row
from lab.tools.benchmark import Call, both_ways, interleaved
from orderless import AlphaPool, CompactAlphaPool, KthMaxPool2d, SignedSqrtNorm, SortedPool2d

TESTS = ["tests/rank", "tests/alpha", "tests/influence", "tests/test_end_to_end.py"]
TEST_SECONDS = 480
WINDOW_CASES = [*product((2, 3), ("contiguous", "channels-last"), ("float32", "bfloat16"))]


@dataclass(frozen=True)
class Run:
    machine: str
    stem: tuple[int, ...] = (64, 64, 112, 112)  # too large for a GPU's cache
    last_map: tuple[int, ...] = (32, 512, 28, 28)
    seconds: float = 0.5  # for each rival
    seed: int = 0


def race(run: Run, job: Job) -> list[Row]:
    """Each operator's time, forward plus backward, and its ratio to the first of its case."""

    def timed(case: str, rivals: dict[str, Call]) -> list[Row]:
        times = interleaved(rivals, job.device, 40, run.seconds)
        first = next(iter(times.values()))["ms"]
        return [
            {"case": case, "method": name, **each, "ratio": round(each["ms"] / first, 3)}
            for name, each in times.items()
        ]

    rows = []
    for size, layout, dtype in WINDOW_CASES:
        order = torch.channels_last if layout == "channels-last" else torch.contiguous_format
        x = torch.randn(run.stem, device=job.device).to(getattr(torch, dtype), memory_format=order)
        mix = SortedPool2d(run.stem[1], size, 2, device=job.device)
        rivals = {
            "max_pool2d": both_ways(partial(F.max_pool2d, kernel_size=size, stride=2), x),
            "sorted": both_ways(mix, x, mix.logits),
            "k-th max": both_ways(KthMaxPool2d(size, 2, k=4), x),
        }
        rows += timed(f"{size}×{size}, {layout}, {dtype}", rivals)
    x = torch.randn(run.last_map, device=job.device).relu()
    full = nn.Sequential(AlphaPool(), SignedSqrtNorm()).to(job.device)
    compact = CompactAlphaPool(run.last_map[1], device=job.device)
    rivals = {
        "three products": both_ways(lambda x: x.flatten(2) @ x.flatten(2).mT, x),
        "full": both_ways(full, x, *full.parameters()),
        "compact": both_ways(compact, x, compact.alpha),
    }
    return rows + timed(f"α-pooling, D={run.last_map[1]}", rivals)


def benchmark(run: Run, device: str) -> pd.DataFrame:
    """Stored where the speed notebook looks. It replaces an earlier one of the same machine."""
    study = Study("14_speed", "standard", device, retrain=True)
    return sweep(study, "gpu_check", [run], lambda _: "", race)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"This check needs a CUDA GPU, but torch {torch.__version__} sees none.")
    workers = ["--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda or triton_with", *workers, *TESTS]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2"}
    try:
        subprocess.run(command, cwd=root(), env=variables, timeout=TEST_SECONDS, check=True)
    except subprocess.SubprocessError as error:
        sys.exit(f"The GPU tests did not pass, so nothing was timed. {error}")
    rows = benchmark(Run(device_name(torch.device("cuda"))), "cuda")
    print(rows[["case", "method", "ms", "ratio"]].to_string(index=False))
    print("Stored. To show it in the speed notebook: make run PROFILE=standard NB=14")


if __name__ == "__main__":
    main()
