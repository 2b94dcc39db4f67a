"""Runs that `tfm train` made, with its defaults, in transformers and in llama.cpp."""

import json
from pydoc_data.topics import topics

import pytest
import torch

from tests.support import llama_cpp
from tests.support.checkpoints import tiny_checkpoint
from tests.support.pretrained import load_reference
from tfm.cli.app import main
from tfm.model.storage.loading import load_model

transformers = pytest.importorskip("transformers")

TEXT = "".join(topics.values())
UNSEEN = TEXT[-3000:] + " é 草 🙂\r\n"
PROMPT = "The value of the"


def train(folder, *flags):
    (folder / "text.txt").write_text(TEXT[:60_000], encoding="utf-8")
    with pytest.raises(SystemExit) as stop:
        main(["train", *map(str, [folder / "text.txt", "-o", folder / "run", *flags])])
    assert not stop.value.code
    return folder / "run"


@pytest.fixture(scope="module", params=["defaults", "gpt2 fine-tuned", "llama with lora"])
def run(request, tmp_path_factory):
    folder, family = tmp_path_factory.mktemp("trained"), request.param.split()[0]
    if family == "defaults":
        return train(folder, "--steps", 30)
    base = tiny_checkpoint(folder / "base", family, max_position_embeddings=256)
    return train(folder, "--steps", 3, "--from", base, *["--lora", 2] * (family == "llama"))


@torch.no_grad()
def check_in_transformers(tfm, run, out):
    assert tfm("export", run, "-o", out, "--format", "hf").code == 0
    model = load_model(run, "cpu")
    ids = transformers.AutoTokenizer.from_pretrained(out)(UNSEEN)["input_ids"]
    assert ids == model.tokenizer.frame(model.tokenizer.encode(UNSEEN))
    window = torch.tensor([ids[: model.config.context]])
    theirs = load_reference(out)(window).logits
    torch.testing.assert_close(theirs, model.network(window), atol=1e-4, rtol=0)


def test_the_same_logits_in_transformers(tfm, run, tmp_path):
    check_in_transformers(tfm, run, tmp_path / "out")


def test_a_default_encoder_in_transformers(tfm, tmp_path):
    run = train(tmp_path, "--objective", "masked", "--steps", 5)
    check_in_transformers(tfm, run, tmp_path / "out")


def test_the_same_ids_and_greedy_start_in_llama_cpp(tfm, run, tmp_path):
    pytest.importorskip("gguf")
    path = tmp_path / "model.gguf"
    # In f32, since a barely trained model has near ties that f16 could tip.
    assert tfm("export", run, "-o", path, "--format", "gguf", "--dtype", "f32").code == 0
    assert llama_cpp.tokenize(path, UNSEEN) == load_model(run).tokenizer.encode(UNSEEN)
    flags = ("--temperature", 0, "--max-tokens", 12, "--json")
    ours = json.loads(tfm("generate", run, PROMPT, *flags).out)["text"]
    assert llama_cpp.greedy(path, PROMPT, 12) == ours
