"""`tfm generate`: reads the prompts, hands them to a `Generator`, and prints what comes back."""

import dataclasses
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfm.cli import options
from tfm.cli.commands.own_code import WithCode, own_code
from tfm.cli.console import note, warn
from tfm.cli.output.flags import Destination, OutputFile, ThemeName
from tfm.model.inference.settings import (
    DEFAULT_MAX_TOKENS,
    Batch,
    Framing,
    Machine,
    Sampling,
    Search,
    Steering,
    check_together,
    device_for,
)
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.flags import flag
from tfm.tokenizer.readers.settings import ReadSettings, unescape

if TYPE_CHECKING:
    from tfm.cli.views.generation import Printer, Row
    from tfm.model.inference.generate import Generator
    from tfm.tokenizer.readers.layout import Example

EXAMPLES = options.examples(
    'tfm generate book "Once upon a time" --max-tokens 300 --seed 1',
    "tfm generate book --input prompts.txt --samples 3 --json",
    "tfm generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --quantize int8",
    'tfm generate google-bert/bert-base-uncased "She wore a beautiful [MASK] to the party."',
    'tfm generate gpt2 "The film was" --steer "I love" --away "I hate"',
    "tfm generate classifier --input new.csv -o labelled.csv",
    "tfm generate names --samples 20 --new-only",
    "tfm generate translator --input english.txt > german.txt",
)


@dataclass(frozen=True)
class Output:
    """Output."""

    json: bool = flag(False, "Print each result as JSON, one object on a line.")
    echo: bool = flag(True, "Print the prompt before its continuation. On by default.")
    copied: bool = flag(False, "Report the longest passage copied from the training text.")
    words: bool = flag(False, "For a classifier: add up to three words that decided its label.")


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
            help="A prompt on each line, or in each row or record; - is stdin.",
            rich_help_panel="Many prompts",
        ),
    ] = None,
    file: OutputFile = None,
    force: options.Force = False,
    theme: ThemeName = "auto",
    with_code: WithCode = None,
    quantize: options.Quantize = None,
    device: options.Device = "auto",
    sampling: Sampling,
    search: Search,
    batch: Batch,
    reading: Annotated[
        ReadSettings, options.Without(("separator", "label", "source_field", "target_field"))
    ],
    framing: Framing,
    steering: Steering,
    output: Output,
    machine: Machine,
) -> None:
    """Continue a text, hold a conversation, translate, fill in a blank or label a text."""
    device = device_for(device, quantize)
    check_together(sampling, search)
    sampling = dataclasses.replace(sampling, stop=[unescape(stop) for stop in sampling.stop or ()])
    destination = Destination(file, output.json, force, theme)
    destination.check([input, model, with_code])
    if file and framing.chat and prompt is None and input is None:
        raise UsageError("-o cannot keep a live conversation. Give a PROMPT or --input FILE.")
    if output.words and quantize:
        raise UsageError(
            "--words needs gradients, which packed weights lack. Leave out --quantize."
        )
    pairs = input is not None and framing.pair is None and _learned_pairs(model)
    prompts = _read_prompts(prompt, input, reading, framing.chat, pairs)

    with own_code(with_code):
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
            generator = Generator(loaded, sampling, search, framing, warn, note, steering=steering)
            printer = Printer(generator, **dataclasses.asdict(output))
            if framing.chat and prompts is None:
                _converse(generator, printer, reading)
                return
            rows = _rows(printer, prompts, reading)
            one_text = generator.task == "continue" and input is None
            if one_text and not (output.json or printer.lists or file):
                printer.stream(rows[0].text, generator.stream(rows[0].text))
            else:
                _answer_all(printer, rows, batch.batch_size, destination)


def _learned_pairs(model: str) -> bool:
    """Whether it is a run that learned to label two texts together."""
    from tfm.model.storage.layout import read_config
    from tfm.model.storage.locate import is_run, split_checkpoint

    folder = Path(split_checkpoint(model)[0])
    training = read_config(folder).training if is_run(folder) else {}
    return bool(training.get("data", {}).get("details", {}).get("pairs"))


def _read_prompts(
    prompt: str | None, file: str | None, reading: ReadSettings, chat: bool, pairs: bool = False
) -> "str | list[Example] | None":
    """The one prompt, or those of the file. None if there is neither."""
    from tfm.tokenizer.readers.small_files import read_prompts, read_text, read_text_pairs

    if file is not None:
        if prompt is not None:
            raise UsageError("There is both a PROMPT and an --input file. Give one of them.")
        examples = list((read_text_pairs if pairs else read_prompts)(file, reading, note))
        for example in examples:
            if not (chat or isinstance(example["prompt"], str)):
                raise UsageError(
                    f"{example.where} is a conversation. Add --chat, or choose a text with --field."
                )
        return examples
    if prompt == "-":
        return read_text("-", reading, note).removesuffix("\n")
    if prompt and Path(prompt).suffix and os.path.isfile(prompt):  # noqa: PTH113 - never raises
        warn(f"The name '{prompt}' is the prompt. To read the file, give --input {prompt}.")
    return prompt


def _rows(
    printer: "Printer", prompts: "str | list[Example] | None", reading: ReadSettings
) -> list["Row"]:
    """With no prompt, a decoder starts afresh. Any other model needs one, so it reads stdin."""
    from tfm.cli.views.generation import Row
    from tfm.model.inference.tasks import TASKS

    task = printer.generator.task
    if prompts is None and task == "continue":
        if not (sys.stdin.isatty() or printer.lists):  # a list is usually sampled without one
            note("There is no PROMPT, so the model starts afresh. To read one from stdin, give -.")
        return [Row("")]
    if prompts is None:
        if sys.stdin.isatty():
            name = printer.generator.model.name
            raise UsageError(f"{name} can {TASKS[task]}. Give a PROMPT or --input FILE.")
        prompts = _read_prompts(None, "-", reading, chat=False) or []
    if isinstance(prompts, str):
        by_line = task in ("translate", "fill")
        return [Row(text) for text in prompts.split("\n")] if by_line else [Row(prompts)]
    return [Row.of(example) for example in prompts]


def _answer_all(
    printer: "Printer", rows: list["Row"], batch_size: int | None, destination: Destination
) -> None:
    # Results that reach the terminal one by one show their own progress.
    results = printer.results(rows, batch_size, quiet=sys.stdout.isatty() and not destination.file)
    if destination.file is None:
        for result in results:
            printer.print(result, alone=len(rows) == 1)
        return

    from tfm.cli.output.show import show_report
    from tfm.cli.views.generation_report import report

    kept = list(results)
    show_report(report(printer, kept), dataclasses.replace(destination, as_json=False))
    if destination.as_json:
        for result in kept:
            printer.print(result)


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
