"""Matrix products on a CPU. torch has several ways, and the fastest differs between processors.

So each way is checked and timed once, on real weights, which takes a few milliseconds.
"""

import itertools
import math
import timeit
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Product = Callable[[Tensor, Tensor], Tensor]  # (rows, in), (out, in) → (rows, out)
RowProduct = Callable[[np.ndarray], np.ndarray]  # (in,) → (out,), valid until the next call

SMALL = 1 << 16  # weights in a matrix; below this, calling a kernel costs more than running it
TRIAL_SIZE = 1 << 20
_choices: dict[tuple[int, int, bool], Product] = {}


def by_blocks(x: Tensor, weight: Tensor) -> Tensor:
    """A block of the weight for each thread. BLAS would leave so thin a product to one."""
    blocks, rest = _blocks(weight)
    out = torch.bmm(blocks, x.T.expand(len(blocks), -1, -1)).flatten(0, 1)  # (out, rows)
    return (torch.cat([out, rest @ x.T]) if len(rest) else out).T.contiguous()


def by_onednn(x: Tensor, weight: Tensor) -> Tensor:
    """torch's other library, which is up to twice as fast as the first on AMD processors."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


def multiply(x: Tensor, weight: Tensor, peers: Sequence[Tensor] = ()) -> Tensor:
    """`F.linear` without a bias, the fastest way. `peers` are like weights, to try the ways on."""
    if weight.numel() < SMALL:
        return F.linear(x, weight)
    rows = x.reshape(-1, x.size(-1))
    return fastest_product(len(rows), peers or [weight])(rows, weight).view(*x.shape[:-1], -1)


def fastest_product(rows: int, weights: Sequence[Tensor]) -> Product:
    """Each run takes the next weight, as a network does: from the cache, another way would win."""
    size = next((size for size in (1, 4, 16) if rows <= size), 64)
    key = (size, torch.get_num_threads(), len(weights) > 1)
    if key not in _choices:
        x = trial_input(size, weights[0].size(1))
        samples = [weight[: max(16, TRIAL_SIZE // x.size(1))].contiguous() for weight in weights]
        expected, turns = F.linear(x, samples[-1]), itertools.cycle(samples)

        def seconds(way: Product) -> float:
            right = is_right(lambda: way(x, samples[-1]), expected)
            return best_time(lambda: way(x, next(turns))) if right else math.inf

        ways: list[Product] = [F.linear, by_blocks, by_onednn]
        _choices[key] = min(ways if size > 1 else ways[:2], key=seconds)
    return _choices[key]


def trial_input(rows: int, width: int) -> Tensor:
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0))


def is_right(run: Callable[[], Tensor], expected: Tensor) -> bool:
    """False too if this torch lacks the kernel."""
    try:
        return bool((run() - expected).abs().max() <= 1e-4 * expected.abs().max())
    except (AttributeError, RuntimeError, TypeError):
        return False


def best_time(run: Callable[[], object]) -> float:
    return min(timeit.repeat(run, number=1, repeat=4))


def row_product(weights: list[Tensor], peers: Sequence[Tensor]) -> RowProduct:
    """One vector times several weights, through buffers that numpy and torch share."""
    sizes = [len(weight) for weight in weights]
    x, out = torch.empty(weights[0].size(1)), torch.empty(sum(sizes))
    parts = zip(weights, out.split(sizes), strict=True)
    calls = [call for weight, part in parts for call in _bound(weight, x, part, peers)]
    x_array, out_array = x.numpy(), out.numpy()

    def product(vector: np.ndarray) -> np.ndarray:
        x_array[:] = vector
        for call in calls:
            call()
        return out_array

    return product


def _bound(
    weight: Tensor, x: Tensor, out: Tensor, peers: Sequence[Tensor]
) -> list[Callable[[], object]]:
    """Calls that set `out` to weight · x, with all their views made beforehand."""
    if weight.numel() < SMALL or fastest_product(1, peers or [weight]) is not by_blocks:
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
