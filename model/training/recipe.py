"""Every choice that shapes a run, and how each follows from the data, the budget and the device.

docs/training.md gives the rules in words, and docs/performance.md the evidence.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from tfm.model.config import ModelConfig
from tfm.model.device import Precision
from tfm.model.shapes import count_parameters
from tfm.model.training.budget import Budget, sides
from tfm.model.training.settings import Settings, given
from tfm.tokenizer.errors import TfmError, UsageError

Task = Literal["causal", "masked", "pairs"]

# (width, layers) from small to large. Few, wide layers make the best use of a small budget.
LADDER = (
    *((64, 2), (128, 2), (128, 3), (192, 3), (192, 4), (256, 4), (384, 6)),
    *((512, 8), (768, 12), (1024, 16), (1536, 24)),
)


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
    token_noise: float
    average: float
    lora: int
    start_from: str | None
    expected_steps: int  # an estimate, if the budget is a time

    def window_at(self, number: int, progress: float) -> int:
        """Short windows are cheaper and teach nearly as much, until the last part of the run.

        An occasional full one keeps the model able to use its whole context all along.
        """
        return self.window if progress >= 0.75 or number % 8 == 0 else self.short_context

    def noise_at(self, progress: float) -> float:
        """The noise fades out, so that the model ends up fitted to clean text."""
        return self.token_noise * min(1.0, (1 - progress) / 0.3)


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


@dataclass(frozen=True)
class Material:
    """What there is to learn from."""

    task: Task
    vocab_size: int
    tokens: int
    longest: int = 0  # the most tokens on one side of a pair


def choose_vocab_size(text_bytes: int, budget: Budget) -> int:
    """More tokens cover more text a step, but each must be met often enough to be learned."""
    seen = min(text_bytes, 4 * budget.reach())
    return 2 ** min(15, max(9, round(math.log2(2 * math.sqrt(seen + 1)))))


def choose_model(material: Material, budget: Budget, settings: Settings) -> ModelConfig:
    """The largest model that the budget can train and the data can fill, with any changes."""
    chosen = _rung(LADDER[0], material, budget, {})
    for rung in LADDER[1:]:
        config = _rung(rung, material, budget, {})
        size, tokens = _block_parameters(config), budget.tokens(config) / sides(config)
        if tokens < size * _tokens_per_parameter(size) or size > 2e5 + 12 * material.tokens:
            break
        chosen = config
    changes = given(settings.model)
    changes.pop("vocab_size", None)
    if "bias" in changes:
        changes["qkv_bias"] = changes["bias"]
    try:
        config = _rung((chosen.width, chosen.layers), material, budget, changes)
    except TfmError as error:
        raise UsageError(str(error)) from error
    if "dropout" in changes:
        return config
    return dataclasses.replace(config, dropout=_dropout(material, budget.tokens(config)))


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
    optimizer = chosen.get("optimizer", "adamw" if tuning else "muon")
    values: dict[str, Any] = {
        "batch_tokens": batch,
        "short_context": window if tuning or config.positions != "rotary" else max(64, window // 4),
        "optimizer": optimizer,
        "schedule": "linear",
        "warmup": max(1, min(steps // (40 if optimizer == "muon" else 10), 500)),
        "clip": 1.0,
        "label_smoothing": 0.1 if material.task == "pairs" else 0.0,
        "token_noise": _noise(epochs) if material.task == "causal" and not tuning else 0.0,
        "average": 0.0 if tuning or steps < 500 else 0.1,
        "weight_decay": 0.01 if tuning else 0.1,
    } | chosen
    values.pop("accumulate", None)
    values["short_context"] = min(window, values["short_context"])
    values.setdefault("lr", _rate(values, config, steps, settings))
    values.setdefault("embedding_lr", values["lr"] / (3 if optimizer == "muon" else 1))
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


def _rung(
    rung: tuple[int, int], material: Material, budget: Budget, changes: dict[str, Any]
) -> ModelConfig:
    width = changes.get("width", rung[0])
    pairs = material.task == "pairs"
    head_width = 64 if width >= 128 and not pairs else 32
    heads = next(
        n for n in range(max(1, width // head_width), 0, -1) if width % (2 * n) == 0 or n == 1
    )
    values: dict[str, Any] = {
        "vocab_size": material.vocab_size,
        "context": _context(material, budget, width),
        "width": width,
        "layers": rung[1],
        "heads": heads,
        "ff_width": 3 * width,
        "architecture": {"causal": "decoder", "masked": "encoder", "pairs": "encoder-decoder"}[
            material.task
        ],
        "encoder_layers": changes.get("layers", rung[1]) if pairs else 0,
    } | changes
    # Token vectors must stand out beside sine waves; otherwise a smaller scale learns sooner.
    scale = math.sqrt(width) if values.get("positions") == "sinusoidal" else 4.0
    return ModelConfig(**values, embedding_scale=scale)


def _context(material: Material, budget: Budget, width: int) -> int:
    if material.task == "pairs":  # room for sentences longer than any in the data
        return max(128, 2 ** math.ceil(math.log2(material.longest)))
    if material.task == "masked":
        return min(128 if width < 256 else 256, material.tokens - 1)
    wanted = 128 if width < 128 else 256 if width < 384 else 512 if width < 768 else 1024
    return max(2, min(wanted, max(material.tokens // 8, min(16, material.tokens - 1))))


def _block_parameters(config: ModelConfig) -> int:
    return count_parameters(config) - config.vocab_size * config.width


def _tokens_per_parameter(size: int) -> float:
    """Large models are best at about 20. Tiny ones are slow for their size, so they get fewer."""
    return min(20.0, 5 * math.sqrt(size / 1e6))


def _dropout(material: Material, tokens: float) -> float:
    epochs = tokens / material.tokens
    if material.task == "pairs":
        return _by_doublings(epochs, start=4, each=0.05, most=0.3)
    if material.task == "masked":  # its blanks are new every time
        epochs /= 8
    return _by_doublings(epochs, start=16, each=0.04, most=0.2)


def _by_doublings(epochs: float, start: float, each: float, most: float) -> float:
    """Nothing up to `start` passes over the data, then more for `each` doubling of them."""
    return round(min(most, each * math.log2(max(1.0, epochs / start))), 2)


def _noise(epochs: float) -> float:
    return round(min(0.15, max(0.0, 0.04 * math.log2(epochs / 3 + 1e-9))), 2)


def _rate(values: dict[str, Any], config: ModelConfig, steps: int, settings: Settings) -> float:
    muon = values["optimizer"] == "muon"
    if values["schedule"] == "inverse-root" and not muon:  # the 2017 paper's equation 3
        return (config.width * max(1, values["warmup"])) ** -0.5
    if settings.run.start_from is not None:  # gentle, so that what it knows is not washed out
        rate = (1e-3 if settings.run.lora else 1e-4) * math.sqrt(768 / config.width)
        return float(f"{rate * (10 if muon else 1):.2g}")
    rate = 0.03 * min(1.5, (500 / steps) ** 0.3) if muon else 0.4 / config.width
    return float(f"{rate * (0.3 if config.norm_position == 'post' else 1):.2g}")
