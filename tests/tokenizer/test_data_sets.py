"""Parquet, Arrow and Excel files, and the folders and splits that data sets come in."""

import datetime
import json
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.texts import ENGLISH, GERMAN, PAIRS, table
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.limits import MAX_LINE, MB
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers import source
from tfm.tokenizer.readers.known_layouts import KNOWN
from tfm.tokenizer.readers.settings import ReadSettings

HEADER = ("day", "text", "label")
ROWS = [(datetime.date(2024, 3, 1 + n), german, n % 3) for n, (_, german) in enumerate(PAIRS)]
COLUMNS = pa.table(dict(zip(HEADER, zip(*ROWS, strict=True), strict=True)))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "utf-8")


def records(path, **settings):
    return [e.record for e in Corpus([path], ReadSettings(**settings), layouts=KNOWN).examples()]


def save_arrow(path, new=pa.ipc.new_stream, columns=COLUMNS):
    with new(str(path), columns.schema) as file:
        file.write_table(columns)


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in (
        sheets or {"Read me": [["By Ann"]], "Data": [["Our data"], [], HEADER, *ROWS]}
    ).items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)


SAVERS = {
    "a.parquet": lambda path: pq.write_table(COLUMNS, path, row_group_size=4),
    "a.arrow": save_arrow,
    "a.feather": lambda path: save_arrow(path, pa.ipc.new_file),
    "a.xlsx": save_workbook,
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_binary_table_gives_the_records_of_its_csv_twin_under_any_name(name):
    write({"a.csv": table([HEADER, *ROWS])})
    SAVERS[name](name)
    assert records(name) == records("a.csv")
    assert records(Path(name).rename("unnamed")) == records("a.csv")


@pytest.mark.parametrize("name", SAVERS)
def test_a_binary_table_that_is_cut_short_is_refused(name):
    SAVERS[name](name)
    Path(name).write_bytes(Path(name).read_bytes()[:-150])
    with pytest.raises(TfmError, match=f"{name} is damaged"):
        records(name)


def test_a_cell_past_the_limit_is_refused():
    pq.write_table(pa.table({"text": ["a", "a" * (MAX_LINE + 1)]}), "a.parquet")
    with pytest.raises(TfmError, match=r"record 2 .* over the limit"):
        records("a.parquet")


def test_memory_does_not_grow_with_a_parquet_file():
    pq.write_table(pa.table({"text": [f"{n} {ENGLISH * 20}" for n in range(10_000)]}), "a.parquet")
    before, held = pa.total_allocated_bytes(), 0
    tracemalloc.start()
    size = 0
    for text in Corpus(["a.parquet"]).documents():
        size, held = size + len(text), max(held, pa.total_allocated_bytes() - before)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size > 20 * MB and held + peak < size / 2


def test_class_numbers_get_the_names_that_are_stored_with_them():
    features = {"label": {"_type": "ClassLabel", "names": ["low", "mid", "high"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(COLUMNS.replace_schema_metadata(metadata), "a.parquet")
    assert [record["label"] for record in records("a.parquet")] == ["low", "mid", "high"] * 2


def test_one_of_several_sheets_must_be_named():
    save_workbook("a.xlsx", First=[HEADER, *ROWS[:2]], Second=[HEADER, *ROWS[2:]])
    with pytest.raises(TfmError, match=r"'First', 'Second'.*--sheet"):
        records("a.xlsx")
    assert len(records("a.xlsx", sheet="second")) == 4


def test_a_saved_data_set_gives_its_data_alone():
    write({"set/README.md": ENGLISH, "set/dataset_dict.json": "{}", "set/load.py": "import os"})
    for split, rows in [("train", COLUMNS[:4]), ("test", COLUMNS[4:])]:
        write({f"set/{split}/state.json": '{"_split": "a b c"}'})
        save_arrow(f"set/{split}/data-00000-of-00001.arrow", columns=rows)
    corpus = Corpus(["set"], layouts=KNOWN)
    assert corpus.kind == "labels" and len(list(corpus.examples())) == 4
    assert len(list(corpus.other_split("test").examples())) == 2


def test_chats_keep_their_roles_beside_a_readme_and_are_refused_beside_other_text():
    write({"set/README.md": ENGLISH, "set/a.jsonl": '{"prompt": "Hi", "completion": "Hello"}'})
    assert Corpus(["set"], layouts=KNOWN).kind == "conversations"
    write({"set/notes.txt": ENGLISH})
    with pytest.raises(TfmError, match=r"notes\.txt"):
        Corpus(["set"], layouts=KNOWN)


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("Training/a.txt", "dev/a.txt", "Testing/b/c.txt"),
        (
            "data/train-00000-of-00002.txt",
            "data/validation-00000-of-00001-a1b2c3d4e5f60718.txt",
            "data/test1.txt",
        ),
        ("news_train.txt", "news_val.txt", "news_test.txt"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("news.train", "news.dev", "news.test"),
        ("train.en", "dev_matched.en", "test_2016_news.en"),
        ("traindata.txt", "newsdev2016.txt", "testset.txt"),
        ("book.txt", "validation.txt", "test.txt"),
    ],
)
def test_a_folders_splits_are_kept_apart(names):
    write({f"set/{name}": name for name in names})
    notices = []
    corpus = Corpus(["set"], notify=notices.append)
    found = [corpus, corpus.other_split("valid"), corpus.other_split("test")]
    assert [list(split.documents()) for split in found] == [[name] for name in names]
    assert len(notices) == 2
    assert list(Corpus(["set"], split="test").documents()) == [names[2]]
    assert len(list(Corpus(["set"], split=None).documents())) == 3


def test_a_wildcard_does_not_bring_in_the_test_file():
    write({"test.txt": "unseen", "train.txt": "seen"})
    assert list(Corpus(["test.txt", "train.txt"]).documents()) == ["seen"]
    assert list(Corpus(["test.txt"]).documents()) == ["unseen"]


def test_books_and_code_with_such_words_in_their_names_are_no_splits():
    names = ["The Night Train.txt", "The Test of Time.txt", "README.md", "test.py", "dev/a.md"]
    write({f"set/{name}": name for name in names})
    assert sorted(Corpus(["set"]).documents()) == sorted(names)


@pytest.mark.parametrize("name", ["split", "data_split", "usage"])
def test_a_column_may_say_which_split_a_row_is_in(name):
    splits = ["train"] * 150 + ["Test_hard", "validation"]
    write({"a.csv": table([("text", name), *((f"Row {n}.", s) for n, s in enumerate(splits))])})
    corpus = Corpus(["a.csv"], layouts=KNOWN)
    assert list(corpus.other_split("valid").documents()) == ["Row 151."]
    assert len(list(corpus.documents())) == 150
    assert list(Corpus(["a.csv"], split="test").documents()) == ["Row 150."]


def test_one_json_value_may_hold_the_splits():
    write({"a.json": json.dumps({"train": [{"text": "Seen."}], "test": [{"text": "Unseen."}]})})
    assert list(Corpus(["a.json"], layouts=KNOWN).documents()) == ["Seen."]


def test_the_validation_file_is_left_out_under_any_name():
    write({"set/a.txt": ENGLISH, "set/b.txt": GERMAN})
    Path("link.txt").hardlink_to("set/b.txt")
    assert list(Corpus(["set"], exclude=[Path("link.txt")]).documents()) == [ENGLISH]
    with pytest.raises(TfmError, match="--valid"):
        Corpus(["set/a.txt"], exclude=[Path("set")])


@pytest.mark.parametrize("size", [3, 50, 1000])
def test_an_end_marker_on_its_own_line_ends_a_document(monkeypatch, size):
    monkeypatch.setattr(source.Source._bytes, "__defaults__", (size,))
    inline = "x" * 120 + " it spells <|endoftext|> " + "y" * 120
    write({"a.txt": f"One.\n<|endoftext|>\n{inline}\nTwo.<|endoftext|>\nThree.\n<|endoftext|>"})
    assert list(Corpus(["a.txt"]).documents()) == ["One.\n", f"\n{inline}\nTwo.", "\nThree.\n"]


def test_the_current_folder_has_splits_too():
    write({"train.txt": "seen", "test.txt": "unseen"})
    assert list(Corpus(["."]).documents()) == ["seen"]
