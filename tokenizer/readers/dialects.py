"""How a table is punctuated: what separates its cells, and whether quotes wrap them."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_LINE, MB
from tfm.tokenizer.readers.source import Source

Row = tuple[int, list[str]]  # the line on which it starts, and its cells
IsHeader = Callable[[list[str]], bool]

HEADER_DEPTH = 12  # the header is among the first so many rows that are not empty
_MARKS = "\t,;|"
_NO_MARK = "\x1f"  # for a table of one column, whose commas are just commas
_EXCEL_HINT = re.compile(r'"?sep=(.)"?', re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    mark: str
    quoted: bool = True
    padded: bool = False  # most rows have spaces around their cells, for the eye only

    def parse(self, lines: Iterable[str], *, strict: bool = True) -> Iterator[Row]:
        """The rows that are not empty. Raises ValueError with the line of a broken one."""
        csv.field_size_limit(MAX_LINE)
        reader = csv.reader(
            (line + "\n" for line in lines),
            delimiter=self.mark,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=strict,
        )
        start = 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield start, [cell.strip(" ") for cell in cells] if self.padded else cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"line {start:,}") from error


def table_lines(source: Source) -> Iterator[str]:
    """The lines, with Excel's opening "sep=;" made blank so that the others keep their numbers."""
    for number, line in enumerate(source.lines()):
        yield "" if number == 0 and _EXCEL_HINT.fullmatch(line) else line


def first_lines(lines: Iterable[str]) -> list[str]:
    """Enough lines to judge a file by, however long they are."""
    head, size = [], 0
    for line in itertools.islice(filter(str.strip, lines), 500):
        head.append(line)
        if (size := size + len(line)) > MB:
            break
    return head


def find_dialect(source: Source, is_header: IsHeader, columns: int) -> Dialect:
    """The dialect of a table that must have at least so many `columns`."""
    head = first_lines(table_lines(source))
    hint = _EXCEL_HINT.fullmatch(next(source.lines(), ""))
    mark = source.settings.column_mark or (hint and hint[1])
    mark = mark or _find_mark(source, head, is_header, columns)
    rows = _lenient(Dialect(mark), head)
    spaced = sum(any(cell.startswith(" ") for cell in cells) for _, cells in rows)
    dialect = Dialect(mark, padded=spaced > len(rows) / 2)
    if mark == "\t" or (mark == _NO_MARK and source.suffix != ".csv"):
        return replace(dialect, quoted=_quotes_wrap_cells(source, dialect))
    return dialect


def find_header_mark(head: list[str], is_header: IsHeader) -> str | None:
    """The mark that splits one of the first lines into the names of columns."""
    for line in head[:HEADER_DEPTH]:
        for mark in _MARKS:
            if any(len(row) > 1 and is_header(row) for _, row in _lenient(Dialect(mark), [line])):
                return mark
    return None


def _find_mark(source: Source, head: list[str], is_header: IsHeader, columns: int) -> str:
    fits = {mark: _regularity(mark, head) for mark in _MARKS}
    if (mark := find_header_mark(head, is_header)) and fits[mark] > 0:
        return mark
    if columns == 1 and any(is_header([line.strip('"')]) for line in head[:HEADER_DEPTH]):
        return _NO_MARK
    if fits["\t"] > 0.5:  # prose is full of commas, but has no tabs by chance
        return "\t"
    best = [mark for mark in _MARKS if fits[mark] == max(fits.values()) > 0.5]
    if len(best) == 1 and (columns > 1 or source.suffix != ".tsv"):
        return best[0]
    if len(best) < 2 and columns == 1:
        return _NO_MARK
    cause = f"both '{best[0]}' and '{best[1]}' could" if best else "no tab, comma or semicolon does"
    raise TfmError(
        f"{source.name}: it is unclear what separates the columns; {cause}. "
        "Name the character with --delimiter."
    )


def _regularity(mark: str, head: list[str]) -> float:
    """The share of rows that `mark` splits into the same number of cells, two or more."""
    best = 0.0
    for quoted in [True, False] if mark == "\t" else [True]:
        widths = [len(cells) for _, cells in _lenient(Dialect(mark, quoted), head)]
        counts = collections.Counter(width for width in widths if width > 1)
        titles = min(len(list(itertools.takewhile((1).__eq__, widths))), len(widths) // 2)
        best = max(best, max(counts.values(), default=0) / max(len(widths) - titles, 1))
    return best


def _lenient(dialect: Dialect, lines: list[str]) -> list[Row]:
    try:
        return list(dialect.parse(lines, strict=False))
    except ValueError:
        return []


def _quotes_wrap_cells(source: Source, dialect: Dialect) -> bool:
    """Spreadsheets quote the cells of a TSV file as in CSV; `paste` and most corpora do not.

    Taking a sentence's own quotation mark for the first kind would swallow the lines after it,
    so the whole file has to keep the rules before quotes are believed.
    """
    raw: list[str] = []

    def remembered(lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            if '"' in line:
                raw.append(line)
            yield line

    try:
        for _, cells in dialect.parse(remembered(table_lines(source))):
            swallowed_rows = any("\n" in cell and dialect.mark in cell for cell in cells)
            bare_quote = any('"' in cell for cell in cells) and '""' not in "".join(raw)
            if swallowed_rows or bare_quote:
                return False
            raw.clear()
    except ValueError:
        return False
    return True
