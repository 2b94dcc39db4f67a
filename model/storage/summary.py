"""What can be said about a model without loading its weights. No torch, so it is quick."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfm.model.config import ModelConfig
from tfm.model.shapes import weight_shapes
from tfm.model.storage import layout
from tfm.model.storage.checks import check_shapes, open_tensors, stored_shapes
from tfm.model.storage.code import OtherCode, read_code
from tfm.model.storage.locate import is_run, locate, open_pretrained, split_checkpoint
from tfm.model.storage.record import Record
from tfm.model.storage.snapshots import kept_steps
from tfm.tokenizer.common.notices import Notify

Row = dict[str, Any]  # of metrics.jsonl

# A weight belongs to the first part whose mark is in its name.
_PARTS = {
    "norms": "norm.",
    "token_embeddings": "embedding.tokens.",
    "position_embeddings": "embedding.positions.",
    "segment_embeddings": "embedding.segments.",
    "position_biases": ".position_bias.",
    "attention": ".attention.",
    "cross_attention": ".cross_attention.",
    "feed_forward": ".feed_forward.",
    "output": "head.",
    "classifier": "classifier.",
}


@dataclass(frozen=True)
class Summary:
    name: str
    folder: Path
    config: ModelConfig
    family: str | None = None  # such as "GPT-2"; None for a run
    has_chat_template: bool = False
    training: dict[str, Any] = field(default_factory=dict)  # as it is stored
    record: Record | None = None  # the same, checked; None if tfm did not train the model
    metrics: list[Row] = field(default_factory=list)
    checkpoint: layout.Checkpoint = "best"
    snapshots: list[int] = field(default_factory=list)  # the steps that were kept
    code: OtherCode | None = None  # if it was not trained with a release's own

    @property
    def snapshot(self) -> int | None:
        """The STEP of RUN@STEP."""
        return self.checkpoint if isinstance(self.checkpoint, int) else None

    @property
    def steps(self) -> int:
        return int(self._last("step")) if self.snapshot is None else self.snapshot

    @property
    def tokens(self) -> int:
        return int(self._last("tokens"))

    @property
    def seconds(self) -> float:
        return self._last("seconds")

    @property
    def progress(self) -> float:
        """The share of its budget that the run has used."""
        return self._last("progress")

    @property
    def is_finished(self) -> bool:
        return self.progress >= 1 and not self.diverged_at

    @property
    def diverged_at(self) -> int | None:
        """The step at which the loss stopped being a number."""
        return self.metrics[-1]["step"] if self.metrics and "diverged" in self.metrics[-1] else None

    @property
    def has_ended(self) -> bool:
        return self.is_finished or self.diverged_at is not None

    @property
    def has_failed(self) -> bool:
        """Whether it diverged, or ended clearly worse than a blind guess."""
        if self.diverged_at or self.record is None or self.record.blind_guess is None:
            return bool(self.diverged_at)
        monitor = self.record.monitor
        margin = 0.95 if monitor.higher_is_better else 1.05
        return monitor.better(margin * self.record.blind_guess, self._last(f"valid_{monitor.name}"))

    @property
    def sees_future(self) -> bool:
        """Whether the model can read the token that it is to predict, which voids its score."""
        return not self.config.causal_mask or any(row.get("sees_future") for row in self.metrics)

    @property
    def scheduled_rows(self) -> list[Row]:
        """The log without the validations that were made only because the run paused or saved."""
        return [row for row in self.metrics if row.get("scheduled", True)]

    @property
    def validation(self) -> Row | None:
        """The row of the log in which the weights that were named are validated."""
        if self.record is None:
            return None
        monitor = self.record.monitor
        key = f"valid_{monitor.name}"
        rows = [row for row in self.metrics if key in row]
        if self.snapshot is not None:
            return next((row for row in rows if row["step"] == self.snapshot), None)
        candidates = [row for row in self.scheduled_rows if key in row and not row.get("refused")]
        if self.checkpoint == "last" or self.record.recipe.keep_last or not candidates:
            return rows[-1] if rows else None
        return min(candidates, key=lambda row: monitor.rank(row[key], row.get("valid_loss", 0)))

    @property
    def score(self) -> float | None:
        """The objective's main metric for those weights."""
        row = self.validation
        return row[f"valid_{self.record.monitor.name}"] if row and self.record else None

    def _last(self, key: str) -> float:
        return next((row[key] for row in reversed(self.metrics) if key in row), 0)


def summarise(name: str | Path, notify: Notify | None = None) -> Summary:
    """Weights are neither downloaded nor read. If they are there, their header is checked."""
    folder = locate(name, notify, weights=False)
    if is_run(folder):
        return _summarise_run(str(name), folder, split_checkpoint(name)[1])
    return _summarise_pretrained(str(name), folder, notify)


def mention_unchanged(name: str, training: dict[str, Any], notify: Notify) -> None:
    """Before an export: say so if a run's best weights are those that it started from."""
    is_best_of_a_run = "recipe" in training and "@" not in Path(name).name
    row = summarise(name).validation if is_best_of_a_run else None
    if row and row["step"] == 0:
        notify(
            f"{name} kept the weights that it started from, so this export holds nothing of its "
            f"training. For the last weights, export {name}@last."
        )


def parameters_by_part(config: ModelConfig) -> dict[str, int]:
    """In the order that a token meets them. A tied table is counted once, as embeddings."""
    counts = dict.fromkeys([*list(_PARTS)[1:], "norms"], 0)
    for name, shape in weight_shapes(config).items():
        counts[next(part for part, mark in _PARTS.items() if mark in name)] += math.prod(shape)
    return {part: count for part, count in counts.items() if count}


def _summarise_run(name: str, folder: Path, checkpoint: layout.Checkpoint) -> Summary:
    run = layout.read_config(folder)
    if (path := layout.member(folder, layout.BEST)).exists():  # not before the first checkpoint
        with open_tensors(path, "numpy") as file:
            check_shapes(stored_shapes(file), weight_shapes(run.model), path)
    return Summary(
        name,
        folder,
        run.model,
        has_chat_template=bool(run.chat_template),
        training=run.training,
        record=Record.of(folder, run) if run.training else None,
        metrics=[_finite(row) for row in layout.read_metrics(folder) if _is_sound(row)],
        checkpoint=checkpoint,
        snapshots=kept_steps(folder),
        code=read_code(folder),
    )


def _is_sound(row: Row) -> bool:
    return all(0 <= row.get(key, 0) < 2**63 for key in ("step", "tokens", "seconds", "progress"))


def _finite(row: Row) -> Row:
    return {key: value for key, value in row.items() if abs(value) < 1e300}


def _summarise_pretrained(name: str, folder: Path, notify: Notify | None) -> Summary:
    source = open_pretrained(folder, notify, weights=False)
    config = source.checkpoint().config if source.has_weights() else source.config()
    return Summary(name, folder, config.model, config.family.title, bool(source.chat_template()))
