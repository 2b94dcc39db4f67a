"""A yardstick for bits per byte: what general-purpose compressors need for the same text.

A model has studied the training text, so the compressors get to read it first. Only the bytes
that the validation text then adds to their output are counted.
"""

import bz2
import gzip
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tfm.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy as np

COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {"bzip2": bz2.compress, "gzip": gzip.compress}

# bzip2 forgets everything each 900 kB, so both texts are kept within one such block.
WINDOW = 880_000
MAX_VALID = 300_000
_PIECES = 20


@dataclass(frozen=True)
class Baseline:
    bits_per_byte: dict[str, float]  # by compressor
    valid_bytes: int
    primer_bytes: int  # of the training text
    sampled: bool  # the validation text was too long to use whole


def compression_baseline(
    tokenizer: Tokenizer, train: "np.ndarray", valid: "np.ndarray"
) -> Baseline | None:
    """From the token ids that a run keeps. None if they hold no text."""
    text, sampled = _sample(tokenizer, valid)
    if not text:
        return None
    primer = _tail(tokenizer, train, WINDOW - len(text))
    figures = {
        name: 8 * max(0, len(compress(primer + text)) - len(compress(primer))) / len(text)
        for name, compress in COMPRESSORS.items()
    }
    return Baseline(figures, len(text), len(primer), sampled)


def _sample(tokenizer: Tokenizer, ids: "np.ndarray") -> tuple[bytes, bool]:
    """The whole text, or if it is long, pieces from all over it."""
    whole = _text(tokenizer, ids[: MAX_VALID + 1].tolist())
    if len(ids) <= MAX_VALID and len(whole) <= MAX_VALID:
        return whole, False
    ends = (len(ids) * (piece + 1) // _PIECES for piece in range(_PIECES))
    return b"".join(_tail(tokenizer, ids[:end], MAX_VALID // _PIECES) for end in ends), True


def _tail(tokenizer: Tokenizer, ids: "np.ndarray", size: int) -> bytes:
    """The last `size` bytes of the text, decoded a little at a time."""
    text, end, step = b"", len(ids), size // 8 + 1
    while end > 0 and len(text) < size:
        text, end = _text(tokenizer, ids[max(0, end - step) : end].tolist()) + text, end - step
    return text[-size:]


def _text(tokenizer: Tokenizer, ids: Sequence[int]) -> bytes:
    """The special tokens that separate documents do not count as text."""
    return b"".join(tokenizer.token_bytes(id) for id in ids if id not in tokenizer.special_ids)
