"""DPO: its loss beside TRL's, the layouts that it reads, and its evaluation."""

import json
import math

import numpy as np
import pytest
import torch

from tests.support.checkpoints import refusal
from tests.support.models import tiny_run
from tests.support.preferences_and_rewards import (
    PAIRS,
    assert_same_gradients,
    planned,
    referee_tokenizer,
    reference_and_policy,
    write_records,
)
from tfm.model.objectives.preferences import dpo_loss
from tfm.model.storage.loading import load_model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_run(tmp_path_factory.mktemp("preferences") / "base", context=128)


def test_the_loss_by_hand():
    policy, reference = torch.tensor([[-3.0, -9.0]]), torch.tensor([[-5.0, -6.0]])
    loss, margin = dpo_loss(policy, reference, beta=0.2)
    assert margin.item() == pytest.approx(1.0)  # 0.2 × (2 − −3)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-1)))


@pytest.mark.slow
@pytest.mark.parametrize("guard", [False, True])
def test_loss_and_gradients_equal_trl(tmp_path, guard):
    """From the same records. TRL's likelihood term is ours if the chosen answers are as long."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from transformers import AutoModelForCausalLM

    reference, policy = reference_and_policy(tmp_path)
    records = [pair | {"rejected": " bites" * (1 + n)} for n, pair in enumerate(PAIRS[:6])]
    data = write_records(tmp_path / "pairs.jsonl", records)
    valid = write_records(tmp_path / "more.jsonl", [PAIRS[-1] | {"prompt": "A queen mows"}])
    objective = planned(data, tmp_path / "run", reference, valid, beta=0.3, guard=guard)
    objective.begin(load_model(reference, "cpu").network)
    network, batch = load_model(policy, "cpu").network, objective.train.padded(np.arange(6))
    loss, sums = objective.loss(network, batch)
    (loss / objective.count(batch)).backward()

    terms = ["sigmoid", "sft"] if guard else ["sigmoid"]
    settings = {"beta": 0.3, "loss_type": terms, "use_cpu": True, "bf16": False, "report_to": []}
    trainer = trl.DPOTrainer(
        *map(AutoModelForCausalLM.from_pretrained, (policy, reference)),
        args=trl.DPOConfig(tmp_path / "trl", **settings),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=referee_tokenizer(policy),
    )
    inputs = trainer.data_collator(list(trainer.train_dataset))
    expected = trainer.compute_loss(trainer.model.train(), inputs)
    expected.backward()
    logged = {name: values[0] for name, values in trainer._metrics["train"].items()}
    assert loss.item() / 6 == pytest.approx(expected.item(), rel=1e-4)
    assert sums["margin"].item() / 6 == pytest.approx(logged["rewards/margins"], abs=1e-4)
    assert sums["reward_accuracy"].item() / 6 == pytest.approx(logged["rewards/accuracies"])
    assert_same_gradients(network, trainer.model, tmp_path)


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


def gpt(text):
    return {"from": "gpt", "value": text}


CHAT = ("User:\nQ\nAssistant:\n", "Yes<|endoftext|>", "No<|endoftext|>")
LONGER = ("User:\nHi\nAssistant:\nHo<|endoftext|>\n" + CHAT[0], *CHAT[1:])
WHOLE = {"chosen": [user("Q"), said("Yes")], "rejected": [user("Q"), said("No")]}
EARLIER = [user("Hi"), said("Ho")]
LAYOUTS = {
    "texts": (
        {"prompt": "Q", "chosen": " Yes", "rejected": " No"},
        ("Q", " " + CHAT[1], " " + CHAT[2]),
    ),
    "texts without a prompt": ({"chosen": "Q:Yes", "rejected": "Q:No"}, ("Q:", *CHAT[1:])),
    "messages": ({"prompt": [user("Q")], "chosen": [said("Yes")], "rejected": [said("No")]}, CHAT),
    "whole conversations": (WHOLE, CHAT),
    "UltraFeedback": (
        {"prompt": "Q", "messages": WHOLE["chosen"], "score_chosen": 9} | WHOLE,
        CHAT,
    ),
    "earlier turns": ({name: EARLIER + turns for name, turns in WHOLE.items()}, LONGER),
    "ShareGPT": (
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": gpt("Yes"),
            "rejected": gpt("No"),
        },
        CHAT,
    ),
    "Alpaca": (
        {
            "instruction": "Q",
            "input": "",
            "history": [["Hi", "Ho"]],
            "chosen": "Yes",
            "rejected": "No",
        },
        LONGER,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_only_the_two_answers_are_scored(tmp_path, base, name):
    record, (prompt, *answers) = LAYOUTS[name]
    records = [json.loads(json.dumps(record).replace("Q", f"Q{n}")) for n in range(10)]
    objective = planned(write_records(tmp_path / "data.jsonl", records), tmp_path / "run", base)
    assert objective.name == "preferences" and len(objective.train) + len(objective.valid) == 20
    for number, answer in enumerate(answers):
        ids, mask = objective.train.row(number)
        given, scored = ids[: mask.index(True)], np.array(ids)[mask].tolist()
        text = "".join(char for char in objective.tokenizer.decode(given) if not char.isdigit())
        assert (text, objective.tokenizer.decode(scored)) == (prompt, answer)


def test_pairs_that_teach_nothing_are_counted(tfm, tmp_path, base):
    useless = [
        PAIRS[0] | {"chosen": PAIRS[0]["rejected"]},
        PAIRS[0] | {"rejected": ""},
        PAIRS[0] | {"rejected": "xq" * 200},
    ]
    data = write_records(tmp_path / "data.jsonl", PAIRS + useless)
    done = tfm("evaluate", base, data, "--json", columns=200)
    assert json.loads(done.out)["pairs"] == len(PAIRS)
    assert "same answer" in done.err and "line 27" in done.err and "longer than" in done.err
    assert "different answers" in refusal(tfm("evaluate", base, write_records(data, useless[:2])))


def test_accuracy_is_the_share_in_which_the_chosen_answer_is_likelier(tfm, tmp_path, base):
    records = [
        {"prompt": "The man", "chosen": f" {one}", "rejected": f" {other}"}
        for one, other in [("dog", "the"), ("man", "zebra"), ("old", "tall"), ("cutting", "x")]
    ]
    model = load_model(base, "cpu")

    def log_probability(answer):
        ids = torch.tensor([*model.tokenizer.encode("The man" + answer), 0])
        each = model.network(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])
        return each[len(model.tokenizer.encode("The man")) - 1 :].sum().item()

    leads = [log_probability(r["chosen"]) - log_probability(r["rejected"]) for r in records]
    data = write_records(tmp_path / "data.jsonl", records)
    found = json.loads(tfm("evaluate", base, data, "--json").out)
    assert 0 < found["accuracy"] == np.mean(np.array(leads) > 0) < 1
    assert found["lead"] == pytest.approx(np.mean(leads), abs=1e-4)


def test_a_short_budget_scores_only_the_pairs_that_it_reaches(tfm, tmp_path, base):
    data = write_records(tmp_path / "data.jsonl", PAIRS)
    done = tfm("train", data, "--from", base, "-o", tmp_path / "run", "--steps", 1, columns=200)
    assert done.code == 0 and "learns from a random" in done.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--beta", 0], "--beta 0"), (["--max-tokens", 4], "--max-tokens"), (None, "--from")],
)
def test_wrong_flags_are_refused(tfm, tmp_path, base, flags, cause):
    data = write_records(tmp_path / "data.jsonl", PAIRS)
    flags = ["--from", base, *flags] if flags else []
    assert cause in refusal(tfm("train", data, "-o", tmp_path / "run", "--steps", 1, *flags), 2)
    assert not (tmp_path / "run" / "config.json").exists()
