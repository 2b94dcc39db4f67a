"""The log of a run's losses: the rows of metrics.jsonl, and a copy for TensorBoard."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfm.model.storage import layout
from tfm.model.training.checkpoint import TrainState
from tfm.model.training.clock import crossed
from tfm.model.training.events import Event, Stepped, Validated
from tfm.model.training.folder import TENSORBOARD

_TRAINING_ROWS = 200  # enough for a smooth curve, however long the run


@dataclass
class MetricsLog:
    rows: list[dict[str, Any]]
    bits_per_nat: dict[str, float]  # for "train" and "valid": from nats a token to bits per byte
    _unlogged: list[float] = field(default_factory=list)
    _logged_progress: float = 0.0

    def add_training(
        self, state: TrainState, losses: list[float], speed: float, now: bool
    ) -> float:
        """Gather steps' losses into a row, written `now` or when due. Returns their mean so far."""
        self._unlogged += losses
        loss = statistics.fmean(self._unlogged)
        if now or crossed(self._logged_progress, state.progress, _TRAINING_ROWS):
            self.rows.append(self._row(state, "train", loss) | {"tokens_per_second": round(speed)})
            self._unlogged, self._logged_progress = [], state.progress
        return loss

    def add_validation(self, state: TrainState, loss: float) -> None:
        self.rows.append(self._row(state, "valid", loss))

    def curve(self, split: str) -> list[tuple[int, float]]:
        """Steps, each with its bits per byte."""
        key = f"{split}_bits_per_byte"
        return [(row["step"], row[key]) for row in self.rows if key in row]

    def _row(self, state: TrainState, split: str, loss: float) -> dict[str, Any]:
        return {
            "step": state.step,
            "progress": round(state.progress, 5),
            "seconds": round(state.seconds, 2),
            "tokens": state.tokens,
            f"{split}_loss": round(loss, 5),
            f"{split}_bits_per_byte": round(loss * self.bits_per_nat[split], 5),
        }


def logged_to_tensorboard(events: Iterator[Event], folder: Path, step: int) -> Iterator[Event]:
    """Pass the events on. What was logged after `step` by a run that was then killed is hidden."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(layout.member(folder, TENSORBOARD), purge_step=step + 1) as writer:
        for event in events:
            if isinstance(event, Stepped | Validated):
                split = "train" if isinstance(event, Stepped) else "valid"
                writer.add_scalar(f"loss/{split}", event.loss, event.step)
                writer.add_scalar(f"bits_per_byte/{split}", event.bits_per_byte, event.step)
            if isinstance(event, Stepped):
                writer.add_scalar("tokens_per_second", event.tokens_per_second, event.step)
            yield event
