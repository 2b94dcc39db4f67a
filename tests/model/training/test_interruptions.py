"""Pauses, signals, half precision, and the state of the program that calls `train`."""

import json
import signal
import time

import psutil
import pytest
import torch

from tests.support.training import TINY_TEXT, same_files, spawn, wait_for, weights, write_text
from tfm.model import api
from tfm.model.config import ModelConfig
from tfm.model.training import execution
from tfm.model.training.checkpoint import read_state
from tfm.model.training.clock import Stopwatch
from tfm.model.training.distributed import ProcessGroup
from tfm.model.training.events import Validated
from tfm.model.training.loss import Loss
from tfm.model.training.recipe import choose_recipe
from tfm.model.training.scaling import Budget, DataSize
from tfm.model.training.settings import Settings

SMALL = {"width": 16, "layers": 1, "context": 16, "batch_tokens": 64, "device": "cpu"}


def test_a_gap_is_a_pause_only_if_the_process_did_no_work(monkeypatch):
    now = {"wall": 0.0, "cpu": 0.0}
    monkeypatch.setattr(time, "monotonic", lambda: now["wall"])
    monkeypatch.setattr(time, "process_time", lambda: now["cpu"])
    stopwatch, readings = Stopwatch(), []
    for wall, cpu in [(0.25, 0), (5, 5), (3600, 0.25)]:  # waiting, one long call, a night's sleep
        now["wall"], now["cpu"] = now["wall"] + wall, now["cpu"] + cpu
        readings.append(stopwatch.read())
    assert readings == [0.25, 5.25, 5.5]


@pytest.mark.posix
@pytest.mark.slow
def test_ctrl_z_does_not_eat_the_budget(text, run):
    began = time.monotonic()
    process = spawn("train", text, "-o", run, "--time", "1h", "--eval-every", 5, *TINY_TEXT)
    try:
        wait_for(run / "checkpoint.safetensors", process)
        psutil.Process(process.pid).suspend()
        time.sleep(4)
        psutil.Process(process.pid).resume()
        process.terminate()
        process.communicate(timeout=60)
    finally:
        process.kill()
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    after_waking = time.time() - (run / "metrics.jsonl").stat().st_mtime
    assert last["seconds"] < time.monotonic() - after_waking - began - 3.5


@pytest.mark.parametrize("step", [2, 6], ids=["midway", "during the last save"])
def test_sigterm_saves_and_then_reaches_the_programs_own_handler(text, run, step):
    saved_steps = []

    def terminate(event):
        if isinstance(event, Validated) and event.step == step:
            signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, lambda *_: saved_steps.append(read_state(run).step))
    try:
        api.train(text, run, steps=6, eval_every=2, on_event=terminate, **SMALL)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert saved_steps == [min(step + 1, 6)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_where_gradients_are_off(tmp_path, text, run, mode):
    api.train(text, tmp_path / "plain", steps=3, **SMALL)
    with mode():
        api.train(text, run, steps=3, **SMALL)
        assert not torch.is_grad_enabled()
    assert same_files(run, tmp_path / "plain")


def test_fp16_starts_from_its_own_loss_scale_after_a_float32_run(text, run):
    api.train(text, run, steps=9, stop_after=2, precision="float32", **SMALL)
    api.resume(run, stop_after=3, precision="fp16")
    first = weights(run)["loss_scale"].item()
    api.resume(run, stop_after=4, precision="fp16")
    assert first == pytest.approx(1024 * 2**0.001)
    assert weights(run)["loss_scale"].item() == pytest.approx(first * 2**0.001)


@pytest.mark.parametrize("overflowing", [range(2, 4), range(2, 99)], ids=["twice", "always"])
def test_fp16_overflows_end_a_run_only_if_they_never_stop(tfm, monkeypatch, text, run, overflowing):
    forward, steps = Loss.forward, iter(range(99))

    def overflow(self, *arguments, **options):
        result = forward(self, *arguments, **options)
        overflows = self.training and next(steps) in overflowing
        return (result[0] * torch.inf, {}) if overflows else result

    monkeypatch.setattr(Loss, "forward", overflow)
    done = tfm("train", text, "-o", run, "--steps", 24, "--precision", "fp16", *TINY_TEXT)
    assert done.code == (len(overflowing) > 2) == ("--precision float32" in done.err)
    assert all(weight.isfinite().all() for weight in weights(run, "model").values())


def test_tf32_is_set_so_that_the_compiler_can_read_it():
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    with execution.torch_set_up(1, torch.device("cuda")):
        assert matmul.allow_tf32 and matmul.fp32_precision == "tf32"  # the first could raise
    assert matmul.fp32_precision == before and not matmul.allow_tf32


def test_a_model_that_fits_a_gpu_must_also_fit_main_memory(monkeypatch):
    config, settings = ModelConfig(32_768, 1024, 2048, 16, 16), Settings()
    recipe = choose_recipe(DataSize("decoder", 32_768, 10**9), config, Budget(None, 10), settings)
    monkeypatch.setattr(execution, "free_memory", lambda device: 80e9)
    monkeypatch.setattr(execution, "free_host_memory", lambda: 4e9)
    with pytest.raises(api.TfmError, match=r"main memory .* 4\.0 GB are free"):
        execution.plan_execution(
            config, recipe, settings, ProcessGroup(torch.device("cuda")), print
        )


def test_learned_positions_say_that_they_get_no_short_windows(tfm, tmp_path, run):
    flags = (write_text(tmp_path, 400), "--steps", 1, "--positions", "learned", "--force")
    assert "both runs --short-context 128" in tfm("train", *flags, "-o", run).err
    assert "both runs" not in tfm("train", *flags, "-o", run, "--short-context", 128).err
