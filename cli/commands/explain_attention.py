"""`tfm explain-attention`: see inside a model as it reads a text."""

from pathlib import Path
from typing import Annotated

import typer

from tfm.cli import options
from tfm.cli.commands.own_code import WithCode
from tfm.cli.console import note, warn
from tfm.cli.explaining import Running, explain_and_show
from tfm.cli.output.flags import Destination, Interactive, OutputFile, ThemeName
from tfm.model.inspection.settings import (
    MAX_CHARACTERS,
    AttentionSettings,
    TextOrChat,
    TextSettings,
    check_text,
)
from tfm.tokenizer.common.errors import UsageError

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
    settings: AttentionSettings,
    text_settings: TextSettings,
    running: Running,
    file: Annotated[
        str | None,
        typer.Option(
            "--input",
            metavar="FILE",
            help="Read the text from a file, or from stdin with -. With --chat, a .json or .jsonl "
            "file holds a whole conversation.",
            rich_help_panel="How the text is read",
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="That file's encoding, if it cannot be told.",
            rich_help_panel="How the text is read",
        ),
    ] = None,
    interactive: Interactive = False,
    output: OutputFile = None,
    as_json: options.Json = False,
    force: options.Force = False,
    theme: ThemeName = "auto",
    with_code: WithCode = None,
) -> None:
    """See what a model attends to, head by head and step by step."""
    from tfm.model.storage.locate import locate

    if interactive and (settings.ablate or settings.compares):
        raise UsageError("-i cannot go with --ablate or --compare. Leave one out.")
    if text is not None and file is not None:
        raise UsageError("There is both a TEXT and an --input. Give one of them.")
    source = "-" if text == "-" else file
    destination = Destination(output, as_json, force, theme, interactive)
    destination.check([with_code, source, model, settings.compare_model])
    read = text if source is None else _read(source, encoding, text_settings.chat)
    if isinstance(read, str):
        check_text(read)
    if settings.compare_model is not None:
        locate(settings.compare_model, note)
    flags = [] if file is None or file == "-" else ["--input", file]
    if flags and encoding:
        flags += ["--encoding", encoding]
    explain_and_show(
        model, read, text_settings, settings, running, with_code, destination, text_flags=flags
    )


def _read(path: str, encoding: str | None, chat: bool) -> TextOrChat:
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
            note(f"{path} holds several conversations. The first whole one is explained.")
        return first.messages
    read = ""
    for block in Source(path, settings, warn).blocks():
        read += block
        if len(read) > MAX_CHARACTERS + 1:
            break  # it will be refused, so the rest need not be read
    return read.removesuffix("\n")
