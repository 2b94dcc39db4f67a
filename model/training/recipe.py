"""How a model is trained: the hyperparameters, how tfm chooses them, and what a run records.

docs/training.md gives the rules in words, and docs/performance.md the evidence.
"""

import dataclasses
import math
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfm.model.config import ModelConfig
from tfm.model.device import Precision
from tfm.model.storage import layout
from tfm.model.training.scaling import Budget, DataSize, Format, Task, by_doublings
from tfm.model.training.settings import Settings, given
from tfm.tokenizer.common.errors import TfmError


@dataclass(frozen=True)
class Recipe:
    """What decides the weights that come out. It is stored in the run, and fixed from then on."""

    task: Task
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
    padded: bool = False  # its rows are conversations or list items, of unequal lengths
    keep_last: bool = False  # the run's weights are the latest, not those that validated best

    def window_at(self, step: int, progress: float) -> int:
        """Short windows are cheaper and teach nearly as much, until the last part of the run.

        An occasional full one keeps the model able to use its whole context all along.
        """
        return self.window if progress >= 0.75 or step % 8 == 0 else self.short_context

    def splits_at(self, progress: float) -> float:
        """Splitting fades out, so that the model ends up fitted to text as it is really encoded."""
        return self.split_tokens * min(1.0, max(0.0, (0.9 - progress) / 0.3))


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
    held_out: bool  # the validation text was taken out of the training text
    train_pairs: int = 0
    valid_pairs: int = 0
    sources: dict[str, str] = field(default_factory=dict)  # a checksum for each path read
    checksum: str = ""  # of the token files
    format: Format = "text"  # absent in the runs of tfm 0.1, and so are the fields below
    documents: int = 1  # to train on: files, records, items or conversations
    valid_documents: int = 0  # only for items and conversations
    copies: int = 0  # documents that equal another, and were kept on its side of the split
    system: str | None = None  # the default system message, from --system
    answer_after: str | None = None  # in each item of a list, only what follows this is scored


@dataclass(frozen=True)
class Record:
    """The `training` part of a run's config.json."""

    recipe: Recipe
    execution: Execution  # of the command that began the run
    data: DataSummary
    given: dict[str, Any]  # the settings that the user chose; the rest were chosen by tfm

    def to_dict(self) -> dict[str, Any]:
        given = {k: str(v) if isinstance(v, Path) else v for k, v in self.given.items()}
        return dataclasses.asdict(self) | {"given": given}

    @classmethod
    def of(cls, folder: Path, config: layout.RunConfig) -> "Record":
        if not config.training:
            raise TfmError(f"{folder} holds a model but no training. Use --from to fine-tune it.")
        try:
            stored = config.training
            return cls(
                _checked(Recipe, stored["recipe"]),
                _checked(Execution, stored["execution"]),
                _checked(DataSummary, stored["data"]),
                dict(stored["given"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            path = folder / layout.CONFIG
            raise TfmError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error


def choose_recipe(
    data: DataSize, config: ModelConfig, budget: Budget, settings: Settings
) -> Recipe:
    run, chosen = settings.run, given(settings.learning)
    tuning = run.start_from is not None
    # A pretrained model's whole context would make a single step take minutes on a CPU.
    window = min(config.context, settings.model.context or (256 if tuning else config.context))
    window = window if data.task == "pairs" else min(window, data.tokens - 1)
    padded = data.format in ("lines", "conversations")
    window = data.longest if padded else window
    batch = budget.batch_tokens(config, window)
    if data.format == "conversations":  # there are often few, and an epoch should be a few steps
        batch = min(batch, max(512, window, data.tokens // 4))
    batch = chosen.get("batch_tokens", batch)
    steps = run.steps or max(1, round(budget.tokens(config) / batch))
    epochs = steps * batch / data.tokens
    new_text = data.task == "causal" and not tuning
    running_text = new_text and data.format == "text"
    optimizer = chosen.get("optimizer", "adamw" if tuning else "muon")
    # Only RoPE carries what it learns in short windows over to later positions.
    whole_windows = tuning or padded or config.positions != "rotary"
    values: dict[str, Any] = {
        "batch_tokens": batch,
        "short_context": window if whole_windows else max(64, window // 4),
        "optimizer": optimizer,
        "schedule": "linear",
        # Muon's steps have a fixed size from the start. Adam must first measure the gradients.
        "warmup": max(1, min(steps // (40 if optimizer == "muon" else 10), 500)),
        "clip": 1.0,
        "label_smoothing": 0.1 if data.task == "pairs" else 0.0,  # the 2017 paper's
        "split_tokens": by_doublings(epochs, start=3, each=0.05, most=0.25)
        if running_text
        else 0.0,
        "average": 0.0 if tuning or steps < 500 else 0.1,  # a short run is still improving
    } | chosen
    values.pop("accumulate", None)
    values["short_context"] = min(window, values["short_context"])
    values.setdefault("lr", _rate(values, config, steps, settings))
    values.setdefault("embedding_lr", values["lr"] / (3 if optimizer == "muon" else 1))
    if new_text and optimizer == "muon":
        values.setdefault("weight_decay", _weight_decay(values["lr"], steps, epochs))
    values.setdefault("weight_decay", 0.01 if tuning else 0.1)
    return Recipe(
        task=data.task,
        seed=run.seed or 0,
        seconds=budget.seconds,
        steps=run.steps,
        window=window,
        lora=run.lora or 0,
        start_from=run.start_from,
        expected_steps=steps,
        padded=padded,
        # A model often learns its new name and manner only after the loss on a few held-out
        # answers has begun to rise. By that loss, the best weights may have learned nothing.
        keep_last=data.format == "conversations",
        **values,
    )


def _weight_decay(rate: float, steps: int, epochs: float) -> float:
    """The more often a text is seen, the sooner the weights must forget its particulars.

    Decay forgets over about 1 / `per_step` steps: 4.5 times the run for one epoch, and a seventh
    of it for ten. The constants were tuned on validation text.
    """
    per_step = min(0.03, 0.22 * epochs**1.5 / steps)
    return round(max(0.1, per_step / rate), 2) if rate else 0.1


def _rate(values: dict[str, Any], config: ModelConfig, steps: int, settings: Settings) -> float:
    muon = values["optimizer"] == "muon"
    if values["schedule"] == "inverse-root" and not muon:  # the 2017 paper's equation 3
        return (config.width * max(1, values["warmup"])) ** -0.5
    if settings.run.start_from is not None:  # gentle, so that what it knows is not washed out
        rate = (1e-3 if settings.run.lora else 1e-4) * math.sqrt(768 / config.width)
        return float(f"{rate * (10 if muon else 1):.2g}")
    # Tuned on runs of 500 steps; longer ones like a lower rate. Post-norm diverges sooner.
    rate = 0.03 * min(1.5, (500 / steps) ** 0.3) if muon else 0.4 / config.width
    return float(f"{rate * (0.3 if config.norm_position == 'post' else 1):.2g}")


_POSITIVE = {"batch_tokens", "window", "short_context", "expected_steps", "steps", "seconds"}
_POSITIVE |= {"train_tokens", "train_bytes", "valid_tokens", "valid_bytes", "accumulate"}


def _checked(kind: Any, values: dict[str, Any]) -> Any:
    """The dataclass `kind` from stored values, if each has its declared type and a sound size."""
    made = kind(**values)
    for name, hint in typing.get_type_hints(kind).items():
        value, origin = getattr(made, name), typing.get_origin(hint)
        if origin is typing.Literal:
            fits = value in typing.get_args(hint)
        elif type(value) in (int, float):
            typed = isinstance(value, hint) or isinstance(0.0, hint)
            fits = typed and (value > 0 if name in _POSITIVE else value >= 0) and value < math.inf
        else:
            fits = isinstance(value, dict if origin is dict else hint)
        if not fits:
            raise ValueError(f"{name} is {value!r:.60}")
    return made
