import itertools
import math

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.generating import generate_all, quantize, scripted_model
from tests.support.models import tiny_model, tiny_network, tiny_tokenizer
from tfm.model.inference.generate import generate, translate
from tfm.model.inference.settings import Sampling, Search
from tfm.model.storage.run import Model
from tfm.tokenizer.tokenizer import SpecialTokens, Tokenizer

TEXTS = st.lists(st.text("The grass mown.", max_size=24), min_size=2, max_size=4)
PAIRED = {"architecture": "encoder-decoder", "tie_embeddings": False}


def four_token_model(seed, **settings):
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip("$abc", range(4), strict=True)), [])
    )
    tokenizer = Tokenizer(backend, SpecialTokens(bos=0, eos=0))
    return Model(tiny_network(seed, vocab_size=4, **settings), tokenizer)


@torch.no_grad()
def exhaustive(network, start, memory, longest, alpha):
    """Every text of up to `longest` tokens with its score, the best first. 0 is the end mark."""
    scored = []
    for length in range(longest + 1):
        for words in itertools.product([1, 2, 3], repeat=length):
            ids = [*words, 0][:longest]
            logits = network(torch.tensor([start + ids[:-1]]), memory=memory)[0, len(start) - 1 :]
            log_prob = logits.log_softmax(-1)[range(len(ids)), ids].sum().item()
            scored.append((log_prob / ((5 + len(ids)) / 6) ** alpha, list(words)))
    return sorted(scored, reverse=True)


def assert_ranking(best, expected):
    found = [best, *best.alternatives]
    assert [one.ids for one in found] == [ids for _, ids in expected]
    assert [one.score for one in found] == pytest.approx([s for s, _ in expected], abs=1e-4)


@pytest.mark.parametrize(("seed", "alpha"), [(0, 0), (1, 0.6), (2, 3)])
def test_a_wide_beam_translates_like_exhaustive_search(seed, alpha):
    model = four_token_model(seed, **PAIRED)
    memory = model.network.encode(torch.tensor([[1, 3, 0]]))
    found = translate(
        model, ["ac", "bbcab"], beam=121, n_best=20, length_penalty=alpha, max_tokens=4
    )
    assert_ranking(found[0], exhaustive(model.network, [0], memory, 4, alpha)[:20])


@pytest.mark.parametrize(("seed", "alpha"), [(0, 0), (1, 2)])
def test_a_wide_beam_continues_like_exhaustive_search(seed, alpha):
    model = four_token_model(seed)
    (found,) = generate_all(model, [[2, 1]], Sampling(max_tokens=4), Search(121, alpha, 20))
    assert_ranking(found, exhaustive(model.network, [2, 1], None, 4, alpha)[:20])


def test_a_beam_finds_the_likelier_text_that_greedy_misses():
    a, b, c, d, e = (tiny_tokenizer().encode(letter)[0] for letter in "abcde")
    odds = {a: {b: 0.6, c: 0.4}, b: {d: 0.55, e: 0.45}, c: {e: 1}}  # bd 0.33, be 0.27, ce 0.4
    model = scripted_model(
        {k: {t: 40 + math.log(p) for t, p in v.items()} for k, v in odds.items()}
    )
    found = [generate(model, [a], Sampling(max_tokens=2), Search(n, 0)) for n in (1, 2)]
    assert [one.text for one in found] == ["bd", "ce"]
    assert [math.exp(one.score) for one in found] == pytest.approx([0.33, 0.4], abs=1e-3)


def test_a_beam_of_one_is_greedy():
    model = tiny_model(context=10)
    sampling = Sampling(max_tokens=25, temperature=0, repetition_penalty=1.5)
    found = generate(model, "The dog ", sampling, Search(1))
    assert found.ids == generate(model, "The dog ", sampling).ids

    model = tiny_model(**PAIRED)
    greedy = generate_all(model, ["The dog"], Sampling(max_tokens=9, top_k=1))
    assert translate(model, ["The dog"], beam=1, max_tokens=9)[0].ids == greedy[0].ids


@given(TEXTS)
def test_translations_do_not_depend_on_the_batch(texts):
    model = tiny_model(**PAIRED)
    together = translate(model, texts, max_tokens=6)
    alone = [translate(model, [text], max_tokens=6)[0] for text in texts]
    assert [one.ids for one in together] == [one.ids for one in alone]
    assert [one.score for one in together] == pytest.approx([one.score for one in alone], abs=1e-4)


@given(TEXTS)
def test_searched_continuations_do_not_depend_on_the_batch(texts):
    model, settings = tiny_model(context=10), (Sampling(max_tokens=8), Search(3))
    together = [found.ids for found in generate_all(model, texts, *settings)]
    assert together == [generate(model, text, *settings).ids for text in texts]


def test_a_translation_that_goes_round_in_circles_is_ended():
    model = scripted_model(
        {0: {70: 50}, 70: {70: 50}}, context=500, encoder_layers=1, architecture="encoder-decoder"
    )
    (found,) = translate(model, ["a"])
    assert (len(found.ids), found.stop_reason) == (12, "length")


def test_progress_counts_every_sentence_and_a_cut_is_announced():
    counts, notices = [], []
    texts = ["a", "", "xyz" * 40]
    translate(tiny_model(**PAIRED), texts, progress=counts.append, notify=notices.append)
    assert sum(counts) == 3
    assert "1 of 3 sentences was cut" in notices[0]


def test_int8_translates_nearly_alike():
    model = tiny_model(**PAIRED)
    exact, rounded = (translate(m, ["The dog"], max_tokens=4)[0] for m in (model, quantize(model)))
    assert rounded.score == pytest.approx(exact.score, rel=0.01)
