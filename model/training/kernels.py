"""Pieces of the network with hand-written gradients, for `fast`.

Autograd differentiates a formula one operation at a time, and each operation is a pass over
memory. Worked out on paper, the same gradients take far fewer passes.
"""

from typing import Any

import torch
from torch import Tensor

LOSS_CELLS = 2**19  # logits made at a time, so that they stay in the processor's cache
ROW_STEP = 128


def padded(x: Tensor) -> Tensor:
    """With rows of zeros added up to a round number.

    torch compiles a bf16 product anew for each shape, so it pays to meet only a few shapes.
    """
    missing = -len(x) % ROW_STEP
    return torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) if missing else x


class SplitHeads(torch.autograd.Function):
    """Rows holding n projections → n tensors of (batch, heads, tokens, head_width), in one copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        """`shape` is (batch, tokens, n, heads, head_width). Rows beyond it are padding."""
        ctx.shape, ctx.full_shape, ctx.dtype = shape, x.shape, x.dtype
        parts = x[: shape[0] * shape[1]].view(shape).permute(2, 0, 3, 1, 4)
        return parts.to(dtype, copy=True, memory_format=torch.contiguous_format).unbind()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        joined, rows = torch.empty(ctx.full_shape, dtype=ctx.dtype), ctx.shape[0] * ctx.shape[1]
        joined[rows:] = 0
        for part, grad in zip(joined[:rows].view(ctx.shape).unbind(2), grads, strict=True):
            part.copy_(grad.transpose(1, 2))
        return joined, None, None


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
        count, vocab_size = len(x), len(table)
        x, targets = padded(x), padded(targets)
        x_grad, table_grad = torch.empty_like(x), torch.zeros_like(table)
        right = x.new_empty(len(x))  # the probability given to each target
        step = ROW_STEP * max(2, LOSS_CELLS // vocab_size // ROW_STEP)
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
        ctx.save_for_backward(x_grad[:count], table_grad)
        return -right[:count].float().clamp_(min=1e-30).log_().sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x_grad, table_grad = ctx.saved_tensors
        return x_grad * grad, table_grad * grad, None, None
