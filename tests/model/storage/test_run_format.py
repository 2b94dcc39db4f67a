"""Runs that earlier releases wrote, and runs that are damaged."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tfm.model.training.checkpoint import read_state

FIXTURES = Path(__file__).parents[2] / "fixtures" / "run-v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture
def run(tmp_path):
    return Path(shutil.copytree(FIXTURES / "text", tmp_path / "run"))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_format_1_run_opens_whole_and_resumes(tfm, tmp_path, name):
    run, expected = shutil.copytree(FIXTURES / name, tmp_path / name), EXPECTED[name]
    flags = () if name == "masked" else ("--beam", 2, "--max-tokens", 12)
    result = json.loads(tfm("generate", run, expected["prompt"], "--json", *flags).out)
    score = result["blanks"][0][0]["probability"] if name == "masked" else result["score"]
    assert (result["ids"], score) == (expected["ids"], pytest.approx(expected["score"], rel=1e-4))
    assert "bits per byte" in tfm("info", run).out
    text = "The queen follows the cat.\nA man sees a mower, and the dog likes the man.\n" * 3
    (tmp_path / "test.txt").write_bytes(text.encode())
    (tmp_path / "test.tsv").write_bytes(b"3 March 1999\t1999-03-03\n21 June 2004\t2004-06-21\n")
    data = ("--pairs", tmp_path / "test.tsv") if name == "pairs" else (tmp_path / "test.txt",)
    scores = json.loads(tfm("evaluate", run, *data, "--json").out)
    assert {key: scores[key] for key in expected["evaluate"]} == pytest.approx(
        expected["evaluate"], rel=1e-4
    )
    end = json.loads(tfm("train", "--resume", run, "--json").out)
    assert end["step"] == read_state(run).step == 44
    assert end["last_bits_per_byte"] == pytest.approx(expected["bits_per_byte"], rel=0.01)


@pytest.mark.parametrize("name", ["chat", "list"])
def test_a_format_1_run_with_mask_files_opens_and_resumes(tfm, tmp_path, name):
    examples = FIXTURES.with_name("examples-v1")
    run = shutil.copytree(examples / name, tmp_path / name)
    expected = json.loads((examples / "expected.json").read_text())[name]
    flags = ("--beam", 2, "--max-tokens", 6, "--json")
    result = json.loads(tfm("generate", run, *expected["prompt"], *flags).out)
    assert result["score"] == pytest.approx(expected["score"], rel=1e-4)
    shown = tfm("train", "--resume", run).out
    assert ("Before" in shown) == (name == "chat")  # the answers that questions.json kept
    assert read_state(run).step == 40
    assert read_state(run).best_loss == pytest.approx(expected["loss"], rel=0.02)


def edit_config(run, change):
    config = json.loads((run / "config.json").read_text())
    change(config)
    (run / "config.json").write_text(json.dumps(config))


def edit_checkpoint(run, change):
    path = run / "checkpoint.safetensors"
    with safe_open(path, "pt") as file:
        about = json.loads(file.metadata()["tfm"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(about, tensors)
    save_file(tensors, path, {"tfm": json.dumps(about)})


def edit_bytes(path, change):
    path.write_bytes(change(path.read_bytes()))


NEWER = {
    "config.json": lambda run: edit_config(run, lambda config: config.update(version=2)),
    "checkpoint.safetensors": lambda run: edit_checkpoint(
        run, lambda about, _: about.update(version=2)
    ),
    "train.tokens": lambda run: edit_bytes(
        run / "data/train.tokens", lambda b: b[:8] + b"\2" + b[9:]
    ),
}


@pytest.mark.parametrize("file", NEWER)
def test_a_newer_version_is_refused_with_advice(tfm, run, file):
    NEWER[file](run)
    done = tfm("train", "--resume", run)
    assert done.code == 1 and file in done.err and "Upgrade tfm" in done.err


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (
            lambda run: edit_config(run, lambda c: c["training"]["recipe"].update(batch_tokens=0)),
            "batch_tokens",
        ),
        (lambda run: edit_config(run, lambda c: c["training"]["recipe"].update(lr="fast")), "lr"),
        (lambda run: edit_config(run, lambda c: c["training"].pop("data")), "config.json"),
        (lambda run: edit_config(run, lambda c: c["special_tokens"].update(eos=10**6)), "eos"),
        (lambda run: edit_config(run, lambda c: c.update(chat_template=7)), "chat_template"),
        (lambda run: edit_checkpoint(run, lambda about, _: about.update(step="7")), "step"),
        (
            lambda run: edit_checkpoint(run, lambda _, t: t.pop("mean/embedding.tokens.weight")),
            "mean/",
        ),
        (
            lambda run: edit_bytes(run / "checkpoint.safetensors", lambda b: b[:-9]),
            "checkpoint.safetensors",
        ),
        (lambda run: (run / "data/valid.tokens").unlink(), "valid.tokens"),
    ],
    ids=range(9),
)
def test_damage_is_refused_by_name(tfm, run, damage, named):
    damage(run)
    done = tfm("train", "--resume", run)
    assert done.code == 1 and named in done.err


def test_a_damaged_log_does_not_stop_a_run(tfm, run):
    (run / "metrics.jsonl").write_text(
        '{"step": 1, "valid_loss": "x"}\n{"step": 2, "progress": null}\n{"st'
    )
    assert tfm("train", "--resume", run).code == 0


@pytest.mark.parametrize("name", ["data", "checkpoint.safetensors", ".lock", "metrics.jsonl"])
def test_a_link_cannot_lead_training_out_of_the_folder(tfm, tmp_path, run, name):
    (run / name).touch()
    (run / name).rename(tmp_path / "outside")
    (run / name).symlink_to(tmp_path / "outside")
    done = tfm("train", "--resume", run)
    assert done.code == 1 and "leads out of" in done.err
