"""Reading chat data in its common layouts as plain conversations.

| Layout | A record |
| --- | --- |
| messages | {"messages": [{"role": "user", "content": ...}, ...]} |
| ShareGPT | {"conversations": [{"from": "human", "value": ...}, ...]} |
| Alpaca | {"instruction": ..., "input": ..., "output": ...} |
| one exchange | {"prompt": ..., "completion": ...}, or a table with question and answer columns |
| templated | {"text": "<|im_start|>user\\n..."}, already laid out in a model's markers |
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.readers.fields import fold

Message = dict[str, str]  # "role" is system, user or assistant, and "content" is the text

# Field names, as `fold` spells them. Within each tuple, an earlier name wins.
_TURNS = ("messages", "conversations", "conversation", "dialogue", "dialog", "turns", "chat")
_SPEAKER = ("role", "from", "speaker", "author")
_CONTENT = ("content", "value", "text", "message")
_SYSTEM = ("system", "systemprompt", "systemmessage")
_QUESTION = (
    *("instruction", "prompt", "question", "questions", "questiontext", "query", "q", "problem"),
    *("input", "user", "human", "context"),
)
_CONTEXT = ("input", "context")
_ANSWER = (
    *("output", "completion", "response", "answer", "answers", "answertext", "reply", "solution"),
    *("assistant", "a"),
)
_DOCUMENT = ("text", "content", "body", "document", "article", "story")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
}

# One turn in each family's markers. A template that leaves out the last end marker is allowed.
_TEMPLATED_TURNS = [
    re.compile(pattern, re.DOTALL)
    for pattern in [
        r"<\|im_start\|>(?P<role>\w+)\n(?P<content>.*?)(?:<\|im_end\|>|\Z)",  # ChatML
        r"<\|start_header_id\|>(?P<role>\w+)<\|end_header_id\|>\n\n?"  # Llama 3
        r"(?P<content>.*?)(?:<\|eot_id\|>|\Z)",
        r"<start_of_turn>(?P<role>\w+)\n(?P<content>.*?)(?:<end_of_turn>|\Z)",  # Gemma
        r"<\|(?P<role>system|user|assistant)\|>\n?"  # Phi and Zephyr
        r"(?P<content>.*?)(?:<\|end\|>|</s>|<\|endoftext\|>|(?=<\|(?:user|assistant)\|>)|\Z)",
        r"(?P<role>\[/?INST\]) ?"  # Llama 2 and Mistral
        r"(?P<content>.*?)(?: ?</s>|(?= ?\[/?INST\])|\Z)",
    ]
]
_INST_ROLES = {"[INST]": "user", "[/INST]": "assistant"}
_LLAMA2_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>(.*)", re.DOTALL)
_MARKER = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>|</?s>|<[be]os>|\[/?INST\]")
_OPENING = re.compile(rf"(?:\s|{_MARKER.pattern})*")  # what may stand before the first turn


@dataclass(frozen=True)
class Conversation:
    """Messages that end with an answer. `where` names the file and the record, for errors.

    A record that was already laid out by a chat template keeps that text in `templated`, with
    the `markers` that it uses and the character range of each answer and its end marker.
    """

    messages: list[Message]
    where: str = "The conversation"
    templated: str | None = None
    markers: tuple[str, ...] = ()
    answers: tuple[tuple[int, int], ...] = ()

    @property
    def text(self) -> str:
        """The conversation as one document of a corpus."""
        return self.templated or "\n".join(message["content"] for message in self.messages)


def find_layout(record: Any) -> str | None:
    """The name of the layout that a record has, or None if it is not a conversation.

    >>> find_layout({"Question": "Why?", "Answer": "Because."})
    'question and answer'
    """
    if _is_turns(record):
        return "messages"
    if not isinstance(record, dict):
        return "templated" if _templated_turns(record) else None
    fields = _folded(record)
    if _is_turns(turns := _first(fields, _TURNS)):
        return "ShareGPT" if "from" in _folded(turns[0]) else "messages"
    question, answer = _name(fields, _QUESTION), _name(fields, _ANSWER)
    if question == "instruction" and answer:
        return "Alpaca"
    if _templated_turns(_first(fields, _DOCUMENT)):
        return "templated"
    # Questions about a document, as in a reading test, leave the document as the text.
    if not (question and answer) or _name(fields, _DOCUMENT):
        return None
    # Beside any answer but the assistant's, a "user" column holds people's names.
    return None if question == "user" and answer != "assistant" else f"{question} and {answer}"


def read_conversations(records: Iterable[tuple[str, Any]]) -> Iterator[Conversation]:
    """A conversation for each record, which comes with the words that say where it is."""
    for where, record in records:
        layout = find_layout(record)
        fields = _folded(record) if isinstance(record, dict) else {}
        if layout == "templated":
            yield _from_template(_first(fields, _DOCUMENT) if fields else record, where)
        elif layout in ("messages", "ShareGPT"):
            turns = _first(fields, _TURNS) if fields else record
            yield Conversation(_checked(_with_system(fields, turns, where), where), where)
        elif _name(fields, _QUESTION) or _name(fields, _TURNS):
            turns = _exchange(fields, where)
            yield Conversation(_checked(_with_system(fields, turns, where), where), where)
        else:
            raise TfmError(
                f"{where} is not a conversation, unlike the records around it. Give it "
                "'messages', or a 'prompt' and a 'completion', or remove it."
            )


def _exchange(fields: dict[str, Any], where: str) -> list[Any]:
    """The turns of a record that has one field for the question and one for the answer."""
    if name := _name(fields, _TURNS):
        raise TfmError(
            f"{where}: '{name}' holds no messages. Make it a list such as "
            '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}].'
        )
    turns: list[Any] = []
    history = fields.get("history")  # Alpaca's earlier exchanges, as [question, answer] pairs
    for pair in history if isinstance(history, list) else []:
        if not (isinstance(pair, list) and len(pair) == 2):
            raise TfmError(f"{where}: 'history' is broken. Make it [[question, answer], ...].")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    question, answer = _first(fields, _QUESTION), _first(fields, _ANSWER)
    if _is_turns(question):
        turns += question
    else:
        context = [name for name in _CONTEXT if name != _name(fields, _QUESTION)]
        parts = [_text(question, where), _text(_first(fields, context), where)]
        turns.append({"role": "user", "content": "\n\n".join(filter(str.strip, parts))})
    return turns + (answer if _is_turns(answer) else [{"role": "assistant", "content": answer}])


def _with_system(fields: dict[str, Any], turns: list[Any], where: str) -> list[Message]:
    """The turns as messages, after the record's own system message if it has one."""
    messages = [_message(turn, where) for turn in turns]
    system = _text(_first(fields, _SYSTEM), where)
    if system.strip() and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages


def _message(turn: Any, where: str) -> Message:
    fields = _folded(turn) if isinstance(turn, dict) else {}
    if fields.get("toolcalls") or fields.get("functioncall"):
        raise TfmError(f"{where} calls a tool, which tfm does not teach. Remove the record.")
    if not (_name(fields, _SPEAKER) and _name(fields, _CONTENT)):
        raise TfmError(f"{where}: a message has no role or no content. Give each message both.")
    speaker = str(_first(fields, _SPEAKER))
    if (role := _ROLES.get(fold(speaker))) is None:
        raise TfmError(
            f"{where}: the role '{speaker[:40]}' is unknown. Use system, user or assistant."
        )
    return {"role": role, "content": _text(_first(fields, _CONTENT), where)}


def _text(value: Any, where: str) -> str:
    """A message's text. Some exports split it into parts: [{"type": "text", "text": ...}]."""
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, list) and all(isinstance(p, dict) and "text" in p for p in value):
        return "".join(_text(part["text"], where) for part in value)
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        raise TfmError(f"{where}: a message's content is not text. Make it one string.")
    return value


def _checked(messages: list[Message], where: str) -> list[Message]:
    """The messages up to the last answer: whatever follows it teaches nothing."""
    messages = [m for m in messages if m["role"] != "system" or m["content"].strip()]
    answers = [i for i, m in enumerate(messages) if m["role"] == "assistant"]
    while answers and not messages[answers[-1]]["content"].strip():
        answers.pop()
    if not answers:
        raise TfmError(f"{where} has no answer. Add the assistant's reply, or remove the record.")
    if not all(messages[i]["content"].strip() for i in answers):
        raise TfmError(f"{where} has an empty answer. Fill it in, or remove that exchange.")
    if not any(m["role"] == "user" and m["content"].strip() for m in messages[: answers[-1]]):
        raise TfmError(f"{where} has no question. Add the user's message, or remove the record.")
    return messages[: answers[-1] + 1]


def _templated_turns(text: Any) -> list[re.Match[str]]:
    """The turns of a text that opens with a chat template's markers."""
    if not (isinstance(text, str) and (opening := _OPENING.match(text)) and opening[0].strip()):
        return []
    for pattern in _TEMPLATED_TURNS:
        if (first := pattern.search(text)) and first.start() < opening.end():
            return list(pattern.finditer(text))
    return []


def _from_template(text: str, where: str) -> Conversation:
    turns = _templated_turns(text)
    roles = [_INST_ROLES.get(turn["role"], turn["role"]) for turn in turns]
    messages = [
        _message({"role": role, "content": turn["content"]}, where)
        for role, turn in zip(roles, turns, strict=True)
    ]
    answers = tuple(
        (turn.start("content"), turn.end())
        for turn, message in zip(turns, messages, strict=True)
        if message["role"] == "assistant"
    )
    if inside := _LLAMA2_SYSTEM.fullmatch(messages[0]["content"]):
        messages[0]["content"] = inside[2].lstrip()
        messages.insert(0, {"role": "system", "content": inside[1].strip()})
    markers = tuple(dict.fromkeys(_MARKER.findall(_without_contents(text, turns))))
    return Conversation(_checked(messages, where), where, text, markers, answers)


def _without_contents(text: str, turns: list[re.Match[str]]) -> str:
    edges = [0, *(edge for turn in turns for edge in turn.span("content")), len(text)]
    return " ".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    fields = _folded(first) if isinstance(first, dict) else {}
    # A list of posts also has authors, so an unknown speaker needs a layout's own field names.
    known = fold(str(_first(fields, _SPEAKER))[:40]) in _ROLES
    return known or fields.keys() >= {"role", "content"} or fields.keys() >= {"from", "value"}


def _folded(record: dict[str, Any]) -> dict[str, Any]:
    return {fold(name): value for name, value in record.items()}


def _name(fields: dict[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if name in fields), None)


def _first(fields: dict[str, Any], names: Sequence[str]) -> Any:
    return next((fields[name] for name in names if name in fields), None)
