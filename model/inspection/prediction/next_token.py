"""The distribution over the next token, what sampling does to it, and how surprising a text is."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tfm.model.inference.sampling import COLDEST, keep_top_k, keep_top_p
from tfm.model.inspection.prediction.batch import Batch, answer_logits, rows_at_once
from tfm.model.inspection.prediction.prompt import Prompt
from tfm.model.inspection.prediction.settings import Filters
from tfm.model.storage.run import Model

HIDDEN_IN_TURN = 48  # an encoder needs a pass for each token's surprise, so only these get one
ROWS_OF_LOGITS = 128  # at once; a long text's would fill the memory


@dataclass(frozen=True)
class Filtered:
    """The distribution under one sampling setting."""

    setting: str  # "temperature", "top_k" or "top_p"
    value: float
    probabilities: list[float]  # of the tokens that were asked about
    kept: int  # how many tokens of the whole vocabulary can still be drawn


def filtered(logits: Tensor, ids: list[int], filters: Filters) -> list[Filtered]:
    """Each setting alone, by the functions that `tfm generate` samples with."""
    top_k = 3 if filters.top_k is None else filters.top_k
    top_p = 0.9 if filters.top_p is None else filters.top_p
    temperatures = [0.5, 2.0] if filters.temperature is None else [filters.temperature]
    variants = [
        ("temperature", t, keep_top_k(logits, 1) if t < COLDEST else (logits - logits.max()) / t)
        for t in temperatures
    ]
    variants.append(("top_k", top_k, keep_top_k(logits, top_k)))
    variants.append(("top_p", top_p, keep_top_p(logits, top_p)))
    return [
        Filtered(setting, value, x.softmax(dim=0)[ids].tolist(), int(x.isfinite().sum()))
        for setting, value, x in variants
    ]


def entropy(logits: Tensor) -> float:
    """In bits: the surprise to expect of the next token."""
    return float(torch.special.entr(logits.softmax(dim=0)).sum()) / math.log(2)


@torch.no_grad()
def surprise(model: Model, prompt: Prompt) -> np.ndarray:
    """−log₂ of the probability of each of `prompt.tokens`; NaN where nothing predicts it."""
    tokens, batch = prompt.tokens, Batch.of(model, [prompt])
    bits = np.full(len(tokens), np.nan, dtype=np.float32)
    if model.config.architecture == "encoder":
        positions = [i for i in range(len(tokens)) if i not in tokens.markers + tokens.blanks]
        positions = sorted(positions, key=lambda i: abs(i - prompt.place))[:HIDDEN_IN_TURN]
        size = rows_at_once(model.config, len(tokens))
        parts = [positions[i : i + size] for i in range(0, len(positions), size)]
        states = [_hidden_in_turn(batch, part) for part in parts]
    else:
        size, before = ROWS_OF_LOGITS, batch.hidden()[0]
        parts = [list(range(i, min(i + size, len(tokens)))) for i in range(1, len(tokens), size)]
        states = [before[part[0] - 1 : part[-1]] for part in parts]
    for part, state in zip(parts, states, strict=True):
        nats = F.cross_entropy(answer_logits(model, state), batch.ids[0, part], reduction="none")
        bits[part] = (nats / math.log(2)).tolist()
    return bits


def _hidden_in_turn(batch: Batch, positions: list[int]) -> Tensor:
    """An encoder sees every token, so each is replaced by the blank in a row of its own."""
    copies = batch.repeated(len(positions))
    copies.ids[range(len(positions)), positions] = batch.ids[0, batch.places[0]]
    copies = dataclasses.replace(copies, places=copies.ids.new_tensor(positions))
    return copies.at_places(copies.hidden())
