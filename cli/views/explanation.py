"""From any view of either explain command to its report, and to the command that shows it again."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tfm.cli.views import headings
from tfm.cli.views.attention import comparison
from tfm.cli.views.report import Report, Slide, stacked
from tfm.cli.views.screen import Lines, Screen, paragraphs
from tfm.cli.views.table import ATTENTION_VIEWS, PREDICTION_VIEWS, VIEWS
from tfm.model.inspection.explanation import (
    AttentionExplanation,
    Explanation,
    explain_attention,
    explain_prediction,
)
from tfm.model.inspection.settings import AttentionSettings, PredictionSettings, ViewSettings
from tfm.model.inspection.view import ViewInput
from tfm.tokenizer.common.flags import as_flags


def explain(given: ViewInput, settings: ViewSettings) -> Explanation[Any]:
    if isinstance(settings, AttentionSettings):
        return explain_attention(given, settings, ATTENTION_VIEWS)
    assert isinstance(settings, PredictionSettings)
    return explain_prediction(given, settings, PREDICTION_VIEWS)


def report(explanation: Explanation[Any]) -> Report:
    views = VIEWS[explanation.settings.command]
    parts = [(views[name], result) for name, result in explanation.results.items()]

    def draw(screen: Screen) -> Lines:
        drawn = (
            view.one_screen(x, screen)
            if view.one_screen
            else stacked(view.slides(x, screen), screen)
            for view, x in parts
        )
        return paragraphs(headings.heading(explanation, screen), *drawn)

    def slides(screen: Screen) -> list[Slide]:
        first, *rest = (slide for view, x in parts for slide in view.slides(x, screen))
        if explanation.view not in ("patching", "circuit"):  # these show their two texts already
            text = headings.text_with_answer(explanation, screen.for_large_letters())
            first = dataclasses.replace(first, lines=paragraphs(text, first.lines))
        return [first, *rest]

    opens_on = views[explanation.view].first_on_page
    first_matrix, first_row = opens_on(explanation.result) if opens_on else ("", None)
    own = Report(
        headings.title(explanation),
        draw,
        lambda: explanation.data,
        lambda: [matrix for view, x in parts for matrix in view.matrices(x)],
        slides,
        one_screen=explanation.view == "overview",
        first_matrix=first_matrix,
        first_row=first_row,
    )
    if isinstance(explanation, AttentionExplanation) and explanation.comparison:
        return comparison.report(explanation, own, report(explanation.comparison.other))
    return own


def command_for(
    given: ViewInput, settings: ViewSettings, text: str | None, more_flags: Sequence[str] = ()
) -> list[str]:
    """The arguments of the tfm command that shows this view."""
    start = [settings.command, given.model.name]
    flags = [*more_flags, *as_flags(given.text_settings), *settings.arguments()]
    if text is None:
        return start + flags
    return [*start, *flags, "--", text] if text.startswith("-") else [*start, text, *flags]
