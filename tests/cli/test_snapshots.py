"""--snapshots and RUN@STEP, through the real commands."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import refusal
from tests.support.training import TINY, TINY_TEXT, same_files, write_pairs, write_text
from tfm.model import api
from tfm.model.storage.snapshots import kept_steps, snapshot_size
from tfm.model.training.events import Stepped
from tfm.model.training.snapshots import SnapshotSchedule

FIXTURE = Path(__file__).parent.parent / "fixtures" / "snapshots-v1"
# Dropout and averaging are the two things that a careless snapshot would disturb.
SETTINGS = {"width": 16, "heads": 2, "layers": 1, "batch_tokens": 128, "context": 16, "steps": 32}
SETTINGS |= {"vocab_size": 280, "device": "cpu", "threads": 1, "dropout": 0.1, "average": 0.5}
SETTINGS |= {"eval_every": 8, "input_format": "text"}
STEPS = [0, 2, 8, 18, 32]  # 32 × (0, ¼, ½, ¾, 1)²


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("snapshots"))


@pytest.fixture(scope="module")
def run(book):
    api.train(book, book.with_name("run"), snapshots=5, **SETTINGS)
    return book.with_name("run")


def snapshot_bytes(run):
    return {path.name: path.read_bytes() for path in (run / "snapshots").iterdir()}


def same_weights(one, other):
    first, second = (api.load(name, "cpu").network.state_dict() for name in (one, other))
    return all(first[name].equal(second[name]) for name in first)


def test_snapshots_change_nothing_about_training(run, book, tmp_path):
    api.train(book, tmp_path / "plain", **SETTINGS)
    assert kept_steps(run) == STEPS and not (tmp_path / "plain" / "snapshots").exists()
    assert same_files(run, tmp_path / "plain")


def test_they_change_nothing_with_two_workers_either(book, tmp_path):
    for name, count in (("plain", None), ("kept", 5)):
        api.train(book, tmp_path / name, snapshots=count, **SETTINGS | {"threads": 2, "steps": 8})
    assert same_files(tmp_path / "kept", tmp_path / "plain") and kept_steps(tmp_path / "kept")


def test_a_snapshot_is_the_model_of_a_run_that_stopped_there(run, book, tmp_path):
    api.train(book, tmp_path / "paused", stop_after=18, **SETTINGS)
    assert same_weights(f"{run}@18", f"{tmp_path / 'paused'}@last")
    assert same_weights(f"{run}@32", f"{run}@last") and not same_weights(f"{run}@0", f"{run}@2")


@pytest.mark.parametrize("dies_at", [8, 24])  # before the first checkpoint, and after the second
def test_they_survive_a_crash_and_a_resume(run, book, tmp_path, dies_at):
    def crash(event):
        if isinstance(event, Stepped) and event.step >= dies_at:
            raise OSError("the power is off")

    broken = tmp_path / "broken"
    with pytest.raises(OSError, match="power"):
        api.train(book, broken, snapshots=5, on_event=crash, **SETTINGS)
    # A timed run would not land on the same steps again, so what came after the checkpoint goes.
    shutil.copy(broken / "snapshots/2.safetensors", broken / "snapshots/23.safetensors")
    api.resume(broken)
    assert snapshot_bytes(broken) == snapshot_bytes(run) and same_files(broken, run)


def test_a_run_that_is_trained_further_keeps_its_old_ones_and_its_new_end(run, tmp_path):
    longer = shutil.copytree(run, tmp_path / "longer")
    api.resume(longer, steps=64)
    assert kept_steps(longer) == [*STEPS, 36, 64]


@pytest.mark.parametrize(("count", "steps"), [(2, 1), (20, 5), (20, 19), (20, 40), (200, 10_000)])
def test_the_schedule_keeps_as_many_as_were_asked_for(count, steps):
    schedule = SnapshotSchedule(count, 0, 0)
    promised = schedule.remaining(steps)
    kept = [step for step in range(steps + 1) if schedule.is_due(step, step / steps)]
    assert len(kept) == promised == min(count, steps + 1) and (kept[0], kept[-1]) == (0, steps)


def test_the_plan_says_what_they_take_and_a_timed_run_keeps_its_end(tfm, tmp_path):
    run = tmp_path / "run"
    pairs = ("--pairs", write_pairs(tmp_path), "--vocab-size", 257, *TINY)
    done = tfm("train", *pairs, "-o", run, "--time", "2s", "--snapshots", 2, "--json")
    assert kept_steps(run) == [0, json.loads(done.out)["step"]]
    promised = float(done.err.partition("will take ")[2].partition(" kB")[0]) * 1000
    assert promised == pytest.approx(sum(map(len, snapshot_bytes(run).values())), rel=0.1)


def test_snapshots_that_would_fill_the_disk_are_refused(tfm, run, book, tmp_path, monkeypatch):
    copy, usage = shutil.copytree(run, tmp_path / "run"), shutil.disk_usage(tmp_path)
    arguments = ("train", book, "-o", copy, "--steps", 2, *TINY_TEXT, "--force")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100_000))
        assert "fewer --snapshots" in tfm(*arguments, "--snapshots", 50).err
    assert kept_steps(copy) == STEPS
    assert tfm(*arguments).code == 0 and kept_steps(copy) == []  # they were the old run's


def test_every_command_opens_a_step(tfm, run, book, tmp_path):
    def loss(name):
        return json.loads(tfm("evaluate", name, book, "--json").out)["loss"]

    early = f"{run}@8"
    assert loss(f"{run}@0") > loss(early) > loss(f"{run}@32") == loss(f"{run}@last")
    for arguments in (
        ("generate", early, "The", "--max-tokens", 2),
        ("explain-attention", early, "The dog", "--compare-model", f"{run}@0"),
        ("explain-prediction", early, "The dog"),
        ("tokenize", "--tokenizer", early, "--text", "The dog"),
        ("export", early, "-o", tmp_path / "exported"),
        ("train", book, "--from", early, "-o", tmp_path / "tuned", "--steps", 1),
    ):
        result = tfm(*arguments)
        assert result.code == 0, result.err
    assert loss(tmp_path / "exported") == pytest.approx(loss(early), abs=1e-4)
    info = json.loads(tfm("info", early, "--json").out)
    (row,) = [row for row in info["metrics"] if row["step"] == 8 and "valid_loss" in row]
    assert info["snapshots"] == STEPS and info["bits_per_byte"] == row["valid_bits_per_byte"]


def test_a_step_that_was_not_kept_gets_the_list(tfm, run, tmp_path):
    message = refusal(tfm("generate", f"{run}@17"), 2)
    assert "0, 2, 8, 18, 32" in message and f"{run}@18" in message
    assert "0, 2, 8, 18, 32" in refusal(tfm("generate", f"{run}@1,000"))
    assert f"{run}@8" in refusal(tfm("generate", run / "snapshots" / "8.safetensors"))
    copy = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(copy / "snapshots")
    assert "--snapshots" in refusal(tfm("info", f"{copy}@8"), 2)
    assert "at least 2" in refusal(tfm("train", "x.txt", "-o", copy, "--snapshots", 1), 2)


def test_a_damaged_renamed_or_newer_snapshot_is_refused(tfm, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    path = copy / "snapshots/8.safetensors"
    shutil.copy(path, path.with_stem("9"))
    assert "holds step 8" in refusal(tfm("generate", f"{copy}@9"))
    weights = load_file(run / "snapshots/8.safetensors")
    save_file(weights, path, {"tfm": '{"version": 99, "step": 8}'})
    assert "Upgrade" in refusal(tfm("generate", f"{copy}@8"))
    path.write_bytes(path.read_bytes()[:-4])
    assert "cut short" in refusal(tfm("generate", f"{copy}@8"))


def test_version_1_still_opens(tfm):
    expected = json.loads((FIXTURE / "expected.json").read_text(encoding="utf-8"))
    assert kept_steps(FIXTURE) == [0, 30]
    for step, loss in expected["loss"].items():
        scored = tfm("evaluate", f"{FIXTURE}@{step}", "-", "--json", stdin=expected["text"])
        assert json.loads(scored.out)["loss"] == pytest.approx(loss, abs=1e-4)


def test_the_size_of_a_lora_runs_snapshot_is_that_of_its_adapter(run, book, tmp_path):
    settings = {"lora": 2, "steps": 2, "snapshots": 2, "batch_tokens": 64, "threads": 1}
    model = api.train(book, tmp_path / "tuned", start_from=run, **settings)
    stored = load_file(tmp_path / "tuned" / "snapshots" / "2.safetensors")
    assert snapshot_size(model.config, lora=2) == sum(x.nbytes for x in stored.values())
