"""What training reports as it goes. The command line draws these; a program may read them."""

import dataclasses
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfm.model.config import ModelConfig
from tfm.model.evaluation.scores import Sample, Scores
from tfm.model.storage.record import DataSummary, Execution, Metric, Recipe, Record, Values
from tfm.tokenizer.common.errors import TfmError


class _HasMetrics:
    def __getattr__(self, name: str) -> float:
        """`event.loss` is short for `event.metrics["loss"]`."""
        try:
            return float(vars(self)["metrics"][name])
        except KeyError:
            raise AttributeError(name) from None


@dataclass(frozen=True)
class Planned:
    folder: Path
    model: ModelConfig
    record: Record
    execution: Execution  # on this machine, which may not be the one that began the run
    description: str  # of the objective, in plain words
    preview: list[tuple[str, bool]]  # an example, in pieces of text that are each scored or not
    step: int = 0  # above 0 when resuming
    history: list[dict[str, Any]] = field(default_factory=list)  # the rows of metrics.jsonl
    snapshots: int = 0  # still to be kept

    @property
    def recipe(self) -> Recipe:
        return self.record.recipe

    @property
    def data(self) -> DataSummary:
        return self.record.data


@dataclass(frozen=True)
class Stepped(_HasMetrics):
    step: int
    progress: float  # from 0 to 1
    seconds_left: float
    tokens_per_second: float
    metrics: Values  # the means over the last few batches


@dataclass(frozen=True)
class Stopping:
    """A signal has arrived. The run is about to be saved."""

    step: int


@dataclass(frozen=True)
class Validated(_HasMetrics):
    step: int
    metrics: Values
    train_metrics: Values  # any that were measured on the training data too, such as accuracy
    is_best: bool
    samples: list[Sample]
    sees_future: bool = False


@dataclass(frozen=True)
class Finished(_HasMetrics):
    folder: Path
    complete: bool  # False if it was paused or interrupted, and can be resumed
    step: int
    seconds: float
    tokens: int
    epochs: float
    best_step: int
    monitor: Metric
    metrics: Values  # on the validation data, with the weights that are kept
    last: Values  # the same with the last weights
    train: Values  # on the last training batches
    starting: Values  # before fine-tuning; empty for a new model
    validated_share: float  # below 1 if scoring all the validation data would have cost too much
    floor: Values = field(default_factory=dict)  # label smoothing makes a perfect model score this
    stuck: bool = False  # it never did better than guessing
    sees_future: bool = False  # so its score means nothing
    signal: int | None = None
    meaning: str = ""  # of the monitor's value
    samples: list[Sample] = field(default_factory=list)
    report: Scores | None = None
    next_commands: list[tuple[object, ...]] = field(default_factory=list)

    @property
    def overfitted(self) -> bool:
        """Data that was seen again is predicted far better than validation, or at its cost."""
        name = self.monitor.name
        if self.monitor.higher_is_better or name not in self.train:
            return False
        ratio = self.train[name] / max(self.last[name], 1e-9)
        hardly_wrong = self.metrics[name] < 0.05  # where both are near zero, ratios are noise
        return self.epochs > 1 and not hardly_wrong and ratio < (1.0 if self.worsened else 0.6)

    @property
    def worsened(self) -> bool:
        """The last weights are clearly worse than the best, or than those it started from."""
        name = self.monitor.name
        if self.monitor.higher_is_better:  # an accuracy or a reward is too noisy to say
            return False
        best = min(self.metrics[name], self.starting.get(name, self.metrics[name]))
        return self.last[name] > 1.01 * max(best, self.floor.get(name, 0.0)) + 0.001

    def to_dict(self) -> dict[str, Any]:
        """What --json prints."""
        plain = ["complete", "step", "seconds", "tokens", "epochs", "best_step", "validated_share"]
        plain += ["signal", "overfitted", "stuck", "sees_future"]
        data = {"folder": str(self.folder)} | {name: getattr(self, name) for name in plain}
        data |= {"monitor": self.monitor.name, **self.metrics}
        for kind in ("last", "train", "starting", "floor"):
            data |= {f"{kind}_{name}": getattr(self, kind).get(name) for name in self.metrics}
        data["examples"] = [dataclasses.asdict(sample) for sample in self.samples]
        return data | ({self.report.name: self.report.data} if self.report else {})


class DivergedError(TfmError):
    """The loss became NaN. The run's log ends with a row that says so."""

    def __init__(self, message: str, step: int = 0, history: list[dict[str, Any]] | None = None):
        super().__init__(message)
        self.step, self.history = step, history or []


class AnotherRankError(TfmError):
    """Raised on ranks that have nothing to add to the message of the one that failed."""


Event = Planned | Stepped | Stopping | Validated | Finished
Events = Generator[Event, None, None]  # close it to free the run's folder early
