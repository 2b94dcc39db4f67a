"""Reading JSON Lines, or one JSON list of records, and laying records out as a table."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import parse_json
from tfm.tokenizer.common.limits import MAX_JSON_BYTES
from tfm.tokenizer.readers.conversations import find_layout
from tfm.tokenizer.readers.encoding import NotTextError
from tfm.tokenizer.readers.fields import fold
from tfm.tokenizer.readers.source import CODE_FENCE, Source

_MAX_FIELDS = 1000  # that are offered as choices
_MAX_PATH = 100  # characters of a nested field's path, which every field below it repeats
_BETWEEN_RECORDS = re.compile(r"\}[ ,]*+(\s*\n)(?=\{)")
_HALF_CHARACTER = re.compile(r"\\u[dD][89a-fA-F]")  # JSON spells an emoji as two of these


def is_record(line: str) -> bool:
    """Whether a line is one whole JSON object, or one whole list of messages."""
    try:
        value = parse_json(line) if line.lstrip().startswith(("{", "[{")) else None
    except ValueError:
        return False
    return isinstance(value, dict) or find_layout(value) is not None


def read_records(source: Source) -> Iterator[tuple[str, Any]]:
    """Each record, after the words that say where it is."""
    numbered = enumerate(source.lines(), 1)
    lines = ((n, line) for n, line in numbered if line.strip() and not CODE_FENCE.fullmatch(line))
    first, _, rest = _unfenced(next(source.blocks())).lstrip().partition("\n")
    one_value = first.rstrip().endswith((",", "[", "{")) or (
        first.startswith("[{") and not is_record(first)
    )
    if one_value or (source.suffix == ".json" and not (is_record(first) and rest.strip())):
        remedy = "Save it as JSON Lines, with one record on each line"
        text = _unfenced(source.text(MAX_JSON_BYTES, remedy))
        items = _items(_parse(source, _as_one_value(text), 1)) if text.strip() else []
        yield from (
            (f"{source.name}, record {count:,}", item) for count, item in enumerate(items, 1)
        )
    else:
        for count, (number, line) in enumerate(lines, 1):
            place = f"{source.name}, record {count:,}, line {number:,}"
            yield place, _parse(source, line, number, count)


def as_table(
    records: Iterator[tuple[str, Any]],
) -> tuple[list[str], Iterator[tuple[str, list[Any]]]]:
    """The fields of the first 100 records, and every record as a row of those fields."""
    flat = ((place, _flatten(value)) for place, value in records)
    head = list(itertools.islice(flat, 100))
    # Records that only spell a name differently have the same field.
    names = list(itertools.islice(head[0][1], _MAX_FIELDS)) if head else []
    seen = set(map(fold, names))
    for name in (name for _, record in head[1:] for name in record):
        if fold(name) not in seen and len(names) < _MAX_FIELDS:
            names.append(name)
            seen.add(fold(name))
    return names, ((place, _cells(record, names)) for place, record in itertools.chain(head, flat))


def as_text(value: Any, place: str, name: str) -> str:
    """A field's value as text. What is missing or null is ""."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    raise TfmError(f"{place}: '{name}' is not text. Make it one string, or choose another field.")


def _unfenced(text: str) -> str:
    opening = CODE_FENCE.match(text)
    return text[opening.end() :].rstrip().removesuffix("```") if opening else text


def _as_one_value(text: str) -> str:
    r"""Records that follow one another, as jq prints them and people type them, become a list.

    >>> _as_one_value('{\n "a": 1\n}\n{"a": 2},\n')
    '[{\n "a": 1\n},\n{"a": 2}]'
    """
    if not (text.lstrip().startswith("{") and _BETWEEN_RECORDS.search(text)):
        return text
    with contextlib.suppress(ValueError):  # it may be one object, written without indents
        parse_json(text, strict=False)
        return text
    return "[" + _BETWEEN_RECORDS.sub(r"},\1", text).rstrip().removesuffix(",") + "]"


def _items(value: Any) -> list[Any]:
    """The records in [...] or in {"data": [...]}; anything else is one record."""
    if find_layout(value):  # its messages are not records
        return [value]
    if isinstance(value, dict):
        lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        return lists[0] if len(lists) == 1 and "text" not in value else [value]
    return value if isinstance(value, list) else [value]


def _parse(source: Source, text: str, line: int, record: int | None = None) -> Any:
    try:
        # Numbers stay as they were written: as a target, 1.50 is not 1.5.
        value = parse_json(text, parse_int=str, parse_float=str, strict=False)
    except ValueError as error:
        cause = str(error)
        remedy = "Mend it, with one whole record on each line" if record else "Mend it"
        if isinstance(error, json.JSONDecodeError):
            line, cause = line + error.lineno - 1, f"it is not valid JSON ({error.msg})"
            record = record or _first_broken_record(text)
        place = f"record {record:,}, line {line:,}" if record else f"line {line:,}"
        kind = NotTextError if source.suffix == ".json" else TfmError
        raise kind(f"{source.name}, {place}: {cause}. {remedy}.") from error
    return _whole_characters(source, value) if _HALF_CHARACTER.search(text) else value


def _first_broken_record(text: str) -> int | None:
    """The number of the item at which a JSON list stops being valid."""
    decoder, separator = json.JSONDecoder(strict=False), re.compile(r"\s*[\[,]\s*")
    count = end = 0
    while found := separator.match(text, end):
        count += 1
        try:
            _, end = decoder.raw_decode(text, found.end())
        except ValueError:
            break
    return count or None


def _whole_characters(source: Source, value: Any) -> Any:
    """A text that was cut short may end in half an emoji, which cannot be encoded."""
    spelled = json.dumps(value, ensure_ascii=False)
    mended = spelled.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if mended == spelled:
        return value
    source.notify(f"{source.name}: replaced halves of characters, such as \\ud83d, by \ufffd.")
    return json.loads(mended)


def _flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested fields by their paths, and a list's items by their numbers.

    >>> _flatten({"translation": {"en": "Yes", "de": "Ja"}})
    {'translation.en': 'Yes', 'translation.de': 'Ja'}
    """
    if not isinstance(value, dict):
        items = value[:_MAX_FIELDS] if isinstance(value, list) else [value]
        return {str(number): item for number, item in enumerate(items, 1)}
    flat: dict[str, Any] = {}
    for key, item in value.items():
        flat |= (
            _flatten(item, f"{prefix}{key}."[-_MAX_PATH:])
            if isinstance(item, dict)
            else {prefix + key: item}
        )
    return flat


def _cells(record: dict[str, Any], names: list[str]) -> list[Any]:
    try:
        return [record[name] for name in names]
    except KeyError:
        folded = {fold(name): value for name, value in record.items()}
        return [record.get(name, folded.get(fold(name))) for name in names]
