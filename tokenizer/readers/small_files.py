"""Small files that are not a corpus: one prompt, a prompt on each line, or named fields."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_SMALL_FILE
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.fields import fold
from tfm.tokenizer.readers.formats import find_format, read_fields, stated_format
from tfm.tokenizer.readers.records import as_table, as_text, read_records
from tfm.tokenizer.readers.settings import DETECT, ReadSettings
from tfm.tokenizer.readers.source import Source
from tfm.tokenizer.readers.tables import read_table


def read_text(path: Path | str, settings: ReadSettings = DETECT, notify: Notify = ignore) -> str:
    """The whole of a small file, such as a prompt or settings."""
    return Source(path, settings, notify).text(MAX_SMALL_FILE)


def read_lines(
    path: Path | str, settings: ReadSettings = DETECT, notify: Notify = ignore
) -> Iterator[str]:
    """Prompts or sentences, empty ones too: a file's lines, or the texts in its rows or records."""
    source = Source(path, settings, notify)
    format = find_format(source) if settings.field else stated_format(source) or "text"
    if format in ("text", "lines"):
        return source.sentences()
    return (text for (text,) in read_fields(source, format))


def read_named(
    path: Path | str, names: Sequence[str], settings: ReadSettings = DETECT, notify: Notify = ignore
) -> Iterator[tuple[str, dict[str, str]]]:
    """These fields of each record or row, after the words that say where it is.

    The file must have the first of the `names`; any other that is missing is "". Spaces in a
    cell are kept, since " Mary" and "Mary" are different tokens.
    """
    source = Source(path, settings, notify)
    rows: Iterator[tuple[str, Any]]
    if find_format(source, pair=True) == "jsonl":
        found, rows = as_table(read_records(source))
    else:
        first = fold(names[0])
        found, rows = read_table(source, lambda row: first in map(fold, row), keep_spaces=True)
    columns = {fold(name): column for column, name in enumerate(found)}
    if fold(names[0]) not in columns:
        raise TfmError(
            f"{source.name} has no field '{names[0]}'. Give a table with a header, or JSON Lines, "
            f"with the fields {', '.join(names)}."
        )
    for place, cells in rows:
        values = (cells[columns[key]] if key in columns else "" for key in map(fold, names))
        yield place, {n: as_text(value, place, n) for n, value in zip(names, values, strict=True)}
