import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from tests.benchmarks.bench_tokenizer import write_dna
from tests.support.models import tiny_run
from tests.support.pretrained import GPT2, pretrained_folder
from tests.support.texts import ENGLISH, GERMAN, small_tokenizer
from tfm.cli.views.tokenizer import TokenView
from tfm.tokenizer import batches
from tfm.tokenizer.tokenizer import Tokenizer


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_bytes((ENGLISH + GERMAN).encode())
    small_tokenizer().save("t.json")


def test_training_reports_what_the_file_then_does(tfm):
    result = tfm("tokenize", "book.txt", "-o", "new.json", "--vocab-size", 280)
    text = ENGLISH + GERMAN
    ratio = len(text.encode()) / len(Tokenizer.from_file("new.json").encode(text))
    assert "280 tokens" in result.out and f"{ratio:.2f} bytes per token" in result.out
    assert "The first 8 merges" in result.out
    assert "Merging" in result.err and "tfm tokenize --tokenizer new.json" in result.out
    again = tfm("tokenize", "-", "-o", "b.json", "--vocab-size", 280, "--json", stdin=text)
    assert json.loads(again.out) == {
        "output": "b.json",
        "vocab_size": 280,
        "bytes_per_token": ratio,
    }


def test_output_is_replaced_only_with_force_and_the_text_never(tfm, tmp_path):
    before = (tmp_path / "t.json").read_bytes()
    refused = tfm("tokenize", "book.txt", "-o", "t.json")
    assert (refused.code, "--force" in refused.err) == (1, True)
    assert (tmp_path / "t.json").read_bytes() == before
    assert tfm("tokenize", "book.txt", "-o", "t.json", "--force").code == 0
    assert (tmp_path / "t.json").read_bytes() != before
    assert tfm("tokenize", "book.txt", "-o", "./book.txt", "--force").code == 2


def test_tokens_stand_above_their_ids(tfm):
    result = tfm("tokenize", "--tokenizer", "t.json", "--text", "He is mowing 😀")
    tokens, ids = result.out.splitlines()[:2]
    assert tokens.split() == ["He", "·is", "·mowing", "·", "😀¹", "😀²", "😀³", "😀⁴"]
    assert ids.split() == [str(id) for id in small_tokenizer().encode("He is mowing 😀")]
    assert ids.index(ids.split()[2]) == tokens.index("·mowing")


def test_controls_and_markup_are_shown_as_text(tfm):
    result = tfm(
        "tokenize", "--tokenizer", "t.json", "--text", "[/]\x1b\u202e", "--word", "[/]\x1b"
    )
    assert "\x1b" not in result.out and "\u202e" not in result.out
    assert "\\x1b" in result.out and "How '[/]\\x1b' is built" in result.out


@given(st.text(max_size=60) | st.text("a 天😀", max_size=200), st.integers(40, 120))
def test_no_line_is_wider_than_the_terminal(text, width):
    tokenizer = small_tokenizer()
    ids = tokenizer.encode(text + "a" * 64)
    view = TokenView(tokenizer, ids, len(ids), len(text))
    console = Console(width=width)
    rows = list(view.__rich_console__(console, console.options))[:-2]  # captions wrap themselves
    assert max(cell_len(row.plain) for row in rows) <= width


def test_a_file_goes_to_ids_and_back_through_a_pipe(tfm, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_SIZE", 1)
    (tmp_path / "long.txt").write_bytes((text := GERMAN * 1000).encode())
    ids = tfm("tokenize", "--tokenizer", "t.json", "long.txt").out
    assert tfm("tokenize", "--tokenizer", "t.json", "--decode", "-", stdin=ids).out == text
    both = json.loads(tfm("tokenize", "--tokenizer", "t.json", "long.txt", "--json").out)
    assert both["ids"] == list(map(int, ids.split())) == small_tokenizer().encode(text)
    assert "".join(both["tokens"]) == text


def test_a_terminal_gets_the_start_of_a_file_and_its_totals(tfm, tmp_path, monkeypatch):
    (tmp_path / "long.txt").write_text(ENGLISH * 100)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = tfm("tokenize", "--tokenizer", "t.json", "long.txt", columns=120).out
    assert f"{len(small_tokenizer().encode(ENGLISH * 100)):,} tokens" in shown
    assert "the first 400" in shown


def test_a_run_lends_its_tokenizer(tfm, tmp_path):
    tiny_run(tmp_path / "run")
    ids = tfm("tokenize", "--tokenizer", "run", "--text", "the grass", "--ids").out.split()
    assert list(map(int, ids)) == Tokenizer.from_file("run/tokenizer.json").encode("the grass")


@pytest.mark.pretrained
def test_a_hub_name_lends_its_tokenizer(tfm):
    pretrained_folder(GPT2, weights=False)
    result = tfm("tokenize", "--tokenizer", GPT2, "--text", "Hello world", "--json")
    assert json.loads(result.out) == {"ids": [15496, 995], "tokens": ["Hello", " world"]}


def test_merges_and_steps_as_json(tfm):
    tfm("tokenize", "-", "-o", "low.json", "--vocab-size", 259, stdin="low lower lot")
    result = tfm("tokenize", "--tokenizer", "low.json", "--merges", 1, "--word", "low", "--json")
    facts = json.loads(result.out)
    assert facts["merges"] == [{"number": 1, "left": "l", "right": "o", "joined": "lo", "id": 257}]
    assert [step["parts"] for step in facts["steps"]][:2] == [["l", "o", "w"], ["lo", "w"]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "-o"),
        ("book.txt", "-o"),
        ("--text hi", "--tokenizer"),
        ("--tokenizer t.json", "Say what to do"),
        ("--tokenizer t.json book.txt --text hi", "only one"),
        ("--tokenizer t.json book.txt -o x.json", "Leave one out"),
        ("--tokenizer t.json --merges 0", "1 or more"),
        (f"book.txt -o new.json --word {'a' * 101}", "1 to 100 characters"),
        ("book.txt -o new.json --source-field a", "No such option"),
        ("--tokenizer t.json --decode 600", "0 to 599"),
        ("--tokenizer t.json --decode 1,-1", "'-1'"),
        ("--tokenizer t.json --decode 1.5", "'1.5'"),
    ],
)
def test_wrong_usage(tfm, arguments, cause):
    result = tfm("tokenize", *arguments.split())
    assert (result.code, result.out) == (2, "") and cause in result.err
    assert not Path("new.json").exists()


def test_a_text_given_as_a_file_is_pointed_to_its_flag(tfm):
    result = tfm("tokenize", "--tokenizer", "t.json", "Hello world")
    assert result.code == 1 and "--text" in result.err


@pytest.mark.posix
def test_ctrl_c_stops_training_quietly_and_writes_nothing(tmp_path):
    write_dna(tmp_path / "dna.txt", 600_000)
    command = [sys.executable, "-m", "tfm.cli", "tokenize", "dna.txt", "-o", "new.json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("Counting" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130 and not (tmp_path / "new.json").exists()


def test_torch_is_never_imported():
    script = (
        "import sys; from tfm.cli.app import main\n"
        "for line in ['book.txt -o new.json', '--tokenizer new.json book.txt']:\n"
        "    try: main(['tokenize', *line.split()])\n"
        "    except SystemExit as stop: assert not stop.code\n"
        "assert 'tokenizers' in sys.modules and 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
