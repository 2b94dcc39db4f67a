"""One prediction to explain: a prompt, its answer, and what that answer is measured against."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tfm.model.inspection.prediction.answers import (
    Candidate,
    answer_probabilities,
    answers_compete,
    candidate,
    find_answer,
    likeliest,
)
from tfm.model.inspection.prediction.batch import Batch
from tfm.model.inspection.prediction.prompt import Prompt, check_comparable, read_prompt
from tfm.model.inspection.prediction.settings import Reading
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify, ignore


@dataclass(frozen=True, eq=False)
class Case:
    prompt: Prompt
    logits: Tensor  # (possible answers,)
    answer: Candidate
    versus: Candidate | None
    compare: Prompt | None
    compete: bool  # False: each answer's probability depends on its own logit alone

    @property
    def score(self) -> float:
        return float(scores(self.logits[None], [self]))


def scores(logits: Tensor, cases: Sequence[Case]) -> Tensor:
    """The number that explanations split up: the answer's logit less that of `versus`.

    Adding one number to every logit changes no probability, so a logit means nothing alone.
    With no `versus`, the mean logit stands in. `logits` has a row for each case, or any number of
    rows for one case.
    """
    pairs = [(case.answer.id, case.versus.id if case.versus else -1) for case in cases]
    answers, rivals = torch.tensor(pairs, device=logits.device).T
    rows = torch.arange(len(logits))
    mean = logits.mean(dim=1) * cases[0].compete
    return logits[rows, answers] - torch.where(rivals < 0, mean, logits[rows, rivals])


@torch.no_grad()
def read_case(
    model: Model,
    text: str,
    reading: Reading,
    answer: str | None = None,
    versus: str | None = None,
    compare: str | None = None,
    notify: Notify = ignore,
) -> Case:
    """`answer` defaults to the likeliest token, and `versus` to the likeliest after `compare`."""
    prompt = read_prompt(model, text, reading, notify)
    other = None if compare is None else read_prompt(model, compare, reading)
    if other is not None:
        check_comparable(prompt, other)
    guess_versus = [other] if other is not None and versus is None else []
    logits = Batch.of(model, [prompt, *guess_versus]).logits()
    if not logits.isfinite().all():
        raise TfmError(f"{model.name} overflows on this text. Use an earlier checkpoint.")
    probabilities = answer_probabilities(model, logits[0])
    rival = None if versus is None else find_answer(model, versus, probabilities, "--versus word")
    if answer is not None:
        chosen = find_answer(model, answer, probabilities)
    else:
        best = likeliest(model, probabilities, 2)
        chosen = best[-1] if best[0] == rival else best[0]
    if rival is not None and rival.id == chosen.id:
        raise UsageError(
            f"--answer and --versus are the same token, '{chosen.token}'. Change one of them."
        )
    if guess_versus and (theirs := int(logits[1].argmax())) != chosen.id:
        rival = candidate(model, theirs, probabilities)
    if rival is None and len(probabilities) == 2 and answers_compete(model):
        rival = candidate(model, 1 - chosen.id, probabilities)
    return Case(prompt, logits[0], chosen, rival, other, answers_compete(model))
