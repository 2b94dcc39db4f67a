"""Reading CSV and TSV files as people and spreadsheets really save them.

The `csv` module does the parsing. This module finds what that needs to be told: the delimiter,
and whether quotes wrap cells. `csv.Sniffer` cannot, because a title above the
header throws it off and it never says that two delimiters fit equally well.
"""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_LINE, MB
from tfm.tokenizer.readers.fields import mean_words
from tfm.tokenizer.readers.records import Record
from tfm.tokenizer.readers.rows import HEADER_DEPTH, IsHeader, Row, are_names, as_records
from tfm.tokenizer.readers.source import CODE_FENCE, Source

_DELIMITERS = "\t,;|"
_ONE_COLUMN = "\x1f"  # the delimiter of a table whose commas are just commas
_FEWEST_ROWS = 10  # fewer lines may have the same shape by chance
_EXCEL_HINT = re.compile(r'"?sep=(.)"?', re.IGNORECASE)


def read_table(
    source: Source, is_header: IsHeader, fewest_columns: int, keep_spaces: bool
) -> Iterator[Record]:
    """The rows of a CSV or TSV file.

    If most rows have spaces around their cells, those are only for the eye and are trimmed,
    unless `keep_spaces`.
    """
    head, size = [], 0  # the dialect is judged by the first 500 lines or megabyte
    for line in itertools.islice(filter(str.strip, _lines(source)), 500):
        head.append(line)
        if (size := size + len(line)) > MB:
            break
    if not head:
        return iter([])
    dialect = _find_dialect(source, head, is_header, fewest_columns, keep_spaces)
    if dialect["delimiter"] != _ONE_COLUMN:
        source.delimiter = dialect["delimiter"]
    return as_records(source, _rows(source, dialect), is_header)


def starts_as_a_table(lines: list[str], is_header: IsHeader, is_pipe: bool = False) -> bool:
    """A header, then rows like it. A header is not enough: prose may begin "Text, and more".

    A pipe has no name to say that it is a table, so less evidence will do.
    """
    if len(lines) < 2:
        return False
    first = [lines[0][:1000]]
    delimiter = _header_delimiter(first, is_header)
    if is_pipe and not delimiter:
        if is_header(first) and first[0].islower():
            return True
        delimiter = _header_delimiter(first, lambda row: all(map(str.isidentifier, row)))
        if delimiter and all(map(are_names, _try(lines, delimiter=delimiter))):
            return False
    widths = [len(cells) for cells in _try(lines, delimiter=delimiter)] if delimiter else []
    if is_pipe and len(widths) == 2:
        return widths[0] == widths[1]
    return len(widths) > 2 and len(set(widths[:-1])) == 1  # the last row may be cut short


def is_table_without_header(text: str) -> bool:
    """Whether all the first lines have the same cells, and one of them is a sentence.

    Prose has no tab in the middle of every line. It may have a semicolon or a bar there, so
    beside those, a column of labels is needed too.

    >>> is_table_without_header("What a fine day;joy\\nThe bus was late;anger\\n" * 10)
    True
    """
    lines = [line for line in text.split("\n", 100)[:-1] if not line.startswith("#")]
    if len(lines) < _FEWEST_ROWS:
        return False
    for delimiter in "\t;|":
        rows = [line.strip().split(delimiter) for line in lines]
        if len(set(map(len, rows))) > 1 or len(rows[0]) == 1:
            continue
        columns = list(zip(*rows, strict=True))
        has_labels = any(1 < len(set(c)) <= len(c) / 3 and mean_words(c) <= 2 for c in columns)
        if max(map(mean_words, columns)) >= 3 and (has_labels or delimiter == "\t"):
            return True
    return False


def _parse(lines: Iterable[str], trim: bool = False, **dialect: Any) -> Iterator[Row]:
    """The rows that are not empty. Raises csv.Error with the line of a broken one."""
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader((line + "\n" for line in lines), **dialect)
    start = 1
    try:
        for cells in reader:
            if "".join(cells).strip() and not (len(cells) == 1 and CODE_FENCE.fullmatch(cells[0])):
                yield start, [cell.strip(" ") for cell in cells] if trim else cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {start:,}") from error


def _try(lines: list[str], **dialect: Any) -> list[list[str]]:
    try:
        return [cells for _, cells in _parse(lines, **dialect)]
    except csv.Error:
        return []


def _lines(source: Source) -> Iterator[str]:
    """The lines, with Excel's opening "sep=;" made blank so that the others keep their numbers."""
    lines = source.lines()
    first = next(lines, "")
    return itertools.chain(["" if _EXCEL_HINT.fullmatch(first) else first], lines)


def _rows(source: Source, dialect: dict[str, Any]) -> Iterator[Row]:
    try:
        yield from _parse(_lines(source), strict=True, **dialect)
    except csv.Error as error:
        raise TfmError(
            f"{source.name}, {error}: a quoted cell is not closed properly. Wrap the whole cell "
            'in quotes and double those inside it, as in "He said ""no"".", or use tabs.'
        ) from error


def _find_dialect(
    source: Source, head: list[str], is_header: IsHeader, fewest_columns: int, keep_spaces: bool
) -> dict[str, Any]:
    """The arguments for `_parse`."""
    hint = _EXCEL_HINT.fullmatch(source.start().partition("\n")[0])
    delimiter = source.settings.column_delimiter or (hint and hint[1])
    delimiter = delimiter or _find_delimiter(source, head, is_header, fewest_columns)
    rows = _try(head, delimiter=delimiter)
    judged = [cells for cells in rows if is_header(cells)][:1] if keep_spaces else rows
    spaced = sum(any(cell.startswith(" ") for cell in cells) for cells in judged)
    padded = spaced > len(judged) / 2
    dialect = {
        "delimiter": delimiter,
        "skipinitialspace": padded,
        "trim": padded and not keep_spaces,
    }
    may_be_bare = delimiter == "\t" or (delimiter == _ONE_COLUMN and source.suffix != ".csv")
    if may_be_bare and not _quotes_wrap_cells(source, dialect):
        return dialect | {"quoting": csv.QUOTE_NONE}
    return dialect


def _header_delimiter(head: list[str], is_header: IsHeader) -> str | None:
    """The delimiter that splits one of the first lines into the names of columns."""
    for line, delimiter in itertools.product(head[:HEADER_DEPTH], _DELIMITERS):
        if any(len(row) > 1 and is_header(row) for row in _try([line], delimiter=delimiter)):
            return delimiter
    return None


def _find_delimiter(
    source: Source, head: list[str], is_header: IsHeader, fewest_columns: int
) -> str:
    if (delimiter := _header_delimiter(head, is_header)) and _regularity(delimiter, head) > 0:
        return delimiter
    fits = {delimiter: _regularity(delimiter, head) for delimiter in _DELIMITERS}
    one_will_do = fewest_columns == 1
    if one_will_do and any(is_header([line.strip('"')]) for line in head[:HEADER_DEPTH]):
        return _ONE_COLUMN
    if fits["\t"] > 0.5:  # prose is full of commas, but has no tabs by chance
        return "\t"
    best = [delimiter for delimiter in _DELIMITERS if fits[delimiter] == max(fits.values()) > 0.5]
    if len(best) > 1:  # prefer one that splits the first line too
        best = [delimiter for delimiter in best if delimiter in head[0]] or best
    if len(best) == 1 and not (one_will_do and source.suffix == ".tsv"):
        return best[0]
    if len(best) < 2 and one_will_do:
        return _ONE_COLUMN
    cause = f"both '{best[0]}' and '{best[1]}' could" if best else "no tab, comma or semicolon does"
    raise TfmError(
        f"{source.name}: it is unclear what separates the columns; {cause}. "
        "Name the character with --delimiter."
    )


def _regularity(delimiter: str, head: list[str]) -> float:
    """The share of rows that the delimiter splits into the same number of cells, two or more."""
    best = 0.0
    quotings = [csv.QUOTE_MINIMAL, csv.QUOTE_NONE] if delimiter == "\t" else [csv.QUOTE_MINIMAL]
    for quoting in quotings:
        widths = [len(cells) for cells in _try(head, delimiter=delimiter, quoting=quoting)]
        counts = collections.Counter(width for width in widths if width > 1)
        titles = min(
            len(list(itertools.takewhile(lambda width: width == 1, widths))), len(widths) // 2
        )
        best = max(best, max(counts.values(), default=0) / max(len(widths) - titles, 1))
    return best


def _quotes_wrap_cells(source: Source, dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote the cells of a TSV file as in CSV; `paste` and most corpora do not.

    Taking a sentence's own quotation mark for the first kind would swallow the lines after it,
    so the whole file has to keep the rules before quotes are believed.
    """
    raw: list[str] = []  # the current row's lines that have quotes

    def remembered(lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            if '"' in line:
                raw.append(line)
            yield line

    try:
        for _, cells in _parse(remembered(_lines(source)), strict=True, **dialect):
            # Lines of code inside one cell begin with their tabs. Rows have them in the middle.
            later_lines = (line for cell in cells for line in cell.split("\n")[1:])
            swallowed_rows = any(dialect["delimiter"] in line.lstrip() for line in later_lines)
            bare_quote = any('"' in cell for cell in cells) and '""' not in "".join(raw)
            if swallowed_rows or bare_quote:
                return False
            raw.clear()
    except csv.Error:
        return False
    return True
