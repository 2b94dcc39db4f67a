"""The training loop: take a step (trainer.py), then report, validate, save or stop as is due."""

import contextlib
import dataclasses
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tfm.model.storage import layout
from tfm.model.storage.loading import load_model
from tfm.model.storage.run import Model, load_run, save_weights
from tfm.model.storage.snapshots import discard_snapshots
from tfm.model.storage.weights import build_network
from tfm.model.threads import adapt_threads, sharing_cores
from tfm.model.training import checkpoint
from tfm.model.training.clock import Clock, Stopwatch, crossed, deferred_signals
from tfm.model.training.data.datasets import bits_per_nat, open_dataset
from tfm.model.training.data.examples import Examples
from tfm.model.training.distributed import ProcessGroup
from tfm.model.training.events import Events, Finished, Planned, Stepped, Stopping, Validated
from tfm.model.training.execution import agreed, plan_execution
from tfm.model.training.initialise import initial_weights
from tfm.model.training.metrics import MetricsLog, logged_to_tensorboard
from tfm.model.training.recipe import Record
from tfm.model.training.settings import Settings
from tfm.model.training.snapshots import SnapshotSchedule, save_snapshot
from tfm.model.training.trainer import Trainer
from tfm.model.training.validation import Validation, closing_seconds
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify


class Due(NamedTuple):
    """What is to happen after a step."""

    report: bool
    validate: bool  # on schedule, so the weights may become the best
    save: bool
    stop: bool
    signal: int  # the signal that asked for the stop, or 0


class Loop:
    """Trains the run in `folder`, from its last checkpoint or, without one, from the start."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        group: ProcessGroup,
        stopwatch: Stopwatch,
        notify: Notify,
    ) -> None:
        self.folder, self.machine, self.group, self.notify = folder, settings.machine, group, notify
        with group.together():
            if not (folder / layout.CONFIG).is_file():
                raise TfmError(f"Rank {group.rank} cannot see {folder}. Put it on a shared disk.")
            self.config = layout.read_config(folder)
            self.record = record = Record.of(folder, self.config)
            self.recipe = recipe = record.recipe
            self.tokenizer = layout.read_tokenizer(folder, self.config)
            self.state = state = checkpoint.read_state(folder) or checkpoint.TrainState()
            execution = plan_execution(self.config.model, recipe, settings, group, notify)
            if group.is_main:  # a kill may have left some that are newer than the checkpoint
                discard_snapshots(folder, from_step=state.step + 1)
        self.execution = agreed(execution, group)
        state.progress, state.budget_seconds = state.progress_under(recipe), recipe.seconds

        self.data = open_dataset(folder, "train", record, self.tokenizer)
        self.validation = Validation(folder, record, self.tokenizer)
        self.log = MetricsLog(
            rows=[row for row in layout.read_metrics(folder) if 0 < state.step >= row["step"]],
            bits_per_nat={
                "train": bits_per_nat(self.data, record.data.train_bytes),
                "valid": bits_per_nat(self.validation.data, record.data.valid_bytes),
            },
        )
        self.clock = Clock(recipe, state, stopwatch, closing_seconds(self.config.model))
        self.snapshots = SnapshotSchedule(self.machine.snapshots or 0, state.step, state.progress)

    def run(self, base: Model | None = None) -> Events:
        """`base` is the model to fine-tune, if it has been loaded already."""
        yield Planned(
            self.folder,
            self.config.model,
            self.recipe,
            self.execution,
            self.record.data,
            self.state.step,
            list(self.log.rows),
            self.snapshots.remaining(self.recipe.steps),
            self._one_conversation(),
        )
        self.trainer = self._make_trainer(base)
        del base
        with contextlib.closing(self._train()) as events:
            if self.machine.tensorboard and self.group.is_main:
                yield from logged_to_tensorboard(events, self.folder, self.state.step)
            else:
                yield from events

    def _train(self) -> Events:
        state = self.state
        losses: list[Tensor] = []  # they stay on the device until the next report
        # Workers cope with a busy core as they are. A run of --steps must be repeatable.
        adapts = self.trainer.workers.count == self.group.size == 1 and self.recipe.steps is None
        sharing = (
            sharing_cores() if adapts and not self.machine.threads else contextlib.nullcontext()
        )
        with deferred_signals() as signals, sharing:
            if self.recipe.start_from and state.best_loss is None:
                yield self._validate_and_save(scheduled=True)  # the figure to beat
            self._keep_snapshot()
            self.clock.begin(state)
            while True:
                adapt_threads()
                loss, batch = self.trainer.step(self.data, state.step + 1, state.progress)
                state.step, state.tokens = state.step + 1, state.tokens + batch.size
                losses.append(loss)

                due = self._whats_due(signals)
                self._keep_snapshot()
                if due.signal:
                    yield Stopping(state.step)
                if due.report:
                    yield from self._report(losses, log=due.save)
                    losses = []
                if due.save:
                    yield self._validate_and_save(scheduled=due.validate)
                if due.stop:
                    break
        if self.group.is_main:
            # A signal may also have come during the last save.
            yield self._finish(max([due.signal, *signals]) or None)

    def _one_conversation(self) -> list[tuple[str, bool]]:
        if isinstance(self.data, Examples) and self.record.data.format == "conversations":
            return self.data.typical_stretches(self.tokenizer)
        return []

    def _make_trainer(self, base: Model | None) -> Trainer:
        folder, recipe = self.folder, self.recipe
        if self.state.step:
            weights = load_run(folder, "last").network.state_dict()
        elif recipe.start_from:
            base = base or load_model(recipe.start_from, "cpu", self.notify)
            weights = base.network.state_dict()
        else:
            weights = initial_weights(self.config.model, recipe.seed, self._spellings())
        network = build_network(self.config.model, weights)
        trainer = Trainer(network, recipe, self.execution, self.group, self.notify)
        if self.state.step:
            try:
                trainer.load_state_dict(weights, checkpoint.read_trainer_tensors(folder))
            except (KeyError, RuntimeError) as error:
                raise TfmError(
                    f"{folder / layout.LAST} lacks a tensor or has one of the wrong shape "
                    f"({error}). Restore it from a copy, or train on from its weights with "
                    f"--from {folder}@last."
                ) from error
        return trainer

    def _spellings(self) -> list[bytes] | None:
        """Only for running text, where starting from the spellings was measured to help."""
        if self.recipe.task != "causal" or self.record.data.format != "text":
            return None
        return [self.tokenizer.token_bytes(id) for id in range(self.config.model.vocab_size)]

    def _whats_due(self, signals: list[int]) -> Due:
        """All ranks must do the same next, so they follow rank 0's clock and anyone's signal."""
        state, clock, before = self.state, self.clock, self.state.progress
        own = (clock.progress(state.step), clock.report_is_due(), clock.save_is_due())
        timing = own if self.group.is_main else (0, 0, 0)
        state.progress, report, save, signal = self.group.max(*timing, max(signals, default=0))
        state.seconds = clock.seconds
        if self.machine.eval_every:
            on_schedule = state.step % self.machine.eval_every == 0
        else:
            on_schedule = crossed(before, state.progress, self.validation.rounds)
        validate = on_schedule or state.progress >= 1
        stop = state.progress >= 1 or signal > 0 or state.step == self.machine.stop_after
        saving = bool(save) or validate or stop
        return Due(bool(report) or saving, validate, saving, stop, int(signal))

    def _keep_snapshot(self) -> None:
        if self.snapshots.is_due(self.state.step, self.state.progress):
            weights, _ = self.trainer.state_dict()
            if self.group.is_main:
                save_snapshot(self.folder, self.state.step, weights)

    def _report(self, unread: list[Tensor], log: bool) -> Events:
        state, scaler = self.state, self.trainer.scaler
        losses = self.group.sum(torch.stack(unread)).tolist()
        if scaler.enabled and not scaler.is_stuck:  # such steps were skipped, and did no harm
            losses = list(filter(math.isfinite, losses))
        for step, loss in enumerate(losses, start=state.step - len(losses) + 1):
            self._require_finite(loss, step)
        speed = self.clock.report(state, self.validation.size)
        if losses:
            loss = self.log.add_training(state, losses, speed, now=log)
            bits = loss * self.log.bits_per_nat["train"]
            yield Stepped(state.step, state.progress, self.clock.seconds_left(), speed, loss, bits)

    def _validate_and_save(self, scheduled: bool) -> Validated:
        """Only `scheduled` weights compete to be the best, or a pause could change which are."""
        state, began = self.state, self.clock.seconds
        loss = self.trainer.score(self.validation.batches) / self.validation.count
        self._require_finite(loss, state.step)
        self.log.add_validation(state, loss)
        is_best = scheduled and (state.best_loss is None or loss < state.best_loss)
        is_best |= self.recipe.keep_last
        if is_best:
            state.best_step, state.best_loss = state.step, loss
        weights, others = self.trainer.state_dict()
        examples, accuracies = [], {}
        if self.group.is_main:
            if self.record.data.answer_after is not None:
                network = build_network(self.config.model, weights)
                network.to("cpu" if self.execution.fsdp else self.group.device)
                self.log.rows[-1] |= (accuracies := self.validation.accuracies(network))
            if is_best or state.best_loss is None:
                save_weights(self.folder, weights)
            if state.step:
                checkpoint.save(self.folder, state, self.log.rows, weights, others)
            if self.recipe.task == "pairs":
                network = build_network(self.config.model, weights)
                examples = self.validation.translations(Model(network, self.tokenizer))
        self.clock.saved(self.clock.seconds - began)
        bits = loss * self.log.bits_per_nat["valid"]
        return Validated(state.step, loss, bits, is_best, examples, **accuracies)

    def _require_finite(self, loss: float, step: int) -> None:
        if math.isfinite(loss):
            return
        saved = (self.folder / layout.BEST).exists()
        kept = "The last good weights are kept" if saved else "No weights had been saved yet"
        remedy = f"Train a new run with a lower --lr than {self.recipe.lr:g}."
        if self.trainer.scaler.enabled:
            remedy = f"fp16 keeps overflowing, so try --precision float32. Or: {remedy}"
        raise self.group.error(
            f"The loss became NaN at step {step:,}, so training stopped. {kept} in {self.folder}. "
            + remedy
        )

    def _finish(self, signal: int | None) -> Finished:
        state, scale = self.state, self.log.bits_per_nat["valid"]
        valid = self.log.curve("valid")
        train = self.log.curve("train") or valid  # if fp16 has skipped every step so far
        loss = valid[-1][1] / scale if state.best_loss is None else state.best_loss
        finished = Finished(
            folder=self.folder,
            complete=state.progress >= 1,
            step=state.step,
            seconds=self.clock.seconds,
            tokens=state.tokens,
            epochs=state.tokens / len(self.data.tokens),
            best_step=state.step if state.best_loss is None else state.best_step,
            loss=loss,
            bits_per_byte=loss * scale,
            last_bits_per_byte=valid[-1][1],
            train_bits_per_byte=statistics.fmean(bits for _, bits in train[-3:]),
            starting_bits_per_byte=dict(valid).get(0),
            validated_share=self.validation.share,
            signal=signal,
            floor_bits_per_byte=-math.log1p(-self.recipe.label_smoothing) * scale,
        )
        if not finished.complete:
            return finished
        self.trainer.workers.release()
        del self.trainer  # frees its memory before the best weights are loaded
        model = load_run(self.folder)
        model.network.to("cpu" if self.execution.fsdp else self.group.device)
        examples = self.validation.closing_examples(model)
        scores = self.validation.scores(model, lambda: self.clock.spare_seconds)
        seconds = self.clock.seconds
        return dataclasses.replace(finished, examples=examples, translation=scores, seconds=seconds)
