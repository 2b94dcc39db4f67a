"""What an experiment found. It is read from the runs' logs, with no torch."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from tfm.model.shapes import count_parameters
from tfm.model.storage import layout
from tfm.model.storage.record import Metric
from tfm.model.storage.summary import Summary, summarise
from tfm.model.training import comparison
from tfm.model.training.experiments import design
from tfm.model.training.experiments.design import Changes
from tfm.model.training.experiments.power_law import PowerLaw, fit_power_law
from tfm.model.training.experiments.stored import Experiment
from tfm.model.training.experiments.verdicts import TEST, Judgement, judge, mean
from tfm.model.training.scaling import operations_per_token
from tfm.tokenizer.common.errors import TfmError

# Varying these makes a model larger, and varying the second kind makes it train for longer.
_SIZES = {"width", "layers", "ff_width", "encoder_layers", "preset"}
_BUDGETS = {"steps", "time", "batch_tokens"}
# The names under which a run stores these settings.
_STORED_NAMES = {"time": "seconds", "with_code": "code"}


class CurvePoint(NamedTuple):
    step: float
    values: list[float]  # one for each seed


@dataclass(frozen=True)
class Condition:
    settings: Changes  # those that are varied
    runs: list[Summary]  # one for each seed
    values: list[float | None]  # for each seed that every condition has finished; None: it diverged
    judgement: Judgement

    @property
    def label(self) -> str:
        return design.label(self.settings)

    @property
    def verdict(self) -> str:
        return self.judgement.verdict

    @property
    def mean(self) -> float | None:
        return mean(self.values)

    @property
    def spread(self) -> float | None:
        """The standard deviation over the seeds."""
        finished = [value for value in self.values if value is not None]
        return statistics.stdev(finished) if self.mean is not None and len(finished) > 1 else None

    @property
    def parameters(self) -> int:
        return count_parameters(self.runs[0].config)

    @property
    def compute(self) -> float:
        """An estimate of the multiplications and additions that one run took."""
        run = self.runs[0]
        assert run.record is not None
        return operations_per_token(run.config, run.record.recipe.window) * run.tokens

    @property
    def sees_future(self) -> bool:
        return any(run.sees_future for run in self.runs)

    def curve(self, split: str, metric: Metric) -> list[CurvePoint]:
        """A metric on the "train" or the "valid" data, for as long as every seed has it."""
        runs, key = self.runs[: len(self.values)] or self.runs[:1], f"{split}_{metric.name}"
        logs = [{row["step"]: row[key] for row in run.scheduled_rows if key in row} for run in runs]
        if split == "train":  # some of these rows are written by the clock, so in one seed only
            logs = [{s: x for s, x in log.items() if all(s in o for o in logs)} for log in logs]
        return [
            CurvePoint(statistics.fmean(step for step, _ in points), [x for _, x in points])
            for points in zip(*(log.items() for log in logs), strict=False)
        ]


@dataclass(frozen=True)
class Scaling:
    against: str  # "parameters" or "compute"
    conditions: list[int]  # those that the law was fitted to
    law: PowerLaw


@dataclass(frozen=True)
class Results:
    folder: Path
    metric: Metric
    guessing: float | None  # the score of a model that has learned nothing
    seeds: list[int]
    conditions: list[Condition]  # the first is the baseline
    held: Changes  # what tfm would have chosen differently for each condition, and made the same
    also_changed: dict[str, list[Any]]  # what followed from the varied settings, by condition
    scaling: list[Scaling]

    @property
    def is_finished(self) -> bool:
        return len(self.conditions[0].values) == len(self.seeds)

    @property
    def data(self) -> dict[str, Any]:
        """What --json prints."""
        return {
            "folder": str(self.folder),
            "metric": self.metric.name,
            "higher_is_better": self.metric.higher_is_better,
            "complete": self.is_finished,
            "seeds": self.seeds,
            "test": TEST,
            "conditions": [self._condition_data(condition) for condition in self.conditions],
            "held": self.held,
            "also_changed": self.also_changed,
            "scaling": {fit.against: dataclasses.asdict(fit.law) for fit in self.scaling},
        }

    def _condition_data(self, condition: Condition) -> dict[str, Any]:
        return {
            "settings": condition.settings,
            "values": condition.values,
            "mean": condition.mean,
            "spread": condition.spread,
            **dataclasses.asdict(condition.judgement),
            "parameters": condition.parameters,
            "compute": condition.compute,
            "diverged_at": [run.diverged_at for run in condition.runs],
            "sees_future": condition.sees_future,
            "runs": [str(run.folder) for run in condition.runs],
            "curve": [point._asdict() for point in condition.curve("valid", self.metric)],
            "training_curve": [point._asdict() for point in condition.curve("train", self.metric)],
        }


def read_results(folder: Path) -> Results:
    """An unfinished experiment is judged on the seeds that every condition has finished."""
    experiment = Experiment.read(folder)
    table = [[read_run(folder, name) for name in row] for row in experiment.run_names()]
    record = table[0][0].record
    assert record is not None
    ended = [all(run.has_ended for run in runs) for runs in zip(*table, strict=True)]
    done = ended.index(False) if False in ended else len(ended)  # seeds that can be judged
    scores = [[None if run.diverged_at else run.score for run in runs[:done]] for runs in table]
    judgements = judge(scores, record.monitor.higher_is_better, record.blind_guess)

    conditions = []
    for settings, runs, values, judgement in zip(
        experiment.conditions, table, scores, judgements, strict=True
    ):
        if runs is not table[0] and (reason := _why_not_comparable(table[0], runs)):
            judgement = Judgement("unclear", reason=reason)
        conditions.append(Condition(settings, runs, values, judgement))

    varied = set(experiment.conditions[0])
    varied |= {stored for name, stored in _STORED_NAMES.items() if name in varied}
    differences = comparison.differences([runs[0] for runs in table])
    return Results(
        folder,
        record.monitor,
        record.blind_guess,
        experiment.seeds,
        conditions,
        experiment.held,
        {name: values for name, values in differences.items() if name not in varied},
        [] if record.monitor.higher_is_better else _scaling(conditions, record.blind_guess),
    )


def read_run(folder: Path, name: str) -> Summary:
    run = layout.member(folder, name)
    if not layout.is_run(run) or (summary := summarise(run)).record is None:
        raise TfmError(f"{run} is missing from the experiment. Restore it from a copy.")
    return summary


def _why_not_comparable(baseline: Sequence[Summary], runs: Sequence[Summary]) -> str:
    if any(run.sees_future for run in runs):
        return "sees the future"
    if any(run.sees_future for run in baseline):
        return "the baseline sees the future"
    if comparison.tasks_differ([baseline[0], runs[0]]):
        return "another task"
    if comparison.validation_differs([baseline[0], runs[0]]):
        return "other validation data"
    return ""


def _scaling(conditions: list[Condition], guessing: float | None) -> list[Scaling]:
    """Each law is fitted to conditions that differ from the baseline only in what it is about."""
    baseline = conditions[0].settings

    def has_learned(condition: Condition) -> bool:
        losses = (v is not None and 0 < v < (guessing or math.inf) for v in condition.values)
        return bool(condition.values) and all(losses) and not condition.sees_future

    fits = []
    for against, free in (("parameters", _SIZES), ("compute", _SIZES | _BUDGETS)):
        chosen = [
            index
            for index, condition in enumerate(conditions)
            if has_learned(condition)
            and all(name in free or v == baseline[name] for name, v in condition.settings.items())
        ]
        sizes = [getattr(conditions[index], against) for index in chosen]
        if len(set(sizes)) > 1:
            losses = [cast(list[float], conditions[index].values) for index in chosen]
            fits.append(Scaling(against, chosen, fit_power_law(sizes, losses)))
    return fits
