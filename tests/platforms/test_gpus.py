"""What tfm does for CUDA and for a Mac, checked on stand-ins for them."""

import json
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from tests.support.models import tiny_network, tiny_run
from tests.support.training import write_text
from tfm.model.kernels.switch import add_training_kernels, with_kernels
from tfm.model.training import execution, loss
from tfm.model.transformer import Transformer


@pytest.fixture
def fused_calls(monkeypatch):
    """The heads of the queries and of the keys in each call of torch's fused attention."""
    calls, fused = [], F.scaled_dot_product_attention

    def record(queries, keys, *others, **options):
        calls.append((queries.size(1), keys.size(1), options["enable_gqa"]))
        return fused(queries, keys, *others, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record)
    return calls


@pytest.mark.parametrize(
    ("device", "calls"), [("cpu", [(4, 2, True)]), ("cuda", [(4, 4, False)]), ("mps", [])]
)
@torch.no_grad()
def test_each_device_gets_the_attention_that_is_fast_and_right_there(
    monkeypatch, fused_calls, device, calls
):
    network, ids = tiny_network(layers=1, kv_heads=2), torch.randint(50, (2, 9))
    fast, expected = with_kernels(network), network(ids)
    for name in ("cpu", "cuda", "mps"):
        monkeypatch.setattr(torch.Tensor, f"is_{name}", name == device, raising=False)
    fused_calls.clear()
    torch.testing.assert_close(fast(ids), expected)
    assert fused_calls == calls


def test_the_compiler_traces_a_block_whole_when_the_length_changes():
    network = tiny_network(layers=1, kv_heads=2)
    batches = [torch.randint(50, (2, length)) for length in (8, 12)]
    expected = [network(ids) for ids in batches]
    add_training_kernels(network, torch.device("cuda"), torch.float32, False, pytest.fail)
    network.decoder.blocks[0].compile(backend="eager", fullgraph=True)  # a graph break raises
    torch.testing.assert_close([network(ids) for ids in batches], expected)


def test_the_compiler_can_read_how_tf32_was_set():
    """ARM's emulated run has torch 2.9, whose compiler reads both of these."""
    with execution.torch_set_up(1, torch.device("cuda")):
        assert torch.backends.cuda.matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == "high"
    assert torch.get_float32_matmul_precision() == "highest"


def test_evaluate_builds_the_logits_of_a_few_rows_at_a_time(tfm, tmp_path, monkeypatch):
    command = ("evaluate", tiny_run(tmp_path / "run"), write_text(tmp_path), "--json")
    whole, sizes, logits = tfm(*command), [], Transformer.logits

    def record(network, *arguments):
        sizes.append((found := logits(network, *arguments)).numel())
        return found

    monkeypatch.setattr(Transformer, "logits", record)
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 40_000)
    in_pieces = tfm(*command)
    assert len(sizes) > 5 and max(sizes) <= 40_000
    assert json.loads(in_pieces.out)["loss"] == pytest.approx(json.loads(whole.out)["loss"])


def test_a_mac_never_loads_a_second_openmp():
    script = (
        "import sys, numba, torch\n"
        "platform, sys.platform = sys.platform, 'darwin'\n"
        "from tfm.model.kernels.compiled import launch\n"
        "sys.platform = platform\n"
        "with launch.threads():\n"
        "    print(numba.threading_layer(), 'numba.np.ufunc.omppool' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["workqueue", "False"]
