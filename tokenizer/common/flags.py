"""How a settings dataclass describes its fields, so that the command line can offer them."""

import dataclasses
from typing import Any


def flag(default: Any, help: str, metavar: str | None = None, **more: Any) -> Any:
    """A dataclass field with its help, the name that its value goes by, and any `more` metadata."""
    return dataclasses.field(default=default, metadata={"help": help, "metavar": metavar, **more})


def as_flags(settings: Any) -> list[str]:
    """The flags that give a settings object: one for each field that is not at its default."""
    flags = []
    for field in dataclasses.fields(settings):
        if (value := getattr(settings, field.name)) != field.default:
            name = "--" + field.name.replace("_", "-")
            text = ",".join(value) if isinstance(value, list) else str(value)
            flags += [name] if value is True else [name, text]
    return flags
