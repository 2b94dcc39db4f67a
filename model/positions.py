"""Attention alone cannot tell word order. Sinusoids and RoPE are the fixed ways to tell it.

Both use waves whose lengths run from a few tokens to many thousands, like the hands of a clock.
Positions can also be learned: as a bias for each distance (`RelativePositionBias`), or as a second
embedding table (see `embeddings`).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tfm.model.config import ModelConfig, RotaryScaling
from tfm.tokenizer.common.replaceable import replaceable


def frequencies(width: int, base: float = 10_000.0, device: torch.device | None = None) -> Tensor:
    """Radians per position, one for each pair of dimensions: 1 / base^(2i / width)."""
    return 1.0 / base ** (torch.arange(0, width, 2, device=device).float() / width)


@replaceable
def sinusoidal(positions: Tensor, width: int) -> Tensor:
    """The 2017 paper's vectors, (…) → (…, width): sines in even dimensions, cosines in odd."""
    angles = positions[..., None] * frequencies(width, device=positions.device)
    waves = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)  # sin, cos, sin, cos, …
    return waves[..., :width]  # an odd width has no room for the last cosine


@replaceable
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding (Su et al. 2021): turn each query and key by its position's angles.

    Their dot product then depends on how far apart two tokens are, not on where they are.
    """
    a, b = x.chunk(2, dim=-1)  # each (a[i], b[i]) is a point in a plane
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def rotary_frequencies(config: ModelConfig, device: torch.device | None = None) -> Tensor:
    plain = frequencies(config.rotary_width, config.rotary_base, device)
    return plain if config.rotary_scaling is None else _stretch(plain, config.rotary_scaling)


def _stretch(plain: Tensor, scaling: RotaryScaling) -> Tensor:
    """For a longer context, Llama 3 slows the slow waves further, and keeps the fast ones."""
    turns = scaling.original_context * plain / (2 * math.pi)  # over the context it was trained on
    low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return kept * plain + (1 - kept) * plain / scaling.factor


class Angles(NamedTuple):
    """How far RoPE turns each pair of dimensions: (batch, 1, tokens, pairs), for all heads."""

    cos: Tensor
    sin: Tensor


def rope_angles(positions: Tensor, config: ModelConfig) -> Angles:
    """The angles for positions (batch, tokens). Every layer uses the same ones."""
    angles = positions[:, None, :, None] * rotary_frequencies(config, positions.device)
    return Angles(angles.cos(), angles.sin())


class RoPE(nn.Module):
    def forward(self, x: Tensor, angles: Angles) -> Tensor:
        """Some models, such as Pythia, turn only the first dimensions of a head."""
        turned = 2 * angles.cos.size(-1)
        return torch.cat([rope(x[..., :turned], *angles), x[..., turned:]], dim=-1)


class RelativePositionBias(nn.Module):
    """T5's positions (Raffel et al. 2020): a head learns how much it likes each distance to a key.

    Distances are sorted into buckets, and the bucket's number is added to the attention score.
    All the blocks of a stack share one table.
    """

    def __init__(self, config: ModelConfig, causal: bool) -> None:
        super().__init__()
        self.config, self.causal = config, causal
        self.table = nn.Embedding(config.position_buckets, config.heads)

    def forward(self, queries: int, keys: int) -> Tensor:
        """(1, heads, queries, keys). The queries are the last of the keys."""
        key = torch.arange(keys, device=self.table.weight.device)
        offsets = key - key[-queries:, None]
        bias = self.table(self.buckets(offsets)).permute(2, 0, 1)[None]
        return bias.contiguous()  # as a GPU's fused attention needs it

    def buckets(self, offsets: Tensor) -> Tensor:
        """The bucket of each offset, which is the key's position minus the query's."""
        count, farthest = self.config.position_buckets, self.config.max_distance
        if self.causal:
            return distance_buckets((-offsets).clamp(min=0), count, farthest)
        half = count // 2  # an encoder keeps the upper half for keys that come after the query
        return distance_buckets(offsets.abs(), half, farthest) + half * (offsets > 0)


def distance_buckets(distances: Tensor, count: int, farthest: int) -> Tensor:
    """Near distances get a bucket each. Far ones share buckets that widen on a log scale.

    >>> distance_buckets(torch.tensor([0, 1, 3, 4, 7, 8, 16, 32, 999]), count=8, farthest=64)
    tensor([0, 1, 3, 4, 4, 5, 6, 7, 7])
    """
    near = count // 2
    way_to_farthest = (distances.clamp(min=near) / near).log() / math.log(farthest / near)
    far = near + (way_to_farthest * (count - near)).long()
    return torch.where(distances < near, distances, far.clamp(max=count - 1))
