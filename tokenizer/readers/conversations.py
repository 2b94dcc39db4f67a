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
)
from tfm.tokenizer.readers.templated import read_templated

__all__ = ["Conversation", "Message", "as_turns", "read_conversations", "read_prompt", "read_tools"]


@dataclass(slots=True)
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


def read_conversations(
    examples: Iterable[Example], notify: Notify = ignore, ignored: Collection[str] = ()
) -> Iterator[Conversation]:
    """A conversation for each example that has an answer to learn. What is not learned is counted.

    `ignored` holds the folded names of the fields that the user leaves out.
    """
    skipped = Tally("conversation", "skipped, with no answer that is not marked bad")
    no_answer = Tally("conversation", "left out, with an empty answer")
    no_question = Tally("conversation", "left out, with an empty question")
    unscored = Tally("answer", "marked bad, and left out of the loss")
    cut = Tally("conversation", "cut after the last answer, since no answer follows")
    for example in examples:
        found, where = _whole_conversation(example, ignored), example.where
        if not found.messages and example.used.isdisjoint(example.record):
            raise TfmError(
                f"{where} is not a conversation, unlike the records around it. Give it "
                "'messages', or a 'prompt' and a 'completion', or remove it."
            )
        if not (answers := _find_answers(found.messages)):
            no_answer.add(where)
            continue
        asked = (m["content"] for m in found.messages[: answers[-1]] if m["role"] == "user")
        if not any(map(str.strip, asked)):
            no_question.add(where)
            continue
        if left := [m for m in found.messages[answers[-1] + 1 :] if m["content"].strip()]:
            cut.add(f"{where}, where the {left[-1]['role']} says {left[-1]['content'][:60]!r}")
        good = [index for index in answers if index not in found.unscored]
        if not good or is_bad(example.get("verdict")):
            skipped.add(where)
            continue
        del found.messages[good[-1] + 1 :]
        if found.unscored:
            unscored.add(where, len(answers) - len(good))
            found.unscored = frozenset(i for i in answers if i < good[-1] and i not in good)
        yield found
    for tally in (no_answer, no_question, skipped, unscored, cut):
        tally.report(notify)


def read_prompt(example: Example, ignored: Collection[str] = ()) -> list[Message]:
    """The messages in an example's `PROMPT_ROLES`: everything that comes before its answer."""
    return [read_message(turn, example.where, ignored) for turn in _prompt_turns(example, ignored)]


def as_turns(value: Any, role: str) -> list[Any]:
    """A text, a message or a list of messages, as a list of turns. A text is said by `role`."""
    if is_turns(value):
        return list(value)
    return [value if is_message(value) else {"role": role, "content": value}]


def _whole_conversation(example: Example, ignored: Collection[str]) -> Conversation:
    where, values = example.where, example.values
    if text := values.get("templated"):
        messages, markers, answers = read_templated(text, where)
        messages = [message for message in messages if not _is_blank_system(message)]
        return Conversation(messages, where, text, markers, answers)
    turns = values.get("messages") if len(values) == 1 else None  # the usual case, and the quickest
    found = Conversation([], where, tools=read_tools(example))
    for turn in turns or _prompt_turns(example, ignored) + _answer_turns(example):
        if not _is_blank_system(message := read_message(turn, where, ignored)):
            if is_marked_bad(turn, ignored):
                found.unscored |= {len(found.messages)}
            found.messages.append(message)
    return found


def _prompt_turns(example: Example, ignored: Collection[str]) -> list[Any]:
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
    texts: list[str] = []
    for part in [*(example.get("prompt") or []), *example.get("context", [])]:
        if is_turns(part) or is_message(part):
            turns += as_turns(part, "user")
        else:
            texts += texts_in(part)
    if texts and example.get("messages") and not example.get("answer"):
        said = "\n".join(texts_in(turns))
        texts = [text for text in texts if text.strip() not in said]
        turns = _with_preface(turns, texts, example.where, ignored) if texts else turns
    elif texts:
        turns += as_turns("\n\n".join(texts), "user")
    if system := example.get("system"):
        # Gemini gives its system instruction the user's role.
        content = system.get("parts", system) if isinstance(system, dict) else system
        opening = as_turns(content, "system")
        if not turns or list(texts_in(opening[0]))[-1:] != list(texts_in(turns[0]))[-1:]:
            turns = opening + turns
    return turns


def _with_preface(
    turns: list[Any], texts: list[str], where: str, ignored: Collection[str]
) -> list[Any]:
    """Beside whole messages, an instruction or a passage opens the first turn of the user."""
    for index, turn in enumerate(turns):
        if (message := read_message(turn, where, ignored))["role"] == "user":
            message["content"] = "\n\n".join([*texts, message["content"]])
            return [*turns[:index], message, *turns[index + 1 :]]
    return turns + as_turns("\n\n".join(texts), "user")


def _answer_turns(example: Example) -> list[Any]:
    answer = example.get("answer")
    turns = [] if is_empty(answer) else as_turns(answer, "assistant")
    if (reasoning := example.get("reasoning")) and (turns or example.get("messages")):
        if not turns:
            raise TfmError(
                f"{example.where} has reasoning beside its messages. Move it into the answer, as "
                "'reasoning_content', or leave the field out with --ignore-fields."
            )
        turns[-1] = turns[-1] | {"reasoning_content": reasoning}
    return turns


def _find_answers(messages: list[Message]) -> list[int]:
    """The indexes of the answers, after taking typed end markers off them.

    There are none if one before the last is empty, since the others would follow a gap.
    """
    answers, first_empty = [], len(messages)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            message["content"] = without_end_marker(message["content"])
            if message["content"].strip() or "tool_calls" in message:
                answers.append(index)
            else:
                first_empty = min(first_empty, index)
    return answers if answers and answers[-1] < first_empty else []


def _is_blank_system(message: Message) -> bool:
    return message["role"] == "system" and not message["content"].strip()


def read_tools(example: Example) -> list[Any] | None:
    """The tools that the assistant may call."""
    if "tools" not in example.values or not (tools := as_json(example["tools"])):
        return None
    return tools if isinstance(tools, list) else [tools]
