"""From records with a chosen and a rejected answer to pairs of rows, the chosen one first."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tfm.model.data.conversations import conversation_rows
from tfm.model.data.examples import Examples, Row, report_too_long
from tfm.model.data.prompts import Prompter, is_chat, text_of
from tfm.model.inference.openings import learned_documents
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify, Tally
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.conversations import (
    Conversation,
    Message,
    as_turns,
    read_prompt,
    read_tools,
)
from tfm.tokenizer.readers.layout import Example
from tfm.tokenizer.readers.messages import read_message, without_end_marker, without_fields


@dataclass(frozen=True)
class Preference:
    where: str  # the file and the record, for messages
    prompt: list[Message]  # empty if the record has only two texts, which begin alike
    chosen: list[Message]  # mostly one answer
    rejected: list[Message]
    is_chat: bool  # the record has messages, and not just texts
    tools: list[Any] | None = None

    @property
    def text(self) -> str:
        return text_of([*self.prompt, *self.chosen, *self.rejected])

    @property
    def question(self) -> str:
        """Pairs with the same question stay on one side of the validation split."""
        return text_of(self.prompt) or self.text


def read_preferences(corpus: Corpus, notify: Notify) -> list[Preference]:
    """Those that have something to teach. The others are counted."""
    empty = Tally("pair", "skipped, with an empty answer")
    equal = Tally("pair", "skipped, with the same answer chosen and rejected")
    pairs = []
    for example in corpus.examples():
        pair = _read(example, corpus.settings.ignored_fields)
        if pair.chosen == pair.rejected:
            equal.add(pair.where)
        elif not (_has_answer(pair.chosen) and _has_answer(pair.rejected)):
            empty.add(pair.where)
        else:
            pairs.append(pair)
    empty.report(notify)
    equal.report(notify)
    if not pairs:
        raise TfmError(f"No pair in {corpus.name} has two different answers. Give some that do.")
    return pairs


def preference_rows(
    pairs: Iterable[Preference], prompter: Prompter, context: int, notify: Notify
) -> Iterator[Row]:
    """Two rows for each pair that fits. Half an answer could not be compared, so none is cut."""
    total = skipped = 0
    for pair in pairs:
        chats = pair.prompt and prompter.template
        rows = _chat_rows(pair, prompter) if chats else _plain_rows(pair, prompter)
        total += 1
        if all(len(ids) <= context + 1 and any(mask) for ids, mask in rows):
            yield from rows
        else:
            skipped += 1
    report_too_long("pairs", total, 0, skipped, context, notify)


def first_rows(data: Examples, rows: int) -> Examples:
    end = data.starts[rows - 1] + data.lengths[rows - 1]
    return Examples(data.tokens[:end], data.marks[:end], data.group_size)


def _read(example: Example, ignored: Sequence[str]) -> Preference:
    prompt, sides = read_prompt(example, ignored), []
    for role in ("chosen", "rejected"):
        turns = (without_fields(turn, ignored) for turn in as_turns(example[role], "assistant"))
        messages = [read_message(turn, example.where, ignored) for turn in turns]
        messages[-1]["content"] = without_end_marker(messages[-1]["content"])
        if messages[0]["role"] in ("system", "user"):  # a whole conversation, with its prompt
            sides.append(_joined(prompt, messages))
        else:
            sides.append([*prompt, *messages])
    chosen, rejected = sides
    shared = _shared_length(chosen[:-1], rejected[:-1])
    has_messages = bool(example.get("messages")) or not isinstance(example["chosen"], str)
    if has_messages and not shared:
        raise TfmError(
            f"{example.where}: the two answers have no prompt in common. Give it as 'prompt', or "
            "begin both conversations with the same message."
        )
    prompt, tools = chosen[:shared], read_tools(example)
    chats = has_messages or is_chat(prompt) or bool(tools)
    return Preference(example.where, prompt, chosen[shared:], rejected[shared:], chats, tools)


def _joined(prompt: list[Message], conversation: list[Message]) -> list[Message]:
    """The conversation, after any of the prompt's messages that it does not repeat."""
    said = {message["content"].strip() for message in conversation}
    return [*(m for m in prompt if m["content"].strip() not in said), *conversation]


def _has_answer(messages: list[Message]) -> bool:
    answers = (message for message in messages if message["role"] == "assistant")
    return any(answer["content"].strip() or "tool_calls" in answer for answer in answers)


def _chat_rows(pair: Preference, prompter: Prompter) -> list[Row]:
    assert prompter.template
    given = frozenset(range(len(pair.prompt)))  # earlier answers belong to the prompt
    chats = (
        Conversation([*pair.prompt, *answer], pair.where, unscored=given, tools=pair.tools)
        for answer in (pair.chosen, pair.rejected)
    )
    return [next(conversation_rows([chat], prompter.template, sys.maxsize)) for chat in chats]


def _plain_rows(pair: Preference, prompter: Prompter) -> list[Row]:
    """The prompt and the answer as one text, with nothing between them."""
    model, prompt = prompter.model, text_of(pair.prompt)
    rows = [prompter.encode_text(prompt + text_of(side)) for side in (pair.chosen, pair.rejected)]
    if prompt:
        start = prompter.encode_text(prompt)
        given = min(_shared_length(start, ids) for ids in rows)
    else:
        given = _shared_length(rows[0][:-1], rows[1][:-1])
    if not given:  # the first token must have something to follow
        opening = prompter.encode_text("")
        rows, given = [[*opening, *ids] for ids in rows], len(opening)
    # A model that learned one long text has never seen a text end, and should not begin to now.
    end = model.tokenizer.specials.eos
    ending = [end] if end is not None and (not model.training or learned_documents(model)) else []
    rows = [[*ids, *ending] for ids in rows]
    return [(ids, [at >= given for at in range(len(ids))]) for ids in rows]


def _shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = zip(one, other, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
