"""The record of a run's losses: the rows of metrics.jsonl, and what they add up to."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from tfm.model.training.checkpoint import Tally
from tfm.model.training.clock import crossed

_TRAINING_ROWS = 200


@dataclass
class Journal:
    rows: list[dict[str, Any]]
    bits_per_nat: dict[str, float]  # for "train" and "valid": from nats a token to bits per byte
    _unlogged: list[float] = field(default_factory=list)
    _logged_progress: float = 0.0

    def add_training(self, tally: Tally, losses: list[float], speed: float, now: bool) -> float:
        """Gather steps' losses into a row, written `now` or when due. Returns their mean so far."""
        self._unlogged += losses
        loss = statistics.fmean(self._unlogged)
        if now or crossed(self._logged_progress, tally.progress, _TRAINING_ROWS):
            self.rows.append(self._row(tally, "train", loss) | {"tokens_per_second": round(speed)})
            self._unlogged, self._logged_progress = [], tally.progress
        return loss

    def add_validation(self, tally: Tally, loss: float) -> None:
        self.rows.append(self._row(tally, "valid", loss))

    def curve(self, split: str) -> list[tuple[int, float]]:
        """Steps, each with its bits per byte."""
        key = f"{split}_bits_per_byte"
        return [(row["step"], row[key]) for row in self.rows if key in row]

    def _row(self, tally: Tally, split: str, loss: float) -> dict[str, Any]:
        return {
            "step": tally.step,
            "progress": round(tally.progress, 5),
            "seconds": round(tally.seconds, 2),
            "tokens": tally.tokens,
            f"{split}_loss": round(loss, 5),
            f"{split}_bits_per_byte": round(loss * self.bits_per_nat[split], 5),
        }
