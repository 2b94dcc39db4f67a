"""One sitting of training. A new run is planned, and then taken up just like an old one."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tfm.model.storage import layout
from tfm.model.storage.loading import load_model
from tfm.model.storage.run import Model, load_run
from tfm.model.storage.weights import build_network
from tfm.model.training import tensorboard
from tfm.model.training.batches import Dataset
from tfm.model.training.checkpoint import Tally, read_state, read_tally
from tfm.model.training.evaluation import SCORED_MASK_SHARE, text_dataset
from tfm.model.training.events import Event, Planned
from tfm.model.training.execution import agreed, plan_execution
from tfm.model.training.folder import UNSAVED, locked, require_unused
from tfm.model.training.initialise import initial_weights
from tfm.model.training.learner import Learner
from tfm.model.training.loop import Loop
from tfm.model.training.pairs import Pairs
from tfm.model.training.planning import plan_run
from tfm.model.training.prepare import checksum, tokens_checksum
from tfm.model.training.recipe import Recipe
from tfm.model.training.record import Record
from tfm.model.training.settings import Settings, parse_duration
from tfm.model.training.speed import tuned_process
from tfm.model.training.team import Team, join_team
from tfm.model.training.tokens import Split, read_tokens
from tfm.model.training.validation import Validation, bits_per_nat
from tfm.tokenizer.errors import TfmError, UsageError
from tfm.tokenizer.settings import Notify, ignore
from tfm.tokenizer.tokenizer import Tokenizer

# A model that starts from nothing learns faster from more blanks than BERT's 15%.
_TRAINED_MASK_SHARE = 0.3
_KEPT_ON_RESUME = ("precision", "threads", "accumulate", "eval_every", "tensorboard", "compile")


def start(
    files: Sequence[Path],
    folder: Path,
    settings: Settings,
    *,
    force: bool = False,
    started: float | None = None,
    notify: Notify = ignore,
) -> Iterator[Event]:
    """Train a new run, with settings that `request.check_new_run` returned.

    A time budget counts from `started`, a reading of `time.monotonic`.
    """
    started = started or time.monotonic()
    with _opened(folder, settings) as team:
        base = None
        with team.waiting_for_leader():
            if team.leads:
                require_unused(folder, force)  # again, now that no other trainer can interfere
                base = plan_run(files, folder, settings, team, started, notify)
        yield from _train(folder, settings, team, started, notify, base)


def resume(
    folder: Path, settings: Settings, *, started: float | None = None, notify: Notify = ignore
) -> Iterator[Event]:
    """Go on from the last checkpoint, or from the start if there is none yet."""
    started = started or time.monotonic()
    record = Record.of(folder, layout.read_config(folder))
    earlier = {name: record.given[name] for name in _KEPT_ON_RESUME if name in record.given}
    settings = settings.over(earlier)
    with _opened(folder, settings) as team:
        with team.waiting_for_leader():
            if team.leads:
                _check_data(folder, record, notify)
                _change_budget(folder, record, settings)
        yield from _train(folder, settings, team, started, notify)


@contextlib.contextmanager
def _opened(folder: Path, settings: Settings) -> Iterator[Team]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(tuned_process(settings.machine.threads))
        team = stack.enter_context(join_team(settings.machine.device or "auto"))
        with team.waiting_for_leader():
            if team.leads:
                stack.enter_context(locked(folder))
        yield team


def _train(
    folder: Path,
    settings: Settings,
    team: Team,
    started: float,
    notify: Notify,
    base: Model | None = None,
) -> Iterator[Event]:
    if not (folder / layout.CONFIG).is_file():
        raise TfmError(f"Rank {team.rank} cannot see {folder}. Put it on a disk that all share.")
    config = layout.read_config(folder)
    record, tokenizer = Record.of(folder, config), layout.read_tokenizer(folder, config)
    recipe, tally = record.recipe, read_tally(folder) or Tally()
    if recipe.steps is not None:
        tally.progress = tally.step / recipe.steps
    elif tally.progress >= 1 and recipe.seconds:  # it was given more time
        tally.progress = tally.seconds / recipe.seconds
    history = [row for row in layout.read_metrics(folder) if 0 < tally.step >= row["step"]]
    how = agreed(plan_execution(config.model, recipe, settings, team, notify), team)
    yield Planned(folder, config.model, recipe, how, record.data, tally.step, list(history))

    if tally.step:
        weights = load_run(folder, last=True).network.state_dict()
    elif recipe.start_from:
        weights = (base or load_model(recipe.start_from, "cpu", notify)).network.state_dict()
    else:
        weights = initial_weights(config.model, recipe.seed)
    learner = Learner(build_network(config.model, weights), recipe, how, team)
    if tally.step:
        _restore(learner, weights, folder)
    del weights, base

    train, valid = (_dataset(folder, split, recipe, tokenizer) for split in ("train", "valid"))
    scale, validation = (
        bits_per_nat(train, record.data.train_bytes),
        Validation(valid, record.data, recipe),
    )
    events = Loop(
        folder,
        learner,
        tokenizer,
        train,
        scale,
        validation,
        tally,
        history,
        settings.machine,
        started,
    ).run()
    logged = settings.machine.tensorboard and team.leads
    yield from tensorboard.logged(events, folder, tally.step) if logged else events


def _restore(learner: Learner, weights: dict, folder: Path) -> None:
    try:
        learner.restore(weights, read_state(folder))
    except (KeyError, RuntimeError) as error:
        raise TfmError(
            f"{folder / layout.LAST} lacks a tensor or has one of the wrong shape ({error}). "
            f"Restore it from a copy, or train on from its weights with --from {folder}@last."
        ) from error


def _dataset(folder: Path, split: Split, recipe: Recipe, tokenizer: Tokenizer) -> Dataset:
    tokens, specials = read_tokens(folder, split), tokenizer.specials
    if recipe.task == "pairs":
        return Pairs(tokens, specials.bos or 0, specials.eos or 0)
    from_nothing = split == "train" and not recipe.start_from
    share = _TRAINED_MASK_SHARE if from_nothing else SCORED_MASK_SHARE
    return text_dataset(
        tokens, recipe.window, tokenizer, share if recipe.task == "masked" else None
    )


def _check_data(folder: Path, record: Record, notify: Notify) -> None:
    read_tokens(folder, "train"), read_tokens(folder, "valid")
    if tokens_checksum(folder) != record.data.checksum:
        raise TfmError(
            f"The token files in {folder / layout.DATA} have changed since training began. "
            f"Restore them, or fine-tune on the text with --from {folder}."
        )
    for name, before in record.data.sources.items():
        if Path(name).exists() and checksum(Path(name), folder) != before:
            notify(
                f"{name} has changed since this run began. Training goes on with the run's own "
                f"copy of the old text. To learn the new text, start a run with --from {folder}."
            )


def _change_budget(folder: Path, record: Record, settings: Settings) -> None:
    """On resuming, --steps is the new total and --time is how much longer to go on."""
    tally, run, recipe = read_tally(folder), settings.run, record.recipe
    if tally is None and (folder / layout.BEST).exists() and not (folder / UNSAVED).exists():
        raise TfmError(f"{folder} has no {layout.LAST}. Train on from it with --from {folder}.")
    tally = tally or Tally()
    if run.steps is not None:
        recipe = dataclasses.replace(recipe, steps=run.steps, seconds=None)
    elif run.time is not None:
        seconds = tally.seconds + parse_duration(run.time)
        recipe = dataclasses.replace(recipe, steps=None, seconds=seconds)
    if tally.step >= recipe.steps if recipe.steps else tally.progress >= 1 and run.time is None:
        raise UsageError(
            f"{folder} has finished, at step {tally.step:,}. To train it further, add --time, "
            "or --steps with a larger total."
        )
    if recipe != record.recipe:
        training = dataclasses.replace(record, recipe=recipe).to_dict()
        layout.write_config(
            folder, dataclasses.replace(layout.read_config(folder), training=training)
        )
