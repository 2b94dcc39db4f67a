"""Training on many devices under torchrun, with DDP or FSDP. Without it, a group of one."""

import contextlib
import datetime
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from tfm.model.device import choose_device
from tfm.model.training.events import AnotherRankError
from tfm.tokenizer.common.errors import TfmError

_TIMEOUT = datetime.timedelta(hours=6)  # the others wait while rank 0 tokenizes a corpus
T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that train together. Each is a rank, and has one device."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Rank 0 alone prepares, keeps time and writes."""
        return self.rank == 0

    def max(self, *values: float) -> list[float]:
        """Each value's highest on any rank. They travel between CPUs, so no GPU is waited for."""
        if self.size == 1:
            return list(values)
        message = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(message, dist.ReduceOp.MAX)
        return message.tolist()

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """No rank leaves the block before all have, and if one fails, all do."""
        try:
            yield
        except BaseException:
            self.max(1)
            raise
        if self.max(0) != [0]:
            raise AnotherRankError("Another rank has stopped; see its message.")

    def syncing_last(self, module: Any, micro_batches: list[T]) -> Iterator[T]:
        """Under DDP, gradients need to be shared only once, after the last micro-batch."""
        with getattr(module, "no_sync", contextlib.nullcontext)():
            yield from micro_batches[:-1]
        yield micro_batches[-1]

    def replicate(self, module: nn.Module) -> nn.Module:
        """DDP: each rank has the whole model, and gradients are averaged as they appear."""
        module.to(self.device)
        if self.size == 1:
            return module
        return nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)

    def shard(self, module: nn.Module, blocks: list[nn.Module]) -> nn.Module:
        """FSDP2: each rank keeps a slice of each weight, and gathers one block at a time."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.size,))
        for part in (*blocks, module):
            fully_shard(part, mesh=mesh, reshard_after_forward=True)
        return module


@contextlib.contextmanager
def process_group(device_name: str) -> Iterator[ProcessGroup]:
    device = choose_device(device_name)
    size = int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1
    if size == 1:
        yield ProcessGroup(device)
        return
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
        torch.cuda.set_device(device)
    elif device.type == "mps":
        device = torch.device("cpu")  # a Mac has one GPU, and no way to share it among ranks
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_TIMEOUT)
    try:
        yield ProcessGroup(device, dist.get_rank(), size)
    except RuntimeError as error:
        if "by peer" not in str(error) and not isinstance(error, dist.DistError):
            raise
        raise TfmError(
            "Lost contact with another rank. Go on from the last checkpoint with --resume."
        ) from error
    finally:
        dist.destroy_process_group()


# Under FSDP each rank holds only some rows of a weight. Without it, these change nothing.


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # importing DTensor just to ask would cost a second


def local(tensor: Any) -> Tensor:
    """This rank's rows, sharing their memory."""
    return (tensor.to_local() if is_sharded(tensor) else tensor).detach()


def own_rows(full: Tensor, like: Any, dim: int = 0) -> Tensor:
    """The part of `full` that this rank holds of the weight `like`."""
    if not is_sharded(like):
        return full
    first = min(len(like), _rows_each(like) * like.device_mesh.get_local_rank())
    return full.narrow(dim, first, len(local(like)))


def gather(part: Tensor, like: Any, dim: int = 0) -> Tensor:
    """The inverse of `own_rows`. Every rank must call it."""
    if not is_sharded(like):
        return part
    rows = part.movedim(dim, 0)
    padded = rows.new_zeros(_rows_each(like), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in range(like.device_mesh.size())]
    torch.distributed.all_gather(parts, padded, like.device_mesh.get_group())
    return torch.cat(parts)[: len(like)].movedim(0, dim)


def _rows_each(like: Any) -> int:
    return math.ceil(len(like) / like.device_mesh.size())
