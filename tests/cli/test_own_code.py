"""`--with`, edits to the model's files, and a run's record of both."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.models import tiny_network
from tests.support.pretrained import GPT2, pretrained_folder, reference_model
from tests.support.training import TINY_TEXT, weights, write_text
from tfm.model import attention
from tfm.model.exercises import running
from tfm.model.exercises.using import using
from tfm.model.storage import code

TESTS = Path(__file__).parent.parent
FIXTURE = TESTS / "fixtures" / "code-v1"
EVERY_FUNCTION = TESTS / "model" / "exercises" / "with_libraries.py"
RIGHT = """
def attention(q, k, v, allowed):
    scores = q @ k.transpose(-2, -1) / q.size(-1) ** 0.5
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -1e9)
    return scores.softmax(-1) @ v
"""
LEAKY = RIGHT.replace("allowed is not None", "False")
TRAIN = ("train", "book.txt", *TINY_TEXT, "--steps", 4, "--threads", 1, "--precision", "float32")
TEXT = "The dog sees the cat."


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path)
    Path("right.py").write_text(RIGHT)
    Path("leaky.py").write_text(LEAKY)


@pytest.fixture
def ok(tfm):
    def run(*arguments):
        done = tfm(*arguments)
        assert done.code == 0, done.err
        done.err = " ".join(done.err.split())
        return done

    return run


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Change the text of one of the model's files, in a copy that the record then reads."""
    (folder := tmp_path / "edited-model").mkdir()
    for name in code.checksums():
        shutil.copy(code.MODEL_FOLDER / name, folder)
    monkeypatch.setattr(code, "MODEL_FOLDER", folder)

    def apply(name, old, new):
        text = (folder / name).read_text(encoding="utf-8")
        assert old in text
        (folder / name).write_text(text.replace(old, new), encoding="utf-8")
        return text.replace(old, new)

    return apply


def test_the_checksums_are_those_of_the_models_files():
    assert not code.edited_files(), "run: python -m tfm.model.storage.code"


def test_all_the_right_functions_train_what_tfms_own_train(ok):
    ok(*TRAIN, "-o", "plain", "--norm", "layer")
    done = ok(*TRAIN, "-o", "mine", "--norm", "layer", "--with", EVERY_FUNCTION)
    assert "all 22" in done.err and "differs" not in done.err
    torch.testing.assert_close(
        *(weights(Path(run), "model") for run in ("mine", "plain")), atol=2e-3, rtol=0
    )
    assert (
        not Path("plain/code").exists()
        and "with_libraries.py" in code.read_code(Path("mine")).files
    )
    ok("generate", "mine", TEXT, "--max-tokens", 2)  # it computes the same, so it opens as it is


def test_wrong_code_runs_after_a_warning_and_its_run_needs_it(ok, tfm):
    done = ok(*TRAIN, "-o", "run", "--with", "leaky.py", "--stop-after", 2)
    assert "your attention" in done.err and "The mask has no effect" in done.err
    assert Path("run/code/leaky.py").read_text() == LEAKY
    assert "its own attention" in ok("info", "run").out
    Path("leaky.py").unlink()
    Path("run").rename("moved")
    for command in (
        ("train", "--resume", "moved"),
        ("generate", "moved", TEXT, "--max-tokens", 2),
        ("evaluate", "moved", "book.txt"),
        ("explain-attention", "moved", TEXT),
        ("explain-prediction", "moved", TEXT),
    ):
        refused = tfm(*command)
        assert refused.code == 1 and "--with moved" in refused.err, command
        assert "Using your attention" in ok(*command, "--with", "moved/code").err
    assert tfm("generate", "moved", TEXT, "--with", "right.py").code == 1
    assert tfm("export", "moved", "-o", "hf").code == 1


def test_another_optimizer_matters_for_resuming_only(ok, tfm):
    Path("sgd.py").write_text(
        "def adamw_step(weight, gradient, mean, power, step, rate, *rest):\n"
        "    return weight - rate * gradient, mean, power\n"
    )
    ok(*TRAIN, "-o", "run", "--with", "sgd.py", "--stop-after", 2)
    ok("generate", "run", TEXT, "--max-tokens", 2)
    assert "adamw_step" in tfm("train", "--resume", "run").err
    ok("train", "--resume", "run", "--with", "run/code")


def test_a_comparison_names_the_code_as_a_difference(ok):
    ok(*TRAIN, "-o", "plain")
    ok(*TRAIN, "-o", "leaky", "--with", "leaky.py")
    shown = " ".join(ok("info", "plain", "leaky").out.split())
    assert "its own attention" in shown and "chance" not in shown


def test_an_edit_is_recorded_and_a_comment_is_no_edit(ok, tfm, edit, monkeypatch):
    edit("attention.py", "# (…, queries, d)", "# my note\n\n")
    assert not code.edited_files()
    names = {}
    exec(edit("attention.py", "math.sqrt(q.size(-1))", "1"), names)
    with monkeypatch.context() as patch:
        patch.setattr(attention, "attention", names["attention"])
        ok(*TRAIN, "-o", "run")
        ok("generate", "run", TEXT, "--max-tokens", 2)
    assert "edits to model/attention.py" in " ".join(ok("info", "run").out.split())
    edit("attention.py", "scores / 1", "scores / math.sqrt(q.size(-1))")
    assert "--with run" in tfm("generate", "run", TEXT).err
    ok("generate", "run", TEXT, "--max-tokens", 2, "--with", "run/code")


def test_a_run_of_a_releases_own_code_opens_whatever_the_code_is_now(ok, edit):
    edit("layers.py", "x + sublayer", "x - sublayer")
    run = TESTS / "fixtures" / "run-v1" / "text"
    ok("generate", run, "The", "--max-tokens", 2, "--with", "leaky.py")


def test_a_stored_record_is_understood_and_its_copy_is_never_run(ok, tfm):
    shutil.copytree(FIXTURE, "run")
    Path("run/code/leaky.py").write_text("open('was-run', 'w').close()\n" + LEAKY)
    assert "its own attention" in ok("info", "run").out
    assert "--with run" in tfm("generate", "run", TEXT).err and not Path("was-run").exists()
    # The same idea in other words, so the stored numbers decide and not the checksum.
    Path("same.py").write_text(RIGHT.replace("    if", "    allowed = None\n    if"))
    ok("generate", "run", TEXT, "--max-tokens", 2, "--with", "same.py")


@pytest.mark.parametrize(
    ("change", "words"),
    [({"version": 99}, "Upgrade"), ({"network": ["x"]}, "damaged"), ({"files": 3}, "damaged")],
)
def test_a_record_that_cannot_be_read_is_refused(tfm, change, words):
    record = Path(shutil.copytree(FIXTURE, "run"), code.RECORD)
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    done = tfm("generate", "run", TEXT)
    assert done.code == 1 and words in done.err


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("while True: pass", "endless"),
        ("return x +", "line 2"),
        ("return x / y", "line 2"),
        ("return x.sum(-1)", "tfm learn mine.py"),
        ("raise NotImplementedError", "written yet"),
    ],
)
def test_code_that_cannot_run_gets_one_message(tfm, monkeypatch, body, words):
    monkeypatch.setattr(running, "MOST_SECONDS", 0.02)
    Path("mine.py").write_text(f"def softmax(x):\n    {body}\n")
    done = tfm("generate", TESTS / "fixtures" / "run-v1" / "text", "The", "--with", "mine.py")
    assert done.code == 1 and words in done.err.partition("Error:")[2]


def test_the_right_functions_compute_every_kind_of_network():
    ids, is_token = torch.arange(12).view(2, 6), torch.arange(6) >= torch.tensor([[0], [2]])
    kinds = [
        {"positions": "learned", "norm": "layer", "bias": True, "parallel_blocks": True},
        {"positions": "rotary", "kv_heads": 2, "gated": True, "qk_norm": True},
        {"architecture": "encoder", "positions": "sinusoidal", "norm_position": "post"},
        {"architecture": "encoder-decoder", "positions": "relative", "scale_scores": False},
    ]

    def logits(network):
        memory = network.encode(ids, is_token) if network.config.encoder_layers else None
        return network(ids, is_token, memory=memory)[is_token]

    networks = [tiny_network(**settings) for settings in kinds]
    expected = [logits(network) for network in networks]
    with using(EVERY_FUNCTION):
        found = [logits(network) for network in networks]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def maps(network, ids):
    seen = []
    logits = network(ids, hooks={"decoder.1.attention.weights": seen.append})
    return seen[0], logits


def test_the_maps_are_those_of_the_learners_attention(monkeypatch):
    network, ids = tiny_network(), torch.arange(11)[None]
    usual = maps(network, ids)
    with using("right.py"):
        torch.testing.assert_close(maps(network, ids), usual)
    with using("leaky.py"):
        leaked, logits = maps(network, ids)
        torch.testing.assert_close(logits, network(ids))
    assert leaked.triu(1).sum() > 1 and usual[0].triu(1).sum() == 0
    exec(RIGHT, pasted := {})  # over the model's own function
    monkeypatch.setattr(attention, "attention", pasted["attention"])
    torch.testing.assert_close(maps(network, ids), usual)


@pytest.mark.slow
@pytest.mark.pretrained
def test_a_right_attention_writes_gpt2s_own_text_and_is_called_for_every_token(ok):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer
    prompt, count = "The meaning of life is", 12
    ids = tokenizer.from_pretrained(pretrained_folder(GPT2))(prompt, return_tensors="pt").input_ids
    expected = reference_model(GPT2).generate(ids, max_new_tokens=count, do_sample=False)
    counting = "    if q.size(-1) == 64: print('called', file=sys.stderr)\n    scores ="
    Path("mine.py").write_text("import sys" + RIGHT.replace("    scores =", counting, 1))
    flags = ("--temperature", 0, "--max-tokens", count, "--json", "--with", "mine.py")
    done = ok("generate", GPT2, prompt, *flags)
    assert json.loads(done.out)["ids"] == expected[0, ids.size(1) :].tolist()
    assert done.err.count("called") >= 12 * count  # it has 12 layers
