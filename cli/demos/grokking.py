"""Grokking (Power et al. 2022): modular addition is memorised first, and understood much later."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console, ConsoleOptions, Group, RenderResult

from tfm.cli.demos.data import modular_sums
from tfm.cli.demos.tour import Tour
from tfm.cli.views import theme
from tfm.cli.views.circle import draw_circles, ring_of_dots
from tfm.cli.views.curves import loss_chart
from tfm.cli.views.facts import plural
from tfm.cli.views.screen import Screen
from tfm.model.inspection.circle import Circle, number_circle
from tfm.model.storage.layout import read_metrics
from tfm.model.storage.loading import load_model
from tfm.model.storage.record import ACCURACY
from tfm.model.storage.snapshots import kept_steps

MODULUS = 53
TRAIN_SHARE = 0.6  # with fewer sums the wait is longer, and below a half it may never end
STEPS = 900
SETTINGS: dict[str, Any] = {
    "input_format": "lines",
    "answer_after": "=",
    "vocab_size": 257 + MODULUS - 10,  # the bytes, and a token for each number of two digits
    "layers": 1,
    "width": 64,
    "heads": 4,
    "ff_width": 128,
    "dropout": 0,
    "batch_tokens": 4000,
    "lr": 0.02,
    "weight_decay": 0.3,  # this is what wears the memorised answers away
    "schedule": "constant",
    "precision": "float32",  # bf16 would gain little at this size, and differs between machines
    "eval_every": 20,
    "snapshots": 20,
}
MEMORISED, CLUELESS, UNDERSTOOD = 0.99, 0.5, 0.98  # accuracies
ROUND = 0.9  # see `Circle.roundness`; random embeddings come to about 0.6


def grokking_tour(tour: Tour) -> None:
    tour.claim()
    run, (seen, held_out) = tour.run, modular_sums(MODULUS, TRAIN_SHARE, tour.seed)
    text, unseen = tour.write("train.txt", seen), tour.write("unseen.txt", held_out)
    tour.say(
        f"The task is addition on a clock of {MODULUS} hours, where 40+20={60 % MODULUS}. Each "
        "number is one token, which to the model is just a name. It is shown "
        f"{len(seen.split()):,} of the sums, and tested on the other {len(held_out.split()):,}."
    )
    settings = {"valid": unseen} | SETTINGS | tour.budget(steps=STEPS)
    purpose = "Train until long after it knows its sums by heart"
    tour.train(purpose, text, run, settings, lambda metrics, height, end: LiveSums(run, end))
    question = held_out.split()[-1].partition("=")[0] + "="
    answer = sum(map(int, question[:-1].split("+"))) % MODULUS
    purpose = f"Ask it a sum that it has never seen (the answer is {answer})"
    tour.step(purpose, "generate", run, question, "--temperature", 0)
    _conclude(tour)
    tour.end(
        "See its answer change with each snapshot, or the whole run",
        ["info", run, "--prompt", question],
        ["info", run],
    )


@dataclass
class LiveSums:
    """Both accuracies, beside the embeddings of the newest snapshot."""

    run: Path
    end: float

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        screen = Screen(min(options.max_width, 100))
        ring = []
        if screen.width >= 70:
            ring = ring_of_dots(_circle_at(self.run, kept_steps(self.run)[-1]))
        chart = loss_chart(read_metrics(self.run), 11, self.end, ACCURACY)
        room = screen.width - (27 if ring else 0)
        yield Group(*screen.beside([chart.lines(screen.narrowed(room)), ring]))


def _circle_at(run: Path, step: int) -> Circle:
    return number_circle(load_model(f"{run}@{step}", "cpu"), MODULUS)


def _conclude(tour: Tour) -> None:
    rows = [row for row in read_metrics(tour.run) if "valid_accuracy" in row]
    last, screen = rows[-1], tour.screen
    memorised = next((row for row in rows if row["train_accuracy"] > MEMORISED), None)
    understood = next((row for row in rows if row["valid_accuracy"] >= UNDERSTOOD), None)
    marks = [row["step"] for row in (memorised, understood) if row]
    chart = dataclasses.replace(loss_chart(rows, 11, metric=ACCURACY), marks=marks)
    tour.draw(screen.heading("How many sums it got right") + chart.lines(screen))

    def both(row: dict[str, Any]) -> str:
        return (
            f"step {row['step']:,} it got {row['train_accuracy']:.1%} of the training sums right, "
            f"and {row['valid_accuracy']:.1%} of the unseen ones"
        )

    if not (memorised and understood and last["valid_accuracy"] >= UNDERSTOOD):
        tour.say("It has not grokked this time.", f"bold {theme.WARNING}")
        tour.say(f"At {both(last)}. Try more --steps, or another --seed.")
    elif memorised["valid_accuracy"] >= CLUELESS:
        tour.say("It learned the rule, but without the wait.", f"bold {theme.WARNING}")
        tour.say(f"By {both(memorised)}, so this is ordinary learning and not grokking.")
    else:
        tour.say("It grokked.", f"bold {theme.GOOD}")
        tour.say(
            f"At {both(memorised)}: it had memorised them. Only at step {understood['step']:,} did "
            f"the unseen ones reach {understood['valid_accuracy']:.1%}, and they end at "
            f"{last['valid_accuracy']:.1%}."
        )

    steps = kept_steps(tour.run)
    wanted = memorised["step"] if memorised else 0
    early = min(steps[:-1], key=lambda step: abs(step - wanted))
    before, after = _circle_at(tour.run, early), _circle_at(tour.run, steps[-1])
    tour.draw(draw_circles({early: before, steps[-1]: after}, screen))
    if after.roundness < ROUND:
        tour.say(f"The numbers have formed no circle: they are only {after.roundness:.0%} round.")
    else:
        tour.say(
            "The numbers have moved onto a circle. Adding 1 always goes "
            f"{plural(after.frequency, 'place')} round it, so adding two numbers is adding two "
            f"angles, which works for every sum. This circle holds {after.share:.0%} of the "
            f"embeddings' variance, where an even share would be {after.even_share:.0%}.",
        )
