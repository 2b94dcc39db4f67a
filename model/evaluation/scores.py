"""What scoring a model gives, whatever the task. No torch."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from tfm.model.storage.record import Metric


@dataclass(frozen=True)
class Figure:
    metric: Metric
    value: float | None  # None if it would mean nothing for this data; the remark says why
    remark: str = ""  # follows the value, to say what it means
    digits: int = 4


@dataclass(frozen=True)
class Sample:
    """Something that the model wrote, to show beside the figures."""

    prompt: str
    output: str
    reference: str | None = None  # the right output
    before: str | None = None  # the output before fine-tuning
    label: str = "Model"  # stands before the output, as "Best" or "Worst" might
    continues: bool = False  # the output goes on from the prompt, and the two are one text


@dataclass(frozen=True)
class Scores:
    """`scores["bleu"]` is any value of `data`, which is what --json prints."""

    name: str  # of what was measured, such as "translation"
    figures: list[Figure]  # the most important first
    size: str = ""  # how much was scored, in words
    details: dict[str, Any] = field(default_factory=dict)  # all other results, as JSON values
    samples: list[Sample] = field(default_factory=list)
    warning: str = ""  # why the figures should not be believed

    @property
    def data(self) -> dict[str, Any]:
        data = {figure.metric.name: figure.value for figure in self.figures} | self.details
        if self.samples:
            data["examples"] = [dataclasses.asdict(sample) for sample in self.samples]
        return data

    def __getitem__(self, name: str) -> Any:
        return self.data[name]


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
