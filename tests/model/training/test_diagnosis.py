"""Training says when it went wrong, and logs what shows why."""

import json
import math

import pytest
import torch

from tests.model.training.test_devices import make_trainer
from tests.model.training.test_learning import example
from tests.support.models import tiny_network
from tests.support.training import TINY_TEXT, write_text
from tfm.model import api
from tfm.model.evaluation.loss import summed_cross_entropy
from tfm.model.storage.layout import read_metrics
from tfm.model.training.events import DivergedError


@pytest.fixture
def train(tfm, tmp_path):
    def run(*flags):
        return tfm("train", write_text(tmp_path), "-o", tmp_path / "run", *TINY_TEXT, *flags)

    return run


def test_layer_sizes_are_those_of_the_gradient_before_clipping():
    network, batch = tiny_network(layers=2), example("decoder", 9)
    loss = summed_cross_entropy(network, batch, 0.1) / batch.count
    outputs, expected = [], {}
    network(batch.ids[:1], hooks={f"decoder.{n}.resid_post": outputs.append for n in (0, 1)})
    for n, block in enumerate(network.decoder.blocks):
        gradients = torch.autograd.grad(loss, list(block.parameters()), retain_graph=True)
        expected[f"gradient_{n}"] = torch.cat([g.flatten() for g in gradients]).norm().item()
        expected[f"activation_{n}"] = outputs[n].square().mean().sqrt().item()
    trainer = make_trainer(network, batch, "cpu", "float32", lr=0, embedding_lr=0, clip=1e-3)
    trainer.step(1, 0.0)
    assert trainer.layer_sizes(batch) == pytest.approx(expected, rel=1e-3)


def test_a_diverged_run_is_a_result_with_its_log(tmp_path):
    settings = {"width": 16, "layers": 1, "steps": 50, "lr": 1e30, "batch_tokens": 128}
    with pytest.raises(DivergedError) as caught:
        api.train(write_text(tmp_path), tmp_path / "run", **settings)
    first, *_, last = read_metrics(tmp_path / "run")
    assert (last["step"], last["diverged"]) == (caught.value.step, 1) and "gradient_0" in first


def test_an_untrained_model_is_measured_against_a_blind_guess(train, tmp_path):
    done = train("--steps", 1, "--lr", 0)
    model = api.load(tmp_path / "run")
    data, blind = model.training["data"], model.training["blind_guess"]
    tokens_per_byte = data["valid_tokens"] / data["valid_bytes"]
    assert blind == pytest.approx(math.log2(model.config.vocab_size) * tokens_per_byte)
    assert f"{blind:.2f}" in done.out and "level of guessing" in done.out


def test_a_model_that_learns_is_not_called_a_guess_or_a_cheat(train):
    end = json.loads(train("--steps", 25, "--eval-every", 25, "--json").out)
    assert not end["stuck"] and not end["sees_future"]


def test_a_model_that_sees_the_future_gets_no_result(tfm, train, tmp_path):
    done = train("--steps", 3, "--no-causal-mask")
    assert "Cheating" in done.out and "Meaning" not in done.out
    assert read_metrics(tmp_path / "run")[-1]["sees_future"] == 1
    scores = tfm("evaluate", tmp_path / "run", "-", "--json", stdin="The dog sees the cat.")
    assert json.loads(scores.out)["sees_future"]
