"""CUDA: mix-ups are caught with fake tensors anywhere, and the real thing runs where it can."""

import contextlib
import dataclasses
import json

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.model.training.test_learning import example
from tests.support.models import tiny_network
from tests.support.training import write_pairs, write_text
from tfm.model.device import choose_precision
from tfm.model.objectives.objective import Objective
from tfm.model.storage.record import Execution
from tfm.model.training.distributed import ProcessGroup
from tfm.model.training.recipe import choose_recipe
from tfm.model.training.scaling import Budget, DataSize, choose_model
from tfm.model.training.settings import Settings
from tfm.model.training.trainer import Trainer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


class Repeated(Objective):
    """Next-token prediction on the same batch at every step."""

    def __init__(self, recipe, only):
        self.recipe, self.only, self.state = recipe, only, {}

    def batch(self, network, step, progress):
        return self.only


def make_trainer(network, batch, device, precision, compile=False, **changes):
    material = DataSize("decoder", 50, 2000)
    recipe = choose_recipe(material, network.config, Budget(None, 10), Settings())
    recipe = dataclasses.replace(recipe, average=0.5, label_smoothing=0.1, **changes)
    return Trainer(
        network,
        Repeated(recipe, batch),
        Execution(device, precision, 1, compile=compile),
        ProcessGroup(torch.device(device)),
    )


@pytest.mark.parametrize("architecture", ["decoder", "encoder", "encoder-decoder"])
def test_a_step_mixes_no_devices_and_never_waits_for_one(monkeypatch, architecture):
    """Fake tensors refuse to mix devices, and have no values that could be read back.

    A CPU build of torch cannot index or differentiate fake CUDA tensors, so these are on "meta".
    """
    network, batch = tiny_network(architecture=architecture, dropout=0.1), example(architecture, 9)
    # AdamW's kernel is checked once in a process, on real numbers.
    make_trainer(tiny_network(), example("decoder", 9), "cpu", "float32").step(1, 0.0)
    trainer = make_trainer(network.to("meta"), batch, "meta", "bf16")
    monkeypatch.setattr(torch, "autocast", lambda *how: contextlib.nullcontext())
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert trainer.step(1, 0.0)[0]["loss"].device.type == "meta"
        with pytest.raises(RuntimeError, match=r"same device|different devices"):
            trainer.loss(dataclasses.replace(batch.to(trainer.group.device), targets=batch.targets))


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_older_cards_get_fp16(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_precision(torch.device("cuda")) == precision


def test_an_fp16_overflow_halves_the_scale_and_skips_the_step():
    trainer = make_trainer(tiny_network(), example("decoder", 9), "cpu", "fp16")
    trainer.step(1, 0.0)  # gives the optimizers momentum, which a skipped step must not use
    before = {name: weight.clone() for name, weight in trainer.weights.items()}
    trainer.scaler.scale = 2.0**40
    trainer.step(2, 0.0)
    assert trainer.scaler.scale == 2.0**39
    assert all(weight.equal(before[name]) for name, weight in trainer.weights.items())


@pytest.mark.slow
def test_compiled_blocks_keep_one_graph_and_fused_attention_as_windows_change(monkeypatch):
    graphs, compile = [], torch.compile

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    torch.compiler.reset()  # the compiler remembers which sizes changed in earlier tests
    # With `fullgraph`, a break in the graph is an error.
    monkeypatch.setattr(torch, "compile", lambda f: compile(f, backend=record, fullgraph=True))
    trainer = make_trainer(tiny_network(layers=1, context=64), None, "cpu", "float32", compile=True)
    for step, window in enumerate((9, 30, 17), start=1):
        trainer.objective.only = example("decoder", window)
        trainer.step(step, 0.0)
    assert len(graphs) == 2  # one for the first shape, and one for any
    assert all("scaled_dot_product_attention" in graph for graph in graphs)


def test_a_gpu_gets_a_larger_model_and_batch():
    material, sizes = DataSize("decoder", 16_384, 10**9), []
    for device, speed in (("cpu", 2e11), ("cuda", 2e14)):
        budget = Budget(600, None, device, speed, threads=4)
        config = choose_model(material, budget, Settings())
        sizes.append(
            (config.width, choose_recipe(material, config, budget, Settings()).batch_tokens)
        )
    assert sizes[1][0] >= 2 * sizes[0][0] and sizes[1][1] >= 4 * sizes[0][1]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--precision", "fp16"),
        ("--compile",),
        ("--checkpoint-activations",),
        ("--objective", "masked"),
    ],
)
def test_a_real_gpu_trains_resumes_and_agrees_with_the_cpu(tfm, tmp_path, flags):
    text, run = write_text(tmp_path, 2000), tmp_path / "run"
    started = tfm(
        "train", text, "-o", run, "--steps", 100, "--stop-after", 50, "--device", "cuda", *flags
    )
    assert started.code == 0 and tfm("train", "--resume", run, "--device", "cuda").code == 0
    gpu, cpu = (
        json.loads(tfm("evaluate", run, text, "--json", "--device", d).out) for d in ("cuda", "cpu")
    )
    assert gpu["bits_per_byte"] == pytest.approx(cpu["bits_per_byte"], rel=0.01)
    assert gpu["bits_per_byte"] < 0.8


@pytest.mark.gpu
@needs_gpu
def test_a_real_gpu_learns_pairs(tfm, tmp_path):
    pairs = write_pairs(tmp_path, 5000)
    done = tfm(
        "train",
        "--pairs",
        pairs,
        "-o",
        tmp_path / "run",
        "--steps",
        400,
        "--device",
        "cuda",
        "--json",
    )
    assert json.loads(done.out)["translation"]["exact"] > 0.9
