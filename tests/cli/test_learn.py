"""`tfm learn`, as a learner and a teacher use it."""

import csv
import json
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support.training import spawn
from tfm.model.exercises.syllabus import NAMES, file_name
from tfm.model.exercises.using import Replacement

RIGHT = "def softmax(x):\n    return x.softmax(-1)\n"
UNSCALED = (
    "def attention(q, k, v, allowed):\n    s = q @ k.mT\n"
    "    return (s if allowed is None else s.masked_fill(~allowed, -1e9)).softmax(-1) @ v\n"
)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode(encoding))


def exercises(done):
    return {exercise["name"]: exercise for exercise in json.loads(done.out)["exercises"]}


def test_a_new_course_has_a_starter_for_each_exercise_and_names_the_first(tfm):
    done = tfm("learn", "course")
    assert done.code == 0 and "0 of 22" in done.out and "01_count_pairs.py" in done.out
    assert sorted(file.name for file in Path("course").glob("*.py")) == [*map(file_name, NAMES)]
    statuses = exercises(tfm("learn", "course", "--json"))
    assert list(statuses) == list(NAMES) and {e["status"] for e in statuses.values()} == {"todo"}


@pytest.mark.slow
def test_the_learners_files_are_never_overwritten(tfm):
    tfm("learn", "course")
    write("course/03_embed.py", "")
    write("course/05_softmax.py", "def softmax(x):\n    ...  # my notes\n")
    Path("course/06_attention.py").rename("course/mine.py")
    before = {file: file.read_bytes() for file in Path("course").iterdir()}
    Path("course/22_rope.py").unlink()
    assert "22_rope.py" in tfm("learn", "course", "--force").err
    assert {file: file.read_bytes() for file in Path("course").iterdir()} == before
    assert tfm("learn", "course", "-o", "course/mine.py", "--force").code
    assert Path("course/mine.py").read_bytes() == before[Path("course/mine.py")]


def test_a_folder_of_other_things_gets_no_starters(tfm):
    write("thesis/main.tex", "")
    assert tfm("learn", "thesis").code == 1 and len(list(Path("thesis").iterdir())) == 1


@pytest.mark.slow
def test_a_check_shows_progress_and_names_the_mistake(tfm):
    tfm("learn", "course")
    write("course/05_softmax.py", RIGHT.replace("\n", "\r\n"), "utf-8-sig")  # as Notepad saves it
    write("course/06_attention.py", UNSCALED)
    write("course/07_causal_mask.py", "def causal_mask(queries, keys):\n    return (1 +\n")
    done = tfm("learn", "course")
    assert done.code == 1 and "1 of 22" in done.out and "without the division by √d" in done.out
    assert "expected" in done.out and "--hint attention" in done.out
    assert "07_causal_mask.py, line 2" in " ".join(done.out.split())
    assert "Traceback" not in done.out + done.err
    assert max(map(len, done.out.splitlines())) <= 80


@pytest.mark.slow
def test_one_file_is_checked_for_what_it_defines(tfm):
    write("mine.py", RIGHT + UNSCALED)
    done = tfm("learn", "mine.py", "--json")
    found = exercises(done)
    assert [(name, e["status"]) for name, e in found.items()] == [
        ("softmax", "passed"),
        ("attention", "failed"),
    ]
    assert done.code == 1 and "√d" in found["attention"]["message"]


def test_hints_come_one_at_a_time(tfm):
    tfm("learn", "course")
    given = [json.loads(tfm("learn", "course", "--hint", "5", "--json").out) for _ in range(4)]
    assert [len(each["hints"]) for each in given] == [1, 2, 3, 3]
    assert "--solution softmax" in tfm("learn", "course", "--hint", "softmax").out
    assert "hint 1 of" in tfm("learn", "course", "--hint", "rope").out


def test_the_solution_is_printed_as_a_file_that_runs_and_is_not_written(tfm):
    names = {}
    exec(tfm("learn", "--solution", "Layer-Norm").out, names)
    result = names["layer_norm"](torch.tensor([1.0, 5.0]), 10, 1, 0)
    assert result.tolist() == [-9, 11] and not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "tfm learn course"),
        (("--hint", "atention"), "attention"),
        (("missing.py",), "does not exist"),
        (("typo.py",), "softmax"),
        (("notes.txt",), "not a Python file"),
        (("a", "b", "--watch"), "--watch"),
        (("typo.py", "missing"), "does not exist"),
        (("typo.py", "--time-limit", 0), "--time-limit"),
    ],
)
def test_a_wrong_request_is_refused(tfm, arguments, words):
    write("typo.py", "def sofmax(x): return x")
    write("notes.txt", RIGHT)
    done = tfm("learn", *arguments)
    assert done.code and words in done.err and not done.out
    assert len(list(Path().iterdir())) == 2


@pytest.mark.slow
@pytest.mark.posix
def test_watch_checks_each_save_and_outlives_a_crash():
    write("mine.py", "def softmax(x):\n    return x\n")
    process = spawn("learn", "mine.py", "--watch", stderr=subprocess.STDOUT, encoding="utf-8")

    def screen():
        lines = []
        while "Watching" not in (line := process.stdout.readline()):
            assert line, lines
            lines.append(line)
        return "".join(lines)

    def save(text):
        write("draft.txt", text)
        Path("draft.txt").replace("mine.py")
        return screen()

    try:
        assert "0 of 1" in screen()
        assert "whole Python process" in save("import os\ndef softmax(x):\n    os._exit(0)\n")
        assert "1 of 1" in save(RIGHT)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[0]
    finally:
        process.kill()


MISHAPS = {
    "=1+1": ("import os\nprint('null')\nos.write(1, b'null\\n' * 99_999)\n" + RIGHT, "passed", ""),
    "sleeps": ("import time\ndef softmax(x):\n    time.sleep(999)\n", "failed", "line 3"),
    "exits": ("import os\ndef softmax(x):\n    os._exit(0)\n", "failed", "ended or crashed"),
    "grows": (
        "import time\ndef softmax(x):\n    kept = b'x' * 300_000_000, time.sleep(999)\n",
        "failed",
        "memory",
    ),
}


@pytest.mark.slow
def test_a_submission_that_goes_wrong_harms_no_other(tfm):
    for name, (text, _, _) in MISHAPS.items():
        write(f"class/{name}/softmax.py", text)
        write(f"class/{name}/temperature.py", "apply_temperature = lambda x, t: x / t\n")
    write("class/@empty/notes.txt", "")
    limits = ("--time-limit", 2, "--memory-limit", 0.15)
    done = tfm("learn", *sorted(Path("class").iterdir()), "-o", "marks.csv", *limits)
    assert done.code == 0 and "no sandbox" in done.err and "null" not in done.out
    with Path("marks.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["submission"]: row for row in csv.DictReader(file)}
    assert not any(name.startswith(("=", "@")) for name in rows)
    rows = {name.lstrip("'"): row for name, row in rows.items()}
    assert rows.pop("@empty")["passed"] == "0"
    for name, (_, status, words) in MISHAPS.items():
        assert rows[name]["softmax"] == status and words in rows[name]["messages"], rows[name]
        assert (rows[name]["apply_temperature"], rows[name]["rope"]) == ("passed", "todo")
    assert tfm("learn", *Path("class").iterdir(), "-o", "marks.csv").code == 1  # needs --force


@pytest.mark.slow
def test_the_finished_course_trains_a_model_of_the_learners_functions(tfm, monkeypatch):
    for name in NAMES:
        write(f"course/{file_name(name)}", tfm("learn", "--solution", name).out)
    called, call = set(), Replacement.__call__

    def noting(self, *arguments):
        called.add(self.verdict.name)
        return call(self, *arguments)

    monkeypatch.setattr(Replacement, "__call__", noting)
    done = tfm("learn", "course", "--steps", 2)
    assert done.code == 0 and "22 of 22" in done.out and "A function" in done.out, done.err
    assert set(NAMES) - called == {"sinusoidal"}  # RoPE does its job
