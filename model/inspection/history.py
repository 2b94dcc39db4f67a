"""A run at each of its snapshots, and what it wrote there. attention/history.py has its heads."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfm.model.inference.generate import Generator
from tfm.model.inference.openings import learned_conversations
from tfm.model.inference.settings import Framing, Sampling
from tfm.model.inference.tasks import Task, task_of
from tfm.model.kernels.switch import no_kernels
from tfm.model.storage.loading import load_model
from tfm.model.storage.locate import split_checkpoint
from tfm.model.storage.run import Model
from tfm.model.storage.snapshots import kept_steps, require_snapshots
from tfm.model.storage.summary import Summary, summarise
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify, ignore

SAMPLE_TOKENS = 40  # about a line of text


def run_with_snapshots(name: str | Path) -> Summary:
    run = summarise(name)
    require_snapshots(run.folder, str(name))
    return run


def steps_of(model: Model) -> list[int]:
    """The snapshots of the run that a model was loaded from; none for any other model."""
    folder = Path(split_checkpoint(model.name)[0]).expanduser()
    return kept_steps(folder) if model.training else []


def each_snapshot(run: Summary, device: str, notify: Notify) -> Iterator[tuple[int, Model]]:
    """Steps with their models, loaded one at a time. One damaged file does not spoil the rest."""
    failures = 0
    for step in run.snapshots:
        try:
            model = load_model(f"{run.folder}@{step}", device)
        except TfmError as error:
            if (failures := failures + 1) == len(run.snapshots):
                raise
            notify(f"Step {step:,} is left out. {error}")
        else:
            yield step, model


@dataclass(frozen=True)
class Samples:
    """What each snapshot of a run makes of one prompt."""

    name: str
    task: Task
    prompt: str
    steps: list[int]
    texts: list[str]  # for each step: the continuation, the translation or the filled text

    @property
    def data(self) -> dict[str, Any]:
        return {"prompt": self.prompt, "steps": self.steps, "samples": self.texts}


def sample_snapshots(
    name: str | Path,
    prompt: str,
    sampling: Sampling,
    device: str = "auto",
    notify: Notify = ignore,
) -> Samples:
    """Every snapshot draws the same random numbers, so the samples differ by the weights alone."""
    steps, texts, said = [], [], set()

    def notify_once(message: str) -> None:
        if message not in said:
            said.add(message)
            notify(message)

    for step, model in each_snapshot(run_with_snapshots(name), device, notify):
        task, chosen = task_of(model), sampling
        if task != "fill":
            limit = sampling.max_tokens or min(SAMPLE_TOKENS, model.config.context)
            chosen = dataclasses.replace(sampling, max_tokens=limit, seed=sampling.seed or 0)
        with no_kernels():  # preparing them for each snapshot would take longer than one line does
            framing = Framing(chat=learned_conversations(model))
            generator = Generator(model, chosen, framing=framing, notify=notify_once)
            texts.append(next(generator.run([prompt], batch_size=1)).text)
        steps.append(step)
    return Samples(str(name), task, prompt, steps, texts)
