"""tfm export: its flags, what it refuses, and that nothing is ever lost."""

import dataclasses
import importlib.util
import json
import re
import signal
import subprocess
import sys

import pytest
import torch

from tests.support.checkpoints import refusal
from tests.support.models import tiny_model, tiny_network, tiny_run
from tests.support.pretrained import load_reference
from tfm.model.config import ModelConfig
from tfm.model.exercises.using import using
from tfm.model.inference.ollama import default_prompting
from tfm.model.storage.gguf.ollama import export_ollama
from tfm.model.storage.hf.export import export_hf
from tfm.model.storage.loading import load_model
from tfm.model.storage.overwrite import own_run_files
from tfm.model.storage.weights import write_tensors
from tfm.tokenizer.common.errors import TfmError

gguf = pytest.importorskip("gguf")
FORMATS = pytest.mark.parametrize("name", ["out", "out.gguf"])


@pytest.fixture
def run(tmp_path):
    return tiny_run(tmp_path / "my rün", width=64, embedding_scale=8.0)


def contents(path):
    files = sorted(file for file in [path, *path.rglob("*")] if file.is_file())
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


@torch.no_grad()
def test_hf(tfm, run, tmp_path):
    result = tfm("export", run, "-o", tmp_path / "a b" / "é", "--format", "hf")
    assert result.code == 0 and "arcee layout in f32" in result.out
    ids = torch.arange(30)[None]
    theirs = load_reference(tmp_path / "a b" / "é")(ids).logits
    torch.testing.assert_close(theirs, load_model(run, "cpu").network(ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("flags", "stored"), [((), "F16"), (("--dtype", "Q8_0"), "Q8_0")])
def test_gguf(tfm, run, tmp_path, flags, stored):
    assert tfm("export", run, "-o", tmp_path / "model", "--format", "gguf", *flags).code == 0
    assert gguf.GGUFReader(tmp_path / "model").tensors[0].tensor_type.name == stored


def test_the_last_checkpoint_can_be_exported(tfm, run, tmp_path):
    config = load_model(run).config
    last = tiny_network(seed=1, vocab_size=config.vocab_size, width=64).state_dict()
    write_tensors(run / "checkpoint.safetensors", {f"model/{n}": w for n, w in last.items()}, {})
    name = "decoder.blocks.0.attention.query.weight"
    for which in ("last", "best"):
        assert tfm("export", f"{run}@{which}", "-o", tmp_path / which).code == 0
        exported = load_model(tmp_path / which, "cpu").network.state_dict()
        assert torch.equal(exported[name], last[name]) == (which == "last")
    assert "not a run" in refusal(tfm("export", f"{tmp_path}/best@last", "-o", tmp_path / "x"), 2)


@pytest.mark.parametrize(
    "flags",
    [
        ("-o", "x", "--format", "onnx"),
        ("-o", "x", "--format", "hf", "--dtype", "q8_0"),
        ("-o", "x.gguf", "--dtype", "q4_0"),
        ("-o", "-"),
        (),
    ],
)
def test_wrong_usage(tfm, run, flags):
    assert tfm("export", run, *flags).code == 2


def test_without_the_gguf_package(tfm, run, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, package=None: None)
    assert "pip install gguf" in refusal(tfm("export", run, "-o", tmp_path / "out.gguf"))


@pytest.mark.parametrize(
    ("settings", "name", "words"),
    [
        (
            {"positions": "sinusoidal"},
            "out",
            "positions = sinusoidal.*train with positions = rotary",
        ),
        ({"positions": "none"}, "out.gguf", "positions = none"),
        ({"norm_position": "post"}, "out", "norm_position = post"),
        ({"norm": "layer"}, "out.gguf", "norm = layer"),
        ({"qk_norm": True}, "out.gguf", "qk_norm = true.*train with qk_norm = false"),
        ({"activation": "gelu"}, "out.gguf", "activation = gelu.*activation = relu2"),
        ({"bias": True, "qkv_bias": True}, "out.gguf", "bias = true"),
        ({"residual": False}, "out", "--no-residual"),
        ({"norm": "none"}, "out.gguf", "--norm none"),
        ({"scale_scores": False}, "out", "--no-scale-scores"),
        ({"causal_mask": False}, "out.gguf", "--no-causal-mask"),
        ({"mixer": "lstm"}, "out", "--mixer lstm"),
        ({"width": 18, "head_width": 4}, "out", "width = 18"),
        ({"architecture": "encoder-decoder"}, "out", "architecture = encoder-decoder"),
        ({"architecture": "encoder", "norm": "layer"}, "out", "EuroBERT's: train with norm = rms"),
        ({"architecture": "encoder"}, "out.gguf", "architecture = encoder"),
    ],
)
def test_a_setting_that_the_format_cannot_hold(tfm, tmp_path, settings, name, words):
    run = tiny_run(tmp_path / "run", **settings)
    assert re.search(words, " ".join(refusal(tfm("export", run, "-o", tmp_path / name)).split()))
    assert list(tmp_path.iterdir()) == [run]


@FORMATS
def test_a_run_that_needs_the_users_code_is_refused(tfm, tmp_path, name):
    (tmp_path / "mine.py").write_text("def softmax(x):\n    return (2 * x).softmax(-1)\n")
    with using(tmp_path / "mine.py", lambda notice: None):
        run = tiny_run(tmp_path / "run")
    message = refusal(tfm("export", run, "-o", tmp_path / name))
    assert "softmax" in message and "export cannot" in " ".join(message.split())
    assert "code/mine.py" in own_run_files(run)


@FORMATS
def test_an_export_is_replaced_only_with_force(tfm, run, tmp_path, name):
    out = tmp_path / name
    tfm("export", tiny_run(tmp_path / "other", seed=1), "-o", out)
    before = contents(out)
    assert "--force" in refusal(tfm("export", run, "-o", out))
    assert contents(out) == before
    assert tfm("export", run, "-o", out, "--force").code == 0
    assert contents(out).keys() == before.keys() and contents(out) != before


def test_force_keeps_files_that_are_not_part_of_a_model(tfm, run, tmp_path):
    out = tmp_path / "out"
    (out / ".git").mkdir(parents=True)
    for name in ("README.md", ".git/config.json"):
        (out / name).write_text("mine")
    assert tfm("export", run, "-o", out, "--force").code == 0
    assert (out / "README.md").read_text() == (out / ".git/config.json").read_text() == "mine"
    assert json.loads((out / "config.json").read_text())["model_type"] == "arcee"
    assert load_model(out).chat_template is None


@pytest.mark.posix
@pytest.mark.parametrize("format", ["hf", "ollama"])
def test_an_existing_folder_is_filled_and_never_replaced(tfm, run, tmp_path, monkeypatch, format):
    """A mount point cannot be renamed, and a link or a shell would be left at the old folder."""
    disk, link = tmp_path / "disk", tmp_path / "link"
    (disk / "lost+found").mkdir(parents=True)
    link.symlink_to(disk), monkeypatch.chdir(disk)
    identity = disk.stat().st_ino
    assert tfm("export", run, "-o", link, "--format", format).code == 0
    [weights] = disk.glob("model.*")
    weights.chmod(0o600)
    assert tfm("export", run, "-o", ".", "--format", format, "--force").code == 0
    assert link.is_symlink() and disk.stat().st_ino == identity
    assert weights.stat().st_mode & 0o777 == 0o600 and not list(disk.glob(".*"))


@pytest.mark.parametrize("format", ["hf", "gguf", "ollama"])
def test_a_setting_that_no_family_knows_is_refused_unless_it_has_its_default(format, tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Novel(ModelConfig):
        upside_down: bool = False

    from tfm.model.storage.gguf.export import export_gguf

    model = tiny_model(width=32)
    export = {
        "hf": export_hf,
        "gguf": export_gguf,
        "ollama": lambda model, path: export_ollama(model, path, default_prompting(model)),
    }[format]
    settings = vars(model.config)
    model.network.config = Novel(**settings, upside_down=True)
    with pytest.raises(TfmError, match="upside_down = true"):
        export(model, tmp_path / "out")
    model.network.config = Novel(**settings)
    assert export(model, tmp_path / "out") == "arcee"


def test_the_tokenizer_of_a_gguf_file_is_not_called_damaged(tfm, run, tmp_path):
    assert tfm("export", run, "-o", tmp_path / "model", "--format", "gguf").code == 0
    message = refusal(tfm("tokenize", "--tokenizer", tmp_path / "model", "--text", "grass"))
    assert "GGUF" in message and "damaged" not in message


def test_force_does_not_write_through_a_link_in_the_old_folder(tfm, run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "out" / "config.json").symlink_to(tmp_path / "notes")
    refusal(tfm("export", run, "-o", tmp_path / "out", "--force"))
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_folder_never_takes_the_place_or_the_name_of_a_file(tfm, run, tmp_path):
    (tmp_path / "book.txt").write_text("mine")
    assert "is a file" in refusal(tfm("export", run, "-o", tmp_path / "book.txt", "--force"))
    assert (tmp_path / "book.txt").read_text() == "mine"
    assert tfm("export", run, "-o", tmp_path / "a.gguf", "--format", "hf").code == 2


def test_force_never_costs_a_run(tfm, run, tmp_path):
    other = tiny_run(tmp_path / "other")
    before = contents(tmp_path)
    for place, format in [
        (run, "hf"),
        (tmp_path, "hf"),
        (other, "hf"),
        (run, "gguf"),
        (run / "model.safetensors", "gguf"),
    ]:
        refusal(tfm("export", run, "-o", place, "--format", format, "--force"))
    assert contents(tmp_path) == before


@pytest.mark.slow
@FORMATS
def test_a_full_disk_keeps_the_earlier_export(tfm, tfm_process, run, tmp_path, name):
    resource = pytest.importorskip("resource")
    tfm("export", tiny_run(tmp_path / "other"), "-o", tmp_path / name)
    before = contents(tmp_path)
    result = tfm_process(
        *("export", run, "-o", tmp_path / name, "--force"),
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert "disk is full" in refusal(result) and name in result.err
    assert contents(tmp_path) == before


@FORMATS
def test_ctrl_c_keeps_the_earlier_export(tfm, run, tmp_path, monkeypatch, name):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    tfm("export", tiny_run(tmp_path / "other"), "-o", tmp_path / name)
    before = contents(tmp_path)
    monkeypatch.setattr(torch.Tensor, "contiguous", interrupt)  # both formats are half written
    assert tfm("export", run, "-o", tmp_path / name, "--force").code == 130
    assert contents(tmp_path) == before


_KILLED = """
import os, signal, sys, torch
from tfm.cli.app import main
torch.Tensor.contiguous = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.posix
@FORMATS
def test_a_killed_export_keeps_the_earlier_one_and_is_swept_up(tfm, run, tmp_path, name):
    out = tmp_path / "exports" / name
    tfm("export", tiny_run(tmp_path / "other"), "-o", out)
    before, arguments = contents(out), ["export", run, "-o", out, "--force"]
    killed = subprocess.run([sys.executable, "-c", _KILLED, *arguments])
    assert killed.returncode == -signal.SIGKILL
    assert before.items() <= contents(out).items() and list(out.parent.rglob(".tfm-*"))
    assert tfm(*arguments).code == 0
    assert not list(out.parent.rglob(".tfm-*"))


def test_weights_are_as_readable_as_any_other_file(tfm, run, tmp_path):
    tfm("export", run, "-o", tmp_path / "out")
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
