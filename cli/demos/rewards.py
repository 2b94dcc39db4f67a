"""Reinforcement learning: a model half learns to sort letters, and improves by rewards alone."""

import itertools
import json
import random

from tfm.cli.demos.tour import Tour, beside, flags
from tfm.cli.views import theme

_LETTERS, _LENGTH = "abcdefghijklmnop", 5
# So few steps leave the model right less than half the time, but often enough to find a reward.
_IMITATION = {"steps": 20, "width": 64, "layers": 2, "batch_tokens": 512}
_STEPS = 250

Tasks = list[tuple[str, str]]


def sorting_tasks(seed: int, train: int = 4000, unseen: int = 500) -> tuple[Tasks, Tasks]:
    """Prompts and their answers, such as ("kcpaf=", "acfkp"). No answer is on both sides."""
    draw = random.Random(seed)
    answers = list(map("".join, itertools.combinations(_LETTERS, _LENGTH)))
    draw.shuffle(answers)

    def shuffled(some: list[str]) -> Tasks:
        return list({"".join(draw.sample(one, _LENGTH)) + "=": one for one in some}.items())

    return shuffled(draw.choices(answers[unseen:], k=train)), shuffled(answers[:unseen])
