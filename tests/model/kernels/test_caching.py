"""Compiled kernels survive a damaged, stale or read-only cache."""

import importlib.util
import os
import subprocess
import sys

import numba.core.caching
import pytest

from tfm.model.kernels.compiled import caching, launch

SOURCE = """
from tfm.model.kernels.compiled.caching import cached_jit

@cached_jit()
def double(x):
    return 2 * x
"""


@pytest.fixture
def loads_from_cache(tmp_path, monkeypatch):
    """Import a small kernel anew, as a new process would, and run it."""
    (tmp_path / "small_kernel.py").write_text(SOURCE)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def run():
        spec = importlib.util.spec_from_file_location("small_kernel", tmp_path / "small_kernel.py")
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        assert module.double(21) == 42
        return bool(module.double.stats.cache_hits)

    return run


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeros": lambda data: bytes(len(data)),
}


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_compiled_again_and_mended(loads_from_cache, tmp_path, suffix, damage):
    assert not loads_from_cache()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [loads_from_cache(), loads_from_cache()] == [False, True]


def test_machine_code_with_one_wrong_byte_is_not_run(loads_from_cache, tmp_path):
    loads_from_cache()
    (path,) = tmp_path.rglob("*.nbc")
    data = bytearray(path.read_bytes())
    data[500] ^= 1
    path.write_bytes(data)
    assert not loads_from_cache()


def test_an_edit_to_any_file_of_the_kernels_compiles_again(loads_from_cache, monkeypatch):
    assert {"simd.py", "step.py", "formats.py"} < {path.name for path in caching._SOURCES}
    assert [loads_from_cache(), loads_from_cache()] == [False, True]
    monkeypatch.setattr(caching, "SOURCE_HASH", b"edited")
    assert [loads_from_cache(), loads_from_cache()] == [False, True]


@pytest.mark.parametrize("failing", ["makedirs", "replace"], ids=["read-only", "full disk"])
def test_kernels_run_where_nothing_can_be_written(loads_from_cache, monkeypatch, failing):
    def refuse(*arguments, **options):
        raise PermissionError

    notices = []
    monkeypatch.setattr(numba.core.caching.os, failing, refuse)
    monkeypatch.setattr(caching, "uncached", [])
    monkeypatch.setattr(launch, "uncached", caching.uncached)
    monkeypatch.setattr(launch._Announcer, "said", False)
    with launch.announcing(notices.append):
        assert [loads_from_cache(), loads_from_cache()] == [False, False]
    assert ("NUMBA_CACHE_DIR" in notices[0]) == (failing == "makedirs")


@pytest.mark.slow
def test_loading_the_kernels_keeps_the_number_of_threads():
    script = (
        "import torch; torch.set_num_threads(1)\n"
        "from tfm.model.kernels.compiled import launch\n"
        "with launch.threads(): print(torch.get_num_threads())"
    )
    environment = os.environ | {"NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment).strip() == b"1"
