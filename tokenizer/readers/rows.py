"""From the rows of a table or a sheet to records: without its title, header and totals."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.readers.fields import NUMBER, WORD, fold, has_letters, mean_words
from tfm.tokenizer.readers.records import Record, check_columns, parse_if_messages
from tfm.tokenizer.readers.source import Source

Row = tuple[int, list[str]]  # the line on which it starts, and its cells
IsHeader = Callable[[list[str]], bool]  # whether a row names the columns that are wanted

HEADER_DEPTH = 12  # the header is among the first so many rows that are not empty
# What a column's name looks like: one or two words, and no full stop.
_NAME = re.compile(r"\s*+([^\W\d][\w.:/()-]{0,30}( [\w/()]{1,20})?(?<!\.))?\s*")
_USUAL_NAMES = frozenset(["name", "names", "title", "titles"])  # of a column that holds a list
_MISSING = ("na", "nan", "none", "null", "unknown", "inf", "infinity", "missing", "tbd")
_NULLS = frozenset(["NULL", "null", "NaN", "nan", "<NA>", "\\N"])  # of databases and pandas
_FORMULA_ERRORS = frozenset(["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#ERROR!"])
_ANY_MARK = _NULLS | _FORMULA_ERRORS
_UNIT = re.compile(r"[(\[][^()\[\]]{1,20}[)\]]|[-%$€£]")
_TOTAL = re.compile(
    r"(?i)(?:grand |sub-?)?(?:totals?|totaal|totale|sum|summe|gesamt|suma|итого|всего|合计|合計)"
    r"[ :=]++\(?\d[\d\s.,%]*+(?:names|items|rows|words)?\)?"
)


def as_records(source: Source, rows: Iterator[Row], is_header: IsHeader) -> Iterator[Record]:
    """A record for each row of data. Columns without a name are named by their numbers."""
    if not (head := list(itertools.islice(rows, 100))):
        return
    lines, first_rows = [line for line, _ in head], [cells for _, cells in head]
    check_columns(source.name, max(map(len, first_rows)))
    header, start = _find_header(source, first_rows, is_header)
    if titles := start - 1 if header else start:
        source.notify(f"{source.name}: skipped the title above line {lines[titles]:,}.")
    below = first_rows[start + 1 :]
    if header and len(below) > 2 and _is_second_header(second := first_rows[start], below):
        source.notify(f"{source.name}: line {lines[start]:,} is a second row of the header.")
        start += 1
        is_known = is_header(header) or _USUAL_NAMES.intersection(map(fold, header))
        if not is_known and _filled(second) == len(second) and are_names(second):
            header = second  # the first row only groups the columns
    names = _unique(header or [""] * _usual_width(first_rows[start:]))
    has_chats = any(cell.startswith("[{") for cells in first_rows for cell in cells)
    marks = [_marks_of_nothing(first_rows[start:], column) for column in range(len(names))]
    fitting = _fitting(source, itertools.chain(head[start:], rows), len(names))
    data = _without_totals(source, _without_headers(fitting, header))
    for count, (line, cells) in enumerate(data, 1):
        if not _ANY_MARK.isdisjoint(cells):
            cells = ["" if cell in marks[column] else cell for column, cell in enumerate(cells)]
        fields = dict(
            zip(names, map(parse_if_messages, cells) if has_chats else cells, strict=True)
        )
        yield Record(f"{source.name}, record {count:,}, line {line:,}", fields)


def _is_second_header(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row has names or units where the rows below have numbers or sentences."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    if len(cells) < 2 or any(map(NUMBER.fullmatch, set(filled) - {"-"})):
        return False
    if all(_UNIT.fullmatch(cell) for cell in filled):
        return True
    if not are_names(filled) or any(
        fold(cell) in _MISSING or re.search(r" \d", cell) for cell in filled
    ):
        return False
    has_usual_name = not _USUAL_NAMES.isdisjoint(map(fold, filled))
    are_unlike = sum(map(are_names, below)) <= len(below) / 10
    return _heads_numbers(cells, below) or (has_usual_name and are_unlike)


def _without_headers(rows: Iterator[Row], header: list[str]) -> Iterator[Row]:
    """Joining files repeats the header, perhaps in another case or with the columns swapped."""
    names = [name.strip().lower() for name in header]
    order = None
    for line, cells in rows:
        if cells[0].strip().lower() in names:
            again = [cell.strip().lower() for cell in cells]
            if sorted(again) == sorted(names):
                order = None if again == names else [again.index(name) for name in names]
                continue
        yield line, [cells[column] for column in order] if order else cells


def _without_totals(source: Source, rows: Iterator[Row]) -> Iterator[Row]:
    """Only the last row is taken for a total: in a list of words, "total" is one of them."""
    for (line, cells), following in itertools.pairwise(itertools.chain(rows, [(0, [])])):
        if following[1] or len(cells) == 1 or not _is_total(" ".join(cells)):
            yield line, cells
        else:
            source.notify(f"{source.name}: skipped the total in line {line:,}.")


def list_items(source: Source) -> Iterator[str]:
    """The items of a list with one on each line, without a heading such as "Name" or a total."""
    items = (item for line in source.lines() if (item := line.strip()))
    held = next(items, "")
    heading = held.lower() if held.lower().removesuffix(":") in _USUAL_NAMES else None
    if heading:
        source.notify(f"{source.name}: '{held}' is taken for the list's heading.")
    for item in itertools.chain(items, [""]):
        if not item and _is_total(held):
            source.notify(f"{source.name}: skipped the total in its last line.")
        elif held and held.lower() != heading:
            yield held
        held = item


def _is_total(line: str) -> bool:
    """Whether a line is a word such as "Total" with numbers."""
    return _TOTAL.fullmatch(line.strip()[:1000]) is not None


def _unique(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = cell.strip() or str(number)
        names[f"{name} (column {number})" if name in names else name] = None
    return list(names)


def _marks_of_nothing(rows: list[list[str]], column: int) -> frozenset[str]:
    """What programs write in place of an empty cell. Among single words, "NULL" may be one."""
    cells = [row[column] for row in rows if column < len(row) and row[column] not in _NULLS]
    return _ANY_MARK if mean_words(cells) >= 3 else _FORMULA_ERRORS


def _find_header(
    source: Source, rows: list[list[str]], is_header: IsHeader
) -> tuple[list[str], int]:
    """The names of the columns, or [] if there is no header, and the first row of data."""
    has_header = source.settings.header
    if has_header is not False:
        for index, cells in enumerate(rows[:HEADER_DEPTH]):
            # Further down, a usual name may be just a value: the "article" in a column of kinds.
            in_table = any(_filled(above) >= _filled(cells) for above in rows[:index])
            if is_header(cells) and (not in_table or are_names(cells)):
                return cells, index + 1
    width, start = _usual_width(rows), 0
    while start < min(HEADER_DEPTH, len(rows) - 1) and _is_title(rows[start], width):
        start += 1
    first, rest = rows[start], rows[start + 1 :]
    heads_numbers = _heads_numbers(first, rest)
    if has_header is None and (heads_numbers or are_names(first)):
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
    given = filter(
        None, [settings.field, settings.label, settings.source_field, settings.target_field]
    )
    if {*map(fold, given), *_USUAL_NAMES} & set(map(fold, first)):
        return True
    return sum(map(are_names, rest)) <= len(rest) / 10


def _heads_numbers(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a row without sentences has a name where all the rows below have a number."""
    columns = zip(first, *rest, strict=False) if len(rest) > 1 else ()
    return not any(cell.endswith((".", "!")) for cell in first) and any(
        are_names([top]) and has_letters([top]) and all(map(NUMBER.fullmatch, below))
        for top, *below in columns
    )


def are_names(cells: list[str]) -> bool:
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


def _fitting(source: Source, rows: Iterator[Row], width: int) -> Iterator[Row]:
    """The rows that fit the table. In one with a cell too many, nobody knows which was split."""
    total, skipped, first = 0, 0, 0
    for line, cells in rows:
        total += 1
        if len(cells) == width:
            yield line, cells
        elif "".join(cells[width:]).strip():
            skipped, first = skipped + 1, first or line
        elif len(cells) > 1 or not cells[0].startswith("#"):  # not a comment
            yield line, cells[:width] + [""] * (width - len(cells))
    if skipped:
        problem = (
            f"{source.name}: {skipped:,} of {total:,} rows {'has' if skipped == 1 else 'have'} "
            f"more than {width} cells, first in line {first:,}"
        )
        remedy = "Put quotes around cells that hold the delimiter, or name another --delimiter."
        if skipped > max(1, total / 100):
            raise TfmError(f"{problem}. {remedy}")
        source.notify(f"{problem}; skipped. {remedy}")
