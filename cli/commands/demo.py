"""`tfm demo`: a tour that runs the real commands, and shows each before it does."""

import itertools
from pathlib import Path
from typing import Annotated, Literal

import typer

from tfm.cli import options
from tfm.cli.console import command_line, show
from tfm.model.device import check_device_name
from tfm.model.training.settings import parse_duration
from tfm.tokenizer.common.files import require_free, write_file

EXAMPLES = options.examples("tfm demo", "tfm demo --task dates -o dates")

Step = tuple[str, list[object]]  # what it is for, and the command's arguments


def command(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="RUN", help="Where to train. Default: demo-run."),
    ] = None,
    task: Annotated[
        Literal["text", "dates"],
        typer.Option(help="Write like Python's manual, or turn '3 March 1999' into 1999-03-03."),
    ] = "text",
    time: Annotated[str, typer.Option(metavar="TIME", help="How long to train.")] = "40s",
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """See it all in a minute: tokenize, train, generate and draw attention."""
    parse_duration(time)
    check_device_name(device)
    run = output or next(path for path in _names() if not (path.exists() or _data(path).exists()))
    if not (run.is_dir() and not any(run.iterdir())):
        require_free(run, force)
    require_free(_data(run), force)

    from rich.text import Text

    from tfm.cli.app import build_app
    from tfm.cli.views import theme
    from tfm.cli.views.facts import commands

    steps = (_text_tour if task == "text" else _dates_tour)(run, _data(run), time)
    for number, (purpose, arguments) in enumerate(steps, start=1):
        if force and "-o" in arguments:
            arguments.append("--force")
        if device != "auto" and arguments[0] != "tokenize":
            arguments += ["--device", device]
        show(Text(), commands(f"{number}. {purpose}", [f"$ {command_line(*arguments)}"]), Text())
        words = [str(argument) for argument in arguments]
        if code := build_app(words[0])(words, prog_name="tfm", standalone_mode=False):
            raise typer.Exit(code)
    show(Text(), Text("That was all of it.", theme.GOOD))
    show(commands("Now with a text of your own", ["tfm train book.txt -o book"]))


def _text_tour(run: Path, data: Path, time: str) -> list[Step]:
    from tfm.cli.demos.data import python_documentation

    text, tokenizer = data / "manual.txt", data / "tokenizer.json"
    write_file(text, python_documentation())
    sentence = "If the object has no such attribute, it raises an exception."
    return [
        (
            "Learn a vocabulary from Python's own manual",
            ["tokenize", text, "-o", tokenizer, "--vocab-size", 1024],
        ),
        ("Cut a sentence into tokens", ["tokenize", "--tokenizer", tokenizer, "--text", sentence]),
        (
            "Train a Transformer to predict the next token",
            ["train", text, "--tokenizer", tokenizer, "-o", run, "--time", time],
        ),
        ("Let it write", ["generate", run, "A function", "--max-tokens", 80, "--seed", 1]),
        ("See where its attention goes", ["explain-attention", run, sentence]),
    ]


def _dates_tour(run: Path, data: Path, time: str) -> list[Step]:
    from tfm.cli.demos.data import date_pairs

    train, test = data / "train.tsv", data / "unseen.tsv"
    for path, table in zip((train, test), date_pairs(20_000, 1_000), strict=True):
        write_file(path, table)
    training = ["train", "--pairs", train, "-o", run, "--time", time, "--vocab-size", 257]
    return [
        ("Train an encoder-decoder on dates, one character to a token", training),
        ("Let it rewrite a date that it has never seen", ["generate", run, "3 March 1999"]),
        ("Score it on a thousand more", ["evaluate", run, "--pairs", test]),
        ("See where it looks as it writes", ["explain-attention", run, "3 March 1999"]),
    ]


def _names() -> "itertools.chain[Path]":
    return itertools.chain([Path("demo-run")], (Path(f"demo-run-{n}") for n in itertools.count(2)))


def _data(run: Path) -> Path:
    """Beside the run, because training wants its folder empty."""
    return Path(f"{run if run.name not in ('', '..') else run.resolve()}-data")
