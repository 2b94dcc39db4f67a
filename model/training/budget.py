"""What a budget buys on a device, and what a model needs of it. All are estimates, for sizing."""

import math
from dataclasses import dataclass

from tfm.model.config import ModelConfig
from tfm.model.shapes import count_parameters

DEFAULT_SECONDS = 120.0


def operations_per_token(config: ModelConfig, window: int) -> float:
    """Multiplications and additions to train on one token: 2 a weight forward, and 4 backward."""
    attention = 12 * config.heads * config.head_width * window * _attention_layers(config)
    total = 6 * count_parameters(config) + attention / (
        2 if config.architecture == "decoder" else 1
    )
    return total / sides(config)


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

    def tokens(self, config: ModelConfig) -> float:
        """How many tokens this model would train on."""
        if self.seconds is None:
            return (self.steps or 0) * self.batch_tokens(config, 1)
        left = max(0.1, 0.92 * self.seconds - self.spent)
        return self.ranks * left / self._seconds_per_token(config)

    def reach(self) -> float:
        """How many tokens a small model would train on."""
        return self.tokens(ModelConfig(2048, 256, 128, 2, 2, ff_width=384))

    def batch_tokens(self, config: ModelConfig, window: int) -> int:
        """Longer runs gain from larger batches, and a GPU idles on small ones."""
        if self.fixed_batch:
            return self.fixed_batch
        least = {"cpu": 1024, "mps": 4096}.get(self.device, 16_384)
        if self.seconds is None:  # nothing measured may count, or a run could not be repeated
            wanted = max(2048.0, 64 * math.sqrt(self.steps or 1))
        else:
            wanted = 18 * self.tokens(config) ** (1 / 3)
            least *= self.ranks
            if config.width >= 512 and self.device == "cpu":  # each step takes seconds already
                least = 512
        return max(window, least, min(2**19, round(wanted / 1024) * 1024))

    def _seconds_per_token(self, config: ModelConfig) -> float:
        window = 32 if config.architecture == "encoder-decoder" else min(config.context, 128)
        products = operations_per_token(config, window) / self.speed
        if self.device != "cpu":
            # Narrow matrices leave most of a GPU idle, and launching each kernel takes time.
            busy = 0.4 * config.width / (config.width + 512)
            return max(products / busy, 1e-3 * (config.layers + 4) / 16_384)
        # Everything else takes a time that follows the number of activations.
        activations = 28 * config.width * _attention_layers(config) + 3 * config.vocab_size
        return 1.15 * products + 1e-9 * activations / sides(config) / self.threads**0.7


def fixed_bytes(config: ModelConfig, lora: bool) -> float:
    """Weights, gradients, the optimizer's state, the average, and copies made in passing."""
    return count_parameters(config) * (12 if lora else 26)


def bytes_per_token(config: ModelConfig, window: int, recomputing: bool) -> float:
    """The activations that the backward pass needs."""
    block = 4 * (18 * config.width + 3 * config.ff_width + config.heads * min(window, 512))
    layers = _attention_layers(config)
    kept = block + 4 * config.width * layers if recomputing else block * layers
    return kept + 14 * config.vocab_size


def _attention_layers(config: ModelConfig) -> int:
    return config.layers + (config.encoder_layers and config.encoder_layers + config.layers)


def sides(config: ModelConfig) -> int:
    """A token of a pair goes through only one of the two stacks."""
    return 2 if config.architecture == "encoder-decoder" else 1
