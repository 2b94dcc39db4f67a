"""The training loop, which is the same for text, blanks and pairs, and for one device or many."""

import dataclasses
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tfm.model.storage import layout
from tfm.model.storage.run import Model, load_run, save_weights
from tfm.model.storage.weights import build_network
from tfm.model.training.batches import Dataset
from tfm.model.training.checkpoint import Tally, save_checkpoint
from tfm.model.training.clock import Clock, deferred_signals
from tfm.model.training.events import Event, Example, Finished, Stepped, Validated
from tfm.model.training.learner import Learner
from tfm.model.training.settings import MachineSettings
from tfm.model.training.validation import Validation
from tfm.tokenizer.errors import TfmError
from tfm.tokenizer.tokenizer import Tokenizer

_REPORT_EVERY = 0.25  # seconds; reading the loss is the only time that we wait for a GPU
_LOG_ROWS = 200
_EXIT_SECONDS = 0.5


@dataclass
class Loop:
    folder: Path
    learner: Learner
    tokenizer: Tokenizer
    data: Dataset
    bits_per_nat: float
    validation: Validation
    tally: Tally
    history: list[dict[str, Any]]
    machine: MachineSettings
    started: float
    _unread: list[Tensor] = field(default_factory=list)  # losses since the last report
    _unlogged: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.recipe, self.team = self.learner.recipe, self.learner.team

    def run(self) -> Iterator[Event]:
        tally = self.tally
        self.clock = Clock(self.recipe, tally, self.started)
        with deferred_signals() as signals:
            if self.recipe.start_from and tally.best_loss is None:
                yield from self._validate()  # the figure to beat
            self.clock.begin()
            self._reported = time.monotonic()
            self._began = (self._reported, tally.tokens)
            while True:
                before = tally.progress
                self._step()
                tally.progress, signal, report, save = self.team.follow(
                    self.clock.progress(tally.step),
                    signals[0] if signals else 0,
                    time.monotonic() - self._reported > _REPORT_EVERY,
                    self.clock.save_is_due(),
                )
                done, due = tally.progress >= 1, self._validation_is_due(before)
                pause = signal or tally.step >= (self.machine.stop_after or math.inf)
                if report or save or done or due or pause:
                    yield self._report(log=bool(save or done or due or pause))
                if done or due:
                    yield from self._validate()
                elif pause or save:
                    yield from self._validate(counts=False)
                if done or pause:
                    break
        if self.team.leads:
            yield self._finish(done, int(signal) or None)

    def _step(self) -> None:
        recipe, tally = self.recipe, self.tally
        number = tally.step + 1
        window, noise = recipe.window_at(number, tally.progress), recipe.noise_at(tally.progress)
        batch = self.data.batch(recipe.seed, tally.step, recipe.batch_tokens, window, noise)
        self._unread.append(self.learner.step(batch, number, tally.progress))
        tally.step, tally.tokens = number, tally.tokens + batch.size

    def _validation_is_due(self, before: float) -> bool:
        if self.machine.eval_every:
            return self.tally.step % self.machine.eval_every == 0
        return _crossed(before, self.tally.progress, self.validation.rounds)

    def _report(self, log: bool) -> Stepped:
        tally, now = self.tally, time.monotonic()
        losses = self.team.sum(torch.stack(self._unread)).tolist()
        for number, loss in enumerate(losses, start=tally.step - len(losses) + 1):
            self._require_finite(loss, number)
        self._unread, self._reported = [], now
        self._unlogged += losses
        loss = sum(self._unlogged) / len(self._unlogged)
        speed = (tally.tokens - self._began[1]) / (now - self._began[0])
        last = next((row["progress"] for row in reversed(self.history) if "progress" in row), 0)
        if log or _crossed(last, tally.progress, _LOG_ROWS):
            self._log("train", loss, self.bits_per_nat, tokens_per_second=round(speed))
            self._unlogged = []
        if not self.clock.has_saved:
            self._keep_time_for(self.validation.size / speed / 2)
        left = self.clock.seconds_left()
        return Stepped(tally.step, tally.progress, left, speed, loss, loss * self.bits_per_nat)

    def _validate(self, counts: bool = True) -> Iterator[Validated]:
        """Score and save. A look taken off the schedule does not compete for the best weights,
        because then pausing a run could change its result.
        """
        tally, began = self.tally, time.monotonic()
        loss = self.learner.score(self.validation.batches) / self.validation.count
        self._require_finite(loss, tally.step)
        self._log("valid", loss, self.validation.bits_per_nat)
        is_best = tally.best_loss is None or loss < tally.best_loss
        if is_best and counts:
            tally.best_step, tally.best_loss = tally.step, loss
        examples: list[Example] = []
        with self.clock.saving():
            weights, state = self.learner.snapshot()
            if self.team.leads:
                tally.seconds = self.clock.seconds
                if tally.best_loss is None or (is_best and counts):
                    save_weights(self.folder, weights)
                if tally.step:
                    save_checkpoint(self.folder, tally, self.history, weights, state)
                network = build_network(self.learner.network.config, weights)
                examples = self.validation.translations(Model(network, self.tokenizer))
        self._keep_time_for(time.monotonic() - began)
        yield Validated(
            tally.step, loss, loss * self.validation.bits_per_nat, is_best and counts, examples
        )

    def _keep_time_for(self, validating: float) -> None:
        """Finishing takes one more validation, a sample and, for pairs, translating."""
        translating = 0.0
        if self.recipe.task == "pairs":
            translating = min(10 * validating, 0.03 * (self.recipe.seconds or 0)) + 0.3
        self.clock.reserve = 1.3 * validating + translating + _EXIT_SECONDS

    def _log(self, split: str, loss: float, bits_per_nat: float, **more: float) -> None:
        tally = self.tally
        self.history.append(
            {
                "step": tally.step,
                "progress": round(tally.progress, 5),
                "seconds": round(self.clock.seconds, 2),
                "tokens": tally.tokens,
                f"{split}_loss": round(loss, 5),
                f"{split}_bits_per_byte": round(loss * bits_per_nat, 5),
            }
            | more
        )

    def _require_finite(self, loss: float, step: int) -> None:
        if not math.isfinite(loss):
            kept = (
                "The last good weights are kept"
                if (self.folder / layout.BEST).exists()
                else "No weights had been saved yet"
            )
            raise TfmError(
                f"The loss became NaN at step {step:,}, so training stopped. {kept} in "
                f"{self.folder}. Train again with a lower --lr than {self.recipe.lr:g}."
            )

    def _finish(self, complete: bool, signal: int | None) -> Finished:
        tally, scale = self.tally, self.validation.bits_per_nat
        valid = [row for row in self.history if "valid_bits_per_byte" in row]
        train = [
            row["train_bits_per_byte"] for row in self.history if "train_bits_per_byte" in row
        ][-3:]
        loss = valid[-1]["valid_loss"] if tally.best_loss is None else tally.best_loss
        finished = Finished(
            folder=self.folder,
            complete=complete,
            step=tally.step,
            seconds=self.clock.seconds,
            tokens=tally.tokens,
            best_step=tally.step if tally.best_loss is None else tally.best_step,
            loss=loss,
            bits_per_byte=loss * scale,
            last_bits_per_byte=valid[-1]["valid_bits_per_byte"],
            train_bits_per_byte=sum(train) / len(train),
            starting_bits_per_byte=None if valid[0]["step"] else valid[0]["valid_bits_per_byte"],
            validated_share=self.validation.share,
            signal=signal,
        )
        if not complete:
            return finished
        model = load_run(self.folder)
        model.network.to("cpu" if self.learner.how.fsdp else self.team.device)
        examples = self.validation.closing_examples(model)
        scores = self.validation.scores(model, lambda: self.clock.spare_seconds)
        return dataclasses.replace(
            finished, examples=examples, translation=scores, seconds=self.clock.seconds
        )


def _crossed(before: float, after: float, parts: int) -> bool:
    """Whether progress passed from one of `parts` equal stretches into another."""
    return int(after * parts + 1e-9) > int(before * parts + 1e-9)
