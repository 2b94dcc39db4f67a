"""The rest of a block: the norm, the feed-forward network and the residual connection."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from tfm.model.exercises.exercise import (
    Attempt,
    Case,
    Exercise,
    Layer,
    case,
    floats,
    linear,
    numbers,
)
from tfm.model.layers import feed_forward, residual_block
from tfm.model.norms import layer_norm


def _layer_norm_cases() -> Iterator[Case]:
    ones, zeros, rows = torch.ones(3), torch.zeros(3), floats([[1, 2, 6], [4, 0, -1]])
    yield case("for one vector", rows[0], ones, zeros, 1e-5)
    yield case("for two vectors", rows, ones, zeros, 1e-5)
    yield case("with a gain and a bias", rows, floats([1, 2, 3]), floats([5, 0, -1]), 1e-5)
    yield case("with a large eps", rows, ones, zeros, 2.0)
    yield case("for very small numbers", rows / 1000, ones, zeros, 1e-5)
    yield case("for a vector whose numbers are all equal", floats([2, 2, 2]), ones, ones, 0.01)
    yield case("for a batch of texts", 3 * numbers(2, 3, 5), numbers(5), numbers(5, seed=1), 0.1)


def _layer_norm(wrong: Attempt, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    axes = {"batch": (0,), "everything": tuple(range(x.dim())), "second": (min(1, x.dim() - 1),)}
    dims = next((axes[key] for key in axes if key in wrong), (-1,))
    mean = wrong.step("each vector's mean", x.mean(dims, keepdim=True))
    variance = x.var(dims, correction=1 if "unbiased" in wrong else 0, keepdim=True)
    if "mean square" in wrong:
        variance = x.square().mean(dims, keepdim=True)
    wrong.step("the variance, the mean of (x − mean)²", variance)
    eps = 0 if "no eps" in wrong else 1e-5 if "own eps" in wrong else eps
    spread = variance.sqrt() + eps if "eps outside" in wrong else (variance + eps).sqrt()
    if "no root" in wrong:
        spread = variance + eps
    normed = (x if "not centred" in wrong else x - mean) / spread
    wrong.step("the normalised vector, (x − mean) / √(variance + eps)", normed)
    if "swapped" in wrong:
        gain, bias = bias, gain
    gain = torch.ones(()) if "no gain" in wrong else gain
    bias = torch.zeros(()) if "no bias" in wrong else bias
    return (normed + bias) * gain if "bias first" in wrong else normed * gain + bias


LAYER_NORM = Exercise(
    layer_norm,
    """Give each token's vector a mean of 0 and a variance of 1, then scale and shift it.

    Without a norm, the numbers grow or shrink from layer to layer, and a deep model cannot learn.

        mean     = the mean of the vector's numbers
        variance = the mean of (x - mean)²            divided by n, not by n - 1
        result   = (x - mean) / √(variance + eps) * gain + bias

        x            (..., width); each vector along the last dimension is treated on its own
        gain, bias   (width,), which the model learns
        eps          a small number, so that nothing is divided by zero
        returns      (..., width)

    >>> x = torch.tensor([1., 5.])    # the mean is 3 and the variance 4, so it becomes -1, 1
    >>> layer_norm(x, torch.tensor([10., 10.]), torch.tensor([1., 1.]), 0.0)
    tensor([-9., 11.])
    """,
    hints=(
        "x.mean(dim=-1, keepdim=True) gives each vector's mean, in a shape that fits x.",
        "x.var() and x.std() divide by n - 1. Take the mean of the squared differences yourself.",
        "eps is added to the variance, and the root is taken of that sum.",
    ),
    cases=_layer_norm_cases,
    mistakes={
        "unbiased": "This uses the unbiased variance, which divides by n − 1, as torch's var() and "
        "std() do. Layer norm divides by n: take the mean, or pass correction=0.",
        "eps outside": "eps is added outside the square root. It goes inside: √(variance + eps).",
        "no eps": "eps is left out, so a vector of equal numbers is divided by zero.",
        "own eps": "This uses a fixed eps of 1e-5. Use the one that is given.",
        "batch": "This normalises over the batch, the wrong axis. Use the last: dim=-1.",
        "second": "This normalises over dim=1, the wrong axis in a batch of texts. Use dim=-1.",
        "everything": "This takes one mean and variance of the whole tensor. Each vector needs "
        "its own: dim=-1.",
        "no root": "This divides by the variance. Divide by its square root.",
        "not centred": "The mean is not subtracted from x.",
        "mean square": "The variance is the mean of x². Subtract the mean before squaring.",
        "swapped": "The gain and the bias have changed places. Multiply by the gain.",
        "no gain": "The gain is not applied.",
        "no bias": "The bias is not added.",
        "bias first": "The bias is added before the gain is applied. It comes last.",
    },
    imitate=_layer_norm,
    returns="that of x",
)


def _feed_forward_cases() -> Iterator[Case]:
    up, down = Layer("x ↦ x − 1", lambda x: x - 1), Layer("x ↦ 10 − x", lambda x: 10 - x)
    relu, gelu = Layer("relu", F.relu), Layer("gelu", F.gelu)
    yield case("for three numbers", floats([-2, 0.5, 14]), up, relu, down)
    yield case("with a wider middle", numbers(2, 2), linear(2, 8), relu, linear(8, 2))
    yield case("with another activation", numbers(2, 3, 4), linear(4, 9), gelu, linear(9, 4))


def _feed_forward(
    wrong: Attempt, x: Tensor, up: Callable, activation: Callable, down: Callable
) -> Tensor:
    if "own relu" in wrong or "own gelu" in wrong:
        activation = F.relu if "own relu" in wrong else F.gelu
    if "not kept" in wrong:
        return x
    if "swapped" in wrong:
        up, down = down, up
    wide = wrong.step("up(x)", up(activation(x) if "first" in wrong else x))
    if not any(key in wrong for key in ("linear", "first", "last")):
        wide = wrong.step("the activation of up(x)", activation(wide))
    result = activation(down(wide)) if "last" in wrong or "twice" in wrong else down(wide)
    return x + result if "residual" in wrong else result


FEED_FORWARD = Exercise(
    feed_forward,
    """Work on each token alone: widen its vector, bend it, and narrow it again.

    Attention moves information between tokens. This network, also called the MLP, computes with
    it, and holds most of the model's weights. Two linear layers in a row would be no more than
    one, so a non-linear function stands between them.

        x            (..., width)
        up           a layer from width to a larger size. Call it as up(x).
        activation   a function such as relu, which turns negative numbers into 0
        down         a layer back to width
        returns      (..., width)

    >>> feed_forward(torch.tensor([-2., 3.]), lambda x: x - 1, torch.relu, lambda x: 10 * x)
    tensor([ 0., 20.])
    """,
    hints=("All three are functions. Each takes the result of the one before it.",),
    cases=_feed_forward_cases,
    mistakes={
        "linear": "The activation is missing, so the whole network is one linear layer.",
        "not kept": "This returns x as it came in. A layer does not change x, but returns a new "
        "tensor. Keep it, as in x = up(x).",
        "first": "The activation comes before `up`. It belongs between the two layers.",
        "last": "The activation comes after `down`. It belongs between the two layers.",
        "twice": "The activation is applied after `down` too. The result may be negative.",
        "swapped": "`down` comes before `up`. Widen first.",
        "own relu": "This always uses relu. Use the `activation` that is given.",
        "own gelu": "This always uses gelu. Use the `activation` that is given.",
        "residual": "This adds x to the result. The residual block, the next exercise, does that.",
    },
    imitate=_feed_forward,
    returns="that of x",
)


def _residual_block_cases() -> Iterator[Case]:
    half, square = Layer("x ↦ x / 2", lambda x: x / 2), Layer("x ↦ x² + 1", lambda x: x**2 + 1)
    yield case("for two numbers", floats([2, 6]), half, square)
    norm = Layer("layer norm", lambda x: F.layer_norm(x, x.shape[-1:]))
    yield case("for a batch of texts", numbers(2, 3, 4), norm, linear(4, 4))


def _residual_block(wrong: Attempt, x: Tensor, norm: Callable, sublayer: Callable) -> Tensor:
    if "post-norm" in wrong:
        return norm(x + sublayer(x))
    if "output normed" in wrong:
        return x + norm(sublayer(x))
    normed = x if "no norm" in wrong else wrong.step("norm(x)", norm(x))
    output = wrong.step("the sub-layer's output for norm(x)", sublayer(normed))
    if "no residual" in wrong:
        return output
    return (normed if "adds normed" in wrong else x) + output


RESIDUAL_BLOCK = Exercise(
    residual_block,
    """Add a sub-layer's result to the stream that runs through the whole model.

    A block does this twice: with attention, and with the feed-forward network. The sub-layer reads
    a normalised copy of x, and its result is ADDED to x as it came in. So x, and its gradient,
    have a clear path through even a hundred layers.

        x                (batch, tokens, width), the residual stream
        norm, sublayer   functions that keep that shape. Call one as norm(x).
        returns          (batch, tokens, width)

    >>> residual_block(torch.tensor([2., 6.]), lambda x: x / 2, lambda x: 100 * x)
    tensor([102., 306.])
    """,
    hints=("Do not write x = norm(x): the x that you add to must be the one that came in.",),
    cases=_residual_block_cases,
    mistakes={
        "adds normed": "The residual adds the normalised input. Add to x as it came in.",
        "post-norm": "The norm comes after the sum, as in the 2017 paper (post-norm). "
        "GPT puts it before the sub-layer.",
        "output normed": "The norm is applied to the sub-layer's output. It goes on its input.",
        "no residual": "The residual connection is missing: x is not added.",
        "no norm": "The sub-layer reads x without the norm.",
    },
    imitate=_residual_block,
    returns="that of x",
)

EXERCISES = (LAYER_NORM, FEED_FORWARD, RESIDUAL_BLOCK)
