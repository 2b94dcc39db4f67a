"""A command that fits the screen and still works when it is pasted into a shell."""

import itertools
import shlex
from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines


def quote(argument: str) -> str:
    """Like `shlex.quote`, but controls are spelled out, so that printing it is safe."""
    if visible(argument) != argument:
        return "$'" + "".join(map(_escape, argument)) + "'"
    plain = shlex.quote(argument)
    special_in_double_quotes = any(char in argument for char in '"$`\\!')
    return plain if plain == argument or special_in_double_quotes else f'"{argument}"'


def one_line(arguments: Sequence[str]) -> str:
    return " ".join(map(quote, ["tfm", *arguments]))


def wrapped(arguments: Sequence[str], width: int) -> Lines:
    """Lines end in a backslash, which a shell removes together with the line break."""
    lines = ["tfm"]
    for argument, following in itertools.zip_longest(arguments, arguments[1:], fillvalue=""):
        first, *rest = _pieces(argument, width - 4)
        is_flag = argument.startswith("--") and len(argument + following) < width // 2
        value = f" {quote(following)}" * is_flag  # which should stay on the flag's line
        if cell_len(f"{lines[-1]} {first}{value}") > width - 2:
            lines[-1] += " \\"
            lines.append(" ")
        lines[-1] += f" {first}"
        for piece in rest:  # no indent, which would become part of the argument
            lines[-1] += "\\"
            lines.append(piece)
    return [Text(line, theme.ACCENT) for line in lines]


def _pieces(argument: str, width: int) -> list[str]:
    """Quoted parts, which a shell joins into one argument. They end at a space where possible."""
    pieces = []
    while cell_len(quote(argument)) > width:
        end = min(len(argument), width)
        while end > 1 and cell_len(quote(argument[:end])) > width:
            end -= 1
        space = argument.rfind(" ", end // 2, end) + 1
        end = space if space and cell_len(quote(argument[:space])) <= width else end
        pieces.append(quote(argument[:end]))
        argument = argument[end:]
    return [*pieces, quote(argument)]


def _escape(char: str) -> str:
    if char in "\\'":
        return "\\" + char
    if visible(char) == char or char in "\n\r\t":
        return visible(char)
    return "".join(f"\\x{byte:02x}" for byte in char.encode(errors="surrogateescape"))
