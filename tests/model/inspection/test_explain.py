"""`explain_attention` in the API; conversations and pairs; T5 and encoders with other heads."""

import dataclasses
import json

import numpy as np
import pytest
import torch

from tests.support.explaining import SENTENCE, VIEWS, explain, explain_json, prose
from tests.support.models import tiny_model, tiny_run
from tests.support.pretrained import BERT, pretrained_folder, pretrained_model, reference_model
from tfm.model import api
from tfm.model.inference.chat import simple_template
from tfm.model.inspection.prompt import read_prompt
from tfm.model.storage.run import save_model

T5 = {"architecture": "encoder-decoder", "positions": "relative", "scale_scores": False}
CLASSIFIER = {"architecture": "encoder", "output_head": "classifier", "labels": ("bad", "good")}


def chat_model():
    model = tiny_model(context=200)
    return dataclasses.replace(model, chat_template=simple_template(model.tokenizer))


@pytest.mark.parametrize(
    "settings",
    [{"view": view} for view in VIEWS]
    + [{"head": "1.2", "words": True}, {"token": "it", "to": "grass"}, {"ablate": "0.1"}]
    + [{"compare": "The dog"}],
    ids=str,
)
def test_the_api_returns_what_the_command_prints(tfm, tmp_path, settings):
    run = tiny_run(tmp_path / "run")
    flags = [x for k, v in settings.items() for x in ([f"--{k}"] if v is True else [f"--{k}", v])]
    explanation = api.explain_attention(api.load(run), SENTENCE, **settings)
    (saved,) = explanation.save(tmp_path / "saved.json")
    printed = explain_json(tfm, run, SENTENCE, *flags)
    assert json.loads(saved.read_text()) == printed
    assert explanation.data.keys() == printed.keys()
    np.testing.assert_allclose(explanation.data["heads"]["1.2"], printed["heads"]["1.2"])


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"veiw": "map"}, "Did you mean 'view'"),
        ({"view": "maps"}, "Did you mean 'map'"),
        ({"layer": "1"}, "whole number"),
        ({"head": [1.2]}, "as a text"),
        ({"system": "Be brief."}, "Add --chat"),
        ({"pair": "The man"}, "Only an encoder"),
    ],
)
def test_a_wrong_setting_is_a_usage_error(settings, said):
    with pytest.raises(api.UsageError, match=said):
        api.explain_attention(tiny_model(), "The dog", **settings)


def test_heads_may_be_given_as_texts_or_pairs():
    for head in ("1.2", (1, 2), [(1, 2)], ["1.2"]):
        assert api.explain_attention(tiny_model(), "The dog", head=head).data["shown"] == ["1.2"]


def test_save_keeps_an_existing_file_unless_forced(tmp_path):
    explanation, path = (
        api.explain_attention(tiny_model(), "The dog", head="0.0"),
        tmp_path / "a.svg",
    )
    path.write_text("mine")
    with pytest.raises(api.TfmError, match="already exists"):
        explanation.save(path)
    assert explanation.save(path, force=True) == [path] and "Head 0.0" in path.read_text("utf-8")


def test_chat_explains_the_templated_conversation(tfm, tmp_path):
    save_model(chat_model(), run := tmp_path / "run")
    keys = explain_json(tfm, run, "The dog?", "--chat", "--system", "Be brief.")["keys"]
    assert "".join(keys) == "System:\nBe brief.\nUser:\nThe dog?\nAssistant:\n"
    turns = [{"role": "user", "content": "The dog?"}, {"role": "assistant", "content": "It bites."}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": turns}))
    keys = explain_json(tfm, run, "--input", tmp_path / "chat.jsonl", "--chat")["keys"]
    assert "".join(keys) == "User:\nThe dog?\nAssistant:\nIt bites.<|endoftext|>\n"
    assert api.explain_attention(chat_model(), turns).data["keys"] == keys
    assert "--chat" in explain(tfm, run, "The dog?", "--chat").partition("\ntfm ")[2]
    assert "no chat template" in tfm("explain-attention", tiny_run(tmp_path / "a"), "--chat").err


def test_a_conversation_is_explained_from_the_users_last_message():
    turns = [{"role": "user", "content": "The dog bites the man in the grass"}] * 3
    turns[1] = {"role": "assistant", "content": "It bites."}
    turns[2] = {"role": "user", "content": "The man bites the dog"}
    data = api.explain_attention(chat_model(), turns, view="steps").data
    assert "It bites." in "".join(data["queries"][: data["followed"]])
    text = read_prompt(chat_model(), turns).text
    assert "".join(text.spellings[text.preamble :]) == "The man bites the dog\nAssistant:\n"


@pytest.mark.pretrained
def test_a_pair_has_transformers_ids_segments_and_attention():
    first, second, heard = "Where is Paris?", "It is in France.", []
    tokenizer = pytest.importorskip("transformers").AutoTokenizer
    inputs = tokenizer.from_pretrained(pretrained_folder(BERT))(first, second, return_tensors="pt")
    with torch.no_grad():
        theirs = reference_model(BERT)(**inputs, output_attentions=True).attentions
    ours = api.explain_attention(pretrained_model(BERT), first, pair=second).data
    assert ours["segments"] == inputs["token_type_ids"][0].tolist() == [0] * 6 + [1] * 6
    np.testing.assert_allclose(ours["heads"]["10.10"], theirs[10][0, 10], atol=1e-4)
    api.explain_attention(pretrained_model(BERT), f"{first} [SEP] {second}", notify=heard.append)
    assert "--pair" in heard[0]


@pytest.mark.parametrize("kind", ["encoder", "decoder", "cross"])
def test_the_lesson_follows_unscaled_scores_and_position_biases(tfm, tmp_path, kind):
    arguments = tiny_run(tmp_path, **T5), "The dog bites", "--target", "The man", "--kind", kind
    data = explain_json(tfm, *arguments, "--view", "steps", "--head", "1.2")
    steps = {name: np.array(rows, dtype=float) for name, rows in data["steps"].items()}
    assert data["check"]["agrees"]
    np.testing.assert_allclose(np.nan_to_num(steps["weights"]), data["heads"]["1.2"], atol=1e-5)
    shown = explain(tfm, *arguments, "--view", "steps")
    assert "No scaling" in shown and ("Position bias" in shown) == (kind != "cross")


def test_the_positions_lesson_has_the_learned_biases_beside_the_formulas(tfm, tmp_path):
    run, table = tiny_run(tmp_path, **T5), tiny_model(**T5).network.encoder.position_bias.table
    facts = explain_json(tfm, run, "--view", "positions", "--target", "a")["position_scheme"]
    here = facts["offsets"].index(0)
    # With 32 buckets, the key before the query is in bucket 1 and the key after it in bucket 17.
    expected = table.weight[[1, 0, 17]].T.detach()
    np.testing.assert_allclose(
        np.array(facts["biases"]["encoder"])[:, here - 1 : here + 2], expected
    )
    assert facts["biases"]["decoder"][0][here + 1] is None
    # A head of width 4 turns two pairs, by 1 and by 0.01 radians a position.
    assert facts["by_offset"]["rope"][here + 3] == pytest.approx((np.cos(3) + np.cos(0.03)) / 2)
    assert facts["order"]["nothing"] < 1e-5 < facts["order"]["positions"]
    for columns in (40, 80):
        shown = explain(tfm, run, "--view", "positions", "--target", "a", columns=columns)
        assert "Sinusoids, RoPE and learned biases" in shown
        assert max(map(len, shown.splitlines())) <= columns


@pytest.mark.parametrize(
    "settings",
    [
        CLASSIFIER,
        CLASSIFIER | {"output_head": "tagger"},
        {"architecture": "encoder", "output_head": "none"},
        {"parallel_blocks": True, "rotary_share": 0.5},
    ],
    ids=["classifier", "tagger", "no head", "parallel blocks"],
)
def test_every_view_works_whatever_the_head_or_the_block(settings):
    for view in VIEWS:
        explanation = api.explain_attention(tiny_model(**settings), "The dog bites", view=view)
        assert explanation._repr_mimebundle_()["text/plain"].startswith("model  ")
        assert explanation.data.get("check", {"agrees": True})["agrees"]


def test_a_classifiers_ablation_is_about_its_label(tfm, tmp_path):
    model = tiny_model(**CLASSIFIER)
    with torch.no_grad():
        chances = model.network(torch.tensor([model.tokenizer.encode("The dog")]))[0].softmax(0)
    shown = prose(explain(tfm, tiny_run(tmp_path, **CLASSIFIER), "The dog", "--ablate", "0.1"))
    assert f"'{model.config.labels[chances.argmax()]}' goes from {chances.max():.0%}" in shown
    with pytest.raises(api.TfmError, match="no language head"):
        api.explain_attention(tiny_model(architecture="encoder", output_head="none"), ablate="0.1")


def test_a_typed_backslash_n_gets_a_hint(tfm, tmp_path):
    assert "line break" in tfm("explain-attention", tiny_run(tmp_path), "The\\ndog").err
