"""Activation patching: run the comparison, but copy in one activation from the text.

If that brings the text's answer back, the activation carries what the two texts differ in. Each
result is the rise of the score, as a share of the gap between the two texts' scores.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tfm.model.inspection.forward import PromptBatch, is_causal
from tfm.model.inspection.heads import attention_layers, count_layers, head_names, reading_stack
from tfm.model.inspection.prediction.averages import Averages, cases_of, mean_and_spread
from tfm.model.inspection.prediction.case import Case, Term, first_difference
from tfm.model.inspection.prediction.patcher import Patch, Patcher
from tfm.model.inspection.settings import PredictionSettings
from tfm.model.inspection.view import Progress, ViewInput, merged, no_progress
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError

SMALLEST_GAP = 1e-3  # in logits; shares of less would be mostly float32 rounding
MANY_TOKENS = 100  # from here GPT-2 takes a minute on a laptop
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


class TermPatches:
    """The changes of one term's score, in logits, when its comparison is patched."""

    def __init__(self, model: Model, term: Term) -> None:
        assert term.compare is not None
        self.stack, self.layers = reading_stack(model.config), attention_layers(model.config)
        depth = count_layers(model.config, self.stack)
        self.streams = [f"{self.stack}.{layer}.resid_pre" for layer in range(depth)]
        self.start = first_difference(term.prompt, term.compare) if is_causal(model.config) else 0
        text, compare = (PromptBatch.of(model, [x]) for x in (term.prompt, term.compare))
        points = self.streams + [layer.point("mixed") for layer in self.layers]
        self.patcher = Patcher(text, compare, points, lambda logits: term.scores(logits[:, -1]))

    def heads(self) -> np.ndarray:
        patches = []
        for layer in self.layers:  # a translator's decoder comes after all of its encoder
            first = layer.layer if layer.kind == self.stack else len(self.streams)
            patches += [Patch([layer.point("mixed")], first, i) for i in range(len(layer.heads))]
        return self._changes(patches, self.start)

    def residual(self, position: int) -> np.ndarray:
        """For each layer."""
        if position < self.start:  # both texts have the same value there
            return np.zeros(len(self.streams))
        patches = [Patch([x], layer, position=position) for layer, x in enumerate(self.streams)]
        return self._changes(patches, position)

    def _changes(self, patches: list[Patch], first_position: int) -> np.ndarray:
        return self.patcher.patched(patches, first_position)[:, 0] - self.patcher.unpatched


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
    terms = [(TermPatches(case.model, term), case.positions_in(term)) for term in case.terms]
    length, names = len(case.prompt.text), head_names(case.model.config)
    if alone and (tokens := length - terms[0][0].start) > MANY_TOKENS:
        given.notify(
            f"Each of {tokens:,} tokens is patched in every layer, so this may take long. Half "
            "the text takes a quarter of the time."
        )
    progress: Progress = given.progress if alone else no_progress
    progress("Patching the heads, then each token", 0, length + 1)
    heads, residual = np.sum([patches.heads() for patches, _ in terms], axis=0), []
    for i in range(length):
        progress("Patching the heads, then each token", i + 1, length + 1)
        residual.append(sum(patches.residual(positions[i]) for patches, positions in terms))
    # The gap is taken without its sign, so that a positive share always raises the answer.
    gap = abs(case.score - case.compare_score)
    return dict(zip(names, (heads / gap).tolist(), strict=True)), np.array(residual).T / gap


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
