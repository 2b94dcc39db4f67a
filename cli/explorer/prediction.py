"""Where the user stands in `tfm explain-prediction -i`: a view, a head and an answer."""

import dataclasses
from functools import partial

from tfm.cli.explorer.app import Key
from tfm.cli.views.prediction import commands
from tfm.cli.views.prediction.report import report
from tfm.cli.views.report import Report
from tfm.model.inspection.prediction.explanation import Prediction
from tfm.model.inspection.prediction.settings import VIEWS, View
from tfm.tokenizer.common.flags import as_flags


class PredictionCursor:
    views = VIEWS

    def __init__(self, prediction: Prediction) -> None:
        self.prediction = prediction
        self.by_answer = {prediction.answer.id: prediction}  # so that nothing is computed twice
        others = [x for x in prediction.next if x not in (prediction.answer, prediction.versus)]
        self.answers = sorted([prediction.answer, *others], key=lambda x: -x.probability)

    @property
    def view(self) -> View:
        return self.prediction.view

    @view.setter
    def view(self, view: View) -> None:
        self.prediction.view = view

    def bindings(self) -> list[Key]:
        return [
            Key("up", "↑ ↓", "the answer to explain", partial(self.move_answer, -1)),
            Key("down", "", "", partial(self.move_answer, 1)),
            Key("left", "← →", "the head whose attention is shown", partial(self.move_head, -1)),
            Key("right", "", "", partial(self.move_head, 1)),
        ]

    def report(self) -> Report:
        return report(self.prediction)

    def flags(self) -> list[str]:
        return as_flags(commands.asked(self.prediction, compare=None, input=None))

    def move_answer(self, step: int) -> None:
        now = self.prediction
        if now.request.text is None or now.view == "circuit":  # the rows name their own answers
            return
        answer = self.answers[(self.answers.index(now.answer) + step) % len(self.answers)]
        if answer.id not in self.by_answer:
            question = dataclasses.replace(now.request.question, answer=answer.name)
            self.by_answer[answer.id] = dataclasses.replace(
                now,
                case=dataclasses.replace(now.case, answer=answer),
                request=dataclasses.replace(now.request, question=question),
                head=None,
            )
        self.prediction = self.by_answer[answer.id]
        self.prediction.view = now.view

    def move_head(self, step: int) -> None:
        """From the head that pushed hardest for the answer, round to the one most against it."""
        now = self.prediction
        if now.view in ("overview", "attribution"):
            ranked = now.ranked_heads
            index = ranked.index(now.head) if now.head in ranked else 0
            now.head = ranked[(index + step) % len(ranked)]
