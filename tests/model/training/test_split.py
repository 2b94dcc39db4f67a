"""What is held out for validation, read back from the run's own token files."""

import json
import random
import textwrap

import pytest

from tests.support.training import TINY, config, sentences
from tfm.model import api
from tfm.model.data import split
from tfm.model.storage.tokens import read_tokens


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


def edited(text):
    """Other case and line breaks, and one word in twelve changed."""
    changed = ["other" if at % 12 == 0 else word for at, word in enumerate(text.upper().split())]
    return textwrap.fill(" ".join(changed), 50)


def share_seen(valid, train):
    """Of the runs of three words."""
    held, trained = (set(zip(w, w[1:], w[2:], strict=False)) for w in map(plain, (valid, train)))
    return len(held & trained) / len(held)


def plain(text):
    return "".join(text).lower().replace(".", "").split()


@pytest.mark.parametrize("copy", [str, edited])
def test_a_text_that_is_in_its_file_twice_is_validated_on_unseen_text(tmp_path, sides, copy):
    (tmp_path / "twice.txt").write_text(prose(500, 0) + "Second edition\n" + copy(prose(500, 0)))
    train, valid, notices = sides(tmp_path / "twice.txt")
    assert share_seen(valid, train) < 0.15 and "copies" in notices
    assert len(valid[0]) > 3000 and len(train[0]) > 50_000


def test_a_few_near_copies_are_not_scored_and_the_training_data_stays_whole(tmp_path, sides):
    seen, new = [prose(3, n) for n in range(40)], [prose(3, n) for n in range(50, 56)]
    for name, texts in (("a", seen), ("b", [*new, edited(seen[3]), seen[7]])):
        (tmp_path / f"{name}.jsonl").write_text(
            "".join(f"{json.dumps({'text': t})}\n" for t in texts)
        )
    train, valid, notices = sides(tmp_path / "a.jsonl", "--valid", tmp_path / "b.jsonl")
    assert (train, valid) == (seen, new) and "not scored" in notices


def test_validation_text_that_was_copied_from_the_training_text_leaves_it(tmp_path, sides):
    (tmp_path / "all.txt").write_text(prose(300, 0) + prose(30, 1) + prose(100, 2))
    (tmp_path / "part.txt").write_text(prose(30, 1))
    train, valid, _ = sides(tmp_path / "all.txt", "--valid", tmp_path / "part.txt")
    assert valid == [prose(30, 1)] and share_seen(valid, train) < 0.05


def test_valid_inside_the_training_folder_is_not_trained_on(tfm, tmp_path, sides):
    (books := tmp_path / "books").mkdir()
    (books / "one.txt").write_text(prose(100, 0))
    (books / "other.txt").write_text(prose(20, 1))
    assert sides(books, "--valid", books / "other.txt")[:2] == ([prose(100, 0)], [prose(20, 1)])
    done = tfm("train", books / "one.txt", "--valid", books / "one.txt", "--dry-run")
    assert done.code == 2 and "both the training and the validation" in done.err


@pytest.mark.parametrize("format", ["text", "lines"])
def test_a_copy_of_the_training_file_is_refused_as_valid(tfm, tmp_path, format):
    (tmp_path / "a.txt").write_text(prose(100, 0))
    (tmp_path / "b.txt").write_text(prose(100, 0).upper())
    flags = ("--valid", tmp_path / "b.txt", "--input-format", format, "--dry-run")
    done = tfm("train", tmp_path / "a.txt", *flags)
    assert done.code == 1 and "copies of nearly all" in done.err


def test_the_splits_of_a_folder_are_honoured(tmp_path, sides):
    (folder := tmp_path / "set").mkdir()
    for seed, name in enumerate(("train", "validation", "test")):
        (folder / f"{name}.csv").write_text("text\n" + prose(40, seed))
    train, valid, _ = sides(folder, "--input-format", "csv")
    assert (train, valid) == (prose(40, 0).splitlines(), prose(40, 1).splitlines())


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


def test_no_record_is_learned_with_its_middle_cut_out(tmp_path, sides):
    shared = [prose(1, n).strip() for n in range(20)]
    seen = [f"{' '.join(words(2, n))} {text}" for n, text in enumerate(shared, 100)]
    new = [prose(1, n).strip() for n in range(200, 260)]
    for name, texts in (("a", seen + new), ("b", shared)):
        rows = (json.dumps({"text": text}) + "\n" for text in texts)
        (tmp_path / f"{name}.jsonl").write_text("".join(rows))
    assert sides(tmp_path / "a.jsonl", "--valid", tmp_path / "b.jsonl")[:2] == (new, shared)
