"""Each kernel against the readable code, through whole networks."""

import itertools

import pytest
import torch

from tests.support.models import tiny_network
from tfm.model.cache import KVCache
from tfm.model.data.batches import IGNORED, Batch
from tfm.model.dropout import Dropout
from tfm.model.kernels import loss as loss_kernel
from tfm.model.kernels import row_passes
from tfm.model.kernels.attention import ATTENTION
from tfm.model.kernels.checking import has_kernel
from tfm.model.kernels.switch import no_kernels, with_kernels
from tfm.model.training import lora
from tfm.model.training.loss import Loss
from tfm.tokenizer.common.errors import UsageError

LAYOUTS = {
    "default": {"embedding_scale": 3.0},
    "qwen": {"kv_heads": 2, "qk_norm": True, "gated": True, "activation": "silu"},
    "gpt2": {"positions": "learned", "norm": "layer", "bias": True, "activation": "gelu-tanh"},
    "untied": {"positions": "sinusoidal", "norm_position": "post", "tie_embeddings": False},
    "encoder": {"architecture": "encoder", "prediction_layer": True},
    "translator": {"architecture": "encoder-decoder", "dropout": 0.1},
}


def kernels_in(network):
    return {
        f"{type(module).__name__}.{name}"
        for module in network.modules()
        for name in vars(module)
        if has_kernel(module, name)
    }


def batch_for(network, length):
    torch.manual_seed(1)
    ids, targets = torch.randint(50, (2, 3, length))
    targets[0, 2:] = IGNORED
    source = torch.randint(50, (3, 7)).masked_fill(
        torch.arange(7) > torch.tensor([[2], [6], [4]]), IGNORED
    )
    translates = network.config.architecture == "encoder-decoder"
    return Batch.of(ids.numpy(), targets.numpy(), source.numpy() if translates else None)


def loss_and_gradients(loss, batch):
    torch.manual_seed(2)
    value = loss.train()(batch, 0.1)
    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    return value.item(), torch.cat([g.flatten() for g in torch.autograd.grad(value, weights)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("length", [9, 150])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_kernels_give_the_readable_loss_and_gradients(layout, length, dtype, tolerance):
    network, notices = tiny_network(context=150, **LAYOUTS[layout]), []
    batch = batch_for(network, length)
    expected, gradients = loss_and_gradients(Loss(network, kernels=False), batch)
    assert not kernels_in(network)
    found, found_gradients = loss_and_gradients(Loss(network, dtype, notify=notices.append), batch)
    assert not notices
    assert "MultiHeadAttention.attend_heads" in kernels_in(network)
    assert found == pytest.approx(expected, rel=tolerance / 5)
    assert (found_gradients - gradients).norm() < tolerance * gradients.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(("length", "heads"), [(3, 2), (16, 1), (77, 2)])
@pytest.mark.parametrize("layout", ["default", "untied", "encoder", "translator"])
def test_compiled_training_kernels_do_too(layout, length, heads, dtype, tolerance):
    network, notices = tiny_network(context=77, width=64, heads=heads, **LAYOUTS[layout]), []
    batch = batch_for(network, length)
    expected, gradients = loss_and_gradients(Loss(network, kernels=False), batch)
    loss = Loss(network, dtype, compiled=True, notify=notices.append)
    found, found_gradients = loss_and_gradients(loss, batch)
    assert not [notice for notice in notices if "set aside" in notice]
    assert "MultiHeadAttention.forward" in kernels_in(network)
    assert found == pytest.approx(expected, rel=tolerance / 5)
    assert (found_gradients - gradients).norm() < tolerance * gradients.norm()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("layout", ["default", "translator"])
def test_float32_trains_alike_on_either_library_of_products(layout, onednn, monkeypatch):
    monkeypatch.setattr("tfm.model.kernels.matmul.mkl_is_slow", lambda: onednn)
    monkeypatch.setattr("tfm.model.kernels.packed.uses_onednn", lambda: onednn)
    test_compiled_training_kernels_do_too(layout, 77, 2, torch.float32, 1e-5)


@pytest.mark.parametrize("weight", ["attention.query", "feed_forward.up", "attention_norm"])
def test_compiled_training_kernels_hide_no_nan(weight):
    network = tiny_network(width=64, heads=2)
    network.get_parameter(f"decoder.blocks.1.{weight}.weight").data[3] = torch.nan
    assert Loss(network, compiled=True)(batch_for(network, 9)).isnan()


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_rounding_never_sets_the_attention_kernel_aside(positions):
    for heads, head_width in itertools.product((1, 2, 3), (2, 6, 16, 24, 48, 64, 96)):
        shape = {"heads": heads, "head_width": head_width, "positions": positions}
        network = tiny_network(layers=1, context=256, **shape).train()
        assert ATTENTION.agrees(network.decoder.blocks[0].attention, network.config), shape


def test_lora_trains_alike_with_kernels():
    network = tiny_network()
    lora.add_adapters(network, 2)
    batch = batch_for(network, 9)
    expected = loss_and_gradients(Loss(network, kernels=False), batch)
    found = loss_and_gradients(Loss(network), batch)
    assert "FeedForward.forward" not in kernels_in(network)  # which would skip the adapters
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("length", [5, 40])
@torch.inference_mode()
def test_inference_kernels_give_the_readable_logits(layout, length):
    network, notices = tiny_network(width=256, context=40, **LAYOUTS[layout]), []
    fast = with_kernels(network, notices.append)
    ids, mask = torch.randint(50, (2, length)), torch.arange(length) >= torch.tensor([[0], [2]])

    def logits(network):
        memory = network.encode(ids, mask) if layout == "translator" else None
        return network(ids, mask, memory=memory, cache=KVCache(2))[mask]

    assert not notices
    assert {"Linear.forward", "LMHead.unembed"} < kernels_in(fast)
    assert not kernels_in(network)
    torch.testing.assert_close(logits(fast), logits(network), atol=1e-4, rtol=1e-4)


def test_no_kernels_leaves_none_even_in_a_network_that_is_training():
    network = Loss(tiny_network()).network
    with no_kernels():
        assert kernels_in(network)
        assert not kernels_in(with_kernels(network, new_tokens=10_000))


def test_checking_kernels_draws_no_random_numbers():
    network = tiny_network()
    before = torch.get_rng_state()
    Loss(network)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("point", ["weights", "keys", "mixed"])
def test_hooks_see_and_replace_the_same_with_kernels(point):
    network, ids = tiny_network(kv_heads=2), torch.randint(50, (1, 6))
    hooks = {f"decoder.1.attention.{point}": lambda value: value.flip(1)}
    expected = network(ids, hooks=hooks)
    assert not torch.allclose(expected, network(ids), atol=1e-3)
    torch.testing.assert_close(with_kernels(network)(ids, hooks=hooks), expected)


@pytest.mark.parametrize(
    "name", ["decoder.2.resid_pre", "encoder.0.resid_pre", "decoder.0.weights"]
)
def test_a_misspelt_hook_is_refused(name):
    with pytest.raises(UsageError, match=name):
        tiny_network()(torch.randint(50, (1, 6)), hooks={name: print})


def test_dropout_drops_its_share_and_keeps_the_mean():
    dropout, ones = Dropout(0.25), torch.ones(400, 100)
    first, second = dropout(ones), dropout(ones)
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.25**2, abs=0.01)
    assert torch.equal(dropout.eval()(ones), ones)


@pytest.mark.parametrize("errors", [loss_kernel.errors, row_passes.errors])
def test_a_target_too_unlikely_for_float32_keeps_its_loss(errors):
    logits = torch.zeros(3, 19)
    logits[:, 5] = torch.tensor([70.0, 120.0, 900.0])
    assert errors(logits, torch.tensor([0, 18, 17]), 1.0)[1] == pytest.approx(70 + 120 + 900)
