"""The last checkpoint. Weights, optimizer and counters share one file, so they always match."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tfm.model.storage import layout
from tfm.model.storage.checks import open_tensors
from tfm.model.storage.run import MODEL_PREFIX
from tfm.model.storage.weights import write_tensors
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import parse_json, write_file


@dataclass
class Tally:
    """How far a run has come."""

    step: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    tokens: int = 0
    best_step: int = 0
    best_loss: float | None = None
    budget_seconds: float | None = None  # what `progress` is a share of, in a timed run

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kinds = (int,) if name in ("step", "tokens", "best_step") else (int, float)
            absent = value is None and name in ("best_loss", "budget_seconds")
            if not (absent or (type(value) in kinds and value >= 0)):
                raise ValueError(f"{name} is {value!r}")


def save_checkpoint(
    folder: Path,
    tally: Tally,
    history: list[dict[str, Any]],
    weights: dict[str, Tensor],
    state: dict[str, Tensor],
) -> None:
    write_file(folder / layout.METRICS, "".join(json.dumps(row) + "\n" for row in history))
    tensors = {MODEL_PREFIX + name: weight for name, weight in weights.items()} | state
    # One entry, because safetensors writes several in no fixed order.
    about = {"version": layout.VERSION} | dataclasses.asdict(tally)
    write_tensors(folder / layout.LAST, tensors, {"tfm": json.dumps(about)})
    (folder / layout.UNSAVED).unlink(missing_ok=True)


def read_tally(folder: Path) -> Tally | None:
    """None if there is no checkpoint yet."""
    path = layout.member(folder, layout.LAST)
    if not path.exists():
        return None
    with open_tensors(path) as file:
        try:
            about = dict(parse_json((file.metadata() or {})["tfm"]))
            layout.check_version(about.pop("version"), path)
            return Tally(**about)
        except (KeyError, TypeError, ValueError) as error:
            raise TfmError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error


def read_state(folder: Path) -> dict[str, Tensor]:
    with open_tensors(layout.member(folder, layout.LAST)) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names if not name.startswith(MODEL_PREFIX)}
