"""Comparing a learner's result with the right one, and showing both."""

import copy
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tfm.model.exercises.verdict import Grid

# Of a result's largest value. Another order of additions stays a hundred times below it, and the
# subtlest known mistake is a hundred times above it on some case.
TOLERANCE = 2e-4
MOST_ROWS, MOST_COLUMNS = 6, 6


def copied(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.clone() if isinstance(x, Tensor) else copy.copy(x) for x in arguments)


def agreeing(actual: Tensor, expected: Tensor) -> Tensor:
    """True for each number that is right, but for rounding."""
    actual, expected = actual.detach().double(), expected.detach().double()
    largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    margin = TOLERANCE * largest + 1e-12
    return torch.isclose(actual, expected, rtol=0, atol=margin, equal_nan=True)


def are_alike(actual: Any, expected: Any) -> bool:
    """True for two tensors that can be compared number by number."""
    are_tensors = isinstance(actual, Tensor) and isinstance(expected, Tensor)
    return are_tensors and actual.shape == expected.shape and not actual.is_complex()


def same(actual: Any, expected: Any) -> bool:
    if isinstance(expected, Tensor):
        return are_alike(actual, expected) and bool(agreeing(actual, expected).all())
    if isinstance(expected, Mapping):  # a count of 0 is as good as none
        return isinstance(actual, Mapping) and all(
            same(actual.get(key, 0), expected.get(key, 0)) for key in {*actual, *expected}
        )
    if isinstance(expected, tuple | list):
        alike = isinstance(actual, tuple | list) and len(actual) == len(expected)
        return alike and all(map(same, actual, expected))
    kind = Real if isinstance(expected, Real) else type(expected)
    return isinstance(actual, kind) and bool(actual == expected)


def as_grid(value: Any, digits: int = 4) -> Grid:
    """A small value in full, with an empty row between matrices. A large tensor by its shape."""
    if isinstance(value, Mapping) and value:
        rows = sorted([f"{key!r}:", f"{count!r}"] for key, count in value.items())
        return rows[: 2 * MOST_ROWS]
    if not isinstance(value, Tensor):
        return [["{}" if isinstance(value, Mapping) else repr(value)[:200]]]
    if not _is_small(value):
        return [[f"a tensor of shape {tuple(value.shape)}"]]
    grid: Grid = []
    matrices = torch.atleast_2d(value.detach())
    for matrix in matrices.reshape(-1, *matrices.shape[-2:]).tolist():
        grid += [[], *([_cell(number, digits) for number in row] for row in matrix)]
    return grid[1:]


def side_by_side(actual: Any, expected: Any) -> tuple[str, Grid, Grid]:
    """Both values or, if they are large, the part with the first wrong number, and its index."""
    if not are_alike(actual, expected) or _is_bool(actual) != _is_bool(expected):
        return "", as_grid(actual), as_grid(expected)
    right, index = agreeing(actual, expected), []
    actual = torch.where(right, expected, actual.to(expected.dtype))  # rounding is no difference
    for place in (~right).nonzero()[:1].flatten().tolist():
        if _is_small(expected):
            break
        if expected.dim() > 1:
            actual, expected = actual[place], expected[place]
            index.append(str(place))
        else:
            start = min(place, len(expected) - MOST_COLUMNS)
            actual, expected = (x[start : start + MOST_COLUMNS] for x in (actual, expected))
            index.append(f"{start}:{start + MOST_COLUMNS}")
    digits = next((n for n in (4, 5, 6) if as_grid(actual, n) != as_grid(expected, n)), 7)
    part = f"[{', '.join(index)}]" if index else ""
    return part, as_grid(actual, digits), as_grid(expected, digits)


def _is_bool(x: Tensor) -> bool:
    return x.dtype == torch.bool


def _is_small(x: Tensor) -> bool:
    columns = x.size(-1) if x.dim() else 1
    return 0 < columns <= MOST_COLUMNS and 0 < x.numel() // columns <= MOST_ROWS


def _cell(number: Any, digits: int) -> str:
    return f"{number + 0:.{digits}g}" if isinstance(number, float) else str(number)


def in_words(names: list[str]) -> str:
    """
    >>> in_words(["q", "k", "v"])
    'q, k and v'
    """
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
