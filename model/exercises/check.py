"""Judging one answer: its values, its gradients, and that it leaves its inputs alone."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tfm.model.exercises import clues
from tfm.model.exercises.exercise import Case, Exercise, numbers
from tfm.model.exercises.mistakes import RAISED, imitated, known_mistakes, result_of
from tfm.model.exercises.running import Failure, Outcome, Place, Program, source_line
from tfm.model.exercises.slips import Slip, find_slip
from tfm.model.exercises.values import TOLERANCE, agreeing, as_grid, copied, same, side_by_side
from tfm.model.exercises.verdict import Verdict
from tfm.tokenizer.common.replaceable import unmarked


def check(exercise: Exercise, program: Program) -> Verdict:
    verdict = _check(exercise, program)
    # In one file, `attention` may fail only because the `softmax` that it calls is wrong.
    names = vars(program.module)
    for earlier in exercise.uses:
        own = names.get(earlier.__name__, earlier)
        if verdict.status == "failed" and own is not earlier:
            names[earlier.__name__] = earlier
            is_right_with_tfms = _check(exercise, program).status == "passed"
            names[earlier.__name__] = own
            if is_right_with_tfms:
                finding = f"This is right, but it calls your {earlier.__name__}, which is not."
                failure = Failure(finding, None, [verdict.summary], verdict.can_run)
                return failure.verdict(exercise.name, program.path)
    return verdict


def _check(exercise: Exercise, program: Program) -> Verdict:
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        try:
            return _Check(exercise, program).verdict()
        except Failure as failure:
            return failure.verdict(exercise.name, program.path)


@dataclass
class _Trial:
    """The learner's function on one case."""

    case: Case
    outcome: Outcome
    arguments_after: tuple[Any, ...]
    actual: Any  # RAISED after an error
    expected: Any


class _Check:
    def __init__(self, exercise: Exercise, program: Program) -> None:
        self.exercise, self.program = exercise, program
        self.function = _function(exercise, program)
        self.trials: list[_Trial] = []
        for case in exercise.cases():
            self.trials.append(self._try(self.function, case))

    def verdict(self) -> Verdict:
        for trial in self.trials:
            if not self._is_right(trial):
                return self._explained(trial)
        for trial in self.trials:
            self._require_unchanged(trial)
        if self.exercise.has_gradients:
            for trial in self.trials:
                if verdict := self._wrong_gradient(trial):
                    return verdict
        return Verdict(self.exercise.name, "passed", file=str(self.program.path))

    def _try(self, function: Callable[..., Any], case: Case) -> _Trial:
        exercise, arguments, others = self.exercise, copied(case.arguments), copied(case.arguments)
        outcome = self.program.run(function, *arguments)
        if outcome.failure and not outcome.failure.can_run:
            if self.trials:
                outcome.failure.clues.append(f"It happens {case.about}.")
            raise outcome.failure
        actual = RAISED if outcome.failure else result_of(exercise, outcome.value, arguments)
        expected = result_of(exercise, exercise.solution(*others), others)
        return _Trial(case, outcome, arguments, actual, expected)

    def _is_right(self, trial: _Trial) -> bool:
        return not self._misfit(trial) and same(trial.actual, trial.expected)

    def _misfit(self, trial: _Trial) -> str:
        """What is wrong with the type or the shape of a result, if anything."""
        parts, returns = self.exercise.parts, self.exercise.returns
        if not parts or trial.actual is None:
            return _misfit(trial.actual, trial.expected, returns)
        if not isinstance(trial.actual, tuple | list) or len(trial.actual) != len(parts):
            return f"Return {len(parts)} tensors: {', '.join(parts)}."
        pairs = zip(trial.actual, trial.expected, strict=True)
        return next(filter(None, (_misfit(*pair, returns) for pair in pairs)), "")

    def _explained(self, trial: _Trial) -> Verdict:
        """The simplest explanation wins: one known mistake, then a slip, then two mistakes."""
        results = [(each.case, each.actual, each.expected) for each in self.trials]
        mistakes = known_mistakes(self.exercise, results)
        slip = None if len(mistakes) == 1 else self._slip(trial)
        explain = self._raised if trial.outcome.failure else self._wrong
        verdict = explain(trial, *self._named(() if slip else mistakes, trial))
        if slip and trial.outcome.failure:  # an error keeps its own line
            verdict.clues.insert(0, slip.remedy)
        elif slip:
            verdict.finding, verdict.clues = f"{verdict.finding} {slip.remedy}", []
            verdict.file, verdict.line = slip.place.file, slip.place.line
            verdict.source = source_line(slip.place)
        return verdict

    def _slip(self, failed: _Trial) -> Slip | None:
        def is_right(function: Callable[..., Any]) -> bool:
            try:
                trials = (self._try(function, each.case) for each in (failed, *self.trials))
                return all(map(self._is_right, trials))
            except Failure:
                return False

        return find_slip(self.program, self.exercise.name, is_right)

    def _named(self, mistakes: tuple[str, ...], trial: _Trial) -> tuple[str, str]:
        """What to say of a known mistake: first if it shows on this case, second if on another."""
        if not mistakes:
            return "", ""
        named = " Also: ".join(dict.fromkeys(self.exercise.mistakes[key] for key in mistakes))
        known = imitated(self.exercise, mistakes, trial.case)
        if (known is RAISED) == (trial.actual is RAISED) and not same(known, trial.expected):
            return named, ""
        return "", f"There is a second mistake. {named}"

    def _raised(self, trial: _Trial, named: str, second: str) -> Verdict:
        failure = trial.outcome.failure
        assert failure is not None
        if named:
            failure = Failure(named, failure.place, [f"Here it ends in {failure.finding}"])
        failure.clues.append(second)
        return self._verdict(failure, trial)

    def _wrong(self, trial: _Trial, named: str, second: str) -> Verdict:
        """The verdict on the smallest case whose result is wrong."""
        exercise, actual, expected = self.exercise, trial.actual, trial.expected
        part, misfit = "", self._misfit(trial)
        if exercise.parts and not misfit:
            triples = zip(exercise.parts, actual, expected, strict=True)
            part, actual, expected = next(triple for triple in triples if not same(*triple[1:]))

        if misfit and named:
            failure = Failure(named, None, [misfit])
        elif misfit:
            failure = Failure(misfit, trial.outcome.last_place, [clues.relation(actual, expected)])
        elif isinstance(actual, Tensor) and not actual.isfinite().all():
            failure = clues.not_finite(self._record(trial.case), actual)
            if named:
                failure = Failure(named, failure.place, [failure.finding])
        elif named:
            failure = Failure(named)
        else:
            finding = f"{part.capitalize() or 'The result'} is wrong {trial.case.about}."
            failure = Failure(finding, None, [] if second else self._clues(trial, actual, expected))
        failure.clues.append(second)

        verdict = self._verdict(failure, trial)
        if trial.outcome.value is not None and not (misfit and exercise.parts):
            if exercise.meaning and not misfit:
                part = exercise.meaning[0]
            index, verdict.actual, verdict.expected = side_by_side(actual, expected)
            verdict.part = f"{part or 'the result'}{index}" if part or index else ""
        return verdict

    def _clues(self, trial: _Trial, actual: Any, expected: Any) -> list[str]:
        def call(arguments: tuple[Any, ...]) -> Any:
            outcome = self.program.run(self.function, *copied(arguments))
            return outcome.failure or outcome.value

        # The last case has no zeros or ones that would make two steps look alike.
        last = self.trials[-1]
        case = trial.case if last.outcome.failure or same(last.actual, last.expected) else last.case
        is_first = trial is self.trials[0]
        return [
            "" if is_first else "All the smaller inputs pass, so look at what is new in this one.",
            clues.relation(actual, expected),
            clues.unused_arguments(self.exercise, call, case.arguments),
            clues.right_steps(self.exercise, self._record(case), case.arguments),
        ]

    def _require_unchanged(self, trial: _Trial) -> None:
        names, before = self.exercise.parameters, trial.case.arguments
        for name, old, new in zip(names, before, trial.arguments_after, strict=True):
            if name != self.exercise.writes_to and not same(new, old):
                finding = (
                    f"The result is right, but the function changes its input `{name}`, which "
                    "the caller still needs."
                )
                place = self._record(trial.case).first(lambda operation: operation.changed_input)
                raise Failure(finding, place, [_CHANGED_INPUT])

    def _wrong_gradient(self, trial: _Trial) -> Verdict | None:
        expected = self._gradients(self.exercise.solution, trial.case)
        outcome = self.program.run(self._gradients, self.function, trial.case)
        if outcome.failure:
            outcome.failure.clues.insert(0, "The values are right. This happens with gradients.")
            return self._verdict(outcome.failure, trial)
        largest = max(float(gradient.abs().max()) for gradient in expected.values())
        for name, right in expected.items():
            found = outcome.value[name]
            # A gradient that is 0 in theory is rounding noise in practice.
            is_noise = (found - right).abs() <= 5 * TOLERANCE * max(largest, 1)
            if not (agreeing(found, right) | is_noise).all():
                failure = Failure(
                    f"The values are right, but the gradient of `{name}` is not, so training "
                    "would go wrong.",
                    self._record(trial.case).first(lambda operation: operation.cut_gradient),
                    [_NAN_GRADIENT if found.isnan().any() else _CUT_GRADIENT],
                )
                verdict = self._verdict(failure, trial)
                index, verdict.actual, verdict.expected = side_by_side(found, right)
                verdict.part = f"the gradient of {name}{index}"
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
        if result.requires_grad:  # uneven weights, because the plain sum of a softmax is constant
            (result * (numbers(*result.shape, seed=99) + 0.05)).sum().backward()
        return {
            name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in leaves.items()
        }

    def _record(self, case: Case) -> clues.Recording:
        return clues.record(self.program, self.function, case.arguments)

    def _verdict(self, failure: Failure, trial: _Trial) -> Verdict:
        """The failure, with the input that caused it."""
        verdict = failure.verdict(self.exercise.name, self.program.path)
        verdict.case, verdict.printed = trial.case.about, trial.outcome.printed
        for name, value in zip(self.exercise.parameters, trial.case.arguments, strict=True):
            grid = as_grid(value)
            if isinstance(value, Tensor) and value.dim() > 2 and "shape" not in grid[0][0]:
                name = f"{name} {tuple(value.shape)}"
            verdict.inputs[name] = grid
        return verdict


_CHANGED_INPUT = (
    "x += y, x[i] = y and methods that end in _ change x itself. "
    "Write x = x + y, or work on x.clone()."
)
_CUT_GRADIENT = (
    ".detach(), .item(), .data, numpy, torch.no_grad() and torch.tensor(…) all cut a value off "
    "from its gradient."
)
_NAN_GRADIENT = "It has NaN. The slope of a root at 0 is infinite, and so is that of exp(inf)."


def _misfit(actual: Any, expected: Any, returns: str) -> str:
    kind = f"The result is of type {type(actual).__name__}."
    if actual is None:
        return "The function returns None. Does it end with `return`?"
    if not isinstance(expected, Tensor):
        # A list is no tuple here: BPE uses a word as the key of a Counter.
        fits = isinstance(actual, Mapping if isinstance(expected, Mapping) else tuple)
        return "" if fits else f"{kind} It should be {returns}."
    if not isinstance(actual, Tensor):
        return f"{kind} It should be a tensor, so do without .item(), .tolist() and .numpy()."
    if actual.shape != expected.shape:
        return (
            f"The result has the shape {tuple(actual.shape)}. "
            f"It should be {returns}, here {tuple(expected.shape)}."
        )
    both_float = actual.is_floating_point() and expected.is_floating_point()
    if actual.dtype != expected.dtype and not both_float:
        remedy = ".bool() converts it."
        if expected.is_floating_point():
            remedy = "A tensor of whole numbers cuts off the decimals of all that is put into it."
        return f"The result's dtype is {actual.dtype}. It should be {expected.dtype}. {remedy}"
    return ""


def _function(exercise: Exercise, program: Program) -> Callable[..., Any]:
    """The learner's function, if it can be called as the model calls it."""
    wanted = f"def {exercise.name}({', '.join(exercise.parameters)}):"
    function = vars(program.module).get(exercise.name)
    if not callable(function):
        finding = f"The file has no function {exercise.name}. It should begin: {wanted}"
        raise Failure(finding, can_run=False)
    function = unmarked(function)
    if code := getattr(function, "__code__", None):
        try:
            inspect.signature(function).bind(*exercise.parameters)
        except TypeError:
            place = Place(code.co_filename, code.co_firstlineno)
            finding = f"The model cannot call this. It should begin: {wanted}"
            raise Failure(finding, place, can_run=False) from None
    return function
