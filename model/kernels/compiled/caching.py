"""Keeps compiled kernels on disk between runs. A cache that cannot be used only costs time.

numba's own cache stops the program if a file is damaged or no folder is writable. It also misses
an edit to a function that is called from another file. This one compiles again in all three cases.
"""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

from tfm.model.kernels.compiled.simd import has_amx

_FOLDER = Path(__file__).parent
_SOURCES = [*sorted(_FOLDER.glob("*.py")), _FOLDER.parent / "formats.py"]
# numba tells processors apart by itself, but not whether the system allows AMX.
SOURCE_HASH = hashlib.sha256(b"".join([*map(Path.read_bytes, _SOURCES), bytes(has_amx())])).digest()

uncached: list[str] = []  # the kernels for which there is no writable folder


def cached_jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit(cache=True, **options)`, with the cache of this file."""

    def decorate(function: Callable[..., Any]) -> Any:
        kernel: Any = numba.njit(**options)(function)
        try:
            kernel._cache = _Cache(function)
        except RuntimeError:  # the install and the home folder are both read-only
            uncached.append(function.__name__)
        return kernel

    return decorate


# Reordering sums lets LLVM vectorise them. The other fast-math flags would hide NaN and infinity.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "nogil": True,
}
compiled = cached_jit(**_OPTIONS)
parallel = cached_jit(**_OPTIONS, parallel=True)
# For functions that only compiled code calls. They are cached with the caller. They cannot
# allocate, so they count no references to arrays, which threads would fight over.
_INNER: dict[str, Any] = {"no_cfunc_wrapper": True, "no_cpython_wrapper": True, "_nrt": False}
inner: Any = numba.njit(**_OPTIONS, **_INNER)


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, SOURCE_HASH)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # reading damaged bytes can raise almost any error
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(Exception):  # a full disk, or a damaged index that is read-only
            super().save_overload(sig, data)


class _CheckedFiles(IndexDataCacheFile):
    """Each file ends in its checksum, because damaged machine code would crash the process."""

    def _dump(self, obj: Any) -> bytes:
        data = super()._dump(obj)
        return data + _checksum(data)

    def _load_data(self, name: str) -> Any:
        stored, size = Path(self._data_path(name)).read_bytes(), hashlib.sha256().digest_size
        if stored[-size:] != _checksum(stored[:-size]):
            raise ValueError(f"{name} is damaged, or was compiled from other source code.")
        return super()._load_data(name)


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(SOURCE_HASH + data).digest()
