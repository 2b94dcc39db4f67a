import dataclasses
import json
import math
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from tests.support.pretrained import GPT2, pretrained_folder
from tests.support.training import (
    TINY,
    TINY_TEXT,
    config,
    same_files,
    sentences,
    weights,
    write_pairs,
    write_text,
)
from tfm.model import api
from tfm.model.training.checkpoint import read_state
from tfm.model.training.settings import parse_duration


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path, 400)


def test_text_alone_trains_a_model_that_learns_its_grammar(tfm, text, run):
    done = tfm("train", text, "-o", run, "--steps", 60, "--batch-tokens", 512)
    assert done.code == 0 and done.err.startswith("Plan") and "tokens/s" in done.err
    assert (
        "bits per byte" in done.out and f"tfm generate {run}" in done.out and "\x1b" not in done.err
    )
    # A sentence holds log2(5 · 4 · 5) bits in about 27 bytes, so the best possible is 0.25.
    assert (
        0.22
        < json.loads(tfm("evaluate", run, "-", "--json", stdin=sentences(seed=9)).out)[
            "bits_per_byte"
        ]
        < 0.36
    )
    line = tfm("generate", run, "The dog", "--max-tokens", 9, "--temperature", 0).out.splitlines()[
        0
    ]
    assert line + "\n" in sentences(2000)


def test_bits_per_byte_is_the_summed_loss_over_the_bytes(tfm, tmp_path, text, run):
    sample = "The dog sees the café. " * 5
    (tmp_path / "valid.txt").write_text(sample)
    flags = ("--valid", tmp_path / "valid.txt", "--steps", 5, "--precision", "float32", "--json")
    reported = json.loads(tfm("train", text, "-o", run, *flags, *TINY_TEXT).out)
    model = api.load(run, "cpu")
    ids = torch.tensor([model.tokenizer.specials.bos, *model.tokenizer.encode(sample)])
    windows = zip(ids[:-1].split(16), ids[1:].split(16), strict=True)
    nats = sum(
        F.cross_entropy(model.network(x[None])[0], y, reduction="sum").item() for x, y in windows
    )
    scores = json.loads(tfm("evaluate", run, tmp_path / "valid.txt", "--json").out)
    assert (scores["bytes"], scores["tokens"]) == (120, len(ids) - 1)
    assert scores["bits_per_byte"] == pytest.approx(nats / math.log(2) / 120, rel=1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(nats / scores["tokens"]), rel=1e-4)
    assert reported["bits_per_byte"] == pytest.approx(scores["bits_per_byte"], rel=1e-4)


def test_surprise_marks_the_unexpected_word(tfm, text, run):
    tfm("train", text, "-o", run, "--steps", 40, "--batch-tokens", 512)
    shown = tfm(
        "evaluate", run, "-", "--surprise", stdin="The dog sees the cat.\nThe man sees the é."
    ).out
    assert "\nThe man sees the" in shown and "é{" in shown


def test_flags_beat_toml_which_beats_the_preset_and_all_is_recorded(tfm, tmp_path, run):
    settings = tmp_path / "settings.toml"
    settings.write_text('time = "1h"\n[Model]\nWidth = 32\nff-width = 48\nlayers = 2\n')
    flags = ("--preset", "paper-tiny", "--config", settings, "--layers", 1, "--steps", 2)
    assert tfm("train", "--pairs", write_pairs(tmp_path), "-o", run, *flags).code == 0
    model, recipe = config(run)["model"], config(run)["training"]["recipe"]
    assert [model[key] for key in ("layers", "width", "ff_width", "norm_position")] == [
        1,
        32,
        48,
        "post",
    ]
    assert (recipe["steps"], recipe["seconds"], recipe["schedule"]) == (2, None, "inverse-root")
    assert recipe["lr"] == pytest.approx((32 * recipe["warmup"]) ** -0.5)


@pytest.mark.parametrize(
    ("toml", "named"),
    [
        ("layer = 2", "Did you mean 'layers'?"),
        ('layers = "two"', "whole number"),
        ("lr = nan", "--lr must be"),
        ("layers = 2\n[model]\nlayers = 3", "twice"),
        ("time = 10m", "not valid TOML"),
        ("x = " + "[" * 100_000, "not valid TOML"),
    ],
    ids=range(6),
)
def test_bad_toml_is_named(tfm, tmp_path, text, run, toml, named):
    (tmp_path / "bad.toml").write_text(toml)
    done = tfm("train", text, "-o", run, "--config", tmp_path / "bad.toml")
    assert done.code == 2 and named in done.err and "bad.toml" in done.err


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--time", "soon"), "90s"),
        (("--time", "1m", "--steps", 5), "only one"),
        (("--steps", 0), "at least 1"),
        (("--time", "1h30"), "1h30m"),
        (("--valid", ""), "empty"),
        (("--dropout", 1), "below 1"),
        (("--positions", "rotery"), "Did you mean 'rotary'?"),
        (("--schedule", "polynomial"), "Choose from"),  # no name is near enough to suggest
        (("--vocab-size", 100), "257"),
        (("--width", 30, "--heads", 4), "multiple of heads"),
        (("--lora", 4), "--from"),
        (("--from", "x", "--width", 8), "--width"),
        (("--preset", "paper-base"), "for pairs"),
        (("--source", "x"), "--target"),
        (("--device", "tpu"), "cuda:N"),
        (("--objective", "maksed"), "Did you mean 'masked'?"),
        (("--objective", "pairs"), "--pairs FILE"),
        (("--objective", "masked", "--reward", "exact"), "no --reward"),
    ],
)
def test_wrong_usage_leaves_nothing_behind(tfm, text, run, flags, named):
    done = tfm("train", text, "-o", run, *flags)
    assert done.code == 2 and named in done.err and not run.exists()


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("2.5 min", 150), ("7", 7)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.slow
def test_the_budget_starts_before_torch_is_imported(text, run):
    program = (
        "import sys; from tfm.model.training import clock; from tfm.cli.app import main\n"
        "clock.Stopwatch.__init__ = lambda self: sys.exit(f'torch: {\"torch\" in sys.modules}')\n"
        "main()"
    )
    command = [sys.executable, "-c", program, "train", text, "-o", run]
    assert "torch: False" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_timed_run_ends_and_can_be_given_more(tfm, text, run):
    first = json.loads(tfm("train", text, "-o", run, "--time", "1s", "--json").out)
    assert first["complete"] and "has finished" in tfm("train", "--resume", run).err
    assert "keeps its settings" in tfm("train", "--resume", run, "--lr", 1).err
    assert "--no-sampled-softmax" in tfm("train", "--resume", run, "--no-sampled-softmax").err
    more = json.loads(tfm("train", "--resume", run, "--steps", first["step"] + 3, "--json").out)
    assert more["step"] == first["step"] + 3
    assert (
        json.loads(tfm("train", "--resume", run, "--time", "1s", "--json").out)["step"]
        > more["step"]
    )


def test_a_budget_that_starting_uses_up_is_named(tfm, text, run):
    done = tfm("train", text, "-o", run, "--time", "0.1s", "--json")
    assert json.loads(done.out)["step"] == 1 and "all of --time" in done.err
    assert "all of --time" not in tfm("train", "--resume", run, "--steps", 2).err


def test_recomputing_activations_changes_no_weight(tfm, tmp_path, text):
    flags = (text, "--steps", 3, "--dropout", 0.1, "--norm", "layer", "--threads", 1, *TINY_TEXT)
    tfm("train", *flags, "-o", tmp_path / "kept")
    assert (
        "recomputing"
        in tfm("train", *flags, "-o", tmp_path / "again", "--checkpoint-activations").err
    )
    assert same_files(tmp_path / "kept", tmp_path / "again")


@pytest.mark.slow
def test_an_encoder_learns_to_fill_blanks(tfm, text, run):
    flags = ("--objective", "masked", "--steps", 200, "--batch-tokens", 512, "--context", 16)
    assert tfm("train", text, "-o", run, *flags).code == 0
    assert (
        api.fill_blanks(api.load(run), "The dog sees [MASK] cat.").text == "The dog sees the cat."
    )


@pytest.mark.slow
def test_pairs_are_learned_and_scored_as_sacrebleu_does(tfm, tmp_path, run):
    import sacrebleu

    rows = [(line, line.upper()) for line in sentences(600).splitlines()]
    for name, side in zip(("src", "tgt"), zip(*rows, strict=True), strict=True):
        (tmp_path / name).write_text("\n".join(side) + "\n")
    data = ("--source", tmp_path / "src", "--target", tmp_path / "tgt")
    done = tfm("train", *data, "-o", run, "--steps", 50, "--batch-tokens", 512)
    assert "BLEU" in done.out and " -> " in done.err
    (tmp_path / "tgt").write_text("".join(t.replace("CAT", "KITTEN") + "\n" for _, t in rows))
    outputs = tfm("generate", run, "--input", tmp_path / "src").out.splitlines()
    references = [(tmp_path / "tgt").read_text().splitlines()]
    scores = json.loads(tfm("evaluate", run, *data, "--json").out)
    assert 50 < scores["bleu"] == sacrebleu.corpus_bleu(outputs, references).score < 100
    assert scores["chrf"] == sacrebleu.corpus_chrf(outputs, references).score
    assert "tok:13a" in scores["signature"]


@pytest.mark.parametrize("lora", [(), ("--lora", 4)], ids=["full", "lora"])
@pytest.mark.parametrize("base", ["own", pytest.param("gpt2", marks=pytest.mark.pretrained)])
def test_fine_tuning_lowers_the_validation_figure(tfm, tmp_path, text, run, base, lora):
    origin = pretrained_folder(GPT2) if base == "gpt2" else tmp_path / "base"
    if base == "own":
        tfm("train", text, "-o", origin, "--steps", 5, *TINY_TEXT)
    (tmp_path / "valid.txt").write_text(sentences(20, seed=5))
    flags = ("--valid", tmp_path / "valid.txt", "--steps", 4, "--batch-tokens", 64, "--context", 16)
    end = json.loads(
        tfm(
            "train", text, "--from", origin, "-o", run, "--json", "--eval-every", 4, *flags, *lora
        ).out
    )
    assert end["bits_per_byte"] < end["starting_bits_per_byte"]
    scores = json.loads(tfm("evaluate", run, tmp_path / "valid.txt", "--context", 16, "--json").out)
    assert scores["bits_per_byte"] == pytest.approx(end["bits_per_byte"], rel=1e-3)
    assert not any("lora" in name for name in weights(run, "model"))


def test_tensorboard_gets_the_validation_curve(tfm, text, run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = ("--steps", 4, "--eval-every", 2, "--tensorboard", "--json", *TINY_TEXT)
    end = json.loads(tfm("train", text, "-o", run, *flags).out)
    curve = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("bits_per_byte/valid")
    assert [point.step for point in curve] == [2, 4]
    assert curve[-1].value == pytest.approx(end["last_bits_per_byte"], rel=1e-4)


@pytest.mark.parametrize("columns", [40, 80])
def test_a_terminal_gets_the_live_chart(tfm, monkeypatch, text, run, columns):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    done = tfm(
        "train", text, "-o", run, "--steps", 6, "--eval-every", 2, *TINY_TEXT, columns=columns
    )
    assert done.code == 0 and "●" in done.err and "step 6" in done.err


@pytest.mark.parametrize("task", ["text", "dates"])
@pytest.mark.slow
def test_demo_runs_the_commands_that_it_shows(tfm, tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    done = tfm("demo", "--task", task, "--time", "2s")
    shown = [line.split()[2] for line in done.out.splitlines() if line.startswith("  $ tfm ")]
    assert done.code == 0 and {"train", "generate", "explain-attention"} < set(shown)
    assert (tmp_path / "demo-run" / "model.safetensors").exists()
    assert "--force" in tfm("demo", "-o", "demo-run").err


@pytest.mark.parametrize(("flag", "count"), [("heads", 3), ("heads", 5), ("kv_heads", 3)])
def test_sizes_that_tfm_chooses_fit_those_that_were_given(tfm, text, run, flag, count):
    assert (
        tfm("train", text, "-o", run, "--steps", 1, f"--{flag.replace('_', '-')}", count).code == 0
    )
    assert config(run)["model"][flag] == count


def test_a_rate_that_does_harm_is_not_called_overfitting(tfm, tmp_path, text, run):
    tfm("train", text, "-o", tmp_path / "base", "--steps", 20, *TINY_TEXT)
    done = tfm(
        "train",
        text,
        "-o",
        run,
        "--from",
        tmp_path / "base",
        "--lr",
        0.5,
        "--steps",
        2,
        "--batch-tokens",
        64,
    )
    assert "lower --lr" in done.out and "Overfitted" not in done.out and "only" not in done.err
    assert same_files(run, tmp_path / "base", ["model"])


def test_settling_at_the_floor_of_label_smoothing_is_not_called_harm(tfm, text, run):
    flags = ("--steps", 1, "--label-smoothing", 0.5, "--vocab-size", 257, "--context", 16, *TINY)
    end = json.loads(tfm("train", text, "-o", run, *flags, "--json").out)
    assert end["floor_bits_per_byte"] == pytest.approx(1)  # each byte is given half at the most
    events = []
    settings = {"steps": 1, "label_smoothing": 0.5, "vocab_size": 257, "width": 16}
    api.train(text, run, force=True, on_event=events.append, **settings)
    for last, worsened in ((1.0, False), (1.1, True)):
        overshot = {"metrics": {"bits_per_byte": 0.9}, "last": {"bits_per_byte": last}}
        assert dataclasses.replace(events[-1], **overshot).worsened == worsened


def test_more_time_for_a_nearly_finished_run_raises_the_rate_again(tfm, text, run):
    tfm("train", text, "-o", run, "--steps", 20, "--stop-after", 19, *TINY_TEXT)
    assert "already" in tfm("train", "--resume", run, "--stop-after", 19).err
    tfm("train", "--resume", run, "--time", "10h", "--stop-after", 20)
    assert read_state(run).progress < 0.01


def test_a_closed_terminal_does_not_stop_the_saving(tfm, monkeypatch, text, run):
    def hung_up(*arguments):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr("tfm.cli.views.training.progress_line", hung_up)
    tfm("train", text, "-o", run, "--steps", 9, "--stop-after", 2, *TINY_TEXT)
    assert read_state(run).step == 2


def test_a_run_inside_its_corpus_is_not_read_as_text(tfm, tmp_path, text):
    for name in ("first", "second"):
        assert tfm("train", tmp_path, "-o", tmp_path / name, "--steps", 2, *TINY_TEXT).code == 0
    assert same_files(tmp_path / "first", tmp_path / "second")
