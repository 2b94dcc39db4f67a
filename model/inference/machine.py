"""How a model is run, as opposed to what it writes: its threads and its kernels."""

import contextlib
from collections.abc import Iterator

import torch

from tfm.model.device import usable_cores
from tfm.model.inference.settings import Machine
from tfm.model.kernels.switch import no_kernels
from tfm.model.threads import sharing_cores


@contextlib.contextmanager
def running_on(machine: Machine) -> Iterator[None]:
    """Apply --threads and --no-kernels, and afterwards put back what the caller had."""
    before = torch.get_num_threads()
    torch.set_num_threads(machine.threads or min(before, usable_cores()))
    try:
        with (
            contextlib.nullcontext() if machine.kernels else no_kernels(),
            contextlib.nullcontext() if machine.threads else sharing_cores(),
        ):
            yield
    finally:
        torch.set_num_threads(before)
