"""--copied: has the model written something new, or only recited its training data?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfm.model.storage.locate import is_run, locate
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import Split, read_tokens
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.tokenizer import Tokenizer

CHUNK = 1 << 22  # tokens of the corpus in memory at once


@dataclass(frozen=True)
class Copied:
    """The longest run of tokens that a text shares with the training text."""

    text: str
    tokens: int
    share: float  # of the text's tokens


def training_tokens(model: Model, flag: str, split: Split = "train") -> np.ndarray:
    """The text that the model's run keeps. `flag` is what needs it, for the message."""
    folder = locate(model.name) if model.training else None
    if folder is None or not is_run(folder):
        raise TfmError(
            f"{flag} needs the training text, which only a run of tfm train keeps, and "
            f"{model.name} is not one. Leave out {flag}."
        )
    return read_tokens(folder, split)


def longest_copied(tokenizer: Tokenizer, text: str, corpus: np.ndarray) -> Copied:
    # Encoded afresh, since a model can spell the same text with other tokens than the corpus has.
    ids = tokenizer.encode(text)
    start, length = longest_shared_run(ids, corpus)
    passage = tokenizer.decode(ids[start : start + length], continues=True)
    return Copied(passage, length, length / max(1, len(ids)))


def longest_shared_run(
    ids: Sequence[int], corpus: np.ndarray, chunk: int = CHUNK
) -> tuple[int, int]:
    """Where in `ids` it starts, and its length.

    >>> longest_shared_run([9, 1, 2, 3, 9], np.array([1, 2, 7, 1, 2, 3, 4]))
    (1, 3)
    """
    text = np.asarray(ids, dtype=np.int64)
    pieces = (corpus[at : at + chunk + len(ids)] for at in range(0, len(corpus), chunk))
    runs = (_longest_in(text, piece.astype(np.int64)) for piece in pieces)
    return max(runs, key=lambda run: run[1], default=(0, 0))


def _longest_in(text: np.ndarray, piece: np.ndarray) -> tuple[int, int]:
    """Start a run at every token, lengthen all by one, and drop those that only one side has.

    Equal runs carry equal numbers, so a longer run is known by (its number, its next token).
    """
    joined = np.concatenate([text, [-1], piece, [-2]]) + 2  # no run crosses these two marks
    starts = np.arange(len(joined))
    numbers = np.zeros_like(starts)
    base, best = joined.max() + 1, (0, 0)
    for length in range(1, len(text) + 1):
        runs = numbers * base + joined[starts + length - 1]
        ours = starts < len(text)
        shared = np.unique(runs[ours])
        shared = shared[np.isin(shared, runs[starts > len(text)])]
        kept = np.isin(runs, shared)
        if not kept.any():
            break
        starts, numbers = starts[kept], np.searchsorted(shared, runs[kept])
        best = (int(starts[0]), length)
    return best
