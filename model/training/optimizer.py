"""How gradients change weights: Muon for the blocks' matrices, AdamW for all else.

These are not `torch.optim` classes because making one of those imports torch's compiler, which
takes as long as a short run's training, and its Muon handles one matrix at a time.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tfm.model.training.adamw import step_all
from tfm.model.training.distributed import gather, local, own_rows

# Each round maps every singular value s to a·s + b·s³ + c·s⁵. Steep rounds lift the small
# values, and a gentler one gathers them all near 1. More rounds trained no better.
NEWTON_SCHULZ = ((4.0848, -6.8946, 2.9270), (3.7418, -5.5913, 2.3037), (2.8769, -3.1427, 1.2046))

Weights = dict[str, Tensor]


def orthogonalise(matrices: Tensor) -> Tensor:
    """Keep each matrix's directions, and make all about equally strong. (n, rows, columns)"""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    for index, (a, b, c) in enumerate(NEWTON_SCHULZ):
        gram = x @ x.mT
        if index == 0:  # the rounds need singular values of at most 1
            scale = (torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True) + 1e-20).rsqrt()
            x, gram = x * scale, gram * scale.square()
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        x = polynomial @ x
    return x.mT if tall else x


def _zeros_like(weights: Weights) -> Weights:
    return {name: torch.zeros_like(local(weight)) for name, weight in weights.items()}


def _gradients(weights: Weights) -> list[Tensor]:
    return [local(weight.grad) for weight in weights.values() if weight.grad is not None]


@dataclass
class Muon:
    """Momentum, orthogonalised, so that rare directions learn as fast as common ones.

    Jordan et al. (2024), with each row's step evened out over time as in NorMuon. One instance
    takes matrices of one shape, and handles them as one batch.
    """

    weights: Weights
    rate: float
    decay: float
    dtype: torch.dtype = torch.float32
    momentum: float = 0.9  # below the usual 0.95, which lags in runs of a few hundred steps
    row_beta: float = 0.95  # how slowly each row's typical size is forgotten

    def __post_init__(self) -> None:
        self._like = next(iter(self.weights.values()))
        self._velocity = torch.stack(list(_zeros_like(self.weights).values()))
        self._row_power = torch.zeros_like(self._velocity[:, :, :1])
        self.state = {
            "velocity": dict(zip(self.weights, self._velocity, strict=True)),
            "row_power": dict(zip(self.weights, self._row_power, strict=True)),
        }

    def step(self, step: int, multiplier: float) -> None:
        gradients = torch.stack(_gradients(self.weights))
        self._velocity.lerp_(gradients, 1 - self.momentum)
        ahead = gradients.lerp_(self._velocity, self.momentum).to(self.dtype)  # Nesterov
        update = orthogonalise(gather(ahead, self._like, dim=1))
        update = own_rows(update, self._like, dim=1).float()

        self._row_power.lerp_((update * update).sum(dim=2, keepdim=True), 1 - self.row_beta)
        update *= (self._row_power / (1 - self.row_beta**step) + 1e-12).rsqrt()

        rate, weights = self.rate * multiplier, [local(w) for w in self.weights.values()]
        torch._foreach_mul_(weights, 1 - rate * self.decay)
        torch._foreach_add_(weights, update.unbind(), alpha=-rate)


@dataclass
class AdamW:
    """Each weight moves by its mean gradient over its gradient's typical size."""

    weights: Weights
    rate: float
    decay: float
    betas: tuple[float, float] = (0.9, 0.98)  # with `eps` below, those of the 2017 paper

    def __post_init__(self) -> None:
        self.state = {"mean": _zeros_like(self.weights), "power": _zeros_like(self.weights)}

    def step(self, step: int, multiplier: float) -> None:
        weights = [local(weight) for weight in self.weights.values()]
        means, powers = (list(self.state[kind].values()) for kind in ("mean", "power"))
        gradients, rate = _gradients(self.weights), self.rate * multiplier
        step_all(weights, gradients, means, powers, step, rate, self.betas, 1e-9, self.decay)


def make_optimizers(
    weights: Weights, muon: bool, rate: float, other_rate: float, decay: float, dtype: torch.dtype
) -> list[Muon | AdamW]:
    """`rate` is for the blocks' matrices, and `other_rate` for embeddings, norms and biases."""
    matrices: dict[torch.Size | None, Weights] = defaultdict(dict)
    tables: Weights = {}
    vectors: Weights = {}
    for name, weight in weights.items():
        if weight.ndim == 1:
            vectors[name] = weight
        elif ".blocks." in name:
            matrices[weight.shape if muon else None][name] = weight
        else:
            tables[name] = weight
    optimizers: list[Muon | AdamW] = [
        Muon(group, rate, decay, dtype) if muon else AdamW(group, rate, decay)
        for group in matrices.values()
    ]
    optimizers += [AdamW(tables, other_rate, decay), AdamW(vectors, other_rate, 0.0)]
    return [optimizer for optimizer in optimizers if optimizer.weights]


def lr_multiplier(schedule: str, step: int, warmup: int, progress: float) -> float:
    """The learning-rate schedule, which multiplies the peak rate. `step` counts from 1."""
    rising = min(1.0, step / max(warmup, 1))
    if schedule == "inverse-root":  # the 2017 paper's
        return min(rising, math.sqrt(max(warmup, 1) / step))
    if schedule == "linear":  # flat for the first 30% of the run, then down to zero
        return rising * min(1.0, (1 - progress) / 0.7)
    if schedule == "cosine":  # half a wave, from the peak down to zero
        return rising * (1 + math.cos(math.pi * progress)) / 2
    return rising


class WeightAverage:
    """A moving average of the weights, which is less noisy than the last step's weights.

    It remembers about the last `share` of the steps so far, so it needs no known end.
    """

    EVERY = 4  # steps; neighbouring ones hardly differ

    def __init__(self, weights: Weights, share: float) -> None:
        self.weights, self.share = weights, share
        self.means = {name: local(weight).clone() for name, weight in weights.items() if share}

    def update(self, step: int) -> None:
        memory = self.share * step
        if self.means and (step % self.EVERY == 0 or memory <= self.EVERY):
            weights = [local(weight) for weight in self.weights.values()]
            torch._foreach_lerp_(list(self.means.values()), weights, min(1, self.EVERY / memory))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the weights hold their averages."""
        trained = {name: local(self.weights[name]).clone() for name in self.means}
        for name, mean in self.means.items():
            local(self.weights[name]).copy_(mean)
        yield
        for name, weight in trained.items():
            local(self.weights[name]).copy_(weight)


class LossScaler:
    """In fp16 small gradients round to zero, so the loss is scaled up first.

    An overflow skips the step and halves the scale, which then grows again. torch's GradScaler does
    the same, but it works only with `torch.optim` optimizers.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.scale = 1024.0 if enabled else 1.0
        self._skipped_in_a_row = 0

    @property
    def is_stuck(self) -> bool:
        """Twenty halvings have not helped, so the scale is not the trouble."""
        return self._skipped_in_a_row >= 20

    def overflowed(self, gradient_norm: Tensor) -> bool:
        """Whether to skip this step. Only fp16 waits for the GPU to say."""
        if not self.enabled:
            return False
        finite = bool(gradient_norm.isfinite())
        self._skipped_in_a_row = 0 if finite else self._skipped_in_a_row + 1
        # It doubles in 1,000 steps. Rounding to the stored float32 keeps resuming exact.
        self.scale = float(torch.tensor(self.scale * (2 ** (1 / 1000) if finite else 0.5)))
        return not finite

    def resume(self, scale: float) -> None:
        """A run that was saved in another precision has stored 1, which is no use to fp16."""
        if self.enabled and scale > 1:
            self.scale = scale
