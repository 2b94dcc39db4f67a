"""What makes today's models fast and long-sighted: the KV cache, RMSNorm and RoPE."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tfm.model.cache import extend_cache
from tfm.model.exercises.exercise import Attempt, Case, Exercise, case, floats, numbers
from tfm.model.norms import rms_norm
from tfm.model.positions import rope


def _cache_cases() -> Iterator[Case]:
    cache = floats([[1, 2], [0, 0], [0, 0], [0, 0]])
    yield case("for one new token", cache, 1, floats([[3, 4]]))
    yield case("for two new tokens", cache, 1, floats([[3, 4], [5, 6]]))
    yield case("for an empty cache", 0 * cache, 0, floats([[3, 4]]))
    yield case("when the cache becomes full", cache, 1, floats([[3, 4], [5, 6], [7, 8]]))
    yield case("for a batch with several heads", numbers(2, 3, 11, 6), 4, numbers(2, 3, 5, 6))


def _extend_cache(wrong: Attempt, cache: Tensor, length: int, new: Tensor) -> Tensor:
    if "not written" in wrong:
        return torch.cat([cache[..., :length, :], new], dim=-2)
    if "appended" in wrong:
        return torch.cat([cache, new], dim=-2)
    start = 0 if "at the start" in wrong else length + 1 if "gap" in wrong else length
    end = start + new.size(-2)
    cache[..., start:end, :] = new
    if "whole" in wrong or "only new" in wrong:
        return cache if "whole" in wrong else new
    return cache[..., : length if "only old" in wrong else end, :]


EXTEND_CACHE = Exercise(
    extend_cache,
    """Remember the new tokens' keys (or values), and return those of all tokens so far.

    A token's key and value never change, since it cannot see later tokens. So when the model
    writes, it computes them only for the newest token, and keeps the others in the KV cache. The
    cache has room to spare, so that nothing has to be copied.

    This is the one function that must change its input: write into `cache` itself.

        cache     (..., room, d). Its first `length` tokens are filled; the rest mean nothing.
        new       (..., new tokens, d). There is always room for them.
        returns   (..., length + new tokens, d): the filled part of the cache

    >>> cache = torch.tensor([[1.], [0.], [0.]])
    >>> extend_cache(cache, 1, torch.tensor([[2.]])).tolist(), cache.tolist()
    ([[1.0], [2.0]], [[1.0], [2.0], [0.0]])
    """,
    hints=(
        "The tokens are the second last dimension, so there are new.size(-2) new ones.",
        "cache[..., start:end, :] = new writes them. Return a slice of the same kind.",
    ),
    cases=_cache_cases,
    mistakes={
        "not written": "The result is right, but the new tokens are not written into `cache`, "
        "so the next step would not find them.",
        "appended": "This puts the new tokens after the cache's empty room. Write them into it.",
        "at the start": "The new tokens overwrite the first ones. They go after `length` tokens.",
        "gap": "The new tokens are written one place too far. The first free index is `length`.",
        "whole": "This returns the whole cache, so attention would also see its empty room.",
        "only new": "This returns only the new tokens, so the model would forget all before them.",
        "only old": "This returns only the old tokens, so a new token would not see itself.",
    },
    imitate=_extend_cache,
    returns="(..., length + new tokens, d)",
    has_gradients=False,
    parts=("the result", "the cache afterwards"),
    writes_to="cache",
)


def _rms_norm_cases() -> Iterator[Case]:
    ones, rows = torch.ones(3), floats([[1, 2, 6], [4, 0, -1]])
    yield case("for one vector", rows[0], ones, 1e-5)
    yield case("for two vectors", rows, ones, 1e-5)
    yield case("with a gain", rows, floats([1, 2, 3]), 1e-5)
    yield case("with a large eps", rows, ones, 2.0)
    yield case("for a vector of zeros", torch.zeros(3), ones, 0.01)
    yield case("for a batch of texts", 3 * numbers(2, 3, 5), numbers(5), 0.1)


def _rms_norm(wrong: Attempt, x: Tensor, gain: Tensor, eps: float) -> Tensor:
    if "centred" in wrong:
        x = x - x.mean(dim=-1, keepdim=True)
    dims = (0,) if "batch" in wrong else tuple(range(x.dim())) if "everything" in wrong else (-1,)
    size = x.square().sum(dims, True) if "sum" in wrong else x.square().mean(dims, True)
    if "square of mean" in wrong:
        size = x.mean(dims, True).square()
    wrong.step("the mean of x²", size)
    eps = 0 if "no eps" in wrong else eps
    root = size.sqrt() + eps if "eps outside" in wrong else (size + eps).sqrt()
    normed = wrong.step("x / √(mean of x² + eps)", x / (size + eps if "no root" in wrong else root))
    return normed if "no gain" in wrong else normed * gain


RMS_NORM = Exercise(
    rms_norm,
    """Divide each token's vector by its root mean square.

    Layer norm turned out to work as well without subtracting the mean, and without a bias. Llama
    uses this shorter form, and so do the models that tfm trains.

        result = x / √(mean of x² + eps) * gain

        x         (..., width); each vector along the last dimension is treated on its own
        gain      (width,)
        returns   (..., width)

    >>> rms_norm(torch.tensor([1., 7.]), torch.tensor([1., 10.]), 0.0)    # the mean of x² is 25
    tensor([ 0.2000, 14.0000])
    """,
    hints=("Start from your layer_norm, and leave out the mean and the bias.",),
    cases=_rms_norm_cases,
    mistakes={
        "centred": "This subtracts the mean, as layer norm does. RMSNorm does not.",
        "sum": "This uses the sum of the squares. Use their mean.",
        "square of mean": "This squares the mean. Square first, then take the mean.",
        "eps outside": "eps is added outside the square root. It goes inside.",
        "no eps": "eps is left out, so a vector of zeros is divided by zero.",
        "no root": "This divides by the mean square. Divide by its square root.",
        "batch": "This normalises over the batch, the wrong axis. Use the last: dim=-1.",
        "everything": "This takes one mean of the whole tensor. Each vector needs its own: dim=-1.",
        "no gain": "The gain is not applied.",
    },
    imitate=_rms_norm,
    returns="that of x",
)


def _rope_cases() -> Iterator[Case]:
    yield case("for one point", floats([[1, 2]]), floats([[0.6]]), floats([[0.8]]))
    yield case("for two points", floats([[1, 2, 3, 4]]), floats([[0.6, 0]]), floats([[0.8, 1]]))
    angles = numbers(3, 2)
    yield case("for three tokens", numbers(3, 4), angles.cos(), angles.sin())
    angles = numbers(2, 1, 5, 4)
    yield case("for a batch with several heads", numbers(2, 3, 5, 8), angles.cos(), angles.sin())


def _rope(wrong: Attempt, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if "unchanged" in wrong:
        return x
    if "swapped" in wrong:
        cos, sin = sin, cos
    if "backwards" in wrong:
        sin = -sin
    a, b = (x[..., 0::2], x[..., 1::2]) if "interleaved" in wrong else x.chunk(2, dim=-1)
    first = a * cos + b * sin if "no minus" in wrong else a * cos - b * sin
    wrong.step("the new first half, a·cos − b·sin", first)
    if "two minuses" in wrong:
        sin = -sin
    second = b * cos + (first if "overwritten" in wrong else a) * sin
    wrong.step("the new second half, b·cos + a·sin", second)
    if "interleaved" in wrong or "stacked" in wrong:
        return torch.stack([first, second], dim=-1).flatten(-2)
    return torch.cat([first, second], dim=-1)


ROPE = Exercise(
    rope,
    """Turn each query and key by angles that grow with its position.

    Rotary position embedding (RoPE) has replaced added position vectors. When two vectors are both
    turned, their dot product depends only on the difference of the angles. So attention learns how
    far apart two tokens are, wherever they stand.

    Cut each vector into two HALVES, a and b. Each (a[i], b[i]) is a point in a plane. Turn it:

        new a = a * cos - b * sin            new b = b * cos + a * sin

        x          (..., tokens, d)
        cos, sin   (..., tokens, d / 2), of the angles; they broadcast against a and b
        returns    (..., tokens, d): the new a, then the new b

    >>> x = torch.tensor([1., 2., 3., 4.])    # (1, 3) stays; (2, 4) makes a quarter turn
    >>> rope(x, torch.tensor([1., 0.]), torch.tensor([0., 1.]))
    tensor([ 1., -4.,  3.,  2.])
    """,
    hints=(
        "a, b = x.chunk(2, dim=-1) gives the two halves.",
        "Compute both new halves from the OLD a and b. Join them with torch.cat(..., dim=-1).",
    ),
    cases=_rope_cases,
    mistakes={
        "interleaved": "This pairs neighbours, (x[0], x[1]), as the RoPE paper does. These weights "
        "want halves: x[i] goes with x[i + d/2].",
        "stacked": "The new halves are interleaved. Put all of a first, then all of b.",
        "backwards": "This turns the wrong way: the signs of the sines are swapped.",
        "no minus": "The minus sign is missing: the new a is a·cos − b·sin.",
        "two minuses": "The new b has a minus sign too. It is b·cos + a·sin.",
        "swapped": "cos and sin have changed places.",
        "overwritten": "The new b is computed from the new a. Both need the old a.",
        "unchanged": "This returns x as it came in.",
    },
    imitate=_rope,
    returns="that of x",
)

EXERCISES = (EXTEND_CACHE, RMS_NORM, ROPE)
