"""Under FSDP each rank holds only some rows of a weight. Without it, these change nothing."""

from typing import Any

import torch
from torch import Tensor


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


def whole(part: Tensor, like: Any, dim: int = 0) -> Tensor:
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
    return -(-len(like) // like.device_mesh.size())
