"""What is checked and may change before an old run goes on."""

import dataclasses
from pathlib import Path

from tfm.model.storage import layout
from tfm.model.training.checkpoint import Tally, read_tally
from tfm.model.training.checksums import source_checksum, tokens_checksum
from tfm.model.training.data.tokens import SPLITS, read_tokens
from tfm.model.training.recipe import Recipe
from tfm.model.training.record import Record
from tfm.model.training.settings import Settings, parse_duration
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify

_KEPT = {"precision", "threads", "accumulate", "eval_every", "tensorboard", "compile"}
_KEPT |= {"checkpoint_activations"}


def with_earlier_choices(settings: Settings, record: Record) -> Settings:
    """The run may have moved, so of the devices only the CPU, which every machine has, is kept."""
    earlier = {
        name: value
        for name, value in record.given.items()
        if name in _KEPT or (name, value) == ("device", "cpu")
    }
    return settings.over(earlier)


def check_data(folder: Path, record: Record, notify: Notify) -> None:
    for split in SPLITS:
        read_tokens(folder, split)
    if tokens_checksum(folder) != record.data.checksum:
        raise TfmError(
            f"The token files in {folder / layout.DATA} have changed since training began. "
            f"Restore them, or fine-tune on the text with --from {folder}."
        )
    for name, before in record.data.sources.items():
        if Path(name).exists() and source_checksum(Path(name), folder) != before:
            notify(
                f"{name} has changed since this run began. Training goes on with the run's own "
                f"copy of the old text. To learn the new text, start a run with --from {folder}."
            )


def change_budget(folder: Path, record: Record, settings: Settings) -> None:
    """On resuming, --steps is the new total and --time is how much longer to go on."""
    tally, run, recipe = read_tally(folder), settings.run, record.recipe
    if tally is None and (folder / layout.BEST).exists() and not (folder / layout.UNSAVED).exists():
        raise TfmError(f"{folder} has no {layout.LAST}. Train on from it with --from {folder}.")
    tally = tally or Tally()
    if run.steps is not None:
        recipe = dataclasses.replace(recipe, steps=run.steps, seconds=None)
    elif run.time is not None:
        seconds = tally.seconds + parse_duration(run.time)
        recipe = dataclasses.replace(recipe, steps=None, seconds=seconds)
    if progress_under(recipe, tally) >= 1:
        raise UsageError(
            f"{folder} has finished, at step {tally.step:,}. To train it further, add --time, "
            "or --steps with a larger total."
        )
    if (settings.machine.stop_after or tally.step + 1) <= tally.step:
        raise UsageError(f"{folder} is at step {tally.step:,} already. Raise --stop-after.")
    if recipe != record.recipe:
        training = dataclasses.replace(record, recipe=recipe).to_dict()
        config = dataclasses.replace(layout.read_config(folder), training=training)
        layout.write_config(folder, config)


def progress_under(recipe: Recipe, tally: Tally) -> float:
    """How far a run has come, by a budget that may have been changed since it was saved."""
    if recipe.steps is not None:
        return tally.step / recipe.steps
    if recipe.seconds is None or recipe.seconds == tally.budget_seconds:
        return tally.progress
    return min(tally.progress, tally.seconds / recipe.seconds)
