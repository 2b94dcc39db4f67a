"""`tfm generate` on the rows of a table, with -o, and with --steer."""

import csv
import dataclasses
import json

import pytest
import torch

from tests.support.models import tiny_model, tiny_run
from tfm.model.inference.chat import ChatTemplate, simple_template
from tfm.model.inference.generate import generate
from tfm.model.inference.settings import Sampling
from tfm.model.storage.run import save_model

CLASSIFIER = {"architecture": "encoder", "output_head": "classifier", "labels": ("cat", "dog")}
TABLE = 'id,text,label\n007,"The dog bites, the man",dog\nb2,=the grass was tall,cat\nc3,,cat\n'


def results(done):
    assert done.code == 0, done.err
    return [json.loads(line) for line in done.out.splitlines()]


def rows_of(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


@torch.no_grad()
def probabilities(text, **settings):
    model = tiny_model(**CLASSIFIER | settings)
    logits = model.network(torch.tensor([model.tokenizer.encode(text)]))[0]
    return logits.sigmoid() if settings else logits.softmax(0)


def test_a_table_on_stdin_is_read_as_the_file_is_and_keeps_its_ids(tfm, tmp_path):
    run, table = tiny_run(tmp_path / "run", **CLASSIFIER), tmp_path / "new.csv"
    table.write_text(TABLE)
    found = results(tfm("generate", run, "--input", "-", "--json", stdin=TABLE))
    assert [one["id"] for one in found] == ["007", "b2", "c3"]
    assert [one["prompt"] for one in found] == ["The dog bites, the man", "=the grass was tall", ""]
    by_name = tfm("generate", run, "--input", table).out
    assert by_name == tfm("generate", run, "--input", "-", stdin=TABLE).out
    assert by_name == tfm("generate", run, stdin=TABLE).out
    assert by_name.splitlines()[0].split("\t")[::2] == [found[0]["text"], "007"]


def test_sentences_with_commas_stay_lines(tfm, tmp_path):
    lines = ["Well, it was old", "Sadly, the dog bites", "No, it would not start"]
    done = tfm("generate", tiny_run(tmp_path, **CLASSIFIER), "--json", stdin="\n".join(lines))
    assert [one["prompt"] for one in results(done)] == lines


def test_the_label_and_its_probability_are_added_to_the_users_rows(tfm, tmp_path):
    run, table, out = (
        tiny_run(tmp_path / "run", **CLASSIFIER),
        tmp_path / "a.csv",
        tmp_path / "b.csv",
    )
    table.write_text(TABLE)
    assert tfm("generate", run, "--input", table, "-o", out).code == 0
    header, first, second, empty = rows_of(out)
    assert header == ["id", "text", "label", "predicted_label", "probability"]
    right = probabilities("The dog bites, the man")
    assert first[:4] == ["007", "The dog bites, the man", "dog", ("cat", "dog")[right.argmax()]]
    assert float(first[4]) == pytest.approx(right.max().item(), abs=1e-4)
    assert second[1] == "'=the grass was tall" and empty == ["c3", "", "cat", "", ""]
    assert tfm("generate", run, "--input", table, "-o", out).code != 0
    assert tfm("generate", run, "--input", table, "-o", table, "--force").code != 0
    assert table.read_text() == TABLE


@pytest.mark.parametrize(
    ("name", "given", "written"),
    [("a.csv", ";", ";"), ("a.csv", "|", "|"), ("a.csv", "\t", "\t"), ("a.tsv", "\t", ",")],
)
def test_a_table_keeps_its_delimiter_and_all_its_columns(tfm, tmp_path, name, given, written):
    rows = [["id", "text"], ["1", "The dog bites, the man"], ["2", "the grass was tall"]]
    (tmp_path / name).write_text("".join(given.join(row) + "\n" for row in rows))
    run, out = tiny_run(tmp_path / "run", **CLASSIFIER), tmp_path / "b.csv"
    done = tfm("generate", run, "--input", tmp_path / name, "-o", out)
    assert [row[:2] for row in rows_of(out, written)] == rows
    assert "'id'" in done.err and "leaving" not in done.err


def test_the_deciding_words_are_those_that_explain_prediction_finds(tfm, tmp_path):
    run, text = tiny_run(tmp_path / "run", **CLASSIFIER), "The old dog bites a man"
    view = json.loads(tfm("explain-prediction", run, text, "--view", "words", "--json").out)
    ranked = sorted(view["words"], key=lambda word: -word["effect"])
    right = [word["word"] for word in ranked if word["effect"] > 0][:3]
    found = results(tfm("generate", run, "--words", "--json", stdin=f"{text}\nA cat\n"))
    assert right and found[0]["deciding_words"] == right
    assert ", ".join(right) in tfm("generate", run, text, "--words").out
    tfm("generate", run, "--words", "-o", tmp_path / "out.csv", stdin=f"{text}\nA cat\n")
    assert rows_of(tmp_path / "out.csv")[1][-1] == ", ".join(right)
    assert "--quantize" in tfm("generate", run, text, "--words", "--quantize", "int8").err
    assert "a classifier" in tfm("generate", tiny_run(tmp_path / "lm"), text, "--words").err


def test_a_classifier_on_a_decoder_labels_each_text_of_a_batch_as_alone(tfm, tmp_path):
    settings = CLASSIFIER | {"architecture": "decoder", "pooling": "last"}
    texts, model = ["A", "The dog bites the man"], tiny_model(**settings)
    done = tfm("generate", tiny_run(tmp_path, **settings), "--json", stdin="\n".join(texts))
    for text, found in zip(texts, results(done), strict=True):
        right = model.network(torch.tensor([model.tokenizer.encode(text)]))[0].softmax(0)
        assert found["labels"][0]["probability"] == pytest.approx(right.max().item(), abs=1e-5)


def test_labels_that_do_not_exclude_each_other_get_a_column_each(tfm, tmp_path):
    run = tiny_run(tmp_path / "run", **CLASSIFIER, label_kind="multi-label")
    tfm("generate", run, "-o", tmp_path / "out.csv", stdin="The dog\nA man\n")
    header, first, _ = rows_of(tmp_path / "out.csv")
    right = probabilities("The dog", label_kind="multi-label").tolist()
    assert header == ["text", "cat", "dog"]
    assert list(map(float, first[1:])) == pytest.approx(right, abs=1e-4)


def test_each_conversation_of_a_file_is_answered_after_its_last_question(tfm, tmp_path):
    model = tiny_model(context=128, tie_embeddings=False)
    model = dataclasses.replace(model, chat_template=simple_template(model.tokenizer))
    save_model(model, tmp_path / "run")
    roles, file = ("user", "assistant") * 2, tmp_path / "chats.jsonl"
    messages = [{"role": r, "content": c} for r, c in zip(roles, "abcd", strict=True)]
    file.write_text("\n".join(json.dumps({"id": n, "messages": messages[:n]}) for n in (4, 1)))
    command = ("generate", tmp_path / "run", "--input", file, "--max-tokens", 9, "--seed", 1)
    found = results(tfm(*command, "--chat", "--temperature", 1, "--json"))
    for one, count in zip(found, (3, 1), strict=True):
        prompt = ChatTemplate.of(model).prompt(messages[:count])
        assert one["ids"] == generate(model, prompt, Sampling(9, temperature=1, seed=1)).ids
    assert [one["prompt"] for one in found] == ["c", "a"]
    refused = tfm(*command)
    assert refused.code and "--chat" in refused.err


@pytest.mark.parametrize("columns", [40, 80])
def test_a_steered_text_is_shown_beside_the_unsteered_one(tfm, tmp_path, columns):
    command = ("generate", tiny_run(tmp_path), "The dog", "--seed", 2, "--max-tokens", 12)
    steered = (*command, "--steer", "grass", "--away", "man", "--strength", 3)
    (plain,), (found,) = (results(tfm(*flags, "--json")) for flags in (command, steered))
    assert found["unsteered"]["ids"] == plain["ids"] != found["ids"]
    assert (found["layer"], found["strength"]) == (0, 3)
    shown = tfm(*steered, columns=columns).out
    assert f"{found['loss']:.2f}" in shown and f"{found['unsteered_loss']:.2f}" in shown
    twice = tfm(*steered, "--samples", 2).out
    assert (twice.count("Unsteered"), twice.count("nats")) == (2, 1)
    beside = any(line.split() == ["Unsteered", "Steered"] for line in shown.splitlines())
    assert beside == (columns == 80) and max(map(len, shown.splitlines())) <= columns


def test_steering_can_be_saved_as_a_slide_and_as_a_table(tfm, tmp_path):
    command = ("generate", tiny_run(tmp_path / "run"), "A", "--steer", "dog", "--max-tokens", 4)
    for name in ("out.svg", "out.csv"):
        assert tfm(*command, "-o", tmp_path / name).code == 0
    assert "Unsteered" in (tmp_path / "out.svg").read_text(encoding="utf-8")
    assert rows_of(tmp_path / "out.csv")[0][:3] == ["text", "unsteered", "steered"]


def test_with_runs_the_learners_function_and_sets_no_kernel_aside(tfm, tmp_path):
    command = ("generate", tiny_run(tmp_path / "run"), "The dog", "--seed", 1, "--json")
    (plain,) = results(tfm(*command, "--max-tokens", 30))
    found = []
    for number, body in enumerate(["x.softmax(-1)", "x.softmax(-1).flip(-1)"]):
        (file := tmp_path / f"mine{number}.py").write_text(f"def softmax(x):\n    return {body}\n")
        done = tfm(*command, "--max-tokens", 30, "--with", file)
        assert "softmax" in done.err and "set aside" not in done.err
        found += results(done)
    assert found[0]["ids"] == plain["ids"] != found[1]["ids"]
