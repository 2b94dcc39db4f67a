"""Help, and the errors of the parser."""

import re

import pytest

from tfm.cli.app import COMMANDS


@pytest.mark.parametrize("columns", [60, 80])
@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_fits_and_shows_no_python_types(tfm, command, columns):
    result = tfm(*command, "--help", columns=columns)
    page = result.out.partition("Examples:")[0]
    assert result.code == 0 and page.startswith(" ".join(["Usage: tfm", *command]))
    assert not re.search(r"<\w|\[\[|\{\w+[|,]|\x1b", page)
    assert max(map(len, page.splitlines())) <= columns


@pytest.mark.parametrize("command", COMMANDS)
def test_examples_are_never_wrapped(tfm, command):
    examples = (
        tfm(command, "--help", columns=40).out.rstrip().partition("Examples:\n")[2].split("\n")
    )
    assert examples and all(line.startswith("  ") and "tfm " in line for line in examples)


def test_train_shows_a_newcomer_a_dozen_flags_and_all_on_request(tfm):
    few, every = (
        set(re.findall(r"^  (--[a-z-]+)", tfm("train", flag).out, re.MULTILINE))
        for flag in ("--help", "--help-all")
    )
    assert {"--output", "--time", "--from"} < few < every and len(few) <= 13 and len(every) > 60
    assert "tfm train --help-all" in tfm("train", "--help").out


def test_help_spells_arguments_values_and_defaults(tfm):
    assert "Usage: tfm evaluate MODEL [FILE...] [OPTIONS]" in tfm("evaluate", "-h").out
    assert re.search(r"--format .*\s+hf\|gguf", tfm("export", "-h").out)
    assert re.search(
        r"--samples N +How many .* Default: 1\.", tfm("generate", "-h", columns=99).out
    )
    assert tfm().out == tfm("--help").out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("tokenise", "Did you mean 'tokenize'?"),
        ("tokenize --tokeniser a", "--tokenizer"),
        ("generate", "MODEL"),
        ("generate run two words", "Put quotes around"),
        ("export run -o out --format onnx", "'hf', 'gguf'"),
        ("info run --[/]\x1b[2J", "--[/]\\x1b[2J"),
    ],
)
def test_a_mistyped_command_line_gets_one_line_like_any_other_error(tfm, arguments, words):
    result = tfm(*arguments.split())
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert result.err.startswith("Error: ") and words in result.err
