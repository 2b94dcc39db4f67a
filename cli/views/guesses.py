"""What an encoder answers, as bars: the words for a blank, a text's labels, its words' tags."""

import math
from collections.abc import Iterable

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, label
from tfm.model.config import ModelConfig
from tfm.model.inference.blanks import Filled
from tfm.model.inference.labels import Classified, Tag, Tagged

BAR_CELLS = 36
MOST_LABELS = 10
OUTSIDE = "O"  # a tagger's label for a word that is part of no entity


def blanks(screen: Screen, parts: list[str], filled: Filled) -> Lines:
    """The text with its best guesses, then a chart for each blank. `parts` lie around them."""
    sentence, charts = Text(visible(parts[0], "\n")), list[Text]()
    for number, (guesses, part) in enumerate(zip(filled.blanks, parts[1:], strict=True), start=1):
        sentence.append(f"[{visible(guesses[0].word)}]", f"bold {theme.ACCENT}")
        sentence.append(visible(part, "\n"))
        title = [Text(f"Blank {number}", theme.HEADING)] if len(filled.blanks) > 1 else []
        rows = [(Text(label(guess.word, 18)), guess.probability) for guess in guesses]
        charts += [Text(), *title, *_chart(screen, rows, with_rest=True, decimals=1)]
    return [sentence, *charts, Text()]


def labels(screen: Screen, found: Classified, config: ModelConfig, top: int) -> Lines:
    shown = found.labels[: top or MOST_LABELS]
    if config.label_kind == "regression":
        numbers = [[Text(visible(one.label)), Text(f"{one.probability:.4f}")] for one in shown]
        return screen.table([], numbers, right=" >")
    rows = [(Text(label(one.label, 30)), one.probability) for one in shown]
    if config.label_kind == "single-label" and len(found.labels) > 1:
        return _chart(screen, rows, with_rest=len(shown) < len(found.labels))
    remark = "Each label is judged on its own: the bar is the sigmoid of its score."
    return _chart(screen, rows) + screen.caption(remark)


def tagged_text(text: str, found: Tagged) -> Text:
    """The text with each entity in brackets, as in "[Ada Lovelace PER] wrote"."""
    line, done = Text(), 0
    for words in _entities(found.words):
        line.append(visible(text[done : words[0].start]))
        line.append(f"[{visible(text[words[0].start : words[-1].end])} ", f"bold {theme.ACCENT}")
        line.append(visible(_kind(words[0])), theme.SECOND).append("]", f"bold {theme.ACCENT}")
        done = words[-1].end
    return line.append(visible(text[done:]))


def tags(screen: Screen, found: Tagged) -> Lines:
    words = [word for word in found.words if word.label != OUTSIDE]
    if not words:
        return screen.caption(f"Every word got the label {OUTSIDE}: outside any entity.")
    names = [[Text(label(one.word, 18)), Text(label(one.label), theme.SECOND)] for one in words]
    rows = zip(screen.table([], names), (word.probability for word in words), strict=True)
    return [Text(), *_chart(screen, list(rows))]


def _entities(words: Iterable[Tag]) -> list[list[Tag]]:
    """In the usual scheme, B-PER begins a person's name and I-PER goes on with it."""
    groups: list[list[Tag]] = []
    for word in words:
        goes_on = word.label[:2] in ("I-", "E-", "L-")
        if goes_on and groups and _kind(groups[-1][0]) == _kind(word):
            groups[-1].append(word)
        else:
            groups.append([word])
    return [group for group in groups if group[0].label != OUTSIDE]


def _kind(word: Tag) -> str:
    return word.label[2:] if word.label[1:2] == "-" else word.label


def _chart(
    screen: Screen, rows: list[tuple[Text, float]], with_rest: bool = False, decimals: int = 2
) -> Lines:
    """A full bar is certainty. Classifiers are often surer than 99.95%, hence two decimals."""
    bars = [(name, probability, theme.ACCENT) for name, probability in rows]
    if with_rest:
        rest = max(0.0, 1 - math.fsum(probability for _, probability in rows))
        bars.append((Text("all others", theme.MUTED), rest, theme.MUTED))
    cells = max(1, min(BAR_CELLS, screen.width - 13 - max(name.cell_len for name, *_ in bars)))
    charted = [(Text("  ") + name, f"{x:.{decimals}%}", x, colour) for name, x, colour in bars]
    return screen.bars(charted, cells, right=" >")
