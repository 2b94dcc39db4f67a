"""Every score of every head: from repeated random tokens, and from the text."""

from dataclasses import dataclass
from typing import Any

from tfm.model.inspection.attention.induction import induction_scores
from tfm.model.inspection.attention.patterns import Scores, statistics
from tfm.model.inspection.attention.record import raw_weights
from tfm.model.inspection.attention.settings import AttentionSettings
from tfm.model.inspection.heads import Head
from tfm.model.inspection.view import ViewInput


@dataclass(frozen=True)
class HeadScores:
    scores: Scores
    chosen: list[Head]  # those whose exact figures were asked for

    def clearest(self) -> Head | None:
        """The head that is most clearly of some kind."""
        kinds = ("previous", "alignment", "induction", "duplicate")
        scored = [(x, head) for kind in kinds for head, x in self.scores.get(kind, {}).items()]
        return max(scored)[1] if scored else None

    def data(self) -> dict[str, Any]:
        scores = self.scores.items()
        return {"scores": {name: {str(h): x for h, x in each.items()} for name, each in scores}}


def score_heads(given: ViewInput, settings: AttentionSettings) -> HeadScores:
    kind, chosen = settings.kind_in(given.config), settings.heads_in(given.config)

    def score() -> Scores:
        on_repeats = induction_scores(given.model, given.prompt, kind, given.seed)
        return on_repeats | statistics(raw_weights(given, kind))

    return HeadScores(given.once((kind, "scores"), score), chosen)
