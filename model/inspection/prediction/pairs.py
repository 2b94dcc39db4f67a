"""A file of prompt pairs, as the cases that a circuit is found from."""

from dataclasses import replace

from tfm.model.inspection.prediction.case import Case, read_case
from tfm.model.inspection.prediction.patching import Progress
from tfm.model.inspection.prediction.rows import Row
from tfm.model.inspection.prediction.settings import Reading
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify

SKIPPED = 0.1  # the share of rows that may be unusable, such as for a name of two tokens


def row_case(model: Model, row: Row, reading: Reading, notify: Notify) -> Case:
    try:
        reading = replace(reading, target=row.target or reading.target)
        return read_case(model, row.text, reading, row.answer, row.versus, row.compare, notify)
    except UsageError as error:
        raise UsageError(f"{row.place}: {error}") from None


def pair_cases(
    model: Model, rows: list[Row], reading: Reading, notify: Notify, progress: Progress
) -> list[Case]:
    cases, problems = [], []
    for done, row in enumerate(rows):
        progress("Reading the prompts", done, len(rows))
        try:
            cases.append(row_case(model, row, reading, notify))
        except UsageError as error:
            problems.append(error)
            if len(problems) > SKIPPED * len(rows):
                raise problems[0] from None
    if problems:
        notify(f"Skipped {len(problems)} of {len(rows)} prompts. The first is {problems[0]}")
    return cases
