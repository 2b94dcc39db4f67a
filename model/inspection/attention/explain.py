"""From a model, a text and the settings to an explanation. The command and the API both call it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from tfm.model.inference.chat import Message
from tfm.model.inspection.attention import weights
from tfm.model.inspection.attention.ablation import Ablation, ablate
from tfm.model.inspection.attention.embeddings import WordVectors, compare_words
from tfm.model.inspection.attention.history import History, head_history
from tfm.model.inspection.attention.patterns import differences
from tfm.model.inspection.attention.positions import PositionFacts, study_positions
from tfm.model.inspection.attention.scores import HeadScores, score_heads
from tfm.model.inspection.attention.settings import SAMPLE, Experiment, Focus, Subject, View
from tfm.model.inspection.attention.steps import Lesson, lesson
from tfm.model.inspection.attention.study import Study
from tfm.model.inspection.attention.weights import Maps, Overview, Ranking, WordAttention
from tfm.model.inspection.drawable import Drawable
from tfm.model.inspection.heads import Head
from tfm.model.inspection.passage import read_passage
from tfm.model.storage.loading import load_model
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore

TextOrChat = str | Sequence[Message]
Result = (
    Overview
    | Maps
    | WordAttention
    | Ranking
    | Lesson
    | HeadScores
    | PositionFacts
    | WordVectors
    | History
)
COMPUTE: dict[View, Callable[[Study, Focus], Result]] = {
    "overview": weights.overview,
    "map": weights.maps,
    "text": weights.word_attention,
    "steps": lesson,
    "heads": score_heads,
    "positions": lambda study, _: study.once("positions", lambda: study_positions(study.model)),
    "embeddings": compare_words,
    "history": head_history,
}


@dataclass(frozen=True)
class Comparison:
    other: "AttentionExplanation"  # the same view of the second text or model
    differences: dict[Head, float]  # the largest first
    cell_by_cell: bool  # False if the lengths differ, so that only patterns could be compared


@dataclass(frozen=True, repr=False)
class AttentionExplanation(Drawable):
    """`data` holds what --json prints, with numpy arrays for the matrices."""

    drawn_by: ClassVar[str] = "tfm.cli.views.attention.report:report"

    study: Study
    focus: Focus  # as it was asked for
    view: str
    result: Result | None  # None if only an ablation was asked for
    ablation: Ablation | None = None
    comparison: Comparison | None = None

    @cached_property
    def data(self) -> dict[str, Any]:
        """`heads` holds raw weights, whatever the view and the measure."""
        study, kind = self.study, self.study.kind(self.focus)
        record = study.record(kind, [] if self.view == "embeddings" else study.asked(self.focus))
        data = {
            "version": 1,
            "model": study.model.name,
            "view": self.view,
            "kind": kind,
            "queries": record.queries,
            "keys": record.keys,
            "generated": study.passage.generated,
            "segments": study.passage.segments,
            "sinks": record.sinks,
            "heads": {str(head): matrix for head, matrix in record.weights.items()},
        }
        for part in filter(None, (self.result, self.ablation)):
            data |= part.data()
        if self.comparison is not None:
            data["compared"] = self.comparison.other.data
            data["differences"] = {str(h): x for h, x in self.comparison.differences.items()}
        return data

    def __repr__(self) -> str:
        return f"<AttentionExplanation: the {self.view} view of {self.study.model.name}>"


def explain_attention(
    model: Model,
    text: TextOrChat | None,
    focus: Focus,
    subject: Subject,
    experiment: Experiment,
    notify: Notify = ignore,
) -> AttentionExplanation:
    study = begin_study(model, text, subject, experiment.seed, notify)
    if experiment.ablated:
        return with_ablation(study, focus, experiment.ablated)
    if not experiment.compares:
        return explain(study, focus)
    if experiment.compare_model is not None:
        model = load_model(experiment.compare_model, str(model.network.device), notify)
    if experiment.compare is not None:  # the target is the first text's translation
        text, subject = experiment.compare, dataclasses.replace(subject, target=None)
    return compared(study, begin_study(model, text, subject, experiment.seed, notify), focus)


def begin_study(
    model: Model, text: TextOrChat | None, subject: Subject, seed: int, notify: Notify
) -> Study:
    given, tell = (SAMPLE, ignore) if text is None else (text, notify)  # the sample may be cut
    passage = read_passage(model, given, notify=tell, **vars(subject))
    return Study(model, passage, seed, has_text=text is not None, notify=notify)


def view_of(study: Study, focus: Focus) -> View:
    """With no flag to go by: a translation's alignment, a blank's attention, or the overview."""
    if focus.implied_view is not None:
        return focus.implied_view
    if study.kind(focus) == "cross":
        return "map"
    return "text" if study.passage.text.blanks else "overview"


def explain(study: Study, focus: Focus) -> AttentionExplanation:
    view = view_of(study, focus)
    return AttentionExplanation(study, focus, view, COMPUTE[view](study, focus))


def with_ablation(study: Study, focus: Focus, off: Sequence[Head]) -> AttentionExplanation:
    """The ablation alone or, if a view was asked for, with that view of the intact model."""
    if focus.implied_view is None and focus.measure != "raw":
        raise UsageError("--measure does nothing to --ablate. Leave it out, or add a --view.")
    ablation = ablate(study.model, study.passage, study.kind(focus), off, study.seed)
    if focus.implied_view is None:
        return AttentionExplanation(study, focus, "ablation", None, ablation)
    return dataclasses.replace(explain(study, focus), ablation=ablation)


def compared(first: Study, second: Study, focus: Focus) -> AttentionExplanation:
    """The same view of the same heads in both. Left to itself, of the head that differs most."""
    kind, asked = first.kind(focus), first.asked(focus)
    if second.kind(focus) != kind:
        raise UsageError("These models have different kinds of attention. Compare two of a kind.")
    records = first.record(kind, asked), second.record(kind, asked)
    moved = dict(sorted(differences(*records).items(), key=lambda item: -item[1]))
    shown = focus
    if focus.implied_view is None:
        shown = dataclasses.replace(focus, view="map", head=[str(next(iter(moved)))])
    elif not asked and focus.measure != "rollout" and focus.implied_view in ("map", "text"):
        chosen = leading_heads(explain(first, focus).result)
        shown = dataclasses.replace(focus, head=[str(head) for head in chosen] or None)
    one = explain(first, shown)
    try:
        other = dataclasses.replace(explain(second, shown), focus=focus)
    except UsageError as error:  # the first had the word or the head, so say which lacks it
        raise UsageError(f"In the second of the two compared: {error}") from None
    cell_by_cell = records[0].allowed.shape == records[1].allowed.shape
    return dataclasses.replace(one, focus=focus, comparison=Comparison(other, moved, cell_by_cell))


def leading_heads(result: Result | None) -> list[Head]:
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
