"""Subtitles, notebooks, tables with one long column, named fields and lists."""

import inspect
import json
import random
import textwrap

import pytest

from tests.support.texts import scramble, table
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.settings import ReadSettings
from tfm.tokenizer.readers.small_files import read_named


@pytest.fixture
def corpus(tmp_path):
    def make(text, name="a.txt", lists="never", **settings):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        settings, notify = ReadSettings(**settings), make.notices.append
        return Corpus([tmp_path / name], settings, notify, lists=lists)

    make.notices = []
    return make


SPOKEN = "Mind the café's step.\nFish & chips,\nat 10:30?\n1984\nYes.\n"
SRT = """1
00:00:01,000 --> 00:00:02,000
{\\an8}Mind the <font color="red">café's</font> step.

2
00:00:03,000 --> 00:00:04,000
<i>Fish & chips,</i>
at 10:30?

3
00:00:05,000 --> 00:00:06,000
1984

4
00:00:07,000 --> 00:00:08,000
Yes.
"""
VTT = """WEBVTT - A film
Kind: captions

STYLE
::cue { color: red }

opening
00:01.000 --> 00:02.000 align:start position:0%
<v Ann>Mind the café's step.</v>

NOTE The next cue
has two lines.

second-cue
00:03.000 --> 00:04.000
Fish &amp; chips,
at 10:30?

00:05.000 --> 00:06.000
1984

00:07.000 --> 00:08.000
Yes.
"""
ROLLING = """WEBVTT

00:00:01.000 --> 00:00:02.000
\x20
Mind<00:00:01.200><c> the</c><00:00:01.400><c> café's</c><00:00:01.600><c> step.</c>

00:00:02.000 --> 00:00:03.000
Mind the café's step.
Fish<00:00:02.200><c> &amp; chips,</c>

00:00:03.000 --> 00:00:04.000
at 10:30?

00:00:05.000 --> 00:00:06.000
1984

00:00:07.000 --> 00:00:08.000
Yes.
"""
ASS = "[Script Info]\nScriptType: v4.00+\n\n[Events]\n" + "".join(
    f"Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{{\\i1}}{line}\n"
    for line in SPOKEN.splitlines()
)
SBV = "".join(f"0:00:01.000,0:00:02.000\n{line}\n\n" for line in SPOKEN.splitlines())
MICRODVD = "".join(f"{{10}}{{50}}{line}\n" for line in SPOKEN.splitlines())


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.srt", SRT),
        ("a.SRT", SRT.replace("\n", "\r\n").encode("utf-16")),
        ("a.txt", SRT),
        ("a.vtt", VTT),
        ("unnamed", VTT.encode("utf-8-sig")),
        ("auto.vtt", ROLLING),
        ("a.ass", ASS),
        ("joined.srt", SRT.replace("\n3\n", "\n\ufeff1\n")),
        ("a.sbv", SBV),
        ("a.sub", MICRODVD),
        ("a.sub", "{1}{1}23.976\n" + MICRODVD),
    ],
    ids=range(11),
)
def test_subtitles_give_only_their_words(corpus, name, data):
    assert list(corpus(data, name).documents()) == [SPOKEN]
    (notice,) = corpus.notices
    assert "subtitles" in notice and "--input-format text" in notice


def test_a_table_that_begins_with_times_is_a_table(corpus):
    rows = [("0:00:01.000", "0:00:02.000", said) for said in ("Mind the step.", "Which one?")]
    assert list(corpus(table(rows), "a.csv").documents()) == ["Mind the step.", "Which one?"]


def test_what_only_resembles_markup_stays_in_subtitles(corpus):
    said = "If a < b and c > d, {sighs} look in C:\\home."
    assert list(corpus(SRT.replace("Yes.", said), "a.srt").documents()) == [
        SPOKEN.replace("Yes.", said)
    ]


PICTURE = "iVBORw0KGgo" * 30
CELLS = [
    {"cell_type": "markdown", "source": ["# Rain\n", f"![map](data:image/png;base64,{PICTURE})"]},
    {"cell_type": "code", "source": "plot(rain)", "outputs": [{"data": {"image/png": PICTURE}}]},
    {"cell_type": "code", "source": [], "outputs": []},
]
NOTEBOOK = json.dumps(
    {"cells": [c | {"metadata": {}} for c in CELLS], "metadata": {}, "nbformat": 4}, indent=1
)


@pytest.mark.parametrize("name", ["a.ipynb", "a.json", "unnamed"])
def test_a_notebook_gives_its_prose_and_code(corpus, name):
    assert list(corpus(NOTEBOOK, name).documents()) == ["# Rain\n![map]()\n\nplot(rain)\n"]
    (notice,) = corpus.notices
    assert "notebook" in notice and "--input-format text" in notice


@pytest.mark.parametrize(("name", "text"), [("a.srt", SRT), ("a.ipynb", NOTEBOOK)], ids=range(2))
def test_a_flag_reads_them_as_they_stand(corpus, name, text):
    assert list(corpus(text, name, input_format="text").documents()) == [text]
    assert not corpus.notices


@pytest.mark.parametrize("name", ["a.srt", "a.vtt", "a.ass", "a.ipynb"])
def test_a_file_that_is_not_what_its_name_says_is_refused(corpus, name):
    with pytest.raises(TfmError, match=f"{name}.*--input-format text"):
        corpus("Just some words.\n", name)


def test_a_folder_of_subtitles_gets_one_notice(tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.srt").write_text(SRT, "utf-8")
    notices = []
    assert list(Corpus([tmp_path], notify=notices.append).documents()) == [SPOKEN] * 4
    assert len(notices) == 1 and "and 3 more" in notices[0]


REVIEWS = [
    "The soup was cold, but the bread made up for it.",
    "We waited an hour and\nleft hungry.",
]
ROWS = [("Place", "Link", "Verdict", "Stars")] + [
    ("The Old Mill", "https://example.org/" + "x" * 200, review, 3) for review in REVIEWS
]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_the_one_column_of_long_text_is_used_and_announced(corpus, name):
    records = "\n".join(json.dumps(dict(zip(ROWS[0], row, strict=True))) for row in ROWS[1:])
    assert list(corpus(table(ROWS) if name == "a.csv" else records, name).documents()) == REVIEWS
    assert "'Verdict'" in corpus.notices[-1] and "--field" in corpus.notices[-1]


@pytest.mark.parametrize(
    ("header", "line", "delimiter"),
    [
        (("歌名", "歌词"), "小船慢慢地漂过安静的港口和灯塔", ","),
        (("Песня", "Текст песни"), "Лодка плывёт, маяк горит, и гавань тихо спит", ";"),
    ],
)
def test_a_header_in_another_language_is_not_learned(corpus, header, line, delimiter):
    text = table([header, *[(header[0][:2], line)] * 3], delimiter)
    assert list(corpus(text, "a.csv").documents()) == [line] * 3


def test_a_long_credit_is_not_taken_for_the_text(corpus):
    credit = "CC-BY 4.0, by the people of the Old Mill and their many friends"
    with pytest.raises(TfmError, match="--field"):
        corpus(table([("Go.", "Geh.", credit), ("Sit.", "Sitz.", credit)], "\t"), "a.tsv")


def test_two_columns_of_long_text_are_refused(corpus):
    with pytest.raises(TfmError, match=r"'Pros'.*'Cons'.*--field"):
        corpus(table([("Pros", "Cons"), REVIEWS, REVIEWS[::-1]]), "a.csv")


@pytest.mark.parametrize(
    "text",
    [
        "Text,Answer\nGive it to, Mary\n",
        'A title\n\nanswer; text\n" Mary"; Give it to\n',
        '{"text": "Give it to", "ANSWER": " Mary", "other": [1]}\n',
    ],
)
def test_named_fields_keep_their_spaces(tmp_path, text):
    (tmp_path / "a").write_text(text)
    ((place, row),) = read_named(tmp_path / "a", ["text", "answer", "versus"])
    assert row == {"text": "Give it to", "answer": " Mary", "versus": ""} and "record 1" in place
    with pytest.raises(TfmError, match="'prompt'"):
        list(read_named(tmp_path / "a", ["prompt"]))


NAMES = "odile bram yusuf ines tomas wren kaito mirela oskar ada noor pablo o'neil jean-luc".split()  # noqa: SIM905
TITLES = """The Salt Road|A House with No Doors|Where Did You Put the Moon?|Winter, Again
Night Ferry to Bergen (1998)|I Was a Lighthouse Keeper|Small Engines: The Return|Paper Tigers
All My Clocks Are Wrong|Notes from the Long Field|Seven Wet Sundays|The Last Beekeeper"""
HEADLINES = """How to mend a bicycle chain|Storm closes the coast road for a second day this week
Ten soups for winter|Council votes on new library hours|Why bread goes stale in the fridge
Rare owl seen|A short history of the paper clip and its many rivals|Ferry fares to rise
School choir wins national prize|Notes on pruning|Market moves indoors|Bridge reopens in May"""
VERSE = """The tide comes in across the stones,|And lifts the weed, and wets the wall;
The harbour bell in muffled tones|Is all that answers to my call.|I walk the quay from end to end,
And count the boats that ride the swell;
No letter came from any friend,|No stranger had a tale to tell.
The lamps go out along the street,|The gulls are sleeping on the mast;
I hear the echo of my feet,|And turn for home and bed at last."""
SHORT_VERSE = "all night|the rain|on my|roof|and you|asleep|while I|count|each drop|as if|a coin"
PROSE = " ".join(VERSE.replace("|", " ").split()).capitalize() * 3


def lines(text):
    return text.replace("|", "\n") + "\n"


LISTS = {
    "names": "\n".join(NAMES),
    "double-spaced": "\r\n\r\n".join(NAMES),
    "padded": "".join(f"  {name} \n" for name in NAMES),
    "full names": "\n".join(f"{a} {b} {a}".title() for a in NAMES for b in NAMES[:3]),
    "titles": lines(TITLES),
    "headlines": lines(HEADLINES),
    "exclamations": lines(TITLES.replace("s|", "s!|").replace("d|", "d?|")),
    "lower-case titles": "\n".join(
        " ".join(random.Random(n).sample(NAMES, 2 + n % 4)) for n in range(200)
    ),
    "sections": "\n\n".join("\n".join(name + end for name in NAMES) for end in "aeo"),
    "katakana names": "\n".join(scramble("カキクラリルン", 6, seed) for seed in range(40)),
    "chinese names": "\n".join(scramble("王李张刘伟芳娜敏静", 3, seed) for seed in range(40)),
}
NOT_LISTS = {
    "verse": lines(VERSE),
    "lyrics": lines(VERSE.lower().translate(dict.fromkeys(b",.;"))),
    "short verse": lines(SHORT_VERSE),
    "stanzas": "\n\n".join("\n".join(NAMES[n : n + 3]) for n in range(0, 12, 3)),
    "chinese verse": "\n".join(scramble("山水风月花鸟云天", 7, seed) for seed in range(40)),
    "wrapped prose": textwrap.fill(PROSE, 60),
    "narrow prose": textwrap.fill(PROSE, 24),
    "sentences": "".join(f"{name} is here.\n" for name in NAMES),
    "python": inspect.getsource(textwrap),
    "shell": "\n".join(f"cd {name}\nls -l" for name in NAMES),
    "imports": "\n".join(f"import {name}" for name in sorted(NAMES)),
    "settings": "\n".join(f"{name}: yes" for name in NAMES),
    "dna": textwrap.fill(scramble("ACGT", 3000), 60),
    "one line, repeated": "hello world\n" * 50,
}


@pytest.mark.parametrize("name", LISTS)
def test_a_list_is_found_and_each_item_is_a_document(corpus, name):
    found = corpus(LISTS[name], lists="detect")
    assert found.kind == "lines" and "--input-format text" in corpus.notices[0]
    assert list(found.documents()) == [s.strip() for s in LISTS[name].splitlines() if s.strip()]
    assert corpus(LISTS[name]).kind == "text"
    assert corpus(LISTS[name], lists="detect", input_format="text").kind == "text"


@pytest.mark.parametrize("name", NOT_LISTS)
def test_prose_verse_and_code_are_lists_only_on_request(corpus, name):
    assert corpus(NOT_LISTS[name], lists="detect").kind == "text" and not corpus.notices
    assert corpus(NOT_LISTS[name], input_format="lines").kind == "lines"
    assert corpus(NOT_LISTS[name], lists="always").kind == "lines"


def test_a_source_file_is_never_a_list(corpus):
    assert corpus("\n".join(NAMES), "constants.py", "detect").kind == "text"


@pytest.mark.parametrize("header", ["text", "Name"])
def test_a_column_of_names_is_a_list(corpus, header):
    counts = ["n/a" if n == 5 else f"{n}.5E+03" for n in range(len(NAMES))]
    rows = [(name + " " * (n == 3), "yes", counts[n]) for n, name in enumerate(NAMES)]
    found = corpus(table([(header, "Popular", "Count"), *rows]), "a.csv", "detect")
    assert found.kind == "lines" and list(found.documents()) == NAMES
