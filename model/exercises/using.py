"""`--with`: a learner's functions run in place of tfm's."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tfm.model.exercises.answers import find_answers, no_answers
from tfm.model.exercises.chapters import EXERCISES
from tfm.model.exercises.check import check
from tfm.model.exercises.running import Failure, Program
from tfm.model.exercises.values import in_words
from tfm.model.exercises.verdict import Verdict
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.common.replaceable import replacing, unmarked
from tfm.tokenizer.common.shell import command_line


@contextlib.contextmanager
def using(path: str | PathLike[str] | None, notify: Notify = ignore) -> Iterator[None]:
    """Inside the block, the functions in this file or folder replace tfm's. It runs that code.

    `notify` hears which functions are in use, and how each that fails its check differs.
    """
    if path is None:
        yield
        return
    functions = _load(Path(path))
    is_all = len(functions) == len(EXERCISES)
    names = (
        f"all {len(functions)} of your functions" if is_all else f"your {in_words(list(functions))}"
    )
    notify(f"Using {names}, from {path}.")
    wrong = [f.verdict for f in functions.values() if f.verdict.status == "failed"]
    for verdict in wrong:
        clue = "" if verdict.line or not verdict.clues else f" {verdict.clues[-1]}"
        notify(f"Your {verdict.name} differs from tfm's, and runs anyway. {verdict.summary}{clue}")
    try:
        with replacing(functions):
            yield
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        if not wrong or type(error).__module__ != "builtins":
            raise
        words = str(error).partition("\n")[0].rstrip(".")
        raise TfmError(
            f"The model cannot go on with the result of your {in_words([v.name for v in wrong])} "
            f"({words}). See why: {command_line('learn', path)}"
        ) from error
    if unused := [name for name, function in functions.items() if not function.was_called]:
        notify(f"This did not need your {in_words(unused)}.")


class Replacement:
    """A learner's function as the model calls it. A run that is trained with it keeps `files`."""

    def __init__(self, program: Program, verdict: Verdict) -> None:
        self.program, self.verdict = program, verdict
        self.function: Callable[..., Any] = unmarked(vars(program.module)[verdict.name])
        self.files = {Path(file).name: text for file, text in program.files.items()}
        self.was_called = False
        self._thread = threading.local()

    def __call__(self, *arguments: Any) -> Any:
        name = self.verdict.name
        if getattr(self._thread, "is_inside", False):  # a new idea that builds on tfm's function
            return unmarked(EXERCISES[name].solution)(*arguments)
        self.was_called = self._thread.is_inside = True
        try:
            with _on_device_of(arguments):
                result = self.function(*arguments)
        except TfmError:  # from another of the learner's functions
            raise
        except (Exception, SystemExit) as error:
            verdict = self.program.explain(error).verdict(name, self.program.path)
            raise TfmError(f"Your {name} stopped. {verdict.message}") from error
        finally:
            self._thread.is_inside = False
        if result is None:
            raise TfmError(f"Your {name} returned None. Does it end with `return`?")
        is_double = isinstance(result, Tensor) and result.dtype == torch.float64
        return result.float() if is_double else result


def _on_device_of(arguments: tuple[Any, ...]) -> Any:
    """A learner's `torch.arange(n)` then works on a GPU too."""
    devices = (x.device for x in arguments if isinstance(x, Tensor) and not x.is_cpu)
    return next(devices, contextlib.nullcontext())


def _load(path: Path) -> dict[str, Replacement]:
    answers = find_answers(path)
    if not answers:
        raise no_answers(path)
    programs: dict[Path, Program] = {}
    functions = {}
    for name, answer in answers.items():
        if not answer.is_begun:
            continue
        try:
            if answer.file not in programs:
                programs[answer.file] = Program(answer.file, answer.text)
        except Failure as failure:
            verdict = failure.verdict(name, answer.file)
            raise TfmError(f"{answer.file} cannot be run. {verdict.message}") from None
        verdict = check(EXERCISES[name], programs[answer.file])
        if not verdict.can_run:
            raise TfmError(f"Your {name} cannot be used. {verdict.summary}")
        functions[name] = Replacement(programs[answer.file], verdict)
    if not functions:
        raise TfmError(
            f"No function in {path} is written yet. Begin: {command_line('learn', path)}"
        )
    return functions
