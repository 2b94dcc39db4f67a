"""DPO and GRPO learn, stay fluent, and get from the trainer all that any objective gets."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.model.training.test_distributed import finished, loopback, torchrun  # noqa: F401
from tests.support.checkpoints import edit_json, refusal
from tests.support.preferences_and_rewards import LIKES, OPENINGS, PAIRS, write_records
from tests.support.training import config, same_files, sentences, weights
from tfm.model import api

FIXTURES = Path(__file__).parent.parent / "fixtures"
REWARD = {"preferences": (), "rewards": ("--reward", "likes.py")}
SIZES = {"preferences": (), "rewards": ("--max-tokens", 3, "--batch-tokens", 384)}
MACHINE = ("--threads", 1, "--device", "cpu", "--precision", "float32")
pytestmark = pytest.mark.parametrize("kind", REWARD)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    (folder / "book.txt").write_text(sentences(600))
    (folder / "likes.py").write_text(LIKES)
    write_records(folder / "preferences.jsonl", PAIRS)
    write_records(folder / "rewards.jsonl", [{"prompt": one} for one in OPENINGS])
    sizes = {"width": 16, "layers": 1, "context": 32, "batch_tokens": 256, "vocab_size": 300}
    api.train(
        folder / "book.txt", folder / "base", steps=80, threads=1, input_format="text", **sizes
    )
    return folder


@pytest.fixture
def start(home, kind, tmp_path, monkeypatch):
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return ("train", f"{kind}.jsonl", "--from", "base", *REWARD[kind], *SIZES[kind], *MACHINE)


def as_json(tfm, *arguments):
    done = tfm(*arguments, "--json")
    assert done.code == 0, done.err
    return json.loads(done.out)


def test_the_guard_keeps_fluency_and_without_it_the_text_is_ruined(tfm, start, kind):
    """The rate is far too high. The loss is measured apart, on new text."""
    Path("new.txt").write_text(sentences(100, seed=1))
    before = as_json(tfm, "evaluate", "base", "new.txt")["loss"]
    harsh = (*start, "--steps", 16, "--lr", 0.03, "--eval-every", 1)
    done = tfm(*harsh, "-o", "guarded", columns=200)
    assert "ones are kept" in done.out and "held-out text of base" in done.out
    assert as_json(tfm, "evaluate", "guarded", "new.txt")["loss"] < 1.1 * before
    end = as_json(tfm, *harsh, "-o", "hacked", "--no-guard")
    rise = as_json(tfm, "evaluate", "hacked", "new.txt")["loss"] / before - 1
    assert rise > 0.2 and end["text_loss_rise"] == pytest.approx(rise, rel=0.3)


def test_a_run_that_kept_its_starting_weights_says_so(tfm, start, kind):
    flags = ("-o", "run", "--steps", 3, "--lr", 3, "--lora", 2, "--stop-after", 1)
    assert "at step 0" in tfm(*start, *flags, columns=200).out
    shown = tfm("train", "--resume", "run", *REWARD[kind], columns=200).out
    assert 0 < shown.index("run@last") < shown.index("Result")
    assert "run@last" in tfm("export", "run", "--format", "peft", "-o", "adapter").err


@pytest.mark.slow
def test_the_defaults_learn(tfm, start, kind):
    end = as_json(tfm, *start, "--steps", 100, "-o", "run")
    assert end["text_loss_rise"] < 0.1 and end["starting_text_loss_rise"] == 0
    if kind == "preferences":
        assert (end["starting_reward_accuracy"], end["reward_accuracy"]) == (0.5, 1)
        assert end["margin"] > 0 and all(one["before"] for one in end["examples"])
    else:
        assert end["reward"] > end["starting_reward"] + 0.05 and end["kl"] > 0
        assert [one["label"].split(":")[0] for one in end["examples"]] == ["Best", "Worst"]


@pytest.mark.parametrize("lora", [(), ("--lora", 2)], ids=["whole", "lora"])
def test_a_resumed_run_equals_an_unbroken_one(tfm, start, kind, lora):
    flags = (*start, "--steps", 6, *lora)
    as_json(tfm, *flags, "-o", "whole")
    as_json(tfm, *flags, "-o", "paused", "--stop-after", 3)
    holds_reference = any(
        name.endswith(".weight") and "reference" in name for name in weights(Path("paused"))
    )
    assert holds_reference == (kind == "rewards" and not lora)
    if not lora:
        shutil.rmtree("base")  # the run is whole without it
    as_json(tfm, "train", "--resume", "paused", *REWARD[kind])
    assert same_files(Path("whole"), Path("paused"))


@pytest.mark.parametrize(
    "sharing", [("--threads", 2), ("--accumulate", 3), ("--checkpoint-activations",)]
)
def test_the_way_that_a_step_is_shared_out_changes_nothing(tfm, start, sharing):
    for name, more in (("one", ()), ("many", sharing)):
        as_json(tfm, *start, "--steps", 3, *more, "-o", name)
    assert_close("one", "many")


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize("way", ["--no-fsdp", "--fsdp"])
def test_two_ranks_equal_one(tfm, start, way):
    as_json(tfm, *start, "--steps", 3, "-o", "one")
    finished(torchrun(*start, "--steps", 3, "-o", "two", way))
    assert_close("one", "two")


def assert_close(one, other):
    """They differ by far less than training changed them."""
    base, one, other = weights(Path("base"), "model"), weights(Path(one)), weights(Path(other))
    moved = torch.cat([(one[f"model/{name}"] - base[name]).flatten() for name in base])
    apart = torch.cat([(one[f"model/{n}"] - other[f"model/{n}"]).flatten() for n in base])
    assert apart.norm() < 0.02 * moved.norm()


def test_experiments(tfm, start):
    flags = ("--steps", 2, "--vary", "beta=0.1,0.5", "--seeds", 2, "--jobs", 1, "-o", "both")
    found = as_json(tfm, *start, *flags)
    assert found["metric"].startswith("reward")
    assert [len(condition["values"]) for condition in found["conditions"]] == [2, 2]


def test_the_api_a_time_budget_and_explanations(tfm, start, kind):
    own = {"reward": "likes.py", "max_tokens": 3} if kind == "rewards" else {}
    events = []
    model = api.train(
        f"{kind}.jsonl", "run", start_from="base", time="1s", on_event=events.append, **own
    )
    assert events[-1].complete and events[-1].step > 0
    assert 0 <= api.evaluate(model, f"{kind}.jsonl", **own)["reward" if own else "accuracy"] <= 3
    for command in ("explain-attention", "explain-prediction"):
        assert tfm(command, "run", "The dog").code == 0
    assert "reward" in tfm("info", "run").out
    assert "sees the" not in json.dumps(config(Path("run")))  # the user's text is under data/


def test_a_paused_run_of_format_1_resumes(tfm, start, kind):
    shutil.copytree(FIXTURES / f"{kind}-v1", "run")
    end = as_json(tfm, "train", "--resume", "run", *REWARD[kind])
    assert end["complete"] and end["step"] == 4 and end["examples"]
    edit_json(Path("run/data/ordinary.json"), version=2)
    assert "newer tfm" in refusal(tfm("train", "--resume", "run", "--steps", 5, *REWARD[kind]))
