"""What surrounds generated text: the prompt, progress, remarks, and the guesses for a blank."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from tfm.cli.console import console, note, write
from tfm.cli.views import theme
from tfm.cli.views.facts import plural
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import ASCII, MIN_WIDTH, Lines, Screen, bar, label

if TYPE_CHECKING:
    from tfm.model.inference.blanks import Filled, Guess
    from tfm.model.inference.completion import Completion
    from tfm.model.inference.copying import Copied

BAR_CELLS = 36
ENDINGS = {
    "eos": "the model ended the text",
    "stop": "reached a --stop text",
    "length": "reached --max-tokens",
}
MANY = 100  # texts; fewer are done too soon to need progress in a log


def echo(prompt: str) -> None:
    """The prompt before its continuation: in colour on a terminal, and exact in a pipe."""
    if sys.stdout.isatty():
        console().print(Text(visible(prompt, "\n\t"), theme.ACCENT), end="", soft_wrap=True)
    else:
        write(prompt)


def invite() -> None:
    console(stderr=True).print(Text("\n> ", f"bold {theme.ACCENT}"), end="")


def summary(completion: "Completion") -> str:
    parts = [
        plural(len(completion.ids), "token"),
        f"{completion.tokens_per_second:,.0f} a second",
        ENDINGS[completion.stop_reason],
    ]
    if completion.score is not None:
        parts.append(f"score {completion.score:.2f}")
    return f"({', '.join(parts)})"


def copying(copied: "Copied") -> str:
    if not copied.tokens:
        return "Nothing here was copied from the training text."
    return (
        f"The longest passage copied from the training text has {plural(copied.tokens, 'token')} "
        f'({copied.share:.0%} of this): "{visible(copied.text)}"'
    )


@contextlib.contextmanager
def progress(doing: str, total: int, *, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each count of finished texts: a bar, or lines in a log."""
    errors = console(stderr=True)
    live = shown and total > 1 and errors.is_terminal
    columns = (doing, BarColumn(complete_style=theme.ACCENT), MofNCompleteColumn())
    meter = Progress(
        *columns, TimeRemainingColumn(), console=errors, transient=True, redirect_stdout=False
    )
    task = meter.add_task(doing, total=total)

    def advance(count: int) -> None:
        before = int(meter.tasks[0].completed)
        meter.advance(task, count)
        another_quarter = 4 * (before + count) // max(total, 1) > 4 * before // max(total, 1)
        if shown and not live and total >= MANY and another_quarter:
            note(f"{doing}: {before + count:,} of {total:,}")

    with meter if live else contextlib.nullcontext():
        yield advance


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


def blanks_json(filled: "Filled") -> dict[str, Any]:
    return {
        "text": filled.text,
        "ids": [guesses[0].id for guesses in filled.blanks],
        "stop_reason": "filled",
        "tokens_per_second": round(filled.tokens_per_second, 2),
        "blanks": [[dataclasses.asdict(guess) for guess in guesses] for guesses in filled.blanks],
    }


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
