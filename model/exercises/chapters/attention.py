"""Softmax, attention and the causal mask."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tfm.model.attention import attention, softmax
from tfm.model.exercises.exercise import Attempt, Case, Exercise, case, floats, numbers
from tfm.model.masks import causal_mask


def _softmax_cases() -> Iterator[Case]:
    yield case("for one row", floats([0, 1, 2]))
    yield case("for two rows", floats([[0, 1, 2], [1, 1, -1]]))
    yield case("for large scores", floats([1000, 1001]))
    yield case("for rows of very different sizes", floats([[-1000, -1001], [500, 501]]))
    yield case("for scores that are far apart", floats([[-300, 0, 300], [300, 299, 0]]))
    yield case("for a score of −inf", floats([0, -math.inf, 1]))
    yield case("for three dimensions", numbers(2, 2, 2))
    yield case("for four dimensions", 3 * numbers(2, 3, 4, 5))


def _softmax(wrong: Attempt, x: Tensor) -> Tensor:
    dim = 0 if "first axis" in wrong else min(1, x.dim() - 1) if "second axis" in wrong else -1
    largest = x.amax() if "one maximum" in wrong else x.amax(dim, keepdim=True)
    if "no maximum" not in wrong:
        x = wrong.step("x less its row's largest value", x - largest)
    powers = wrong.step("the powers, exp(x − max)", x if "no exp" in wrong else x.exp())
    total = powers.sum() if "one sum" in wrong else powers.sum(dim, "keepdim" not in wrong)
    weights = powers / wrong.step("each row's sum of powers", total)
    return weights.log() if "log" in wrong else weights


SOFTMAX = Exercise(
    softmax,
    """Turn each row of scores into weights that are positive and add up to 1.

    The model uses softmax wherever it has to choose: which tokens to look at, and which to write.

        softmax(x)[i] = exp(x[i]) / (exp(x[0]) + exp(x[1]) + ...)

    exp(1000) is too large for a computer. Subtracting one number from a whole row changes no
    weight, so subtract the row's largest score first. Try it without torch.softmax.

        x         (..., n), with any number of dimensions; a row is the last dimension
        returns   the same shape

    >>> softmax(torch.tensor([0., 0., 0.6931]))    # the powers are 1, 1 and 2
    tensor([0.2500, 0.2500, 0.5000])
    """,
    hints=(
        "dim=-1 means the last dimension, however many there are.",
        "x.amax(dim=-1, keepdim=True) has the shape (..., 1), so it can be subtracted from x.",
        "Take .exp() of that difference, and divide by its .sum(dim=-1, keepdim=True).",
    ),
    cases=_softmax_cases,
    mistakes={
        "no maximum": "This is softmax without subtracting the maximum, so exp() overflows.",
        "one maximum": "This subtracts the maximum of the whole tensor, so a low row becomes "
        "0 / 0. Each row needs its own maximum.",
        "first axis": "This is softmax over the wrong axis, the first. Use the last: dim=-1.",
        "second axis": "This is softmax over dim=1, which is the wrong axis once there are three "
        "dimensions. Use the last: dim=-1.",
        "one sum": "This divides by the sum of the whole tensor. Each row needs its own sum.",
        "keepdim": "The sum has lost its last dimension, so each column is divided by another "
        "row's sum. Add keepdim=True.",
        "no exp": "This divides the scores by their sum, without exp().",
        "log": "This is the logarithm of softmax.",
    },
    imitate=_softmax,
    returns="that of x",
)


def _attention_cases() -> Iterator[Case]:
    q, k, v = floats([[2, 0], [1, 1]]), floats([[1, 0], [-1, 2]]), floats([[8, 0], [0, 4]])
    past = torch.tensor([[True, False], [True, True]])
    yield case("for two tokens", q, k, v, None)
    yield case("with a mask", q, k, v, past)
    q, k, v = numbers(2, 4), numbers(3, 4, seed=1), numbers(3, 4, seed=2)
    hidden = torch.tensor([[True, False, True], [False, True, True]])
    yield case("with more keys than queries", q, k, v, None)
    yield case("with more keys than queries, and a mask", q, k, v, hidden)
    far = floats([[20, 0], [20, 0]]), floats([[-14, 0], [14, 0]]), floats([[8, 0], [0, 4]])
    yield case("for large scores", *far, past)
    yield case("for a batch of texts", *(numbers(2, 3, 2, seed=n) for n in range(3)), None)
    q, k, v = numbers(2, 3, 4, 6), numbers(2, 3, 5, 6, seed=1), numbers(2, 3, 5, 6, seed=2)
    yield case("for a batch with several heads", q, k, v, None)
    yield case("with one mask for all texts and heads", q, k, v, causal_mask(4, 5))
    padding = (torch.arange(5) < torch.tensor([[5], [3]]))[:, None, None]
    yield case("with a mask that differs from text to text", q, k, v, padding & causal_mask(4, 5))


def _attention(wrong: Attempt, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None) -> Tensor:
    if "swapped" in wrong:
        q, k = k, q
    scores = wrong.step("the dot products q·kᵀ", q @ (k if "no transpose" in wrong else k.mT))
    d, root = q.size(-1), math.sqrt(q.size(-1))
    divisors = {
        "unscaled": 1,
        "by d": d,
        "times": 1 / root,
        "by tokens": math.sqrt(k.size(-2)),
        "by queries": math.sqrt(q.size(-2)),
        "by width": math.sqrt(d * (q.size(1) if q.dim() == 4 else 1)),
        "scaled late": 1,
    }
    scores = scores / next((divisors[key] for key in divisors if key in wrong), root)
    wrong.step("the scores, q·kᵀ / √d", scores)
    if "always causal" in wrong:
        allowed = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    hidden = None if allowed is None or "no mask" in wrong else ~allowed
    if hidden is not None and "inverted" in wrong:
        hidden = ~hidden
    if hidden is not None and "mask late" not in wrong:
        if "times inf" in wrong:
            scores = scores + hidden * -torch.inf
        elif "mask added" in wrong:
            scores = scores + ~hidden
        else:
            fills = {"zero": 0.0, "plus inf": torch.inf, "small fill": -100.0}
            fill = next((fills[key] for key in fills if key in wrong), -torch.inf)
            scores = wrong.step("the masked scores", scores.masked_fill(hidden, fill))
    dim = -2 if "over queries" in wrong else 1 if "second axis" in wrong else -1
    weights = scores if "no softmax" in wrong else scores.softmax(dim)
    if "no maximum" in wrong:
        weights = scores.exp() / scores.exp().sum(dim, keepdim=True)
    if hidden is not None and "mask late" in wrong:
        weights = weights.masked_fill(hidden, 0)
    wrong.step("the weights, a softmax over the keys", weights)
    if "weights" in wrong:
        return weights
    mixed = weights @ (k if "keys as values" in wrong else v)
    return mixed / root if "scaled late" in wrong else mixed


ATTENTION = Exercise(
    attention,
    """Let each token gather information from the others.

    Each token asks with a query, and offers a key and a value. The better a key matches the query
    (their dot product), the more of that key's value goes into the result.

        scores  = q @ kᵀ / √d          without √d, wide vectors would give one key all the weight
        scores  = -inf where `allowed` is False
        weights = softmax(scores)      over the keys
        result  = weights @ v

        q         (..., queries, d)    in front may be nothing, or batch and heads
        k, v      (..., keys, d)
        allowed   None, or booleans that broadcast to (..., queries, keys). False hides a key.
                  Every query has at least one key that it may see.
        returns   (..., queries, d)

    >>> q = torch.tensor([[0., 0.], [0., 0.]])    # all scores are 0, so visible keys share equally
    >>> k = v = torch.tensor([[8., 0.], [0., 4.]])
    >>> attention(q, k, v, torch.tensor([[True, False], [True, True]]))
    tensor([[8., 0.],
            [4., 2.]])
    """,
    hints=(
        "k.transpose(-2, -1) swaps the last two dimensions, and d is q.size(-1).",
        "scores.masked_fill(~allowed, -math.inf) returns new scores. Skip it if allowed is None.",
        "The order matters: dot products, divide by math.sqrt(d), mask, softmax, then @ v.",
    ),
    cases=_attention_cases,
    mistakes={
        "unscaled": "This is attention without the division by √d.",
        "by d": "This divides the scores by d. Divide by its square root, √d.",
        "times": "This multiplies the scores by √d. Divide by it.",
        "by tokens": "This divides by the root of the number of keys. d is the last size of q.",
        "by queries": "This divides by the root of the number of queries. d is the last size of q.",
        "by width": "This divides by the root of the model's width, heads × d. Use one head's: √d.",
        "scaled late": "This divides by √d after the softmax. Divide the scores, before it.",
        "over queries": "The softmax runs over the queries, the wrong axis. Each query shares out "
        "its weight over the keys: dim=-1.",
        "second axis": "The softmax runs over dim=1, the wrong axis in a batch. Use dim=-1.",
        "no softmax": "The scores are used as weights, without a softmax.",
        "no maximum": "The softmax does not subtract the maximum, so exp() overflows.",
        "no mask": "The mask has no effect. (masked_fill returns a new tensor: keep it.)",
        "inverted": "The mask is inverted: this hides the keys where `allowed` is True.",
        "mask late": "The mask is applied after the softmax, so the weights no longer add up to 1. "
        "Mask the scores, before it.",
        "zero": "The mask sets hidden scores to 0, as multiplying by it does. A score of 0 still "
        "gets weight: set them to −inf.",
        "times inf": "The mask is multiplied by −inf, and 0 × −inf is NaN. Use masked_fill.",
        "mask added": "The mask is added to the scores as 1 and 0. Set hidden scores to −inf.",
        "plus inf": "The mask sets hidden scores to +inf. It should be −inf.",
        "small fill": "The mask's negative number is too small to hide a key. Use −inf.",
        "always causal": "This makes a causal mask of its own. Use `allowed`, which may be None.",
        "swapped": "This is k @ qᵀ, so rows are keys. The queries come first: q @ kᵀ.",
        "no transpose": "This is q @ k, without the transpose of k.",
        "weights": "This returns the weights. Multiply them by the values: weights @ v.",
        "keys as values": "The weights are multiplied by the keys. Use the values, v.",
    },
    imitate=_attention,
    returns="(..., queries, d)",
    uses=(softmax,),
    imports=("import math", "import torch"),
)


def _causal_mask_cases() -> Iterator[Case]:
    yield case("for two tokens", 2, 2)
    yield case("for one token", 1, 1)
    yield case("for four tokens", 4, 4)
    yield case("for one new token after two earlier ones", 1, 3)
    yield case("for two new tokens after three earlier ones", 2, 5)
    yield case("for a long text", 70, 150)


def _causal_mask(wrong: Attempt, queries: int, keys: int) -> Tensor:
    earlier = 0 if "no offset" in wrong else keys - queries
    if "offset's sign" in wrong:
        earlier = -earlier
    query, key = torch.arange(queries)[:, None] + earlier, torch.arange(keys)
    query = query + (1 if "sees next" in wrong else -1 if "not itself" in wrong else 0)
    allowed = key >= query if "transposed" in wrong else key <= query
    return ~allowed if "inverted" in wrong else allowed


CAUSAL_MASK = Exercise(
    causal_mask,
    """Say which keys each query may see: its own, and those of all earlier tokens.

    A GPT learns to predict the next token, so no token may see a later one. When it writes, only
    the newest tokens ask, while all tokens so far have keys. So the queries are the LAST tokens.

        queries, keys   two counts, with queries <= keys
        returns         booleans (queries, keys): True where the query may see the key

    >>> causal_mask(2, 3)    # the text has tokens 0, 1 and 2; the queries are tokens 1 and 2
    tensor([[ True,  True, False],
            [ True,  True,  True]])
    """,
    hints=(
        "The last query sees every key. The one before it sees all but the last.",
        "Query i is token number i + keys - queries. It sees key j if j is at most that.",
        "torch.ones(queries, keys, dtype=torch.bool).tril(diagonal=...) keeps a lower triangle.",
    ),
    cases=_causal_mask_cases,
    mistakes={
        "no offset": "The mask is not offset by the earlier tokens, those in the cache. The "
        "queries are the last tokens: query 0 is token number keys − queries.",
        "offset's sign": "The offset has the wrong sign. It is keys − queries.",
        "sees next": "The mask is off by one: each token sees the next, which it is to predict.",
        "not itself": "The mask is off by one: no token sees itself.",
        "transposed": "The mask is transposed: each token sees the future, and not the past.",
        "inverted": "The mask is inverted. Here True means that a key may be seen.",
    },
    imitate=_causal_mask,
    returns="(queries, keys)",
    has_gradients=False,
)

EXERCISES = (SOFTMAX, ATTENTION, CAUSAL_MASK)
