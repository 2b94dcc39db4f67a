"""The training loop, which is the same for text, blanks and pairs, and for one device or many."""

import dataclasses
import math
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tfm.model.storage import layout
from tfm.model.storage.run import Model, load_run, save_weights
from tfm.model.storage.weights import build_network
from tfm.model.training.checkpoint import Tally, save_checkpoint
from tfm.model.training.clock import Clock, crossed
from tfm.model.training.data.batches import Dataset
from tfm.model.training.distributed import AnotherRankError
from tfm.model.training.events import Events, Example, Finished, Stepped, Stopping, Validated
from tfm.model.training.metrics import Journal
from tfm.model.training.settings import MachineSettings
from tfm.model.training.signals import deferred_signals
from tfm.model.training.trainer import Learner
from tfm.model.training.validation import Validation
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.tokenizer import Tokenizer


class Due(NamedTuple):
    """What is to happen after a step."""

    report: bool
    validate: bool  # on schedule, so the weights may become the best
    save: bool
    stop: bool
    signal: int  # that asked for the stop, or 0


@dataclass
class Loop:
    folder: Path
    learner: Learner
    tokenizer: Tokenizer
    data: Dataset
    validation: Validation
    tally: Tally
    journal: Journal
    clock: Clock
    machine: MachineSettings
    _unread: list[Tensor] = field(default_factory=list)  # losses since the last report

    def __post_init__(self) -> None:
        self.recipe, self.team = self.learner.recipe, self.learner.team

    def run(self) -> Events:
        with deferred_signals() as signals:
            if self.recipe.start_from and self.tally.best_loss is None:
                yield self._validate_and_save(scheduled=True)  # the figure to beat
            self.clock.begin(self.tally)
            while True:
                self._step()
                due = self._agree(signals)
                if due.signal:
                    yield Stopping(self.tally.step)
                if due.report:
                    yield self._report(log=due.save)
                if due.save:
                    yield self._validate_and_save(scheduled=due.validate)
                if due.stop:
                    break
        if self.team.leads:
            yield self._finish(due.signal or None)

    def _step(self) -> None:
        recipe, tally = self.recipe, self.tally
        number = tally.step + 1
        window, splits = recipe.window_at(number, tally.progress), recipe.splits_at(tally.progress)
        batch = self.data.batch(recipe.seed, tally.step, recipe.batch_tokens, window, splits)
        self._unread.append(self.learner.step(batch, number, tally.progress))
        tally.step, tally.tokens = number, tally.tokens + batch.size

    def _agree(self, signals: list[int]) -> Due:
        """Each rank has its own clock and signals, yet all must do the same next."""
        tally, clock, before = self.tally, self.clock, self.tally.progress
        own = (clock.progress(tally.step), clock.report_is_due(), clock.save_is_due())
        timing = own if self.team.leads else (0, 0, 0)
        tally.progress, report, save, signal = self.team.highest(*timing, max(signals, default=0))
        tally.seconds = clock.seconds
        if self.machine.eval_every:
            validate = tally.progress >= 1 or tally.step % self.machine.eval_every == 0
        else:
            validate = tally.progress >= 1 or crossed(
                before, tally.progress, self.validation.rounds
            )
        stop = tally.progress >= 1 or signal > 0 or tally.step == self.machine.stop_after
        saving = bool(save) or validate or stop
        return Due(bool(report) or saving, validate, saving, stop, int(signal))

    def _report(self, log: bool) -> Stepped:
        tally = self.tally
        losses, self._unread = self.team.sum(torch.stack(self._unread)).tolist(), []
        for number, loss in enumerate(losses, start=tally.step - len(losses) + 1):
            self._require_finite(loss, number)
        speed = self.clock.report(tally, self.validation.size)
        loss = self.journal.add_training(tally, losses, speed, now=log)
        bits = loss * self.journal.bits_per_nat["train"]
        return Stepped(tally.step, tally.progress, self.clock.seconds_left(), speed, loss, bits)

    def _validate_and_save(self, scheduled: bool) -> Validated:
        """Only `scheduled` weights compete to be the best, or a pause could change which are."""
        tally, began = self.tally, time.monotonic()
        loss = self.learner.score(self.validation.batches) / self.validation.count
        self._require_finite(loss, tally.step)
        self.journal.add_validation(tally, loss)
        is_best = scheduled and (tally.best_loss is None or loss < tally.best_loss)
        if is_best:
            tally.best_step, tally.best_loss = tally.step, loss
        weights, state = self.learner.snapshot()
        examples: list[Example] = []
        if self.team.leads:
            if is_best or tally.best_loss is None:
                save_weights(self.folder, weights)
            if tally.step:
                save_checkpoint(self.folder, tally, self.journal.rows, weights, state)
            if self.recipe.task == "pairs":
                network = build_network(self.learner.network.config, weights)
                examples = self.validation.translations(Model(network, self.tokenizer))
        self.clock.saved(time.monotonic() - began)
        bits = loss * self.journal.bits_per_nat["valid"]
        return Validated(tally.step, loss, bits, is_best, examples)

    def _require_finite(self, loss: float, step: int) -> None:
        if math.isfinite(loss):
            return
        if not self.team.leads:
            raise AnotherRankError("The loss became NaN; rank 0 says more.")
        saved = (self.folder / layout.BEST).exists()
        kept = "The last good weights are kept" if saved else "No weights had been saved yet"
        raise TfmError(
            f"The loss became NaN at step {step:,}, so training stopped. {kept} in {self.folder}. "
            f"Train a new run with a lower --lr than {self.recipe.lr:g}."
        )

    def _finish(self, signal: int | None) -> Finished:
        tally, scale = self.tally, self.journal.bits_per_nat["valid"]
        valid, train = self.journal.curve("valid"), self.journal.curve("train")
        loss = valid[-1][1] / scale if tally.best_loss is None else tally.best_loss
        finished = Finished(
            folder=self.folder,
            complete=tally.progress >= 1,
            step=tally.step,
            seconds=self.clock.seconds,
            tokens=tally.tokens,
            epochs=tally.tokens / len(self.data.tokens),
            best_step=tally.step if tally.best_loss is None else tally.best_step,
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
        model = load_run(self.folder)
        model.network.to("cpu" if self.learner.how.fsdp else self.team.device)
        examples = self.validation.closing_examples(model)
        scores = self.validation.scores(model, lambda: self.clock.spare_seconds)
        seconds = self.clock.seconds
        return dataclasses.replace(finished, examples=examples, translation=scores, seconds=seconds)
