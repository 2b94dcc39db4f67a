"""The real llama.cpp gives our ids and our logits from the files that we write."""

import json

import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import normalizers, pre_tokenizers, processors

from tests.support import llama_cpp
from tests.support.models import TEXT, tiny_model, tiny_network, tiny_tokenizer
from tfm.model.config import RotaryScaling
from tfm.model.storage.run import Model
from tfm.tokenizer.bpe import train_bpe
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.tokenizer import Tokenizer

gguf = pytest.importorskip("gguf")
from tfm.model.storage.gguf.export import export_gguf  # noqa: E402

PROMPT = "The grass was tall and it needed cutting, but the mower was old and it would not"
AWKWARD = "  It's 12345 DON'T  mow\r\n\r\n\tthe (grass)!\n é 草 🙂 <|endoftext|> \\n  "
GATED = {"gated": True, "activation": "silu"}
CLASSIC = {"norm": "layer", "positions": "learned", "activation": "gelu-tanh"}
SCALING = {"rotary_scaling": RotaryScaling(8.0, 1.0, 4.0, 16)}
LAYOUTS = [
    ("arcee", {"embedding_scale": 4.0, "kv_heads": 2, "rotary_base": 300.0}),
    ("arcee", SCALING | {"tie_embeddings": False, "head_width": 16}),
    ("llama", GATED | SCALING | {"kv_heads": 2, "head_width": 16}),
    ("qwen2", GATED | {"qkv_bias": True, "kv_heads": 1}),
    ("qwen3", GATED | {"qk_norm": True, "embedding_scale": 4.0, "head_width": 16}),
    ("gpt2", CLASSIC | {"qkv_bias": True, "bias": True, "embedding_scale": 4.0}),
    ("gpt2", CLASSIC | {"tie_embeddings": False}),
]


def logit_error(model, path):
    with torch.no_grad():
        ours = model.network(torch.tensor([model.tokenizer.encode(PROMPT)]))[0, -1].numpy()
    return np.abs(llama_cpp.last_logits(path, PROMPT) - ours).max() / ours.std()


def with_tokenizer(tokenizer, spare_rows=0):
    return Model(tiny_network(vocab_size=tokenizer.vocab_size + spare_rows), tokenizer)


@pytest.mark.parametrize(("layout", "settings"), LAYOUTS)
def test_same_logits(tmp_path, layout, settings):
    model = tiny_model(width=32, context=256, **settings)
    assert export_gguf(model, tmp_path / "m.gguf", "f32") == layout
    assert logit_error(model, tmp_path / "m.gguf") < 2e-3


@pytest.mark.parametrize(
    ("kind", "width", "types", "error"),
    [
        ("f16", 64, {"F16"}, 0.01),
        ("q8_0", 64, {"Q8_0"}, 0.1),
        ("q8_0", 40, {"Q8_0", "F16"}, 0.1),  # only the rows of 4 × 40 numbers fit
    ],
)
def test_smaller_number_types(tmp_path, kind, width, types, error):
    model, notices = tiny_model(width=width, context=256), []
    export_gguf(model, tmp_path / "m.gguf", kind, notices.append)
    stored = gguf.GGUFReader(tmp_path / "m.gguf").tensors
    assert {tensor.tensor_type.name for tensor in stored if len(tensor.shape) == 2} == types
    assert bool(notices) == (len(types) == 2)
    assert logit_error(model, tmp_path / "m.gguf") < error


def test_a_tokenizer_with_no_merges_and_a_model_with_spare_rows(tmp_path):
    model = with_tokenizer(train_bpe([TEXT], 257), spare_rows=7)
    export_gguf(model, tmp_path / "m.gguf", "f32")
    assert llama_cpp.tokenize(tmp_path / "m.gguf", AWKWARD) == model.tokenizer.encode(AWKWARD)
    assert logit_error(model, tmp_path / "m.gguf") < 2e-3


@pytest.mark.parametrize(("name", "digits"), [("qwen2", r"\p{N}"), ("llama-bpe", r"\p{N}{1,3}")])
def test_the_ways_that_qwen_and_llama_3_split_text(tmp_path, name, digits):
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=name == "llama-bpe"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|begin_of_text|>", "<|end_of_text|>"],
        show_progress=False,
    )
    backend.train_from_iterator([TEXT, AWKWARD], trainer)
    if name == "llama-bpe":
        backend.post_processor = processors.TemplateProcessing(
            single="<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", 0)]
        )
    tokenizer = Tokenizer(backend)
    export_gguf(with_tokenizer(tokenizer), tmp_path / "m.gguf")
    expected = tokenizer.frame(tokenizer.encode(AWKWARD))
    assert llama_cpp.tokenize(tmp_path / "m.gguf", AWKWARD) == expected


def test_a_sentencepiece_tokenizer_as_llama_2_has(tmp_path):
    merges = [("t", "h"), ("h", "e"), ("▁", "th"), ("▁th", "e"), ("e", "n")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *"then", *map("".join, merges)]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer, text = Tokenizer(backend), "then hen  ten\nnthe é"
    export_gguf(with_tokenizer(tokenizer), tmp_path / "m.gguf")
    assert llama_cpp.tokenize(tmp_path / "m.gguf", text) == tokenizer.frame(tokenizer.encode(text))


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("normalizer", {"type": "Lowercase"}),
        ("pre_tokenizer", {"type": "Whitespace"}),
        ("model", {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_misread_is_refused(tmp_path, part, value):
    stored = json.loads(tiny_tokenizer().backend.to_str()) | {part: value}
    model = with_tokenizer(Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(stored))))
    with pytest.raises(TfmError, match=f"tokenizer's {part}"):
        export_gguf(model, tmp_path / "m.gguf")
    assert list(tmp_path.iterdir()) == []


def test_chat_template_and_version_are_stored(tmp_path):
    model = tiny_model()
    model.chat_template = "{{ messages[0].content }}"
    export_gguf(model, tmp_path / "m.gguf")
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == model.chat_template
    assert fields["tfm.format_version"].contents() == 1
