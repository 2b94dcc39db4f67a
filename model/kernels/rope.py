"""Equals `RoPE.forward` in model/positions.py."""

from typing import Any

import torch
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.kernels.checking import Arguments, Kernel
from tfm.model.positions import Angles, RoPE, rope_angles


def rope(module: RoPE, x: Tensor, angles: Angles) -> Tensor:
    cos, sin = (part.to(x.dtype) for part in angles)
    if 2 * cos.size(-1) < x.size(-1):  # partial RoPE
        return RoPE.forward(module, x, Angles(cos, sin))
    cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
    return _Rotate.apply(x, cos, sin) if torch.is_grad_enabled() else _rotate(x, cos, sin, 1)


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the same rotation backwards, so `x` need not be kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    partners = x.roll(x.size(-1) // 2, dims=-1)
    return (x * cos).addcmul_(partners, sin, value=direction)


def _trials(module: RoPE, config: ModelConfig) -> list[Arguments]:
    positions = torch.tensor([[0, 1, 2, 37, config.context - 1]] * 2)
    x = torch.randn(2, config.heads, 5, config.head_width)
    return [(x, rope_angles(positions, config))]


ROPE = Kernel(
    "RoPE",
    "`RoPE` in model/positions.py",
    RoPE,
    "forward",
    rope,
    _trials,
    covers=lambda module, config: config.positions == "rotary",
)
