"""Attention: each token asks a question, and takes a weighted mean of the others' answers.

Attention(Q, K, V) = softmax(Q·Kᵀ / √d) · V            (Vaswani et al. 2017, equation 1)
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.cache import LayerCache
from tfm.model.config import ModelConfig
from tfm.model.masks import Mask
from tfm.model.positions import Rotation
from tfm.model.probe import Tap, untapped


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None, tap: Tap = untapped
) -> Tensor:
    """Scaled dot-product attention, step by step. `allowed` is False where a key is hidden."""
    scores = tap("dot_products", queries @ keys.transpose(-2, -1))  # (…, queries, keys)
    # A sum of d products spreads like √d. Unscaled, softmax would give one key everything.
    scores = tap("scaled", scores / math.sqrt(queries.size(-1)))
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -torch.inf)  # which softmax turns into exactly 0
    weights = tap("weights", tap("masked", scores).softmax(dim=-1))
    return tap("mixed", weights @ values)  # (…, queries, head_width)


class MultiHeadAttention(nn.Module):
    """Several attentions side by side, each with its own queries, keys and values."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_width = config.head_width
        self.group_size = config.heads // config.kv_heads
        query_width = config.heads * config.head_width
        kv_width = config.kv_heads * config.head_width
        self.query = nn.Linear(config.width, query_width, bias=config.qkv_bias)
        self.key = nn.Linear(config.width, kv_width, bias=config.qkv_bias)
        self.value = nn.Linear(config.width, kv_width, bias=config.qkv_bias)
        self.output = nn.Linear(query_width, config.width, bias=config.bias)
        self.query_norm = _head_norm(config)
        self.key_norm = _head_norm(config)

    def forward(
        self,
        x: Tensor,
        mask: Mask,
        *,
        memory: Tensor | None = None,
        rotation: Rotation | None = None,
        cache: LayerCache | None = None,
        tap: Tap | None = None,
    ) -> Tensor:
        """Let `x` (batch, tokens, width) attend to itself or, in cross-attention, to `memory`."""
        queries = self.query_norm(self._split_heads(self.query(x)))
        if rotation is not None:
            queries = rotation(queries)

        if memory is not None and cache is not None and cache.length:
            keys, values = cache.read()  # the source stays the same while its translation grows
        else:
            keys, values = self._keys_and_values(x if memory is None else memory, rotation)
            if cache is not None:
                keys, values = cache.extend(keys, values)

        if tap is None:
            return self.output(self._join_heads(self._fused(queries, keys, values, mask)))
        tap("input", x)
        mixed = self._recorded(queries, keys, values, mask, tap)
        return tap("output", self.output(self._join_heads(mixed)))

    def _keys_and_values(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor]:
        keys = self.key_norm(self._split_heads(self.key(x)))
        return keys if rotation is None else rotation(keys), self._split_heads(self.value(x))

    def _recorded(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, tap: Tap
    ) -> Tensor:
        # Each key and value head serves a group of query heads.
        keys = keys.repeat_interleave(self.group_size, dim=1)
        values = values.repeat_interleave(self.group_size, dim=1)
        return attend(
            tap("queries", queries), tap("keys", keys), tap("values", values), mask.allowed, tap
        )

    def _fused(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask) -> Tensor:
        """The same result as `attend`, from a kernel that never stores the weights."""
        return F.scaled_dot_product_attention(
            queries.to(values.dtype),
            keys.to(values.dtype),
            values,
            attn_mask=None if mask.is_triangle else mask.allowed,
            is_causal=mask.is_triangle,
            enable_gqa=self.group_size > 1,
        )

    def _split_heads(self, x: Tensor) -> Tensor:
        """(batch, tokens, heads × head_width) → (batch, heads, tokens, head_width)"""
        return x.unflatten(-1, (-1, self.head_width)).transpose(1, 2)

    def _join_heads(self, x: Tensor) -> Tensor:
        """(batch, heads, tokens, head_width) → (batch, tokens, heads × head_width)"""
        return x.transpose(1, 2).flatten(2)


def _head_norm(config: ModelConfig) -> nn.Module:
    return nn.RMSNorm(config.head_width, config.norm_eps) if config.qk_norm else nn.Identity()
