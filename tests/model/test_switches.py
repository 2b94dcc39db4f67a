"""Each switch takes away the one thing that it names."""

import pytest
import torch

from tfm.model.cache import KVCache
from tfm.model.config import ModelConfig
from tfm.model.shapes import count_parameters, weight_shapes
from tfm.model.storage.weights import build_network
from tfm.model.training.initialise import initial_weights
from tfm.model.transformer import Transformer

SIZES = {"vocab_size": 20, "context": 16, "width": 16, "layers": 2, "heads": 2}
SWITCHES = [{"residual": False}, {"norm": "none"}, {"scale_scores": False}, {"mixer": "lstm"}]
SWITCHES += [{"causal_mask": False}, {"residual": False, "norm_position": "post"}]
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])


def network(**switches):
    torch.manual_seed(0)
    return Transformer(ModelConfig(**SIZES | switches)).eval()


@pytest.mark.parametrize("switches", SWITCHES, ids=str)
def test_a_switched_model_has_its_listed_weights_and_can_learn_from_the_first_step(switches):
    config = ModelConfig(**SIZES | switches)
    model = build_network(config, initial_weights(config, seed=0))
    assert {name: tuple(w.shape) for name, w in model.state_dict().items()} == weight_shapes(config)
    torch.nn.functional.cross_entropy(model(IDS)[0, :-1], IDS[0, 1:]).backward()
    for block in model.decoder.blocks:
        assert 1e-4 < block.attention.output.weight.grad.norm() < 1e3


def test_without_residuals_a_block_gives_only_what_its_sub_layers_compute():
    seen = {}
    names = ("attention.output", "resid_mid", "feed_forward.output", "resid_post")
    hooks = {f"decoder.1.{name}": lambda x, name=name: seen.update({name: x}) for name in names}
    network(residual=False)(IDS, hooks=hooks)
    assert torch.equal(seen["resid_mid"], seen["attention.output"])
    assert torch.equal(seen["resid_post"], seen["feed_forward.output"])


@pytest.mark.parametrize("switches", SWITCHES, ids=str)
def test_only_the_model_without_a_mask_sees_later_tokens(switches):
    model = network(**switches)
    same = torch.allclose(model(IDS)[:, :4], model(IDS[:, :4]), atol=1e-5)
    assert same == switches.get("causal_mask", True)


def test_the_lstm_has_as_many_parameters_as_attention():
    sizes = [ModelConfig(256, 64, 128, 3, 2, mixer=mixer) for mixer in ("attention", "lstm")]
    assert count_parameters(sizes[1]) == pytest.approx(count_parameters(sizes[0]), rel=0.01)


def test_the_lstm_reads_a_text_alike_when_it_is_cached_padded_or_packed():
    model, cache = network(mixer="lstm"), KVCache(2)
    alone = model.hidden(IDS)
    pieces = [model.hidden(part, cache=cache) for part in IDS.split([5, 1, 2], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), alone)

    pad = torch.zeros(1, 3, dtype=torch.long)
    rows = torch.cat([torch.cat([pad, IDS], dim=1), torch.cat([IDS, pad], dim=1)])
    padded = model.hidden(rows, rows != 0)
    torch.testing.assert_close(padded[rows != 0].view(2, 8, -1), alone.expand(2, -1, -1))

    positions = torch.tensor([[*range(3), *range(8)], [*range(8), *range(3)]])
    packed = model.hidden(rows, positions=positions)
    torch.testing.assert_close(packed[rows != 0].view(2, 8, -1), alone.expand(2, -1, -1))
