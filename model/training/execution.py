"""Fitting a recipe to the machine at hand: threads, precision, memory and the compiler."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import os
import sys
import time
from collections.abc import Iterator
from typing import cast

import torch
from torch import nn

from tfm.model.config import ModelConfig
from tfm.model.device import (
    Precision,
    choose_precision,
    free_host_memory,
    free_memory,
    torch_dtype,
    training_state,
    usable_cores,
)
from tfm.model.kernels.matmul import mm
from tfm.model.kernels.switch import kernels_enabled
from tfm.model.shapes import count_parameters
from tfm.model.storage.record import Execution, Recipe
from tfm.model.training.distributed import ProcessGroup
from tfm.model.training.scaling import bytes_per_token, fixed_bytes, operations_per_token
from tfm.model.training.settings import Settings
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify

# Compiling takes about a minute, which a GPU wins back over some ten minutes.
COMPILE_FROM_SECONDS = 600
COMPILE_FROM_STEPS = 10_000
# The CPU's compiled kernels take some seconds to compile once, and then half a second to load.
KERNELS_FROM_SECONDS = 15
_LAPTOP_SPEED = 1e11  # operations a second in training, roughly
_USABLE = 0.85  # of the free memory; the rest is a margin for the estimates' error
_TYPICAL_PAIR = 128  # tokens on both sides together, generously


@contextlib.contextmanager
def torch_set_up(threads: int | None, device: torch.device) -> Iterator[None]:
    """Set torch up for training, and afterwards put back what a calling program had chosen."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads or usable_cores())
        stack.enter_context(training_state(device))
        _keep_freed_memory()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield


def precision_for(settings: Settings, group: ProcessGroup) -> Precision:
    return cast(Precision, settings.machine.precision or choose_precision(group.device))


def plan_execution(
    config: ModelConfig, recipe: Recipe, settings: Settings, group: ProcessGroup, notify: Notify
) -> Execution:
    """Raises if the model cannot fit, before anything of its size is allocated."""
    machine = settings.machine
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # they share the main memory
    free = _USABLE * free_memory(group.device) / (local_ranks if group.device.type == "cpu" else 1)
    if group.device.type == "cuda":
        _check_main_memory(config, recipe, local_ranks)
    fixed = fixed_bytes(config, bool(recipe.lora))
    fsdp = group.size > 1 and (fixed > free / 2 if machine.fsdp is None else machine.fsdp)
    if machine.fsdp and not fsdp:
        notify("--fsdp has no effect on one process. Start several with torchrun.")
    room = free - fixed / (group.size if fsdp else 1)  # the bytes that are left for activations
    window = _TYPICAL_PAIR if config.encoder_layers else recipe.window
    recomputing = machine.checkpoint_activations
    if recomputing is None:
        recomputing = window * bytes_per_token(config, window, recomputing=False) > room
    row_bytes = window * bytes_per_token(config, window, recomputing)
    if row_bytes > room:
        raise TfmError(_too_large(config, recipe, free - room + row_bytes, free))
    tokens_that_fit = room // row_bytes * window
    needed = math.ceil(recipe.batch_tokens / group.size / tokens_that_fit)
    accumulate = max(needed, settings.learning.accumulate or 1)
    if accumulate > (settings.learning.accumulate or 1):
        notify(f"Each step is split into {accumulate:,} passes, to fit in the free memory.")
    return Execution(
        device=str(group.device),
        precision=precision_for(settings, group),
        threads=torch.get_num_threads(),
        ranks=group.size,
        accumulate=accumulate,
        compile=_should_compile(config, recipe, machine.compile, group, notify),
        checkpoint_activations=recomputing,
        fsdp=fsdp,
        kernels=kernels_enabled(),
    )


def agreed(execution: Execution, group: ProcessGroup) -> Execution:
    """Ranks see different free memory, yet must all split a step in the same way."""
    accumulate, recomputing, fsdp = group.max(
        execution.accumulate, execution.checkpoint_activations, execution.fsdp
    )
    return dataclasses.replace(
        execution,
        accumulate=int(accumulate),
        checkpoint_activations=bool(recomputing),
        fsdp=bool(fsdp),
    )


def matmul_speed(device: torch.device, precision: Precision, seconds: float = 0.03) -> float:
    """Operations a second in large matrix products: the best of a few tries."""
    size = 512 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=torch_dtype(precision))
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < seconds:
        started = time.perf_counter()
        mm(matrix, matrix)[0, 0].item()  # reading a number waits for a GPU to finish
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def repays_compiled_kernels(config: ModelConfig, recipe: Recipe) -> bool:
    """It follows from the recipe alone, so a resumed run rounds its numbers as it did before."""
    if recipe.seconds is not None:
        return recipe.seconds >= KERNELS_FROM_SECONDS
    operations = operations_per_token(config, recipe.window) * recipe.batch_tokens
    return operations * recipe.expected_steps >= KERNELS_FROM_SECONDS * _LAPTOP_SPEED


def wrap_blocks(blocks: list[nn.Module], execution: Execution) -> None:
    """Recompute or compile each block, if asked. The weights keep their names either way."""
    for block in blocks:
        if execution.checkpoint_activations:
            from torch.utils.checkpoint import checkpoint

            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        if execution.compile:
            block.compile()


def _check_main_memory(config: ModelConfig, recipe: Recipe, ranks: int) -> None:
    """A GPU's memory is not all that counts: each rank copies the whole state out to save it."""
    # The weights, the optimizer's two states, and perhaps the average.
    copies = 2 if recipe.lora else 4 if recipe.average else 3
    needed, free = 4 * copies * count_parameters(config) * ranks, free_host_memory()
    if needed > free:
        raise TfmError(
            f"Saving {count_parameters(config):,} parameters takes about {needed / 1e9:,.1f} GB of "
            f"main memory beside the GPU's, and {free / 1e9:,.1f} GB are free. Close other "
            "programs, or choose a smaller model."
        )


def _should_compile(
    config: ModelConfig, recipe: Recipe, asked: bool | None, group: ProcessGroup, notify: Notify
) -> bool:
    seconds, steps = recipe.seconds or 0, recipe.steps or 0
    long = seconds >= COMPILE_FROM_SECONDS or steps >= COMPILE_FROM_STEPS
    # Batches of anything but running text change shape, which would keep the compiler busy.
    repays = group.device.type == "cuda" and long and not (config.encoder_layers or recipe.padded)
    if not (repays if asked is None else asked):
        return False
    if problem := _why_not_compile(group.device):
        notify(f"torch.compile does not work here, so training goes on without it. ({problem})")
    return problem is None


def _why_not_compile(device: torch.device) -> str | None:
    """The first line of torch.compile's complaint about this machine, if it has one."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # it has many ways to fail, and each means the same to us
        return str(error).strip().partition("\n")[0][:200]
    return None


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
        if width <= max(64, config.width) and 2.5 * cost < free:  # with room for a larger batch
            return f"{problem} This fits: --width {width} --layers {layers} --context {context}"
    return f"{problem} Close other programs, or lower --vocab-size."


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and faulting them in again each step is slow."""
    if sys.platform == "linux":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        with contextlib.suppress(AttributeError, OSError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(trim_threshold, 2**30)
            mallopt(top_pad, 2**24)
            mallopt(mmap_threshold, 2**28)
