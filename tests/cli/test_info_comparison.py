"""tfm info A B ..., on runs that were really trained."""

import json
import re
import shutil

import pytest
from rich.cells import cell_len

from tests.support.checkpoints import tiny_checkpoint
from tests.support.training import sentences
from tfm.model.api import train

BASE = {"steps": 8, "width": 16, "heads": 2, "layers": 1, "batch_tokens": 128, "context": 16}
BASE |= {"vocab_size": 280, "device": "cpu", "threads": 1, "eval_every": 2, "input_format": "text"}
CHANGES = {
    "base": {"snapshots": 5},  # at steps 0, 1, 2, 5 and 8
    "one-head": {"heads": 1, "snapshots": 5},
    "no-positions": {"positions": "none"},
    "reseeded": {"seed": 1},
    "longer": {"steps": 10},
    "larger-batch": {"batch_tokens": 256},
    "other-tokenizer": {"vocab_size": 270},
    "other-text": {"valid": "reversed.txt"},  # of the same length, to the byte
    "paused": {"stop_after": 4},
    "masked": {"objective": "masked"},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    valid = sentences(20, seed=1).replace(" the ", " one ")  # so that none is a training sentence
    (folder / "train.txt").write_text(sentences())
    (folder / "valid.txt").write_text(valid)
    (folder / "reversed.txt").write_text("".join(valid.splitlines(keepends=True)[::-1]))
    for name, change in CHANGES.items():
        chosen = BASE | change | {"valid": folder / change.get("valid", "valid.txt")}
        train(folder / "train.txt", folder / name, **chosen)
    return folder


@pytest.fixture
def compare(tfm, runs, monkeypatch):
    monkeypatch.chdir(runs)
    return lambda *names: json.loads(tfm("info", *names, "--json").out)


def test_only_the_settings_that_differ_are_listed(compare):
    found = compare("base", "no-positions", "reseeded")
    assert found["differences"] == {"positions": ["rotary", "none", "rotary"], "seed": [0, 0, 1]}
    assert found["warnings"] == []
    assert compare("base", "one-head")["differences"] == {"heads": [2, 1]}
    assert found["models"][1]["bits_per_byte"] == compare("no-positions")["bits_per_byte"]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ("longer", "same --steps"),
        ("larger-batch", "same --batch-tokens"),
        ("other-tokenizer", "tokenizers differ"),
        ("other-text", "different validation text"),
        ("base@2", "different steps"),
        ("paused", "paused has not used all"),
    ],
)
def test_each_kind_of_unfairness_gets_its_own_warning(compare, tfm, other, words):
    (warning,) = compare("base", other)["warnings"]
    page = " ".join(tfm("info", "base", other).out.split())
    assert words in warning and f"Unfair: {warning}" in page and "is best" not in page


def test_a_snapshot_is_compared_as_it_was_at_its_step(compare, tfm):
    assert compare("base@2", "one-head@2")["warnings"] == []
    scored, unscored = (tfm("info", f"base@{n}", f"one-head@{n}").out for n in (2, 5))
    assert re.search(r"base@2 +\S+ +2 +256 ", scored) and "is best" in scored
    assert "step 8" not in scored and re.search(r"base@5 +\S+ +5\b", unscored)
    assert "No validation score is stored for A, B" in unscored and "is best" not in unscored


def test_different_tasks_are_unfair(compare):
    assert "different tasks" in compare("base", "masked")["warnings"][0]


@pytest.mark.parametrize("columns", [40, 80, 120])
def test_the_page_names_the_winner_and_fits(compare, tfm, columns):
    names = ["base", "no-positions"]
    bits = [model["bits_per_byte"] for model in compare(*names)["models"]]
    out = tfm("info", *names, columns=columns).out
    words = " ".join(out.split())
    assert (
        f"{'AB'[bits[1] < bits[0]]} is best" in words and f"{abs(bits[0] - bits[1]):.3f}" in words
    )
    assert "positions rotary none*" in words and "width" not in words and "step 8" in words
    assert max(map(cell_len, out.splitlines())) <= columns


def test_a_run_without_its_text_and_a_pretrained_model(compare, tfm, runs, tmp_path):
    shared = shutil.copytree(runs / "base", tmp_path / "shared")
    shutil.rmtree(shared / "data")
    assert compare("base", shared)["warnings"] == []
    assert "No setting differs" in tfm("info", "base", shared).out
    pretrained = tiny_checkpoint(tmp_path / "gpt2", "gpt2")
    differences = compare("base", pretrained)["differences"]
    assert differences["positions"] == ["rotary", "learned"] and "lr" not in differences
    assert tfm("info", "base", pretrained).code == 0
