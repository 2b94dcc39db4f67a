"""The way into training, for the command line and the Python API alike.

    train.py     checks the request, and claims the run's folder
    plan.py      has the data prepared (prepare.py), and chooses the model and the recipe
    opened.py    opens the run's folder, with its objective and its weights
    loop.py      repeats the step, and validates and saves
    trainer.py   the step itself: batch, forward, loss, backward, clip, optimizer step

A new run is written to its folder, and then trained from there just as a resumed one is.
"""

import contextlib
import importlib.util
import os
import signal
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tfm.model.exercises.answers import find_answers
from tfm.model.objectives.support.settings import FORGOTTEN
from tfm.model.storage import layout
from tfm.model.storage.claim import locked
from tfm.model.storage.locate import split_checkpoint
from tfm.model.storage.overwrite import RUN, check_folder
from tfm.model.storage.record import Record
from tfm.model.training.clock import Stopwatch
from tfm.model.training.events import Event, Events, Finished, Planned
from tfm.model.training.presets import PRESETS
from tfm.model.training.settings import Settings, flag_name, given
from tfm.tokenizer.bpe import END_OF_TEXT, check_vocab_size
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify, ignore

# The settings that a resumed run takes from its first command, unless they are given again.
_REMEMBERED = {"precision", "threads", "accumulate", "eval_every", "tensorboard", "compile"}
_REMEMBERED |= {"checkpoint_activations", "kernels", "snapshots"}


def train(
    files: Sequence[Path],
    folder: Path,
    settings: Settings,
    *,
    force: bool = False,
    notify: Notify = ignore,
    data_from: Path | None = None,
    plan_only: bool = False,
) -> Events:
    """Start a new run. Training goes on for as long as the events are read.

    `data_from` is a run whose prepared data and tokenizer are used in place of `files`.
    With `plan_only`, the run is written but not trained; `resume` trains it.
    """
    settings = check_new_run(files, folder, settings)
    if is_main_process():  # another rank could not tell an old run from the one being started
        _check_output(files, folder, settings, force)
    return _run(files, folder, settings, force, notify, Stopwatch(), data_from, plan_only)


def dry_run(files: Sequence[Path], settings: Settings, notify: Notify = ignore) -> Planned:
    """What `train` would do. The data is prepared in a temporary folder."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        (plan,) = train(files, Path(scratch) / "run", settings, notify=notify, plan_only=True)
    assert isinstance(plan, Planned)
    return plan


def resume(
    folder: Path, settings: Settings, *, notify: Notify = ignore, closing: bool = True
) -> Events:
    """Go on from the last checkpoint, or from the start if there is none yet.

    `closing=False` spares the samples and the report, where nobody would see them.
    """
    _check_resume(folder, settings)
    earlier = Record.of(folder, layout.read_config(folder)).given
    # The run may have moved, so the only device to remember is the CPU, which every machine has.
    kept = {k: v for k, v in earlier.items() if k in _REMEMBERED or (k, v) == ("device", "cpu")}
    return _run(None, folder, settings.over(kept), False, notify, Stopwatch(), closing=closing)


def to_the_end(events: Events, on_event: Callable[[Event], None] | None = None) -> None:
    """Read all the events. A signal that stopped the run then takes its usual course."""
    with contextlib.closing(events):
        for event in events:
            if on_event:
                on_event(event)
    if isinstance(event, Finished) and event.signal:
        if event.signal == signal.SIGINT:
            raise KeyboardInterrupt
        signal.raise_signal(event.signal)


def is_main_process() -> bool:
    """Under torchrun, only rank 0 has anything to show."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def _run(
    files: Sequence[Path] | None,
    folder: Path,
    settings: Settings,
    force: bool,
    notify: Notify,
    stopwatch: Stopwatch,  # started by the caller, because this runs only when the events are read
    data_from: Path | None = None,
    plan_only: bool = False,
    closing: bool = True,
) -> Events:
    """`files` is None on resuming."""
    machine = settings.machine
    notify = notify if is_main_process() else ignore
    with contextlib.ExitStack() as stack:
        stack.enter_context(stopwatch.running())
        # These import torch, which takes seconds. A wrong request is refused before that.
        from tfm.model.exercises.using import using
        from tfm.model.kernels.switch import no_kernels
        from tfm.model.training import distributed, execution, plan
        from tfm.model.training.loop import Loop
        from tfm.model.training.opened import OpenRun

        group = stack.enter_context(distributed.process_group(machine.device or "auto"))
        stack.enter_context(execution.torch_set_up(machine.threads, group.device))
        if machine.kernels is False:
            stack.enter_context(no_kernels())
        stack.enter_context(using(machine.with_code, notify))
        base = None
        with group.together():
            if group.is_main:
                stack.enter_context(locked(folder))
                if files is None:
                    plan.reopen_run(folder, settings, notify)
                else:
                    _check_output(files, folder, settings, force)  # again, now under the lock
                    base = plan.create_run(
                        files, folder, settings, group, stopwatch, notify, data_from
                    )
        run = OpenRun(folder, settings, group, notify)
        yield run.plan()
        if not plan_only:
            loop = Loop(run, run.trainer(base), stopwatch, closing)
            del base  # the loop frees the weights when it is done with them
            yield from loop.events()


def check_new_run(files: Sequence[Path], folder: Path, settings: Settings) -> Settings:
    """Refuse what is wrong whatever the files hold. Returns the settings with their preset."""
    settings.data.check(files)
    run, model = settings.run, given(settings.model)
    _require(
        not run.lora or bool(run.start_from), "--lora adapts a trained model. Add --from MODEL."
    )
    if run.start_from:
        fixed = model.keys() - {"context", "dropout"}
        fixed |= {name for name in ("preset", "tokenizer") if name in settings.values()}
        flags = _flags(fixed, settings)
        _require(not fixed, f"--from brings its own model and tokenizer. Leave out {flags}.")
        same = Path(split_checkpoint(run.start_from)[0]).resolve() == folder.resolve()
        _require(not same, "A run cannot be fine-tuned into its own folder. Choose another -o.")
    if "vocab_size" in model:
        _require(not settings.data.tokenizer, "--tokenizer sets the vocabulary. Drop --vocab-size.")
        check_vocab_size(model["vocab_size"], (END_OF_TEXT,))
    preset = PRESETS[run.preset] if run.preset else {}
    settings.data.check_design(model.get("encoder_layers"), run.preset, "encoder_layers" in preset)
    _check_extras(settings)
    return settings.over(preset) if preset else settings


def _check_output(files: Sequence[Path], folder: Path, settings: Settings, force: bool) -> None:
    base = split_checkpoint(settings.run.start_from or "")[0]
    check_folder(folder, RUN, force, [*files, *settings.data.paths, settings.data.tokenizer, base])


def _check_resume(folder: Path, settings: Settings) -> None:
    changed = settings.values().keys() - given(settings.machine).keys()
    changed -= {"time", "steps", "accumulate", *FORGOTTEN}
    flags = _flags(changed, settings)
    _require(not changed, f"A resumed run keeps its settings. Leave out {flags}.")
    _check_extras(settings)
    if not (folder.is_dir() and layout.is_run(folder)):
        raise TfmError(
            f"{folder} holds no run to resume. Check the path, or start one with: "
            f"tfm train FILE -o {folder}"
        )


def _check_extras(settings: Settings) -> None:
    if settings.machine.with_code:
        find_answers(settings.machine.with_code)  # refuses a wrong path before torch is loaded
    if settings.machine.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise TfmError(
            "--tensorboard needs a package that is missing. Run: pip install tensorboard"
        )


def _flags(names: set[str], settings: Settings) -> str:
    """As the user typed them."""
    typed = (f"no_{name}" if settings.values().get(name) is False else name for name in names)
    return " and ".join(sorted(f"--{flag_name(name)}" for name in typed))


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)
