"""All that was asked, checked before a model is loaded. The command and the API both start here."""

from dataclasses import dataclass

from tfm.model.inspection.limits import check_text
from tfm.model.inspection.prediction.rows import Records, Row, read_rows, require_comparisons
from tfm.model.inspection.prediction.settings import Filters, Question, Reading, View
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore


@dataclass(frozen=True)
class Request:
    text: str | None  # None: the first of `rows` is the example
    rows: list[Row]
    question: Question
    reading: Reading
    filters: Filters

    @property
    def view(self) -> View:
        if self.question.view is not None:
            return self.question.view
        if self.rows:
            return "circuit"
        if self.question.compare is not None:
            return "patching"
        return "overview" if self.filters == Filters() else "next"

    def pairs(self) -> list[Row]:
        if not self.rows:
            raise UsageError(
                "A circuit is found from many prompts. Add --input FILE: a table or JSON Lines "
                "with the columns text, answer, versus and compare."
            )
        require_comparisons(self.rows)
        return self.rows


def make_request(
    text: str | None,
    question: Question,
    reading: Reading,
    filters: Filters,
    records: Records | None = None,
    notify: Notify = ignore,
) -> Request:
    rows = [] if records is None else read_rows(records, question.encoding, notify)
    request = Request(text, rows, question, reading, filters)
    if request.view == "circuit":
        request.pairs()
    if text is not None:
        if not isinstance(text, str):
            raise UsageError(f"The text must be a string, not a {type(text).__name__}.")
        check_text(text)
        if request.view == "patching" and question.compare is None:
            raise UsageError(
                "Patching needs a second text. Add --compare with the same text, but for the "
                "word that decides the answer."
            )
    elif not rows:
        raise UsageError('There is no text. Give one in quotes, as in "The capital of France is".')
    elif question.answer or question.versus or question.compare:
        raise UsageError(
            "--answer, --versus and --compare belong to a TEXT. With --input alone, each row "
            "gives its own, so leave them out."
        )
    elif request.view != "circuit":
        if request.view == "patching":
            require_comparisons(rows[:1])
        if len(rows) > 1:
            notify(f"The {request.view} view explains one prompt, so it takes the first.")
    return request
