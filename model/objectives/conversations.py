"""Conversations: predict only the assistant's tokens. This is supervised fine-tuning (SFT)."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tfm.model.data.conversations import answers_of, conversation_rows, first_question, template_for
from tfm.model.data.examples import Examples
from tfm.model.evaluation.before_and_after import short_answers, shortest
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.likelihood import score_examples
from tfm.model.evaluation.scores import Sample, Scores
from tfm.model.inference.chat import ChatTemplate, with_default_system
from tfm.model.objectives.objective import Command
from tfm.model.objectives.support.language import LanguageObjective
from tfm.model.objectives.support.preparation import Preparation, Prepared, power_of_two
from tfm.model.storage import layout
from tfm.model.storage.record import DataSummary, Recipe
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import read_json, write_file
from tfm.tokenizer.readers.conversations import Conversation, Message
from tfm.tokenizer.readers.known_layouts import CONVERSATIONS

QUESTIONS = f"{layout.DATA}/questions.json"


class Conversations(LanguageObjective):
    name = "conversations"
    learns_from = "conversations"
    description = "a decoder that learns to answer"
    layouts = CONVERSATIONS
    flags = ("system", "surprise")
    unseen = "an answer that it has never seen"

    @classmethod
    def prepare(cls, job: Preparation) -> Prepared:
        sides = job.split(
            job.corpus.conversations,
            job.valid.conversations() if job.valid else None,
            lambda conversation: conversation.text,
            "conversations with different first questions",
            question=first_question,
            compared=_without_system,
        )
        job.check_spelling(map(answers_of, sides.train()), "answers")
        # A new tokenizer learns the simple template's words along with the messages.
        messages = (message for conversation in sides.train() for message in conversation.messages)
        turns = (f"{message['role'].title()}:\n{message['content']}" for message in messages)
        tokenizer = job.tokenizer_for(turns, sides.size)

        source, system = template_for(job.base, tokenizer, job.notify), job.options.system
        if system is not None:
            source = with_default_system(source, system)
        template = ChatTemplate(source, tokenizer, job.base.name if job.base else "a new model")
        rows = {
            split: conversation_rows(chats, template, job.longest_allowed(), job.notify_of(split))
            for split, chats in sides.both()
        }
        prepared = job.write_examples(tokenizer, rows, "conversation", system=system)
        base = job.base and dataclasses.replace(job.base, chat_template=source)
        write_questions(job.folder, sides.valid, base)
        context = max(256, power_of_two(prepared.data.longest))  # room to chat for longer
        return dataclasses.replace(prepared, chat_template=source).with_facts(context=context)

    @classmethod
    def batch_tokens(cls, usual: Recipe, data: DataSummary) -> int:
        """There are often few conversations, and an epoch should still be a few steps."""
        return min(usual.batch_tokens, max(512, usual.window, data.train_tokens // 4))

    @classmethod
    def defaults(cls, usual: Recipe, data: DataSummary) -> dict[str, Any]:
        # A model often learns its new name and manner only after the loss on a few held-out
        # answers has begun to rise. By that loss, the best weights may have learned nothing.
        return {"keep_last": True}

    @classmethod
    def evaluate(cls, job: Evaluation) -> Scores:
        model = job.model
        source = template_for(model, model.tokenizer, job.notify)
        template = ChatTemplate(source, model.tokenizer, model.name)
        rows = conversation_rows(job.corpus.conversations(), template, job.context, job.notify)
        return score_examples(job, Examples.of(rows), "answers")

    def samples(self, model: Callable[[], Model], final: bool) -> list[Sample]:
        return answered_again(self.folder, model()) if final else []

    def next_commands(self, samples: Sequence[Sample]) -> list[Command]:
        export = ("export", self.folder, "--format", "ollama", "-o", f"{self.folder}-ollama")
        return [("generate", self.folder, "--chat"), export]


def write_questions(folder: Path, held_out: Sequence[Conversation], base: Model | None) -> None:
    """Store three short held-out questions, with the answers that `base` gives before tuning."""
    openings: dict[str, tuple[list[Message], str]] = {}
    for conversation in held_out:
        messages = conversation.messages
        roles = [message["role"] for message in messages]
        # The assistant may open with a greeting, which answers no question.
        replies = (n for n in range(1, len(roles)) if roles[n - 1 : n + 1] == ["user", "assistant"])
        if (first := next(replies, None)) is not None:
            asked, answer = messages[:first], messages[first]["content"]
            openings.setdefault(str(asked), (asked, answer))
    chosen = shortest(openings)
    prompts = [asked for asked, _ in chosen]
    answers = short_answers(base, prompts, chat=True) if base else [None] * len(chosen)
    questions = [
        {"messages": asked, "reference": reference, "before": before}
        for (asked, reference), before in zip(chosen, answers, strict=True)
    ]
    write_file(folder / QUESTIONS, json.dumps({"version": layout.VERSION, "questions": questions}))


def answered_again(folder: Path, model: Model) -> list[Sample]:
    """The stored questions, with the answers from before training and from after it."""
    try:
        questions = read_json(layout.member(folder, QUESTIONS))["questions"]
        answers = short_answers(model, [question["messages"] for question in questions], chat=True)
        return [
            Sample(q["messages"][-1]["content"], answer, q["reference"], q["before"])
            for q, answer in zip(questions, answers, strict=True)
        ]
    except (TfmError, OSError, KeyError, TypeError):  # the run is saved, and needs no samples
        return []


def _without_system(conversation: Conversation) -> str:
    """All conversations may have the same system message, which makes none of them a copy."""
    return "\n".join(m["content"] for m in conversation.messages if m["role"] != "system")
