"""One sitting of training. A new run is planned, and then taken up just like an old one."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from tfm.model.storage import layout
from tfm.model.storage.loading import load_model
from tfm.model.storage.run import Model, load_run
from tfm.model.storage.weights import build_network
from tfm.model.training import resuming, tensorboard
from tfm.model.training.checkpoint import Tally, read_state, read_tally
from tfm.model.training.clock import Clock
from tfm.model.training.data.batches import Dataset, Text
from tfm.model.training.data.pairs import Pairs
from tfm.model.training.data.splitting import token_halves
from tfm.model.training.data.tokens import SPLITS, Split, read_tokens
from tfm.model.training.distributed import Team, join_team
from tfm.model.training.evaluation import SCORED_MASK_SHARE, text_dataset
from tfm.model.training.events import Events, Planned
from tfm.model.training.execution import agreed, plan_execution
from tfm.model.training.folder import locked
from tfm.model.training.initialise import initial_weights
from tfm.model.training.loop import Loop
from tfm.model.training.metrics import Journal
from tfm.model.training.planning import plan_run
from tfm.model.training.recipe import Recipe
from tfm.model.training.record import Record
from tfm.model.training.request import check_output
from tfm.model.training.settings import Settings
from tfm.model.training.speed import tuned_process
from tfm.model.training.trainer import Learner
from tfm.model.training.validation import Validation, bits_per_nat
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.tokenizer import Tokenizer

# A model that starts from nothing learns faster from more blanks than BERT's 15%.
_TRAINED_MASK_SHARE = 0.3


def start(
    files: Sequence[Path],
    folder: Path,
    settings: Settings,
    *,
    force: bool = False,
    started: float | None = None,
    notify: Notify = ignore,
) -> Events:
    """Train a new run, with settings that `request.check_new_run` returned.

    A time budget counts from `started`, a reading of `time.monotonic`.
    """
    started = started or time.monotonic()
    with _opened(folder, settings) as team:
        base = None
        with team.together():
            if team.leads:
                check_output(files, folder, settings, force)  # again, now under the lock
                base = plan_run(files, folder, settings, team, started, notify)
        yield from _train(folder, settings, team, started, notify, base)


def resume(
    folder: Path, settings: Settings, *, started: float | None = None, notify: Notify = ignore
) -> Events:
    """Go on from the last checkpoint, or from the start if there is none yet."""
    started = started or time.monotonic()
    record = Record.of(folder, layout.read_config(folder))
    settings = resuming.with_earlier_choices(settings, record)
    with _opened(folder, settings) as team:
        with team.together():
            if team.leads:
                resuming.check_data(folder, record, notify)
                resuming.change_budget(folder, record, settings)
        yield from _train(folder, settings, team, started, notify)


@contextlib.contextmanager
def _opened(folder: Path, settings: Settings) -> Iterator[Team]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(tuned_process(settings.machine.threads))
        team = stack.enter_context(join_team(settings.machine.device or "auto"))
        with team.together():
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
) -> Events:
    with team.together():
        if not (folder / layout.CONFIG).is_file():
            raise TfmError(f"Rank {team.rank} cannot see {folder}. Put it on a shared disk.")
        config = layout.read_config(folder)
        record, tokenizer = Record.of(folder, config), layout.read_tokenizer(folder, config)
        recipe, tally = record.recipe, read_tally(folder) or Tally()
        how = plan_execution(config.model, recipe, settings, team, notify)
    how = agreed(how, team)
    tally.progress, tally.budget_seconds = resuming.progress_under(recipe, tally), recipe.seconds
    history = [row for row in layout.read_metrics(folder) if 0 < tally.step >= row["step"]]
    yield Planned(folder, config.model, recipe, how, record.data, tally.step, list(history))

    if tally.step:
        weights = load_run(folder, "last").network.state_dict()
    elif recipe.start_from:
        weights = (base or load_model(recipe.start_from, "cpu", notify)).network.state_dict()
    else:
        weights = initial_weights(config.model, recipe.seed)
    learner = Learner(build_network(config.model, weights), recipe, how, team)
    if tally.step:
        _restore(learner, weights, folder)
    del weights, base

    train, valid = (_dataset(folder, split, recipe, tokenizer) for split in SPLITS)
    scales = {
        "train": bits_per_nat(train, record.data.train_bytes),
        "valid": bits_per_nat(valid, record.data.valid_bytes),
    }
    events = Loop(
        folder=folder,
        learner=learner,
        tokenizer=tokenizer,
        data=train,
        validation=Validation(valid, recipe),
        tally=tally,
        journal=Journal(history, scales),
        clock=Clock(recipe, tally, started),
        machine=settings.machine,
    ).run()
    logged = settings.machine.tensorboard and team.leads
    with contextlib.closing(events):
        yield from tensorboard.logged(events, folder, tally.step) if logged else events


def _restore(learner: Learner, weights: dict[str, Tensor], folder: Path) -> None:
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
    if recipe.task == "causal":
        return Text(tokens, recipe.window, token_halves(tokenizer) if recipe.split_tokens else None)
    from_nothing = split == "train" and not recipe.start_from
    share = _TRAINED_MASK_SHARE if from_nothing else SCORED_MASK_SHARE
    return text_dataset(tokens, recipe.window, tokenizer, share)
