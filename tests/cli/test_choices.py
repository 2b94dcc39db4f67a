"""Multiple choice. The referee is transformers, with one plain forward pass for each choice."""

import json
import random
import re

import pytest
import torch

from tests.support.checkpoints import refusal, tiny_checkpoint
from tests.support.labels import write_table
from tests.support.models import TEXT, tiny_model, tiny_tokenizer
from tfm.model import api

QUESTIONS = [
    ("What bites the man?", ["the dog", "grass", "a mower that is old", "it"], 0),
    ("What was tall?", ["the man", "a dog", "the grass", "the mower"], 2),
    ("What would not start?", ["cutting", "the man", "the dog", "the mower"], 3),
]
LAYOUTS = {
    "index": lambda q, c, a: {"question": q, "choices": c, "answer": a},
    "letter": lambda q, c, a: {"question": q, "options": c, "answer": "ABCD"[a]},
    "text": lambda q, c, a: {"question": q, "choices": c, "answer": c[a]},
    "from 1": lambda q, c, a: {"question": q, "choices": c, "answer": a + 1},
    "llm-foundry": lambda q, c, a: {"query": f"Question: {q}", "choices": c, "gold": a},
    "ARC": lambda q, c, a: {
        "id": f"Mercury_{a}",
        "question": q,
        "choices": {"text": c, "label": list("1234" if a else "ABCD")},
        "answerKey": "A234"[a],
    },
    "ARC's own files": lambda q, c, a: {
        "question": {
            "stem": q,
            "choices": [{"text": text, "label": "ABCD"[n]} for n, text in enumerate(c)],
        },
        "answerKey": "ABCD"[a],
    },
    "MMLU": lambda q, c, a: {"question": q, "subject": "lawn_care", "choices": c, "answer": a},
}


def write_records(folder, records):
    path = folder / "questions.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_questions(folder, questions=QUESTIONS, layout="index"):
    return write_records(folder, [LAYOUTS[layout](*question) for question in questions])


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("gpt2"), "gpt2")


def scores_of(tfm, *arguments):
    result = tfm("evaluate", *arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


@torch.no_grad()
def plainly(logits_of, prompt, choice):
    encode = tiny_tokenizer().encode
    ids = torch.tensor(encode(f"{prompt} {choice}"))
    each = logits_of(ids[None, :-1])[0].log_softmax(dim=-1).gather(1, ids[1:, None])
    return float(each[len(encode(prompt)) - 1 :].sum())


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_scores_are_those_of_a_pass_for_each_choice(tfm, tmp_path, family):
    transformers, draw = pytest.importorskip("transformers"), random.Random(0)

    def words(most):
        return " ".join(draw.choices(TEXT.split(), k=draw.randint(1, most)))

    questions = [(words(12), [words(5) for _ in range(2 + n % 4)], n % 2) for n in range(40)]
    folder = tiny_checkpoint(tmp_path / "model", family)
    scores = scores_of(tfm, folder, write_questions(tmp_path, questions, "letter"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    right = right_norm = 0
    for (question, choices, answer), ours in zip(
        questions, scores["log_probabilities"], strict=True
    ):
        prompt = f"Question: {question}\nAnswer:"
        sums = [plainly(lambda ids: theirs(ids).logits, prompt, choice) for choice in choices]
        assert ours == pytest.approx(sums, abs=1e-3)
        each = [total / len(choice) for total, choice in zip(sums, choices, strict=True)]
        right += sums.index(max(sums)) == answer
        right_norm += each.index(max(each)) == answer
    assert (scores["accuracy"], scores["accuracy_norm"]) == (right / 40, right_norm / 40)
    assert scores["chance"] == pytest.approx((1 / 2 + 1 / 3 + 1 / 4 + 1 / 5) / 4)
    low, high = scores["accuracy_interval"]
    assert low < scores["accuracy"] < high < low + 0.31


@pytest.mark.parametrize(
    "settings", [{"positions": "relative"}, {"positions": "sinusoidal"}, {"mixer": "lstm"}]
)
def test_so_they_are_for_other_designs(tmp_path, settings):
    model = tiny_model(context=64, **settings)
    scores = api.evaluate(model, write_questions(tmp_path), template="{question}")
    for (question, choices, _), ours in zip(QUESTIONS, scores["log_probabilities"], strict=True):
        sums = [plainly(model.network, question, choice) for choice in choices]
        assert ours == pytest.approx(sums, abs=1e-3)


@pytest.mark.parametrize("layout", [*LAYOUTS, "columns", "MMLU's CSV"])
def test_every_layout_gives_the_same_result(tfm, gpt2, tmp_path, layout):
    # With the model's own picks as the answers, any misread answer lowers the accuracy.
    expected = scores_of(tfm, gpt2, write_questions(tmp_path))["log_probabilities"]
    questions = []
    for place, (question, choices, _), sums in zip((0, 2, 3), QUESTIONS, expected, strict=True):
        ordered = [choice for _, choice in sorted(zip(sums, choices, strict=True))]
        questions.append((question, [*ordered[:place], ordered[3], *ordered[place:3]], place))
    if layout in LAYOUTS:
        path = write_questions(tmp_path, questions, layout)
    else:
        rows = [(question, *choices, "ABCD"[answer]) for question, choices, answer in questions]
        rows = [("question", *"ABCD", "answer"), *rows] if layout == "columns" else rows
        path = write_table(tmp_path / "questions.csv", rows[1:], rows[0])
    scores = scores_of(tfm, gpt2, path)
    assert (scores["accuracy"], scores["questions"]) == (1, 3)
    assert scores["examples"][0]["prompt"] == "Question: What bites the man?\nAnswer:"


def test_hellaswag_is_a_sentence_to_finish(tfm, gpt2, tmp_path):
    record = {"ind": 4, "activity_label": "Mowing", "ctx_a": "A man mows.", "ctx_b": "he"}
    record |= {"ctx": "A man mows. he", "endings": ["sings.", "stops."], "label": "1"}
    record |= {"source_id": "activitynet~v_1", "split": "val", "split_type": "indomain"}
    (example,) = scores_of(tfm, gpt2, write_records(tmp_path, [record]))["examples"]
    assert (example["prompt"], example["reference"]) == ("Mowing: A man mows. He", "stops.")


def test_only_fields_that_are_not_read_are_said_to_be_left_out(tfm, gpt2, tmp_path):
    def left_out(records, *flags):
        done = tfm("evaluate", gpt2, write_records(tmp_path, records), *flags, columns=300)
        assert done.code == 0, done.err
        return re.findall(r"'([\w.]+)'", done.err.partition("leaving out")[2].split("\n")[0])

    arc = [LAYOUTS["ARC"](*question) for question in QUESTIONS]
    assert left_out(arc) == ["id"]
    hinted = [one | {"hint": f"It is in line {n} of the text."} for n, one in enumerate(arc)]
    assert left_out(hinted, "--template", "{hint} {question}") == ["id"]
    record = {"ind": 4, "activity_label": "Mowing", "ctx_a": "A man mows.", "ctx_b": "he"}
    record |= {"ctx": "A man mows. he", "endings": ["sings.", "stops."], "label": "1"}
    assert left_out([record]) == ["ind"]


def test_a_template_and_a_passage_reach_the_prompt(tfm, gpt2, tmp_path):
    record = {"passage": "It rains.", "question": "Wet?", "choices": ["yes", "no"], "answer": "A"}
    path = write_records(tmp_path, [record])
    (example,) = scores_of(tfm, gpt2, path, "--template", r"{question}\n{choices}")["examples"]
    assert example["prompt"] == "It rains.\nWet?\nA. yes\nB. no"
    assert "{qestion}" in refusal(tfm("evaluate", gpt2, path, "--template", "{qestion}"), code=2)


@pytest.mark.parametrize(
    ("choices", "answer", "fact"),
    [
        (["a dog", "a man", "grass"], 1, "ambiguous"),  # from 0, or from 1?
        (["2", "0", "1"], "0", "ambiguous"),  # a place, or the text?
        (["a dog", "a man"], "E", "names none of its 2 choices"),
        (["a dog"], 0, "two or more choices"),
    ],
)
def test_an_unclear_answer_is_refused(tfm, gpt2, tmp_path, choices, answer, fact):
    path = write_questions(tmp_path, [("Who?", choices, answer)])
    assert fact in " ".join(refusal(tfm("evaluate", gpt2, path)).split())


def test_a_long_question_loses_its_start_and_is_named(tfm, gpt2, tmp_path):
    # Its choices all occur in the question, which must not make it pass for a conversation.
    result = tfm("evaluate", gpt2, write_questions(tmp_path, [(TEXT, ["dog", "man"], 0)]))
    assert result.code == 0
    assert "lost their start" in result.err
    assert "Chance" in result.out
