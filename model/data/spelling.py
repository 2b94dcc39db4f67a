"""Characters that a tokenizer cannot spell. The byte-level ones that tfm trains have none."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import tokenizers

from tfm.tokenizer.tokenizer import Tokenizer

NOTABLE_SHARE = 0.001  # less moves bits per byte only in its third digit


@dataclass(frozen=True)
class Unknown:
    share: float  # of the characters, spaces aside
    commonest: str  # some of them, to show


def unknown_characters(tokenizer: Tokenizer, texts: Iterable[str]) -> Unknown:
    """Those that the tokenizer drops, or turns into [UNK]."""
    backend = tokenizer.backend
    if isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
        return Unknown(0.0, "")
    stored = json.loads(backend.to_str())["model"]
    unk = stored.get("unk_id", backend.token_to_id(stored.get("unk_token") or ""))
    lost: Counter[str] = Counter()
    total = 0
    for text in texts:
        visible = np.fromiter((not char.isspace() for char in text), bool, len(text))
        total += int(visible.sum())
        # Two tokens can claim one character, as a "▁" and the [UNK] after it do.
        spelled, unknown = np.zeros((2, len(text)), bool)
        encoding = tokenizer.locate(text)
        for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            (unknown if id == unk else spelled)[start:end] = True
        lost.update(text[at] for at in np.flatnonzero(visible & (unknown | ~spelled)))
    shown = (char if char.isprintable() else ascii(char) for char, _ in lost.most_common(12))
    return Unknown(lost.total() / max(total, 1), " ".join(shown))
