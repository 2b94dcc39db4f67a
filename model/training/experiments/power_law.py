"""A scaling law: loss = coefficient × size ^ exponent, which is a straight line on log axes."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tfm.model.training.experiments.verdicts import t_critical


@dataclass(frozen=True)
class PowerLaw:
    coefficient: float
    exponent: float
    margin: float | None  # the exponent's 95% interval is ± this; None for two runs alone

    def at(self, size: float) -> float:
        return float(self.coefficient * size**self.exponent)


def fit_power_law(sizes: Sequence[float], losses: Sequence[Sequence[float]]) -> PowerLaw:
    """Least squares on the logarithms. `losses` has a row for each size, with one for each seed.

    The exponent is uncertain for two reasons: seeds differ, and the points do not lie on a line.
    More seeds cure only the first, so the margin is the wider of the two.
    """
    xs = [math.log(size) for size in sizes]
    logs = [[math.log(loss) for loss in row] for row in losses]
    ys = [statistics.fmean(row) for row in logs]
    slope, intercept = statistics.linear_regression(xs, ys)
    margins = []
    if len(xs) > 2:
        squares = sum((y - intercept - slope * x) ** 2 for x, y in zip(xs, ys, strict=True))
        spread = len(xs) * statistics.pvariance(xs)
        margins.append(t_critical(len(xs) - 2) * math.sqrt(squares / (len(xs) - 2) / spread))
    slopes = [statistics.linear_regression(xs, seed).slope for seed in zip(*logs, strict=True)]
    if len(slopes) > 1:
        error = statistics.stdev(slopes) / math.sqrt(len(slopes))
        margins.append(t_critical(len(slopes) - 1) * error)
    return PowerLaw(math.exp(intercept), slope, max(margins, default=None))
