"""Calls compiled kernels on torch's threads, and says when one has to be compiled first."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numba
import torch
from numba.core import event

from tfm.model.kernels.compiled.caching import uncached
from tfm.model.kernels.compiled.simd import cpu_features, has_float16
from tfm.tokenizer.common.notices import Notify

# OpenMP first, so that numba and torch share one pool of threads. Two pools would fight for cores.
# On a Mac, numba would load a second OpenMP beside torch's, and the two crash each other.
_POOLS = ["workqueue", "tbb", "omp"] if sys.platform == "darwin" else ["omp", "tbb", "workqueue"]
vars(numba.config)["THREADING_LAYER_PRIORITY"] = _POOLS
_lock = threading.Lock()  # numba's workqueue, its pool on a Mac, aborts if two threads enter it


@contextlib.contextmanager
def threads() -> Iterator[int]:
    """Call kernels inside this. It gives the number of threads that they will have."""
    wanted = torch.get_num_threads()
    count = min(wanted, vars(numba.config)["NUMBA_NUM_THREADS"])
    with _lock:
        numba.set_num_threads(count)
        if torch.get_num_threads() != wanted:  # starting numba's pool resets OpenMP to all cores
            torch.set_num_threads(wanted)
        yield count


def reads_float16() -> bool:
    return has_float16(cpu_features())


def announcing(notify: Notify) -> contextlib.AbstractContextManager[Any]:
    return event.install_listener("numba:compile", _Announcer(notify))


class _Announcer(event.Listener):
    said = False

    def __init__(self, notify: Notify) -> None:
        self.say = notify

    def on_start(self, event: Any) -> None:
        if not _Announcer.said:
            _Announcer.said = True
            when = "only once"
            if uncached:
                when = "each time. To keep them, set NUMBA_CACHE_DIR to a writable folder"
            self.say(f"Compiling kernels for this processor. That takes some seconds, {when}.")

    def on_end(self, event: Any) -> None:
        pass
