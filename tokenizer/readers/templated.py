"""Conversations that a chat template has already laid out: "<|im_start|>user\\nHi..."."""

import re
from typing import Any, NamedTuple

from tfm.tokenizer.readers.messages import Message, read_message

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


class Templated(NamedTuple):
    messages: list[Message]
    markers: tuple[str, ...]  # the special tokens that the text spells
    answers: tuple[tuple[int, int], ...]  # the characters of each answer and its end marker


def is_templated(value: Any) -> bool:
    return bool(_turns(value))


def read_templated(text: str, where: str) -> Templated:
    turns = _turns(text)
    roles = [_INST_ROLES.get(turn["role"], turn["role"]) for turn in turns]
    messages = [
        read_message({"role": role, "content": turn["content"]}, where)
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
    return Templated(messages, markers, answers)


def _turns(text: Any) -> list[re.Match[str]]:
    """The turns of a text that opens with a chat template's markers."""
    if not (isinstance(text, str) and (opening := _OPENING.match(text)) and opening[0].strip()):
        return []
    for pattern in _TEMPLATED_TURNS:
        if (first := pattern.search(text)) and first.start() < opening.end():
            return list(pattern.finditer(text))
    return []


def _without_contents(text: str, turns: list[re.Match[str]]) -> str:
    edges = [0, *(edge for turn in turns for edge in turn.span("content")), len(text)]
    return " ".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
