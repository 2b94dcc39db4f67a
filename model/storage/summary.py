"""What can be said about a model without loading its weights. No torch, so it is quick."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfm.model.config import ModelConfig
from tfm.model.shapes import weight_shapes
from tfm.model.storage import layout
from tfm.model.storage.checks import check_shapes, open_tensors, stored_shapes
from tfm.model.storage.locate import is_run, locate, open_pretrained, split_checkpoint
from tfm.model.storage.snapshots import kept_steps
from tfm.tokenizer.common.notices import Notify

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
    training: dict[str, Any] = field(default_factory=dict)
    metrics: list[dict[str, Any]] = field(default_factory=list)
    validation: dict[str, Any] | None = None  # the row of `metrics` for the weights that were named
    checkpoint: layout.Checkpoint = "best"
    snapshots: list[int] = field(default_factory=list)  # the steps that were kept

    @property
    def snapshot(self) -> int | None:
        """The STEP of RUN@STEP."""
        return self.checkpoint if isinstance(self.checkpoint, int) else None

    @property
    def is_finished(self) -> bool:
        """Whether the run has used all of its budget."""
        return bool(self.metrics) and self.metrics[-1].get("progress", 1) >= 1


def summarise(name: str | Path, notify: Notify | None = None) -> Summary:
    """Weights are neither downloaded nor read. If they are there, their header is checked."""
    folder = locate(name, notify, weights=False)
    if is_run(folder):
        return _summarise_run(str(name), folder, split_checkpoint(name)[1])
    return _summarise_pretrained(str(name), folder, notify)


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
    metrics = [row for row in layout.read_metrics(folder) if _is_sound(row)]
    scored = [row for row in metrics if {"valid_loss", "valid_bits_per_byte"} <= row.keys()]
    validation = None
    if isinstance(checkpoint, int):
        validation = next((row for row in scored if row["step"] == checkpoint), None)
    elif scored:
        best = min(scored, key=lambda row: row["valid_loss"])
        recipe = run.training.get("recipe")
        keeps_last = isinstance(recipe, dict) and recipe.get("keep_last")
        validation = scored[-1] if checkpoint == "last" or keeps_last else best
    return Summary(
        name,
        folder,
        run.model,
        has_chat_template=bool(run.chat_template),
        training=run.training,
        metrics=metrics,
        validation=validation,
        checkpoint=checkpoint,
        snapshots=kept_steps(folder),
    )


def _is_sound(row: dict[str, Any]) -> bool:
    return all(type(value) in (int, float) and 0 <= value < 2**63 for value in row.values())


def _summarise_pretrained(name: str, folder: Path, notify: Notify | None) -> Summary:
    source = open_pretrained(folder, notify, weights=False)
    config = source.checkpoint().config if source.has_weights() else source.config()
    return Summary(name, folder, config.model, config.family.title, bool(source.chat_template()))
