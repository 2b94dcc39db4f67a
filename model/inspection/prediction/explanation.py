"""The way in to `tfm explain-prediction`, for the command and the API alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from tfm.model.inspection.heads import find_head
from tfm.model.inspection.prediction.answers import Candidate
from tfm.model.inspection.prediction.attribution import direct_attribution
from tfm.model.inspection.prediction.averages import Averages, cases_of, measure_each
from tfm.model.inspection.prediction.case import Case
from tfm.model.inspection.prediction.circuit import Circuit, check_pairs, find_circuit
from tfm.model.inspection.prediction.lens import Lens, logit_lens
from tfm.model.inspection.prediction.next_token import surprise
from tfm.model.inspection.prediction.patching import Patching, activation_patching
from tfm.model.inspection.prediction.settings import PredictionSettings
from tfm.model.inspection.rows import Records, Row, read_rows, require_comparisons
from tfm.model.inspection.settings import check_text
from tfm.model.inspection.view import Explanation, ViewInput, Views, find_view
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Explanation[PredictionSettings]):
    """Besides the view that is drawn, it computes any of the others when a program asks."""

    @property
    def has_prompts(self) -> bool:
        return self.given.text is not None or bool(self.given.rows)

    @property
    def cases(self) -> list[Case]:
        if not self.has_prompts:
            raise UsageError(f"The {self.view} view has no text, and so it has no answer.")
        return cases_of(self.given, self.settings)

    @property
    def case(self) -> Case:
        """The text's or, with a file of prompts, the first row's."""
        return self.cases[0]

    @property
    def answer(self) -> Candidate:
        return self.case.answer

    @property
    def versus(self) -> Candidate | None:
        return self.case.versus

    @property
    def next(self) -> list[Candidate]:
        return self.case.next

    @property
    def logit_difference(self) -> float:
        """The answer's logit less that of `versus` or, without one, less the mean logit."""
        return float(np.mean([case.score for case in self.cases]))

    @property
    def surprise(self) -> np.ndarray:
        return measure_each(self.given, [self.case], surprise)[0]

    @property
    def lens(self) -> Lens:
        return self.given.compute(logit_lens, self.settings)

    @property
    def attribution(self) -> dict[str, float]:
        return self.given.compute(direct_attribution, self.settings).parts.mean

    @property
    def patching(self) -> Patching:
        return self.given.compute(activation_patching, self.settings)

    @property
    def circuit(self) -> Circuit:
        return self.given.compute(find_circuit, self.settings)

    def to_dict(self) -> dict[str, Any]:
        """What --json prints, as plain Python values."""
        return _without_arrays(self.data)

    def _shared_data(self) -> dict[str, Any]:
        if not self.has_prompts:
            return {}
        prompt, cases = self.case.prompt, self.cases
        data: dict[str, Any] = {"tokens": prompt.tokens.labels, "position": prompt.place}
        if prompt.target is not None:
            data["source"] = prompt.text.labels
        data |= {"next": [x.data() for x in self.next], "answer": self.answer.data()}
        if self.versus is not None:
            data["versus"] = self.versus.data()
        scores = [
            {"logit_difference": case.score, "answer_probability": case.answer.probability}
            for case in cases
        ]
        return data | {"prompts": len(cases)} | Averages.of(scores).data()


def read_prompts(
    text: str | None,
    records: Records | None,
    settings: PredictionSettings,
    views: Views,
    notify: Notify,
) -> list[Row]:
    """The rows of --input, after every check of the request that needs no model."""
    view = settings.implied_view or "overview"
    if not find_view(views, view).reads_prompts:
        if text is not None:
            raise UsageError(f"The {view} view reads --input, not a TEXT. Leave the text out.")
        if not isinstance(records, str | PathLike | None):
            raise UsageError("Give `input` as the path of a text file or a folder.")
        return []
    rows: Sequence[Row] = [] if records is None else read_rows(records, settings.encoding, notify)
    if view == "circuit":
        check_pairs(rows)
    if text is not None:
        check_text(text)
        if view == "patching" and settings.compare is None:
            raise UsageError(
                "Patching needs a second text. Add --compare with the same text, but for the "
                "word that decides the answer."
            )
        if rows and view != "circuit":
            notify(f"The {view} view explains TEXT. To average over --input, leave the text out.")
    elif not rows:
        raise UsageError('There is no text. Give one in quotes, as in "The capital of France is".')
    elif settings.answer or settings.versus or settings.compare or settings.subject:
        raise UsageError(
            "--answer, --versus, --compare and --subject belong to a TEXT. With --input alone, "
            "each row gives its own, so leave them out."
        )
    elif view == "patching":
        require_comparisons(rows)
    return list(rows)


def explain_prediction(given: ViewInput, settings: PredictionSettings, views: Views) -> Prediction:
    if settings.head is not None:
        find_head(given.model.config, settings.head)
    name = settings.implied_view or "overview"
    view = find_view(views, name)
    if not view.reads_prompts and (given.text is not None or given.rows):
        raise UsageError(f"The {name} view has no text. Run it on its own, with --view {name}.")
    return Prediction(given, settings, name, {name: given.compute(view.compute, settings)})


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_without_arrays(x) for x in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
