"""Equals `summed_loss` in model/evaluation/loss.py."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.embeddings import LMHead
from tfm.model.kernels.checking import (
    is_plain,
    readable_copy,
    require,
    same_results,
    set_aside,
    trial,
)
from tfm.model.kernels.formats import TILE
from tfm.model.kernels.matmul import ROW_STEP, addmm_, as_rows, computing_dtype, mm
from tfm.model.kernels.switch import kernels_enabled
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.notices import Notify

LOGITS_IN_CACHE = 2**19  # so many are computed at a time
TRIAL_VOCAB_SIZE = 67
CANDIDATE_STEP = 32  # torch compiles a 16-bit product anew for each shape, so shapes are rounded up

SummedLoss = Callable[..., Tensor]
Errors = Callable[[Tensor, Tensor, float], tuple[Tensor, float]]


def choose_loss(
    readable: SummedLoss, network: Transformer, compiled: bool, notify: Notify
) -> SummedLoss:
    """The kernel, if it covers this network's head and agrees with `readable` on it."""
    config = network.config
    if (
        not kernels_enabled()
        or config.output_head != "language"
        or config.prediction_layer
        or not is_plain(network.head, LMHead)
    ):
        return readable
    kernel = functools.partial(summed_loss, errors)
    announced: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if compiled and config.vocab_size >= TILE:
        from tfm.model.kernels import row_passes
        from tfm.model.kernels.compiled.launch import announcing

        kernel, announced = functools.partial(summed_loss, row_passes.errors), announcing(notify)
    with trial(gradients=True), announced:
        small = readable_copy(network)
        table = nn.Linear(config.width, TRIAL_VOCAB_SIZE, bias=False)
        (small.embedding if config.tie_embeddings else small.head).tokens = table
        targets = torch.randint(TRIAL_VOCAB_SIZE, (8,))
        candidates = (torch.arange(3, 63, 3), torch.rand(20))
        for scale, *options in (
            (1, targets, 0.0),
            (20, targets, 0.1),  # an edit may touch only large logits
            (1, targets % 20, 0.1, candidates),
        ):
            arguments = (small, scale * torch.randn(8, config.width), *options)
            require(same_results(readable, kernel, arguments, table.parameters()))
        return kernel
    notify(set_aside("loss", "the logits and the loss in model/evaluation/loss.py"))
    return readable


def summed_loss(
    errors: Errors,
    network: Transformer,
    hidden: Tensor,
    targets: Tensor,
    smoothing: float,
    candidates: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Every target must be a token: padding is taken out first. Only candidates get logits."""
    dtype = computing_dtype(hidden)
    table = (network.embedding if network.config.tie_embeddings else network.head).tokens.weight
    if network.config.output_scale != 1:
        hidden = hidden * network.config.output_scale
    if not torch.is_grad_enabled():
        table = table.detach()  # or its gradient would be computed, and never used
    bias, vocab_size = None, len(table)
    if candidates is not None:
        tokens, correction = candidates
        vocab_size, missing = len(tokens), -len(tokens) % CANDIDATE_STEP
        table = table.index_select(0, F.pad(tokens, (0, missing)))
        bias = F.pad(correction, (0, missing), value=-1e9).to(dtype)  # fillers get no probability
    with torch.autocast("cpu", enabled=False):
        x, table = hidden.to(dtype), table.to(dtype)
        return _CrossEntropy.apply(x, table, bias, vocab_size, targets, smoothing, errors)


def errors(logits: Tensor, targets: Tensor, wanted: float) -> tuple[Tensor, float]:
    """The logits' gradient (the probabilities, less `wanted` at each target) and the summed loss.

    Rows beyond the last target are padding. Their inputs are zeros, so the table learns nothing
    from them.
    """
    error, chosen = logits.softmax(dim=-1), (torch.arange(len(targets)), targets)
    losses = -error[chosen].float().log()
    if len(far := losses.gt(80).nonzero()[:, 0]):  # so small a probability has lost its digits
        losses[far] = F.cross_entropy(logits[far].float(), targets[far], reduction="none")
    error[chosen] -= wanted
    return error, losses.sum().item()


class _CrossEntropy(torch.autograd.Function):
    """Fused linear cross-entropy: the loss of `x · tableᵀ + bias`, a few rows at a time.

    `forward` computes the gradients too, so the logits are never all stored. Their gradient is the
    probabilities minus the (smoothed) targets. The table's rows beyond `vocab_size` are fillers.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        table: Tensor,
        bias: Tensor | None,
        vocab_size: int,
        targets: Tensor,
        smoothing: float,
        errors: Errors,
    ) -> Tensor:
        count, loss = len(x), 0.0
        x = as_rows(x)
        x_grad = torch.zeros_like(x)
        table_grad = torch.zeros_like(table) if ctx.needs_input_grad[1] else None
        step = ROW_STEP * max(2, LOGITS_IN_CACHE // len(table) // ROW_STEP)
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            error, part = errors(mm(x[rows], table.T, bias), targets[rows], 1 - smoothing)
            loss += part
            if ctx.needs_input_grad[0]:
                x_grad[rows] = mm(error, table)
            if table_grad is not None:
                addmm_(table_grad, error.T, x[rows])
        if smoothing:  # the share that is spread over all tokens, without touching each logit
            x_grad.sub_(table[:vocab_size].mean(dim=0), alpha=smoothing)
            if table_grad is not None:
                table_grad[:vocab_size].sub_(x.sum(dim=0), alpha=smoothing / vocab_size)
        ctx.save_for_backward(x_grad[:count], table_grad)
        return torch.tensor(loss)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, table_grad = ctx.saved_tensors
        return x_grad * grad, None if table_grad is None else table_grad * grad, *[None] * 5
