"""`adamw_step` for many weights at once. torch's fused step is its kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from tfm.model.adamw import adamw_step
from tfm.model.kernels.switch import kernels_enabled
from tfm.tokenizer.common.replaceable import replaced


@torch.no_grad()
def step_all(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    powers: list[Tensor],
    *settings: Any,
) -> None:
    """Take one step in place. The `settings` are those of `adamw_step`, from `step` to `decay`."""
    if kernels_enabled() and "adamw_step" not in replaced() and _fused_agrees(adamw_step):
        _fused(weights, gradients, means, powers, *settings)
        return
    for weight, gradient, mean, power in zip(weights, gradients, means, powers, strict=True):
        results = adamw_step(weight, gradient, mean, power, *settings)
        for tensor, result in zip((weight, mean, power), results, strict=True):
            tensor.copy_(result)


def _fused(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    powers: list[Tensor],
    step: int,
    rate: float,
    betas: Sequence[float],
    eps: float,
    decay: float,
) -> None:
    steps_so_far = torch.full((len(weights),), step - 1.0, device=weights[0].device)
    adamw(
        *(weights, gradients, means, powers, [], list(steps_so_far)),
        fused=True,
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=rate,
        weight_decay=decay,
        eps=eps,
        maximize=False,
    )


@functools.cache
def _fused_agrees(readable: Any) -> bool:
    """False after an edit to `adamw_step`, which must then be the code that runs."""
    settings = (3, 0.1, (0.9, 0.98), 0.01, 0.5)
    weight, gradient, mean, power = torch.linspace(0.01, 9, 16).view(4, 4).T.contiguous().unbind()
    gradient = gradient * torch.tensor([1, -1, 0.01, -30])
    expected = readable(weight.clone(), gradient, mean.clone(), power.clone(), *settings)
    _fused([weight], [gradient], [mean], [power], *settings)
    return all(map(torch.allclose, (weight, mean, power), expected))
