import bz2
import gzip
import json
import lzma
import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.texts import ENGLISH, GERMAN, RUSSIAN, table
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers import source
from tfm.tokenizer.readers.settings import ReadSettings
from tfm.tokenizer.readers.small_files import read_lines, read_text


def documents(corpus):
    found = [""]
    for chunk in corpus.chunks(size=7):
        found[-1] += chunk.text
        found += [""] * chunk.ends_document
    return found


@pytest.fixture
def read(tmp_path):
    """The documents in a file with this content. Its notices gather in `read.notices`."""

    def run(data, name="file.txt", **settings):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return documents(Corpus([tmp_path / name], ReadSettings(**settings), run.notices.append))

    run.notices = []
    return run


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_twins_read_alike_wherever_the_blocks_end(read, monkeypatch, encoding, pack):
    monkeypatch.setattr(source.Source._bytes, "__defaults__", (5,))
    assert read(pack(GERMAN.replace("\n", "\r\n").encode(encoding))) == [GERMAN]
    assert len(read.notices) == (encoding in ("cp1252", "utf-16-be"))


def test_an_accent_far_into_the_file_is_found(tmp_path):
    text = "plain text\n" * 200_000 + "café"
    (tmp_path / "a.txt").write_text(text, "cp1252")
    assert read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8-r"),
        ("Zażółć gęślą jaźń, był mały pies.", "cp1250"),
        ("Příliš žluťoučký kůň úpěl ďábelské ódy.", "cp1250"),
        ("Pijamalı hasta yağız şoföre çabucak güvendi.", "cp1254"),
        ("Le café est très agréable en été.", "mac-roman"),
        ("Die Tür ist schön und grün.", "cp850"),
        ("吾輩は猫である。名前はまだ無い。", "shift_jis"),
        ("吾輩は猫である。名前はまだ無い。", "iso-2022-jp"),
        ("Az öreg halász csendben ült a tűz mellett, és a hajnali felhőket nézte.", "cp1250"),
        ("天地玄黄，宇宙洪荒。日月盈昃。", "gb18030"),
    ],
)
def test_older_encodings_are_read_and_shown(read, text, encoding):
    assert read(text.encode(encoding)) == [text]
    (notice,) = read.notices
    assert text[:20] in notice and "--encoding" in notice
    assert read(text.encode(encoding), encoding=encoding) == [text] and len(read.notices) == 1


@pytest.mark.parametrize(
    ("ending", "encoding"),
    [("“It’s late,” she said.\n", e) for e in ("cp1252", "utf-8")]
    + [(RUSSIAN * 9, "cp1251"), (GERMAN * 9, "mac-roman"), ("雨が降っています。\n", "iso-2022-jp")],
    ids=["cp1252", "utf-8", "cp1251", "mac-roman", "iso-2022-jp"],
)
@pytest.mark.parametrize("copies", [2_000, 40_000])  # 300 kB, and more than chardet is shown
def test_the_first_accent_may_come_late(tmp_path, ending, encoding, copies):
    (tmp_path / "a.txt").write_bytes((ENGLISH * copies + ending).encode(encoding))
    assert read_text(tmp_path / "a.txt")[len(ENGLISH) * copies :] == ending


@pytest.mark.parametrize(
    "text", ["\x1b[31mred\x1b[0m\n" * 9, "2+AOk-x and 1+AOkA6Q- b", "one\0 two and three, café\n"]
)
def test_odd_ascii_is_read_as_it_stands(read, text):
    assert read(text) == [text] and not read.notices


def test_a_named_encoding_outranks_the_guess(read):
    assert read(RUSSIAN.encode("cp1251"), encoding="koi8-r") == [
        RUSSIAN.encode("cp1251").decode("koi8-r")
    ]
    with pytest.raises(TfmError, match="not UTF-8: see line 1"):
        read(RUSSIAN.encode("cp1251"), encoding="utf-8")


def test_damage_past_the_sample_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(GERMAN.encode() * 40_000 + b"caf\xe9\n")
    with pytest.raises(TfmError, match="line 240,001"):
        read_text(tmp_path / "a.txt")


def test_a_named_encoding_does_not_spoil_a_utf8_file(read):
    assert read(RUSSIAN, encoding="cp1251") == [RUSSIAN]
    assert "valid UTF-8" in read.notices[0]


@pytest.mark.parametrize(
    "text", [GERMAN, RUSSIAN, "雨が降っています。\n" * 9, "Café.\n"], ids=range(4)
)
@pytest.mark.parametrize("stray", [b"\x92", b"\xe9", b"\xa0", b"\xff"])
def test_a_stray_byte_in_utf8_is_refused_with_its_line(read, text, stray):
    data = text.encode() + b"It" + stray + b"s late.\n"
    line = text.count("\n") + 1
    with pytest.raises(TfmError, match=f"line {line}, after 'It'.*--encoding utf-8"):
        read(data)
    assert read(data, encoding="utf-8") == [text + "It\ufffds late.\n"]
    assert "replaced 1" in read.notices[0]


def test_damage_after_a_byte_order_mark_is_refused_with_its_line(read):
    with pytest.raises(TfmError, match="line 7"):
        read(GERMAN.encode("utf-8-sig") + b"caf\xe9 \n")


def test_terminal_codes_in_an_older_encoding_are_read_once_it_is_named(read):
    text = "\x1b[31mОшибка\x1b[0m\n" * 9
    assert read(text.encode("cp1251"), encoding="cp1251") == [text]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(GERMAN.encode(), mtime=0)[:-12], "cut short"),
        (GERMAN.encode("utf-16")[:-1], "cut short"),
        (b"PK\x03\x04 and so on", "ZIP"),
        (b"{\\rtf1 Hello}", "RTF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (bytes(range(256)), "binary"),
        (b"".join(n.to_bytes(2, "little") for n in range(200)), "binary"),
    ],
    ids=range(7),
)
def test_what_is_not_whole_text_is_refused(read, data, cause):
    with pytest.raises(TfmError, match=rf"file\.txt.*{cause}"):
        read(data)


@given(text=st.text("ab<>\n", max_size=60), size=st.integers(2, 9))
def test_separators_are_found_across_blocks(tmp_path_factory, text, size):
    path = tmp_path_factory.mktemp("separated") / "a.txt"
    path.write_text("a" + text.replace("\n", "b\n"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source.Source._bytes, "__defaults__", (size,))
        found = documents(Corpus([path], ReadSettings(separator="<>")))
    assert found == [part for part in path.read_text().split("<>") if part]


def test_blank_lines_can_separate_documents(read):
    assert read("one\r\n\r\ntwo\nmore\n\n\n", separator="\\n\\n") == ["one", "two\nmore"]


TEXTS = ['One, "two"\nthree.', "Vier; fünf.", "Six | seven."]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", LINES),
        ("unnamed", LINES),
        ("a.jsonl", LINES.replace('"text"', '"Text"', 1) + '\n{"id": 9, "text": null}'),
        ("a.json", json.dumps(RECORDS, indent=1)),
        ("unnamed", json.dumps(RECORDS)),
        ("a.json", json.dumps({"rows": RECORDS})),
        ("a.json", json.dumps(TEXTS)),
        ("a.jsonl", "\n\n".join(json.dumps(record, indent=2) for record in RECORDS)),
        ("a.jsonl", LINES.replace("}\n", "},\n")),
        ("a.json", json.dumps({"rows": RECORDS}, indent=0)),
        ("a.csv", table([["Text"], *zip(TEXTS)])),
        ("a.csv", table([["id", "review"], *enumerate(TEXTS)], ";")),
        ("a.csv", table(enumerate(TEXTS))),
        ("a.csv", table([["Stars", "What did you think of it?"], *enumerate(TEXTS)])),
        ("a.csv", table([["Stars", "Verdict"], *zip(["4", "n/a", "5"], TEXTS, strict=True)])),
        ("a.csv", 'id,text\n0, "One, ""two""\nthree."\n1, Vier; fünf.\n2, Six | seven.'),
        ("a.tsv", table([["My notes"], [], ["id", "TEXT"], *enumerate(TEXTS)], "\t")),
        ("unnamed", table([["id", "text"], *enumerate(TEXTS)])),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_the_text_of_records_is_read(read, name, data):
    assert read(data, name) == TEXTS


def test_prose_that_resembles_a_header_stays_prose(read):
    text = "Text, and more\nof it follows here.\nAnd so, dear reader, on.\nThe end.\n"
    assert read(text) == [text]
    assert read(LINES, "a.jsonl", input_format="text") == [LINES]


def test_a_value_is_not_taken_for_a_header(read):
    rows = [["kind", "words"], ["poem", "Roses are red."], ["article", "It rained today."]]
    with pytest.raises(TfmError, match="from 'words' would drop 'kind'"):
        read(table(rows), "a.csv")
    assert read(table(rows), "a.csv", field="Words") == ["Roses are red.", "It rained today."]


@pytest.mark.parametrize(
    ("line", "cause"),
    [('{"text": "cut sho', "line 4: it is not valid JSON"), ('{"text": ["a"]}', "line 4: 'text'")],
)
def test_a_bad_record_is_refused_with_its_line(read, line, cause):
    with pytest.raises(TfmError, match=cause):
        read(LINES + line, "a.jsonl")


@pytest.mark.parametrize("ending", ["", "] [", '{"text": ' + "[" * 200 + "]" * 200 + "}]"])
def test_a_json_list_that_does_not_end_properly_is_refused(read, ending):
    with pytest.raises(TfmError, match=r"a\.json, record 4"):
        read(json.dumps(RECORDS).removesuffix("]") + ending, "a.json")


def test_a_broken_record_is_refused_whatever_the_file_is_called(read):
    with pytest.raises(TfmError, match="record 2"):
        read(LINES.replace('"id": 1,', '"id": 1'), "a.txt")


def test_records_with_no_text_field_are_refused_with_their_fields(read):
    with pytest.raises(TfmError, match=r"'tags'.*--field"):
        read('{"tags": ["a"], "scores": []}\n' * 2, "a.jsonl")


def test_half_an_emoji_is_replaced_with_notice(read):
    assert read('{"text": "so \\ud83d"}', "a.jsonl") == ["so \ufffd"]
    assert "replaced" in read.notices[0]


@pytest.mark.posix
def test_a_pipe_can_be_read_twice(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[GERMAN.encode()], daemon=True)
    writer.start()
    corpus = Corpus([pipe])
    assert documents(corpus) == documents(corpus) == [GERMAN]


def test_a_folder_is_read_in_order_and_a_looping_link_is_left(tmp_path):
    for name in ["b.txt", "a/z.md", "empty.txt", ".git/config", "settings.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text({"empty.txt": "", "settings.json": '{"a": 1}'}.get(name, name))
    (tmp_path / "loop").symlink_to(tmp_path)
    notices = []
    assert documents(Corpus([tmp_path], notify=notices.append)) == ["a/z.md", "b.txt"]
    assert "skipped 3 " in notices[0]


@pytest.mark.parametrize(
    ("name", "data", "lines"),
    [
        ("a.txt", "a\r\n\r\n b \r\n", ["a", "", " b "]),
        ("a.txt", "a\r\rb", ["a", "", "b"]),
        ("a.txt", "a\u2028b\x0bc\x85d\re\nf\ng\n", ["a\u2028b\x0bc\x85d\re", "f", "g"]),
        ("a.txt", '{"text": "a"}\n', ['{"text": "a"}']),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ""}\n', ["a", ""]),
        ("a.csv", "Prompt\na, b\n", ["a, b"]),
    ],
)
def test_lines_end_only_at_line_ends(tmp_path, name, data, lines):
    (tmp_path / name).write_bytes(data.encode())
    assert list(read_lines(tmp_path / name)) == lines


@pytest.mark.parametrize(
    "setting",
    [{"encoding": "utf-9"}, {"encoding": "base64"}, {"input_format": "json"}, {"delimiter": ",,"}],
)
def test_a_wrong_setting_names_its_flag(setting):
    with pytest.raises(UsageError, match="--" + next(iter(setting)).replace("_", "-")):
        ReadSettings(**setting)
