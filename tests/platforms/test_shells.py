"""Pipes, wildcards and printed commands, against the real shells of the machine at hand."""

import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tfm.cli.views import paste
from tfm.tokenizer.common import shell

TEXTS = [
    *("plain", "--flag", "run@last", "@run", "5.1,5.5", "1.10", "#3", "", "*.txt", "~", "a;b"),
    *("My Books\\a b\\", "it's", 'say "a & b" | more', 'one " quote > x', 'a\\"b', "“curly” ‘too’"),
    *("$HOME `pwd` $(pwd)", "%PATH% 100%% (a^b)!", "Привет, 世界", "{a,b}"),
]
CONTROLS = ["two\nlines\tand \x1b[2J\u202e"]
ECHO = "import json, sys; print(json.dumps(sys.argv[1:]))"
SCRIPTS = "Árvíztűrő Привет 世界 किसान"


def needs(name):
    present = shutil.which(name) and (os.name == "nt" or name != "cmd")
    return pytest.param(name, marks=pytest.mark.skipif(not present, reason=f"needs {name}"))


def paste_into(name, line):
    if name == "cmd":
        command = f'cmd /s /c "{line}"'
    elif name == "pwsh":
        script = base64.b64encode(f"& {line}".encode("utf-16-le")).decode()
        command = [name, "-NoProfile", "-EncodedCommand", script]
    else:
        command = [name, "-c", line]
    return subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL).stdout


@pytest.mark.parametrize("name", [needs(name) for name in ("bash", "zsh", "cmd", "pwsh")])
def test_a_shell_passes_on_exactly_what_was_quoted(name):
    texts = TEXTS if name == "cmd" else TEXTS + CONTROLS
    kind = name if name in ("cmd", "pwsh") else "posix"
    line = " ".join(shell.quote(word, kind) for word in [sys.executable, "-c", ECHO, *texts])
    assert line.isprintable()
    assert json.loads(paste_into(name, line)) == texts


@pytest.mark.parametrize(
    ("text", "cmd", "powershell"),
    [
        ("runs\\book", "runs\\book", "runs\\book"),
        ("To be, or not", '"To be, or not"', '"To be, or not"'),
        ("My Runs\\", '"My Runs\\\\"', '"My Runs\\\\"'),
        ('say "a"', '"say ""a"""', '"say `"`"a`"`""'),
        ("%OS% $b", '"%"O"S% $b"', '"%OS% `$b"'),
        ("a\nb", '"a b"', '"a`nb"'),
    ],
)
def test_quoting_for_windows(text, cmd, powershell):
    assert (shell.quote(text, "cmd"), shell.quote(text, "powershell")) == (cmd, powershell)


def test_a_long_command_is_one_line_on_windows(monkeypatch):
    monkeypatch.setattr(shell, "current_shell", lambda: "cmd")
    (line,) = paste.wrapped(["generate", "my run", "word " * 20], 40)
    assert line.plain == f'tfm generate "my run" "{"word " * 20}"'


@pytest.fixture
def books(tmp_path, monkeypatch, tfm):
    monkeypatch.chdir(tmp_path)
    Path("in [1]").mkdir()
    for name, text in {"a.txt": SCRIPTS, "b.txt": "zebra", "c.md": "quokka"}.items():
        Path("in [1]", name).write_text(f"{text} " * 200, encoding="utf-8")
    assert tfm("tokenize", "in [1]/*.txt", "-o", "t.json", "--vocab-size", 340).code == 0
    return tmp_path


def tokens(tfm, text, tokenizer="t.json"):
    return tfm("tokenize", "--tokenizer", tokenizer, "--text", text, "--ids").out.split()


def test_a_wildcard_stands_for_files_but_a_text_stays_as_it_is(tfm, books, monkeypatch):
    assert len(tokens(tfm, " zebra")) == 1 and len(tokens(tfm, " quokka")) > 3
    assert len(tokens(tfm, "*")) == 1
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(books))
    assert tfm("tokenize", "~/**/?.md", "-o", "~/u.json", "--vocab-size", 270).code == 0
    assert len(tokens(tfm, " quokka", "u.json")) == 1


def test_a_wildcard_that_matches_nothing_or_too_much_is_refused(tfm, books):
    result = tfm("tokenize", "*.text", "-o", "u.json")
    assert result.code == 1 and "*.text does not exist" in result.err
    result = tfm("train", "in [1]/c.md", "--valid", "in [1]/*.txt", "-o", "run")
    assert result.code == 2 and "matches 2 files, and --valid takes one" in result.err


def test_a_pipe_gets_utf8_and_plain_line_ends_whatever_the_code_page(tfm, tfm_process, books):
    ids = " ".join(tokens(tfm, f"{SCRIPTS}\nend"))
    # This locale makes Python on Linux and macOS as narrow as it is on Windows.
    narrow = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    result = tfm_process("tokenize", "--tokenizer", "t.json", "--decode", ids, env=narrow)
    assert result.out == f"{SCRIPTS}\nend"


def test_a_closed_pipe_ends_the_command_without_a_message(books):
    Path("long.txt").write_text("quokka " * 100_000, encoding="utf-8")
    command = [sys.executable, "-m", "tfm.cli", "tokenize", "long.txt", "--tokenizer", "t.json"]
    with subprocess.Popen([*command, "--ids"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as p:
        assert p.stdout.read(10)
        p.stdout.close()
        assert (p.stderr.read(), p.wait()) == (b"", 1)


@pytest.mark.skipif(os.name != "nt", reason="needs cmd")
def test_the_next_command_runs_when_it_is_pasted_into_cmd(books):
    program = shell.join([sys.executable, "-m", "tfm.cli"])
    shown = paste_into("cmd", f'{program} tokenize "in [1]\\*.md" -o "my & new.json"').decode()
    following = shown.partition("Next")[2].strip().removeprefix("tfm")
    assert '"my & new.json"' in following and paste_into("cmd", program + following)
