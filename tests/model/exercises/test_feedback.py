"""What a learner is told about mistakes as people really write them, listed or not."""

import textwrap
from pathlib import Path

import pytest

from tfm.model.exercises import running
from tfm.model.exercises.chapters import EXERCISES
from tfm.model.exercises.check import check
from tfm.model.exercises.running import Failure, Program

FILE = Path(__file__).with_name("answer.py")
SCORES = "s = q @ k.mT / q.size(-1) ** 0.5\n"
MASKED = "if allowed is not None: s = s.masked_fill({}allowed, -1e9)\n"


def verdict_on(name, body, before="import math, torch, numpy"):
    """The body begins on line 3."""
    head = f"{before}\ndef {name}({', '.join(EXERCISES[name].parameters)}):\n"
    return check(EXERCISES[name], Program(FILE, head + textwrap.indent(body, "    ")))


@pytest.mark.parametrize(
    ("name", "body", "mistakes"),
    [
        ("softmax", "return x.exp() / x.exp().sum(-1, keepdim=True)", ["no maximum"]),
        ("softmax", "return torch.softmax(x, 0)", ["first axis"]),
        ("attention", f"s = q @ k.mT\n{MASKED.format('~')}return s.softmax(-1) @ v", ["unscaled"]),
        ("attention", f"{SCORES}{MASKED.format('')}return s.softmax(-1) @ v", ["inverted"]),
        ("causal_mask", "return torch.ones(queries, keys).tril().bool()", ["no offset"]),
        ("split_heads", "return x.view(len(x), -1, x.size(1), head_width)", ["reshape"]),
        (
            "cross_entropy",
            "return torch.nn.CrossEntropyLoss()(logits.softmax(1), targets)",
            ["softmax twice"],
        ),
        ("rope", "return x", ["unchanged"]),
        ("feed_forward", "up(x)\nreturn x", ["not kept"]),
        ("count_pairs", "return {p: n for w, n in words for p in zip(w, w[1:])}", ["no items"]),
        (
            "layer_norm",
            "return (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + eps) * gain + bias",
            ["unbiased", "eps outside"],
        ),
    ],
)
def test_a_known_mistake_is_named_in_any_style(name, body, mistakes):
    finding = verdict_on(name, body).finding
    assert [key for key, text in EXERCISES[name].mistakes.items() if text in finding] == mistakes


def test_an_unknown_mistake_shows_the_smallest_input_and_both_values():
    verdict = verdict_on("softmax", "return 3 * x.softmax(-1)")
    assert verdict.inputs == {"x": [["0", "1", "2"]]}
    assert verdict.expected == [["0.09003", "0.2447", "0.6652"]]  # e⁰, e¹ and e² over 11.107
    assert verdict.actual == [["0.2701", "0.7342", "1.996"]]
    assert "3 times" in verdict.message and "0.7342" in verdict.message


def test_an_unknown_mistake_is_narrowed_down_to_a_step():
    verdict = verdict_on("attention", "s = q @ k.mT\ns = s / 8\nreturn s.softmax(-1) @ v")
    assert "Line 3 is right" in verdict.message and "q·kᵀ / √d" in verdict.message
    assert "(2, 3, 4, 6), line 4 has 0.3062 times" in verdict.message  # √6 / 8
    assert "not depend on `allowed`" in verdict.message


@pytest.mark.parametrize(
    ("body", "line", "words"),
    [
        ("y = 1\nreturn x / x.sum(5)", 4, "IndexError"),
        ("y = 1\nreturn x.softmax(-1)[None]", 4, "(1, 3)"),
        ("x.softmax(-1)", 3, "None"),
        ("y = (x - 5).sqrt()\nreturn y + 1", 3, "NaN"),
        ("y = 1\nx -= x.amax(-1, True)\nreturn x.softmax(-1)", 4, "changes its input `x`"),
        ("y = x.softmax(-1)\ny = y.detach()\nreturn y", 4, "gradient"),
        ("y = 1\nwhile True: pass", 4, "endless"),
        ("while True:\n  try: y = x + x\n  except: pass", None, "endless"),
        ("def f(n): return n and f(n - 1) + f(n - 1)\nreturn f(99)", 3, "endless"),
        ("y = torch.ones(9)\nwhile True: y = torch.cat([y, y])", 4, "memory"),
        ("y = 1\nraise SystemExit", 4, "exits"),
        ("return softmax(x)", 3, "RecursionError"),
    ],
)
def test_a_fault_points_at_the_learners_line(body, line, words, monkeypatch):
    monkeypatch.setattr(running, "MOST_SECONDS", 0.02)
    monkeypatch.setattr(running, "MOST_GIGABYTES", 0.1)
    verdict = verdict_on("softmax", body)
    assert verdict.status == "failed" and words in verdict.finding
    assert verdict.file == str(FILE) and verdict.line == (line or verdict.line) is not None


@pytest.mark.parametrize(
    ("name", "body", "words"),
    [
        ("sinusoidal", "return 10000 ^ (positions / width)", "**"),
        ("split_heads", "return x.view(1, -1, x.size(2) / head_width, head_width)", "//"),
        ("causal_mask", "return torch.ones(queries, keys).tril(keys - queries)", "got [1 0; 1 1]"),
        ("unembed", "return table @ x.t()", "swapped"),
        ("merge_pair", "return [''.join(pair)]", "should be a tuple"),
        ("embed", "return table(ids)", "square brackets"),
        ("join_heads", "return x.permute(1, 2)", "transpose"),
    ],
)
def test_a_slip_of_python_gets_its_remedy(name, body, words):
    assert words in verdict_on(name, body).message


@pytest.mark.parametrize(
    ("name", "body", "meant"),
    [
        ("apply_temperature", "y = logits // temperature\nreturn y", "logits / temperature"),
        ("unembed", "y = x * table.T\nreturn y", "x @ table.T"),
        ("rms_norm", "y = (x * 2).mean(-1, True)\nreturn x / (y + eps) ** 0.5 * gain", "x ** 2"),
        ("rms_norm", "y = (x * x).mean(-1, True) + eps\nreturn x / y ** 0.5 / gain", "* gain"),
        ("rms_norm", "y = (x * x).mean(-1, True) + eps\nreturn gain * x / y ** 1 / 2", "(1 / 2)"),
        ("causal_mask", "y = torch.ones(keys, queries)\nreturn y.tril(keys - queries) > 0", "(q"),
    ],
)
def test_one_change_that_mends_a_slip_is_found(name, body, meant):
    verdict = verdict_on(name, body)
    remedy = verdict.message.partition("One change")[2]
    assert meant in remedy.partition("in place of")[0] and f"line {verdict.line}," in remedy


@pytest.mark.parametrize(
    ("name", "body"),
    [
        (
            "extend_cache",
            "end = length + len(new)\ncache[..., length:end, :] = new\nreturn cache[..., :end, :]",
        ),
        (
            "multi_head_attention",
            "q, k, v = (f(y).unflatten(-1, (-1, 2)).transpose(1, 2)\n"
            "    for f, y in zip(projections, (x, source, source)))\n"
            "return projections[3](attend(q, k, v).transpose(1, 2).flatten(2))",
        ),
    ],
)
def test_a_wrong_size_does_not_pass_by_chance(name, body):
    assert verdict_on(name, body).status == "failed"


def test_a_syntax_error_has_its_line():
    with pytest.raises(Failure) as caught:
        verdict_on("softmax", "y = 1\nreturn x +")
    assert caught.value.place.line == 4


def test_what_the_code_prints_is_kept_for_the_learner(capsys):
    assert (
        verdict_on("softmax", "print('x is', x.tolist())\nreturn x").printed
        == "x is [0.0, 1.0, 2.0]\n"
    )
    assert capsys.readouterr().out == ""


def test_a_right_function_is_not_blamed_for_the_wrong_one_that_it_calls():
    body = f"{SCORES}{MASKED.format('~')}return softmax(s) @ v"
    verdict = verdict_on("attention", body, before="def softmax(x): return x.softmax(0)")
    assert verdict.status == "failed" and "your softmax" in verdict.finding


ODD_RESULTS = [
    *(
        "None",
        "3",
        "'text'",
        "[]",
        "{}",
        "{1: torch.ones(2)}",
        "(None, None, None)",
        "numpy.ones(3)",
    ),
    *("torch.tensor([])", "torch.tensor(1)", "(torch.ones(2), numpy.ones(2))", "iter([1])"),
    *("right().long()", "right() > 0.5", "right() * 1j + 1", "right()[None]", "right() * math.nan"),
    *("right().half() + 1", "right().tolist()", "[right()] * 3", "right().flatten()[:1] + 7"),
]


@pytest.mark.parametrize("exercise", EXERCISES.values(), ids=EXERCISES)
def test_no_result_is_odd_enough_to_break_a_check(exercise):
    solution = f"from {exercise.solution.__module__} import {exercise.name} as solution"
    for result in ODD_RESULTS:
        body = f"right = lambda: solution({', '.join(exercise.parameters)})\nreturn {result}"
        verdict = verdict_on(exercise.name, body, f"import math, numpy, torch; {solution}")
        is_right = (exercise.name, result) == ("causal_mask", "right() > 0.5")
        assert verdict.status == ("passed" if is_right else "failed"), result
        assert is_right or verdict.message
