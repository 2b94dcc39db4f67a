"""Why a file of records is refused. Each message shows its fields and the flag that settles it."""

from collections.abc import Iterator, Sequence
from typing import Any

from tfm.tokenizer.common.shell import quote
from tfm.tokenizer.readers.fields import SPLIT_WORDS, fold, mean_words, show_fields
from tfm.tokenizer.readers.known_layouts import DESCRIPTIONS
from tfm.tokenizer.readers.layout import Layout, is_text
from tfm.tokenizer.readers.matching import Fit, Sample
from tfm.tokenizer.readers.messages import is_role, is_verdict


def no_such_field(file: str, sample: Sample, flag: str, name: str) -> str:
    return (
        f"{file} has no field '{name}' that holds one text. {_fields(sample)} "
        f"Give one of them, or its number, to {_flag(flag)}."
    )


def no_layout(file: str, sample: Sample, layouts: Sequence[Layout]) -> str:
    wanted = min(layouts, key=lambda layout: (not _flags([layout]), len(layout.required)))
    parts = " and ".join(f"the {role.name}" for role in wanted.required)
    names = show_fields([role.fields[0] for role in wanted.required])
    remedy = f"Give each record {names}"
    if flags := _flags([wanted]):
        remedy = f"Choose with {flags}"
    elif all(map(str.isdecimal, sample.names)):
        remedy = f"Add a first row that names the columns, with {names} among them"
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
    others = [name for name in sample.names if name not in (*fit.fields(), *lost)]
    sentences = [
        f"{file}: reading {_what(fit)} from {show_fields(fit.fields())} would drop "
        f"{show_fields(lost)}, which may matter.",
        f"If that is right, give {_settling_flags(fit, lost)}.",
        *_other_uses(fit, lost),
    ]
    if others:
        sentences.append(f"The file also has {show_fields(others)}.")
    return " ".join(sentences)


def _settling_flags(fit: Fit, lost: list[str]) -> str:
    required = fit.layout.required
    if all(role.flag for role in required):
        return " ".join(f"{_flag(r.flag)} {_typed(fit.used[r.name][:1])}" for r in required)
    return f"--ignore-fields {_typed(lost)}"


def _other_uses(fit: Fit, lost: list[str]) -> Iterator[str]:
    """How to use the fields that would be dropped, going by what they seem to be."""
    values = {name: fit.sample.values(name) for name in lost}
    yes_or_no = [name for name in lost if all(map(is_verdict, values[name]))]
    labels = [name for name in lost if mean_words(values[name]) <= 2 and _repeats(values[name])]
    if any(fold(name).removeprefix("is") in SPLIT_WORDS for name in yes_or_no):
        yield "To hold records out, write train, valid or test in a field named split."
    elif yes_or_no and fit.layout.name == "conversations":
        yield f"To learn only the answers that {show_fields(yes_or_no[:1])} approves, name it keep."
    elif fit.layout.name != "text":
        return
    elif any(all(map(is_role, values[name])) for name in labels):
        yield "To teach chatting, make each conversation one record, with a list of 'messages'."
    elif labels:
        fewest_classes = min(labels, key=lambda name: len(set(values[name])))
        yield f"To train a classifier, give --label {_typed([fewest_classes])}."
    elif len(lost) <= 2 and any(mean_words(values[name]) > 2 for name in lost):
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
