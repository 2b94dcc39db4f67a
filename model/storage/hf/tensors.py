"""Between a stored tensor and the weights of ours that it holds, in both directions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tfm.model.storage.hf.names import Slot


def unpack(tensor: Tensor, slot: Slot) -> dict[str, Tensor]:
    tensor = (tensor.T if slot.transposed else tensor)[slot.skipped_rows :]
    # (rows, …) → (groups, weights, rows of one weight in one group, …)
    parts = tensor.unflatten(0, (slot.groups, len(slot.weights), -1)).unbind(1)
    weights = zip(slot.weights, (part.flatten(0, 1) for part in parts), strict=True)
    whole = len(parts) == 1 and not (slot.transposed or slot.skipped_rows)
    # A part gets memory of its own, or it would keep the whole tensor alive.
    return {n: w if whole else w.clone(memory_format=torch.contiguous_format) for n, w in weights}


def pack(weights: Mapping[str, Tensor], slot: Slot) -> Tensor:
    parts = [weights[name].unflatten(0, (slot.groups, -1)) for name in slot.weights]
    tensor = (torch.stack(parts, 1) if len(parts) > 1 else parts[0][:, None]).flatten(0, 2)
    if slot.skipped_rows:
        tensor = torch.cat([tensor.new_zeros(slot.skipped_rows, tensor.size(1)), tensor])
    if slot.copy:  # safetensors refuses two names for the same memory
        tensor = tensor.clone()
    return tensor.T if slot.transposed else tensor
