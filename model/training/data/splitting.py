"""Now and then, a token is shown as the two that it was merged from: " token" as " to", "ken".

The text stays the same but its ids do not, so it is harder to learn by heart, and the model
learns how its rarer tokens are spelled. It is a cheap cousin of BPE dropout.
"""

import json

import numpy as np

from tfm.tokenizer.tokenizer import Tokenizer

NONE = -1


def token_halves(tokenizer: Tokenizer) -> np.ndarray:
    """(vocab_size, 2): the ids that each token was merged from, or NONE."""
    model = json.loads(tokenizer.backend.to_str())["model"]
    halves, ids = np.full((tokenizer.vocab_size, 2), NONE), model["vocab"]
    for left, right in model.get("merges", ()):
        if left + right in ids:
            halves[ids[left + right]] = ids[left], ids[right]
    return halves


def split_some(
    windows: np.ndarray, halves: np.ndarray, share: float, random: np.random.Generator
) -> np.ndarray:
    """The same shape: what is pushed past the end of a window is lost."""
    chosen = (random.random(windows.shape) < share) & (halves[windows, 0] != NONE)
    whole = np.stack([windows, np.full_like(windows, NONE)], axis=-1)
    gapped = np.where(chosen[..., None], halves[windows], whole).reshape(len(windows), -1)
    gaps_last = np.argsort(gapped == NONE, axis=1, kind="stable")
    return np.take_along_axis(gapped, gaps_last[:, : windows.shape[1]], axis=1)
