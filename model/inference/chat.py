"""Chat templates: from a list of messages to the ids that an instruct model reads.

A chat model only continues text. What makes it a conversation is one exact layout, which a jinja
template that comes with the model describes. SmolLM2's gives:

    <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\nHello!<|im_end|>\\n

To chat, the text stops before "Hello!" and the model writes the rest. To train, the loss counts
only what the model would have to write: "Hello!<|im_end|>".
"""

import contextlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfm.model.inference.decoding import end_ids
from tfm.model.storage.run import Model
from tfm.model.storage.templates import compile_template, token_variables
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.tokenizer import Tokenizer

Message = Mapping[str, Any]  # a role and a content, and perhaps reasoning or tool calls
Tools = Sequence[Any] | None  # descriptions of the functions that the assistant may call
_ROLES = ("system", "user", "assistant", "tool")
_REASONING = ("reasoning_content", "thinking", "reasoning")  # three names in use for one field

_SIMPLE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# The first line of a template that was given a default system message; the message goes between.
_SYSTEM_BEFORE = (
    "{% if messages[0]['role'] != 'system' %}{% set messages = [{'role': 'system', 'content': "
)
_SYSTEM_AFTER = "}] + messages %}{% endif %}\n"
_NO_TEXT = "\udfff"  # a lone surrogate, with which no message can begin


def simple_template(tokenizer: Tokenizer) -> str:
    """A template for a model that has none. It needs no special token but the end of a text.

    It writes "User:\\nHi\\nAssistant:\\nHello!<|endoftext|>\\n".
    """
    if tokenizer.specials.eos is None:
        raise TfmError(
            f"{tokenizer.name} has no token that ends a text, so an answer could never end. "
            "Use a tokenizer that has one, such as <|endoftext|>."
        )
    if tokenizer.frame([])[:1] == [tokenizer.specials.bos]:
        return "{{ bos_token }}" + _SIMPLE
    return _SIMPLE


def with_default_system(template: str, system: str) -> str:
    """The template, changed to open with `system` whenever a conversation has no system message.

    The message thus travels with the template, into a run and into every export.
    """
    literal = json.dumps(system, ensure_ascii=False)
    return _SYSTEM_BEFORE + literal + _SYSTEM_AFTER + _split_default_system(template)[1]


def is_conversation(prompt: object) -> bool:
    """Whether a program's prompt is a list of messages."""
    if not (isinstance(prompt, list | tuple) and prompt):
        return False
    return all(
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str) or message.get("tool_calls"))
        for message in prompt
    )


def with_system(messages: Sequence[Message], system: str | None) -> list[Message]:
    """The messages, opened by `system` unless they have a system message of their own."""
    if system is None or (messages and messages[0]["role"] == "system"):
        return list(messages)
    return [{"role": "system", "content": system}, *messages]


@dataclass(frozen=True)
class ChatWithTools:
    """A conversation so far, in which the assistant may call these tools."""

    messages: Sequence[Message]
    tools: Tools


class EncodedChat(NamedTuple):
    ids: list[int]
    loss_mask: list[bool]  # for each id: whether the assistant wrote it


class ChatTemplate:
    """A template with the tokenizer that it is for. `name` is the model's, for messages."""

    def __init__(self, source: str, tokenizer: Tokenizer, name: str = "the model") -> None:
        self.default_system, self._source = _split_default_system(source)
        self.tokenizer, self.name = tokenizer, name

    @classmethod
    def of(cls, model: Model) -> "ChatTemplate":
        if not model.chat_template:
            raise TfmError(
                f"{model.name} has no chat template, so it was not trained to converse. Leave "
                "out --chat, or use an instruct model such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        return cls(model.chat_template, model.tokenizer, model.name)

    def prompt(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        """The ids of the messages, and then those that call for the assistant's answer."""
        for role in {message["role"] for message in messages}.difference(_ROLES):
            raise UsageError(f"The role '{role[:40]}' is unknown. Use one of: {', '.join(_ROLES)}.")
        return self._tokenize(self._render(messages, tools, add_generation_prompt=True))

    def prompt_text(self, messages: Sequence[Message]) -> str:
        """`prompt` as text, for another program to tokenize."""
        text = self._render(messages, None, add_generation_prompt=True)
        return text.encode(errors="ignore").decode()  # this drops the marks of `disguise`

    def encode(
        self, messages: Sequence[Message], tools: Tools = None, unscored: Collection[int] = ()
    ) -> EncodedChat:
        """A whole conversation. Its mask covers each answer and the token that ends the answer.

        `unscored` holds the indices of answers that are read but not learned.
        """
        text = self._render(messages, tools)
        ids, ends = self._tokenize(text), end_ids(self.tokenizer)
        mask = [False] * len(ids)
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or turn in unscored:
                continue
            before = self._before_answer(messages, tools, turn, text)
            first = _shared_length(ids, self._tokenize(before))
            end = next((at + 1 for at in range(first, len(ids)) if ids[at] in ends), None)
            if end is None:  # this template closes an answer with plain text
                end = _shared_length(ids, self._tokenize(self._render(messages[: turn + 1], tools)))
            mask[first:end] = [True] * (end - first)
        return EncodedChat(ids, mask)

    def ignored_fields(self, messages: Sequence[Message], tools: Tools = None) -> set[str]:
        """The fields, such as "tool_calls" or "tools", without which the text would be the same."""
        names = {name for message in messages for name, value in message.items() if value}
        names -= {"role", "content"}
        if not (names or tools):
            return set()
        whole, ignored = self._render(messages, tools), set()
        if tools and self._render(messages, None) == whole:
            ignored.add("tools")
        for name in names:
            without = [
                {key: message[key] for key in message if key != name} for message in messages
            ]
            with contextlib.suppress(TfmError):  # a template that fails without the field uses it
                if self._render(without, tools) == whole:
                    ignored.add(name)
        return ignored

    def _before_answer(
        self, messages: Sequence[Message], tools: Tools, turn: int, text: str
    ) -> str:
        """The part of the whole `text` that comes before the answer `messages[turn]`."""
        if turn and text.startswith(prompt := self._render(messages[:turn], tools, True)):
            return prompt
        # Some templates lay earlier turns out anew as a conversation grows. The answer then
        # begins where the text changes if the answer does.
        changed = list(messages)
        changed[turn] = {"role": "assistant", "content": _NO_TEXT}
        return text[: _shared_length(text, self._render(changed, tools))]

    def _render(
        self, messages: Sequence[Message], tools: Tools, add_generation_prompt: bool = False
    ) -> str:
        """The text, in which a special token that a message spells is disguised."""
        messages = [_for_template(one) for one in with_system(messages, self.default_system)]
        try:
            return compile_template(self._source).render(
                messages=self._disguise(messages),
                tools=self._disguise(tools),
                add_generation_prompt=add_generation_prompt,
                **token_variables(self.tokenizer),
            )
        except Exception as error:  # a template can raise anything that Python can
            raise TfmError(
                f"The chat template of {self.name} failed: {str(error)[:300].rstrip('.')}. "
                "Leave out the system message if it refuses one, and let the user and the "
                "assistant take turns."
            ) from error

    def _disguise(self, value: Any) -> Any:
        """`Tokenizer.disguise` for every text in a message, however deeply it is nested."""
        if isinstance(value, str):
            return self.tokenizer.disguise(value)
        if isinstance(value, Mapping):
            return {self._disguise(key): self._disguise(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._disguise(item) for item in value]
        return value

    def _tokenize(self, text: str) -> list[int]:
        """The template's special tokens are special. Those that a message spells stay text."""
        return self.tokenizer.encode_marked(text)


@dataclass
class Conversation:
    """The turns so far. The model has no memory, so each question is sent with all of them."""

    model: Model
    system: str | None = None
    turns: list[Message] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.template = ChatTemplate.of(self.model)

    def ask(self, question: str, notify: Notify = ignore) -> list[int]:
        """The ids that prompt the answer. Old exchanges are forgotten to leave room for it."""
        self.turns.append({"role": "user", "content": question})
        while True:
            ids = self.template.prompt(with_system(self.turns, self.system))
            if len(self.turns) < 3 or len(ids) <= self.model.config.context * 3 // 4:
                return ids
            notify("The conversation fills the context, so its oldest exchange was forgotten.")
            del self.turns[:2]

    def answered(self, answer: str) -> None:
        self.turns.append({"role": "assistant", "content": answer})

    def withdraw(self) -> None:
        """Take back the last question, which was not answered."""
        self.turns.pop()


def _for_template(message: Message) -> Message:
    """The message with a content, and with its reasoning under each name that a template reads."""
    filled = {**message, "content": message.get("content") or ""}
    if reasoning := next((message[name] for name in _REASONING if message.get(name)), None):
        filled |= {name: reasoning for name in _REASONING if not message.get(name)}
    return filled


def _split_default_system(template: str) -> tuple[str | None, str]:
    """Undo `with_default_system`."""
    literal = r'("(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u[0-9a-f]{4})*")'
    found = re.match(re.escape(_SYSTEM_BEFORE) + literal + re.escape(_SYSTEM_AFTER), template)
    return (json.loads(found[1]), template[found.end() :]) if found else (None, template)


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items two sequences have in common at their start."""
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
