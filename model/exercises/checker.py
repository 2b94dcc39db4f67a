"""Checking a file or a folder in another process, which may hang, exit or crash without harm.

That process has the user's rights. It guards against accidents, and is no sandbox.
"""

import contextlib
import dataclasses
import hashlib
import json
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tfm.model.device import usable_cores
from tfm.model.exercises.answers import Answer, find_answers, no_answers, python_files
from tfm.model.exercises.syllabus import NAMES
from tfm.model.exercises.verdict import Verdict
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.flags import flag

_MOST_STOPS = 5  # a folder whose process was stopped so often is not checked further
_MOST_PROCESSES = 4  # each takes 0.3 GB for torch, and may grow to the memory limit
_START_SECONDS = 300  # for importing torch, on the slowest disk
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Limits:
    """Limits."""

    time_limit: float = flag(10.0, "Seconds that checking one exercise may take.", "SECONDS")
    memory_limit: float = flag(2.0, "Gigabytes that one folder's code may take.", "GB")

    def __post_init__(self) -> None:
        if not (0 < self.time_limit <= 86_400 and self.memory_limit > 0):
            raise UsageError("--time-limit (at most a day) and --memory-limit must be above 0.")


@dataclass(frozen=True)
class Marks:
    path: Path
    verdicts: list[Verdict]
    problem: str = ""  # why nothing in it could be checked

    def count(self, status: str) -> int:
        return sum(verdict.status == status for verdict in self.verdicts)


class _Stopped(Exception):
    """The process has ended. The message says why."""


class Checker:
    """Keeps its process and its verdicts, so that checking again after a save is quick."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._scratch = tempfile.TemporaryDirectory(prefix="tfm-", ignore_cleanup_errors=True)
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.Queue[bytes] = queue.Queue()
        self._memory_at_start = 0
        self._stops = 0
        self._verdicts: dict[tuple[str, str], Verdict] = {}  # by file's version and exercise

    def close(self) -> None:
        self._stop()
        self._scratch.cleanup()

    def check(self, path: Path) -> Marks:
        """A folder is held against all the exercises, and a file against those that it defines."""
        answers = find_answers(path)
        if not answers:
            raise no_answers(path)
        # A file may import any other whose name Python accepts, so those count as a part of it.
        others = python_files(path if path.is_dir() else path.parent)
        stamps = [(str(f), f.stat().st_mtime_ns) for f in others if f.stem.isidentifier()]
        verdicts, self._stops = [], 0
        for name in NAMES if path.is_dir() else answers:
            if name not in answers:
                verdicts.append(Verdict(name, "todo", f"No file defines {name}."))
            elif not answers[name].is_begun:
                verdicts.append(Verdict(name, "todo", "Not written yet.", str(answers[name].file)))
            else:
                answer = answers[name]
                version = repr((str(answer.file), answer.text, stamps)).encode()
                verdicts.append(self._verdict(answer, hashlib.sha256(version).hexdigest()))
        return Marks(path, verdicts)

    def start(self) -> None:
        """Takes as long as importing torch, unless the process is running already."""
        if self._process is not None:
            return
        worker = ("-P", "-m", "tfm.model.exercises.worker")
        command = [sys.executable, *worker, self._scratch.name, str(self.limits.time_limit)]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL  # Ctrl-C reaches that process too
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere)
        self._replies, self._memory_at_start = queue.Queue(), sys.maxsize
        threading.Thread(target=_forward, args=(self._process, self._replies), daemon=True).start()
        try:
            self._receive(_START_SECONDS)
        except _Stopped:
            self._stop()
            raise TfmError("The checks cannot start. Does `import torch` work?") from None
        self._memory_at_start = self._memory()

    def _verdict(self, answer: Answer, version: str) -> Verdict:
        # Under the name "" is the verdict on a file that cannot be run at all.
        if known := self._verdicts.get((version, answer.name)) or self._verdicts.get((version, "")):
            return dataclasses.replace(known, name=answer.name)
        if self._stops >= _MOST_STOPS:
            finding = f"Not checked, because {_MOST_STOPS} earlier exercises had to be stopped."
            return Verdict(answer.name, "failed", finding, str(answer.file))
        self.start()
        assert self._process is not None and self._process.stdin is not None
        request, key = [answer.name, str(answer.file.absolute()), answer.text, version], ""
        seconds = self.limits.time_limit + 2  # the process stops itself first, and names the line
        try:
            with contextlib.suppress(OSError):  # `_receive` will find that the process has ended
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
            if (reply := self._receive(seconds)) is None:
                key = answer.name
                reply = self._receive(seconds)
            verdict = Verdict(**reply)
        except _Stopped as stopped:
            self._stop()
            self._stops += 1
            verdict = self._last_words(answer, str(stopped))
        self._verdicts[version, key] = verdict
        return verdict

    def _receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                try:
                    return json.loads(self._replies.get(timeout=_POLL_SECONDS))
                except ValueError:  # the pipe's end
                    raise _Stopped("The code ended or crashed the whole Python process.") from None
            if self._memory() - self._memory_at_start > self.limits.memory_limit * 1e9:
                limit = self.limits.memory_limit
                raise _Stopped(f"The code took more than {limit:g} GB of memory, and was stopped.")
        raise _Stopped(self._too_slow)

    @property
    def _too_slow(self) -> str:
        return f"The code did not end within {self.limits.time_limit:g} seconds, and was stopped."

    def _last_words(self, answer: Answer, finding: str) -> Verdict:
        stack = Path(self._scratch.name, "stack.txt").read_text(encoding="ascii", errors="replace")
        verdict = Verdict(answer.name, "failed", finding, str(answer.file))
        if stack.startswith("Timeout"):
            verdict.finding = self._too_slow
        name = answer.file.name.encode("ascii", "backslashreplace").decode()
        folder = answer.file.absolute().parent.name.encode("ascii", "backslashreplace").decode()
        if found := re.search(rf'{re.escape(folder)}.{re.escape(name)}", line (\d+)', stack):
            verdict.line = int(found[1])
            verdict.source = "".join(answer.text.split("\n")[verdict.line - 1 :][:1]).strip()
        return verdict

    def _family(self) -> list[psutil.Process]:
        """The process and those that it has started. On Windows, the first is only a launcher."""
        with contextlib.suppress(psutil.Error):
            if self._process is not None:
                process = psutil.Process(self._process.pid)
                return [process, *process.children(recursive=True)]
        return []

    def _memory(self) -> int:
        total = 0
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def _stop(self) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        if self._process is not None and self._process.stdin is not None:
            self._process.wait()
            with contextlib.suppress(OSError):
                self._process.stdin.close()
        self._process = None


def _forward(process: subprocess.Popen[bytes], replies: queue.Queue[bytes]) -> None:
    """A thread reads the pipe, because on Windows a read from a pipe cannot time out."""
    assert process.stdout is not None
    with process.stdout as lines:
        for line in lines:
            replies.put(line)
    replies.put(b"")


def mark(paths: Sequence[Path], limits: Limits) -> Iterator[Marks]:
    """Check each submission in a process of its own, several at a time."""

    def mark_one(path: Path) -> Marks:
        with contextlib.closing(Checker(limits)) as checker:
            try:
                return checker.check(path)
            except (TfmError, OSError) as error:
                return Marks(path, [], str(error))

    with ThreadPoolExecutor(min(usable_cores(), _MOST_PROCESSES)) as pool:
        yield from pool.map(mark_one, paths)
