"""What is held out for validation, read back from the run's own token files."""

import json
import random

import pytest

from tests.support.training import TINY, config, sentences
from tfm.model import api
from tfm.model.storage.tokens import read_tokens
from tfm.model.training.data import split


def words(count, seed, letters="abcdefghijklmnop"):
    draw = random.Random(seed)
    return ["".join(draw.choices(letters, k=draw.randint(4, 8))) for _ in range(count)]


def prose(count, seed, letters="abcdefghijklmnop"):
    some = words(10 * count, seed, letters)
    return "".join(" ".join(some[at : at + 10]) + ".\n" for at in range(0, len(some), 10))


@pytest.fixture
def sides(tfm, tmp_path):
    """Train for a step, and return each side's documents and the notices."""

    def run(*data, vocabulary=257):
        flags = ("--steps", 1, "--vocab-size", vocabulary, *TINY)
        done = tfm("train", *data, "-o", tmp_path / "run", *flags)
        assert done.code == 0, done.err
        decode = api.load(tmp_path / "run").tokenizer.decode
        texts = (decode(read_tokens(tmp_path / "run", s).tolist()) for s in ("train", "valid"))
        return *([d for d in text.split("<|endoftext|>") if d] for text in texts), done.err

    return run


def test_a_licence_at_the_end_is_not_the_validation_text(tmp_path, sides):
    book = prose(3600, 0) + prose(400, 1, "XYZ")
    (tmp_path / "book.txt").write_text(book)
    (train,), (valid,), _ = sides(tmp_path / "book.txt")
    assert sorted((train + valid).splitlines()) == sorted(book.splitlines())
    assert len(valid) / len(book) == pytest.approx(0.05, abs=0.005)
    assert sum(map(str.isupper, valid)) / len(valid) < 0.25
    assert {5 * book.index(line) // len(book) for line in valid.splitlines()} == {0, 1, 2, 3, 4}


def test_the_tokenizer_never_sees_the_validation_text(tmp_path, sides):
    own_words = sorted(set(words(60, 0)))
    rows = (json.dumps({"text": f" {word}" * 20}) + "\n" for word in own_words)
    (tmp_path / "rows.jsonl").write_text("".join(rows))
    train, valid, _ = sides(tmp_path / "rows.jsonl", vocabulary=2000)
    encode = api.load(tmp_path / "run").tokenizer.encode
    assert all(len(encode(text)) == 20 for text in train)
    assert valid and all(len(encode(text)) > 20 for text in valid)


@pytest.mark.parametrize("format", ["text", "lines"])
def test_a_sorted_list_is_validated_from_a_to_z(tmp_path, sides, format):
    (tmp_path / "words.txt").write_text("\n".join(sorted(words(20_000, 0))))
    _, valid, _ = sides(tmp_path / "words.txt", "--input-format", format)
    assert len({word[0] for word in "\n".join(valid).split()}) >= 12  # of 16


def test_unlike_files_all_have_a_share(tmp_path, sides):
    (tmp_path / "books").mkdir()
    for letters in ("abc", "def", "ghi"):
        (tmp_path / "books" / f"{letters}.txt").write_text(prose(500, 0, letters))
    train, valid, _ = sides(tmp_path / "books")
    for side in (train, valid):  # and each file still ends where it did
        assert ["".join(sorted(set(text) - set(" .\n"))) for text in side] == ["abc", "def", "ghi"]


@pytest.mark.parametrize("lines", [1, 60], ids=["short", "long"])
def test_copies_stay_on_one_side_and_are_counted(tmp_path, sides, lines):
    records = [prose(lines, seed) for seed in range(50)] * 4
    random.Random(0).shuffle(records)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": r}) + "\n" for r in records))
    train, valid, notices = sides(tmp_path / "rows.jsonl")
    assert valid and not set(train) & set(valid) and sorted(train + valid) == sorted(records)
    assert "150 of 200 documents are copies" in notices
    assert config(tmp_path / "run")["training"]["data"]["copies"] == 150


def test_a_text_that_is_in_its_file_twice_is_pointed_out(tmp_path, sides):
    (tmp_path / "twice.txt").write_text(prose(500, 0) + "Second edition\n" * 9 + prose(500, 0))
    assert "long lines are also trained on" in sides(tmp_path / "twice.txt")[2]


@pytest.mark.parametrize("text", [sentences(2000), prose(500, 0)], ids=["grammar", "prose"])
def test_an_ordinary_text_gets_no_warning(tmp_path, sides, text):
    (tmp_path / "book.txt").write_text(text)
    assert sides(tmp_path / "book.txt")[2].startswith("Plan")


def test_one_record_repeated_trains_with_a_warning(tmp_path, sides):
    (tmp_path / "rows.jsonl").write_text('{"text": "All work and no play."}\n' * 100)
    train, valid, notices = sides(tmp_path / "rows.jsonl")
    assert (len(train), len(valid)) == (90, 10) and "flatters" in notices


def test_boilerplate_never_fills_the_validation_set():
    for seed in range(40):
        parts = words(200, seed) + [f"Subscribe {seed}"] * 100
        held_out = split.HeldOut(((part, 1) for part in parts), 30)
        assert sum(held_out.holds(*numbered) for numbered in enumerate(parts)) == 30


def test_bounding_the_memory_changes_no_choice(monkeypatch):
    parts, choices = words(3000, 0) * 2, []
    for most in (10**6, 100):
        monkeypatch.setattr(split, "_MOST_CANDIDATES", most)
        held_out = split.HeldOut(((part, 1) for part in parts), 150)
        choices.append([part for n, part in enumerate(parts) if held_out.holds(n, part)])
    assert choices[0] == choices[1] and len(choices[0]) == 150
