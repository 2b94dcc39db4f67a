"""The items of a list become batches: a random handful each, packed into rows.

Names differ so much in length that with a row each, half of a batch would be padding. Sorting them
by length is no remedy, because a batch of names that all end at the fifth letter teaches just that.
So items follow one another in a row, and positions start again with each:

    ids         . a d a . b o . e v e
    positions   0 1 2 3 0 1 2 0 1 2 3
    targets     a d a . b o . e v e .

The network then lets each token attend only to its own item (see model/masks.py).
"""

import dataclasses
import math

import numpy as np
import torch

from tfm.model.training.data.batches import IGNORED, Batch
from tfm.model.training.data.examples import SCORED, Examples

# About half an item's room is lost at the end of a row, but attention costs more in a longer one.
_ITEMS_IN_A_ROW = 8
_LONGEST_ROW = 128  # tokens, unless an item is longer


class Items(Examples):
    def _groups(self, numbers: np.ndarray, size: int) -> list[np.ndarray]:
        return np.array_split(numbers, min(len(self), math.ceil(len(self.tokens) / size)))

    def _training_batch(self, numbers: np.ndarray) -> Batch:
        lengths = self.lengths[numbers] - 1  # the end token is only a target
        if lengths.mean() > 0.85 * lengths.max():  # packing would waste about as much
            return self._padded(numbers)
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
        return dataclasses.replace(
            Batch.of(ids, targets),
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
