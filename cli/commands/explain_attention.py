"""`tfm explain-attention`: see inside a model as it reads a text."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tfm.cli import options
from tfm.cli.console import note, warn
from tfm.cli.explain.settings import FORMATS, Experiment, Focus, Subject, Theme
from tfm.model.device import check_device_name
from tfm.model.inspection.limits import MAX_CHARACTERS, check_text
from tfm.tokenizer.common.errors import UsageError

EXAMPLES = options.examples(
    'tfm explain-attention book "To be, or not to be"',
    'tfm explain-attention book "To be, or not to be" --head 1.0 --head 2.3',
    'tfm explain-attention bert-base-uncased "The dog ran as it rained." --token it',
    'tfm explain-attention gpt2 "The cat sat" --view steps',
    "tfm explain-attention gpt2 --ablate 5.1,5.5,6.9,7.2,7.10",
    'tfm explain-attention book "To be, or not to be" -i',
)


@options.with_settings
def command(
    model: options.Model,
    text: Annotated[
        str | None,
        typer.Argument(
            metavar="TEXT", help="The text, or - for stdin. Without one, a sample sentence."
        ),
    ] = None,
    *,
    focus: Focus,
    subject: Subject,
    experiment: Experiment,
    interactive: Annotated[
        bool, typer.Option("--interactive", "-i", help="Explore with the keyboard.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write an .svg, .html, .json, .csv or .npz."
        ),
    ] = None,
    as_json: options.Json = False,
    force: options.Force = False,
    theme: Annotated[
        Theme,
        typer.Option("--theme", metavar="NAME", help="Colours for a dark or a light background."),
    ] = "auto",
    device: options.Device = "auto",
) -> None:
    """See what a model attends to, head by head and step by step."""
    check_device_name(device)
    if interactive:
        _check_interactive(bool(output or as_json or experiment.ablate or experiment.compares))
    if output is not None:
        _check_output(output, force, "-" if text == "-" else subject.input)
    text = _read(text, subject)
    for given in (text, subject.target, experiment.compare):
        if given is not None:
            check_text(given)
    from tfm.model.storage.locate import locate

    for name in filter(None, (model, experiment.compare_model)):
        locate(name, note)  # a mistyped name fails here, before the slow import of torch

    from tfm.cli.explain import running

    request = running.Request(model, text, focus, subject, experiment, device, theme)
    if interactive:
        running.explore(request)
    elif output is not None:
        running.write_view(request, output, as_json)
    elif as_json:
        running.print_json(request)
    else:
        running.print_view(request)


def _check_interactive(has_other_job: bool) -> None:
    if has_other_job:
        raise UsageError("-i cannot go with -o, --json, --ablate or --compare. Leave one out.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("-i needs a terminal for both input and output. Try -o attention.html.")


def _check_output(output: Path, force: bool, source: str | None) -> None:
    from tfm.model.storage.overwrite import check_file

    if output.suffix.lower() not in FORMATS:
        raise UsageError(f"Cannot tell the format of {output}. End it in {', '.join(FORMATS)}.")
    check_file(output, force, [source])


def _read(text: str | None, subject: Subject) -> str | None:
    if text is not None and subject.input is not None:
        raise UsageError("There is both a TEXT and an --input. Give one of them.")
    path = "-" if text == "-" else subject.input
    if path is None:
        return text
    from tfm.tokenizer.readers.settings import ReadSettings
    from tfm.tokenizer.readers.source import Source

    read = ""
    for block in Source(path, ReadSettings(encoding=subject.encoding), warn).blocks():
        read += block
        if len(read) > MAX_CHARACTERS + 1:
            break  # it will be refused, so the rest need not be read
    return read.removesuffix("\n")
