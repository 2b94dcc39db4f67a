"""Mishaps in training, each through the command line."""

import json
import os
import re
import signal

import numpy as np
import pytest
import torch
from filelock import FileLock

from tests.model.training.test_devices import make_trainer
from tests.support import kills
from tests.support.models import tiny_network
from tests.support.training import (
    TINY,
    TINY_TEXT,
    config,
    same_files,
    sentences,
    spawn,
    wait_for,
    weights,
    write_pairs,
    write_text,
)
from tfm.model.data.pairs import TokenPairs
from tfm.model.storage.tokens import read_tokens, write_tokens
from tfm.model.training.checkpoint import read_state
from tfm.model.training.distributed import ProcessGroup


def test_text_shorter_than_the_context(tfm, tmp_path, run):
    done = tfm("train", write_text(tmp_path, 12), "-o", run, "--steps", 2, "--context", 512)
    assert done.code == 0 and "shorter windows" in done.err


@pytest.mark.parametrize("short", ["both", "validation"])
def test_text_too_short_is_refused_with_both_counts(tfm, tmp_path, text, run, short):
    (tmp_path / "tiny.txt").write_text("Hello there." if short == "both" else "T")
    data = [tmp_path / "tiny.txt"] if short == "both" else [text, "--valid", tmp_path / "tiny.txt"]
    done = tfm("train", *data, "-o", run, "--steps", 2)
    assert done.code == 1 and re.search(r"[\d,]+ tokens to train on and \d+ to validate", done.err)
    assert not run.exists()


@pytest.mark.parametrize(
    "kind",
    [
        ("--split-tokens", 0.3),
        ("--precision", "float32", "--optimizer", "adamw", "--positions", "learned"),
        ("--objective", "masked"),
        ("--pairs",),
        ("--checkpoint-activations",),
        ("--lora", 2),
    ],
    ids=lambda kind: " ".join(map(str, kind)),
)
def test_20_steps_equal_7_and_13_resumed(tfm, tmp_path, text, kind):
    data = (text, *TINY_TEXT, *kind)
    if "--pairs" in kind:
        data = ("--pairs", write_pairs(tmp_path), *TINY)
    elif "--lora" in kind:
        assert tfm("train", text, "-o", tmp_path / "base", "--steps", 3, *TINY_TEXT).code == 0
        data = (text, "--from", tmp_path / "base", "--batch-tokens", 256, *kind)
    flags = (*data, "--steps", 20, "--dropout", 0.1, "--accumulate", 2, "--average", 0.9)
    whole, split = tmp_path / "whole", tmp_path / "split"
    assert tfm("train", *flags, "-o", whole).code == 0
    assert "--resume" in tfm("train", *flags, "-o", split, "--stop-after", 7).out
    assert read_state(split).step == 7 and not same_files(whole, split)
    assert tfm("train", "--resume", split).code == 0
    assert same_files(whole, split)
    assert read_state(whole).tokens > config(whole)["training"]["data"]["train_tokens"]  # an epoch


def test_evaluation_draws_no_training_randomness(tfm, tmp_path, text):
    for every in (1, 100):
        flags = ("--steps", 8, "--dropout", 0.2, "--average", 0.9, "--eval-every", every)
        assert tfm("train", text, "-o", tmp_path / str(every), *flags, *TINY_TEXT).code == 0
    assert same_files(tmp_path / "1", tmp_path / "100", ["checkpoint"])


def test_corpus_edited_before_resuming(tfm, tmp_path, text, run):
    assert tfm("train", text, "-o", tmp_path / "whole", "--steps", 6, *TINY_TEXT).code == 0
    tfm("train", text, "-o", run, "--steps", 6, "--stop-after", 2, *TINY_TEXT)
    assert "changed" not in tfm("train", "--resume", run, "--stop-after", 4).err
    text.write_text(sentences(seed=1))
    done = tfm("train", "--resume", run)
    assert "book.txt has changed" in done.err and "--from" in done.err
    assert same_files(run, tmp_path / "whole")


def test_token_files_edited_before_resuming(tfm, text, run):
    tfm("train", text, "-o", run, "--steps", 6, "--stop-after", 2, *TINY_TEXT)
    write_tokens(run, "train", [np.array(read_tokens(run, "train")[::-1])], 300)
    done = tfm("train", "--resume", run)
    assert done.code == 1 and "have changed" in done.err


@pytest.mark.posix
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.slow
def test_ctrl_c_and_sigterm_save_and_the_run_is_usable_meanwhile(tfm, text, run, number, code):
    flags = ("--steps", 10**6, "--eval-every", 3, *TINY_TEXT)
    process = spawn("train", text, "-o", run, *flags)
    try:
        wait_for(run / "checkpoint.safetensors", process)
        for name in (run, f"{run}@last") * 3:
            assert tfm("generate", name, "The", "--max-tokens", 3).code == 0
        assert "Another tfm is training" in tfm("train", "--resume", run).err
        process.send_signal(number)
        out, err = process.communicate(timeout=60)
    finally:
        process.kill()
    step = read_state(run).step
    assert process.returncode == code and "Traceback" not in err
    assert f"{step:,} steps" in out and "--resume" in out
    assert tfm("train", "--resume", run, "--stop-after", step + 1).code == 0
    assert read_state(run).step == step + 1


@pytest.mark.slow
def test_sigkill_at_random_moments(tfm, tmp_path, text):
    def recover(*arguments):
        done = tfm(*arguments)
        return done.code, done.err

    seconds = kills.train_whole(text, tmp_path / "whole")
    for seed in range(4):
        outcome = kills.survives_kill(
            text, tmp_path / str(seed), tmp_path / "whole", seconds, seed, recover
        )
        assert outcome[1], outcome


@pytest.mark.slow
def test_full_disk(tfm, tfm_process, tmp_path, text, run):
    resource = pytest.importorskip("resource")
    flags = (text, "--steps", 12, "--eval-every", 4, *TINY_TEXT)
    tfm("train", *flags, "-o", tmp_path / "whole")
    tfm("train", *flags, "-o", run, "--stop-after", 4)
    room = (run / "checkpoint.safetensors").stat().st_size // 2

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    done = tfm_process("train", "--resume", run, preexec_fn=small_disk)
    assert done.code == 1 and "disk is full" in done.err and "Traceback" not in done.err
    assert read_state(run).step == 4
    assert tfm("train", "--resume", run).code == 0 and same_files(run, tmp_path / "whole")


def test_used_output_folder(tfm, tmp_path, text, run):
    flags = ("--steps", 2, *TINY_TEXT)
    tfm("train", text, "-o", run, *flags)
    (run / "notes.txt").write_text("mine")
    before = (run / "model.safetensors").read_bytes()
    for folder in (run, tmp_path):
        done = tfm("train", text, "-o", folder, "--seed", 1, *flags)
        assert done.code == 1 and "--force" in done.err
    (tmp_path / "short.txt").write_text("Hi")
    assert tfm("train", tmp_path / "short.txt", "-o", run, "--force", *flags).code == 1
    assert (run / "model.safetensors").read_bytes() == before
    assert tfm("train", text, "-o", run, "--force", "--seed", 1, *flags).code == 0
    assert (run / "model.safetensors").read_bytes() != before and (run / "notes.txt").exists()


def test_two_trainings_into_one_folder(tfm, text, run):
    run.mkdir()
    with FileLock(run / ".lock"):
        done = tfm("train", text, "-o", run, "--force", "--steps", 2)
    assert done.code == 1 and "Another tfm is training" in done.err


def test_loss_becomes_nan(tfm, text, run):
    flags = ("--lr", 1e4, "--weight-decay", 1, "--steps", 200, "--eval-every", 1, *TINY_TEXT)
    done = tfm("train", text, "-o", run, *flags)
    step = int(re.search(r"NaN at step (\d+)", done.err)[1])
    assert done.code == 1 and "--lr" in done.err and read_state(run).step == step - 1
    assert all(weight.isfinite().all() for weight in weights(run, "model").values())
    assert "NaN at step" in tfm("train", text, "-o", run, "--force", "--lr", 1e30, *flags[2:]).err


@pytest.mark.parametrize("layout", [{}, {"norm": "layer"}], ids=["fast", "plain"])
def test_targets_of_2_and_50_tokens_weigh_the_same_in_any_split(layout):
    pairs = TokenPairs(np.array([5, 0, 6, 0, 7, 8, 0, *range(1, 50), 0]), 0, 0)
    batch, found = next(pairs.in_order(1000)), []
    for passes, ranks in ((1, 1), (2, 1), (1, 2)):
        network = tiny_network(architecture="encoder-decoder", context=64, **layout)
        total = 0
        for rank in range(ranks):  # as DDP would: each rank does its part, and they are averaged
            trainer = make_trainer(network, batch, "cpu", "float32", lr=0, embedding_lr=0, clip=0)
            object.__setattr__(trainer.execution, "accumulate", passes)
            trainer.group = ProcessGroup(torch.device("cpu"), rank, ranks)
            trainer.step(1, 0.0)
            total += torch.cat([weight.grad.flatten() for weight in network.parameters()])
        found.append(total / ranks)
    assert batch.count == 52
    assert all(torch.allclose(gradient, found[0], atol=1e-6) for gradient in found)


@pytest.mark.slow
def test_little_text_for_a_long_time(tfm, tmp_path, run):
    letters = np.random.default_rng(0).choice(list("abcdefgh "), 1500)
    (tmp_path / "noise.txt").write_text("".join(letters))
    flags = (
        "--steps",
        120,
        "--eval-every",
        10,
        "--batch-tokens",
        512,
        "--width",
        64,
        "--dropout",
        0,
    )
    done = tfm(
        "train", tmp_path / "noise.txt", "-o", run, "--split-tokens", 0, "--weight-decay", 0, *flags
    )
    assert "Overfitted" in done.out and read_state(run).best_step < 120
    valid = [
        json.loads(row)
        for row in (run / "metrics.jsonl").read_text().splitlines()
        if "valid" in row
    ]
    assert read_state(run).best_step == min(valid, key=lambda row: row["valid_loss"])["step"]
    name = "embedding.tokens.weight"
    assert not weights(run, "model")[name].equal(weights(run)[f"model/{name}"])


def test_model_too_large_names_a_setting_that_fits(tfm, text, run):
    done = tfm("train", text, "-o", run, "--width", 16384, "--layers", 200, "--steps", 1)
    assert done.code == 1 and "GB" in done.err and "This fits: --width" in done.err
    assert not run.exists()


def test_batch_too_large_is_split(tfm, monkeypatch, text, run):
    monkeypatch.setattr("tfm.model.training.execution.free_memory", lambda device: 1_500_000)
    done = tfm("train", text, "-o", run, "--steps", 1, *TINY_TEXT)
    assert done.code == 0 and "passes, to fit" in done.err
    assert config(run)["training"]["execution"]["accumulate"] > 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_cuda_without_a_gpu(tfm, text, run):
    done = tfm("train", text, "-o", run, "--device", "cuda")
    assert done.code == 1 and "--device cpu" in done.err and not run.exists()


@pytest.mark.slow
def test_compiling_without_a_compiler(tfm_process, tmp_path, text, run):
    env = {"CXX": os.devnull, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    done = tfm_process("train", text, "-o", run, "--steps", 2, "--compile", *TINY_TEXT, env=env)
    assert done.code == 0 and done.err.count("goes on without it") == 1


@pytest.mark.slow
def test_compiled_weights_load_plainly(tfm, monkeypatch, tmp_path, text, run):
    real = torch.compile  # tracing is real; only the slow step of making machine code is left out
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend="aot_eager"))
    flags = (text, "--steps", 3, "--precision", "float32", "--optimizer", "adamw", *TINY_TEXT)
    assert "compiled" in tfm("train", *flags, "-o", run, "--compile").err
    tfm("train", *flags, "-o", tmp_path / "plain")
    compiled, plain = weights(run, "model"), weights(tmp_path / "plain", "model")
    assert all(torch.allclose(compiled[name], plain[name], atol=1e-3) for name in plain)
    assert tfm("generate", run, "The", "--max-tokens", 2).code == 0


def test_more_than_65535_ids(tmp_path):
    write_tokens(tmp_path, "train", [np.array([65_535, 65_536, 151_000])], 151_936)
    assert read_tokens(tmp_path, "train").tolist() == [65_535, 65_536, 151_000]
