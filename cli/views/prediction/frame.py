"""What stands around a view of a prediction: the text with its answer, and what to try next."""

import dataclasses
from typing import Any

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import plural
from tfm.cli.views.prediction.parts import FOR, chance, quoted
from tfm.cli.views.report import NEXT
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, label
from tfm.model.inspection.prediction.attribution import why_no_exact_split
from tfm.model.inspection.prediction.explanation import Prediction
from tfm.model.inspection.prediction.settings import PredictionSettings
from tfm.model.inspection.tokens import Tokens

SHOWN = 110  # characters of the text, next to the prediction


def title(prediction: Prediction) -> str:
    name = prediction.given.model.name
    return f"{name}: {_with_answer(prediction).plain}" if prediction.has_prompts else name


def heading(prediction: Prediction, screen: Screen) -> Lines:
    config = prediction.given.config
    size = f"{plural(config.layers, 'layer')} × {plural(config.heads, 'head')}"
    return screen.heading(prediction.given.model.name, size) + _sentence(prediction, screen)


def on_first_slide(prediction: Prediction, screen: Screen) -> Lines:
    shows_its_own_texts = prediction.view in ("patching", "circuit")
    return [] if shows_its_own_texts else _sentence(prediction, screen.for_large_letters())


def first_on_page(prediction: Prediction) -> tuple[str, int | None]:
    return "", None


def suggestion(prediction: Prediction) -> tuple[PredictionSettings | None, str]:
    """The view to try next, and the words that introduce it."""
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


def _sentence(prediction: Prediction, screen: Screen) -> Lines:
    if not prediction.has_prompts:
        return []
    text, answer, best = _with_answer(prediction), prediction.answer, prediction.next[0]
    if len(prediction.cases) > 1:
        text.append(f"  and {len(prediction.cases) - 1} more", theme.MUTED)
    elif answer.id != best.id:
        preferred = f"  {chance(answer.probability)}; the model prefers {quoted(best)}"
        text.append(preferred, theme.MUTED)
    return screen.prose(text)


def _with_answer(prediction: Prediction) -> Text:
    """The text with the answer in its place."""
    prompt, given = prediction.case.prompt, prediction.given
    tokens, answer = prompt.tokens, prediction.answer.name
    end = prompt.place if prompt.place in tokens.blanks else prompt.place + 1
    before = _joined(tokens, range(end), frame=[0]).lstrip(" ")
    after = _joined(tokens, range(prompt.place + 1, len(tokens)), frame=[len(tokens) - 1])
    if given.config.labels:
        before, after, answer = f"{(before + after).strip()} →", "", f" {answer}"
    if prompt.target is not None:
        source = _joined(prompt.text, range(len(prompt.text)), frame=[0, len(prompt.text) - 1])
        before = f"{source.strip()} → {before}".rstrip(" ")
        answer = answer if prompt.place else f" {answer}"
    if given.text_settings.chat and isinstance(given.text, str):  # without the template around it
        before = visible(f"{given.text} → {given.text_settings.target or ''}").rstrip(" ")
        answer = answer if given.text_settings.target else f" {answer}"
    before = before if len(before) <= SHOWN else "…" + before[-SHOWN:]
    after = after if len(after) <= SHOWN // 2 else after[: SHOWN // 2] + "…"
    space = " " if before and answer.startswith(" ") and answer.strip() else ""
    bracketed = ("[", theme.MUTED), (label(answer, 24), f"bold {FOR}"), ("]", theme.MUTED)
    return Text.assemble(before, space, *bracketed, after)


def _joined(tokens: Tokens, positions: range, frame: list[int]) -> str:
    """Without the markers, such as [CLS], that stand at the positions in `frame`."""
    hidden = set(frame).intersection(tokens.markers)
    return visible("".join(tokens.spellings[i] for i in positions if i not in hidden))
