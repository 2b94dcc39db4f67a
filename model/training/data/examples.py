"""Conversations and list items: examples that stand alone, and never attend to each other.

Beside its ids, an example has a loss mask, which is true at the tokens that the model is to learn
to write.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from tfm.model.storage.tokens import Split, read_tokens, token_writer
from tfm.model.training.data.batches import IGNORED, Batch, spread
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.tokenizer import Tokenizer

Row = tuple[Sequence[int], Sequence[bool]]  # an example's ids and its loss mask

# What a run's mask file says of each token. An example's first token is never scored.
UNSCORED, SCORED, FIRST = 0, 1, 2
AT_ONCE = 10_000  # examples; enough to keep the tokenizer's threads busy


class Examples:
    """`tokens` is all the examples end to end, and `marks` says what each token is.

    Each gets a row of a batch to itself. Those of similar length go together, to spare padding.
    """

    def __init__(self, tokens: np.ndarray, marks: np.ndarray) -> None:
        self.tokens, self.marks = tokens, marks
        self.starts = np.flatnonzero(marks == FIRST)
        self.lengths = np.diff(self.starts, append=len(tokens))
        self.targets = int(np.count_nonzero(marks == SCORED))
        self._epoch: tuple[tuple[int, int, int], list[np.ndarray]] | None = None

    @classmethod
    def of(cls, rows: Iterable[Row]) -> Self:
        return cls(*_joined(list(rows)))

    @classmethod
    def read(cls, folder: Path, split: Split) -> Self:
        tokens, marks = read_tokens(folder, split), read_tokens(folder, split, "mask")
        if len(tokens) != len(marks) or marks[0] != FIRST:
            raise TfmError(f"The {split} files in {folder} do not match. Restore them from a copy.")
        return cls(tokens, marks)

    def __len__(self) -> int:
        return len(self.starts)

    def row(self, number: int) -> tuple[list[int], list[bool]]:
        span = slice(self.starts[number], self.starts[number] + self.lengths[number])
        return self.tokens[span].tolist(), (self.marks[span] == SCORED).tolist()

    def typical_stretches(self, tokenizer: Tokenizer) -> list[tuple[str, bool]]:
        """An example of middling length, as stretches of text that are each scored or not."""
        pairs = zip(
            *self.row(int(self.lengths.argsort(kind="stable")[len(self) // 2])), strict=True
        )
        stretches = itertools.groupby(pairs, key=lambda pair: pair[1])
        return [
            (tokenizer.decode([id for id, _ in stretch], continues=number > 0), scored)
            for number, (scored, stretch) in enumerate(stretches)
        ]

    def scored_bytes(self, tokenizer: Tokenizer) -> int:
        """The size of the scored text, in which an end token counts as a line break would."""
        ids, counts = np.unique(self.tokens[self.marks == SCORED], return_counts=True)
        sizes = (
            1 if id in tokenizer.special_ids else len(tokenizer.token_bytes(id))
            for id in ids.tolist()
        )
        return max(1, int(np.fromiter(sizes, np.int64) @ counts))

    def batch(self, seed: int, step: int, size: int, window: int, splits: float) -> Batch:
        # Every epoch has the same lengths in the same order, and so the same number of batches.
        count = len(self._epoch[1] if self._epoch else self._shuffled(seed, 0, size))
        epoch, index = divmod(step, count)
        return self._training_batch(self._shuffled(seed, epoch, size)[index])

    def in_order(self, size: int, limit: int | None = None) -> Iterator[Batch]:
        numbers = spread(len(self), limit and len(self) * limit // len(self.tokens))
        return map(self._padded, _grouped(numbers, self.lengths[numbers], size))

    def _shuffled(self, seed: int, epoch: int, size: int) -> list[np.ndarray]:
        if self._epoch is None or self._epoch[0] != (seed, epoch, size):
            random = np.random.default_rng([seed, epoch])
            groups = self._groups(random.permutation(len(self)), size)
            self._epoch = (seed, epoch, size), [groups[i] for i in random.permutation(len(groups))]
        return self._epoch[1]

    def _groups(self, numbers: np.ndarray, size: int) -> list[np.ndarray]:
        return _grouped(numbers, self.lengths[numbers], size)

    def _training_batch(self, numbers: np.ndarray) -> Batch:
        return self._padded(numbers)

    def _padded(self, numbers: np.ndarray) -> Batch:
        lengths = self.lengths[numbers, None]
        columns = np.arange(lengths.max())
        places = self.starts[numbers, None] + np.minimum(columns, lengths - 1)
        ids = self.tokens[places].astype(np.int64)
        targets = np.where((columns < lengths) & (self.marks[places] == SCORED), ids, IGNORED)
        batch = Batch.of(ids[:, :-1], targets[:, 1:])
        return dataclasses.replace(batch, unpadded=int(lengths.sum()))


def write_examples(folder: Path, split: Split, rows: Iterable[Row], vocab_size: int) -> None:
    remaining = iter(rows)
    with (
        token_writer(folder, split, vocab_size) as write_ids,
        token_writer(folder, split, FIRST + 1, "mask") as write_marks,
    ):
        while group := list(itertools.islice(remaining, AT_ONCE)):
            ids, marks = _joined(group)
            write_ids(ids)
            write_marks(marks)


def report_too_long(
    noun: str, total: int, shortened: int, skipped: int, context: int, notify: Notify
) -> None:
    problem = f"longer than the context of {context:,} tokens"
    remedy = "Shorten them, or use a larger --context if the model has one."
    if skipped == total:
        every = f"All {total:,} {noun} are" if total > 1 else f"The only {noun[:-1]} is"
        raise TfmError(f"{every} {problem}. {remedy}")
    if shortened or skipped:
        fates = [f"{shortened:,} cut after an earlier answer"] * bool(shortened)
        fates += [f"{skipped:,} skipped"] * bool(skipped)
        count = f"{shortened + skipped:,} of {total:,} {noun}"
        notify(f"{count} are {problem}: {', '.join(fates)}. {remedy}")


def _joined(rows: list[Row]) -> tuple[np.ndarray, np.ndarray]:
    ids = np.fromiter(itertools.chain.from_iterable(ids for ids, _ in rows), np.int64)
    marks = np.fromiter(itertools.chain.from_iterable(mask for _, mask in rows), np.uint8)
    marks[np.cumsum([0, *(len(ids) for ids, _ in rows[:-1])])] = FIRST
    return ids, marks


def _grouped(numbers: np.ndarray, lengths: np.ndarray, size: int) -> list[np.ndarray]:
    """Groups from short to long, each with as many rows as fit into `size` tokens when padded."""
    order = np.argsort(lengths, kind="stable")
    numbers, lengths = numbers[order], lengths[order]
    groups, first = [], 0
    while first < len(numbers):
        counts = range(1, len(numbers) - first + 1)
        rows = max(1, bisect.bisect(counts, size, key=lambda n: n * lengths[first + n - 1]))
        groups.append(numbers[first : first + rows])
        first += rows
    return groups
