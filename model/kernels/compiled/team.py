"""Lets threads share a long series of small stages, without starting them again for each.

Every thread runs the same code, in which a stage is one loop:

    for row in share(worker, rows):
        ...

A thread claims items that no other has, and leaves the loop when all the stage's items are done. It
waits for work and never for a thread, so one that starts late or not at all holds nobody up.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types

from tfm.model.kernels.compiled.caching import inner
from tfm.model.kernels.compiled.simd import I64, VOID, Emitter, intrinsic, longs_at
from tfm.model.kernels.compiled.vectors import instructions
from tfm.model.kernels.formats import LINE

LONGEST_RUN = 64  # items claimed at once. Longer runs stream better; shorter ones balance better
# A worker is the address of these numbers, which its scratch memory follows. Items are numbered
# through all the stages, and the team counts those that are claimed and those that are done.
COUNTERS, THREADS, ITEMS_BEFORE = range(3)


def new_team(threads: int, scratch_bytes: int) -> np.ndarray:
    """Memory for one call of a kernel: a row for the counters, and one for each thread."""
    team = np.empty((1 + threads, 2 * LINE + scratch_bytes), np.uint8)
    team[:, : 2 * LINE] = 0
    return team


@inner
def join(team: np.ndarray, thread: int) -> int:
    """A thread's worker."""
    worker = aligned(team[1 + thread])
    longs_at(worker)[COUNTERS], longs_at(worker)[THREADS] = aligned(team[0]), len(team) - 1
    return worker


@inner
def scratch_of(worker: int) -> int:
    return worker + LINE


@inner
def aligned(memory: np.ndarray) -> np.int64:
    """The address of the first whole cache line in an array."""
    return (np.int64(memory.ctypes.data) + LINE - 1) // LINE * LINE


@inner
def share(worker: int, count: int) -> Iterator[int]:
    """This thread's part of `range(count)`. It ends when the other threads' parts are done too."""
    own = longs_at(worker)
    claimed, done, threads = own[COUNTERS], own[COUNTERS] + 8, own[THREADS]
    start, end = own[ITEMS_BEFORE], own[ITEMS_BEFORE] + count
    runs = threads * (count // (threads * LONGEST_RUN) + 1)
    first = _read(claimed)
    while first < end:
        last = min(first + (count + runs - 1) // runs, end)
        if _replace(claimed, first, last):
            for item in range(first - start, last - start):  # noqa: UP028 - numba has no yield from
                yield item
            _add(done, last - first)
        first = _read(claimed)
    while _read(done) < end:
        _pause()
    own[ITEMS_BEFORE] = end


@instructions(types.int64, types.int64)
def _read(emit: Emitter, address: Any) -> Any:
    return emit.builder.load_atomic(emit.pointer(address, I64), "acquire", 8)


@instructions(types.void, types.int64, types.int64)
def _add(emit: Emitter, address: Any, count: Any) -> None:
    emit.builder.atomic_rmw("add", emit.pointer(address, I64), count, "release")


@instructions(types.boolean, types.int64, types.int64, types.int64)
def _replace(emit: Emitter, address: Any, old: Any, new: Any) -> Any:
    """Write `new` if `old` is still there, and tell whether it was."""
    result = emit.builder.cmpxchg(emit.pointer(address, I64), old, new, "monotonic")
    return emit.builder.extract_value(result, 1)


@intrinsic
def _pause(typing: Any) -> Any:
    """Tell an x86 core that this thread only waits, so that its other hyperthread may go ahead."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if "+sse2" in (emit := Emitter(builder)).features:
            emit.call("llvm.x86.sse2.pause", VOID)

    return types.void(), emit_code
