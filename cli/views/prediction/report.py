"""A prediction as a report: its view's panels under a title, or one to a slide."""

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.facts import plural
from tfm.cli.views.prediction import attribution, circuit, lens, next_token, overview, patching
from tfm.cli.views.prediction.panels import FOR, Panel, chance, for_large_letters, quoted
from tfm.cli.views.report import Report, Slide
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, label, paragraphs, width_of
from tfm.model.inspection.prediction.explanation import Prediction
from tfm.model.inspection.tokens import Tokens

VIEWS = {
    "overview": overview,
    "next": next_token,
    "lens": lens,
    "attribution": attribution,
    "patching": patching,
    "circuit": circuit,
}
SHOWN = 110  # characters of the text, next to the prediction


def report(prediction: Prediction) -> Report:
    view, is_overview = VIEWS[prediction.view], prediction.view == "overview"

    def draw(screen: Screen) -> Lines:
        if is_overview:
            return paragraphs(_title(prediction, screen), overview.one_screen(prediction, screen))
        drawn = (_with_captions(panel, screen) for panel in view.panels(prediction, screen))
        return paragraphs(_title(prediction, screen), *drawn)

    def slides(screen: Screen) -> list[Slide]:
        panels, narrow = view.panels(prediction, screen), for_large_letters(screen)
        # The first slide shows the text too, unless it has a pair of texts or speaks of many.
        text = _sentence(prediction, narrow) * (prediction.view not in ("patching", "circuit"))
        deck: list[Slide] = []
        for panel in panels:
            key = screen.narrowed(max(narrow.width, width_of(panel.lines))).caption(panel.key)
            lines = paragraphs(text * (not deck), panel.lines, key * bool(panel.key))
            deck.append(Slide(panel.finding, lines))
        return deck

    title = f"{prediction.model.name}: {_spelled(prediction).plain}"
    return Report(
        title, draw, prediction.to_dict, lambda: view.matrices(prediction), slides, is_overview
    )


def _with_captions(panel: Panel, screen: Screen) -> Lines:
    caption = f"{panel.key} {panel.more}".strip()
    return screen.heading(panel.finding) + panel.lines + screen.caption(caption) * bool(caption)


def _title(prediction: Prediction, screen: Screen) -> Lines:
    config = prediction.model.config
    size = f"{plural(config.layers, 'layer')} × {plural(config.heads, 'head')}"
    return screen.heading(prediction.model.name, size) + _sentence(prediction, screen)


def _sentence(prediction: Prediction, screen: Screen) -> Lines:
    text, answer, best = _spelled(prediction), prediction.answer, prediction.next[0]
    if answer != best:
        text.append(
            f"  {chance(answer.probability)}; the model prefers {quoted(best)}", theme.MUTED
        )
    return screen.prose(text)


def _spelled(prediction: Prediction) -> Text:
    """The text with the answer in its place."""
    prompt, request = prediction.case.prompt, prediction.request
    tokens, token = prompt.tokens, prediction.answer.name
    is_blank = prompt.place in tokens.blanks
    before = _joined(tokens, range(prompt.place + (not is_blank)), closed=False).lstrip(" ")
    after = _joined(tokens, range(prompt.place + 1, len(tokens)))
    if prediction.model.config.labels:
        before, after, token = f"{(before + after).strip()} →", "", f" {token}"
    if prompt.target is not None:
        before = f"{_joined(prompt.text, range(len(prompt.text))).strip()} → {before}".rstrip(" ")
        token = token if prompt.place else f" {token}"
    if request.reading.chat and request.text is not None:  # without the template around it
        before = visible(f"{request.text} → {request.reading.target or ''}").rstrip(" ")
        token = token if request.reading.target else f" {token}"
    before = before if len(before) <= SHOWN else "…" + before[-SHOWN:]
    after = after if len(after) <= SHOWN // 2 else after[: SHOWN // 2] + "…"
    space = " " * (token.startswith(" ") and bool(token.strip()) and bool(before))
    answer = Text.assemble(
        ("[", theme.MUTED), (label(token, 24), f"bold {FOR}"), ("]", theme.MUTED)
    )
    return Text.assemble(before, space, answer, after)


def _joined(tokens: Tokens, positions: range, closed: bool = True) -> str:
    """Without the marker that opens the text, such as [CLS], or one that closes it."""
    frame = {0, len(tokens) - closed}.intersection(tokens.markers)
    return visible("".join(tokens.spellings[i] for i in positions if i not in frame))
