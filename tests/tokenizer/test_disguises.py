"""Records, labels and gaps that could pass for running text."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.texts import table
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.known_layouts import KNOWN
from tfm.tokenizer.readers.settings import ReadSettings

TEXTS = [f"The ferry left at {hour} today." for hour in range(12)]
MOODS = ["calm", "cross"] * 6


@pytest.fixture
def read(tmp_path):
    def make(name, text=None, lists="detect", **settings):
        if text is not None:
            (tmp_path / name).write_text(text, "utf-8")
        return Corpus([tmp_path / name], ReadSettings(**settings), layouts=KNOWN, lists=lists)

    return make


def lines(form):
    rows = enumerate(zip(TEXTS, MOODS, strict=True))
    return "".join(form.format(n=n, text=text, mood=mood) + "\n" for n, (text, mood) in rows)


def labelled(corpus):
    return [(example["text"], example["label"]) for example in corpus.examples()]


@pytest.mark.parametrize(
    ("form", "column"), [("{mood}\t{text}", "1"), ("{text};{mood}", "2"), ("{mood}|{text}", "1")]
)
def test_labels_in_a_plain_file_are_not_learned_as_text(read, form, column):
    with pytest.raises(TfmError, match=f"--label {column}"):
        read("a.txt", lines(form))
    assert labelled(read("a.txt", label=column)) == list(zip(TEXTS, MOODS, strict=True))
    assert list(read("a.txt", input_format="text").documents()) == [lines(form)]
    assert list(read("a.txt", lists="always").documents()) == lines(form).splitlines()


@pytest.mark.parametrize("form", ["\t{text}", "{text}; {text}", "{text}\t", "{mood}\t{text}\n"])
def test_prose_with_tabs_or_semicolons_stays_text(read, form):
    assert list(read("a.txt", lines(form)).documents()) == [lines(form)]


def test_fasttexts_lines_are_labelled_texts(read):
    found = read("a.txt", lines("__label__{mood} {text}"))
    assert labelled(found) == list(zip(TEXTS, MOODS, strict=True))
    assert list(read("a.txt", field="text").documents()) == TEXTS


def test_folders_that_are_labels_are_not_dropped(read, tmp_path):
    for label, text in zip(["pos", "neg"], TEXTS, strict=False):
        (tmp_path / "films" / label).mkdir(parents=True)
        (tmp_path / "films" / label / "1.txt").write_text(text, "utf-8")
    with pytest.raises(TfmError, match=r"neg and pos.*--input-format text"):
        read("films")
    assert sorted(read("films", input_format="text").documents()) == TEXTS[:2]
    assert list(read("films/pos").documents()) == TEXTS[:1]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_web_page_in_place_of_the_data_is_refused(read, name):
    page = "<!DOCTYPE html>\n<html>\n" + lines("<p>{text}</p>")
    with pytest.raises(TfmError, match="web page"):
        read(name, page)
    assert list(read("a.html", page).documents()) == [page]


@pytest.mark.parametrize("mark", ["#N/A", "#REF!", "NULL", "nan"])
def test_a_mark_for_a_missing_value_is_not_learned(read, mark):
    rows = [("id", "text"), *enumerate([*TEXTS, mark])]
    assert list(read("a.csv", table(rows)).documents()) == TEXTS


def test_null_is_a_word_among_words(read):
    words = ["nil", "null", "nan", "none"]
    assert list(read("a.csv", table([("id", "text"), *enumerate(words)])).documents()) == words


def test_messages_that_are_spelled_in_a_string_keep_their_roles(read, tmp_path):
    messages = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At six."}]
    record = {"messages": json.dumps(messages, indent=1)}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    for found in read("a.parquet"), read("a.jsonl", json.dumps(record)):
        assert next(found.conversations()).messages == messages


def test_twitters_archive_gives_the_tweets(read):
    tweets = [{"tweet": {"id": str(n), "full_text": text}} for n, text in enumerate(TEXTS)]
    found = read("tweets.js", "window.YTD.tweets.part0 = " + json.dumps(tweets, indent=2))
    assert list(found.documents()) == TEXTS


def test_facebooks_export_gets_its_accents_back(read):
    garbled = "Un café ☕".encode().decode("latin-1")
    export = {"messages": [{"sender_name": "Ana", "timestamp_ms": 1, "content": garbled}]}
    found = read("a.json", json.dumps(export), field="messages.content")
    assert list(found.documents()) == ["Un café ☕"]


def test_telegrams_styled_text_is_one_text(read):
    texts = [*TEXTS, ["See ", {"type": "bold", "text": "me"}, "."]]
    export = {"messages": [{"id": n, "text": text} for n, text in enumerate(texts)]}
    assert list(read("a.json", json.dumps(export)).documents()) == [*TEXTS, "See me."]


def test_the_remedy_for_an_unknown_verdict_leaves_the_bad_answers_out(read):
    rows = [("When?", text, "👍👎"[n % 2]) for n, text in enumerate(TEXTS)]
    with pytest.raises(TfmError, match="'thumbs' approves, name it keep"):
        read("a.csv", table([("question", "answer", "thumbs"), *rows]))
    found = read("a.csv", table([("question", "answer", "keep"), *rows]))
    assert [chat.messages[-1]["content"] for chat in found.conversations()] == TEXTS[::2]


@pytest.mark.parametrize(
    ("others", "remedy"),
    [
        (lambda n: {"stars": n % 3, "useful": n * 5 % 7}, "--label stars"),
        (lambda n: {"role": ["user", "assistant"][n % 2]}, "list of 'messages'"),
        (lambda n: {"is_test": n % 4 == 0}, "named split"),
    ],
)
def test_a_refusal_names_the_likely_use_of_a_field(read, others, remedy):
    records = [{"text": text} | others(n) for n, text in enumerate(TEXTS)]
    with pytest.raises(TfmError, match=remedy):
        read("a.jsonl", "\n".join(map(json.dumps, records)))
