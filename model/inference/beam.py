"""Beam search: the likeliest token need not begin the likeliest text, so follow several at once."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tfm.model.inference.decoding import Decoding
from tfm.model.inference.settings import Search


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
        """Every token lowers the probability, so length is made up for (Wu et al. 2016)."""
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


def run_search(decoding: Decoding, beams: list[Beam], log_probs: Callable[[], Tensor]) -> None:
    """Extend all the beams until none is alive. The batch has a row for each live hypothesis.

    `log_probs` scores the rows' next tokens, (rows, vocab_size), with the caller's own rules.
    """
    while True:
        scores = log_probs()
        best = scores.topk(min(beams[0].search.width, scores.size(-1)))
        tokens, values = best.indices.tolist(), best.values.tolist()
        rows, start = [], 0
        for beam in beams:
            end = start + len(beam.alive)
            if end > start:
                rows += [start + row for row in beam.extend(tokens[start:end], values[start:end])]
            start = end
        if not rows:
            return
        decoding.advance(rows, [alive.ids[-1] for beam in beams for alive in beam.alive])
