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

from tfm.model.inference import generate as generation
from tfm.model.inference import translation
from tfm.model.inference.blanks import Filled, fill_blanks
from tfm.model.inference.completion import Completion
from tfm.model.inference.search import search_many
from tfm.model.inference.settings import Sampling, Search
from tfm.model.inspection.heads import Kind
from tfm.model.inspection.record import AttentionRecord, record_attention
from tfm.model.storage.loading import load_model
from tfm.model.storage.run import Model
from tfm.model.training import train as training
from tfm.model.training.events import Event
from tfm.model.training.settings import Settings
from tfm.tokenizer.common.errors import TfmError, UsageError, did_you_mean
from tfm.tokenizer.common.notices import Notify, ignore

__all__ = [
    "AttentionRecord",
    "Completion",
    "Filled",
    "Model",
    "TfmError",
    "UsageError",
    "attention",
    "fill_blanks",
    "generate",
    "load",
    "resume",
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


def load(model: Name, device: str = "auto") -> Model:
    """A run folder, a Hugging Face folder or a hub name."""
    return load_model(str(model), device)


def generate(model: Model, prompt: str = "", **settings: Any) -> Completion:
    """Continue `prompt` or, with an encoder-decoder, translate it.

    `settings` are flags of `tfm generate`, such as `max_tokens=50`, `temperature=0` or `beam=4`.
    """
    known = {
        kind: {field.name for field in dataclasses.fields(kind)} for kind in (Sampling, Search)
    }
    names = (known[Sampling] | known[Search]) - {"samples"}
    for name in settings.keys() - names:
        raise UsageError(f"Unknown setting '{name}'. {did_you_mean(name, names)}")
    sampling = Sampling(**{name: settings[name] for name in known[Sampling] & settings.keys()})
    search = Search(**{name: settings[name] for name in known[Search] & settings.keys()})
    if model.config.architecture == "encoder-decoder":
        searching = None if sampling.asks_for_chance else search
        return translation.translate_with(model, [prompt], searching, sampling)[0]
    if search.is_wanted:
        return next(search_many(model, [prompt], search, sampling))
    return generation.generate(model, prompt, sampling)


def attention(
    model: Model,
    text: str,
    *,
    heads: Iterable[str | tuple[int, int]] | None = None,
    kind: Kind | None = None,
    target: str | None = None,
) -> AttentionRecord:
    """The raw attention weights on a text: `.weights[layer, head]`, `.queries` and `.keys`."""
    return record_attention(model, text, heads=heads, kind=kind, target=target)
