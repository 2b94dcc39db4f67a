"""The overview of a prediction: the other views' first findings, together."""

from dataclasses import dataclass
from typing import Any

from tfm.model.inspection.prediction.attribution import Effects, effects
from tfm.model.inspection.prediction.lens import Lens, logit_lens
from tfm.model.inspection.prediction.next_token import Labels, classify
from tfm.model.inspection.settings import PredictionSettings
from tfm.model.inspection.view import ViewInput, merged


@dataclass(frozen=True)
class PredictionOverview:
    lens: Lens
    effects: Effects
    labels: Labels | None  # only for a classifier

    def data(self) -> dict[str, Any]:
        return merged(*(part.data() for part in (self.labels, self.lens, self.effects) if part))


def survey_prediction(given: ViewInput, settings: PredictionSettings) -> PredictionOverview:
    labels = classify(given, settings) if given.model.config.labels else None
    return PredictionOverview(logit_lens(given, settings), effects(given, settings), labels)
