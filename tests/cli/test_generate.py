import dataclasses
import json
import sys

import pytest
import torch

from tests.support.generating import reciting_model, scripted_model
from tests.support.models import TEXT, tiny_run, tiny_tokenizer
from tests.support.pretrained import SMOL_INSTRUCT, pretrained_folder
from tfm.model.storage.run import save_model

encode = tiny_tokenizer().encode
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for architecture in ("decoder", "encoder", "encoder-decoder"):
        tiny_run(folder / architecture, architecture=architecture)
    reciter = reciting_model(encode("12\n3\x1b4"))
    save_model(dataclasses.replace(reciter, chat_template=TEMPLATE), folder / "reciter")
    tuned = {"chat_template": TEMPLATE, "training": {"data": {"format": "conversations"}}}
    save_model(dataclasses.replace(reciter, **tuned), folder / "tuned")
    return folder


def results(done):
    assert done.code == 0, done.err
    return [json.loads(line) for line in done.out.splitlines()]


@pytest.mark.parametrize(
    ("arguments", "stdin", "expected"),
    [
        (["1"], "", "12\n3\x1b4\n"),
        (["1", "--stop", "\\n"], "", "12\n"),
        (["3", "--no-echo"], "", "\x1b4\n"),
        (["-"], "x\n3\n", "x\n3\x1b4\n"),
        (["3", "--samples", 2], "", "3\x1b4\n---\n3\x1b4\n"),
        (["4", "--samples", 2], "", "4\n---\n4\n"),
        (["--input", "-", "--max-tokens", 2], "1\n4\n", "12\\n\n4\n"),
        (["--input", "-", "--field", "q"], '{"q": "4", "a": "1"}\n', "4\n"),
        (["--input", "-"], "", ""),
        (["3", "--chat"], "", "\x1b4\n"),
        (["--chat"], "3\n\n2\n", "\x1b4\n\n3\x1b4\n"),
        (["1", "--quantize", "int8"], "", "12\n3\x1b4\n"),
    ],
)
def test_what_is_printed(tfm, runs, arguments, stdin, expected):
    done = tfm("generate", runs / "reciter", *arguments, stdin=stdin)
    assert (done.code, done.out) == (0, expected), done.err


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        ("reciter", [], "To read one from stdin, give -"),
        ("reciter", [__file__], "To read the file, give --input"),
        ("reciter", ["1", "--length-penalty", 2], "--length-penalty has no effect"),
        ("reciter", ["ROMEO:\\n"], "For a line break"),
        ("tuned", ["1"], "To have it answer, add --chat"),
        ("encoder", ["A [MASK].", "--samples", 2], "--samples has no effect"),
    ],
)
def test_what_is_given_and_not_used_is_pointed_out(tfm, runs, model, arguments, words):
    done = tfm("generate", runs / model, *arguments, "--top-k", 1, stdin="1")
    assert done.code == 0 and words in done.err and "--top-k" not in done.err


def test_a_terminal_is_shown_an_escape_rather_than_sent_it(tfm, runs, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("NO_COLOR", "1")
    assert tfm("generate", runs / "reciter", "[red]\x1b3").out == "[red]\\x1b3\\x1b4\n"


def test_json_has_a_line_for_each_sample_of_each_prompt(tfm, runs):
    flags = ("--input", "-", "--samples", 2, "--max-tokens", 3, "--batch-size", 3, "--json")
    found = results(tfm("generate", runs / "reciter", *flags, stdin="1\n3\n"))
    assert [(one["index"], one["sample"]) for one in found] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert found[0].pop("tokens_per_second") > 0
    expected = {"text": "2\n3", "ids": encode("2\n3"), "stop_reason": "length", "prompt": "1"}
    assert found[0] == expected | {"index": 0, "sample": 0}


@pytest.mark.parametrize("model", ["decoder", "encoder-decoder"])
def test_n_best_lists_are_ranked_and_begin_with_the_usual_result(tfm, runs, model):
    flags = (runs / model, "The dog", "--beam", 4, "--max-tokens", 5, "--json")
    found = results(tfm("generate", *flags, "--n-best", 3))
    scores = [one["score"] for one in found]
    assert len({tuple(one["ids"]) for one in found}) == 3
    assert scores == sorted(scores, reverse=True)
    assert found[0]["ids"] == results(tfm("generate", *flags))[0]["ids"]


def test_a_blank_sentence_fills_its_n_best_lines(tfm, runs):
    done = tfm("generate", runs / "encoder-decoder", "--n-best", 2, stdin="a\n\nb\n")
    assert (len(done.out.splitlines()), done.out.splitlines()[2:4]) == (6, ["", ""])


def test_the_readable_code_on_one_thread_writes_the_same(tfm, runs):
    flags = ("generate", runs / "decoder", "The", "--seed", 3, "--max-tokens", 60)
    before = torch.get_num_threads()
    assert tfm(*flags, "--no-kernels", "--threads", before + 1).out == tfm(*flags).out != ""
    assert torch.get_num_threads() == before


def test_a_blank_is_drawn_with_bars_that_need_no_colour(tfm, tmp_path):
    tokenizer = tiny_tokenizer(masked=True)
    (man,), (dog,) = tokenizer.encode(" man"), tokenizer.encode(" dog")
    odds = {tokenizer.specials.mask: {man: 40 + 1.0986, dog: 40}}  # 3 to 1
    save_model(scripted_model(odds, tokenizer, architecture="encoder"), tmp_path)
    lines = tfm("generate", tmp_path, "[/] A [MASK].", "--top-k", 2).out.splitlines()
    assert lines[0] == "[/] A [man]."
    assert [line.split() for line in lines[2:4]] == [
        ["man", "75.0%", "█" * 27],
        ["dog", "25.0%", "█" * 9],
    ]
    (found,) = results(tfm("generate", tmp_path, "A [MASK].", "--json"))
    assert (found["text"], found["ids"], len(found["blanks"][0])) == ("A man.", [man], 5)


def test_the_copied_passage_is_in_the_training_text(tfm, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT * 20)
    assert tfm("train", tmp_path / "a.txt", "-o", tmp_path / "run", "--steps", 30).code == 0
    flags = ("generate", tmp_path / "run", "The dog", "--temperature", 0, "--max-tokens", 20)
    (found,) = results(tfm(*flags, "--copied", "--json"))
    assert found["copied"]["tokens"] > 3
    assert found["copied"]["text"] in TEXT
    assert found["copied"]["text"] in found["text"]
    assert "longest passage copied" in tfm(*flags, "--copied").err


@pytest.mark.parametrize(
    ("model", "arguments", "code", "words"),
    [
        ("absent", ["--top-p", 0], 2, "--top-p must be above 0"),
        ("absent", ["--min-p", 2], 2, "--min-p must be from 0 to 1"),
        ("absent", ["--top-k", -1], 2, "--top-k must be"),
        ("absent", ["--max-tokens", 0], 2, "--max-tokens must be"),
        ("absent", ["--repetition-penalty", "nan"], 2, "--repetition-penalty must be"),
        ("absent", ["--stop", ""], 2, "--stop is empty"),
        ("absent", ["--beam", 0], 2, "--beam must be"),
        ("absent", ["--beam", 2, "--n-best", 3], 2, "at most --beam"),
        ("absent", ["--beam", 2, "--temperature", 1], 2, "nothing to chance"),
        ("absent", ["--batch-size", 0], 2, "--batch-size must be"),
        ("absent", ["--system", "x"], 2, "Add --chat"),
        ("absent", ["x", "--input", "y"], 2, "Give one of them"),
        ("absent", ["--quantize", "int8", "--device", "cuda"], 2, "runs on the CPU"),
        ("decoder", ["--input", "no such file"], 1, "does not exist"),
        ("decoder", ["x", "--chat"], 1, "no chat template"),
        ("decoder", ["x", "--copied"], 1, "needs the training text"),
        ("encoder", ["No blank."], 2, "Write [MASK]"),
        ("encoder-decoder", ["x", "--chat"], 2, "can translate"),
    ],
)
def test_refusals_name_the_cause(tfm, runs, model, arguments, code, words):
    done = tfm("generate", runs / model, *arguments)
    assert (done.code, done.out) == (code, "")
    assert words in done.err


@pytest.mark.pretrained
def test_an_instruct_model_answers_and_stops(tfm):
    pretrained_folder(SMOL_INSTRUCT)
    flags = ("--chat", "--temperature", 0, "--max-tokens", 40, "--json")
    (found,) = results(tfm("generate", SMOL_INSTRUCT, "What is the capital of France?", *flags))
    assert "Paris" in found["text"]
    assert found["stop_reason"] == "eos"
