"""Equals `MultiHeadAttention.attend_heads`, and so `attention`, in model/attention.py."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from tfm.model.attention import MultiHeadAttention
from tfm.model.config import ModelConfig
from tfm.model.hooks import NO_HOOKS, HookPoints
from tfm.model.kernels.checking import Arguments, Kernel, require
from tfm.model.masks import Mask

QUERY_BLOCK = 128  # smaller blocks skip more of the masked future, but make more calls
STORED_KEYS = 512  # with more keys, storing the attention weights costs more than it saves
MANY_TEXTS = 16  # with fewer, the extra calls of plain products cost more than they save
STEPS = (
    "queries",
    "keys",
    "values",
    "dot_products",
    "scaled",
    "position_bias",
    "masked",
    "weights",
)
CPU = torch.device("cpu")


def attend_heads(
    module: MultiHeadAttention,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Mask,
    hook: HookPoints,
) -> Tensor:
    hooked = hook and any(hook.prefix + step in hook.hooks for step in STEPS)  # which fusing skips
    if hooked or values.is_mps:  # on a Mac's GPU, torch's fused attention has given wrong numbers
        return MultiHeadAttention.attend_heads(module, queries, keys, values, mask, hook)
    scale = 1 / math.sqrt(queries.size(-1)) if module.scaled else 1.0
    # In 16 bits, torch's fused CPU attention takes five times as long as plain products.
    # It also takes 1.7 times as long for one new token in each of many texts.
    decodes_many = mask.queries == 1 and len(queries) >= MANY_TEXTS and module.group_size == 1
    plain_is_faster = values.dtype != torch.float32 or decodes_many
    if values.is_cpu and plain_is_faster and keys.size(2) <= STORED_KEYS:
        return hook("mixed", in_blocks(queries, keys, values, mask, scale))
    return hook("mixed", fused(queries, keys, values, mask, scale))


def fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, scale: float) -> Tensor:
    """torch's FlashAttention, which never stores the attention weights."""
    grouped = queries.size(1) != keys.size(1)
    if grouped and not values.is_cpu:  # few of torch's GPU kernels know grouped-query attention
        keys, values, grouped = _repeated(keys, queries), _repeated(values, queries), False
    inputs = (queries.to(values.dtype), keys.to(values.dtype), values)
    if mask.is_triangle and mask.bias is None:
        return F.scaled_dot_product_attention(
            *inputs, is_causal=True, scale=scale, enable_gqa=grouped
        )
    added = mask.allowed if mask.bias is None else _added_to_scores(mask).to(values.dtype)
    return F.scaled_dot_product_attention(*inputs, added, scale=scale, enable_gqa=grouped)


def in_blocks(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, scale: float) -> Tensor:
    """Plain products for a block of queries at a time, leaving out the keys in its future."""
    shape = queries.shape
    # torch compiles a bf16 product for each shape, and padded batches come in many shapes.
    dtype = values.dtype if mask.attention_mask is None else torch.float32
    bias = _added_to_scores(mask)
    if bias.shape[:2] != (1, 1):
        bias = bias.expand(*shape[:2], -1, -1)
    parts = (bias, queries, _repeated(keys, queries), _repeated(values, queries))
    bias, queries, keys, values = (part.to(dtype).flatten(0, 1) for part in parts)

    blocks, end = [], 0
    with torch.autocast("cpu", enabled=False):
        if not mask.is_triangle or mask.queries <= QUERY_BLOCK:
            scores = torch.baddbmm(bias, queries, keys.mT, alpha=scale)
            return (scores.softmax(dim=-1) @ values).view(shape)
        for block in queries.split(QUERY_BLOCK, dim=1):
            start, end = end, end + block.size(1)
            scores = torch.baddbmm(bias[:, start:end, :end], block, keys[:, :end].mT, alpha=scale)
            blocks.append(scores.softmax(dim=-1) @ values[:, :end])
    return torch.cat(blocks, dim=1).view(shape)


def _added_to_scores(mask: Mask) -> Tensor:
    """The position bias or else 0, and −∞ for a hidden key."""
    bias = torch.zeros(1, 1, mask.queries, mask.keys) if mask.bias is None else mask.bias
    return bias if mask.allowed is None else torch.where(mask.allowed, bias, -torch.inf)


def _repeated(keys: Tensor, queries: Tensor) -> Tensor:
    group_size = queries.size(1) // keys.size(1)
    return keys if group_size == 1 else keys.repeat_interleave(group_size, dim=1)


def _trials(module: MultiHeadAttention, config: ModelConfig) -> Iterator[Arguments]:
    def trial(mask: Mask, kv_heads: int = config.kv_heads, size: float = 1) -> Arguments:
        batch = 1 if mask.attention_mask is None else len(mask.attention_mask)
        queries = torch.randn(batch, kv_heads * module.group_size, mask.queries, config.head_width)
        keys, values = torch.randn(2, batch, kv_heads, mask.keys, config.head_width)
        if config.positions == "relative":
            mask.bias = torch.randn(1, queries.size(1), mask.queries, mask.keys)
        size /= 1 if module.scaled else math.sqrt(config.head_width)
        return size * queries, keys, values, mask, NO_HOOKS

    # The fused kernel makes its own causal mask, so it would miss an edit to `Mask`.
    far = min(config.context, 8192)
    for queries, keys in ((min(far, 512),) * 2, (min(far, 2), far)):
        allowed = Mask(queries, keys, CPU, causal=True).allowed
        triangle = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        require(allowed is None or torch.equal(allowed.expand_as(triangle), triangle))

    padding = torch.arange(7) >= torch.tensor([[0], [3]])
    yield trial(Mask(9, 9, CPU, causal=True))
    yield trial(Mask(9, 9, CPU, causal=True), size=20)  # an edit may touch only large scores
    yield trial(Mask(5, 7, CPU, causal=True, attention_mask=padding))
    yield trial(Mask(5, 7, CPU, causal=False, attention_mask=padding))
    yield trial(Mask(1, 7, CPU, causal=True, attention_mask=padding.repeat(MANY_TEXTS, 1)))
    yield trial(Mask(1, far, CPU, causal=True), kv_heads=1)  # or only distant keys


ATTENTION = Kernel(
    "attention",
    "`attention` in model/attention.py",
    MultiHeadAttention,
    "attend_heads",
    attend_heads,
    _trials,
)
