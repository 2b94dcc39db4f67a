"""tfm train --vary, and tfm info on its folder."""

import csv
import json
import shutil
import signal
from pathlib import Path

import pytest
from rich.cells import cell_len

from tests.support.checkpoints import refusal
from tests.support.training import config, same_files, sentences, spawn, wait_for, write_pairs
from tfm.cli.app import main
from tfm.model import api

SIZES = ("--width", 16, "--layers", 1, "--batch-tokens", 128, "--threads", 1, "--device", "cpu")
TINY = (*SIZES, "--context", 16, "--vocab-size", 280, "--steps", 8, "--input-format", "text")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A text, and an experiment in which one learning rate is useless and one diverges."""
    folder = tmp_path_factory.mktemp("experiments")
    (folder / "book.txt").write_text(sentences(), encoding="utf-8")
    arguments = [folder / "book.txt", "-o", folder / "exp", *TINY, "--eval-every", 2, "--jobs", 1]
    with pytest.raises(SystemExit) as stop:
        main(["train", *map(str, arguments), "--vary", "lr=0.03,0.00001,1e30", "--seed", "5"])
    assert not stop.value.code
    return folder


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(home, tmp_path, monkeypatch):
    shutil.copy(home / "book.txt", tmp_path)
    monkeypatch.chdir(tmp_path)


def as_json(tfm, *arguments):
    result = tfm(*arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def vary(tfm, *flags, seeds=1):
    return as_json(tfm, "train", "book.txt", "-o", "exp", "--jobs", 1, "--seeds", seeds, *flags)


def test_the_table_has_a_value_for_each_seed_and_a_diverged_run_is_a_result(tfm, home):
    found = as_json(tfm, "info", home / "exp")
    sound, slow, diverged = found["conditions"]
    assert (found["metric"], found["seeds"], found["complete"]) == (
        "bits_per_byte",
        [5, 6, 7],
        True,
    )
    assert [c["settings"] for c in found["conditions"]] == [{"lr": x} for x in (0.03, 1e-5, 1e30)]
    assert [c["verdict"] for c in found["conditions"]] == ["baseline", "worse", "worse"]
    assert sound["values"] == [as_json(tfm, "info", run)["bits_per_byte"] for run in sound["runs"]]
    assert sound["mean"] == pytest.approx(sum(sound["values"]) / 3) and sound["mean"] < slow["mean"]
    assert diverged["values"] == [None] * 3 and all(diverged["diverged_at"])
    assert "embedding_lr" in found["also_changed"] and "lr" not in found["also_changed"]
    assert "diverged" in tfm("info", diverged["runs"][0]).out


def test_a_condition_has_the_weights_that_it_would_have_alone(tfm, home):
    alone = tfm(
        "train", "book.txt", "-o", "alone", *TINY, "--eval-every", 2, "--lr", 0.03, "--seed", 6
    )
    assert alone.code == 0 and same_files(Path("alone"), home / "exp/lr-0.03/seed-6")


@pytest.mark.parametrize("columns", [40, 80, 120])
def test_the_page_fits_and_names_each_line_by_what_differs(tfm, home, columns):
    out = tfm("info", home / "exp", columns=columns).out
    assert max(map(cell_len, out.splitlines())) <= columns
    words = " ".join(out.split())
    assert "2 conditions are worse than lr=0.03" in words and "paired t-test" in words
    for tag in ("lr=1e-05", "✗ lr=1e+30"):
        assert any("│" in line and line.endswith(tag) for line in out.splitlines())


def test_curves_go_to_a_spreadsheet_and_to_slides_with_bands(tfm, home):
    assert tfm("info", home / "exp", "-o", "curves.csv").code == 0
    rows = list(csv.DictReader(Path("curves.csv").read_text(encoding="utf-8-sig").splitlines()))
    own = [row for row in rows if (row["condition"], row["split"]) == ("lr=0.03", "valid")]
    assert [float(row["step"]) for row in own] == [2, 4, 6, 8] and rows[-1]["verdict"] == "worse"
    seeds = [float(own[-1][f"seed_{seed}"]) for seed in (5, 6, 7)]
    assert (float(own[-1]["lowest"]), float(own[-1]["highest"])) == (min(seeds), max(seeds))
    assert tfm("info", home / "exp", "-o", "deck.svg").code == 0
    assert any('opacity="0.18"' in p.read_text(encoding="utf-8") for p in Path().glob("deck*.svg"))


def test_training_curves_are_drawn_where_validations_are_few(tfm):
    found = vary(tfm, *TINY, "--vary", "heads=1,2", seeds=2)["conditions"][0]
    assert [point["step"] for point in found["training_curve"]] == list(range(1, 9))
    assert len(found["curve"]) < 8 and "Training curves" in tfm("info", "exp").out
    vary(tfm, *TINY, "--vary", "heads=1,2", "--eval-every", 1, "--force")
    assert "Validation curves" in tfm("info", "exp").out


def test_a_grid_of_sizes_is_fitted_with_a_scaling_law(tfm):
    found = vary(tfm, *TINY, "--vary", "width=8,16,32", "--vary", "bias=no,yes")
    conditions = found["conditions"]
    assert [tuple(c["settings"].values()) for c in conditions[:3]] == [
        (8, False),
        (8, True),
        (16, False),
    ]
    assert {c["verdict"] for c in conditions[1:]} == {"unclear"}  # there is one seed
    assert found["scaling"].keys() == {"parameters", "compute"}
    assert found["scaling"]["parameters"]["exponent"] < 0 < found["scaling"]["compute"]["margin"]
    assert "Loss against compute" in tfm("info", "exp").out


def test_sizes_that_tfm_would_choose_differently_are_held(tfm):
    Path("book.txt").write_text(sentences(1500), encoding="utf-8")
    flags = ("--steps", 1, "--layers", 1, "--threads", 1, "--input-format", "text")
    found = vary(tfm, *flags, "--vary", "positions=rotary,learned", "--vary", "heads=2,3")
    stored = [config(Path(c["runs"][0])) for c in found["conditions"]]
    assert found["held"] == {"width": 72, "short_context": 128}
    assert {(c["model"]["width"], c["training"]["recipe"]["short_context"]) for c in stored} == {
        (72, 128)
    }
    assert len({c["training"]["data"]["checksum"] for c in stored}) == 1


def test_one_time_budget_gives_every_run_the_same_steps(tfm):
    result = tfm(
        "train",
        "book.txt",
        "-o",
        "exp",
        *SIZES,
        "--time",
        "1s",
        "--jobs",
        1,
        "--vary",
        "heads=1,2",
        "--seeds",
        1,
    )
    assert result.code == 0 and "2 conditions × 1 seed" in result.err and "1s in all" in result.err
    recipes = [config(run)["training"]["recipe"] for run in Path("exp").glob("*/seed-0")]
    assert recipes[0]["steps"] == recipes[1]["steps"] and recipes[0]["seconds"] is None


def test_pairs_can_be_varied_too(tfm, tmp_path):
    flags = ("--pairs", write_pairs(tmp_path), *SIZES, "--steps", 2, "--jobs", 1, "--seeds", 1)
    found = as_json(tfm, "train", "-o", "exp", *flags, "--vary", "residual=yes,no")
    assert len({condition["mean"] for condition in found["conditions"]}) == 2


def test_a_model_that_sees_the_future_never_wins(tfm):
    found = vary(tfm, *TINY, "--vary", "causal-mask=yes,no", seeds=2)["conditions"][1]
    assert (found["verdict"], found["sees_future"]) == ("unclear", True)
    assert "is best" not in tfm("info", "exp/causal-mask-yes/seed-0", found["runs"][0]).out


def test_other_code_is_a_condition_and_is_never_run_on_the_folders_word(tfm):
    Path("flat.py").write_text("def softmax(x):\n    return (x / 9).softmax(dim=-1)\n")
    paused = vary(tfm, *TINY, "--vary", "with=none,flat.py", "--stop-after", 4)
    assert not paused["complete"]
    assert "with=none,flat.py" in refusal(tfm("train", "--resume", "exp"), code=2)
    found = as_json(tfm, "train", "--resume", "exp", "--vary", "with=none,flat.py", "--jobs", 1)
    own, other = found["conditions"]
    assert found["complete"] and own["mean"] != other["mean"]
    assert "its own softmax" in tfm("info", other["runs"][0], columns=200).out
    page = " ".join(tfm("info", own["runs"][0], other["runs"][0]).out.split())
    assert "different code" in page and "chance alone" not in page


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_worker_processes_that_are_stopped_and_resumed_give_the_same_weights(tfm, number):
    flags = (
        "book.txt",
        *TINY,
        "--steps",
        300,
        "--eval-every",
        50,
        "--vary",
        "heads=1,2",
        "--seeds",
        2,
    )
    process = spawn("train", *flags, "-o", "stopped", "--jobs", 2)
    wait_for(Path("stopped/heads-2/seed-0/metrics.jsonl"), process)
    process.send_signal(number)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + number and "Traceback" not in errors
    assert not as_json(tfm, "info", "stopped")["complete"]
    resumed = as_json(tfm, "train", "--resume", "stopped", "--jobs", 2)["conditions"]
    whole = as_json(tfm, "train", *flags, "-o", "whole", "--jobs", 1)["conditions"]
    for one, other in zip(resumed, whole, strict=True):
        assert one["values"] == other["values"]
        assert all(map(same_files, map(Path, one["runs"]), map(Path, other["runs"])))


def test_force_replaces_only_the_old_experiment_and_only_with_a_sound_plan(tfm, home):
    shutil.copytree(home / "exp", "exp")
    Path("exp/lr-0.03/notes.txt").write_text("mine")
    again = ("train", "book.txt", "-o", "exp", *TINY, "--seeds", 1, "--jobs", 1)
    assert "--force" in refusal(tfm(*again, "--vary", "heads=1,2"))
    assert "heads=3" in refusal(tfm(*again, "--vary", "heads=1,3", "--force"), code=2)
    assert as_json(tfm, "info", "exp")["complete"]
    assert tfm(*again, "--vary", "heads=1,2", "--force").code == 0
    assert {p.name for p in Path("exp").iterdir() if p.is_dir()} == {
        "heads-1",
        "heads-2",
        "lr-0.03",
    }
    assert [p.name for p in Path("exp/lr-0.03").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--vary", "heads"], "heads=1,2,4"),
        (["--vary", "head=1,2"], "'heads'"),
        (["--vary", "heads=2"], "two values"),
        (["--vary", "heads=2,2"], "twice"),
        (["--vary", "heads=1,2", "--vary", "heads=4,8"], "twice"),
        (["--vary", "heads=1,many"], "whole number"),
        (["--vary", "seed=1,2"], "--seeds"),
        (["--vary", "no-residual=yes,no"], "residual=yes,no"),
        (["--vary", "positions=rotary,lerned"], "'learned'"),
        (["--vary", "heads=1,2", "--seeds", 0], "at least 1"),
        (["--vary", "heads=1,2", "--seeds", 10**6], "runs"),
        (["--jobs", 2], "--vary"),
    ],
)
def test_a_wrong_request_is_refused_and_writes_nothing(tfm, flags, words):
    assert words in refusal(tfm("train", "book.txt", "-o", "exp", *flags), code=2)
    assert not Path("exp").exists()


def test_an_experiment_can_be_moved_and_damage_is_named(tfm, home):
    shutil.copytree(home / "exp", "moved", ignore=shutil.ignore_patterns("data"))
    assert as_json(tfm, "info", "moved")["conditions"][1]["verdict"] == "worse"
    shutil.rmtree("moved/lr-0.03/seed-6")
    assert "seed-6 is missing" in refusal(tfm("info", "moved"))
    Path("moved/experiment.json").write_text('{"format": "tfm-experiment", "seeds": 3}')
    assert "damaged" in refusal(tfm("info", "moved"))


def test_a_stored_experiment_of_version_1_opens(tfm):
    fixtures = Path(__file__).parents[1] / "fixtures"
    shutil.copytree(fixtures / "experiment-v1", "old")
    for name in ("clip-1_with-none", "clip-0.5_with-my-code.py"):
        for seed in (3, 4):
            shutil.copytree(fixtures / "run-v1/text", f"old/{name}/seed-{seed}")
    found = as_json(tfm, "info", "old")
    assert (found["seeds"], found["held"]) == ([3, 4], {"width": 16})
    assert found["conditions"][1]["settings"] == {"clip": 0.5, "with_code": "my/Code.py"}


def test_the_api_runs_and_reads_an_experiment():
    tiny = {"width": 16, "layers": 1, "batch_tokens": 128, "steps": 2, "threads": 1}
    results = api.experiment("book.txt", "exp", {"heads": [1, 2]}, seeds=1, jobs=1, **tiny)
    assert [c.label for c in results.conditions] == ["heads=1", "heads=2"]
    assert api.load_experiment("exp").data == results.data
    assert "heads=2" in results._repr_mimebundle_()["image/svg+xml"]
