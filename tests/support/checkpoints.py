"""Tiny Hugging Face folders with random weights, written by transformers itself."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import tiny_tokenizer

_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}


_ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert")


def tiny_checkpoint(
    folder, model_type, *, head=None, dtype=torch.float32, shard_size="1GB", **settings
):
    """`head` is what follows AutoModel in the class's name. The default is the language head."""
    transformers = pytest.importorskip("transformers")
    tokenizer = tiny_tokenizer(model_type in _ENCODERS)
    sizes = _SIZES | {
        "gpt2": {},
        "distilbert": {"hidden_dim": 48},
        "t5": {"d_ff": 48, "d_kv": 8, "num_layers": 2, "decoder_start_token_id": 0},
    }.get(model_type, {"intermediate_size": 48})
    if model_type in ("llama", "qwen2", "qwen3", "arcee", "stablelm"):
        sizes["num_key_value_heads"] = 2
    if model_type == "t5":
        del sizes["num_hidden_layers"], sizes["max_position_embeddings"]
    ids = {"vocab_size": tokenizer.vocab_size, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **sizes | ids | settings)
    if head is None:
        decoder = "ForSeq2SeqLM" if model_type == "t5" else "ForCausalLM"
        head = "ForMaskedLM" if model_type in _ENCODERS else decoder
    kind = getattr(transformers, f"AutoModel{head}")
    torch.manual_seed(0)
    model = kind.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():  # as made, biases are zeros and attention is flat
            weight.add_(0.2 * torch.randn_like(weight))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save(folder / "tokenizer.json")
    return folder


def edit_json(path, *, without=(), **changes):
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in stored.items() if k not in without} | changes))


def edit_tensors(path, change):
    """Rewrite a safetensors file after `change` has had its way with the dict of tensors."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def refusal(result, code=1):
    """The message of a command that failed as tfm promises: one error, and no result."""
    assert result.code == code, result
    assert result.out == ""
    assert result.err.count("Error: ") == 1 and "Traceback" not in result.err, result.err
    return result.err
