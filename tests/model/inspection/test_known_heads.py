"""Heads of GPT-2 and BERT that were measured with transformers, found again through the command."""

import numpy as np
import pytest

from tests.support.explaining import explain, explain_json, prose
from tests.support.pretrained import BERT, GPT2, pretrained_model
from tfm.model.api import attention
from tfm.model.inspection.attention.measures import measured
from tfm.model.storage import loading

pytestmark = pytest.mark.pretrained

T5 = "google-t5/t5-small"
INDUCTION = {"5.1", "5.5", "6.9", "7.2", "7.10"}
MOWER = "The grass was tall and it needed cutting, but the mower was old and it would not start."
PARAGRAPH = (
    "The village lay at the foot of a long hill. Every morning the baker opened his shop before "
    "dawn, and the smell of bread drifted down the lane to the river, where the fishermen were "
    "already mending their nets. Nobody could remember a time when it had been otherwise."
)


@pytest.fixture(autouse=True)
def load_once(monkeypatch):
    monkeypatch.setattr(loading, "load_model", lambda name, *_: pretrained_model(name))


def best(scores, count):
    return sorted(scores, key=scores.get, reverse=True)[:count]


def test_gpt2_has_its_induction_previous_and_duplicate_heads(tfm):
    pretrained_model(GPT2)
    scores = explain_json(tfm, GPT2, "--view", "heads")["scores"]
    *five, sixth = best(scores["induction"], 6)
    assert set(five) == INDUCTION
    assert min(scores["induction"][head] for head in five) > 0.75
    assert scores["induction"][sixth] < 0.60
    assert best(scores["previous"], 1) == ["4.11"]
    assert scores["previous"]["4.11"] > 0.95
    assert set(best(scores["duplicate"], 3)) == {"0.1", "0.5", "3.0"}


def test_gpt2_cannot_copy_without_its_induction_heads(tfm):
    pretrained_model(GPT2)
    result = explain_json(tfm, GPT2, "Hello", "--ablate", ",".join(sorted(INDUCTION)))["ablation"]
    assert result["intact"]["repeat_loss"] < 0.5
    assert result["ablated"]["repeat_loss"] > 4
    assert np.median([control["repeat_loss"] for control in result["controls"]]) < 0.5


def test_gpt2s_sink_shrinks_under_norm_weighting_and_grows_under_rollout():
    raw = attention(pretrained_model(GPT2), PARAGRAPH)
    norm, rollout = measured(raw, "norm"), measured(raw, "rollout")
    assert raw.sinks == [0]
    assert 0.45 < np.mean([raw.share(head, [0]) for head in raw.weights]) < 0.58
    assert 0.1 < np.mean([norm.share(head, [0]) for head in norm.weights]) < 0.3
    assert rollout.share(max(rollout.weights), [0]) > 0.9


def test_bert_sends_it_to_the_company(tfm):
    pretrained_model(BERT)
    text = "The company hired a lawyer after it lost the contract."
    data = explain_json(tfm, BERT, text, "--head", "4.3")
    row = data["heads"]["4.3"][data["queries"].index("it")]
    assert row[data["keys"].index("company")] == pytest.approx(0.57, abs=0.01)
    assert "sink: '[SEP]'" in explain(tfm, BERT, text, "--view", "overview")


def test_bert_sends_each_it_to_its_own_noun(tfm):
    pretrained_model(BERT)
    shown = prose(explain(tfm, BERT, MOWER, "--token", "it"))
    first, second = shown.split("it#2 looks at")
    assert "Head 10.6" in first
    assert "grass 0.64" in first
    assert "mower 0.76" in second
    ranked = explain_json(tfm, BERT, MOWER, "--token", "it#1", "--to", "grass")
    assert ranked["searched"] == 144
    assert ranked["rankings"][0][0]["head"] == "10.6"


def test_berts_head_is_wrong_on_a_harder_sentence(tfm):
    pretrained_model(BERT)
    text = "I cut the grass with the mower because it was too tall, but it ran out of fuel."
    derived = explain_json(tfm, BERT, text, "--head", "10.6", "--words")["derived"]
    words = [word.strip() for word in derived["keys"]]
    second_it = derived["heads"]["10.6"][words.index("ran") - 1]
    assert second_it[words.index("grass")] > second_it[words.index("mower")]


def test_t5_opens_on_a_head_that_reads_the_word_it_is_writing(tfm):
    pretrained_model(T5)
    text = "translate English to French: The black cat drinks cold milk."
    data = explain_json(tfm, T5, text, "--words")
    words, (head,) = data["derived"], data["shown"]
    rows = zip(words["queries"], words["heads"][head], strict=True)
    read = {query.strip(): words["keys"][np.argmax(row[:-1])].strip() for query, row in rows}
    assert [read[x] for x in ("chat", "noir", "lait", "froid")] == ["cat", "black", "milk", "cold"]
    data = explain_json(tfm, T5, text, "--token", "lait")
    (head,), ((*_, row),) = data["shown"], data["positions"]
    assert data["keys"][np.argmax(data["heads"][head][row][:-1])].strip() == "milk"


@pytest.mark.parametrize("text", ["The cat sat on the mat", "A man went to the shop in a car"])
def test_the_lesson_follows_a_word_that_means_something(tfm, text):
    pretrained_model(GPT2)
    data = explain_json(tfm, GPT2, text, "--view", "steps")
    assert data["queries"][data["followed"]].strip() in {"sat", "mat", "went", "shop", "car"}


def test_the_overviews_maps_keep_the_sink_of_all_heads(tfm):
    pretrained_model(GPT2)
    shown = tfm("explain-attention", GPT2, "The cat sat on the mat because it was tired").out
    assert "Head 4.1 looks at 'because'" in shown and "looks at 'The" not in shown
