"""Labelled lines of facts, and numbers as people say them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.safe import visible

_WIDEST = 100


@dataclass
class Facts:
    """A column of labels, each beside a text that wraps on a terminal and not in a pipe."""

    rows: Sequence[tuple[str, str | Text]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return self.lines(options.max_width, wrap=console.is_terminal)

    def lines(self, room: int, wrap: bool) -> Iterator[Text]:
        margin = 2 + max([10, *(len(label) for label, _ in self.rows)])
        width, console = max(8, min(room, _WIDEST) - margin), Console()
        for label, value in self.rows:
            text = Text(visible(value)) if isinstance(value, str) else value
            lines = text.wrap(console, width, overflow="fold") if wrap else text.split()
            for number, line in enumerate(lines):
                start = ("" if number else label).ljust(margin)
                whole = Text.assemble((start, theme.MUTED), line, no_wrap=True, overflow="ignore")
                whole.rstrip()
                yield whole


def saved(path: str, detail: str) -> Text:
    """The first line after a file has been written."""
    return Text.assemble(
        ("Saved", f"bold {theme.GOOD}"), f" {visible(path)}", (f"  {detail}", theme.MUTED)
    )


def commands(title: str, lines: Iterable[str]) -> Group:
    """Commands to paste, which a line break would spoil."""
    pasteable = (
        Text(f"  {visible(line)}", theme.ACCENT, no_wrap=True, overflow="ignore") for line in lines
    )
    return Group(Text(title, theme.HEADING), *pasteable)


def plural(count: int, noun: str) -> str:
    """
    >>> plural(1, "token"), plural(2048, "token")
    ('1 token', '2,048 tokens')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def amount(count: float) -> str:
    """
    >>> amount(950), amount(12_345), amount(1_250_000)
    ('950', '12.3k', '1.25M')
    """
    for unit, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= 0.9995 * size:
            return f"{count / size:.3g}{unit}"
    return f"{count:.0f}"


def file_size(size: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= 0.9995 * factor:
            return f"{size / factor:.3g} {unit}"
    return plural(size, "byte")


def duration(seconds: float) -> str:
    """
    >>> duration(45), duration(120), duration(3725)
    ('45s', '2m', '1h02m')
    """
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{f'{rest:02}s' if rest else ''}" if minutes else f"{rest}s"
