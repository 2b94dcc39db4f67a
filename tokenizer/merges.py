"""Looking inside a BPE: the merges that it learned, and how they build a word."""

import itertools
import json
from dataclasses import dataclass

import tokenizers

from tfm.tokenizer import spelling
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.slow_bpe import merge_pair
from tfm.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Merge:
    """Two tokens that become one. `number` counts from 1, in the order of learning."""

    number: int
    left: str
    right: str
    joined: str
    id: int


@dataclass(frozen=True)
class Step:
    """A word's parts after a merge. `merge` is None at the start, and for a whole-word lookup."""

    merge: Merge | None
    parts: list[str]


def first_merges(tokenizer: Tokenizer, count: int) -> list[Merge]:
    """The merges that were learned first, which joined the commonest pairs."""
    pairs = _learned_pairs(tokenizer)[:count]
    return [_merge(tokenizer, number, pair) for number, pair in enumerate(pairs, 1)]


def build_word(tokenizer: Tokenizer, text: str) -> list[Step]:
    """Encode by hand: from single bytes, apply the earliest merge that fits until none does.

    >>> from tfm.tokenizer.bpe import train_bpe
    >>> [step.parts for step in build_word(train_bpe(["low lower lowest"], 259), "slow")]
    [['s', 'l', 'o', 'w'], ['s', 'lo', 'w'], ['s', 'low']]
    """
    real = [tokenizer.backend.id_to_token(id) or "" for id in tokenizer.encode(text)]
    numbers = {pair: number for number, pair in enumerate(_learned_pairs(tokenizer), 1)}
    words = [tuple(word) for word in _split_words(tokenizer.backend, text)]  # no merge spans two

    def step(merge: Merge | None) -> Step:
        return Step(merge, [_readable(tokenizer, part) for word in words for part in word])

    steps = [step(None)]
    while fits := [pair for word in words for pair in itertools.pairwise(word) if pair in numbers]:
        pair = min(fits, key=numbers.__getitem__)
        words = [merge_pair(word, pair) for word in words]
        steps.append(step(_merge(tokenizer, numbers[pair], pair)))
    if [part for word in words for part in word] != real:  # Llama 3 looks up whole words first
        words = [tuple(real)]
        steps.append(step(None))
    return steps


def _learned_pairs(tokenizer: Tokenizer) -> list[tuple[str, str]]:
    model = json.loads(tokenizer.backend.to_str())["model"]
    if "merges" not in model:
        raise TfmError(
            f"{tokenizer.name} is a {model['type']} tokenizer, which has no merges. "
            "Use --text to see its tokens, or choose a BPE tokenizer."
        )
    return [(left, right) for left, right in model["merges"]]


def _split_words(backend: tokenizers.Tokenizer, text: str) -> list[str]:
    if backend.normalizer is not None:
        text = backend.normalizer.normalize_str(text)
    if backend.pre_tokenizer is None:
        return [text]
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]


def _merge(tokenizer: Tokenizer, number: int, pair: tuple[str, str]) -> Merge:
    left, right, joined = (_readable(tokenizer, token) for token in (*pair, "".join(pair)))
    if (id := tokenizer.backend.token_to_id("".join(pair))) is None:
        raise TfmError(
            f"{tokenizer.name} marks the parts of words, so its merges cannot be shown. Use --text."
        )
    return Merge(number, left, right, joined, id)


def _readable(tokenizer: Tokenizer, token: str) -> str:
    r"""A byte that is not a whole character is shown as a byte, such as \xc3."""
    data = spelling.token_bytes(tokenizer.backend.decoder, token, first=False)
    return data.decode(errors="backslashreplace")
