"""Small files that are not a corpus: one prompt, a prompt on each line, or named fields."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_SMALL_FILE
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.conversations import read_prompt, read_tools
from tfm.tokenizer.readers.examples import Examples
from tfm.tokenizer.readers.fields import find_named
from tfm.tokenizer.readers.formats import RECORD_FORMATS, find_format, stated_format
from tfm.tokenizer.readers.known_layouts import LABELS, PROMPTS, TEXT
from tfm.tokenizer.readers.layout import Example, Layout, Role
from tfm.tokenizer.readers.rows import HEADER_DEPTH, are_names
from tfm.tokenizer.readers.settings import DETECT, ReadSettings
from tfm.tokenizer.readers.source import Source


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
        yield from _lines(source, "prompt")
        return
    examples = Examples(source, format, layouts, strict=False)
    examples.announce(keeps_others=True)
    for example in examples:
        messages = read_prompt(example, settings.ignored_fields)
        while len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        is_chat = example.get("messages") or example.get("tools") or len(messages) > 1
        text = messages[0]["content"] if messages else example.get("text", "")
        values = {"prompt": messages if is_chat else text, "tools": read_tools(example)}
        yield _with_values(example, values, source)


def read_text_pairs(
    path: Path | str, settings: ReadSettings = DETECT, notify: Notify = ignore
) -> Iterator[Example]:
    """A "prompt" and its "text_pair" from each row, found as in a classifier's training data."""
    first, second, _ = LABELS[0].roles
    layouts = [Layout("text", (first, replace(second, optional=False)), ignores=("label",))]
    source = Source(path, settings, notify)
    examples = _as_examples(source, layouts)
    examples.announce(keeps_others=True)
    for example in examples:
        values = {"prompt": example["text"], "text_pair": example.get("text_pair", "")}
        yield _with_values(example, values, source)


def _with_values(example: Example, values: dict[str, Any], source: Source) -> Example:
    """The "delimiter" is for writing its row to a .csv file. From a TSV file, that is a comma."""
    is_tsv = source.delimiter == "\t" and source.suffix != ".csv"
    return replace(example, values=values | {"delimiter": "," if is_tsv else source.delimiter})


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
    cell are kept, since " Mary" and "Mary" are different tokens. In a plain file, each line that
    is not empty is that first field.
    """
    roles = tuple(Role(name, (name,), optional=name != names[0]) for name in names)
    layouts = [Layout("named", roles, takes_others=True, keeps_spaces=True)]
    source = Source(path, settings, notify)
    if find_format(source, layouts) in RECORD_FORMATS or _has_columns(source, names):
        examples: Iterable[Example] = _as_examples(source, layouts)
    else:
        examples = (line for line in _lines(source, names[0]) if line[names[0]].strip())
    for example in examples:
        yield example.where, {name: example.get(name, "") for name in names}


def _lines(source: Source, role: str) -> Iterator[Example]:
    for number, line in enumerate(source.sentences(), 1):
        yield Example(f"{source.name}, line {number:,}", {role: line}, {})


def _has_columns(source: Source, names: Sequence[str]) -> bool:
    """Whether the first lines have a header, or all have tabs."""
    lines = [line for line in source.start().split("\n")[:HEADER_DEPTH] if line.strip()]
    rows = [re.split(r" *[\t,;|] *", line.replace('"', "")) for line in lines]
    for number, cells in enumerate(rows):
        below = [len(row) for row in rows[number + 1 :]]
        heads_others = 1 < len(cells) <= min(below, default=0) and all(map(str.isidentifier, cells))
        if heads_others or (are_names(cells) and find_named(cells, names)):
            return True
    return all("\t" in line.strip() for line in lines)


def _as_examples(source: Source, layouts: Sequence[Layout]) -> Examples:
    """A file that must hold records, so it is a table unless it is in another such format."""
    format = find_format(source, layouts)
    return Examples(source, format if format in RECORD_FORMATS else "csv", layouts, strict=False)
