"""Records: what JSON, tables, sheets and Parquet files all become.

A record maps the paths of its fields to their values. A value is a string, a `Number`, true or
false, None, a list, or a chat message.
"""

import ast
import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_COLUMNS
from tfm.tokenizer.readers.fields import fold, is_empty
from tfm.tokenizer.readers.messages import is_message, is_turns

_MAX_FIELDS = 1000  # of a record that is a list
_MAX_PATH = 100  # characters of a nested field's path, which every field below it repeats

# Fields whose string may spell messages. In a field of text, such a string is only text.
_CHAT_FIELD = re.compile(r"(?i)messages|conversations?|dialog(?:ue)?|chat|history|chosen|rejected")

Fields = dict[str, Any]


class Number(str):
    """A number as the file spelled it. As a text to learn, 1.50 is not 1.5."""

    __slots__ = ()

    @property
    def value(self) -> int | float:
        return int(self) if self.lstrip("-").isdecimal() else float(self)


class Record(NamedTuple):
    where: str  # the file and the record, for messages
    fields: Fields


def check_columns(file: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise TfmError(
            f"{file} is over the limit of {MAX_COLUMNS:,} columns. Keep only the columns with text."
        )


def flatten(value: Any) -> Fields:
    """Nested fields by their paths, and a list's items by their numbers.

    >>> flatten({"translation": {"en": "Yes", "de": "Ja"}})
    {'translation.en': 'Yes', 'translation.de': 'Ja'}
    """
    if isinstance(value, dict):
        return _by_path(value, "")
    items = value[:_MAX_FIELDS] if isinstance(value, list) and not is_turns(value) else [value]
    return {str(number): item for number, item in enumerate(items, 1)}


def parse_if_messages(cell: str) -> Any:
    """A cell may hold a whole conversation, spelled as JSON or as Python prints it."""
    if re.match(r"\[\s*\{", cell):
        for parse in (lambda: json.loads(cell, parse_int=str), lambda: ast.literal_eval(cell)):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                if is_turns(value := parse()):
                    return value
    return cell


def unnest(records: Iterable[Record], path: str) -> Iterator[Record]:
    """A record for each item of the list at `path`, with a copy of the fields around the list.

    >>> record = Record("a.json", {"id": "7", "lines": [{"en": "Yes"}, {"en": "No"}]})
    >>> [fields for _, fields in unnest([record], "lines")]
    [{'id': '7', 'lines.en': 'Yes'}, {'id': '7', 'lines.en': 'No'}]
    """
    for where, fields in records:
        items = fields.get(path)
        if is_empty(items) or not isinstance(items, list):
            yield Record(where, fields)
            continue
        around = {name: value for name, value in fields.items() if name != path}
        for number, item in enumerate(items, 1):
            inside = _by_path(item, path + ".") if isinstance(item, dict) else {path: item}
            yield Record(f"{where}, item {number:,} of '{path}'", around | inside)


def with_item(records: Iterable[Record], path: str) -> Iterator[Record]:
    """The records with one more field, for a `path` that counts into a list from 0.

    >>> record = Record("a.json", {"lines": [{"en": "Yes"}, {"en": "No"}]})
    >>> next(with_item([record], "lines[1].en")).fields["lines[1].en"]
    'No'
    """
    steps = re.findall(r"[^.\[\]]+", path)
    for where, fields in records:
        for start in range(1, len(steps)):
            value = fields.get(".".join(steps[:start]))
            if isinstance(value, list) and steps[start].isdecimal():
                fields = fields | {path: _follow(value, steps[start:])}
        yield Record(where, fields)


def _follow(value: Any, steps: list[str]) -> Any:
    for step in steps:
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict):
            value = next((item for key, item in value.items() if fold(key) == fold(step)), None)
        else:
            return None
    return value


def _is_styled_text(value: Any) -> bool:
    """Telegram cuts a text where its style changes: ["See ", {"type": "bold", "text": "me"}]."""
    if not isinstance(value, list):
        return False
    styled = [part for part in value if not isinstance(part, str)]
    return bool(styled) and all(
        isinstance(part, dict) and "type" in part and isinstance(part.get("text"), str)
        for part in styled
    )


def _by_path(value: dict[str, Any], prefix: str) -> Fields:
    fields: Fields = {}
    for key, item in value.items():
        if isinstance(item, dict) and not is_message(item):
            fields |= _by_path(item, f"{prefix}{key}."[-_MAX_PATH:])
        elif isinstance(item, str) and _CHAT_FIELD.fullmatch(key):
            fields[prefix + key] = parse_if_messages(item)
        elif key == "text" and _is_styled_text(item):
            fields[prefix + key] = "".join(p["text"] if isinstance(p, dict) else p for p in item)
        else:
            fields[prefix + key] = item
    return fields
