"""Equals `MultiHeadAttention.forward` in model/attention.py, for training on a CPU.

One product makes the queries, keys and values. Compiled code then reads them where they lie, so
heads are never split, rotated or joined in memory.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tfm.model.attention import MultiHeadAttention
from tfm.model.cache import LayerCache
from tfm.model.config import ModelConfig
from tfm.model.hooks import NO_HOOKS, HookPoints
from tfm.model.kernels.checking import Arguments, Kernel, has_kernel, is_plain
from tfm.model.kernels.compiled import attention
from tfm.model.kernels.matmul import as_rows, computing_dtype, from_rows, mm
from tfm.model.masks import Mask
from tfm.model.positions import Angles, RoPE, rope_angles


def attention_layer(
    module: MultiHeadAttention,
    x: Tensor,
    mask: Mask,
    *,
    memory: Tensor | None = None,
    angles: Angles | None = None,
    cache: LayerCache | None = None,
    hook: HookPoints = NO_HOOKS,
) -> Tensor:
    sees_all = not mask.causal and mask.documents is None
    known_mask = mask.bias is None and (mask.is_triangle or sees_all)
    whole_rope = angles is None or 2 * angles.cos.size(-1) == module.head_width
    if hook or cache is not None or not known_mask or not whole_rope:
        options: dict[str, Any] = {"memory": memory, "angles": angles, "cache": cache, "hook": hook}
        return MultiHeadAttention.forward(module, x, mask, **options)
    dtype = computing_dtype(x)
    weights = (part.weight for part in (module.query, module.key, module.value, module.output))
    source = None if memory is None else as_rows(memory.to(dtype))
    layout = _Layout(module, len(x), mask, angles, dtype)
    with torch.autocast("cpu", enabled=False):
        return from_rows(_Attention.apply(layout, as_rows(x.to(dtype)), source, *weights), x)


class _Layout:
    """Describes tensors to the compiled code, and keeps those that it points to alive."""

    def __init__(
        self,
        module: MultiHeadAttention,
        batch: int,
        mask: Mask,
        angles: Angles | None,
        dtype: torch.dtype,
    ) -> None:
        width, self.mask = module.head_width, mask
        self.visible = None if mask.attention_mask is None else mask.attention_mask.contiguous()
        self.angles = [part.float().contiguous() for part in angles or ()]
        own_angles = bool(self.angles) and len(self.angles[0]) > 1
        cos, sin = [part.data_ptr() for part in self.angles] or (0, 0)
        self.problem = attention.Problem(
            batch,
            module.query.out_features // width,
            width,
            dtype.itemsize,
            1 / math.sqrt(width) if module.scaled else 1.0,
            mask.causal,
            0 if self.visible is None else self.visible.data_ptr(),
            cos,
            sin,
            4 * self.angles[0].stride(0) if own_angles else 0,
        )
        needed = attention.scratch_bytes(max(mask.queries, mask.keys), width)
        self.scratch = torch.empty(needed, dtype=torch.uint8)

    def heads(self, rows: Tensor, tokens: int, place: int = 0) -> attention.Heads:
        """`place` counts, from the end if negative, through the projections side by side."""
        size, width = self.problem.size, self.problem.heads * self.problem.width
        start = place * width % rows.size(1)
        return attention.Heads(rows.data_ptr() + start * size, tokens, rows.size(1) * size)

    def qkv(self, projected: list[Tensor]) -> list[attention.Heads]:
        keys = (self.heads(projected[-1], self.mask.keys, place) for place in (-2, -1))
        return [self.heads(projected[0], self.mask.queries), *keys]

    def empty(self, like: Tensor, tokens: int, width: int) -> Tensor:
        """The compiled code leaves alone the rows that `as_rows` added, so those are zeroed."""
        rows, written = like.new_empty(len(like), width), self.problem.batch * tokens
        if written < len(rows):
            rows[written:].zero_()
        return rows


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layout: _Layout, x: Tensor, memory: Tensor | None, *weights: Tensor
    ) -> Tensor:
        qkv, output = torch.cat(weights[:3]).to(x.dtype), weights[3].to(x.dtype)
        width, tokens = output.size(1), layout.mask.queries
        inputs = [(x, qkv)] if memory is None else [(x, qkv[:width]), (memory, qkv[width:])]
        projected = [mm(rows, weight.T) for rows, weight in inputs]
        mixed = layout.empty(x, tokens, width)
        heads = (*layout.qkv(projected), layout.heads(mixed, tokens))
        attention.forward(layout.problem, *heads, layout.scratch.data_ptr())
        ctx.layout, ctx.crosses = layout, memory is not None
        ctx.save_for_backward(mixed, output, *(t for pair in inputs for t in pair), *projected)
        return mm(mixed, output.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layout, (mixed, output, *saved), count = ctx.layout, ctx.saved_tensors, 1 + ctx.crosses
        inputs, weights, projected = saved[:-count:2], saved[1:-count:2], saved[-count:]
        lengths, mixed_grad = (layout.mask.queries, layout.mask.keys), mm(grad, output)
        grads = [layout.empty(rows, lengths[n], rows.size(1)) for n, rows in enumerate(projected)]
        heads = (*layout.qkv(projected), layout.heads(mixed_grad, lengths[0]), *layout.qkv(grads))
        attention.backward(layout.problem, *heads, layout.scratch.data_ptr())
        input_grads = [mm(own, weight) for own, weight in zip(grads, weights, strict=True)]
        weight_grads = [
            part
            for own, rows in zip(grads, inputs, strict=True)
            for part in mm(own.T, rows).float().split(output.size(1))
        ]
        memory_grad = input_grads[1] if ctx.crosses else None
        return None, input_grads[0], memory_grad, *weight_grads, mm(grad.T, mixed)


def _covers(module: MultiHeadAttention, config: ModelConfig) -> bool:
    """Its parts must have passed their own checks, which try more inputs than this one's."""
    projections = (module.query, module.key, module.value, module.output)
    rope_passed = config.positions != "rotary" or has_kernel(module.rope, "forward")
    return (
        has_kernel(module, "attend_heads")
        and rope_passed
        and is_plain(module.rope, RoPE)
        and all(is_plain(part, nn.Linear) and part.bias is None for part in projections)
        and all(is_plain(norm, nn.Identity) for norm in (module.query_norm, module.key_norm))
        and module.group_size == 1
        and module.head_width % 32 == 0
        and config.positions != "relative"
    )


def _trials(module: MultiHeadAttention, config: ModelConfig) -> Iterator[Arguments]:
    x, cpu = torch.randn(2, 19, config.width), torch.device("cpu")
    is_token = torch.arange(19) < torch.tensor([[19], [5]])
    angles = rope_angles(torch.arange(19)[None], config) if config.positions == "rotary" else None
    if config.architecture != "encoder":
        yield x, Mask(19, 19, cpu, causal=True), {"angles": angles}
    if config.architecture != "decoder":
        yield x, Mask(19, 19, cpu, False, is_token), {"angles": angles}
    if config.architecture == "encoder-decoder":
        yield torch.randn(2, 3, config.width), Mask(3, 19, cpu, False, is_token), {"memory": x}


ATTENTION_LAYER = Kernel(
    "attention layer",
    "`MultiHeadAttention` in model/attention.py",
    MultiHeadAttention,
    "forward",
    attention_layer,
    _trials,
    _covers,
)
