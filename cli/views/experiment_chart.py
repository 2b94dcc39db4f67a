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
    labels = [visible(condition.label) for condition in results.conditions]
    needs_legend = max(map(cell_len, labels)) > 0.36 * screen.width
    end = max((curve[-1][0] for curve in curves if curve), default=0)
    series = [
        Series(
            f"{letter_of(index)} {labels[index]}" if needs_legend else "",
            [(x, middle(values)) for x, values in curve],
            colour_of(index),
            tag=letter_of(index) if needs_legend else labels[index],
            band=[(x, min(v), max(v)) for x, v in curve if len(v) > 1 and _has_bands(results)],
            diverged=None in condition.values and (not curve or curve[-1][0] < end),
        )
        for index, (condition, curve) in enumerate(zip(results.conditions, curves, strict=True))
    ]
    height = max(height, len(series) // 2 * 2 + 5)  # room for every line's name
    room = max(cell_len(one.tag) + (3 if one.diverged else 1) for one in series)
    lines = Chart(title, series, height, tag_room=room, **options).lines(screen)
    if lines and any(one.diverged for one in series):
        lines += screen.caption("✗ marks a condition that diverged.")
    return lines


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
    seeds = len(conditions[0].values)
    band = ", and its band runs from their lowest to highest" if _has_bands(results) else ""
    caption = f"A line is the mean of {seeds} seeds{band}." if seeds > 1 else ""
    slide = Slide(f"{title} curves", lines, direction(metric), caption=caption)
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
