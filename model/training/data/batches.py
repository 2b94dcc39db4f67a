"""Tokens become batches. A step's batch follows from the seed and the step's number alone, so
resuming needs no saved position, and any number of devices can share out the same batch.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tfm.tokenizer.tokenizer import Tokenizer

IGNORED = -100  # a target that is not scored
_NO_HALF = -1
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


class Text:
    """Windows on a stream of tokens, in which each token's target is the next."""

    def __init__(self, tokens: np.ndarray, context: int, halves: np.ndarray | None = None) -> None:
        self.tokens = tokens
        self.targets = len(tokens) - 1
        self.context = context
        self.halves = halves  # see `token_halves`

    def batch(self, seed: int, step: int, size: int, window: int, splits: float) -> Batch:
        window = min(window, self.context)
        rows = max(1, size // window)
        numbers = range(step * rows, (step + 1) * rows)
        windows = self._read(np.array([self._start(seed, n, window) for n in numbers]), window)
        random = np.random.default_rng([seed, step])
        if splits and self.halves is not None:
            windows = split_some(windows, self.halves, splits, random)
        return self._examples(windows, random)

    def in_order(self, size: int, limit: int | None = None) -> Iterator[Batch]:
        whole, rest = divmod(len(self.tokens) - 1, self.context)
        starts = spread(whole, None if limit is None else limit // self.context) * self.context
        random, rows = np.random.default_rng(0), max(1, size // self.context)
        for first in range(0, len(starts), rows):
            yield self._examples(self._read(starts[first : first + rows], self.context), random)
        if rest and len(starts) == whole:
            yield self._examples(self._read(np.array([whole * self.context]), rest), random)

    def _read(self, starts: np.ndarray, window: int) -> np.ndarray:
        """(rows, window + 1): one token more, to be the last target."""
        return self.tokens[starts[:, None] + np.arange(window + 1)].astype(np.int64)

    def _examples(self, windows: np.ndarray, random: np.random.Generator) -> Batch:
        return Batch.of(windows[:, :-1], windows[:, 1:])

    def _start(self, seed: int, number: int, window: int) -> int:
        """Each epoch cuts the text at a new offset and visits every window once."""
        room = len(self.tokens) - 1
        count = max(1, room // window - 1)
        epoch, index = divmod(number, count)
        stride, first, offset = _shuffle(seed, epoch, count, room - count * window)
        return offset + (first + index * stride) % count * window


class MaskedText(Text):
    """Windows with some tokens hidden, which are the only targets (Devlin et al. 2019)."""

    def __init__(
        self, tokens: np.ndarray, context: int, mask_id: int, frame: list[int], share: float
    ) -> None:
        """`frame` is what the tokenizer makes of [IGNORED]: for BERT, [CLS] IGNORED [SEP]."""
        super().__init__(tokens, context - len(frame) + 1)
        self.mask_id, self.frame, self.share = mask_id, frame, share

    def _examples(self, windows: np.ndarray, random: np.random.Generator) -> Batch:
        ids, window = windows[:, 1:], windows.shape[1] - 1
        hidden = random.random(ids.shape).argsort(axis=1) < max(1, round(self.share * window))
        at = self.frame.index(IGNORED)
        margins = ((0, 0), (at, len(self.frame) - at - 1))
        inputs = np.pad(np.where(hidden, self.mask_id, ids), margins)
        inputs[:, :at], inputs[:, at + window :] = self.frame[:at], self.frame[at + 1 :]
        targets = np.pad(np.where(hidden, ids, IGNORED), margins, constant_values=IGNORED)
        return Batch.of(inputs, targets)


def token_halves(tokenizer: Tokenizer) -> np.ndarray:
    """(vocab_size, 2): the ids that each token was merged from, or -1."""
    model = json.loads(tokenizer.backend.to_str())["model"]
    halves, ids = np.full((tokenizer.vocab_size, 2), _NO_HALF), model["vocab"]
    for left, right in model.get("merges", ()):
        if left + right in ids:
            halves[ids[left + right]] = ids[left], ids[right]
    return halves


def split_some(
    windows: np.ndarray, halves: np.ndarray, share: float, random: np.random.Generator
) -> np.ndarray:
    """Show a `share` of the tokens as their two halves: " token" as " to", "ken".

    The text stays the same but its ids do not, so it is harder to learn by heart, and the model
    learns how its rarer tokens are spelled. It is a cheap cousin of BPE dropout. What is pushed
    past the end of a window is lost.
    """
    chosen = (random.random(windows.shape) < share) & (halves[windows, 0] != _NO_HALF)
    whole = np.stack([windows, np.full_like(windows, _NO_HALF)], axis=-1)
    gapped = np.where(chosen[..., None], halves[windows], whole).reshape(len(windows), -1)
    gaps_last = np.argsort(gapped == _NO_HALF, axis=1, kind="stable")
    return np.take_along_axis(gapped, gaps_last[:, : windows.shape[1]], axis=1)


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


@functools.lru_cache(maxsize=8)
def _shuffle(seed: int, epoch: int, count: int, slack: int) -> tuple[int, int, int]:
    """An order of `count` things that takes no memory: a start, and a stride that meets them all.

    A stride near the golden section of the whole keeps neighbours in time far apart in the text.
    """
    random = np.random.default_rng([seed, epoch, count])
    stride = int(count * 0.6180339887) + int(random.integers(1, 2 + math.isqrt(count) // 4))
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride, int(random.integers(count)), int(random.integers(slack + 1))
