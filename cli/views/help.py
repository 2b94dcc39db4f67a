"""The pages of `--help`.

typer's own pages show Python's types, such as `<bool>`, and wrap the examples, which then cannot be
pasted. So this file chooses the words, and rich lays them out.
"""

from collections.abc import Collection, Iterator
from typing import Any

from rich.console import RenderableType, group
from rich.constrain import Constrain
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from tfm.cli.views import theme

_PAGE_WIDTH = 100  # longer lines are hard to read
_FLAG_WIDTH = 24  # few flags are longer, and 80 columns leave 52 for the meaning


@group()
def page(
    command: Any, context: Any, only: Collection[str] | None = None
) -> Iterator[RenderableType]:
    """The help of one command, with `only` these flags, or of the program with its commands."""
    commands = getattr(command, "commands", {})
    parameters = [p for p in command.get_params(context) if not p.hidden]
    arguments = ["COMMAND"] if commands else [_usage(p) for p in parameters if _is_argument(p)]
    usage = " ".join([context.command_path, *arguments, "[OPTIONS]"])
    yield Text.assemble(("Usage:", theme.HEADING), f" {usage}\n")
    yield Constrain(Text(command.help), _PAGE_WIDTH)

    panels = {"Commands": [(name, c.help) for name, c in commands.items()], "Arguments": []}
    for parameter in parameters:
        if _is_argument(parameter):
            title = "Arguments"
        elif only is None:
            title = parameter.rich_help_panel or "Options"
        elif set(parameter.opts) & set(only):
            title = "Common options"
        else:
            continue
        panels.setdefault(title, []).append((spelling(parameter), meaning(parameter)))
    for title, rows in panels.items():
        if rows:
            yield Text(f"\n{title}:", theme.HEADING)
            yield Constrain(Padding.indent(_table(rows), 2), _PAGE_WIDTH)
    if only is not None:
        yield Text.assemble(
            "\nFor every flag: ", (f"{context.command_path} --help-all", theme.ACCENT)
        )

    title, *examples = command.epilog.split("\n\n")
    yield Text(f"\n{title}", theme.HEADING)
    yield from (Text(f"  {example}", no_wrap=True, overflow="ignore") for example in examples)


def spelling(parameter: Any) -> str:
    """What to type: `MODEL`, `--output, -o RUN`, `--format hf|gguf` or `--echo, --no-echo`."""
    if _is_argument(parameter):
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


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _usage(argument: Any) -> str:
    name = spelling(argument) + "..." * (argument.nargs != 1)
    return name if argument.required else f"[{name}]"


def _table(rows: list[tuple[str, str]]) -> Table:
    # A flag that is cut in two cannot be copied, so a longer one widens its table.
    names = [word for typed, _ in rows for word in typed.split() if word.startswith("--")]
    width = max([_FLAG_WIDTH, *map(len, names)])
    flags = Column(style=theme.ACCENT, width=width, overflow="fold")
    table = Table.grid(flags, Column(ratio=1, overflow="fold"), padding=(0, 2), expand=True)
    for row in rows:
        table.add_row(*row)
    return table
