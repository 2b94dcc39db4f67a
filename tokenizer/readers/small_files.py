"""Small files that are not a corpus: one prompt, a prompt on each line, or named fields."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_SMALL_FILE
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.conversations import read_prompt, read_tools
from tfm.tokenizer.readers.examples import Examples
from tfm.tokenizer.readers.fields import find_named, fold, is_empty
from tfm.tokenizer.readers.formats import find_format, read_records, stated_format
from tfm.tokenizer.readers.known_layouts import PROMPTS, TEXT
from tfm.tokenizer.readers.layout import Example, Layout, Role
from tfm.tokenizer.readers.settings import DETECT, ReadSettings
from tfm.tokenizer.readers.source import Source
from tfm.tokenizer.readers.tables import read_table


def read_text(path: Path | str, settings: ReadSettings = DETECT, notify: Notify = ignore) -> str:
    """The whole of a small file, such as a prompt or settings."""
    return Source(path, settings, notify).text(MAX_SMALL_FILE)


def read_prompts(
    path: Path | str, settings: ReadSettings = DETECT, notify: Notify = ignore
) -> Iterator[Example]:
    """A "prompt" for each line, row or record, empty ones too.

    A prompt is a text or, for a conversation, its messages up to the user's last one.
    """
    source, layouts = Source(path, settings, notify), (*TEXT, *PROMPTS)
    may_be_records = settings.field or not source.suffix
    format = find_format(source, layouts) if may_be_records else stated_format(source)
    if format in (None, "text", "lines"):
        for number, line in enumerate(source.sentences(), 1):
            yield Example(f"{source.name}, line {number:,}", {"prompt": line}, {})
        return
    examples = Examples(source, format, layouts, strict=False)
    examples.announce()
    for example in examples:
        messages = read_prompt(example, settings.ignored_fields)
        while len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        is_chat = example.get("messages") or example.get("tools") or len(messages) > 1
        text = messages[0]["content"] if messages else example.get("text", "")
        values = {"prompt": messages if is_chat else text, "tools": read_tools(example)}
        yield Example(example.where, values, example.record, example.used)


def read_lines(
    path: Path | str, settings: ReadSettings = DETECT, notify: Notify = ignore
) -> Iterator[str]:
    """`read_prompts`, where each must be a text."""
    for example in read_prompts(path, settings, notify):
        if not isinstance(example["prompt"], str):
            raise TfmError(
                f"{example.where} is a conversation. Give --chat, or choose a text with --field."
            )
        yield example["prompt"]


def read_named(
    path: Path | str, names: Sequence[str], settings: ReadSettings = DETECT, notify: Notify = ignore
) -> Iterator[tuple[str, dict[str, str]]]:
    """These fields of each record or row, after the words that say where it is.

    The file must have the first of the `names`; any other that is missing is "". Spaces in a
    cell are kept, since " Mary" and "Mary" are different tokens.
    """
    source = Source(path, settings, notify)
    layouts = [Layout("named", (Role(names[0], (names[0],)),))]
    format = stated_format(source) or find_format(source, layouts)
    if format in ("text", "lines", "csv"):
        first = fold(names[0])
        records = read_table(source, lambda row: first in map(fold, row), keep_spaces=True)
    else:
        records = read_records(source, format, layouts)
    for where, fields in records:
        found = {name: find_named(list(fields), [name]) for name in names}
        if not found[names[0]]:
            raise TfmError(
                f"{source.name} has no field '{names[0]}'. Give a table with a header, or JSON "
                f"Lines, with the fields {', '.join(names)}."
            )
        values = {name: fields[own[0]] if own else "" for name, own in found.items()}
        for name, value in values.items():
            if isinstance(value, bool):
                values[name] = str(value).lower()
            elif not isinstance(value, str):
                if not is_empty(value):
                    raise TfmError(f"{where}: '{name}' is not text. Make it one string.")
                values[name] = ""
        yield where, values
