"""Fine-tuned encoders: a classifier labels a whole text, and a tagger labels each word."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from tfm.model.embeddings import label_scores
from tfm.model.hooks import Hooks
from tfm.model.inference.completion import Completion
from tfm.model.inference.decoding import pad
from tfm.model.inference.encoder_input import EncoderInput, frame_pair
from tfm.model.storage.run import Model
from tfm.tokenizer.common.notices import Notify


@dataclass(frozen=True)
class Label:
    label: str
    id: int
    probability: float  # from a regression, the predicted number itself


@dataclass(frozen=True)
class Classified(Completion):
    """`text` and `ids` name the likeliest label."""

    labels: list[Label] = field(default_factory=list)  # all of them, the likeliest first


@dataclass(frozen=True)
class Tag:
    word: str
    start: int  # where the word lies in the text, in characters
    end: int
    label: str
    probability: float


@dataclass(frozen=True)
class Tagged(Completion):
    """`text` and `ids` name each word's likeliest label."""

    words: list[Tag] = field(default_factory=list)


@torch.inference_mode()
def classify(
    model: Model, texts: Sequence[tuple[str, str | None]], notify: Notify, hooks: Hooks | None
) -> list[Classified]:
    """Label a batch of texts, each with its second text or None."""
    began, device = time.perf_counter(), model.network.device
    inputs = [_read(model, text, pair, notify) for text, pair in texts]
    ids, attention_mask = pad([one.ids for one in inputs], device)
    segments = (
        pad([one.segments or [] for one in inputs], device)[0] if inputs[0].segments else None
    )
    logits = model.network(ids, attention_mask, segments=segments, hooks=hooks)  # (texts, labels)
    speed = ids.numel() / (time.perf_counter() - began)
    results = []
    for scores in label_scores(logits.float(), model.config).tolist():
        labels = [Label(name, id, scores[id]) for id, name in enumerate(model.config.labels)]
        labels.sort(key=lambda label: -label.probability)
        results.append(
            Classified(labels[0].label, [labels[0].id], "labelled", speed, labels=labels)
        )
    return results


@torch.inference_mode()
def tag(model: Model, text: str, hooks: Hooks | None = None) -> Tagged:
    """A word gets the label of its first token, since taggers are trained on that one alone."""
    began, tokenizer, network = time.perf_counter(), model.tokenizer, model.network
    tokens = tokenizer.locate(text)
    ids = tokens.ids
    room, opening = model.config.context - len(tokenizer.frame([])), tokenizer.frame([-1]).index(-1)
    best: list[tuple[float, int]] = []  # for each token
    for start in range(0, len(ids), room):  # a long text is read a context at a time
        window = ids[start : start + room]
        row = torch.tensor([tokenizer.frame(window)], device=network.device)
        logits = network(row, hooks=hooks)
        scores, labels = label_scores(logits[0, opening:][: len(window)], model.config).max(dim=-1)
        best += zip(scores.tolist(), labels.tolist(), strict=True)
    spans: dict[int | None, list[int]] = {}  # a word → its first token, its start and its end
    for index, (word, (start, end)) in enumerate(zip(tokens.word_ids, tokens.offsets, strict=True)):
        spans.setdefault(word, [index, start, end])[2] = end
    words, label_ids = [], []
    for index, start, end in spans.values():
        start = end - len(text[start:end].lstrip())  # some tokens hold the space before them
        probability, id = best[index]
        words.append(Tag(text[start:end], start, end, model.config.labels[id], probability))
        label_ids.append(id)
    names, speed = " ".join(word.label for word in words), len(ids) / (time.perf_counter() - began)
    return Tagged(names, label_ids, "labelled", speed, words=words)


def _read(model: Model, text: str, pair: str | None, notify: Notify) -> EncoderInput:
    tokenizer, context = model.tokenizer, model.config.context
    ids, room = tokenizer.encode(text), context - len(tokenizer.frame([]))
    if pair is not None:
        return frame_pair(model, ids, tokenizer.encode(pair), context, notify)
    if len(ids) > room:
        notify(f"A text has {len(ids):,} tokens and {room:,} fit, so its end was cut.")
    return EncoderInput(tokenizer.frame(ids[:room]))
