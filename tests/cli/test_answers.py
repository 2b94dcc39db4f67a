"""train --answer-after: only a list's answers are scored, and their accuracy is logged."""

import json
import math

import pytest
import torch

from tests.support.training import TINY, write_pairs
from tfm.model import api

ITEMS = [f"{a}+{b}={a + b}" for a in range(8) for b in range(8)]
SEEN, UNSEEN = ITEMS[:56], ITEMS[56:]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    for name, items in (("seen", SEEN), ("unseen", UNSEEN)):
        (folder / name).write_text("\n".join(items), encoding="utf-8")
    settings = {"width": 32, "layers": 1, "steps": 30, "batch_tokens": 512, "vocab_size": 257}
    settings |= {"valid": folder / "unseen", "device": "cpu", "precision": "float32", "threads": 1}
    api.train(folder / "seen", folder / "run", answer_after="=", **settings)
    return folder / "run"


def test_accuracy_is_the_share_that_greedy_generation_gets_right(tfm, run):
    model, last = api.load(f"{run}@last"), json.loads(tfm("info", run, "--json").out)["metrics"][-1]
    for key, items in (("train_accuracy", SEEN), ("valid_accuracy", UNSEEN)):
        questions = [item.partition("=")[0] + "=" for item in items]
        answers = api.generate_many(model, questions, temperature=0, max_tokens=4)
        right = [q + a.text == item for q, a, item in zip(questions, answers, items, strict=True)]
        assert last[key] == pytest.approx(sum(right) / len(items), abs=1e-4)
    assert 0.1 < last["train_accuracy"] < 1  # or the comparison would be an easy one
    assert "Accuracy" in tfm("info", run).out


def test_training_and_evaluate_score_only_the_answer_and_its_end(tfm, run):
    model, losses = api.load(run), []
    for item in UNSEEN:
        ids = torch.tensor([0, *model.tokenizer.encode(item), 0])
        chances = model.network(ids[None, :-1])[0].log_softmax(dim=-1)
        losses += [-chances[at, ids[at + 1]].item() for at in range(4, len(ids) - 1)]
    scored = json.loads(tfm("evaluate", run, run.with_name("unseen"), "--json").out)
    assert scored["tokens"] == len(losses)
    questions = [item.partition("=")[0] + "=" for item in SEEN]
    answers = api.generate_many(model, questions, temperature=0, max_tokens=4)
    right = sum(q + a.text in SEEN for q, a in zip(questions, answers, strict=True))
    on_seen = json.loads(tfm("evaluate", run, run.with_name("seen"), "--json").out)
    assert on_seen["accuracy"] == pytest.approx(right / len(SEEN))
    assert scored["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)
    logged = json.loads(tfm("info", run, "--json").out)["bits_per_byte"]
    assert logged == pytest.approx(scored["loss"] / math.log(2), abs=1e-3)


def test_data_without_answers_is_refused(tfm, run, tmp_path):
    def train(*arguments):
        return tfm("train", *arguments, "-o", tmp_path / "run", "--steps", 1, *TINY).err

    seen = run.with_name("seen")
    assert "has no ':' in it" in train(seen, "--answer-after", ":")
    assert "is empty" in train(seen, "--answer-after", "")
    assert "for a list" in train(seen, "--answer-after", "=", "--input-format", "text")
    assert "for a list" in train("--pairs", write_pairs(tmp_path), "--answer-after", "=")
    assert not (tmp_path / "run").exists()
