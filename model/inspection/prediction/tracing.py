"""Causal tracing: where a model recalls a fact (Meng et al. 2022).

1. Run the text, and keep every state. This is the clean run.
2. Add noise to the subject's embeddings, so that the answer is lost. This is the corrupted run.
3. Run that again, but with one state put back from the clean run. If the answer returns, that
   state carries the fact.

A state is the residual stream after one layer, at one token. One feed-forward network or attention
adds too little alone, so their outputs are restored in a window of neighbouring layers.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.inspection.forward import PromptBatch
from tfm.model.inspection.heads import count_layers, reading_stack
from tfm.model.inspection.prediction.answers import answer_probabilities
from tfm.model.inspection.prediction.averages import Averages, cases_of
from tfm.model.inspection.prediction.case import Case, Term
from tfm.model.inspection.prediction.patcher import Patch, Patcher
from tfm.model.inspection.prediction.tracing_facts import GROUPS, LAST_OF_SUBJECT, Fact, known_facts
from tfm.model.inspection.settings import PredictionSettings
from tfm.model.inspection.view import ViewInput
from tfm.model.storage.run import Model

POINTS = {"residual": "resid_post", "mlp": "feed_forward.output", "attention": "attention.output"}
# These three are the paper's.
WINDOW = 10 / 48  # the share of the layers that are restored together
NOISE = 3  # standard deviations of the token embeddings
SAMPLES = 10  # of noise; every probability is a mean over them

MANY_TOKENS = 20  # from here GPT-2 takes minutes on a laptop
# A map divides by the probability that the noise takes away, so that has to be more than chance.
LEAST_LOST, LEAST_SHARE_LOST = 0.01, 0.2
SITE_FROM = 0.2  # the share of the lost probability that a site has to bring back


@dataclass(frozen=True, eq=False)
class Trace:
    """The answer's probabilities for one fact."""

    fact: Fact
    corrupted: float
    maps: dict[str, np.ndarray]  # for each of POINTS: (layers, positions), with one state restored

    @property
    def clean(self) -> float:
        return self.fact.case.answer.probability

    def gains(self, kind: str) -> np.ndarray:
        """(layers, GROUPS): the rise over the corrupted run. NaN where a group has no token."""
        gains = np.full((len(self.maps[kind]), len(GROUPS)), np.nan)
        for column, positions in enumerate(self.fact.groups()):
            if positions:
                gains[:, column] = self.maps[kind][:, positions].mean(axis=1) - self.corrupted
        return gains


@dataclass(frozen=True, eq=False)
class Tracing:
    """One fact by its positions, or the mean of several by GROUPS of positions."""

    traces: list[Trace]
    unknown: list[Case]  # the facts that were left out
    window: int  # in layers

    @property
    def probabilities(self) -> Averages:
        return Averages.of([{"clean": x.clean, "corrupted": x.corrupted} for x in self.traces])

    @property
    def lost(self) -> float:
        return self.probabilities.mean["clean"] - self.probabilities.mean["corrupted"]

    @property
    def needs_the_subject(self) -> bool:
        return self.lost >= max(LEAST_LOST, LEAST_SHARE_LOST * self.probabilities.mean["clean"])

    @property
    def has_early_site(self) -> bool:
        """Over several facts: does the subject's last token hold them early, thanks to the MLPs?"""
        if not self.needs_the_subject:
            return False
        column = self.columns.index(LAST_OF_SUBJECT)
        stream, mlp, attention = (self.shares(kind)[:, column] for kind in POINTS)
        is_early = stream.argmax() < len(stream) / 2
        return bool(is_early and stream.max() >= SITE_FROM and mlp.max() > attention.max())

    @property
    def columns(self) -> list[str]:
        if len(self.traces) == 1:
            return self.traces[0].fact.case.prompt.text.labels
        return [group for group, used in zip(GROUPS, self._used_groups(), strict=True) if used]

    def gains(self, kind: str) -> np.ndarray:
        """(layers, columns): how far restoring a state raises the answer's probability."""
        if len(self.traces) == 1:
            return self.traces[0].maps[kind] - self.traces[0].corrupted
        return self._each_gain(kind).mean(axis=0).data

    def shares(self, kind: str) -> np.ndarray:
        """The gains, as shares of what the noise took away."""
        return self.gains(kind) / self.lost

    def spread(self, kind: str) -> np.ndarray:
        """The standard deviation of several facts' gains. NaN if only one fact has the group."""
        return self._each_gain(kind).std(axis=0, ddof=1).filled(np.nan)

    def data(self) -> dict[str, Any]:
        probabilities = self.probabilities
        data: dict[str, Any] = probabilities.mean | {
            kind: (probabilities.mean["corrupted"] + self.gains(kind)).tolist() for kind in POINTS
        }
        data |= {"columns": self.columns, "window": self.window, "samples": SAMPLES}
        data["unknown"] = [
            {"subject": case.subject, "answer": case.answer.data()} for case in self.unknown
        ]
        if len(self.traces) == 1:
            return {"tracing": data | {"subject": self.traces[0].fact.subject}}
        spreads = {kind: np.ma.masked_invalid(self.spread(kind)).tolist() for kind in POINTS}
        data |= {"facts": len(self.traces), "early_site": self.has_early_site}
        return {"tracing": data, "spread": {"tracing": probabilities.spread | spreads}}

    def _used_groups(self) -> list[bool]:
        return [any(x) for x in zip(*(trace.fact.groups() for trace in self.traces), strict=True)]

    def _each_gain(self, kind: str) -> np.ma.MaskedArray:
        each = np.array([trace.gains(kind) for trace in self.traces])
        return np.ma.masked_invalid(each[:, :, self._used_groups()])


def causal_tracing(given: ViewInput, settings: PredictionSettings) -> Tracing:
    facts, unknown = known_facts(cases_of(given, settings), settings.subject, given.notify)
    if (tokens := max(len(fact.traced) for fact in facts)) > MANY_TOKENS:
        given.notify(
            f"Each of {tokens:,} tokens is restored in every layer, so this may take long. Half "
            "the text takes a quarter of the time."
        )
    total = sum(len(fact.traced) * len(_terms_to_run(fact.case)) for fact in facts)
    done = itertools.count(1)

    def advance() -> None:
        given.progress("Restoring each token's states", next(done), total)

    traces = [_trace(fact, given.seed, advance) for fact in facts]
    return Tracing(traces, unknown, window_size(given.config))


def subject_noise(model: Model, tokens: int, seed: int) -> Tensor:
    """(SAMPLES, tokens, width). A seed gives the same noise on every device."""
    table, config = model.network.embedding.tokens.weight, model.config
    random = torch.Generator().manual_seed(seed % 2**64)
    noise = torch.randn(SAMPLES, tokens, config.width, generator=random).to(table.device)
    return noise * NOISE * table.std() * config.embedding_scale


def window_size(config: ModelConfig) -> int:
    return math.ceil(WINDOW * count_layers(config, reading_stack(config)))


def _trace(fact: Fact, seed: int, advance: Callable[[], None]) -> Trace:
    case, model = fact.case, fact.case.model
    noise, patches = subject_noise(model, len(fact.subject), seed), _restorations(model.config)
    corrupted = np.ones(SAMPLES)
    restored = np.ones((len(patches), len(case.prompt.text), SAMPLES))
    for term, tokens in _terms_to_run(case):
        columns = case.positions_in(term)
        patcher = _noisy_run(model, term, tokens, [columns[i] for i in fact.subject], noise)
        corrupted *= patcher.unpatched
        restored[:, : fact.traced.start] *= patcher.unpatched
        for position in fact.traced:
            here = [patch._replace(position=columns[position]) for patch in patches]
            restored[:, position] *= patcher.patched(here, columns[position])
            advance()
    maps = np.split(restored.mean(axis=-1), len(POINTS))
    return Trace(fact, float(corrupted.mean()), dict(zip(POINTS, maps, strict=True)))


def _restorations(config: ModelConfig) -> list[Patch]:
    """For each of POINTS in turn, a patch for each layer. They still lack their position."""
    stack, size = reading_stack(config), window_size(config)
    layers = count_layers(config, stack)
    # The stream that leaves one layer enters the next, so the pass can start there.
    patches = [Patch([f"{stack}.{layer}.resid_pre"], layer) for layer in range(1, layers)]
    patches.append(Patch([f"{stack}.{layers - 1}.resid_post"], layers - 1))
    for kind, layer in itertools.product(("mlp", "attention"), range(layers)):
        window = range(max(0, layer - size // 2), min(layers, layer - size // 2 + size))
        patches.append(Patch([f"{stack}.{i}.{POINTS[kind]}" for i in window], window.start))
    return patches


def _noisy_run(
    model: Model, term: Term, tokens: tuple[int, ...], subject: list[int], noise: Tensor
) -> Patcher:
    """Its score is the probability of all of `tokens`, for each sample of noise."""
    clean = PromptBatch.of(model, [term.prompt])

    def add_noise(embeddings: Tensor) -> Tensor:
        return embeddings.index_add(1, clean.ids.new_tensor(subject), noise)

    def probability(logits: Tensor) -> Tensor:
        return answer_probabilities(model, logits)[:, range(len(tokens)), tokens].prod(dim=1)

    points = {point for patch in _restorations(model.config) for point in patch.points}
    hooks = {f"{reading_stack(model.config)}.embedding.tokens": add_noise}
    return Patcher(clean, clean.repeated(SAMPLES), points, probability, hooks, len(tokens))


def _terms_to_run(case: Case) -> list[tuple[Term, tuple[int, ...]]]:
    """The prompts that the answer's probability needs, each with the tokens that it predicts.

    With a causal mask, the longest prompt predicts all of the answer's tokens in one pass.
    """
    terms = case.terms[: len(case.answer.ids)]
    if case.prompt.blank is None and case.model.config.causal_mask:
        return [(terms[-1], case.answer.ids)]
    return [(term, (term.token,)) for term in terms]
