"""The explorer's state in `tfm explain-prediction`: the view, the answer and the head."""

import dataclasses

from tfm.cli.explorer.cursor import Cursor, Key, key_pair
from tfm.model.inspection.prediction.attribution import effects
from tfm.model.inspection.prediction.averages import choose_answer
from tfm.model.inspection.prediction.explanation import Prediction
from tfm.model.inspection.prediction.settings import PredictionSettings


class PredictionCursor(Cursor):
    def __init__(self, start: Prediction) -> None:
        super().__init__(start)
        self.start, self.asked = start, start.settings
        self.answer = None if self.given.text is None else start.answer  # rows have their own

    def settings(self) -> PredictionSettings:
        return self.asked.for_view(self.view)

    def bindings(self) -> list[Key]:
        return [
            *key_pair("up", "down", "↑ ↓", "the answer to explain", self.move_answer),
            *key_pair("left", "right", "← →", "the head whose attention is shown", self.move_head),
        ]

    def move_answer(self, step: int) -> None:
        if self.answer is None or self.view == "circuit":
            return
        case = self.start.case
        others = [x for x in case.next if x not in (case.answer, case.versus)]
        answers = sorted([case.answer, *others], key=lambda x: -x.probability)
        self.answer = answers[(answers.index(self.answer) + step) % len(answers)]
        settings = choose_answer(self.given, self.start.settings, self.answer)
        self.asked = dataclasses.replace(settings, head=None)

    def move_head(self, step: int) -> None:
        """From the head that pushed hardest for the answer, round to the one most against it."""
        if self.view in ("overview", "attribution"):
            ranked = self.given.compute(effects, self.settings()).ranked_heads
            index = ranked.index(self.asked.head) if self.asked.head in ranked else 0
            self.asked = dataclasses.replace(self.asked, head=ranked[(index + step) % len(ranked)])
