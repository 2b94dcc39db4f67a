"""explain-attention --view history and info --prompt, on runs that were really trained."""

import json
import shutil

import numpy as np
import pytest
from rich.cells import cell_len

from tests.cli.test_explorer import drive, shown
from tests.support.browser import chromium
from tests.support.checkpoints import refusal
from tests.support.models import tiny_run
from tests.support.training import write_pairs, write_text
from tfm.cli.explorer.app import Explorer
from tfm.cli.explorer.cursor import AttentionCursor
from tfm.cli.views.ramps import DARK
from tfm.model import api
from tfm.model.inspection.attention.history import Onset, find_onsets
from tfm.model.inspection.heads import Head

TINY = {"width": 16, "heads": 2, "layers": 2, "batch_tokens": 128, "steps": 18, "snapshots": 4}
TINY |= {"device": "cpu", "threads": 1}
STEPS = [0, 2, 8, 18]
TEXT = "The dog sees the dog."


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    book, text = write_text(folder), TINY | {"context": 32, "vocab_size": 280}
    api.train(book, folder / "text", input_format="text", **text)
    api.train(book, folder / "masked", objective="masked", **text)
    api.train([], folder / "pairs", pairs=write_pairs(folder), vocab_size=257, **TINY)
    return folder


@pytest.fixture
def run(runs):
    return runs / "text"


def explained(tfm, *arguments):
    result = tfm("explain-attention", *arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("text", []), ("masked", []), ("pairs", []), ("pairs", ["--kind", "encoder"])],
)
def test_each_step_has_the_scores_and_the_map_of_that_snapshot(tfm, runs, name, flags):
    run, flags = runs / name, [TEXT, "--head", "1.0", *flags]
    flags += ["--target", "1999-03-03"] * (name == "pairs")
    history = explained(tfm, run, *flags, "--view", "history")
    assert history["steps"] == STEPS == api.snapshots(run)
    for index in (0, 2):
        alone = explained(tfm, f"{run}@{STEPS[index]}", *flags, "--view", "heads")
        then = {
            score: {head: curve[index] for head, curve in heads.items()}
            for score, heads in history["history"].items()
        }
        assert then == {score: heads for score, heads in alone["scores"].items() if heads}
        assert np.allclose(history["filmstrip"]["maps"][index], alone["heads"]["1.0"], atol=1e-6)
    assert tfm("explain-attention", run, *flags, "--view", "history").code == 0


def test_onsets_on_curves_worked_by_hand():
    a, b, c = Head(0, 0), Head(0, 1), Head(1, 0)
    curves = {
        "induction": {a: [0.0, 0.7, 0.9, 0.1], b: [0.0, 0.1, 0.5, 0.5], c: [0.1, 0.1, 0.3, 0.6]},
        "previous": {
            a: [0.1, 0.25, 0.35, 0.4],
            b: [0.1, 0.3, 0.3, 0.3],
        },  # only the best is partial
        "duplicate": {a: [0.9, 0.9, 0.9, 0.9], b: [0.0, 0.0, 0.1, 0.2]},
        "sink": {a: [0.3, 0.7, 0.3, 0.3], b: [0.3, 0.25, 0.5, 0.8]},  # a passing one is chance
        "entropy": {a: [3.0, 2.0, 1.0, 0.7]},
    }
    assert find_onsets(curves) == [
        Onset("duplicate", a, before=0, at=0, clear=True, lasts=True),
        Onset("induction", a, before=0, at=1, clear=True, lasts=False),
        Onset("previous", a, before=0, at=2, clear=False, lasts=True),
        Onset("sink", b, before=1, at=3, clear=True, lasts=True),
        Onset("induction", c, before=1, at=3, clear=True, lasts=True),
    ]


@pytest.mark.parametrize("columns", [40, 66, 80, 120])
@pytest.mark.parametrize("text", ["a", TEXT, "the queen follows the mower " * 9])
def test_the_view_fits_and_has_a_filmstrip(tfm, run, columns, text):
    whole, step = (
        tfm("explain-attention", name, text, "--view", "history", columns=columns).out
        for name in (run, f"{run}@8")
    )
    assert "as it learns" in whole and "step 18" in whole and "Step 8" in step
    assert max(map(cell_len, (whole + step).splitlines())) <= columns


def test_without_a_text_there_is_no_filmstrip(tfm, run):
    result = tfm("explain-attention", run, "--view", "history")
    out = result.out
    assert not result.err  # though the built-in sample is longer than this model's context
    assert "No induction head forms" in out and "as it learns" not in out and "grass" not in out
    assert "filmstrip" not in explained(tfm, run, "--view", "history")


def test_a_damaged_snapshot_is_left_out_and_a_run_without_any_is_refused(tfm, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    damaged = copy / "snapshots/2.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:200])
    (copy / "metrics.jsonl").unlink()
    result = tfm("explain-attention", copy, TEXT, "--view", "history")
    assert result.code == 0 and "Step 2 is left out" in result.err and "3 snapshots" in result.out
    plain = tiny_run(tmp_path / "plain")
    assert "--snapshots" in refusal(tfm("explain-attention", plain, "--view", "history"), 2)
    assert "--snapshots" in refusal(tfm("info", plain, "--prompt", "a"), 2)


def test_the_explorer_steps_through_time_in_any_view(run):
    model = api.load(run, "cpu")
    cursor = AttentionCursor(api.explain_attention(model, TEXT, view="history"))
    app = Explorer(cursor, DARK)

    async def script(pilot):
        await pilot.press("right", "right")
        assert "Step 2" in shown(app)
        await pilot.press("2", ">")
        assert "text@8" in shown(app) and "Each row is a token" in shown(app)
        await pilot.press("8", "right", "right")  # past the last is the whole history again
        assert "as it learns" in shown(app)
        await pilot.press("<")

    drive(app, script, size=(200, 40))
    expected = api.attention(api.load(f"{run}@18", "cpu"), TEXT).weights[0, 1]
    assert np.array_equal(api.attention(cursor.given.model, TEXT).weights[0, 1], expected)


def test_the_web_page_steps_through_time(tfm, run, tmp_path):
    page = tmp_path / "history.html"
    assert tfm("explain-attention", run, TEXT, "--view", "history", "-o", page).code == 0
    title = "document.querySelector('#slides .current title').textContent"
    with chromium(tmp_path) as browser:
        browser.open(page)
        browser.evaluate("slider.value = slider.max; slider.dispatchEvent(new Event('input'))")
        assert browser.evaluate(title) == "Step 18"
        browser.call("Input.dispatchKeyEvent", type="keyDown", key=",")
        assert browser.evaluate(title) == "Step 8"
        assert not browser.heard("Runtime.exceptionThrown")


def test_the_api_gives_the_same_and_draws_itself(tfm, run, tmp_path):
    history = api.explain_attention(api.load(run, "cpu"), view="history")
    assert history.data["history"] == explained(tfm, run, "--view", "history")["history"]
    assert '<path fill="none"' in history._repr_mimebundle_()["image/svg+xml"]  # true lines
    samples = api.samples(run, "The", temperature=0, max_tokens=5)
    early = api.generate(api.load(f"{run}@8"), "The", temperature=0, max_tokens=5)
    assert samples.steps == STEPS and samples.texts[2] == early.text
    assert samples.save(tmp_path / "samples.png")[0].read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "prompt", "flags"),
    [
        ("text", "The dog", ["--seed", 0, "--max-tokens", 32]),
        ("masked", "The [MASK] sees", []),
        ("pairs", "3 March 1999", ["--max-tokens", 40]),
    ],
)
def test_each_sample_is_what_generate_gives_for_that_step(tfm, runs, name, prompt, flags):
    samples = json.loads(tfm("info", runs / name, "--prompt", prompt, "--json").out)
    alone = json.loads(tfm("generate", f"{runs / name}@8", prompt, *flags, "--json").out)
    assert samples["steps"] == STEPS and samples["samples"][2] == alone["text"]
    lines = tfm("info", runs / name, "--prompt", prompt, columns=60).out.splitlines()
    assert [line.split()[0] for line in lines[-4:]] == list(map(str, STEPS))
    assert max(map(cell_len, lines)) <= 60 and "\x1b" not in "".join(lines)
