"""The training loop. A notebook supplies the network, the optimiser and the losses."""

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lab.data.in_memory import Images
from lab.runs import distributed
from orderless.files import replacing

CHECKPOINT_FORMAT = 1
Row = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """What a sweep lends to one run."""

    seed: int
    device: torch.device
    checkpoint: Path
    report: Callable[[str], None]

    def count(self, index: int, _: Any) -> None:
        """Report progress, as `describe_all`'s `seen`."""
        self.report(f"photo {index + 1}")


def train(
    job: Job,
    net: nn.Module,
    optimiser: torch.optim.Optimizer,
    *,
    epochs: int,
    losses: Callable[[int], Iterable[Tensor]],
    evaluate: Callable[[int], Row],
    evaluate_at: Container[int] | None = None,
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
    also_saved: Iterable[Any] = (),
) -> list[Row]:
    """Take a step on each of `losses(epoch)`, for epochs from 1; return a row per evaluation.

    Each epoch reseeds torch, so a run that resumes from its checkpoint repeats an unbroken one.
    If the loss stops being finite, the remaining rows say `diverged` and hold no measurements.
    A row that says `last` ends the run. `also_saved` have a `state_dict` for the checkpoint.
    """
    stateful: list[Any] = [net, optimiser, *([scheduler] if scheduler else []), *also_saved]
    wanted = [e for e in range(1, epochs + 1) if evaluate_at is None or e in evaluate_at]
    done, rows = _resume(job, stateful)
    for epoch in range(done + 1, epochs + 1):
        torch.manual_seed(int(np.random.SeedSequence([job.seed, epoch]).generate_state(1)[0]))
        net.train()
        seen = []
        for loss in losses(epoch):
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            if scheduler:
                scheduler.step()
            seen.append(loss.detach())
            job.report(f"epoch {epoch}/{epochs}, step {len(seen)}")
        mean_loss = mean(distributed.gathered(torch.stack(seen).mean().item()))
        if not math.isfinite(mean_loss):
            return rows + [{"epoch": e, "diverged": True} for e in wanted if e >= epoch]
        if epoch in wanted:
            net.eval()
            with torch.no_grad():
                rows.append({"epoch": epoch, "loss": round(mean_loss, 5), **evaluate(epoch)})
            if rows[-1].get("last"):
                break
        states = [part.state_dict() for part in stateful]
        saved = {"format": CHECKPOINT_FORMAT, "epoch": epoch, "rows": rows, "states": states}
        if distributed.rank() == 0:
            with replacing(job.checkpoint) as file:
                torch.save(saved, file)
    return rows


def _resume(job: Job, stateful: list[Any]) -> tuple[int, list[Row]]:
    found = distributed.rank() == 0 and job.checkpoint.exists()
    loaded = torch.load(job.checkpoint, map_location="cpu", weights_only=True) if found else None
    if not (saved := distributed.gathered(loaded)[0]):
        return 0, []
    if saved["format"] != CHECKPOINT_FORMAT:
        raise ValueError(
            f"{job.checkpoint} has format {saved['format']}, not {CHECKPOINT_FORMAT}; "
            "upgrade orderless, or delete the file to start that run again"
        )
    for part, state in zip(stateful, saved["states"], strict=True):
        part.load_state_dict(state)
    return saved["epoch"], saved["rows"]


def mixed_precision(device: torch.device, *, cpu_too: bool = False) -> torch.autocast:
    """bfloat16 autocast where the hardware has it. Unlike float16 it needs no loss scaling.

    On a CPU it repays its casts only in larger networks, which ask for it with `cpu_too`.
    """
    on_gpu = device.type == "cuda"
    wanted = has_bfloat16(device) and (on_gpu or cpu_too)
    return torch.autocast("cuda" if on_gpu and wanted else "cpu", torch.bfloat16, enabled=wanted)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def error_percent(net: nn.Module, images: Images, batch_size: int = 100) -> float:
    wrong = torch.zeros((), dtype=torch.long, device=images.labels.device)
    for start in range(0, len(images.labels), batch_size):
        x, labels = images.batch(slice(start, start + batch_size))
        wrong += (net(x).argmax(1) != labels).sum()
    return round(100 * wrong.item() / len(images.labels), 3)
