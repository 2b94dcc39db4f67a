"""An experiment's results: curves with bands, the table of verdicts, and any scaling law."""

import statistics
from typing import Any

from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.curves import Chart, Series, colour_of, letter_of
from tfm.cli.views.experiment_chart import learning_slides
from tfm.cli.views.facts import amount, plural
from tfm.cli.views.report import Report, Slide, Table
from tfm.cli.views.safe import visible
from tfm.cli.views.screen import Lines, Screen
from tfm.model.training.experiments.design import label, spelled
from tfm.model.training.experiments.results import Condition, Results, Scaling
from tfm.model.training.experiments.verdicts import CHANCE, TEST
from tfm.model.training.settings import flag_name

_VERDICT_STYLES = {"better": f"bold {theme.GOOD}", "worse": f"bold {theme.ERROR}"}


def report(results: Results) -> Report:
    return Report.of_slides(
        str(results.folder),
        lambda screen: slides(results, screen),
        lambda: results.data,
        table=lambda: _as_table(results),
    )


def slides(results: Results, screen: Screen) -> list[Slide]:
    laws = [_scaling_slide(results, fit, screen) for fit in results.scaling]
    return [*learning_slides(results, screen), *laws, verdict_slide(results, screen)]


def verdict_slide(results: Results, screen: Screen) -> Slide:
    notes = [*_other_metrics(results), _what_else(results), _what_was_held(results.held)]
    return Slide(
        finding(results),
        _verdict_table(results, screen),
        caption=" ".join([_method(results), *_untrained(results)]),
        note=" ".join(filter(None, notes)),
    )


def finding(results: Results) -> str:
    baseline, *others = results.conditions
    if not baseline.values:
        return "No seed has finished in every condition yet"
    if not others:
        return f"The same training with {plural(len(baseline.values), 'seed')}"
    parts = []
    for verdict in ("better", "worse"):
        labels = [condition.label for condition in others if condition.verdict == verdict]
        if len(labels) == 1:
            parts.append(f"{labels[0]} is {verdict}")
        elif labels:
            parts.append(f"{len(labels)} conditions are {verdict}")
    if parts:
        return f"{' and '.join(parts)} than {baseline.label}"
    if len(others) == 1 and others[0].sees_future:
        return f"{others[0].label} sees the future, so its score is no win"
    return f"No condition is clearly better or worse than {baseline.label}"


def _verdict_table(results: Results, screen: Screen) -> Lines:
    metric, conditions = results.metric, results.conditions
    columns: dict[str, list[Text]] = {
        "": [Text(letter_of(i), f"bold {colour_of(i)}") for i in range(len(conditions))]
    }
    for name in conditions[0].settings:
        values = (visible(spelled(condition.settings.get(name))) for condition in conditions)
        columns[flag_name(name)] = [Text(v, colour_of(i)) for i, v in enumerate(values)]
    right = " " * len(columns)
    numbers = {
        "parameters": [Text(amount(condition.parameters)) for condition in conditions],
        metric.label: [_score(condition, results) for condition in conditions],
        "gap": [Text(_gap(condition, results)) for condition in conditions],
        "p": [Text(_p_value(condition), theme.MUTED) for condition in conditions],
    }
    if len({condition.parameters for condition in conditions}) == 1:
        del numbers["parameters"]
    numbers = {name: cells for name, cells in numbers.items() if any(cells)}
    verdicts = {"verdict": [_verdict(condition) for condition in conditions]}

    def width() -> int:
        shown = (columns | numbers | verdicts).items()
        return sum(2 + max(len(name), *map(len, cells)) for name, cells in shown) - 2

    for spared in ("p", "gap", "parameters"):  # on a narrow screen
        if width() > screen.width:
            numbers.pop(spared, None)
    if width() > screen.width:
        verdicts = {"verdict": [_verdict(condition, with_reason=False) for condition in conditions]}
    columns |= numbers | verdicts
    rows = list(zip(*columns.values(), strict=True))
    return screen.table(list(columns), rows, right=right + ">" * len(numbers))


def _score(condition: Condition, results: Results) -> Text:
    if failed := condition.values.count(None):
        steps = [run.diverged_at for run in condition.runs if run.diverged_at]
        if failed < len(condition.values):
            return Text(f"{failed} of {len(condition.values)} diverged", theme.WARNING)
        return Text(f"diverged by step {max(steps):,}", theme.WARNING)
    if condition.mean is None:
        return Text()
    score = Text(_number(condition.mean, results))
    if condition.spread is not None:
        score.append(f" ± {_number(condition.spread, results)}", theme.MUTED)
    return score


def _number(value: float, results: Results) -> str:
    return results.metric.show(value) if abs(value) < 1e4 else f"{value:.0e}"


def _gap(condition: Condition, results: Results) -> str:
    gap = condition.judgement.difference
    return "" if gap is None else ("−" if gap < 0 else "+") + _number(abs(gap), results)


def _p_value(condition: Condition) -> str:
    p_value = condition.judgement.p_value
    if p_value is None:
        return ""
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _verdict(condition: Condition, with_reason: bool = True) -> Text:
    verdict = Text.assemble((condition.verdict, _VERDICT_STYLES.get(condition.verdict, "")))
    if with_reason and condition.judgement.reason:
        verdict.append(f": {condition.judgement.reason}", theme.MUTED)
    return verdict


def _method(results: Results) -> str:
    done, wanted = len(results.conditions[0].values), len(results.seeds)
    words = []
    if 0 < done < wanted:
        words.append(f"Only {done} of the {wanted} seeds have finished in every condition.")
    if done == 1 and results.is_finished:
        words.append("One seed cannot tell an effect from chance. Try --seeds 3.")
    if done:
        spread = f": the mean ± the standard deviation of {done} seeds" if done > 1 else ""
        words.append(f"Scores are on the validation data{spread}.")
    if any(condition.judgement.p_value is not None for condition in results.conditions):
        words.append(f"Verdicts come from {TEST}.")
    if any(condition.judgement.reason == CHANCE for condition in results.conditions):
        words.append("More --seeds can tell a real gap from chance.")
    return " ".join(words)


def _untrained(results: Results) -> list[str]:
    """A fine-tuned run keeps its first weights if no later ones are better."""
    sentences = []
    for condition in results.conditions:
        if count := sum((run.validation or {}).get("step") == 0 for run in condition.runs):
            runs = plural(count, "run")
            sentences.append(f"With {condition.label}, {runs} kept the weights of step 0.")
    return sentences


def _other_metrics(results: Results) -> list[str]:
    record, sentences = results.conditions[0].runs[0].record, []
    for metric in record.metrics[1:] if record else ():
        key, means = f"valid_{metric.name}", []
        for index, condition in enumerate(results.conditions):
            rows = [run.validation or {} for run in condition.runs[: len(condition.values)]]
            if rows and all(key in row for row in rows):
                mean = statistics.fmean(row[key] for row in rows)
                means.append(f"{letter_of(index)} {metric.show(mean)}")
        if means:
            sentences.append(f"{metric.label.capitalize()}: {', '.join(means)}.")
    return sentences


def _what_else(results: Results) -> str:
    def brief(value: Any) -> str:
        return f"{value:.3g}" if isinstance(value, float) else spelled(value)

    changes = [
        f"{flag_name(name)} ({', '.join(dict.fromkeys(map(brief, values)))})"
        for name, values in results.also_changed.items()
    ]
    return f"These had to change too: {'; '.join(changes)}." if changes else ""


def _what_was_held(held: dict[str, Any]) -> str:
    flags = " ".join(f"--{flag_name(name)} {spelled(value)}" for name, value in held.items())
    return f"To be fair, every run was given {flags}." if held else ""


def _scaling_slide(results: Results, fit: Scaling, screen: Screen) -> Slide:
    law, sizes = fit.law, [getattr(results.conditions[i], fit.against) for i in fit.conditions]
    series = [Series("", [(x, law.at(x)) for x in sorted(sizes)], theme.MUTED, dashed=True)]
    fitted = [results.conditions[index] for index in fit.conditions]
    varied = [name for name in fitted[0].settings if len({c.settings[name] for c in fitted}) > 1]
    for index, condition, size in zip(fit.conditions, fitted, sizes, strict=True):
        tag = label({name: condition.settings[name] for name in varied})
        tag = tag if len(tag) < screen.width / 4 else letter_of(index)
        point = (size, condition.mean or 0.0)
        series.append(Series("", [point], colour_of(index), rings=True, tag=tag))
    unit = "operations" if fit.against == "compute" else fit.against
    axes: dict[str, Any] = {"unit": unit, "log_x": True, "log_y": True}
    room = 1 + max(len(one.tag) for one in series)
    chart = Chart(
        results.metric.label, series, max(11, len(fitted) // 2 * 2 + 1), tag_room=room, **axes
    )
    exponent = f"{law.exponent:.3f}".replace("-", "−")
    caption = "Both axes are logarithmic, so a power law is a straight line."
    title = f"Loss against {fit.against}"
    if law.margin is None or len(set(sizes)) < 3:
        caption += f" Its exponent is {exponent}, but any two points lie on a line. Add a third."
    else:
        title += f": an exponent of {exponent} ± {law.margin:.3f}"
        caption += " The ± is a 95% interval."
        if law.margin >= abs(law.exponent):
            caption += " It includes zero, so these runs show no clear trend."
    return Slide(title, chart.lines(screen), caption=caption)


def _as_table(results: Results) -> Table:
    """A row for each point of each curve. A condition that has none still gets a row."""
    names, seeds = list(results.conditions[0].settings), results.seeds
    header = ["condition", *map(flag_name, names), "verdict", "score", "spread", "parameters"]
    header += ["metric", "split", "step", "mean", "lowest", "highest"]
    header += [f"seed_{seed}" for seed in seeds]
    rows: list[list[Any]] = []
    for condition in results.conditions:
        settings = (condition.settings.get(name) for name in names)
        start: list[Any] = [condition.label]
        start += [value if type(value) in (int, float) else spelled(value) for value in settings]
        start += [condition.verdict, condition.mean, condition.spread, condition.parameters]
        start.append(results.metric.name)
        ends: list[list[Any]] = [
            [split, step, statistics.fmean(values), min(values), max(values), *values]
            for split in ("valid", "train")
            for step, values in condition.curve(split, results.metric)
        ]
        rows += [start + end for end in ends or [[]]]
    return [header, *(row + [None] * (len(header) - len(row)) for row in rows)]
