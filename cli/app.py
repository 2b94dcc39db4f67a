"""The `tfm` program: its commands, and how every failure becomes one message and an exit code."""

import atexit
import contextlib
import errno
import gc
import importlib
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from tfm.cli.console import console, report_error, set_up_streams, write
from tfm.cli.options import expand_paths
from tfm.model.device import usable_cores
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.files import is_disk_full

# Each is a module of `commands` with a function `command` and its `EXAMPLES`. A command with many
# flags also has `--help-all`, and `COMMON_FLAGS`: the few that `--help` shows.
COMMANDS = (
    "demo",
    "learn",
    "tokenize",
    "train",
    "generate",
    "explain-attention",
    "explain-prediction",
    "evaluate",
    "export",
    "info",
)
# What the parser raises for a wrong flag. It is click's class or typer's own, by typer's version.
_ParseError: Any = typer.BadParameter.__base__


class _OwnHelp:
    def format_help(self, ctx: Any, formatter: Any) -> None:
        from tfm.cli.views.help import page

        common = getattr(_module(ctx.info_name), "COMMON_FLAGS", None) if ctx.parent else None
        console().print(page(self, ctx, common), crop=False)


class _Program(_OwnHelp, TyperGroup):
    pass


class _Command(_OwnHelp, TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        expand_paths(self.params, ctx.params)
        # torch reads this as it loads. Its own count ignores quotas and efficiency cores.
        os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))
        return super().invoke(ctx)


def _module(command: str) -> Any:
    return importlib.import_module(f"tfm.cli.commands.{command.replace('-', '_')}")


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
        cls=_Program,
        callback=_root,
        epilog="New here? Run: tfm demo",
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [only] if only in COMMANDS else COMMANDS:
        module = _module(name)
        app.command(name, cls=_Command, epilog=module.EXAMPLES)(module.command)
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    set_up_streams()
    atexit.register(gc.freeze)  # or Python spends half a second collecting torch's objects at exit
    try:
        code = _run(arguments or ["--help"])
        sys.stdout.flush()  # so that a closed pipe or a full disk is noticed here
        sys.exit(code)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except (TfmError, OSError, MemoryError, RuntimeError) as error:
        if _is_closed_pipe(error):  # the reader has seen enough, as with `| head`
            with contextlib.suppress(OSError):  # Python would flush again at exit, and complain
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        message = _explain(error)
        if message is None:
            raise
        report_error(message)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _run(arguments: list[str]) -> int:
    """Run a command and return its exit code. A command finds this function as `context.obj`.

    The parser's complaints become UsageError, so that all errors look alike.
    """
    try:
        app = build_app(arguments[0])
        return app(arguments, prog_name="tfm", standalone_mode=False, obj=_run) or 0
    except _ParseError as error:
        cause = error.format_message().replace("Value error, ", "")
        cause += "" if cause.endswith((".", "?")) else "."
        if "extra argument" in cause:
            cause += " Put quotes around a text or a path that has spaces."
        command = f"tfm {arguments[0]}" if arguments[0] in COMMANDS else "tfm"
        raise UsageError(f"{cause} See: {command} --help") from error


def _is_closed_pipe(error: Exception) -> bool:
    """On Windows, writing to a closed pipe fails with "Invalid argument" and names no file."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None and not getattr(error, "winerror", None)
    return isinstance(error, BrokenPipeError)


def _explain(error: Exception) -> str | None:
    """What to tell the user, or None for a fault in tfm itself, which deserves its traceback."""
    if isinstance(error, TfmError):
        return str(error)
    if isinstance(error, OSError):
        remedy = "Free some space" if is_disk_full(error) else "Check the path and its rights"
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror or error}. {remedy}, then try again."
    # torch reports a failed allocation as a RuntimeError, whose words depend on the platform.
    if isinstance(error, MemoryError) or any(
        sign in str(error)
        for sign in ("out of memory", "can't allocate memory", "not enough memory")
    ):
        return "Ran out of memory. Use a smaller model, batch or text, or close other programs."
    return None
