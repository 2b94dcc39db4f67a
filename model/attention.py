"""Attention: each token asks a question, and takes a weighted mean of the others' answers.

Attention(Q, K, V) = softmax(Q·Kᵀ / √d) · V            (Vaswani et al. 2017, equation 1)
"""

import math

import torch
from torch import Tensor, nn

from tfm.model.cache import LayerCache
from tfm.model.config import ModelConfig
from tfm.model.hooks import NO_HOOKS, HookPoints
from tfm.model.masks import Mask
from tfm.model.norms import RMSNorm
from tfm.model.positions import Angles, RoPE


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    allowed: Tensor | None,
    hook: HookPoints = NO_HOOKS,
    scaled: bool = True,
    bias: Tensor | None = None,
) -> Tensor:
    """Scaled dot-product attention, step by step. `allowed` is False where a key is hidden.

    T5 leaves the scores unscaled, and adds a `bias` for the distance from query to key.
    `hook(name, value)` returns the value; it is how explanations see each step.
    """
    scores = hook("dot_products", queries @ keys.transpose(-2, -1))  # (…, queries, keys)
    # A sum of d products spreads like √d. Unscaled, softmax would give one key everything.
    scores = hook("scaled", scores / math.sqrt(queries.size(-1)) if scaled else scores)
    if bias is not None:
        scores = scores + hook("position_bias", bias)
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -torch.inf)  # which softmax turns into exactly 0
    weights = hook("weights", hook("masked", scores).softmax(dim=-1))
    return hook("mixed", weights @ values)  # (…, queries, head_width)


class MultiHeadAttention(nn.Module):
    """Several attentions side by side, each with its own queries, keys and values.

    With fewer `kv_heads` than `heads` this is grouped-query attention: each key and value head
    serves a group of query heads, which makes the KV cache smaller.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_width = config.head_width
        self.scaled = config.scale_scores
        self.group_size = config.heads // config.kv_heads
        query_width = config.heads * config.head_width
        kv_width = config.kv_heads * config.head_width
        self.query = nn.Linear(config.width, query_width, bias=config.qkv_bias)
        self.key = nn.Linear(config.width, kv_width, bias=config.qkv_bias)
        self.value = nn.Linear(config.width, kv_width, bias=config.qkv_bias)
        self.output = nn.Linear(query_width, config.width, bias=config.bias)
        self.query_norm = _head_norm(config)
        self.key_norm = _head_norm(config)
        self.rope = RoPE()

    def forward(
        self,
        x: Tensor,
        mask: Mask,
        *,
        memory: Tensor | None = None,
        angles: Angles | None = None,
        cache: LayerCache | None = None,
        hook: HookPoints = NO_HOOKS,
    ) -> Tensor:
        """Let `x` (batch, tokens, width) attend to itself or, in cross-attention, to `memory`."""
        queries = self.query_norm(self._split_heads(self.query(x)))
        if memory is not None and cache is not None and cache.length:
            keys, values = cache.read()  # the source stays the same while its translation grows
        else:
            source = x if memory is None else memory
            keys = self.key_norm(self._split_heads(self.key(source)))
            values = self._split_heads(self.value(source))
            if angles is not None:
                queries, keys = self.rope(queries, angles), self.rope(keys, angles)
            if cache is not None:
                keys, values = cache.extend(keys, values)
        return self.output(self._join_heads(self.attend_heads(queries, keys, values, mask, hook)))

    def attend_heads(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, hook: HookPoints
    ) -> Tensor:
        """`attend` for all heads at once, each query head with the keys and values of its group."""
        queries = hook("queries", queries)
        keys = hook("keys", keys.repeat_interleave(self.group_size, dim=1))
        values = hook("values", values.repeat_interleave(self.group_size, dim=1))
        return attend(queries, keys, values, mask.allowed, hook, self.scaled, mask.bias)

    def _split_heads(self, x: Tensor) -> Tensor:
        """(batch, tokens, heads × head_width) → (batch, heads, tokens, head_width)"""
        return x.unflatten(-1, (-1, self.head_width)).transpose(1, 2)

    def _join_heads(self, x: Tensor) -> Tensor:
        """(batch, heads, tokens, head_width) → (batch, tokens, heads × head_width)"""
        return x.transpose(1, 2).flatten(2)


def _head_norm(config: ModelConfig) -> nn.Module:
    return RMSNorm(config.head_width, config.norm_eps) if config.qk_norm else nn.Identity()
