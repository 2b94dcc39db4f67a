"""How a learner's function takes the place of one of tfm's: `tfm train --with my_code.py`.

A replacement holds for the whole process, with all its threads. This file is here because
`tokenizer` is the one package that every other may import.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_replacements: dict[str, Callable[..., Any]] = {}


def replaceable(function: Function) -> Function:
    """Mark a function that is an exercise of `tfm learn`, and that `--with` can replace."""
    name = function.__name__

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return _replacements.get(name, function)(*arguments, **options)

    vars(call)["unmarked"] = function
    return cast(Function, call)


def unmarked(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as it is written, whatever replaces it."""
    return getattr(function, "unmarked", function)


@contextlib.contextmanager
def replacing(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Inside the block, these functions run in place of the replaceable ones of the same names."""
    before = dict(_replacements)
    _replacements.update(functions)
    try:
        yield
    finally:
        _replacements.clear()
        _replacements.update(before)


def replaced() -> Mapping[str, Callable[..., Any]]:
    """The replacements that are in use, by name. No kernel may stand in for one of them."""
    return _replacements
