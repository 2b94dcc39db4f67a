"""Filling in blanks: an encoder reads both sides of a [MASK], and scores what may stand there."""

import time
from dataclasses import dataclass, field

import torch

from tfm.model.hooks import Hooks
from tfm.model.inference.completion import Completion
from tfm.model.inference.decoding import known_only
from tfm.model.inference.encoder_input import (
    BLANK,
    EncoderInput,
    encode_blanks,
    frame_pair,
    split_at_blanks,
    whole_text,
)
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Guess:
    word: str
    id: int
    probability: float


@dataclass(frozen=True)
class Filled(Completion):
    """`text` is the whole text with the best guess in each blank, and `ids` are those guesses."""

    blanks: list[list[Guess]] = field(default_factory=list)  # for each blank, the likeliest first


@torch.inference_mode()
def guess_blanks(
    model: Model, text: str, pair: str | None, top: int, notify: Notify, hooks: Hooks | None = None
) -> Filled:
    """The `top` likeliest tokens for each [MASK] in `text`, and in the `pair` that follows it."""
    tokenizer, network, began = model.tokenizer, model.network, time.perf_counter()
    parts = split_at_blanks(tokenizer, whole_text(text, pair))
    if len(parts) == 1:
        raise UsageError(
            f"{model.name} fills in blanks, and this text has none. Write {BLANK} for the missing "
            f'word, as in "She wore a beautiful {BLANK} to the party."'
        )
    blanks = []
    for (ids, segments), positions in _windows(model, text, pair, notify):
        row = torch.tensor([ids], device=network.device)
        segment_ids = row.new_tensor([segments]) if segments else None
        hidden = network.hidden(row, segments=segment_ids, hooks=hooks)
        logits = network.logits(hidden[0, positions]).float()  # (blanks, vocab_size)
        blanks += [_guesses(tokenizer, scores, top) for scores in logits]
    filled = (part + guesses[0].word for part, guesses in zip(parts[:-1], blanks, strict=True))
    best, speed = [guesses[0].id for guesses in blanks], len(blanks) / (time.perf_counter() - began)
    return Filled("".join(filled) + parts[-1], best, "filled", speed, blanks=blanks)


def _windows(
    model: Model, text: str, pair: str | None, notify: Notify
) -> list[tuple[EncoderInput, list[int]]]:
    """What the encoder reads, each with the positions of the blanks that it is read for."""
    tokenizer, context, mask = model.tokenizer, model.config.context, model.tokenizer.specials.mask
    ids = encode_blanks(tokenizer, text)
    if pair is not None:
        second = encode_blanks(tokenizer, pair)
        framed = frame_pair(model, ids, second, context, notify)
        positions = [at for at, id in enumerate(framed.ids) if id == mask]
        if len(positions) < sum(id == mask for id in [*ids, *second]):
            raise UsageError("A blank lies in the part of the pair that was cut. Shorten the pair.")
        return [(framed, positions)]
    room, opening = context - len(tokenizer.frame([])), tokenizer.frame([-1]).index(-1)
    if len(ids) > room:
        notify(f"The text has {len(ids):,} tokens, so each blank sees the {room:,} around it.")
    windows: dict[int, list[int]] = {}  # where a window starts → the positions of its blanks
    for position in (at for at, id in enumerate(ids) if id == mask):
        start = max(0, min(position - room // 2, len(ids) - room))
        windows.setdefault(start, []).append(opening + position - start)
    return [
        (EncoderInput(tokenizer.frame(ids[start : start + room])), positions)
        for start, positions in windows.items()
    ]


def _guesses(tokenizer: Tokenizer, logits: torch.Tensor, top: int) -> list[Guess]:
    probabilities = known_only(logits, tokenizer).softmax(dim=0).cpu()
    best = probabilities.topk(min(top + len(tokenizer.special_ids), tokenizer.vocab_size))
    guesses = [
        Guess(_word(tokenizer, id), id, probability)
        for id, probability in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        if id not in tokenizer.special_ids
    ]
    return guesses[:top]


def _word(tokenizer: Tokenizer, id: int) -> str:
    text = tokenizer.decode([id], continues=True)
    return text.removeprefix(" ") or text
