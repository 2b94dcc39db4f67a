"""Matrix products on a CPU. torch has several ways, and the fastest differs between processors.

So each way is checked and timed once, on a real weight, which takes a few milliseconds.
"""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Product = Callable[[Tensor, Tensor], Tensor]  # (rows, in), (out, in) → (rows, out)
RowProduct = Callable[[np.ndarray], np.ndarray]  # (in,) → (out,), valid until the next call

SMALL = 1 << 16  # weights in a matrix; below this, calling a kernel costs more than running it
_choices: dict[tuple[int, int], Product] = {}


def by_blocks(x: Tensor, weight: Tensor) -> Tensor:
    """A block of the weight for each thread. BLAS would leave so thin a product to one."""
    blocks, rest = _blocks(weight)
    out = torch.bmm(blocks, x.T.expand(len(blocks), -1, -1)).flatten(0, 1)  # (out, rows)
    return (torch.cat([out, rest @ x.T]) if len(rest) else out).T.contiguous()


def by_onednn(x: Tensor, weight: Tensor) -> Tensor:
    """torch's other library, which is up to twice as fast as the first on AMD processors."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` without a bias, the fastest way."""
    if weight.numel() < SMALL:
        return F.linear(x, weight)
    rows = x.reshape(-1, x.size(-1))
    return fastest_product(len(rows), weight)(rows, weight).view(*x.shape[:-1], -1)


def fastest_product(rows: int, weight: Tensor) -> Product:
    size = next((size for size in (1, 4, 16) if rows <= size), 64)
    key = (size, torch.get_num_threads())
    if key not in _choices:
        sample = weight[: max(16, (1 << 19) // weight.size(1) // 16 * 16)].contiguous()
        x = trial_input(size, weight.size(1))
        expected = F.linear(x, sample)
        ways: list[Product] = [F.linear, by_blocks]
        if size > 1:  # for one row it wins a trial, which runs from the cache, and loses for real
            ways.append(by_onednn)
        _choices[key] = min(ways, key=lambda way: trial(partial(way, x, sample), expected))
    return _choices[key]


def trial_input(rows: int, width: int) -> Tensor:
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0))


def trial(run: Callable[[], Tensor], expected: Tensor) -> float:
    """The best of a few runs in seconds: infinite if this torch lacks the kernel or it is wrong."""
    try:
        if not (run() - expected).abs().max() <= 1e-4 * expected.abs().max():
            return math.inf
    except (AttributeError, RuntimeError, TypeError):
        return math.inf
    best = math.inf
    for _ in range(5):
        began = time.perf_counter()
        run()
        best = min(best, time.perf_counter() - began)
    return best


def row_product(weights: list[Tensor]) -> RowProduct:
    """One vector times several weights, through buffers that numpy and torch share."""
    sizes = [len(weight) for weight in weights]
    x, out = torch.empty(weights[0].size(1)), torch.empty(sum(sizes))
    parts = zip(weights, out.split(sizes), strict=True)
    calls = [call for weight, part in parts for call in _bound(weight.detach(), x, part)]
    x_array, out_array = x.numpy(), out.numpy()

    def product(vector: np.ndarray) -> np.ndarray:
        x_array[:] = vector
        for call in calls:
            call()
        return out_array

    return product


def _bound(weight: Tensor, x: Tensor, out: Tensor) -> list[Callable[[], object]]:
    """Calls that set `out` to weight · x, with all their views made beforehand."""
    if weight.numel() < SMALL or fastest_product(1, weight) is not by_blocks:
        return [partial(torch.mv, weight, x, out=out)]
    blocks, rest = _blocks(weight)
    column, done = x[None].T.expand(len(blocks), -1, -1), len(weight) - len(rest)
    main = partial(torch.bmm, blocks, column, out=out[:done].view(len(blocks), -1, 1))
    return [main, partial(torch.mv, rest, x, out=out[done:])] if len(rest) else [main]


def _blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(out, in) → (blocks, out / blocks, in), and the few rows that are left over."""
    count = min(max(2, torch.get_num_threads()), len(weight))
    whole = len(weight) // count * count
    return weight[:whole].unflatten(0, (count, -1)), weight[whole:]
