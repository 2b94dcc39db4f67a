"""The one rule for --force, through every command that writes."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.checkpoints import edit_json, refusal, tiny_checkpoint
from tests.support.models import tiny_run
from tests.support.training import TINY_TEXT, sentences
from tfm.tokenizer.bpe import train_bpe

TRAIN = ("--steps", 1, *TINY_TEXT, "--force")


@pytest.fixture
def refused(tfm, tmp_path, monkeypatch):
    """Run a command in a folder with a book and two runs; it must fail and change nothing."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(sentences())
    tiny_run(tmp_path / "a", width=32), tiny_run(tmp_path / "b", seed=1)

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def run(*arguments, code=1):
        before = files()
        message = refusal(tfm(*arguments), code)
        assert files() == before
        return " ".join(message.split())

    return run


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "checkpoint.safetensors", "data/train.tokens"]
)
def test_no_file_is_written_over_part_of_a_run(refused, name):
    for command in (("export", "a", "--format", "gguf"), ("tokenize", "book.txt")):
        assert "part of the model" in refused(*command, "-o", f"b/{name}", "--force")


def test_nor_over_part_of_a_hugging_face_model_or_through_a_link(refused, tmp_path):
    tiny_checkpoint(tmp_path / "hf", "gpt2")
    (tmp_path / "alias").symlink_to("hf")
    (tmp_path / "link.json").symlink_to("b/tokenizer.json")
    for name in (
        "hf/tokenizer.json",
        "alias/generation_config.json",
        "link.json",
        "b/../b/config.json",
    ):
        assert "part of the model" in refused("explain-attention", "a", "-o", name, "--force")


@pytest.mark.parametrize("name", ["spiece.model", "part-1.safetensors", "1_Pooling/config.json"])
def test_nor_over_a_models_files_that_only_other_programs_read(refused, tmp_path, name):
    (tmp_path / "hf/1_Pooling").mkdir(parents=True)
    (tmp_path / "hf/config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "hf" / name).write_text("theirs")
    assert "part of the model" in refused("tokenize", "book.txt", "-o", f"hf/{name}", "--force")


def test_an_adapter_is_not_exported_over_its_base_model(refused, tfm, tmp_path):
    tfm("export", "a", "-o", "base")
    (tmp_path / "adapter").mkdir()
    options = {"peft_type": "LORA", "base_model_name_or_path": "base"}
    edit_json(tmp_path / "adapter/adapter_config.json", **options)
    assert "is an input" in refused("export", "adapter", "-o", "base", "--force")


def test_other_files_may_be_kept_in_a_run(refused, tfm):
    for _ in range(2):
        assert tfm("export", "a", "-o", "a/model.gguf", "--force").code == 0
        assert tfm("export", "a", "-o", "a/hf", "--force").code == 0


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "data/train.tokens"])
def test_training_keeps_a_file_of_the_users(refused, tmp_path, name):
    (tmp_path / "mine/data").mkdir(parents=True)
    (tmp_path / "mine" / name).write_text("{}")
    assert "not part of a run" in refused("train", "book.txt", "-o", "mine", *TRAIN)


def test_training_and_export_keep_a_model_that_tfm_did_not_write(refused, tfm, tmp_path):
    tiny_checkpoint(tmp_path / "hf", "gpt2")
    refused("train", "book.txt", "-o", "hf", *TRAIN)
    refused("export", "a", "-o", "hf", "--force")
    tfm("export", "a", "-o", "out")
    (tmp_path / "out/chat_template.jinja").write_text("mine")
    assert "chat_template.jinja" in refused("export", "b", "-o", "out", "--force")
    (tmp_path / "out/chat_template.jinja").unlink()
    edit_json(tmp_path / "out/config.json", transformers_version="5.0")  # tuned and saved there
    refused("export", "b", "-o", "out", "--force")


def test_training_never_writes_where_its_input_lies(refused, tmp_path):
    (tmp_path / "b/metrics.jsonl").write_text(json.dumps({"text": sentences()}))
    (tmp_path / "soft.jsonl").symlink_to("b/metrics.jsonl")
    os.link(tmp_path / "b/metrics.jsonl", tmp_path / "hard.jsonl")
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/a.jsonl").symlink_to("../b/metrics.jsonl")
    for inputs in (
        ["b/metrics.jsonl"],
        ["soft.jsonl"],
        ["hard.jsonl"],
        ["corpus"],
        ["book.txt", "--valid", "soft.jsonl"],
    ):
        assert "is an input" in refused("train", *inputs, "-o", "b", *TRAIN)


def test_a_run_may_lie_in_the_folder_that_it_is_trained_on(refused, tfm, tmp_path):
    for _ in range(2):
        assert tfm("train", ".", "-o", "b", *TRAIN).code == 0


def test_an_input_file_is_never_replaced(refused, tmp_path):
    (tmp_path / "texts").mkdir()
    shutil.copy("book.txt", "texts/a.csv")
    (tmp_path / "link.csv").symlink_to("texts/a.csv")
    for source in ("texts/a.csv", "link.csv"):
        explain = ("explain-attention", "a", "--input", source)
        assert "is an input" in refused(*explain, "-o", "texts/a.csv", "--force", code=2)
    assert "is an input" in refused("tokenize", "texts", "-o", "texts/a.csv", "--force", code=2)


def test_nor_a_file_that_is_redirected_in(tfm_process, tmp_path):
    (book := tmp_path / "book.txt").write_text(sentences())
    with book.open() as stdin:
        result = tfm_process("tokenize", "-", "-o", book, "--force", stdin=stdin)
    assert "is an input" in refusal(result, 2) and book.read_text() == sentences()


def test_a_run_notices_a_tokenizer_that_is_not_its_own(refused, tfm, tmp_path):
    path = tmp_path / "a/tokenizer.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))  # as git on Windows may
    assert tfm("generate", "a", "The", "--max-tokens", 1).code == 0
    train_bpe([sentences()], 280).save(path)
    assert "not the tokenizer" in refused("generate", "a", "The")


def test_a_run_without_a_checksum_notices_a_tokenizer_of_another_size(refused, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1/text", "old")
    train_bpe([sentences()], 260).save("old/tokenizer.json")
    assert "not the tokenizer" in refused("generate", "old", "The")
