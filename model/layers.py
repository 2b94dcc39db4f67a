"""The block that every Transformer repeats: attention moves information between tokens, then a
feed-forward network works on each token alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.attention import MultiHeadAttention
from tfm.model.cache import KVCache
from tfm.model.config import Activation, ModelConfig
from tfm.model.masks import Mask
from tfm.model.positions import Rotation
from tfm.model.probe import Kind, Probe, unprobed

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu-tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def make_norm(config: ModelConfig) -> nn.Module:
    """Both norms bring a vector to a standard length. Layer norm also centres it first."""
    kind = nn.RMSNorm if config.norm == "rms" else nn.LayerNorm
    return kind(config.width, eps=config.norm_eps)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.activation]
        self.up = nn.Linear(config.width, config.ff_width, bias=config.bias)
        self.gate = nn.Linear(config.width, config.ff_width, config.bias) if config.gated else None
        self.down = nn.Linear(config.ff_width, config.width, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


@dataclass
class Surroundings:
    """What all the blocks of a stack share during one forward pass."""

    mask: Mask
    rotation: Rotation | None = None
    memory: Tensor | None = None  # the encoder's output, for cross-attention
    memory_mask: Mask | None = None
    cache: KVCache | None = None
    probe: Probe = unprobed


class Block(nn.Module):
    def __init__(self, config: ModelConfig, kind: Kind, layer: int) -> None:
        super().__init__()
        self.kind: Kind = kind
        self.layer = layer
        self.pre_norm = config.norm_position == "pre"
        self.attention_norm = make_norm(config)
        self.attention = MultiHeadAttention(config)
        if kind == "decoder" and config.architecture == "encoder-decoder":
            self.cross_attention_norm = make_norm(config)
            self.cross_attention = MultiHeadAttention(config)
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, around: Surroundings) -> Tensor:
        """(batch, tokens, width) → the same shape"""
        cache, tap = around.cache, around.probe(self.kind, self.layer)
        attention = partial(
            self.attention,
            mask=around.mask,
            rotation=around.rotation,
            cache=cache and cache.own[self.layer],
            tap=tap,
        )
        x = self._residual(x, attention, self.attention_norm)
        if around.memory is not None:
            cross_attention = partial(
                self.cross_attention,
                mask=around.memory_mask,
                memory=around.memory,
                cache=cache and cache.cross[self.layer],
                tap=around.probe("cross", self.layer),
            )
            x = self._residual(x, cross_attention, self.cross_attention_norm)
        x = self._residual(x, self.feed_forward, self.feed_forward_norm)
        return tap("block_output", x) if tap else x

    def _residual(self, x: Tensor, sublayer: Callable[[Tensor], Tensor], norm: nn.Module) -> Tensor:
        """A sub-layer only adds to `x`, so gradients have a direct path through a deep stack."""
        if self.pre_norm:
            return x + self.dropout(sublayer(norm(x)))
        return norm(x + self.dropout(sublayer(x)))  # the 2017 paper and BERT
