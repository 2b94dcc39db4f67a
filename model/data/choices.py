"""Multiple-choice questions, from the layouts in which benchmarks keep them.

The hard part is the answer. "2" may be the second choice, the third, or the choice that reads "2".
Only a whole file can show which, so one reading has to fit every question.
"""

import ast
import contextlib
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tfm.tokenizer.common.errors import TfmError, UsageError, did_you_mean
from tfm.tokenizer.common.notices import Notify, Tally
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.fields import find_named, fold, is_empty
from tfm.tokenizer.readers.known_layouts import CHOICES
from tfm.tokenizer.readers.layout import Example, Layout, Role, is_text
from tfm.tokenizer.readers.settings import unescape

TEMPLATE = "Question: {question}\nAnswer:"  # lm-eval's for ARC
_PLACEHOLDER = re.compile(r"\{([\w.]+)\}")
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_COUNTED_FROM_0 = ("gold", "label")  # in the data sets that use these names for the answer

_PASSAGE = Role("passage", ("passage", "context", "article", "paragraph"), optional=True)
_MMLU = Layout(  # its CSV files have no header
    "choices",
    (
        Role("question", ("1",)),
        Role("first_choice", ("2",)),
        Role("other_choices", ("3", "4", "5"), several=True),
        Role("answer", ("6",), accepts=lambda value: value in ("A", "B", "C", "D")),
    ),
)
LAYOUTS = (*(replace(own, roles=(*own.roles, _PASSAGE)) for own in CHOICES), _MMLU)


@dataclass(frozen=True)
class Question:
    prompt: str
    choices: list[str]
    answer: int  # counted from 0
    where: str  # the file and the record


@dataclass(frozen=True)
class _Written:
    """A question as its file has it."""

    example: Example
    choices: list[str]
    marks: list[str]  # what the file calls each choice, such as "A" or "1"; often it does not say
    answer: str


def _by_mark(written: _Written) -> int | None:
    return _place(written.answer.casefold(), [mark.casefold() for mark in written.marks])


def _by_letter(written: _Written) -> int | None:
    letter = _LETTER.fullmatch(written.answer)
    letters = [mark.upper() for mark in written.marks if mark.isalpha()]
    letters = letters or list(string.ascii_uppercase[: len(written.choices)])
    return _place(letter[1].upper(), letters) if letter else None


def _by_text(written: _Written) -> int | None:
    if written.answer in written.choices:
        return written.choices.index(written.answer)
    return _place(written.answer.casefold(), [choice.casefold() for choice in written.choices])


def _by_number(first: int) -> Callable[[_Written], int | None]:
    def read(written: _Written) -> int | None:
        numbers = [str(first + place) for place in range(len(written.choices))]
        return _place(written.answer.removesuffix(".0"), numbers)

    return read


_READINGS = {
    "a letter": _by_letter,
    "the choice's text": _by_text,
    "a number from 0": _by_number(0),
    "a number from 1": _by_number(1),
}


def with_template_fields(layouts: Sequence[Layout], template: str | None) -> list[Layout]:
    """The layouts, in which the fields that a --template names count as read."""
    names = [n for n in _PLACEHOLDER.findall(template or "") if n not in ("question", "choices")]
    named = Role("template", tuple(names), optional=True, several=True)
    return [
        replace(one, roles=(*one.roles, named)) if names and one in LAYOUTS else one
        for one in layouts
    ]


def read_questions(corpus: Corpus, template: str | None, notify: Notify) -> list[Question]:
    written, empty = [], Tally("record", "left out, with an empty question or answer")
    for example in corpus.examples():
        if example["question"] and example["answer"]:
            written.append(_written(example))
        else:
            empty.add(example.where)
    if not written:
        raise TfmError(f"No record of {corpus.name} has both a question and an answer. Add them.")
    empty.report(notify)
    questions = []
    for one, answer in zip(written, _answers(written, notify), strict=True):
        prompt, choices = _prompt(one, template), one.choices
        if _is_hellaswag(one.example):
            prompt, choices = _without_markup(prompt), list(map(_without_markup, choices))
        questions.append(Question(prompt, choices, answer, one.example.where))
    return questions


def _answers(written: Sequence[_Written], notify: Notify) -> list[int]:
    """The place of each right choice, by the one reading that fits all the questions."""
    readings = {name: list(map(read, written)) for name, read in _READINGS.items()}
    marked = list(map(_by_mark, written))
    fitting = {name: places for name, places in readings.items() if None not in places}
    example = written[0].example
    # The answer's field, and not "choices.label"
    answer_fields = [n for n in example.used if example.record.get(n) == example["answer"]]
    if None not in marked:
        fitting = {"the choice's mark": marked}
    elif "a number from 0" in fitting and find_named(answer_fields, _COUNTED_FROM_0):
        fitting = {"a number from 0": fitting["a number from 0"]}
    if not fitting:
        readings = {"the choice's mark": marked} | readings
        name, places = min(readings.items(), key=lambda reading: reading[1].count(None))
        odd = written[places.index(None)]
        others = f" Other answers are {name}." if places.count(None) < len(places) else ""
        raise TfmError(
            f"{odd.example.where}: the answer {odd.answer[:60]!r} names none of its "
            f"{len(odd.choices)} choices.{others} Write every answer in one way: as a letter, a "
            "number from 0, or the choice's text."
        )
    (name, places), *others_that_fit = fitting.items()
    for other_name, other_places in others_that_fit:
        for one, place, other in zip(written, places, other_places, strict=True):
            if place != other:
                remedy = "letters" if name != "a letter" else "numbers from 0"
                raise TfmError(
                    f"{one.example.where}: the answer {one.answer[:60]!r} is ambiguous. It could "
                    f"be {name} or {other_name}, and so could every other answer. Write them as "
                    f"{remedy}, or call the field 'gold' if they are numbers from 0."
                )
    if name == "a number from 1":
        notify("The answers are read as numbers from 1, because counting from 0 does not fit.")
    return [place for place in places if place is not None]


def _written(example: Example) -> _Written:
    record = example.record
    if "choices" in example.values:
        choices = _as_list(example["choices"])
        marks = _as_list(example.get("marks"))
        if choices and all(isinstance(choice, dict) for choice in choices):  # as in ARC's own files
            marks = [choice.get("label") for choice in choices]
            choices = [choice.get("text") for choice in choices]
    else:
        # A column for each choice. Its letter is in the column's name, so a gap shifts nothing.
        names = [name for name in record if name in example.used and not is_empty(record[name])]
        lettered = {fold(name)[-1]: name for name in names if _is_lettered(name)}
        marks = sorted(lettered)
        choices = [record[lettered[mark]] for mark in marks]
        if not lettered:
            marks = [mark for mark, name in zip("ABCD", "2345", strict=True) if name in names]
            choices = [record[name] for name in "2345" if name in names]
    texts = [str(choice).strip() for choice in choices if isinstance(choice, str | int | float)]
    if len(choices) < 2 or len(texts) < len(choices) or not all(texts):
        raise TfmError(
            f"{example.where}: a question needs two or more choices, each with a text, as in "
            '["Paris", "Rome"]. Mend the record, or remove it.'
        )
    has_marks = len(marks) == len(texts) and all(map(is_text, marks))
    return _Written(example, texts, marks if has_marks else [], example["answer"].strip())


def _is_lettered(name: str) -> bool:
    return re.fullmatch(r"(option|choice)?[a-h]", fold(name.rpartition(".")[2])) is not None


def _as_list(value: Any) -> list[Any]:
    """A cell of a table holds a list as JSON or Python spells it."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(value.strip())
    return value if isinstance(value, list) else []


def _prompt(written: _Written, template: str | None) -> str:
    example = written.example
    lettered = zip(string.ascii_uppercase, written.choices, strict=False)
    values = {name: value for name, value in example.record.items() if is_text(value)}
    values["question"] = example["question"].strip()
    if _is_hellaswag(example):  # its last sentence is begun in lower case
        values["question"] = f"{values['ctx_a']} {str(values.get('ctx_b', '')).capitalize()}"
    values["choices"] = "\n".join(f"{letter}. {choice}" for letter, choice in lettered)
    values["passage"] = example.get("passage", "").strip()

    def fill(placeholder: re.Match[str]) -> str:
        if placeholder[1] not in values:
            hint = did_you_mean(placeholder[1], values)
            raise UsageError(f"{example.where} has no {placeholder[0]} for --template. {hint}")
        return str(values[placeholder[1]])

    template = _usual_template(example) if template is None else unescape(template)
    if not _PLACEHOLDER.search(template):
        raise UsageError(f"--template has no {{question}}. Try {TEMPLATE!r}.")
    if values["passage"] and "{passage}" not in template:
        named = find_named(_PLACEHOLDER.findall(template), _PASSAGE.fields)
        template = template if named else "{passage}\n" + template
    return _PLACEHOLDER.sub(fill, template).strip()


def _usual_template(example: Example) -> str:
    question, template = example["question"].strip(), TEMPLATE
    if find_named(list(example.used), ["endings"]):  # HellaSwag's choices finish a sentence
        has_topic = is_text(example.record.get("activity_label"))
        return "{activity_label}: {question}" if has_topic else "{question}"
    if question.startswith("Question:"):  # some files have the template's words in them already
        template = template.removeprefix("Question: ")
    return template.removesuffix("\nAnswer:") if question.endswith("Answer:") else template


def _is_hellaswag(example: Example) -> bool:
    return is_text(example.record.get("ctx_a")) and "endings" in example.record


def _without_markup(text: str) -> str:
    """HellaSwag's texts from WikiHow have marks that lm-eval removes.

    >>> _without_markup("How to mow [title] Wait for sun. [step] Then start.")
    'How to mow. Wait for sun. Then start.'
    """
    return re.sub(r"\[.*?\]", "", text.replace(" [title]", ". ")).replace("  ", " ")


def _place(item: str, items: Sequence[str]) -> int | None:
    return items.index(item) if item in items else None
