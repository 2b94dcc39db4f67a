"""Tiny checkpoints that transformers wrote give transformers' logits in our network."""

import json

import pytest
import torch

from tests.support.checkpoints import edit_json, edit_tensors, tiny_checkpoint
from tests.support.pretrained import load_reference
from tfm.model.storage.loading import load_model
from tfm.model.storage.locate import load_tokenizer
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.tokenizer import SpecialTokens

IDS = torch.randint(1, 300, (2, 40), generator=torch.Generator().manual_seed(0))
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CHECKPOINTS = {
    "gpt2": ("gpt2", {}),
    "gpt2 untied and narrow": ("gpt2", {"tie_word_embeddings": False, "n_inner": 40}),
    "llama": ("llama", {}),
    "llama tied, wide heads": ("llama", {"tie_word_embeddings": True, "head_dim": 16}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    "llama attention bias": ("llama", {"attention_bias": True}),
    "llama mlp bias": ("llama", {"mlp_bias": True}),
    "llama float16": ("llama", {"dtype": torch.float16}),
    "llama bf16 sharded": ("llama", {"dtype": torch.bfloat16, "shard_size": "10KB"}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3 attention bias": ("qwen3", {"head_dim": 16, "attention_bias": True}),
    "arcee": ("arcee", {}),
    "bert": ("bert", {}),
}


@torch.no_grad()
def logits(folder):
    return load_model(folder, "cpu").network(IDS)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_equal_those_of_transformers(tmp_path, name):
    model_type, settings = CHECKPOINTS[name]
    folder = tiny_checkpoint(tmp_path, model_type, **settings)
    assert ("shard_size" in settings) == (len(list(folder.glob("*.safetensors"))) > 1)
    with torch.no_grad():
        expected = load_reference(folder)(IDS).logits
    torch.testing.assert_close(logits(folder), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_both_spellings_of_rotary_scaling(tmp_path, type_key):
    folder = tiny_checkpoint(tmp_path, "llama", rope_parameters=LLAMA3 | {"rope_theta": 500.0})
    newer = logits(folder)
    scaling = {type_key if key == "rope_type" else key: value for key, value in LLAMA3.items()}
    edit_json(folder / "config.json", without=["rope_parameters"], rope_theta=500)
    assert not torch.allclose(logits(folder), newer, atol=1e-2)
    edit_json(folder / "config.json", rope_scaling=scaling)
    assert torch.equal(logits(folder), newer)


def test_a_tied_table_may_be_stored_twice_or_under_either_name(tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama", tie_word_embeddings=True)
    path, table, expected = (
        folder / "model.safetensors",
        "model.embed_tokens.weight",
        logits(folder),
    )
    edit_tensors(path, lambda t: t.update({"lm_head.weight": t[table].clone()}))
    assert torch.equal(logits(folder), expected)
    edit_tensors(path, lambda t: t.pop(table))
    assert torch.equal(logits(folder), expected)
    edit_tensors(path, lambda t: t.update({table: t["lm_head.weight"] + 1}))
    with pytest.raises(TfmError, match="tie_word_embeddings"):
        logits(folder)


def test_the_loaded_network_can_be_trained(tmp_path):
    network = load_model(tiny_checkpoint(tmp_path, "gpt2"), "cpu").network
    assert not network.training
    network(IDS).square().mean().backward()
    for weight in network.parameters():
        assert weight.grad is not None and weight.is_contiguous()


def test_special_tokens_come_from_all_three_configs(tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama")
    edit_json(folder / "config.json", bos_token_id=128_000, pad_token_id=7)
    edit_json(folder / "generation_config.json", without=["bos_token_id"], eos_token_id=[5, 0, 6])
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<|endoftext|>"})
    expected = SpecialTokens(bos=0, eos=0, pad=7, extra_eos=(5, 6))
    assert load_model(folder).tokenizer.specials == expected
    assert load_tokenizer(folder).specials == expected


def test_chat_template_in_each_of_its_places(tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama")
    assert load_model(folder).chat_template is None
    edit_json(folder / "tokenizer_config.json", chat_template="plain")
    assert load_model(folder).chat_template == "plain"
    named = [{"name": "tools", "template": "other"}, {"name": "default", "template": "named"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert load_model(folder).chat_template == "named"
    (folder / "chat_template.jinja").write_text("own file")
    assert load_model(folder).chat_template == "own file"
