"""Refuse work that cannot fit, before it starts."""

import torch


class TooLargeError(MemoryError, ValueError):
    """The arguments ask for more memory than is free. Nothing was allocated."""


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    import psutil

    return psutil.virtual_memory().available


def require(size: float, device: torch.device, what: str, advice: str) -> None:
    if device.type != "meta" and size > (free := free_bytes(device)):
        raise TooLargeError(
            f"{what} needs about {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB of memory is free "
            f"on {device}. {advice}"
        )
