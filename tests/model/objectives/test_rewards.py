"""GRPO: its loss beside TRL's, its sampling, and reward files good and bad."""

import json

import pytest
import torch

from tests.support.checkpoints import refusal
from tests.support.generating import reciting_model, uncached_greedy
from tests.support.models import tiny_model, tiny_run
from tests.support.preferences_and_rewards import (
    OPENINGS,
    assert_same_gradients,
    planned,
    referee_tokenizer,
    reference_and_policy,
    write_records,
)
from tfm.model.data import rewards as prompts
from tfm.model.data.rewards import Question
from tfm.model.data.rewards_batches import Group
from tfm.model.inference.rollouts import Rollout, Rollouts
from tfm.model.inference.settings import Sampling
from tfm.model.objectives.rewards import advantages
from tfm.model.storage.loading import load_model
from tfm.model.storage.run import save_model
from tfm.model.storage.summary import summarise
from tfm.model.training.lora import add_adapters
from tfm.tokenizer.corpus import Corpus

LENGTH = "def reward(prompt, completion):\n    return len(completion)\n"


@pytest.fixture
def train(tfm, tmp_path, monkeypatch):
    """Train a random model with the reward file that has this code."""
    monkeypatch.chdir(tmp_path)
    tiny_run(tmp_path / "base", context=64, layers=1)

    def run(code, *flags, records=None):
        (tmp_path / "check.py").write_text(code)
        write_records(tmp_path / "data.jsonl", records or [{"prompt": one} for one in OPENINGS])
        usual = ("--steps", 2, "--max-tokens", 2, "--group-size", 2, "--batch-tokens", 64)
        start = ("train", "data.jsonl", "--from", "base", "-o", "run", "--reward", "check.py")
        return tfm(*start, *usual, "--threads", 1, *flags, columns=300)

    return run


def test_advantages_by_hand():
    found = advantages(torch.tensor([[1.0, 2.0, 3.0], [5.0, 5.0, 5.0]]))
    torch.testing.assert_close(found, torch.tensor([[-1.0, 0, 1], [0, 0, 0]]), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_loss_and_gradients_equal_trl(tmp_path):
    """On the answers that TRL samples. Its dr_grpo divides by the longest answer allowed too."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from transformers import AutoModelForCausalLM

    reference, policy = reference_and_policy(tmp_path)
    records, tokenizer = [{"prompt": one} for one in OPENINGS], referee_tokenizer(policy)
    settings = {"beta": 0.3, "loss_type": "dr_grpo", "use_bias_correction_kl": False}
    settings |= {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6}
    settings |= {"use_cpu": True, "bf16": False, "report_to": []}
    trainer = trl.GRPOTrainer(
        str(policy),
        lambda completions, **_: [float(len(text)) for text in completions],
        trl.GRPOConfig(tmp_path / "trl", **settings),
        datasets.Dataset.from_list(records),
        processing_class=tokenizer,
    )
    trainer.ref_model.load_state_dict(AutoModelForCausalLM.from_pretrained(reference).state_dict())
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([records[0]] * 4 + [records[13]] * 4)
    inputs["completion_mask"][1, 3:] = 0  # as if this answer had ended early
    expected = 6 * trainer.compute_loss(trainer.model, inputs)
    expected.backward()

    (tmp_path / "check.py").write_text(LENGTH)
    data = write_records(tmp_path / "data.jsonl", records)
    objective = planned(data, tmp_path / "run", reference, beta=0.3, reward=f"{tmp_path}/check.py")
    objective.begin(load_model(reference, "cpu").network)
    prompts, answers = (
        [ids[mask.bool()].tolist() for ids, mask in zip(*pair, strict=True)]
        for pair in ((inputs[f"{x}_ids"], inputs[f"{x}_mask"]) for x in ("prompt", "completion"))
    )
    texts = tokenizer.batch_decode(inputs["completion_ids"], skip_special_tokens=True)
    rollouts, rewards = list(map(Rollout, answers, texts)), [float(len(text)) for text in texts]
    groups = [
        Group(Question("", []), prompts[at], rollouts[at : at + 4], rewards[at : at + 4])
        for at in (0, 4)
    ]
    network, batch = load_model(policy, "cpu").network, objective._with_reference(groups)
    loss = objective.loss(network, batch)[0] / objective.count(batch)
    loss.backward()
    torch.testing.assert_close(batch.extras["advantage"], inputs["advantages"])
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    assert_same_gradients(network, trainer.model, tmp_path)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("lora", [False, True])
def test_rollouts_follow_the_live_weights_and_leave_training_alone(lora, compiled):
    model, prompts = tiny_model(dropout=0.5), [[5, 6, 7], [8]]
    network, seen = model.network, []
    if lora:
        add_adapters(network, 2)
    rollouts = Rollouts(network, model.tokenizer, compiled)
    for _ in range(2):
        seen.append([uncached_greedy(model, prompt, 6) for prompt in prompts])
        network.train()
        random = torch.get_rng_state()
        groups = rollouts.sample(prompts, 3, Sampling(6, temperature=0))
        assert [[one.ids for one in group] for group in groups] == [[ids] * 3 for ids in seen[-1]]
        assert network.decoder.training and torch.equal(torch.get_rng_state(), random)
        for weight in network.eval().parameters():
            if weight.requires_grad:
                weight.data.add_(0.3 * torch.randn_like(weight))
    assert seen[0] != seen[1]


def test_rollouts_differ_repeat_with_their_seed_and_keep_their_end_token():
    model, sampling = tiny_model(), Sampling(6, temperature=1, seed=1)
    rollouts = Rollouts(model.network, model.tokenizer)
    first, again = (rollouts.sample([[5], [5]], 2, sampling) for _ in "12")
    assert first == again and len({tuple(one.ids) for group in first for one in group}) == 4
    model = reciting_model([70, 71, 72])
    ((found,),) = Rollouts(model.network, model.tokenizer).sample([[70]], 1, sampling)
    assert found == ([71, 72, model.tokenizer.specials.eos], model.tokenizer.decode([71, 72]))


def test_the_reward_gets_the_prompt_and_the_other_fields(train, tmp_path):
    (tmp_path / "beside.py").write_text("WANTED = {'answer': 'a b', 'level': 2, 'tags': [1.5]}")
    code = (
        "import numpy\nfrom beside import WANTED\n"
        "def reward(prompt, completion, **fields):\n"
        "    print('chatter')\n"
        "    assert prompt.startswith('The ') and fields == WANTED, fields\n"
        "    return numpy.float32(len(completion))\n"
    )
    records = [{"prompt": one, "answer": "a b", "level": 2, "tags": [1.5]} for one in OPENINGS]
    done = train(code, "--json", records=records)
    assert done.code == 0 and json.loads(done.out)["reward"] > 0, done.err


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return {}['key']", "check.py, line 2 raised KeyError"),
        ("return float('nan')", "returned nan"),
        ("pass", "returned None"),
        ("raise SystemExit", "SystemExit"),
        ("return 1", "never varied"),
    ],
)
def test_a_bad_reward_is_named_and_the_run_goes_on_once_it_is_mended(
    tfm, train, tmp_path, body, cause
):
    message = refusal(train(f"def reward(prompt, completion):\n    {body}\n", "--steps", 21))
    assert cause in message and "tfm train --resume run --reward check.py" in message
    (tmp_path / "check.py").write_text(LENGTH)
    assert tfm("train", "--resume", "run", "--reward", "check.py").code == 0


def test_a_short_run_warns_of_a_reward_that_never_varied(train):
    assert "never varied" in train("def reward(prompt, completion):\n    return 0\n").out


@pytest.mark.parametrize(
    ("code", "cause"), [("def reward(:", "SyntaxError"), ("score = 1", "no function called")]
)
def test_a_file_that_cannot_run_leaves_no_run(train, tmp_path, code, cause):
    assert cause in refusal(train(code)) and not (tmp_path / "run" / "config.json").exists()


def test_a_stored_reward_file_runs_only_when_it_is_named_again(tfm, train, tmp_path):
    assert "--reward check.py" in train(LENGTH, "--stop-after", 1).out
    (tmp_path / "check.py").write_text(f"open('ran', 'w').close()\n{LENGTH}")
    assert "--reward" in refusal(tfm("train", "--resume", "run"), 2)
    assert tfm("info", "run").code == tfm("generate", "run", "The", "--max-tokens", 2).code == 0
    assert not (tmp_path / "ran").exists()
    assert tfm("train", "--resume", "run", "--reward", "check.py").code == 0
    assert (tmp_path / "ran").exists()


def test_prompts_may_be_lines_or_conversations(tfm, train, tmp_path):
    def chat(text):
        return [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}]

    code = "def reward(prompt, completion, answer):\n    return len(completion + answer)\n"
    done = train(code, records=[{"messages": chat(one)} for one in OPENINGS])
    assert done.code == 0 and "Assistant:" in done.err and "--chat" in done.out
    (tmp_path / "lines.txt").write_text("The dog\nA man\nIt was\n")
    (tmp_path / "check.py").write_text(LENGTH)
    done = tfm("evaluate", "base", "lines.txt", "--reward", "check.py", "--json")
    assert json.loads(done.out)["prompts"] == 3


def test_exact_compares_the_answer_as_the_file_spells_it(tfm, tmp_path):
    tokenizer = tiny_model().tokenizer
    save_model(reciting_model([tokenizer.encode(char)[0] for char in "=1.50"]), tmp_path / "base")
    (data := tmp_path / "data.csv").write_text(
        "question,answer,hint\na=,1.50,x\nb=,1.5,x\nc=, 1.50,y\nd=,2,z\n"
    )
    done = tfm("evaluate", tmp_path / "base", data, "--reward", "exact", "--json")
    assert json.loads(done.out)["accuracy"] == 0.5 and "Left out: 'hint'" in done.err


@pytest.mark.parametrize(
    ("flags", "cause", "code"),
    [
        (["--reward", "exact"], "no 'answer'", 1),
        (["--reward", "exactly"], "unknown", 2),
        (["--reward", "gone.py"], "does not exist", 1),
        (["--max-tokens", 64], "no room", 2),
        (["--max-tokens", 63], "longer than", 1),
        (["--label-smoothing", 0.1], "--label-smoothing", 2),
        (["--group-size", 1], "at least 2", 2),
    ],
)
def test_wrong_requests_are_refused(train, flags, cause, code):
    assert cause in refusal(train(LENGTH, *flags), code)


def test_the_scores_of_a_replaced_reward_no_longer_count(tfm, train, tmp_path):
    train("def reward(prompt, completion):\n    return 1000\n", "--stop-after", 1)
    (tmp_path / "check.py").write_text(LENGTH)
    done = tfm("train", "--resume", "run", "--reward", "check.py", "--json")
    end = json.loads(done.out)
    assert "reward has changed" in done.err and end["starting_reward"] is None
    assert end["best_step"] > 0 and end["reward"] < 100
    assert summarise("run").validation["step"] == end["best_step"]


def test_records_with_an_empty_prompt_or_answer_are_left_out_and_named(tmp_path):
    (tmp_path / "sums.csv").write_text("prompt,answer\n1+1=,2\n2+2=,\n,5\n3+3=,6\n")
    notices = []
    corpus = Corpus([tmp_path / "sums.csv"], layouts=prompts.LAYOUTS)
    questions = prompts.read_questions(corpus, "exact", notices.append)
    assert [question.answer for question in questions] == ["2", "6"]
    assert "2 records" in notices[0] and "line 3" in notices[0]
