"""Recorded weights and the measures made from them, against arithmetic done another way."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.explaining import ARCHITECTURES, SENTENCE
from tests.support.models import tiny_model
from tfm.model.api import attention
from tfm.model.inference.generate import translate
from tfm.model.inspection.attention import record as recording
from tfm.model.inspection.attention.measures import measured, merge_words, norm_weighted, rollout
from tfm.model.inspection.heads import Head, kinds_of, parse_heads
from tfm.model.inspection.prompt import read_prompt
from tfm.model.inspection.settings import TextSettings
from tfm.model.inspection.view import ViewInput
from tfm.tokenizer.common.errors import TfmError, UsageError

MODELS = {name: tiny_model(architecture=name, kv_heads=2, context=64) for name in ARCHITECTURES}


def test_weights_equal_those_of_torch():
    model = tiny_model(architecture="encoder", positions="learned")
    record = attention(model, SENTENCE)
    block, ids = model.network.encoder.blocks[0], torch.tensor(record.rows.ids)
    ours, embedding = block.attention, model.network.embedding
    referee = torch.nn.MultiheadAttention(16, 4, bias=False)
    with torch.no_grad():
        referee.in_proj_weight.copy_(
            torch.cat([ours.query.weight, ours.key.weight, ours.value.weight])
        )
        x = block.attention_norm(embedding.tokens(ids) + embedding.positions.weight[: len(ids)])
        expected = referee(x, x, x, average_attn_weights=False)[1]
    for head in range(4):
        np.testing.assert_allclose(record.weights[0, head], expected[head], atol=1e-6)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@given(text=st.text(min_size=1, max_size=30).filter(str.strip))
def test_rows_sum_to_one_and_masked_cells_are_zero(architecture, text):
    model = MODELS[architecture]
    target = text[::-1] if architecture == "encoder-decoder" else None
    for kind in kinds_of(model.config):
        raw = attention(model, text, kind=kind, target=target)
        for measure in ("raw", "norm") + ("rollout",) * (kind != "cross"):
            for record in (measured(raw, measure), merge_words(measured(raw, measure))):
                for matrix in record.weights.values():
                    assert matrix.shape == (len(record.queries), len(record.keys))
                    np.testing.assert_allclose(matrix.sum(axis=1), 1, atol=1e-5)
                    assert not matrix[~record.allowed].any()


def test_chosen_heads_are_the_only_ones_kept_and_are_the_same():
    everything = attention(MODELS["decoder"], SENTENCE)
    chosen = attention(MODELS["decoder"], SENTENCE, heads=["1.3", (0, 1)])
    assert list(chosen.weights) == [(1, 3), (0, 1)]
    for head, matrix in chosen.weights.items():
        assert matrix.base is None  # a view would keep its whole layer in memory
        np.testing.assert_allclose(matrix, everything.weights[head], atol=1e-6)


def test_norm_weighting_follows_its_formula():
    model = MODELS["decoder"]
    record = attention(model, SENTENCE)
    values = recording.recorded_vectors(ViewInput(model, SENTENCE))["decoder.1.attention.values"]
    output = model.network.decoder.blocks[1].attention.output.weight.detach().numpy()
    lengths = [np.linalg.norm(output[:, 8:12] @ value) for value in values[2]]
    expected = record.weights[1, 2] * lengths
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(norm_weighted(record).weights[1, 2], expected, atol=1e-6)


def test_rollout_equals_hand_worked_numbers():
    first, second = np.array([[0.0, 1], [0, 1]]), np.array([[1.0, 0], [1, 0]])
    record = dataclasses.replace(
        attention(MODELS["encoder"], "The grass"),
        weights={Head(0, 0): first, Head(1, 0): second},
        heads=1,
    )
    after_first, after_second = rollout(record).weights.values()
    assert after_first.tolist() == [[0.5, 0.5], [0, 1]]
    assert after_second.tolist() == [[0.5, 0.5], [0.25, 0.75]]


def test_words_sum_their_keys_and_average_their_queries():
    record = attention(MODELS["encoder"], "The zq")
    assert record.rows.words == [[0], [1, 2, 3]]
    matrix, merged = record.weights[0, 0], merge_words(record)
    assert merged.queries == ["The", " zq"]
    assert merged.weights[0, 0][0, 1] == pytest.approx(matrix[0, 1:].sum())
    assert merged.weights[0, 0][1, 0] == pytest.approx(matrix[1:, 0].mean())


def test_generated_tokens_are_the_greedy_ones():
    model = MODELS["decoder"]
    prompt = read_prompt(model, "The grass", TextSettings(generate=6))
    ids = model.tokenizer.encode("The grass")
    with torch.no_grad():
        for _ in range(prompt.generated):
            ids.append(int(model.network(torch.tensor([ids]))[0, -1].argmax()))
    assert prompt.generated > 0
    assert prompt.text.ids == ids


def test_a_translator_is_explained_on_its_own_translation_or_a_given_one():
    model = MODELS["encoder-decoder"]
    end = model.tokenizer.specials.eos
    own = attention(model, "The dog")
    assert own.kind == "cross"
    assert own.rows.ids == [*translate(model, ["The dog"])[0].ids, end]
    assert own.keys == ["The", " dog", "<|endoftext|>"]
    assert attention(model, "The dog", target="The man").queries[:2] == ["The", " man"]
    read = attention(model, "The dog", target="The man", kind="decoder")
    assert read.queries == ["<|endoftext|>", "The", " man"]


def test_a_text_longer_than_the_context_is_cut_with_a_warning():
    heard = []
    prompt = read_prompt(MODELS["decoder"], " dog" * 100, notify=heard.append)
    assert len(prompt.text) == 64
    assert heard == ["The text has 100 tokens and 64 fit, so the rest is left out."]


def test_maps_that_would_not_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr(recording, "free_host_memory", lambda: 1000)
    with pytest.raises(TfmError, match="--head"):
        attention(MODELS["decoder"], SENTENCE)


def test_words_are_found_by_name_occurrence_and_position():
    tokens = attention(MODELS["decoder"], SENTENCE).rows
    first, second = tokens.find("IT")
    assert tokens.labels[first[0]] == tokens.labels[second[0]] == " it"
    assert tokens.find("it#2") == tokens.find(f"#{second[0]}") == [second]
    assert all(tokens.find(tokens.name(word)) == [word] for word in tokens.words)
    for name, hint in [("gras", "Did you mean 'grass'"), ("it#3", "it#2"), ("#99", "#0 to")]:
        with pytest.raises(UsageError, match=hint):
            tokens.find(name)


def test_head_names_are_not_read_as_decimals():
    assert parse_heads(["7.10, 7.1", "7.10"]) == [(7, 10), (7, 1)]
