"""One chat message, from any service's spelling of it to the one that chat templates read.

{"from": "gpt", "value": "Hi"}                  ShareGPT
{"role": "model", "parts": [{"text": "Hi"}]}    Gemini
{"role": "assistant", "content": "Hi"}          OpenAI, and the result
"""

import contextlib
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import parse_json
from tfm.tokenizer.readers.fields import BAD, GOOD, Holds, fold, is_empty, what_it_holds

# "role" is system, user, assistant or tool, and "content" is the text. Other fields may follow.
Message = dict[str, Any]

# Field names, as `fold` spells them. Within each tuple, an earlier name wins.
_SPEAKER = ("role", "from", "speaker", "author", "sender")
_CONTENT = ("content", "value", "text", "message", "parts")
_CALLS = ("toolcalls", "functioncall")
REASONING = ("reasoningcontent", "reasoning", "thinking", "thought", "thoughts", "cot")
VERDICTS = (
    *("weight", "label", "train", "trainable", "loss", "lossmask", "good", "isgood", "correct"),
    *("iscorrect", "approved", "accepted", "keep", "verdict", "feedback", "quality", "ktotag"),
)
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "functionresponse", "ipython"], "tool"),
    **dict.fromkeys(["functioncall", "toolcall"], "call"),
}
_PLAIN = {"role", "content"}  # most messages have just these, and are read more quickly
_END_MARKER = re.compile(
    r"(?:<\|(?:endoftext|end_of_text|im_end|eot_id|end|eos)\|>|<end_of_turn>|<eos>|</s>)\s*\Z"
)


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = value if value.keys() == _PLAIN else _folded(value)
    # A list of posts also has authors, so an unknown speaker needs a layout's own field names.
    if fields.keys() >= _PLAIN or fields.keys() >= {"from", "value"}:
        return True
    return is_role(_speaker(fields)) and not fields.keys().isdisjoint(_CONTENT + _CALLS)


def is_role(speaker: Any) -> bool:
    return fold(str(speaker)) in _ROLES


def is_turns(value: Any) -> bool:
    """Whether a value is a list of messages."""
    return isinstance(value, list) and any(map(is_message, value[:2]))


def is_verdict(value: Any) -> bool:
    """Whether a value says good or bad, and nothing in between."""
    return isinstance(value, str | bool) and str(value).strip().lower() in GOOD | BAD


def is_bad(verdict: Any) -> bool:
    return str(verdict).strip().lower() in BAD


def is_marked_bad(turn: Any, ignored: Collection[str] = ()) -> bool:
    """Whether a message has a field such as "weight": 0."""
    if len(turn) <= len(_PLAIN):
        return False
    fields = without_fields(turn, ignored)
    return any(is_bad(value) for name, value in fields.items() if fold(name) in VERDICTS)


def without_end_marker(text: str) -> str:
    """A text without the end token that its author typed. tfm adds the model's own.

    >>> without_end_marker("Until six. <|endoftext|>")
    'Until six.'
    """
    while ">" in text[-40:] and (found := _END_MARKER.search(text, max(0, len(text) - 40))):
        if found[0].startswith("</s>") and "<s>" in text[1:]:  # HTML for crossed-out text
            break
        text = text[: found.start()].rstrip(" ")
    return text


def without_fields(turn: Any, ignored: Collection[str]) -> Any:
    """A message without the fields that the user leaves out. `ignored` holds folded names."""
    if not (ignored and isinstance(turn, dict)):
        return turn
    return {name: value for name, value in turn.items() if fold(name) not in ignored}


def read_message(turn: Any, where: str, ignored: Collection[str] = ()) -> Message:
    """A turn as a message. Unless `ignored`, a field that may matter stays, for the template."""
    is_plain = isinstance(turn, dict) and turn.keys() == _PLAIN and isinstance(turn["content"], str)
    if is_plain and turn["role"] in ("system", "user", "assistant"):
        return {"role": turn["role"], "content": str(turn["content"])}
    fields = _folded(turn) if isinstance(turn, dict) else {}
    speaker, content = _speaker(fields), _first_name(fields, _CONTENT)
    if not speaker or fields.keys().isdisjoint(_CONTENT + _CALLS):
        raise TfmError(f"{where}: a message has no role or no content. Give each message both.")
    if (role := _ROLES.get(fold(speaker))) is None:
        raise TfmError(f"{where}: the role '{speaker}' is unknown. Use system, user or assistant.")
    message: Message = {"role": role, "content": ""}
    _add_content(message, fields.get(content), where)
    if role == "call":  # ShareGPT spells a call as JSON in a message of its own
        call = _tool_call(message["content"], where)
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
    for name, value in without_fields(turn, ignored).items():
        if not (fold(name) in _SPEAKER or fold(name) == content or is_empty(value)):
            _add_field(message, name, value, where)
    if any(name in ignored for name in REASONING):  # under whichever name the user knows it
        message.pop("reasoning_content", None)
    return message


def as_json(value: Any) -> Any:
    """Tools and their arguments, which may be JSON inside a string, with numbers as numbers."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            return parse_json(value)
    return _with_numbers(value)


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    return getattr(value, "value", value)  # only a records.Number has one


def _add_field(message: Message, name: str, value: Any, where: str) -> None:
    key = fold(name)
    if key in _CALLS:
        calls = value if isinstance(value, list) else [value]
        message.setdefault("tool_calls", []).extend(_tool_call(call, where) for call in calls)
    elif key in REASONING and isinstance(value, str):
        message["reasoning_content"] = value
    elif key in ("name", "toolcallid"):
        message[name] = value
    elif not ((key in VERDICTS and is_verdict(value)) or value == message["content"]):
        holds = what_it_holds(name, [value])
        if holds is Holds.VERDICT:
            raise TfmError(
                f"{where}: a message's '{name}' is {str(value)[:40]}, and tfm cannot tell whether "
                'that is good or bad. Give bad answers "weight": 0, and leave the field out with '
                f"--ignore-fields {name}."
            )
        if holds is Holds.WORDS:
            message[name] = value


def _add_content(message: Message, content: Any, where: str) -> None:
    """Content is a string, or parts: text, thoughts, calls of tools and their results."""
    if isinstance(content, str):
        message["content"] += content
    elif isinstance(content, bool):
        message["content"] += json.dumps(content)
    elif isinstance(content, list):
        for part in content:
            _add_content(message, part, where)
    elif not is_empty(content):
        _add_part(message, content, where)


def _add_part(message: Message, content: Any, where: str) -> None:
    given = _folded(content) if isinstance(content, dict) else {}
    part = {name: value for name, value in given.items() if value is not None}
    kind = str(part.get("type", "text"))
    if kind in ("thinking", "reasoning") or part.get("thought") is True:
        thought = part.get("thinking") or part.get(_first_name(part, _CONTENT), "")
        message["reasoning_content"] = message.get("reasoning_content", "") + str(thought)
    elif kind == "tool_use" or "functioncall" in part:
        call = _tool_call(part.get("functioncall", content), where)
        message.setdefault("tool_calls", []).append(call)
    elif kind == "tool_result" or "functionresponse" in part:
        message["role"] = "tool"
        result = part.get("content") or json.dumps(as_json(part.get("functionresponse", "")))
        _add_content(message, result, where)
    elif kind.endswith("text") and (name := _first_name(part, _CONTENT)):
        _add_content(message, part[name], where)
    else:
        raise TfmError(
            f"{where}: a message's content is not text. Make it one string, or remove the record."
        )


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    call = as_json(call)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and function.get("name")):
        raise TfmError(f"{where} calls a tool that has no name. Mend the record, or remove it.")
    name = _first_name(function, ("arguments", "args", "input", "parameters"))
    function = {"name": function["name"], "arguments": as_json(function.get(name, {}))}
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": function}


def _speaker(fields: dict[str, Any]) -> str:
    speaker = fields.get(_first_name(fields, _SPEAKER))
    if isinstance(speaker, dict):  # {"author": {"role": "user"}}
        speaker = speaker.get("role")
    return speaker[:40] if isinstance(speaker, str) else ""


def _folded(fields: dict[str, Any]) -> dict[str, Any]:
    return {fold(name): value for name, value in fields.items()}


def _first_name(fields: dict[str, Any], names: Sequence[str]) -> str:
    """The first of the names whose field is not null, or ""."""
    return next((name for name in names if fields.get(name) is not None), "")
