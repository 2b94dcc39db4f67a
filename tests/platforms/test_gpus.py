"""What tfm does for CUDA and for a Mac, checked on stand-ins for them."""

import json
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from tests.support.models import tiny_network, tiny_run
from tests.support.training import write_text
from tfm.model.device import choose_device, training_state
from tfm.model.evaluation import loss
from tfm.model.kernels.switch import add_training_kernels, with_kernels
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import TfmError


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


@pytest.mark.slow
def test_one_graph_serves_all_the_blocks():
    network, graphs = tiny_network(layers=10), []
    ids = torch.randint(50, (2, 8))
    expected = network(ids)
    add_training_kernels(network, torch.device("cuda"), torch.float32, False, pytest.fail)
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for block in network.decoder.blocks:
        block.compile(backend=backend, fullgraph=True)
    torch.testing.assert_close(network(ids), expected)
    assert len(graphs) == 1


def test_t5s_bias_has_the_stride_that_fused_attention_needs(monkeypatch):
    network = with_kernels(tiny_network(architecture="encoder-decoder", positions="relative"))
    strides, fused = [], F.scaled_dot_product_attention

    def record(queries, keys, values, added=None, **options):
        strides.extend([] if added is None else [added.stride(-1)])
        return fused(queries, keys, values, added, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record)
    ids = torch.randint(50, (2, 5))
    network(ids, memory=network.encode(ids, ids >= 0))
    assert len(strides) >= 4 and set(strides) == {1}


@pytest.fixture
def gpus(monkeypatch):
    """Stand-ins for GPUs of these compute capabilities, each with a generator's state."""

    def plug_in(*capabilities):
        states = [f"state {index}" for index in range(len(capabilities))]
        for name, function in {
            "is_available": lambda: True,
            "device_count": lambda: len(capabilities),
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"],
            "get_device_capability": capabilities.__getitem__,
            "get_device_name": lambda device: "GTX 1080",
            "get_rng_state": states.__getitem__,
            "set_rng_state": lambda state, index: states.__setitem__(index, state),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)
        return states

    return plug_in


@pytest.mark.parametrize(
    ("capabilities", "chosen"),
    [([(6, 1)], "cpu"), ([(7, 5)], "cuda"), ([(12, 1)], "cuda"), ([(6, 1), (8, 6)], "cuda:1")],
)
def test_auto_passes_over_a_gpu_that_is_too_old_for_torch(gpus, capabilities, chosen):
    gpus(*capabilities)
    assert choose_device("auto") == torch.device(chosen)


def test_a_gpu_that_is_too_old_is_refused_by_name(gpus):
    gpus((6, 1))
    with pytest.raises(TfmError, match=r"GTX 1080.*--device cpu"):
        choose_device("cuda")


@pytest.mark.parametrize("precision", ["highest", "high", "medium", "the newer way"])
def test_training_restores_the_callers_precision_and_generators(gpus, precision):
    states, matmul = gpus((8, 0), (8, 0)), torch.backends.cuda.matmul
    with training_state(torch.device("cuda")):  # keeps this test's settings from other tests
        torch.set_float32_matmul_precision("highest" if precision == "the newer way" else precision)
        if precision == "the newer way":
            matmul.fp32_precision = "tf32"
        before = (matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)
        random = torch.get_rng_state()
        with training_state(torch.device("cuda")):
            assert matmul.allow_tf32 and torch.get_float32_matmul_precision() == "high"
            states[:] = "used", "used"
            torch.rand(1)
        assert (matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision) == before
        assert precision == "the newer way" or torch.get_float32_matmul_precision() == precision
        assert states == ["state 0", "state 1"] and torch.equal(torch.get_rng_state(), random)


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
