"""Hub names, against a hub on loopback."""

import errno
import os
import socket
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from tests.support import fake_hub
from tests.support.checkpoints import edit_json, edit_tensors, refusal, tiny_checkpoint
from tfm.model.shapes import count_parameters
from tfm.model.storage import checks
from tfm.model.storage.loading import load_model
from tfm.model.storage.locate import load_tokenizer, locate
from tfm.tokenizer.common.errors import TfmError

NAME = "someone/tiny"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with fake_hub.serving(monkeypatch, tmp_path / "cache") as server:
        yield server


@pytest.fixture
def published(hub, tmp_path):
    folder = tiny_checkpoint(tmp_path / "published", "llama")
    for unwanted in ("pytorch_model.bin", "model.onnx", "README.md", "modeling.py"):
        (folder / unwanted).write_text("not for tfm")
    hub.models[NAME] = folder
    return folder


@pytest.mark.parametrize("explains_404", [True, False])
def test_only_the_needed_files_are_fetched_and_only_once(hub, published, explains_404):
    hub.explains_404, notices = explains_404, []
    model = load_model(NAME, "cpu", notices.append)
    needed = ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]
    assert hub.downloads == needed
    assert model.name == NAME and "Downloading" in notices[0]
    local = load_model(published, "cpu").network.state_dict()
    assert all(torch.equal(local[name], w) for name, w in model.network.state_dict().items())
    hub.requests.clear()
    load_model(NAME, "cpu", notices.append)
    assert hub.requests == [] and len(notices) == 1


def test_a_tokenizer_comes_without_the_weights(hub, published):
    assert load_tokenizer(NAME).encode("grass")
    assert "model.safetensors" not in hub.downloads
    assert (locate(NAME) / "model.safetensors").is_file()


def test_a_download_of_shards_goes_on_where_it_stopped(hub, tmp_path):
    hub.models[NAME] = tiny_checkpoint(tmp_path / "published", "llama", shard_size="30KB")
    shard = sorted(locate(NAME).glob("model-*"))[-1]
    shard.resolve().unlink()
    shard.unlink()
    hub.downloads.clear()
    assert load_model(NAME).config.layers == 2
    assert hub.downloads == [shard.name]


@pytest.fixture
def half_cached(hub, published):
    """Another program fetched what it needed, and never asked for the chat template."""
    (published / "chat_template.jinja").write_text("{{ messages }}")
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, file)
    hub.downloads.clear()


def test_a_cache_that_another_program_filled_in_part_is_completed(hub, half_cached):
    assert load_model(NAME).chat_template == "{{ messages }}"
    assert hub.downloads == ["generation_config.json", "chat_template.jinja"]
    hub.requests.clear()
    load_model(NAME)
    assert hub.requests == []


def test_offline_it_opens_as_it_is_and_says_so(half_cached, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    notices = []
    assert load_model(NAME, "cpu", notices.append).chat_template is None
    assert "chat template" in notices[0]


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (RuntimeError("Data processing error: CAS service error"), "HF_HUB_DISABLE_XET"),
        (ConnectionError("Network error: Request error"), "HF_HUB_DISABLE_XET"),
        (OSError(errno.ENOSPC, "No space left on device"), "HF_HOME"),
    ],
)
def test_a_download_that_fails_half_way(tfm, published, monkeypatch, error, remedy):
    def fail(*arguments, **options):
        raise error

    load_tokenizer(NAME)
    monkeypatch.setattr(huggingface_hub.file_download, "_download_to_tmp_and_move", fail)
    assert remedy in refusal(tfm("export", NAME, "-o", "out"))


def test_a_short_name_shares_the_cache_of_the_full_one(hub, published):
    hub.models["openai-community/gpt2"] = published
    assert locate("gpt2") == locate("openai-community/gpt2")


def test_a_revision_is_a_model_of_its_own(tfm, hub, published, tmp_path):
    for revision in ("step1000", "143", "refs/pr/1"):
        early = tiny_checkpoint(tmp_path / revision, "gpt_neox", rotary_pct=0.5)
        hub.revisions[NAME, revision] = early
        assert load_model(f"{NAME}@{revision}").config.parallel_blocks
    assert not load_model(NAME).config.parallel_blocks
    hub.requests.clear()
    assert tfm("generate", f"{NAME}@step1000", "The", "--max-tokens", 2).code == 0
    assert hub.requests == []
    assert "has no revision 'step7'" in refusal(tfm("info", f"{NAME}@step7"))


def test_a_model_with_only_a_bare_vocabulary(hub, tmp_path):
    hub.models[NAME] = folder = tiny_checkpoint(tmp_path / "published", "gpt2")
    expected = load_tokenizer(folder)
    expected.backend.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    assert load_model(NAME).tokenizer.encode("The grass") == expected.encode("The grass")


def test_the_cache_may_keep_a_file_in_its_store_for_all_models(hub, published, tmp_path):
    blob = (locate(NAME) / "model.safetensors").resolve()
    shared = tmp_path / "cache" / "blobs" / "ab" / "abcd"
    shared.parent.mkdir(parents=True)
    blob.symlink_to(blob.rename(shared))
    assert load_model(NAME).config.layers == 2
    shared.symlink_to(shared.rename(tmp_path / "elsewhere"))
    with pytest.raises(TfmError, match="leads out of"):
        load_model(NAME)


@pytest.mark.slow
def test_a_cached_model_is_found_without_torch(hub, published, tmp_path):
    locate(NAME)
    code = (
        "import sys; from tfm.model.storage.locate import load_tokenizer;"
        f"load_tokenizer({NAME!r});"
        "print([name for name in sys.modules if name.startswith('torch')])"
    )
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.stdout.strip() == b"[]", done.stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"hidden_size": 65_536, "head_dim": 8_192, "num_hidden_layers": 500}, "GB of memory"),
    ],
)
def test_what_cannot_run_is_refused_before_its_weights_come(tfm, hub, published, changes, words):
    edit_json(published / "config.json", **changes)
    assert words in refusal(tfm("export", NAME, "-o", "out"))
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("free_bytes_each", "flags", "hint"),
    [
        (3, ["--max-tokens", 200], None),
        (3, ["--max-tokens", 200, "--no-kernels"], "--quantize int8 would fit"),
        (1, [], "--quantize int4 would fit"),
        (1, ["--quantize", "int4"], None),
    ],
)
def test_a_download_is_judged_by_the_memory_that_the_command_needs(
    tfm, hub, published, monkeypatch, free_bytes_each, flags, hint
):
    def narrow(tensors):
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})

    edit_tensors(published / "model.safetensors", narrow)
    free = free_bytes_each * count_parameters(load_model(published).config)
    monkeypatch.setattr(checks, "free_host_memory", lambda: free)
    result = tfm("generate", NAME, "The", "--device", "cpu", *flags)
    if hint:
        assert hint in " ".join(refusal(result).split()) and hub.downloads == ["config.json"]
    else:
        assert result.code == 0, result.err


def test_a_model_with_only_pickled_weights(tfm, hub, published):
    (published / "model.safetensors").unlink()
    assert "pickle" in refusal(tfm("export", NAME, "-o", "out"))
    assert "pytorch_model.bin" not in hub.downloads


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((401, "RepoNotFound"), "no such model"),
        ((401, "GatedRepo"), "is gated. Accept its terms"),
        ((403, "GatedRepo"), "is gated. Accept its terms"),
        ((404, "EntryNotFound"), "has no config.json"),
        ((503, ""), "Try again later"),
    ],
)
def test_each_answer_of_the_hub_has_its_message(tfm, hub, answer, words):
    hub.models[NAME] = answer
    message = refusal(tfm("export", NAME, "-o", "out"))
    assert NAME in message and words in message
    assert len(hub.requests) == len(set(hub.requests)) <= 2  # with no retries to wait for


def test_no_network(tfm, monkeypatch, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # it never listens, so connections are refused
        fake_hub.point_at(monkeypatch, deaf.getsockname()[1], tmp_path / "cache")
        assert "cannot be reached" in refusal(tfm("export", NAME, "-o", tmp_path / "out"))


def test_offline_mode(tfm, hub, published, monkeypatch):
    locate(NAME)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert tfm("export", NAME, "-o", "out").code == 0
    assert "HF_HUB_OFFLINE" in refusal(tfm("export", "someone/other", "-o", "other"))
    assert hub.requests == []


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("runs/bok", "Did you mean 'runs/book'?"),
        ("run", "Did you mean 'runs'?"),
        ("gtp2", "Did you mean 'gpt2'?"),
        ("./nothing/here", "does not exist. Give a run folder"),
        ("a/b/c", "does not exist"),
        ("~nobody-at-all/x", "does not exist"),
        ("x" * 5000, "does not exist"),
        ("runs", "Did you mean 'runs/book'?"),
        ("runs/book/config.json", "Give its folder, runs/book"),
        ("book.gguf", "tfm only writes GGUF"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistyped_path_stays_off_the_network(tfm, hub, tmp_path, typed, words):
    (tmp_path / "runs" / "book").mkdir(parents=True)
    (tmp_path / "runs" / "book" / "config.json").write_text("{}")
    (tmp_path / "book.gguf").write_bytes(b"GGUF")
    assert words in refusal(tfm("export", typed, "-o", "out"))
    assert hub.requests == []
