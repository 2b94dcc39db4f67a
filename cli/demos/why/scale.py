"""Why attention divides its scores by √d."""

import random
import statistics
import string
from functools import partial

import torch
from torch import Tensor

from tfm.cli.demos.why.frame import QUESTIONS, Evidence, Why, open_run, token_ids
from tfm.cli.views.experiment_chart import condition_chart
from tfm.cli.views.report import Slide
from tfm.cli.views.screen import Screen
from tfm.model.storage.run import Model
from tfm.model.training.experiments.results import Results

_SMALLEST = 1e-30  # a saturated softmax can pass exactly nothing, which a log axis cannot show


def _line(draw: random.Random) -> str:
    common, *others = draw.sample(string.ascii_lowercase, 10)
    letters = [common] * 3 + others
    draw.shuffle(letters)
    return f"{''.join(letters)}={common}"


def _saturation(model: Model, lines: list[str]) -> tuple[float, float]:
    """At the "=" of a typical line: the largest attention weight, and the softmax's slope.

    A weight w changes with its own score at the rate w(1 − w). The slope is the sum of these.
    """
    seen: list[Tensor] = []
    with torch.no_grad():
        model.network(
            token_ids(model, lines)[:, :-1], hooks={"decoder.0.attention.masked": seen.append}
        )
    weights = seen[0][:, 0, -1].double().softmax(dim=-1)
    slopes = (weights * (1 - weights)).sum(dim=-1)
    return weights.amax(dim=-1).median().item(), max(slopes.median().item(), _SMALLEST)


def _slope(slope: float) -> str:
    return "nearly 0" if slope < 1e-6 else f"{slope:.1g}"


def _evidence(results: Results, unseen: list[str]) -> Evidence:
    steps = results.conditions[0].runs[0].snapshots
    largest, slopes = [], []
    for condition in results.conditions:
        kept = [step for step in steps if all(step in run.snapshots for run in condition.runs)]
        found = {s: [_saturation(open_run(run, s), unseen) for run in condition.runs] for s in kept}
        largest.append([(step, [pair[0] for pair in pairs]) for step, pairs in found.items()])
        slopes.append([(step, [pair[1] for pair in pairs]) for step, pairs in found.items()])
    scaled, unscaled = (statistics.fmean(curve[-1][1]) for curve in largest)
    passed, blocked = (statistics.median(curve[-1][1]) for curve in slopes)

    def slides(screen: Screen) -> list[Slide]:
        chart = partial(condition_chart, results, screen=screen, top=1)
        return [
            Slide(
                f"One token takes {unscaled:.0%} of the attention without √d, "
                f"and {scaled:.0%} with it",
                chart("the largest attention weight", largest, bottom=0, number_format=".0%"),
            ),
            Slide(
                f"The softmax's slope ends at {_slope(blocked)} without √d, "
                f"and {passed:.1g} with it",
                chart("slope, on a log scale", slopes, log_y=True, number_format=".1g"),
                caption="Every gradient to the queries and keys is multiplied by this slope. "
                "Near zero, the model can no longer learn where to look.",
            ),
        ]

    data = {"largest_weight": [scaled, unscaled], "softmax_slope": [passed, blocked]}
    return Evidence(slides, data, agrees=unscaled > 0.9 > scaled and blocked < passed / 10)


DEMO = Why(
    claim="in a wide head, scores that are not divided by √d saturate the softmax, so that "
    "little gradient gets through.",
    task="The task is to name the letter that appears three times, as in qzdmzkwazbtn=z, "
    "so the model must attend to many letters at once. It has one head, 128 numbers wide.",
    line=_line,
    vary="scale-scores=yes,no",
    settings=QUESTIONS
    | {"layers": 1, "width": 128, "heads": 1, "ff_width": 32}
    | {"lr": 0.01, "batch_tokens": 384, "snapshots": 8},
    steps=80,
    evidence=_evidence,
    limits="narrow heads have small scores anyway: try --heads 16. T5 does not divide either, "
    "and starts its queries smaller instead.",
)
