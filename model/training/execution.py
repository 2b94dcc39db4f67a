"""Fitting a recipe to the machine at hand: precision, memory and the compiler."""

import dataclasses
import math
import os
from typing import cast

import torch

from tfm.model.config import ModelConfig
from tfm.model.device import Precision, choose_precision, free_memory
from tfm.model.shapes import count_parameters
from tfm.model.training.budget import bytes_per_token, fixed_bytes
from tfm.model.training.distributed import Team
from tfm.model.training.recipe import Execution, Recipe
from tfm.model.training.settings import Settings
from tfm.model.training.speed import why_not_compile
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify

# Compiling takes about a minute, which a GPU wins back over some ten minutes.
COMPILE_FROM_SECONDS = 600
COMPILE_FROM_STEPS = 10_000


def precision_for(settings: Settings, team: Team) -> Precision:
    return cast(Precision, settings.machine.precision or choose_precision(team.device))


def plan_execution(
    config: ModelConfig, recipe: Recipe, settings: Settings, team: Team, notify: Notify
) -> Execution:
    """Raises if the model cannot fit, before anything of its size is allocated."""
    machine = settings.machine
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if team.device.type == "cpu" else 1
    free = 0.85 * free_memory(team.device) / sharing
    fixed = fixed_bytes(config, bool(recipe.lora))
    fsdp = team.size > 1 and (fixed > free / 2 if machine.fsdp is None else machine.fsdp)
    if machine.fsdp and not fsdp:
        notify("--fsdp has no effect on one process. Start several with torchrun.")
    room = free - fixed / (team.size if fsdp else 1)
    row = 128 if recipe.task == "pairs" else recipe.window
    recomputing = machine.checkpoint_activations
    if recomputing is None:
        recomputing = row * bytes_per_token(config, row, False) > room
    per_token = bytes_per_token(config, row, recomputing)
    if row * per_token > room:
        raise TfmError(_too_large(config, recipe, free - room + row * per_token, free))
    needed = math.ceil(recipe.batch_tokens / team.size / (room // (row * per_token) * row))
    accumulate = max(needed, settings.learning.accumulate or 1)
    if accumulate > (settings.learning.accumulate or 1):
        notify(f"Each step is split into {accumulate:,} passes, to fit in the free memory.")
    return Execution(
        device=str(team.device),
        precision=precision_for(settings, team),
        threads=torch.get_num_threads(),
        ranks=team.size,
        accumulate=accumulate,
        compile=_should_compile(recipe, machine.compile, team, notify),
        checkpoint_activations=recomputing,
        fsdp=fsdp,
    )


def agreed(how: Execution, team: Team) -> Execution:
    """Ranks see different free memory, yet must all split a step in the same way."""
    accumulate, recomputing, fsdp = team.highest(
        how.accumulate, how.checkpoint_activations, how.fsdp
    )
    return dataclasses.replace(
        how, accumulate=int(accumulate), checkpoint_activations=bool(recomputing), fsdp=bool(fsdp)
    )


def _should_compile(recipe: Recipe, asked: bool | None, team: Team, notify: Notify) -> bool:
    long = (recipe.seconds or 0) >= COMPILE_FROM_SECONDS or (
        recipe.steps or 0
    ) >= COMPILE_FROM_STEPS
    # Batches of pairs change shape at every step, which would keep the compiler busy.
    repays = team.device.type == "cuda" and long and recipe.task != "pairs"
    if not (repays if asked is None else asked):
        return False
    if problem := why_not_compile(team.device):
        notify(f"torch.compile does not work here, so training goes on without it. ({problem})")
    return problem is None


def _too_large(config: ModelConfig, recipe: Recipe, needed: float, free: float) -> str:
    problem = (
        f"Training {count_parameters(config):,} parameters takes about {needed / 1e9:,.1f} GB of "
        f"memory, and {free / 1e9:,.1f} GB are free."
    )
    if recipe.start_from is not None:
        helps = not recipe.lora and fixed_bytes(config, True) < 0.8 * free
        return f"{problem} {'Add --lora 8' if helps else 'Choose a smaller model or --context'}."
    layers, context = min(config.layers, 12), min(config.context, 1024)
    for width in (2048, 1024, 512, 256, 128, 64):
        small = ModelConfig(config.vocab_size, context, width, layers, width // 64)
        cost = fixed_bytes(small, False) + context * bytes_per_token(small, context, False)
        if width <= max(64, config.width) and 2.5 * cost < free:
            return f"{problem} This fits: --width {width} --layers {layers} --context {context}"
    return f"{problem} Close other programs, or lower --vocab-size."
