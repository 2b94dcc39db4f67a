"""GPT-2, SmolLM2 and BERT as published, against transformers and llama.cpp."""

import pytest
import torch

from tests.support import llama_cpp
from tests.support.pretrained import (
    BERT,
    GPT2,
    SMOL,
    SMOL_INSTRUCT,
    load_reference,
    loading_peak,
    pretrained_folder,
    pretrained_model,
    reference_model,
)
from tfm.model.cache import KVCache
from tfm.model.storage.hf.export import export_hf
from tfm.model.storage.hf.pretrained import Pretrained

pytestmark = pytest.mark.pretrained
transformers = pytest.importorskip("transformers")

PROMPT = "The grass was tall and it needed cutting, but the mower was old and"
TEXTS = [
    PROMPT,
    "  In 1999, 12345 mowers cost $3.50 each; they DON'T now.\r\n\n\tif (x):  return",
    "Naïve café, Привет, 草地, 🙂",
]


@pytest.fixture(scope="module", params=[GPT2, SMOL, BERT])
def name(request):
    """As a fixture of the module, so that all the tests of one model run together."""
    yield request.param
    reference_model.cache_clear()


def only_decoders(test):
    return pytest.mark.parametrize("name", [GPT2, SMOL], indirect=True)(test)


@torch.no_grad()
def greedy(model, prompt, tokens):
    new, made, cache = model.tokenizer.encode(prompt), [], KVCache(model.config.layers)
    for _ in range(tokens):
        new = [int(model.network(torch.tensor([new]), cache=cache)[0, -1].argmax())]
        made += new
    return made


def test_ids(name):
    ours = pretrained_model(name).tokenizer
    theirs = transformers.AutoTokenizer.from_pretrained(pretrained_folder(name))
    for text in TEXTS:
        assert ours.frame(ours.encode(text)) == theirs(text)["input_ids"]


@torch.no_grad()
def test_logits_and_attention_weights(name):
    model, recorded = pretrained_model(name), []
    ids = torch.tensor([model.tokenizer.frame(model.tokenizer.encode(" ".join(TEXTS)))])
    expected = reference_model(name)(ids, output_attentions=True)
    stack, layers = model.config.architecture, range(model.config.layers)
    hooks = {f"{stack}.{layer}.attention.weights": recorded.append for layer in layers}
    torch.testing.assert_close(model.network(ids, hooks=hooks), expected.logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(recorded, list(expected.attentions), atol=1e-4, rtol=0)


@only_decoders
def test_64_greedy_tokens(name):
    model = pretrained_model(name)
    ids = torch.tensor([model.tokenizer.encode(PROMPT)])
    expected = reference_model(name).generate(ids, max_new_tokens=64, do_sample=False)
    assert greedy(model, PROMPT, 64) == expected[0, ids.size(1) :].tolist()


@torch.no_grad()
def test_exported_again(name, tmp_path):
    model, out = pretrained_model(name), tmp_path / "out"
    export_hf(model, out)
    inputs = transformers.AutoTokenizer.from_pretrained(out)(TEXTS[1], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == model.tokenizer.frame(
        model.tokenizer.encode(TEXTS[1])
    )
    logits = load_reference(out)(**inputs).logits
    torch.testing.assert_close(logits, reference_model(name)(**inputs).logits, atol=1e-4, rtol=0)
    (out / "model.safetensors").unlink()  # pytest keeps its folders


@only_decoders
def test_llama_cpp_gives_the_same_ids_and_greedy_start(name, tmp_path):
    pytest.importorskip("gguf")
    llama_cpp.program("llama-completion")
    from tfm.model.storage.gguf.export import export_gguf

    model, path = pretrained_model(name), tmp_path / "model.gguf"
    export_gguf(model, path, "f16")
    text = "\n".join(TEXTS)
    assert llama_cpp.tokenize(path, text) == model.tokenizer.encode(text)
    assert llama_cpp.greedy(path, PROMPT, 12) == model.tokenizer.decode(greedy(model, PROMPT, 12))
    path.unlink()


def test_loading_peaks_below_one_and_a_half_times_the_float32_weights(name):
    assert 0.9 < loading_peak(name) < 1.5


def test_an_instruct_model_brings_its_template_and_its_end_of_turn():
    folder = pretrained_folder(SMOL_INSTRUCT, weights=False)
    theirs, ours = (
        transformers.AutoTokenizer.from_pretrained(folder),
        Pretrained(folder).tokenizer(),
    )
    assert Pretrained(folder).chat_template() == theirs.chat_template
    assert ours.specials.eos == theirs.convert_tokens_to_ids("<|im_end|>")
