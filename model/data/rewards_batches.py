"""A run's stored prompts, and the batch that a model's answers to them make."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from tfm.model.data.batches import Batch
from tfm.model.data.examples import Examples, MixedExamples, Row
from tfm.model.data.prompts import read_stored, write_stored
from tfm.model.data.rewards import Question
from tfm.model.inference.rollouts import Rollout
from tfm.model.storage.tokens import Split
from tfm.tokenizer.common.errors import TfmError


class Prompts(MixedExamples):
    """Each row is a prompt and then blank room for its answer, so that its size is its cost."""

    questions: list[Question]

    @classmethod
    def read_with_questions(cls, folder: Path, split: Split) -> Self:
        data = cls.read(folder, split)
        data.questions = read_stored(folder, _file(split), lambda all: [Question(**q) for q in all])
        if len(data.questions) != len(data):
            raise TfmError(f"The {split} files in {folder} do not match. Restore them from a copy.")
        data.extras["number"] = np.arange(len(data))
        return data

    def ids(self, number: int) -> list[int]:
        ids, is_room = self.row(number)
        return ids[: is_room.index(True)]


def write_prompts(
    folder: Path, split: Split, encoded: Sequence[tuple[Question, list[int]]], room: int
) -> list[Row]:
    """Store the questions, and return the rows of `Prompts`."""
    write_stored(folder, _file(split), [vars(question) for question, _ in encoded])
    return [_row(ids, [0] * room) for _, ids in encoded]


@dataclass(frozen=True)
class Group:
    """Answers to one prompt, and their rewards."""

    question: Question
    prompt: list[int]
    answers: list[Rollout]
    rewards: list[float]

    @property
    def spread(self) -> float:
        return max(self.rewards) - min(self.rewards)

    def in_words(self) -> str:
        prompt, answer = self.question.prompt, self.answers[0].text
        return f"For {prompt!r:.60}, all answers got {self.rewards[0]:g}, such as {answer!r:.60}."


def as_batch(groups: Sequence[Group]) -> Batch:
    """A row for each answer, in which only the answer is scored."""
    data = Examples.of(_row(group.prompt, one.ids) for group in groups for one in group.answers)
    return data.padded(np.arange(len(data)))


def _row(prompt: list[int], answer: list[int]) -> Row:
    return [*prompt, *answer], [False] * len(prompt) + [True] * len(answer)


def _file(split: Split) -> str:
    return f"{split}-prompts.json"
