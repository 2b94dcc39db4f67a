"""What stands over a view of either explain command: the model, and the text that it read."""

from typing import Any

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import plural
from tfm.cli.views.prediction.parts import FOR, chance, quoted
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, fitted, label
from tfm.model.inspection.attention.history import History
from tfm.model.inspection.explanation import AttentionExplanation, Explanation, Prediction
from tfm.model.inspection.heads import count_layers
from tfm.model.inspection.prompt import Prompt
from tfm.model.inspection.tokens import Tokens

TALL = 30  # lines of a terminal that has room for more of the text
SHOWN = 110  # characters of the text, in a title or next to a prediction


def title(explanation: Explanation[Any]) -> str:
    """Of a web page, and at the foot of each slide."""
    name = explanation.given.model.name
    if not _is_about_a_text(explanation):
        return name
    if isinstance(explanation, Prediction):
        return f"{name}: {_with_answer(explanation).plain}"
    return f"{name}: {spelled(explanation.given.prompt.text)[:SHOWN]}"


def heading(explanation: Explanation[Any], screen: Screen) -> Lines:
    name, config = explanation.given.model.name, explanation.given.config

    def size(layers: int) -> str:
        return f"{plural(layers, 'layer')} × {plural(config.heads, 'head')}"

    if not isinstance(explanation, AttentionExplanation):
        return screen.heading(name, size(config.layers)) + text_with_answer(explanation, screen)
    if explanation.view == "positions":
        return screen.heading(name, f"a context of {config.context:,} tokens")
    kind, prompt = explanation.kind, explanation.given.prompt
    which = "cross-attention" if kind == "cross" else f"{kind} attention"
    facts = f"{which if prompt.written else kind}, {size(count_layers(config, kind))}"
    if not _is_about_a_text(explanation):
        return screen.heading(name, facts)
    lines = screen.heading(name, f"{facts}, {plural(len(prompt.text), 'token')}")
    return lines + _first_lines(prompt, explanation.view, screen)


def text_with_answer(prediction: Explanation[Any], screen: Screen) -> Lines:
    """Empty unless a prediction is explained."""
    if not isinstance(prediction, Prediction) or not prediction.has_prompts:
        return []
    text, answer, best = _with_answer(prediction), prediction.answer, prediction.next[0]
    if len(prediction.cases) > 1:
        text.append(f"  and {len(prediction.cases) - 1} more", theme.MUTED)
    elif answer.id != best.id:
        preferred = f"  {chance(answer.probability)}; the model prefers {quoted(best)}"
        text.append(preferred, theme.MUTED)
    return screen.prose(text)


def spelled(tokens: Tokens, part: range | None = None, strip: bool = True) -> str:
    """The text without the special tokens at its ends, unless others inside it show a layout."""
    part = range(len(tokens)) if part is None else part
    own = [i for i in part if i not in tokens.markers]
    inner = range(own[0], own[-1] + 1) if own else []
    text = "".join(tokens.spellings[i] for i in (inner if len(inner) == len(own) else part))
    return visible(text.strip(" ") if strip else text)


def _is_about_a_text(explanation: Explanation[Any]) -> bool:
    if isinstance(explanation, Prediction):
        return explanation.has_prompts
    if isinstance(explanation.result, History):
        return explanation.result.shows_head
    return explanation.view != "positions"


def _first_lines(prompt: Prompt, view: str, screen: Screen) -> Lines:
    """The text, with what the model wrote in colour."""
    given = len(prompt.text) - prompt.generated
    new = spelled(prompt.text, range(given, len(prompt.text)), strip=False)
    if prompt.written is not None:
        new = " → " + spelled(prompt.written)
    shown = screen.prose(Text.assemble(spelled(prompt.text, range(given)), (new, theme.ACCENT)))
    # The text view spells it all out again, and the overview has to fit on one screen.
    brief = {"text": 1, "overview": 1 if screen.height < TALL else 2}
    most = 3 if new else brief.get(view, 3)
    if len(shown) > most:
        last = fitted(shown[most - 1] + " " + shown[most] + "…", screen.width)
        last.rstrip()
        shown = [*shown[: most - 1], last]
    if prompt.generated:
        shown += screen.caption(f"The model wrote the last {plural(prompt.generated, 'token')}.")
    return shown


def _with_answer(prediction: Prediction) -> Text:
    """The text with the answer in its place."""
    prompt, given = prediction.case.prompt, prediction.given
    tokens, answer = prompt.tokens, prediction.answer.name
    end = prompt.place if prompt.place in tokens.blanks else prompt.place + 1
    before = spelled(tokens, range(end), strip=False).lstrip(" ")
    after = spelled(tokens, range(prompt.place + 1, len(tokens)), strip=False)
    if given.config.labels:
        before, after, answer = f"{(before + after).strip()} →", "", f" {answer}"
    if prompt.target is not None:
        before = f"{spelled(prompt.text)} → {before}".rstrip(" ")
        answer = answer if prompt.place else f" {answer}"
    if given.text_settings.chat and isinstance(given.text, str):  # without the template around it
        before = visible(f"{given.text} → {given.text_settings.target or ''}").rstrip(" ")
        answer = answer if given.text_settings.target else f" {answer}"
    before = before if len(before) <= SHOWN else "…" + before[-SHOWN:]
    after = after if len(after) <= SHOWN // 2 else after[: SHOWN // 2] + "…"
    space = " " if before and answer.startswith(" ") and answer.strip() else ""
    bracketed = ("[", theme.MUTED), (label(answer, 24), f"bold {FOR}"), ("]", theme.MUTED)
    return Text.assemble(before, space, *bracketed, after)
