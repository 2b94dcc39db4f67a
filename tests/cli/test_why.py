"""The "why" demos. tests/benchmarks/bench_why.py tries each on ten more seeds."""

import json
import shlex
from pathlib import Path

import pytest
from rich.cells import cell_len

from tests.support.training import same_files

TASKS = ["scale", "heads", "positions", "mask", "residual", "norm", "attention"]


@pytest.fixture(autouse=True)
def _on_one_core_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # so that no worker has to import torch


def demo(tfm, task, *flags):
    result = tfm("demo", "--task", f"why-{task}", "-o", "my run", *flags, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_the_claim_holds(tfm, task):
    found = demo(tfm, task)
    usual, without = found["conditions"]
    assert found["holds"] and len(usual["values"]) >= 3
    if task == "mask":
        assert without["mean"] < usual["mean"] / 2 and without["verdict"] == "unclear"
    else:
        assert without["verdict"] == "worse" and (without["mean"] or 99) > 2 * usual["mean"]


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_one_step_is_drawn_and_is_not_said_to_prove_anything(tfm, task):
    result = tfm("demo", "--task", f"why-{task}", "-o", "run", "--steps", 1, columns=60)
    assert result.code == 0 and "does not show the claim" in result.out
    assert max(map(cell_len, result.out.splitlines())) <= 60


@pytest.mark.slow
def test_the_printed_command_gives_the_same_weights(tfm):
    found = demo(tfm, "positions", "--steps", 6, "--seed", 4)
    program, *arguments = shlex.split(found["command"])
    again = json.loads(tfm(*arguments, "--json").out)
    assert program == "tfm" and "--vary" in arguments and again["seeds"] == [4, 5, 6]
    for first, second in zip(found["conditions"], again["conditions"], strict=True):
        assert first["values"] == second["values"] and first["runs"] != second["runs"]
        assert all(map(same_files, map(Path, first["runs"]), map(Path, second["runs"])))
