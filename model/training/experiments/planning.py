"""Writes an experiment's runs, ready to train, so that they differ only in what is varied.

tfm sizes a lone run to its budget and settings. Left to itself, it would give a run with more
steps a larger model too. So each condition is first planned as a draft, and any size that then
differs without having been asked for is held at one value for all.
"""

import contextlib
import dataclasses
import math
import shutil
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfm.model.config import LIMITS
from tfm.model.device import choose_device, free_host_memory, usable_cores
from tfm.model.storage import layout
from tfm.model.storage.overwrite import not_ours
from tfm.model.storage.summary import Summary, summarise
from tfm.model.training import train
from tfm.model.training.experiments.design import Changes, changed, label
from tfm.model.training.experiments.stored import EXPERIMENT, Experiment, own_files
from tfm.model.training.scaling import bytes_per_token, fixed_bytes
from tfm.model.training.settings import DEFAULT_SECONDS, Settings, parse_duration
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.files import delete, move
from tfm.tokenizer.common.notices import Notify, ignore

# These decide a model's size, and which tokens it sees at which step.
_SIZES = ("layers", "width", "context", "batch_tokens", "short_context")
# These change how the data is prepared, as do the settings of its reading and of the objective.
_PREPARATION = {"vocab_size", "context", "start_from", "preset"}
_PROCESS_BYTES = 600e6  # Python and torch, before there is a model


def write_runs(
    files: Sequence[Path],
    folder: Path,
    settings: Settings,
    experiment: Experiment,
    jobs: int | None,
    notify: Notify,
) -> None:
    """An older experiment in `folder` is replaced only when every new run has been planned."""
    stage = layout.member(folder, layout.STAGING)
    shutil.rmtree(stage, ignore_errors=True)
    try:
        planner = _Planner(files, stage, settings, experiment, notify)
        held = planner.make_fair(jobs)
        for changes, names in zip(experiment.conditions, experiment.run_names(), strict=True):
            for seed, name in zip(experiment.seeds, names, strict=True):
                planner.write(name, changes, held | {"seed": seed})
        shown = {name: value for name, value in held.items() if name != "threads"}
        _move_in(stage, folder, dataclasses.replace(experiment, held=shown))
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def count_jobs(asked: int | None, settings: Settings, runs: int, plans: Sequence[Summary]) -> int:
    """How many runs train at once: one on each core, as far as the memory allows."""
    if asked:
        return min(asked, runs)
    if choose_device(settings.machine.device or "auto").type != "cpu":
        return 1
    most = free_host_memory() / max(map(_bytes_needed, plans), default=_PROCESS_BYTES)
    return max(1, min(runs, usable_cores() // (settings.machine.threads or 1), int(most)))


def _bytes_needed(run: Summary) -> float:
    assert run.record is not None
    recipe = run.record.recipe
    activations = recipe.batch_tokens * bytes_per_token(run.config, recipe.window, False)
    return _PROCESS_BYTES + fixed_bytes(run.config, bool(recipe.lora)) + activations


@dataclass
class _Planner:
    files: Sequence[Path]
    stage: Path
    settings: Settings
    experiment: Experiment
    notify: Notify
    began: float = field(default_factory=time.monotonic)
    prepared: dict[str, Path] = field(default_factory=dict)  # a run with each kind of data

    def make_fair(self, asked_jobs: int | None) -> Changes:
        """Prepare the data, and return the settings to hold the same in every run."""
        conditions, run = self.experiment.conditions, self.settings.run
        self._prepare(self._share_of_machine(asked_jobs, []))
        share = self._share_of_machine(asked_jobs, [summarise(p) for p in self.prepared.values()])
        drafts = self._drafts(share)
        if len({draft.record.monitor for draft in drafts if draft.record}) > 1:
            raise UsageError("These conditions have no metric in common. Train each by itself.")
        held: Changes = {}
        is_timed = run.steps is None and "steps" not in conditions[0]
        for name in _SIZES:
            for value in _values_to_hold(name, drafts, is_timed):
                with contextlib.suppress(UsageError):  # such as a width that 3 heads cannot share
                    drafts = self._drafts(share | held | {name: value})
                    held[name] = value
                    break
        if "time" in share:
            # Every run takes the same steps, so the quick conditions leave time to the slow ones.
            steps = [draft.record.recipe.expected_steps for draft in drafts if draft.record]
            held["steps"] = max(1, round(statistics.harmonic_mean(steps)))
        return held | {"threads": share["threads"]}

    def write(self, name: str, changes: Changes, held: Changes, notify: Notify = ignore) -> Summary:
        folder, data = self.stage / name, self.prepared.get(str(self._data_changes(changes)))
        try:
            settings = changed(self.settings, held | changes)
            events = train.train(
                self.files,
                folder,
                settings,
                force=True,
                notify=notify,
                data_from=data,
                plan_only=True,
            )
            train.to_the_end(events)
        except UsageError as error:
            raise UsageError(
                f"With {label(changes)}: {error}" if changes else str(error)
            ) from error
        return summarise(folder)

    def _drafts(self, held: Changes) -> list[Summary]:
        conditions = enumerate(self.experiment.conditions)
        return [self.write(f"draft-{number}", changes, held) for number, changes in conditions]

    def _prepare(self, share: Changes) -> None:
        """Once for each kind of data, and with the baseline's budget, which sizes the tokenizer."""
        kinds = {str(own): own for own in map(self._data_changes, self.experiment.conditions)}
        if len(kinds) > 1 and Path("-") in self.files:
            raise UsageError("These conditions each read the data. Give a file, and not a pipe.")
        # Given --short-context, a run no longer advises the user on how to compare it fairly.
        share = share | {"short_context": LIMITS["context"]}
        for number, (kind, own) in enumerate(kinds.items()):
            changes = self.experiment.conditions[0] | own
            self.prepared[kind] = self.write(f"data-{number}", changes, share, self.notify).folder

    def _data_changes(self, changes: Changes) -> Changes:
        groups = (self.settings.data, self.settings.reading, self.settings.objective)
        names = _PREPARATION.union(*map(vars, groups))
        return {name: value for name, value in changes.items() if name in names}

    def _share_of_machine(self, asked_jobs: int | None, plans: Sequence[Summary]) -> Changes:
        """One run's threads and, if the experiment has one budget of time, its part of that."""
        conditions, run = self.experiment.conditions, self.settings.run
        runs = len(conditions) * len(self.experiment.seeds)
        jobs = count_jobs(asked_jobs, self.settings, runs, plans)
        share: Changes = {
            "threads": self.settings.machine.threads or max(1, usable_cores() // jobs)
        }
        if run.steps is None and not conditions[0].keys() & {"steps", "time"}:
            seconds = parse_duration(run.time) if run.time else DEFAULT_SECONDS
            left = seconds - (time.monotonic() - self.began)
            share["time"] = f"{max(0.1, left / math.ceil(runs / jobs)):.2f}"
            # The runs will get --steps, and must be planned with the loss that they will have.
            if "sampled_softmax" not in conditions[0]:
                share["sampled_softmax"] = bool(self.settings.learning.sampled_softmax)
        return share


def _values_to_hold(name: str, drafts: Sequence[Summary], is_timed: bool) -> list[Any]:
    """The values to try for a size, the best first. There are none if it needs no holding."""
    records = [draft.record for draft in drafts if draft.record]
    if any(name in record.given for record in records):
        return []
    if hasattr(drafts[0].config, name):
        if any(record.recipe.start_from for record in records):  # it brings its own sizes
            return []
        values = [getattr(draft.config, name) for draft in drafts]
    else:
        values = [getattr(record.recipe, name) for record in records]
    if name == "short_context":
        # Only RoPE can learn from short windows. If any condition cannot, none gets them.
        is_whole = {record.recipe.short_context == record.recipe.window for record in records}
        return [max(record.recipe.window for record in records)] if len(is_whole) > 1 else []
    # Under a time budget, sizes follow from the speed that is measured, which is never the same.
    must_hold = len(set(values)) > 1 or (is_timed and name != "context")
    if name == "width":  # the next one that every condition's heads can share, in pairs for RoPE
        unit = 2 * math.lcm(*(draft.config.heads for draft in drafts))
        values.insert(1, math.ceil(values[0] / unit) * unit)
    return list(dict.fromkeys(values)) if must_hold else []


def _move_in(stage: Path, folder: Path, experiment: Experiment) -> None:
    names = [name for row in experiment.run_names() for name in row]
    old = [layout.member(folder, name) for name in own_files(folder)]
    for name in names:
        for path in layout.member(folder, name).rglob("*"):
            if not path.is_dir() and path not in old:
                raise not_ours(path, EXPERIMENT.name)
    for path in old:
        delete(path)
    places = {place for path in old for place in path.parents if folder in place.parents}
    for place in sorted(places, reverse=True):  # the deepest first
        with contextlib.suppress(OSError):  # a user's own file keeps its folder
            place.rmdir()
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        move(stage / name, folder / name)
    experiment.write(folder)
