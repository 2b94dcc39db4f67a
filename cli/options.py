"""The arguments that commands share, and the bridge from settings dataclasses to flags."""

import dataclasses
import functools
import glob
import inspect
import os
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from tfm.cli.console import console
from tfm.model.inference.settings import Quantization
from tfm.tokenizer.common.errors import UsageError

Fields = list[dataclasses.Field[Any]]

_PATH_METAVARS = ("FILE", "FOLDER", "PATH", "RUN")

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A run (or its RUN@last or RUN@STEP), a Hugging Face folder or a hub name.",
        show_default=False,
    ),
]
Files = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[FILE]...", help="Text files or folders; - is stdin.", show_default=False
    ),
]
Device = Annotated[
    str, typer.Option("--device", metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")
]
Quantize = Annotated[
    Quantization | None,
    typer.Option(
        help="Run on the CPU with 8-bit weights (faster, nearly as good) or 4-bit (faster still, "
        "noticeably worse)."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]


def _print_all_help(context: typer.Context, wanted: bool) -> None:
    if wanted:
        from tfm.cli.views.help import page

        console().print(page(context.command, context), crop=False)
        raise typer.Exit


HelpAll = Annotated[
    bool,
    typer.Option("--help-all", callback=_print_all_help, is_eager=True, help="Show every flag."),
]


def examples(*commands: str) -> str:
    """The epilog of a command's help."""
    return "\n\n".join(["Examples:", *commands])


def expand_paths(parameters: Iterable[Any], values: dict[str, Any]) -> None:
    """Expand `~`, `*` and `?` in the values that name files, which no Windows shell does.

    typer could expand every argument, but would then turn the prompt "Why?" into a file's name.
    """
    for parameter in parameters:
        value = values.get(parameter.name)
        if value and parameter.param_type_name == "argument" and parameter.nargs != 1:
            values[parameter.name] = [path for name in value for path in _matches(name)]
        elif isinstance(value, str | Path) and parameter.metavar in _PATH_METAVARS:
            first, *others = _matches(value, wildcards=parameter.name != "output")
            if others:
                raise UsageError(
                    f"{value} matches {1 + len(others)} files, and {parameter.opts[0]} takes one. "
                    "Name the one that you mean."
                )
            values[parameter.name] = first


def _matches(name: str | Path, wildcards: bool = True) -> list[str | Path]:
    """The paths that a name stands for, in its own type. Without a match it stands for itself."""
    if os.path.lexists(name):
        return [name]
    path = os.path.expanduser(name)  # noqa: PTH111 - Path's own fails on an unknown ~user
    pattern = path.replace("[", "[[]")  # on Windows, brackets are ordinary characters
    found = sorted(glob.glob(pattern, recursive=True)) if wildcards else []  # noqa: PTH207
    return [type(name)(match) for match in found or [path]]


@dataclasses.dataclass(frozen=True)
class Without:
    """The fields of a settings dataclass that a command has no use for."""

    names: tuple[str, ...] = ()


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each dataclass parameter of a command into a panel of flags, one for each field.

    A setting's name, type, default, help and checks then stand once, in the library, and serve
    the command line, TOML files and the Python API alike. A field is made by `flags.flag`, and
    its metadata may hold a "flag" to use instead of its name. The first line of the class's
    docstring titles the panel. `Annotated[Settings, Without(...)]` leaves fields out.
    """
    own = inspect.signature(command, eval_str=True).parameters.values()
    groups = {p.name: found for p in own if (found := _group(p.annotation))}
    parameters = [p for p in own if p.name not in groups]
    parameters += [flag for group, fields in groups.values() for flag in _flags(group, fields)]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, (group, fields) in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields})
        command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run


def _group(annotation: Any) -> tuple[Any, Fields] | None:
    """A parameter's dataclass and the fields that become flags, if it is one."""
    group, without = annotation, Without()
    if typing.get_origin(annotation) is Annotated:
        group, without = typing.get_args(annotation)[:2]
    if not dataclasses.is_dataclass(group):
        return None
    return group, [field for field in dataclasses.fields(group) if field.name not in without.names]


def _flags(group: Any, fields: Fields) -> list[inspect.Parameter]:
    types = typing.get_type_hints(group)
    flags = []
    for field in fields:
        # A switch that is off by default needs no --no-… form.
        names = ["--" + field.name.replace("_", "-")] if field.default is False else []
        if "flag" in field.metadata:
            names = ["--" + field.metadata["flag"]]
        option = typer.Option(
            *names,
            help=field.metadata["help"],
            metavar=field.metadata.get("metavar") or None,
            rich_help_panel=group.__doc__.splitlines()[0].rstrip("."),
        )
        annotation: Any = Annotated[types[field.name], option]
        flags.append(
            inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=field.default,
                annotation=annotation,
            )
        )
    return flags
