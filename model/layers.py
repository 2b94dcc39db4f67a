"""The block that every Transformer repeats: attention moves information between tokens, then a
feed-forward network works on each token alone.

Each token has one vector that runs through all the blocks, called the residual stream. A sub-layer
reads from the stream and adds its result to it, so gradients have a direct path to every layer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.attention import MultiHeadAttention
from tfm.model.cache import KVCache
from tfm.model.config import Activation, ModelConfig
from tfm.model.dropout import Dropout
from tfm.model.hooks import NO_HOOKS, HookPoints
from tfm.model.masks import Mask
from tfm.model.norms import make_norm
from tfm.model.positions import Angles
from tfm.tokenizer.common.replaceable import replaceable

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu-tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


@replaceable
def feed_forward(x: Tensor, up: Callable, activation: Callable, down: Callable) -> Tensor:
    """The MLP: widen each token's vector, apply a non-linear function, and narrow it again."""
    return down(activation(up(x)))


@replaceable
def residual_block(x: Tensor, norm: Callable, sublayer: Callable) -> Tensor:
    """The sub-layer reads a normalised copy of the stream, and adds its result to the stream."""
    return x + sublayer(norm(x))


class FeedForward(nn.Module):
    """Holds the layers of `feed_forward`. The values between them are called its neurons."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.activation = ACTIVATIONS[config.activation]
        self.up = nn.Linear(config.width, config.ff_width, bias=config.bias)
        self.gate = nn.Linear(config.width, config.ff_width, config.bias) if config.gated else None
        self.down = nn.Linear(config.ff_width, config.width, bias=config.bias)

    def forward(self, x: Tensor, hook: HookPoints = NO_HOOKS) -> Tensor:
        def down(neurons: Tensor) -> Tensor:
            return self.down(hook("neurons", neurons))

        if (gate := self.gate) is None:
            return feed_forward(x, self.up, self.activation, down)

        def gated_up(x: Tensor) -> Tensor:
            """As in SwiGLU: one projection decides how much of the other passes."""
            return self.activation(gate(x)) * self.up(x)

        return feed_forward(x, gated_up, lambda neurons: neurons, down)  # already activated


@dataclass
class BlockInputs:
    """What every block of a stack is given beside the residual stream, in one forward pass."""

    mask: Mask
    angles: Angles | None = None  # for RoPE
    memory: Tensor | None = None  # the encoder's output, for cross-attention
    memory_mask: Mask | None = None
    cache: KVCache | None = None
    hook: HookPoints = NO_HOOKS
    last: int | None = None  # the stack's result is wanted for only so many of the last tokens


class Block(nn.Module):
    """Attention, then cross-attention in a translator's decoder, then the feed-forward network."""

    def __init__(self, config: ModelConfig, layer: int, cross_attends: bool) -> None:
        super().__init__()
        self.layer = layer
        self.pre_norm = config.norm_position == "pre"
        self.parallel = config.parallel_blocks
        self.attention_norm = make_norm(config)
        self.attention = MultiHeadAttention(config)
        if cross_attends:
            self.cross_attention_norm = make_norm(config)
            self.cross_attention = MultiHeadAttention(config)
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = FeedForward(config)
        self.dropout = Dropout(config.dropout)

    def forward(self, residual: Tensor, inputs: BlockInputs) -> Tensor:
        """The residual stream (batch, tokens, width), with this block's additions."""
        cache, block_hook = inputs.cache, inputs.hook.within(self.layer)
        residual = block_input = block_hook("resid_pre", residual)

        hook = block_hook.within("attention")
        attention = partial(
            self.attention,
            mask=inputs.mask,
            angles=inputs.angles,
            cache=cache.self_attention[self.layer] if cache else None,
            hook=hook,
        )
        residual = self._add(residual, attention, self.attention_norm, hook)

        if inputs.memory is not None:
            hook = block_hook.within("cross_attention")
            cross_attention = partial(
                self.cross_attention,
                mask=inputs.memory_mask,
                memory=inputs.memory,
                cache=cache.cross_attention[self.layer] if cache else None,
                hook=hook,
            )
            residual = self._add(residual, cross_attention, self.cross_attention_norm, hook)
        residual = block_hook("resid_mid", residual)

        # In a parallel block (Pythia), the feed-forward network does not see what attention added.
        reads = block_input if self.parallel else None
        hook = block_hook.within("feed_forward")
        network = partial(self.feed_forward, hook=hook)
        residual = self._add(residual, network, self.feed_forward_norm, hook, reads)
        return block_hook("resid_post", residual)

    def _add(
        self,
        residual: Tensor,
        sublayer: Callable[[Tensor], Tensor],
        norm: nn.Module,
        hook: HookPoints,
        reads: Tensor | None = None,
    ) -> Tensor:
        """Add a sub-layer's output to the residual stream. It `reads` that stream, or another.

        pre-norm    residual + sublayer(norm(residual))       GPT-2 and nearly all models since
        post-norm   norm(residual + sublayer(residual))       the 2017 paper and BERT
        """

        def hooked(x: Tensor) -> Tensor:
            return self.dropout(hook("output", sublayer(hook("input", x))))

        if not self.pre_norm:  # the norm comes after the sum, and none before the sub-layer
            return norm(residual_block(residual, lambda x: x, hooked))
        if reads is not None:  # a parallel block
            return residual_block(residual, lambda _: norm(reads), hooked)
        return residual_block(residual, norm, hooked)
