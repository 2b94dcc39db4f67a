"""JSON Lines, and one JSON value in any of the shapes that programs give a table."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from tfm.tokenizer.common.errors import NotTextError, TfmError
from tfm.tokenizer.common.files import TOO_DEEP, check_depth, parse_json
from tfm.tokenizer.common.limits import MAX_JSON_BYTES
from tfm.tokenizer.readers.fields import SPLIT_WORDS
from tfm.tokenizer.readers.messages import is_message, is_turns
from tfm.tokenizer.readers.records import Number, Record, flatten
from tfm.tokenizer.readers.source import CODE_FENCE, Source

_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False)
_COMMENT = r"(?://|#)[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
TWITTER_OPENING = re.compile(r"window\.YTD\.[\w.]++ = ")  # its archive has JSON in .js files
# What may stand around records: spaces, commas, comments, Markdown's code fences and that opening.
_GAP = re.compile(rf"(?:[\s,]++|{_COMMENT}|{CODE_FENCE.pattern}|{TWITTER_OPENING.pattern})*+")
# A string, which stays, or else a comment or a last comma, which strict JSON does not allow.
_NOT_STRICT = re.compile(rf'("(?:[^"\\]++|\\.)*+")|{_COMMENT}|,(?=(?:\s|{_COMMENT})*+[\]}}])')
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
    if _is_json_lines(source):
        parts = enumerate(source.lines(), 1)
    else:
        whole = source.text(MAX_JSON_BYTES, "Save it as JSON Lines, with one record on each line")
        parts = enumerate([whole])  # line 0 stands for the whole file
    count = 0
    for line, text in parts:
        try:
            for value in _values(source, text) if line else _items(source, text):
                count += 1
                where = f"{source.name}, record {count:,}" + (f", line {line:,}" if line else "")
                yield Record(where, flatten(_with_messages(value)))
        except (ValueError, RecursionError) as error:
            raise _broken(source, error, count + 1, line) from error


def _is_json_lines(source: Source) -> bool:
    start = source.start()
    first, _, rest = start[_skip_gap(start, 0) :].partition("\n")
    if source.suffix in (".json", ".jsonc"):
        return is_record(first) and _skip_gap(rest, 0) < len(rest)
    opens_more = first.rstrip().endswith((",", "[", "{")) or first.startswith("[{")
    return is_record(first) or not opens_more


def _values(source: Source, text: str, at: int = 0, closing: str = "") -> Iterator[Any]:
    """The JSON values that follow one another from `at`, up to a `closing` bracket or the end."""
    is_cleaned = False
    while text[(at := _skip_gap(text, at)) : at + 1] != closing:
        try:
            value, end = _DECODER.raw_decode(text, at)
        except ValueError:
            if is_cleaned:
                raise
            text, is_cleaned = text[:at] + _as_strict_json(text[at:]), True
            continue
        spelled, at = text[at:end], end
        check_depth(value, spelled)
        if '"sender_name"' in spelled and '"timestamp_ms"' in spelled:
            value = _with_facebooks_accents(value)
        yield _whole_characters(source, value) if _HALF_CHARACTER.search(spelled) else value
    if closing and (at := _skip_gap(text, at + 1)) < len(text):
        raise json.JSONDecodeError("Extra data", text, at)


def _skip_gap(text: str, at: int) -> int:
    return gap.end() if (gap := _GAP.match(text, at)) else at


def _as_strict_json(text: str) -> str:
    """JSON as people type it, without its comments and last commas, and on the same lines.

    >>> _as_strict_json('["a//b", /* none */ ] // the end')
    '["a//b"  ] '
    """
    return _NOT_STRICT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)


def _items(source: Source, text: str) -> Iterator[Any]:
    """The records of a whole file. A list is parsed item by item, as they are asked for."""
    start = _skip_gap(text, 0)
    if not text.startswith("[", start):
        values = list(_values(source, text))  # several, as jq prints them, are a record each
        return iter(_records_in(values[0]) if len(values) == 1 else values)
    items = _values(source, text, start + 1, closing="]")
    first = list(itertools.islice(items, 1))
    return iter([[*first, *items]]) if is_turns(first) else itertools.chain(first, items)


def _records_in(value: Any) -> list[Any]:
    """The records in one JSON object. An object that only wraps a list is one record."""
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
        by_row = zip(*columns, strict=True)  # the file has a list for each column
        if not any(isinstance(cell, dict) for column in columns for cell in column[:1]):
            return [dict(zip(value, row, strict=True)) for row in by_row]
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
    branch: list[Any] = []
    key = record.get("current_node") or next(reversed(nodes), None)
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


def _broken(source: Source, error: Exception, record: int, line: int) -> TfmError:
    place = f", record {record:,}" if line or record > 1 else ""
    remedy = "Mend it, with one whole record on each line" if line else "Mend it"
    cause = TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        line, cause = line or error.lineno, f"it is not valid JSON ({error.msg})"
    place += f", line {line:,}" if line else ""
    kind = NotTextError if source.suffix == ".json" else TfmError
    return kind(f"{source.name}{place}: {cause}. {remedy}.")


def _with_facebooks_accents(value: Any) -> Any:
    """Facebook's and Instagram's exports spell each byte of UTF-8 as a character of its own.

    >>> _with_facebooks_accents(["cafÃ©"]), _with_facebooks_accents(["café"])
    (['café'], ['café'])
    """
    try:
        return json.loads(json.dumps(value, ensure_ascii=False).encode("latin-1").decode())
    except UnicodeError:
        return value


def _whole_characters(source: Source, value: Any) -> Any:
    """A text that was cut short may end in half an emoji, which cannot be encoded."""
    spelled = json.dumps(value, ensure_ascii=False)
    mended = spelled.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if mended == spelled:
        return value
    source.notify(f"{source.name}: replaced halves of characters, such as \\ud83d, by \ufffd.")
    return json.loads(mended)
