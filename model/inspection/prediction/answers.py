"""The tokens or labels that a model could answer with, and those that typed words stand for."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tfm.model.embeddings import label_scores
from tfm.model.inspection.forward import PromptBatch
from tfm.model.inspection.prompt import Prompt, most_tokens
from tfm.model.inspection.tokens import Tokens
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError, did_you_mean
from tfm.tokenizer.readers.settings import unescape

LONGEST_ANSWER = 32  # tokens; a view repeats its work for each


@dataclass(frozen=True)
class Candidate:
    token: str  # its decoded text, with any space before it; or a classifier's label
    ids: tuple[int, ...]  # several for an answer such as " Eiffel Tower"
    probability: float  # of all of them, one after the other
    name: str = field(repr=False)  # `token`, but with part of a character shown as bytes: \xe7

    @property
    def id(self) -> int:
        return self.ids[0]

    def data(self) -> dict[str, Any]:
        data = {"token": self.token, "id": self.id, "probability": self.probability}
        return data | {"ids": list(self.ids)} if len(self.ids) > 1 else data


def answer_probabilities(model: Model, logits: Tensor) -> Tensor:
    return label_scores(logits, model.config) if model.config.labels else logits.softmax(dim=-1)


def answers_compete(model: Model) -> bool:
    """False for a classifier that says yes or no to each label on its own."""
    config = model.config
    return not config.labels or (config.label_kind == "single-label" and len(config.labels) > 1)


def candidate(model: Model, ids: Sequence[int], probability: float | Tensor) -> Candidate:
    labels = model.config.labels
    token = labels[ids[0]] if labels else model.tokenizer.decode(list(ids), continues=True)
    name = "".join(_names(model, ids)) if "\ufffd" in token and not labels else token
    return Candidate(token, tuple(ids), float(probability), name)


def likeliest(model: Model, probabilities: Tensor, count: int) -> list[Candidate]:
    best = probabilities.topk(min(count, len(probabilities))).indices.tolist()
    return [candidate(model, [id], probabilities[id]) for id in best]


def find_answer(model: Model, prompt: Prompt, words: str, probabilities: Tensor) -> Candidate:
    """The tokens that `words` spell. "Mary" may be "Mary" or " Mary": the likelier is meant."""
    if labels := model.config.labels:
        for id, label in enumerate(labels):
            if label.casefold() == words.strip().casefold():
                return candidate(model, [id], probabilities[id])
        raise UsageError(f"There is no label '{words[:60]}'. {did_you_mean(words[:60], labels)}")
    found: list[Candidate] = []
    for ids in sorted(_spellings(model, words), key=lambda ids: (len(ids), ids)):
        if len(ids) == 1:
            found.append(candidate(model, ids, probabilities[ids[0]]))
        # Do not score a longer spelling whose first token alone is already less likely.
        elif all(x.probability < probabilities[ids[0]] or len(x.ids) > 1 for x in found):
            found.append(candidate(model, ids, _whole_probability(model, prompt, ids)))
    if not found:
        raise UsageError(f"'{words[:60]}' is not in the model's vocabulary. Choose another word.")
    return max(found, key=lambda x: x.probability)


def prompts_for_each_token(model: Model, prompt: Prompt, ids: Sequence[int]) -> list[Prompt]:
    """For each token of an answer, the prompt with the answer's earlier tokens written in.

    An encoder's blank becomes a blank for each token, and they are filled from the left.
    """
    if len(ids) == 1:
        return [prompt]
    tokens, place = prompt.tokens, prompt.place
    if len(ids) > (room := min(LONGEST_ANSWER, most_tokens(model) - len(tokens) + 1)):
        raise UsageError(
            f"An answer has {len(ids):,} tokens, and there is room for {room:,}. Shorten the "
            "answer or the text."
        )

    def after(known: Sequence[int]) -> Prompt:
        if prompt.blank is None:
            longer = Tokens.of(model.tokenizer, [*tokens.ids, *known], tokens.preamble)
            return Prompt(longer) if prompt.target is None else Prompt(prompt.text, longer)
        blanks = [tokens.ids[place]] * (len(ids) - len(known))
        filled = [*tokens.ids[:place], *known, *blanks, *tokens.ids[place + 1 :]]
        if segments := prompt.segments:
            segments = segments[:place] + [segments[place]] * len(ids) + segments[place + 1 :]
        text = Tokens.of(model.tokenizer, filled)
        return dataclasses.replace(prompt, text=text, blank=place + len(known), segments=segments)

    return [after(ids[:count]) for count in range(len(ids))]


def _spellings(model: Model, words: str) -> set[tuple[int, ...]]:
    tokenizer = model.tokenizer
    texts = [words] if words[0].isspace() else [f" {words}", words, unescape(words)]
    unknown = {tokenizer.backend.token_to_id(name) for name in ("[UNK]", "<unk>")}
    encoded = tokenizer.encode_batch(texts, allow_special=True)
    spellings = {tuple(ids) for ids in encoded if ids and unknown.isdisjoint(ids)}
    # BERT's "##ing" and a byte's "\xe7" are names of one token, and are not read as characters.
    named = {id for id in [tokenizer.backend.token_to_id(words)] if id is not None}
    if "\\x" in words:
        names = _names(model, range(tokenizer.vocab_size))
        named |= {id for id, name in enumerate(names) if name in texts}
    if named and words.startswith(("##", "\\")):
        spellings = {ids for ids in spellings if len(ids) == 1}
    return spellings | {(id,) for id in named}


def _whole_probability(model: Model, prompt: Prompt, ids: Sequence[int]) -> float:
    prompts = prompts_for_each_token(model, prompt, ids)
    each = (PromptBatch.of(model, [x]).logits()[0].softmax(dim=0) for x in prompts)
    return math.prod(float(row[id]) for row, id in zip(each, ids, strict=True))


def _names(model: Model, ids: Sequence[int]) -> list[str]:
    pieces = model.tokenizer.pieces(ids, continues=True)
    return [piece.decode(errors="backslashreplace") for piece in pieces]
