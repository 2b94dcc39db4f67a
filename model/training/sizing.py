"""How large a tokenizer and a model to make, for this much data and this budget."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from tfm.model.config import Architecture, ModelConfig
from tfm.model.shapes import count_parameters
from tfm.model.training.budget import Budget, sides
from tfm.model.training.settings import Settings, given
from tfm.tokenizer.common.errors import TfmError, UsageError

Task = Literal["causal", "masked", "pairs"]
ARCHITECTURES: dict[Task, Architecture] = {
    "causal": "decoder",
    "masked": "encoder",
    "pairs": "encoder-decoder",
}

# (width, layers) from small to large. Few, wide layers make the best use of a small budget.
LADDER = (
    *((64, 2), (128, 2), (128, 3), (192, 3), (192, 4), (256, 4), (384, 6)),
    *((512, 8), (768, 12), (1024, 16), (1536, 24)),
)


@dataclass(frozen=True)
class Material:
    """What there is to learn from."""

    task: Task
    vocab_size: int
    tokens: int
    longest: int = 0  # the most tokens on one side of a pair


def choose_vocab_size(characters: int, budget: Budget) -> int:
    """More tokens cover more text a step, but each must be met often enough to be learned."""
    seen = min(characters, 4 * budget.reach())
    return 2 ** min(15, max(9, round(math.log2(2 * math.sqrt(seen + 1)))))


def choose_model(material: Material, budget: Budget, settings: Settings) -> ModelConfig:
    """The largest model that the budget can train and the data can fill, with any changes."""
    chosen = LADDER[0]
    for rung in LADDER[1:]:
        config = _model(rung, material, {})
        size = count_parameters(config) - config.vocab_size * config.width
        starved = budget.tokens(config) / sides(config) < size * _tokens_per_parameter(size)
        if starved or size > 200_000 + 12 * material.tokens:
            break
        chosen = rung
    changes = given(settings.model)
    changes.pop("vocab_size", None)  # the tokenizer has the last word on that
    try:
        config = _model(chosen, material, changes)
    except TfmError as error:
        raise UsageError(str(error)) from error
    dropout = _dropout(material.task, budget.tokens(config) / material.tokens)
    return dataclasses.replace(config, dropout=changes.get("dropout", dropout))


def by_doublings(epochs: float, start: float, each: float, most: float) -> float:
    """Nothing up to `start` passes over the data, then more for `each` doubling of them.

    >>> by_doublings(16, start=4, each=0.05, most=0.3)
    0.1
    """
    return round(min(most, each * math.log2(max(1.0, epochs / start))), 2)


def _model(rung: tuple[int, int], material: Material, changes: dict[str, Any]) -> ModelConfig:
    width, heads = _width_and_heads(rung[0], material.task, changes)
    layers = changes.get("layers", rung[1])
    values: dict[str, Any] = {
        "architecture": ARCHITECTURES[material.task],
        "vocab_size": material.vocab_size,
        "context": _context(material, width),
        "width": width,
        "heads": heads,
        "ff_width": 3 * width,
        "layers": layers,
        "encoder_layers": layers if material.task == "pairs" else 0,
        "qkv_bias": changes.get("bias", False),
        # Token vectors must stand out beside sine waves; otherwise a smaller scale learns sooner.
        "embedding_scale": math.sqrt(width) if changes.get("positions") == "sinusoidal" else 4.0,
    }
    return ModelConfig(**values | changes)


def _width_and_heads(width: int, task: Task, changes: dict[str, Any]) -> tuple[int, int]:
    """Whichever of the two the user left open is fitted to the other."""
    width, group = changes.get("width", width), changes.get("kv_heads", 1)
    wanted = max(group, width // (64 if width >= 128 and task != "pairs" else 32))
    if "width" in changes:
        fitting = (n for n in range(wanted, 0, -1) if width % (2 * n) == 0 and n % group == 0)
        return width, changes.get("heads") or next(fitting, group)
    heads = changes.get("heads", wanted // group * group)
    return math.ceil(width / (2 * heads)) * 2 * heads, heads


def _context(material: Material, width: int) -> int:
    if material.task == "pairs":  # room for sentences longer than any in the data
        return max(128, 2 ** math.ceil(math.log2(material.longest)))
    if material.task == "masked":
        return min(128 if width < 256 else 256, material.tokens - 1)
    wanted = 128 if width < 128 else 256 if width < 384 else 512 if width < 768 else 1024
    return min(wanted, max(16, material.tokens // 8))


def _tokens_per_parameter(size: int) -> float:
    """Large models are best at about 20. Tiny ones are slow for their size, so they get fewer."""
    return min(20.0, 5 * math.sqrt(size / 1e6))


def _dropout(task: Task, epochs: float) -> float:
    if task == "pairs":
        return by_doublings(epochs, start=4, each=0.05, most=0.3)
    # Text has better remedies to use first (see `recipe`), and blanks are new every time.
    return by_doublings(epochs, start=32 if task == "causal" else 128, each=0.04, most=0.2)
