"""What tfm exports gives the same ids and logits in transformers, and in tfm again."""

import dataclasses

import pytest
import torch

from tests.support.models import tiny_model
from tests.support.pretrained import load_reference
from tfm.model.config import RotaryScaling
from tfm.model.storage.hf.export import export_hf
from tfm.model.storage.loading import load_model
from tfm.tokenizer.common.errors import TfmError

transformers = pytest.importorskip("transformers")

TEXT = "  The mower's 1234 blades\r\n\tcut é 草 🙂 , and it would not start ."
GATED = {"gated": True, "activation": "silu"}
CLASSIC = {"norm": "layer", "positions": "learned", "activation": "gelu-tanh"}
ENCODER = CLASSIC | {
    "architecture": "encoder",
    "norm_position": "post",
    "embedding_norm": True,
    "prediction_layer": True,
}
LAYOUTS = [
    ("arcee", {}),
    ("arcee", {"embedding_scale": 4.0, "dropout": 0.1, "kv_heads": 2, "rotary_base": 300.0}),
    ("arcee", {"embedding_scale": 4.0, "tie_embeddings": False, "activation": "gelu"}),
    ("arcee", {"qkv_bias": True, "head_width": 8}),
    ("llama", GATED | {"rotary_scaling": RotaryScaling(8.0, 1.0, 4.0, 16), "head_width": 8}),
    ("llama", GATED | {"bias": True}),
    ("qwen2", GATED | {"qkv_bias": True, "kv_heads": 1}),
    ("qwen3", GATED | {"qk_norm": True, "embedding_scale": 4.0}),
    ("qwen3", {"qk_norm": True}),
    ("eurobert", {"architecture": "encoder", "embedding_scale": 4.0}),
    ("eurobert", GATED | {"architecture": "encoder", "tie_embeddings": False}),
    ("gpt2", CLASSIC | {"qkv_bias": True, "bias": True, "embedding_scale": 4.0}),
    ("gpt2", CLASSIC | {"tie_embeddings": False, "ff_width": 24}),
    ("bert", ENCODER | {"embedding_scale": 4.0}),
    ("bert", ENCODER | {"segments": 2, "bias": True, "qkv_bias": True, "tie_embeddings": False}),
]


@pytest.mark.parametrize(("layout", "settings"), LAYOUTS)
@torch.no_grad()
def test_same_ids_and_logits(tmp_path, layout, settings):
    model = tiny_model(context=64, **settings)
    ids = model.tokenizer.encode(TEXT)
    expected = model.network(torch.tensor([ids]))
    assert export_hf(model, tmp_path / "out") == layout

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    inputs = tokenizer(TEXT, return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == ids
    assert tokenizer.decode(ids) == TEXT
    assert len(tokenizer) == model.config.vocab_size
    theirs = load_reference(tmp_path / "out")(**inputs).logits
    torch.testing.assert_close(theirs, expected, atol=1e-4, rtol=0)

    back = load_model(tmp_path / "out", "cpu")
    torch.testing.assert_close(back.network(torch.tensor([ids])), expected, atol=1e-4, rtol=0)
    assert back.tokenizer.specials == model.tokenizer.specials
    assert back.config.tie_embeddings == model.config.tie_embeddings
    assert torch.equal(model.network(torch.tensor([ids])), expected)  # exporting changed nothing


@pytest.mark.parametrize(("kind", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
@torch.no_grad()
def test_half_precision(tmp_path, kind, dtype):
    model, ids = tiny_model(), torch.arange(20)[None]
    export_hf(model, tmp_path / "out", kind)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == dtype
    theirs = load_reference(tmp_path / "out")(ids).logits
    torch.testing.assert_close(theirs, model.network(ids), atol=0.05, rtol=0)


def test_a_value_too_large_for_f16_is_refused(tmp_path):
    model = tiny_model()
    model.network.decoder.norm.weight.data[0] = 1e6
    with pytest.raises(TfmError, match=r"model\.norm\.weight.*--dtype f32"):
        export_hf(model, tmp_path / "out", "f16")
    assert list(tmp_path.iterdir()) == []


def test_chat_template_and_end_tokens_travel(tmp_path):
    model = tiny_model()
    model.chat_template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    model.tokenizer = type(model.tokenizer)(
        model.tokenizer.backend, dataclasses.replace(model.tokenizer.specials, extra_eos=(9,))
    )
    export_hf(model, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert chat == "Hi<|endoftext|>"
    assert load_reference(tmp_path / "out").generation_config.eos_token_id == [0, 9]
    back = load_model(tmp_path / "out")
    assert (back.chat_template, back.tokenizer.specials.extra_eos) == (model.chat_template, (9,))
