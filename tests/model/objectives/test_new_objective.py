"""A new objective is one file (toy.py) and one entry in the table, and gets all the rest."""

import json
import random

import pytest
import torch

from tests.model.objectives.toy import Spelling
from tests.support.training import same_files, weights
from tfm.model.objectives.table import OBJECTIVES
from tfm.model.storage.summary import summarise

SMALL = ("--width", 16, "--layers", 1, "--steps", 12, "--threads", 1)


@pytest.fixture(autouse=True)
def entered():
    OBJECTIVES.append(Spelling)
    yield
    OBJECTIVES.remove(Spelling)


@pytest.fixture
def words(tmp_path):
    draw = random.Random(0)
    stems = ("".join(draw.choices("bcdfg", k=draw.randint(2, 6))) for _ in range(80))
    lines = (f"{number},{stem}ie,{stem}ei\n" for number, stem in enumerate(stems))
    (tmp_path / "words.csv").write_text("id,right,wrong\n" + "".join(lines))
    return tmp_path / "words.csv"


def test_it_trains_resumes_and_is_scored(tfm, tmp_path, words):
    whole, run = tmp_path / "whole", tmp_path / "run"
    done = tfm("train", words, "-o", whole, *SMALL)
    assert done.code == 0 and Spelling.description in done.err and "Left out" in done.err
    assert "margin" in done.out and "bits per byte" not in done.out + done.err
    assert tfm("train", words, "-o", run, *SMALL, "--stop-after", 5).code == 0
    end = json.loads(tfm("train", "--resume", run, "--json").out)
    assert same_files(run, whole) and weights(run)["objective/steps"] == 12
    assert end["monitor"] == "margin" and end["margin"] > 0 and end["wins"] == 1
    assert json.loads(tfm("evaluate", run, words, "--json").out) == {"wins": 1.0}
    assert "100.0%" in tfm("evaluate", run, words).out


def test_its_monitor_is_plotted(tfm, tmp_path, words):
    tfm("train", words, "-o", tmp_path / "run", *SMALL)
    shown = tfm("info", tmp_path / "run").out
    assert "margin" in shown and "●" in shown and "bits per byte" not in shown


@pytest.mark.parametrize("sharing", [("--threads", 2), ("--accumulate", 3)])
def test_workers_and_passes_keep_a_group_together(tfm, tmp_path, words, sharing):
    flags = (words, *SMALL, "--precision", "float32", "--optimizer", "adamw")
    for name, more in (("one", ()), ("many", sharing)):
        assert tfm("train", *flags, *more, "-o", tmp_path / name).code == 0
    one, many = (weights(tmp_path / name, "model") for name in ("one", "many"))
    torch.testing.assert_close(one, many, atol=1e-3, rtol=0)


def test_it_fine_tunes_with_lora(tfm, tmp_path, words):
    tfm("train", words, "-o", tmp_path / "base", *SMALL)
    flags = ("--from", tmp_path / "base", "--lora", 2, "--steps", 4, "--json")
    end = json.loads(tfm("train", words, "-o", tmp_path / "run", *flags).out)
    assert end["margin"] > end["starting_margin"]


def test_info_names_the_weights_that_were_kept(tfm, tmp_path, words, monkeypatch):
    verdicts = iter([True, True, False, False])
    monkeypatch.setattr(Spelling, "may_keep", lambda self, metrics: next(verdicts))
    done = tfm("train", words, "-o", tmp_path / "run", *SMALL, "--eval-every", 3, "--json")
    end, summary = json.loads(done.out), summarise(tmp_path / "run")
    assert summary.validation["step"] == end["best_step"] == 6
    assert (
        summary.score == pytest.approx(end["margin"], abs=1e-4)
        and end["last_margin"] > end["margin"]
    )
