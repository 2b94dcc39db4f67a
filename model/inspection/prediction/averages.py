"""One prompt is an anecdote. A view measures each prompt of --input, and gives mean and spread."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tfm.model.inspection.prediction.answers import Candidate
from tfm.model.inspection.prediction.case import Case, read_case
from tfm.model.inspection.settings import PredictionSettings
from tfm.model.inspection.view import ViewInput
from tfm.tokenizer.common.errors import UsageError

MOST_SKIPPED = 0.1  # the share of rows that may be unusable, such as for texts that do not line up

T = TypeVar("T")


def cases_of(given: ViewInput, settings: PredictionSettings) -> list[Case]:
    """The one case of TEXT or, if there is no TEXT, a case for each row of --input."""
    if (text := given.text) is None:
        return row_cases(given)
    asked = settings.answer, settings.versus, settings.compare
    read = partial(read_case, given.fast_model, text, given.text_settings, *asked, given.notify)
    return [given.once(("case", *asked), read)]


def choose_answer(
    given: ViewInput, settings: PredictionSettings, answer: Candidate
) -> PredictionSettings:
    """The settings under which `cases_of` gives the same case, but for its answer."""
    (case,) = cases_of(given, settings)
    if answer == case.answer:
        return settings
    key = "case", answer.name, settings.versus, settings.compare
    given.once(key, lambda: dataclasses.replace(case, answer=answer))
    return dataclasses.replace(settings, answer=answer.name)


def row_cases(given: ViewInput) -> list[Case]:
    def read() -> list[Case]:
        model, cases, problems = given.fast_model, [], []
        for row in given.counted("Reading the prompts", given.rows):
            target = row.target or given.text_settings.target
            how = dataclasses.replace(given.text_settings, target=target)
            asked = row.answer, row.versus, row.compare
            try:
                case = read_case(model, row.text, how, *asked, given.notify)
                cases.append(dataclasses.replace(case, subject=row.subject))
            except UsageError as error:
                problems.append(f"{row.place}: {error}")
                if len(problems) > MOST_SKIPPED * len(given.rows):
                    raise UsageError(problems[0]) from None
        if problems:
            skipped = f"Skipped {len(problems)} of {len(given.rows)} prompts."
            given.notify(f"{skipped} The first is {problems[0]}")
        return cases

    return given.once("row cases", read)


def measure_each(given: ViewInput, cases: Sequence[Case], measure: Callable[[Case], T]) -> list[T]:
    """`measure(case)` for each, with progress. Results are kept under the function itself."""
    counted = given.counted("Measuring each prompt", cases)
    return [given.once((measure, case), partial(measure, case)) for case in counted]


def mean_and_spread(values: Sequence[Any]) -> tuple[Any, Any]:
    """Of each prompt's number or array. The spread is the standard deviation, or None for one."""
    stacked = np.array(values, dtype=np.float64)
    return stacked.mean(axis=0), stacked.std(axis=0, ddof=1) if len(stacked) > 1 else None


@dataclass(frozen=True)
class Averages:
    """Named numbers, such as an effect for each head."""

    mean: dict[str, float]
    spread: dict[str, float]  # empty for a single prompt

    @classmethod
    def of(cls, each: Sequence[Mapping[str, float]]) -> "Averages":
        """A name that one prompt lacks counts as 0 there."""
        names = list(dict.fromkeys(name for values in each for name in values))
        mean, spread = mean_and_spread([[x.get(name, 0) for name in names] for x in each])
        spreads = {} if spread is None else dict(zip(names, spread.tolist(), strict=True))
        return cls(dict(zip(names, mean.tolist(), strict=True)), spreads)

    def data(self, key: str | None = None) -> dict[str, Any]:
        """For --json: under `key` or, without one, each name as a key of its own."""
        if key is None:
            return {**self.mean, "spread": self.spread}
        return {key: self.mean, "spread": {key: self.spread} if self.spread else {}}
