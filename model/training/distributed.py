"""The processes that train together under torchrun. Without it, a team of one."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch import distributed as dist

from tfm.model.device import choose_device
from tfm.tokenizer.common.errors import TfmError

_PATIENCE = datetime.timedelta(hours=6)  # the others wait while the leader tokenizes a corpus


class AnotherRankError(TfmError):
    """Raised on ranks that have nothing to add to the message of the one that failed."""


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone prepares, keeps time and writes."""
        return self.rank == 0

    def highest(self, *values: float) -> list[float]:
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
            self.highest(1)
            raise
        if self.highest(0) != [0]:
            raise AnotherRankError("Another rank has stopped; see its message.")

    def replicate(self, module: nn.Module) -> nn.Module:
        """DDP: each rank has the whole model, and gradients are averaged as they appear."""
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
def join_team(device_name: str) -> Iterator[Team]:
    device = choose_device(device_name)
    size = int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1
    if size == 1:
        yield Team(device)
        return
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
        torch.cuda.set_device(device)
    elif device.type == "mps":
        device = torch.device("cpu")  # a Mac has one GPU, and no way to share it among ranks
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_PATIENCE)
    try:
        yield Team(device, dist.get_rank(), size)
    except RuntimeError as error:
        if "by peer" not in str(error) and not isinstance(error, dist.DistError):
            raise
        raise TfmError(
            "Lost contact with another rank. Go on from the last checkpoint with --resume."
        ) from error
    finally:
        dist.destroy_process_group()
