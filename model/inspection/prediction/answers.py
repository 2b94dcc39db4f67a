"""The tokens or labels that a model could answer with, and the one that a typed word stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from tfm.model.embeddings import label_scores
from tfm.model.inspection.prediction.prompt import spelled_out
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError, did_you_mean
from tfm.tokenizer.readers.settings import unescape


@dataclass(frozen=True)
class Candidate:
    token: str  # its decoded text, with any space before it; or a classifier's label
    id: int
    probability: float
    name: str = field(repr=False)  # `token`, but with part of a character shown as bytes: \xe7


def answer_probabilities(model: Model, logits: Tensor) -> Tensor:
    return label_scores(logits, model.config) if model.config.labels else logits.softmax(dim=-1)


def answers_compete(model: Model) -> bool:
    """False for a classifier that says yes or no to each label on its own."""
    config = model.config
    return not config.labels or (config.label_kind == "single-label" and len(config.labels) > 1)


def candidate(model: Model, id: int, probabilities: Tensor) -> Candidate:
    labels = model.config.labels
    token = labels[id] if labels else model.tokenizer.decode([id], continues=True)
    name = _names(model, [id])[0] if "\ufffd" in token and not labels else token
    return Candidate(token, id, float(probabilities[id]), name)


def likeliest(model: Model, probabilities: Tensor, count: int) -> list[Candidate]:
    best = probabilities.topk(min(count, len(probabilities))).indices.tolist()
    return [candidate(model, id, probabilities) for id in best]


def find_answer(model: Model, word: str, probabilities: Tensor, role: str = "answer") -> Candidate:
    """The token that `word` spells. "Mary" may be "Mary" or " Mary": the likelier is meant."""
    if labels := model.config.labels:
        ids = [i for i, label in enumerate(labels) if label.casefold() == word.strip().casefold()]
        if not ids:
            raise UsageError(f"There is no label '{word[:60]}'. {did_you_mean(word[:60], labels)}")
        return candidate(model, ids[0], probabilities)
    tokenizer = model.tokenizer
    spellings = [word] if word[0].isspace() else [f" {word}", word, unescape(word)]
    encodings = [ids for ids in tokenizer.encode_batch(spellings, allow_special=True) if ids]
    unknown = {tokenizer.backend.token_to_id(name) for name in ("[UNK]", "<unk>")}
    whole = {ids[0] for ids in encodings if len(ids) == 1} - unknown
    if (entry := tokenizer.backend.token_to_id(word)) is not None:  # such as BERT's "##ing"
        whole.add(entry)
    if "\\x" in word:
        names = _names(model, range(len(probabilities)))
        whole |= {id for id, name in enumerate(names) if name in spellings}
    if whole:
        return candidate(model, max(whole, key=lambda id: float(probabilities[id])), probabilities)
    if not encodings or unknown & set(encodings[0]):
        raise UsageError(f"The {role} '{word[:60]}' is not in the vocabulary. Choose another word.")
    ids = max(encodings, key=lambda ids: float(probabilities[ids[0]]))
    pieces = _names(model, ids)
    raise UsageError(
        f"The {role} '{word[:60]}' is {len(ids):,} tokens, {spelled_out(pieces)}, and a model "
        f"predicts one at a time. Give its first, '{pieces[0]}', or another word."
    )


def _names(model: Model, ids: Sequence[int]) -> list[str]:
    pieces = model.tokenizer.pieces(ids, continues=True)
    return [piece.decode(errors="backslashreplace") for piece in pieces]
