"""Whether a file is plain text, JSON Lines or a table, and the reader for each."""

import re
from collections.abc import Iterator

from tfm.tokenizer.readers.dialects import Dialect, find_header_mark
from tfm.tokenizer.readers.records import is_record, read_records
from tfm.tokenizer.readers.source import Source
from tfm.tokenizer.readers.tables import header_test, read_table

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


def _starts_as_a_table(source: Source, head: list[str]) -> bool:
    """A header with a text column, then rows like it. Prose may well begin "Text, and more"."""
    mark = find_header_mark([line[:1000] for line in head[:1]], header_test(source, pair=False))
    if mark is None:
        return False
    try:
        widths = [len(cells) for _, cells in Dialect(mark).parse(head, strict=False)]
    except ValueError:
        return False
    return len(widths) > 2 and len(set(widths[:-1])) == 1  # the last row may be cut short
