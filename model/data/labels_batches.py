"""Labelled texts as tokens, and as batches.

An example is stored as its tokens and then the number of its label. Its mask is true at the label,
and at the tokens that BERT marks as the second of two texts.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import tokenizers
import torch
from tokenizers import normalizers, processors
from torch import Tensor

from tfm.model.data.batches import IGNORED, Batch
from tfm.model.data.examples import SCORED, Examples, Row
from tfm.model.data.labels import Labelled
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, counted
from tfm.tokenizer.tokenizer import Tokenizer

# With little data, "Card", "card" and " card" are better learned as one token.
NORMALIZER = normalizers.Sequence(
    [normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip(), normalizers.Prepend(" ")]
)


class LabelledExamples(Examples):
    """In its batches, each row's label is the target in the first column."""

    @property
    def labels(self) -> np.ndarray:
        return self.tokens[self.starts + self.lengths - 1].astype(np.int64)

    def padded(self, groups: np.ndarray) -> Batch:
        starts, lengths = self.starts[groups, None], self.lengths[groups, None] - 1
        columns = np.arange(lengths.max())
        places, is_token = starts + np.minimum(columns, lengths - 1), columns < lengths
        targets = np.full(places.shape, IGNORED)
        targets[:, :1] = self.tokens[starts + lengths]
        is_second = self.marks[places] == SCORED
        return Batch.of(
            self.tokens[places].astype(np.int64),
            targets,
            attention_mask=torch.tensor(is_token),
            segments=torch.tensor(is_second).long() if is_second.any() else None,
            extras={"number": torch.tensor(groups)},
            unpadded=int(self.lengths[groups].sum()),
        )

    def _batches_of(self, groups: np.ndarray, size: int) -> list[np.ndarray]:
        return self.batches_of_like_length(groups, size)

    def batches_of_like_length(self, numbers: np.ndarray, size: int) -> list[np.ndarray]:
        """Texts of like length go together, to spare padding.

        Batches have equally many texts, so that each text counts the same. But one of long texts
        is split, so that it fits in memory.
        """
        lengths = self.lengths[numbers]
        ordered = numbers[np.argsort(lengths, kind="stable")]
        batches = []
        for rows in np.array_split(ordered, min(len(numbers), math.ceil(lengths.sum() / size))):
            parts = math.ceil(len(rows) * self.lengths[rows[-1]] / (2 * size))
            batches += np.array_split(rows, min(len(rows), parts))
        return batches


def labels_of(batch: Batch) -> Tensor:
    """(rows,): the number of each row's label."""
    return batch.targets[:, 0]


def encode_labelled(
    rows: Sequence[Labelled],
    label_ids: Iterable[int],
    tokenizer: Tokenizer,
    context: int,
    has_segments: bool,
    notify: Notify,
) -> list[Row]:
    """The same ids as `tfm generate` and transformers give the model. Long texts lose their end."""
    if context < 8:
        raise UsageError(f"A context of {context} leaves no room for a text. Raise --context.")
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())  # a copy, to change
    backend.encode_special_tokens = True
    backend.enable_truncation(context)  # of a pair, the longer text is cut first
    encodings = backend.encode_batch_fast(
        [row.text if row.pair is None else (row.text, row.pair) for row in rows]
    )
    encoded: list[Row] = []
    for encoding, label in zip(encodings, label_ids, strict=True):
        is_second = [has_segments and segment > 0 for segment in encoding.type_ids]
        encoded.append(([*encoding.ids, label], [*is_second, True]))
    cut = [row.where for row, own in zip(rows, encodings, strict=True) if own.overflowing]
    if cut:
        notify(
            f"Cut to the first {context:,} tokens: "
            f"{counted(len(cut), 'row')} of {len(rows):,}, first {cut[0]}."
        )
    return encoded


def for_a_new_classifier(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that reads lower case, and begins each text with the end-of-text token."""
    end = tokenizer.specials.eos
    assert end is not None
    framed = _with_frame(tokenizer, [end], end, [])
    framed.backend.normalizer = NORMALIZER
    return framed


def for_pairs(tokenizer: Tokenizer) -> Tokenizer:
    """If it has no token to put between two texts, as GPT-2 has not, a copy that has one."""
    pair = tokenizer.backend.encode("a", "a").sequence_ids
    if None in pair[pair.index(0) : pair.index(1)]:
        return tokenizer
    if tokenizer.specials.eos is None:
        raise UsageError(
            f"{tokenizer.name} has no token to put between two texts. Join them in one column."
        )
    frame = tokenizer.frame([-1])
    text = frame.index(-1)
    return _with_frame(tokenizer, frame[:text], tokenizer.specials.eos, frame[text + 1 :])


def _with_frame(
    tokenizer: Tokenizer, before: list[int], between: int, after: list[int]
) -> Tokenizer:
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    names = {id: backend.id_to_token(id) for id in (*before, between, *after)}
    opening, closing = [names[id] for id in before], [names[id] for id in after]
    backend.post_processor = processors.TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", names[between], "$B", *closing],
        special_tokens=[(name, id) for id, name in names.items()],
    )
    return Tokenizer(backend, tokenizer.specials, tokenizer.name)
