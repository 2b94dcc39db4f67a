"""AdamW (Loshchilov and Hutter 2019): how a gradient changes a weight."""

from torch import Tensor

from tfm.tokenizer.common.replaceable import replaceable


@replaceable
def adamw_step(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    power: Tensor,
    step: int,
    rate: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Move a weight by its mean gradient over its gradient's typical size. Steps count from 1.

    `mean` and `power` are running averages, of the gradient and of its square.
    """
    beta1, beta2 = betas
    mean = beta1 * mean + (1 - beta1) * gradient
    power = beta2 * power + (1 - beta2) * gradient**2
    # Both averages start at zero, so they are too small at first. This is the bias correction.
    corrected_mean = mean / (1 - beta1**step)
    corrected_power = power / (1 - beta2**step)
    update = corrected_mean / (corrected_power.sqrt() + eps)
    return weight * (1 - rate * decay) - rate * update, mean, power
