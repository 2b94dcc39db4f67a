"""Reading CSV and TSV files as people and spreadsheets really save them.

The `csv` module does the parsing. This module finds what that needs to be told: the delimiter,
whether quotes wrap cells, and where the header is. `csv.Sniffer` cannot, because a title above the
header throws it off and it never says that two delimiters fit equally well.
"""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_COLUMNS, MAX_LINE, MB
from tfm.tokenizer.readers.fields import NUMBER, WORD, fold, has_letters
from tfm.tokenizer.readers.source import CODE_FENCE, Source

IsHeader = Callable[[list[str]], bool]  # whether a row names the columns that are wanted

_DELIMITERS = "\t,;|"
_ONE_COLUMN = "\x1f"  # the delimiter of a table whose commas are just commas
_HEADER_DEPTH = 12  # the header is among the first so many rows that are not empty
_EXCEL_HINT = re.compile(r'"?sep=(.)"?', re.IGNORECASE)
# What a column's name looks like: one or two words, and no full stop.
_NAME = re.compile(r"\s*+([^\W\d][\w.:/()-]{0,30}( [\w/()]{1,20})?(?<!\.))?\s*")


class _Row(NamedTuple):
    line: int  # on which it starts
    cells: list[str]


def read_table(
    source: Source, is_header: IsHeader, fewest_columns: int = 1, *, keep_spaces: bool = False
) -> tuple[list[str], Iterator[tuple[str, list[str]]]]:
    """The names of the columns, which are numbers if there is no header, and the rows.

    Each row comes after the words that say where it is. If most rows have spaces around their
    cells, those are only for the eye and are trimmed, unless `keep_spaces`.
    """
    rows = _rows(source, _find_dialect(source, is_header, fewest_columns, keep_spaces))
    if not (head := list(itertools.islice(rows, 100))):
        return [], iter([])
    header, start = _find_header(source, [row.cells for row in head], is_header)
    if titles := start - bool(header):
        source.notify(f"{source.name}: skipped the title above line {head[titles].line:,}.")
    head = head[start:]
    names = header or [str(n + 1) for n in range(_usual_width([row.cells for row in head]))]
    fitting = _fitting(source, itertools.chain(head, rows), len(names))
    data = (row for row in fitting if row.cells != header)  # joining files repeats the header
    return names, (
        (f"{source.name}, record {count:,}, line {row.line:,}", row.cells)
        for count, row in enumerate(data, 1)
    )


def starts_as_a_table(lines: list[str], is_header: IsHeader) -> bool:
    """A header, then rows like it. A header is not enough: prose may begin "Text, and more"."""
    delimiter = _header_delimiter([line[:1000] for line in lines[:1]], is_header)
    widths = [len(cells) for cells in _try(lines, delimiter=delimiter)] if delimiter else []
    return len(widths) > 2 and len(set(widths[:-1])) == 1  # the last row may be cut short


def _parse(lines: Iterable[str], trim: bool = False, **dialect: Any) -> Iterator[_Row]:
    """The rows that are not empty. Raises csv.Error with the line of a broken one."""
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader((line + "\n" for line in lines), **dialect)
    start = 1
    try:
        for cells in reader:
            if "".join(cells).strip() and not (len(cells) == 1 and CODE_FENCE.fullmatch(cells[0])):
                yield _Row(start, [cell.strip(" ") for cell in cells] if trim else cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {start:,}") from error


def _try(lines: list[str], **dialect: Any) -> list[list[str]]:
    try:
        return [row.cells for row in _parse(lines, **dialect)]
    except csv.Error:
        return []


def _lines(source: Source) -> Iterator[str]:
    """The lines, with Excel's opening "sep=;" made blank so that the others keep their numbers."""
    for number, line in enumerate(source.lines()):
        yield "" if number == 0 and _EXCEL_HINT.fullmatch(line) else line


def _rows(source: Source, dialect: dict[str, Any]) -> Iterator[_Row]:
    try:
        for row in _parse(_lines(source), strict=True, **dialect):
            if len(row.cells) > MAX_COLUMNS:
                raise TfmError(
                    f"{source.name}, line {row.line:,} is over the limit of {MAX_COLUMNS:,} "
                    "columns. Keep only the columns with text, or name another --delimiter."
                )
            yield row
    except csv.Error as error:
        raise TfmError(
            f"{source.name}, {error}: a quoted cell is not closed properly. Wrap the whole cell "
            'in quotes and double those inside it, as in "He said ""no"".", or use tabs.'
        ) from error


def _find_dialect(
    source: Source, is_header: IsHeader, fewest_columns: int, keep_spaces: bool
) -> dict[str, Any]:
    """The arguments for `_parse`, judged by the first 500 lines or megabyte."""
    head, size = [], 0
    for line in itertools.islice(filter(str.strip, _lines(source)), 500):
        head.append(line)
        if (size := size + len(line)) > MB:
            break
    hint = _EXCEL_HINT.fullmatch(next(source.lines(), ""))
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
    for line, delimiter in itertools.product(head[:_HEADER_DEPTH], _DELIMITERS):
        if any(len(row) > 1 and is_header(row) for row in _try([line], delimiter=delimiter)):
            return delimiter
    return None


def _find_delimiter(
    source: Source, head: list[str], is_header: IsHeader, fewest_columns: int
) -> str:
    fits = {delimiter: _regularity(delimiter, head) for delimiter in _DELIMITERS}
    if (delimiter := _header_delimiter(head, is_header)) and fits[delimiter] > 0:
        return delimiter
    one_will_do = fewest_columns == 1
    if one_will_do and any(is_header([line.strip('"')]) for line in head[:_HEADER_DEPTH]):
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
    for quoting in [csv.QUOTE_MINIMAL, csv.QUOTE_NONE][: 1 + (delimiter == "\t")]:
        widths = [len(cells) for cells in _try(head, delimiter=delimiter, quoting=quoting)]
        counts = collections.Counter(width for width in widths if width > 1)
        titles = min(len(list(itertools.takewhile((1).__eq__, widths))), len(widths) // 2)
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
            swallowed_rows = any("\n" in cell and dialect["delimiter"] in cell for cell in cells)
            bare_quote = any('"' in cell for cell in cells) and '""' not in "".join(raw)
            if swallowed_rows or bare_quote:
                return False
            raw.clear()
    except csv.Error:
        return False
    return True


def _find_header(
    source: Source, rows: list[list[str]], is_header: IsHeader
) -> tuple[list[str], int]:
    """The names of the columns, or [] if there is no header, and the first row of data."""
    has_header = source.settings.header
    if has_header is not False:
        for index, cells in enumerate(rows[:_HEADER_DEPTH]):
            # Further down, a usual name may be just a value: the "article" in a column of kinds.
            in_table = any(_filled(above) >= _filled(cells) for above in rows[:index])
            if is_header(cells) and (not in_table or _are_names(cells)):
                return cells, index + 1
    width, start = _usual_width(rows), 0
    while start < min(_HEADER_DEPTH, len(rows) - 1) and _is_title(rows[start], width):
        start += 1
    first, rest = rows[start], rows[start + 1 :]
    heads_numbers = _heads_numbers(first, rest)
    if has_header is None and (heads_numbers or _are_names(first)):
        has_header = heads_numbers or _stands_out(source, first, rest)
        role, flag = ("names the columns", "--no-header") if has_header else ("is data", "--header")
        source.notify(
            f"{source.name}: assuming that the row '{', '.join(first)[:80]}' {role}. "
            f"If not, give {flag}."
        )
    return (first, start + 1) if has_header else ([], start)


def _stands_out(source: Source, first: list[str], rest: list[list[str]]) -> bool:
    """Whether a row of single words is a header: it is so if the rows below it are unlike it."""
    settings = source.settings
    given = filter(None, [settings.field, settings.source_field, settings.target_field])
    if {*map(fold, given), "name", "names", "title", "titles"} & set(map(fold, first)):
        return True
    return sum(map(_are_names, rest)) <= len(rest) / 10


def _heads_numbers(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a row without sentences has a name where all the rows below have a number."""
    columns = zip(first, *rest, strict=False) if len(rest) > 1 else ()
    return not any(cell.endswith((".", "!")) for cell in first) and any(
        _are_names([top]) and has_letters([top]) and all(map(NUMBER.fullmatch, below))
        for top, *below in columns
    )


def _are_names(cells: list[str]) -> bool:
    """Counting the words tells a name from a sentence in a script without spaces."""
    return all(_NAME.fullmatch(cell) and len(WORD.findall(cell)) <= 3 for cell in cells)


def _is_title(cells: list[str], width: int) -> bool:
    """A title fills one cell where the table's rows fill more, or is a comment."""
    filled = _filled(cells)
    return width > 1 and (filled == 1 or (cells[0].startswith("#") and filled != width))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_width(rows: list[list[str]]) -> int:
    widths = collections.Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(sorted(widths), key=widths.__getitem__, default=1)


def _fitting(source: Source, rows: Iterator[_Row], width: int) -> Iterator[_Row]:
    """The rows that fit the table. In one with a cell too many, nobody knows which was split."""
    total, skipped, first = 0, 0, 0
    for line, cells in rows:
        total += 1
        if "".join(cells[width:]).strip():
            skipped, first = skipped + 1, first or line
        elif len(cells) > 1 or width == 1 or not cells[0].startswith("#"):
            yield _Row(line, cells[:width] + [""] * (width - len(cells)))
    if skipped:
        problem = (
            f"{source.name}: {skipped:,} of {total:,} rows {'has' if skipped == 1 else 'have'} "
            f"more than {width} cells, first in line {first:,}"
        )
        remedy = "Put quotes around cells that hold the delimiter, or name another --delimiter."
        if skipped > max(1, total / 100):
            raise TfmError(f"{problem}. {remedy}")
        source.notify(f"{problem}; skipped. {remedy}")
