"""A reader edits the model's source. Training and generation follow the edit, with no flag."""

import inspect
import json
import sys
import textwrap

import pytest
import torch

from tests.support.models import tiny_model, tiny_network
from tests.support.training import TINY_TEXT, weights, write_text
from tfm.model import attention, embeddings, layers, masks, norms, positions
from tfm.model.cache import KVCache
from tfm.model.data.batches import Batch
from tfm.model.evaluation import loss as evaluation_loss
from tfm.model.inference.generate import Generator
from tfm.model.inference.settings import Sampling
from tfm.model.kernels.switch import with_kernels
from tfm.model.training import loss
from tfm.tokenizer.common.replaceable import replacing

# name: (owner, function, old text, new text, the kernel that must be set aside)
EDITS = {
    "softmax": (
        attention,
        "softmax",
        "powers / powers.sum(dim=-1, keepdim=True)",
        "x.sigmoid()",
        "attention",
    ),
    "feed-forward": (layers, "feed_forward", "activation(up(x))", "up(x).tanh()", "feed-forward"),
    "norm": (norms, "rms_norm", "x.square().mean", "x.abs().mean", "norm"),
    "rope": (positions, "rope", "a * cos - b * sin", "a * cos", "RoPE"),
}
SUBTLE_EDITS = {
    "large scores": (
        attention,
        "attention",
        'hook("masked", scores)',
        "scores.clamp(max=8)",
        "attention",
    ),
    "far keys": (
        attention,
        "attention",
        "weights @ v",
        "weights[..., -200:] @ v[..., -200:, :]",
        "attention",
    ),
    "sliding window": (
        masks,
        "causal_mask",
        "keys - queries)",
        "keys - queries).triu(keys - queries - 99)",
        "attention",
    ),
    "large activations": (
        layers,
        "feed_forward",
        "activation(up(x))",
        "activation(up(x)).clamp(max=36)",
        "feed-forward",
    ),
    "epsilon": (norms, "rms_norm", "+ eps", "+ 10 * eps", "norm"),
}


@pytest.fixture
def edit(monkeypatch):
    """Compile a function again with some of its text replaced, as if its file had been edited."""

    def apply(owner, name, old, new):
        function = inspect.unwrap(vars(owner)[name])
        source, made = textwrap.dedent(inspect.getsource(function)), {}
        assert old in source
        exec(source.replace(old, new), vars(sys.modules[function.__module__]), made)
        monkeypatch.setattr(owner, name, made[name])

    return apply


def set_aside(text):
    return [
        line.split(" kernel")[0].split()[-1] for line in text.splitlines() if "set aside" in line
    ]


def distance(one, other):
    left, right = weights(one, "model"), weights(other, "model")
    return max((left[name] - right[name]).abs().max().item() for name in left)


@pytest.mark.slow
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_changes_training_and_generation_as_no_kernels_does(name, edit, tfm, tmp_path):
    book = write_text(tmp_path)

    def train(run, *flags):
        settings = (
            "--steps",
            12,
            "--precision",
            "float32",
            "--optimizer",
            "adamw",
            "--dropout",
            0.1,
        )
        result = tfm(
            "train", book, "-o", tmp_path / run, *TINY_TEXT, *settings, *flags, columns=300
        )
        assert result.code == 0, result.err
        return set_aside(result.err)

    def generate(*flags):
        settings = ("--max-tokens", 400, "--seed", 1, "--temperature", 0.5, "--json")
        result = tfm("generate", tmp_path / "before", "The dog", *settings, *flags, columns=300)
        return json.loads(result.out)["ids"], set_aside(result.err)

    assert train("before") == []
    before, notices = generate()
    assert notices == []

    *change, kernel = EDITS[name]
    edit(*change)
    assert train("edited") == [kernel]
    assert train("readable", "--no-kernels") == []
    assert distance(tmp_path / "edited", tmp_path / "readable") < 1e-4
    assert distance(tmp_path / "edited", tmp_path / "before") > 1e-3
    after, notices = generate()
    assert notices == [kernel]
    assert (after, []) == generate("--no-kernels")
    assert after != before


@pytest.mark.parametrize("name", SUBTLE_EDITS)
def test_an_edit_that_shows_only_on_some_inputs_is_noticed(name, edit):
    *change, kernel = SUBTLE_EDITS[name]
    with_kernels(tiny_network(context=256))  # its checks must be forgotten after the edit
    edit(*change)
    network, notices = tiny_network(context=256), []
    fast = with_kernels(network, notices.append, new_tokens=10_000)
    loss.Loss(network, notify=notices.append)
    assert set_aside("\n".join(notices)) == [kernel, kernel]
    assert "forward" not in vars(fast.decoder)


@pytest.mark.parametrize(
    "change",
    [
        (layers, "residual_block", "x + sublayer", "0.9 * x + sublayer"),
        (attention, "multi_head_attention", "value(source)", "value(source).tanh()"),
    ],
)
@torch.inference_mode()
def test_an_edit_between_the_kernels_sets_the_decode_step_aside(change, edit):
    edit(*change)
    network, notices, ids, cache = tiny_network(), [], torch.randint(50, (1, 5)), KVCache(2)
    fast = with_kernels(network, notices.append, new_tokens=10_000)
    assert set_aside("\n".join(notices)) == ["step"]
    fast(ids[:, :4], cache=cache)
    torch.testing.assert_close(fast(ids[:, 4:], cache=cache), network(ids)[:, 4:])


@pytest.mark.parametrize(
    "change",
    [
        (embeddings, "unembed", "x @ table.T", "(x @ table.T).clamp(-15, 15)"),
        (evaluation_loss, "summed_loss", "total + loss", "total + loss.square()"),
    ],
)
def test_an_edit_to_the_logits_or_the_loss_is_trained_with(change, edit, monkeypatch):
    edit(*change)
    monkeypatch.setattr(loss, "summed_loss", evaluation_loss.summed_loss)
    network, notices, ids = tiny_network(), [], torch.randint(50, (2, 9))
    batch = Batch(ids, ids.flip(1), ids.numel())
    expected = loss.Loss(network, kernels=False)(batch)
    torch.testing.assert_close(loss.Loss(network, notify=notices.append)(batch), expected)
    assert set_aside("\n".join(notices)) == ["loss"]


def test_an_edit_to_the_gradient_alone_is_trained_with(edit):
    edit(norms, "rms_norm", "(mean_square + ", "(mean_square.detach() + ")
    notices = []
    loss.Loss(tiny_network(), notify=notices.append)
    assert set_aside("\n".join(notices)) == ["norm"]


@pytest.mark.parametrize(
    "function",
    [attention.attention, layers.feed_forward, norms.rms_norm, positions.rope, embeddings.unembed],
    ids=lambda function: function.__name__,
)
def test_no_kernel_stands_in_for_a_replaced_function_even_if_it_is_right(function):
    model, calls, notices = tiny_model(), [], []

    def counted(*arguments):
        calls.append(1)
        return inspect.unwrap(function)(*arguments)

    with replacing({function.__name__: counted}):
        generator = Generator(model, Sampling(200, temperature=0), notify=notices.append)
        calls.clear()
        (found,) = generator.run([[5, 6]])
        assert len(calls) >= len(found.ids) > 100
        training, ids = loss.Loss(model.network, notify=notices.append), torch.tensor([[5, 6]])
        calls.clear()
        training(Batch(ids, ids, 2))
    assert calls and not notices
