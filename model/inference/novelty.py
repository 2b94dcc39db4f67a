"""Has the model written something new, or only recited its training data?"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tfm.model.inference.completion import Completion
from tfm.model.inference.prompts import learned_documents
from tfm.model.storage.locate import is_run, locate
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import SPLITS, Split, read_tokens
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.tokenizer import Tokenizer

CHUNK = 1 << 22  # tokens of the corpus in memory at once
TRIES_PER_SAMPLE = 50  # enough for a model that recites nineteen items in twenty
FEWEST_TRIES = 500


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


class NewOnly:
    """Keeps the samples that are no document of the run's data, and no repeat of each other."""

    def __init__(self, model: Model) -> None:
        corpora = [training_tokens(model, "--new-only", split) for split in SPLITS]
        if not learned_documents(model):
            raise TfmError(
                f"--new-only compares samples with the items of a list or a table, and "
                f"{model.name} learned one long text. To see what it recites, give --copied."
            )
        self.tokenizer, self.known = model.tokenizer, set[int]()
        for tokens in corpora:  # a start token, and then documents that each have an end token
            ends = np.flatnonzero(tokens[1:] == self.tokenizer.specials.eos) + 1
            for before, end in itertools.pairwise([0, *ends.tolist(), len(tokens)]):
                ids = tokens[before + 1 : end].tolist()
                self.known.add(hash(self.tokenizer.decode(ids, skip_special=True).strip()))

    def keep(
        self, prompt: str, draws: Iterable[Completion], wanted: int, inform: Notify, warn: Notify
    ) -> list[Completion]:
        kept: dict[str, Completion] = {}
        limit, tries, recited = max(FEWEST_TRIES, TRIES_PER_SAMPLE * wanted), 0, 0
        for draw in itertools.islice(draws, limit):
            tries += 1
            if hash(item := (prompt + draw.text).strip()) in self.known:
                recited += 1
            elif item and kept.setdefault(item, draw) is draw and len(kept) == wanted:
                break
        dropped = (
            f"Dropped {tries - len(kept):,} of {tries:,} samples: {recited:,} in the training "
            f"data, {tries - len(kept) - recited:,} repeated or empty."
        )
        if len(kept) == wanted:
            inform(f"{dropped} The limit was {limit:,} tries.")
            return list(kept.values())
        message = (
            f"Found {len(kept):,} of {wanted:,} new items in the limit of {limit:,} tries. "
            f"{dropped} Raise --temperature, or train for less time."
        )
        if not kept:
            raise TfmError(message)
        warn(message)
        return list(kept.values())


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
