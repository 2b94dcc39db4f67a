"""The command that is suggested under a view, so that one view leads a newcomer to the next."""

import dataclasses
from typing import Any

from tfm.cli.views.report import NEXT
from tfm.model.inspection.attention.history import History
from tfm.model.inspection.attention.scores import HeadScores
from tfm.model.inspection.attention.steps import Lesson
from tfm.model.inspection.attention.weights import (
    Maps,
    Overview,
    Ranking,
    overview_of,
)
from tfm.model.inspection.explanation import (
    AttentionExplanation,
    Explanation,
    Prediction,
    leading_heads,
)
from tfm.model.inspection.prediction.attribution import why_no_exact_split
from tfm.model.inspection.settings import AttentionSettings, PredictionSettings, ViewSettings


def suggestion(explanation: Explanation[Any]) -> tuple[ViewSettings | None, str]:
    """The view to try next, and the words that introduce it."""
    if isinstance(explanation, Prediction):
        return _after_prediction(explanation)
    assert isinstance(explanation, AttentionExplanation)
    return _after_attention(explanation), NEXT


def _after_attention(explanation: AttentionExplanation) -> AttentionSettings | None:
    settings, result, replace = explanation.settings, explanation.result, dataclasses.replace
    if settings.ablate or settings.compares:
        return None
    fresh = AttentionSettings(kind=settings.kind, seed=settings.seed)
    match result:
        case Overview(findings=[first, *_]):
            return replace(fresh, head=[str(first.head)])
        case Overview() | Maps(best_aligned=True):
            return replace(fresh, view="map")
        case Maps() if result.thumbnails:
            head = next(iter(result.labelled or leading_heads(overview_of(result.record))), None)
            name = str(head or min(result.thumbnails))
            return replace(settings, head=[name], layer=None, view="map")
        case Ranking(best=best) if best.weight > 0:
            return replace(settings, head=[str(best.head)], layer=None, to=None)
        case Lesson(head=None):
            return replace(fresh, view="steps")
        case History(shows_head=False):
            return replace(settings, head=[str(result.head)])
        case HeadScores() if clearest := result.clearest():
            return replace(fresh, head=[str(clearest)])
    return None


def _after_prediction(prediction: Prediction) -> tuple[PredictionSettings | None, str]:
    given, view = prediction.given, prediction.view

    def asking(view: str, **changes: Any) -> PredictionSettings:
        return dataclasses.replace(prediction.settings, view=view, **changes)

    if view == "circuit":
        strongest = max(prediction.circuit.members, key=lambda member: member.effect)
        return asking("overview", head=strongest.head), NEXT
    if view == "patching":
        if given.rows:
            return asking("circuit"), NEXT
        how = "Next, put 30 or more rows of text, answer, versus and compare in a file:"
        return PredictionSettings(input="pairs.csv"), how
    if view == "overview":
        return asking("words"), NEXT
    if view in ("words", "next"):
        return asking("lens"), NEXT
    if view == "lens" and not why_no_exact_split(given.config):
        rivals = [x.name for x in prediction.next if x.id != prediction.answer.id]
        is_word = rivals and rivals[0].isprintable() and rivals[0].strip()
        if is_word and prediction.versus is None and given.text is not None:
            return asking("attribution", versus=rivals[0]), NEXT
        return asking("attribution"), NEXT
    if view not in ("lens", "attribution"):
        return None, ""
    if all(case.compare is not None for case in prediction.cases):
        return asking("patching"), NEXT
    how = "Next, as OTHER, give your text with the word that matters changed:"
    return None if given.text is None else asking("patching", compare="OTHER"), how
