"""Charts with a line for each condition of an experiment, and a band for its seeds."""

import statistics
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from tfm.cli.views.curves import Chart, Series, colour_of, direction, letter_of
from tfm.cli.views.report import Slide
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen
from tfm.model.training.experiments.results import Results

Curve = Sequence[tuple[float, Sequence[float]]]  # each place, with a value for each seed

_ENOUGH_VALIDATIONS = 8  # fewer points do not show the shape of a curve
_MOST_BANDS = 6  # more would hide each other, and the lines too


def condition_chart(
    results: Results,
    title: str,
    curves: Sequence[Curve],
    screen: Screen,
    height: int = 9,
    **options: Any,
) -> Lines:
    """`curves` has one for each condition. The `options` are those of `Chart`."""
    # On a log axis, the mean would only follow the largest seed.
    middle = statistics.median if options.get("log_y") else statistics.fmean
    tags = [visible(condition.label) for condition in results.conditions]
    if max(map(cell_len, tags)) > 0.36 * screen.width:  # the table says what each letter means
        tags = [letter_of(index) for index in range(len(tags))]
    series = [
        Series(
            "",
            [(x, middle(values)) for x, values in curve],
            colour_of(index),
            tag=tags[index],
            band=[(x, min(v), max(v)) for x, v in curve if len(v) > 1 and _has_bands(results)],
        )
        for index, curve in enumerate(curves)
    ]
    height = max(height, len(series) // 2 * 2 + 5)  # room for every line's name
    room = 1 + max(map(cell_len, tags))
    return Chart(title, series[::-1], height, tag_room=room, **options).lines(screen)


def learning_slides(results: Results, screen: Screen) -> list[Slide]:
    """The main metric through training: on validation data, if that was scored often enough."""
    metric, conditions = results.metric, results.conditions
    title, curves = "Validation", [c.curve("valid", metric) for c in conditions]
    training = [condition.curve("train", metric) for condition in conditions]
    if max(map(len, curves)) < min(_ENOUGH_VALIDATIONS, max(map(len, training))):
        title, curves = "Training", training
    digits = ".0%" if metric.is_share else ".2f"
    top = None if metric.higher_is_better else _top(results, curves)
    lines = condition_chart(
        results, metric.label, curves, screen, 13, top=top, number_format=digits
    )
    caption = []
    if (seeds := len(conditions[0].values)) > 1:
        band = ", and its band runs from their lowest to highest" if _has_bands(results) else ""
        caption.append(f"A line is the mean of {seeds} seeds{band}.")
    if absent := [c.label for c, curve in zip(conditions, curves, strict=True) if not curve]:
        caption.append(f"There is no line for {', '.join(absent)}, which did not get that far.")
    slide = Slide(f"{title} curves", lines, direction(metric), caption=" ".join(caption))
    return [slide] if lines else []


def _has_bands(results: Results) -> bool:
    return len(results.conditions) <= _MOST_BANDS


def _top(results: Results, curves: Sequence[Curve]) -> float | None:
    """Leave off the chart the first steps and any failed runs, which would flatten the rest."""
    settled = [
        max(values)
        for condition, curve in zip(results.conditions, curves, strict=True)
        if not any(run.has_failed for run in condition.runs)
        for step, values in curve
        if step >= curve[-1][0] / 10
    ]
    return max(settled, default=None)
