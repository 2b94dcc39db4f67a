"""What the tests of DPO and GRPO share: small data, and a way to open an objective."""

import json

import torch

from tests.support.checkpoints import tiny_checkpoint
from tfm.model.objectives.support.choose import objective_named
from tfm.model.objectives.support.settings import ObjectiveSettings
from tfm.model.storage import layout
from tfm.model.storage.loading import load_model
from tfm.model.storage.record import Record
from tfm.model.training.settings import Settings
from tfm.model.training.train import to_the_end, train

NOUNS = ("dog", "man", "mower", "cat", "queen")
OPENINGS = [f"The {one} sees the {other}.\nThe {other}" for one in NOUNS for other in NOUNS]
PAIRS = [
    {"prompt": opening, "chosen": " likes the cat.", "rejected": " bites the mower."}
    for opening in OPENINGS
]
LIKES = "def reward(prompt, completion, **fields):\n    return completion.count('likes')\n"


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def planned(data, run, base, valid=None, **options):
    """The objective of a run that is written but not trained."""
    values = {"from": str(base), "steps": 50, "threads": 1, "device": "cpu", "valid": valid}
    values["precision"] = "float32"
    to_the_end(train([data], run, Settings.from_values(values | options), plan_only=True))
    config = layout.read_config(run)
    record, tokenizer = Record.of(run, config), layout.read_tokenizer(run, config)
    return objective_named(record.objective)(run, record, tokenizer, ObjectiveSettings(**options))


def reference_and_policy(folder):
    """Two Hugging Face folders, as before training and in the middle of it."""
    from transformers import AutoModelForCausalLM

    reference = tiny_checkpoint(folder / "reference", "llama")
    policy = tiny_checkpoint(folder / "policy", "llama")
    model = AutoModelForCausalLM.from_pretrained(policy)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.03 * torch.randn_like(weight))
    model.save_pretrained(policy)
    return reference, policy


def referee_tokenizer(folder):
    from transformers import PreTrainedTokenizerFast

    end = "<|endoftext|>"
    file = str(folder / "tokenizer.json")
    return PreTrainedTokenizerFast(tokenizer_file=file, eos_token=end, pad_token=end)


def assert_same_gradients(network, referee, folder):
    """The referee's gradients are saved as if they were weights, so that tfm renames them."""
    with torch.no_grad():
        for weight in referee.parameters():
            weight.copy_(weight.grad)
    referee.save_pretrained(tiny_checkpoint(folder / "gradients", "llama"))
    expected = load_model(folder / "gradients", "cpu").network.state_dict()
    for name, weight in network.named_parameters():
        assert expected[name].norm() > 0
        assert (weight.grad - expected[name]).norm() < 1e-3 * expected[name].norm(), name
