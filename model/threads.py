"""Leaves other programs the cores that they are using.

torch's threads wait for each other after every operation. When one of them must share its core
with another program, they all stand still each time that it is paused, and two threads do a third
of the work of one. It is better to run fewer threads until the core is free again.
"""

import contextlib
import contextvars
import time
from collections.abc import Iterator

import psutil
import torch

INTERVAL = 0.2  # seconds between looks; the system counts time in hundredths, so less is noisy

_watch: contextvars.ContextVar["_Watch | None"] = contextvars.ContextVar("watch", default=None)


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    """Inside the block, `adapt_threads` may use fewer threads than torch has now."""
    most, before = torch.get_num_threads(), _watch.get()
    _watch.set(_Watch(most) if most > 1 else None)
    try:
        yield
    finally:
        _watch.set(before)
        if torch.get_num_threads() != most:
            torch.set_num_threads(most)


def adapt_threads() -> None:
    """Call this between steps. It changes results only by rounding."""
    watch = _watch.get()
    if watch and time.monotonic() - watch.since >= INTERVAL:
        threads = watch.free_cores()
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)


class _Watch:
    def __init__(self, most: int) -> None:
        self.most = most
        self.cpus = _own_cpus()
        self.since, self.others = time.monotonic(), _others_seconds(self.cpus)

    def free_cores(self) -> int:
        """The cores that other programs have left alone since the last look."""
        since, others = self.since, self.others
        self.since, self.others = time.monotonic(), _others_seconds(self.cpus)
        taken = (self.others - others) / (self.since - since)
        # A program that competes with our threads gets only half a core, or two thirds.
        return max(1, min(self.most, int(len(self.cpus) - taken + 0.35)))


def _own_cpus() -> list[int]:
    everything = list(range(psutil.cpu_count() or 1))
    return getattr(psutil.Process(), "cpu_affinity", lambda: everything)()  # macOS has no affinity


def _others_seconds(cpus: list[int]) -> float:
    """The time that these CPUs have spent on other programs, but for those of low priority."""
    spent = [t.user + t.system for n, t in enumerate(psutil.cpu_times(percpu=True)) if n in cpus]
    return sum(spent) - time.process_time()
