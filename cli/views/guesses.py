"""What an encoder answers: the likeliest words for a blank, as bars."""

import math
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.text import Text

from tfm.cli.console import console
from tfm.cli.views import theme
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import ASCII, MIN_WIDTH, Lines, Screen, bar, label

if TYPE_CHECKING:
    from tfm.model.inference.blanks import Filled, Guess

BAR_CELLS = 36


def blanks(parts: list[str], filled: "Filled") -> RenderableType:
    """The text with its best guesses, then a chart for each blank. `parts` lie around them."""
    sentence = Text(visible(parts[0], "\n"))
    charts: list[RenderableType] = []
    for number, (guesses, part) in enumerate(zip(filled.blanks, parts[1:], strict=True), start=1):
        sentence.append(f"[{visible(guesses[0].word)}]", f"bold {theme.ACCENT}")
        sentence.append(visible(part, "\n"))
        title = [Text(f"Blank {number}", theme.HEADING)] if len(filled.blanks) > 1 else []
        charts += [Text(), *title, *_chart(guesses)]
    return Group(sentence, *charts, Text())


def _chart(guesses: list["Guess"]) -> Lines:
    """A full bar is certainty."""
    out = console()
    cells = max(1, min(BAR_CELLS, out.width - 30))

    def row(name: Text, probability: float, colour: str) -> list[Text]:
        drawn = bar(probability, cells, colour)
        if out.options.ascii_only:
            drawn.plain = drawn.plain.translate(ASCII)
        return [Text("  ") + name, Text(f"{probability:.1%}"), drawn]

    rows = [row(Text(label(guess.word, 18)), guess.probability, theme.ACCENT) for guess in guesses]
    rest = max(0.0, 1 - math.fsum(guess.probability for guess in guesses))
    rows.append(row(Text("all others", theme.MUTED), rest, theme.MUTED))
    return Screen(max(out.width, MIN_WIDTH)).table([], rows, right=" >")
