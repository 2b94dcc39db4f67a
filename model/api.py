"""tfm for programs. This module and what it returns are the public API; see docs/api.md.

>>> from tfm.model.api import attention, generate, load, train
>>> model = train("book.txt", "book", time="30s")                    # doctest: +SKIP
>>> generate(model, "Once upon a time", max_tokens=50).text          # doctest: +SKIP
>>> attention(model, "The dog bit the man.").weights[1, 0]           # doctest: +SKIP
"""

import dataclasses
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from tfm.model.hooks import Hooks
from tfm.model.inference import generate as generation
from tfm.model.inference.blanks import Filled
from tfm.model.inference.completion import NOTHING, Completion
from tfm.model.inference.generate import Generator, Input
from tfm.model.inference.labels import Classified, Tagged
from tfm.model.inference.loading import load_for_inference
from tfm.model.inference.machine import running_on
from tfm.model.inference.settings import (
    Batch,
    Framing,
    Machine,
    Sampling,
    Search,
    device_for,
    from_values,
)
from tfm.model.inspection import hooked
from tfm.model.inspection.architecture import Architecture, describe_architecture
from tfm.model.inspection.attention import explain as explaining
from tfm.model.inspection.attention.explain import AttentionExplanation
from tfm.model.inspection.attention.record import AttentionRecord, record_attention
from tfm.model.inspection.attention.settings import Experiment, Focus, Subject
from tfm.model.inspection.heads import Kind
from tfm.model.inspection.history import Samples, sample_snapshots
from tfm.model.inspection.hooked import HookedPass
from tfm.model.inspection.prediction import explanation
from tfm.model.inspection.prediction.explanation import Prediction
from tfm.model.inspection.prediction.patching import Progress, unwatched
from tfm.model.inspection.prediction.request import make_request
from tfm.model.inspection.prediction.settings import Filters, Question, Reading
from tfm.model.storage.run import Model
from tfm.model.storage.summary import summarise
from tfm.model.training import train as training
from tfm.model.training.events import Event
from tfm.model.training.settings import Settings
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify, ignore

__all__ = [
    "Architecture",
    "AttentionExplanation",
    "AttentionRecord",
    "Classified",
    "Completion",
    "Filled",
    "HookedPass",
    "Model",
    "Prediction",
    "Samples",
    "Tagged",
    "TfmError",
    "UsageError",
    "architecture",
    "attention",
    "explain_attention",
    "explain_prediction",
    "fill_blanks",
    "generate",
    "generate_many",
    "hook_points",
    "load",
    "resume",
    "run_with_hooks",
    "samples",
    "snapshots",
    "train",
]

Name = str | PathLike[str]


def train(
    files: Name | Iterable[Name],
    output: Name,
    *,
    force: bool = False,
    on_event: Callable[[Event], None] | None = None,
    notify: Notify = ignore,
    **settings: Any,
) -> Model:
    """Train into the folder `output`, and return the best model.

    `settings` are the flags of `tfm train`, such as `time="90s"` or `vocab_size=512`, with
    `start_from` for `--from`. For pairs, `files` is `[]`.
    """
    paths = [Path(files)] if isinstance(files, str | PathLike) else [Path(file) for file in files]
    chosen = Settings.from_values(settings)
    events = training.train(paths, Path(output), chosen, force=force, notify=notify)
    training.to_the_end(events, on_event)
    return load(output, chosen.machine.device or "auto")


def resume(
    run: Name,
    *,
    on_event: Callable[[Event], None] | None = None,
    notify: Notify = ignore,
    **settings: Any,
) -> Model:
    """Go on from the run's last checkpoint, and return the best model."""
    chosen = Settings.from_values(settings)
    training.to_the_end(training.resume(Path(run), chosen, notify=notify), on_event)
    return load(run, chosen.machine.device or "auto")


def load(
    model: Name, device: str = "auto", *, quantize: str | None = None, notify: Notify = ignore
) -> Model:
    """A run folder, a Hugging Face folder or a hub name."""
    return load_for_inference(str(model), device_for(device, quantize), quantize, notify)


def generate(
    model: Model, prompt: Input = "", *, notify: Notify = ignore, **settings: Any
) -> Completion:
    """What `tfm generate` does with this model: continue, answer, translate or fill in `prompt`.

    `settings` are its flags, such as `max_tokens=50`, `temperature=0`, `beam=4` or `chat=True`.
    """
    first, *others = generate_many(model, [prompt], notify=notify, **settings)
    return dataclasses.replace(first, alternatives=tuple(others)) if others else first


def generate_many(
    model: Model, prompts: Iterable[Input], *, notify: Notify = ignore, **settings: Any
) -> list[Completion]:
    """`generate` in batches, which is faster. Gives each prompt's samples, in order."""
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise UsageError("generate_many takes a list of prompts. For one, call generate.")
    groups = from_values(settings, Sampling, Search, Framing, Batch, Machine)
    sampling, search, framing, batch, machine = groups
    with running_on(machine):
        generator = Generator(_loaded(model), sampling, search, framing, notify)
        results = list(generator.run(list(prompts), batch.batch_size))
    return [found for found in results if found is not NOTHING or not sampling.new_only]


def fill_blanks(model: Model, text: str, top: int = 5, notify: Notify = ignore) -> Filled:
    """The `top` likeliest tokens for each [MASK] in `text`."""
    return generation.fill_blanks(_loaded(model), text, top, notify)


def attention(
    model: Model,
    text: str,
    *,
    heads: Iterable[str | tuple[int, int]] | None = None,
    kind: Kind | None = None,
    target: str | None = None,
    pair: str | None = None,
    chat: bool = False,
) -> AttentionRecord:
    """The raw attention weights on a text: `.weights[layer, head]`, `.queries` and `.keys`."""
    return record_attention(
        _loaded(model), text, heads=heads, kind=kind, target=target, pair=pair, chat=chat
    )


def architecture(model: Model) -> Architecture:
    """The model's parts, with their shapes and parameter counts. It draws itself in Jupyter."""
    return describe_architecture(_loaded(model).name, model.config)


def explain_attention(
    model: Model,
    text: explaining.TextOrChat | None = None,
    *,
    notify: Notify = ignore,
    **settings: Any,
) -> AttentionExplanation:
    """Any view of `tfm explain-attention`. It draws itself in Jupyter; `.data` holds the numbers.

    `settings` are the command's flags, such as `view="steps"`, `head="5.5"` or `token="it"`.
    """
    focus, subject, experiment = from_values(settings, Focus, Subject, Experiment)
    return explaining.explain_attention(_loaded(model), text, focus, subject, experiment, notify)


def explain_prediction(
    model: Model,
    text: str | None = None,
    *,
    notify: Notify = ignore,
    progress: Progress = unwatched,
    **settings: Any,
) -> Prediction:
    """Why the model predicts what it does: `.next`, `.lens`, `.attribution`, `.patching`, ….

    `settings` are the flags of `tfm explain-prediction`, such as `view="lens"`, `answer="Mary"` or
    `compare="…"`. `input` may also be a list of dicts.
    """
    records = settings.pop("input", None)
    question, reading, filters = from_values(settings, Question, Reading, Filters)
    request = make_request(text, question, reading, filters, records, notify)
    return explanation.explain_prediction(_loaded(model), request, notify, progress)


def hook_points(model: Model) -> list[str]:
    """The names that `run_with_hooks` takes, in the order of the forward pass."""
    return hooked.hook_points(_loaded(model).config)


def run_with_hooks(
    model: Model,
    text: str,
    hooks: Hooks | None = None,
    *,
    record: str | Iterable[str] = (),
    notify: Notify = ignore,
    **settings: Any,
) -> HookedPass:
    """One forward pass. Each hook gets a value and may return another; `record` keeps values.

    `settings` say how the text is read: `start_token`, `chat`, `system`, `target` and `pair`.
    """
    (reading,) = from_values(settings, Reading)
    names = [record] if isinstance(record, str) else record
    return hooked.run_hooked(_loaded(model), text, reading, hooks or {}, names, notify)


def _loaded(model: Model) -> Model:
    if not isinstance(model, Model):
        raise UsageError(f"{repr(model)[:80]} is not a model. Open it first, with load.")
    return model


def snapshots(run: Name) -> list[int]:
    """The steps that a run kept. `load(f"{run}@{step}")` opens one."""
    return summarise(str(run)).snapshots


def samples(
    run: Name, prompt: str = "", *, device: str = "auto", notify: Notify = ignore, **settings: Any
) -> Samples:
    """What each snapshot makes of `prompt`: `.steps` and `.texts`. It draws itself in Jupyter.

    `settings` say how tokens are chosen, such as `max_tokens=80`, `temperature=0` or `seed=1`.
    """
    (sampling,) = from_values(settings, Sampling)
    return sample_snapshots(str(run), prompt, sampling, device, notify)
