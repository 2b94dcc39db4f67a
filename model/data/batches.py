"""A batch, and how it is cut up for devices and passes.

A step's batch follows from the seed and the step's number alone. So resuming needs no saved
position, and any number of devices can share out the same batch.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tfm.tokenizer.tokenizer import Tokenizer

IGNORED = -100  # a target that is not scored
_FEWEST_SPARED = 64  # tokens; on a CPU, one more pass through the network costs about as much

Preview = list[tuple[str, bool]]  # an example as pieces of text, each of which is scored or not


@dataclass(frozen=True)
class Batch:
    """Each tensor is (rows, tokens), padded on the right."""

    ids: Tensor
    targets: Tensor  # what the network should predict at each position, or IGNORED
    count: int  # of scored targets; kept here so that a GPU never has to be asked
    source: Tensor | None = None  # for an encoder-decoder
    source_mask: Tensor | None = None
    positions: Tensor | None = None  # where rows are packed with several items (items.py)
    attention_mask: Tensor | None = None  # False at padding. A decoder needs none
    segments: Tensor | None = None  # for BERT: which of two texts a token is from
    # An objective's own values, such as rewards. Each is (rows,) or (rows, tokens).
    extras: dict[str, Tensor] = field(default_factory=dict)
    group_size: int = 1  # this many rows belong together, and are never parted
    unpadded: int = 0  # its examples' tokens, where padding would much overstate them
    shared_prefix: int = 0  # this many first tokens are the same in all rows, and are computed once
    is_filler: bool = False  # it only keeps a device busy, and its loss does not count

    @classmethod
    def of(
        cls, ids: np.ndarray, targets: np.ndarray, source: np.ndarray | None = None, **more: Any
    ) -> "Batch":
        """From arrays in which padding is IGNORED."""
        if source is not None:
            padded = torch.tensor(source)
            more |= {"source": padded.clamp(min=0), "source_mask": padded != IGNORED}
        count = int((targets != IGNORED).sum())
        return cls(torch.tensor(ids).clamp_(min=0), torch.tensor(targets), count, **more)

    @property
    def size(self) -> int:
        """The tokens that go through the network."""
        source = 0 if self.source is None else self.source.numel()
        return self.unpadded or self.ids.numel() + source

    @property
    def groups(self) -> int:
        return len(self.ids) // self.group_size

    def split(self, parts: int) -> list["Batch"]:
        """Into exactly `parts` batches. If there are too few groups, the last ones are fillers."""
        if parts == 1:
            return [self]
        return [
            self.take(groups)
            if len(groups)
            else dataclasses.replace(self.take(torch.tensor([0])), is_filler=True)
            for groups in torch.arange(self.groups).tensor_split(parts)
        ]

    def take(self, groups: Tensor, width: int | None = None) -> "Batch":
        """Some of the groups, and of their tokens the first `width`."""
        rows = (groups[:, None] * self.group_size + torch.arange(self.group_size)).flatten()
        part = self._map(lambda tensor: tensor[rows, :width] if tensor.ndim > 1 else tensor[rows])
        count = int((part.targets != IGNORED).sum())
        return dataclasses.replace(part, count=count, unpadded=0, shared_prefix=0)

    def by_length(self) -> list["Batch"]:
        """The same groups as a few batches of similar length, if that spares much padding."""
        # A row ends at its last needed token, and a group is as long as its longest row.
        needed = self.targets != IGNORED if self.attention_mask is None else self.attention_mask
        ends = torch.where(needed, torch.arange(1, self.ids.size(1) + 1), 1)
        lengths, order = ends.reshape(self.groups, -1).amax(dim=1).sort(stable=True)
        return [
            self.take(order[start:end], int(lengths[end - 1]))
            for start, end in _similar_lengths(lengths * self.group_size, 0, len(lengths))
        ]

    def with_shared_prefix(self) -> "Batch":
        """With `shared_prefix` set, if that spares enough tokens to repay a second forward pass."""
        same = (self.ids == self.ids[0]).all(dim=0) & (self.targets == IGNORED).all(dim=0)
        length = int(same[:-1].cumprod(dim=0).sum())  # the columns before the first that differs
        if self.attention_mask is not None or length * (len(self.ids) - 1) < _FEWEST_SPARED:
            return self
        return dataclasses.replace(self, shared_prefix=length)

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        # From pinned memory, the copy does not wait for the GPU to finish its earlier work.
        pin = device.type == "cuda" and torch.cuda.is_available()
        return self._map(lambda x: (x.pin_memory() if pin else x).to(device, non_blocking=pin))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        tensors: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        extras = {name: change(value) for name, value in self.extras.items()}
        return dataclasses.replace(self, extras=extras, **tensors)


class Dataset(Protocol):
    """One side of the split."""

    tokens: np.ndarray
    targets: int  # how many of them the model has to predict

    def batch(self, seed: int, step: int, size: int) -> Batch:
        """The training batch of a step, counted from 0. It has about `size` tokens."""

    def in_order(self, size: int, limit: int | None = None) -> Iterator[Batch]:
        """Everything once, for scoring; or about `limit` tokens from evenly spread places."""

    def preview(self, tokenizer: Tokenizer) -> Preview:
        """A typical example, to show before training."""


class Shuffled:
    """Numbered examples, which are dealt into batches in a new order for each epoch."""

    _dealt: tuple[int, int, int] | None = None  # the seed, epoch and size of `_batches`

    def deal(self, seed: int, epoch: int, size: int) -> list[np.ndarray]:
        """The examples' numbers for each batch. All epochs must have equally many batches."""
        raise NotImplementedError

    def padded(self, numbers: np.ndarray) -> Batch:
        raise NotImplementedError

    def batch(self, seed: int, step: int, size: int) -> Batch:
        return self.padded(self.numbers(seed, step, size))

    def numbers(self, seed: int, step: int, size: int) -> np.ndarray:
        if self._dealt is None:
            self._dealt, self._batches = (seed, 0, size), self.deal(seed, 0, size)
        epoch, index = divmod(step, len(self._batches))
        if self._dealt != (seed, epoch, size):
            self._dealt, self._batches = (seed, epoch, size), self.deal(seed, epoch, size)
        return self._batches[index]


def preview_of(ids: Iterable[int], scored: Iterable[bool], tokenizer: Tokenizer) -> Preview:
    runs = itertools.groupby(zip(ids, scored, strict=True), key=lambda pair: pair[1])
    return [
        (tokenizer.decode([id for id, _ in run], continues=number > 0), is_scored)
        for number, (is_scored, run) in enumerate(runs)
    ]


def spread(total: int, wanted: int | None) -> np.ndarray:
    """Evenly spaced numbers below `total`; all of them, unless fewer are wanted."""
    if wanted is None or wanted >= total:
        return np.arange(total)
    return np.arange(max(1, wanted)) * total // max(1, wanted)


def _similar_lengths(lengths: Tensor, start: int, end: int) -> list[tuple[int, int]]:
    """Cut sorted rows in two where that spares the most padding, and then each half again."""
    spared = (lengths[end - 1] - lengths[start:end]) * torch.arange(1, end - start + 1)
    if spared.max() < 2 * _FEWEST_SPARED:
        return [(start, end)]
    cut = start + int(spared.argmax()) + 1
    return _similar_lengths(lengths, start, cut) + _similar_lengths(lengths, cut, end)
