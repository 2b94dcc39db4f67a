"""Whether a file is plain text, JSON records or a table, and reading fields from the last two."""

import collections
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_COLUMNS
from tfm.tokenizer.readers import fields
from tfm.tokenizer.readers.conversations import find_layout
from tfm.tokenizer.readers.encoding import NotTextError
from tfm.tokenizer.readers.records import as_table, as_text, is_record, read_records
from tfm.tokenizer.readers.source import Source
from tfm.tokenizer.readers.tables import IsHeader, read_table, starts_as_a_table

_JUDGED = 100  # records, by which a file's fields and layout are chosen
_LIST_OF_RECORDS = re.compile(r'\s*\[\s*\{\s*"')
# Source code is plain text, even if it opens like JSON or looks like a list.
CODE_SUFFIXES = re.compile(
    r"\.(?:pyi?|[chr]|[ch]pp|cc|cs|go|rs|java|kt|[jt]sx?|rb|pm|php|lua|swift|sh|bat|sql|s|asm"
    r"|css|html?|xml|ya?ml|toml|ini|tex|abc)"
)
_BY_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
}


def stated_format(source: Source) -> str | None:
    """The format that the user or the file's name gives."""
    return source.settings.input_format or _BY_SUFFIX.get(source.suffix)


def find_format(source: Source, pair: bool = False) -> str:
    """The stated format, or else the one that the first lines show. Pairs are never plain text."""
    if stated := stated_format(source):
        return stated
    if CODE_SUFFIXES.fullmatch(source.suffix) and not (pair or source.settings.delimiter):
        return "text"
    # Not `lines()`: plain text may be one endless line.
    head = [line for line in next(source.blocks()).split("\n", 20)[:20] if line.strip()]
    # The second record may be broken: reading it then says so.
    are_records = head and is_record(head[0]) and "".join(head[1:2]).lstrip()[:1] in "{["
    if are_records or _LIST_OF_RECORDS.match("".join(head[:3])):
        found = "jsonl"
    elif pair or source.settings.delimiter or starts_as_a_table(head, _header_test(source)):
        found = "csv"
    else:
        return "text"
    if not pair:
        kind = "JSON records" if found == "jsonl" else "a table"
        source.notify(f"{source.name} is read as {kind}. If it is not, give --input-format text.")
    return found


def read_fields(source: Source, format: str, pair: bool = False) -> Iterator[list[str]]:
    """From each record or row, [text] or [source, target]. What is missing or null is ""."""
    rows: Iterator[tuple[str, Any]]
    if format == "jsonl":
        names, rows = as_table(read_records(source))
    else:
        names, rows = read_table(source, _header_test(source, pair), 2 if pair else 1)
    if not (head := list(itertools.islice(rows, _JUDGED))):
        return
    try:
        columns = fields.choose(source, names, [cells for _, cells in head], pair)
    except TfmError as error:
        # Among other files, a lone JSON value is settings or an index rather than a corpus.
        is_lone_value = format == "jsonl" and len(head) == 1
        raise (NotTextError(str(error)) if is_lone_value else error) from None
    for place, cells in itertools.chain(head, rows):
        yield [as_text(cells[column], place, names[column]) for column in columns]


def read_whole_records(source: Source, format: str) -> Iterator[tuple[str, Any]]:
    """Each record or row with all its fields, after the words that say where it is."""
    if format == "jsonl":
        return read_records(source)
    names, rows = read_table(source, _header_test(source))
    return ((place, dict(zip(names, cells, strict=True))) for place, cells in rows)


def conversation_layout(source: Source, format: str) -> str | None:
    """The layout of most of the first records, if they are conversations."""
    head = itertools.islice(read_whole_records(source, format), _JUDGED)
    layouts = collections.Counter(find_layout(record) for _, record in head)
    others = layouts.pop(None, 0)
    return layouts.most_common(1)[0][0] if layouts.total() >= max(others, 1) else None


def _header_test(source: Source, pair: bool = False) -> IsHeader:
    """A header names the two sides of a pair, or else the text or a question and its answer."""

    def is_header(cells: list[str]) -> bool:
        if len(cells) > MAX_COLUMNS:
            return False
        if pair:
            return fields.pair_columns(cells, source.settings) is not None
        names = dict.fromkeys(cell for cell in cells if fields.could_be_name(cell))
        return bool(fields.text_columns(cells, source.settings) or find_layout(names))

    return is_header
