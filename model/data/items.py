"""The items of a list become examples. A batch is a random handful of them, packed into rows.

Names differ so much in length that with a row each, half of a batch would be padding. Sorting them
by length is no remedy, because a batch of names that all end at the fifth letter teaches just that.
So items follow one another in a row, and positions start again with each:

    ids         . a d a . b o . e v e
    positions   0 1 2 3 0 1 2 0 1 2 3
    targets     a d a . b o . e v e .

The network then lets each token attend only to its own item (see model/masks.py).
"""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from tfm.model.data.batches import IGNORED, Batch
from tfm.model.data.examples import AT_ONCE, SCORED, MixedExamples, Row, report_too_long
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.tokenizer import Tokenizer

# About half an item's room is lost at the end of a row, but attention costs more in a longer one.
_ITEMS_IN_A_ROW = 8
_LONGEST_ROW = 128  # tokens, unless an item is longer


def item_rows(
    items: Iterable[str],
    tokenizer: Tokenizer,
    context: int,
    notify: Notify = ignore,
    answer_after: str | None = None,
) -> Iterator[Row]:
    """Each item of a list, between the start token and the end token, which is scored too.

    With `answer_after`, only what follows that text is scored.
    """
    start, end = tokenizer.specials.bos, tokenizer.specials.eos
    if end is None:
        raise TfmError(
            f"{tokenizer.name} has no token that ends a text, so it cannot end an item of a list. "
            "Give --input-format text."
        )
    total = skipped = 0
    remaining = iter(items)
    while group := list(itertools.islice(remaining, AT_ONCE)):
        total += len(group)
        halves = [_question_and_answer(item, answer_after) for item in group]
        # Each is encoded alone, so that no token is part question and part answer.
        questions, answers = (tokenizer.encode_batch(side) for side in zip(*halves, strict=True))
        for question, answer in zip(questions, answers, strict=True):
            if len(question) + len(answer) < context:
                given = [end if start is None else start, *question]
                yield [*given, *answer, end], [False] * len(given) + [True] * (len(answer) + 1)
            else:
                skipped += 1
    report_too_long("items", total, 0, skipped, context, notify)


def _question_and_answer(item: str, answer_after: str | None) -> tuple[str, str]:
    """
    >>> _question_and_answer("1+2=3", "="), _question_and_answer("Ada", None)
    (('1+2=', '3'), ('', 'Ada'))
    """
    if answer_after is None:
        return "", item
    question, found, answer = item.partition(answer_after)
    if not found:
        raise TfmError(
            f"The item '{item[:60]}' has no '{answer_after[:60]}' in it, so it has no answer. "
            "Mend it, or change --answer-after."
        )
    return question + found, answer


class Items(MixedExamples):
    def batch(self, seed: int, step: int, size: int) -> Batch:
        numbers = self.numbers(seed, step, size)
        lengths = self.lengths[numbers] - 1  # the end token is only a target
        if lengths.mean() > 0.85 * lengths.max():  # packing would waste about as much
            return self.padded(numbers)
        # A power of two, because torch compiles its bf16 products anew for each shape.
        wanted = min(_LONGEST_ROW, _ITEMS_IN_A_ROW * (self.lengths.mean() - 1), lengths.sum())
        width = 2 ** math.ceil(math.log2(max(wanted, lengths.max())))
        offsets = pack(lengths.tolist(), width)

        item = np.repeat(np.arange(len(numbers)), lengths)  # for each token
        position = np.arange(len(item)) - (lengths.cumsum() - lengths)[item]
        read, write = self.starts[numbers][item] + position, offsets[item] + position
        ids, targets, positions = np.full((3, write[-1] // width + 1, width), IGNORED)
        ids.flat[write], positions.flat[write] = self.tokens[read], position
        scored = self.marks[read + 1] == SCORED
        targets.flat[write[scored]] = self.tokens[read[scored] + 1]
        return Batch.of(
            ids,
            targets,
            positions=torch.tensor(positions).clamp_(min=0),
            unpadded=len(item) + len(numbers),
        )


def pack(lengths: list[int], width: int) -> np.ndarray:
    """Where each item begins, if rows of `width` are laid end to end and no item may span two.

    >>> pack([4, 3, 4, 5, 2], width=8).tolist()
    [0, 4, 8, 16, 21]
    """
    offsets, end = [], 0
    for length in lengths:
        room = width - end % width
        offsets.append(end if length <= room else end + room)
        end = offsets[-1] + length
    return np.array(offsets)
