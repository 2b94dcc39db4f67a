"""Pairs become batches of a set number of tokens. Similar lengths go together, to spare padding."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfm.model.data.batches import IGNORED, Batch, Preview, Shuffled, spread
from tfm.model.data.examples import AT_ONCE
from tfm.model.storage.tokens import Split, read_tokens, token_writer
from tfm.tokenizer.pairs import Pair
from tfm.tokenizer.tokenizer import Tokenizer


class TokenPairs(Shuffled):
    """`tokens` is source, end, target, end, and so on. Lengths here include the end token."""

    def __init__(self, tokens: np.ndarray, bos: int, eos: int) -> None:
        self.tokens = tokens
        self.bos = bos
        ends = np.flatnonzero(tokens == eos) + 1
        self.lengths = np.diff(ends, prepend=0).reshape(-1, 2)  # (pairs, source and target)
        self.starts = ends.reshape(-1, 2) - self.lengths
        self.targets = int(self.lengths[:, 1].sum())

    @classmethod
    def read(cls, folder: Path, split: Split, tokenizer: Tokenizer) -> "TokenPairs":
        specials = tokenizer.specials
        return cls(read_tokens(folder, split), specials.bos or 0, specials.eos or 0)

    def __len__(self) -> int:
        return len(self.lengths)

    def pair(self, number: int) -> tuple[list[int], list[int]]:
        """The ids of a source and its target, without end tokens."""
        source, target = (
            self.tokens[start : start + length - 1].tolist()
            for start, length in zip(self.starts[number], self.lengths[number], strict=True)
        )
        return source, target

    def preview(self, tokenizer: Tokenizer) -> Preview:
        """A pair of middling length."""
        source, target = self.pair(int(self.lengths[:, 0].argsort(kind="stable")[len(self) // 2]))
        return [(f"{tokenizer.decode(source)} → ", False), (tokenizer.decode(target), True)]

    def in_order(self, size: int, limit: int | None = None) -> Iterator[Batch]:
        wanted = None if limit is None else len(self) * limit // len(self.tokens)
        return map(self.padded, self._by_length(spread(len(self), wanted), size))

    def deal(self, seed: int, epoch: int, size: int) -> list[np.ndarray]:
        random = np.random.default_rng([seed, epoch, len(self)])
        batches = self._by_length(random.permutation(len(self)), size)
        return [batches[i] for i in random.permutation(len(batches))]

    def _by_length(self, numbers: np.ndarray, size: int) -> list[np.ndarray]:
        source, target = self.lengths[numbers].T
        # Up and down in turn, so that a batch that spans two target lengths has similar sources.
        numbers = numbers[np.lexsort((np.where(target % 2, source, -source), target))]
        cuts, rows, longest = [], 0, 0
        for index, (source, target) in enumerate(self.lengths[numbers].tolist()):
            rows, longest = rows + 1, max(longest, source)
            if rows > 1 and rows * (longest + target) > size:
                cuts.append(index)
                rows, longest = 1, source
        return np.split(numbers, cuts)

    def padded(self, numbers: np.ndarray) -> Batch:
        source, targets = (self._side(numbers, side) for side in (0, 1))
        ids = np.roll(targets, 1, axis=1)  # the decoder reads what it should have written so far
        ids[:, 0] = self.bos
        return Batch.of(ids, targets, source)

    def _side(self, numbers: np.ndarray, side: int) -> np.ndarray:
        starts, lengths = self.starts[numbers, side, None], self.lengths[numbers, side, None]
        columns = np.arange(lengths.max())
        ids = self.tokens[starts + np.minimum(columns, lengths - 1)].astype(np.int64)
        return np.where(columns < lengths, ids, IGNORED)


def write_pairs(
    folder: Path, split: Split, tokenizer: Tokenizer, pairs: list[Pair], context: int
) -> list[Pair]:
    """Store the pairs whose sides both fit into the context, and return them."""
    kept, end = [], [tokenizer.specials.eos]
    with token_writer(folder, split, tokenizer.vocab_size) as write:
        for first in range(0, len(pairs), AT_ONCE):
            group = pairs[first : first + AT_ONCE]
            sides = (tokenizer.encode_batch(side) for side in zip(*group, strict=True))
            for pair, source, target in zip(group, *sides, strict=True):
                if max(len(source), len(target)) < context:
                    kept.append(pair)
                    write(np.array(source + end + target + end))
    return kept
