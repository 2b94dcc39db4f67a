"""The `tfm` program: its commands, and how every failure becomes one message and an exit code."""

import contextlib
import errno
import importlib
import io
import os
import sys
from typing import Annotated, Any

import typer

from tfm.cli.console import report_error, write
from tfm.cli.help import Command, Program
from tfm.tokenizer.common.errors import TfmError, UsageError

# Each is a module of `commands` with a function `command` and its `EXAMPLES`.
COMMANDS = (
    "demo",
    "tokenize",
    "train",
    "generate",
    "explain-attention",
    "evaluate",
    "export",
    "info",
)
# What the parser raises for a wrong flag. It is click's class or typer's own, by typer's version.
_ParseError: Any = typer.BadParameter.__base__


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        write(f"tfm {version('tfm-toolkit')}\n")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """From a text file to a Transformer that you trained, can run, and can see inside."""


def build_app(only: str | None = None) -> typer.Typer:
    """The typer application. Given a command's name, it loads that command alone."""
    app = typer.Typer(
        name="tfm",
        cls=Program,
        callback=_root,
        epilog="New here? Run: tfm demo",
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [only] if only in COMMANDS else COMMANDS:
        module = importlib.import_module(f"tfm.cli.commands.{name.replace('-', '_')}")
        app.command(name, cls=Command, epilog=module.EXAMPLES)(module.command)
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a terminal that is not UTF-8 must not crash us
    try:
        sys.exit(_run(arguments or ["--help"]))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader has seen enough, as with `| head`
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (TfmError, OSError, MemoryError, RuntimeError) as error:
        message = _explain(error)
        if message is None:
            raise
        report_error(message)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _run(arguments: list[str]) -> int:
    """The exit code. The parser's complaints become UsageError, so that all errors look alike."""
    try:
        return build_app(arguments[0])(arguments, prog_name="tfm", standalone_mode=False) or 0
    except _ParseError as error:
        cause = error.format_message().replace("Value error, ", "")
        cause += "" if cause.endswith((".", "?")) else "."
        if "extra argument" in cause:
            cause += " Put quotes around a text or a path that has spaces."
        command = f"tfm {arguments[0]}" if arguments[0] in COMMANDS else "tfm"
        raise UsageError(f"{cause} See: {command} --help") from error


def _explain(error: Exception) -> str | None:
    """What to tell the user, or None for a fault in tfm itself, which deserves its traceback."""
    if isinstance(error, TfmError):
        return str(error)
    if isinstance(error, OSError):
        remedy = (
            "Free some space" if error.errno == errno.ENOSPC else "Check the path and its rights"
        )
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror or error}. {remedy}, then try again."
    # torch reports a failed allocation as a plain RuntimeError.
    if isinstance(error, MemoryError) or any(
        sign in str(error) for sign in ("out of memory", "can't allocate memory")
    ):
        return "Ran out of memory. Use a smaller model, batch or text, or close other programs."
    return None
