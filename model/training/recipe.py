"""How tfm chooses the hyperparameters that the user leaves open.

docs/training.md gives the rules in words, and docs/performance.md the evidence.
"""

import math
from collections.abc import Callable
from typing import Any

from tfm.model.config import ModelConfig
from tfm.model.storage.record import Recipe
from tfm.model.training.scaling import Budget, DataSize
from tfm.model.training.settings import Settings, given


def choose_recipe(
    data: DataSize,
    config: ModelConfig,
    budget: Budget,
    settings: Settings,
    batch_tokens: Callable[[Recipe], int] = lambda usual: usual.batch_tokens,
    defaults: Callable[[Recipe], dict[str, Any]] = lambda usual: {},
) -> Recipe:
    """The user's settings outrank the objective's choices, which outrank the usual rules."""
    chosen = given(settings.learning)
    chosen.pop("accumulate", None)  # it belongs to the execution, not to the recipe
    usual = _recipe(data, config, budget, settings, chosen)
    # The batch is settled first, because the number of steps and the rate follow from it.
    batch = {"batch_tokens": batch_tokens(usual)}
    usual = _recipe(data, config, budget, settings, batch | chosen)
    return _recipe(data, config, budget, settings, batch | defaults(usual) | chosen)


def _recipe(
    data: DataSize, config: ModelConfig, budget: Budget, settings: Settings, chosen: dict[str, Any]
) -> Recipe:
    run, tuning = settings.run, settings.run.start_from is not None
    # A pretrained model's whole context would make a single step take minutes on a CPU.
    window = min(config.context, settings.model.context or (256 if tuning else config.context))
    padded = bool(data.longest) and config.architecture != "encoder-decoder"
    if padded:
        window = data.longest
    elif not data.longest:
        window = min(window, data.tokens - 1)
    batch = chosen.get("batch_tokens", budget.batch_tokens(config, window))
    steps = chosen.get("expected_steps", max(1, round(budget.tokens(config) / batch)))
    steps = run.steps or steps
    optimizer = chosen.get("optimizer", "adamw" if tuning else "muon")
    # Only RoPE carries what it learns in short windows over to later positions.
    whole_windows = tuning or padded or config.positions != "rotary"
    values: dict[str, Any] = {
        "window": window,
        "padded": padded,
        "batch_tokens": batch,
        "short_context": window if whole_windows else max(64, window // 4),
        "optimizer": optimizer,
        "schedule": "linear",
        # Muon's steps have a fixed size from the start. Adam must first measure the gradients.
        "warmup": max(1, min(steps // (40 if optimizer == "muon" else 10), 500)),
        "clip": 1.0,
        "label_smoothing": 0.0,
        "split_tokens": 0.0,
        "sampled_softmax": bool(budget.sampled_softmax),
        "average": 0.0 if tuning or steps < 500 else 0.1,  # a short run is still improving
    }
    values |= chosen | {"expected_steps": steps}
    values["short_context"] = min(values["window"], values["short_context"])
    values.setdefault("lr", _rate(values, config, steps, settings))
    values.setdefault("embedding_lr", values["lr"] / (3 if optimizer == "muon" else 1))
    if config.architecture == "decoder" and not tuning and optimizer == "muon":
        epochs = steps * batch / data.tokens
        values.setdefault("weight_decay", _weight_decay(values["lr"], steps, epochs))
    values.setdefault("weight_decay", 0.01 if tuning else 0.1)
    return Recipe(
        seed=run.seed or 0,
        seconds=budget.seconds,
        steps=run.steps,
        lora=run.lora or 0,
        start_from=run.start_from,
        **values,
    )


def _weight_decay(rate: float, steps: int, epochs: float) -> float:
    """The more often a text is seen, the sooner the weights must forget its particulars.

    Decay forgets over about 1 / `per_step` steps: 4.5 times the run for one epoch, and a seventh
    of it for ten. The constants were tuned on validation text.
    """
    per_step = min(0.03, 0.22 * epochs**1.5 / steps)
    return round(max(0.1, per_step / rate), 2) if rate else 0.1


def _rate(values: dict[str, Any], config: ModelConfig, steps: int, settings: Settings) -> float:
    muon = values["optimizer"] == "muon"
    if values["schedule"] == "inverse-root" and not muon:  # the 2017 paper's equation 3
        return (config.width * max(1, values["warmup"])) ** -0.5
    if settings.run.start_from is not None:  # gentle, so that what it knows is not washed out
        rate = (1e-3 if settings.run.lora else 1e-4) * math.sqrt(768 / config.width)
        return float(f"{rate * (10 if muon else 1):.2g}")
    # Tuned on runs of 500 steps; longer ones like a lower rate. Post-norm diverges sooner.
    rate = 0.03 * min(1.5, (500 / steps) ** 0.3) if muon else 0.4 / config.width
    return float(f"{rate * (0.3 if config.norm_position == 'post' else 1):.2g}")
