import copy
import dataclasses

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from tests.support.generating import generate_all, quantize
from tests.support.models import tiny_model
from tfm.model.inference.decoding import Decoding, pad
from tfm.model.inference.generate import fill_blanks, translate
from tfm.model.inference.settings import Sampling, Search
from tfm.model.kernels.switch import with_kernels
from tfm.model.shapes import weight_shapes
from tfm.model.storage.weights import build_network

TEXTS = ["The gra", "A man is mowing the ", ""]


@pytest.mark.parametrize("architecture", ["decoder", "encoder-decoder"])
def test_decoding_keeps_every_tensor_on_a_fake_device(architecture, monkeypatch):
    """Fake tensors have no values, so this covers the steps but not the choice of tokens.

    The device is "meta", because a CPU build of torch cannot index a fake CUDA tensor.
    """

    def truth(tensor):
        assert tensor.device.type == "cpu", "Reading a value would wait for the device."
        return True  # the mask asks whether a new token may see every key

    monkeypatch.setattr(FakeTensor, "__bool__", truth)
    config = tiny_model(architecture=architecture, context=6).config
    shapes = weight_shapes(config)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        weights = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        network = with_kernels(build_network(config, weights))
        paired = architecture == "encoder-decoder"
        memory = network.encode(*pad([[1, 2], [3]], network.device)) if paired else None
        decoding = Decoding(network, [[1, 2], [3]], memory)
        for _ in range(3 if paired else 8):
            decoding.advance([1, 0, 0], [4, 5, 6])
        assert decoding.logits().device.type == "meta"
        with pytest.raises(RuntimeError, match=r"(?i)device"):  # a mix-up would have been caught
            decoding.logits() + torch.ones(config.vocab_size)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    ("architecture", "work"),
    [
        ("decoder", lambda m: generate_all(m, TEXTS, Sampling(max_tokens=40, seed=0))),
        ("decoder", lambda m: generate_all(m, TEXTS[:1], Sampling(max_tokens=40, seed=0))),
        ("decoder", lambda m: generate_all(quantize(m), TEXTS, Sampling(max_tokens=9, seed=0))),
        ("decoder", lambda m: generate_all(m, TEXTS, Sampling(9, repetition_penalty=2), Search(3))),
        ("encoder-decoder", lambda m: translate(m, TEXTS, max_tokens=9)),
        ("encoder", lambda m: [fill_blanks(m, "The [MASK] was tall")]),
    ],
)
def test_a_real_gpu_writes_what_the_cpu_writes(architecture, work):
    model = tiny_model(architecture=architecture)
    on_gpu = dataclasses.replace(model, network=copy.deepcopy(model.network).cuda())
    assert [found.text for found in work(on_gpu)] == [found.text for found in work(model)]
    assert on_gpu.network.device.type == "cuda"
