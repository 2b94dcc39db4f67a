"""One prediction to explain: a prompt, its answer, and the number that views split up.

That number, the score, is the answer's logit less the logit of `versus`. Adding one number to all
logits changes no probability, so a logit means nothing alone; without `versus`, the mean logit is
subtracted. A difference of logits is also a difference of log-probabilities, and that is how an
answer of several tokens is scored whole:

    score = log P("Eiffel") + log P("Tower" | "Eiffel") − log P("Louvre")

Each term has a prompt of its own. So a view measures each of `case.terms`, and adds them up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from tfm.model.inference.encoder_input import BLANK
from tfm.model.inspection.forward import PromptBatch
from tfm.model.inspection.prediction.answers import (
    Candidate,
    answer_probabilities,
    answers_compete,
    candidate,
    find_answer,
    likeliest,
    prompts_for_each_token,
)
from tfm.model.inspection.prompt import PLAIN_TEXT, Prompt, read_prompt
from tfm.model.inspection.settings import TextOrChat, TextSettings
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify, ignore

LISTED = 10  # of the likeliest tokens
SHOWN_TOKENS = 40  # in a message


@dataclass(frozen=True, eq=False)
class Term:
    """One term of a score: a token's logit after one prompt, less a baseline."""

    prompt: Prompt
    compare: Prompt | None  # the comparison, with the same answer tokens written in
    token: int
    baseline: int | Literal["mean", "softmax", "zero"]  # an int is another token
    sign: int = 1  # −1 for a token of `versus`

    def scores(self, logits: Tensor) -> Tensor:
        """(…, possible answers) → (…)"""
        own = logits[..., self.token]
        match self.baseline:
            case "zero":
                return own
            case "mean":
                return own - logits.mean(dim=-1)
            case "softmax":  # the token's log-probability
                return self.sign * (own - logits.logsumexp(dim=-1))
        return own - logits[..., self.baseline]


def row_scores(terms: Sequence[Term], logits: Tensor) -> Tensor:
    """For a batch that has a row for each term."""
    return torch.stack([term.scores(row) for term, row in zip(terms, logits, strict=True)])


@dataclass(frozen=True, eq=False)
class Case:
    model: Model
    prompt: Prompt
    logits: Tensor  # (possible answers,)
    answer: Candidate
    versus: Candidate | None
    compare: Prompt | None
    subject: str | None = None  # from a row of --input: the words that its fact is about

    @cached_property
    def next(self) -> list[Candidate]:
        return likeliest(self.model, answer_probabilities(self.model, self.logits), LISTED)

    @cached_property
    def terms(self) -> list[Term]:
        """The answer's tokens come first, in order. One token against another is a single term."""
        first, *later = self._log_probabilities(self.answer, sign=1)
        if self.versus is None:
            baseline: Literal["mean", "zero"] = "mean" if answers_compete(self.model) else "zero"
            return [Term(first.prompt, first.compare, first.token, baseline), *later]
        rival, *others = self._log_probabilities(self.versus, sign=-1)
        if first.prompt != rival.prompt:  # an encoder has more blanks for the longer of the two
            return [first, *later, rival, *others]
        return [Term(first.prompt, first.compare, first.token, rival.token), *later, *others]

    @cached_property
    def score(self) -> float:
        return sum(float(term.scores(self._logits_after(term.prompt))) for term in self.terms)

    @cached_property
    def compare_score(self) -> float:
        """The same score on the comparison, for a case that has one."""
        batches = [(x, PromptBatch.of(self.model, [x.compare])) for x in self.terms if x.compare]
        return sum(float(term.scores(batch.logits())) for term, batch in batches)

    def positions_in(self, term: Term) -> list[int]:
        """Where each token of the text stands in a term's text, which may be longer."""
        positions, blank = range(len(self.prompt.text)), self.prompt.blank
        if blank is None:
            return list(positions)
        added = len(term.prompt.text) - len(positions)
        return [*positions[:blank], term.prompt.place, *(i + added for i in positions[blank + 1 :])]

    def _logits_after(self, prompt: Prompt) -> Tensor:
        if prompt.tokens == self.prompt.tokens:
            return self.logits
        return PromptBatch.of(self.model, [prompt]).logits()[0]

    def _log_probabilities(self, answer: Candidate, sign: int) -> list[Term]:
        prompts = prompts_for_each_token(self.model, self.prompt, answer.ids)
        others: Sequence[Prompt | None] = [None] * len(prompts)
        if self.compare is not None:
            others = prompts_for_each_token(self.model, self.compare, answer.ids)
        return [Term(*x, "softmax", sign) for x in zip(prompts, others, answer.ids, strict=True)]


def read_case(
    model: Model,
    text: TextOrChat,
    settings: TextSettings = PLAIN_TEXT,
    answer: str | None = None,
    versus: str | None = None,
    compare: str | None = None,
    notify: Notify = ignore,
) -> Case:
    """`answer` defaults to the likeliest token, and `versus` to the likeliest after `compare`."""
    prompt, other = _read(model, text, settings, notify), None
    if compare is not None:
        _check_comparable(prompt, other := _read(model, compare, settings, ignore))
    logits = PromptBatch.of(model, [prompt]).logits()[0]
    if not logits.isfinite().all():
        raise TfmError(f"{model.name} overflows on this text. Use an earlier checkpoint.")
    probabilities = answer_probabilities(model, logits)
    rival = None if versus is None else find_answer(model, prompt, versus, probabilities)
    if answer is not None:
        chosen = find_answer(model, prompt, answer, probabilities)
    else:
        best = likeliest(model, probabilities, 2)
        chosen = best[-1] if best[0] == rival else best[0]
    if rival is not None and rival.ids == chosen.ids:
        raise UsageError(f"--answer and --versus are both '{chosen.token}'. Change one of them.")
    if rival is None and other is not None:
        theirs = int(PromptBatch.of(model, [other]).logits().argmax())
        rival = None if theirs == chosen.id else candidate(model, [theirs], probabilities[theirs])
    if rival is None and len(probabilities) == 2 and answers_compete(model):
        rival = candidate(model, [1 - chosen.id], probabilities[1 - chosen.id])
    return Case(model, prompt, logits, chosen, rival, other)


def first_difference(first: Prompt, second: Prompt) -> int:
    pairs = list(zip(first.text.ids, second.text.ids, strict=False))
    return next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _read(model: Model, text: TextOrChat, settings: TextSettings, notify: Notify) -> Prompt:
    """A decoder predicts after its last token, and an encoder at the blank."""
    config = model.config
    prompt = read_prompt(model, text, settings, notify, unfinished=not config.labels)
    if config.output_head == "classifier":
        if config.label_kind == "regression":
            raise UsageError(
                f"{model.name} predicts a number, so it has no label to explain. It can show its "
                "attention (tfm explain-attention)."
            )
        return prompt
    model.require_language_head("predict a token to explain")
    if config.architecture == "encoder" and not prompt.text.blanks:
        raise UsageError(
            f"{model.name} fills in blanks, and this text has none. Write {BLANK} for the missing "
            f'word, as in "The capital of France is {BLANK}."'
        )
    if config.architecture == "encoder" and len(prompt.text.blanks) > 1:
        notify(f"The text has {len(prompt.text.blanks):,} blanks. The first is explained.")
    return prompt


def _check_comparable(first: Prompt, second: Prompt) -> None:
    """Patching copies position by position, so the two texts must line up and must differ."""
    if len(first.text) != len(second.text):
        start = max(0, first_difference(first, second) - SHOWN_TOKENS // 2)
        raise UsageError(
            f"The text has {len(first.text):,} tokens and the comparison {len(second.text):,}, "
            "but patching needs the same number in both. Change a word so that they line up.\n"
            f"  text:    {_spelled_out(first.text.labels, start)}\n"
            f"  compare: {_spelled_out(second.text.labels, start)}"
        )
    if first.text.ids == second.text.ids:
        raise UsageError(
            "The text and the comparison have the same tokens. Change the word that matters."
        )
    if first.place != second.place:
        raise UsageError(
            f"The blank is token {first.place} of the text and token {second.place} of the "
            "comparison. Put it in the same place in both."
        )


def _spelled_out(labels: list[str], start: int) -> str:
    """
    >>> _spelled_out(["When", " John"], 0)
    '|When| John|'
    """
    end = start + SHOWN_TOKENS
    shown = "|".join(label.replace("\n", "\\n") for label in labels[start:end])
    return f"{'…' if start else ''}|{shown}|{'…' if len(labels) > end else ''}"
