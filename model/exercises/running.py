"""Running a learner's code so that whatever goes wrong is told at the learner's own line."""

import contextlib
import dis
import functools
import io
import linecache
import re
import sys
import time
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from torch import Tensor

from tfm.model.exercises.advice import advice_for
from tfm.model.exercises.verdict import Verdict

# A loop is called endless after both of these. The checks' inputs are so small that an answer
# made of plain Python loops takes a tenth of the time.
MOST_SECONDS = 2.0  # of the processor's time, so a busy machine changes no verdict
MOST_ROUNDS = 1_000  # of the learner's own loops and calls, so a slow import is no loop
MOST_GIGABYTES = 1.0  # a loop that doubles a tensor fills the memory long before its time is up
MOST_PRINTED = 2_000  # characters
_JUMPS_BACK = {number for name, number in dis.opmap.items() if "JUMP_BACKWARD" in name}


@dataclass(frozen=True)
class Place:
    file: str
    line: int


@dataclass
class Failure(Exception):
    """An error in the learner's code."""

    finding: str
    place: Place | None = None
    clues: list[str] = field(default_factory=list)
    can_run: bool = True  # False if it cannot be called, or would never return

    def verdict(self, name: str, file: Path) -> Verdict:
        clues = [clue for clue in self.clues if clue]
        verdict = Verdict(name, "failed", self.finding, str(file), clues=clues)
        verdict.can_run = self.can_run
        if self.place:
            verdict.file, verdict.line = self.place.file, self.place.line
            verdict.source = source_line(self.place)
        return verdict


@dataclass
class Outcome:
    value: Any = None
    failure: Failure | None = None
    last_place: Place | None = None  # where the function returned
    printed: str = ""


class _Endless(BaseException):
    """It is no Exception, so that the learner's `except Exception` lets it through."""


class _Allowance:
    """The time and the memory that one call may take."""

    def __init__(self) -> None:
        self.process, self.rounds = psutil.Process(), 0
        self.started, self.memory = time.process_time(), self.process.memory_info().rss
        self.next_look = 0.0

    def count_round(self) -> None:
        self.rounds += 1
        if time.monotonic() < self.next_look:
            return
        self.next_look = time.monotonic() + 0.01  # looking takes longer than most rounds
        seconds = time.process_time() - self.started
        if self.rounds > MOST_ROUNDS and seconds > MOST_SECONDS:
            raise _Endless(f"This loop seems endless: it ran for {MOST_SECONDS:g} seconds.")
        if self.process.memory_info().rss - self.memory > MOST_GIGABYTES * 1e9:
            raise _Endless(f"The code was stopped here: it took {MOST_GIGABYTES:g} GB of memory.")


class _Printed(io.StringIO):
    def write(self, text: str) -> int:
        super().write(text[: max(0, MOST_PRINTED - self.tell())])
        return len(text)


class Program:
    """A learner's file, run once from its text. It may import the files beside it."""

    def __init__(self, file: Path, text: str) -> None:
        """Raises a Failure if the file cannot be run."""
        self.path = file.absolute()
        self.files = {str(self.path): text}
        self.module = types.ModuleType(f"learner_{file.stem}")
        self.module.__file__ = str(self.path)
        linecache.cache[str(self.path)] = (len(text), None, text.splitlines(True), str(self.path))
        with self._importing():
            outcome = self.run(self._execute, text)
        if outcome.failure:
            raise outcome.failure

    def _execute(self, text: str) -> None:
        exec(compile(text, self.path, "exec", dont_inherit=True), vars(self.module))

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        """The files that it imports are forgotten afterwards, so the next check reads them anew."""
        before, no_bytecode = set(sys.modules), sys.dont_write_bytecode
        sys.path.append(str(self.path.parent))  # last, so that a file called math.py harms nothing
        sys.path_importer_cache.pop(str(self.path.parent), None)
        sys.modules[self.module.__name__], sys.dont_write_bytecode = self.module, True
        try:
            yield
        finally:
            sys.path.remove(str(self.path.parent))
            sys.dont_write_bytecode = no_bytecode
            for name in sys.modules.keys() - before - {self.module.__name__}:
                if self.owns(file := str(vars(sys.modules[name]).get("__file__"))):
                    linecache.checkcache(file)
                    self.files[file] = "".join(linecache.getlines(file))
                    del sys.modules[name]

    def owns(self, file: str) -> bool:
        return _is_python_file_in(self.path.parent, file)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Outcome:
        """Call the function, keep what it prints, and stop it if it loops without end."""
        outcome, allowance = Outcome(), _Allowance()

        def trace(frame: types.FrameType, event: str, _: Any) -> Any:
            if event == "call":
                if not self.owns(frame.f_code.co_filename):
                    return None
                # Lines are not enough: `while True: pass` never comes to a new one.
                frame.f_trace, frame.f_trace_opcodes = trace, True
                allowance.count_round()
            elif event == "opcode" and frame.f_code.co_code[frame.f_lasti] in _JUMPS_BACK:
                allowance.count_round()  # here, no `except:` inside the loop can catch the stop
            elif event == "return":
                outcome.last_place = Place(frame.f_code.co_filename, frame.f_lineno)
            return trace

        sys._getframe().f_trace_opcodes = True  # Python 3.12 needs to be told before settrace
        printed, other_trace = _Printed(), sys.gettrace()
        with contextlib.redirect_stdout(printed), warnings.catch_warnings(action="ignore"):
            sys.settrace(trace)
            try:
                outcome.value = function(*arguments)
            except (Exception, SystemExit, _Endless) as error:
                sys.settrace(other_trace)
                outcome.failure = self.explain(error)
            finally:
                sys.settrace(other_trace)
        outcome.printed = printed.getvalue()
        return outcome

    def current_place(self) -> Place | None:
        """The learner's line that is running now."""
        for frame, line in traceback.walk_stack(sys._getframe()):
            if self.owns(frame.f_code.co_filename):
                return Place(frame.f_code.co_filename, line)
        return None

    def explain(self, error: BaseException) -> Failure:
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            finding = f"Python cannot read this line. {type(error).__name__}: {error.msg}."
            return Failure(finding, Place(error.filename, error.lineno))
        frames = traceback.walk_tb(error.__traceback__)
        own = [(frame, line) for frame, line in frames if self.owns(frame.f_code.co_filename)]
        if isinstance(error, RecursionError) and len(own) > 1:
            own.pop()  # the deepest call had not begun
        place = Place(own[-1][0].f_code.co_filename, own[-1][1]) if own else None
        if isinstance(error, _Endless):
            clue = "Does each round of the loop bring it nearer its end?"
            return Failure(str(error), place, [clue], can_run=False)
        if isinstance(error, SystemExit):
            return Failure("The code exits the program here. Return the result instead.", place)
        if isinstance(error, NotImplementedError) and not str(error):
            finding = "The starter's `raise NotImplementedError` is still there. Delete it."
            return Failure(finding, place, can_run=False)
        words = str(error).strip().partition("\n")[0][:300]
        clues = (
            [_shapes(own[-1][0], source_line(place))]
            if own and not isinstance(error, NameError)
            else []
        )
        clues.append(advice_for(error))
        finding = f"{type(error).__name__}: {words}".rstrip(":. ") + "."
        return Failure(finding, place, clues)


@functools.cache  # this is asked at every call of any function
def _is_python_file_in(folder: Path, file: str) -> bool:
    return Path(file).parent == folder and file.lower().endswith(".py")


def source_line(place: Place | None) -> str:
    return linecache.getline(place.file, place.line).strip() if place else ""


def _shapes(frame: types.FrameType, line: str) -> str:
    """The shapes of the tensors that a line names, which explain most of torch's errors."""
    values = {name: frame.f_locals.get(name) for name in re.findall(r"(?<![.\w])\w+", line)}
    shapes = [f"{name} is {tuple(x.shape)}" for name, x in values.items() if isinstance(x, Tensor)]
    shapes += [f"{name} is None" for name in values if frame.f_locals.get(name, 0) is None]
    return f"The shapes on this line: {', '.join(shapes)}." if shapes else ""
