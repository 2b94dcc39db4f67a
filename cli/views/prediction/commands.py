"""The command that shows a prediction's view again, and the one to try after it."""

import dataclasses
from typing import Any

from tfm.model.inspection.prediction.explanation import Prediction
from tfm.model.inspection.prediction.settings import Question, View
from tfm.tokenizer.common.flags import as_flags

MOST_QUOTED = 300  # characters; a longer text is not repeated in a suggestion
EXPLORE = "(or add -i to explore):"


def asked(prediction: Prediction, **changes: Any) -> Question:
    now: dict[str, Any] = {"view": prediction.view, "head": prediction.head} | changes
    return dataclasses.replace(prediction.request.question, **now)


def showing(prediction: Prediction, text: str | None = None, **changes: Any) -> list[str]:
    request = prediction.request
    start, text = ["explain-prediction", prediction.model.name], text or request.text
    groups = asked(prediction, **changes), request.reading, request.filters
    rest = [flag for group in groups for flag in as_flags(group)]
    if text is None:
        return start + rest
    return [*start, *rest, "--", text] if text.startswith("-") else [*start, text, *rest]


def suggestion(prediction: Prediction) -> tuple[list[str], str]:
    """The arguments of the next command to try, and the words that introduce it."""
    request, view = prediction.request, prediction.view
    text = "TEXT" if len(request.text or "") > MOST_QUOTED else None
    title = "Next, with your text as TEXT:" if text else f"Next {EXPLORE}"

    def command(view: View, **changes: Any) -> list[str]:
        return showing(prediction, text, view=view, **changes)

    if view == "circuit":
        strongest = max(prediction.circuit.members, key=lambda member: member.effect)
        return command("overview", head=str(strongest.head)), title
    if view == "patching":
        if request.rows:
            return command("circuit"), title
        title = "Next, put 30 or more rows of text, answer, versus and compare in a file:"
        flags = ["--input", "pairs.csv", *as_flags(request.reading)]
        return ["explain-prediction", prediction.model.name, *flags], title
    if view in ("overview", "next"):
        return command("lens"), title
    if view == "lens" and prediction.splits_exactly:
        if prediction.versus is not None or request.text is None or len(prediction.next) == 1:
            return command("attribution"), title
        rival = next(x for x in prediction.next if x.id != prediction.answer.id)
        is_word = rival.name.isprintable() and rival.name.strip()
        return command("attribution", versus=rival.name if is_word else None), title
    if prediction.case.compare is not None:
        return command("patching"), title
    if request.text is None:
        return [], ""
    title = "Next, as OTHER, give your text with the word that matters changed:"
    return command("patching", compare="OTHER"), title
