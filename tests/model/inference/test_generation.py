import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.generating import (
    LAYOUTS,
    generate_all,
    reciting_model,
    scripted_model,
    uncached_greedy,
)
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.pretrained import GPT2, SMOL, pretrained_model, reference_model
from tfm.model.inference.completion import StopStrings
from tfm.model.inference.decoding import Decoding
from tfm.model.inference.generate import Generator, generate
from tfm.model.inference.settings import Sampling
from tfm.model.kernels.switch import no_kernels

PROMPTS = st.lists(st.text("The grass mown. é", max_size=30), min_size=1, max_size=4)


@pytest.mark.parametrize("path", [no_kernels, contextlib.nullcontext], ids=["plain", "fast"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cached_equals_uncached_beyond_the_context(layout, path):
    model = tiny_model(context=11, **LAYOUTS[layout])
    with path():
        found = generate(model, [5, 6, 7], Sampling(max_tokens=30, temperature=0))
    assert found.ids == uncached_greedy(model, [5, 6, 7], 30)


@pytest.mark.parametrize("context", [1, 2, 9])
@torch.no_grad()
def test_each_text_of_a_padded_batch_has_the_logits_of_its_own_window(context):
    network = tiny_model(context=context).network
    decoding = Decoding(network, [[3], [4, 5, 6, 7][:context], [8, 9][:context]])
    for step in range(20):
        rows = [2, 0, 0] if step == 7 else [0, 1, 2]
        decoding.advance(rows, [10 + step, 50 + step, 90 + step])
        for window, logits in zip(decoding.windows, decoding.logits(), strict=True):
            assert len(window) <= context
            torch.testing.assert_close(logits, network(torch.tensor([window]))[0, -1])


@given(PROMPTS, st.integers(0, 99))
def test_a_batch_gives_each_prompt_the_text_that_it_gets_alone(prompts, seed):
    model = tiny_model(context=12)
    sampling = Sampling(max_tokens=14, seed=seed, top_k=20, repetition_penalty=1.2, stop=["a"])
    together = [(found.text, found.ids) for found in generate_all(model, prompts, sampling)]
    alone = [generate(model, prompt, sampling) for prompt in prompts]
    assert together == [(found.text, found.ids) for found in alone]


@given(st.integers(0, 999))
def test_the_joined_stream_equals_decoding_in_one_go(seed):
    model = tiny_model()
    *pieces, found = Generator(model, Sampling(max_tokens=20, seed=seed, temperature=3)).stream([5])
    assert "".join(pieces) == found.text == model.tokenizer.decode(found.ids)


@given(st.lists(st.text("ab", max_size=4)), st.text("ab", min_size=1, max_size=4))
def test_text_is_passed_on_up_to_the_stop_however_it_is_cut(pieces, stop):
    stops = StopStrings([stop])
    passed = "".join(stops.push(piece) for piece in pieces if not stops.found)
    assert passed + stops.held == "".join(pieces).split(stop)[0]


def test_a_seed_repeats_its_samples_and_they_differ():
    def draw(seed):
        sampling = Sampling(max_tokens=8, seed=seed, samples=3)
        return [tuple(found.ids) for found in generate_all(tiny_model(), ["The"], sampling)]

    assert draw(1) == draw(1)
    assert len({*draw(1), *draw(2), *draw(None), *draw(None)}) == 12


def test_the_end_mark_stops_the_text_and_is_not_part_of_it():
    found = generate(reciting_model(tiny_tokenizer().encode("xyz")), "x", Sampling(temperature=0))
    assert (found.text, len(found.ids), found.stop_reason) == ("yz", 2, "eos")


def test_ids_that_the_tokenizer_lacks_are_never_drawn():
    size = tiny_tokenizer().vocab_size
    model = scripted_model({5: {size + 2: 90, 5: 40}}, vocab_size=size + 8)
    assert generate(model, [5], Sampling(max_tokens=6, seed=0)).ids == [5] * 6


def test_a_network_in_training_generates_without_dropout_and_is_left_as_it_was():
    model, sampling = tiny_model(dropout=0.5), Sampling(max_tokens=10, seed=0)
    expected = generate(model, "The", sampling).ids
    model.network.train()
    random_state = torch.get_rng_state()
    assert generate(model, "The", sampling).ids == expected
    assert all(module.training for module in model.network.modules())
    assert all(weight.requires_grad for weight in model.network.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_a_prompt_of_whole_words_gives_the_greedy_tokens_of_transformers(name):
    model, prompt = pretrained_model(name), "Once upon a time there was a"
    ids = torch.tensor([model.tokenizer.encode(prompt)])
    ours = generate(model, prompt, Sampling(max_tokens=64, temperature=0)).ids
    # Greedy decoding, checked in one pass: each token is their likeliest after those before it.
    with torch.no_grad():
        logits = reference_model(name)(torch.cat([ids, torch.tensor([ours])], dim=1)).logits
    assert len(ours) == 64
    assert ours == logits[0, ids.size(1) - 1 : -1].argmax(dim=-1).tolist()


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("prompt", "start"),
    [("The United States of Ameri", "ca"), ("The United States of ", "America")],
)
def test_a_real_model_finishes_a_broken_prompt(prompt, start):
    found = generate(pretrained_model(GPT2), prompt, Sampling(max_tokens=1, temperature=0))
    assert found.text == start
