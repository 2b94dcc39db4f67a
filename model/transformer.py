"""The whole network: embed the tokens, pass them through a stack of blocks, score the vocabulary.

decoder           each token sees those before it, and predicts the next     GPT-2, Llama
encoder           each token sees all, and a hidden one is guessed           BERT
encoder-decoder   a decoder that also attends to an encoder's output         the 2017 paper, T5

For a GPT, all of it comes to these lines:

    x = embedding(ids)                    embeddings.py, positions.py    (batch, tokens, width)
    for block in blocks:                  layers.py
        x = x + attention(norm(x))        attention.py, masks.py, norms.py
        x = x + feed_forward(norm(x))     layers.py
    logits = unembed(norm(x))             embeddings.py                  (batch, tokens, vocab_size)
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from tfm.model.cache import KVCache
from tfm.model.config import ModelConfig
from tfm.model.embeddings import Classifier, Embedding, LMHead
from tfm.model.hooks import HookPoints, Hooks
from tfm.model.layers import Block, BlockInputs
from tfm.model.masks import Mask
from tfm.model.norms import make_norm
from tfm.model.positions import RelativePositionBias, rope_angles
from tfm.model.switches import apply_switches


@dataclass
class Memory:
    """An encoded source, for the decoder to attend to."""

    states: Tensor  # (batch, source tokens, width)
    attention_mask: Tensor | None = None  # (batch, source tokens): False at padding


class Stack(nn.Module):
    """An encoder or a decoder: blocks, one after another."""

    def __init__(self, config: ModelConfig, layers: int, causal: bool) -> None:
        super().__init__()
        cross_attends = causal and config.architecture == "encoder-decoder"
        if config.positions == "relative":
            self.position_bias = RelativePositionBias(config, causal)
        self.blocks = nn.ModuleList(Block(config, layer, cross_attends) for layer in range(layers))
        # Post-norm blocks end on a norm already.
        self.norm = make_norm(config) if config.norm_position == "pre" else nn.Identity()

    def forward(self, residual: Tensor, inputs: BlockInputs) -> Tensor:
        for block in self.blocks:
            residual = block(residual, inputs)
        return self.norm(residual[:, -inputs.last :] if inputs.last else residual)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(config)
        if config.architecture != "decoder":
            self.encoder = Stack(config, config.encoder_layers or config.layers, causal=False)
        if config.architecture != "encoder":
            self.decoder = Stack(config, config.layers, causal=True)
        if config.output_head == "language":
            self.head = LMHead(config)
        elif config.labels:
            self.classifier = Classifier(config)
        apply_switches(self)  # for experiments, such as --no-residual

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        segments: Tensor | None = None,
        memory: Memory | None = None,
        cache: KVCache | None = None,
        hooks: Hooks | None = None,
    ) -> Tensor:
        """Token ids (batch, tokens) → logits (batch, tokens, vocab_size).

        `attention_mask` is False at padding, which may be on either side. With a `cache`, `ids`
        holds only the new tokens, and the mask covers the cached ones too. An encoder-decoder
        needs the `memory` that `encode` made. `segments` tells BERT which text a token is from.

        A tagger gives (batch, tokens, labels), and a classifier (batch, labels).
        """
        hidden = self.hidden(
            ids, attention_mask, segments=segments, memory=memory, cache=cache, hooks=hooks
        )
        if self.config.output_head == "classifier":
            hidden = self.classifier.pool(hidden, attention_mask)
        return self.logits(hidden)

    def hidden(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        segments: Tensor | None = None,
        memory: Memory | None = None,
        cache: KVCache | None = None,
        hooks: Hooks | None = None,
        positions: Tensor | None = None,
        last: int | None = None,
    ) -> Tensor:
        """The last hidden states (batch, tokens, width), for callers that need few logits.

        `positions` is for a decoder's rows that are packed with several texts, each counted from 0.
        With `last`, a decoder returns the states of only so many tokens, at the end.
        """
        if self.config.architecture == "encoder":
            return self.encode(ids, attention_mask, segments=segments, hooks=hooks).states
        residual, inputs = self.embed(
            "decoder", ids, attention_mask, segments, memory, cache, hooks, positions
        )
        inputs.last = last
        hidden = self.decoder(residual, inputs)
        inputs.hook.require_all_called()
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """The output head. An encoder that has none gives its hidden states as they are."""
        if self.config.output_head == "language":
            return self.head(hidden, self.embedding)
        return self.classifier(hidden) if self.config.labels else hidden

    def encode(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        segments: Tensor | None = None,
        hooks: Hooks | None = None,
    ) -> Memory:
        residual, inputs = self.embed("encoder", ids, attention_mask, segments, hooks=hooks)
        states = self.encoder(residual, inputs)
        inputs.hook.require_all_called()
        return Memory(states, inputs.mask.attention_mask)

    def embed(
        self,
        stack: Literal["encoder", "decoder"],
        ids: Tensor,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        memory: Memory | None = None,
        cache: KVCache | None = None,
        hooks: Hooks | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, BlockInputs]:
        """The residual stream as it enters a stack, and all else that the stack's blocks need."""
        new = ids.size(1)
        total = new + (cache.length if cache else 0)
        documents = None
        if positions is not None:  # a packed row: each position 0 begins a new text
            documents = (positions == 0).cumsum(dim=1)
        elif attention_mask is None:  # the new tokens come after those in the cache
            positions = torch.arange(total - new, total, device=ids.device)[None]
        else:  # padding takes up no positions
            attention_mask = attention_mask.bool()
            positions = (attention_mask.cumsum(dim=1)[:, -new:] - 1).clamp(min=0)

        causal = stack == "decoder" and self.config.causal_mask
        mask = Mask(new, total, ids.device, causal, attention_mask, documents=documents)
        inputs = BlockInputs(mask, cache=cache, hook=self._hook_points(stack, hooks or {}))
        if self.config.positions == "rotary":
            inputs.angles = rope_angles(positions, self.config)
        elif self.config.positions == "relative":
            mask.bias = getattr(self, stack).position_bias(new, total)
        if memory is not None:
            source_length = memory.states.size(1)
            inputs.memory = memory.states
            inputs.memory_mask = Mask(
                new, source_length, ids.device, causal=False, attention_mask=memory.attention_mask
            )
        residual = self.embedding(ids, positions, segments, inputs.hook.within("embedding"))
        return residual, inputs

    def _hook_points(self, stack: str, hooks: Hooks) -> HookPoints:
        """One stack's hooks. A name that belongs to no stack of this network is refused."""
        stacks = tuple(f"{name}." for name in self.config.architecture.split("-"))
        strays = {name: hook for name, hook in hooks.items() if not name.startswith(stacks)}
        HookPoints(strays).require_all_called()
        return HookPoints(hooks).within(stack)
