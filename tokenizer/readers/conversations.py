"""From examples in one of the chat layouts of known_layouts.py to plain conversations."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify, Tally, ignore
from tfm.tokenizer.readers.fields import is_empty, texts_in
from tfm.tokenizer.readers.layout import Example
from tfm.tokenizer.readers.messages import (
    Message,
    as_json,
    is_bad,
    is_marked_bad,
    is_message,
    is_turns,
    read_message,
    without_end_marker,
    without_fields,
)
from tfm.tokenizer.readers.templated import read_templated

__all__ = ["Conversation", "Message", "as_turns", "read_conversations", "read_prompt", "read_tools"]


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
    unscored: frozenset[int] = frozenset()  # the indexes of answers that are marked bad
    tools: list[Any] | None = None  # that the assistant may call

    @property
    def text(self) -> str:
        """The conversation as one document of a corpus."""
        return self.templated or "\n".join(message["content"] for message in self.messages)

    @property
    def uses_tools(self) -> bool:
        return any("tool_calls" in m or m["role"] == "tool" for m in self.messages)


def read_conversations(
    examples: Iterable[Example], notify: Notify = ignore, ignored: Collection[str] = ()
) -> Iterator[Conversation]:
    """A conversation for each example that has an answer to learn. What is not learned is counted.

    `ignored` holds the folded names of the fields that the user leaves out.
    """
    skipped = Tally("conversation", "skipped, with no answer that is not marked bad")
    unscored = Tally("answer", "marked bad, and left out of the loss")
    cut = Tally("conversation", "cut after the last answer, since no answer follows")
    for example in examples:
        where = example.where
        if text := example.get("templated"):
            messages, markers, spans = read_templated(text, where)
            bad = set()
        else:
            turns = _turns(example, ignored) + _answer_turns(example, ignored)
            messages = [read_message(turn, where, ignored) for turn in turns]
            bad = {index for index, turn in enumerate(turns) if is_marked_bad(turn)}
            markers, spans = (), ()
        answers = _find_answers(messages, where)
        if left := [m for m in messages[answers[-1] + 1 :] if m["content"].strip()]:
            cut.add(f"{where}, where the {left[-1]['role']} says {left[-1]['content'][:60]!r}")
        good = [index for index in answers if index not in bad]
        if not good or is_bad(example.get("verdict")):
            skipped.add(where)
            continue
        for _ in bad.intersection(answers):
            unscored.add(where)
        kept = [i for i in range(good[-1] + 1) if not _is_blank_system(messages[i])]
        yield Conversation(
            [messages[index] for index in kept],
            where,
            text,
            markers,
            spans,
            unscored=frozenset(kept.index(index) for index in bad.intersection(answers, kept)),
            tools=read_tools(example),
        )
    for tally in (skipped, unscored, cut):
        tally.report(notify)


def read_prompt(example: Example, ignored: Collection[str] = ()) -> list[Message]:
    """The messages in an example's `PROMPT_ROLES`: everything that comes before its answer."""
    return [read_message(turn, example.where, ignored) for turn in _turns(example, ignored)]


def as_turns(value: Any, role: str) -> list[Any]:
    """A text, a message or a list of messages, as a list of turns. A text is said by `role`."""
    if is_turns(value):
        return list(value)
    return [value if is_message(value) else {"role": role, "content": value}]


def _turns(example: Example, ignored: Collection[str]) -> list[Any]:
    turns = []
    history = example.get("history", [])
    if is_turns(history):
        turns += history
    else:  # Alpaca's earlier exchanges, as [question, answer] pairs
        for pair in history:
            if not (isinstance(pair, list) and len(pair) == 2):
                raise TfmError(
                    f"{example.where}: 'history' is broken. Make it [[question, answer], ...]."
                )
            turns += as_turns(pair[0], "user") + as_turns(pair[1], "assistant")
    turns += example.get("messages") or []
    texts = []
    for part in [*(example.get("prompt") or []), *example.get("context", [])]:
        if is_turns(part) or is_message(part):
            turns += as_turns(part, "user")
        else:
            texts += texts_in(part)
    if example.get("messages") and not example.get("answer"):
        said = "\n".join(texts_in(turns))
        texts = [text for text in texts if text.strip() not in said]
        turns = _with_preface(turns, texts, example.where) if texts else turns
    elif texts:
        turns += as_turns("\n\n".join(texts), "user")
    if system := example.get("system"):
        # Gemini gives its system instruction the user's role.
        content = system.get("parts", system) if isinstance(system, dict) else system
        opening = as_turns(content, "system")
        if not turns or list(texts_in(opening[0]))[-1:] != list(texts_in(turns[0]))[-1:]:
            turns = opening + turns
    return [without_fields(turn, ignored) for turn in turns]


def _with_preface(turns: list[Any], texts: list[str], where: str) -> list[Any]:
    """Beside whole messages, an instruction or a passage opens the first turn of the user."""
    for index, turn in enumerate(turns):
        if (message := read_message(turn, where))["role"] == "user":
            message["content"] = "\n\n".join([*texts, message["content"]])
            return [*turns[:index], message, *turns[index + 1 :]]
    return turns + as_turns("\n\n".join(texts), "user")


def _answer_turns(example: Example, ignored: Collection[str]) -> list[Any]:
    answer = example.get("answer")
    turns = [] if is_empty(answer) else as_turns(answer, "assistant")
    if reasoning := example.get("reasoning"):
        if not turns:
            raise TfmError(
                f"{example.where} has reasoning beside its messages. Move it into the answer, as "
                "'reasoning_content', or leave the field out with --ignore-fields."
            )
        turns[-1] = turns[-1] | {"reasoning_content": reasoning}
    return [without_fields(turn, ignored) for turn in turns]


def _find_answers(messages: list[Message], where: str) -> list[int]:
    """The indexes of the answers, after taking typed end markers off them."""
    if not messages:
        raise TfmError(
            f"{where} is not a conversation, unlike the records around it. Give it "
            "'messages', or a 'prompt' and a 'completion', or remove it."
        )
    answers = [index for index, m in enumerate(messages) if m["role"] == "assistant"]
    for index in answers:
        messages[index]["content"] = without_end_marker(messages[index]["content"])
    filled = [i for i in answers if messages[i]["content"].strip() or "tool_calls" in messages[i]]
    if not filled:
        raise TfmError(f"{where} has no answer. Add the assistant's reply, or remove the record.")
    if filled != answers[: len(filled)]:
        raise TfmError(f"{where} has an empty answer. Fill it in, or remove that exchange.")
    if not any(m["role"] == "user" and m["content"].strip() for m in messages[: filled[-1]]):
        raise TfmError(f"{where} has no question. Add the user's message, or remove the record.")
    return filled


def _is_blank_system(message: Message) -> bool:
    return message["role"] == "system" and not message["content"].strip()


def read_tools(example: Example) -> list[Any] | None:
    """The tools that the assistant may call."""
    tools = as_json(example.get("tools"))
    if not tools:
        return None
    return tools if isinstance(tools, list) else [tools]
