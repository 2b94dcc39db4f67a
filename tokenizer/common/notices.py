"""How the library tells its caller what it decided. Only the command line prints."""

from collections.abc import Callable

Notify = Callable[[str], None]


def ignore(message: str) -> None:
    """The `Notify` of a caller that wants no notices."""


def counted(count: int, noun: str) -> str:
    """A number with its noun.

    >>> counted(1, "row"), counted(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


class Tally:
    """Counts the things that something happened to, and remembers where the first one is."""

    def __init__(self, noun: str, what_happened: str) -> None:
        self._noun, self._what_happened = noun, what_happened
        self._count, self._first = 0, ""

    def add(self, where: str, count: int = 1) -> None:
        self._count += count
        self._first = self._first or where

    def report(self, notify: Notify) -> None:
        if self._count:
            verb = "is" if self._count == 1 else "are"
            things = counted(self._count, self._noun)
            notify(f"{things} {verb} {self._what_happened} (first: {self._first}).")
