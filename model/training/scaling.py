"""How large a tokenizer, a model and a batch to use, for this much data and this budget.

Time and memory are estimates. The constants were fitted to runs of a few minutes on a CPU, and
those for GPUs are rules of thumb. docs/training.md gives the rules in words.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from tfm.model.config import Architecture, ModelConfig
from tfm.model.device import Precision
from tfm.model.objectives.objective import Objective, by_doublings
from tfm.model.shapes import count_parameters
from tfm.model.training.settings import Settings, given
from tfm.tokenizer.common.errors import TfmError, UsageError

# (width, layers) from small to large. Few, wide layers make the best use of a small budget.
SIZES = (
    *((64, 2), (96, 2), (128, 2), (128, 3), (192, 3), (192, 4), (256, 4), (384, 6)),
    *((512, 8), (768, 12), (1024, 16), (1536, 24)),
)
SAMPLED_LOGITS = 750  # for each target, in a sampled softmax over a usual batch
MOST_FLOPS_A_CORE = 3e11  # AMX does far more, but not on a small model's shapes


@dataclass(frozen=True)
class DataSize:
    """How much there is to learn from."""

    architecture: Architecture  # of the model that learns it
    vocab_size: int
    tokens: int
    longest: int = 0  # the most tokens in an example, or in a side of a pair; 0 for running text
    context: int = 0  # that the examples need, if there are any


def operations_per_token(config: ModelConfig, window: int) -> float:
    """Multiplications and additions to train on one token: 2 a weight forward, and 4 backward."""
    attention = 12.0 * config.heads * config.head_width * window * _attention_layers(config)
    if config.architecture == "decoder":
        attention /= 2  # the causal mask hides half of the scores
    return (6 * count_parameters(config) + attention) / _stacks(config)


@dataclass(frozen=True)
class Budget:
    seconds: float | None
    steps: int | None
    device: str = "cpu"  # its type
    speed: float = 0.0  # of matrix products, in operations a second; measured for a timed run
    threads: int = 1
    ranks: int = 1
    spent: float = 0.0  # seconds gone before the first step
    fixed_batch: int | None = None
    precision: Precision = "float32"
    sampled_softmax: bool | None = False  # None leaves it to `with_softmax_for`

    def with_softmax_for(
        self, objective: type[Objective], text_size: int, vocab_size: float = math.inf
    ) -> "Budget":
        """A sampled softmax buys more passes over the text, and beyond about 32 they gain little.

        In a small vocabulary it saves nothing, because most tokens would be candidates anyway.
        """
        if self.sampled_softmax is not None:
            return self
        passes = self.small_model_characters() / max(1, text_size)
        helps = passes < 32 and vocab_size > 2 * SAMPLED_LOGITS
        is_sampled = helps and "sampled_softmax" in objective.flags
        return dataclasses.replace(self, sampled_softmax=is_sampled)

    def tokens(self, config: ModelConfig) -> float:
        """How many tokens this model would train on."""
        if self.seconds is None:
            return (self.steps or 0) * self.batch_tokens(config, 1)
        # Validating and saving take about 8% of the time.
        left = max(0.1, 0.92 * self.seconds - self.spent)
        return self.ranks * left / self._seconds_per_token(config)

    def small_model_characters(self) -> float:
        """How much text a small model would train on, at 4 characters a token: a yardstick."""
        return 4 * self.tokens(ModelConfig(2048, 256, 128, 2, 2, ff_width=384))

    def batch_tokens(self, config: ModelConfig, window: int) -> int:
        """Longer runs gain from larger batches, and a GPU idles on small ones."""
        if self.fixed_batch:
            return self.fixed_batch
        least = {"cpu": 1024, "mps": 4096}.get(self.device, 16_384)
        if self.seconds is None:  # nothing measured may count, or a run could not be repeated
            wanted = max(2048.0, 64 * math.sqrt(self.steps or 1))
        else:  # 8 million tokens get batches of about 3,600
            wanted = 18 * self.tokens(config) ** (1 / 3)
            least *= self.ranks
            if config.width >= 512 and self.device == "cpu":  # each step takes seconds already
                least = 512
        return max(window, least, min(2**19, round(wanted / 1024) * 1024))

    def _seconds_per_token(self, config: ModelConfig) -> float:
        window = 32 if config.architecture == "encoder-decoder" else min(config.context, 128)
        if self.sampled_softmax is not False and config.vocab_size > SAMPLED_LOGITS:
            config = dataclasses.replace(config, vocab_size=SAMPLED_LOGITS)
        operations = operations_per_token(config, window)
        if self.device != "cpu":
            # Narrow matrices leave most of a GPU idle, and launching each kernel takes time.
            busy = 0.4 * config.width / (config.width + 512)
            return max(operations / self.speed / busy, 1e-3 * (config.layers + 4) / 16_384)
        # Norms, softmax and the like take a nanosecond or two for each number that they touch.
        # They are limited by memory, so more threads help them less, and smaller numbers more.
        each = 2.5e-9 if self.precision == "float32" else 1e-9
        products = operations / min(self.speed, MOST_FLOPS_A_CORE * self.threads)
        activations = 28 * config.width * _attention_layers(config) + 3 * config.vocab_size
        return 1.15 * products + each * activations / _stacks(config) / self.threads**0.7


def choose_vocab_size(characters: int, budget: Budget) -> int:
    """More tokens cover more text a step, but each must be met often enough to be learned."""
    seen = min(characters, budget.small_model_characters())
    wanted = 2 * math.sqrt(seen + 1)
    if budget.sampled_softmax:  # more tokens then cost little, until updating their table is slow
        wanted = max(wanted, min(2 * wanted, 4096))
    return 2 ** min(15, max(9, round(math.log2(wanted))))


def choose_model(data: DataSize, budget: Budget, settings: Settings) -> ModelConfig:
    """The largest model that the budget can train and the data can fill, with any changes."""
    chosen = SIZES[0]
    for shape in SIZES[1:]:
        if shape == ((128, 2) if budget.sampled_softmax else (96, 2)):
            continue  # with this softmax, it is no better than its neighbours
        config = _model(shape, data, budget, {})
        size = count_parameters(config) - config.vocab_size * config.width
        starved = budget.tokens(config) / _stacks(config) < size * _tokens_per_parameter(size)
        memorises = size > 200_000 + 12 * data.tokens  # even with dropout and weight decay
        if starved or memorises:
            break
        chosen = shape
    changes = given(settings.model)
    changes.pop("vocab_size", None)  # the tokenizer has the last word on that
    try:
        config = _model(chosen, data, budget, changes)
    except TfmError as error:
        raise UsageError(str(error)) from error
    dropout = _dropout(data.architecture, budget.tokens(config) / data.tokens)
    return dataclasses.replace(config, dropout=changes.get("dropout", dropout))


def fixed_bytes(config: ModelConfig, lora: bool) -> float:
    """4 bytes each for a weight, its gradient, its average, two optimizer states and copies.

    With LoRA there are only the frozen weight, and the copies that are made for saving.
    """
    return count_parameters(config) * (12 if lora else 26)


def bytes_per_token(config: ModelConfig, window: int, recomputing: bool) -> float:
    """The activations that the backward pass needs, and the logits with their gradients."""
    block = 4 * (18 * config.width + 3 * config.ff_width + config.heads * min(window, 512))
    layers = _attention_layers(config)
    kept = block + 4 * config.width * layers if recomputing else block * layers
    return kept + 14 * config.vocab_size


def _model(
    shape: tuple[int, int], data: DataSize, budget: Budget, changes: dict[str, Any]
) -> ModelConfig:
    # Heads are 64 wide from this model width, and 32 below it. It was tuned for each softmax.
    wide_heads_from: float = 192 if budget.sampled_softmax else 128
    if data.architecture == "encoder-decoder":
        wide_heads_from = math.inf
    width, heads = _width_and_heads(shape[0], wide_heads_from, changes)
    layers = changes.get("layers", shape[1])
    values: dict[str, Any] = {
        "architecture": data.architecture,
        "vocab_size": data.vocab_size,
        "context": _context(data, width),
        "width": width,
        "heads": heads,
        "ff_width": 3 * width,  # narrower than the usual 4, for more steps in the same time
        "layers": layers,
        "encoder_layers": layers if data.architecture == "encoder-decoder" else 0,
        "qkv_bias": changes.get("bias", False),
        # Token vectors must stand out beside sine waves; otherwise a smaller scale learns sooner.
        "embedding_scale": math.sqrt(width) if changes.get("positions") == "sinusoidal" else 4.0,
    }
    return ModelConfig(**values | changes)


def _width_and_heads(
    width: int, wide_heads_from: float, changes: dict[str, Any]
) -> tuple[int, int]:
    """Whichever of the two the user left open is fitted to the other."""
    width, group = changes.get("width", width), changes.get("kv_heads", 1)
    head_width = 64 if width >= wide_heads_from else 32
    wanted = max(group, width // head_width)
    if "width" in changes:
        fitting = (n for n in range(wanted, 0, -1) if width % (2 * n) == 0 and n % group == 0)
        return width, changes.get("heads") or next(fitting, group)
    heads = changes.get("heads", wanted // group * group)
    return math.ceil(width / (2 * heads)) * 2 * heads, heads


def _context(data: DataSize, width: int) -> int:
    if data.context:
        return data.context
    if data.architecture == "encoder":
        return min(128 if width < 256 else 256, data.tokens - 1)
    wanted = 128 if width < 128 else 256 if width < 384 else 512 if width < 768 else 1024
    return min(wanted, max(16, data.tokens // 8))


def _tokens_per_parameter(size: int) -> float:
    """Large models are best at about 20 (Hoffmann et al. 2022). Tiny ones are slow for their size,
    so they get fewer.
    """
    return min(20.0, 5 * math.sqrt(size / 1e6))


def _dropout(architecture: Architecture, epochs: float) -> float:
    if architecture == "encoder-decoder":
        return by_doublings(epochs, start=4, each=0.05, most=0.3)
    # Text gets weight decay and split tokens first, and an encoder's blanks are new every time.
    return by_doublings(epochs, start=32 if architecture == "decoder" else 128, each=0.04, most=0.2)


def _attention_layers(config: ModelConfig) -> int:
    cross_attention = config.layers if config.encoder_layers else 0
    return config.layers + config.encoder_layers + cross_attention


def _stacks(config: ModelConfig) -> int:
    """A token of a pair goes through only one of the two stacks."""
    return 2 if config.architecture == "encoder-decoder" else 1
