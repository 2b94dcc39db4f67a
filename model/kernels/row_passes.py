"""Compiled versions of three training kernels, which make one pass over memory where torch makes
several. They equal `RMSNorm.forward`, `FeedForward.forward` and `summed_loss`.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from tfm.model.kernels import feed_forward, norms
from tfm.model.kernels.compiled import rows
from tfm.model.kernels.compiled.vectors import LANES
from tfm.model.kernels.matmul import mm
from tfm.model.norms import RMSNorm


def rms_norm(module: RMSNorm, x: Tensor) -> Tensor:
    return _RMSNorm.apply(x.contiguous(), module.weight, module.eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        out, ctx.eps = torch.empty_like(x), eps
        rows.rms_norm(*_described(x), gain.data_ptr(), eps, out.data_ptr())
        ctx.save_for_backward(x, gain)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain = ctx.saved_tensors
        grads = (grad.contiguous(), torch.empty_like(x), torch.zeros_like(gain))
        addresses = (tensor.data_ptr() for tensor in grads)
        rows.rms_norm_backward(*_described(x), gain.data_ptr(), ctx.eps, *addresses)
        return grads[1], grads[2], None


class _SquaredReluNetwork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        wide = mm(x, up.T)
        rows.squared_relu(wide.data_ptr(), wide.numel(), wide.element_size())
        ctx.save_for_backward(x, up, down, wide)
        return mm(wide, down.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, up, down, wide = ctx.saved_tensors
        inner = mm(grad, down)
        rows.squared_relu_backward(
            wide.data_ptr(), wide.numel(), wide.element_size(), inner.data_ptr()
        )
        return mm(inner, up), mm(inner.T, x), mm(grad.T, wide)


def errors(logits: Tensor, targets: Tensor, wanted: float) -> tuple[Tensor, float]:
    """As `errors` in loss.py. The logits are overwritten."""
    scratch, targets = torch.empty(logits.size(1) + LANES), targets.contiguous()
    if logits.size(1) < LANES or not 0 <= targets.min() <= targets.max() < logits.size(1):
        raise IndexError("A target is outside the vocabulary.")  # compiled code would not notice
    _, _, width, size = _described(logits)
    where = (logits.data_ptr(), len(targets), width, size, targets.data_ptr())
    return logits, rows.cross_entropy(*where, wanted, scratch.data_ptr())


def _described(x: Tensor) -> tuple[int, int, int, int]:
    return x.data_ptr(), x.numel() // x.size(-1), x.size(-1), x.element_size()


RMS_NORM = dataclasses.replace(
    norms.RMS_NORM, run=rms_norm, covers=lambda module, config: len(module.weight) % LANES == 0
)
FEED_FORWARD = dataclasses.replace(
    feed_forward.FEED_FORWARD,
    run=functools.partial(feed_forward.feed_forward, network=_SquaredReluNetwork),
    covers=lambda module, config: (
        feed_forward.FEED_FORWARD.covers(module, config) and config.ff_width % LANES == 0
    ),
)
