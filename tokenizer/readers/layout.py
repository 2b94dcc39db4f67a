"""How an objective says which records it can learn from, and what it gets back.

    reviews = Layout("labels", (Role("text", ("text", "review")), Role("label", ("label",))))

matching.py compares such layouts with the fields of a file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


def is_text(value: Any) -> bool:
    """Numbers, true and false count as text too: a role gets them as they were spelled."""
    return isinstance(value, str | bool)


def is_anything(value: Any) -> bool:
    return True


@dataclass(frozen=True)
class Role:
    """One part of an example, such as its text or its label."""

    name: str
    fields: tuple[str, ...]  # names that may fill it, the best first, in any case and spelling
    optional: bool = False
    accepts: Callable[[Any], bool] = is_text  # which values can fill it
    flag: str | None = None  # the attribute of ReadSettings with which the user names the field
    guess: bool = False  # if no field has one of the names, take one that is left over
    several: bool = False  # every field with one of the names is used; the value is a list


@dataclass(frozen=True)
class Layout:
    """A kind of record. Layouts that give the same kind of example share their `name`."""

    name: str
    roles: tuple[Role, ...]
    ignores: tuple[str, ...] = ()  # fields that are known not to matter in such records
    takes_others: bool = False  # the objective uses all other fields, through `Example.others`
    keeps_spaces: bool = False  # a space before a cell's text is a part of it

    @property
    def required(self) -> tuple[Role, ...]:
        return tuple(role for role in self.roles if not role.optional)


class Match(NamedTuple):
    """How a file is read: the fields that fill each role, and the fields that fill none."""

    layout: Layout
    used: dict[str, tuple[str, ...]]
    left_out: tuple[str, ...]


@dataclass(slots=True)
class Example:
    """One record, by role. A required role that the record leaves empty is ""."""

    where: str  # the file and the record, for messages
    values: dict[str, Any]
    record: dict[str, Any]  # all its fields, by the file's own names
    used: frozenset[str] = frozenset()  # the names of the fields that fill a role

    def __getitem__(self, role: str) -> Any:
        return self.values[role]

    def get(self, role: str, default: Any = None) -> Any:
        return self.values.get(role, default)

    @property
    def others(self) -> dict[str, Any]:
        """The fields that fill no role."""
        return {name: value for name, value in self.record.items() if name not in self.used}
