"""The `training` part of a run's config.json."""

import dataclasses
import math
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfm.model.storage import layout
from tfm.model.training.events import DataSummary
from tfm.model.training.recipe import Execution, Recipe
from tfm.tokenizer.common.errors import TfmError


@dataclass(frozen=True)
class Record:
    recipe: Recipe
    execution: Execution  # of the sitting that began the run
    data: DataSummary
    given: dict[str, Any]  # the settings that the user chose; the rest were chosen by tfm

    def to_dict(self) -> dict[str, Any]:
        given = {k: str(v) if isinstance(v, Path) else v for k, v in self.given.items()}
        return dataclasses.asdict(self) | {"given": given}

    @classmethod
    def of(cls, folder: Path, config: layout.RunConfig) -> "Record":
        if not config.training:
            raise TfmError(f"{folder} holds a model but no training. Use --from to fine-tune it.")
        try:
            stored = config.training
            return cls(
                _checked(Recipe, stored["recipe"]),
                _checked(Execution, stored["execution"]),
                _checked(DataSummary, stored["data"]),
                dict(stored["given"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            path = folder / layout.CONFIG
            raise TfmError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error


_POSITIVE = {"batch_tokens", "window", "short_context", "expected_steps", "steps", "seconds"}
_POSITIVE |= {"train_tokens", "train_bytes", "valid_tokens", "valid_bytes", "accumulate"}


def _checked(kind: Any, values: dict[str, Any]) -> Any:
    made = kind(**values)
    for name, hint in typing.get_type_hints(kind).items():
        value, origin = getattr(made, name), typing.get_origin(hint)
        if origin is typing.Literal:
            fits = value in typing.get_args(hint)
        elif type(value) in (int, float):
            typed = isinstance(value, hint) or isinstance(0.0, hint)
            fits = typed and (value > 0 if name in _POSITIVE else value >= 0) and value < math.inf
        else:
            fits = isinstance(value, dict if origin is dict else hint)
        if not fits:
            raise ValueError(f"{name} is {value!r:.60}")
    return made
