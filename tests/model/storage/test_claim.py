"""A new run replaces an old one only once it has weights, and never takes the user's files."""

import contextlib
import json
import shutil
import stat
from pathlib import Path

import pytest

from tests.support.checkpoints import refusal
from tests.support.training import TINY_TEXT, sentences
from tfm.model.storage import claim
from tfm.model.storage.loading import load_model

OLD_RUN = Path(__file__).parents[2] / "fixtures/run-v1/text"
TRAIN = ("train", "book.txt", "-o", "run", *TINY_TEXT, "--threads", 1, "--force")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text(sentences())
    return shutil.copytree(OLD_RUN, Path("run"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def stage_a_run(folder):
    with claim.staging(folder) as stage:
        (stage / "data").mkdir()
        (stage / "data/labels.json").write_text("new")
        (stage / "config.json").write_text('{"format": "tfm-run"}')


def test_the_old_run_stays_if_the_new_one_diverges(tfm, run):
    assert tfm(*TRAIN, "--steps", 20, "--lr", "1e30").code == 1
    assert contents(run) == contents(OLD_RUN)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_the_old_run_stays_after_ctrl_c_or_a_full_disk(run, failure):
    with pytest.raises(failure), claim.locked(run):
        stage_a_run(run)
        (run / "model.safetensors").write_text("the weights of step 0")
        raise failure
    assert contents(run) == contents(OLD_RUN)


def test_the_old_run_survives_a_kill_at_any_rename(run, monkeypatch):
    rename, remaining = claim.move, 0

    def move(source, target):
        nonlocal remaining
        if (remaining := remaining - 1) < 0:
            raise SystemExit
        rename(source, target)

    for renames in range(24):  # enough to go there and back
        with monkeypatch.context() as patch, contextlib.suppress(SystemExit):
            remaining = renames
            patch.setattr(claim, "move", move)
            stage_a_run(run)
            claim._keep_one_run(run)
        with claim.locked(run):
            pass
        assert contents(run) == contents(OLD_RUN), renames
    assert remaining > 0


def test_after_a_kill_the_old_run_opens_and_is_not_replaced_unasked(tfm, run):
    stage_a_run(run)
    assert load_model(run, "cpu").config == load_model(OLD_RUN, "cpu").config
    assert "--force" in refusal(tfm(*TRAIN[:-1], "--steps", 1))


@pytest.mark.posix
def test_force_replaces_only_what_tfm_wrote_and_keeps_modes(tfm, run):
    assert tfm(*TRAIN, "--steps", 2, "--snapshots", 2).code == 0
    mine = {
        "snapshots/2024-best.safetensors": (run / "snapshots/2.safetensors").read_bytes(),
        "snapshots/2024.safetensors": (run / "model.safetensors").read_bytes(),
        "tensorboard/events.out.tfevents.1.mine": b"another program's",
        "data/questions.json": b"{}",
    }
    for name, data in mine.items():
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_bytes(data)
    private = [run / "model.safetensors", run / "data/train.tokens"]
    for path in private:
        path.chmod(0o600)
    assert tfm(*TRAIN, "--steps", 1).code == 0
    found = contents(run)
    assert {name: found[name] for name in mine} == mine
    assert "snapshots/2.safetensors" not in found and not (run / ".previous").exists()
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}


@pytest.mark.posix
def test_resuming_keeps_files_private(tfm, run):
    private = [path for path in run.iterdir() if path.is_file()]
    for path in private:
        path.chmod(0o600)
    before = contents(run)
    assert tfm("train", "--resume", "run", "--threads", 1).code == 0
    assert contents(run)["checkpoint.safetensors"] != before["checkpoint.safetensors"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}


def test_a_run_without_its_data_folder_names_no_file_and_still_opens(tfm, run, tmp_path):
    shutil.move(run, "secret-base")
    Path("secret-diary.txt").write_text(sentences(seed=1))
    Path("secret-letters").write_text(sentences(20, seed=2))
    files = (tmp_path / "secret-diary.txt", "--valid", "secret-letters", "--from", "secret-base")
    assert tfm("train", *files, "-o", run, "--steps", 2, "--lora", 2, "--threads", 1).code == 0
    given = json.loads(tfm("info", run, "--json").out)["training"]["given"]
    assert given["valid"] == "secret-letters"
    Path("secret-letters").unlink()
    assert tfm("train", "--resume", run, "--steps", 3).code == 0
    shutil.rmtree(run / "data")
    for name, data in contents(run).items():
        assert b"secret" not in data and tmp_path.name.encode() not in data, name
    assert tfm("info", run).code == tfm("generate", run, "The", "--max-tokens", 1).code == 0
