"""The default layout's loss, rearranged for speed on a CPU. `loss.plain_loss` is its reference.

It reads the network's own weights, and differs only in how it gets to the same gradients:
tokens are rows of one matrix, projections that share an input are one product, norm gains are
folded into the weights after them, and the costly gradients are written by hand (`kernels`).
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tfm.model.config import ModelConfig
from tfm.model.masks import Mask
from tfm.model.positions import Rotation
from tfm.model.training.data.batches import IGNORED, Batch
from tfm.model.training.kernels import (
    CrossEntropy,
    Normalise,
    SplitHeads,
    SquaredReluNetwork,
    padded,
)
from tfm.model.transformer import Transformer

_LAYOUT = (
    *("activation", "gated", "norm", "norm_position", "qk_norm", "qkv_bias", "bias", "positions"),
    *("tie_embeddings", "embedding_norm", "segments", "prediction_layer"),
)
QUERY_BLOCK = 128
NOISE_SHIFTS = 2**20


def supports(config: ModelConfig) -> bool:
    same = all(getattr(config, name) == getattr(ModelConfig, name) for name in _LAYOUT)
    return same and config.kv_heads == config.heads


class Sequences:
    """A batch's shape and padding, as its attention layers need them."""

    def __init__(self, ids: Tensor, real: Tensor | None, causal: bool, fast: "FastLoss") -> None:
        self.batch, self.length = ids.shape
        self.causal = causal
        # Padding is on the right, where a causal mask hides it already.
        mask = Mask(self.length, self.length, ids.device, causal, None if causal else real)
        self.bias = torch.zeros(1, 1, 1, self.length, dtype=fast.attention_dtype)
        if mask.allowed is not None:
            self.bias = self.bias.masked_fill(~mask.allowed, -torch.inf)
        if len(self.bias) > 1:
            self.bias = self.bias.expand(-1, fast.config.heads, -1, -1)
        self.bias = self.bias.flatten(0, 1)  # (batch × heads or 1, queries or 1, keys)
        self.rotation = Rotation(torch.arange(self.length)[None], fast.config, fast.attention_dtype)


class FastLoss:
    def __init__(self, network: Transformer, dtype: torch.dtype) -> None:
        self.network: Any = network
        self.config = network.config
        self.dtype = dtype
        # Sentences come in many lengths, and each new bf16 shape is costly; see `padded`.
        self.attention_dtype = torch.float32 if self.config.encoder_layers else dtype
        self._noise = torch.empty(0)

    def __call__(self, batch: Batch, smoothing: float = 0.0) -> Tensor:
        network, memory = self.network, None
        table = network.embedding.tokens.weight.to(self.dtype)
        if batch.source is not None:
            source = Sequences(batch.source, batch.source_mask, False, self)
            states = self._stack(network.encoder, batch.source, source, None)
            memory = (states, source)
        causal = self.config.architecture != "encoder"
        stack = network.decoder if causal else network.encoder
        x = self._stack(stack, batch.ids, Sequences(batch.ids, None, causal, self), memory)
        targets = batch.targets.flatten()
        if batch.count < len(x):
            scored = (targets != IGNORED).nonzero()[:, 0]
            x, targets = x.index_select(0, scored), targets[scored]
        return CrossEntropy.apply(x, table, targets, smoothing)

    def _stack(
        self, stack: Any, ids: Tensor, own: Sequences, memory: tuple[Tensor, Sequences] | None
    ) -> Tensor:
        """(batch, tokens) → (batch × tokens, width)"""
        x = self.network.embedding.tokens.weight.index_select(0, padded(ids.flatten())).to(
            self.dtype
        )
        x = x * self.config.embedding_scale
        if self._drops:
            x = x * self._dropout_mask(x)
        for block in stack.blocks:
            x = self._add(x, self._self_attention(block, x, own))
            if memory is not None:
                x = self._add(x, self._cross_attention(block, x, own, *memory))
            up = self._weights([block.feed_forward.up], block.feed_forward_norm)
            down = self._weights([block.feed_forward.down])
            x = self._add(x, SquaredReluNetwork.apply(self._normalise(x), up, down))
        return self._normalise(x) * stack.norm.weight.to(self.dtype)

    def _self_attention(self, block: Any, x: Tensor, own: Sequences) -> Tensor:
        layer = block.attention
        weights = self._weights([layer.query, layer.key, layer.value], block.attention_norm)
        queries, keys, values = self._heads(self._normalise(x) @ weights.T, own)
        mixed = self._attend(own.rotation(queries), own.rotation(keys), values, own)
        return mixed @ self._weights([layer.output]).T

    def _cross_attention(
        self, block: Any, x: Tensor, own: Sequences, memory: Tensor, source: Sequences
    ) -> Tensor:
        layer = block.cross_attention
        weights = self._weights([layer.query], block.cross_attention_norm)
        (queries,) = self._heads(self._normalise(x) @ weights.T, own)
        keys, values = self._heads(memory @ self._weights([layer.key, layer.value]).T, source)
        return self._attend(queries, keys, values, source) @ self._weights([layer.output]).T

    def _heads(self, x: Tensor, of: Sequences) -> tuple[Tensor, ...]:
        """(batch × tokens, n × width) → n tensors of (batch, heads, tokens, head_width)"""
        shape = (of.batch, of.length, -1, self.config.heads, self.config.head_width)
        return SplitHeads.apply(x, shape, self.attention_dtype)

    def _rows(self, mixed: Tensor) -> Tensor:
        """(batch, heads, tokens, head_width) → (batch × tokens, width)"""
        joined = mixed.transpose(1, 2).to(self.dtype, memory_format=torch.contiguous_format)
        return padded(joined.flatten(2).flatten(0, 1))

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, of: Sequences) -> Tensor:
        if queries.dtype == torch.float32 and of.causal and of.length >= 64:
            return self._rows(F.scaled_dot_product_attention(queries, keys, values, is_causal=True))
        # In bf16, torch's fused CPU kernel takes five times as long as these plain products.
        shape, scale = queries.shape, 1 / math.sqrt(self.config.head_width)
        queries, keys, values = (part.flatten(0, 1) for part in (queries, keys, values))
        if not of.causal or of.length <= QUERY_BLOCK:
            mixed = torch.baddbmm(of.bias, queries, keys.mT, alpha=scale).softmax(-1) @ values
        else:  # block by block, so that most of the masked future is never computed
            blocks, end = [], 0
            for block in queries.split(QUERY_BLOCK, dim=1):
                start, end = end, end + block.size(1)
                bias = of.bias[:, start:end, :end]
                scores = torch.baddbmm(bias, block, keys[:, :end].mT, alpha=scale)
                blocks.append(scores.softmax(-1) @ values[:, :end])
            mixed = torch.cat(blocks, dim=1)
        return self._rows(mixed.view(shape))

    def _weights(self, layers: list[Any], norm: Any = None) -> Tensor:
        weights = [layer.weight.to(self.dtype) for layer in layers]
        joined = torch.cat(weights) if len(weights) > 1 else weights[0]
        return joined if norm is None else joined * norm.weight.to(self.dtype)

    def _normalise(self, x: Tensor) -> Tensor:
        return Normalise.apply(x, self.config.norm_eps)

    def _add(self, x: Tensor, update: Tensor) -> Tensor:
        return torch.addcmul(x, update, self._dropout_mask(x)) if self._drops else x + update

    @property
    def _drops(self) -> bool:
        return self.network.training and self.config.dropout > 0

    def _dropout_mask(self, x: Tensor) -> Tensor:
        """A random window on a fixed stretch of noise: fresh noise costs as much as a layer."""
        if len(self._noise) < x.numel() + NOISE_SHIFTS:
            # The generator is fixed, so a longer stretch begins like a shorter one.
            draws = torch.rand(2 * x.numel() + NOISE_SHIFTS, generator=torch.Generator())
            kept = 1 - self.config.dropout
            self._noise = ((draws < kept) / kept).to(self.dtype)
        start = int(torch.randint(NOISE_SHIFTS, ()))
        return self._noise[start : start + x.numel()].view_as(x)
