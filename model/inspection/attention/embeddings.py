"""Words as vectors: how alike they are, at the input and after each layer."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfm.model.inspection.attention.record import recorded_vectors
from tfm.model.inspection.forward import to_numpy
from tfm.model.inspection.heads import Kind, count_layers
from tfm.model.inspection.settings import AttentionSettings
from tfm.model.inspection.tokens import Tokens
from tfm.model.inspection.view import ViewInput
from tfm.model.storage.run import Model

CANDIDATES = 200  # of the nearest tokens, to leave a few after respellings and symbols are dropped


@dataclass(frozen=True)
class WordVectors:
    vectors: np.ndarray  # (depths, words, width); depth 0 is the input, and L + 1 follows layer L
    words: Tokens
    word: int  # the one that is followed
    depth: int  # the one that is set beside the input
    nearest: list[list[tuple[str, float]]]  # at each depth, the tokens nearest to that word
    window: range | None

    def cosines(self, depth: int) -> np.ndarray:
        return cosines(self.vectors[depth], self.vectors[depth])

    def dot_products(self, depth: int) -> np.ndarray:
        return self.vectors[depth] @ self.vectors[depth].T

    def data(self) -> dict[str, Any]:
        own = {
            "words": self.words.labels,
            "word": self.word,
            "layer": self.depth - 1,
            "cosine": {"input": self.cosines(0), "output": self.cosines(self.depth)},
            "dot": {"input": self.dot_products(0), "output": self.dot_products(self.depth)},
            "nearest": {depth_name(at): dict(found) for at, found in enumerate(self.nearest)},
        }
        return {"embeddings": own}


def depth_name(depth: int) -> str:
    return f"layer {depth - 1}" if depth else "input"


def compare_words(given: ViewInput, settings: AttentionSettings) -> WordVectors:
    kind = settings.stack_in(given.config)
    dataclasses.replace(settings, kind=kind).heads_in(given.config)  # checks the layer
    tokens = given.prompt.entering(kind)
    words = tokens.merged()
    vectors = given.once((kind, "words"), lambda: _word_vectors(given, kind))
    depth = len(vectors) // 2 if settings.layer is None else settings.layer + 1
    word = _default_word(words)
    if settings.token is not None:
        word = tokens.word_at(tokens.find(settings.token)[0][0])
    nearest = nearest_tokens(given.model, vectors[:, word], words.labels[word])
    return WordVectors(vectors, words, word, depth, nearest, settings.window_in(len(words)))


def _default_word(words: Tokens) -> int:
    """The longest word that occurs twice, so that its copies can be compared; or the longest."""
    counts = Counter(words.ids)

    def interest(i: int) -> tuple[bool, bool, int]:
        name = words.labels[i].strip()
        return name.isalpha(), counts[words.ids[i]] > 1 and i > 0, len(name)

    return max(range(len(words)), key=interest)


def _word_vectors(given: ViewInput, stack: Kind) -> np.ndarray:
    """(1 + layers, words, width): the table's vectors, then the residual stream after each layer.

    A word of several tokens is their mean.
    """
    seen, words = recorded_vectors(given), given.prompt.entering(stack).words
    streams = (f"{stack}.{layer}.resid_post" for layer in range(count_layers(given.config, stack)))
    points = [f"{stack}.embedding.tokens", *streams]
    return np.array([[seen[point][word].mean(axis=0) for word in words] for point in points])


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The dot products of all pairs of rows, with their lengths divided out: from −1 to 1."""
    lengths = [np.sqrt(np.einsum("ij,ij->i", x, x)).clip(min=1e-12) for x in (first, second)]
    return (first @ second.T / lengths[0][:, None] / lengths[1]).clip(-1, 1)


def nearest_tokens(
    model: Model, vectors: np.ndarray, word: str, count: int = 4
) -> list[list[tuple[str, float]]]:
    """For each vector, the nearest tokens of the vocabulary, without respellings of `word`."""
    tokenizer = model.tokenizer
    table = to_numpy(model.network.embedding.tokens.weight)[: tokenizer.vocab_size]
    nearest = []
    for row in cosines(vectors, table):
        found: dict[str, tuple[str, float]] = {}
        for id in np.argsort(-row)[:CANDIDATES].tolist():
            name = tokenizer.token_bytes(id).decode(errors="surrogateescape").strip()
            if name.isalnum() and id not in tokenizer.special_ids:
                found.setdefault(name.casefold(), (name, float(row[id])))
        found.pop(word.strip().casefold(), None)
        nearest.append(list(found.values())[:count])
    return nearest
