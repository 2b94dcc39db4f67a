"""An objective is a way to learn: which data it takes, and what its loss is.

The trainer, the budget, the log and the views know only this class. To add an objective, write a
subclass in a file of its own, and enter it in table.py. Its methods are called in this order:

    prepare       once: turn the user's records into token files
    batch_tokens  once: choose the size of a batch
    defaults      once: change any other hyperparameters that tfm would choose
    open          whenever training starts or resumes: read the token files
    batch         each step: draw a batch (reinforcement learning samples from the network here)
    loss          each step and each validation: how wrong the network is on a part of that batch
    measure       each validation: anything that is not a mean of `loss`
    may_keep      each validation: whether these weights may become the best
    samples       each validation, and at the end: something that the model wrote
    report        at the end: figures that take too long to measure every time
    evaluate      `tfm evaluate`

Only `prepare` must be written. The others start out as those of next-token prediction.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from tfm.model.config import Architecture, OutputHead
from tfm.model.data.batches import Batch, Dataset, Preview
from tfm.model.data.examples import Examples
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.loss import summed_cross_entropy
from tfm.model.evaluation.scores import Sample, Scores
from tfm.model.objectives.support.preparation import Preparation, Prepared
from tfm.model.objectives.support.settings import ObjectiveSettings
from tfm.model.storage.record import LOSS, DataSummary, Metric, Recipe, Record, Values
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import Split
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.layout import Layout
from tfm.tokenizer.tokenizer import Tokenizer

Sums = dict[str, Tensor]  # by the names of their metrics, each summed over a batch
Command = tuple[object, ...]  # the words that follow `tfm`


class Objective:
    name: ClassVar[str]  # as a run stores it
    learns_from: ClassVar[str]  # for messages, such as "conversations"
    description: str  # for the plan, such as "a decoder that learns to answer"
    layouts: ClassVar[tuple[Layout, ...]]  # the records that it takes, by their fields
    flags: ClassVar[tuple[str, ...]] = ()  # of train and evaluate, which other objectives refuse
    # The metrics that are logged. The first is the monitor: it picks the best weights.
    metrics: tuple[Metric, ...] = (LOSS,)

    architectures: ClassVar[tuple[Architecture, ...]] = ("decoder",)  # a new model gets the first
    output_head: ClassVar[OutputHead] = "language"
    needs_base: ClassVar[bool] = False  # it only improves a trained model, so --from is required
    new_weights: ClassVar[tuple[str, ...]] = ()  # prefixes of names; trained even with --lora
    embeds_by_spelling: ClassVar[bool] = False  # see training/initialise.py
    validates_early = False  # also at steps 4, 8, 16 and so on, until the first regular time
    is_rescaled = False  # `begin` sets this if earlier scores cannot be compared with new ones
    validation_effort: ClassVar[int] = 1  # scores more data, for a noisy metric like accuracy

    @classmethod
    def takes(cls, kind: str) -> bool:
        """`kind` is a corpus's: "text", "lines", or the name of the layout that it matched."""
        return any(layout.name == kind for layout in cls.layouts)

    @classmethod
    def prepare(cls, job: Preparation) -> Prepared:
        """Split the data, and store both sides under `job.folder / "data"`."""
        raise UsageError(
            f"tfm scores a model on {cls.learns_from}, but does not train on them. "
            "Give the file to 'tfm evaluate MODEL', or learn one field as text with --field."
        )

    @classmethod
    def batch_tokens(cls, usual: Recipe, data: DataSummary) -> int:
        """The default of --batch-tokens."""
        return usual.batch_tokens

    @classmethod
    def defaults(cls, usual: Recipe, data: DataSummary) -> dict[str, Any]:
        """Changes to the `usual` recipe, whose batch size is final. The user's settings win."""
        return {}

    @classmethod
    def evaluate(cls, job: Evaluation) -> Scores:
        raise UsageError(f"tfm cannot score a model on {cls.learns_from}. Give other data.")

    def __init__(
        self,
        folder: Path,
        record: Record,
        tokenizer: Tokenizer,
        options: ObjectiveSettings,
        notify: Notify = ignore,
    ) -> None:
        """Open a prepared run. This must be quick, since planning does it too."""
        self.folder, self.record = folder, record
        self.recipe, self.data = record.recipe, record.data
        self.tokenizer, self.options, self.notify = tokenizer, options, notify
        self.train, self.valid = self.open("train"), self.open("valid")
        self.state: dict[str, Tensor] = {}  # saved with each checkpoint, and restored on resuming

    def open(self, split: Split) -> Dataset:
        return Examples.read(self.folder, split)

    def preview(self) -> Preview:
        return self.train.preview(self.tokenizer)

    def initialise(self, network: Transformer) -> None:
        """Called once, on the CPU, to give `new_weights` better first values than random ones."""

    def begin(self, network: Transformer) -> None:
        """Called before the first step, and on resuming. `state` has been restored by then."""

    def batch(self, network: Transformer, step: int, progress: float) -> Batch:
        """The whole batch, on the CPU. `step` counts from 1, and `progress` runs from 0 to 1."""
        return self.train.batch(self.recipe.seed, step - 1, self.recipe.batch_tokens)

    def validation_batches(self, network: Transformer, fixed: list[Batch]) -> Iterable[Batch]:
        """`fixed` is the sample of the validation data that the budget allows."""
        return fixed

    def loss(self, network: Transformer, batch: Batch) -> tuple[Tensor, Sums]:
        """The loss and any other metrics, each summed over the batch.

        This gets only some of a batch's groups, and may run on several threads at once.
        """
        smoothing = self.recipe.label_smoothing if network.training else 0.0
        return summed_cross_entropy(network, batch, smoothing), {}

    def count(self, batch: Batch) -> int:
        """What the sums are divided by to give means."""
        return batch.count

    def derive(self, split: Split, means: Values) -> Values:
        """Metrics that follow from the means of `loss`."""
        return {}

    def measure(self, model: Callable[[], Model], fixed: list[Batch]) -> Values:
        """Further metrics, named train_NAME or valid_NAME. `model()` has the latest weights."""
        return {}

    def may_keep(self, metrics: Values) -> bool:
        """Whether weights that validate like this may become the best."""
        return True

    def epochs(self, steps: int, tokens: int) -> float:
        """How many passes over the training data these make."""
        return tokens / len(self.train.tokens)

    def samples(self, model: Callable[[], Model], final: bool) -> list[Sample]:
        """If `final`, training is over and `model()` has the best weights."""
        return []

    def report(self, model: Model, share: float, spare: Callable[[], float]) -> Scores | None:
        """On a `share` of the validation data, or as much as the `spare()` seconds allow."""
        return None

    def closing_seconds(self, parameters: int, validation_seconds: float) -> float:
        """How much of a timed run to leave for the final `samples` and `report`."""
        return 40 * 4 * parameters / 8e9  # 40 tokens, each of which reads all weights at 8 GB/s

    def guessing(self) -> tuple[float | None, float | None]:
        """The monitor for a blind guess, and for one that knows how common each answer is."""
        return None, None

    def meaning(self, value: float) -> str:
        """What this value of the monitor says, for a newcomer."""
        return ""

    def next_commands(self, samples: Sequence[Sample]) -> list[Command]:
        """What to try with the finished run."""
        return [("info", self.folder)]


def by_doublings(epochs: float, start: float, each: float, most: float) -> float:
    """For defaults: nothing up to `start` passes over the data, then more for `each` doubling.

    >>> by_doublings(16, start=4, each=0.05, most=0.3)
    0.1
    """
    return round(min(most, each * math.log2(max(1.0, epochs / start))), 2)
