"""How a model is trained, and how that follows from the data, the budget and the device.

docs/training.md gives the rules in words, and docs/performance.md the evidence.
"""

import math
from dataclasses import dataclass
from typing import Any

from tfm.model.config import ModelConfig
from tfm.model.device import Precision
from tfm.model.training.budget import Budget
from tfm.model.training.settings import Settings, given
from tfm.model.training.sizing import Material, Task, by_doublings


@dataclass(frozen=True)
class Recipe:
    """What decides the weights that come out. It is stored in the run, and fixed from then on."""

    task: Task
    seed: int
    seconds: float | None
    steps: int | None
    batch_tokens: int
    window: int  # the length of a training example, at most the model's context
    short_context: int
    optimizer: str
    lr: float
    embedding_lr: float
    weight_decay: float
    schedule: str
    warmup: int
    clip: float
    label_smoothing: float
    split_tokens: float
    average: float
    lora: int
    start_from: str | None
    expected_steps: int  # an estimate, if the budget is a time

    def window_at(self, number: int, progress: float) -> int:
        """Short windows are cheaper and teach nearly as much, until the last part of the run.

        An occasional full one keeps the model able to use its whole context all along.
        """
        return self.window if progress >= 0.75 or number % 8 == 0 else self.short_context

    def splits_at(self, progress: float) -> float:
        """Splitting fades out, so that the model ends up fitted to text as it is really encoded."""
        return self.split_tokens * min(1.0, max(0.0, (0.9 - progress) / 0.3))


@dataclass(frozen=True)
class Execution:
    """How the recipe is carried out on one machine. A resumed run may do it differently."""

    device: str
    precision: Precision
    threads: int
    ranks: int = 1
    accumulate: int = 1
    compile: bool = False
    checkpoint_activations: bool = False
    fsdp: bool = False


def choose_recipe(
    material: Material, config: ModelConfig, budget: Budget, settings: Settings
) -> Recipe:
    run, chosen = settings.run, given(settings.learning)
    tuning = run.start_from is not None
    window = min(config.context, settings.model.context or (256 if tuning else config.context))
    window = window if material.task == "pairs" else min(window, material.tokens - 1)
    batch = chosen.get("batch_tokens") or budget.batch_tokens(config, window)
    steps = run.steps or max(1, round(budget.tokens(config) / batch))
    epochs = steps * batch / material.tokens
    new_text = material.task == "causal" and not tuning
    optimizer = chosen.get("optimizer", "adamw" if tuning else "muon")
    values: dict[str, Any] = {
        "batch_tokens": batch,
        "short_context": window if tuning or config.positions != "rotary" else max(64, window // 4),
        "optimizer": optimizer,
        "schedule": "linear",
        "warmup": max(1, min(steps // (40 if optimizer == "muon" else 10), 500)),
        "clip": 1.0,
        "label_smoothing": 0.1 if material.task == "pairs" else 0.0,
        "split_tokens": by_doublings(epochs, start=3, each=0.05, most=0.25) if new_text else 0.0,
        "average": 0.0 if tuning or steps < 500 else 0.1,
    } | chosen
    values.pop("accumulate", None)
    values["short_context"] = min(window, values["short_context"])
    values.setdefault("lr", _rate(values, config, steps, settings))
    values.setdefault("embedding_lr", values["lr"] / (3 if optimizer == "muon" else 1))
    if new_text and optimizer == "muon":
        values.setdefault("weight_decay", _weight_decay(values["lr"], steps, epochs))
    values.setdefault("weight_decay", 0.01 if tuning else 0.1)
    return Recipe(
        task=material.task,
        seed=run.seed or 0,
        seconds=budget.seconds,
        steps=run.steps,
        window=window,
        lora=run.lora or 0,
        start_from=run.start_from,
        expected_steps=steps,
        **values,
    )


def _weight_decay(rate: float, steps: int, epochs: float) -> float:
    """The more often a text is seen, the sooner the weights must forget its particulars."""
    per_step = min(0.03, 0.22 * epochs**1.5 / steps)
    return round(max(0.1, per_step / rate), 2) if rate else 0.1


def _rate(values: dict[str, Any], config: ModelConfig, steps: int, settings: Settings) -> float:
    muon = values["optimizer"] == "muon"
    if values["schedule"] == "inverse-root" and not muon:  # the 2017 paper's equation 3
        return (config.width * max(1, values["warmup"])) ** -0.5
    if settings.run.start_from is not None:  # gentle, so that what it knows is not washed out
        rate = (1e-3 if settings.run.lora else 1e-4) * math.sqrt(768 / config.width)
        return float(f"{rate * (10 if muon else 1):.2g}")
    rate = 0.03 * min(1.5, (500 / steps) ** 0.3) if muon else 0.4 / config.width
    return float(f"{rate * (0.3 if config.norm_position == 'post' else 1):.2g}")
