"""A classifier, from a table to its export. scikit-learn and transformers are the referees."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from sklearn import metrics

from tests.model.training.test_distributed import finished, torchrun
from tests.support.checkpoints import refusal, tiny_checkpoint
from tests.support.labels import labelled_rows, read_table, write_table
from tests.support.training import TINY, config, same_files, weights
from tfm.model import api

FIXTURE = Path(__file__).parents[1] / "fixtures" / "classifier-v1"
QUICK = ("--threads", 1, "--precision", "float32")
SMALL = (*TINY, *QUICK)
NEW_ROWS = labelled_rows(36, seed=1)


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "reviews.csv", labelled_rows())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    table = write_table(folder / "reviews.csv", labelled_rows())
    api.train(table, folder / "run", steps=80, width=16, layers=1, device="cpu", threads=1)
    return folder / "run"


def succeeded(result):
    assert result.code == 0, result.err
    return " ".join((result.out + result.err).split())


def as_json(tfm, *command):
    result = tfm(*command, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def predictions(tfm, run, table):
    output = table.with_name("predicted.csv")
    succeeded(tfm("generate", run, "--input", table, "-o", output, "--force"))
    return read_table(output)


def assert_same_in_a_pipeline(tfm, run, folder, rows, header=("text", "label")):
    transformers = pytest.importorskip("transformers")
    ours = predictions(tfm, run, write_table(folder / "new.csv", rows, header))
    succeeded(tfm("export", run, "-o", folder / "export", "--format", "hf"))
    pipeline = transformers.pipeline("text-classification", str(folder / "export"), device="cpu")
    texts = [row[0] if len(row) == 2 else {"text": row[0], "text_pair": row[1]} for row in rows]
    for own, theirs in zip(ours, pipeline(texts, batch_size=4), strict=True):
        assert own["predicted_label"] == theirs["label"]
        assert float(own["probability"]) == pytest.approx(theirs["score"], abs=2e-4)
    share = sum(row["label"] == row["predicted_label"] for row in ours) / len(ours)
    assert as_json(tfm, "evaluate", run, folder / "new.csv")["accuracy"] == pytest.approx(share)


def test_a_column_called_label_is_enough_to_learn_from(run, tmp_path):
    scores = api.evaluate(api.load(run), write_table(tmp_path / "test.csv", NEW_ROWS))
    assert scores["labels"] == ["bad", "good", "so-so"]
    assert scores["accuracy"] > 0.9
    assert scores["majority_accuracy"] == 0.5
    assert api.generate(api.load(run), "The film was SUPERB").text == "good"


def test_the_figures_are_scikit_learns_and_wrong_labels_come_first(tfm, run, tmp_path):
    wrong = [("the film was awful", "good"), ("the plot was lovely", "unheard of")]
    table = write_table(tmp_path / "test.csv", [*NEW_ROWS, *wrong])
    rows = predictions(tfm, run, table)
    truth, said = ([row[name] for row in rows] for name in ("label", "predicted_label"))
    scores = as_json(tfm, "evaluate", run, table)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(truth, said))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(truth, said, average="macro"))
    matrix = metrics.confusion_matrix(truth, said, labels=scores["labels"])
    assert scores["confusion"] == matrix.tolist()
    guess = metrics.f1_score(truth, ["good"] * len(truth), average="macro")
    assert scores["majority_macro_f1"] == pytest.approx(guess)
    assert {(error["text"], error["label"]) for error in scores["errors"][:2]} == set(wrong)
    shown = succeeded(tfm("evaluate", run, table))
    assert "never learned: 1 row, with 'unheard of'" in shown
    assert "the film was awful" in shown


def test_generate_keeps_the_users_rows_and_columns(tfm, run, tmp_path):
    rows = [("7", "the cast was dull", "a, b"), ("8", "", ""), ("9", "so moving", "c")]
    found = predictions(tfm, run, write_table(tmp_path / "new.csv", rows, ("id", "text", "note")))
    assert [tuple(row.values())[:3] for row in found] == rows
    assert [row["label"] for row in found] == ["bad", "", "good"]


def test_the_export_answers_alike_in_a_pipeline(tfm, run, tmp_path):
    rows = [*NEW_ROWS[:6], ("  An AWFUL café!", "bad")]
    assert_same_in_a_pipeline(tfm, run, tmp_path, rows)


@pytest.mark.parametrize(
    ("family", "flags"),
    [("bert", ()), ("distilbert", ("--lora", 2)), ("gpt2", ()), ("llama", ("--lora", 2))],
)
def test_an_encoder_or_a_decoder_becomes_a_classifier(tfm, table, tmp_path, family, flags):
    base, run = tiny_checkpoint(tmp_path / "base", family), tmp_path / "run"
    command = ("train", table, "-o", run, "--from", base, "--steps", 4, *flags, *QUICK)
    succeeded(tfm(*command, "--stop-after", 2))
    succeeded(tfm("train", "--resume", run))
    assert_same_in_a_pipeline(tfm, run, tmp_path, NEW_ROWS[:6])


@pytest.mark.parametrize("family", [None, "bert", "gpt2"])
def test_pairs_of_texts(tfm, table, tmp_path, family):
    rows = [(f"a film of {n % 7} parts", *row) for n, row in enumerate(labelled_rows())]
    header, run = ("premise", "hypothesis", "label"), tmp_path / "run"
    pairs = write_table(tmp_path / "pairs.csv", rows, header)
    model = ("--from", tiny_checkpoint(tmp_path / "base", family)) if family else TINY
    end = as_json(tfm, "train", pairs, "-o", run, "--steps", 3 if family else 100, *model, *QUICK)
    assert family or end["accuracy"] > 0.8  # the label follows from the second text
    assert_same_in_a_pipeline(tfm, run, tmp_path, rows[:6], header)
    assert "pairs of texts" in refusal(tfm("evaluate", run, table), code=2)


def test_awkward_rows_are_handled_and_named(tfm, tmp_path):
    awkward = [
        ("no label here", " "),
        ("", "good"),
        ("it was really superb", " Good"),
        ("the only one of its kind", "lonely"),
        ("very " * 40 + "dull", "bad"),
        ("yes and no", "good"),
        ("Yes, and no!", "bad"),
    ]
    table = write_table(tmp_path / "t.csv", [*labelled_rows(), *awkward], ("review", "mood"))
    flags = ("--label", "mood", "--context", 16, "--steps", 1, *SMALL)
    said = succeeded(tfm("train", table, "-o", tmp_path / "run", *flags))
    facts = ("empty label", "empty text", "'good' = 'Good'", "'lonely'", "first 16 tokens")
    assert [fact for fact in (*facts, "2 rows have the same text") if fact not in said] == []
    assert config(tmp_path / "run")["model"]["labels"] == ["bad", "good", "lonely", "so-so"]


def test_the_plan_shows_the_length_at_which_texts_are_cut(tfm, tmp_path):
    table = write_table(tmp_path / "t.csv", [*labelled_rows(), ("very " * 600 + "dull", "bad")])
    command = ("train", table, "--dry-run", "--steps", 1)
    said = succeeded(tfm(*command))
    assert "first 512 tokens" in said and "context 512" in said
    base = tiny_checkpoint(tmp_path / "base", "gpt2")
    assert "(16 in training)" in succeeded(tfm(*command, "--from", base, "--context", 16))


def test_a_validation_label_that_training_lacks_is_named(tfm, table, tmp_path):
    valid = write_table(tmp_path / "valid.csv", [*NEW_ROWS, ("who knows", "other")])
    assert "1 row, with 'other'" in succeeded(tfm("train", table, "--valid", valid, "--dry-run"))


def test_hundreds_of_numbered_labels_even_more_than_tokens(tfm, tmp_path):
    rows = [(f"{word} {n}", f"{n}.0" if word == "a" else n) for n in range(300) for word in "abc"]
    table, run = write_table(tmp_path / "many.csv", rows), tmp_path / "run"
    succeeded(tfm("train", table, "-o", run, "--steps", 2, "--vocab-size", 257, *SMALL))
    assert config(run)["model"]["labels"] == list(map(str, range(300)))
    assert max(map(len, tfm("evaluate", run, table).out.splitlines())) <= 80


@pytest.mark.parametrize(
    ("labels", "fact"),
    [(["same"] * 20, "nothing to tell apart"), (range(20), "several rows of each class")],
)
def test_labels_that_cannot_be_learned_are_refused(tfm, tmp_path, labels, fact):
    rows = [(text, label) for (text, _), label in zip(NEW_ROWS, labels, strict=False)]
    assert fact in refusal(tfm("train", write_table(tmp_path / "t.csv", rows), "--dry-run"))


def test_test_data_with_other_labels_is_refused(tfm, run, tmp_path):
    table = write_table(tmp_path / "t.csv", [("so dull", 0), ("so lovely", 1)])
    assert "'bad', 'good', 'so-so'" in refusal(tfm("evaluate", run, table))


def test_a_paused_run_ends_as_an_unbroken_one(tfm, table, tmp_path):
    command = ("train", table, "--steps", 20, *SMALL, "-o")
    assert "linear model" in succeeded(tfm(*command, tmp_path / "whole"))
    succeeded(tfm(*command, tmp_path / "paused", "--stop-after", 7))
    succeeded(tfm("train", "--resume", tmp_path / "paused"))
    assert same_files(tmp_path / "whole", tmp_path / "paused")


def test_a_timed_run_ends_when_more_epochs_cannot_help(tfm, tmp_path):
    table, run = write_table(tmp_path / "few.csv", labelled_rows(18)), tmp_path / "run"
    base = tiny_checkpoint(tmp_path / "base", "bert")
    end = as_json(tfm, "train", table, "-o", run, "--from", base, "--time", "14s", *QUICK)
    assert end["step"] <= config(run)["training"]["recipe"]["most_steps"] == 100


@pytest.mark.slow
@pytest.mark.posix
def test_two_ranks_learn_what_one_does(tfm, table, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    command = ("train", table, "--steps", 12, *SMALL, "-o")
    succeeded(tfm(*command, tmp_path / "one"))
    finished(torchrun(*command, tmp_path / "two"))
    one, two = (weights(tmp_path / name, "model") for name in ("one", "two"))
    assert max((one[name] - two[name]).abs().max() for name in one) < 2e-3


@pytest.mark.slow
def test_an_experiment_compares_accuracies(tfm, table, tmp_path):
    flags = ("--vary", "lr=0.03,0", "--seeds", 1, "--steps", 60, *SMALL)
    found = as_json(tfm, "train", table, "-o", tmp_path / "rates", *flags)
    assert found["metric"] == "accuracy"
    assert found["conditions"][0]["mean"] > found["conditions"][1]["mean"] + 0.2


def test_the_explanations_take_a_classifier(tfm, run):
    text = "the film was awful"
    words = as_json(tfm, "explain-prediction", run, text, "--view", "words")["words"]
    assert max(words, key=lambda word: word["effect"])["word"] == "awful"
    assert "bad" in succeeded(tfm("explain-prediction", run, text))
    assert "awful" in succeeded(tfm("explain-attention", run, text))
    assert "accuracy" in succeeded(tfm("info", run))


def test_a_stored_classifier_answers_as_it_did_and_resumes(tfm, tmp_path):
    run = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    expected = json.loads((FIXTURE / "expected.json").read_text())
    found = as_json(tfm, "generate", run, expected["text"])["labels"]
    probabilities = {one["label"]: one["probability"] for one in found}
    assert probabilities == pytest.approx(expected["probabilities"], abs=1e-4)
    assert as_json(tfm, "train", "--resume", run)["step"] == 40
