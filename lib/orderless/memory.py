"""Refuse work that cannot fit, before it starts."""

from pathlib import Path

import psutil
import torch

OWN_CGROUP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class TooLargeError(MemoryError, ValueError):
    """The arguments ask for more memory than is free. Nothing was allocated."""


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    used = psutil.Process().memory_info().rss
    allowed = [max(0, limit - used) for limit in _cgroup_limits()]
    return min([psutil.virtual_memory().available, *allowed])


def _cgroup_limits() -> list[int]:
    """What Docker or Slurm allows this process. psutil sees only the whole machine."""
    listed = OWN_CGROUP.read_text() if OWN_CGROUP.exists() else ""
    cgroup = Path(listed.partition("0::/")[2].partition("\n")[0])
    files = [CGROUPS / group / "memory.max" for group in (cgroup, *cgroup.parents)]
    texts = [file.read_text().strip() for file in files if file.exists()]
    return [int(text) for text in texts if text.isdigit()]


def require(size: float, device: torch.device, what: str, advice: str) -> None:
    if device.type != "meta" and size > (free := free_bytes(device)):
        raise TooLargeError(
            f"{what} needs about {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB of memory is free "
            f"on {device}. {advice}"
        )
