"""The checks are checked: right answers pass, and wrong ones fail for the right reason."""

import ast
import copy
import doctest
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from tfm.model.exercises import texts
from tfm.model.exercises.answers import find_answers
from tfm.model.exercises.chapters import EXERCISES
from tfm.model.exercises.check import check
from tfm.model.exercises.exercise import Attempt
from tfm.model.exercises.running import Program
from tfm.model.exercises.syllabus import NAMES, file_name
from tfm.model.exercises.values import copied, same

HERE = Path(__file__).parent
each_exercise = pytest.mark.parametrize("exercise", EXERCISES.values(), ids=EXERCISES)


def verdict_on(exercise, text):
    return check(exercise, Program(HERE / "answer.py", text))


def test_the_syllabus_lists_every_exercise_in_order():
    assert tuple(EXERCISES) == NAMES


@each_exercise
def test_the_starter_fails_and_the_solution_passes(exercise, tmp_path):
    starter = tmp_path / file_name(exercise.name)
    starter.write_text(texts.starter(exercise), encoding="utf-8")
    assert not find_answers(starter)[exercise.name].is_begun
    assert verdict_on(exercise, texts.starter(exercise)).status == "failed"
    assert max(map(len, texts.starter(exercise).splitlines())) <= 100
    assert verdict_on(exercise, texts.solution(exercise)).status == "passed"
    assert "hook" not in texts.solution(exercise)


@each_exercise
def test_the_example_in_the_starter_is_true(exercise):
    names = {exercise.name: exercise.solution, "torch": torch, "Counter": Counter}
    test = doctest.DocTestParser().get_doctest(exercise.task, names, exercise.name, None, 0)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("style", ["with_libraries.py", "with_loops.py"])
@each_exercise
def test_other_right_styles_pass(exercise, style):
    verdict = verdict_on(exercise, (HERE / style).read_text(encoding="utf-8"))
    assert verdict.status == "passed", verdict.message


@each_exercise
def test_every_known_mistake_is_named(exercise):
    def verdict(*mistakes):
        program = Program(HERE / "answer.py", "")
        vars(program.module)[exercise.name] = lambda *a: exercise.imitate(Attempt(*mistakes), *a)
        return check(exercise, program)

    assert verdict().status == "passed"
    for mistake, message in exercise.mistakes.items():
        assert verdict(mistake).finding == message, mistake


_SWAPS = [
    (ast.Add, ast.Sub),
    (ast.Mult, ast.Div),
    (ast.Pow, ast.Mult),
    (ast.MatMult, ast.Mult),
    (ast.GtE, ast.Lt),
    (ast.GtE, ast.Gt),
    (ast.Eq, ast.NotEq),
    (ast.IsNot, ast.Is),
    (ast.And, ast.Or),
]
_METHODS = [
    *[("sum", "mean"), ("amax", "amin"), ("sin", "cos"), ("tril", "triu"), ("sqrt", "abs")],
    *[("square", "abs"), ("exp", "abs"), ("log_softmax", "softmax"), ("cumsum", "cumprod")],
]


def changes(node, names):
    """Each small change to one node of a syntax tree, as the attribute and its new value."""
    for one, other in [*_SWAPS, *map(reversed, _SWAPS)]:
        if isinstance(getattr(node, "op", None), one):
            yield "op", other()
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], one):
            yield "ops", [other()]
    for one, other in [*_METHODS, *map(reversed, _METHODS)]:
        if getattr(node, "attr", None) == one:
            yield "attr", other
    if isinstance(node, ast.UnaryOp):
        yield "op", ast.UAdd()
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield "value", not node.value
    elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield from (("value", node.value + 1), ("value", node.value - 1))
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names:
        yield "id", names[names.index(node.id) - 1]


def mutants(exercise):
    tree = ast.parse(texts.solution(exercise))
    stored = [
        n.id
        for n in ast.walk(tree)
        if isinstance(getattr(n, "ctx", None), ast.Store) and isinstance(n, ast.Name)
    ]
    names = list(dict.fromkeys([*exercise.parameters, *stored]))
    bodies = [line for node in tree.body if isinstance(node, ast.FunctionDef) for line in node.body]
    inside = {node for line in bodies for node in ast.walk(line)}
    for index, node in enumerate(ast.walk(tree)):
        for attribute, value in changes(node, names) if node in inside else ():
            mutant = copy.deepcopy(tree)
            setattr(list(ast.walk(mutant))[index], attribute, value)
            yield ast.unparse(mutant)


def other_inputs(name, seed):
    """Inputs that owe nothing to the exercises' own cases."""
    torch.manual_seed(seed)
    draw, r = random.Random(seed), torch.randn
    word = tuple(draw.choices(["a", "b", "ab"], k=12))
    layers = [torch.nn.Linear(8, 8).requires_grad_(False) for _ in range(4)]
    allowed = (r(3, 1, 6, 9) > 0).index_fill(-1, torch.tensor(0), True)
    attend = torch.nn.functional.scaled_dot_product_attention
    return {
        "count_pairs": (Counter({word: 3, word[4:]: 5}),),
        "merge_pair": (word, word[3:5]),
        "embed": (torch.randint(9, (3, 4)), r(9, 5)),
        "sinusoidal": (torch.randint(99, (3, 4)), 10),
        "softmax": (r(3, 4, 5) * 10**seed,),
        "attention": (r(3, 2, 6, 8), r(3, 2, 9, 8), r(3, 2, 9, 8), allowed),
        "causal_mask": (3 + seed, 7),
        "split_heads": (r(3, 4, 10), 5),
        "join_heads": (r(3, 4, 5, 6),),
        "multi_head_attention": (r(3, 4, 8), r(3, 5, 8), layers, 2, attend),
        "layer_norm": (r(3, 4, 8), r(8), r(8), 0.3),
        "feed_forward": (r(3, 4, 8), layers[0], torch.tanh, layers[1]),
        "residual_block": (r(3, 4, 8), *layers[:2]),
        "unembed": (r(3, 4, 8), r(11, 8)),
        "cross_entropy": (r(9, 11), torch.randint(11, (9,))),
        "adamw_step": (r(9), r(9), r(9), r(9).abs(), 2 + seed, 0.3, (0.7, 0.95), 0.1, 0.2),
        "apply_temperature": (r(20), 0.3 + seed),
        "keep_top_k": (r(20), 3 + seed),
        "keep_top_p": (r(20), 0.5 + seed / 9),
        "extend_cache": (r(3, 2, 9, 4), 2 + seed, r(3, 2, 3, 4)),
        "rms_norm": (r(3, 4, 8), r(8), 0.3),
        "rope": (r(3, 2, 4, 8), r(4, 4), r(4, 4)),
    }[name]


@each_exercise
def test_no_mutant_that_changes_the_result_passes(exercise, monkeypatch):
    monkeypatch.setattr("tfm.model.exercises.check.known_mistakes", lambda *_: ())  # for speed
    monkeypatch.setattr("tfm.model.exercises.check.find_slip", lambda *_: None)
    caught = 0
    for text in mutants(exercise):
        program = Program(HERE / "answer.py", text)
        if check(exercise, program).status == "failed":
            caught += 1
            continue
        for seed in range(4):
            inputs = other_inputs(exercise.name, seed)
            found = vars(program.module)[exercise.name](*copied(inputs))
            assert same(found, exercise.solution(*copied(inputs))), text
    assert caught >= 2
