import pytest
import torch

from tests.support.models import tiny_network
from tests.support.torch_layers import torch_layer
from tfm.model.config import ModelConfig
from tfm.model.positions import sinusoidal
from tfm.model.shapes import count_parameters, weight_shapes
from tfm.model.training.scaling import Budget, DataSize, choose_model
from tfm.model.training.settings import PRESETS, Settings
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import TfmError


def preset_config(name, architecture="encoder-decoder"):
    settings = Settings.from_values(PRESETS[name])
    material = DataSize(architecture, settings.model.vocab_size, tokens=10**8, longest=100)
    return choose_model(material, Budget(None, steps=100), settings)


def test_paper_layout_equals_torch_layers_on_padded_batches():
    small = {"vocab_size": 50, "width": 16, "heads": 4, "kv_heads": 4, "head_width": 4}
    small |= {"ff_width": 24, "layers": 2, "encoder_layers": 2, "embedding_scale": 4.0}
    network = tiny_network(**preset_config("paper-base").to_dict() | small)
    source, target = torch.randint(50, (2, 7)), torch.randint(50, (2, 5))
    source_mask = torch.arange(7) < torch.tensor([[7], [4]])
    target_real = torch.arange(5) < torch.tensor([[3], [5]])
    table = network.embedding.tokens.weight

    memory, x = (
        table[ids] * 4 + sinusoidal(torch.arange(ids.size(1)), 16) for ids in (source, target)
    )
    for block in network.encoder.blocks:
        memory = torch_layer(block, network.config)(memory, src_key_padding_mask=~source_mask)
    for block in network.decoder.blocks:
        x = torch_layer(block, network.config)(
            x,
            memory,
            tgt_mask=torch.ones(5, 5, dtype=torch.bool).triu(1),
            tgt_key_padding_mask=~target_real,
            memory_key_padding_mask=~source_mask,
        )

    ours = network(target, target_real, memory=network.encode(source, source_mask))
    assert torch.allclose(ours[target_real], (x @ table.T)[target_real], atol=1e-5)


@pytest.mark.parametrize(
    ("preset", "architecture", "parameters"),
    [
        ("paper-base", "encoder-decoder", 63_082_496),
        ("paper-big", "encoder-decoder", 214_245_376),
        ("gpt2-small", "decoder", 124_439_808),
    ],
)
def test_presets_have_the_published_sizes(preset, architecture, parameters):
    config = preset_config(preset, architecture)
    with torch.device("meta"):
        built = sum(weight.numel() for weight in Transformer(config).parameters())
    assert built == count_parameters(config) == parameters


def test_paper_presets_scale_embeddings_by_the_root_of_the_width():
    assert preset_config("paper-big").embedding_scale == 32


@pytest.mark.parametrize(
    "layout",
    [
        {"kv_heads": 2, "qk_norm": True, "gated": True, "qkv_bias": True, "tie_embeddings": False},
        {"architecture": "encoder-decoder", "norm": "layer", "norm_position": "post", "bias": True},
        {"architecture": "encoder", "positions": "learned", "segments": 2}
        | {"embedding_norm": True, "prediction_layer": True},
    ],
)
def test_arithmetic_shapes_are_the_real_ones(layout):
    network = tiny_network(**layout)
    real = {name: tuple(weight.shape) for name, weight in network.state_dict().items()}
    assert weight_shapes(network.config) == real


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"heads": 3}, "multiple of heads"),
        ({"kv_heads": 3}, "multiple of kv_heads"),
        ({"layers": 10**9}, "layers must be from 1"),
        ({"width": "16"}, "whole number"),
        ({"norm_eps": float("nan")}, "must be a number"),
        ({"positions": "alibi"}, "one of rotary"),
        ({"layer": 2}, "Did you mean 'layers'"),
    ],
)
def test_a_bad_setting_is_named(change, named):
    with pytest.raises(TfmError, match=named):
        ModelConfig.from_dict(
            {"vocab_size": 9, "context": 8, "width": 16, "layers": 1, "heads": 4} | change
        )
