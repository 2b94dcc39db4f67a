"""What can be said about a wrong answer whose mistake is on no list."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tfm.model.exercises.exercise import Attempt, Exercise, Layer
from tfm.model.exercises.running import Failure, Place, Program
from tfm.model.exercises.values import copied, in_words, same

MOST_OPERATIONS = 5_000  # that are kept; an answer made of loops has many more
MOST_WITHOUT_LOOPS = 80  # a loop works on pieces, which equal no whole step of the formula


@dataclass(frozen=True)
class Operation:
    place: Place
    result: Any  # a copy, if it is a tensor
    changed_input: bool
    cut_gradient: bool
    overflowed: bool


class Recording(TorchFunctionMode):
    """Notes each operation on tensors that the learner's code makes, with its line."""

    def __init__(self, program: Program, inputs: list[Tensor]) -> None:
        super().__init__()
        self.program, self.inputs = program, inputs
        self.operations: list[Operation] = []

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        versions = [x._version for x in self.inputs]
        result = function(*arguments, **(options or {}))
        if len(self.operations) < MOST_OPERATIONS and (place := self.program.current_place()):
            value = getattr(result, "values", result) if isinstance(result, tuple) else result
            kept = value.detach().clone() if isinstance(value, Tensor) else None
            changed = versions != [x._version for x in self.inputs]
            cut = function.__name__ in _WITHOUT_GRADIENT
            overflowed = function.__name__ == "exp" and bool(result.isinf().any())
            self.operations.append(Operation(place, kept, changed, cut, overflowed))
        return result

    def first(self, test: Callable[[Operation], Any]) -> Place | None:
        return next((operation.place for operation in self.operations if test(operation)), None)


_WITHOUT_GRADIENT = ("detach", "item", "tolist", "numpy", "tensor", "__float__", "__array__")


def record(program: Program, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Recording:
    arguments = copied(arguments)
    with Recording(program, [x for x in arguments if isinstance(x, Tensor)]) as recording:
        program.run(function, *arguments)
    return recording


def not_finite(recording: Recording, actual: Tensor) -> Failure:
    """Where the NaN or inf in a result comes from."""
    if place := recording.first(lambda operation: operation.overflowed):
        finding = "exp() overflows to inf on this line, which ends in NaN or inf."
        return Failure(finding, place, ["Subtract each row's largest value before exp()."])
    kind, test = ("NaN", torch.isnan) if actual.isnan().any() else ("inf", torch.isinf)
    place = recording.first(lambda op: op.result is not None and test(op.result).any())
    causes = {
        "NaN": "0 / 0, inf − inf, 0 × inf, the root of a negative number, or a softmax over "
        "a row that is all −inf",
        "inf": "log(0) or a division by 0",
    }
    where = "first appears on this line" if place else "is in the result"
    return Failure(f"{kind} {where}.", place, [f"The usual causes are {causes[kind]}."])


def right_steps(exercise: Exercise, recording: Recording, arguments: tuple[Any, ...]) -> str:
    """How far the learner's values follow the formula, and the first step that they miss."""
    attempt = Attempt()
    exercise.imitate(attempt, *copied(arguments))
    if not attempt.steps or len(recording.operations) > MOST_WITHOUT_LOOPS:
        return ""
    right, missed, operations = "", "", recording.operations
    for description, step in attempt.steps.items():
        factors = [_factor(operation.result, step) for operation in operations]
        lines = [operation.place.line for operation in operations]
        if 1 in factors:
            right, missed = f"Line {lines[factors.index(1)]} is right as far as {description}.", ""
            operations = [op for op, factor in zip(operations, factors, strict=True) if factor != 1]
        elif not missed:
            missed = f"None of your values equals the {'next' if right else 'first'} step: "
            missed += f"{description}."
            if near := [pair for pair in zip(lines, factors, strict=True) if pair[1]]:
                line, factor = near[-1]
                example = f"`{exercise.parameters[0]}` of shape {tuple(arguments[0].shape)}"
                missed += f" With {example}, line {line} has {factor:.4g} times that."
    return f"{right} {missed or 'Look at what happens after that.'}".strip()


def _factor(value: Tensor | None, step: Tensor) -> float | None:
    """How many times the step a value is. Sizes of 1 do not count, and −1e9 passes for −inf."""
    if value is None or value.squeeze().shape != step.squeeze().shape or value.is_complex():
        return None
    value, step = value.squeeze().float(), step.squeeze().float()
    if same(value.masked_fill(value < -5e3, -torch.inf), step):
        return 1
    factor = float((value * step).sum() / step.square().sum())
    is_multiple = math.isfinite(factor) and step.numel() > 2 and same(value, factor * step)
    return factor if is_multiple else None


def unused_arguments(
    exercise: Exercise, call: Callable[[tuple[Any, ...]], Any], arguments: tuple[Any, ...]
) -> str:
    """Names the arguments that change the right result, and not the learner's."""
    actual, expected, unused = call(arguments), exercise.solution(*copied(arguments)), []
    for index, name in enumerate(exercise.parameters):
        other = (*arguments[:index], _changed(arguments[index]), *arguments[index + 1 :])
        if not same(exercise.solution(*copied(other)), expected) and same(call(other), actual):
            unused.append(f"`{name}`")
    return f"Your result does not depend on {in_words(unused)}, and it should." if unused else ""


def _changed(value: Any) -> Any:
    """Another value that the same function can be given."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return value * 1.5 + torch.linspace(0.1, 1, value.numel()).view(value.shape)
    if isinstance(value, Tensor):  # a mask, or ids
        return value.roll(1, dims=-1) if value.dtype == torch.bool else value // 2
    if isinstance(value, Layer):
        return Layer("", lambda *inputs: _changed(value(*inputs)))
    if isinstance(value, tuple) and value and isinstance(value[0], float):
        return tuple(map(_changed, value))
    return value * 0.5 if isinstance(value, float) else value


def relation(actual: Any, expected: Any) -> str:
    """A simple rule that leads from the right result to the learner's, if there is one."""
    return next(_relations(actual, expected), "") if _are_numbers(actual, expected) else ""


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(x, Tensor) and x.numel() and not x.is_complex() for x in values)


def _relations(actual: Tensor, expected: Tensor) -> Iterator[str]:
    if actual.shape != expected.shape:
        if actual.dim() != expected.dim() and same(actual.squeeze(), expected.squeeze()):
            yield "The numbers are right. Only a dimension of size 1 is missing, or too many."
        if expected.dim() == 0 and same(actual.float().mean(), expected):
            yield "The mean of your numbers is the right result."
    for first, second in itertools.combinations(range(-actual.dim(), 0), 2):
        if same(actual.transpose(first, second), expected):
            yield f"The numbers are right, but dimensions {first} and {second} are swapped."
    both_float = actual.is_floating_point() and expected.is_floating_point()
    if actual.shape != expected.shape or not both_float:
        return
    if same(actual, -expected):
        yield "The signs are the opposite of the right ones."
    if expected.unique().numel() < 2:  # one number is always a multiple of another
        return
    factor = float((actual * expected).sum() / expected.square().sum())
    if math.isfinite(factor) and factor and same(actual, factor * expected):
        yield f"Each of your numbers is {factor:.4g} times the right one."
    if same(actual, expected + (offset := float((actual - expected).mean()))):
        yield f"Each of your numbers is off by {offset:+.4g}."
    if same(actual.flatten().sort().values, expected.flatten().sort().values):
        yield "The numbers are right, but they stand in the wrong places."
    factors = (actual * expected).sum(-1, True) / expected.square().sum(-1, True)
    if expected.size(-1) > 2 and factors.all() and same(actual, factors * expected):
        yield "Each row is the right row times some number. Check what you divide by."
