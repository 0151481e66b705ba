"""The processes that torchrun starts for one script. Without torchrun there is just one."""

import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


def join(device: torch.device) -> None:
    """Join the other processes, each on a GPU of its own."""
    if "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gathered(value: T) -> list[T]:
    """Every process's value, in order of rank."""
    values: list[Any] = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def share(indices: Tensor) -> Tensor:
    """This process's part of a batch or a test set."""
    return indices[rank() :: size()]


def replicated(net: nn.Module) -> nn.Module:
    """`net`, starting from the first process's state and averaging its gradients over all."""
    return nn.parallel.DistributedDataParallel(net) if size() > 1 else net
