"""The pages of `--help`.

typer's own show Python's types, such as `<bool>` and `<list[Path]>`, and change from one release to
the next. These are plain columns, and need no rich, which keeps them quick.
"""

import os
import shutil
import textwrap
from collections.abc import Iterable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

Row = tuple[str, str]  # what to type, and what it means

_WIDEST = 100
_MARGIN = 26  # a longer flag gets a line of its own


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        arguments = [_usage(p) for p in parameters if p.param_type_name == "argument"]
        title, *examples = (self.epilog or "").split("\n\n")
        # Examples are never wrapped, so that they can be pasted.
        ending = "\n".join([_heading(title), *(f"  {example}" for example in examples)])
        usage = " ".join([ctx.command_path, *arguments, "[OPTIONS]"])
        formatter.write(_page(usage, self.help, _panels(parameters), ending))


class Program(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        commands = [(name, command.help or "") for name, command in self.commands.items()]
        panels = {"Commands": commands} | _panels(self.get_params(ctx))
        usage = f"{ctx.command_path} COMMAND [OPTIONS]"
        formatter.write(_page(usage, self.help, panels, self.epilog or ""))


def spelling(parameter: Any) -> str:
    """What to type: `MODEL`, `--output, -o RUN`, `--format hf|gguf` or `--echo, --no-echo`."""
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper()).strip("[].")
    names = ", ".join([*sorted(parameter.opts, key=len, reverse=True), *parameter.secondary_opts])
    if parameter.is_flag:
        return names
    kind = getattr(parameter, "type_descriptor", None) or parameter.type  # by typer's version
    choices = "|".join(getattr(kind, "choices", None) or ())
    return f"{names} {parameter.metavar or choices or parameter.name.upper()}"


def meaning(parameter: Any) -> str:
    has_default = parameter.default and not isinstance(parameter.default, bool)
    return (parameter.help or "") + (f" Default: {parameter.default}." if has_default else "")


def _usage(argument: Any) -> str:
    name = spelling(argument) + "..." * (argument.nargs != 1)
    return name if argument.required else f"[{name}]"


def _panels(parameters: Iterable[Any]) -> dict[str, list[Row]]:
    panels: dict[str, list[Row]] = {"Arguments": [], "Options": []}
    for parameter in parameters:
        usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
        rows = panels.setdefault(getattr(parameter, "rich_help_panel", None) or usual, [])
        rows.append((spelling(parameter), meaning(parameter)))
    return panels


def _page(usage: str, summary: str | None, panels: dict[str, list[Row]], ending: str) -> str:
    blocks = [f"{_heading('Usage:')} {usage}", _wrap(summary or "", margin=0)]
    for title, rows in panels.items():
        if rows:
            blocks.append("\n".join([_heading(f"{title}:"), *(_row(*row) for row in rows)]))
    return "\n\n".join([*blocks, ending])


def _row(name: str, words: str) -> str:
    label = "  " + typer.style(name, fg=None if os.environ.get("NO_COLOR") else "cyan")
    text, used = _wrap(words, _MARGIN), 2 + len(name)
    return label + (text[used:] if used + 2 <= _MARGIN else f"\n{text}")


def _wrap(text: str, margin: int) -> str:
    width = max(min(shutil.get_terminal_size().columns, _WIDEST), margin + 20)
    lines = textwrap.wrap(text, width - margin, break_on_hyphens=False, break_long_words=False)
    return "\n".join(" " * margin + line for line in lines)


def _heading(title: str) -> str:
    return typer.style(title, bold=True)
