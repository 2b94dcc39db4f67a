"""Beam search: the likeliest token need not begin the likeliest text, so follow several at once."""

import dataclasses
import functools
import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tfm.model.hooks import Hooks
from tfm.model.inference.completion import Completion, Draft, Stopwatch
from tfm.model.inference.decoding import end_ids, known_only
from tfm.model.inference.prompts import Prompt, prefill, token_limit
from tfm.model.inference.sampling import penalise_repeats
from tfm.model.inference.settings import Sampling, Search
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError


class Hypothesis(NamedTuple):
    ids: tuple[int, ...] = ()
    log_prob: float = 0.0


@dataclass
class Beam:
    """The search for one text."""

    search: Search
    has_ended: Callable[[tuple[int, ...]], bool]
    alive: list[Hypothesis] = field(default_factory=lambda: [Hypothesis()])
    finished: list[Hypothesis] = field(default_factory=list)  # the best first

    def score(self, hypothesis: Hypothesis) -> float:
        """Every token lowers the probability, so the score allows for length (Wu et al. 2016)."""
        return hypothesis.log_prob / ((5 + len(hypothesis.ids)) / 6) ** self.search.length_penalty

    def extend(self, tokens: list[list[int]], log_probs: list[list[float]]) -> list[int]:
        """Keep the best of each hypothesis's next tokens. Return the survivors' parents."""
        width, parents = self.search.width, self.alive
        candidates = [
            (-hypothesis.log_prob - log_prob, parent, token)
            for parent, hypothesis in enumerate(parents)
            for token, log_prob in zip(tokens[parent], log_probs[parent], strict=True)
            if log_prob > -math.inf
        ]
        going_on = []
        for cost, parent, token in heapq.nsmallest(width, candidates):
            child = Hypothesis((*parents[parent].ids, token), -cost)
            if self.has_ended(child.ids):
                self.finished.append(child)
            else:
                going_on.append((parent, child))
        self.finished = heapq.nlargest(width, self.finished, key=self.score)
        if len(self.finished) == width:  # from now on, only those that still lead are followed
            worst = self.score(self.finished[-1])
            going_on = [(parent, child) for parent, child in going_on if self.score(child) > worst]
        self.alive = [child for _, child in going_on]
        return [parent for parent, _ in going_on]


@torch.inference_mode()
def beam_search(
    model: Model,
    prompts: Sequence[Prompt],
    search: Search,
    sampling: Sampling,
    hooks: Hooks | None = None,
) -> list[Completion]:
    """The best text for each prompt. The batch has a row for each hypothesis that is alive."""
    tokenizer, stopwatch = model.tokenizer, Stopwatch()
    decoding, prompts = prefill(model, prompts, hooks)
    beams = [Beam(search, functools.partial(_has_ended, model, p, sampling)) for p in prompts]
    while True:
        logits = known_only(decoding.logits(), tokenizer)  # (rows, vocab_size)
        rows = [(p, alive) for p, beam in zip(prompts, beams, strict=True) for alive in beam.alive]
        for row, (prompt, alive) in enumerate(rows):
            if not alive.ids:
                logits[row] = prompt.constrain(logits[row], tokenizer)
            if (penalty := sampling.repetition_penalty) != 1:
                logits[row] = penalise_repeats(logits[row], {*prompt.used_ids, *alive.ids}, penalty)
        best = logits.log_softmax(dim=-1).topk(min(search.width, logits.size(-1)))
        tokens, log_probs = best.indices.tolist(), best.values.tolist()
        stopwatch.step()
        parents, start = [], 0
        for beam in beams:
            end = start + len(beam.alive)
            parents += [start + row for row in beam.extend(tokens[start:end], log_probs[start:end])]
            start = end
        if not parents:
            break
        decoding.advance(parents, [alive.ids[-1] for beam in beams for alive in beam.alive])

    results = []
    for prompt, beam in zip(prompts, beams, strict=True):
        if not beam.finished:
            raise TfmError("The model's scores are not numbers, so its weights must be damaged.")
        winner, *others = (
            _spell(model, prompt, sampling, found.ids).finish(
                stopwatch.tokens_per_second, beam.score(found)
            )
            for found in beam.finished[: search.n_best]
        )
        results.append(dataclasses.replace(winner, alternatives=tuple(others)))
    return results


def _has_ended(model: Model, prompt: Prompt, sampling: Sampling, ids: tuple[int, ...]) -> bool:
    if prompt.source and sampling.max_tokens is None and _is_looping(prompt.source, ids):
        return True
    # Spelling a hypothesis out is slow, so that is done only if it may have ended.
    may_have = ids[-1] in end_ids(model.tokenizer) or len(ids) >= token_limit(model, sampling)
    if not (may_have or sampling.stop):
        return False
    return _spell(model, prompt, sampling, ids).stop_reason is not None


def _is_looping(source: list[int], ids: tuple[int, ...]) -> bool:
    """Whether a translation is over twice as long as its source, and repeats its last four tokens.

    A weak model repeats itself without end. Length alone proves nothing: a reply may be long.
    """
    if len(ids) < 2 * len(source) + 8:
        return False
    return sum(ids[start : start + 4] == ids[-4:] for start in range(len(ids))) >= 3


def _spell(model: Model, prompt: Prompt, sampling: Sampling, ids: Sequence[int]) -> Draft:
    draft = prompt.draft(model, sampling)
    for token in ids:
        draft.add(token)
    return draft
