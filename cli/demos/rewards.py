"""Reinforcement learning: a model half learns to sort letters, and improves by rewards alone."""

import itertools
import json
import random
import string
from pathlib import Path

from tfm.cli.demos.tour import Tour, beside, flags
from tfm.cli.views import theme
from tfm.model.evaluation.settings import PairFiles, Scoring
from tfm.model.objectives.support.evaluate import evaluate
from tfm.model.storage.loading import load_model
from tfm.tokenizer.readers.settings import ReadSettings

_LETTERS, _LENGTH = string.ascii_lowercase, 6
# So few steps leave the model right now and then, which is enough to find a reward.
_IMITATION = {"steps": 24, "width": 64, "layers": 2, "batch_tokens": 512}
_STEPS = 160
_RATE = 0.0015  # four times the default, which is meant for a model with more to lose

Tasks = list[tuple[str, str]]


def rewards_tour(tour: Tour) -> None:
    run, base = tour.run, beside(tour.run, "base")
    tour.claim(base)
    seen, unseen = sorting_tasks(tour.seed)
    half = len(seen) // 2
    examples = tour.write("train.txt", "".join(f"{one}{answer}\n" for one, answer in seen[:half]))
    prompts = tour.write("train.jsonl", _records(seen[half:]))
    test = tour.write("unseen.jsonl", _records(unseen))
    seed = {"seed": tour.seed} if tour.seed else {}
    tour.step(
        "Show a model how to sort letters, but stop far too early",
        *("train", examples, "--answer-after", "=", "-o", base, *flags(_IMITATION | seed)),
    )
    tour.step(
        "Now let it try for itself, and tell it only right or wrong",
        *("train", prompts, "--from", base, "--reward", "exact", "-o", run),
        *flags(tour.budget(steps=_STEPS) | {"lr": _RATE}),
    )
    tour.step(
        "Score it on letters that it has never seen", "evaluate", run, test, "--reward", "exact"
    )
    before, after = (_accuracy(model, test, tour.device) for model in (base, run))
    tour.bars(
        "Held-out accuracy", "at temperature 0", {"Half trained": before, "With rewards": after}
    )
    tour.say(
        f"Rewards took it from {before:.0%} to {after:.0%}. It was shown no more answers. It wrote "
        "eight of its own for each prompt, and each step made the right ones likelier. So it "
        "could only learn what it already got right now and then.",
        theme.GOOD if after > before else theme.WARNING,
    )
    tour.end("Ask it", ["generate", run, unseen[0][0], "--temperature", 0], ["info", run])


def sorting_tasks(seed: int, train: int = 4000, unseen: int = 500) -> tuple[Tasks, Tasks]:
    """Prompts and their answers, such as ("kcpzaf=", "acfkpz"). No answer is on both sides."""
    draw = random.Random(seed)
    answers = list(map("".join, itertools.combinations(_LETTERS, _LENGTH)))
    draw.shuffle(answers)

    def shuffled(some: list[str]) -> Tasks:
        return list({"".join(draw.sample(one, _LENGTH)) + "=": one for one in some}.items())

    return shuffled(draw.choices(answers[unseen:], k=train)), shuffled(answers[:unseen])


def _records(tasks: Tasks) -> str:
    return "".join(json.dumps({"prompt": one, "answer": answer}) + "\n" for one, answer in tasks)


def _accuracy(run: Path, test: Path, device: str) -> float:
    model = load_model(run, device)
    return evaluate(model, [test], PairFiles(), Scoring(reward="exact"), ReadSettings())["accuracy"]
