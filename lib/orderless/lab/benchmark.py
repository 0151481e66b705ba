"""Time sorted pooling beside its peers: `make bench`."""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from orderless import KthMaxPool2d, SortedPool2d
from orderless.lab.results import device_name

SHAPE = (32, 64, 56, 56)
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def interleaved(
    cases: dict[str, Callable[[], Any]], device: torch.device, rounds: int = 40
) -> dict[str, np.ndarray]:
    """Milliseconds per call. Cases take turns, so that a busy moment hits all of them alike."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    shuffler, synchronize = random.Random(0), torch.get_device_module(device).synchronize
    for _ in range(rounds):
        for name in shuffler.sample(list(cases), len(cases)):
            cases[name]()  # warms the caches and the allocator for this case
            synchronize()
            start = time.perf_counter()
            cases[name]()
            synchronize()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: np.array(values) for name, values in times.items()}


def unfold_topk(x: Tensor, weights: Tensor) -> Tensor:
    windows = x.unfold(2, 3, 2).unfold(3, 3, 2).flatten(-2)
    return (windows.topk(weights.shape[1]).values * weights[:, None, None]).sum(-1)


def rank_pooling(device: torch.device) -> Iterator[dict[str, Any]]:
    sorted_pool = SortedPool2d(SHAPE[1], 3, 2, ranks=4, device=device)
    pools: dict[str, Callable[[Tensor], Tensor]] = {
        "max_pool2d": partial(F.max_pool2d, kernel_size=3, stride=2),
        "sorted, K=4": sorted_pool,
        "k-th max, k=4": KthMaxPool2d(3, 2, k=4),
        "unfold + topk": lambda x: unfold_topk(x, sorted_pool.weights),
    }

    def step(pool: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> None:
        torch.autograd.grad(pool(x), [x, sorted_pool.logits], grad, allow_unused=True)

    for layout, memory_format in LAYOUTS.items():
        x = torch.randn(SHAPE, device=device).contiguous(memory_format=memory_format)
        torch.testing.assert_close(sorted_pool(x), pools["unfold + topk"](x))
        grad = torch.randn_like(sorted_pool(x.requires_grad_()))
        times = interleaved({n: partial(step, pool, x, grad) for n, pool in pools.items()}, device)
        for name, own in times.items():
            low, median, high = np.percentile(own, [25, 50, 75])
            yield {
                "layout": layout,
                "operator": name,
                "median ms": round(median, 2),
                "quartiles": f"{low:.2f} to {high:.2f}",
                "time / max_pool2d": round(median / np.median(times["max_pool2d"]), 2),
                "speed / topk": round(np.median(times["unfold + topk"]) / median, 1),
            }


def main() -> None:
    torch.manual_seed(0)
    for device in map(torch.device, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]):
        print(
            f"\n{device_name(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}"
            f"\nForward plus backward, float32 {SHAPE}, 3×3 windows at stride 2"
        )
        print(pd.DataFrame(rank_pooling(device)).to_string(index=False))


if __name__ == "__main__":
    main()
