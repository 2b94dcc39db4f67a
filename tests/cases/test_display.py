"""Text that breaks displays and exported files, through `tfm explain-attention`."""

import csv
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from rich.cells import cell_len
from rich.text import Text

from tests.support.explaining import VIEWS, explain, explain_json, prose, widest
from tests.support.models import tiny_network, tiny_run
from tfm.model.storage.run import Model, save_model
from tfm.tokenizer.bpe import train_bpe
from tfm.tokenizer.tokenizer import Tokenizer

HOSTILE = ["[/]", "[red]", ":smile:", "\x1b[2J", "\u202e", "<script>", "=1+1", "@SUM(1)", "&lt;"]
COLOUR = {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm-256color"}
LONG = " the dog bites" * 100


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tiny_run(tmp_path_factory.mktemp("run"), context=300)


@pytest.fixture(scope="module")
def hostile_run(tmp_path_factory):
    """Each hostile string is one token, and the folder's name is hostile too."""
    backend = train_bpe(["the dog"], 260).backend
    backend.add_tokens(HOSTILE)
    tokenizer, folder = Tokenizer(backend), tmp_path_factory.mktemp("run") / "[red]\x1b[2J:smile:"
    save_model(Model(tiny_network(vocab_size=tokenizer.vocab_size), tokenizer), folder)
    return folder


@pytest.fixture
def terminal(monkeypatch):
    def use(**variables):
        for name in (*COLOUR, "NO_COLOR"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return use


@pytest.mark.parametrize("flags", [["--view", view] for view in VIEWS] + [["--head", "0.0"]])
def test_markup_and_controls_in_a_prompt_token_or_file_name_are_shown_as_text(
    tfm, hostile_run, terminal, flags
):
    terminal(**COLOUR)
    shown = explain(tfm, hostile_run, "".join(HOSTILE), *flags, columns=200)
    plain = re.sub(r"\x1b\[[0-9;]*m", "", shown)
    assert plain != shown
    assert "\x1b" not in plain and "\u202e" not in plain
    assert "[red]\\x1b[2J:smile:" in plain.replace("\n", "")
    assert "positions" in flags or "[/][red]:smile:\\x1b[2J\\u202e" in plain


def test_controls_in_an_error_are_shown_as_text(tfm, run):
    result = tfm("explain-attention", run, "The dog", "--token", "[red]\x1b[2J")
    assert "[red]\\x1b[2J" in result.err


@pytest.mark.parametrize("text", ["Привет", "你好世界"])
def test_russian_or_chinese_split_into_byte_tokens(tfm, run, terminal, text):
    size = len(text[0].encode())
    assert explain_json(tfm, run, text)["keys"] == [char for char in text for _ in range(size)]
    assert f"{text[-1]}*" in explain(tfm, run, text, "--view", "text")
    terminal(**COLOUR)
    lines = [Text.from_ansi(x) for x in explain(tfm, run, f"a{text}", "--head", "0.0").split("\n")]
    rows = [line for line in lines if line.spans and re.match(rf" ?[a{text}] ", line.plain)]
    starts = {cell_len(row.plain[: row.spans[0].start]) for row in rows}
    assert len(rows) == 1 + size * len(text)
    assert len(starts) == 1  # every row's cells begin in the same terminal column


@pytest.mark.parametrize(
    "variables",
    [COLOUR, COLOUR | {"NO_COLOR": "1"}, {}, {"FORCE_COLOR": "1", "TERM": "xterm"}],
    ids=["colour", "NO_COLOR", "pipe", "16 colours"],
)
def test_300_tokens_in_80_columns(tfm, run, terminal, variables):
    terminal(**variables)
    notices = {
        "--head 0.0": "Max-pooled",
        "--view map": "Max-pooled",
        "": "",
        "--token #299": "A window",
    }
    notices |= {"--view steps": "A window", "--view embeddings": "Max-pooled"}
    for flags, notice in notices.items():
        shown = explain(tfm, run, LONG, *flags.split())
        plain = Text.from_ansi(shown).plain
        assert notice in prose(plain) and widest(plain) <= 80
        assert ("\x1b" in shown) == bool(variables) or "NO_COLOR" in variables
        if variables != COLOUR and notice == "Max-pooled":
            assert re.search(
                "^ *(the )? *[░▒▓█]", plain, re.MULTILINE
            )  # characters carry the values


def test_a_terminal_that_is_not_utf8_gets_ascii_shades(tfm_process, run):
    result = tfm_process("explain-attention", run, "The dog", env={"PYTHONIOENCODING": "ascii"})
    assert result.code == 0
    assert "@@" in result.out and "?" not in result.out


def test_script_or_formula_as_a_token_in_html_svg_or_csv_stays_text(tfm, hostile_run, tmp_path):
    for suffix in ("html", "svg", "csv"):
        explain(tfm, hostile_run, "".join(HOSTILE), "--head", "0.0", "-o", tmp_path / f"a.{suffix}")
    picture = ElementTree.parse(tmp_path / "a.svg").getroot()
    assert {"<script>", "&lt;"} <= set(picture.itertext())
    assert not [element for element in picture.iter() if "script" in element.tag]

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    parser.feed(page)
    assert tags.count("script") == page.count("<script") == 2  # the page's data and its code

    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {"'=1+1", "'@SUM(1)", "<script>"} <= cells
    assert not [cell for cell in cells if cell.startswith(("=", "@", "+"))]
