"""Pieces of the network with hand-written gradients, for `fast`.

Autograd differentiates a formula one operation at a time, and each operation is a pass over
memory. Worked out on paper, the same gradients take far fewer passes.
"""

from typing import Any

import torch
from torch import Tensor

LOSS_CELLS = 2**19  # logits made at a time, so that they stay in the processor's cache


class Normalise(torch.autograd.Function):
    """RMS norm without its gain: y = x / rms(x)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
        scale = length.square_().div_(x.size(-1)).add_(eps).rsqrt_().to(x.dtype)
        y = x * scale
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Moving along y changes nothing, so that part of the gradient is taken out.
        y, scale = ctx.saved_tensors
        along = (grad * y).sum(dim=-1, keepdim=True)
        return torch.addcmul(grad, y, along, value=-1 / y.size(-1)).mul_(scale), None


class SquaredReluNetwork(torch.autograd.Function):
    """relu(x · upᵀ)² · downᵀ"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        positive = (x @ up.T).relu_()
        squared = positive * positive
        ctx.save_for_backward(x, up, down, positive, squared)
        return squared @ down.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, up, down, positive, squared = ctx.saved_tensors
        inner = (grad @ (2 * down)).mul_(positive)  # the slope of relu(h)² is 2·relu(h)
        return inner @ up, inner.T @ x, grad.T @ squared


class CrossEntropy(torch.autograd.Function):
    """The summed loss of `x · tableᵀ`, whose gradient is just probabilities minus targets.

    The gradient is that of the label-smoothed loss. The value is always the plain loss.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        vocab_size = len(table)
        x_grad, table_grad = torch.empty_like(x), torch.zeros_like(table)
        right = x.new_empty(len(x))  # the probability given to each target
        step = max(256, LOSS_CELLS // vocab_size)
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            error = (x[rows] @ table.T).softmax(dim=-1)
            chosen = (torch.arange(len(error)), targets[rows])
            right[rows] = error[chosen]
            error[chosen] = right[rows] - (1 - smoothing)
            torch.mm(error, table, out=x_grad[rows])
            table_grad.addmm_(error.T, x[rows])
        if smoothing:  # the share that is spread over all tokens, without touching each logit
            x_grad.sub_(table.mean(dim=0), alpha=smoothing)
            table_grad.sub_(x.sum(dim=0), alpha=smoothing / vocab_size)
        ctx.save_for_backward(x_grad, table_grad)
        return -right.float().clamp_(min=1e-30).log_().sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x_grad, table_grad = ctx.saved_tensors
        return x_grad * grad, table_grad * grad, None, None
