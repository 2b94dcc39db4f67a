"""How far a measured share may be from the true one."""

import math


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The range that holds the true share 95 times in 100 (Wilson 1927).

    Unlike "share ± 2 standard errors", it stays sound for few trials, and near 0 and 1.

    >>> [round(end, 3) for end in wilson_interval(8, 10)]
    [0.49, 0.943]
    """
    z = 1.96  # 95% of a normal distribution lies within this many standard deviations
    middle = (right + z**2 / 2) / (total + z**2)
    half = z * math.sqrt(right * (total - right) / total + z**2 / 4) / (total + z**2)
    return max(0.0, middle - half), min(1.0, middle + half)
