"""The whole network: embed the tokens, pass them through a stack of blocks, score the vocabulary.

decoder           each token sees those before it, and predicts the next     GPT-2, Llama
encoder           each token sees all, and a hidden one is guessed           BERT
encoder-decoder   a decoder that also attends to an encoder's output         the 2017 paper
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tfm.model.cache import KVCache
from tfm.model.config import ModelConfig
from tfm.model.embeddings import Embedding, Head
from tfm.model.layers import Block, Surroundings, make_norm
from tfm.model.masks import Mask
from tfm.model.positions import Rotation
from tfm.model.probe import EMBEDDING, Kind, Probe, unprobed, untapped


@dataclass
class Memory:
    """An encoded source, for the decoder to attend to."""

    states: Tensor  # (batch, source tokens, width)
    real: Tensor | None = None  # (batch, source tokens): False at padding


class Stack(nn.Module):
    def __init__(self, config: ModelConfig, kind: Kind, layers: int) -> None:
        super().__init__()
        self.kind: Kind = kind
        self.blocks = nn.ModuleList(Block(config, kind, layer) for layer in range(layers))
        # Post-norm blocks end on a norm already.
        self.norm = make_norm(config) if config.norm_position == "pre" else nn.Identity()

    def forward(self, x: Tensor, around: Surroundings) -> Tensor:
        for block in self.blocks:
            x = block(x, around)
        return self.norm(x)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(config)
        if config.architecture != "decoder":
            self.encoder = Stack(config, "encoder", config.encoder_layers or config.layers)
        if config.architecture != "encoder":
            self.decoder = Stack(config, "decoder", config.layers)
        self.head = Head(config)

    @property
    def device(self) -> torch.device:
        return self.embedding.tokens.weight.device

    def forward(
        self,
        ids: Tensor,
        real: Tensor | None = None,
        *,
        memory: Memory | None = None,
        cache: KVCache | None = None,
        probe: Probe = unprobed,
    ) -> Tensor:
        """Token ids (batch, tokens) → logits (batch, tokens, vocab_size).

        With a `cache`, `ids` holds only the new tokens. `real` is False at padding, which may be
        on either side, and covers the cached tokens too. An encoder-decoder needs the `memory`
        that `encode` made.
        """
        return self.logits(self.hidden(ids, real, memory=memory, cache=cache, probe=probe))

    def hidden(
        self,
        ids: Tensor,
        real: Tensor | None = None,
        *,
        memory: Memory | None = None,
        cache: KVCache | None = None,
        probe: Probe = unprobed,
    ) -> Tensor:
        """`forward` without its last step, for callers that need only some tokens' logits."""
        if self.config.architecture == "encoder":
            return self.encode(ids, real, probe=probe).states
        x, around = self._embed("decoder", ids, real, cache, probe)
        if memory is not None:
            around.memory = memory.states
            around.memory_mask = Mask(x.size(1), memory.states.size(1), x.device, real=memory.real)
        return self.decoder(x, around)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, self.embedding)

    def encode(self, ids: Tensor, real: Tensor | None = None, *, probe: Probe = unprobed) -> Memory:
        return Memory(self.encoder(*self._embed("encoder", ids, real, None, probe)), real)

    def _embed(
        self, kind: Kind, ids: Tensor, real: Tensor | None, cache: KVCache | None, probe: Probe
    ) -> tuple[Tensor, Surroundings]:
        new = ids.size(1)
        total = new + (cache.length if cache else 0)
        if real is None:
            positions = torch.arange(total - new, total, device=ids.device)[None]
        else:  # padding takes up no positions
            positions = (real.cumsum(dim=1)[:, -new:] - 1).clamp(min=0)
        dtype = self.embedding.tokens.weight.dtype
        around = Surroundings(
            mask=Mask(new, total, ids.device, causal=kind == "decoder", real=real),
            rotation=Rotation(positions, self.config, dtype)
            if self.config.positions == "rotary"
            else None,
            cache=cache,
            probe=probe,
        )
        return self.embedding(ids, positions, probe(kind, EMBEDDING) or untapped), around
