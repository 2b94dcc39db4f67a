"""What `tfm train` shows while it trains, and in its summary."""

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tfm.cli.views import theme
from tfm.cli.views.evaluation import sample_rows, scores_in_a_line
from tfm.cli.views.facts import Facts, amount, commands, duration, plural
from tfm.cli.views.safe import visible
from tfm.model.storage.record import Metric
from tfm.model.training.events import Finished, Planned, Stepped, Validated
from tfm.tokenizer.common.shell import command_line

_SEES_FUTURE = (
    "This model can see the tokens that it is asked to predict. Its score shows only that it has "
    "learned to copy them, and it cannot write. Look at its causal mask."
)


def live_view(
    plan: Planned, now: Stepped, validated: Validated | None, picture: RenderableType
) -> RenderableType:
    bar = Table.grid(padding=(0, 2))
    bar.add_row(
        ProgressBar(1.0, now.progress, 24, complete_style=theme.ACCENT, finished_style=theme.GOOD),
        Text(_pace(now)),
    )
    parts: list[RenderableType] = [picture, bar, Text(_metrics(plan, now, validated))]
    if validated and validated.samples:
        parts += [Text(), Facts(sample_rows(validated.samples, references=False))]
    return Group(*parts)


def progress_line(plan: Planned, now: Stepped, validated: Validated | None) -> str:
    return f"{_pace(now)}  {_metrics(plan, now, validated)}"


def _pace(now: Stepped) -> str:
    left, speed = duration(now.seconds_left), amount(now.tokens_per_second)
    return f"{now.progress:4.0%}  step {now.step:,}  {left} left  {speed} tokens/s"


def _metrics(plan: Planned, now: Stepped, validated: Validated | None) -> str:
    """Such as: training 2.105  validation 2.310 bits per byte"""
    train = now.metrics | (validated.train_metrics if validated else {})
    sides = {"training": train, "validation": validated.metrics if validated else {}}
    parts = []
    for metric in plan.record.metrics:
        values = {side: own[metric.name] for side, own in sides.items() if metric.name in own}
        if values:
            shown = "  ".join(f"{side} {metric.show(value)}" for side, value in values.items())
            parts.append(f"{shown} {metric.label}")
    if validated and validated.sees_future:
        parts.append("but it sees the future")
    return ", ".join(parts)


def summary_view(plan: Planned, end: Finished) -> list[RenderableType]:
    seen = f"{end.epochs:,.1f} passes over" if end.epochs > 1 else f"{_percent(end.epochs)} of"
    title = Text.assemble(
        ("Trained" if end.complete else "Paused", f"bold {theme.GOOD}"),
        f" {visible(str(end.folder))}",
        (f"  {plural(end.step, 'step')} in {duration(end.seconds)}, {seen} the data", theme.MUTED),
    )
    rows: list[tuple[str, str | Text]] = [("Result", _result(plan, end))]
    if end.complete and end.best_step == 0:
        rows.insert(0, ("Unchanged", Text(_unchanged(end), theme.WARNING)))
    if end.meaning and not end.sees_future:
        rows.append(("Meaning", end.meaning))
    for metric in plan.record.metrics[1:]:
        if metric.name in end.metrics:
            value = metric.show(end.metrics[metric.name])
            rows.append((metric.title, f"{value}{_before(metric, end)}"))
    if end.report:
        rows.append((end.report.name.capitalize(), scores_in_a_line(end.report)))
        if end.report.warning:
            rows.append(("Warning", Text(end.report.warning, theme.WARNING)))
    if trouble := _trouble(plan, end):
        rows.append((trouble[0], Text(trouble[1], theme.WARNING)))
    parts: list[RenderableType] = [title, Facts(rows)]
    if end.samples:
        parts += [Text(), Facts(sample_rows(end.samples))]
    return [*parts, Text(), commands("Next", _next_commands(end))]


def _result(plan: Planned, end: Finished) -> Text:
    monitor = end.monitor
    what = f"the validation {plan.data.noun}s" if plan.data.noun else "the validation text"
    what = f"{_percent(end.validated_share)} of {what}" if end.validated_share < 1 else what
    figure = f"{monitor.show(end.metrics[monitor.name])} {monitor.label}"
    if end.sees_future:
        return Text(f"None: its {figure} cannot be compared with another model's")
    if not end.complete and end.best_step < end.step:
        now = monitor.show(end.last[monitor.name])
        about = f" on {what} at step {end.best_step:,}, whose weights are kept so far; {now} now"
    else:
        about = f" on {what}{_before(monitor, end)}"
    return Text.assemble((figure, f"bold {theme.ACCENT}"), about)


def _unchanged(end: Finished) -> str:
    return (
        "This run's model is still the one that it started from, because no later weights were "
        f"fit to replace it. The last ones are {visible(str(end.folder))}@last."
    )


def _before(metric: Metric, end: Finished) -> str:
    if metric.name not in end.starting:
        return ""
    return f" ({metric.show(end.starting[metric.name])} before fine-tuning)"


def _trouble(plan: Planned, end: Finished) -> tuple[str, str] | None:
    """A label and an explanation, if something went wrong."""
    monitor, guess = end.monitor, plan.record.frequency_guess
    kept = ""
    if end.best_step < end.step:
        kept = f"The best weights, from step {end.best_step:,}, are kept. "
    if end.sees_future:
        return "Cheating", _SEES_FUTURE
    if not end.complete:
        return None
    if end.overfitted:
        train, valid = (monitor.show(own[monitor.name], 2) for own in (end.train, end.last))
        return "Overfitted", (
            f"It is learning its data by heart: {train} {monitor.label} there, but {valid} on "
            f"validation. {kept}More data will help; more time will not."
        )
    if end.worsened:
        harm = "Training" if plan.recipe.keep_last else "The last steps"
        return "Worse", f"{harm} did harm. {kept}Try a lower --lr."
    if end.stuck and guess is not None:
        return "Guessing", (
            f"It never left the level of guessing: knowing only what is common gives "
            f"{monitor.show(guess)}. Train for longer, or see whether gradients reach each layer."
        )
    return None


def _next_commands(end: Finished) -> list[str]:
    lines = [command_line(*words) for words in end.next_commands]
    if end.stuck and end.complete:
        lines.append(command_line("info", end.folder, "--view", "gradients"))
    return lines


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
