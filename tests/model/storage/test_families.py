"""Each family's settings and heads, on tiny random checkpoints: into tfm, and out again."""

import json
import re

import pytest
import torch

from tests.support.checkpoints import edit_json, edit_tensors, refusal, tiny_checkpoint
from tests.support.pretrained import load_reference
from tests.support.training import write_pairs, write_text
from tfm.model.cache import KVCache
from tfm.model.embeddings import label_scores
from tfm.model.storage.hf.export import export_hf
from tfm.model.storage.hf.families import FAMILIES
from tfm.model.storage.loading import load_model
from tfm.model.storage.run import save_model

IDS = torch.randint(5, 300, (2, 40), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(40) < torch.tensor([[40], [29]])
TARGET = IDS.flip(1)[:, :25]

CLASSIFIER, TAGGER = "ForSequenceClassification", "ForTokenClassification"
CHECKPOINTS = [
    ("gpt_neox", {}),
    ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 1.0, "rotary_emb_base": 300}),
    ("gpt_neox", {"attention_bias": False, "tie_word_embeddings": True, "hidden_act": "gelu_fast"}),
    ("t5", {}),
    ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "d_kv": 12}),
    ("t5", {"feed_forward_proj": "gated-silu", "num_decoder_layers": 3, "num_attention_heads": 3}),
    ("t5", {"relative_attention_num_buckets": 10, "relative_attention_max_distance": 20}),
    ("roberta", {"pad_token_id": 0, "hidden_act": "relu", "tie_word_embeddings": False}),
    ("distilbert", {"sinusoidal_pos_embds": True, "activation": "relu"}),
    ("distilbert", {"tie_word_embeddings": False}),
    ("bert", {"head": CLASSIFIER, "num_labels": 1}),
    *(
        (model_type, {"head": CLASSIFIER, "num_labels": 3, "pad_token_id": 0})
        for model_type in ("gpt2", "llama", "qwen2", "qwen3", "arcee", "gpt_neox")
    ),
    *(
        (model_type, {"head": head, "num_labels": 3})
        for model_type in ("bert", "roberta", "xlm-roberta", "distilbert")
        for head in (None, CLASSIFIER, TAGGER, "")
    ),
]


@torch.no_grad()
def ours(model):
    network = model.network
    if model.config.architecture == "encoder-decoder":
        return network(TARGET, memory=network.encode(IDS, MASK))
    output = network(IDS, MASK)
    return output[MASK] if output.ndim == 3 else output


@torch.no_grad()
def theirs(folder):
    reference = load_reference(folder)
    if reference.config.is_encoder_decoder:
        return reference(IDS, MASK, decoder_input_ids=TARGET).logits
    # A classifier on a decoder finds its last real token by the padding's id.
    output = reference(IDS.where(MASK, 0), attention_mask=MASK)[0]
    return output[MASK] if output.ndim == 3 else output


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)  # T5's sharp softmax needs it


@pytest.mark.parametrize(("model_type", "settings"), CHECKPOINTS, ids=str)
def test_import_and_export_through_a_run(tmp_path, model_type, settings):
    folder = tiny_checkpoint(tmp_path / "in", model_type, **settings)
    model, expected = load_model(folder, "cpu"), theirs(folder)
    assert_same(ours(model), expected)
    save_model(model, tmp_path / "run")
    assert export_hf(load_model(tmp_path / "run", "cpu"), tmp_path / "out") == model_type
    assert_same(theirs(tmp_path / "out"), expected)
    assert_same(ours(load_model(tmp_path / "out", "cpu")), expected)


@pytest.mark.parametrize(
    ("model_type", "settings", "flags"),
    [
        ("t5", {}, []),
        ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, ["--lora", 2]),
        ("gpt_neox", {}, ["--lora", 2]),
        ("roberta", {}, []),
        ("distilbert", {}, ["--lora", 2]),
    ],
)
def test_a_fine_tuned_model_runs_in_transformers(tfm, tmp_path, model_type, settings, flags):
    base, run = tiny_checkpoint(tmp_path / "in", model_type, **settings), tmp_path / "run"
    data = ["--pairs", write_pairs(tmp_path)] if model_type == "t5" else [write_text(tmp_path)]
    budget = ("--steps", 4, "--batch-tokens", 128, "--lr", 0.01)
    done = tfm("train", *data, "--from", base, "-o", run, *budget, *flags)
    assert done.code == 0, done.err
    assert f"the {model_type} layout" in tfm("export", f"{run}@last", "-o", tmp_path / "out").out
    tuned = theirs(tmp_path / "out")
    assert_same(ours(load_model(f"{run}@last", "cpu")), tuned)
    assert not torch.allclose(tuned, theirs(base), atol=0.01)


@pytest.mark.parametrize(("model_type", "is_causal"), [("llama", False), ("bert", True)])
def test_a_config_that_overrules_the_mask_is_refused(tfm, tmp_path, model_type, is_causal):
    edit_json(tiny_checkpoint(tmp_path, model_type) / "config.json", is_causal=is_causal)
    assert "is_causal" in refusal(tfm("info", tmp_path))
    edit_json(tmp_path / "config.json", is_causal=not is_causal)
    assert tfm("info", tmp_path).code == 0


def test_the_family_that_the_docs_add(tmp_path, monkeypatch, request):
    page = (request.config.rootpath / "docs/pretrained.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"## Add a family.*?```python(.*?)```", page, re.DOTALL)[1], names)
    monkeypatch.setitem(FAMILIES, "stablelm", names["STABLELM"])
    settings = {"use_qkv_bias": True}
    test_import_and_export_through_a_run(tmp_path, "stablelm", settings)


@pytest.mark.parametrize("saved_by", [4, 5])
def test_t5_with_an_output_table_of_its_own(tmp_path, saved_by):
    folder = tiny_checkpoint(tmp_path / "in", "t5", tie_word_embeddings=False)
    own = {"lm_head.weight": torch.randn_like(load_model(folder).network.embedding.tokens.weight)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(own))
    if saved_by == 4:
        edit_json(folder / "config.json", without=["scale_decoder_outputs"])
    edit_json(folder / "config.json", tie_word_embeddings=saved_by == 5)
    model = load_model(folder, "cpu")
    assert not model.config.tie_embeddings
    assert_same(ours(model), theirs(folder))
    export_hf(model, tmp_path / "out")
    assert_same(theirs(tmp_path / "out"), theirs(folder))


@torch.no_grad()
def test_relative_positions_with_a_cache(tmp_path):
    network = load_model(tiny_checkpoint(tmp_path, "t5"), "cpu").network
    memory, cache = network.encode(IDS, MASK), KVCache(network.config.layers)
    steps = [network(part, memory=memory, cache=cache) for part in TARGET.split([20, 1, 4], dim=1)]
    assert_same(torch.cat(steps, dim=1), network(TARGET, memory=memory))


@pytest.mark.parametrize("head", ["ForQuestionAnswering", "ForMultipleChoice"])
@torch.no_grad()
def test_another_head_is_left_out(tmp_path, head):
    folder = tiny_checkpoint(tmp_path, "distilbert", head=head)
    expected = load_reference(folder).base_model(IDS, MASK)[0][MASK]
    assert_same(ours(load_model(folder, "cpu")), expected)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.25, 0.75]),
        ({"problem_type": "multi_label_classification"}, [0.5, 0.75]),
        ({"problem_type": "regression"}, [0.0, 1.0986]),
    ],
)
def test_labels_and_their_scores_survive_an_export(tmp_path, settings, expected):
    names = {0: "sad", 1: "glad"}
    folder = tiny_checkpoint(tmp_path / "in", "bert", head=CLASSIFIER, id2label=names, **settings)
    export_hf(load_model(folder), tmp_path / "out")
    config = load_model(tmp_path / "out").config
    assert config.labels == ("sad", "glad")
    assert_same(label_scores(torch.tensor([1.0, 3.0]).log(), config), torch.tensor(expected))


@pytest.mark.parametrize(("model_type", "title"), [("t5", "T5"), ("roberta", "RoBERTa")])
def test_gguf_is_refused_by_name(tfm, tmp_path, model_type, title):
    pytest.importorskip("gguf")
    folder = tiny_checkpoint(tmp_path / "in", model_type)
    message = refusal(tfm("export", folder, "-o", tmp_path / "out.gguf"))
    assert f"({title})" in message and "--format hf" in message


@pytest.mark.parametrize(
    ("model_type", "settings", "words"),
    [
        ("t5", {}, ["T5", "32 buckets", "unscaled"]),
        ("gpt_neox", {}, ["in parallel", "in 2 dimensions"]),
        ("distilbert", {"head": TAGGER}, ["labels each token", "LABEL_0, LABEL_1"]),
    ],
)
def test_info_names_the_settings_and_counts_as_transformers_does(
    tfm, tmp_path, model_type, settings, words
):
    folder = tiny_checkpoint(tmp_path, model_type, **settings)
    shown = tfm("info", folder, columns=200).out
    assert all(word in shown for word in words), shown
    counted = json.loads(tfm("info", folder, "--json").out)["parameters"]
    assert counted == load_reference(folder).num_parameters()
