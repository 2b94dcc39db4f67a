"""A test of what heads do on any text: random tokens, given twice.

    <start> kiln 7 oar … kiln 7 oar …

At the second "7", a previous-token head looks at the "kiln" just before it, a duplicate-token head
at the first "7", and an induction head at the first "oar", which lets the model copy what is next.
"""

import random
from dataclasses import dataclass

import numpy as np

from tfm.model.inspection.attention.patterns import Scores
from tfm.model.inspection.attention.record import record_prompt
from tfm.model.inspection.heads import Kind
from tfm.model.inspection.prompt import Prompt
from tfm.model.inspection.tokens import Tokens
from tfm.model.storage.run import Model

LENGTH = 50  # tokens in one copy: enough for a steady mean, and still one quick pass
# The score from which a head is said to be of a kind. It parts the five induction heads that are
# published for GPT-2, which score over 0.75, from all its others.
CLEAR = 0.6


@dataclass(frozen=True)
class Repeat:
    tokens: Tokens
    start: int  # the position of the first random token
    length: int  # of one copy; under 2 if the model's context is too short for the test

    @property
    def second(self) -> np.ndarray:
        return np.arange(self.start + self.length, self.start + 2 * self.length)


def repeated_tokens(model: Model, seed: int = 0) -> Repeat:
    tokenizer = model.tokenizer
    framed = tokenizer.frame([-1])
    before, after = framed[: framed.index(-1)], framed[framed.index(-1) + 1 :]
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
