"""Activation patching: run the comparison, but copy in one activation from the text.

If that brings the text's answer back, the activation carries what the two texts differ in. Each
result is the rise of the score, as a share of the gap between the two texts' scores.

Many patches run side by side, one in each row of a batch, and a pass starts at the patched layer,
since nothing before it changes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from tfm.model.inspection.forward import (
    Activations,
    PromptBatch,
    in_passes,
    recording,
    with_shared_prefix,
)
from tfm.model.inspection.heads import attention_layers, count_layers, head_names, reading_stack
from tfm.model.inspection.prediction.averages import Averages, cases_of, mean_and_spread
from tfm.model.inspection.prediction.case import Case, Term
from tfm.model.inspection.prediction.settings import PredictionSettings
from tfm.model.inspection.view import Progress, ViewInput, merged, no_progress
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError

SMALLEST_GAP = 1e-3  # in logits; shares of less would be mostly float32 rounding
MANY_TOKENS = 100  # from here GPT-2 needs over a thousand passes
# The columns of the residual map, for prompts whose positions do not line up.
GROUPS = ("changed", "others", "prediction")


@dataclass(frozen=True, eq=False)
class Patching:
    cases: list[Case]
    shares: Averages  # of each head, whose output is patched at every position
    residual: np.ndarray  # (layers, columns): the stream as it enters each block
    residual_spread: np.ndarray | None
    by_position: bool  # the columns are the text's positions; or else they are GROUPS

    @property
    def heads(self) -> dict[str, float]:
        return self.shares.mean

    @property
    def compare_score(self) -> float:
        return float(np.mean([case.compare_score for case in self.cases]))

    def data(self) -> dict[str, Any]:
        scores = Averages.of([{"compare_logit_difference": x.compare_score} for x in self.cases])
        residual: dict[str, Any] = {"residual": self.residual.tolist()}
        if self.residual_spread is not None:
            residual["spread"] = {"residual": self.residual_spread.tolist()}
        if not self.by_position:
            residual["residual_columns"] = list(GROUPS)
        return merged(scores.data(), self.shares.data("patching"), residual)


def activation_patching(given: ViewInput, settings: PredictionSettings) -> Patching:
    cases = cases_of(given, settings)
    if any(case.compare is None for case in cases):
        raise UsageError("Patching needs a second text. Give one with --compare.")
    return given.once(("patching", *cases), lambda: _patch_all(given, cases))


def check_gap(gap: float) -> None:
    if abs(gap) < SMALLEST_GAP:
        raise UsageError(
            "The answer scores the same on the text and on the comparison, so there is no "
            "difference to explain. Compare with a text that changes the answer."
        )


def reversed_gap(where: str) -> str:
    """The notice for a comparison that is better for the answer than the text is."""
    return (
        f"The answer scores higher on the comparison than on the text{where}, so the text holds "
        "nothing to restore. Swap the two texts, or choose another --answer or --versus."
    )


class Patcher:
    """The activations of both texts for one term, recorded once, and the patches that mix them.

    Its results are changes of the term's score, in logits.
    """

    def __init__(self, model: Model, term: Term) -> None:
        assert term.compare is not None
        self.config, self.term, stack = model.config, term, reading_stack(model.config)
        self.streams = [f"{stack}.{i}.resid_pre" for i in range(count_layers(self.config, stack))]
        batches = (PromptBatch.of(model, [x]) for x in (term.prompt, term.compare))
        text, self.compare = with_shared_prefix(*batches)
        outputs = [layer.point("mixed") for layer in attention_layers(self.config)]
        self.from_text, self.from_compare = text.record(self.streams + outputs), Activations()
        logits = self.compare.logits(recording(self.streams, self.from_compare))
        self.compare_score = float(term.scores(logits))

    def heads(self, progress: Progress = no_progress) -> np.ndarray:
        changes, layers = list[float](), attention_layers(self.config)
        for layer in layers:
            for change in self._patched(layer.point("mixed"), layer.layer, range(len(layer.heads))):
                changes.append(change)
                progress("Patching heads", len(changes), len(layers) * len(layer.heads))
        return np.array(changes)

    def residual(self, positions: list[int], progress: Progress = no_progress) -> np.ndarray:
        """(layers, these positions of the text)"""
        skipped, wanted = self.compare.skipped, []
        for point in self.streams:  # where both texts have the same value, a patch changes nothing
            differs = (self.from_text[point] != self.from_compare[point]).any(dim=-1)[0].tolist()
            wanted.append([i for i in positions if i >= skipped and differs[i - skipped]])
        changes, done = np.zeros((len(self.streams), len(self.term.prompt.text))), 0
        for layer, point in enumerate(self.streams):
            found = self._patched(point, layer, [i - skipped for i in wanted[layer]])
            for position, change in zip(wanted[layer], found, strict=True):
                changes[layer, position], done = change, done + 1
                progress("Patching the residual stream", done, sum(map(len, wanted)))
        return changes[:, positions]

    def _patched(self, point: str, layer: int, slots: Sequence[int]) -> Iterator[float]:
        """A slot of the value at `point` is a head or a position."""
        for some in in_passes(slots, self.config, self.compare.tokens_run):
            start = None
            if self.config.architecture != "encoder-decoder":
                start = layer, self.from_compare[self.streams[layer]].expand(len(some), -1, -1)
            hooks = {point: partial(_patch, source=self.from_text[point], slots=some)}
            logits = self.compare.repeated(len(some)).logits(hooks, start)
            yield from (self.term.scores(logits) - self.compare_score).tolist()


def _patch(value: Tensor, source: Tensor, slots: list[int]) -> Tensor:
    """Row i takes `slots[i]`, along the second axis, from `source`."""
    value = value.clone()
    value[range(len(slots)), slots] = source[0, slots]
    return value


def _patch_all(given: ViewInput, all_cases: list[Case]) -> Patching:
    gaps = [case.score - case.compare_score for case in all_cases]
    check_gap(max(map(abs, gaps)))
    cases = [case for case, gap in zip(all_cases, gaps, strict=True) if abs(gap) >= SMALLEST_GAP]
    if len(cases) < len(gaps):
        given.notify(
            f"Skipped {len(gaps) - len(cases)} of {len(gaps)} prompts, in which the answer scores "
            "the same on the text and on the comparison."
        )
    if count := sum(gap <= -SMALLEST_GAP for gap in gaps):
        given.notify(reversed_gap(f" in {count} of {len(gaps)} prompts" if len(gaps) > 1 else ""))
    each = [_patch_case(given, x, len(cases) == 1) for x in given.counted("Patching", cases)]
    heads, maps = [x[0] for x in each], [x[1] for x in each]
    by_position = len({(len(x.prompt.text), *_changed(x)) for x in cases}) == 1
    if not by_position:
        maps = [_grouped(case, x) for case, x in zip(cases, maps, strict=True)]
    residual, spread = mean_and_spread(maps)
    return Patching(cases, Averages.of(heads), residual, spread, by_position)


def _patch_case(given: ViewInput, case: Case, alone: bool) -> tuple[dict[str, float], np.ndarray]:
    """The shares of the heads, and of the residual stream."""
    patchers = [Patcher(case.model, term) for term in case.terms]
    if alone and (tokens := patchers[0].compare.tokens_run) > MANY_TOKENS:
        given.notify(
            f"Each of up to {tokens:,} tokens is patched in every layer, a pass at a time, so this "
            "may take long. Half the text takes a quarter of the time."
        )
    # The gap is taken without its sign, so that a positive share always raises the answer.
    gap, progress = abs(case.score - case.compare_score), given.progress if alone else no_progress
    heads = np.sum([x.heads(progress) for x in patchers], axis=0) / gap
    residual = np.sum([x.residual(case.positions_in(x.term), progress) for x in patchers], axis=0)
    names = head_names(case.model.config)
    return dict(zip(names, heads.tolist(), strict=True)), residual / gap


def _changed(case: Case) -> list[int]:
    assert case.compare is not None
    return np.flatnonzero(np.array(case.prompt.text.ids) != case.compare.text.ids).tolist()


def _grouped(case: Case, residual: np.ndarray) -> np.ndarray:
    """Each of GROUPS is the sum over its positions. A translator predicts at none of them."""
    groups = np.full(len(case.prompt.text), GROUPS.index("others"))
    if case.prompt.target is None:
        groups[case.prompt.place] = GROUPS.index("prediction")
    groups[_changed(case)] = GROUPS.index("changed")
    return np.stack([residual[:, groups == i].sum(axis=1) for i in range(len(GROUPS))], axis=1)
