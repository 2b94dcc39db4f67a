"""The figures behind `tfm info`."""

import bz2
import random

import numpy as np
import pytest

from tests.support.models import TEXT, tiny_network, tiny_tokenizer
from tfm.model.config import ModelConfig
from tfm.model.storage import compression
from tfm.model.storage.compression import compression_baseline
from tfm.model.storage.summary import parameters_by_part


def ids(text):
    tokenizer = tiny_tokenizer()
    return np.array([tokenizer.specials.eos, *tokenizer.encode(text)])


def letters(count, seed):
    return "".join(random.Random(seed).choices("acgt", k=count))


def test_parts_worked_by_hand():
    config = ModelConfig(vocab_size=10, context=8, width=4, layers=2, heads=2, kv_heads=1)
    assert parameters_by_part(config) == {
        "token_embeddings": 10 * 4,
        "attention": 2 * (4 * 4 + 4 * 2 + 4 * 2 + 4 * 4),
        "feed_forward": 2 * (4 * 16 + 16 * 4),
        "norms": (2 * 2 + 1) * 4,
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"architecture": "encoder-decoder", "bias": True, "tie_embeddings": False},
        {
            "architecture": "encoder",
            "positions": "learned",
            "segments": 2,
            "prediction_layer": True,
        },
    ],
)
def test_parts_add_up_to_the_real_network(settings):
    network = tiny_network(**settings)
    total = sum(weight.numel() for weight in network.parameters())
    assert sum(parameters_by_part(network.config).values()) == total


def test_the_figure_is_what_the_validation_text_adds():
    train, valid = TEXT * 3, "The man was tall, é, and the dog would not start mowing.\n" * 2
    baseline = compression_baseline(tiny_tokenizer(), ids(train), ids(valid))
    added = len(bz2.compress((train + valid).encode())) - len(bz2.compress(train.encode()))
    assert baseline.bits_per_byte["bzip2"] == 8 * added / len(valid.encode())
    assert (baseline.primer_bytes, baseline.sampled) == (len(train), False)


def test_long_texts_are_sampled_and_four_random_letters_take_just_over_two_bits(monkeypatch):
    monkeypatch.setattr(compression, "WINDOW", 30_000)
    monkeypatch.setattr(compression, "MAX_VALID", 10_000)
    train, valid = ids(letters(50_000, 0)), ids(letters(40_000, 1))
    baseline = compression_baseline(tiny_tokenizer(), train, valid)
    assert (baseline.valid_bytes, baseline.primer_bytes, baseline.sampled) == (10_000, 20_000, True)
    assert all(2 < bits < 2.5 for bits in baseline.bits_per_byte.values())


def test_no_text_gives_no_figure():
    assert compression_baseline(tiny_tokenizer(), ids(TEXT), ids("")) is None
