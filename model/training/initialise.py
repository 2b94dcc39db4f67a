"""The random weights that training starts from."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tfm.model.config import ModelConfig
from tfm.model.shapes import weight_shapes
from tfm.model.switches import adapt_initial_weights


def initial_weights(
    config: ModelConfig,
    seed: int,
    spellings: Sequence[bytes] | None = None,
    only: tuple[str, ...] | None = None,
) -> dict[str, Tensor]:
    """With the tokens' `spellings`, tokens that begin or end alike start with like embeddings.

    `only` asks for just the weights whose names start so, such as those of a new output head.
    """
    random = torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in weight_shapes(config).items():
        if only is not None and not name.startswith(only):
            continue
        if len(shape) == 1:
            weights[name] = torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        else:
            weights[name] = torch.randn(shape, generator=random) * _std(name, shape, config)
    if spellings:
        _share_by_spelling(weights["embedding.tokens.weight"], spellings, random)
    if only is None:
        adapt_initial_weights(weights, config, random)
    return weights


def _share_by_spelling(table: Tensor, spellings: Sequence[bytes], random: torch.Generator) -> None:
    """Mix in one random vector for each token's first byte, and one for its last.

    A model cannot see inside a token, and would have to learn from many examples that " the" and
    " a" both begin a word. The shares were tuned on validation text, and keep the table's variance.
    """
    first, last = torch.randn(2, 256, table.size(1), generator=random) * table.std()
    ends = torch.tensor([(text[0], text[-1]) if text else (0, 0) for text in spellings])
    table.mul_(0.5).add_(first[ends[:, 0]] + last[ends[:, 1]], alpha=0.6)


def _std(name: str, shape: tuple[int, ...], config: ModelConfig) -> float:
    if name.endswith((".output.weight", ".down.weight")) and config.norm_position == "pre":
        return 0.0  # each block begins by adding nothing, so depth does no harm at first
    if name.startswith("embedding.") and not name.startswith("embedding.tokens"):
        return 0.3 * config.embedding_scale / math.sqrt(config.width)
    return 0.6 / math.sqrt(shape[1])
