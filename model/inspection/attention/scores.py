"""Every score of every head: from repeated random tokens, and from the text."""

from dataclasses import dataclass
from typing import Any

from tfm.model.inspection.attention.induction import induction_scores
from tfm.model.inspection.attention.patterns import Scores, statistics
from tfm.model.inspection.attention.settings import Focus
from tfm.model.inspection.attention.study import Study
from tfm.model.inspection.heads import Head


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


def score_heads(study: Study, focus: Focus) -> HeadScores:
    kind, chosen = study.kind(focus), study.asked(focus)

    def score() -> Scores:
        on_repeats = induction_scores(study.model, study.passage, kind, study.seed)
        return on_repeats | statistics(study.record(kind))

    return HeadScores(study.once((kind, "scores"), score), chosen)
