import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.support.models import tiny_network
from tests.support.torch_layers import copy_attention
from tfm.model.attention import MultiHeadAttention, attention
from tfm.model.cache import KVCache
from tfm.model.config import ModelConfig
from tfm.model.hooks import HookPoints
from tfm.model.masks import Mask
from tfm.model.positions import RoPE, rope_angles, sinusoidal

CPU = torch.device("cpu")
LAYOUTS = [
    {},
    {"kv_heads": 2, "qk_norm": True, "gated": True, "activation": "silu"},
    {"positions": "learned", "norm": "layer", "bias": True, "qkv_bias": True, "kv_heads": 1},
    {"positions": "sinusoidal", "norm_position": "post", "tie_embeddings": False},
    {"positions": "none", "head_width": 6},
]


def test_attention_equals_hand_worked_numbers():
    # d = 4, so scores are halved. The second query scores ln 3 and 0, which makes 3/4 and 1/4.
    queries = torch.tensor([[0.0, 0, 0, 0], [2 * math.log(3), 0, 0, 0]])
    keys = torch.tensor([[1.0, 0, 0, 0], [0, 1, 0, 0]])
    values = torch.tensor([[8.0, 0], [0, 4]])
    assert torch.allclose(attention(queries, keys, values, None), torch.tensor([[4.0, 2], [6, 1]]))
    causal = Mask(2, 2, CPU, causal=True).allowed
    assert torch.allclose(
        attention(queries, keys, values, causal), torch.tensor([[8.0, 0], [6, 1]])
    )


@pytest.mark.parametrize("causal", [False, True])
def test_attention_equals_torch_multihead_attention(causal):
    torch.manual_seed(0)
    ours = MultiHeadAttention(ModelConfig(9, 8, 16, 1, 4, bias=True, qkv_bias=True))
    theirs = nn.MultiheadAttention(16, 4, batch_first=True)
    copy_attention(ours, theirs)
    x, real = torch.randn(2, 5, 16), torch.tensor([[True] * 5, [True] * 3 + [False] * 2])
    future = torch.ones(5, 5, dtype=torch.bool).triu(1) if causal else None
    expected, weights = theirs(
        x, x, x, key_padding_mask=~real, attn_mask=future, average_attn_weights=False
    )
    seen, mask = {}, Mask(5, 5, CPU, causal, real)
    recorded = ours(x, mask, hook=HookPoints({"weights": lambda x: seen.update(weights=x)}))
    assert torch.allclose(recorded[real], expected[real], atol=1e-6)
    assert torch.allclose(
        seen["weights"].transpose(1, 2)[real], weights.transpose(1, 2)[real], atol=1e-6
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_leak_from_future_tokens(layout):
    network, ids = tiny_network(**layout), torch.randint(50, (1, 9))
    changed = torch.cat([ids[:, :5], (ids[:, 5:] + 1) % 50], dim=1)
    assert torch.equal(network(ids)[:, :5], network(changed)[:, :5])
    assert not torch.allclose(network(ids)[:, 5], network(changed)[:, 5])


@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_cached_steps_equal_one_pass(layout):
    network, ids, cache = tiny_network(**layout), torch.randint(50, (2, 12)), KVCache(2)
    pieces = [network(piece, cache=cache) for piece in ids.split([3, 1, 1, 4, 1, 2], dim=1)]
    assert torch.allclose(torch.cat(pieces, dim=1), network(ids), atol=1e-5)


@given(
    st.sampled_from(LAYOUTS),
    st.sampled_from(["decoder", "encoder"]),
    st.integers(0, 4),
    st.integers(0, 4),
)
def test_padding_on_either_side_changes_nothing(layout, architecture, left, right):
    network, ids = tiny_network(architecture=architecture, **layout), torch.randint(50, (1, 6))
    real = nn.functional.pad(torch.ones_like(ids, dtype=torch.bool), (left, right))
    padded = network(nn.functional.pad(ids, (left, right), value=7), real)
    assert torch.allclose(padded[real], network(ids)[0], atol=1e-5)


def test_sinusoids_follow_the_papers_formula():
    expected = [[0, 1, 0, 1], [math.sin(3), math.cos(3), math.sin(0.03), math.cos(0.03)]]
    assert torch.allclose(sinusoidal(torch.tensor([0, 3]), 4), torch.tensor(expected), atol=1e-6)


def test_rope_makes_scores_depend_on_distance_alone():
    config, (query, key) = ModelConfig(9, 64, 8, 1, 1), torch.randn(2, 1, 1, 1, 8)

    def score(i, j):
        turned = (
            RoPE()(x, rope_angles(torch.tensor([[at]]), config)) for at, x in ((i, query), (j, key))
        )
        return torch.mul(*turned).sum().item()

    assert score(5, 2) == pytest.approx(score(40, 37), abs=1e-4)
    assert score(5, 2) != pytest.approx(score(5, 3), abs=1e-4)
