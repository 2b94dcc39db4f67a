"""One request to score a model."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tfm.model.evaluation.settings import Scoring
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.corpus import Corpus

Progress = Callable[[int, int | None], None]  # how much is done, and of how much if that is known


@dataclass(frozen=True)
class Evaluation:
    model: Model
    corpus: Corpus  # the test data
    options: Scoring = field(default_factory=Scoring)
    progress: Progress = lambda done, total: None
    notify: Notify = ignore

    @property
    def context(self) -> int:
        """The most tokens that the model is to see at once."""
        most = self.model.config.context
        if (self.options.context or 0) > most:
            raise UsageError(f"{self.model.name} has a context of {most:,}. Lower --context.")
        return self.options.context or most
