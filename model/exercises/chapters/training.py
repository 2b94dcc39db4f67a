"""From hidden states to logits, to a loss, to better weights."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tfm.model.adamw import adamw_step
from tfm.model.embeddings import unembed
from tfm.model.exercises.exercise import Attempt, Case, Exercise, case, floats, numbers
from tfm.model.loss import cross_entropy


def _unembed_cases() -> Iterator[Case]:
    yield case("for two tokens in the table", floats([[1, 2]]), floats([[1, 0], [3, 1]]))
    yield case("for three tokens in the table", numbers(2, 2), floats([[1, 0], [0, 1], [1, 1]]))
    yield case("for a single vector", floats([1, 2]), numbers(3, 2))
    yield case("for a batch of texts", numbers(2, 3, 4), numbers(7, 4))


def _unembed(wrong: Attempt, x: Tensor, table: Tensor) -> Tensor:
    logits = x @ (table if "no transpose" in wrong else table.T)
    if "scaled" in wrong:
        logits = logits / math.sqrt(x.size(-1))
    return logits.softmax(dim=-1) if "softmax" in wrong else logits


UNEMBED = Exercise(
    unembed,
    """Score every token of the vocabulary as the next one.

    After the last block, a token's vector says what should come next. Its dot product with a row
    of the embedding table is the score of that row's token. Such scores are called logits.

        x         (..., width)
        table     (vocabulary, width), the same table as in `embed`
        returns   (..., vocabulary)

    >>> unembed(torch.tensor([1., 2.]), torch.tensor([[1., 0.], [0., 1.], [1., 1.]]))
    tensor([1., 2., 3.])
    """,
    hints=("One matrix product makes all the dot products: (..., width) @ (width, vocabulary).",),
    cases=_unembed_cases,
    mistakes={
        "no transpose": "This multiplies by the table without its transpose. A token is a row.",
        "softmax": "These are probabilities. Return the logits: the loss applies the softmax.",
        "scaled": "This divides by √width, as attention does. Logits are plain dot products.",
    },
    imitate=_unembed,
    returns="(..., vocabulary)",
)


def _cross_entropy_cases() -> Iterator[Case]:
    yield case("for one row", floats([[0, 1, 3]]), torch.tensor([1]))
    yield case("for two rows", floats([[0, 1, 3], [2, 0, 0]]), torch.tensor([1, 0]))
    yield case("for large logits", floats([[1000, 1001]]), torch.tensor([0]))
    yield case("for a very unlikely target", floats([[0, 200], [1, 0]]), torch.tensor([0, 0]))
    yield case("for more rows", 2 * numbers(5, 7), torch.tensor([6, 0, 3, 3, 1]))


def _cross_entropy(wrong: Attempt, logits: Tensor, targets: Tensor) -> Tensor:
    if "shifted" in wrong:
        logits, targets = logits[:-1], targets[1:]
    dim = 0 if "first axis" in wrong else -1
    if "softmax twice" in wrong:
        logits = logits.softmax(dim)
    logs = logits if "raw" in wrong else logits.log_softmax(dim)
    if "no log" in wrong:
        logs = logits.softmax(dim)
    elif "log of softmax" in wrong:
        logs = logits.softmax(dim).log()
    elif "padded" in wrong:
        logs = (logits.softmax(dim) + 1e-9).log()
    elif "no maximum" in wrong:
        logs = logits - logits.exp().sum(dim, keepdim=True).log()
    elif "log of powers" in wrong:
        logs = (logits.exp() / logits.exp().sum(dim, keepdim=True)).log()
    chosen = logs[:, targets] if "all pairs" in wrong else logs[range(len(targets)), targets]
    wrong.step("the logarithm of each target's probability", chosen)
    losses = wrong.step("each row's cost, −ln p", chosen if "sign" in wrong else -chosen)
    if "bits" in wrong:
        losses = losses / math.log(2)
    if "rows" in wrong:
        return losses
    if "vocabulary" in wrong:
        return losses.mean() / logits.size(1)
    return losses.sum() if "sum" in wrong else losses.mean()


CROSS_ENTROPY = Exercise(
    cross_entropy,
    """Measure how surprised the model is by the tokens that really came next.

    This is the loss, the one number that training makes smaller. If softmax gives the right token
    the probability p, that row costs -ln p: 0 for a sure and right guess, and much for a bad one.

        ln p = logits[target] - ln(exp(logits[0]) + exp(logits[1]) + ...)

    Use this form, because p itself can be too small for a computer. torch.logsumexp computes the
    second part safely. Try it without torch's own cross_entropy.

        logits    (rows, vocabulary)
        targets   (rows,): the right token's id for each row. They are already shifted.
        returns   a tensor with one number and the shape (): the mean cost of the rows

    >>> cross_entropy(torch.zeros(2, 4), torch.tensor([3, 0]))    # p is 1/4, and ln 4 is 1.386
    tensor(1.3863)
    """,
    hints=(
        "torch.logsumexp(logits, dim=-1) gives ln(sum of exp) for each row.",
        "logits[torch.arange(len(targets)), targets] takes one logit from each row.",
        "Subtract the target's logit from the logsumexp, and take the mean over the rows.",
    ),
    cases=_cross_entropy_cases,
    mistakes={
        "sum": "This is the sum over the rows. The loss is their mean.",
        "rows": "This is each row's loss. Return their mean.",
        "vocabulary": "This takes the mean over the vocabulary too. Divide by the rows only.",
        "sign": "The minus sign is missing. ln p is negative, and a loss is positive.",
        "softmax twice": "A softmax is applied before the cross-entropy, which has its own. "
        "Start from the logits.",
        "raw": "This takes the target's logit as ln p, without the softmax.",
        "no log": "This uses the probability p itself. The loss is −ln p.",
        "log of softmax": "This takes the log of a softmax, where a tiny probability has already "
        "been rounded to 0. Use logits − logsumexp(logits).",
        "padded": "This adds a small number before the log, so the worst guesses cost too little. "
        "Use logits − logsumexp(logits).",
        "log of powers": "This computes the probabilities first, and exp() overflows. "
        "Use logits − logsumexp(logits).",
        "no maximum": "exp() overflows. Subtract each row's maximum first, or use torch.logsumexp.",
        "first axis": "The softmax runs over the rows, the wrong axis. Use dim=-1.",
        "all pairs": "[:, targets] takes every row's target from every row. Take one from each: "
        "[torch.arange(len(targets)), targets].",
        "shifted": "This shifts the targets by one. They are already shifted: row i has target i.",
        "bits": "This uses the logarithm to base 2. Use the natural one, ln.",
    },
    imitate=_cross_entropy,
    returns="a single number",
)


def _adamw_cases() -> Iterator[Case]:
    weight, gradient, zeros = floats([1, -2]), floats([4, -0.5]), torch.zeros(2)
    first, betas = (weight, gradient, zeros, zeros, 1, 0.1), (0.9, 0.99)
    later = (weight, gradient, floats([1, 2]), floats([3, 0.5]), 3, 0.1)
    yield case("in the first step", *first, betas, 1e-8, 0.0)
    yield case("in the third step", *later, betas, 1e-8, 0.0)
    yield case("with weight decay", *later, betas, 1e-8, 0.5)
    yield case("with a large eps", *first, betas, 2.0, 0.0)
    yield case("for a gradient of 0", weight, zeros, zeros, zeros, 1, 0.1, betas, 1e-8, 0.0)
    tensors = (*(numbers(3, 4, seed=n) for n in range(3)), numbers(3, 4, seed=3).abs())
    yield case("for a matrix, with other settings", *tensors, 5, 0.7, (0.6, 0.8), 0.3, 0.4)


def _adamw(
    wrong: Attempt,
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    power: Tensor,
    step: int,
    rate: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
) -> tuple[Tensor, Tensor, Tensor]:
    beta1, beta2 = betas[::-1] if "betas swapped" in wrong else betas
    if "L2" in wrong:
        gradient, decay = gradient + decay * weight, 0
    old = (mean, power)
    mean = wrong.step("the new mean", beta1 * mean + (1 - beta1) * gradient)
    square = gradient if "no square" in wrong else gradient**2
    power = wrong.step("the new power", beta2 * power + (1 - beta2) * square)
    step = step + 1 if "step + 1" in wrong else 1 if "no exponent" in wrong else step
    corrected = [mean / (1 - beta1**step), power / (1 - beta2**step)]
    top, bottom = (mean, power) if "no correction" in wrong else corrected
    wrong.step("m = mean / (1 − beta1^step)", top)
    wrong.step("p = power / (1 − beta2^step)", bottom)
    size = (bottom + eps).sqrt() if "eps inside" in wrong else bottom.sqrt() + eps
    if "no root" in wrong:
        size = bottom + eps
    elif "eps early" in wrong:
        size = (power.sqrt() + eps) / math.sqrt(1 - beta2**step)
    move = wrong.step("the move, rate × m / (√p + eps)", rate * top / size)
    if "uphill" in wrong:
        move = -move
    kept = 1 - (0 if "no decay" in wrong else decay if "decay's rate" in wrong else rate * decay)
    weight = (weight - move) * kept if "decay late" in wrong else weight * kept - move
    if "returns corrected" in wrong:
        mean, power = corrected
    return (weight, *old) if "returns old" in wrong else (weight, mean, power)


ADAMW_STEP = Exercise(
    adamw_step,
    """Move a weight a little, in the direction that lowers the loss.

    AdamW keeps two running averages for each weight: of its gradient (`mean`), and of the
    gradient's square (`power`). Dividing one by the root of the other gives all weights steps of
    a like size. Both averages start at 0, so they are too small at first, and are corrected.

        mean   = beta1 * mean  + (1 - beta1) * gradient
        power  = beta2 * power + (1 - beta2) * gradient²
        m      = mean  / (1 - beta1^step)
        p      = power / (1 - beta2^step)
        weight = weight * (1 - rate * decay) - rate * m / (√p + eps)

        weight, gradient, mean, power   tensors of one shape; leave them unchanged
        step                            1 in the first step
        betas                           (beta1, beta2)
        returns                         the new (weight, mean, power)

    >>> one, zero = torch.tensor(1.), torch.tensor(0.)    # in step 1, m is 4 and √p is 4
    >>> adamw_step(one, 4 * one, zero, zero, 1, 0.1, (0.5, 0.75), 0.0, 0.0)
    (tensor(0.9000), tensor(2.), tensor(4.))
    """,
    hints=(
        "Follow the five lines in order. In Python a power is **, not ^.",
        "Return `mean` and `power`, not the corrected m and p: the next step starts from them.",
    ),
    cases=_adamw_cases,
    mistakes={
        "no correction": "The bias correction is missing: divide by 1 − beta^step.",
        "no exponent": "The bias correction divides by 1 − beta. It is 1 − beta^step.",
        "step + 1": "The bias correction uses step + 1. `step` already counts from 1.",
        "eps inside": "eps is inside the square root. In AdamW it is added after: √p + eps.",
        "eps early": "eps is added before the power's bias correction. Add it to √p.",
        "no root": "This divides by the power. Divide by its square root.",
        "no square": "The power averages the gradient. It should average its square.",
        "L2": "The weight decay is added to the gradient, which is Adam with an L2 penalty. "
        "AdamW shrinks the weight directly.",
        "no decay": "The weight decay is missing.",
        "decay's rate": "The weight decay is not multiplied by the rate.",
        "decay late": "The weight decay is applied after the move. Shrink the old weight.",
        "uphill": "The weight moves with the gradient, which raises the loss. Subtract the move.",
        "betas swapped": "The betas have changed places. beta1 is for the mean.",
        "returns corrected": "This returns the corrected averages. Return the plain ones.",
        "returns old": "This returns the old mean and power. Return the new ones.",
    },
    imitate=_adamw,
    returns="that of weight",
    has_gradients=False,
    parts=("the weight", "the mean", "the power"),
)

EXERCISES = (UNEMBED, CROSS_ENTROPY, ADAMW_STEP)
