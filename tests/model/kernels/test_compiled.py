"""The compiled products against torch's, and the decode step against the readable network."""

import contextlib
import dataclasses
import functools
import itertools
import os
import subprocess
import sys

import numba
import pytest
import torch
from llvmlite.binding import get_host_cpu_features
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import processors
from tests.support.checkpoints import tiny_checkpoint
from tests.support.generating import quantize
from tests.support.models import tiny_model, tiny_network, tiny_run
from tfm.model.cache import KVCache
from tfm.model.inference.loading import load_for_inference
from tfm.model.kernels import decode_step, packed
from tfm.model.kernels.compiled import launch, products
from tfm.model.kernels.formats import BF16, FLOAT16, FLOAT32, INT4, INT8
from tfm.model.kernels.packed import PackedEmbedding, PackedLinear, compiled_product, describe
from tfm.model.kernels.switch import no_kernels, with_kernels
from tfm.model.storage.loading import load_model
from tfm.model.training import lora

MANY = 10_000
LAYOUTS = {
    "default": {},
    "qwen": {"kv_heads": 2, "qk_norm": True, "qkv_bias": True, "gated": True, "activation": "silu"},
    "gpt2": {"positions": "learned", "norm": "layer", "bias": True, "activation": "gelu-tanh"},
    "pythia": {"parallel_blocks": True, "rotary_share": 0.5, "activation": "gelu", "norm": "layer"},
    "odd": {
        "width": 42,
        "heads": 3,
        "head_width": 10,
        "ff_width": 70,
        "activation": "relu",
        "gated": True,
        "tie_embeddings": False,
    },
}


def has_step(network):
    return "forward" in vars(network.decoder)


def rounding(format, rows):
    """The relative error that a product may have."""
    if products.HAS_AMX and rows >= products.AMX_ROWS[format]:
        return 1e-5
    return 3e-4 if format >= INT8 else 1e-6


@torch.inference_mode()
def step_by_step(network, ids):
    cache = KVCache(network.config.layers)
    pieces = ids.split([3] + [1] * (ids.size(1) - 3), dim=1)
    return torch.cat([network(piece, cache=cache) for piece in pieces], dim=1)


@pytest.mark.parametrize(
    ("format", "error"), [(BF16, 0.003), (FLOAT16, 0.0004), (INT8, 0.007), (INT4, 0.085)]
)
@pytest.mark.parametrize(
    ("outputs", "inputs", "rows"), [(64, 96, 1), (21, 33, 2), (37, 45, 8), (50, 130, 71)]
)
@torch.no_grad()
def test_a_packed_matrix_is_near_its_weights_and_multiplies_like_them(
    format, error, outputs, inputs, rows
):
    torch.manual_seed(0)
    linear, x = nn.Linear(inputs, outputs), torch.randn(rows, inputs)
    linear.weight.normal_()
    x[:, 3] *= 100  # as in a real residual stream
    matrix = PackedLinear(linear.weight, format, linear.bias)
    assert (matrix.weight - linear.weight).norm() < error * linear.weight.norm()
    expected = x @ matrix.weight.T + linear.bias
    assert (matrix(x) - expected).norm() < rounding(format, rows) * expected.norm()
    if format != INT4:  # a token table keeps 8 bits
        with pytest.raises(IndexError):
            PackedEmbedding(linear.weight, format)(torch.tensor([outputs]))
        ids = torch.randint(outputs, (2, 5))
        assert torch.equal(PackedEmbedding(linear.weight, format)(ids), matrix.weight[ids])
    torch.testing.assert_close(
        compiled_product(x, describe(linear, linear.bias)), linear(x), atol=1e-3, rtol=1e-5
    )


@pytest.mark.parametrize("format", [FLOAT32, BF16, FLOAT16, INT8, INT4])
@pytest.mark.parametrize(
    ("outputs", "inputs", "rows"), [(48, 96, 16), (32, 64, 33), (80, 1600, 273), (7, 800, 49)]
)
@torch.no_grad()
def test_each_of_many_long_rows_is_multiplied_accurately(format, outputs, inputs, rows):
    """These sizes leave a part of a block of rows, of a strip and of a stretch of inputs over."""
    torch.manual_seed(0)
    linear, x = nn.Linear(inputs, outputs), torch.randn(rows, inputs)
    x *= torch.logspace(-6, 6, rows)[:, None]
    matrix = linear if format == FLOAT32 else PackedLinear(linear.weight, format)
    expected = x.double() @ matrix.weight.double().T + linear.bias
    errors = (compiled_product(x, describe(matrix, linear.bias)) - expected).norm(dim=1)
    assert (errors < 3 * rounding(format, rows) * expected.norm(dim=1)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("needs", "variables"), [("avx2", processors.AVX2), ("avxvnni", processors.AVX_VNNI)]
)
def test_the_products_are_right_with_a_laptops_instructions_too(needs, variables, tmp_path):
    features = get_host_cpu_features()
    if not (features.get("avx512f") and features.get(needs)):
        pytest.skip("This processor cannot stand in for that one.")
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "many_long_rows"]
    variables = os.environ | variables | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("format", [INT8, INT4])
def test_zeros_stay_zeros(format):
    linear = nn.Linear(32, 16, bias=False)
    assert not PackedLinear(linear.weight, format)(torch.zeros(32)).any()
    nn.init.zeros_(linear.weight)
    assert not PackedLinear(linear.weight, format)(torch.ones(32)).any()


@pytest.mark.parametrize("format", [BF16, INT8, INT4])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("rows", [2, 40])
def test_a_number_that_is_not_finite_spoils_its_own_row_alone(format, value, rows):
    x = torch.ones(rows, 64)
    x[0, 5] = value
    found = PackedLinear(torch.ones(16, 64), format)(x)
    assert not found[0].isfinite().any() and found[1:].isfinite().all()


@pytest.mark.parametrize("threads", [2, 7])
@torch.inference_mode()
def test_a_team_gives_the_same_bits_at_any_size_even_with_fewer_cores(threads):
    fast = with_kernels(tiny_network(**LAYOUTS["qwen"], context=80), new_tokens=MANY)
    ids, found = torch.randint(50, (3, 70)), []

    @contextlib.contextmanager
    def team_of(size):
        with launch.threads():
            numba.set_num_threads(min(size, numba.config.NUMBA_NUM_THREADS))
            yield size

    for size in (1, threads):
        fast.decoder.forward.__func__.threads = functools.partial(team_of, size)
        found.append(step_by_step(fast, ids))
    assert torch.equal(*found)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_decode_step_gives_the_readable_logits(layout):
    network, notices = tiny_network(**LAYOUTS[layout]), []
    fast, ids = with_kernels(network, notices.append, MANY), torch.randint(50, (1, 30))
    assert has_step(fast)
    assert not [notice for notice in notices if "set aside" in notice]
    calls, expected = [], network(ids)
    fast.decoder.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(step_by_step(fast, ids), expected, atol=2e-5, rtol=1e-5)
    assert not calls  # no token went through the modules


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("padding", [[0], [0, 0], [0, 3, 16, 21]])
@torch.inference_mode()
def test_the_step_reads_padded_prompts_and_batches_as_the_modules_do(layout, padding, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    network = tiny_network(**{"width": 64, "context": 80} | LAYOUTS[layout])
    fast, cache, calls = with_kernels(network, new_tokens=MANY), KVCache(2), []
    fast.decoder.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    ids, mask = torch.randint(50, (len(padding), 75)), torch.arange(75) >= torch.tensor([padding]).T
    found = [
        fast(ids[:, start:end], mask[:, :end] if any(padding) else None, cache=cache)
        for start, end in itertools.pairwise([0, 53, 54, 55, 75])
    ]
    assert not calls
    torch.testing.assert_close(torch.cat(found, dim=1), network(ids, mask), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("tokens", "last"), [(2, 1), (6, 5), (3, 5), (21, 1), (21, 17)])
@torch.inference_mode()
def test_the_step_spares_all_but_the_last_tokens_and_still_fills_the_cache(layout, tokens, last):
    network, cache = tiny_network(**LAYOUTS[layout]), KVCache(2)
    fast, ids = with_kernels(network, new_tokens=MANY), torch.randint(50, (3, tokens + 1))
    mask = torch.arange(tokens + 1) >= torch.tensor([[0], [1], [tokens - 1]])
    found = fast.hidden(ids[:, :-1], mask[:, :-1], cache=cache, last=last)
    found = torch.cat([found, fast.hidden(ids[:, -1:], mask, cache=cache)], dim=1)
    expected = network.hidden(ids, mask)[:, -last - 1 :]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(network.hidden(ids, mask, last=last + 1), expected)


@torch.inference_mode()
def test_torch_multiplies_many_rows_of_floats_where_it_may_be_faster(monkeypatch):
    linear, x = nn.Linear(45, 37), torch.randn(2, 40, 45)
    matrix, network = PackedLinear(linear.weight, BF16, linear.bias), tiny_network()
    fast, calls = with_kernels(network, new_tokens=MANY), []
    fast.decoder.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "NEON")
    monkeypatch.setattr(packed, "compiled_product", None)
    torch.testing.assert_close(matrix(x), x @ matrix.weight.T + linear.bias)
    fast(torch.randint(50, (3, 30)), cache=KVCache(2))
    assert calls


@pytest.mark.parametrize("layout", ["qwen", "gpt2", "odd"])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_model_equals_the_readable_code_on_its_rounded_weights(layout, bits):
    model, ids = tiny_model(**LAYOUTS[layout]), torch.randint(50, (1, 12))
    before = model.network(ids)
    with no_kernels():
        expected = quantize(model, bits=bits).network(ids)
    fast = with_kernels(quantize(model, bits=bits).network, new_tokens=MANY)
    assert has_step(fast)
    torch.testing.assert_close(step_by_step(fast, ids), expected, atol=3e-3, rtol=0)
    assert not torch.allclose(expected, before, atol=1e-3)
    assert torch.equal(model.network(ids), before)


@pytest.mark.parametrize(
    ("dtype", "format"), [(torch.bfloat16, BF16), (torch.float16, FLOAT16), (torch.float32, None)]
)
def test_packing_loses_nothing(dtype, format):
    model, ids = tiny_model(**LAYOUTS["qwen"]), torch.randint(50, (1, 12))
    model.network.to(dtype).float()
    network = quantize(model, bits=16).network
    assert getattr(network.decoder.blocks[0].feed_forward.up, "format", None) == format
    found = step_by_step(with_kernels(network, new_tokens=MANY), ids)
    torch.testing.assert_close(found, model.network(ids), atol=2e-5, rtol=1e-5)


def test_a_short_answer_does_not_load_the_step():
    assert not has_step(with_kernels(tiny_network(), new_tokens=20))


@pytest.mark.parametrize(
    "setting", [{"norm_position": "post"}, {"scale_scores": False}, {"positions": "relative"}]
)
def test_an_unknown_setting_takes_the_readable_path(setting):
    notices = []
    assert not has_step(with_kernels(tiny_network(**setting), notices.append, MANY))
    assert not notices


def test_known_settings_are_settings():
    assert {f.name for f in dataclasses.fields(tiny_network().config)} > decode_step.KNOWN_SETTINGS


@pytest.mark.parametrize("change", ["lora", "hook", "method", "extra", "double"])
def test_an_unknown_module_takes_the_readable_path(change):
    network = tiny_network()
    block = network.decoder.blocks[1]
    {
        "lora": lambda: lora.add_adapters(network, 2),
        "hook": lambda: block.attention.key.register_forward_hook(lambda *_: None),
        "method": lambda: setattr(block, "forward", lambda residual, inputs: residual),
        "extra": lambda: block.add_module("gate", nn.Sigmoid()),
        "double": network.double,
    }[change]()
    assert not has_step(with_kernels(network, new_tokens=MANY))


@torch.inference_mode()
def test_hooks_and_padding_inside_a_text_pass_the_step_by():
    network = tiny_network()
    ids, mask = torch.randint(50, (2, 4)), torch.tensor([[True, False, True, True]] * 2)
    hooks = {"decoder.0.feed_forward.output": torch.zeros_like}
    for rows, mask_, hooks_ in ((2, mask, None), (1, None, hooks)):
        fast, cache = with_kernels(network, new_tokens=MANY), KVCache(2)
        fast(ids[:rows, :3], None if mask_ is None else mask_[:, :3], cache=cache, hooks=hooks_)
        found = fast(ids[:rows, 3:], mask_, cache=cache, hooks=hooks_)
        torch.testing.assert_close(found, network(ids[:rows], mask_, hooks=hooks_)[:, 3:])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_weights_stored_in_16_bits_stay_so_for_a_long_answer(family, tmp_path):
    tiny_checkpoint(tmp_path, family)
    path = tmp_path / "model.safetensors"
    save_file({k: w.bfloat16() for k, w in load_file(path).items()}, path, {"format": "pt"})
    wide, ids = load_model(tmp_path, "cpu").network, torch.randint(50, (1, 9))

    def float32_bytes(**options):
        network = load_for_inference(tmp_path, "cpu", **options).network
        found = step_by_step(with_kernels(network, new_tokens=MANY), ids)
        torch.testing.assert_close(found, wide(ids), atol=1e-4, rtol=1e-4)
        return sum(weight.nbytes for weight in network.parameters())

    whole = sum(weight.nbytes for weight in wide.parameters())
    assert float32_bytes(new_tokens=MANY) < whole / 4
    assert float32_bytes(new_tokens=5) == float32_bytes(new_tokens=MANY, kernels=False) == whole


@pytest.mark.parametrize("kernels", [True, False])
def test_quantising_while_loading_equals_quantising_afterwards(kernels, tmp_path):
    run, ids = tiny_run(tmp_path / "run", **LAYOUTS["gpt2"]), torch.randint(50, (1, 9))
    found = load_for_inference(run, "cpu", "int4", kernels=kernels).network(ids)
    expected = quantize(load_model(run, "cpu"), bits=4).network(ids)
    torch.testing.assert_close(found, expected, atol=3e-3, rtol=0)
