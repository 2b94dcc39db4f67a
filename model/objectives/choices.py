"""Multiple choice: how benchmarks such as ARC and HellaSwag score a language model.

The model writes nothing. Each choice is put after the question, and the one that the model finds
likeliest is its answer. Every token lowers a choice's log-probability, so that favours short
choices. `accuracy_norm` therefore divides it by the choice's number of characters.
"""

import numpy as np

from tfm.model.data.choices import LAYOUTS, read_questions
from tfm.model.evaluation.choices import score_choices
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.likelihood import SEES_FUTURE, sees_future
from tfm.model.evaluation.scores import Figure, Sample, Scores, wilson_interval
from tfm.model.objectives.objective import Objective
from tfm.model.storage.record import ACCURACY, ACCURACY_NORM, Metric

CHANCE = Metric("chance", "chance", higher_is_better=True, is_share=True)


class Choices(Objective):
    name = "choices"
    learns_from = "multiple-choice questions"
    layouts = LAYOUTS
    flags = ("template",)

    @classmethod
    def evaluate(cls, job: Evaluation) -> Scores:
        questions = read_questions(job.corpus, job.options.template, job.notify)
        scores = score_choices(job, questions)

        answers = np.array([question.answer for question in questions])
        likeliest = np.array([np.argmax(own) for own in scores])
        likeliest_per_character = np.array(
            [
                np.argmax(np.divide(own, [len(choice) for choice in question.choices]))
                for own, question in zip(scores, questions, strict=True)
            ]
        )
        chance = float(np.mean([1 / len(question.choices) for question in questions]))

        accuracy, interval = _figure(ACCURACY, likeliest == answers, "by log-probability")
        normalised, normalised_interval = _figure(
            ACCURACY_NORM, likeliest_per_character == answers, "by that for each character"
        )
        is_chance = all(low <= chance <= high for low, high in (interval, normalised_interval))
        verdict = "; these figures cannot be told from it" if is_chance else ""
        figures = [accuracy, normalised, Figure(CHANCE, chance, f"a random guess{verdict}")]
        details = {
            "accuracy_interval": interval,
            "accuracy_norm_interval": normalised_interval,
            "questions": len(questions),
            "log_probabilities": scores,
        }
        first = questions[0]  # shows how the questions were put
        sample = Sample(first.prompt, first.choices[likeliest[0]], first.choices[first.answer])
        size = "1 question" if len(questions) == 1 else f"{len(questions):,} questions"
        warning = SEES_FUTURE if sees_future(job.model.network) else ""
        return Scores("multiple choice", figures, size, details, [sample], warning)


def _figure(metric: Metric, is_right: np.ndarray, how: str) -> tuple[Figure, list[float]]:
    low, high = wilson_interval(int(is_right.sum()), len(is_right))
    remark = f"95% interval: {low:.1%} to {high:.1%}; {how}"
    return Figure(metric, float(is_right.mean()), remark), [low, high]
