"""The last checkpoint. Weights, optimizer and counters share one file, so they always match."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from tfm.model.storage import layout
from tfm.model.storage.checks import open_tensors
from tfm.model.storage.claim import mark_saved
from tfm.model.storage.record import Recipe, checked
from tfm.model.storage.run import MODEL_PREFIX
from tfm.model.storage.weights import write_tensors
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import parse_json


@dataclass
class TrainState:
    """How far a run has come."""

    step: int = 0
    progress: float = 0.0  # from 0 to 1
    seconds: float = 0.0
    tokens: int = 0
    best_step: int = 0
    best_loss: float | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)  # the validation at `best_step`
    budget_seconds: float | None = None  # what `progress` is a share of, in a timed run

    def progress_under(self, recipe: Recipe) -> float:
        """The progress by a budget that may have been changed since the run was saved."""
        if recipe.steps is not None:
            return self.step / recipe.steps
        if recipe.seconds is None or recipe.seconds == self.budget_seconds:
            return self.progress
        return min(self.progress, self.seconds / recipe.seconds)


def save(
    folder: Path, state: TrainState, weights: dict[str, Tensor], others: dict[str, Tensor]
) -> None:
    tensors = {MODEL_PREFIX + name: weight for name, weight in weights.items()} | others
    # One entry, because safetensors writes several in no fixed order.
    about = {"version": layout.VERSION} | dataclasses.asdict(state)
    write_tensors(folder / layout.LAST, tensors, {"tfm": json.dumps(about)})
    mark_saved(folder)


def read_state(folder: Path) -> TrainState | None:
    """None if there is no checkpoint yet."""
    path = layout.member(folder, layout.LAST)
    if not path.exists():
        return None
    with open_tensors(path) as file:
        try:
            about = dict(parse_json((file.metadata() or {})["tfm"]))
            layout.check_version(about.pop("version"), path)
            return checked(TrainState, about)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise TfmError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error


def read_trainer_tensors(folder: Path) -> dict[str, Tensor]:
    """All but the plain model: the optimizers' state, the average and the loss scale."""
    with open_tensors(layout.member(folder, layout.LAST)) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names if not name.startswith(MODEL_PREFIX)}
