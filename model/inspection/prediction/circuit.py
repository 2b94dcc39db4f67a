"""Find a circuit: the few heads that do a task when every other head is patched away.

A head is patched away by giving it the output that it has on the comparison. A set's faithfulness
is the share of the score's difference between text and comparison that the set keeps.

1. Rank every head by integrated gradients (Hanna et al. 2024), which takes a few passes.
2. Take heads in that order, by the size of their effect and whatever its sign, until real
   patching shows a faithfulness near 1. Leaving out the heads that work against the answer would
   give more than 1, which is as unlike the model as less.
3. Patch away each of those heads in turn, and drop the ones that are not missed. If a long tail
   of weak heads stays only to offset a few minor heads of the other sign, drop both.
4. Measure faithfulness on prompts that steps 1 to 3 never saw, beside random sets of heads.
"""

import math
import random
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.hooks import Hooks
from tfm.model.inspection.forward import (
    Activations,
    PromptBatch,
    in_passes,
    recording,
    with_shared_prefix,
)
from tfm.model.inspection.heads import attention_layers, head_names, reading_stack
from tfm.model.inspection.prediction.averages import row_cases
from tfm.model.inspection.prediction.case import Case, row_scores
from tfm.model.inspection.prediction.patching import check_gap, reversed_gap
from tfm.model.inspection.prediction.replacements import HeadReplacements
from tfm.model.inspection.prediction.roles import Role, find_roles
from tfm.model.inspection.rows import Row, require_comparisons
from tfm.model.inspection.settings import PredictionSettings
from tfm.model.inspection.view import Progress, ViewInput
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError

FEWEST_PAIRS = 3  # two to search with, and one to test on
HELD_OUT = 1 / 3
GRADIENT_STEPS = 5  # as in Hanna et al. (2024), who gained little from more
NEAR = 0.1  # how far from 1 a faithfulness may be; less would give larger circuits
DRIFT = 0.05  # how far from 1 dropping weak heads may take it; unseen prompts need the margin
MISSED = 0.02  # the least change in faithfulness that earns a place; less keeps a tail of noise
MAJOR = 0.5  # of the strongest effect; such a head stays, even if weak heads offset it
GROWTH = 1.2  # from one size of circuit that is tried to the next
RANDOM_SETS = 5


@dataclass(frozen=True)
class Member:
    head: str
    effect: float  # the faithfulness that the circuit loses without it, on the search's prompts
    role: Role


@dataclass(frozen=True)
class Circuit:
    members: list[Member]  # in the order in which they run
    faithfulness: float  # this and the next two are measured on the held-out prompts
    random_faithfulness: float  # the mean of random sets of as many heads
    empty_faithfulness: float  # with no head: above 0 if the embeddings alone carry the difference
    search_faithfulness: float
    searched: list[Case]
    held_out: list[Case]

    @property
    def config(self) -> ModelConfig:
        return self.searched[0].model.config

    @property
    def heads(self) -> list[str]:
        return [member.head for member in self.members]

    def data(self) -> dict[str, Any]:
        return {"circuit": self.to_dict()}

    def to_dict(self) -> dict[str, Any]:
        return {
            "heads": self.heads,
            "faithfulness": self.faithfulness,
            "random_faithfulness": self.random_faithfulness,
            "empty_faithfulness": self.empty_faithfulness,
            "search_faithfulness": self.search_faithfulness,
            "roles": {member.head: member.role.name for member in self.members},
            "effects": {member.head: member.effect for member in self.members},
            "prompts": {"searched": len(self.searched), "held_out": len(self.held_out)},
        }


class PromptPairs:
    """Prompt pairs in batches, with each head's output on the comparisons ready to patch in."""

    def __init__(self, model: Model, cases: Sequence[Case]) -> None:
        self.batches: list[HeadReplacements] = []
        self.changed: list[Tensor] = []  # for each batch, where text and comparison differ
        self.embeddings: list[Tensor] = []  # of the comparisons
        self.embedded = f"{reading_stack(model.config)}.embedding.output"
        layers, compare_total = attention_layers(model.config), 0.0
        points = [self.embedded, *(layer.point("mixed") for layer in layers)]
        terms = [term for case in cases for term in case.terms]
        terms.sort(key=lambda term: len(term.prompt.text))  # which saves padding
        for some in in_passes(terms, model.config, len(terms[-1].prompt.text)):
            text, compare = with_shared_prefix(
                PromptBatch.of(model, [term.prompt for term in some]),
                PromptBatch.of(model, [term.compare for term in some if term.compare]),
            )
            seen = Activations()
            compare_total += float(row_scores(some, compare.logits(recording(points, seen))).sum())
            outputs = {layer: seen[layer.point("mixed")] for layer in layers}
            self.batches.append(HeadReplacements(text, some, outputs))
            self.embeddings.append(seen[self.embedded])
            self.changed.append(text.text != compare.text)
        self.count = len(cases)
        self.measured: dict[frozenset[str], float] = {}
        self.text_score = statistics.fmean(case.score for case in cases)
        self.compare_score = compare_total / self.count
        check_gap(self.text_score - self.compare_score)

    def faithfulness(self, heads: Collection[str]) -> float:
        if (key := frozenset(heads)) not in self.measured:
            self.measured[key] = sum(batch.score_keeping(key) for batch in self.batches)
        score = self.measured[key] / self.count
        return (score - self.compare_score) / (self.text_score - self.compare_score)


def check_pairs(rows: Sequence[Row]) -> None:
    if not rows:
        raise UsageError(
            "A circuit is found from many prompts. Add --input FILE: a table or JSON Lines "
            "with the columns text, answer, versus and compare."
        )
    require_comparisons(rows)


def find_circuit(given: ViewInput, settings: PredictionSettings) -> Circuit:
    check_pairs(given.rows)
    return given.once("circuit", lambda: _search(given))


def _search(given: ViewInput) -> Circuit:
    model, progress = given.fast_model, given.progress
    chance, everyone = random.Random(given.seed), head_names(model.config)
    searched, held_out = _split(row_cases(given), chance)
    pairs = PromptPairs(model, searched)
    if is_reversed := pairs.text_score < pairs.compare_score:
        given.notify(reversed_gap(", on average"))
    effects = _integrated_gradients(pairs, progress)
    ranked = sorted(everyone, key=lambda head: -abs(sum(float(x[head].sum()) for x in effects)))
    kept = _prune(pairs, _grow(pairs, ranked, progress), progress)
    helps = {head: (effect > 0) != is_reversed for head, effect in kept.items()}
    roles = find_roles(pairs.batches, pairs.changed, effects, helps)

    test = PromptPairs(model, held_out)
    sets = [list(kept), [], *(chance.sample(everyone, len(kept)) for _ in range(RANDOM_SETS))]
    measured = [test.faithfulness(x) for x in given.counted("Testing on unseen prompts", sets)]
    return Circuit(
        members=[Member(head, kept[head], roles[head]) for head in everyone if head in kept],
        faithfulness=measured[0],
        empty_faithfulness=measured[1],
        random_faithfulness=statistics.fmean(measured[2:]),
        search_faithfulness=pairs.faithfulness(kept),
        searched=searched,
        held_out=held_out,
    )


def _split(cases: Sequence[Case], chance: random.Random) -> tuple[list[Case], list[Case]]:
    """A prompt that is repeated, or is another's comparison, stays on one side with it."""
    groups: dict[frozenset[tuple[int, ...]], list[Case]] = {}
    texts = {tuple(case.prompt.text.ids) for case in cases}
    for case in cases:
        both = [tuple(prompt.text.ids) for prompt in (case.prompt, case.compare) if prompt]
        key, group = frozenset(texts.intersection(both)), [case]
        for other in [other for other in groups if other & key]:
            key, group = key | other, groups.pop(other) + group
        groups[key] = group
    if len(groups) < FEWEST_PAIRS:
        raise UsageError(
            f"A circuit needs at least {FEWEST_PAIRS} different prompt pairs, since some are held "
            f"out to test it, and there are {len(groups)}. Add more; 30 to 60 work well."
        )
    shuffled = chance.sample(list(groups.values()), len(groups))
    held = round(len(shuffled) * HELD_OUT)
    return [c for g in shuffled[held:] for c in g], [c for g in shuffled[:held] for c in g]


def _integrated_gradients(pairs: PromptPairs, progress: Progress) -> list[dict[str, Tensor]]:
    """For each batch, each head's estimated effect by prompt and position, up to one factor.

    One gradient misses heads whose effect has saturated, so gradients are taken at even steps on
    the straight line from the comparison's embeddings to the text's.
    """

    def passes(number: int) -> Iterator[Hooks]:
        for step in range(GRADIENT_STEPS):
            done = number * GRADIENT_STEPS + step
            progress("Ranking heads by gradient", done, len(pairs.batches) * GRADIENT_STEPS)
            start, along = pairs.embeddings[number], (step + 0.5) / GRADIENT_STEPS
            yield {pairs.embedded: partial(torch.lerp, start, weight=along)}

    return [batch.estimated_effects(passes(number)) for number, batch in enumerate(pairs.batches)]


def _grow(pairs: PromptPairs, ranked: list[str], progress: Progress) -> list[str]:
    """The first size that is near 1, where the next is too: one alone may only be passing by."""
    sizes = [1]
    while sizes[-1] < len(ranked):
        sizes.append(min(len(ranked), math.ceil(sizes[-1] * GROWTH)))
    was_near = False
    for done, size in enumerate(sizes):
        progress("Growing the circuit", done, len(sizes))
        is_near = abs(pairs.faithfulness(ranked[:size]) - 1) <= NEAR
        if is_near and was_near:
            return ranked[:size]
        was_near = is_near
    return ranked


def _prune(pairs: PromptPairs, ranked: list[str], progress: Progress) -> dict[str, float]:
    """The heads that are missed, each with the faithfulness that is lost without it."""
    kept = _drop_weak(
        pairs, dict.fromkeys(ranked, 0.0), partial(progress, "Confirming by patching")
    )
    # Whether a weak head can go depends on which others have gone, so each gets a second turn.
    kept = _drop_weak(pairs, kept, partial(progress, "Patching the weak heads again"))
    if offset := _offset_by_weak_heads(kept, pairs.faithfulness(kept)):
        rest = {head: 0.0 for head in kept if head not in offset}
        smaller = _drop_weak(pairs, rest, partial(progress, "Dropping heads that cancel out"))
        if abs(pairs.faithfulness(smaller) - 1) <= NEAR:
            return smaller
    return kept


def _drop_weak(
    pairs: PromptPairs, effects: dict[str, float], progress: Callable[[int, int], None]
) -> dict[str, float]:
    """Patch away each weak head, from the last. It goes if the faithfulness stays near 1."""
    kept, faithfulness = dict(effects), pairs.faithfulness(effects)
    weak = [head for head in reversed(kept) if abs(kept[head]) < MISSED]
    for done, head in enumerate(weak):
        progress(done, len(weak))
        without = pairs.faithfulness(kept.keys() - {head})
        kept[head] = faithfulness - without
        stays_near = abs(without - 1) <= max(DRIFT, abs(faithfulness - 1))
        if abs(kept[head]) < MISSED and stays_near and len(kept) > 1:
            faithfulness = without
            del kept[head]
    return kept


def _offset_by_weak_heads(effects: dict[str, float], faithfulness: float) -> list[str]:
    """Minor heads that pull against a long tail of weak ones, so that both can go together."""
    gap = faithfulness - sum(x for x in effects.values() if abs(x) < MISSED) - 1  # with no tail
    if abs(gap) <= NEAR:
        return []
    offset, major = [], MAJOR * max(map(abs, effects.values()))
    for head, effect in sorted(effects.items(), key=lambda item: abs(item[1])):
        if MISSED <= abs(effect) < major and abs(gap) > max(DRIFT, abs(gap - effect)):
            offset.append(head)
            gap -= effect
    return offset
