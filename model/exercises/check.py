"""Judging one answer: its values, its gradients, and that it leaves its inputs alone."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tfm.model.exercises import clues
from tfm.model.exercises.exercise import Case, Exercise, numbers
from tfm.model.exercises.mistakes import RAISED, imitated, known_mistakes, result_of
from tfm.model.exercises.running import Failure, Outcome, Place, Program, source_line
from tfm.model.exercises.values import TOLERANCE, agreeing, as_grid, copied, same, side_by_side
from tfm.model.exercises.verdict import Verdict
from tfm.tokenizer.common.replaceable import replaceable

_REPLACEABLE_CODE = replaceable(len).__code__  # type: ignore[attr-defined]


def check(exercise: Exercise, program: Program) -> Verdict:
    verdict = _check(exercise, program)
    # In one file, `attention` may fail only because the `softmax` that it calls is wrong.
    names = vars(program.module)
    for earlier in exercise.uses if verdict.status == "failed" else ():
        if (own := names.get(earlier.__name__, earlier)) is not earlier:
            names[earlier.__name__] = earlier
            if _check(exercise, program).status == "passed":
                finding = f"This is right, but it calls your {earlier.__name__}, which is not."
                verdict = Verdict(
                    exercise.name,
                    "failed",
                    finding,
                    str(program.path),
                    clues=[verdict.summary],
                    can_run=verdict.can_run,
                )
            names[earlier.__name__] = own
    return verdict


def _check(exercise: Exercise, program: Program) -> Verdict:
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        try:
            return _Check(exercise, program).verdict()
        except Failure as failure:
            return failed(exercise.name, str(program.path), failure)


def failed(name: str, file: str, failure: Failure) -> Verdict:
    place = failure.place
    verdict = Verdict(name, "failed", failure.finding, file, clues=list(failure.clues))
    verdict.can_run = failure.can_run
    if place:
        verdict.file, verdict.line, verdict.source = place.file, place.line, source_line(place)
    return verdict


class _Check:
    def __init__(self, exercise: Exercise, program: Program) -> None:
        self.exercise, self.program = exercise, program
        self.function = _function(exercise, program)
        self.cases = list(exercise.cases())

    def verdict(self) -> Verdict:
        calls = [self._call(case) for case in self.cases]
        actual = [
            RAISED if outcome.failure else result_of(self.exercise, outcome.value, arguments)
            for outcome, arguments in calls
        ]
        expected = [self._expected(case) for case in self.cases]
        for index, (outcome, _) in enumerate(calls):
            found, right = actual[index], expected[index]
            if outcome.failure or self._misfit(found, right) or not same(found, right):
                return self._wrong(index, outcome, actual, expected)
        for case, (_, arguments) in zip(self.cases, calls, strict=True):
            self._require_unchanged(case, arguments)
        for case in self.cases if self.exercise.has_gradients else ():
            if verdict := self._wrong_gradient(case):
                return verdict
        return Verdict(self.exercise.name, "passed", file=str(self.program.path))

    def _call(self, case: Case) -> tuple[Outcome, tuple[Any, ...]]:
        """The outcome, and the arguments as the call left them."""
        arguments = copied(case.arguments)
        outcome = self.program.run(self.function, *arguments)
        if outcome.failure and not outcome.failure.can_run:
            if case is not self.cases[0]:
                outcome.failure.clues.append(f"It happens {case.about}.")
            raise outcome.failure
        return outcome, arguments

    def _expected(self, case: Case) -> Any:
        arguments = copied(case.arguments)
        return result_of(self.exercise, self.exercise.solution(*arguments), arguments)

    def _misfit(self, actual: Any, expected: Any) -> str:
        """What is wrong with the type or the shape of a result, if anything."""
        if actual is None:
            return "The function returns None. Does it end with `return`?"
        kind = type(actual).__name__
        if self.exercise.parts:
            if isinstance(actual, tuple | list) and len(actual) == len(expected):
                return next(filter(None, map(self._tensor_misfit, actual, expected)), "")
            return f"Return {len(expected)} tensors: {', '.join(self.exercise.parts)}."
        if isinstance(expected, Tensor):
            return self._tensor_misfit(actual, expected)
        if not isinstance(actual, Mapping if isinstance(expected, Mapping) else tuple | list):
            return f"The result is of type {kind}. It should be {self.exercise.returns}."
        return ""

    def _tensor_misfit(self, actual: Any, expected: Tensor) -> str:
        if actual is None:
            return "The function returns None. Does it end with `return`?"
        if not isinstance(actual, Tensor):
            return f"The result is of type {type(actual).__name__}. It should be a tensor."
        if actual.shape != expected.shape:
            return (
                f"The result has the shape {tuple(actual.shape)}. It should be "
                f"{self.exercise.returns}, here {tuple(expected.shape)}."
            )
        both_float = actual.is_floating_point() and expected.is_floating_point()
        if actual.dtype != expected.dtype and not both_float:
            return f"The result's dtype is {actual.dtype}. It should be {expected.dtype}."
        return ""

    def _wrong(self, index: int, outcome: Outcome, results: list, rights: list) -> Verdict:
        """The verdict on the smallest case that fails."""
        case, actual, expected = self.cases[index], results[index], rights[index]
        mistakes = known_mistakes(self.exercise, self.cases, results, rights)
        named = " Also: ".join(dict.fromkeys(self.exercise.mistakes[key] for key in mistakes))
        # A known mistake may show only on a later case, after another fault has been mended.
        known = imitated(self.exercise, mistakes, case)
        is_named = (
            bool(named) and (known is RAISED) == (actual is RAISED) and not same(known, expected)
        )
        later = [f"There is a second mistake. {named}"] if named and not is_named else []
        if failure := outcome.failure:
            if is_named:
                failure = Failure(named, failure.place, [f"Here it ends in {failure.finding}"])
            failure.clues += later
            return self._verdict(failure, case, outcome)

        part, misfit = "", self._misfit(actual, expected)
        if self.exercise.parts and not misfit:
            pairs = zip(self.exercise.parts, actual, expected, strict=True)
            part, actual, expected = next(pair for pair in pairs if not same(*pair[1:]))
        if misfit:
            failure = Failure(misfit, outcome.last_place, [clues.relation(actual, expected)])
        elif isinstance(actual, Tensor) and not actual.isfinite().all():
            failure = self._not_finite(case, actual)
        else:
            failure = Failure("", clues=[] if named else self._clues(index, actual, expected))
        if is_named:
            failure = Failure(named, None if misfit else failure.place, [failure.finding])
        failure.finding = (
            failure.finding or f"{part.capitalize() or 'The result'} is wrong {case.about}."
        )
        failure.clues = [clue for clue in failure.clues + later if clue]
        verdict = self._verdict(failure, case, outcome)
        if outcome.value is not None and not (misfit and self.exercise.parts):
            if self.exercise.meaning and not misfit:
                part = self.exercise.meaning[0]
            where, verdict.actual, verdict.expected = side_by_side(actual, expected)
            verdict.part = f"{part or 'the result'}{where}" if part or where else ""
        return verdict

    def _not_finite(self, case: Case, actual: Tensor) -> Failure:
        recording = clues.record(self.program, self.function, case.arguments)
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
        first = "first appears on this line" if place else "is in the result"
        return Failure(f"{kind} {first}.", place, [f"The usual causes are {causes[kind]}."])

    def _clues(self, index: int, actual: Any, expected: Any) -> list[str]:
        def call(arguments: tuple[Any, ...]) -> Any:
            outcome = self.program.run(self.function, *copied(arguments))
            return outcome.failure or outcome.value

        # The last case has no zeros or ones that would make two steps look alike.
        arguments = self.cases[-1].arguments
        last = call(arguments)
        if isinstance(last, Failure) or same(last, self.exercise.solution(*copied(arguments))):
            arguments = self.cases[index].arguments
        recording = clues.record(self.program, self.function, arguments)
        return [
            "All the smaller inputs pass, so look at what is new in this one." if index else "",
            clues.relation(actual, expected),
            clues.unused_arguments(self.exercise, call, arguments),
            clues.right_steps(self.exercise, recording, arguments),
        ]

    def _require_unchanged(self, case: Case, after: tuple[Any, ...]) -> None:
        for name, old, new in zip(self.exercise.parameters, case.arguments, after, strict=True):
            if name != self.exercise.writes_to and not same(new, old):
                recording = clues.record(self.program, self.function, case.arguments)
                raise Failure(
                    f"The result is right, but the function changes its input `{name}`, which "
                    "the caller still needs.",
                    recording.first(lambda operation: operation.changed_input),
                    [
                        "x += y, x[i] = y and methods that end in _ change x itself. "
                        "Write x = x + y, or work on x.clone()."
                    ],
                )

    def _wrong_gradient(self, case: Case) -> Verdict | None:
        expected = self._gradients(self.exercise.solution, case)
        outcome = self.program.run(self._gradients, self.function, case)
        if outcome.failure:
            outcome.failure.clues.insert(0, "The values are right. This happens with gradients.")
            return self._verdict(outcome.failure, case, outcome)
        largest = max(float(gradient.abs().max()) for gradient in expected.values())
        for name, right in expected.items():
            found = outcome.value[name]
            # A gradient that is 0 in theory is rounding noise in practice.
            is_noise = (found - right).abs() <= 5 * TOLERANCE * max(largest, 1)
            if not (agreeing(found, right) | is_noise).all():
                recording = clues.record(self.program, self.function, case.arguments)
                failure = Failure(
                    f"The values are right, but the gradient of `{name}` is not, so training "
                    "would go wrong.",
                    recording.first(lambda operation: operation.cut_gradient),
                    [_NAN_GRADIENT if found.isnan().any() else _CUT_GRADIENT],
                )
                verdict = self._verdict(failure, case, outcome)
                where, verdict.actual, verdict.expected = side_by_side(found, right)
                verdict.part = f"the gradient of {name}{where}"
                return verdict
        return None

    def _gradients(self, function: Callable[..., Any], case: Case) -> dict[str, Tensor]:
        arguments = dict(zip(self.exercise.parameters, copied(case.arguments), strict=True))
        leaves = {
            name: x.requires_grad_()
            for name, x in arguments.items()
            if isinstance(x, Tensor) and x.is_floating_point()
        }
        result = function(*arguments.values())
        if result.requires_grad:
            (result * (numbers(*result.shape, seed=99) + 0.05)).sum().backward()
        return {
            name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in leaves.items()
        }

    def _verdict(self, failure: Failure, case: Case, outcome: Outcome) -> Verdict:
        verdict = failed(self.exercise.name, str(self.program.path), failure)
        verdict.case, verdict.printed = case.about, outcome.printed
        for name, value in zip(self.exercise.parameters, case.arguments, strict=True):
            has_shape = isinstance(value, Tensor) and value.dim() > 2
            label = f"{name} {tuple(value.shape)}" if has_shape else name
            grid = as_grid(value)
            verdict.inputs[name if "shape" in grid[0][0] else label] = grid
        return verdict


_CUT_GRADIENT = (
    ".detach(), .item(), .data, numpy, torch.no_grad() and torch.tensor(…) all cut a value off "
    "from its gradient."
)
_NAN_GRADIENT = "It has NaN. The slope of a root at 0 is infinite, and so is that of exp(inf)."


def _function(exercise: Exercise, program: Program) -> Callable[..., Any]:
    """The learner's function, if it can be called as the model calls it."""
    wanted = f"def {exercise.name}({', '.join(exercise.parameters)}):"
    function = vars(program.module).get(exercise.name)
    if not callable(function):
        finding = f"The file has no function {exercise.name}. It should begin: {wanted}"
        raise Failure(finding, can_run=False)
    function = own_code(function)
    if code := getattr(function, "__code__", None):
        try:
            inspect.signature(function).bind(*exercise.parameters)
        except TypeError:
            place = Place(code.co_filename, code.co_firstlineno)
            finding = f"The model cannot call this. It should begin: {wanted}"
            raise Failure(finding, place, can_run=False) from None
    return function


def own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Without the `@replaceable` that a copy of one of the model's files has."""
    is_marked = getattr(function, "__code__", None) is _REPLACEABLE_CODE
    return vars(function)["__wrapped__"] if is_marked else function
