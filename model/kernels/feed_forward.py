"""Equals `FeedForward.forward` in model/layers.py, for the squared ReLU that tfm trains with."""

from typing import Any

import torch
from torch import Tensor, nn

from tfm.model.config import ModelConfig
from tfm.model.kernels.checking import Arguments, Kernel, is_plain, trial_vectors
from tfm.model.kernels.matmul import as_rows, computing_dtype, from_rows
from tfm.model.layers import FeedForward


def feed_forward(module: FeedForward, x: Tensor) -> Tensor:
    dtype = computing_dtype(x)
    up, down = module.up.weight.to(dtype), module.down.weight.to(dtype)
    return from_rows(_SquaredReluNetwork.apply(as_rows(x.to(dtype)), up, down), x)


class _SquaredReluNetwork(torch.autograd.Function):
    """relu(x · upᵀ)² · downᵀ, whose gradient takes one pass over the wide layer, not four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        positive = (x @ up.T).relu_()
        squared = positive * positive
        ctx.save_for_backward(x, up, down, positive, squared)
        return squared @ down.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, up, down, positive, squared = ctx.saved_tensors
        inner = (grad @ (2 * down)).mul_(positive)  # the slope of relu(h)² is 2·relu(h)
        return inner @ up, inner.T @ x, grad.T @ squared


def _covers(module: FeedForward, config: ModelConfig) -> bool:
    default = config.activation == "relu2" and not config.gated and not config.bias
    return default and is_plain(module.up, nn.Linear) and is_plain(module.down, nn.Linear)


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
