"""JSON Lines, and one JSON value in any of the shapes that programs give a table."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import parse_json
from tfm.tokenizer.common.limits import MAX_JSON_BYTES
from tfm.tokenizer.readers.fields import SPLIT_WORDS
from tfm.tokenizer.readers.messages import is_message, is_turns
from tfm.tokenizer.readers.not_text import NotTextError
from tfm.tokenizer.readers.records import Number, Record, flatten
from tfm.tokenizer.readers.source import CODE_FENCE, Source

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*+|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])", re.DOTALL)
_BETWEEN_RECORDS = re.compile(r"\}[ ,]*+(\s*\n)(?=\{)")
_HALF_CHARACTER = re.compile(r"\\u[dD][89a-fA-F]")  # JSON spells an emoji as two of these


def is_record(line: str) -> bool:
    """Whether a line is one whole JSON object, or one whole list of messages."""
    try:
        value = parse_json(line) if line.lstrip().startswith(("{", "[{")) else None
    except ValueError:
        return False
    return isinstance(value, dict) or is_turns(value)


def read_json(source: Source) -> Iterator[Record]:
    """The records of a file that has one on each line, or that is one value."""
    start = _unfenced(next(source.blocks()))
    if not is_record(start.partition("\n")[0]):
        start = _without_comments(start)
    first, _, rest = start.lstrip().partition("\n")
    one_value = first.rstrip().endswith((",", "[", "{")) or (
        first.startswith("[{") and not is_record(first)
    )
    is_json = source.suffix in (".json", ".jsonc")
    if one_value or (is_json and not (is_record(first) and rest.strip())):
        remedy = "Save it as JSON Lines, with one record on each line"
        text = _without_comments(_unfenced(source.text(MAX_JSON_BYTES, remedy)))
        items = _items(_parse(source, _as_one_value(text), 1)) if text.strip() else []
        for count, item in enumerate(items, 1):
            yield Record(f"{source.name}, record {count:,}", flatten(_with_messages(item)))
        return
    lines = ((n, line) for n, line in enumerate(source.lines(), 1) if _has_data(line))
    for count, (number, line) in enumerate(lines, 1):
        where = f"{source.name}, record {count:,}, line {number:,}"
        yield Record(where, flatten(_with_messages(_parse(source, line, number, count))))


def _has_data(line: str) -> bool:
    if line.startswith("{"):
        return True
    return bool(_without_comments(line).strip()) and not CODE_FENCE.fullmatch(line)


def _without_comments(text: str) -> str:
    """JSON as people type it, with comments and last commas, as strict JSON on the same lines.

    >>> _without_comments('["a//b", /* none */ ] // the end')
    '["a//b"  ] '
    """
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    return _LAST_COMMA.sub(r"\1", text)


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
    """The records in one JSON value. An object that only wraps a list is one record."""
    if isinstance(value, list):
        return [value] if is_turns(value) else value
    if not isinstance(value, dict) or not value:
        return [value]
    if value.keys() >= {"columns", "data"} and _all_are(list, value["columns"], value["data"]):
        names = list(map(str, value["columns"]))  # pandas' "split"
        return [
            dict(zip(names, row, strict=False)) for row in value["data"] if isinstance(row, list)
        ]
    if value.keys() == {"schema", "data"} and isinstance(value["data"], list):  # pandas' "table"
        return value["data"]
    columns = list(value.values())
    if _all_are(list, *columns) and value.keys() <= SPLIT_WORDS.keys():
        return [flatten(item) | {"split": split} for split in value for item in value[split]]
    if _all_are(dict, *columns) and not any(map(is_message, columns)):
        if _are_ids(columns[0]):  # pandas' default: {"text": {"0": ..., "1": ...}}
            rows = dict.fromkeys(row for column in columns for row in column)
            return [{name: value[name].get(row) for name in value} for row in rows]
        if len(value) > 1 and columns[0].keys() & columns[1].keys():  # records by their ids
            return [{"key": key} | record for key, record in value.items()]
    if _all_are(list, *columns) and len(value) > 1 and len(set(map(len, columns))) == 1:
        rows = zip(*columns, strict=True)  # a list for each column
        if not any(isinstance(cell, dict) for column in columns for cell in column[:1]):
            return [dict(zip(value, row, strict=True)) for row in rows]
    are_keys = _are_ids(value) or sum(" " in key for key in value) > len(value) / 2
    if len(value) > 2 and are_keys and (_all_are(str, *columns) or _all_are(list, *columns)):
        return [{"key": key, "value": item} for key, item in value.items()]
    return [value]


def _all_are(kind: type, *values: Any) -> bool:
    return all(type(value) is kind for value in values)


def _are_ids(keys: dict[str, Any]) -> bool:
    return bool(keys) and all(any(map(str.isdecimal, key)) for key in keys)


def _with_messages(record: Any) -> Any:
    """ChatGPT exports a tree of every edit. The conversation is the branch that was last shown."""
    if not (isinstance(record, dict) and isinstance(nodes := record.get("mapping"), dict)):
        return record
    branch, key = [], record.get("current_node") or next(reversed(nodes), None)
    while (
        isinstance(key, str)
        and isinstance(node := nodes.get(key), dict)
        and len(branch) < len(nodes)
    ):
        branch.append(node.get("message"))
        key = node.get("parent")
    messages = [
        {"author": message["author"], "content": message["content"]}
        for message in reversed(branch)
        if isinstance(message, dict) and message.keys() >= {"author", "content"}
        # The rest is the service's own: searches, code that it ran, and its notes on the user.
        if isinstance(message["content"], dict) and any(message["content"].get("parts") or [])
    ]
    return {"title": record.get("title"), "messages": messages} if messages else record


def _parse(source: Source, text: str, line: int, record: int | None = None) -> Any:
    try:
        value = parse_json(text, parse_int=Number, parse_float=Number, strict=False)
    except ValueError as error:
        if record and (strict := _without_comments(text)) != text:
            return _parse(source, strict, line, record)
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
