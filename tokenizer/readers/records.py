"""Reading chosen fields from JSON Lines, or from a JSON list of records."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import parse_json
from tfm.tokenizer.common.limits import MAX_JSON_BYTES
from tfm.tokenizer.readers import fields
from tfm.tokenizer.readers.charsets import NotTextError
from tfm.tokenizer.readers.conversations import find_layout
from tfm.tokenizer.readers.source import Source
from tfm.tokenizer.readers.tables import announce_fields

_MAX_FIELDS = 1000  # that are offered as choices
_MAX_PATH = 100  # characters, which every field below repeats
_HALF_CHARACTER = re.compile(r"\\u[dD][89a-fA-F]")  # JSON spells an emoji as two of these


def is_record(line: str) -> bool:
    """Whether a line is one whole JSON object, or one whole list of messages."""
    try:
        value = parse_json(line) if line.lstrip().startswith(("{", "[{")) else None
    except ValueError:
        return False
    return isinstance(value, dict) or find_layout(value) is not None


def read_records(source: Source, pair: bool) -> Iterator[list[str]]:
    """From each record, its text or its source and target. What is missing or null is ""."""
    records = ((place, _flatten(value)) for place, value in read_values(source))
    head = list(itertools.islice(records, 100))
    if not head:
        return
    names = _field_names([record for _, record in head])
    examples = [[_example(record, name) for name in names] for _, record in head]
    try:
        columns = fields.choose(source.name, names, examples, source.settings, pair)
    except TfmError as error:
        # Among other files, a lone JSON value is settings or an index rather than a corpus.
        raise (NotTextError(str(error)) if len(head) == 1 else error) from None
    announce_fields(source, names, columns)
    for place, record in itertools.chain(head, records):
        yield [_text(source, place, record, names[column]) for column in columns]


def read_values(source: Source) -> Iterator[tuple[str, Any]]:
    """Each record, with words that say where it is."""
    lines = ((number, line) for number, line in enumerate(source.lines(), 1) if line.strip())
    start = next(source.blocks()).lstrip()
    first, _, rest = start.partition("\n")
    one_value = first.rstrip().endswith((",", "[", "{")) or (
        first.startswith("[{") and not is_record(first)
    )
    if one_value or (source.suffix == ".json" and not (is_record(first) and rest.strip())):
        text = source.text(MAX_JSON_BYTES, "Save it as JSON Lines, with one record on each line")
        items = _items(_parse(source, text, 1)) if text.strip() else []
        yield from ((f"record {number:,}", item) for number, item in enumerate(items, 1))
    else:
        for count, (number, line) in enumerate(lines, 1):
            yield f"record {count:,}, line {number:,}", _parse(source, line, number, count)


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
        if isinstance(error, json.JSONDecodeError):
            line, cause = line + error.lineno - 1, f"it is not valid JSON ({error.msg})"
            record = record or _first_broken_record(text)
        place = f"record {record:,}, line {line:,}" if record else f"line {line:,}"
        kind = NotTextError if source.suffix == ".json" else TfmError
        raise kind(
            f"{source.name}, {place}: {cause}. Mend it, with one whole record on each line."
        ) from error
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


def _field_names(records: list[dict[str, Any]]) -> list[str]:
    """The fields in order. Records that only spell a name differently have the same field."""
    names = dict.fromkeys(itertools.islice(records[0], _MAX_FIELDS))
    seen = set(map(fields.fold, names))
    for name in itertools.chain.from_iterable(records[1:]):
        if fields.fold(name) not in seen and len(names) < _MAX_FIELDS:
            names[name] = None
            seen.add(fields.fold(name))
    return list(names)


def _look_up(record: dict[str, Any], name: str) -> Any:
    if name in record:
        return record[name]
    return next(
        (value for key, value in record.items() if fields.fold(key) == fields.fold(name)), None
    )


def _example(record: dict[str, Any], name: str) -> str:
    value = record.get(name)
    return value[:200] if isinstance(value, str) else ""


def _text(source: Source, place: str, record: dict[str, Any], name: str) -> str:
    value = _look_up(record, name)
    if value is None or (isinstance(value, float) and value != value):  # pandas writes NaN
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str):
        raise TfmError(
            f"{source.name}, {place}: '{name}' is not text. Make it one string, or choose "
            "another field."
        )
    return value
