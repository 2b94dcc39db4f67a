"""The induction and grokking demos, and what all the demos may overwrite."""

import json
import re
import shlex

import numpy as np
import pytest

from tests.support.checkpoints import refusal
from tests.support.training import same_files
from tfm.cli.demos.data import modular_sums, repeating_lines
from tfm.model.inspection.circle import strongest_circle


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def demo(tfm, task, *flags):
    """What it printed, on one line."""
    result = tfm("demo", "--task", task, "-o", "run", "--device", "cpu", *flags)
    assert result.code == 0, result.err
    return " ".join(result.out.split())


def test_an_induction_head_forms_and_the_demo_tells_the_runs_own_numbers(tfm):
    words = demo(tfm, "induction")
    first, last = (
        json.loads(tfm("explain-attention", name, "--view", "heads", "--json").out)["scores"]
        for name in ("run@0", "run@last")
    )
    head = max(last["induction"], key=last["induction"].get)
    assert first["induction"][head] < 0.2 and last["induction"][head] > 0.8
    assert re.search(
        rf"Head {head} becomes an induction head [^H]* ends at {last['induction'][head]:.2f}", words
    )
    assert "previous-token head between steps" in words
    assert "undoes the copying" in words and "One layer fails" in words
    deep, shallow = json.loads(tfm("info", "run", "run-one-layer", "--json").out)["models"]
    assert deep["bits_per_byte"] < 0.6 * shallow["bits_per_byte"] and "Unfair" not in words


def test_sums_are_memorised_long_before_they_are_understood(tfm):
    words = demo(tfm, "grokking")
    rows = [r for r in json.loads(tfm("info", "run", "--json").out)["metrics"] if "valid_loss" in r]
    memorised = next(row for row in rows if row["train_accuracy"] > 0.99)
    understood = next(row for row in rows if row["valid_accuracy"] >= 0.98)
    assert memorised["valid_accuracy"] < 0.5 and rows[-1]["valid_accuracy"] >= 0.98
    assert understood["step"] > 2 * memorised["step"]
    assert f"It grokked. At step {memorised['step']} " in words
    assert f"Only at step {understood['step']} " in words and "moved onto a circle" in words


@pytest.mark.parametrize(
    ("task", "admissions"),
    [("induction", ["No induction head formed"]), ("grokking", ["not grokked", "no circle"])],
)
def test_a_short_demo_admits_it_and_its_command_gives_the_same_run(tfm, tmp_path, task, admissions):
    result = tfm("demo", "--task", task, "-o", "run", "--steps", 4, "--seed", 3)
    assert result.code == 0 and all(words in result.out for words in admissions)
    command = shlex.split(re.search(r"\$ tfm (train .*)", result.out)[1])
    command[command.index("-o") + 1] = "again"
    assert tfm(*command).code == 0 and same_files(tmp_path / "run", tmp_path / "again")


@pytest.mark.parametrize("task", ["induction", "grokking"])
@pytest.mark.parametrize("columns", [50, 100])
def test_the_live_picture_is_drawn_on_a_terminal(tfm, monkeypatch, task, columns):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    result = tfm("demo", "--task", task, "--steps", 2, columns=columns)
    assert result.code == 0
    assert {"induction": "Induction score", "grokking": "└"}[task] in result.err


def test_force_replaces_only_what_a_demo_wrote(tfm, tmp_path):
    own = tmp_path / "run-data" / "train.txt"
    own.parent.mkdir()
    own.write_text("my novel", encoding="utf-8")
    short = ("demo", "--task", "grokking", "-o", "run", "--steps", 1)
    assert "not even --force" in refusal(tfm(*short, "--force"))
    assert own.read_text(encoding="utf-8") == "my novel" and not (tmp_path / "run").exists()
    own.unlink()
    assert tfm(*short).code == 0 and "--force" in refusal(tfm(*short))
    assert tfm(*short, "--force").code == 0


def test_the_data_leaks_nothing():
    seen, unseen = (text.split() for text in modular_sums(53, 0.6, seed=0))
    sums = [[tuple(map(int, re.split("[+=]", line))) for line in side] for side in (seen, unseen)]
    assert len({*sums[0], *sums[1]}) == len(seen) + len(unseen) == 53 * 53
    assert all((a + b) % 53 == c for a, b, c in sums[0] + sums[1])
    assert {(b, a, c) for a, b, c in sums[1]}.isdisjoint(sums[0])
    lines = repeating_lines(500, 47, seed=0).splitlines()
    assert len(set(lines)) == 500 and {len(set(line)) for line in lines} == set(range(4, 24))


def test_a_planted_circle_is_found_and_noise_is_not_taken_for_one():
    random, angles = np.random.default_rng(0), 2 * np.pi * 7 * np.arange(53) / 53
    plane = np.linalg.qr(random.normal(size=(64, 2)))[0].T
    circle = strongest_circle(np.stack([np.cos(angles), np.sin(angles)], axis=1) @ plane + 5)
    assert (circle.frequency, circle.share, circle.roundness) == pytest.approx((7, 1, 1))
    assert np.allclose(circle.points, np.stack([np.cos(angles), np.sin(angles)], axis=1))
    noise = strongest_circle(random.normal(size=(53, 64)))
    assert noise.roundness == pytest.approx(0.6, abs=0.1) and noise.share < 2 * noise.even_share
