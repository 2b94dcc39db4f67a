"""From a text to what an encoder reads: its blanks, its frame, and a second text beside it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.tokenizer import Tokenizer

BLANK = "[MASK]"


class TextPair(NamedTuple):
    """A prompt that brings its own second text, in place of --pair."""

    text: str
    pair: str


class EncoderInput(NamedTuple):
    ids: list[int]
    segments: list[int] | None = None  # for a pair in BERT: 0 or 1 for each token


def check_texts(
    model: Model, prompts: Sequence[object], pair: str | None, notify: Notify
) -> list[str]:
    """The prompts for an encoder, checked before the first is answered."""
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(texts) < len(prompts):
        raise UsageError(f"{model.name} takes a text as its prompt. Give it a str.")
    suggest_pair(model, "".join(texts), notify)
    if model.config.output_head != "language":
        if any(BLANK in text for text in texts):
            if len(texts) == 1:
                model.require_language_head("fill in blanks")
            notify(
                f"{model.name} cannot fill in blanks, so {BLANK} is read as ordinary characters."
            )
    elif len(texts) > 1:
        for number, text in enumerate(texts, start=1):
            if text.strip() and len(split_at_blanks(model.tokenizer, whole_text(text, pair))) == 1:
                raise UsageError(
                    f"Line {number:,} has no {BLANK} to fill in. Add one, or empty it."
                )
    return texts


def whole_text(text: str, pair: str | None) -> str:
    return text if pair is None else f"{text} {pair}"


def split_at_blanks(tokenizer: Tokenizer, text: str) -> list[str]:
    """The parts around each [MASK], and around the tokenizer's own spelling, such as <mask>."""
    mask = tokenizer.specials.mask
    own = BLANK if mask is None else tokenizer.backend.id_to_token(mask) or BLANK
    return re.split(f"{re.escape(BLANK)}|{re.escape(own)}", text)


def encode_blanks(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a text in which a blank, and no other special token's spelling, is special.

    The space before a blank is dropped, because it is part of the hidden token.
    """
    *before, last = split_at_blanks(tokenizer, text)
    ids: list[int] = []
    for part in before:
        if tokenizer.specials.mask is None:
            raise TfmError(f"{tokenizer.name} has no mask token, so it cannot read {BLANK}.")
        ids += [*tokenizer.encode(part.rstrip(" ")), tokenizer.specials.mask]
    return ids + tokenizer.encode(last)


def frame_pair(
    model: Model, first: list[int], second: list[int], limit: int, notify: Notify
) -> EncoderInput:
    """Two texts in at most `limit` tokens, as in BERT's [CLS] first [SEP] second [SEP]."""
    example = model.tokenizer.backend.encode("a", "a")  # shows the tokenizer's own layout
    if None not in example.sequence_ids:
        raise UsageError(
            f"{model.name} has no separator token, so it was not trained on pairs. Leave out "
            "--pair, and give both sentences as one text."
        )
    room = limit - example.sequence_ids.count(None)
    if (length := len(first) + len(second)) > room:
        notify(f"The pair has {length:,} tokens and {room:,} fit, so the longer text was cut.")
    first = first[: max(room // 2, room - len(second))]
    texts = {0: first, 1: second[: room - len(first)]}
    ids: list[int] = []
    segments: list[int] = []
    for id, which, segment in zip(example.ids, example.sequence_ids, example.type_ids, strict=True):
        part = [id] if which is None else texts.pop(which, [])  # "a" may take several tokens
        ids += part
        segments += [segment] * len(part)
    has_segments = model.config.segments > max(segments)  # RoBERTa and DistilBERT do without
    return EncoderInput(ids, segments if has_segments else None)


def suggest_pair(model: Model, text: str, notify: Notify) -> None:
    """Point to --pair if a text for an encoder spells [SEP], or the model's own separator."""
    closing = model.tokenizer.frame([])[-1:] if model.config.architecture == "encoder" else []
    for id in closing:
        spellings = (model.tokenizer.backend.id_to_token(id), "[SEP]")
        if separator := next((one for one in spellings if one and one in text), None):
            notify(
                f"{separator} in a text is read as ordinary characters. For two sentences, give "
                'the first as the text and the second as --pair "...".'
            )
