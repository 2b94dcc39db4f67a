"""The distribution over the next token, what sampling does to it, and how surprising a text is."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tfm.model.inference.sampling import COLDEST, keep_top_k, keep_top_p
from tfm.model.inspection.forward import PromptBatch, in_passes
from tfm.model.inspection.losses import predicting_states, token_losses, unmasked_positions
from tfm.model.inspection.prediction.averages import Averages, cases_of, measure_each
from tfm.model.inspection.prediction.case import Case
from tfm.model.inspection.settings import PredictionSettings
from tfm.model.inspection.view import ViewInput

MASKED_TOKENS = 48  # an encoder needs a pass for each token's surprise, so only these get one
MASKED_WORDS = 128  # from the start of a classifier's text; each costs a pass too


@dataclass(frozen=True)
class Filtered:
    """The distribution under one sampling setting."""

    setting: str  # "temperature", "top_k" or "top_p"
    value: float
    probabilities: list[float]  # of the likeliest tokens
    kept: int  # how many tokens of the whole vocabulary can still be drawn


@dataclass(frozen=True, eq=False)
class NextToken:
    cases: list[Case]
    entropy: Averages  # in bits: the surprise to expect of the next token
    # These two are of the first prompt.
    sampling: list[Filtered]
    surprise: np.ndarray

    def data(self) -> dict[str, Any]:
        sampling = [vars(x) for x in self.sampling]
        return self.entropy.data() | {"sampling": sampling, "surprise": _listed(self.surprise)}


@dataclass(frozen=True, eq=False)
class Labels:
    """A classifier has no next token. It shows its labels, and what masking each word costs."""

    cases: list[Case]
    word_effects: np.ndarray  # for each token of the first prompt

    def data(self) -> dict[str, Any]:
        return {"word_effects": _listed(self.word_effects)}


def next_distribution(given: ViewInput, settings: PredictionSettings) -> NextToken | Labels:
    if given.model.config.labels:
        return classify(given, settings)
    cases = cases_of(given, settings)
    nats = [float(torch.special.entr(case.logits.softmax(dim=0)).sum()) for case in cases]
    entropy = Averages.of([{"entropy": x / math.log(2)} for x in nats])
    bits = measure_each(given, cases[:1], surprise)[0]
    return NextToken(cases, entropy, _filtered(cases[0], settings), bits)


def classify(given: ViewInput, settings: PredictionSettings) -> Labels:
    cases = cases_of(given, settings)
    return Labels(cases, measure_each(given, cases[:1], _masking_effects)[0])


def surprise(case: Case) -> np.ndarray:
    """−log₂ of the probability of each of the prompt's tokens; NaN where nothing predicts it."""
    model, prompt = case.model, case.prompt
    positions = list(range(1, len(prompt.tokens)))
    if model.config.architecture == "encoder":
        nearest = sorted(unmasked_positions(prompt), key=lambda i: abs(i - prompt.place))
        positions = nearest[:MASKED_TOKENS]
    states = predicting_states(model, prompt, positions)
    nats = token_losses(model, states, [prompt.tokens.ids[i] for i in positions])
    bits = np.full(len(prompt.tokens), np.nan, dtype=np.float32)
    bits[positions] = (nats / math.log(2)).tolist()
    return bits


def _masking_effects(case: Case) -> np.ndarray:
    """How far a classifier's score falls when one word is masked, shared among its tokens.

    NaN for markers such as [CLS], and everywhere if the tokenizer has no mask token.
    """
    model, tokens, (term,) = case.model, case.prompt.text, case.terms
    effects = np.full(len(tokens), np.nan, dtype=np.float32)
    if (mask := model.tokenizer.specials.mask) is None:
        return effects
    words = [word for word in tokens.words if word[0] not in tokens.markers][:MASKED_WORDS]
    for some in in_passes(words, model.config, len(tokens)):
        copies = PromptBatch.of(model, [case.prompt] * len(some))
        for row, word in enumerate(some):
            copies.ids[row, word] = mask
        for word, score in zip(some, term.scores(copies.logits()).tolist(), strict=True):
            effects[word] = (case.score - score) / len(word)
    return effects


def _filtered(case: Case, settings: PredictionSettings) -> list[Filtered]:
    """Each setting alone, by the functions that `tfm generate` samples with."""
    logits, ids = case.logits, [candidate.id for candidate in case.next]
    top_k = 3 if settings.top_k is None else settings.top_k
    top_p = 0.9 if settings.top_p is None else settings.top_p
    temperatures = [0.5, 2.0] if settings.temperature is None else [settings.temperature]
    variants = [
        ("temperature", t, keep_top_k(logits, 1) if t < COLDEST else (logits - logits.max()) / t)
        for t in temperatures
    ]
    variants.append(("top_k", top_k, keep_top_k(logits, top_k or len(logits))))
    variants.append(("top_p", top_p, keep_top_p(logits, top_p) if top_p < 1 else logits))
    return [
        Filtered(setting, value, x.softmax(dim=0)[ids].tolist(), int(x.isfinite().sum()))
        for setting, value, x in variants
    ]


def _listed(values: np.ndarray) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.tolist()]
