"""A command that fits the screen and still works when it is pasted into a shell."""

import itertools
import textwrap
from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from tfm.cli.views import theme
from tfm.tokenizer.common import shell
from tfm.tokenizer.common.shell import command_line, quote


def one_line(arguments: Sequence[str]) -> str:
    return command_line(*arguments)


def wrapped(arguments: Sequence[str], width: int) -> list[Text]:
    """Lines end in a backslash, which a POSIX shell removes together with the line break.

    The shells of Windows continue a line each in their own way, so they get one long line.
    """
    if shell.current_shell() != "posix":
        return [Text(command_line(*arguments), theme.ACCENT, no_wrap=True, overflow="ignore")]
    lines = ["tfm"]
    for argument, following in itertools.zip_longest(arguments, arguments[1:], fillvalue=""):
        first, *rest = _pieces(argument, width - 4)
        is_flag = argument.startswith("--") and len(argument + following) < width // 2
        value = f" {quote(following)}" * is_flag  # a short value stays on its flag's line
        if cell_len(f"{lines[-1]} {first}{value}") > width - 2:
            lines[-1] += " \\"
            lines.append(" ")
        lines[-1] += f" {first}"
        for piece in rest:  # an indent would split the argument in two
            lines[-1] += "\\"
            lines.append(piece)
    return [Text(line, theme.ACCENT) for line in lines]


def _pieces(argument: str, width: int) -> list[str]:
    """Quoted parts that each fit in `width`. The shell joins them into one argument again."""
    exact = textwrap.TextWrapper(expand_tabs=False, replace_whitespace=False, drop_whitespace=False)
    for length in range(max(1, width), 0, -1):  # quotes, escapes and wide characters take room
        exact.width = length
        pieces = [quote(part) for part in exact.wrap(argument) or [""]]
        if max(map(cell_len, pieces)) <= width:
            break
    return pieces
