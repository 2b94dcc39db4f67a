"""Is a condition better than the baseline, or is the gap only chance?

Runs with the same seed see the data in the same order, so they are compared in pairs, by a
two-sided t-test of their differences. Holm's correction allows for the number of conditions.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["baseline", "better", "worse", "unclear"]
Scores = Sequence[float | None]  # one for each seed; None if that run diverged

# The promise is a false verdict in at most 5% of tables. The t-test is exact only for scores with
# a normal distribution, so a fifth of that is kept as a margin.
SIGNIFICANCE = 0.04
# A smaller gap than this share of the baseline's score (or of 1, if that is more) does not matter.
SMALLEST_GAP = 0.005
_LOG_ROUNDING = 2e-5  # a log keeps five decimals
CHANCE = "may be chance"
TEST = f"a paired t-test against the baseline, with Holm's correction, at p ≤ {SIGNIFICANCE}"


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    difference: float | None = None  # the condition's mean less the baseline's
    p_value: float | None = None  # after Holm's correction
    reason: str = ""  # why the verdict is unclear, or does not come from the test


def judge(
    table: Sequence[Scores], higher_is_better: bool = False, guessing: float | None = None
) -> list[Judgement]:
    """A judgement for each row of scores. The first row is the baseline.

    A run that diverged, or did worse than `guessing`, counts as a guess. Otherwise one huge loss
    would make the spread so wide that nothing could be said.
    """
    if not table[0]:
        unfinished = Judgement("unclear", reason="unfinished")
        return [Judgement("baseline")] + [unfinished] * (len(table) - 1)
    sign = -1 if higher_is_better else 1  # so that lower is better from here on
    finished = [sign * score for row in table for score in row if score is not None]
    worst = max(finished, default=0.0) if guessing is None else sign * guessing
    losses = [[worst if s is None else min(sign * s, worst) for s in row] for row in table]
    baseline, *others = losses
    gaps = [[own - base for own, base in zip(row, baseline, strict=True)] for row in others]
    smallest = SMALLEST_GAP * max(1.0, abs(statistics.fmean(baseline)))

    judgements = [Judgement("baseline")]
    for scores, row, p_value in zip(table[1:], gaps, holm([t_test(g) for g in gaps]), strict=True):
        gap, before, after = statistics.fmean(row), mean(table[0]), mean(scores)
        difference = None if before is None or after is None else after - before
        diverged = (table[0].count(None), scores.count(None))
        if len(row) < 2:
            judgement = Judgement("unclear", difference, reason="one seed")
        elif diverged == (0, len(row)):
            judgement = Judgement("worse", reason="diverged")
        elif diverged == (len(row), 0):
            judgement = Judgement("better", reason="the baseline diverged")
        elif abs(gap) < smallest:
            judgement = Judgement("unclear", difference, p_value, "too small to matter")
        elif p_value > SIGNIFICANCE:
            judgement = Judgement("unclear", difference, p_value, CHANCE)
        else:
            judgement = Judgement("worse" if gap > 0 else "better", difference, p_value)
        judgements.append(judgement)
    return judgements


def mean(scores: Scores) -> float | None:
    """None if a run diverged, since the mean of the others would flatter the condition."""
    finished = [score for score in scores if score is not None]
    return statistics.fmean(finished) if finished and len(finished) == len(scores) else None


def t_test(differences: Sequence[float]) -> float:
    """The chance of a mean this far from zero, if the true mean is zero."""
    if len(differences) < 2 or not any(differences):
        return 1.0
    count, centre = len(differences), statistics.fmean(differences)
    spread = math.sqrt(sum((x - centre) ** 2 for x in differences) / (count - 1))
    if spread < _LOG_ROUNDING:
        # A tie means that the metric moves in steps, as an accuracy does. One step may be the
        # whole gap, and rounding two scores to such steps has this spread.
        spread = max(abs(centre) / math.sqrt(6), _LOG_ROUNDING)
    return t_tails(abs(centre) / spread * math.sqrt(count), count - 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """Raise p-values so that they hold for all the tests together (Holm 1979).

    >>> holm([0.25, 0.0625, 0.125])
    [0.25, 0.1875, 0.25]
    """
    corrected, highest = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
        corrected[index] = highest
    return corrected


def t_tails(t: float, degrees_of_freedom: int) -> float:
    """The share of Student's t distribution beyond ±t (Abramowitz and Stegun, 26.7.3 and 4)."""
    angle = math.atan(t / math.sqrt(degrees_of_freedom))
    is_odd = degrees_of_freedom % 2 == 1
    term, total = (math.cos(angle) if is_odd else 1.0), 0.0
    for power in range(degrees_of_freedom % 2, degrees_of_freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    inside = math.sin(angle) * total
    return max(0.0, 1 - (2 / math.pi * (angle + inside) if is_odd else inside))


def t_critical(degrees_of_freedom: int, tails: float = 0.05) -> float:
    """How many standard errors a confidence interval reaches to each side; by default for 95%."""
    low, high = 0.0, 1000.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        if t_tails(middle, degrees_of_freedom) > tails:
            low = middle
        else:
            high = middle
    return high
