"""The loss, the optimizers and the batches, each against something independent."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.support.models import TEXT, tiny_network, tiny_tokenizer
from tfm.model.data.batches import IGNORED, Batch
from tfm.model.data.examples import Examples
from tfm.model.data.pairs import TokenPairs
from tfm.model.data.text import MaskedWindows, Windows, split_some, token_halves
from tfm.model.evaluation.loss import log_probabilities
from tfm.model.storage.lora import merged
from tfm.model.training import lora
from tfm.model.training.loss import Loss
from tfm.model.training.optimizer import AdamW, Muon, lr_multiplier, orthogonalise


def random_pairs(count, seed=0):
    random = np.random.default_rng(seed)
    sides = [[*random.integers(1, 50, random.integers(1, 20)), 0] for _ in range(2 * count)]
    return TokenPairs(np.concatenate(sides), 0, 0)


def example(architecture, length):
    tokens = np.random.default_rng(0).integers(1, 50, 2000)
    data = {
        "decoder": Windows(tokens, length),
        "encoder": MaskedWindows(tokens, length, 0, [IGNORED], 0.3),
        "encoder-decoder": random_pairs(12),
    }[architecture]
    return data.batch(0, 0, 600)


def gradients(network, loss):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(network.parameters()))])


def test_label_smoothing_is_torchs():
    network, batch = tiny_network(), example("decoder", 9)
    logits, targets = network(batch.ids).flatten(0, 1), batch.targets.flatten()
    theirs = F.cross_entropy(logits, targets, label_smoothing=0.1, reduction="sum")
    ours = Loss(network, kernels=False)(batch, 0.1)
    assert ours.item() == pytest.approx(F.cross_entropy(logits, targets, reduction="sum").item())
    assert torch.allclose(gradients(network, ours), gradients(network, theirs), atol=1e-3)


def test_adamw_is_torchs():
    ours, theirs = (torch.nn.Parameter(torch.arange(6.0).view(2, 3)) for _ in range(2))
    optimizer = AdamW({"w": ours}, 0.1, 0.2)
    referee = torch.optim.AdamW([theirs], 0.05, (0.9, 0.98), 1e-9, 0.2)
    for number in range(1, 5):
        ours.grad = torch.randn(2, 3)
        theirs.grad = ours.grad.clone()
        optimizer.step(number, 0.5)
        referee.step()
    assert torch.allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_orthogonalising_keeps_the_directions_and_levels_their_strengths(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.logspace(0, -1.3, 8) @ right  # strengths 20 times apart
    strengths = left.T @ orthogonalise(matrix[None])[0] @ right.T
    assert torch.allclose(strengths, strengths.diag().diag(), atol=1e-3)
    assert 0.5 < strengths.diag().min() < strengths.diag().max() < 1.4


def test_muon_moves_each_row_by_the_rate_whatever_the_gradients_size():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(8, 16))
    weight.grad = 1e4 * torch.randn(8, 16)
    Muon({"w": weight}, rate=0.02, decay=0.0).step(1, 1.0)
    assert torch.allclose(weight.norm(dim=1), torch.full((8,), 0.02), atol=1e-5)
    assert F.cosine_similarity(weight.flatten(), weight.grad.flatten(), dim=0) < -0.8


@pytest.mark.parametrize("step", [1, 100, 4000, 100_000])
def test_inverse_root_schedule_is_the_papers_equation(step):
    ours = (512 * 4000) ** -0.5 * lr_multiplier("inverse-root", step, 4000, 0.0)
    assert ours == pytest.approx(512**-0.5 * min(step**-0.5, step * 4000**-1.5))


def test_merged_lora_computes_what_the_adapters_do():
    network, plain, ids = tiny_network(), tiny_network(), torch.randint(50, (2, 6))
    lora.add_adapters(network, 2)
    assert torch.equal(network(ids), plain(ids))
    for name, weight in network.named_parameters():
        assert weight.requires_grad == (".lora_" in name)
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2)
    plain.load_state_dict(merged(network.state_dict()))
    assert torch.allclose(network(ids), plain(ids), atol=1e-5)


@given(st.integers(20, 400), st.integers(2, 9), st.integers(0, 5))
def test_an_epoch_meets_each_window_once(length, window, seed):
    data, count = Windows(np.arange(length), window), max(1, (length - 1) // window - 1)
    batches = [data.batch(seed, step, window, window, 0.0) for step in range(count)]
    seen = sorted(id for batch in batches for id in batch.ids.flatten().tolist())
    assert seen == list(range(seen[0], seen[0] + count * window))
    assert all(batch.targets.equal(batch.ids + 1) for batch in batches)


@given(st.integers(2, 200), st.integers(1, 40))
def test_scoring_meets_each_token_once(length, context):
    batches = Windows(np.arange(length), context).in_order(64)
    assert [id for batch in batches for id in batch.targets.flatten().tolist()] == [
        *range(1, length)
    ]


def test_blanks_are_the_only_targets_and_sit_inside_the_frame():
    batch = MaskedWindows(np.arange(10, 500), 12, 3, [1, IGNORED, 2], 0.3).batch(0, 0, 50, 12, 0.0)
    assert batch.ids[:, [0, -1]].tolist() == [[1, 2]] * 5
    assert (batch.ids == 3).equal(batch.targets != IGNORED) and batch.count == 15
    assert (torch.maximum(batch.ids, batch.targets)[:, 1:-1].diff() == 1).all()


def test_pair_batches_hold_each_pair_once_with_little_padding():
    data, seen, real, size, step = random_pairs(3000), [], 0, 0, 0
    while len(seen) < 3000:
        batch, step = data.batch(0, step, 400), step + 1
        assert batch.size <= 400
        real, size = real + batch.count + batch.source_mask.sum(), size + batch.size
        for source, kept, target in zip(
            batch.source, batch.source_mask, batch.targets, strict=True
        ):
            seen.append((source[kept].tolist()[:-1], target[target != IGNORED].tolist()[:-1]))
    assert sorted(seen) == sorted(map(data.pair, range(3000)))
    assert real / size > 0.9


def test_a_part_without_rows_is_a_filler():
    batch = Batch.of(np.array([[1, 2]]), np.array([[2, 3]]))
    assert [part.is_filler for part in batch.split(3)] == [False, True, True]


def test_splitting_tokens_changes_the_ids_but_not_the_text():
    tokenizer = tiny_tokenizer()
    ids = tokenizer.encode(TEXT)
    (split,) = split_some(np.array([ids]), token_halves(tokenizer), 0.5, np.random.default_rng(0))
    text = tokenizer.decode(split.tolist())
    assert TEXT.startswith(text) and 0.5 * len(TEXT) < len(text) < 0.9 * len(TEXT)


def test_rows_of_a_group_stay_together_with_their_extras():
    rows = [([n] * (2 + 40 * (n % 3)), [False] + [True] * (1 + 40 * (n % 3))) for n in range(12)]
    data = Examples.of(rows, group_size=2)
    data.extras["number"] = np.arange(12)
    batch = next(data.in_order(10_000))
    for parts in (batch.split(4), batch.by_length()):
        groups = [group for part in parts for group in part.ids[:, 0].view(-1, 2).tolist()]
        assert sorted(groups) == [[n, n + 1] for n in range(0, 12, 2)]
        assert all(part.extras["number"].equal(part.ids[:, 0]) for part in parts)
        assert len(parts) > 1 and sum(part.count for part in parts) == data.targets


@pytest.mark.parametrize("architecture", ["decoder", "encoder", "encoder-decoder"])
def test_log_probabilities_are_torchs(architecture):
    network, batch = tiny_network(architecture=architecture, context=64), example(architecture, 9)
    memory = None if batch.source is None else network.encode(batch.source, batch.source_mask)
    logits = network(batch.ids, memory=memory)
    expected = -F.cross_entropy(logits.mT, batch.targets, reduction="none")
    torch.testing.assert_close(log_probabilities(network, batch), expected)


def test_cosine_schedule_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    referee = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=10)
    for step in range(10):
        ours = lr_multiplier("cosine", step + 1, 0, step / 10)
        assert ours == pytest.approx(referee.get_last_lr()[0])
        optimizer.step()
        referee.step()


def test_examples_let_go_of_their_tokens_at_once():
    """Windows cannot move a run's files while they are mapped."""
    for make in (
        lambda: Examples.of([([1, 2, 3], [False, True, True])]),
        lambda: TokenPairs(np.array([5, 0, 6, 0]), 0, 0),
    ):
        data = make()
        data.batch(seed=0, step=0, size=8)
        tokens = weakref.ref(data.tokens)
        del data
        assert tokens() is None
