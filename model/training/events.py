"""What training reports as it goes. The command line draws these; a program may read them."""

from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfm.model.config import ModelConfig
from tfm.model.training.recipe import DataSummary, Execution, Recipe
from tfm.tokenizer.common.errors import TfmError


@dataclass(frozen=True)
class Planned:
    folder: Path
    model: ModelConfig
    recipe: Recipe
    execution: Execution
    data: DataSummary
    step: int  # above 0 when resuming
    history: list[dict[str, Any]]  # the rows of metrics.jsonl so far
    snapshots: int = 0  # still to be kept
    # One training conversation, in stretches of text that are each scored or not.
    conversation: list[tuple[str, bool]] = field(default_factory=list)


@dataclass(frozen=True)
class Stepped:
    step: int
    progress: float  # from 0 to 1
    seconds_left: float
    tokens_per_second: float
    loss: float
    bits_per_byte: float


@dataclass(frozen=True)
class Stopping:
    """A signal has arrived. The run is about to be saved."""

    step: int


@dataclass(frozen=True)
class Example:
    prompt: str
    output: str
    reference: str | None = None
    before: str | None = None  # the output before fine-tuning


@dataclass(frozen=True)
class Validated:
    step: int
    loss: float
    bits_per_byte: float
    is_best: bool
    examples: list[Example]  # translations, for pairs
    train_accuracy: float | None = None  # with --answer-after: the share of answers that are right
    valid_accuracy: float | None = None


@dataclass(frozen=True)
class TranslationScores:
    bleu: float
    chrf: float
    exact: float  # the share of outputs that equal their reference
    signature: str
    chrf_signature: str
    sentences: int


@dataclass(frozen=True)
class Finished:
    folder: Path
    complete: bool  # False if it was paused or interrupted, and can be resumed
    step: int
    seconds: float
    tokens: int
    epochs: float
    best_step: int
    loss: float  # these two are on the validation text, with the weights that are kept
    bits_per_byte: float
    last_bits_per_byte: float
    train_bits_per_byte: float
    starting_bits_per_byte: float | None  # before fine-tuning
    validated_share: float  # below 1 if scoring all the validation text would have cost too much
    examples: list[Example] = field(default_factory=list)
    translation: TranslationScores | None = None
    signal: int | None = None
    floor_bits_per_byte: float = 0.0  # label smoothing teaches even a perfect model to score this

    @property
    def overfitted(self) -> bool:
        """Data that was seen again is predicted far better than validation, or at its cost."""
        gap = self.train_bits_per_byte / max(self.last_bits_per_byte, 1e-9)
        hardly_wrong = self.bits_per_byte < 0.05  # where both are near zero, ratios are noise
        return self.epochs > 1 and not hardly_wrong and gap < (1.0 if self.worsened else 0.6)

    @property
    def worsened(self) -> bool:
        """The last weights are clearly worse than the best, or than those it started from."""
        best = min(self.bits_per_byte, self.starting_bits_per_byte or self.bits_per_byte)
        best = max(best, self.floor_bits_per_byte)
        return self.last_bits_per_byte > 1.01 * best + 0.001


class AnotherRankError(TfmError):
    """Raised on ranks that have nothing to add to the message of the one that failed."""


Event = Planned | Stepped | Stopping | Validated | Finished
Events = Generator[Event, None, None]  # close it to free the run's folder early
