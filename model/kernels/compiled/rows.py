"""The work between the matrix products of training, each in one pass over rows of numbers.

Addresses and sizes are as in `vectors.py`. A width is a multiple of 16, but for the vocabulary's.
"""

import math

import numpy as np

from tfm.model.kernels.compiled.caching import compiled
from tfm.model.kernels.compiled.simd import floats_at, longs_at
from tfm.model.kernels.compiled.vectors import (
    BYTES,
    LANES,
    exp,
    filled,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    sqrt,
    store,
)


@compiled
def rms_norm(x: int, rows: int, width: int, size: int, gain: int, eps: float, out: int) -> None:
    for row in range(0, rows * width * size, width * size):
        squares = filled(0)
        for i in range(0, width, LANES):
            value = load(x + row + i * size, size)
            squares += value * value
        scale = 1 / math.sqrt(lane_sum(squares) / width + eps)
        for i in range(0, width, LANES):
            at = row + i * size
            store(out + at, size, load(x + at, size) * scale * load(gain + 4 * i, 4))


@compiled
def rms_norm_backward(
    x: int,
    rows: int,
    width: int,
    size: int,
    gain: int,
    eps: float,
    grad: int,
    x_grad: int,
    gain_grad: int,  # is added to
) -> None:
    for row in range(0, rows * width * size, width * size):
        squares, along = filled(0), filled(0)
        for i in range(0, width, LANES):
            value = load(x + row + i * size, size)
            squares += value * value
            along += value * load(grad + row + i * size, size) * load(gain + 4 * i, 4)
        scale = 1 / math.sqrt(lane_sum(squares) / width + eps)
        # Making x longer changes nothing, so that part of the gradient is taken out.
        lengthening = lane_sum(along) * scale * scale / width
        for i in range(0, width, LANES):
            at = row + i * size
            value, slope = load(x + at, size), load(grad + at, size) * scale
            store(x_grad + at, size, slope * load(gain + 4 * i, 4) - value * (lengthening * scale))
            store(gain_grad + 4 * i, 4, load(gain_grad + 4 * i, 4) + slope * value)


@compiled
def squared_relu(x: int, count: int, size: int) -> None:
    """Changes `x` in place."""
    for at in range(0, count * size, LANES * size):
        positive = maximum(load(x + at, size), 0)
        store(x + at, size, positive * positive)


@compiled
def squared_relu_backward(squared: int, count: int, size: int, grad: int) -> None:
    """Changes `grad` in place. The slope of relu(x)² is 2·relu(x)."""
    for at in range(0, count * size, LANES * size):
        store(grad + at, size, load(grad + at, size) * sqrt(load(squared + at, size)) * 2)


@compiled
def cross_entropy(
    logits: int, rows: int, width: int, size: int, targets: int, wanted: float, scratch: int
) -> float:
    """The summed loss. The logits become probabilities, less `wanted` at each row's target.

    `scratch` holds one row in float32. A row's last vector overlaps the one before, if it must.
    """
    loss, powers, last = 0.0, floats_at(scratch), width - LANES
    for row in range(rows):
        start, target = logits + row * width * size, longs_at(targets)[row]
        highest, total = filled(-np.inf), filled(0)
        for i in range(0, width, LANES):
            highest = maximum(load(start + min(i, last) * size, size), highest)
        top = lane_maximum(highest)
        # The target's logit is read here, because its power may round to 0.
        store(scratch, 4, load(start + min(target, last) * size, size))
        own = powers[target - min(target, last)] - top
        store(scratch + 4 * (width // LANES * LANES), 4, 0)
        for i in range(0, width, LANES):
            at = min(i, last)
            store(scratch + 4 * at, 4, exp(load(start + at * size, size) - top))
        for address in range(scratch, scratch + 4 * width, BYTES):
            total += load(address, 4)
        whole = lane_sum(total)
        loss += math.log(whole) - own
        powers[target] -= wanted * whole
        share = 1 / whole
        for i in range(0, width, LANES):
            at = min(i, last)
            store(start + at * size, size, load(scratch + 4 * at, 4) * share)
    return loss
