"""The way in to both explain commands, for the command line and the API alike."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any, Generic

import numpy as np

from tfm.model.inspection.attention.history import History
from tfm.model.inspection.attention.patterns import differences
from tfm.model.inspection.attention.record import raw_weights
from tfm.model.inspection.attention.weights import Maps, Overview, WordAttention
from tfm.model.inspection.heads import Head, Kind, find_head
from tfm.model.inspection.prediction.answers import Candidate
from tfm.model.inspection.prediction.attribution import direct_attribution
from tfm.model.inspection.prediction.averages import Averages, cases_of, measure_each
from tfm.model.inspection.prediction.case import Case
from tfm.model.inspection.prediction.circuit import Circuit, check_pairs, find_circuit
from tfm.model.inspection.prediction.lens import Lens, logit_lens
from tfm.model.inspection.prediction.next_token import surprise
from tfm.model.inspection.prediction.patching import Patching, activation_patching
from tfm.model.inspection.rows import Records, Row, read_rows, require_comparisons
from tfm.model.inspection.settings import AttentionSettings, PredictionSettings, check_text
from tfm.model.inspection.view import Result, Settings, ViewInput, Views, find_view, merged
from tfm.model.storage.loading import load_model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Generic[Settings]):
    """One view of one input. Each command's subclass adds what all of its views share."""

    given: ViewInput
    settings: Settings  # as they were asked for
    view: str
    results: dict[str, Any]  # by view; there are two if --ablate is added to a view

    @property
    def result(self) -> Any:
        return self.results[self.view]

    @cached_property
    def data(self) -> dict[str, Any]:
        """What --json prints. It may hold numpy arrays."""
        data = {"version": 1, "model": self.given.model.name, "view": self.view}
        return merged(data, self._shared_data(), *(x.data() for x in self.results.values()))

    def _shared_data(self) -> dict[str, Any]:
        return {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: the {self.view} view of {self.given.model.name}>"


@dataclass(frozen=True)
class Comparison:
    other: "AttentionExplanation"  # the same view of the second text or model
    differences: dict[Head, float]  # the largest first
    cell_by_cell: bool  # False if the lengths differ, so that only patterns could be compared


@dataclass(frozen=True, eq=False, repr=False)
class AttentionExplanation(Explanation[AttentionSettings]):
    comparison: Comparison | None = None

    @property
    def kind(self) -> Kind:
        return self.settings.kind_in(self.given.config)

    def _shared_data(self) -> dict[str, Any]:
        """`heads` holds raw weights, whatever the view and the measure."""
        given = self.given
        heads = [] if self.view == "embeddings" else self.settings.heads_in(given.config)
        record = raw_weights(given, self.kind, heads)
        data: dict[str, Any] = {
            "kind": self.kind,
            "queries": record.queries,
            "keys": record.keys,
            "generated": given.prompt.generated,
            "segments": given.prompt.segments,
            "sinks": record.sinks,
            "heads": {str(head): matrix for head, matrix in record.weights.items()},
        }
        if self.comparison is not None:
            data["compared"] = self.comparison.other.data
            data["differences"] = {str(h): x for h, x in self.comparison.differences.items()}
        return data


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Explanation[PredictionSettings]):
    """Besides the view that is drawn, it computes any of the others when a program asks."""

    @property
    def has_prompts(self) -> bool:
        return self.given.text is not None or bool(self.given.rows)

    @property
    def cases(self) -> list[Case]:
        if not self.has_prompts:
            raise UsageError(f"The {self.view} view has no text, and so it has no answer.")
        return cases_of(self.given, self.settings)

    @property
    def case(self) -> Case:
        """The text's or, with a file of prompts, the first row's."""
        return self.cases[0]

    @property
    def answer(self) -> Candidate:
        return self.case.answer

    @property
    def versus(self) -> Candidate | None:
        return self.case.versus

    @property
    def next(self) -> list[Candidate]:
        return self.case.next

    @property
    def logit_difference(self) -> float:
        """The answer's logit less that of `versus` or, without one, less the mean logit."""
        return float(np.mean([case.score for case in self.cases]))

    @property
    def surprise(self) -> np.ndarray:
        return measure_each(self.given, [self.case], surprise)[0]

    @property
    def lens(self) -> Lens:
        return self.given.compute(logit_lens, self.settings)

    @property
    def attribution(self) -> dict[str, float]:
        return self.given.compute(direct_attribution, self.settings).parts.mean

    @property
    def patching(self) -> Patching:
        return self.given.compute(activation_patching, self.settings)

    @property
    def circuit(self) -> Circuit:
        return self.given.compute(find_circuit, self.settings)

    def to_dict(self) -> dict[str, Any]:
        """What --json prints, as plain Python values."""
        return _without_arrays(self.data)

    def _shared_data(self) -> dict[str, Any]:
        if not self.has_prompts:
            return {}
        prompt, cases = self.case.prompt, self.cases
        data: dict[str, Any] = {"tokens": prompt.tokens.labels, "position": prompt.place}
        if prompt.target is not None:
            data["source"] = prompt.text.labels
        data |= {"next": [x.data() for x in self.next], "answer": self.answer.data()}
        if self.versus is not None:
            data["versus"] = self.versus.data()
        scores = [
            {"logit_difference": case.score, "answer_probability": case.answer.probability}
            for case in cases
        ]
        return data | {"prompts": len(cases)} | Averages.of(scores).data()


def explain_attention(
    given: ViewInput, settings: AttentionSettings, views: Views
) -> AttentionExplanation:
    if not settings.compares:
        return _explain(given, settings, views)
    other = dataclasses.replace(given, results={})
    if settings.compare_model is not None:
        device = str(given.model.network.device)
        other.model = load_model(settings.compare_model, device, given.notify)
    if settings.compare is not None:  # the target belongs to the first text
        other.text = settings.compare
        other.text_settings = dataclasses.replace(given.text_settings, target=None)
    return _compared(given, other, settings, views)


def _explain(given: ViewInput, settings: AttentionSettings, views: Views) -> AttentionExplanation:
    """A view that is asked for together with --ablate shows the intact model."""
    view = settings.implied_view or _default_view(given, settings)
    names = dict.fromkeys([view, "ablation"] if settings.ablate else [view])
    results = {name: given.compute(find_view(views, name).compute, settings) for name in names}
    return AttentionExplanation(given, settings, view, results)


def _default_view(given: ViewInput, settings: AttentionSettings) -> str:
    if settings.ablate:
        return "ablation"
    if settings.kind_in(given.config) == "cross":
        return "map"  # the translation's alignment
    return "text" if given.prompt.text.blanks else "overview"


def _compared(
    first: ViewInput, second: ViewInput, settings: AttentionSettings, views: Views
) -> AttentionExplanation:
    """The same view of the same heads in both. By default, of the head that differs most."""
    kind, asked = settings.kind_in(first.config), settings.heads_in(first.config)
    if settings.kind_in(second.config) != kind:
        raise UsageError("These models have different kinds of attention. Compare two of a kind.")
    records = raw_weights(first, kind, asked), raw_weights(second, kind, asked)
    moved = dict(sorted(differences(*records).items(), key=lambda item: -item[1]))
    shown = settings
    if settings.implied_view is None:
        shown = dataclasses.replace(settings, view="map", head=[str(next(iter(moved)))])
    elif not asked and settings.measure != "rollout" and settings.implied_view in ("map", "text"):
        chosen = leading_heads(_explain(first, settings, views).result)
        shown = dataclasses.replace(settings, head=[str(head) for head in chosen] or None)
    one = _explain(first, shown, views)
    try:
        other = dataclasses.replace(_explain(second, shown, views), settings=settings)
    except UsageError as error:  # the first had the word or the head, so say which lacks it
        raise UsageError(f"In the second of the two compared: {error}") from None
    comparison = Comparison(other, moved, records[0].allowed.shape == records[1].allowed.shape)
    return dataclasses.replace(one, settings=settings, comparison=comparison)


def leading_heads(result: Result) -> list[Head]:
    """The heads that a view puts first, if it is about single heads."""
    match result:
        case Overview():
            return [x.head for x in result.findings] or [link.head for link in result.links]
        case Maps():
            return result.labelled
        case WordAttention():
            return result.heads
        case History():
            return [result.head]
    return []


def read_prompts(
    text: str | None,
    records: Records | None,
    settings: PredictionSettings,
    views: Views,
    notify: Notify,
) -> tuple[list[Row], PredictionSettings]:
    """The rows of --input and the settings that suit them, after each check that needs no model."""
    view = settings.implied_view or "overview"
    if not find_view(views, view).reads_prompts:
        if text is not None:
            raise UsageError(f"The {view} view reads --input, not a TEXT. Leave the text out.")
        if not isinstance(records, str | PathLike | None):
            raise UsageError("Give `input` as the path of a text file or a folder.")
        return [], settings
    rows: Sequence[Row] = [] if records is None else read_rows(records, settings.encoding, notify)
    has_only_prompts = text is None and rows and not any(row.compare for row in rows)
    if view == "circuit" and settings.view is None and has_only_prompts:
        view, settings = "overview", dataclasses.replace(settings, view="overview")
    if view == "circuit":
        check_pairs(rows)
    if text is not None:
        check_text(text)
        if view == "patching" and settings.compare is None:
            raise UsageError(
                "Patching needs a second text. Add --compare with the same text, but for the "
                "word that decides the answer."
            )
        if rows and view != "circuit":
            notify(f"The {view} view explains TEXT. To average over --input, leave the text out.")
    elif not rows:
        raise UsageError('There is no text. Give one in quotes, as in "The capital of France is".')
    elif settings.answer or settings.versus or settings.compare or settings.subject:
        raise UsageError(
            "--answer, --versus, --compare and --subject belong to a TEXT. With --input alone, "
            "each row gives its own, so leave them out."
        )
    elif view == "patching":
        require_comparisons(rows)
    return list(rows), settings


def explain_prediction(given: ViewInput, settings: PredictionSettings, views: Views) -> Prediction:
    if settings.head is not None:
        find_head(given.model.config, settings.head)
    name = settings.implied_view or "overview"
    view = find_view(views, name)
    if not view.reads_prompts and (given.text is not None or given.rows):
        raise UsageError(f"The {name} view has no text. Run it on its own, with --view {name}.")
    return Prediction(given, settings, name, {name: given.compute(view.compute, settings)})


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_without_arrays(x) for x in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
