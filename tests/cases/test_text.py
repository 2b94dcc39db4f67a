"""Text and tokenizers that break tools like this one, each through the command line."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers

from tests.benchmarks.bench_tokenizer import write_chinese, write_dna
from tests.support.texts import ENGLISH, GERMAN, PAIRS, RUSSIAN, table
from tfm.tokenizer.common.limits import MAX_LINE, MAX_TOKENIZER_BYTES, MB


@pytest.fixture(autouse=True)
def _ascii_tokenizer(tmp_path, monkeypatch, tfm):
    monkeypatch.chdir(tmp_path)
    assert tfm("tokenize", "-", "-o", "t.json", stdin=ENGLISH).code == 0


def encode(tfm, *arguments):
    result = tfm("tokenize", "--tokenizer", "t.json", "--json", *arguments)
    assert result.code == 0, result.err
    return json.loads(result.out)["ids"]


def decode(tfm, ids):
    return tfm("tokenize", "--tokenizer", "t.json", "--decode", " ".join(map(str, ids))).out


def refusal(result, code=1):
    assert (result.code, result.out) == (code, "") and "Traceback" not in result.err
    assert result.err.count("Error: ") == 1
    return result.err


def capped(*arguments, megabytes=1000, seconds=120):
    """tfm in a process that the system stops past so much memory or processor time."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on memory")
    script = (
        "import resource as r; from tfm.cli.app import main\n"
        f"r.setrlimit(r.RLIMIT_DATA, ({megabytes * MB},) * 2)\n"
        f"r.setrlimit(r.RLIMIT_CPU, ({seconds},) * 2)\n"
        "main()"
    )
    command = [sys.executable, "-c", script, "tokenize", *arguments]
    environment = os.environ | {"RAYON_NUM_THREADS": "2"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


@pytest.mark.parametrize(
    "text", ["👩‍🔬 😀", "天地玄黄", "a\tb\t", "a\r\nb\r", "   lead ", "\n", ""]
)
def test_train_on_ascii_and_decode_anything_exactly(tfm, text):
    assert decode(tfm, encode(tfm, "--text", text)) == text


def test_text_that_spells_a_special_token_stays_text(tfm):
    Path("a.txt").write_text(text := "one<|endoftext|>two")
    trained = tfm("tokenize", "a.txt", "-o", "t.json", "--force", "--text", text, "--json")
    before = json.loads(trained.out)["ids"]
    assert before == encode(tfm, "--text", text) == encode(tfm, "a.txt")
    assert 0 not in before and decode(tfm, before) == text
    assert "--separator" in trained.err
    parted = [*encode(tfm, "--text", "one"), 0, *encode(tfm, "--text", "two")]
    assert encode(tfm, "a.txt", "--separator", "<|endoftext|>") == parted
    assert encode(tfm, "--text", text, "--allow-special") == parted


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf", b" \n\n"])
def test_an_empty_file_is_refused(tfm, data):
    Path("a.txt").write_bytes(data)
    assert "empty" in refusal(tfm("tokenize", "a.txt", "-o", "new.json"))
    assert not Path("new.json").exists()


def test_abab_reports_and_uses_its_real_vocabulary(tfm):
    result = tfm("tokenize", "-", "-o", "new.json", "--vocab-size", 8000, stdin="abab")
    assert "259 tokens" in result.out and "not 8,000" in result.err
    assert tokenizers.Tokenizer.from_file("new.json").get_vocab_size() == 259


def test_a_vocabulary_of_100_is_refused_with_the_minimum(tfm):
    result = tfm("tokenize", "-", "-o", "new.json", "--vocab-size", 100, stdin=ENGLISH)
    assert "257" in refusal(result, code=2)


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_dna, write_chinese])
def test_50_mb_without_a_space_is_learned_in_bounded_time_and_memory(tfm, write):
    write(Path("large.txt"), 50 * MB)
    done = capped("large.txt", "-o", "t.json", "--force", "--vocab-size", "400")
    assert done.returncode == 0, done.stderr
    write(Path("part.txt"), 600_000)  # several pieces, and still small enough to encode whole
    stock = tokenizers.Tokenizer.from_file("t.json").encode(Path("part.txt").read_text("utf-8"))
    assert encode(tfm, "part.txt") == stock.ids


def test_more_than_65535_ids_do_not_overflow(tfm):
    content = json.loads(Path("t.json").read_bytes())
    vocab = content["model"]["vocab"]
    vocab |= {f"unused{id}": id for id in range(len(vocab), 70_000)} | {"zq": 70_000}
    content["model"]["merges"].append(["z", "q"])
    Path("t.json").write_text(json.dumps(content))
    Path("a.txt").write_text("zq")
    assert encode(tfm, "a.txt") == [70_000]
    assert decode(tfm, [70_000]) == "zq"
    Path("a.txt").write_text("zq" * 300)  # cut to 16 bits, its one token would be 4,464
    small = ["--layers", 1, "--width", 16, "--context", 8, "--batch-tokens", 2, "--steps", 30]
    trained = tfm("train", "a.txt", "-o", "run", "--tokenizer", "t.json", *small)
    assert trained.code == 0, trained.err
    generated = tfm("generate", "run", "zqzq", "--temperature", 0, "--max-tokens", 2, "--json")
    assert json.loads(generated.out)["ids"] == [70_000, 70_000]


TWINS = {
    "bom": GERMAN.encode("utf-8-sig"),
    "utf-16": GERMAN.encode("utf-16"),
    "windows-1252": GERMAN.encode("cp1252"),
    "crlf": GERMAN.replace("\n", "\r\n").encode(),
    "cr": GERMAN.replace("\n", "\r").encode(),
    "gzip": gzip.compress(GERMAN.encode()),
}


@pytest.mark.parametrize("twin", TWINS)
def test_the_same_text_saved_another_way_gives_the_same_tokenizer_and_tokens(tfm, twin):
    Path("clean.txt").write_bytes(GERMAN.encode())
    Path("mön tëxt").write_bytes(TWINS[twin])
    tfm("tokenize", "clean.txt", "-o", "t.json", "--force")
    result = tfm("tokenize", "mön tëxt", "-o", "twin.json")
    assert Path("twin.json").read_bytes() == Path("t.json").read_bytes()
    assert encode(tfm, "mön tëxt") == encode(tfm, "--text", GERMAN)
    assert result.err.count("Windows-1252") == (twin == "windows-1252")


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        (RUSSIAN, "cp1251", "Windows-1251"),
        ("Az erdő szélén egy gyönyörű tűzhely áll, és a „hűvös” szellő fúj.\n", "cp1250", "1250"),
        ("Yağmur sabaha kadar yağdı, çocuklar ışıklı bahçede koşuştu.\n", "cp1254", "1254"),
        ("港の灯台は、夜になると静かに光ります。\n", "iso-2022-jp", "ISO-2022-JP"),
        (GERMAN.replace("€", "Euro"), "mac-roman", "MacRoman"),
    ],
    ids=range(5),
)
def test_an_older_encoding_gives_the_tokens_of_its_twin_with_a_notice(tfm, text, encoding, named):
    Path("a.txt").write_bytes(text.encode(encoding))
    notice = " ".join(tfm("tokenize", "a.txt", "-o", "new.json").err.split())
    assert named in notice and "--encoding" in notice
    assert notice.partition("gives '")[2].partition("'. If")[0] in text
    twin = encode(tfm, "--text", text)
    assert encode(tfm, "a.txt") == encode(tfm, "a.txt", "--encoding", encoding) == twin


CELL = {"cell_type": "markdown", "metadata": {}, "source": ["Row ", "out."]}
WRAPPED = {
    "a.srt": ("1\n00:00:01,000 --> 00:00:02,000\n<i>Row out.</i>\n", "subtitles"),
    "a.vtt": ("WEBVTT\n\n00:01.000 --> 00:02.000\nRow out.\n", "subtitles"),
    "a.ipynb": (json.dumps({"cells": [CELL], "metadata": {}, "nbformat": 4}), "notebook"),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_subtitles_and_notebooks_give_their_words_unless_read_as_text(tfm, name):
    content, kind = WRAPPED[name]
    Path(name).write_text(content)
    assert kind in tfm("tokenize", name, "-o", "new.json").err
    assert decode(tfm, encode(tfm, name)) == "Row out.\n"
    assert decode(tfm, encode(tfm, name, "--input-format", "text")) == content


def test_a_tables_one_long_column_is_used_and_announced(tfm):
    verses = ["The kettle sings\nand the cat is asleep", "We left the gate open all summer"]
    rows = zip(["Ann Lee", "Bo Park"], ["Kettle", "The Gate"], verses, strict=True)
    Path("a.csv").write_text(table([("Poet", "Title", "Poem"), *rows]))
    assert "reading 'Poem'" in tfm("tokenize", "a.csv", "-o", "new.json").err
    assert decode(tfm, encode(tfm, "a.csv")) == "<|endoftext|>".join(verses)


def test_a_frequent_hindi_word_is_one_token(tfm):
    Path("a.txt").write_text("मेरी किताब मेज़ पर है। वह किताब पुरानी है।\n" * 9, "utf-8")
    assert tfm("tokenize", "a.txt", "-o", "t.json", "--force").code == 0
    assert len(encode(tfm, "--text", " किताब")) == 1


def test_a_folders_image_and_ds_store_are_skipped_with_a_count(tfm):
    Path("books").mkdir()
    Path("books/a.txt").write_text(ENGLISH)
    Path("books/cover.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(50))
    Path("books/.DS_Store").write_bytes(b"\0\0\0\1Bud1" + bytes(50))
    assert "skipped 2 " in tfm("tokenize", "books", "-o", "new.json").err
    assert Path("new.json").read_bytes() == Path("t.json").read_bytes()


def test_a_pdf_is_refused_with_the_cause(tfm):
    Path("paper.pdf").write_text("%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\n")
    assert "paper.pdf is a PDF" in refusal(tfm("tokenize", "paper.pdf", "-o", "new.json"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_json_lines_or_csv_give_their_text_field(tfm, name):
    def save(*names):
        lines = "".join(json.dumps(dict(zip(names, pair, strict=True))) + "\n" for pair in PAIRS)
        Path(name).write_text(table([names, *PAIRS]) if name == "a.csv" else lines, "utf-8")

    save("note", "text")
    expected = "<|endoftext|>".join(german for _, german in PAIRS)
    assert decode(tfm, encode(tfm, name)) == expected
    save("left", "right")
    message = refusal(tfm("tokenize", name, "-o", "new.json"))
    assert "'left'" in message and "'right'" in message and "--field" in message
    assert decode(tfm, encode(tfm, name, "--field", "right")) == expected


def sparse_file():
    with Path("huge.json").open("wb") as file:
        file.truncate(MAX_TOKENIZER_BYTES * 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "make", "cause"),
    [
        ("a.jsonl -o x", lambda: b'{"text": "' + b"a" * 2 * MAX_LINE, "line 1 is over the limit"),
        ("a.csv -o x", lambda: b"text\n" + b"a," * MAX_LINE, "line 2 is over the limit"),
        ("a.csv -o x", lambda: b"a," * 5 * MB + b"\na,b" * 100, "20,000 columns"),
        ("a.jsonl -o x", lambda: b'{"text":' * MB, "nested more than 100"),
        ("a.gz -o x", lambda: gzip.compress(b"a" * 10 * MB) * 1000, "200 times its size"),
        ("a.txt -o x --vocab-size 4000000000", lambda: b"a", "maximum --vocab-size"),
        ("deep.json --tokenizer deep.json", lambda: b'{"model":' + b"[" * MB, "deep.json is dam"),
        ("a.txt --tokenizer huge.json", lambda: sparse_file() or b"a", "huge.json is 2,560 MB"),
    ],
    ids=[
        "record",
        "row",
        "columns",
        "nesting",
        "gzip",
        "vocabulary",
        "deep tokenizer",
        "huge tokenizer",
    ],
)
def test_input_past_a_limit_is_refused_quickly_in_little_memory(arguments, make, cause):
    Path(arguments.split()[0]).write_bytes(make())
    done = capped(*arguments.split(), megabytes=400, seconds=10)
    assert done.returncode in (1, 2) and cause in done.stderr and "Traceback" not in done.stderr
