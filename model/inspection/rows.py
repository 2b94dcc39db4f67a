"""The prompts of --input. This needs no model, so a wrong file is refused at once."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, Tally
from tfm.tokenizer.readers.settings import ReadSettings
from tfm.tokenizer.readers.small_files import read_named

COLUMNS = ("text", "answer", "versus", "compare", "target", "subject")
MOST_ROWS = 300  # time and memory grow with the rows, and a circuit changes little after 60

Records = str | PathLike[str] | Iterable[Mapping[str, str]]


@dataclass(frozen=True)
class Row:
    place: str  # where it stands in its file
    text: str
    answer: str | None
    versus: str | None
    compare: str | None
    target: str | None
    subject: str | None


def read_rows(records: Records, encoding: str | None, notify: Notify) -> list[Row]:
    """From lines, a table or JSON Lines or, in a program, from dicts with the same keys."""
    named: Iterable[tuple[str, Mapping[str, str]]]
    if isinstance(records, str | PathLike):
        named = read_named(Path(records), COLUMNS, ReadSettings(encoding=encoding), notify)
    else:
        named = ((f"Prompt {number}", record) for number, record in enumerate(records, 1))
    rows, empty = [], Tally("prompt", "left out, with no 'text'")
    for row in itertools.starmap(_row, named):
        if row.text:
            rows.append(row)
        else:
            empty.add(row.place)
        if len(rows) > MOST_ROWS:
            break
    empty.report(notify)
    if not rows:
        raise UsageError("--input has no prompts. Give rows with text, answer, versus and compare.")
    if len(rows) > MOST_ROWS:
        notify(f"Only the first {MOST_ROWS} prompts are used.")
    return rows[:MOST_ROWS]


def require_comparisons(rows: Iterable[Row]) -> None:
    for row in rows:
        if row.compare is None:
            raise UsageError(
                f"{row.place} has no 'compare'. Patching and circuits need one for each prompt: "
                "the same text, but for the word that decides the answer. To average over the "
                "prompts as they are, give --view overview, words or tracing."
            )


def _row(place: str, record: Mapping[str, str]) -> Row:
    if not isinstance(record, Mapping):
        raise UsageError(f"{place} has no 'text'. Give each prompt as a dict with that key.")
    text, *others = (str(record.get(name) or "") for name in COLUMNS)
    return Row(place, text, *(cell or None for cell in others))
