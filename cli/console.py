"""Where output goes: results to stdout, progress and warnings to stderr."""

import json
import shlex
import sys
from typing import TYPE_CHECKING, Any

from tfm.cli.views import theme
from tfm.cli.views.safe import visible

if TYPE_CHECKING:
    from rich.console import Console, RenderableType


def console(*, stderr: bool = False) -> "Console":
    """A console that never reads text as markup or emoji codes."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def show(*renderables: "RenderableType") -> None:
    """Draw views on stdout, one below the other."""
    out = console()
    for renderable in renderables:
        # Nothing is cropped, because a command to paste may be wider than the terminal.
        out.print(renderable, crop=False, soft_wrap=not out.is_terminal)


def write(text: str) -> None:
    """Send a result to stdout at once, unwrapped: exact in a pipe, made safe on a terminal."""
    sys.stdout.write(visible(text, keep="\n\t") if sys.stdout.isatty() else text)
    sys.stdout.flush()


def write_json(value: Any) -> None:
    """One JSON value on one line, in ASCII so that no terminal or encoding can alter it."""
    write(json.dumps(value) + "\n")


def note(message: str) -> None:
    """Tell the user something that is not the result."""
    _say("", theme.MUTED, message)


def warn(message: str) -> None:
    _say("Warning: ", theme.WARNING, message)


def report_error(message: str) -> None:
    _say("Error: ", theme.ERROR, message)


def command_line(*arguments: object) -> str:
    """A tfm command, quoted so that it can be pasted into a shell."""
    return shlex.join(["tfm", *map(str, arguments)])


def _say(label: str, colour: str, message: str) -> None:
    from rich.text import Text

    body = (visible(message, keep="\n"), "" if label else colour)
    console(stderr=True).print(Text.assemble((label, f"bold {colour}"), body), soft_wrap=True)
