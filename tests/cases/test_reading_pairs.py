"""Files of pairs that break tools like this one, each through `tfm train`."""

import csv
import re
from pathlib import Path

import pytest

from tests.support.texts import PAIRS, table
from tfm.tokenizer.common.limits import MAX_SENTENCE

HUNDRED = [(f"{n}. {PAIRS[n % 6][0]}", f"{n}. {PAIRS[n % 6][1]}") for n in range(100)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def aligned(pairs):
    for name, side in zip(["en.txt", "de.txt"], zip(*pairs, strict=True), strict=True):
        Path(name).write_bytes("".join(f"{line}\n" for line in side).encode())
    return ["--source", "en.txt", "--target", "de.txt"]


def tabled(text):
    Path("pairs.csv").write_bytes(text.encode())
    return ["--pairs", "pairs.csv"]


@pytest.fixture
def train(tfm):
    """One step of training. Equal tokenizers and weights show that equal pairs were read."""

    def run(arguments):
        output = Path(f"run{len(list(Path().glob('run*')))}")
        result = tfm(
            "train", *arguments, "-o", output, "--steps", 1, "--seed", 0, "--device", "cpu"
        )
        assert result.code == 0, result.err
        return [
            (output / name).read_bytes() for name in ("tokenizer.json", "model.safetensors")
        ], result.err

    return run


def test_100_lines_against_99_are_refused_with_both_counts(tfm):
    arguments = aligned(HUNDRED)
    Path("de.txt").write_text("Satz\n" * 99)
    result = tfm("train", *arguments, "-o", "run", "--steps", 1)
    assert result.code == 1 and "100 lines" in result.err and "has 99" in result.err
    assert not Path("run").exists()


def test_a_line_separator_or_tab_inside_a_sentence_shifts_nothing(train):
    pairs = [("One\u2028line.", "Eine Zeile."), ("One tab.", "Ein\tTab.\x85Ja."), *HUNDRED]
    assert train(aligned(pairs))[0] == train(tabled(table([("source", "target"), *pairs])))[0]


def test_a_blank_or_overlong_side_drops_the_pair_and_is_counted(train):
    bad = [("Nothing.", ""), (" ", "Nichts."), ("Long.", "lang " * MAX_SENTENCE)]
    learned, notices = train(aligned(HUNDRED[:10] + bad + HUNDRED[10:]))
    assert "2 pairs with a blank side" in notices and "1 pair with a side of over" in notices
    assert learned == train(aligned(HUNDRED))[0]


def test_an_untidy_table_gives_the_clean_pairs_or_names_the_ambiguity(train, tfm):
    rows = [["My sentences"], [], ["SOURCE", "Target"], *HUNDRED[:5], ["", ""], *HUNDRED[5:], []]
    untidy = table(rows, ";", quoting=csv.QUOTE_ALL).replace("\n", "\r\n")
    assert train(tabled(untidy))[0] == train(tabled(table([("source", "target"), *HUNDRED])))[0]
    result = tfm("train", *tabled("Yes, sir.;Ja.\nNo.;Nein, nie.\n"), "-o", "other", "--steps", 1)
    assert result.code == 1 and "--delimiter" in result.err


def test_a_third_column_of_credits_is_left_and_that_is_said(train):
    rows = [(*pair, f"CC-BY 4.0, sentence {n} by Ann") for n, pair in enumerate(HUNDRED)]
    learned, notices = train(tabled(table(rows, "\t")))
    assert "column 2 as the target" in notices and re.search("Left out +column 3", notices)
    assert learned == train(aligned(HUNDRED))[0]
