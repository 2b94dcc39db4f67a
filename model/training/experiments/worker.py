"""Trains an experiment's runs, one after another, here or in a process of its own.

A worker process reads a job from each line of its input, and answers with lines of `Update`. When
its input closes, it saves its run and stops. So it never outlives the experiment's own process.
"""

import contextlib
import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfm.model.training.events import DivergedError, Finished, Stepped
from tfm.model.training.settings import Settings
from tfm.model.training.train import resume
from tfm.tokenizer.common.errors import TfmError


@dataclass(frozen=True)
class Job:
    run: str  # its folder
    settings: dict[str, Any]  # those that a resumed run may be given


@dataclass(frozen=True)
class Update:
    run: str
    progress: float = 0.0  # from 0 to 1
    ended: bool = False  # it finished, diverged, failed or was stopped
    notices: tuple[str, ...] = ()
    error: str = ""
    signal: int = 0  # the one that stopped it


def train_run(job: Job) -> Generator[Update, None, None]:
    notices: list[str] = []
    last = Update(job.run, 1.0, ended=True)
    try:
        settings = Settings.from_values(job.settings)
        events = resume(Path(job.run), settings, notify=notices.append, closing=False)
        with contextlib.closing(events):
            for event in events:
                if isinstance(event, Stepped):
                    yield Update(job.run, event.progress)
                elif isinstance(event, Finished):
                    last = dataclasses.replace(last, signal=event.signal or 0)
    except DivergedError:
        pass  # which is a result, and is in the run's log
    except (TfmError, OSError) as error:
        last = dataclasses.replace(last, error=str(error))
    yield dataclasses.replace(last, notices=tuple(notices))


class Worker:
    """A process that takes jobs from `waiting` as soon as it has started up."""

    def __init__(self, waiting: "queue.Queue[Job]", updates: "queue.Queue[Update]") -> None:
        # It gets a process group of its own. Otherwise Ctrl-C would reach it twice, from the
        # terminal and from `stop`, and the second would end it before it had saved.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._thread = threading.Thread(target=self._serve, args=(waiting, updates), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Ask it to save its run and end."""
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def wait(self) -> None:
        self._thread.join()
        self._process.wait()

    def _serve(self, waiting: "queue.Queue[Job]", updates: "queue.Queue[Update]") -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines, contextlib.suppress(queue.Empty):
            is_ready = bool(lines.readline())
            while is_ready:
                for update in self._train(waiting.get_nowait(), lines):
                    updates.put(update)
                is_ready = not (update.error or update.signal)

    def _train(self, job: Job, lines: Iterator[str]) -> Iterator[Update]:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # it has been stopped
            self._process.stdin.write(json.dumps(vars(job), default=str) + "\n")
            self._process.stdin.flush()
            for line in lines:
                yield (update := Update(**json.loads(line)))
                if update.ended:
                    return
        error = "Its process ended early, perhaps for lack of memory. Try fewer --jobs."
        yield Update(job.run, ended=True, error=error)


def _serve_parent() -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # what a user's own code prints must not mix with the answers
    jobs: queue.Queue[Job] = queue.Queue()

    def answer(update: Update) -> None:
        with contextlib.suppress(OSError):  # even if the parent has died, the run is to be saved
            os.write(answers, json.dumps(vars(update)).encode() + b"\n")

    def listen() -> None:
        for line in sys.stdin:
            jobs.put(Job(**json.loads(line)))
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()
    import torch  # noqa: F401 - it takes seconds, in which another worker could do the job

    answer(update := Update(""))
    while not update.signal:
        for update in train_run(jobs.get()):
            answer(update)


if __name__ == "__main__":
    _serve_parent()
    os._exit(0)  # the thread that reads the input cannot be stopped
