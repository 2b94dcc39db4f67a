import csv
import json
import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.texts import ENGLISH, GERMAN, PAIRS, table
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.pairs import read_aligned, read_pairs
from tfm.tokenizer.readers.known_layouts import PAIRS as LAYOUTS
from tfm.tokenizer.readers.settings import DETECT, ReadSettings

HEADER = ("source", "target")
CLEAN = table([HEADER, *PAIRS])
PASTED = "".join(f"{a}\t{b}\n" for a, b in PAIRS)


def read_pair_table(path, settings=DETECT, notify=print):
    corpus = Corpus([path], settings, notify, layouts=LAYOUTS)
    corpus.announce_fields()
    return read_pairs(corpus)


@pytest.fixture
def read(tmp_path):
    """The pairs in a table with this content. Its notices gather in `read.notices`."""

    def run(text, name="pairs.csv", **settings):
        (tmp_path / name).write_bytes(text.encode())
        return read_pair_table(tmp_path / name, ReadSettings(**settings), run.notices.append)

    run.notices = []
    return run


def records(make):
    return "".join(json.dumps(make(a, b)) + "\n" for a, b in PAIRS)


TWINS = {
    "no header": table(PAIRS),
    "no header, semicolons": table(PAIRS, ";"),
    "pasted": PASTED,
    "title, no header": "My sentences\n\n" + PASTED,
    "title with a comma": "Exported, today\n" + CLEAN,
    "padded title": table([("Sentences", ""), ("", ""), HEADER, *PAIRS], ";"),
    "excel hint": "sep=|\n" + table([HEADER, *PAIRS], "|"),
    "swapped": table([("Target", "SOURCE"), *(pair[::-1] for pair in PAIRS)]),
    "more columns": table([("", *HEADER, "text"), *((1, *pair, "x") for pair in PAIRS)]),
    "languages": table([("id", "English", "de"), *((1, *pair) for pair in PAIRS)]),
    "unknown names": table([("before", "after"), *PAIRS], "\t"),
    "trailing delimiter": table((*pair, "") for pair in PAIRS),
    "header twice": table([HEADER, *PAIRS[:3]]) + "\ufeff" + table([HEADER, *PAIRS[3:]]),
    "records": records(lambda a, b: {"Answer": b, "Question": a}),
    "nested records": records(lambda a, b: {"translation": {"en": a, "de": b}}),
}


@pytest.mark.parametrize("twin", TWINS)
def test_twins_give_the_same_pairs(read, twin):
    assert read(TWINS[twin], "pairs") == PAIRS


cell = st.text(",;|\t\"\n ab\u2028é'", max_size=8).map(lambda text: f"x{text}.")


@given(
    pairs=st.lists(st.tuples(cell, cell), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.sampled_from(["", "A title\n", "\nA title\n\n"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_csv_writes_is_read_back(
    tmp_path_factory, pairs, delimiter, quoting, case, title, line_end, encoding
):
    # A line with a tab in it, inside quotes, cannot be told from a row between quotation marks.
    assume(delimiter != "\t" or not any(re.search("\n.*\t", text) for text in sum(pairs, ())))
    text = title + table([map(case, HEADER), *pairs], delimiter, quoting=quoting)
    path = tmp_path_factory.mktemp("table") / "pairs.csv"
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    assert read_pair_table(path) == pairs


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Stop," he said.', '"Halt", sagte er.'), ("Go on.", "Weiter.")],
        [("It opens.", '"Es beginnt.'), ("It goes on.", "Es geht."), ("It ends.", 'Es endet."')],
        [('"Whole."', '"Ganz."'), ('A "part".', 'Ein "Teil".')],
    ],
)
def test_quotation_marks_in_a_pasted_file_are_text(read, pairs):
    assert read("".join(f"{a}\t{b}\n" for a, b in pairs), "pairs.tsv") == pairs


def test_a_spreadsheets_cell_may_hold_code_that_is_indented_with_tabs(read):
    pairs = [("Say yes.", "if x:\n\tyes()"), ("Say no.", "no()")]
    assert read(table([HEADER, *pairs], "\t"), "pairs.tsv") == pairs


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([(*pair, f"CC-BY 2.0 #{n}") for n, pair in enumerate(PAIRS)], "column 1 to column 2"),
        ([(*pair, "Checked twice.") for pair in PAIRS], "column 1 to column 2"),
        ([(n, a, n + 9, b) for n, (a, b) in enumerate(PAIRS)], "column 2 to column 4"),
        ([("link", "old", "new"), *(("https://example.org", *p) for p in PAIRS)], "'old' to 'new'"),
    ],
)
def test_further_columns_are_passed_over_and_that_is_said(read, rows, said):
    assert read(table(rows, "\t"), "pairs.tsv") == PAIRS
    assert said in read.notices[-1] and "--source-field" in read.notices[-1]


def test_numbers_keep_their_spelling(read):
    assert read('{"input": "3/2", "output": 1.50}\n["x"]', "a.jsonl") == [("3/2", "1.50")]
    assert read('["3/2", 1.50]\n["1+1", 2]', "a.jsonl") == [("3/2", "1.50"), ("1+1", "2")]


def test_a_doubtful_first_row_is_announced_and_a_flag_settles_it(read):
    text = "singular,plural\nmouse,mice\nox,oxen\n"
    assert len(read(text)) == 3 and "--header" in read.notices[0]
    assert read(text, header=True) == [("mouse", "mice"), ("ox", "oxen")]
    assert read(text, source_field="plural") == [("mice", "mouse"), ("oxen", "ox")]
    assert read(CLEAN, header=False) == [HEADER, *PAIRS]


@pytest.mark.parametrize(
    ("text", "cause", "settings", "first"),
    [
        (
            "a, b.;c.\nd.;e, f.\n",
            "both ',' and ';'.*--delimiter",
            {"delimiter": ";"},
            ("a, b.", "c."),
        ),
        (
            "en,de,fr\nYes.,Ja.,Oui.\n",
            "'en', 'de'.*'fr'.*--source-field",
            {"source_field": "FR", "target_field": "en"},
            ("Oui.", "Yes."),
        ),
    ],
)
def test_an_ambiguity_names_the_flag_that_settles_it(read, text, cause, settings, first):
    with pytest.raises(TfmError, match=cause):
        read(text)
    assert read(text, **settings)[0] == first


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + '"Never closed,Nie\nMore.,Mehr.\n', "line 8: a quoted cell"),
        (CLEAN + "Yes, sir.,Ja.\nNo, sir.,Nein.\n", "2 of 8 rows have more than 2 cells.*line 8"),
        ("source,target\n", "empty"),
        ("\n", "empty"),
    ],
)
def test_a_broken_table_is_refused(read, text, cause):
    with pytest.raises(TfmError, match=cause):
        read(text)


def test_a_mistyped_field_lists_the_real_ones(read):
    with pytest.raises(TfmError, match=r"no field 'sorce'.*'source', 'target'"):
        read(CLEAN, source_field="sorce")


def test_one_row_with_a_cell_too_many_is_skipped_and_counted(read):
    assert read(PASTED + "A\ttab.\tEin Tab.\n" + PASTED, "pairs.tsv") == PAIRS * 2
    assert "1 of 13 rows" in read.notices[0] and "line 7" in read.notices[0]


def test_empty_lines_at_the_end_of_one_file_do_not_count(tmp_path):
    (tmp_path / "en").write_text(ENGLISH + "\n \n")
    (tmp_path / "de").write_text(GERMAN.strip(), "utf-16")
    assert read_aligned(tmp_path / "en", tmp_path / "de") == PAIRS
