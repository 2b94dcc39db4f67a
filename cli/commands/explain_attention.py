"""`tfm explain-attention`: see inside a model as it reads a text."""

from pathlib import Path
from typing import Annotated

import typer

from tfm.cli import options
from tfm.cli.console import note, warn, write
from tfm.cli.output.flags import Destination, Interactive, OutputFile, ThemeName
from tfm.model.device import check_device_name
from tfm.model.inspection.attention.settings import Experiment, Focus, Subject
from tfm.model.inspection.limits import MAX_CHARACTERS, check_text
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.flags import as_flags

MAX_QUOTED = 300  # characters; a longer text is not repeated in the suggested command
CONVERSATION_FILES = (".json", ".jsonl")

EXAMPLES = options.examples(
    'tfm explain-attention book "To be, or not to be"',
    'tfm explain-attention book "To be, or not to be" --head 1.0 --head 2.3',
    'tfm explain-attention bert-base-uncased "The dog ran as it rained." --token it',
    'tfm explain-attention gpt2 "The cat sat" --view steps -o lesson.png',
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
    file: Annotated[
        str | None,
        typer.Option(
            "--input",
            metavar="FILE",
            help="Read the text from a file, or from stdin with -. With --chat, a .json or .jsonl "
            "file holds a whole conversation.",
            rich_help_panel="The text",
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="That file's encoding, if it cannot be told.",
            rich_help_panel="The text",
        ),
    ] = None,
    interactive: Interactive = False,
    output: OutputFile = None,
    as_json: options.Json = False,
    force: options.Force = False,
    theme: ThemeName = "auto",
    device: options.Device = "auto",
) -> None:
    """See what a model attends to, head by head and step by step."""
    check_device_name(device)
    if interactive and (experiment.ablate or experiment.compares):
        raise UsageError("-i cannot go with --ablate or --compare. Leave one out.")
    if text is not None and file is not None:
        raise UsageError("There is both a TEXT and an --input. Give one of them.")
    source = "-" if text == "-" else file
    destination = Destination(output, as_json, force, theme, interactive)
    destination.check([source, model, experiment.compare_model])
    read = text if source is None else _read(source, encoding, subject.chat)
    for given in (read, subject.target, subject.pair, experiment.compare):
        if isinstance(given, str):
            check_text(given)
    from tfm.model.storage.locate import locate

    for name in filter(None, (model, experiment.compare_model)):
        locate(name, note)  # a mistyped name fails here, before the slow import of torch

    from tfm.model.inference.prompts import suggest_line_break
    from tfm.model.inspection.attention.explain import begin_study, explain_attention
    from tfm.model.storage.loading import load_model

    def again(shown: Focus, typed: object) -> list[str]:
        """The command that shows another view of this model and text."""
        given = {"--input": file != "-" and file, "--encoding": encoding, "--seed": experiment.seed}
        given |= {"--theme": theme != "auto" and theme}
        flags = [x for flag, value in given.items() if value for x in (flag, str(value))]
        flags += as_flags(subject) + shown.arguments()
        if not isinstance(typed, str) or given["--input"]:
            return ["explain-attention", model, *flags]
        rest = [*flags, "--", typed] if typed.startswith("-") else [typed, *flags]
        return ["explain-attention", model, *rest]

    suggest_line_break(text or "", note)
    loaded = load_model(model, device, note)
    if interactive:
        from tfm.cli.explorer.app import explore
        from tfm.cli.explorer.attention import AttentionCursor
        from tfm.cli.views import paste

        cursor = AttentionCursor.at(
            begin_study(loaded, read, subject, experiment.seed, warn), focus
        )
        explore(cursor, theme)
        model = cursor.study.model.name  # RUN@STEP, if the user has moved in time
        return write(paste.one_line(again(cursor.focus(), read)) + "\n")

    from tfm.cli.output.show import show_report
    from tfm.cli.views.attention.report import next_focus, report

    explanation = explain_attention(loaded, read, focus, subject, experiment, warn)
    following, title = next_focus(explanation), "Next (or add -i to explore):"
    if isinstance(read, str) and len(read) > MAX_QUOTED and file in (None, "-"):
        read, title = "TEXT", "Next, with your text as TEXT:"
    suggestion = again(following, read) if following else []
    return show_report(report(explanation), destination, suggestion, title)


def _read(path: str, encoding: str | None, chat: bool) -> str | list[dict[str, str]]:
    """A file's text, or the messages of its first conversation."""
    from tfm.tokenizer.corpus import Corpus
    from tfm.tokenizer.readers.settings import ReadSettings
    from tfm.tokenizer.readers.source import Source

    settings = ReadSettings(encoding=encoding)
    if chat and Path(path).suffix.lower() in CONVERSATION_FILES:
        conversations = Corpus([path], settings, warn).conversations()
        if (first := next(conversations, None)) is None:
            raise UsageError(f'{path} holds no conversation. Give it {{"messages": [...]}}.')
        if next(conversations, None):
            note(f"{path} holds several conversations. The first is explained.")
        return first.messages
    read = ""
    for block in Source(path, settings, warn).blocks():
        read += block
        if len(read) > MAX_CHARACTERS + 1:
            break  # it will be refused, so the rest need not be read
    return read.removesuffix("\n")
