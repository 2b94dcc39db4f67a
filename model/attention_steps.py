"""Reaching the steps inside `attention`: hooks watch or replace them, and T5 changes the scores.

tfm's `attention` shows each step to its `hook` argument. A learner's has no such argument, so its
steps are reached from outside.
"""

import functools
import inspect
import math
from collections.abc import Callable

import torch
from torch import Tensor

from tfm.model.hooks import HookPoints
from tfm.tokenizer.common.replaceable import replaced

Attention = Callable[..., Tensor]
Step = Callable[[str, Tensor], Tensor]

STEPS = ("dot_products", "scaled", "position_bias", "masked", "weights")


def with_steps(
    attention: Attention, hook: HookPoints, scaled: bool, bias: Tensor | None
) -> Attention:
    """`attention` with hooks. T5 leaves the scores unscaled, and adds a `bias` for distances."""
    if scaled and bias is None and not any(hook.prefix + name in hook.hooks for name in STEPS):
        return attention
    dot_products: list[Tensor] = []

    def step(name: str, value: Tensor) -> Tensor:
        if name == "scaled" and not scaled:
            value = dot_products.pop()
        value = hook(name, value)
        if name == "dot_products" and not scaled:
            dot_products.append(value)
        if name == "scaled" and bias is not None:
            value = value + hook("position_bias", bias)
        return value

    if "attention" not in replaced() and _takes_hook(attention):
        return functools.partial(attention, hook=step)
    return functools.partial(_from_outside, attention, step)


@functools.cache
def _takes_hook(attention: Attention) -> bool:
    """False after a reader has pasted a textbook's function over tfm's."""
    return "hook" in inspect.signature(attention).parameters


def _from_outside(
    attention: Attention, step: Step, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None
) -> Tensor:
    """The weights and the result are the function's own. The scores are those of the formula."""

    def hide(scores: Tensor) -> Tensor:
        return scores if allowed is None else scores.masked_fill(~allowed, -torch.inf)

    dot_products, root = q @ k.mT, math.sqrt(q.size(-1))
    usual = hide(dot_products / root)
    scores = step("masked", hide(step("scaled", step("dot_products", dot_products) / root)))
    keys = k.size(-2)
    identity = torch.eye(keys, dtype=v.dtype, device=v.device).expand(*v.shape[:-2], -1, -1)
    if not torch.equal(scores, usual):
        # With the identity matrix as keys, the queries themselves become the dot products.
        visible = scores != -torch.inf
        queries = scores.masked_fill(~visible, 0) * math.sqrt(keys)
        return step("weights", attention(queries, identity, identity, visible)) @ v
    # With the identity matrix as values, the result is the weights. It is given in parts as wide
    # as the real values, because a function may count on that width.
    padded = torch.nn.functional.pad(identity, (0, -keys % v.size(-1)))
    parts = [attention(q, k, part.contiguous(), allowed) for part in padded.split(v.size(-1), -1)]
    weights = torch.cat(parts, dim=-1)[..., :keys]
    # A new idea may do more than multiply the values by the weights. That remainder is kept.
    remainder = attention(q, k, v, allowed) - weights @ v
    return step("weights", weights.clone()) @ v + remainder
