"""Attention alone cannot tell word order. These are the fixed ways to tell it.

Both use waves whose lengths run from a few tokens to many thousands, like the hands of a clock.
(Learned positions are just a second embedding table; see `embeddings`.)
"""

import math

import torch
from torch import Tensor

from tfm.model.config import ModelConfig, RotaryScaling


def frequencies(width: int, base: float = 10_000.0, device: torch.device | None = None) -> Tensor:
    """Radians per position, one for each pair of dimensions: 1 / base^(2i / width)."""
    return 1.0 / base ** (torch.arange(0, width, 2, device=device).float() / width)


def sinusoidal(positions: Tensor, width: int) -> Tensor:
    """The 2017 paper's vectors, (…) → (…, width): sines in even dimensions, cosines in odd."""
    angles = positions[..., None] * frequencies(width, device=positions.device)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :width]


def rotary_frequencies(config: ModelConfig, device: torch.device | None = None) -> Tensor:
    plain = frequencies(config.head_width, config.rotary_base, device)
    return plain if config.rotary_scaling is None else _stretch(plain, config.rotary_scaling)


def _stretch(plain: Tensor, scaling: RotaryScaling) -> Tensor:
    turns = scaling.original_context * plain / (2 * math.pi)  # over the context it was trained on
    low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return kept * plain + (1 - kept) * plain / scaling.factor


class Rotation:
    """Rotary positions: turn each query and key by an angle that grows with its position.

    Their dot product then depends on how far apart two tokens are, not on where they are.
    Dimension i is paired with dimension i + head_width / 2.
    """

    def __init__(
        self, positions: Tensor, config: ModelConfig, dtype: torch.dtype = torch.float32
    ) -> None:
        # (batch, tokens) → (batch, 1, tokens, head_width / 2), to broadcast over the heads
        angles = positions[:, None, :, None] * rotary_frequencies(config, positions.device)
        self.cos = torch.cat([angles.cos(), angles.cos()], dim=-1).to(dtype)
        self.sin = torch.cat([-angles.sin(), angles.sin()], dim=-1).to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        """Each pair (a, b) becomes (a·cos − b·sin, b·cos + a·sin)."""
        partners = x.roll(x.size(-1) // 2, dims=-1)
        return torch.addcmul(x * self.cos, partners, self.sin)
