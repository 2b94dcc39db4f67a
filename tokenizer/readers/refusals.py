"""Why a file of records is refused. Each message shows its fields and the flag that settles it."""

from collections.abc import Iterator, Sequence
from typing import Any

from tfm.tokenizer.common.shell import quote
from tfm.tokenizer.readers.fields import mean_words, show_fields
from tfm.tokenizer.readers.known_layouts import DESCRIPTIONS
from tfm.tokenizer.readers.layout import Layout, is_text
from tfm.tokenizer.readers.matching import Fit, Sample


def no_such_field(file: str, sample: Sample, flag: str, name: str) -> str:
    return (
        f"{file} has no field '{name}' that holds one text. {_fields(sample)} "
        f"Give one of them, or its number, to {_flag(flag)}."
    )


def no_layout(file: str, sample: Sample, layouts: Sequence[Layout]) -> str:
    wanted = min(layouts, key=lambda layout: (not _flags([layout]), len(layout.required)))
    parts = " and ".join(f"the {role.name}" for role in wanted.required)
    names = show_fields([role.fields[0] for role in wanted.required])
    remedy = f"Choose with {flags}" if (flags := _flags([wanted])) else f"Give each record {names}"
    return f"{file}: it is unclear where {parts} should come from. {_fields(sample)} {remedy}."


def other_layout(file: str, fit: Fit, layouts: Sequence[Layout]) -> str:
    kinds = " or ".join(dict.fromkeys(layout.name for layout in layouts))
    flags = _flags(layouts)
    remedy = f"To read only some fields, name them with {flags}" if flags else "Give another file"
    return (
        f"{file} holds {_what(fit)} ({show_fields(fit.fields())}), and only {kinds} can be used "
        f"here. {remedy}."
    )


def fields_lost(file: str, sample: Sample, fit: Fit, lost: list[str]) -> str:
    return (
        f"{file}: reading {_what(fit)} from {show_fields(fit.fields())} would drop "
        f"{show_fields(lost)}, which may matter. {_fields(sample)} {' '.join(_remedies(fit, lost))}"
    )


def _remedies(fit: Fit, lost: list[str]) -> Iterator[str]:
    required = fit.layout.required
    if all(role.flag for role in required):
        flags = " ".join(f"{_flag(r.flag)} {_typed(fit.used[r.name][:1])}" for r in required)
        yield f"If that is right, give {flags}."
    else:
        yield f"If that is right, give --ignore-fields {_typed(lost)}."
    if fit.layout.name != "text":
        return
    short = [name for name in lost if mean_words(fit.sample.values(name)) <= 2]
    labels = [name for name in short if _repeats(fit.sample.values(name))]
    if labels:
        yield f"To train a classifier, give --label {_typed(labels[-1:])}."
    if len(short) < len(lost) <= 2:
        yield (
            "To train a translator, give the file to --pairs. To teach chatting, name two of the "
            "fields question and answer."
        )


def _repeats(values: list[Any]) -> bool:
    return all(map(is_text, values)) and len(set(values)) < len(values)


def _what(fit: Fit) -> str:
    return DESCRIPTIONS.get(fit.layout.name, fit.layout.name)


def _fields(sample: Sample) -> str:
    return f"Its fields are {show_fields(sample.names) or 'none'}."


def _flags(layouts: Sequence[Layout]) -> str:
    """The flags that name the fields of the first layout that has any."""
    flags = ([_flag(role.flag) for role in layout.required if role.flag] for layout in layouts)
    return " and ".join(next(filter(None, flags), []))


def _flag(setting: str | None) -> str:
    return f"--{setting}".replace("_", "-")


def _typed(names: Sequence[str]) -> str:
    return quote(",".join(names))
