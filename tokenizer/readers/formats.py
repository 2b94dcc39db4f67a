"""Whether a file is plain text, JSON Lines or a table, and the reader for each."""

import collections
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tfm.tokenizer.readers.conversations import find_layout
from tfm.tokenizer.readers.dialects import Dialect, find_header_mark
from tfm.tokenizer.readers.records import is_record, read_records, read_values
from tfm.tokenizer.readers.source import Source
from tfm.tokenizer.readers.tables import header_test, read_rows, read_table

_LIST_OF_RECORDS = re.compile(r'\s*\[\s*\{\s*"')
_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".tab": "csv",
}


def stated_format(source: Source) -> str | None:
    """The format that the user or the file's name gives."""
    return source.settings.input_format or _BY_SUFFIX.get(source.suffix)


def find_format(source: Source, pair: bool = False) -> str:
    """The stated format, or else the one that the first lines show. Pairs are never plain text."""
    if stated := stated_format(source):
        return stated
    # Not `lines()`: plain text may be one endless line.
    head = [line for line in next(source.blocks()).split("\n", 20)[:20] if line.strip()]
    if head and (all(map(is_record, head[:2])) or _LIST_OF_RECORDS.match("".join(head[:3]))):
        found = "jsonl"
    elif pair or source.settings.delimiter or _starts_as_a_table(source, head):
        found = "csv"
    else:
        return "text"
    if not pair:
        kind = "JSON records" if found == "jsonl" else "a table"
        source.notify(f"{source.name} is read as {kind}. If it is not, give --input-format text.")
    return found


def read_fields(source: Source, format: str, pair: bool = False) -> Iterator[list[str]]:
    """From each record or row, [text] or [source, target]."""
    return (read_records if format == "jsonl" else read_table)(source, pair)


def read_whole_records(source: Source, format: str) -> Iterator[tuple[str, Any]]:
    """Each record or row with all its fields, after the words that say where it is."""
    if format == "jsonl":
        yield from ((f"{source.name}, {place}", value) for place, value in read_values(source))
        return
    names, rows = read_rows(source, lambda cells: _is_header(source, cells), columns=1)
    for count, (line, cells) in enumerate(rows, 1):
        place = f"{source.name}, record {count:,}, line {line:,}"
        yield place, dict(zip(names, cells, strict=True))


def conversation_layout(source: Source, format: str) -> str | None:
    """The layout of most of the first records, if they are conversations."""
    head = itertools.islice(read_whole_records(source, format), 100)
    layouts = collections.Counter(find_layout(record) for _, record in head)
    others = layouts.pop(None, 0)
    return layouts.most_common(1)[0][0] if layouts.total() >= max(others, 1) else None


def _is_header(source: Source, cells: list[str]) -> bool:
    names_a_chat = find_layout(dict.fromkeys(cell for cell in cells[:100] if len(cell) < 40))
    return bool(names_a_chat) or header_test(source, pair=False)(cells)


def _starts_as_a_table(source: Source, head: list[str]) -> bool:
    """A header with a text column, then rows like it. Prose may well begin "Text, and more"."""
    mark = find_header_mark([line[:1000] for line in head[:1]], lambda row: _is_header(source, row))
    if mark is None:
        return False
    try:
        widths = [len(cells) for _, cells in Dialect(mark).parse(head, strict=False)]
    except ValueError:
        return False
    return len(widths) > 2 and len(set(widths[:-1])) == 1  # the last row may be cut short
