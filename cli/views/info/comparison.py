"""The page that `tfm info A B ...` draws: scores, what differs, and the curves overlaid."""

from typing import Any

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.curves import Chart, Series, colour_of, direction, letter_of, points_of
from tfm.cli.views.facts import amount, duration, file_size
from tfm.cli.views.report import Slide, Table
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen, paragraphs
from tfm.model.shapes import count_parameters
from tfm.model.training.comparison import Comparison

_CHART_HEIGHT = 13
# Stored names that the flags of `tfm train` spell otherwise.
_FLAGS = {"seconds": "time", "start_from": "from", "train_bytes": "training text"}


def draw_comparison(comparison: Comparison, screen: Screen) -> Lines:
    curves = _curves(comparison, screen)
    if curves and comparison.metric:
        curves = screen.heading("Validation", direction(comparison.metric)) + curves
    return paragraphs(
        _scores(comparison, screen),
        _differences(comparison, screen),
        curves,
        _warnings(comparison, screen) or _verdict(comparison, screen),
    )


def slides(comparison: Comparison, screen: Screen) -> list[Slide]:
    table = paragraphs(_scores(comparison, screen), _differences(comparison, screen))
    deck = [Slide("The models", table)]
    if (curves := _curves(comparison, screen)) and comparison.metric:
        words = _warnings(comparison, screen) or _verdict(comparison, screen)
        deck.insert(0, Slide("Validation", paragraphs(curves, words), direction(comparison.metric)))
    return deck


def as_table(comparison: Comparison) -> Table:
    """A row for each model: its size, its budget, its score and the settings that differ."""
    settings = {name: values for name, values in comparison.differences.items() if name != "steps"}
    metric = comparison.metric.name if comparison.metric else "score"
    header = ["model", "parameters", "steps", "tokens", "seconds", metric, *map(_flag, settings)]
    rows: list[list[Any]] = [header]
    for index, (run, score) in enumerate(zip(comparison.summaries, comparison.scores, strict=True)):
        budget = [run.steps, run.tokens, run.seconds] if run.record else [None] * 3
        values = (own[index] for own in settings.values())
        cells = [v if v is None or type(v) in (int, float) else _spelled("", v) for v in values]
        rows.append([run.name, count_parameters(run.config), *budget, score, *cells])
    return rows


def _warnings(comparison: Comparison, screen: Screen) -> Lines:
    unfair = ("Unfair: ", f"bold {theme.WARNING}")
    warnings = (Text.assemble(unfair, visible(words)) for words in comparison.warnings)
    return [line for warning in warnings for line in screen.prose(warning, indent=2)]


def _letter(index: int) -> Text:
    return Text(letter_of(index), f"bold {colour_of(index)}")


def _flag(name: str) -> str:
    return _FLAGS.get(name, name).replace("_", "-")


def _ranked(comparison: Comparison) -> list[tuple[int, float]]:
    """The number and the score of each model that has one, the best first."""
    scores = [(index, s) for index, s in enumerate(comparison.scores) if s is not None]
    higher_is_better = bool(comparison.metric and comparison.metric.higher_is_better)
    return sorted(scores, key=lambda pair: pair[1], reverse=higher_is_better)


def _scores(comparison: Comparison, screen: Screen) -> Lines:
    runs, metric, ranked = comparison.summaries, comparison.metric, _ranked(comparison)
    columns = {
        "": [_letter(index) for index in range(len(runs))],
        "model": [Text(visible(run.name)) for run in runs],
        "parameters": [Text(amount(count_parameters(run.config))) for run in runs],
    }
    if metric and screen.width >= 64:
        columns["steps"] = [Text(f"{run.steps:,}" if run.record else "") for run in runs]
        # A snapshot may lie between two rows of the log.
        logged = [run.metrics and run.metrics[-1]["step"] == run.steps for run in runs]
        known = list(zip(runs, logged, strict=True))
        columns["tokens"] = [
            Text(amount(run.tokens) if is_known else "") for run, is_known in known
        ]
        columns["time"] = [
            Text(duration(run.seconds) if is_known else "") for run, is_known in known
        ]
    if metric:
        best = ranked[0][1] if ranked and not comparison.warnings else None
        columns[metric.label] = [
            Text() if score is None else Text(metric.show(score), "bold" if score == best else "")
            for score in comparison.scores
        ]
    return screen.table(list(columns), list(zip(*columns.values(), strict=True)), right="  >>>>>")


def _differences(comparison: Comparison, screen: Screen) -> Lines:
    if not comparison.differences:
        return screen.heading("No setting differs")
    given = [run.record.given if run.record else {} for run in comparison.summaries]
    rows = [[Text(), *map(_letter, range(len(given)))]]
    for name, values in comparison.differences.items():
        cells = [Text(_spelled(name, value)) for value in values]
        for cell, chosen in zip(cells, given, strict=True):
            if name in chosen or _FLAGS.get(name) in chosen:
                cell.append("*", theme.ACCENT)
        rows.append([Text(_flag(name), theme.MUTED), *cells])
    detail = "* marks your choices; tfm made the others" if any(given) else ""
    return screen.heading("What differs", detail) + screen.table([], rows)


def _spelled(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if name == "seconds":
        return duration(value)
    if name == "train_bytes":
        return file_size(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return visible(f"{value:g}" if isinstance(value, float) else str(value))


def _curves(comparison: Comparison, screen: Screen) -> Lines:
    """The horizontal axis is whatever the runs had equal amounts of, so that the curves line up."""
    if (metric := comparison.metric) is None:
        return []
    records = [run.record for run in comparison.summaries if run.record]
    along = "step"
    if all(record.recipe.seconds for record in records):
        along = "seconds"
    elif "batch_tokens" in comparison.differences:
        along = "tokens"
    series, sound = [], []
    for index, run in enumerate(comparison.summaries):
        if points := points_of(run.metrics, f"valid_{metric.name}", along):
            letter = letter_of(index)
            series.append(Series(f"{letter} {run.name}", points, colour_of(index), tag=letter))
            if not run.has_failed:
                sound += [y for _, y in points]
    top = None if metric.higher_is_better else max(sound, default=None)
    digits = ".0%" if metric.is_share else ".2f"
    chart = Chart(
        metric.label, series, _CHART_HEIGHT, top=top, number_format=digits, unit=along, tag_room=3
    )
    return chart.lines(screen)


def _verdict(comparison: Comparison, screen: Screen) -> Lines:
    unscored = [letter_of(index) for index, s in enumerate(comparison.scores) if s is None]
    if unscored or comparison.metric is None:
        remedy = "To compare them all, score each on one file with tfm evaluate."
        return screen.caption(f"No validation score is stored for {', '.join(unscored)}. {remedy}")
    (winner, best), *others = _ranked(comparison)
    if best == others[-1][1]:
        return screen.prose("They score the same.")
    metric = comparison.metric
    gaps = ", ".join(f"{letter_of(i)} by {metric.show(abs(score - best))}" for i, score in others)
    unit = f"in {metric.label}" if metric.is_share else metric.unit or metric.label
    verdict = f"{letter_of(winner)} is best. It beats {gaps} {unit}."
    return screen.prose(verdict) + screen.caption(_other_causes(comparison), _chance(comparison))


def _other_causes(comparison: Comparison) -> str:
    given = {name for run in comparison.summaries if run.record for name in run.record.given}
    given |= {"seed", "code"}
    names = [_flag(n) for n in comparison.differences if given.isdisjoint({n, _FLAGS.get(n)})]
    return f"Part of the gap may come from what else differs: {', '.join(names)}." if names else ""


def _chance(comparison: Comparison) -> str:
    if comparison.differences.keys() == {"seed"}:
        return "Only the seed differs, so this is the size of a gap that chance alone makes."
    if "code" in comparison.differences:
        return (
            "They were trained with different code. To measure its effect over several seeds, "
            "train with --vary with=none,FILE or with --seeds 3."
        )
    return "One run of each says little about a small gap. tfm train --vary tests it with 3 seeds."
