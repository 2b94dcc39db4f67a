"""Equals `FeedForward.forward` in model/layers.py."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.config import ModelConfig
from tfm.model.hooks import NO_HOOKS, HookPoints
from tfm.model.kernels.checking import (
    Arguments,
    Kernel,
    is_plain,
    readable_copy,
    trial_vectors,
    with_random_weights,
)
from tfm.model.kernels.matmul import as_rows, computing_dtype, from_rows, mm
from tfm.model.layers import FeedForward

TRIAL_WIDTH = 64
IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "relu2": lambda x: x.relu_().square_(),
    "gelu": torch.ops.aten.gelu_,
    "gelu-tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "silu": partial(F.silu, inplace=True),
}


def in_place(module: FeedForward, x: Tensor, hook: HookPoints = NO_HOOKS) -> Tensor:
    """For inference: without gradients, the wide layer can be overwritten instead of copied."""
    if hook or torch.is_grad_enabled():
        return FeedForward.forward(module, x, hook)
    activation = IN_PLACE[module.config.activation]
    if module.gate is None:
        return module.down(activation(module.up(x)))
    return module.down(activation(module.gate(x)).mul_(module.up(x)))


def feed_forward(
    module: FeedForward, x: Tensor, hook: HookPoints = NO_HOOKS, network: Any = None
) -> Tensor:
    """For training, with the squared ReLU of tfm's own models."""
    if hook:
        return FeedForward.forward(module, x, hook)
    dtype = computing_dtype(x)
    up, down = module.up.weight.to(dtype), module.down.weight.to(dtype)
    return from_rows((network or _SquaredReluNetwork).apply(as_rows(x.to(dtype)), up, down), x)


class _SquaredReluNetwork(torch.autograd.Function):
    """relu(x · upᵀ)² · downᵀ, whose gradient takes one pass over the wide layer, not four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        positive = mm(x, up.T).relu_()
        squared = positive * positive
        ctx.save_for_backward(x, up, down, positive, squared)
        return mm(squared, down.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, up, down, positive, squared = ctx.saved_tensors
        inner = mm(grad, 2 * down).mul_(positive)  # the slope of relu(h)² is 2·relu(h)
        return mm(inner, up), mm(inner.T, x), mm(grad.T, squared)


def _covers(module: FeedForward, config: ModelConfig) -> bool:
    default = config.activation == "relu2" and not config.gated and not config.bias
    return default and is_plain(module.up, nn.Linear) and is_plain(module.down, nn.Linear)


def _covers_in_place(module: FeedForward, config: ModelConfig) -> bool:
    watched = any(part._forward_hooks for part in module.children())  # a hook may keep an output
    return config.activation in IN_PLACE and not watched


def _narrowed(module: FeedForward) -> FeedForward:
    """The module with small random projections: a large model's would take long to multiply."""
    module, config = readable_copy(module), module.config
    module.up = nn.Linear(config.width, TRIAL_WIDTH, config.bias)
    module.gate = None if module.gate is None else nn.Linear(config.width, TRIAL_WIDTH, config.bias)
    module.down = nn.Linear(TRIAL_WIDTH, config.width, config.bias)
    return with_random_weights(module)


def _trials(module: FeedForward, config: ModelConfig) -> list[Arguments]:
    vectors = trial_vectors(config.width)
    return [(vectors,), (vectors[:, :2].clone(),)]  # the huge vectors would drown others' gradients


FEED_FORWARD = Kernel(
    "feed-forward",
    "`FeedForward` in model/layers.py",
    FeedForward,
    "forward",
    feed_forward,
    _trials,
    _covers,
)
FEED_FORWARD_IN_PLACE = dataclasses.replace(
    FEED_FORWARD, run=in_place, covers=_covers_in_place, smaller=_narrowed
)
