"""What every view is computed from, and what it gives.

A view is a function `compute(given: ViewInput, settings) -> result`, and a drawing of that result.
cli/views/table.py lists them all.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch

from tfm.model.config import ModelConfig
from tfm.model.inspection.forward import PromptBatch, frozen_with_kernels
from tfm.model.inspection.prompt import PLAIN_TEXT, Prompt, read_prompt
from tfm.model.inspection.rows import Row
from tfm.model.inspection.settings import TextOrChat, TextSettings, ViewSettings
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError, did_you_mean
from tfm.tokenizer.common.notices import Notify, ignore

SAMPLE = "The grass was tall and it needed cutting, but the mower was old and it would not start."

T = TypeVar("T")
Settings = TypeVar("Settings", bound=ViewSettings)
Progress = Callable[[str, int, int], None]  # what is being done, steps done, steps in all


def no_progress(doing: str, done: int, total: int) -> None:
    """The `Progress` of a caller that does not watch."""


@dataclass(eq=False)
class ViewInput:
    """A model and what it reads. Results are kept here, so that none is computed twice."""

    model: Model
    text: TextOrChat | None = None
    text_settings: TextSettings = PLAIN_TEXT
    rows: Sequence[Row] = ()  # a file's prompts
    seed: int = 0
    notify: Notify = ignore
    progress: Progress = no_progress
    results: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self.results:
            # Some views turn gradients on, which a caller's inference mode would forbid.
            with torch.inference_mode(False), torch.no_grad():
                self.results[key] = compute()
        return self.results[key]

    def compute(self, view: "Callable[[ViewInput, Settings], T]", settings: Settings) -> T:
        return self.once((view, repr(settings)), lambda: view(self, settings))

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    @property
    def fast_model(self) -> Model:
        """For views that take many passes, or gradients."""
        return self.once("fast model", lambda: frozen_with_kernels(self.model))

    @property
    def prompt(self) -> Prompt:
        """The whole text or, without one, a sample sentence."""
        text, notify = (SAMPLE, ignore) if self.text is None else (self.text, self.notify)
        return self.once(
            "prompt", lambda: read_prompt(self.model, text, self.text_settings, notify)
        )

    @property
    def batch(self) -> PromptBatch:
        return PromptBatch.of(self.model, [self.prompt])

    def counted(self, doing: str, items: Sequence[T]) -> Iterator[T]:
        """The items, with progress reported if there are several."""
        for done, item in enumerate(items):
            if len(items) > 1:
                self.progress(doing, done, len(items))
            yield item

    def with_model(self, model: Model) -> "ViewInput":
        """The same tokens, read by another snapshot of the same run."""
        return dataclasses.replace(self, model=model, results={"prompt": self.prompt})


class Result(Protocol):
    def data(self) -> dict[str, Any]:
        """The keys that the view adds to --json."""


class Computable(Protocol):
    """The half of a view that needs no drawing."""

    @property
    def compute(self) -> Callable[[ViewInput, Any], Result]: ...

    @property
    def reads_prompts(self) -> bool:
        """False if the view has no TEXT, and reads --input in its own way."""


Views = Mapping[str, Computable]


def find_view(views: Mapping[str, T], name: str) -> T:
    if name not in views:
        raise UsageError(f"There is no view '{name[:40]}'. {did_you_mean(name[:40], list(views))}")
    return views[name]


def merged(*parts: dict[str, Any]) -> dict[str, Any]:
    """Several results' keys in one object. Each may have its own entries under "spread"."""
    spread = {key: x for part in parts for key, x in part.get("spread", {}).items()}
    data = {key: x for part in parts for key, x in part.items() if key != "spread"}
    return data | {"spread": spread} if spread else data
