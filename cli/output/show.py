"""Send a report where the flags say: to a file, to stdout as JSON, or to the terminal."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console, RenderableType
from rich.text import Text

from tfm.cli.console import console, note, warn, write
from tfm.cli.output.files import leftover_slides, write_report
from tfm.cli.output.flags import Destination, Theme
from tfm.cli.output.numbers import json_pieces
from tfm.cli.views import paste
from tfm.cli.views.ramps import DARK, LIGHT, Palette
from tfm.cli.views.report import NEXT, Report
from tfm.cli.views.screen import ASCII, BLANK, MIN_WIDTH, Screen


def show_report(
    report: Report,
    destination: Destination,
    next_command: Sequence[str] = (),
    next_title: str = NEXT,
) -> None:
    """`next_command` holds the arguments of a tfm command to suggest under the view."""
    if destination.file is not None:
        first, *more = write_report(report, destination.file, destination.theme, destination.force)
        written = f"{1 + len(more)} slides: {first} and {_from_to(more)}" if more else first
        note(f"Wrote {written}.")
        if leftovers := leftover_slides([first, *more]):
            warn(f"An earlier deck also had {_from_to(leftovers)}. Delete what you do not need.")
    if destination.as_json:
        sys.stdout.writelines(json_pieces(report.data()))
        write("\n")
    elif destination.file is None:
        _print(report, destination.theme, next_command, next_title)


def terminal_palette(out: Console, theme: Theme) -> Palette | None:
    """None unless the terminal has enough colours for a ramp, which sixteen are not."""
    if out.no_color or out.color_system not in ("256", "truecolor") or out.options.ascii_only:
        return None
    # Some terminals say "foreground;background" here, and 7 and 15 are the whites.
    white = os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15")
    return LIGHT if theme == "light" or (theme == "auto" and white) else DARK


def _from_to(paths: list[Path]) -> str:
    return " to ".join(str(path) for path in dict.fromkeys(paths[:1] + paths[-1:]))


def _print(report: Report, theme: Theme, next_command: Sequence[str], next_title: str) -> None:
    out = console()
    height = out.height if out.is_terminal else Screen.height
    screen = Screen(max(out.width, MIN_WIDTH), terminal_palette(out, theme), height)
    lines = report.draw(screen)
    if next_command:
        command = paste.wrapped(next_command, screen.width)
        lines = [*lines, BLANK, *screen.caption(next_title), *command]
    if report.one_screen and out.is_terminal and len(lines) >= out.height:
        lines = [line for line in lines if line]
    print_lines(lines)


def print_lines(lines: Iterable[RenderableType]) -> None:
    out = console()
    for line in lines:
        if isinstance(line, Text) and out.options.ascii_only:
            line.plain = line.plain.translate(ASCII)
        out.print(line, soft_wrap=True)
