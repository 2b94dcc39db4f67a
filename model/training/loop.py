"""The training loop: take a step (trainer.py), then report, validate, save or stop as is due."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch

from tfm.model.evaluation.likelihood import sees_future
from tfm.model.evaluation.scores import Sample
from tfm.model.kernels.switch import no_kernels
from tfm.model.objectives.objective import Command, Sums
from tfm.model.shapes import count_parameters
from tfm.model.storage import layout
from tfm.model.storage.loading import load_model, merge_adapter
from tfm.model.storage.lora import merged
from tfm.model.storage.record import Values
from tfm.model.storage.run import Model, save_weights
from tfm.model.storage.weights import build_network
from tfm.model.threads import adapt_threads, sharing_cores
from tfm.model.training import checkpoint
from tfm.model.training.clock import Clock, Stopwatch, deferred_signals
from tfm.model.training.events import (
    AnotherRankError,
    DivergedError,
    Events,
    Finished,
    Stepped,
    Stopping,
    Validated,
)
from tfm.model.training.metrics import MetricsLog, logged_to_tensorboard, of_split
from tfm.model.training.opened import OpenRun
from tfm.model.training.optimizer import Weights
from tfm.model.training.snapshots import save_snapshot
from tfm.model.training.trainer import Trainer
from tfm.model.training.validation import Validation


class Due(NamedTuple):
    """What is to happen after a step."""

    report: bool
    measure_layers: bool
    validate: bool  # on schedule, so the weights may become the best
    save: bool
    stop: bool
    signal: int  # the signal that asked for the stop, or 0


class Loop:
    """Trains a run, from its last checkpoint or, without one, from the start."""

    def __init__(self, run: OpenRun, trainer: Trainer, stopwatch: Stopwatch, closing: bool) -> None:
        """`closing` asks for the objective's samples and its final report."""
        self.run, self.trainer, self.objective = run, trainer, run.objective
        self.folder, self.group, self.state = run.folder, run.group, run.state
        self.recipe, self.machine = run.record.recipe, run.machine
        self.validation = Validation(self.objective)
        self.log = MetricsLog(list(run.history), self.objective)
        self.closing = closing
        seconds = functools.partial(
            self.objective.closing_seconds, count_parameters(run.config.model)
        )
        self.clock = Clock(self.recipe, self.state, stopwatch, seconds)
        self._device = "cpu" if run.execution.fsdp else run.group.device  # where a whole model fits
        self._sees_future: bool | None = None  # until it has been checked

    def events(self) -> Events:
        with contextlib.closing(self._train()) as events:
            if self.machine.tensorboard and self.group.is_main:
                yield from logged_to_tensorboard(events, self.folder, self.state.step)
            else:
                yield from events

    def _train(self) -> Events:
        state = self.state
        unread: list[Sums] = []  # they stay on the device until the next report
        # Giving cores up to a busy program changes the rounding, and --steps must be repeatable.
        # Workers and ranks cope with a busy core as they are.
        is_alone = self.trainer.workers.count == self.group.size == 1
        adapts = is_alone and self.recipe.steps is None and not self.machine.threads
        with deferred_signals() as signals, sharing_cores() if adapts else contextlib.nullcontext():
            self.objective.begin(self.trainer.network)
            if self.objective.is_rescaled:
                state.best_metrics = {}
                self.log.disqualify_validations()
            if self.recipe.start_from and not state.best_metrics:
                yield self._validate_and_save(scheduled=True)  # the figure to beat
            self._keep_snapshot()
            self.clock.begin(state)
            if self.clock.spare_seconds() <= 0:
                self.run.notify("Starting took all of --time, so there is one step. Give more.")
            while True:
                adapt_threads()
                means, batch = self.trainer.step(state.step + 1, state.progress)
                state.step, state.tokens = state.step + 1, state.tokens + batch.size
                unread.append(means)

                due = self._whats_due(signals)
                sizes = self.trainer.layer_sizes(batch) if due.measure_layers else {}
                self._keep_snapshot()
                if due.signal:
                    yield Stopping(state.step)
                if due.report:
                    yield from self._report(unread, sizes, log=due.save or due.measure_layers)
                    unread = []
                if due.save:
                    yield self._validate_and_save(scheduled=due.validate, is_last=due.stop)
                if due.stop:
                    break
        if self.group.is_main:
            # A signal may also have come during the last save.
            yield self._finish(max([due.signal, *signals]) or None)

    def _whats_due(self, signals: list[int]) -> Due:
        """All ranks must do the same next, so they follow rank 0's clock and anyone's signal."""
        state, clock, before = self.state, self.clock, self.state.progress
        timing = (clock.progress(state.step), clock.report_is_due(), clock.save_is_due())
        if not self.group.is_main:
            timing = (0.0, False, False)  # so that the maximum over the ranks is rank 0's
        state.progress, report, save, signal = self.group.max(*timing, max(signals, default=0))
        state.seconds = clock.seconds
        if self.machine.eval_every:
            on_schedule = state.step % self.machine.eval_every == 0
        else:
            on_schedule = self.validation.is_due(state.step, before, state.progress)
        validate = on_schedule or state.progress >= 1
        stop = state.progress >= 1 or signal > 0 or state.step == self.machine.stop_after
        saving = bool(save) or validate or stop
        # About 40 times in a run, and at each of the first steps, where a new model can blow up.
        first_steps = 1 if self.recipe.start_from else 8
        every = max(16 if self.recipe.start_from else 8, self.recipe.expected_steps // 40)
        layers = state.step <= first_steps or state.step % every == 0 or state.progress >= 1
        return Due(
            report=bool(report) or saving or layers,
            measure_layers=layers,
            validate=validate,
            save=saving,
            stop=stop,
            signal=int(signal),
        )

    def _keep_snapshot(self) -> None:
        if self.run.snapshots.is_due(self.state.step, self.state.progress):
            weights, _ = self.trainer.state_dict()
            if self.group.is_main:
                save_snapshot(self.folder, self.state.step, weights)

    def _report(self, unread: list[Sums], sizes: Values, log: bool) -> Events:
        state, scaler, names = self.state, self.trainer.scaler, list(unread[0])
        table = torch.stack([means[name] for means in unread for name in names])
        rows = self.group.sum(table).view(-1, len(names)).tolist()
        steps = [dict(zip(names, row, strict=True)) for row in rows]
        if scaler.enabled and not scaler.is_stuck:  # such steps were skipped, and did no harm
            steps = [means for means in steps if math.isfinite(means["loss"])]
        for step, means in enumerate(steps, start=state.step - len(steps) + 1):
            if not math.isfinite(means["loss"]):
                self._diverged(step)
        speed = self.clock.report(state, self.validation.cost)
        if steps:
            metrics = self.log.add_training(state, steps, speed, log, sizes)
            yield Stepped(state.step, state.progress, self.clock.seconds_left(), speed, metrics)

    def _validate_and_save(self, scheduled: bool, is_last: bool = False) -> Validated:
        """Only `scheduled` weights compete to be the best, or a pause could change which are."""
        state, objective, began = self.state, self.objective, self.clock.seconds
        metrics = self.trainer.score(self.validation.batches)
        metrics |= objective.derive("valid", metrics)
        if not math.isfinite(metrics["loss"]):
            self._diverged(state.step)
        weights, others = self.trainer.state_dict()
        frozen = self.trainer.frozen_weights()
        if not self.group.is_main:
            return Validated(state.step, metrics, {}, False, [])

        model = functools.cache(lambda: self._model(frozen | weights))  # built only if it is needed
        measured = objective.measure(model, self.validation.batches)
        metrics |= of_split(measured, "valid")
        # The model's settings cannot tell whether it cheats, since its code may be the user's own.
        if state.step and (is_last or self._sees_future is None):
            self._sees_future = sees_future(model().network)
        best, may_keep = state.best_metrics, objective.may_keep(metrics)
        is_best = (scheduled and may_keep and self._beats_best(metrics)) or self.recipe.keep_last
        if is_best:
            state.best_step, state.best_metrics = state.step, metrics
            state.best_loss = metrics["loss"]
        on_training = of_split(measured, "train")
        event = Validated(state.step, metrics, on_training, is_best, [], bool(self._sees_future))
        self.log.add_validation(state, event, scheduled, may_keep)
        if is_best or (may_keep and not best):
            save_weights(self.folder, weights)
        if state.step:
            self.log.write(self.folder)
            checkpoint.save(self.folder, state, weights, others)
        event.samples.extend(self._samples(model, final=False))
        self.clock.saved(self.clock.seconds - began)
        return event

    def _beats_best(self, metrics: Values) -> bool:
        monitor, best = self.run.record.monitor, self.state.best_metrics
        if not best:
            return True
        name = monitor.name
        return monitor.rank(metrics[name], metrics["loss"]) < monitor.rank(best[name], best["loss"])

    def _model(self, weights: Weights) -> Model:
        config, tokenizer = self.run.config, self.objective.tokenizer
        whole = merged({name: weight.to(self._device) for name, weight in weights.items()})
        network = build_network(config.model, whole)
        return Model(network, tokenizer, str(self.folder), config.chat_template, config.training)

    @no_kernels()  # for so few tokens, loading the compiled ones would not repay
    def _samples(self, model: Callable[[], Model], final: bool) -> list[Sample]:
        return self.objective.samples(model, final) if self.closing else []

    def _diverged(self, step: int) -> NoReturn:
        if not self.group.is_main:
            raise AnotherRankError("The loss became NaN.")
        self.log.add(dataclasses.replace(self.state, step=step), {"diverged": 1})
        self.log.write(self.folder)
        if layout.with_weights(self.folder) != self.folder:
            kept = f"The earlier model in {self.folder} is kept."
        elif any((self.folder / name).exists() for name in (layout.BEST, layout.ADAPTER)):
            kept = f"The last good weights are kept in {self.folder}."
        else:
            kept = "No weights had been saved yet."
        remedy = f"Train a new run with a lower --lr than {self.recipe.lr:g}."
        if self.trainer.scaler.enabled:
            remedy = f"fp16 keeps overflowing, so try --precision float32. Or: {remedy}"
        message = f"The loss became NaN at step {step:,}, so training stopped. {kept} {remedy}"
        raise DivergedError(message, step, self.log.rows)

    def _with_own_code(self, command: Command) -> Command:
        name, *rest = command
        if self.machine.with_code and name not in ("info", "export"):
            return (name, "--with", self.machine.with_code, *rest)
        return command

    def _finish(self, signal: int | None) -> Finished:
        state, record, last = self.state, self.run.record, self.log.latest("valid")
        metrics, train = state.best_metrics or last, self.log.latest("train", count=3)
        name, resume = record.monitor.name, ("train", "--resume", self.folder)
        # With label smoothing, even a perfect model gives the right token only 1 − smoothing.
        floor = {"loss": abs(math.log1p(-self.recipe.label_smoothing))}
        finished = Finished(
            folder=self.folder,
            complete=state.progress >= 1,
            step=state.step,
            seconds=self.clock.seconds,
            tokens=state.tokens,
            epochs=self.objective.epochs(state.step, state.tokens),
            best_step=state.best_step if state.best_metrics else state.step,
            monitor=record.monitor,
            metrics=metrics,
            last=last,
            train=train,
            starting=self.log.starting(),
            validated_share=self.validation.share,
            floor=floor | self.objective.derive("valid", floor),
            stuck=all(record.is_guessing(side[name]) for side in (metrics, train) if name in side),
            sees_future=bool(self._sees_future),
            signal=signal,
            next_commands=[
                self._with_own_code((*resume, *self.objective.options.forgotten_flags()))
            ],
            meaning=self.objective.meaning(metrics[name]),
        )
        if not finished.complete:
            return finished
        self.trainer.workers.release()
        del self.trainer  # frees its memory before the best weights are loaded
        merge_adapter(self.folder, self.run.notify)
        if not self.closing:
            return dataclasses.replace(finished, next_commands=[])
        model = load_model(self.folder, "cpu")
        model.network.to(self._device)
        samples = self._samples(lambda: model, final=True)
        report = self.objective.report(model, self.validation.share, self.clock.spare_seconds)
        return dataclasses.replace(
            finished,
            samples=samples,
            report=report,
            next_commands=[self._with_own_code(c) for c in self.objective.next_commands(samples)],
            seconds=self.clock.seconds,
        )
