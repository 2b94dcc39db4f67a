"""The random weights that training starts from."""

import math

import torch
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.shapes import weight_shapes


def initial_weights(config: ModelConfig, seed: int) -> dict[str, Tensor]:
    random = torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in weight_shapes(config).items():
        if len(shape) == 1:
            weights[name] = torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        else:
            weights[name] = torch.randn(shape, generator=random) * _spread(name, shape, config)
    return weights


def _spread(name: str, shape: tuple[int, ...], config: ModelConfig) -> float:
    if name.endswith((".output.weight", ".down.weight")) and config.norm_position == "pre":
        return 0.0  # each block begins by adding nothing, so depth does no harm at first
    if name.startswith("embedding.") and not name.startswith("embedding.tokens"):
        return 0.3 * config.embedding_scale / math.sqrt(config.width)
    return 0.6 / math.sqrt(shape[1])
