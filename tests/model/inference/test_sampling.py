import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tfm.model.inference import sampling
from tfm.model.inference.prompts import Prompt
from tfm.model.inference.settings import Sampling

LOGITS = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()


@pytest.mark.parametrize(
    ("keep", "value", "expected"),
    [
        (sampling.keep_top_k, 1, [0, 1, 0, 0]),
        (sampling.keep_top_k, 2, [0, 2 / 3, 0, 1 / 3]),
        (sampling.keep_top_k, 99, [0.1, 0.5, 0.15, 0.25]),
        (sampling.keep_top_p, 1e-9, [0, 1, 0, 0]),
        (sampling.keep_top_p, 0.7, [0, 2 / 3, 0, 1 / 3]),
        (sampling.keep_top_p, 0.76, [0, 5 / 9, 1 / 6, 5 / 18]),
        (sampling.keep_top_p, 0.999, [0.1, 0.5, 0.15, 0.25]),
        (sampling.keep_min_p, 0.25, [0, 5 / 9, 1 / 6, 5 / 18]),
        (sampling.keep_min_p, 1, [0, 1, 0, 0]),
    ],
)
def test_filters_give_the_hand_worked_probabilities(keep, value, expected):
    assert keep(LOGITS, value).softmax(0).tolist() == pytest.approx(expected)


def test_the_repetition_penalty_lowers_positive_and_negative_scores():
    penalised = sampling.penalise_repeats(torch.tensor([4.0, -1.0, 3.0]), {0, 1}, 2)
    assert penalised.tolist() == [2, -2, 3]


@given(st.integers(0, 1000), st.floats(0.05, 0.99))
def test_top_p_keeps_what_transformers_keeps(seed, p):
    theirs = pytest.importorskip("transformers.generation.logits_process").TopPLogitsWarper(p)
    logits = 3 * torch.randn(500, generator=torch.Generator().manual_seed(seed))
    for keep in (sampling.keep_top_p, sampling._keep_top_p_quickly):
        assert torch.equal(keep(logits, p), theirs(None, logits[None])[0])


@pytest.mark.parametrize(
    ("temperature", "shares"), [(1, [10, 50, 15, 25]), (0.5, [1, 25, 2.25, 6.25])]
)
def test_draws_follow_the_tempered_probabilities(temperature, shares):
    sampler = sampling.Sampler(Sampling(temperature=temperature, seed=0), Prompt([]))
    counts = Counter(sampler.draw(LOGITS) for _ in range(4000))
    expected = [share / sum(shares) for share in shares]
    assert [counts[id] / 4000 for id in range(4)] == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("temperature", [0, 1e-9, 1e-5, 1, 1e300])
def test_a_forbidden_token_is_never_drawn(temperature):
    sampler = sampling.Sampler(Sampling(temperature=temperature, seed=0), Prompt([]))
    logits = torch.tensor([-math.inf, -90.0, -math.inf])
    assert {sampler.draw(logits) for _ in range(50)} == {1}


def test_a_hopeless_token_is_not_drawn_from_a_large_vocabulary():
    """These draws take 50 million random numbers, and several of those are exactly 0."""
    sampler = sampling.Sampler(Sampling(temperature=1, seed=0), Prompt([]))
    logits = torch.full((50_000,), -30.0)
    logits[7] = 0
    assert {sampler.draw(logits) for _ in range(1000)} == {7}


def test_tokens_drawn_count_as_repeats():
    sampler = sampling.Sampler(Sampling(temperature=0, repetition_penalty=10), Prompt([0]))
    assert [sampler.draw(torch.tensor([5.0, 4.0, 3.0])) for _ in range(3)] == [1, 2, 0]
