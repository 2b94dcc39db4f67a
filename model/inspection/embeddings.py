"""Words as vectors: how alike they are, at the input and after each layer."""

import numpy as np

from tfm.model.inspection.passage import EMBEDDING, to_numpy
from tfm.model.inspection.steps import Internals
from tfm.model.inspection.tokens import Tokens
from tfm.model.storage.run import Model


def word_vectors(seen: Internals, tokens: Tokens) -> np.ndarray:
    """(1 + layers, words, width): the table's vectors, then each layer's output.

    A word of several tokens is their mean.
    """
    depths = [seen[EMBEDDING, "tokens"]]
    depths += [value for (_, name), value in seen.items() if name == "block_output"]
    return np.array([[x[word].mean(axis=0) for word in tokens.words] for x in depths])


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
        for id in np.argsort(-row)[:200].tolist():
            name = tokenizer.token_bytes(id).decode(errors="surrogateescape").strip()
            if name.isalnum() and id not in tokenizer.special_ids:
                found.setdefault(name.casefold(), (name, float(row[id])))
        found.pop(word.strip().casefold(), None)
        nearest.append(list(found.values())[:count])
    return nearest
