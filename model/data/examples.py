"""Examples that stand alone, such as conversations, and never attend to each other.

Beside its ids, an example has a loss mask, which is true at the tokens that the model is to learn
to write.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch

from tfm.model.data.batches import IGNORED, Batch, Preview, Shuffled, preview_of, spread
from tfm.model.storage.tokens import Split, read_tokens, token_writer
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.tokenizer import Tokenizer

Row = tuple[Sequence[int], Sequence[bool]]  # an example's ids and its loss mask

# What a run's mask file says of each token. An example's first token is never scored.
UNSCORED, SCORED, FIRST = 0, 1, 2
AT_ONCE = 10_000  # examples; enough to keep the tokenizer's threads busy


class Examples(Shuffled):
    """`tokens` is all the examples end to end, and `marks` says what each token is.

    Each gets a row of a batch to itself. Those of similar length go together, to spare padding.
    Every `group_size` examples in a row are one group, such as two answers to the same prompt.
    """

    def __init__(self, tokens: np.ndarray, marks: np.ndarray, group_size: int = 1) -> None:
        self.tokens, self.marks, self.group_size = tokens, marks, group_size
        self.starts = np.flatnonzero(marks == FIRST)
        self.lengths = np.diff(self.starts, append=len(tokens))
        self.targets = int(np.count_nonzero(marks == SCORED))
        self.extras: dict[str, np.ndarray] = {}  # a value for each example, for `Batch.extras`
        self._group_sizes = self.lengths.reshape(-1, group_size).max(axis=1) * group_size

    @classmethod
    def of(cls, rows: Iterable[Row], group_size: int = 1) -> Self:
        return cls(*_joined(list(rows)), group_size)

    @classmethod
    def read(cls, folder: Path, split: Split, group_size: int = 1) -> Self:
        tokens, marks = read_tokens(folder, split), read_tokens(folder, split, "mask")
        if len(tokens) != len(marks) or marks[0] != FIRST:
            raise TfmError(f"The {split} files in {folder} do not match. Restore them from a copy.")
        return cls(tokens, marks, group_size)

    def __len__(self) -> int:
        return len(self.starts)

    def row(self, number: int) -> tuple[list[int], list[bool]]:
        span = slice(self.starts[number], self.starts[number] + self.lengths[number])
        return self.tokens[span].tolist(), (self.marks[span] == SCORED).tolist()

    def preview(self, tokenizer: Tokenizer) -> Preview:
        """The first example of a group of middling length."""
        group = self._group_sizes.argsort(kind="stable")[len(self._group_sizes) // 2]
        return preview_of(*self.row(int(group) * self.group_size), tokenizer)

    def scored_bytes(self, tokenizer: Tokenizer) -> int:
        """The size of the scored text, in which an end token counts as a line break would."""
        ids, counts = np.unique(self.tokens[self.marks == SCORED], return_counts=True)
        sizes = (
            1 if id in tokenizer.special_ids else len(tokenizer.token_bytes(id))
            for id in ids.tolist()
        )
        return max(1, int(np.fromiter(sizes, np.int64) @ counts))

    def in_order(self, size: int, limit: int | None = None) -> Iterator[Batch]:
        count = len(self._group_sizes)
        groups = spread(count, None if limit is None else count * limit // len(self.tokens))
        return map(self.padded, _by_length(groups, self._group_sizes[groups], size))

    def padded(self, groups: np.ndarray) -> Batch:
        """The groups with these numbers, as a batch in which each token's target is the next."""
        numbers = (groups[:, None] * self.group_size + np.arange(self.group_size)).flatten()
        lengths = self.lengths[numbers, None]
        columns = np.arange(lengths.max())
        places = self.starts[numbers, None] + np.minimum(columns, lengths - 1)
        ids = self.tokens[places].astype(np.int64)
        targets = np.where((columns < lengths) & (self.marks[places] == SCORED), ids, IGNORED)
        return Batch.of(
            ids[:, :-1],
            targets[:, 1:],
            extras={name: torch.tensor(values[numbers]) for name, values in self.extras.items()},
            group_size=self.group_size,
            unpadded=int(lengths.sum()),
        )

    def deal(self, seed: int, epoch: int, size: int) -> list[np.ndarray]:
        random = np.random.default_rng([seed, epoch])
        batches = self._batches_of(random.permutation(len(self._group_sizes)), size)
        return [batches[i] for i in random.permutation(len(batches))]

    def _batches_of(self, groups: np.ndarray, size: int) -> list[np.ndarray]:
        return _by_length(groups, self._group_sizes[groups], size)


class MixedExamples(Examples):
    """Examples whose training batches are a random handful, of any lengths.

    Where the length says much about the answer, a batch of one length would teach just that.
    """

    def _batches_of(self, groups: np.ndarray, size: int) -> list[np.ndarray]:
        return np.array_split(groups, min(len(groups), math.ceil(len(self.tokens) / size)))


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
        counts = {"cut after an earlier answer": shortened, "skipped": skipped}
        fates = [f"{count:,} {fate}" for fate, count in counts.items() if count]
        count = f"{shortened + skipped:,} of {total:,} {noun}"
        notify(f"{count} are {problem}: {', '.join(fates)}. {remedy}")


def _joined(rows: list[Row]) -> tuple[np.ndarray, np.ndarray]:
    ids = np.fromiter(itertools.chain.from_iterable(ids for ids, _ in rows), np.int64)
    marks = np.fromiter(itertools.chain.from_iterable(mask for _, mask in rows), np.uint8)
    marks[np.cumsum([0, *(len(ids) for ids, _ in rows[:-1])])] = FIRST
    return ids, marks


def _by_length(numbers: np.ndarray, lengths: np.ndarray, size: int) -> list[np.ndarray]:
    """Batches from short to long, each with as many rows as fit into `size` tokens when padded."""
    order = np.argsort(lengths, kind="stable")
    numbers, lengths = numbers[order], lengths[order]
    batches, first = [], 0
    while first < len(numbers):
        counts = range(1, len(numbers) - first + 1)
        rows = max(1, bisect.bisect(counts, size, key=lambda n: n * lengths[first + n - 1]))
        batches.append(numbers[first : first + rows])
        first += rows
    return batches
