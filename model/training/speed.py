"""Switches that change how fast training runs, but not what it computes."""

import contextlib
import ctypes
import functools
import os
import sys
import time
from collections.abc import Iterator

import psutil
import torch
from torch import nn

from tfm.model.device import Precision, torch_dtype
from tfm.model.training.recipe import Execution


@contextlib.contextmanager
def tuned_process(threads: int | None) -> Iterator[None]:
    """Set torch up for training, and put back what a calling program had chosen."""
    before = torch.get_num_threads(), torch.backends.cuda.matmul.fp32_precision
    torch.set_num_threads(threads or _default_threads())
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    _keep_freed_memory()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(before[0])
        torch.backends.cuda.matmul.fp32_precision = before[1]


def _default_threads() -> int:
    """torch's own count, but no more than this process is allowed to run on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return min(torch.get_num_threads(), allowed or psutil.cpu_count() or 1)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and faulting them in again each step is slow."""
    if sys.platform == "linux":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        with contextlib.suppress(AttributeError, OSError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(trim_threshold, 2**30)
            mallopt(top_pad, 2**24)
            mallopt(mmap_threshold, 2**28)


def matmul_speed(device: torch.device, precision: Precision, seconds: float = 0.03) -> float:
    """Operations a second in large matrix products: the best of a few tries."""
    size = 512 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=torch_dtype(precision))
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < seconds:
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # reading a number waits for a GPU to finish
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def why_not_compile(device: torch.device) -> str | None:
    """The first line of torch.compile's complaint about this machine, if it has one."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # it has many ways to fail, and each means the same to us
        return str(error).strip().partition("\n")[0][:200]
    return None


def adapt_blocks(blocks: list[nn.Module], how: Execution) -> None:
    """Both changes leave the weights' names alone, so checkpoints stay plain."""
    for block in blocks:
        if how.checkpoint_activations:
            from torch.utils.checkpoint import checkpoint

            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        if how.compile:
            block.compile()
