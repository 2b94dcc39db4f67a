"""The way into an experiment, for the command line and the Python API alike."""

import contextlib
import os
import queue
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from signal import raise_signal
from typing import Any

from tfm.model.objectives.support.settings import FORGOTTEN
from tfm.model.storage.claim import locked
from tfm.model.storage.overwrite import check_folder
from tfm.model.storage.summary import Summary
from tfm.model.training import train
from tfm.model.training.experiments import design, planning
from tfm.model.training.experiments.results import Results, read_results, read_run
from tfm.model.training.experiments.stored import EXPERIMENT, Experiment
from tfm.model.training.experiments.worker import Job, Update, Worker, train_run
from tfm.model.training.settings import Settings, flag_name, given
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.common.shell import quote

# These can name code, so a run must be given them again when it resumes.
_CODE_SETTINGS = {"with_code", *FORGOTTEN}


@dataclass(frozen=True)
class Announced:
    """The first event. Every run has been planned, and none of them is training yet."""

    plan: Results
    waiting: int  # the runs that are still to be trained
    jobs: int  # how many train at once


@dataclass(frozen=True)
class Advanced:
    progress: float  # of the runs that were waiting, from 0 to 1
    ended: Summary | None = None  # a run that has just finished, diverged or paused


@dataclass(frozen=True)
class Concluded:
    """The last event."""

    results: Results
    signal: int = 0  # the one that stopped the experiment


Event = Announced | Advanced | Concluded
Events = Generator[Event, None, None]  # close it to stop the workers


def start(
    files: Sequence[Path],
    folder: Path,
    settings: Settings,
    vary: Mapping[str, Sequence[Any]],
    seeds: int | None = None,
    *,
    jobs: int | None = None,
    force: bool = False,
    notify: Notify = ignore,
) -> Events:
    """Start an experiment. It goes on for as long as the events are read."""
    _check_processes(jobs)
    count, first = design.DEFAULT_SEEDS if seeds is None else seeds, settings.run.seed or 0
    experiment = Experiment(design.grid(vary, count), list(range(first, first + count)), {})
    inputs: list[Any] = list(files)
    for changes in experiment.conditions:
        condition = design.changed(settings, changes)
        train.check_new_run(files, folder, condition)
        inputs += [*given(condition.data).values(), condition.run.start_from]
    check_folder(folder, EXPERIMENT, force, inputs)

    def events() -> Events:
        with locked(folder):
            planning.write_runs(files, folder, settings, experiment, jobs, once)
            yield from _train_all(folder, settings, jobs, once)

    once = _without_repeats(notify)
    return events()


def resume(
    folder: Path,
    settings: Settings,
    vary: Mapping[str, Sequence[Any]],
    *,
    jobs: int | None = None,
    notify: Notify = ignore,
) -> Events:
    """Train the runs that have not ended, each from its last checkpoint."""
    _check_processes(jobs)
    conditions = Experiment.read(folder).conditions
    stored = {name: [changes.get(name) for changes in conditions] for name in conditions[0]}
    if any(set(values) != set(stored.get(name, ())) for name, values in vary.items()):
        raise UsageError("A resumed experiment keeps its conditions. Leave out --vary.")
    # A folder may come from anyone, so code that it names runs only if the user names it too.
    for name in stored.keys() & _CODE_SETTINGS - vary.keys():
        flag = f"{flag_name(name)}={','.join(dict.fromkeys(map(design.spelled, stored[name])))}"
        raise UsageError(
            f"This experiment may run other code. If you trust it, add: --vary {quote(flag)}"
        )

    def events() -> Events:
        with locked(folder):
            yield from _train_all(folder, settings, jobs, _without_repeats(notify))

    return events()


def to_the_end(events: Events, on_event: Callable[[Event], None] | None = None) -> Results:
    """Read all the events. A signal that stopped the experiment then takes its usual course."""
    with contextlib.closing(events):
        for event in events:
            if on_event:
                on_event(event)
    assert isinstance(event, Concluded)
    if event.signal:
        raise_signal(event.signal)
    return event.results


def _check_processes(jobs: int | None) -> None:
    if jobs is not None and not (type(jobs) is int and 1 <= jobs <= 1024):
        raise UsageError(f"--jobs must be from 1 to 1,024, not {jobs}.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("An experiment starts its own processes. Run it without torchrun.")


def _resumable(settings: Settings) -> dict[str, Any]:
    names = _CODE_SETTINGS | given(settings.machine).keys()
    return {name: value for name, value in settings.values().items() if name in names}


def _train_all(folder: Path, settings: Settings, jobs: int | None, notify: Notify) -> Events:
    plan = read_results(folder)
    # One seed of every condition comes first, so that a stopped experiment already says something.
    runs = [
        (condition.runs[index], design.changed(settings, condition.settings))
        for index in range(len(plan.seeds))
        for condition in plan.conditions
        if not condition.runs[index].has_ended
    ]
    jobs = planning.count_jobs(jobs, settings, len(runs), [run for run, _ in runs]) if runs else 0
    yield Announced(plan, len(runs), jobs)

    progress, signal = {str(run.folder): 0.0 for run, _ in runs}, 0
    waiting = [Job(str(run.folder), _resumable(own)) for run, own in runs]
    with contextlib.closing(_updates(waiting, jobs)) as updates:
        for update in updates:
            name = Path(update.run).relative_to(folder).as_posix()
            for notice in update.notices:
                notify(notice)
            if update.error:
                raise TfmError(
                    f"{name} failed: {update.error} The other runs are saved, and "
                    f"tfm train --resume {folder} goes on with them."
                )
            if signal := update.signal:
                break
            progress[update.run] = update.progress
            ended = read_run(folder, name) if update.ended else None
            yield Advanced(sum(progress.values()) / len(progress), ended)
    yield Concluded(read_results(folder), signal)


def _updates(jobs: Sequence[Job], at_once: int) -> Generator[Update, None, None]:
    """Do the jobs. This process is one of those that work, since it has imported torch already."""
    waiting: queue.Queue[Job] = queue.Queue()
    for job in jobs:
        waiting.put(job)
    from_workers: queue.Queue[Update] = queue.Queue()

    def all_updates() -> Generator[Update, None, None]:
        with contextlib.suppress(queue.Empty):
            while True:
                with contextlib.closing(train_run(waiting.get_nowait())) as own:
                    for update in own:
                        yield update
                        while not from_workers.empty():
                            yield from_workers.get()
        while True:
            with contextlib.suppress(queue.Empty):  # on Windows, an endless wait ignores Ctrl-C
                yield from_workers.get(timeout=0.5)

    workers = [Worker(waiting, from_workers) for _ in range(at_once - 1)]
    try:
        with contextlib.closing(all_updates()) as updates:
            remaining = {job.run for job in jobs}
            while remaining:
                yield (update := next(updates))
                if update.ended:
                    remaining.remove(update.run)
    finally:
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.wait()


def _without_repeats(notify: Notify) -> Notify:
    """Most of what there is to say about one run is true of all."""
    said: set[str] = set()

    def once(message: str) -> None:
        if message not in said:
            said.add(message)
            notify(message)

    return once
