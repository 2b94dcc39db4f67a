"""Reading chosen columns from CSV and TSV files, as people and spreadsheets really save them."""

import collections
import functools
import itertools
import re
from collections.abc import Iterator

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_COLUMNS
from tfm.tokenizer.readers import fields
from tfm.tokenizer.readers.dialects import (
    HEADER_DEPTH,
    Dialect,
    IsHeader,
    Row,
    find_dialect,
    table_lines,
)
from tfm.tokenizer.readers.source import Source

# What a column's name looks like: one or two words, and no full stop.
_NAME = re.compile(r"\s*+([^\W\d][\w.:/()-]{0,30}( [\w()]{1,20})?(?<!\.))?\s*")


def header_test(source: Source, pair: bool) -> IsHeader:
    """Whether a row names the columns that are wanted."""
    find = fields.pair_columns if pair else fields.text_columns
    return lambda cells: len(cells) <= MAX_COLUMNS and find(cells, source.settings) is not None


def read_table(source: Source, pair: bool) -> Iterator[list[str]]:
    """From each row, its text or its source and target."""
    names, rows = read_rows(source, header_test(source, pair), columns=2 if pair else 1)
    if not (head := list(itertools.islice(rows, 100))):
        return
    columns = fields.choose(source.name, names, [c for _, c in head], source.settings, pair)
    announce_fields(source, names, columns)
    for _, cells in itertools.chain(head, rows):
        yield [cells[column] for column in columns]


def read_rows(source: Source, is_header: IsHeader, columns: int) -> tuple[list[str], Iterator[Row]]:
    """The names of a table's columns, which are numbers if it has no header, and its rows."""
    rows = _rows(source, find_dialect(source, is_header, columns))
    if not (head := list(itertools.islice(rows, 100))):
        return [], iter([])
    header, start = _find_header(source, [cells for _, cells in head], is_header)
    if titles := start - bool(header):
        source.notify(f"{source.name}: skipped the title above line {head[titles][0]:,}.")
    head = head[start:]
    names = header or [str(number + 1) for number in range(_usual_width([c for _, c in head]))]
    regular = _regular(source, itertools.chain(head, rows), len(names))
    return names, (row for row in regular if row[1] != header)  # joining files repeats the header


def announce_fields(source: Source, names: list[str], columns: list[int]) -> None:
    """Say what was chosen, unless it is what anyone would expect."""
    chosen = [names[column].strip() for column in columns]
    settings = source.settings
    expected = [fields.fold(name) for name in chosen] in (
        ["text"],
        ["source", "target"],
        ["1", "2"],
    )
    given = settings.field if len(chosen) == 1 else settings.source_field and settings.target_field
    if expected or given or len(names) == 1:
        return
    if len(chosen) == 1:
        source.notify(f"{source.name}: reading '{chosen[0]}'. To change that, give --field.")
    else:
        source.notify(
            f"{source.name}: reading pairs from '{chosen[0]}' to '{chosen[1]}'. "
            "To change that, give --source-field and --target-field."
        )


def _rows(source: Source, dialect: Dialect) -> Iterator[Row]:
    try:
        for line, cells in dialect.parse(table_lines(source)):
            if len(cells) > MAX_COLUMNS:
                raise TfmError(
                    f"{source.name}, line {line:,} is over the limit of {MAX_COLUMNS:,} columns. "
                    "Keep only the columns with text, or name another --delimiter."
                )
            yield line, cells
    except ValueError as error:
        raise TfmError(
            f"{source.name}, {error}: a quoted cell is not closed properly. Wrap the whole cell "
            'in quotes and double those inside it, as in "He said ""no"".", or use tabs.'
        ) from error


def _find_header(
    source: Source, rows: list[list[str]], is_header: IsHeader
) -> tuple[list[str], int]:
    """The names of the columns, or [] if there is no header, and the first row of data."""
    wanted = source.settings.header
    if wanted is not False:
        for index, cells in enumerate(rows[:HEADER_DEPTH]):
            # Further down, a usual name may be just a value: the "article" in a column of kinds.
            in_table = any(_filled(above) >= _filled(cells) for above in rows[:index])
            if is_header(cells) and (not in_table or all(map(_NAME.fullmatch, cells))):
                return cells, index + 1
    # A title fills one cell, where the table's rows fill more.
    is_title = functools.partial(_is_title, width=_usual_width(rows))
    start = len(list(itertools.takewhile(is_title, rows[: min(HEADER_DEPTH, len(rows) - 1)])))
    first, rest = rows[start], rows[start + 1 :]
    if wanted is None and all(map(_NAME.fullmatch, first)):
        wanted = _stands_out(source, first, rest)
        role, flag = ("names the columns", "--no-header") if wanted else ("is data", "--header")
        source.notify(
            f"{source.name}: assuming that the row '{', '.join(first)[:80]}' {role}. "
            f"If not, give {flag}."
        )
    return (first, start + 1) if wanted else ([], start)


def _stands_out(source: Source, first: list[str], rest: list[list[str]]) -> bool:
    """Whether a row of single words is a header: it is so if the rows below it are unlike it."""
    settings = source.settings
    given = filter(None, [settings.field, settings.source_field, settings.target_field])
    if {fields.fold(name) for name in given} & set(map(fields.fold, first)):
        return True
    return sum(all(map(_NAME.fullmatch, row)) for row in rest) <= len(rest) / 10


def _is_title(cells: list[str], width: int) -> bool:
    filled = _filled(cells)
    return width > 1 and (filled == 1 or (cells[0].startswith("#") and filled != width))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_width(rows: list[list[str]]) -> int:
    widths = collections.Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(sorted(widths), key=widths.__getitem__, default=1)


def _fit(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))


def _regular(source: Source, rows: Iterator[Row], width: int) -> Iterator[Row]:
    """The rows that fit the table. In one with a cell too many, nobody knows which was split."""
    total, skipped, first = 0, 0, 0
    for line, cells in rows:
        total += 1
        if "".join(cells[width:]).strip():
            skipped, first = skipped + 1, first or line
        elif len(cells) > 1 or width == 1 or not cells[0].startswith("#"):
            yield line, _fit(cells, width)
    if skipped:
        problem = (
            f"{source.name}: {skipped:,} of {total:,} rows {'has' if skipped == 1 else 'have'} "
            f"more than {width} cells, first in line {first:,}"
        )
        remedy = "Put quotes around cells that hold the delimiter, or name another --delimiter."
        if skipped > max(1, total / 100):
            raise TfmError(f"{problem}. {remedy}")
        source.notify(f"{problem}; skipped. {remedy}")
