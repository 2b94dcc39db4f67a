"""Attention: each token asks a question, and takes a weighted mean of the others' answers.

Attention(Q, K, V) = softmax(Q·Kᵀ / √d) · V            (Vaswani et al. 2017, equation 1)

Two things here are not mathematics, and you can read past them:

    hook("name", value)   returns the value, after showing it to the explanations (hooks.py)
    @replaceable          marks an exercise of `tfm learn`; `--with` runs yours in its place
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from tfm.model.attention_steps import with_steps
from tfm.model.cache import LayerCache
from tfm.model.config import ModelConfig
from tfm.model.hooks import NO_HOOKS, HookPoints
from tfm.model.masks import Mask
from tfm.model.norms import RMSNorm
from tfm.model.positions import Angles, RoPE
from tfm.tokenizer.common.replaceable import replaceable


@replaceable
def softmax(x: Tensor) -> Tensor:
    """Turn each row of scores into weights that are positive and add up to 1."""
    # Subtracting the largest score changes no weight, and keeps exp() from overflowing.
    powers = (x - x.amax(dim=-1, keepdim=True).detach()).exp()
    return powers / powers.sum(dim=-1, keepdim=True)


@replaceable
def attention(
    q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, hook: Callable = NO_HOOKS
) -> Tensor:
    """Queries, keys and values are (…, tokens, d). `allowed` is False where a key is hidden."""
    scores = hook("dot_products", q @ k.transpose(-2, -1))  # (…, queries, keys)
    # A sum of d products spreads like √d. Unscaled, softmax would give one key everything.
    scores = hook("scaled", scores / math.sqrt(q.size(-1)))
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -torch.inf)  # which softmax turns into exactly 0
    weights = hook("weights", softmax(hook("masked", scores)))
    return weights @ v  # (…, queries, d)


@replaceable
def split_heads(x: Tensor, head_width: int) -> Tensor:
    """(batch, tokens, heads × head_width) → (batch, heads, tokens, head_width)"""
    pieces = x.unflatten(-1, (-1, head_width))  # (batch, tokens, heads, head_width)
    return pieces.transpose(1, 2)


@replaceable
def join_heads(x: Tensor) -> Tensor:
    """(batch, heads, tokens, head_width) → (batch, tokens, heads × head_width)"""
    pieces = x.transpose(1, 2)  # (batch, tokens, heads, head_width)
    return pieces.flatten(2)


@replaceable
def multi_head_attention(
    x: Tensor, source: Tensor, projections: Sequence[Callable], head_width: int, attend: Callable
) -> Tensor:
    """The tokens of `x` look at those of `source`, in several heads side by side."""
    query, key, value, output = projections
    q = split_heads(query(x), head_width)
    k = split_heads(key(source), head_width)
    v = split_heads(value(source), head_width)
    return output(join_heads(attend(q, k, v)))


class MultiHeadAttention(nn.Module):
    """Holds the four projections, and adds RoPE, the KV cache and the mask to the functions above.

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
        if memory is not None and cache is not None and cache.length:
            return self._attend_to_cached_memory(x, mask, cache, hook)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k = self.query_norm(q), self.key_norm(k)
            if angles is not None:
                q, k = self.rope(q, angles), self.rope(k, angles)
            if cache is not None:
                k, v = cache.extend(k, v)
            return self.attend_heads(q, k, v, mask, hook)

        source = x if memory is None else memory
        projections = (self.query, self.key, self.value, self.output)
        return multi_head_attention(x, source, projections, self.head_width, attend)

    def attend_heads(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, hook: HookPoints) -> Tensor:
        """`attention` in all heads at once, each with the keys and values of its group."""
        q = hook("queries", q)
        k = hook("keys", k.repeat_interleave(self.group_size, dim=1))
        v = hook("values", v.repeat_interleave(self.group_size, dim=1))
        attend = with_steps(attention, hook, self.scaled, mask.bias)  # usually `attention` itself
        return hook("mixed", attend(q, k, v, mask.allowed))

    def _attend_to_cached_memory(
        self, x: Tensor, mask: Mask, cache: LayerCache, hook: HookPoints
    ) -> Tensor:
        """The source stays the same while its translation grows, so only the queries are new."""
        q = self.query_norm(split_heads(self.query(x), self.head_width))
        k, v = cache.read()
        return self.output(join_heads(self.attend_heads(q, k, v, mask, hook)))


def _head_norm(config: ModelConfig) -> nn.Module:
    return RMSNorm(config.head_width, config.norm_eps) if config.qk_norm else nn.Identity()
