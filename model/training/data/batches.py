"""Tokens become batches. A step's batch follows from the seed and the step's number alone, so
resuming needs no saved position, and any number of devices can share out the same batch.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

IGNORED = -100  # a target that is not scored
_FEWEST_SPARED = 64  # tokens; on a CPU, one more pass through the network costs about as much


@dataclass(frozen=True)
class Batch:
    """Each tensor is (rows, tokens), padded on the right."""

    ids: Tensor
    targets: Tensor
    count: int  # of scored targets; kept here so that a GPU never has to be asked
    source: Tensor | None = None
    source_mask: Tensor | None = None
    positions: Tensor | None = None  # where rows are packed with several items (items.py)
    unpadded: int = 0  # its examples' tokens, where padding would much overstate them
    shared: int = 0  # this many first tokens are the same in all rows, and are computed once

    @classmethod
    def of(cls, ids: np.ndarray, targets: np.ndarray, source: np.ndarray | None = None) -> "Batch":
        """From arrays in which padding is IGNORED."""
        inputs, wanted = torch.tensor(ids).clamp_(min=0), torch.tensor(targets)
        count = int((targets != IGNORED).sum())
        if source is None:
            return cls(inputs, wanted, count)
        padded = torch.tensor(source)
        return cls(inputs, wanted, count, padded.clamp(min=0), padded != IGNORED)

    @property
    def size(self) -> int:
        """The tokens that go through the network."""
        return self.unpadded or self.ids.numel() + (
            0 if self.source is None else self.source.numel()
        )

    def split(self, parts: int) -> list["Batch"]:
        """Into exactly `parts` batches. One without rows of its own borrows a row, unscored."""
        if parts == 1:
            return [self]
        pieces = []
        for rows in torch.arange(len(self.ids)).tensor_split(parts):
            taken = {
                name: tensor[rows if len(rows) else [0]] for name, tensor in self._tensors().items()
            }
            if not len(rows):
                taken["targets"].fill_(IGNORED)
            count = int((taken["targets"] != IGNORED).sum())
            pieces.append(self._with(taken, count))
        return pieces

    def by_length(self) -> list["Batch"]:
        """The same rows as a few batches of like length, if that spares much padding."""
        width = self.ids.size(1)
        lengths = ((self.targets != IGNORED) * torch.arange(1, width + 1)).amax(dim=1).clamp(min=1)
        lengths, order = lengths.sort(stable=True)
        parts = []
        for start, end in _length_groups(lengths, 0, len(lengths)):
            kept = (order[start:end], slice(int(lengths[end - 1])))
            targets = self.targets[kept]
            parts.append(Batch(self.ids[kept], targets, int((targets != IGNORED).sum())))
        return parts

    def sharing_its_start(self) -> "Batch":
        """With `shared` set, if that spares enough tokens to repay a second forward pass."""
        same = (self.ids == self.ids[0]).all(dim=0) & (self.targets == IGNORED).all(dim=0)
        shared = int(same[:-1].cumprod(dim=0).sum())
        spared = shared * (len(self.ids) - 1)
        return dataclasses.replace(self, shared=shared) if spared >= _FEWEST_SPARED else self

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        # From pinned memory, the copy does not wait for the GPU to finish its earlier work.
        pin = device.type == "cuda" and torch.cuda.is_available()
        moved = {
            name: (tensor.pin_memory() if pin else tensor).to(device, non_blocking=pin)
            for name, tensor in self._tensors().items()
        }
        return self._with(moved, self.count)

    def _with(self, tensors: dict[str, Any], count: int) -> "Batch":
        return Batch(count=count, **tensors)

    def _tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}


class Dataset(Protocol):
    tokens: np.ndarray
    targets: int  # how many of them the model has to predict

    def batch(self, seed: int, step: int, size: int, window: int, splits: float) -> Batch:
        """A training batch of about `size` tokens, of which a share `splits` is split in two."""

    def in_order(self, size: int, limit: int | None = None) -> Iterator[Batch]:
        """Everything once, for scoring; or about `limit` tokens from evenly spread places."""


def spread(total: int, wanted: int | None) -> np.ndarray:
    """Evenly spaced numbers below `total`; all of them, unless fewer are wanted."""
    if wanted is None or wanted >= total:
        return np.arange(total)
    return np.arange(max(1, wanted)) * total // max(1, wanted)


def _length_groups(lengths: Tensor, start: int, end: int) -> list[tuple[int, int]]:
    """Cut sorted rows in two where that spares the most padding, and then each half again."""
    spared = (lengths[end - 1] - lengths[start:end]) * torch.arange(1, end - start + 1)
    if spared.max() < 2 * _FEWEST_SPARED:
        return [(start, end)]
    cut = start + int(spared.argmax()) + 1
    return _length_groups(lengths, start, cut) + _length_groups(lengths, cut, end)
