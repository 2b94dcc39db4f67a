"""A run's folder, opened for training: its objective, how far it has come, and its weights."""

from pathlib import Path

import torch

from tfm.model.objectives.support.choose import objective_named
from tfm.model.objectives.support.settings import FORGOTTEN, ObjectiveSettings
from tfm.model.shapes import weight_shapes
from tfm.model.storage import layout
from tfm.model.storage.loading import load_base, load_model
from tfm.model.storage.record import Record
from tfm.model.storage.run import Model, load_run, read_weights
from tfm.model.storage.snapshots import discard_snapshots
from tfm.model.storage.weights import build_network
from tfm.model.training import checkpoint
from tfm.model.training.distributed import ProcessGroup
from tfm.model.training.events import Planned
from tfm.model.training.execution import agreed, plan_execution
from tfm.model.training.initialise import initial_weights
from tfm.model.training.optimizer import Weights
from tfm.model.training.settings import Settings, given
from tfm.model.training.snapshots import SnapshotSchedule
from tfm.model.training.trainer import Trainer
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify


class OpenRun:
    def __init__(self, folder: Path, settings: Settings, group: ProcessGroup, notify: Notify):
        self.folder, self.machine, self.group, self.notify = folder, settings.machine, group, notify
        with group.together():
            if not (folder / layout.CONFIG).is_file():
                raise TfmError(f"Rank {group.rank} cannot see {folder}. Put it on a shared disk.")
            self.config = layout.read_config(folder)
            self.record = record = Record.of(folder, self.config)
            tokenizer = layout.read_tokenizer(folder, self.config)
            self.state = state = checkpoint.read_state(folder) or checkpoint.TrainState()
            execution = plan_execution(self.config.model, record.recipe, settings, group, notify)
            options = _options(record, settings.objective)
            objective_class = objective_named(record.objective)
            self.objective = objective_class(folder, record, tokenizer, options, notify)
            if group.is_main:  # a kill may have left some that are newer than the checkpoint
                discard_snapshots(folder, from_step=state.step + 1)
        self.execution = agreed(execution, group)
        state.progress = state.progress_under(record.recipe)
        state.budget_seconds = record.recipe.seconds
        if state.best_loss is not None and not state.best_metrics:  # as in releases 1 and 2
            loss = {"loss": state.best_loss}
            state.best_metrics = loss | self.objective.derive("valid", loss)
        # The log may be ahead of the checkpoint, and those steps will be taken again.
        rows = layout.read_metrics(folder) if state.step else []
        self.history = [row for row in rows if row["step"] <= state.step]
        self.snapshots = SnapshotSchedule(self.machine.snapshots or 0, state.step, state.progress)

    def plan(self) -> Planned:
        return Planned(
            self.folder,
            self.config.model,
            self.record,
            self.execution,
            self.objective.description,
            self.objective.preview(),
            self.state.step,
            list(self.history),
            self.snapshots.remaining(self.record.recipe.steps),
        )

    def trainer(self, base: Model | None) -> Trainer:
        """`base` is the model to fine-tune, if it has been loaded already."""
        keeps_adapter = self.config.base is not None  # older LoRA runs store whole models
        if self.state.step and not keeps_adapter:
            weights = load_run(self.folder, "last").network.state_dict()
        else:
            weights = self._first_weights(base)
        network = build_network(self.config.model, weights)
        if not self.state.step:
            with torch.no_grad():
                self.objective.initialise(network)
        trainer = Trainer(
            network, self.objective, self.execution, self.group, self.notify, keeps_adapter
        )
        if self.state.step:
            kept = read_weights(self.folder, "last") if keeps_adapter else weights
            try:
                trainer.load_state_dict(kept, checkpoint.read_trainer_tensors(self.folder))
            except (KeyError, RuntimeError) as error:
                raise TfmError(
                    f"{self.folder / layout.LAST} lacks a tensor or has one of the wrong shape "
                    f"({error}). Restore it from a copy, or train on from its weights with "
                    f"--from {self.folder}@last."
                ) from error
        return trainer

    def _first_weights(self, base: Model | None) -> Weights:
        config, recipe, objective = self.config.model, self.record.recipe, self.objective
        if recipe.start_from is None:
            spellings = None
            if objective.embeds_by_spelling:
                spellings = [objective.tokenizer.token_bytes(id) for id in range(config.vocab_size)]
            return initial_weights(config, recipe.seed, spellings)
        if base is None and self.config.base:
            base = load_base(self.folder, self.notify)
        trained = (base or load_model(recipe.start_from, "cpu", self.notify)).network.state_dict()
        trained |= initial_weights(config, recipe.seed, only=objective.new_weights)
        return {name: trained[name] for name in weight_shapes(config)}


def _options(record: Record, now: ObjectiveSettings) -> ObjectiveSettings:
    """The objective's flags: those of the run's first command, and any that are given again."""
    names = vars(now).keys() - FORGOTTEN
    earlier = {name: value for name, value in record.given.items() if name in names}
    return ObjectiveSettings(**earlier | given(now))
