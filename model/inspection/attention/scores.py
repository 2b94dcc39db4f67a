"""Every score of every head: from the text, and from random tokens that are given twice.

    <start> kiln 7 oar … kiln 7 oar …

At the second "7", a previous-token head looks at the "kiln" just before it, a duplicate-token head
at the first "7", and an induction head at the first "oar", which lets the model copy what is next.
"""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfm.model.inspection.attention.patterns import Scores, statistics
from tfm.model.inspection.attention.record import raw_weights, record_prompt
from tfm.model.inspection.heads import Head, Kind
from tfm.model.inspection.prompt import Prompt
from tfm.model.inspection.settings import AttentionSettings
from tfm.model.inspection.tokens import Tokens, special_ids_around
from tfm.model.inspection.view import ViewInput
from tfm.model.storage.run import Model

LENGTH = 50  # tokens in one copy: enough for a steady mean, and still one quick pass
# The score from which a head is said to be of a kind. It parts the five induction heads that are
# published for GPT-2, which score over 0.75, from all its others.
CLEAR = 0.6


@dataclass(frozen=True)
class HeadScores:
    scores: Scores
    chosen: list[Head]  # those whose exact figures were asked for

    def clearest(self) -> Head | None:
        """The head that is most clearly of some kind."""
        kinds = ("previous", "alignment", "induction", "duplicate")
        scored = [(x, head) for kind in kinds for head, x in self.scores.get(kind, {}).items()]
        return max(scored)[1] if scored else None

    def data(self) -> dict[str, Any]:
        scores = self.scores.items()
        return {"scores": {name: {str(h): x for h, x in each.items()} for name, each in scores}}


def score_heads(given: ViewInput, settings: AttentionSettings) -> HeadScores:
    kind, chosen = settings.kind_in(given.config), settings.heads_in(given.config)

    def score() -> Scores:
        on_repeats = induction_scores(given.model, given.prompt, kind, given.seed)
        return on_repeats | statistics(raw_weights(given, kind))

    return HeadScores(given.once((kind, "scores"), score), chosen)


@dataclass(frozen=True)
class Repeat:
    tokens: Tokens
    start: int  # the position of the first random token
    length: int  # of one copy; under 2 if the model's context is too short for the test

    @property
    def second(self) -> np.ndarray:
        return np.arange(self.start + self.length, self.start + 2 * self.length)


def repeated_tokens(model: Model, seed: int = 0) -> Repeat:
    tokenizer, (before, after) = model.tokenizer, special_ids_around(model.tokenizer)
    if not before and tokenizer.specials.bos is not None:
        before = [tokenizer.specials.bos]
    length = min(LENGTH, (model.config.context - len(before) - len(after)) // 2)
    drawn = random.Random(seed).sample(range(tokenizer.vocab_size), min(tokenizer.vocab_size, 1000))
    # Control codes and parts of characters may never have occurred in training.
    ids = [id for id in drawn if id not in tokenizer.special_ids and _is_text(model, id)][:length]
    return Repeat(Tokens.of(tokenizer, [*before, *ids, *ids, *after]), len(before), len(ids))


def induction_scores(model: Model, prompt: Prompt, kind: Kind, seed: int = 0) -> Scores:
    """The mean weight that each head gives to the token that each kind of head would choose.

    `prompt` only supplies a source to the decoder of an encoder-decoder.
    """
    repeat = repeated_tokens(model, seed)
    if kind == "cross" or repeat.length < 2:
        return {"induction": {}, "previous": {}, "duplicate": {}}
    repeated = Prompt(repeat.tokens, prompt.target)
    if kind == "decoder" and prompt.target is not None:
        repeated = Prompt(prompt.text, target=repeat.tokens)
    record = record_prompt(model, repeated, kind)
    second, both = repeat.second, np.arange(repeat.start + 1, repeat.start + 2 * repeat.length)
    cells = {
        "induction": (second, second - repeat.length + 1),
        "previous": (both, both - 1),
        "duplicate": (second, second - repeat.length),
    }
    return {
        name: {head: float(matrix[where].mean()) for head, matrix in record.weights.items()}
        for name, where in cells.items()
    }


def _is_text(model: Model, id: int) -> bool:
    text = model.tokenizer.token_bytes(id).decode(errors="surrogateescape")
    return bool(text) and text.isprintable()
