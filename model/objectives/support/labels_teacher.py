"""A teacher for a new classifier that has few texts: a linear model on TF-IDF of their n-grams.

A new Transformer soon learns a few thousand texts by heart, from one rare word in each, and then
has nothing left to learn. A linear model weighs all the words, and does better on new texts. So it
labels altered copies of the texts, of which there is no end, and the Transformer learns from those
too. This is called distillation (Hinton et al. 2015). The finished model does not need the teacher.
"""

import dataclasses

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.data.batches import Batch
from tfm.model.data.labels_batches import LabelledExamples, labels_of

# These were tuned on validation data. Stopping after few epochs keeps the weights small.
_EPOCHS, _RATE, _TEXTS_AT_ONCE = 8, 0.7, 32
_SHARPNESS = 2.5  # turns the margins into logits whose probabilities are about right
_ALTERED_ROWS, _SPLICED_ROWS, _REPLACED_TOKENS = 0.75, 0.5, 0.2

_MOST_WEIGHTS = 2**24  # 64 MB; the rarest n-grams are left out to stay below it
_NONE = -1


class Teacher(nn.Module):
    """Each n-gram, which is a token or two neighbouring tokens, has a weight for each label."""

    ngrams: Tensor  # sorted
    rarity: Tensor  # the inverse document frequency: a rare n-gram says more about its text
    weight: Tensor  # (n-grams, labels)

    def __init__(self, data: LabelledExamples, classes: int) -> None:
        super().__init__()
        size = round(_TEXTS_AT_ONCE * data.lengths.mean())
        found = torch.cat([_ngrams(batch).flatten() for batch in data.in_order(size)])
        ngrams, texts = found[found != _NONE].unique(return_counts=True)
        commonest = texts.argsort(descending=True, stable=True)[: _MOST_WEIGHTS // classes]
        kept = commonest.sort().values
        self.register_buffer("ngrams", ngrams[kept])
        self.register_buffer("rarity", 1 + (len(data) / texts[kept]).log())
        self.register_buffer("weight", torch.zeros(len(kept), classes))

        batches = [numbers for epoch in range(_EPOCHS) for numbers in data.deal(0, epoch, size)]
        for step, numbers in enumerate(batches):
            self._learn(data.padded(numbers), _RATE * (1 - step / len(batches)))

    def forward(self, batch: Batch) -> Tensor:
        """(rows, labels): the probabilities."""
        return (_SHARPNESS * self._margins(*self._features(batch))).softmax(dim=-1)

    def _learn(self, batch: Batch, rate: float) -> None:
        """One step of a linear SVM: the right label's margin should pass 1, and the others −1."""
        places, values = self._features(batch)
        signs = 2.0 * F.one_hot(labels_of(batch), self.weight.size(1)) - 1
        lacking = signs * F.relu(1 - signs * self._margins(places, values))
        change = values[..., None] * lacking[:, None]  # (rows, n-grams, labels)
        self.weight.index_add_(0, places.flatten(), change.flatten(0, 1), alpha=rate)

    def _margins(self, places: Tensor, values: Tensor) -> Tensor:
        return (values[..., None] * self.weight[places]).sum(dim=1)

    def _features(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each text as a sparse vector of length 1: its n-grams' places, and their values."""
        ngrams = _ngrams(batch)
        places = torch.searchsorted(self.ngrams, ngrams).clamp(max=len(self.ngrams) - 1)
        values = torch.where(self.ngrams[places] == ngrams, self.rarity[places], 0.0)
        return places, F.normalize(values, dim=1)


def with_altered_rows(batch: Batch, vocab_size: int, random: np.random.Generator) -> Batch:
    """Most rows become new texts, whose labels are unknown. The extra "is_altered" marks them."""
    assert batch.attention_mask is not None
    ids, is_token = batch.ids.numpy(), batch.attention_mask.numpy()
    rows, columns = (len(ids), 1), np.arange(ids.shape[1])
    # A spliced text ends like its neighbour.
    is_end = columns > random.integers(ids.shape[1], size=rows)
    is_spliced = is_end & (random.random(rows) < _SPLICED_ROWS) & np.roll(is_token, 1, axis=0)
    new = np.where(is_spliced, np.roll(ids, 1, axis=0), ids)
    # Half of the replacements are any token at all, like the pieces of a word never seen before.
    tokens = np.concatenate([ids[is_token], random.integers(vocab_size, size=is_token.sum())])
    is_replaced = (random.random(ids.shape) < _REPLACED_TOKENS) & (columns > 0)
    new = np.where(is_replaced, random.choice(tokens, ids.shape), new)

    is_altered = random.random(rows) < _ALTERED_ROWS
    altered = torch.tensor(np.where(is_altered, new, ids))
    return dataclasses.replace(batch, ids=altered, extras={"is_altered": torch.tensor(is_altered)})


def _ngrams(batch: Batch) -> Tensor:
    """A number for each different n-gram of each row. The row's other places hold _NONE."""
    assert batch.attention_mask is not None
    ids, is_token = batch.ids, batch.attention_mask
    pairs = (ids[:, :-1] + 1) * 2**32 + ids[:, 1:]
    both = [ids.where(is_token, _NONE), pairs.where(is_token[:, 1:], _NONE)]
    ngrams = torch.cat(both, dim=1).sort(dim=1).values
    ngrams[:, 1:][ngrams[:, 1:] == ngrams[:, :-1]] = _NONE
    return ngrams
