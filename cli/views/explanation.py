"""From any view of either explain command to its report, and to the command that shows it again.

What stands around a view, such as its heading, is in each command's frame.py.
"""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from tfm.cli.views.attention import comparison
from tfm.cli.views.attention import frame as attention_frame
from tfm.cli.views.prediction import frame as prediction_frame
from tfm.cli.views.report import Report, Slide, stacked
from tfm.cli.views.screen import Lines, Screen, paragraphs
from tfm.cli.views.table import ATTENTION_VIEWS, PREDICTION_VIEWS, VIEWS
from tfm.model.inspection.attention.explanation import AttentionExplanation, explain_attention
from tfm.model.inspection.attention.settings import AttentionSettings
from tfm.model.inspection.prediction.explanation import explain_prediction
from tfm.model.inspection.prediction.settings import PredictionSettings
from tfm.model.inspection.settings import ViewSettings
from tfm.model.inspection.view import Explanation, ViewInput
from tfm.tokenizer.common.flags import as_flags


def explain(given: ViewInput, settings: ViewSettings) -> Explanation[Any]:
    if isinstance(settings, AttentionSettings):
        return explain_attention(given, settings, ATTENTION_VIEWS)
    assert isinstance(settings, PredictionSettings)
    return explain_prediction(given, settings, PREDICTION_VIEWS)


def frame_of(explanation: Explanation[Any]) -> ModuleType:
    return attention_frame if isinstance(explanation, AttentionExplanation) else prediction_frame


def report(explanation: Explanation[Any]) -> Report:
    frame, views = frame_of(explanation), VIEWS[explanation.settings.command]
    parts = [(views[name], result) for name, result in explanation.results.items()]

    def draw(screen: Screen) -> Lines:
        drawn = (
            view.one_screen(x, screen)
            if view.one_screen
            else stacked(view.slides(x, screen), screen)
            for view, x in parts
        )
        return paragraphs(frame.heading(explanation, screen), *drawn)

    def slides(screen: Screen) -> list[Slide]:
        first, *rest = (slide for view, x in parts for slide in view.slides(x, screen))
        lines = paragraphs(frame.on_first_slide(explanation, screen), first.lines)
        return [dataclasses.replace(first, lines=lines), *rest]

    first_matrix, first_row = frame.first_on_page(explanation)
    own = Report(
        frame.title(explanation),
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
