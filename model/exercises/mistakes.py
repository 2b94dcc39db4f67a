"""Naming a mistake: the answer gives the same results as a known wrong one, or as two at once."""

import itertools
from typing import Any

from torch import Tensor

from tfm.model.exercises.exercise import Attempt, Case, Exercise
from tfm.model.exercises.values import agreeing, are_alike, copied, same

RAISED = object()  # stands for the result of a call that ended in an error


def result_of(exercise: Exercise, value: Any, arguments: tuple[Any, ...]) -> Any:
    """What a call is judged by. `arguments` are as the call left them."""
    if exercise.writes_to:
        return value, arguments[exercise.parameters.index(exercise.writes_to)]
    if exercise.meaning and isinstance(value, Tensor) and value.dim() and value.is_floating_point():
        return exercise.meaning[1](value)
    return value


def known_mistakes(exercise: Exercise, results: list[tuple[Case, Any, Any]]) -> tuple[str, ...]:
    """The one or two mistakes that explain the results: each case, its actual and its expected."""
    if all(found is RAISED for _, found, _ in results):  # an error alone is no evidence
        return ()
    keys = list(exercise.mistakes)
    candidates = [*itertools.combinations(keys, 1), *itertools.combinations(keys, 2)]
    # A wrong answer that equals no mistake exactly may still differ only in where it breaks down.
    nearly: tuple[str, ...] = ()
    for mistakes in candidates:
        is_exact, has_evidence, has_values = True, False, False
        for case, found, right in results:
            wrong = imitated(exercise, mistakes, case)
            if wrong is RAISED or found is RAISED:
                is_exact &= wrong is found
            elif same(found, wrong):
                has_values |= not same(found, right)
                has_evidence |= not _same_but_for_nan(right, wrong)
            elif _same_but_for_nan(found, wrong):
                is_exact = False
                has_evidence |= not _same_but_for_nan(right, wrong)
            else:
                break
        else:
            if is_exact and has_values and (len(mistakes) == 1 or not nearly):
                return mistakes
            if has_evidence and not nearly:
                nearly = mistakes
    return nearly


def imitated(exercise: Exercise, mistakes: tuple[str, ...], case: Case) -> Any:
    arguments = copied(case.arguments)
    try:
        return result_of(exercise, exercise.imitate(Attempt(*mistakes), *arguments), arguments)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):  # as the learner's would
        return RAISED


def _same_but_for_nan(found: Any, wrong: Any) -> bool:
    """Where a mistake gives NaN with −inf, the same mistake gives some number with −1e9."""
    if not are_alike(found, wrong):
        return same(found, wrong)
    return bool((agreeing(found, wrong) | wrong.isnan()).all())
