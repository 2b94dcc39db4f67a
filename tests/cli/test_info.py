"""tfm info, on runs that were really trained and on Hugging Face folders."""

import json
import os
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
from rich.cells import cell_len
from rich.text import Text

from tests.support.checkpoints import edit_json, refusal, tiny_checkpoint
from tests.support.models import tiny_run
from tests.support.pretrained import GPT2, load_reference, pretrained_folder
from tfm.cli.app import main

TINY = ("--steps", 12, "--width", 32, "--layers", 1, "--vocab-size", 300, "--batch-tokens", 256)


def train(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["train", *map(str, arguments), *map(str, TINY)])
    assert not stop.value.code


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("texts"), "".join(topics.values())
    (folder / "train.txt").write_text(text[:30_000], encoding="utf-8")
    (folder / "valid.txt").write_text(text[200_000:204_000], encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def trained(texts):
    train(texts / "train.txt", "--valid", texts / "valid.txt", "-o", texts / "run", "--lr", 0.011)
    return texts / "run"


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def as_json(tfm, *arguments):
    result = tfm(*arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_a_run_in_json(tfm, trained, texts):
    info = as_json(tfm, "info", trained)
    scored = as_json(tfm, "evaluate", trained, texts / "valid.txt")
    assert info["vocab_size"] == 300 and info["context"] == info["model"]["context"]
    assert info["parameters"] == sum(info["parameters_by_part"].values())
    assert info["bits_per_byte"] == pytest.approx(scored["bits_per_byte"], abs=1e-3)
    assert info["compressors"]["valid_bytes"] == scored["bytes"]
    assert 1 < info["compressors"]["bits_per_byte"]["bzip2"] < 4
    assert info["training"]["given"]["lr"] == 0.011 and info["metrics"][-1]["step"] == 12


@pytest.mark.parametrize("columns", [40, 80, 120])
def test_a_run_in_words(tfm, trained, monkeypatch, columns):
    monkeypatch.chdir(trained.parent)
    info, result = as_json(tfm, "info", "run"), tfm("info", "run", columns=columns)
    words = " ".join(result.out.split())
    for expected in (
        f"{info['parameters']:,} parameters",
        "lr 0.011*",
        "12 steps",
        "Bits per byte through training",
        f"This model {info['bits_per_byte']:.2f}",
        f"bzip2 {info['compressors']['bits_per_byte']['bzip2']:.2f}",
        "more than",  # twelve steps do not beat a compressor
    ):
        assert expected in words
    assert "\x1b" not in result.out and result.err == ""
    assert "which predicts each token from those before it" in result.out  # a pipe is not wrapped
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    shown = Text.from_ansi(tfm("info", "run", columns=columns).out).plain
    *page, command = shown.splitlines()
    assert max(map(cell_len, page)) <= columns and command.endswith("tfm evaluate run FILE")


def test_other_objectives_are_not_set_beside_a_compressor(tfm, texts, tmp_path):
    (tmp_path / "pairs.tsv").write_text("".join(f"number {n}\t{n} is it\n" for n in range(300)))
    train(texts / "train.txt", "--objective", "masked", "-o", tmp_path / "masked")
    train("--pairs", tmp_path / "pairs.tsv", "-o", tmp_path / "pairs")
    for name, words in (("masked", "Objective masked"), ("pairs", "Cross-attention")):
        assert words in " ".join(tfm("info", tmp_path / name, columns=120).out.split())
        assert as_json(tfm, "info", tmp_path / name)["compressors"] is None


def test_a_paused_run_says_how_to_go_on(tfm, texts, tmp_path):
    train(texts / "train.txt", "-o", tmp_path / "run", "--stop-after", 6)
    out = tfm("info", tmp_path / "run", columns=300).out
    assert "50% of its budget" in out and f"tfm train --resume {tmp_path / 'run'}" in out


def test_a_run_without_its_text_or_with_a_damaged_log(tfm, run):
    shutil.rmtree(run / "data")
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 13, "valid_loss": NaN, "valid_bits_per_byte": "x"}\n{"step": 14, "va')
    result = tfm("info", run)
    assert result.code == 0 and "no comparison" in result.err and "12 steps" in result.out
    (run / "metrics.jsonl").unlink()
    assert "nothing saved yet" in tfm("info", run).out


def test_damage_is_found_without_loading_the_weights(tfm, run):
    weights = run / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    assert "cut short" in refusal(tfm("info", run))
    weights.unlink()
    edit_json(run / "config.json", training={"recipe": 3})
    assert "config.json is damaged" in refusal(tfm("info", run))


def test_a_checkpoint_that_does_not_exist_is_refused(tfm, trained, tmp_path):
    assert f"{trained}@last" in refusal(tfm("info", f"{trained}@first"))
    result = tfm("info", f"{tiny_checkpoint(tmp_path, 'gpt2')}@last")
    assert result.code == 2 and "is not a run" in result.err


def test_a_name_is_shown_as_text(tfm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_run(tmp_path / "[red]\x1b[2J")
    assert tfm("info", "[red]\x1b[2J").out.startswith("[red]\\x1b[2J")


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen3", "bert"])
def test_transformers_counts_the_same_parameters(tfm, tmp_path, model_type):
    info = as_json(tfm, "info", tiny_checkpoint(tmp_path, model_type))
    assert info["parameters"] == load_reference(tmp_path).num_parameters()
    assert f"{info['family']} family" in tfm("info", tmp_path).out and info["context"] == 64


@pytest.mark.pretrained
def test_gpt2(tfm):
    pretrained_folder(GPT2, weights=False)
    info = as_json(tfm, "info", GPT2)
    assert (info["parameters"], info["context"], info["vocab_size"]) == (124_439_808, 1024, 50_257)


def test_it_needs_no_torch_and_no_utf8_terminal(trained):
    code = "import sys; sys.modules['torch'] = None; from tfm.cli.app import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "info", trained],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert b"bzip2" in done.stdout and b"??" not in done.stdout
