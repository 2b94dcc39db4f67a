"""The `training` part of a run's config.json. No torch, so that looking at a run is quick."""

import dataclasses
import math
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfm.model.device import Precision
from tfm.model.storage import layout
from tfm.tokenizer.common.errors import TfmError


@dataclass(frozen=True)
class Metric:
    """A number that is measured. A run logs it as train_NAME and valid_NAME."""

    name: str
    label: str  # for people, in lower case
    unit: str = ""  # if the label does not say it
    higher_is_better: bool = False
    is_share: bool = False  # from 0 to 1, and shown as a percentage

    @property
    def title(self) -> str:
        """The label at the start of a line. Names such as chrF keep their spelling."""
        return self.label.capitalize() if self.label.islower() else self.label

    def show(self, value: float, digits: int = 3) -> str:
        return f"{value:.1%}" if self.is_share else f"{value:,.{digits}f}"

    def better(self, one: float, other: float) -> bool:
        return one > other if self.higher_is_better else one < other

    def rank(self, value: float, loss: float) -> tuple[float, float]:
        """A key that sorts the best first. An accuracy often ties, and then the lower loss wins."""
        return -value if self.higher_is_better else value, loss


Values = dict[str, float]  # by the names of their metrics

LOSS = Metric("loss", "loss", "nats")
BITS_PER_BYTE = Metric("bits_per_byte", "bits per byte")
ACCURACY = Metric("accuracy", "accuracy", higher_is_better=True, is_share=True)
ACCURACY_NORM = Metric("accuracy_norm", "normalised", higher_is_better=True, is_share=True)


@dataclass(frozen=True)
class Recipe:
    """What decides the weights that come out. It is stored in the run, and fixed from then on."""

    seed: int
    seconds: float | None
    steps: int | None
    batch_tokens: int
    window: int  # the length of a training example, at most the model's context
    short_context: int  # the length of most examples early in the run
    optimizer: str
    lr: float
    embedding_lr: float
    weight_decay: float
    schedule: str
    warmup: int
    clip: float
    label_smoothing: float
    split_tokens: float  # the share of tokens that are shown as their two halves
    average: float  # the share of the steps over which the kept weights are averaged
    lora: int  # its rank, or 0
    start_from: str | None
    expected_steps: int  # an estimate, if the budget is a time
    padded: bool = False  # each row of a batch is an example, and their lengths differ
    most_steps: int | None = None  # a timed run ends here, since more steps would not help
    keep_last: bool = False  # the run's weights are the latest, not those that validated best
    sampled_softmax: bool = False


@dataclass(frozen=True)
class Execution:
    """How the recipe is carried out on one machine. A resumed run may do it differently."""

    device: str
    precision: Precision
    threads: int
    ranks: int = 1
    accumulate: int = 1
    compile: bool = False
    checkpoint_activations: bool = False
    fsdp: bool = False
    kernels: bool = True


@dataclass(frozen=True)
class DataSummary:
    """Bytes are those of the scored text, such as targets or answers. Tokens are all of them."""

    train_tokens: int
    train_bytes: int
    valid_tokens: int
    valid_bytes: int
    format: str = "text"  # how the files were read: text, lines, conversations, pairs, …
    noun: str = ""  # what one example is called, such as "pair"; running text has none
    documents: int = 1  # to train on: files, records or examples
    valid_documents: int = 0  # only where there is a `noun`
    longest: int = 0  # the most tokens that the network reads of one example; 0 for running text
    context: int = 0  # that a new model needs; 0 leaves it to tfm
    model: dict[str, Any] = field(default_factory=dict)  # changes to ModelConfig, such as labels
    system: str | None = None  # the default system message, from --system
    answer_after: str | None = None  # in each item of a list, only what follows this is scored
    details: dict[str, Any] = field(default_factory=dict)  # the objective's own, as JSON
    # The trainer fills in the rest.
    held_out: bool = True  # the validation text was taken out of the training text
    copies: int = 0  # documents that equal another, and were kept on its side of the split
    fields: dict[str, str] = field(default_factory=dict)  # the records' fields, by their roles
    left_out: str = ""  # their other fields
    sources: dict[str, str] = field(default_factory=dict)  # a checksum for each path read
    checksum: str = ""  # of the token files


@dataclass(frozen=True)
class Record:
    """How a run was trained."""

    recipe: Recipe
    execution: Execution  # of the command that began the run
    data: DataSummary
    given: dict[str, Any]  # the settings that the user chose; the rest were chosen by tfm
    objective: str
    metrics: tuple[Metric, ...]  # those that are logged
    # What the monitor would be for a model that had learned nothing, and for one that knew only
    # how common each answer is.
    blind_guess: float | None = None
    frequency_guess: float | None = None

    @property
    def monitor(self) -> Metric:
        """The metric that picks the best weights."""
        return self.metrics[0]

    def is_guessing(self, value: float) -> bool:
        """Whether this value of the monitor is less than 3% better than a guess by frequency."""
        if self.frequency_guess is None:
            return False
        margin = 1.03 if self.monitor.higher_is_better else 0.97
        return not self.monitor.better(value, margin * self.frequency_guess)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def of(cls, folder: Path, config: layout.RunConfig) -> "Record":
        if not config.training:
            raise TfmError(f"{folder} holds a model but no training. Use --from to fine-tune it.")
        try:
            stored = _migrated(config.training)
            return checked(
                cls, {name: stored[name] for name in stored.keys() & cls.__annotations__}
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            path = folder / layout.CONFIG
            raise TfmError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Releases 1 and 2 named no objective. It follows from their `task` and `format`."""
    if "objective" in stored:
        return stored
    recipe, data = dict(stored["recipe"]), dict(stored["data"])
    task = recipe.pop("task")
    objective, data["noun"] = {
        "text": ("text", ""),
        "masked": ("masked", ""),
        "pairs": ("pairs", "pair"),
        "lines": ("lists", "item"),
        "conversations": ("conversations", "conversation"),
    }[data.get("format", "text") if task == "causal" else task]
    counts = data.pop("train_pairs", 0), data.pop("valid_pairs", 0)
    if objective == "pairs":
        data |= {"format": "pairs", "documents": counts[0], "valid_documents": counts[1]}
    metrics = [BITS_PER_BYTE, ACCURACY] if data.get("answer_after") else [BITS_PER_BYTE]
    changes = {"objective": objective, "recipe": recipe, "data": data}
    return stored | changes | {"metrics": list(map(vars, metrics))}


_POSITIVE = {"batch_tokens", "window", "short_context", "expected_steps", "steps", "seconds"}
_POSITIVE |= {"train_tokens", "train_bytes", "valid_tokens", "valid_bytes", "accumulate"}
_POSITIVE |= {"most_steps"}
_SIGNED = {"blind_guess", "frequency_guess", "best_loss", "best_metrics"}


def checked(kind: Any, value: Any, name: str = "") -> Any:
    """A stored JSON `value` as the type `kind`. Raises at a wrong type or an impossible size."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{key: checked(hints[key], item, key) for key, item in value.items()})
    if origin is dict:
        return {key: checked(arguments[1], item, name) for key, item in value.items()}
    if origin is tuple and value:
        return tuple(checked(arguments[0], item, name) for item in value)
    if kind is Any or origin is typing.Literal:
        fits = kind is Any or value in arguments
    elif type(value) in (int, float):
        in_range = value > 0 if name in _POSITIVE else value >= 0 or name in _SIGNED
        fits = (isinstance(value, kind) or isinstance(0.0, kind)) and in_range and value < math.inf
    else:
        fits = origin is not tuple and isinstance(value, kind)
    if not fits:
        raise ValueError(f"{name} is {value!r:.60}")
    return value
