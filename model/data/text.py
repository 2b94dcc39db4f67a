"""Running text: one stream of tokens, from which batches take windows."""

import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tfm.model.data.batches import IGNORED, Batch, Preview, preview_of, spread
from tfm.model.storage.tokens import Split, write_tokens
from tfm.tokenizer.chunks import Chunk
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.corpus import encode_chunks
from tfm.tokenizer.tokenizer import Tokenizer

_PREVIEW_TOKENS = 32
_NO_HALF = -1


class Windows:
    """Windows on a stream of tokens, in which each token's target is the next."""

    def __init__(self, tokens: np.ndarray, context: int, halves: np.ndarray | None = None) -> None:
        self.tokens = tokens
        self.targets = len(tokens) - 1
        self.context = context
        self.halves = halves  # see `token_halves`

    def batch(self, seed: int, step: int, size: int, window: int = 0, splits: float = 0.0) -> Batch:
        """`window` asks for shorter rows, and `splits` for a share of the tokens in halves."""
        window = min(window or self.context, self.context)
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

    def preview(self, tokenizer: Tokenizer) -> Preview:
        """The start of a window from the middle of the text."""
        window = min(self.context, _PREVIEW_TOKENS)
        windows = self._read(np.array([(self.targets - window) // 2]), window)
        batch = self._examples(windows, np.random.default_rng(0))
        scored = batch.targets[0] != IGNORED
        ids = batch.targets[0].where(scored, batch.ids[0])
        return preview_of(ids.tolist(), scored.tolist(), tokenizer)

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


class MaskedWindows(Windows):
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


def masked_windows(tokens: np.ndarray, context: int, tokenizer: Tokenizer, share: float) -> Windows:
    if tokenizer.specials.mask is None:
        raise TfmError(f"{tokenizer.name} has no [MASK] token. Use a tokenizer that has one.")
    frame = tokenizer.frame([IGNORED])
    return MaskedWindows(tokens, max(context, len(frame)), tokenizer.specials.mask, frame, share)


def write_text(folder: Path, split: Split, tokenizer: Tokenizer, chunks: Iterable[Chunk]) -> int:
    """Store a text's ids, and return its size in bytes."""
    size = 0

    def counted() -> Iterator[Chunk]:
        nonlocal size
        for chunk in chunks:
            size += len(chunk.text.encode())
            yield chunk

    specials = tokenizer.specials
    # The first token needs something to follow, or it could not be predicted.
    start = next((id for id in (specials.bos, specials.eos) if id is not None), 0)
    arrays = itertools.chain([np.array([start])], encode_chunks(tokenizer, counted()))
    write_tokens(folder, split, arrays, tokenizer.vocab_size)
    return size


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
