"""The log of a run: the rows of metrics.jsonl, and a copy for TensorBoard."""

import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfm.model.objectives.objective import Objective
from tfm.model.storage import layout
from tfm.model.storage.record import Values
from tfm.model.training.checkpoint import TrainState
from tfm.model.training.clock import crossed
from tfm.model.training.events import Event, Stepped, Validated
from tfm.tokenizer.common.files import write_file

_TRAINING_ROWS = 200  # enough for a smooth curve, however long the run


@dataclass
class MetricsLog:
    rows: list[dict[str, Any]]
    objective: Objective
    _unlogged: list[Values] = field(default_factory=list)
    _logged_progress: float = 0.0

    def add_training(
        self, state: TrainState, steps: list[Values], speed: float, now: bool, sizes: Values
    ) -> Values:
        """Gather steps into a row, which is written `now` or when due. Returns their means."""
        self._unlogged += steps
        means = {name: statistics.fmean(s[name] for s in self._unlogged) for name in steps[0]}
        means |= self.objective.derive("train", means)
        if now or crossed(self._logged_progress, state.progress, _TRAINING_ROWS):
            sizes = {name: float(f"{x:.4g}") for name, x in sizes.items() if math.isfinite(x)}
            self.add(state, _named("train", means) | {"tokens_per_second": round(speed)} | sizes)
            self._unlogged, self._logged_progress = [], state.progress
        return means

    def add_validation(
        self, state: TrainState, event: Validated, scheduled: bool, may_keep: bool
    ) -> None:
        row = _named("valid", event.metrics) | _named("train", event.train_metrics)
        if not scheduled:
            row["scheduled"] = 0
        if not may_keep:
            row["refused"] = 1
        if event.sees_future:
            row["sees_future"] = 1
        self.add(state, row)

    def add(self, state: TrainState, values: Values) -> None:
        when = {"step": state.step, "progress": round(state.progress, 5)}
        self.rows.append(
            when | {"seconds": round(state.seconds, 2), "tokens": state.tokens} | values
        )

    def latest(self, split: str, count: int = 1) -> Values:
        """Each metric's mean over its last `count` rows."""
        rows = [of_split(row, split) for row in self.rows]
        names = dict.fromkeys(name for row in rows for name in row)
        curves = {name: [row[name] for row in rows if name in row] for name in names}
        return {name: statistics.fmean(curve[-count:]) for name, curve in curves.items()}

    def starting(self) -> Values:
        """The validation before the first step, if there was one and it still counts."""
        first = (row for row in self.rows if row["step"] == 0 and not row.get("refused"))
        return of_split(next(first, {}), "valid")

    def disqualify_validations(self) -> None:
        """Those so far stay in the log, but none of them can be the best any more."""
        self.rows = [row | {"refused": 1} if "valid_loss" in row else row for row in self.rows]

    def write(self, folder: Path) -> None:
        write_file(folder / layout.METRICS, "".join(json.dumps(row) + "\n" for row in self.rows))


def of_split(values: Values, split: str) -> Values:
    """
    >>> of_split({"step": 9, "train_loss": 1.0, "valid_loss": 2.0}, "valid")
    {'loss': 2.0}
    """
    prefix = f"{split}_"
    return {key.removeprefix(prefix): x for key, x in values.items() if key.startswith(prefix)}


def _named(split: str, values: Values) -> Values:
    return {f"{split}_{name}": round(x, 5) for name, x in values.items() if math.isfinite(x)}


def logged_to_tensorboard(events: Iterator[Event], folder: Path, step: int) -> Iterator[Event]:
    """Pass the events on. What was logged after `step` by a run that was then killed is hidden."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(layout.member(folder, layout.TENSORBOARD), purge_step=step + 1) as writer:
        for event in events:
            if isinstance(event, Stepped | Validated):
                split = "train" if isinstance(event, Stepped) else "valid"
                for name, value in event.metrics.items():
                    writer.add_scalar(f"{name}/{split}", value, event.step)
            if isinstance(event, Stepped):
                writer.add_scalar("tokens_per_second", event.tokens_per_second, event.step)
            yield event
