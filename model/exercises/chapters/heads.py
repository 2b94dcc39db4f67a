"""Several attentions side by side."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tfm.model.attention import attention, join_heads, multi_head_attention, split_heads
from tfm.model.exercises.exercise import Attempt, Case, Exercise, Layer, case, linear, numbers


def _counting(*shape: int) -> Tensor:
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)


def _split_heads_cases() -> Iterator[Case]:
    yield case("for two tokens and two heads", _counting(1, 2, 4), 2)
    yield case("for three tokens and two heads", _counting(1, 3, 4), 2)
    yield case("for three heads of width 2", _counting(1, 2, 6), 2)
    yield case("for one head", _counting(1, 2, 3), 3)
    yield case("for one token", _counting(1, 1, 4), 2)
    yield case("for a batch of texts", numbers(2, 5, 12), 4)


def _split_heads(wrong: Attempt, x: Tensor, head_width: int) -> Tensor:
    batch, tokens, width = x.shape
    if "count" in wrong:
        head_width = width // head_width
    if "reshape" in wrong:
        return x.reshape(batch, -1, tokens, head_width)
    if "interleaved" in wrong:
        return x.view(batch, tokens, head_width, -1).permute(0, 3, 1, 2)
    x = wrong.step("each token's vector cut into heads", x.view(batch, tokens, -1, head_width))
    return x if "no transpose" in wrong else x.transpose(1, 2)


SPLIT_HEADS = Exercise(
    split_heads,
    """Cut each token's vector into one piece for each head.

    One attention can look for only one thing. So the model runs several, called heads, each on its
    own piece of every token's vector. Head 0 gets the first `head_width` numbers, head 1 the next.
    The heads then stand in front of the tokens, where `attention` treats them like a batch.

        x         (batch, tokens, heads × head_width)
        returns   (batch, heads, tokens, head_width)

    >>> split_heads(torch.tensor([[[1, 2, 3, 4], [5, 6, 7, 8]]]), 2).tolist()
    [[[[1, 2], [5, 6]], [[3, 4], [7, 8]]]]
    """,
    hints=(
        "It takes two steps. A reshape cuts vectors, but it never changes the numbers' order.",
        "First reshape to (batch, tokens, heads, head_width). Then swap two dimensions.",
    ),
    cases=_split_heads_cases,
    mistakes={
        "reshape": "This is a reshape with no transpose, so a head gets pieces of the wrong "
        "tokens. Reshape to (batch, tokens, heads, head_width) first, then transpose.",
        "no transpose": "The vectors are cut rightly, but the transpose is missing: the heads "
        "must come before the tokens.",
        "interleaved": "The heads take turns at the numbers. Each head gets one unbroken piece.",
        "count": "This takes `head_width` for the number of heads. It is the size of one head.",
    },
    imitate=_split_heads,
    returns="(batch, heads, tokens, head_width)",
)


def _join_heads_cases() -> Iterator[Case]:
    for split in _split_heads_cases():
        yield case(split.about, split_heads(*split.arguments).contiguous())


def _join_heads(wrong: Attempt, x: Tensor) -> Tensor:
    if "reshape" in wrong:
        return x.reshape(len(x), x.size(2), -1)
    if "summed" in wrong or "averaged" in wrong:
        return x.sum(dim=1) if "summed" in wrong else x.mean(dim=1)
    if "interleaved" in wrong:
        return x.permute(0, 2, 3, 1).flatten(2)
    return wrong.step("the tokens in front of the heads", x.transpose(1, 2)).flatten(2)


JOIN_HEADS = Exercise(
    join_heads,
    """Put the heads' results side by side again, which undoes `split_heads`.

        x         (batch, heads, tokens, head_width)
        returns   (batch, tokens, heads × head_width)

    >>> join_heads(torch.tensor([[[[1, 2], [5, 6]], [[3, 4], [7, 8]]]])).tolist()
    [[[1, 2, 3, 4], [5, 6, 7, 8]]]
    """,
    hints=(
        "Undo the two steps of split_heads, the last one first.",
        "Transpose to (batch, tokens, heads, head_width). Then reshape; .view would refuse.",
    ),
    cases=_join_heads_cases,
    mistakes={
        "reshape": "This is a reshape with no transpose, so a token gets pieces of other tokens. "
        "Move the tokens in front of the heads first.",
        "interleaved": "The heads' numbers are interleaved. Each head stays one unbroken piece.",
        "summed": "This adds the heads up. Put them side by side.",
        "averaged": "This takes the mean of the heads. Put them side by side.",
    },
    imitate=_join_heads,
    returns="(batch, tokens, heads × head_width)",
)


def _multi_head_cases() -> Iterator[Case]:
    def projections(width: int) -> tuple[Layer, ...]:
        return tuple(linear(width, width, seed) for seed in range(4))

    attend = Layer("attention with no mask", lambda q, k, v: attention(q, k, v, None))
    x = numbers(1, 2, 2)
    yield case("for one head", x, x, projections(2), 2, attend)
    x = numbers(1, 3, 4)
    yield case("for two heads", x, x, projections(4), 2, attend)
    yield case("when the source is another text", x, numbers(1, 2, 4), projections(4), 2, attend)
    attend = Layer("attention with more to it", lambda q, k, v: attention(q / 2, k, v, None) + 1)
    x, source = numbers(2, 5, 12), numbers(2, 6, 12)
    yield case("for a batch, with another `attend`", x, source, projections(12), 4, attend)


def _multi_head(
    wrong: Attempt,
    x: Tensor,
    source: Tensor,
    projections: Sequence[Callable],
    head_width: int,
    attend: Callable,
) -> Tensor:
    query, key, value, output = projections
    if "one projection" in wrong:
        key = value = query
    if "swapped" in wrong:
        key, value = value, key
    if "no source" in wrong or "no x" in wrong:
        x = source = x if "no source" in wrong else source
    q, k, v = (x, source, source) if "raw" in wrong else (query(x), key(source), value(source))
    if "one head" in wrong:
        head_width = x.size(-1)
    q = wrong.step("the queries, split into heads", split_heads(q, head_width))
    k = wrong.step("the keys, split into heads", split_heads(k, head_width))
    v = wrong.step("the values, split into heads", split_heads(v, head_width))
    mixed = attention(q, k, v, None) if "own attention" in wrong else attend(q, k, v)
    joined = wrong.step("the joined heads", join_heads(wrong.step("the heads' results", mixed)))
    result = joined if "no output" in wrong else output(joined)
    return x + result if "residual" in wrong else result


MULTI_HEAD_ATTENTION = Exercise(
    multi_head_attention,
    """Put the pieces together: project, split into heads, attend, join, and project again.

    Three learned projections make queries from `x`, and keys and values from `source`. In a GPT,
    `source` is `x` itself; in a translator it can be the sentence to translate. A fourth
    projection mixes what the heads have found.

        x             (batch, tokens, width)
        source        (batch, source tokens, width)
        projections   four layers, (query, key, value, output). Call one as query(x).
        attend        attend(q, k, v) is your attention, with the model's mask filled in.
                      It takes and returns (batch, heads, tokens, head_width).
        returns       (batch, tokens, width)

    >>> x = torch.tensor([[[1., 2.]]])    # a single token can only attend to itself: it gets its v
    >>> layers = (lambda x: x, lambda x: x, lambda x: 10 * x, lambda x: x + 1)
    >>> multi_head_attention(x, x, layers, 1, lambda q, k, v: v)
    tensor([[[11., 21.]]])
    """,
    hints=(
        "Begin with: query, key, value, output = projections",
        "q is split_heads(query(x), head_width). k and v are made likewise, from `source`.",
        "Give q, k and v to attend, its result to join_heads, and that to output.",
    ),
    cases=_multi_head_cases,
    mistakes={
        "no output": "The output projection is missing. It comes last, on the joined heads.",
        "one head": "This attends over the whole width at once. Split q, k and v into heads.",
        "no source": "The keys and values are made from `x`. Make them from `source`.",
        "no x": "The queries are made from `source`. Make them from `x`.",
        "raw": "The inputs are used as they are, without the query, key and value projections.",
        "one projection": "The query projection makes the keys and values too. Each has its own.",
        "swapped": "The keys and the values have changed places.",
        "own attention": "This does not call `attend`, so the model's mask would be lost.",
        "residual": "This adds x to the result. The residual block, a later exercise, does that.",
    },
    imitate=_multi_head,
    returns="(batch, tokens, width)",
    uses=(join_heads, split_heads),
)

EXERCISES = (SPLIT_HEADS, JOIN_HEADS, MULTI_HEAD_ATTENTION)
