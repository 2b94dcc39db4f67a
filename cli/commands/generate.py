"""`tfm generate`: reads the prompts, hands them to a `Generator`, and prints what comes back."""

import dataclasses
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfm.cli import options
from tfm.cli.console import note, warn
from tfm.model.inference.settings import (
    DEFAULT_MAX_TOKENS,
    Batch,
    Framing,
    Machine,
    Sampling,
    Search,
    check_together,
    device_for,
)
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.flags import flag
from tfm.tokenizer.readers.settings import ReadSettings, unescape

if TYPE_CHECKING:
    from tfm.cli.views.generation import Printer
    from tfm.model.inference.generate import Generator

EXAMPLES = options.examples(
    'tfm generate book "Once upon a time" --max-tokens 300 --seed 1',
    "tfm generate book --input prompts.txt --samples 3 --json",
    "tfm generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --quantize int8",
    'tfm generate google-bert/bert-base-uncased "She wore a beautiful [MASK] to the party."',
    "tfm generate names --samples 20 --new-only",
    "tfm generate translator --input english.txt > german.txt",
)


@dataclass(frozen=True)
class Output:
    """Output."""

    json: bool = flag(False, "Print each result as JSON, one object on a line.")
    echo: bool = flag(True, "Print the prompt before its continuation. On by default.")
    copied: bool = flag(False, "Report the longest passage copied from the training text.")


@options.with_settings
def command(
    model: options.Model,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="PROMPT",
            help="A text to continue, translate or label, or one with a [MASK]; - is stdin.",
            show_default=False,
        ),
    ] = None,
    *,
    input: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="One prompt or sentence on each line; - is stdin.",
            rich_help_panel="Many prompts",
        ),
    ] = None,
    quantize: options.Quantize = None,
    device: options.Device = "auto",
    sampling: Sampling,
    search: Search,
    batch: Batch,
    reading: Annotated[
        ReadSettings, options.Without(("separator", "source_field", "target_field"))
    ],
    framing: Framing,
    output: Output,
    machine: Machine,
) -> None:
    """Continue a text, hold a conversation, translate, fill in a blank or label a text."""
    device = device_for(device, quantize)
    check_together(sampling, search)
    sampling = dataclasses.replace(sampling, stop=[unescape(stop) for stop in sampling.stop or ()])
    texts = _read_texts(prompt, input, reading)

    from tfm.model.inference.loading import load_for_inference

    new_tokens = sampling.max_tokens or DEFAULT_MAX_TOKENS
    loaded = load_for_inference(
        model, device, quantize, note, kernels=machine.kernels, new_tokens=new_tokens
    )

    from tfm.cli.views.generation import Printer
    from tfm.model.inference.generate import Generator
    from tfm.model.inference.machine import running_on
    from tfm.model.inference.prompts import suggest_line_break

    suggest_line_break(prompt or "", warn)
    with running_on(machine):
        generator = Generator(loaded, sampling, search, framing, warn, note)
        printer = Printer(generator, json=output.json, echo=output.echo, copied=output.copied)
        if generator.task != "continue":
            printer.print_all(_lines(generator, texts, input, reading), batch.batch_size)
        elif framing.chat and texts is None:
            _converse(generator, printer, reading)
        elif input is None and not (output.json or printer.lists):
            (text,) = texts or _no_prompt(printer)
            printer.stream(text, generator.stream(text))
        else:
            printer.print_all(_no_prompt(printer) if texts is None else texts, batch.batch_size)


def _read_texts(prompt: str | None, file: str | None, reading: ReadSettings) -> list[str] | None:
    """None if there is neither a prompt nor a file."""
    from tfm.tokenizer.readers.small_files import read_lines, read_text

    if file is not None:
        if prompt is not None:
            raise UsageError("There is both a PROMPT and an --input file. Give one of them.")
        return list(read_lines(file, reading, note))
    if prompt == "-":
        return [read_text("-", reading, note).removesuffix("\n")]
    if prompt and Path(prompt).suffix and os.path.isfile(prompt):  # noqa: PTH113 - never raises
        warn(f"The name '{prompt}' is the prompt. To read the file, give --input {prompt}.")
    return None if prompt is None else [prompt]


def _no_prompt(printer: "Printer") -> list[str]:
    if not (sys.stdin.isatty() or printer.lists):  # a list is usually sampled without one
        note("There is no PROMPT, so the model starts afresh. To read one from stdin, give -.")
    return [""]


def _lines(
    generator: "Generator", texts: list[str] | None, file: str | None, reading: ReadSettings
) -> list[str]:
    """The input of a model that has nothing to say without one, so that stdin is implied."""
    from tfm.model.inference.tasks import TASKS
    from tfm.tokenizer.readers.small_files import read_lines

    if texts is not None:
        by_line = file is None and generator.task in ("translate", "fill")
        return texts[0].split("\n") if by_line else texts
    if sys.stdin.isatty():
        raise UsageError(
            f"{generator.model.name} can {TASKS[generator.task]}. Give a PROMPT or --input FILE."
        )
    return list(read_lines("-", reading, note))


def _converse(generator: "Generator", printer: "Printer", reading: ReadSettings) -> None:
    from tfm.cli.views.chat_line import typed_messages
    from tfm.tokenizer.readers.small_files import read_lines

    conversation = generator.conversation()
    questions = typed_messages() if sys.stdin.isatty() else read_lines("-", reading, note)
    for turn, question in enumerate(questions):
        if question.strip():
            events = generator.stream(conversation.ask(question, note))
            try:
                conversation.answered(printer.stream(question, events, turn).text)
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                conversation.withdraw()
                note("\nStopped. That question is forgotten.")
