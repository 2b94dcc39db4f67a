"""How a settings dataclass describes its fields, so that the command line can offer them."""

import dataclasses
from typing import Any


def flag(default: Any, help: str, metavar: str | None = None, **more: Any) -> Any:
    """A dataclass field with its help, the name that its value goes by, and any `more` metadata."""
    return dataclasses.field(default=default, metadata={"help": help, "metavar": metavar, **more})
