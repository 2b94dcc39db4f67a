"""Roles, links, scores, ablation and the lessons, where the right answer is known beforehand."""

import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.support.explaining import ARCHITECTURES, SENTENCE
from tests.support.models import tiny_model
from tfm.model import api
from tfm.model.api import attention
from tfm.model.inspection.attention import links, patterns
from tfm.model.inspection.attention.ablation import ablate, random_heads
from tfm.model.inspection.attention.embeddings import cosines, nearest_tokens
from tfm.model.inspection.attention.record import recorded_vectors
from tfm.model.inspection.attention.scores import induction_scores, repeated_tokens
from tfm.model.inspection.attention.steps import full_stages, simple_stages
from tfm.model.inspection.heads import Head, attention_point, kinds_of, stack_of
from tfm.model.inspection.prompt import read_prompt
from tfm.model.inspection.settings import TextSettings
from tfm.model.inspection.view import ViewInput

TEXT = "The dog bites man and dog bites grass"  # eight tokens


def made_up(*choices, architecture="decoder", **options):
    """A record in which each head sends query i wholly to key choices[head][i]."""
    record = attention(tiny_model(architecture=architecture), TEXT, **options)
    identity = np.eye(len(record.keys), dtype=np.float32)
    return dataclasses.replace(
        record, weights={Head(0, h): identity[keys] for h, keys in enumerate(choices)}
    )


def test_each_habit_gets_its_name():
    expected = {
        "previous": [0, 0, 1, 2, 3, 4, 5, 6],
        "self": [0, 1, 2, 3, 4, 5, 6, 7],
        "duplicate": [0, 0, 0, 0, 0, 1, 2, 0],
        "induction": [0, 0, 0, 0, 0, 2, 3, 0],
        "sink": [0] * 8,
    }
    record = made_up(*expected.values())
    assert record.sinks == [0]
    assert [role.name for role in patterns.roles(record).values()] == list(expected)


def test_the_first_token_is_a_sink_only_if_it_is_measured_to_be():
    assert made_up([0, 0, 1, 2, 3, 4, 5, 6]).sinks == []


def test_statistics_equal_hand_worked_numbers():
    record = made_up([0, 0, 1, 2, 3, 4, 5, 6])
    even = (np.tri(8) / np.arange(1, 9)[:, None]).astype(np.float32)
    record.weights[Head(0, 1)] = even
    scores = patterns.statistics(record)
    assert scores["entropy"][0, 0] == 0
    assert scores["entropy"][0, 1] == pytest.approx(math.log2(math.factorial(8)) / 7)
    assert scores["distance"] == pytest.approx({(0, 0): 1, (0, 1): 2})
    assert scores["sink"][0, 0] == pytest.approx(1 / 7)


def test_the_best_aligned_head_is_sharp_and_covers_the_source():
    stuck, on_the_end, diagonal = [1] * 9, [8] * 9, list(range(9))
    record = made_up(stuck, on_the_end, diagonal, architecture="encoder-decoder", target=TEXT)
    assert patterns.best_aligned(record) == (0, 2)


def test_a_distant_link_is_found_and_the_sink_is_passed_over():
    record = made_up([0] * 8, [0, 0, 0, 0, 0, 0, 0, 2])
    first = links.informative_links(record, patterns.roles(record), 3)[0]
    assert (first.head, first.query, first.key, first.weight) == ((0, 1), [7], [2], 1)
    assert links.heads_for_word(record, [[7]])[0] == (0, 1)
    assert [link.weight for link in links.rank_heads(record, [7], [2])] == [1, 0]


def test_differences_are_the_share_of_attention_that_moves():
    first, second = made_up([0] * 8, [0] * 8), made_up([0] * 8, [0, 0, 0, 0, 0, 0, 1, 1])
    assert patterns.differences(first, second) == {(0, 0): 0, (0, 1): 0.25}


def test_induction_scores_of_even_attention_are_one_over_the_keys_in_sight():
    model = tiny_model(context=21)
    with torch.no_grad():
        model.network.decoder.blocks[0].attention.query.weight.zero_()
    repeat = repeated_tokens(model)
    assert repeat.tokens.ids[1:11] == repeat.tokens.ids[11:]
    assert len(set(repeat.tokens.ids)) == 11
    scores = induction_scores(model, read_prompt(model, "The"), "decoder")
    assert scores["induction"][0, 0] == pytest.approx(np.mean(1 / np.arange(12, 22)))


def test_ablation_equals_zeroing_the_heads_columns_of_the_output_matrix():
    model = tiny_model()
    prompt = read_prompt(model, SENTENCE)
    result = ablate(model, prompt, "decoder", [Head(0, 1), Head(1, 3)])
    cut, ids = copy.deepcopy(model.network), torch.tensor(prompt.text.ids)
    with torch.no_grad():
        cut.decoder.blocks[0].attention.output.weight[:, 4:8] = 0
        cut.decoder.blocks[1].attention.output.weight[:, 12:16] = 0
        for network, outcome in ((model.network, result.intact), (cut, result.ablated)):
            logits = network(ids[None])[0]
            loss, top = F.cross_entropy(logits[:-1], ids[1:]), logits[-1].softmax(0).max()
            assert (outcome.loss, outcome.top[0][1]) == pytest.approx(
                (loss.item(), top.item()), abs=1e-5
            )
    assert abs(result.ablated.loss - result.intact.loss) > 1e-3


def test_random_heads_come_from_the_same_layers_and_are_never_the_chosen():
    chosen = [Head(5, 1), Head(5, 5), Head(7, 2)]
    draws = random_heads(chosen, 12, seed=0)
    assert len(draws) == 3
    assert all([h.layer for h in d] == [5, 5, 7] and not set(d) & set(chosen) for d in draws)
    assert random_heads(chosen, 3, seed=0) == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "layout",
    [
        {"kv_heads": 2, "qk_norm": True},
        {"positions": "learned", "bias": True, "norm_position": "post"},
    ],
)
def test_the_lesson_arrives_at_the_models_output(architecture, layout):
    model = tiny_model(architecture=architecture, **layout)
    target = "The man" if architecture == "encoder-decoder" else None
    given = ViewInput(model, SENTENCE, TextSettings(target=target))
    for kind in kinds_of(model.config):
        seen = recorded_vectors(given)
        lesson = full_stages(model.network, seen, kind, Head(1, 2))
        recorded = attention(model, SENTENCE, kind=kind, target=target).weights[1, 2]
        np.testing.assert_allclose(lesson.values["weights"], recorded, atol=1e-5)
        assert lesson.agrees
        assert simple_stages(seen, stack_of(kind)).agrees
        seen[attention_point(kind, 1, "output")] *= 1.1
        assert not full_stages(model.network, seen, kind, Head(1, 2)).agrees


def test_sinusoidal_vectors_follow_the_paper():
    vectors = api.explain_attention(
        tiny_model(positions="sinusoidal"), view="positions"
    ).result.vectors
    assert vectors[0].tolist() == [0, 1] * 8
    angle = 3 / 10000 ** (4 / 16)
    assert vectors[3, 4:6] == pytest.approx([math.sin(angle), math.cos(angle)], abs=1e-6)


@pytest.mark.parametrize("scheme", ["rotary", "learned", "sinusoidal", "none"])
def test_order_needs_positions_or_a_mask_and_a_raw_index_drowns_the_words(scheme):
    facts = api.explain_attention(tiny_model(positions=scheme, width=64), view="positions").result
    assert facts.order["nothing"] < 1e-5
    assert min(facts.order["positions"], facts.order["mask"]) > 1e-2
    assert facts.likeness["index"][-1] > 0.999
    assert max(facts.likeness["waves"]) < 0.8


def test_cosines_and_neighbours():
    assert cosines(np.array([[3.0, 4]]), np.array([[6.0, 8], [-4, 3], [1, 0]])) == pytest.approx(
        np.array([[1, 0, 0.6]])
    )
    model = tiny_model()
    (dog,), (man,) = model.tokenizer.encode_batch([" dog", " man"])
    table = model.network.embedding.tokens.weight.detach().numpy()
    table[man] = 2 * table[dog]
    assert nearest_tokens(model, table[[dog]], " dog")[0][0] == ("man", pytest.approx(1))
