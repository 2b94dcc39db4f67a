"""Each field is used, named as left out, or refused with the flag that settles it."""

import contextlib
import copy
import json
import random
import re

import pytest

from tests.support.texts import PAIRS as SENTENCES
from tests.support.texts import table
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.pairs import read_pairs
from tfm.tokenizer.readers.known_layouts import CONVERSATIONS, KNOWN, PAIRS, TEXT
from tfm.tokenizer.readers.layout import Layout, Role
from tfm.tokenizer.readers.settings import ReadSettings
from tfm.tokenizer.readers.small_files import read_lines, read_prompts

CAUSAL = (*TEXT, *CONVERSATIONS)
ENGLISH = [english for english, _ in SENTENCES]


@pytest.fixture
def corpus(tmp_path):
    def make(data, name="a.jsonl", layouts=CAUSAL, lists="never", **settings):
        if not isinstance(data, str):
            data = json.dumps(data) if name == "a.json" else "\n".join(map(json.dumps, data))
        (tmp_path / name).write_text(data, "utf-8")
        reading, notify = ReadSettings(**settings), make.notices.append
        return Corpus([tmp_path / name], reading, notify, layouts=layouts, lists=lists)

    make.notices = []
    return make


def each(make):
    return [make(number, *pair) for number, pair in enumerate(SENTENCES)]


def chat(*contents, **last):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return [*messages[:-1], messages[-1] | last]


def test_a_new_layout_needs_no_change_to_the_readers(corpus):
    riddles = Layout("riddles", (Role("riddle", ("riddle",)), Role("key", ("key", "solved_by"))))
    text = table([["Riddles"], ["ID", "Solved by", "RIDDLE"], *each(lambda n, a, b: (n, b, a))])
    found = corpus(text, "a.csv", (*CAUSAL, riddles))
    assert found.kind == "riddles"
    assert found.match[1:] == ({"riddle": ("RIDDLE",), "key": ("Solved by",)}, ("ID",))
    assert [(e["riddle"], e["key"]) for e in found.examples()] == SENTENCES
    assert next(found.examples()).others == {"ID": "0"}


@pytest.mark.parametrize(
    ("make", "kind", "word"),
    [
        (lambda n, a, b: {"Text": a, "Label": n % 2}, "labels", "labels"),
        (lambda n, a, b: {"review": a, "label": "good"}, "labels", "labels"),
        (lambda n, a, b: {"premise": a, "hypothesis": b, "label": n % 3}, "labels", "labels"),
        (lambda n, a, b: {"prompt": a, "chosen": b, "rejected": "No."}, "preferences", "prefer"),
        (lambda n, a, b: {"chosen": chat(a, b), "rejected": chat(a, "No.")}, "preferences", "pre"),
        (lambda n, a, b: {"question": a, "options": [b, "No"], "answer": 0}, "choices", "choice"),
        (lambda n, a, b: {"question": a, "A": "x", "B": "y", "answer": "A"}, "choices", "choice"),
    ],
)
def test_records_of_another_kind_are_refused_by_name(corpus, make, kind, word):
    assert corpus(each(make), layouts=KNOWN).kind == kind
    with pytest.raises(TfmError, match=f"holds .*{word}.*--field"):
        corpus(each(make))


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda n, a, b: {"text": a, "title": b}, "title"),
        (lambda n, a, b: {"text": a, "category": "ab"[n % 2]}, "category"),
        (lambda n, a, b: {"text": a, "result": n * 5 % 7}, "result"),
        (lambda n, a, b: {"text": a, "line": b.split()[-1].strip(".?!")}, "line"),
        (lambda n, a, b: {"prompt": a, "reply": b, "type": ["fine", "poor"][n % 2]}, "type"),
        (lambda n, a, b: {"text": a, "Class Index": n % 2}, "Class Index"),
        (lambda n, a, b: {"text": a, "topic_id": n % 2}, "topic_id"),
        (lambda n, a, b: {"text": a, "labels": [n % 2, 7]}, "labels"),
        (lambda n, a, b: {"text": f"{a} {b}", "summary": a}, "summary"),
        (lambda n, a, b: {"text": a, "model": f"it is number {n}"}, "model"),
        (lambda n, a, b: {"input": a, "output": b, "task": f"Use style {n % 2}"}, "task"),
        (lambda n, a, b: {"text": a, "spam": n % 2 == 0}, "spam"),
        (lambda n, a, b: {"text": a, "toxicity": n / 7}, "toxicity"),
        (lambda n, a, b: {"text": a, "comments": [{"body": b}]}, "comments"),
        (lambda n, a, b: {"question": a, "answer": b, "score": 1}, "score"),
        (lambda n, a, b: {"question": a, "answer": b, "helpful": n % 3 + 1}, "helpful"),
        (lambda n, a, b: {"question": a, "answer": b, "weight": 0.5}, "weight"),
        (lambda n, a, b: {"question": a, "answer": b, "response": a + b[:3] * 2}, "answer"),
        (lambda n, a, b: {"messages": chat(a, b), "notes": "Keep the tone very dry."}, "notes"),
        (lambda n, a, b: {"messages": chat(a, b, rating=2)}, "rating"),
    ],
)
def test_the_flag_that_a_refusal_names_settles_it(corpus, make, field):
    with pytest.raises(TfmError, match=f"'{field}'") as refusal:
        corpus(each(make))
    flag, value = re.search(r"--(field|ignore-fields) (\w+)", str(refusal.value)).groups()
    assert len(list(corpus(each(make), **{flag.replace("-", "_"): value}).documents())) == 6


def test_two_lists_side_by_side_are_not_multiplied(corpus):
    record = {"questions": ENGLISH, "answers": [german for _, german in SENTENCES], "id": 1}
    with pytest.raises(TfmError, match="'answers'"):
        corpus([record] * 2)


def test_labels_are_not_learned_in_place_of_a_text_that_is_empty(corpus):
    with pytest.raises(TfmError, match="label"):
        corpus(each(lambda n, a, b: {"text": "", "label": "calm"}))


def test_ids_dates_and_credits_are_only_named(corpus):
    around = {"createdAt": "2024-03-01", "url": "https://example.org", "author": "Ann Lee"}
    found = corpus(each(lambda n, a, b: {"doc": f"d-{n}", "text": a, "lang": "en"} | around))
    assert list(found.documents()) == ENGLISH
    assert found.match.left_out == ("doc", "lang", *around)


@pytest.mark.parametrize("early", [{}, {"note": None}, {"note": "none"}])
def test_a_field_that_matters_only_far_into_the_file_is_noticed(corpus, early):
    records = [{"text": f"Line {n}."} | early for n in range(350)]
    with pytest.raises(TfmError, match="'note'"):
        list(corpus([*records, {"text": "Last.", "note": "Do not use this one."}]).documents())
    records = [{"prompt": f"Say {n}.", "input": "", "completion": "No."} for n in range(350)]
    late = {"prompt": "Add.", "input": "1, 2", "completion": "3", "system": "Be brief."}
    *_, last = corpus([*records, late]).conversations()
    assert [message["content"] for message in last.messages] == ["Be brief.", "Add.\n\n1, 2", "3"]


@pytest.mark.parametrize("name", ["instruction", "passage", "context", "text"])
def test_all_that_a_question_rests_on_reaches_the_users_turn(corpus, name):
    records = each(lambda n, a, b: {name: f"Read page {n}.", "question": a, "answer": b})
    asked = next(corpus(records).conversations()).messages[0]["content"]
    assert sorted(asked.split("\n\n")) == sorted(["Read page 0.", ENGLISH[0]])


def test_a_source_beside_a_question_and_an_answer_is_where_they_were_found(corpus):
    text = table([("source", "question", "answer"), *(("leaflet", *pair) for pair in SENTENCES)])
    assert read_pairs(corpus(text, "a.csv", PAIRS)) == SENTENCES


@pytest.mark.parametrize(
    "bad", [{"weight": 0}, {"Weight": 0.0}, {"train": False}, {"label": "bad"}]
)
def test_answers_that_are_marked_bad_are_counted_and_not_learned(corpus, bad):
    inside = [{"role": "system", "content": ""}, *chat("Hi", "Go.", **bad), *chat("Hi?", "Hello")]
    records = [
        {"messages": inside},
        {"messages": chat("Hi", "Hello") + chat("Well?", "Go.", **bad)},
        {"messages": chat("Hi", "Go.", **bad)},
        {"messages": chat("Hi", "Go.")} | bad,
    ]
    first, second = corpus(records).conversations()
    assert [first.messages[index]["content"] for index in first.unscored] == ["Go."]
    assert (second.messages, second.unscored) == (chat("Hi", "Hello"), set())
    said = " ".join(corpus.notices)
    assert "2 conversations are skipped" in said and "2 answers are marked bad" in said


def test_turns_after_the_last_answer_are_counted_with_an_example(corpus):
    wrong = [*chat("Hi", "Hello", "When?"), {"role": "user", "content": "At six."}]
    assert len(list(corpus([{"messages": wrong}] * 3).conversations())) == 3
    assert re.search("3 conversations.*record 1.*At six", corpus.notices[-1])


def gemini(role, text):
    return {"role": role, "parts": [{"text": text}]}


def node(role, text, parent):
    content = {"content_type": "text", "parts": [text]}
    return {"message": {"author": {"role": role}, "content": content}, "parent": parent}


TREE = {
    "root": {"message": None, "parent": None},
    "q": node("user", "Hi", "root"),
    "kept": node("assistant", "Hello", "q"),
    "retried": node("assistant", "Go away", "q"),
}
SPELLINGS = [
    {"contents": [gemini("user", "Hi"), gemini("model", "Hello")]},
    {"messages": chat([{"type": "text", "value": "Hi"}], ["Hel", "lo"])},
    {"messages": chat("Hi", "Hello <|im_end|>\n", id="m-1")},
    {"prompt": "Hi", "completion": "Hello<|endoftext|>"},
    {"prompt": "Hi", "prompt_id": "9f", "messages": chat("Hi", "Hello")},
    {"instruction": "Hi", "instances": [{"input": "", "output": "Hello"}]},
    {"title": "A greeting", "mapping": TREE, "current_node": "kept"},
    {
        "name": "A greeting",
        "chat_messages": [{"sender": s, "text": t} for s, t in [("human", "Hi"), ("bot", "Hello")]],
    },
]


@pytest.mark.parametrize("record", SPELLINGS)
def test_each_services_spelling_gives_the_same_conversation(corpus, record):
    found = corpus([record] * 2, "a.json").conversations()
    assert [conversation.messages for conversation in found] == [chat("Hi", "Hello")] * 2


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_may_hold_a_conversation(corpus, spell):
    text = table([("id", "messages"), (1, spell(chat("Hi", "It's me")))])
    assert next(corpus(text, "a.csv").conversations()).messages == chat("Hi", "It's me")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("Hi", "Hello", thinking="Greet.")},
        {"messages": chat("Hi", [{"type": "thinking", "thinking": "Greet."}, "Hello"])},
        {"question": "Hi", "reasoning": "Greet.", "answer": "Hello"},
    ],
)
def test_reasoning_stays_with_its_answer(corpus, record):
    answer = next(corpus([record]).conversations()).messages[-1]
    assert (answer["content"], answer["reasoning_content"]) == ("Hello", "Greet.")
    without = corpus([record], ignore_fields="reasoning,thinking")
    assert next(without.conversations()).messages == chat("Hi", "Hello")


CALL = {"name": "tide", "arguments": {"pier": 3}}


@pytest.mark.parametrize(
    "call",
    [
        {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": '{"pier": 3}'}}]},
        {"role": "assistant", "content": None, "function_call": CALL},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": {"pier": 3}}}]},
    ],
)
def test_calls_of_tools_get_one_shape(corpus, call):
    question, answer = chat("Tide?", "High.")
    turns = [question, call, {"role": "tool", "content": "high"}, answer]
    (found,) = corpus([{"messages": turns, "tools": [{"name": "tide"}]}]).conversations()
    assert found.tools == [{"name": "tide"}]
    assert found.messages[1]["tool_calls"] == [{"type": "function", "function": CALL}]


ROWS = each(lambda n, a, b: {"en": a, "de": b})
SHAPES = {
    "keyed by id": {f"s{n}": row for n, row in enumerate(ROWS)},
    "pandas": {name: {n: row[name] for n, row in enumerate(ROWS)} for name in ("en", "de")},
    "pandas split": {"columns": ["en", "de"], "index": [*range(6)], "data": SENTENCES},
    "pandas table": {"schema": {"fields": [{"name": "en"}]}, "data": ROWS},
    "columns": {name: [row[name] for row in ROWS] for name in ("en", "de")},
    "wrapped": {"description": "Sentences for the first lesson.", "result": {"rows": ROWS}},
    "nested": [{"id": 1, "lines": ROWS[:2]}, {"id": 2, "lines": ROWS[2:]}],
    "dictionary": dict(SENTENCES),
    "comments": "// Lesson 1\n[ /* all */\n"
    + "".join(f"{json.dumps(r)}, // ok\n" for r in ROWS)
    + "]",
    "one line, with last commas": json.dumps(ROWS).replace('"}', '",}').replace("}]", "},]"),
    "commented lines": "# Lesson 1\n" + "".join(f"{json.dumps(r)} // ok\n" for r in ROWS),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_json_of_any_shape_gives_the_records(corpus, shape):
    assert read_pairs(corpus(SHAPES[shape], "a.json", PAIRS)) == SENTENCES


def test_a_title_is_not_learned_in_place_of_the_nested_text(corpus):
    scenes = [{"title": f"Scene {n}, at home", "lines": ROWS[n : n + 3]} for n in (0, 3)]
    with pytest.raises(TfmError, match=r"'lines\.de'.*'lines\.en'.*--field lines\."):
        corpus(scenes, "a.json")
    assert list(corpus(scenes, "a.json", field="lines.en").documents()) == ENGLISH
    assert list(corpus(scenes, "a.json", field="lines[0].en").documents()) == ENGLISH[::3]
    assert len(list(corpus(scenes, "a.json", field="title").documents())) == 2


NAMES = "Odile Bram Yusuf Ines Tomas Wren Kaito Mirela Oskar Ada Noor Pablo".split()  # noqa: SIM905
COUNTED = [(name, 40 + number % 5) for number, name in enumerate(NAMES)]
LISTS = {
    "total.csv": table([("name", "count"), *COUNTED, ("Total", 501)]),
    "groups.csv": table([("Details", "Values"), ("name", "count"), *COUNTED]),
    "units.csv": table([("name", "count"), ("(given)", "(babies)"), *COUNTED]),
    "joined.csv": table(
        [("name", "count"), *COUNTED[:6], ("Count", "Name"), *(row[::-1] for row in COUNTED[6:])]
    ),
    "dirty.csv": table([("name", "count"), (NAMES[0], "about 40"), *COUNTED[1:]]),
    "typed.txt": "\n".join(["Name", *NAMES[:6], "Name", *NAMES[6:], "Total: 12"]),
    "wrapped.json": json.dumps({"description": "Names that we liked best.", "names": NAMES}),
}


@pytest.mark.parametrize("name", LISTS)
def test_headers_and_totals_are_no_items_of_a_list(corpus, name):
    found = corpus(LISTS[name], name, lists="detect")
    assert found.kind == "lines" and list(found.documents()) == NAMES


@pytest.mark.parametrize(
    "text",
    [table([("id", "text", "label"), (7, "Fine, thanks.", 1)]), "text\nFine, thanks.\n"],
)
def test_a_table_with_no_name_gives_its_prompts(tfm_stdin, text):
    tfm_stdin(text)
    assert list(read_lines("-")) == ["Fine, thanks."]


@pytest.fixture
def tfm_stdin(tmp_path, monkeypatch):
    def give(text):
        (tmp_path / "piped").write_text(text)
        monkeypatch.setattr("sys.stdin", files.enter_context((tmp_path / "piped").open()))

    with contextlib.ExitStack() as files:
        yield give


def test_prompts_come_with_their_other_fields_and_without_their_answers(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"id": 7, "messages": chat("Hi", "Hello")}))
    (found,) = read_prompts(tmp_path / "a.jsonl")
    assert (found["prompt"], found.others) == (chat("Hi"), {"id": "7"})
    (tmp_path / "a.csv").write_text(table([("question", "answer"), ("Why?", ENGLISH[0] * 3)] * 2))
    assert list(read_lines(tmp_path / "a.csv")) == ["Why?"] * 2


WORDS = "the ferry leaves at dawn and nobody on the pier knows why it is late again".split()  # noqa: SIM905
CORES = [
    lambda say: {"text": say()},
    lambda say: {"review": say(), "label": "calm"},
    lambda say: {"question": say(), "answer": say()},
    lambda say: {"instruction": say(), "input": say(), "output": say()},
    lambda say: {"messages": chat(say(), say(), say(), say(), weight=True)},
    lambda say: {"messages": chat(say(), say(), thinking=say(), aside=say())},
    lambda say: {"prompt": say(), "chosen": say(), "rejected": say()},
    lambda say: {"source": say(), "target": say()},
    lambda say: {"scene": {"lines": [{"text": say()}, {"text": say()}]}},
]
WORDED = (
    "title passage context system question response summary hint text reasoning id author source"
)
JUDGING = "label weight correct score is_safe"


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    elif path[-1] != "role":
        yield path


@pytest.mark.parametrize("seed", range(12))
def test_changing_any_words_or_verdict_changes_what_is_learned_or_is_refused(corpus, seed):
    chance = random.Random(seed)

    def say():
        return " ".join(chance.sample(WORDS, 6)).capitalize() + "."

    def learned(records, layouts):
        found = corpus(records, layouts=layouts)
        if found.kind == "conversations":
            return [(c.messages, c.unscored) for c in found.conversations()]
        return [example.values for example in found.examples()]

    changes = 0
    for core in CORES:
        layouts = chance.choice([KNOWN, KNOWN, PAIRS])
        worded = chance.sample(WORDED.split(), chance.randrange(3))
        judging = chance.sample(JUDGING.split(), chance.randrange(2))
        records = [
            {name: say() for name in worded} | dict.fromkeys(judging, True) | core(say)
            for _ in range(chance.choice([5, 5, 110]))
        ]
        try:
            before = learned(records, layouts)
        except TfmError:
            continue
        for *path, key in leaves(records[-1]):
            changed = holder = copy.deepcopy(records[-1])
            for step in path:
                holder = holder[step]
            holder[key] = False if holder[key] is True else say()
            changes += 1
            with contextlib.suppress(TfmError):
                assert learned([*records[:-1], changed], layouts) != before, (records[-1], key)
    assert changes > 0
