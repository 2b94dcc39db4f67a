"""What an experiment compares: the settings that --vary names, and every combination of them."""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfm.model.training.settings import Settings, all_settings, flag_name
from tfm.tokenizer.common.errors import UsageError, did_you_mean

Changes = dict[str, Any]  # settings by name. None leaves a setting out, so that tfm chooses it.

DEFAULT_SEEDS = 3  # with two, only a huge gap is clear
MOST_RUNS = 1000  # more is surely a slip, and would take long even to plan
_EXAMPLE = "as in --vary heads=1,2,4"
_TRUTHS = {"yes": True, "true": True, "on": True, "no": False, "false": False, "off": False}


def parse_vary(texts: Iterable[str]) -> dict[str, list[Any]]:
    """
    >>> parse_vary(["heads=1, 2", "Residual=yes,no"])
    {'heads': [1, 2], 'residual': [True, False]}
    """
    pairs = []
    for text in texts:
        name, equals, values = text.partition("=")
        if not equals:
            raise UsageError(f"--vary '{text}' has no values. Give a name and values, {_EXAMPLE}")
        pairs.append((name, [value.strip() for value in values.split(",")]))
    return checked_vary(pairs)


def checked_vary(pairs: Iterable[tuple[str, Sequence[Any]]]) -> dict[str, list[Any]]:
    """The values of each setting in its own type. They may be given as text."""
    fields, vary = all_settings(), {}
    for key, given in pairs:
        name = key.strip().lower().replace("_", "-").lstrip("-")
        if name.startswith("no-") and name[3:] in fields:
            raise UsageError(f"Vary the setting itself: --vary {name[3:]}=yes,no")
        if name in ("seed", "seeds"):
            raise UsageError("Seeds are not conditions. Give their number, as in --seeds 5")
        if name not in fields:
            raise UsageError(f"--vary '{key}' is not a setting. {did_you_mean(name, fields)}")
        _, field, kind = fields[name]
        if field.name in vary:
            raise UsageError(f"--vary {name} is given twice. List its values once, {_EXAMPLE}")
        if isinstance(given, str) or not isinstance(given, Iterable) or len(list(given)) < 2:
            raise UsageError(f"--vary {name} needs at least two values, {_EXAMPLE}")
        values = [_typed(field, kind, value) for value in given]
        if len(set(values)) < len(values):
            raise UsageError(f"--vary {name} has a value twice. Remove one.")
        vary[field.name] = values
    return vary


def _typed(field: dataclasses.Field[Any], kind: type, value: Any) -> Any:
    if isinstance(value, str):
        word = value.lower()
        if word in ("none", "default") and word not in field.metadata.get("choices", ()):
            return None
        if kind is bool:
            value = _TRUTHS.get(word, value)
        elif kind in (int, float):
            with contextlib.suppress(ValueError):  # the settings then say what is wrong
                value = kind(value)
    checked = Settings.from_values({field.name: value}).values().get(field.name, value)
    return str(checked) if isinstance(checked, Path) else checked


def grid(vary: Mapping[str, Sequence[Any]], seeds: int) -> list[Changes]:
    """Every combination. The first has each setting's first value, and is the baseline."""
    if type(seeds) is not int or seeds < 1:
        raise UsageError(f"--seeds must be at least 1, not {seeds}.")
    if (runs := seeds * math.prod(map(len, vary.values()))) > MOST_RUNS:
        raise UsageError(f"That is {runs:,} runs, and the most is {MOST_RUNS:,}. Vary less.")
    return [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]


def changed(settings: Settings, changes: Changes) -> Settings:
    values = settings.values()
    if changes.get("steps") or changes.get("time"):  # one budget replaces the other
        values = {name: value for name, value in values.items() if name not in ("steps", "time")}
    values |= changes
    return Settings.from_values({name: v for name, v in values.items() if v is not None})


def spelled(value: Any) -> str:
    """A value as it would be typed after --vary."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.12g}"
    return "none" if value is None else str(value)


def label(changes: Changes) -> str:
    """
    >>> label({"heads": 2, "residual": False})
    'heads=2 residual=no'
    """
    return " ".join(f"{flag_name(name)}={spelled(v)}" for name, v in changes.items()) or "baseline"


def folder_names(conditions: Sequence[Changes]) -> list[str]:
    """Names that every file system accepts, and that differ in more than case.

    >>> folder_names([{"valid": "a/b.txt"}, {"valid": "a b.txt"}, {"heads": 2, "lr": 0.1}])
    ['valid-a-b.txt', 'valid-a-b.txt-2', 'heads-2_lr-0.1']
    """
    names: list[str] = []
    for changes in conditions:
        labels = (label({name: value}).replace("e+", "e") for name, value in changes.items())
        parts = (re.sub(r"[^\w.]+", "-", text)[:40] for text in labels)
        name = "_".join(parts).lower()[:100].rstrip(".") or "baseline"
        while name in names:
            name += f"-{len(names) + 1}"
        names.append(name)
    return names
