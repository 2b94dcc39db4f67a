"""A few results on fixed weights and inputs. Code that changes them is other code."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tfm.model.adamw import adamw_step
from tfm.model.config import ModelConfig
from tfm.model.loss import cross_entropy
from tfm.model.shapes import count_parameters
from tfm.model.transformer import Transformer

VOCAB_SIZE = 64
OUTPUTS = 96
MOST_TOKENS = 512  # a change that shows only further into a text is missed
MOST_PARAMETERS = 20_000_000  # a larger network is cut to two layers, so that opening stays quick
TOLERANCE = 2e-4  # of the largest output; another processor's rounding stays well below it


@torch.no_grad()
def probe_network(config: ModelConfig) -> list[float | None]:
    config = dataclasses.replace(config, vocab_size=VOCAB_SIZE)
    if count_parameters(config) > MOST_PARAMETERS:
        few: dict[str, Any] = {
            "layers": min(config.layers, 2),
            "encoder_layers": min(config.encoder_layers, 2),
        }
        config = dataclasses.replace(config, **few)
    random = np.random.RandomState(0)  # numpy promises never to change this generator's numbers
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        network = Transformer(config).eval()
        for _, weight in sorted(network.named_parameters()):
            noise = torch.from_numpy(random.standard_normal(weight.shape))
            weight.copy_(1 + noise / 4 if weight.dim() == 1 else noise / weight.size(-1) ** 0.5)
        ids = torch.from_numpy(random.randint(VOCAB_SIZE, size=(2, MOST_TOKENS), dtype=np.int64))
        ids = ids[:, : config.context]
        torch.default_generator.manual_seed(0)  # for code that draws random numbers
        memory = network.encode(ids.flip(0)) if config.encoder_layers else None
        outputs = network(ids, memory=memory).flatten()
    return _numbers(outputs[torch.linspace(0, len(outputs) - 1, OUTPUTS).long()])


@torch.no_grad()
def probe_learning() -> list[float | None]:
    """A loss, and a step of the optimizer."""
    values = torch.arange(16.0).sin().view(4, 4)
    loss = cross_entropy(3 * values, torch.tensor([3, 0, 1, 1]))
    weight, gradient, mean, root = values
    moved = adamw_step(weight, gradient, mean, root**2, 3, 0.5, (0.8, 0.9), 0.3, 0.4)
    return _numbers(torch.cat([result.flatten() for result in (loss, *moved)]))


def _numbers(values: Tensor) -> list[float | None]:
    return [number if math.isfinite(number) else None for number in values.double().tolist()]


def is_close(found: list[float | None], stored: list[float | None]) -> bool:
    if len(found) != len(stored):
        return False
    new, old = np.array(found, dtype=float), np.array(stored, dtype=float)
    margin = TOLERANCE * np.abs(np.nan_to_num(old)).max()
    return bool(np.allclose(new, old, rtol=0, atol=margin, equal_nan=True))
