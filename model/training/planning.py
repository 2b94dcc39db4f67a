"""A new run: prepare the data, choose the model and the recipe, and write them to the folder."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from tfm.model.config import ModelConfig
from tfm.model.storage import layout
from tfm.model.storage.loading import load_model
from tfm.model.storage.locate import load_tokenizer
from tfm.model.storage.run import Model
from tfm.model.training.budget import DEFAULT_SECONDS, Budget
from tfm.model.training.data.prepare import Preparation
from tfm.model.training.distributed import Team
from tfm.model.training.execution import plan_execution, precision_for
from tfm.model.training.folder import staging
from tfm.model.training.recipe import choose_recipe
from tfm.model.training.record import Record
from tfm.model.training.settings import Settings, parse_duration
from tfm.model.training.sizing import ARCHITECTURES, Material, Task, choose_model
from tfm.model.training.speed import matmul_speed
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify
from tfm.tokenizer.tokenizer import Tokenizer

_TASKS = {architecture: task for task, architecture in ARCHITECTURES.items()}


def plan_run(
    files: Sequence[Path],
    folder: Path,
    settings: Settings,
    team: Team,
    started: float,
    notify: Notify,
) -> Model | None:
    """Returns the model to be fine-tuned, if there is one, so that it is not loaded twice."""
    origin = settings.run.start_from
    base = load_model(origin, "cpu", notify) if origin else None
    task = _task(files, settings, base)
    tokenizer = base.tokenizer if base else _given_tokenizer(settings, task, notify)
    budget = _budget(settings, team, started)
    with staging(folder) as stage:
        preparation = Preparation(stage, task, settings, budget, tokenizer, notify)
        context = settings.model.context or (base.config.context if base else None)
        tokenizer, material, data = preparation.text(files) if files else preparation.pairs(context)
        if settings.data.valid in files:
            notify(f"{settings.data.valid} is also trained on, so its validation figure flatters.")
        budget = dataclasses.replace(budget, spent=time.monotonic() - started)
        config = _tuned(base, settings) if base else choose_model(material, budget, settings)
        recipe = choose_recipe(material, config, budget, settings)
        _mention_shrinking(material, recipe.window, settings, notify)
        how = plan_execution(config, recipe, settings, team, lambda message: None)
        record = Record(recipe, how, data, settings.values())
        template = base.chat_template if base else None
        layout.write_description(stage, config, tokenizer, template, record.to_dict())
    return base


def _task(files: Sequence[Path], settings: Settings, base: Model | None) -> Task:
    asked: Task = "masked" if settings.run.objective == "masked" else "causal"
    asked = asked if files else "pairs"
    if base is None:
        return asked
    task = _TASKS[base.config.architecture]
    if task != asked and ("pairs" in (task, asked) or settings.run.objective):
        needs = "pairs" if task == "pairs" else f"text, with --objective {task}"
        raise UsageError(f"{base.name} is a {base.config.architecture} model. Train it on {needs}.")
    return task


def _given_tokenizer(settings: Settings, task: Task, notify: Notify) -> Tokenizer | None:
    name = settings.data.tokenizer
    if name is None:
        return None
    tokenizer = load_tokenizer(name, notify)
    specials = tokenizer.specials
    if task == "masked" and specials.mask is None:
        raise TfmError(f"{name} has no [MASK] token. Leave out --tokenizer to train one that has.")
    if task == "pairs" and None in (specials.bos, specials.eos):
        raise TfmError(f"{name} has no end-of-text token. Leave out --tokenizer to train one.")
    return tokenizer


def _budget(settings: Settings, team: Team, started: float) -> Budget:
    run = settings.run
    timed = run.steps is None
    return Budget(
        seconds=(parse_duration(run.time) if run.time else DEFAULT_SECONDS) if timed else None,
        steps=run.steps,
        device=team.device.type,
        speed=matmul_speed(team.device, precision_for(settings, team)) if timed else 0.0,
        threads=torch.get_num_threads(),
        ranks=team.size,
        spent=time.monotonic() - started,
        fixed_batch=settings.learning.batch_tokens,
    )


def _tuned(base: Model, settings: Settings) -> ModelConfig:
    if (settings.model.context or 0) > base.config.context:
        raise UsageError(f"{base.name} has a context of {base.config.context:,}. Lower --context.")
    return dataclasses.replace(base.config, dropout=settings.model.dropout or 0.0)


def _mention_shrinking(material: Material, window: int, settings: Settings, notify: Notify) -> None:
    usual = 0 if settings.run.start_from and window < material.tokens - 1 else 128
    if material.task != "pairs" and window < (settings.model.context or usual):
        notify(
            f"The training text has only {material.tokens - 1:,} tokens, "
            f"so it is read in shorter windows of {window:,}."
        )
