"""When training keeps a snapshot of its weights. `storage.snapshots` describes the files."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.storage.snapshots import is_taken, snapshot_metadata, snapshot_path, snapshot_size
from tfm.model.storage.weights import write_tensors
from tfm.tokenizer.common.errors import TfmError


class SnapshotSchedule:
    """The first snapshot is of step 0 and the last of the final step. The others fall on a
    square law, because a model changes fastest at first:

    >>> schedule = SnapshotSchedule(5, step=0, progress=0)
    >>> [step for step in range(161) if schedule.is_due(step, step / 160)]
    [0, 10, 40, 90, 160]

    It follows from the progress alone, so a resumed run keeps the same steps as an unbroken one.
    """

    def __init__(self, count: int, step: int, progress: float) -> None:
        """`step` and `progress` say where training starts or resumes."""
        self.count = count
        self._taken = self._wanted(step, progress) if step else 0

    def remaining(self, steps: int | None) -> int:
        """How many are still to be kept, if the run has `steps` in all."""
        return (self.count if steps is None else self._wanted(steps, 1)) - self._taken

    def is_due(self, step: int, progress: float) -> bool:
        """Ask once for each step."""
        before, self._taken = self._taken, max(self._taken, self._wanted(step, progress))
        return self._taken > before

    def _wanted(self, step: int, progress: float) -> int:
        """How many there should be by now. A step can give only one."""
        if not self.count:
            return 0
        return min(step + 1, 1 + math.floor((self.count - 1) * math.sqrt(progress) + 1e-9))


def save_snapshot(folder: Path, step: int, weights: Mapping[str, Tensor]) -> None:
    # Weights that have become NaN are of no use, and the loop is about to stop and say so.
    if not is_taken(folder, step) and all(weight.sum().isfinite() for weight in weights.values()):
        write_tensors(snapshot_path(folder, step), weights, snapshot_metadata(step))


def check_disk_space(folder: Path, config: ModelConfig, lora: int, count: int) -> None:
    size, free = count * snapshot_size(config, lora), shutil.disk_usage(folder).free
    if size > free:
        raise TfmError(
            f"{count:,} snapshots would take {size / 1e9:,.1f} GB, and the disk of {folder} has "
            f"{free / 1e9:,.1f} GB free. Ask for fewer --snapshots, or free some space."
        )
