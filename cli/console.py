"""Where output goes: results to stdout, progress and warnings to stderr."""

import io
import json
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from tfm.cli.views import theme
from tfm.cli.views.safe import visible
from tfm.tokenizer.common.shell import command_line as command_line

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

# What a line break must not cut: a command at the end of a message, a quoted path, or a word.
_UNBREAKABLE = re.compile(r"""(?<=: )(?:tfm|pip) .*|(?:"[^"]*[/\\][^"]*"|\S)+""")


def set_up_streams() -> None:
    """Make pipes and files UTF-8 with plain line ends, unless PYTHONIOENCODING asks otherwise.

    Python gives them the system's code page on Windows, which turns most scripts into "?".
    A terminal keeps its own encoding, and shows "?" for what it lacks.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            if not (stream.isatty() or os.environ.get("PYTHONIOENCODING")):
                stream.reconfigure(encoding="utf-8", newline="\n")
            stream.reconfigure(errors="replace")


def console(*, stderr: bool = False) -> "Console":
    """A console that never reads text as markup or emoji codes."""
    from rich.console import Console

    # On Windows, rich takes a pipe for an old console, and would draw it a column narrower.
    legacy = None if (sys.stderr if stderr else sys.stdout).isatty() else False
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, legacy_windows=legacy)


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


def _say(label: str, colour: str, message: str) -> None:
    from rich.file_proxy import FileProxy
    from rich.text import Text

    errors, text = console(stderr=True), label + visible(message, keep="\n")
    if errors.is_terminal:
        text = "\n".join(_wrapped(line, errors.width) for line in text.split("\n"))
    line = Text(text, "" if label else colour)
    line.stylize(f"bold {colour}", 0, len(label))
    if isinstance(sys.stderr, FileProxy):  # a spinner or a bar is showing, and prints it above
        with errors.capture() as captured:
            errors.print(line, soft_wrap=True)
        sys.stderr.write(captured.get())
    else:
        errors.print(line, soft_wrap=True)


def _wrapped(line: str, width: int) -> str:
    """Break between words. A longer path or command gets a line to itself, and can be copied."""
    from rich.cells import cell_len

    rows, start, end = [], 0, 0
    for word in _UNBREAKABLE.finditer(line):
        if end > start and cell_len(line[start : word.end()]) > width:
            rows.append(line[start:end])
            start = word.start()
        end = word.end()
    return "\n".join([*rows, line[start:]])
