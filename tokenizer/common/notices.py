"""How the library tells its caller what it decided. Only the command line prints."""

from collections.abc import Callable

Notify = Callable[[str], None]


def ignore(message: str) -> None:
    """The `Notify` of a caller that wants no notices."""
