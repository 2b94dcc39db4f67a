"""tfm for programs. This module and what it returns are the public API; see docs/api.md.

It stands above every other module, beside the commands, and nothing imports it. So it may use the
views of tfm.cli, which it imports when a program first asks for an explanation or a picture.

>>> from tfm.model.api import attention, generate, load, train
>>> model = train("book.txt", "book", time="30s")                    # doctest: +SKIP
>>> generate(model, "Once upon a time", max_tokens=50).text          # doctest: +SKIP
>>> attention(model, "The dog bit the man.").weights[1, 0]           # doctest: +SKIP
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeVar

from tfm.model.evaluation.scores import Scores
from tfm.model.evaluation.settings import PairFiles, Scoring
from tfm.model.exercises.using import using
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
    Steering,
    device_for,
    from_values,
)
from tfm.model.inference.steering import Steered
from tfm.model.inspection import architecture as architectures
from tfm.model.inspection import explanation, history, hooked
from tfm.model.inspection.attention import record as attention_record
from tfm.model.inspection.heads import Kind
from tfm.model.inspection.hooked import HookedPass
from tfm.model.inspection.settings import (
    AttentionSettings,
    PredictionSettings,
    TextOrChat,
    TextSettings,
)
from tfm.model.inspection.view import Progress, ViewInput, no_progress
from tfm.model.objectives.support import evaluate as evaluation
from tfm.model.storage.run import Model
from tfm.model.storage.summary import summarise
from tfm.model.training import train as training
from tfm.model.training.events import Event
from tfm.model.training.experiments import results, running
from tfm.model.training.experiments.design import checked_vary
from tfm.model.training.settings import Settings
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.settings import ReadSettings

__all__ = [
    "Architecture",
    "AttentionExplanation",
    "AttentionRecord",
    "Classified",
    "Completion",
    "Experiment",
    "Filled",
    "HookedPass",
    "Model",
    "Prediction",
    "Samples",
    "Scores",
    "Steered",
    "Tagged",
    "TfmError",
    "UsageError",
    "architecture",
    "attention",
    "evaluate",
    "experiment",
    "explain_attention",
    "explain_prediction",
    "fill_blanks",
    "generate",
    "generate_many",
    "hook_points",
    "load",
    "load_experiment",
    "resume",
    "resume_experiment",
    "run_with_hooks",
    "samples",
    "snapshots",
    "train",
    "using",
]

Name = str | PathLike[str]
T = TypeVar("T")


class Drawable:
    """A result that draws itself in Jupyter, and saves itself as `-o` would."""

    def save(
        self, path: Name, *, theme: Literal["dark", "light"] = "dark", force: bool = False
    ) -> list[Path]:
        """Returns the files written: a view may take several slides."""
        from tfm.cli.output.notebook import save

        return save(self, Path(path), theme, force)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        from tfm.cli.output.notebook import mime_bundle

        return mime_bundle(self)


class Architecture(architectures.Architecture, Drawable): ...


class AttentionExplanation(explanation.AttentionExplanation, Drawable): ...


class AttentionRecord(attention_record.AttentionRecord, Drawable): ...


class Prediction(explanation.Prediction, Drawable): ...


class Samples(history.Samples, Drawable): ...


class Experiment(results.Results, Drawable): ...


def _as(drawable: type[T], result: Any) -> T:
    return drawable(**{x.name: getattr(result, x.name) for x in dataclasses.fields(result)})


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
    chosen = Settings.from_values(settings)
    events = training.train(_paths(files), Path(output), chosen, force=force, notify=notify)
    training.to_the_end(events, on_event)
    return _load_trained(output, chosen)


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
    return _load_trained(run, chosen)


def _load_trained(run: Name, settings: Settings) -> Model:
    with using(settings.machine.with_code):
        return load(run, settings.machine.device or "auto")


def _paths(files: Name | Iterable[Name]) -> list[Path]:
    return [Path(files)] if isinstance(files, str | PathLike) else [Path(file) for file in files]


def experiment(
    files: Name | Iterable[Name],
    output: Name,
    vary: Mapping[str, Sequence[Any]],
    *,
    seeds: int | None = None,
    jobs: int | None = None,
    force: bool = False,
    on_event: Callable[[running.Event], None] | None = None,
    notify: Notify = ignore,
    **settings: Any,
) -> Experiment:
    """`tfm train --vary`, with `vary` such as `{"heads": [1, 2, 4]}`."""
    chosen, varied = Settings.from_values(settings), checked_vary(vary.items())
    events = running.start(
        _paths(files), Path(output), chosen, varied, seeds, jobs=jobs, force=force, notify=notify
    )
    return _as(Experiment, running.to_the_end(events, on_event))


def resume_experiment(
    folder: Name,
    vary: Mapping[str, Sequence[Any]] | None = None,
    *,
    jobs: int | None = None,
    on_event: Callable[[running.Event], None] | None = None,
    notify: Notify = ignore,
    **settings: Any,
) -> Experiment:
    """Train the runs that have not ended. `vary` is needed again only if it named code."""
    chosen, varied = Settings.from_values(settings), checked_vary((vary or {}).items())
    events = running.resume(Path(folder), chosen, varied, jobs=jobs, notify=notify)
    return _as(Experiment, running.to_the_end(events, on_event))


def load_experiment(folder: Name) -> Experiment:
    """An experiment's `.conditions`, each with its `.values`, `.mean` and `.verdict`."""
    return _as(Experiment, results.read_results(Path(folder)))


def load(
    model: Name, device: str = "auto", *, quantize: str | None = None, notify: Notify = ignore
) -> Model:
    """A run folder, a Hugging Face folder or a hub name."""
    return load_for_inference(str(model), device_for(device, quantize), quantize, notify)


def evaluate(
    model: Model, files: Name | Iterable[Name] = (), *, notify: Notify = ignore, **settings: Any
) -> Scores:
    """What `tfm evaluate` measures, as in `scores["bits_per_byte"]`. `.data` is its JSON."""
    for name in settings.keys() & {"source", "target", "pairs"}:
        settings[name] = None if settings[name] is None else Path(settings[name])
    pairs, scoring, reading, machine = from_values(
        settings, PairFiles, Scoring, ReadSettings, Machine
    )
    with running_on(machine):
        return evaluation.evaluate(_loaded(model), _paths(files), pairs, scoring, reading, notify)


def generate(
    model: Model,
    prompt: Input = "",
    *,
    hooks: Hooks | None = None,
    notify: Notify = ignore,
    **settings: Any,
) -> Completion:
    """What `tfm generate` does with this model: continue, answer, translate or fill in `prompt`.

    `settings` are its flags, such as `max_tokens=50`, `temperature=0`, `beam=4` or `chat=True`.
    `hooks` are called in every forward pass, as in `run_with_hooks`.
    """
    first, *others = generate_many(model, [prompt], hooks=hooks, notify=notify, **settings)
    return dataclasses.replace(first, alternatives=tuple(others)) if others else first


def generate_many(
    model: Model,
    prompts: Iterable[Input],
    *,
    hooks: Hooks | None = None,
    notify: Notify = ignore,
    **settings: Any,
) -> list[Completion]:
    """`generate` in batches, which is faster. Gives each prompt's samples, in order."""
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise UsageError("generate_many takes a list of prompts. For one, call generate.")
    groups = from_values(settings, Sampling, Search, Framing, Steering, Batch, Machine)
    sampling, search, framing, steering, batch, machine = groups
    with running_on(machine):
        generator = Generator(
            _loaded(model), sampling, search, framing, notify, steering=steering, hooks=hooks
        )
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
    given = ViewInput(_loaded(model), text, TextSettings(pair=pair, chat=chat, target=target))
    names: Any = heads if heads is None or isinstance(heads, str) else list(heads)
    asked = AttentionSettings(head=names, kind=kind)
    record = attention_record.raw_weights(given, asked.kind_in(model.config), asked.heads)
    return _as(AttentionRecord, record)


def architecture(model: Model) -> Architecture:
    """The model's parts, with their shapes and parameter counts. It draws itself in Jupyter."""
    return _as(Architecture, architectures.describe_architecture(_loaded(model).name, model.config))


def explain_attention(
    model: Model,
    text: TextOrChat | None = None,
    *,
    notify: Notify = ignore,
    **settings: Any,
) -> AttentionExplanation:
    """Any view of `tfm explain-attention`. It draws itself in Jupyter; `.data` holds the numbers.

    `settings` are the command's flags, such as `view="steps"`, `head="5.5"` or `token="it"`.
    """
    from tfm.cli.views.table import ATTENTION_VIEWS

    asked, text_settings = from_values(settings, AttentionSettings, TextSettings)
    given = ViewInput(_loaded(model), text, text_settings, seed=asked.seed, notify=notify)
    found = explanation.explain_attention(given, asked, ATTENTION_VIEWS)
    return _as(AttentionExplanation, found)


def explain_prediction(
    model: Model,
    text: str | None = None,
    *,
    notify: Notify = ignore,
    progress: Progress = no_progress,
    **settings: Any,
) -> Prediction:
    """Why the model predicts what it does: `.next`, `.lens`, `.attribution`, `.patching`, ….

    `settings` are the flags of `tfm explain-prediction`, such as `view="lens"`, `answer="Mary"` or
    `compare="…"`. `input` may also be a list of dicts.
    """
    from tfm.cli.views.table import PREDICTION_VIEWS

    if (records := settings.get("input")) is not None:
        settings["input"] = str(records) if isinstance(records, str | PathLike) else "(a list)"
    asked, text_settings = from_values(settings, PredictionSettings, TextSettings)
    rows, asked = explanation.read_prompts(text, records, asked, PREDICTION_VIEWS, notify)
    given = ViewInput(_loaded(model), text, text_settings, rows, asked.seed, notify, progress)
    return _as(Prediction, explanation.explain_prediction(given, asked, PREDICTION_VIEWS))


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
    (text_settings,) = from_values(settings, TextSettings)
    given = ViewInput(_loaded(model), text, text_settings, notify=notify)
    return hooked.run_hooked(given, hooks or {}, [record] if isinstance(record, str) else record)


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
    return _as(Samples, history.sample_snapshots(str(run), prompt, sampling, device, notify))
