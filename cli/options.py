"""The arguments that commands share, and the bridge from settings dataclasses to flags."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

import typer

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A run (RUN@last is its last checkpoint), a Hugging Face folder or a hub name.",
        show_default=False,
    ),
]
Device = Annotated[
    str, typer.Option("--device", metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]


def examples(*commands: str) -> str:
    """The epilog of a command's help."""
    return "\n\n".join(["Examples:", *commands])


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each dataclass parameter of a command into a panel of flags, one for each field.

    A setting's name, type, default, help and checks then stand once, in the library, and serve
    the command line, TOML files and the Python API alike. A field's `metadata` holds its "help"
    and, optionally, a "metavar" and a "flag" to use instead of its name. The first line of the
    class's docstring titles the panel.
    """
    own = inspect.signature(command, eval_str=True).parameters.values()
    groups = {p.name: p.annotation for p in own if dataclasses.is_dataclass(p.annotation)}
    parameters = [p for p in own if p.name not in groups]
    parameters += [flag for group in groups.values() for flag in _flags(group)]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run


def _flags(group: Any) -> list[inspect.Parameter]:
    types = typing.get_type_hints(group)
    flags = []
    for field in dataclasses.fields(group):
        # A switch that is off by default needs no --no-… twin.
        names = ["--" + field.name.replace("_", "-")] if field.default is False else []
        if "flag" in field.metadata:
            names = ["--" + field.metadata["flag"]]
        option = typer.Option(
            *names,
            help=field.metadata["help"],
            metavar=field.metadata.get("metavar"),
            rich_help_panel=group.__doc__.splitlines()[0].rstrip("."),
        )
        annotation = Annotated[types[field.name], option]  # type: ignore[valid-type]
        flags.append(
            inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=field.default,
                annotation=annotation,
            )
        )
    return flags
