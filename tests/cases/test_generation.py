"""Inputs that break other generators, each through the command line."""

import json
import subprocess
import sys

import pytest

from tests.support.generating import reciting_model, scripted_model, uncached_greedy
from tests.support.models import TEXT, tiny_model, tiny_run, tiny_tokenizer
from tfm.model.storage.run import save_model

encode = tiny_tokenizer().encode


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tiny_run(tmp_path_factory.mktemp("decoder"))


def saved(model, folder):
    save_model(model, folder)
    return folder


def results(done):
    assert done.code == 0, done.err
    return [json.loads(line) for line in done.out.splitlines()]


def test_the_tokenizer_file_is_retrained_and_the_run_folder_is_moved(tfm, tmp_path):
    text, tokenizer, run = tmp_path / "a.txt", tmp_path / "tokenizer.json", tmp_path / "run"
    text.write_text(TEXT * 20)
    assert tfm("tokenize", text, "-o", tokenizer, "--vocab-size", 300).code == 0
    assert tfm("train", text, "-o", run, "--tokenizer", tokenizer, "--steps", 2).code == 0
    flags = ("The dog", "--seed", 1, "--max-tokens", 20)
    before = tfm("generate", run, *flags)
    text.write_text("Other words, in quite another order. " * 50)
    assert tfm("tokenize", text, "-o", tokenizer, "--force").code == 0
    after = tfm("generate", run.rename(tmp_path / "moved é"), *flags)
    assert (after.code, after.out) == (0, before.out)
    assert len(after.out) > len("The dog\n")


@pytest.mark.parametrize("search", [(), ("--beam", 2)])
@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ((), "🙂xEND!", "eos"),
        (("--stop", "END"), "🙂x", "stop"),
        (("--stop", "!?"), "🙂xEND!", "eos"),
    ],
)
def test_an_emoji_in_four_tokens_and_a_stop_string_that_spans_tokens(
    tfm, tmp_path, stop, text, reason, search
):
    assert (len(encode("🙂")), len(encode("END"))) == (4, 3)
    run = saved(reciting_model(encode(">🙂xEND!")), tmp_path)
    (whole,) = results(tfm("generate", run, ">", *stop, *search, "--json"))
    assert (whole["text"], whole["stop_reason"]) == (text, reason)
    assert tfm("generate", run, ">", *stop, *search).out == f">{text}\n"


@pytest.mark.parametrize("architecture", ["decoder", "encoder-decoder"])
@pytest.mark.parametrize("how", [("--temperature", 0), ("--beam", 3), ("--top-k", 9, "--seed", 1)])
def test_a_short_input_alone_and_beside_a_long_one(tfm, tmp_path, architecture, how):
    run = tiny_run(tmp_path, architecture=architecture, tie_embeddings=False)
    flags = ("--max-tokens", 25, "--json", *how)
    (alone,) = results(tfm("generate", run, "The dog", *flags))
    lines = "A man is mowing the grass, but the mower was old.\nThe dog\n"
    _, beside = results(tfm("generate", run, "--input", "-", *flags, stdin=lines))
    assert (beside["text"], beside["ids"]) == (alone["text"], alone["ids"])


def test_a_prompt_or_an_output_longer_than_the_context(tfm, run):
    flags = ("--temperature", 0, "--max-tokens", 80, "--json")
    long, short = tfm("generate", run, TEXT, *flags), tfm("generate", run, "Hi.", *flags)
    assert results(long)[0]["ids"] == uncached_greedy(tiny_model(), encode(TEXT)[-32:], 80)
    assert "its beginning was cut" in long.err
    assert (len(results(short)[0]["ids"]), short.err) == (80, "")


@pytest.mark.parametrize("temperature", ["0", "1e-9"])
def test_temperature_0_is_greedy(tfm, run, temperature):
    done = tfm("generate", run, "Hi.", "--temperature", temperature, "--max-tokens", 9, "--json")
    assert results(done)[0]["ids"] == uncached_greedy(tiny_model(), encode("Hi."), 9)


@pytest.mark.parametrize("temperature", ["-1", "nan", "inf"])
def test_an_invalid_temperature_is_a_usage_error(tfm, run, temperature):
    done = tfm("generate", run, "Hi.", "--temperature", temperature)
    assert (done.code, done.out) == (2, "")
    assert "--temperature must be 0 or more" in done.err


@pytest.mark.parametrize("arguments", [("Hi.", "--top-k", 10**6), ("",), (" ",), ()])
def test_top_k_above_the_vocabulary_and_an_empty_prompt(tfm, run, arguments):
    (found,) = results(tfm("generate", run, *arguments, "--max-tokens", 5, "--seed", 0, "--json"))
    assert len(found["ids"]) == 5


@pytest.mark.parametrize("search", [(), ("--beam", 2)])
@pytest.mark.parametrize(
    ("prompt", "backed_up", "as_typed"),
    [("A ", "man.", "?"), ("A gra", "ss.", "?"), ("A ma", "n.", "?"), ("A man", ".", ".")],
)
def test_a_prompt_that_ends_in_a_space_or_inside_a_word(
    tfm, tmp_path, prompt, backed_up, as_typed, search
):
    (a,), (man,), (grass,), (stop,), (lost,) = map(encode, ["A", " man", " grass", ".", "?"])
    end = {tiny_tokenizer().specials.eos: 50}
    following = {id: {lost: 50} for id in range(tiny_tokenizer().vocab_size)}
    following |= {a: {stop: 60, man: 50, grass: 30}, man: {stop: 50}, grass: {stop: 50}}
    run = saved(scripted_model(following | {stop: end, lost: end}), tmp_path)
    assert tfm("generate", run, prompt, *search).out == f"{prompt}{backed_up}\n"
    assert results(tfm("generate", run, prompt, *search, "--json"))[0]["text"] == backed_up
    assert tfm("generate", run, prompt, *search, "--no-back-up").out == f"{prompt}{as_typed}\n"


def test_a_pipe_into_head(tmp_path):
    line, end = encode("a\n")
    run = saved(scripted_model({line: {end: 50}, end: {line: 50}}), tmp_path)
    command = [sys.executable, "-m", "tfm.cli", "generate", run, "a", "--max-tokens", "9999999"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"a"
        process.stdout.close()
        assert process.communicate(timeout=120)[1] == b""


def test_a_terminal_that_is_not_utf8(tfm_process, tmp_path):
    run = saved(reciting_model(encode(">🙂x")), tmp_path)
    done = tfm_process("generate", run, ">", env={"PYTHONIOENCODING": "ascii"})
    assert (done.code, done.out.strip(), done.err) == (0, ">?x", "")


@pytest.mark.parametrize("source", ["file", "stdin"])
def test_translating_three_lines_the_middle_one_empty(tfm, tmp_path, source):
    ids = [tiny_tokenizer().specials.bos, *encode("a\nb\u2028c\rd")]
    model = reciting_model(ids, architecture="encoder-decoder", encoder_layers=1)
    run, lines = saved(model, tmp_path / "run"), "The dog\n\nA man\n"
    (tmp_path / "in.txt").write_text(lines)
    flags = ("--input", tmp_path / "in.txt") if source == "file" else ()
    assert tfm("generate", run, *flags, stdin=lines).out == "a b c d\n\na b c d\n"
