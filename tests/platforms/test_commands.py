"""The whole path of a user, in one process. `make test-platforms` runs it on Windows and ARM."""

import copy
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import gguf
import pytest
import torch

from tests.support.training import TINY, TINY_TEXT, sentences
from tfm.model import api

RELEASE_1 = Path(__file__).parents[1] / "fixtures" / "run-v1"
EXPECTED = json.loads((RELEASE_1 / "expected.json").read_text(encoding="utf-8"))
RUN = "az én könyvem 世界"  # spaces, and letters that no Windows code page has together


@pytest.fixture
def works(tfm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **options):
        result = tfm(*arguments, **options)
        assert result.code == 0, result.err
        return result.out

    return run


def test_from_text_files_to_exports(works):
    Path("one.txt").write_text(sentences(150), encoding="utf-8")
    Path("két.txt").write_text(sentences(50, seed=1) + "Привет, 世界.\n", encoding="utf-8")
    works("tokenize", "*.txt", "-o", "tokenizer.json", "--vocab-size", 300)
    training = ("*.txt", "--tokenizer", "tokenizer.json", "-o", RUN, *TINY, "--width", 32)
    works("train", *training, "--context", 32, "--steps", 2)
    end = json.loads(works("train", *training, "--context", 32, "--steps", 30, "--force", "--json"))
    assert end["step"] == 30 and end["last_bits_per_byte"] < 2

    greedy = ("generate", RUN, "Привет", "--temperature", 0, "--max-tokens", 12)
    text = works(*greedy)
    assert text.startswith("Привет") and len(text.strip()) > len("Привет")

    document = json.loads(works("explain-attention", RUN, "The dog bites", "--json"))
    assert "".join(document["keys"]) == "The dog bites"
    works("explain-attention", RUN, "The dog, 世界", "-o", "page.html")
    assert "</html>" in Path("page.html").read_text(encoding="utf-8")
    assert json.loads(works("evaluate", RUN, "one.txt", "--json"))["bits_per_byte"] < 2
    assert RUN in works("info", RUN)

    for _ in range(2):  # Windows cannot replace a file that the first export left open
        works("export", RUN, "-o", "hf", "--format", "hf", "--force")
        works("export", RUN, "-o", "model.gguf", "--force")
    assert works("generate", "hf", *greedy[2:]) == text
    assert "token_embd.weight" in [tensor.name for tensor in gguf.GGUFReader("model.gguf").tensors]


@pytest.mark.parametrize("name", ["text", "masked", "pairs"])
def test_a_run_from_x86_linux_writes_the_same_and_resumes(works, name):
    run, expected = shutil.copytree(RELEASE_1 / name, RUN), EXPECTED[name]
    flags = () if name == "masked" else ("--beam", 2, "--max-tokens", 12)
    written = json.loads(works("generate", run, expected["prompt"], "--json", *flags))
    assert written["ids"] == expected["ids"]
    end = json.loads(works("train", "--resume", run, "--json"))
    assert end["step"] == 44
    assert end["last_bits_per_byte"] == pytest.approx(expected["bits_per_byte"], rel=0.02)


@pytest.fixture
def paused(works):
    """A run that has ten of its twenty steps to go."""
    Path("book.txt").write_text(sentences(150), encoding="utf-8")
    works("train", "book.txt", "-o", RUN, *TINY_TEXT, "--steps", 20, "--stop-after", 10)
    return Path(RUN)


def test_training_goes_on_while_the_run_is_loaded_and_a_scanner_reads_it(works, paused):
    """Windows replaces no file that is open or mapped into memory."""
    loaded = [api.load(name, device="cpu") for name in (RUN, f"{RUN}@last")]
    before = [copy.deepcopy(model.network.state_dict()) for model in loaded]
    scanner, replace = (paused / "checkpoint.safetensors").open("rb"), os.replace

    def replace_then_let_go(source, target):
        try:
            replace(source, target)
        finally:
            if Path(target).name == "checkpoint.safetensors":
                scanner.close()

    with mock.patch("os.replace", replace_then_let_go):
        assert json.loads(works("train", "--resume", RUN, "--json"))["step"] == 20
    assert scanner.closed
    works("train", "book.txt", "-o", RUN, *TINY_TEXT, "--steps", 2, "--force")
    after = [model.network.state_dict() for model in loaded]
    torch.testing.assert_close(after, before, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_weights_are_really_used(tfm, paused, kind):
    exact, rounded = (
        tfm("evaluate", RUN, "book.txt", "--json", *flags) for flags in ((), ("--quantize", kind))
    )
    assert "float32" not in rounded.err and "set aside" not in rounded.err
    losses = [json.loads(result.out)["loss"] for result in (exact, rounded)]
    assert 1e-6 < abs(losses[1] - losses[0]) < 0.02


def test_an_export_says_how_to_use_it(works, paused):
    shown = works("export", RUN, "-o", "my model.gguf")
    assert 'llama-completion -m "my model.gguf" -no-cnv -n 100 -p Once' in shown
    shown = works("export", RELEASE_1 / "masked", "-o", "masked")
    assert "'fill-mask'" in shown and "transformers>=5.3" in shown
