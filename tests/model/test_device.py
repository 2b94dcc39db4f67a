"""Cores, memory and the choice of device, on machines that are laid out by the tests."""

import struct
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.support.models import tiny_run
from tfm.model import device
from tfm.model.device import choose_device, free_host_memory, free_memory, usable_cores

GB = 10**9
CPUS = "sys/devices/system/cpu"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def lay_out(files=(), platform="linux", allowed=range(8), available=20 * GB, active=0):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        process = SimpleNamespace(
            cpu_affinity=lambda: list(allowed),
            memory_info=lambda: SimpleNamespace(rss=GB, vms=2 * GB),
            rlimit=lambda _: [psutil.RLIM_INFINITY],
        )
        memory = SimpleNamespace(available=available, active=active)
        monkeypatch.setattr(psutil, "Process", lambda: process)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        monkeypatch.setattr(device, "_ROOT", tmp_path)
        monkeypatch.setattr(device, "sys", SimpleNamespace(platform=platform))

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return lay_out


def hyperthreads(cores):
    return {f"{CPUS}/cpu{n}/topology/thread_siblings_list": n // 2 * 2 for n in range(2 * cores)}


def capacities(*values):
    return {f"{CPUS}/cpu{n}/cpu_capacity": value for n, value in enumerate(values)}


INTEL = hyperthreads(2) | {"sys/devices/cpu_atom/cpus": "4-6,7"}
DOCKER = {"proc/self/cgroup": "0::/"}
LINUX = {
    "nothing known": ({}, range(8), 8),
    "taskset": ({}, [2, 5, 6], 3),
    "hyperthreads": (hyperthreads(4), range(8), 4),
    "taskset on one core's two threads": (hyperthreads(4), [2, 3], 1),
    "Intel's efficiency cores": (INTEL, range(8), 2),
    "only efficiency cores allowed": (INTEL, [4, 5, 6], 3),
    "big.LITTLE": (capacities(*[414] * 4, 920, 920, 1024, 1024), range(8), 4),
    "docker --cpus 2.5": (DOCKER | {"sys/fs/cgroup/cpu.max": "250000 100000"}, range(8), 2),
    "docker --cpus 0.5": (DOCKER | {"sys/fs/cgroup/cpu.max": "50000 100000"}, range(8), 1),
    "no quota": (DOCKER | {"sys/fs/cgroup/cpu.max": "max 100000"}, range(8), 8),
    "a quota on a parent": (
        {
            "proc/self/cgroup": "0::/user.slice/job",
            "sys/fs/cgroup/user.slice/job/cpu.max": "max 100000",
            "sys/fs/cgroup/user.slice/cpu.max": "300000 100000",
        },
        range(8),
        3,
    ),
    "cgroup version 1": (
        {
            "proc/self/cgroup": "5:cpuset:/docker/a\n3:cpu,cpuacct:/docker/a",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 400000,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
        range(8),
        4,
    ),
}


@pytest.mark.parametrize(("files", "allowed", "cores"), LINUX.values(), ids=LINUX)
def test_cores_on_linux(machine, files, allowed, cores):
    machine(files, allowed=allowed)
    assert usable_cores() == cores


@pytest.mark.parametrize(("value", "cores"), [("3", 3), ("12,2", 12), ("0", 8), ("many", 8)])
def test_omp_num_threads_decides(machine, monkeypatch, value, cores):
    machine()
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert usable_cores() == cores


@pytest.mark.parametrize(("allowed", "cores"), [(range(8), 2), ([0, 1], 1), ([5, 6, 7], 3)])
def test_cores_on_windows(machine, monkeypatch, allowed, cores):
    """Two performance cores with two threads each, and four efficiency cores."""
    machine(platform="win32", allowed=allowed)
    records = [
        struct.pack("<IIIHBBBBBBIQ", 32, 0, 256 + n, 0, n, core, 0, 0, n < 4, 0, 0, 0)
        for n, core in enumerate([0, 0, 2, 2, 4, 5, 6, 7])
    ]
    monkeypatch.setattr(device, "_windows_cpu_sets", lambda: b"".join(records))
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("printed", "cores"), [("8\n10\n", 8), ("4\n", 4)], ids=["M1 Pro", "Intel"]
)
def test_cores_on_a_mac(machine, monkeypatch, printed, cores):
    machine(platform="darwin")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=printed))
    assert usable_cores() == cores


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no affinity")
def test_a_process_that_is_pinned_to_one_cpu_counts_one_core(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    process = psutil.Process()
    before = process.cpu_affinity()
    assert 1 <= usable_cores() <= len(before)
    process.cpu_affinity(before[:1])
    try:
        assert usable_cores() == 1
    finally:
        process.cpu_affinity(before)


def test_a_command_without_a_threads_flag_keeps_to_the_usable_cores(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = (
        "import atexit, sys; from tfm.model import device; device.usable_cores = lambda: 1\n"
        "atexit.register(lambda: print(sys.modules['torch'].get_num_threads()))\n"
        "from tfm.cli.app import main; main()"
    )
    command = [sys.executable, "-c", script, "explain-attention", tiny_run(tmp_path), "The dog"]
    assert subprocess.check_output(command).split()[-1] == b"1"


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 20 * GB),
        (DOCKER | {"sys/fs/cgroup/memory.max": "max"}, 20 * GB),
        (DOCKER | {"sys/fs/cgroup/memory.max": 4 * GB}, 3 * GB),
        ({"proc/self/cgroup": "4:memory:/a", "sys/fs/cgroup/memory/a/memory.limit_in_bytes": 9}, 0),
    ],
)
def test_memory_in_a_container(machine, files, free):
    machine(files, active=5 * GB)
    assert free_host_memory() == free


def test_a_mac_counts_what_it_can_compress_and_its_gpu_gets_a_part(machine, monkeypatch):
    machine(platform="darwin", available=2 * GB, active=4 * GB)
    assert free_host_memory() == 5 * GB  # 1 GB of the active pages is this process
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 4 * GB)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: GB)
    assert free_memory(torch.device("mps")) == 3 * GB


def test_a_gpus_memory_is_its_own_and_includes_torchs_cache(machine, monkeypatch):
    machine(available=GB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (6 * GB, 16 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 9 * GB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2 * GB)
    assert free_memory(torch.device("cuda")) == 13 * GB


def test_a_macs_gpu_is_used_only_when_it_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (choose_device("auto").type, choose_device("mps").type) == ("cpu", "mps")
