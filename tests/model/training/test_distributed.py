"""Real torchrun on loopback, with gloo."""

import json
import socket

import psutil
import pytest

from tests.support.training import TINY_TEXT, spawn, wait_for, weights, write_text
from tfm.model.training.checkpoint import read_state

pytestmark = [pytest.mark.posix, pytest.mark.slow]

# An odd vocabulary and width of the feed-forward network leave FSDP's slices unequal.
SETTINGS = (
    *TINY_TEXT,
    "--ff-width",
    33,
    "--precision",
    "float32",
    "--average",
    0.9,
    "--threads",
    1,
)


def torchrun(*arguments, ranks=2, node=0, nodes=1, port=None):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--nnodes={nodes}"]
    launch += [
        f"--node-rank={node}",
        "--master-addr=127.0.0.1",
        f"--master-port={port or free_port()}",
    ]
    return spawn(*arguments, prefix=(*launch, "-m", "tfm.cli", "--"))


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def finished(process):
    out, err = process.communicate(timeout=240)
    assert process.returncode == 0, err
    return out, err


def assert_close(run, other):
    left, right = weights(run), weights(other)
    assert left.keys() == right.keys()
    for name in left:
        assert (left[name] - right[name]).norm() <= 2e-3 * right[name].norm() + 1e-6, name


@pytest.fixture
def alone(tfm, tmp_path):
    text, run = write_text(tmp_path), tmp_path / "alone"
    assert tfm("train", text, "-o", run, "--steps", 12, *SETTINGS).code == 0
    return text, run


@pytest.mark.parametrize("way", ["--no-fsdp", "--fsdp"])
def test_two_ranks_equal_one_and_resume_on_one(tfm, tmp_path, alone, way):
    text, run = alone[0], tmp_path / "ranks"
    flags = ("--steps", 12, "--stop-after", 7, "--accumulate", 2, way, *SETTINGS)
    out, err = finished(torchrun("train", text, "-o", run, *flags))
    assert out.count("Paused") == err.count("Plan ") == 1
    assert f"2 ranks with {'FSDP' if way == '--fsdp' else 'DDP'}" in err
    assert tfm("train", "--resume", run).code == 0
    assert_close(run, alone[1])


def test_a_run_from_one_rank_resumes_sharded_on_two_nodes(tfm, tmp_path, alone):
    text, run, port = alone[0], tmp_path / "ranks", free_port()
    assert tfm("train", text, "-o", run, "--steps", 12, "--stop-after", 5, *SETTINGS).code == 0
    nodes = [
        torchrun("train", "--resume", run, "--fsdp", ranks=1, node=node, nodes=2, port=port)
        for node in (0, 1)
    ]
    assert ["Trained" in finished(node)[0] for node in nodes] == [True, False]
    assert_close(run, alone[1])


def test_killing_a_rank_loses_only_the_work_since_the_checkpoint_and_ranks_agree_on_time(tmp_path):
    text, run = write_text(tmp_path), tmp_path / "ranks"
    launcher = torchrun("train", text, "-o", run, "--time", "10m", "--eval-every", 5, *SETTINGS)
    wait_for(run / "checkpoint.safetensors", launcher)
    psutil.Process(launcher.pid).children()[-1].kill()
    launcher.communicate(timeout=120)
    saved = read_state(run).step
    assert launcher.returncode != 0 and saved >= 5

    out, err = finished(torchrun("train", "--resume", run, "--time", "1s", "--json"))
    assert f"Resuming at step {saved:,}" in err
    assert json.loads(out)["complete"] and json.loads(out)["step"] > saved
