"""Filling in blanks: an encoder reads both sides of a [MASK], and scores what may stand there."""

import time
from dataclasses import dataclass, field

import torch

from tfm.model.inference.completion import Completion
from tfm.model.inference.decoding import known_only
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.tokenizer import Tokenizer

BLANK = "[MASK]"


@dataclass(frozen=True)
class Guess:
    word: str
    id: int
    probability: float


@dataclass(frozen=True)
class Filled(Completion):
    """`text` is the whole text with the best guess in each blank, and `ids` are those guesses."""

    blanks: list[list[Guess]] = field(default_factory=list)  # for each blank, the likeliest first


def encode_blanks(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a text in which [MASK], and no other special token's spelling, is special.

    The space before a blank is dropped, because it is part of the hidden token.
    """
    *before, last = text.split(BLANK)
    ids: list[int] = []
    for part in before:
        if tokenizer.specials.mask is None:
            raise TfmError(f"{tokenizer.name} has no mask token, so it cannot read {BLANK}.")
        ids += [*tokenizer.encode(part.removesuffix(" ")), tokenizer.specials.mask]
    return ids + tokenizer.encode(last)


@torch.inference_mode()
def guess_blanks(model: Model, text: str, top: int, notify: Notify) -> Filled:
    """The `top` likeliest tokens for each [MASK] in `text`."""
    if BLANK not in text:
        raise UsageError(
            f"{model.name} fills in blanks, and this text has none. Write {BLANK} for the missing "
            f'word, as in "She wore a beautiful {BLANK} to the party."'
        )
    tokenizer, network = model.tokenizer, model.network
    began, ids = time.perf_counter(), encode_blanks(tokenizer, text)
    room = model.config.context - len(tokenizer.frame([]))
    if len(ids) > room:
        notify(f"The text has {len(ids):,} tokens, so each blank sees the {room:,} around it.")
    windows: dict[int, list[int]] = {}  # where a window starts → its blanks, counted from there
    for position in (i for i, id in enumerate(ids) if id == tokenizer.specials.mask):
        start = max(0, min(position - room // 2, len(ids) - room))
        windows.setdefault(start, []).append(position - start)
    opening = tokenizer.frame([-1]).index(-1)
    blanks = []
    for start, positions in windows.items():
        window = torch.tensor([tokenizer.frame(ids[start : start + room])])
        hidden = network.hidden(window.to(network.device))[0, opening:][positions]
        blanks += [_guesses(tokenizer, row, top) for row in network.logits(hidden).float()]
    parts = text.split(BLANK)
    filled = (part + guesses[0].word for part, guesses in zip(parts, blanks, strict=False))
    best, speed = [guesses[0].id for guesses in blanks], len(blanks) / (time.perf_counter() - began)
    return Filled("".join(filled) + parts[-1], best, "filled", speed, blanks=blanks)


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
