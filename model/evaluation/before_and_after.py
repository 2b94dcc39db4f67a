"""A few held-out questions, answered before and after fine-tuning, to show what has changed."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from tfm.model.inference.generate import Generator, Input
from tfm.model.inference.settings import Framing, Sampling
from tfm.model.kernels.switch import no_kernels
from tfm.model.storage.run import Model

_QUESTIONS = 3
_ANSWER_TOKENS = 40  # a sentence or two
T = TypeVar("T")


def shortest(by_question: Mapping[str, T]) -> list[T]:
    """Those whose questions are the quickest to answer and to read."""
    return [by_question[question] for question in sorted(by_question, key=len)[:_QUESTIONS]]


@no_kernels()  # for so few tokens, checking and loading them would not repay
def short_answers(
    model: Model, prompts: Sequence[Input], temperature: float = 0, chat: bool = False
) -> list[str]:
    """With the same random numbers each time, so that answers differ by the training alone."""
    sampling = Sampling(_ANSWER_TOKENS, temperature, seed=0)
    answers = Generator(model, sampling, framing=Framing(chat=chat)).run(prompts)
    return [f"{one.text}…" if one.stop_reason == "length" else one.text for one in answers]
