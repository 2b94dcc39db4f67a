"""The texts that a learner gets: each starter file, and each solution as the model has it."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tfm.model.exercises.exercise import Exercise
from tfm.model.exercises.syllabus import NAMES


def starter(exercise: Exercise) -> str:
    number = NAMES.index(exercise.name) + 1
    lines = [f"# Exercise {number} of {len(NAMES)}. README.txt says how to check it."]
    if exercise.imports:
        lines += ["", *exercise.imports]
    if exercise.uses:
        lines += ["", "# A check gives you tfm's version of this. Your model will use your own."]
        names = ", ".join(function.__name__ for function in exercise.uses)
        lines.append(f"from {exercise.uses[0].__module__} import {names}")
    lines += ["", "", f"def {exercise.name}({', '.join(exercise.parameters)}):"]
    lines += [f'    """{exercise.task}"""', "    raise NotImplementedError  # your code goes here"]
    return "\n".join(lines) + "\n"


def solution(exercise: Exercise) -> str:
    """The model's own function as a file that stands alone, without the hooks that watch it."""
    function = _without_hooks(_source(exercise.solution))
    needed = dict.fromkeys(_needs(function, sys.modules[exercise.solution.__module__]))
    imports = [text for text in needed if text.startswith(("import ", "from "))]
    definitions = [text for text in needed if text not in imports]
    where = f"# From {home(exercise)}, where the model runs it."
    head = "\n".join([where, *sorted(imports, key=lambda line: (line[0] == "f", line))])
    return "\n\n\n".join([head, *definitions, function]) + "\n"


def home(exercise: Exercise) -> str:
    """The solution's file, such as model/attention.py."""
    return exercise.solution.__module__.removeprefix("tfm.").replace(".", "/") + ".py"


def _source(function: Callable[..., Any]) -> str:
    return textwrap.dedent(inspect.getsource(function)).removeprefix("@replaceable\n").rstrip()


def _without_hooks(source: str) -> str:
    """`hook(name, value)` returns its value, so the value can stand in its place."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "hook":
            call, value = (ast.get_source_segment(source, part) for part in (node, node.args[1]))
            return _without_hooks(source.replace(str(call), str(value)))
    return re.sub(r"\(\s*([^()]*), hook: [^()]*\)", r"(\1)", source, count=1)


def _needs(source: str, module: Any) -> Iterator[str]:
    """The imports and definitions of its module that some code uses, each before its user."""
    nodes = list(ast.walk(ast.parse(source)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    used = {node.id for node in names} - own
    text = Path(module.__file__).read_text(encoding="utf-8")
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [alias for alias in node.names if (alias.asname or alias.name) in used]
            if node.names:
                yield ast.unparse(node)
        elif isinstance(node, ast.FunctionDef) and node.name in used and node.name in NAMES:
            yield f"from {module.__name__} import {node.name}"
        elif _defined_name(node) in used:
            definition = str(ast.get_source_segment(text, node))
            yield from _needs(definition, module)
            yield definition


def _defined_name(node: ast.stmt) -> str:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0])
    return node.name if isinstance(node, ast.FunctionDef) else ""
