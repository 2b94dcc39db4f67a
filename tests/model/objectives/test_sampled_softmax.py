"""The sampled softmax, against the whole one."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.support.training import config
from tfm.model.config import ModelConfig
from tfm.model.data.batches import Batch
from tfm.model.objectives.support import sampled_softmax
from tfm.model.objectives.support.sampled_softmax import draw_candidates, sampled_cross_entropy
from tfm.model.objectives.text import Text
from tfm.model.training.loss import Loss
from tfm.model.training.scaling import Budget
from tfm.model.transformer import Transformer

VOCABULARY = 1000
ZIPF = 1 / np.arange(1, VOCABULARY + 1) / np.sum(1 / np.arange(1, VOCABULARY + 1))


def test_logits_learn_the_true_probabilities(monkeypatch):
    """The model is one logit for each token, so its best values are known: ln(frequency)."""
    monkeypatch.setattr(sampled_softmax, "RANDOM_TOKENS", 50)
    random, logits = np.random.default_rng(0), torch.zeros(VOCABULARY, requires_grad=True)
    optimizer = torch.optim.Adam([logits])
    for step in range(600):
        targets = torch.from_numpy(random.choice(VOCABULARY, 128, p=ZIPF))
        (tokens, correction), places = draw_candidates(targets, ZIPF)
        assert tokens[places].equal(targets) and len(tokens) < VOCABULARY / 5
        optimizer.zero_grad()
        F.cross_entropy((logits[tokens] + correction).expand(128, -1), places).backward()
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 600)
        optimizer.step()
    learned = logits.detach().softmax(0).numpy()
    for tokens in (slice(0, 10), slice(10, 100), slice(100, None)):
        assert learned[tokens].sum() == pytest.approx(ZIPF[tokens].sum(), rel=0.06)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_kernel_has_the_same_gradient_and_the_value_is_the_whole_loss(smoothing):
    ids = np.random.default_rng(0).choice(VOCABULARY, (2, 17), p=ZIPF)
    batch, gradients = Batch.of(ids[:, :-1], ids[:, 1:]), []
    for kernels in (False, True):
        torch.manual_seed(0)
        network = Transformer(ModelConfig(VOCABULARY, 16, 32, 1, 2))
        whole = F.cross_entropy(network(batch.ids).mT, batch.targets, reduction="sum")
        loss = Loss(network, function=sampled_cross_entropy, kernels=kernels)
        assert ("loss_kernel" in vars(network)) == kernels
        value = loss(batch, ZIPF, smoothing)
        assert value.item() == pytest.approx(whole.item(), rel=1e-4)
        gradients.append(torch.autograd.grad(value, network.embedding.tokens.weight)[0])
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert gradients[0].any(dim=1).sum() < VOCABULARY / 3


@pytest.mark.parametrize(
    ("flags", "is_sampled"),
    [
        (("--time", "1m"), True),
        (("--time", "9h"), False),
        (("--time", "1m", "--no-sampled-softmax"), False),
        (("--time", "1m", "--no-kernels"), False),
        (("--time", "1m", "--objective", "masked"), False),
        (("--steps", 9), False),
        (("--steps", 9, "--sampled-softmax"), True),
    ],
)
def test_it_is_the_default_only_where_it_saves_time(tfm, tmp_path, flags, is_sampled, monkeypatch):
    monkeypatch.setattr("tfm.model.training.trainer.repays_compiled_kernels", lambda *_: False)
    monkeypatch.setattr("tfm.model.training.plan.matmul_speed", lambda *_: 1e9)
    words = np.random.default_rng(0).integers(97, 123, (4000, 6), dtype=np.uint8)
    (text := tmp_path / "words.txt").write_bytes(b" ".join(map(bytes, words)))
    sizes = ("--vocab-size", 1600, "--width", 32, "--stop-after", 2, "--device", "cpu")
    result = tfm("train", text, "-o", tmp_path / "run", *sizes, *flags)
    assert (
        result.code == 0
        and ("sampled softmax" in " ".join((result.out + result.err).split())) == is_sampled
    )
    assert config(tmp_path / "run")["training"]["recipe"]["sampled_softmax"] == is_sampled


@pytest.mark.parametrize(
    ("asked", "characters", "vocab_size", "is_sampled"),
    [
        (None, 10**7, 4096, True),
        (None, 10**7, 1024, False),
        (None, 10**4, 4096, False),
        (True, 10**4, 1024, True),
        (False, 10**7, 4096, False),
    ],
)
def test_a_run_is_planned_for_the_softmax_that_it_gets(asked, characters, vocab_size, is_sampled):
    budget = Budget(60, None, speed=1e11, sampled_softmax=asked)
    assert budget.with_softmax_for(Text, characters, vocab_size).sampled_softmax is is_sampled
