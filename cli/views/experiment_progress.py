"""Following an experiment's events: its plan, a line for each run that ends, and a bar."""

import contextlib

from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn
from rich.text import Text

from tfm.cli.console import console
from tfm.cli.views import theme
from tfm.cli.views.curves import colour_of
from tfm.cli.views.facts import Facts, amount, plural
from tfm.cli.views.safe import visible
from tfm.model.storage.summary import Summary
from tfm.model.training.experiments.results import Results
from tfm.model.training.experiments.running import Advanced, Announced, Concluded, Events


def follow(events: Events, budget: str = "") -> Concluded:
    """`budget` is the time that the whole experiment was sized for, if it was."""
    out = console(stderr=True)
    animated = out.is_terminal and not out.is_dumb_terminal
    with contextlib.closing(events):
        with out.status("Reading and planning…") if animated else contextlib.nullcontext():
            announced = next(events)
        assert isinstance(announced, Announced)
        out.print(_plan(announced, budget), crop=False)
        columns = (
            BarColumn(complete_style=theme.ACCENT),
            TaskProgressColumn(),
            TimeRemainingColumn(),
        )
        bar = Progress(*columns, console=out, transient=True)
        task = bar.add_task("", total=1)
        with bar if animated else contextlib.nullcontext():
            for event in events:
                if isinstance(event, Advanced):
                    bar.update(task, completed=event.progress)
                    if event.ended:
                        out.print(_ended(event.ended, announced.plan), soft_wrap=True)
    assert isinstance(event, Concluded)
    out.print()
    return event


def _plan(announced: Announced, budget: str) -> Facts:
    plan = announced.plan
    runs = [run for condition in plan.conditions for run in condition.runs]
    recipes = [run.record.recipe for run in runs if run.record]
    size = f"{plural(len(plan.conditions), 'condition')} × {plural(len(plan.seeds), 'seed')}"
    size += f" = {plural(len(runs), 'run')}"
    if announced.waiting < len(runs):
        size += f", of which {len(runs) - announced.waiting:,} have ended"
    if announced.waiting:
        size += f"; {announced.jobs} at a time"
    if budget:
        size += f", sized to take about {budget} in all"
    parameters = _span([condition.parameters for condition in plan.conditions])
    steps = _span([recipe.steps or recipe.expected_steps for recipe in recipes])
    tokens = _span([recipe.batch_tokens for recipe in recipes])
    return Facts(
        [
            ("Experiment", size),
            ("Baseline", plan.conditions[0].label if len(plan.conditions) > 1 else "none"),
            ("Each run", f"{parameters} parameters, {steps} steps of {tokens} tokens"),
        ]
    )


def _span(numbers: list[int]) -> str:
    """
    >>> _span([300, 300]), _span([12_000, 48_000])
    ('300', '12k to 48k')
    """
    return " to ".join(dict.fromkeys(map(amount, (min(numbers), max(numbers)))))


def _ended(run: Summary, plan: Results) -> Text:
    index, seed = next(
        (index, seed)
        for index, condition in enumerate(plan.conditions)
        for seed, planned in zip(plan.seeds, condition.runs, strict=True)
        if planned.folder == run.folder
    )
    if run.diverged_at:
        outcome = f"diverged at step {run.diverged_at:,}"
    elif not run.is_finished or run.score is None:
        outcome = f"paused at step {run.steps:,}"
    else:
        outcome = f"{plan.metric.show(run.score)} {plan.metric.label}"
    width = max(len(condition.label) for condition in plan.conditions)
    name = visible(plan.conditions[index].label).ljust(width)
    return Text.assemble("  ", (name, colour_of(index)), (f"  seed {seed}  ", theme.MUTED), outcome)
