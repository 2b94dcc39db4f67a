"""Finding a slip: one small change to the learner's function that makes its results right."""

import ast
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tfm.model.exercises.running import Place, Program

MOST_CHANGES = 400  # that are tried; each takes about a millisecond
_MEANT: dict[type, tuple[type, ...]] = {  # for each operator, those that it is often written for
    ast.Add: (ast.Sub,),
    ast.Sub: (ast.Add,),
    ast.Mult: (ast.Pow, ast.MatMult, ast.Div),
    ast.MatMult: (ast.Mult,),
    ast.Div: (ast.FloorDiv, ast.Mult),
    ast.FloorDiv: (ast.Div,),
    ast.Pow: (ast.Mult,),
    ast.Lt: (ast.LtE, ast.Gt),
    ast.LtE: (ast.Lt, ast.GtE),
    ast.Gt: (ast.GtE, ast.Lt),
    ast.GtE: (ast.Gt, ast.LtE),
}


@dataclass(frozen=True)
class Slip:
    place: Place
    remedy: str


def find_slip(
    program: Program, name: str, is_right: Callable[[Callable[..., Any]], bool]
) -> Slip | None:
    """Tries each change on a copy of the function. The learner's file stays as it is."""
    file = str(program.path)
    tree = ast.parse(program.files[file])
    functions = [f for f in tree.body if isinstance(f, ast.FunctionDef) and f.name == name]
    # A change can make a `while` loop endless, and it takes seconds to find that out.
    if not functions or any(isinstance(node, ast.While) for node in ast.walk(functions[-1])):
        return None
    function = functions[-1]
    function.decorator_list = []
    for old, new, place in itertools.islice(_changed_in_turn(function, file), MOST_CHANGES):
        module, names = ast.Module([function], []), dict(vars(program.module))
        code = program.run(compile, ast.fix_missing_locations(module), file, "exec").value
        if code and not program.run(exec, code, names).failure and is_right(names[name]):
            change = f"`{ast.unparse(new)}` in place of `{ast.unparse(old)}`"
            return Slip(place, f"One change makes it right. On line {place.line}, write {change}.")
    return None


def _changed_in_turn(function: ast.AST, file: str) -> Iterator[tuple[ast.AST, ast.AST, Place]]:
    """Each change stands in the function until the next one is asked for."""
    for parent in list(ast.walk(function)):
        for field, value in ast.iter_fields(parent):
            for index, old in enumerate(value if isinstance(value, list) else [value]):
                for new in _changes(old) if isinstance(old, ast.expr | ast.stmt) else ():
                    changed = _replaced(value, index, new) if isinstance(value, list) else new
                    setattr(parent, field, changed)
                    yield old, new, Place(file, old.lineno)
                    setattr(parent, field, value)


def _changes(node: ast.AST) -> Iterator[ast.AST]:
    """What a learner who wrote this may have meant."""
    match node:
        case ast.BinOp(left, op, right):
            yield from (_with(node, op=meant()) for meant in _MEANT.get(type(op), ()))
            yield ast.BinOp(right, op, left)
            yield from _bracketed(left, op, right)
            if isinstance(right, ast.BinOp):
                yield ast.BinOp(ast.BinOp(left, op, right.left), right.op, right.right)
        case ast.Compare(ops=[comparison]):
            yield from (_with(node, ops=[meant()]) for meant in _MEANT.get(type(comparison), ()))
        case ast.UnaryOp(ast.USub(), ast.Constant(int(size))):
            yield from map(ast.Constant, (-size - 1, -size + 1, size))
            return
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.Call(ast.Attribute(), arguments, keywords):
            for option, value in (("keepdim", True), ("dim", -1)):
                yield _with(node, keywords=[*keywords, ast.keyword(option, ast.Constant(value))])
            yield from (_with(node, args=order) for order in _swaps(arguments))
        case ast.Call(args=arguments):
            yield from (_with(node, args=order) for order in _swaps(arguments))
        case ast.Tuple(items):
            yield from (_with(node, elts=order) for order in _swaps(items))
        case ast.Assign([ast.Name() | ast.Subscript() as target], summand):
            yield ast.AugAssign(target, ast.Add(), summand)
    for field, number in ast.iter_fields(node):  # off by one
        if isinstance(number, ast.Constant) and type(number.value) is int:
            for step in (-1, 1):
                yield _with(node, **{field: ast.Constant(number.value + step)})


def _bracketed(left: ast.expr, op: ast.operator, right: ast.expr) -> Iterator[ast.BinOp]:
    """Forgotten brackets: a / b ** 1 / 2 gives a / (b ** 1 / 2), and then a / b ** (1 / 2)."""
    if isinstance(left, ast.BinOp):
        for end in (ast.BinOp(left.right, op, right), *_bracketed(left.right, op, right)):
            yield ast.BinOp(left.left, left.op, end)


def _swaps(items: list[Any]) -> Iterator[list[Any]]:
    for i in range(len(items) - 1):
        yield [*items[:i], items[i + 1], items[i], *items[i + 2 :]]


def _replaced(items: list[Any], index: int, new: Any) -> list[Any]:
    return [*items[:index], new, *items[index + 1 :]]


def _with(node: ast.AST, **fields: Any) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed
