"""Choosing the next token: temperature, top-k and top-p."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tfm.model.attention import softmax
from tfm.model.exercises.exercise import Attempt, Case, Exercise, case, floats
from tfm.model.inference.sampling import apply_temperature, keep_top_k, keep_top_p

# Logits that differ by a constant, or have −1e9 for −inf, make the same choices.
_PROBABILITIES = ("the softmax of the result", lambda logits: logits.softmax(dim=-1))
_UNTIED = floats([0.3, -1.2, 1.9, 0.8, -0.4, 1.1, -2.0, 0.1, 1.5])


def _temperature_cases() -> Iterator[Case]:
    yield case("for a temperature below 1", floats([0, 1, -2]), 0.5)
    yield case("for a temperature above 1", floats([0, 1, -2]), 4.0)
    yield case("for a longer vocabulary", _UNTIED, 0.7)


def _temperature(wrong: Attempt, logits: Tensor, temperature: float) -> Tensor:
    if "multiplied" in wrong:
        temperature = 1 / temperature
    if "after" in wrong:
        return logits.softmax(dim=0) / temperature
    if "after, in logs" in wrong:
        return (logits.softmax(dim=0) / temperature).log()
    logits = logits / temperature
    return logits.softmax(dim=0) if "probabilities" in wrong else logits


APPLY_TEMPERATURE = Exercise(
    apply_temperature,
    """Make the model's choice safer or bolder.

    The next token is drawn from softmax(logits / temperature). Below 1, the gaps between logits
    grow, and the likeliest token wins more often. Above 1, rare tokens get their chance.

        logits        (vocabulary,)
        temperature   above 0
        returns       (vocabulary,): new logits. The softmax comes later.

    >>> apply_temperature(torch.tensor([0., 1., -2.]), 0.5)
    tensor([ 0.,  2., -4.])
    """,
    hints=("It is one division, and no softmax.",),
    cases=_temperature_cases,
    mistakes={
        "multiplied": "This multiplies by the temperature. Divide by it.",
        "after": "The temperature is applied after a softmax. Divide the logits themselves.",
        "after, in logs": "The temperature is applied after the softmax, where it has no effect. "
        "Divide the logits.",
        "probabilities": "These are probabilities. Return logits: the softmax comes later.",
    },
    imitate=_temperature,
    returns="(vocabulary,)",
    has_gradients=False,
    meaning=_PROBABILITIES,
)


def _top_k_cases() -> Iterator[Case]:
    logits = floats([1, 3, 0.5, 2])
    yield case("for two of four tokens", logits, 2)
    yield case("for one of four tokens", logits, 1)
    yield case("for negative logits", -logits, 3)
    yield case("when k is the whole vocabulary", logits, 4)
    yield case("when k is larger than the vocabulary", logits, 50)
    yield case("for a longer vocabulary", _UNTIED, 5)


def _dropping(wrong: Attempt, logits: Tensor, kept: Tensor) -> Tensor:
    """`kept` holds the ids of the tokens that stay."""
    if "only kept" in wrong:
        return logits[kept]
    fill = 0 if "zero" in wrong else torch.inf if "plus inf" in wrong else -torch.inf
    result = torch.full_like(logits, fill)
    result[kept] = logits[kept]
    if "sorted" in wrong:
        result = result[logits.argsort(descending=True)]
    return result.softmax(dim=0) if "probabilities" in wrong else result


_DROPPING_MISTAKES = {
    "zero": "The dropped logits are set to 0, which still gets a probability. Set them to −inf.",
    "plus inf": "The dropped logits are set to +inf, so their softmax is NaN. Set them to −inf.",
    "sorted": "The result is sorted, so the logits no longer belong to their tokens. "
    "Each must stay in its place.",
    "only kept": "This returns only the kept logits. Keep every place, with −inf for the others.",
    "probabilities": "These are probabilities. Return logits: the softmax comes later.",
}


def _top_k(wrong: Attempt, logits: Tensor, k: int) -> Tensor:
    k = min(k, len(logits)) + (1 if "one more" in wrong else -1 if "one fewer" in wrong else 0)
    order = logits.argsort(descending="lowest" not in wrong)
    return _dropping(wrong, logits, order[k:] if "inverted" in wrong else order[:k])


KEEP_TOP_K = Exercise(
    keep_top_k,
    """Let only the k likeliest tokens be drawn.

    Thousands of unlikely tokens add up to a real chance, and one of them can spoil a text. So
    their logits become -inf, which softmax turns into a probability of 0.

        logits    (vocabulary,)
        k         at least 1. It may be larger than the vocabulary; then all tokens stay.
        returns   (vocabulary,): each logit in its own place, or -inf

    >>> keep_top_k(torch.tensor([1., 3., 0., 2.]), 2)
    tensor([-inf, 3., -inf, 2.])
    """,
    hints=(
        "logits.topk(k).values holds the k highest logits, the lowest of them last.",
        "Use masked_fill on all that are below that one. min(k, len(logits)) keeps k in range.",
    ),
    cases=_top_k_cases,
    mistakes={
        "one fewer": "This keeps k − 1 tokens: the k-th is dropped too. Is a <= meant to be <?",
        "one more": "This keeps k + 1 tokens. Counting from 0, the k-th has the index k − 1.",
        "lowest": "This keeps the k lowest logits. Keep the highest.",
        "inverted": "This drops the k highest logits, and keeps the others.",
    }
    | _DROPPING_MISTAKES,
    imitate=_top_k,
    returns="(vocabulary,)",
    imports=("import math", "import torch"),
    has_gradients=False,
    meaning=_PROBABILITIES,
)


def _top_p_cases() -> Iterator[Case]:
    logits = floats([0.5, 0.3, 0.2]).log()
    yield case("for the probabilities 0.5, 0.3 and 0.2", logits, 0.7)
    yield case("when the likeliest token is enough", logits, 0.1)
    yield case("when all tokens are needed", logits, 0.9)
    yield case("for the probabilities 0.2, 0.5 and 0.3, out of order", logits.roll(1), 0.7)
    yield case("for a longer vocabulary", _UNTIED, 0.8)


def _top_p(wrong: Attempt, logits: Tensor, p: float) -> Tensor:
    order = logits.argsort(descending="ascending" not in wrong)
    if "unsorted" in wrong:
        order = torch.arange(len(logits))
    ranked = logits[order] if "logits" in wrong else logits.softmax(dim=0)[order]
    wrong.step("the probabilities, the highest first", ranked)
    totals = wrong.step("their running totals", ranked.cumsum(dim=0))
    stays = totals - ranked < p
    if "crossing" in wrong or "crossing, but one" in wrong:
        stays = totals <= p
        stays[0] |= "crossing, but one" in wrong
    if "threshold" in wrong:
        stays = ranked >= p
    if "inverted" in wrong:
        stays = ~stays
    return _dropping(wrong, logits, stays.nonzero()[:, 0] if "places" in wrong else order[stays])


_CROSSING = (
    "This drops the token that crosses p, so the kept ones add up to less than p. "
    "Drop a token only if those BEFORE it have reached p."
)

KEEP_TOP_P = Exercise(
    keep_top_p,
    """Let only the likeliest tokens be drawn: the fewest whose probabilities add up to p or more.

    Top-k keeps k tokens even when the model is sure of one. Top-p, or nucleus sampling, keeps few
    when the model is sure, and many when it is not.

        logits    (vocabulary,), in no order. Their softmax gives the probabilities.
        p         between 0 and 1
        returns   (vocabulary,): each logit in its own place, or -inf

    >>> logits = torch.tensor([0.2, 0.5, 0.3]).log()    # 0.5 is short of 0.7; 0.5 + 0.3 is enough
    >>> keep_top_p(logits, 0.7).exp()
    tensor([0.0000, 0.5000, 0.3000])
    """,
    hints=(
        "ranked, order = softmax(logits).sort(descending=True); `order` holds the tokens' ids.",
        "ranked.cumsum(0) - ranked is the total of the tokens before each one.",
        "order[before >= p] are the ids to drop. Set those to -inf in a clone of the logits.",
    ),
    cases=_top_p_cases,
    mistakes={
        "crossing": _CROSSING,
        "crossing, but one": _CROSSING,
        "unsorted": "The probabilities are added up in the vocabulary's order. Sort them first.",
        "ascending": "This starts from the least likely token. Sort with descending=True.",
        "logits": "This adds up the logits. Add up their softmax, the probabilities.",
        "inverted": "This drops the likeliest tokens, and keeps the others.",
        "threshold": "This compares each probability with p. Compare their running total.",
        "places": "The mask is in sorted order, and is applied to the unsorted logits. "
        "Use the indices from sort to find each token.",
    }
    | _DROPPING_MISTAKES,
    imitate=_top_p,
    returns="(vocabulary,)",
    uses=(softmax,),
    imports=("import math", "import torch"),
    has_gradients=False,
    meaning=_PROBABILITIES,
)

EXERCISES = (APPLY_TEMPERATURE, KEEP_TOP_K, KEEP_TOP_P)
